"""Loads LoRA adapters, and swaps them on a context without reloading the model."""

import ctypes
import math
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp

from llamakv.cache.fingerprint import Fingerprint
from llamakv.cache.store.store import Store
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.llamacpp.log import logged_errors
from llamakv.llamacpp.watch import AdapterFile, WatchedAdapter, address_of, file_of


class Adapter(NamedTuple):
    """A loaded LoRA adapter, with the scale that it is used at."""

    path: Path
    content: str
    """The hash of the adapter's file."""
    scale: float
    handle: Any
    """llama.cpp's pointer to the adapter."""
    file: AdapterFile | None = None


class AdapterLibrary:
    """The adapters that have been loaded for one model. Each is loaded once, and stays until the model closes."""

    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._handles: dict[str, llama_cpp.llama_adapter_lora_p] = {}

    def load(self, scales: Mapping[StrPath, float], store: Store) -> list[Adapter]:
        """Return the adapters in these files, at these scales. `store` remembers the files' hashes."""
        if not isinstance(scales, Mapping):
            raise LlamaKVError('adapters are a mapping of file to scale, such as {"style.gguf": 0.8}')
        adapters: dict[str, Adapter] = {}
        for path, scale in scales.items():
            if not isinstance(scale, int | float) or not math.isfinite(scale):
                raise LlamaKVError(f"the scale of the adapter {path} is {scale!r}; give a finite number")
            with self._lock:
                adapter = self._load_one(Path(path).absolute(), float(scale), store)
            # Two copies of one file share a handle, and llama.cpp would keep only the first scale.
            if twin := adapters.get(adapter.content):
                adapter = twin._replace(scale=twin.scale + adapter.scale)
            adapters[adapter.content] = adapter
        return list(adapters.values())

    def restart_in_child(self) -> None:
        self._lock = threading.Lock()

    def close(self) -> None:
        while self._handles:
            llama_cpp.llama_adapter_lora_free(self._handles.popitem()[1])

    def _load_one(self, path: Path, scale: float, store: Store) -> Adapter:
        try:
            content = Fingerprint(path, store).value()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise LlamaKVError(f"cannot read the adapter {path}: {cause}") from error
        if content not in self._handles:
            with logged_errors() as reason:
                handle = llama_cpp.llama_adapter_lora_init(self._model, os.fsencode(path))
            if not handle:
                raise LlamaKVError(f"{path} is not a LoRA adapter for this model{reason}; give one made for it")
            self._handles[content] = handle
        return Adapter(path, content, scale, self._handles[content], file_of(self._handles[content]))


def apply_adapters(context: llama_cpp.llama_context_p, adapters: list[Adapter]) -> None:
    """Make a context use these adapters, in place of any others. The KV that it holds is not recomputed."""
    pointer_type = llama_cpp.llama_adapter_lora_p_ctypes
    handles = (pointer_type * len(adapters))(*(ctypes.cast(adapter.handle, pointer_type) for adapter in adapters))
    scales = (ctypes.c_float * len(adapters))(*(adapter.scale for adapter in adapters))
    if llama_cpp.llama_set_adapters_lora(context, handles, len(adapters), scales):
        raise RuntimeError("llama.cpp refused the adapters")


def adapter_settings(adapters: list[Adapter]) -> list[list[object]]:
    """Return what the adapters add to an identity: the hash and the scale of each, sorted.

    llama.cpp ignores an adapter whose scale is zero, and keeps scales as 32-bit floats, so this does too.
    """
    return [list(pair) for pair in sorted((a.content, ctypes.c_float(a.scale).value) for a in adapters if a.scale)]


def as_watched(adapters: list[Adapter]) -> frozenset[WatchedAdapter]:
    """Return what the watch on a context sees when these adapters are applied to it."""
    applied = (each for each in adapters if each.scale)
    return frozenset(WatchedAdapter(address_of(a.handle), ctypes.c_float(a.scale).value, a.file) for a in applied)
