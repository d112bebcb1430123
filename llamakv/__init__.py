"""llamakv lets a local GGUF model compute a prompt once."""

import importlib
from typing import TYPE_CHECKING, Any

from llamakv.errors import LlamaKVError

__version__ = "0.2.0"

if TYPE_CHECKING:
    from llamakv.cache.values import ResultCache
    from llamakv.client.batch import batch
    from llamakv.client.engine import Engine
    from llamakv.directory import CacheDirectory
    from llamakv.jobs.map_table import map_table
    from llamakv.remote import Remote
    from llamakv.wrapper.drop_in import Llama
    from llamakv.wrapper.llama import CachedLlama, wrap
    from llamakv.wrapper.state_caches import BaseLlamaCache, LlamaCache, LlamaCacheKey, LlamaDiskCache, LlamaRAMCache

__all__ = [
    "BaseLlamaCache",
    "CacheDirectory",
    "CachedLlama",
    "Engine",
    "Llama",
    "LlamaCache",
    "LlamaCacheKey",
    "LlamaDiskCache",
    "LlamaKVError",
    "LlamaRAMCache",
    "Remote",
    "ResultCache",
    "batch",
    "map_table",
    "wrap",
]

# Names load on first use, so that commands which need no model never load llama.cpp.
_HOMES = {
    "batch": "client.batch",
    "map_table": "jobs.map_table",
    "Engine": "client.engine",
    "ResultCache": "cache.values",
    "CacheDirectory": "directory",
    "Remote": "remote",
    "Llama": "wrapper.drop_in",
    **dict.fromkeys(("CachedLlama", "wrap"), "wrapper.llama"),
    **dict.fromkeys(
        ("BaseLlamaCache", "LlamaCache", "LlamaCacheKey", "LlamaDiskCache", "LlamaRAMCache"), "wrapper.state_caches"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llamakv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"llamakv.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
