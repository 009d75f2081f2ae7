"""Label all tiles at once, from their embeddings. Arrays in, arrays out."""
