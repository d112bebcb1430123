"""Looking at and managing a cache directory. Nothing here loads a model."""
