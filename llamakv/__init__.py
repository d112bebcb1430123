"""llamakv lets a local GGUF model compute a prompt once."""

import importlib
from typing import TYPE_CHECKING, Any

from llamakv.errors import LlamaKVError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from llamakv.caches.results import ResultCache
    from llamakv.caches.states import BaseLlamaCache, LlamaCache, LlamaCacheKey, LlamaDiskCache, LlamaRAMCache
    from llamakv.directory.cache_directory import CacheDirectory
    from llamakv.engine.batch import batch
    from llamakv.engine.engine import Engine
    from llamakv.jobs.frames import map_table
    from llamakv.wrapper.llama import CachedLlama, wrap

__all__ = [
    "BaseLlamaCache",
    "CacheDirectory",
    "CachedLlama",
    "Engine",
    "LlamaCache",
    "LlamaCacheKey",
    "LlamaDiskCache",
    "LlamaKVError",
    "LlamaRAMCache",
    "ResultCache",
    "batch",
    "map_table",
    "wrap",
]

# Names load on first use, so that commands which need no model never load llama.cpp.
_HOMES = {
    "batch": "engine.batch",
    "map_table": "jobs.frames",
    "Engine": "engine.engine",
    "ResultCache": "caches.results",
    "CacheDirectory": "directory.cache_directory",
    **dict.fromkeys(("CachedLlama", "wrap"), "wrapper.llama"),
    **dict.fromkeys(
        ("BaseLlamaCache", "LlamaCache", "LlamaCacheKey", "LlamaDiskCache", "LlamaRAMCache"), "caches.states"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llamakv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"llamakv.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
