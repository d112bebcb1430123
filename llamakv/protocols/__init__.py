"""Translates each protocol's bodies into requests, and events into its responses. There is no HTTP here.

On the way in, `anthropic`, `responses` and `ollama` translate their bodies to OpenAI's chat body. `bodies` parses and
checks that, and `prepare` makes the engine's requests of it, with `chat_plan` and `labels`. On the way out, each
protocol has a `completions.ResponseBuilder` that takes the events. `embeddings` answers its bodies without the engine.
"""
