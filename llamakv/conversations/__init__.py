"""Saved conversations and the input history, which chat keeps in the data folder. Nothing here loads a model."""
