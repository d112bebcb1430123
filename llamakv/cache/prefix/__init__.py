"""Stores the KV of token sequences, and finds and restores the longest stored prefix of a prompt.

`cache.py` is the front, and explains the terms. For each request, `match.py` looks the prompt up, `restore.py` loads
what was found, and `record.py` saves what is new. They reach the model only through the `SequenceMemory` of
`memory.py`.
"""
