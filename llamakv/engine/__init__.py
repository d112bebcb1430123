"""The engine: many requests in one llama.cpp context, each answered by events. It knows no protocol.

Start with `scheduler.py`. It keeps a `Generation` for each request, runs it in one of the `slots.py`, and asks
`batching.py` what to decode next. `loop.py` runs a scheduler on a thread.
"""
