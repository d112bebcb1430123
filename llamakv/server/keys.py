"""API keys and their namespaces. This module needs no server library, since `warm` and `explain` use it too."""

import hashlib
from collections.abc import Iterable

from llamakv.errors import LlamaKVError


def checked_keys(keys: Iterable[str]) -> list[str]:
    """Return the distinct keys as a header carries them, which is without white space around them."""
    stripped = [key.strip() for key in keys]
    if "" in stripped:
        raise LlamaKVError("the API key is empty; give a key, or leave it out")
    return list(dict.fromkeys(stripped))


def key_namespace(key: str) -> str:
    """Return the namespace of a key. It depends on that key alone, so no change of other keys hands it to anyone else.

    A namespace is written into the cache directory, so it holds only a hash of the key.
    """
    return "key " + hashlib.sha256(b"llamakv " + key.encode(errors="surrogateescape")).hexdigest()[:32]
