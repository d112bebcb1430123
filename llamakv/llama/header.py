"""A few facts from a GGUF's header, needed to choose settings before the model is loaded."""

import ctypes
import functools
import itertools
import os
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp

from llamakv.errors import LlamaKVError
from llamakv.llama.log import logged_errors
from llamakv.llama.yarn import yarn_arguments
from llamakv.settings import KV_TYPES

_GGUF_UINT32, _GGUF_FLOAT32, _GGUF_STRING = 4, 6, 8


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


@functools.cache
def ggml_function(name: str, result_type: Any, *argument_types: Any) -> Any:
    """A function of the ggml that libllama loaded. `llama_cpp._ggml` ignores LLAMA_CPP_LIB_PATH, so may be another."""
    library = llama_cpp.llama_cpp._lib
    folder = Path(library._name).parent
    for part in ("ggml-base.dll", "ggml.dll"):  # Windows does not search a library's dependencies.
        if not hasattr(library, name):
            library = ctypes.CDLL(str(folder / part))
    return ctypes.CFUNCTYPE(result_type, *argument_types)((name, library))


def ggml_type_name(type_id: int) -> str:
    return str(ggml_function("ggml_type_name", ctypes.c_char_p, ctypes.c_int)(type_id).decode())


def ggml_type(name: str) -> int:
    if name not in KV_TYPES:  # Asking ggml for a name past its last type aborts.
        raise LlamaKVError(f"{name!r} is no KV type; choose from {', '.join(KV_TYPES)}")
    return next(type_id for type_id in itertools.count() if ggml_type_name(type_id) == name)


class ModelHeader(NamedTuple):
    architecture: str
    trained_context: int
    yarn_arguments: dict[str, float]
    """What `Llama` must be given to leave the model's YaRN settings as they are."""

    @property
    def supports_flash_attention(self) -> bool:
        return self.architecture != "grok"


def read_header(path: Path) -> ModelHeader:
    """ggml reads a header in milliseconds, where the gguf package takes seconds on a large vocabulary."""
    pointer, index = ctypes.c_void_p, ctypes.c_int64
    # Without this, the reader's complaints about a bad file go to stderr beside our own message.
    llama_cpp._logger.set_verbose(False)
    with logged_errors() as reason:
        file = ggml_function("gguf_init_from_file", pointer, ctypes.c_char_p, _InitParams)(
            os.fsencode(path), _InitParams(True)
        )
    if not file and reason.is_unsupported:
        raise LlamaKVError(f"cannot load {path}{reason}; upgrade llama-cpp-python, or choose another model")
    if not file:
        raise LlamaKVError(f"{path} is a damaged or incomplete GGUF file{reason}; download it again")

    def value(key: str, value_type: int, getter: str, result_type: Any) -> Any:
        found = ggml_function("gguf_find_key", index, pointer, ctypes.c_char_p)(file, key.encode())
        is_there = (
            found >= 0 and ggml_function("gguf_get_kv_type", ctypes.c_int, pointer, index)(file, found) == value_type
        )
        return ggml_function(getter, result_type, pointer, index)(file, found) if is_there else None

    try:
        name = (value("general.architecture", _GGUF_STRING, "gguf_get_val_str", ctypes.c_char_p) or b"").decode(
            errors="replace"
        )
        trained_context = value(f"{name}.context_length", _GGUF_UINT32, "gguf_get_val_u32", ctypes.c_uint32)
        yarn = yarn_arguments(
            name, lambda key: value(f"{name}.{key}", _GGUF_FLOAT32, "gguf_get_val_f32", ctypes.c_float)
        )
        return ModelHeader(name, trained_context or 0, yarn)
    finally:
        ggml_function("gguf_free", None, pointer)(file)
