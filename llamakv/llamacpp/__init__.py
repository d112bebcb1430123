"""All that talks to llama.cpp: the only code that uses ctypes, or the private names of llama-cpp-python.

The one exception is that `CachedLlama` overrides two private methods of `Llama`. "Stock" means llama-cpp-python's own.

- Running a model: `context`, `batch`, `sampling`, `guidance`, `embedding`, `media`, `adapters`, `exact`.
- Moving KV in and out: `memory`, and `revision`, which checks that this works on the loaded llama.cpp.
- Knowing what a context computes: `identity`, `metadata`, `watch`, `log`.
- Knowing a model without loading it: `summary`, and `trial`, which asks whether it would load.
- Tokens and prompts: `vocabulary`, `prompts`.
- Reaching into a `Llama`: `handle` for its state, and `stock` for its code.
"""
