"""Reads a model's settings from its GGUF header: from a loaded `Llama`, or with ggml before the model is loaded.

The YaRN settings get special care, since the defaults of `Llama` would override a model's own.
"""

import ctypes
import functools
import itertools
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp import Llama, llama_context_params

from llamakv.errors import LlamaKVError
from llamakv.llamacpp.log import logged_errors
from llamakv.settings import KV_TYPES

# `Llama` always passes these. They are also what llama.cpp uses for a model that has no settings of its own.
_LLAMA_DEFAULTS = {"yarn_attn_factor": 1.0, "yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0}
_FROM_THE_MODEL = -1.0
# The types of header values that are read: ggml's number for each, the function that gets it, and its C type.
_UINT32 = (4, "gguf_get_val_u32", ctypes.c_uint32)
_FLOAT32 = (6, "gguf_get_val_f32", ctypes.c_float)
_STRING = (8, "gguf_get_val_str", ctypes.c_char_p)


def architecture(llm: Llama) -> str:
    return llm.metadata.get("general.architecture", "")


def model_setting(llm: Llama, name: str) -> object:
    """Return a value from `kv_overrides`, or else as text from the header, or None.

    `name` is the key without the architecture that it begins with, such as "context_length".
    """
    key = f"{architecture(llm)}.{name}"
    return (llm.kv_overrides or {}).get(key, llm.metadata.get(key))


class ModelHeader(NamedTuple):
    """The facts from a GGUF's header that decide how the model is loaded."""

    architecture: str
    trained_context: int
    yarn_arguments: dict[str, float]
    """What `Llama` must be given to leave the model's YaRN settings as they are."""
    tensor_bytes: dict[str, int]
    """The size of each tensor in this file, by name."""
    original_context: int
    """The context that the model was trained on before RoPE scaling extended it, or 0."""

    @property
    def supports_flash_attention(self) -> bool:
        return self.architecture != "grok"


def read_header(path: Path) -> ModelHeader:
    """Read a GGUF's header without loading the model. Raise if the file is damaged, or too new for llama.cpp.

    ggml reads a header in milliseconds, where the gguf package takes seconds on a large vocabulary.
    """
    pointer, index = ctypes.c_void_p, ctypes.c_int64
    # Without this, the reader's complaints about a bad file go to stderr beside our own message.
    llama_cpp._logger.set_verbose(False)
    with logged_errors() as reason:
        file = open_header(path)
    if not file and reason.is_unsupported:
        raise LlamaKVError(f"cannot load {path}{reason}; upgrade llama-cpp-python, or choose another model")
    if not file:
        raise LlamaKVError(f"{path} is a damaged or incomplete GGUF file{reason}; download it again")

    def value(key: str, value_type: int, getter: str, result_type: Any) -> Any:
        found = ggml_function("gguf_find_key", index, pointer, ctypes.c_char_p)(file, key.encode())
        if found < 0 or ggml_function("gguf_get_kv_type", ctypes.c_int, pointer, index)(file, found) != value_type:
            return None
        return ggml_function(getter, result_type, pointer, index)(file, found)

    try:
        name = (value("general.architecture", *_STRING) or b"").decode(errors="replace")
        trained_context = value(f"{name}.context_length", *_UINT32)
        yarn = yarn_arguments(name, lambda key: value(f"{name}.{key}", *_FLOAT32))
        name_of = ggml_function("gguf_get_tensor_name", ctypes.c_char_p, pointer, index)
        size_of = ggml_function("gguf_get_tensor_size", ctypes.c_size_t, pointer, index)
        tensors = range(ggml_function("gguf_get_n_tensors", index, pointer)(file))
        sizes = {name_of(file, each).decode(errors="replace"): size_of(file, each) for each in tensors}
        original_context = value(f"{name}.rope.scaling.original_context_length", *_UINT32)
        return ModelHeader(name, trained_context or 0, yarn, sizes, original_context or 0)
    finally:
        ggml_function("gguf_free", None, pointer)(file)


def open_header(path: Path) -> Any:
    """Return ggml's pointer to a GGUF file's header, which the caller must free. It is null if the file is bad."""
    open_file = ggml_function("gguf_init_from_file", ctypes.c_void_p, ctypes.c_char_p, _InitParams)
    return open_file(os.fsencode(path), _InitParams(no_alloc=True))


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def yarn_arguments(model_architecture: str, header_value: Callable[[str], object]) -> dict[str, float]:
    """Return the arguments that make `Llama` use the model's own YaRN settings.

    A setting that equals `Llama`'s default is left out. These arguments are part of the cache's identity, so most
    models then share their entries with a `Llama` that was given none.
    """
    arguments = {}
    for name, default in _LLAMA_DEFAULTS.items():
        own = header_value(f"rope.scaling.{name}")
        if own is None and (model_architecture, name) == ("grok", "yarn_beta_fast"):
            own = 8.0  # llama.cpp has this value in its code.
        if own is not None and not _equals(own, default):
            arguments[name] = _FROM_THE_MODEL
    return arguments


def _equals(value: object, number: float) -> bool:
    """Return whether a value of the header is this number.

    A loaded model gives its header's values as text.
    """
    try:
        return float(str(value)) == number
    except ValueError:
        return False


def overridden_yarn(llm: Llama) -> dict[str, float]:
    """Return the items of `yarn_arguments` for which `llm` has `Llama`'s default instead."""
    needed = yarn_arguments(architecture(llm), partial(model_setting, llm))
    return {name: value for name, value in needed.items() if getattr(llm.context_params, name) == _LLAMA_DEFAULTS[name]}


def restore_yarn(llm: Llama, params: llama_context_params) -> None:
    """Give `params`, which new contexts are made with, the model's YaRN settings where `llm` has only defaults.

    The `Llama`'s own context cannot be changed, and its user may hold a pointer to it, so they are told instead.
    """
    arguments = overridden_yarn(llm)
    for name, value in arguments.items():
        setattr(params, name, value)
    if arguments:
        fix = ", ".join(f"{name}={value:g}" for name, value in arguments.items())
        logging.getLogger("llamakv").warning(
            "this Llama's own calls override the model's YaRN settings, which an Engine or a batch follows; "
            "load it with %s, as llama.cpp's tools do",
            fix,
        )


@functools.cache
def ggml_function(name: str, result_type: Any, *argument_types: Any) -> Any:
    """Return a C function of the loaded libllama, or of the ggml that it loaded.

    `llama_cpp._ggml` ignores LLAMA_CPP_LIB_PATH, so it may be another copy of ggml.
    """
    library = llama_cpp.llama_cpp._lib
    folder = Path(library._name).parent
    for part in ("ggml-base.dll", "ggml.dll"):  # Windows does not search a library's dependencies.
        if not hasattr(library, name):
            library = ctypes.CDLL(str(folder / part))
    return ctypes.CFUNCTYPE(result_type, *argument_types)((name, library))


def ggml_type_name(type_id: int) -> str:
    return str(ggml_function("ggml_type_name", ctypes.c_char_p, ctypes.c_int)(type_id).decode())


def ggml_type(name: str) -> int:
    """Return ggml's number for a type of KV cache, such as "q8_0"."""
    if name not in KV_TYPES:  # Asking ggml for a name past its last type aborts.
        raise LlamaKVError(f"{name!r} is no KV type; choose from {', '.join(KV_TYPES)}")
    return next(type_id for type_id in itertools.count() if ggml_type_name(type_id) == name)
