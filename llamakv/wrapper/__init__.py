"""`wrap`, which gives a program's own `Llama` the prefix cache, and `llm.kv`, through which the program manages it.

The life of one call, such as `llm.create_chat_completion(messages)`:

1. `wrap` has changed the object's class to `CachedLlama` (`llama.py`), whose methods override the stock ones, which are
   those of llama-cpp-python.
2. A chat handler renders the messages (`chat.py`) and asks for a completion (`completion.py`). That makes a `LlamaCall`
   (`call.py`), and gives it to the `Llama`'s `CallRunner` (`runner.py`).
3. The runner waits for the call's turn, and has `LiveContext` (`live_context.py`) check what the context really holds,
   since the program may have changed it.
4. `Prefiller` (`prefill.py`) restores the longest cached prefix of the prompt, and prefills the rest.
5. The stock `generate` samples the reply. Each of its `eval`s comes back through the runner, so that full blocks of KV
   are stored on the way.
6. When the call ends, the rest of its KV is stored, and `llm.kv.last` (`kv.py`) shows its statistics.

All of this runs in the `Llama`'s own context, on the caller's thread, without the engine's scheduler. `native_chat.py`
can take the place of step 2, and `drop_in.py` has the class that is wrapped from the start. `state_caches.py` is
separate: it replaces llama-cpp-python's caches of whole states, and needs no `wrap`.
"""
