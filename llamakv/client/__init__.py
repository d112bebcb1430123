"""The Python interfaces to the engine: `Engine` in `engine.py`, whose `Responder` the server uses too, and `batch`."""
