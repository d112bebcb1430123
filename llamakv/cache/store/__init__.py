"""Stores bytes under a budget, in RAM and in mapped files. This layer knows nothing of tokens.

`store.py` is the front. A read goes to `ram.py` and then to `disk.py`, which maps one file (`entry.py`) of the
directory (`layout.py`). A write is queued in `disk.py` and carried out under a lock in `transaction.py`. Both tiers
count their entries in a `usage.py` index, from which `eviction.py` chooses what goes.
"""
