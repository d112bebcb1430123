"""The cache inside a `Llama`: `wrap`, and everything behind `llm.kv`."""
