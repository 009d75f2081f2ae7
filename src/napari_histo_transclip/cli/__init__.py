"""The `histo-transclip` command."""

from .main import main

__all__ = ["main"]
