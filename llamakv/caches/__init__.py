"""Caches of whole values on the same store: `LlamaState`s and finished results."""
