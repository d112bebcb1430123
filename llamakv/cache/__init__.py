"""The prompt cache: KV in RAM and on disk, found by the longest prefix. Nothing here imports llama.cpp.

- `prefix/` decides what to restore into a sequence, and what to save of it. Start at `prefix/cache.py`.
- `store/` keeps the bytes under a budget. Start at `store/store.py`.
- `manage/` inspects and tidies a cache directory, for `stats`, `ls`, `clear`, `forget`, `verify` and pins.
- `kinds.py` lists the kinds of entry, and `values.py` stores those that are no KV, such as finished results.
"""
