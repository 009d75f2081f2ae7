"""Class lists, presets, prompt templates and tissue vocabularies."""
