"""Inspects and changes a cache directory: stats, ls, clear, forget, verify and pins. Nothing here loads a model.

`directory.py` is the front. `clear.py`, `forget.py` and `delete_conversations.py` differ only in which entries they
choose. Each reads the headers into a tree (`tree.py`), and hands its choice to `remove.py`.
"""
