"""Inspects and changes a cache directory: stats, ls, clear, forget, verify and pins. Nothing here loads a model."""
