"""Summarizes a model from its GGUF header, for lists of models that are not loaded."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from llamakv.cache.fingerprint import shard_paths
from llamakv.llamacpp.log import logged_errors
from llamakv.llamacpp.metadata import ggml_function, open_header

_POINTER, _INDEX = ctypes.c_void_p, ctypes.c_int64
# By ggml's number for a type of value: the end of its getter's name, and its C type.
_GETTERS: dict[int, tuple[str, Any]] = {
    4: ("u32", ctypes.c_uint32),
    5: ("i32", ctypes.c_int32),
    6: ("f32", ctypes.c_float),
    7: ("bool", ctypes.c_bool),
    8: ("str", ctypes.c_char_p),
    10: ("u64", ctypes.c_uint64),
}


class ModelSummary(NamedTuple):
    """What a model's files say of it."""

    values: dict[str, Any]
    """The header's numbers, flags and texts by their keys. Its arrays are left out."""
    parameters: int = 0
    size_bytes: int = 0
    modified: float = 0.0

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture", ""))

    def count(self, name: str) -> int:
        """Return a whole number by its key without the architecture, such as "context_length", or else 0."""
        value = self.values.get(f"{self.architecture}.{name}")
        return value if isinstance(value, int) else 0


def summarize(weights: Path) -> ModelSummary:
    """Read the headers of a model's shards. If one cannot be read, the summary is empty: loading it will say why."""
    values: dict[str, Any] = {}
    parameters = size = 0
    for path in shard_paths(weights):
        with logged_errors(is_quiet=True):
            file = open_header(path)
        if not file:
            return ModelSummary({})
        try:
            values = values or dict(_values(file))
            parameters += _parameters(file)
            size += os.path.getsize(path)
        finally:
            ggml_function("gguf_free", None, _POINTER)(file)
    return ModelSummary(values, parameters, size, os.path.getmtime(weights))


def _values(file: int) -> Iterator[tuple[str, Any]]:
    for index in range(ggml_function("gguf_get_n_kv", _INDEX, _POINTER)(file)):
        if getter := _GETTERS.get(_item("gguf_get_kv_type", ctypes.c_int, file, index)):
            key = _item("gguf_get_key", ctypes.c_char_p, file, index).decode(errors="replace")
            value = _item(f"gguf_get_val_{getter[0]}", getter[1], file, index)
            yield key, value.decode(errors="replace") if isinstance(value, bytes) else value


def _parameters(file: int) -> int:
    """Return how many numbers the file's tensors hold. A quantized type stores them in blocks of a fixed size."""
    total = 0
    for index in range(ggml_function("gguf_get_n_tensors", _INDEX, _POINTER)(file)):
        kind = _item("gguf_get_tensor_type", ctypes.c_int, file, index)
        block_bytes = ggml_function("ggml_type_size", ctypes.c_size_t, ctypes.c_int)(kind)
        blocks = _item("gguf_get_tensor_size", ctypes.c_size_t, file, index) // block_bytes
        total += blocks * ggml_function("ggml_blck_size", _INDEX, ctypes.c_int)(kind)
    return total


def _item(function: str, result_type: Any, file: int, index: int) -> Any:
    return ggml_function(function, result_type, _POINTER, _INDEX)(file, index)
