"""Models, their downloads, and the cached embedding of tiles and prompts."""
