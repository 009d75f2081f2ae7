"""Layers that show a slide and its results, and their geometry."""
