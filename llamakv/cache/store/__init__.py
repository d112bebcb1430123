"""Stores bytes under a budget, in RAM and in mapped files. This layer knows nothing of tokens."""
