"""`llamakv serve`: llama-cpp-python's server with every model wrapped. Its modules need the `serve` extra."""
