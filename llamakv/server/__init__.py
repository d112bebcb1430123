"""`llamakv serve`: the engine behind OpenAI's routes. Its modules need the `serve` extra."""
