"""Notices what a program does to a context through llama.cpp's C API.

ctypes runs a function's `errcheck` attribute after every call, however the caller imported that function. Importing
this module sets one on each function that changes a context's KV, or the way in which KV is computed.
"""

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import xxhash

_STATE_LOADERS = (
    "llama_state_set_data",
    "llama_state_load_file",
    "llama_state_seq_set_data",
    "llama_state_seq_set_data_ext",
    "llama_state_seq_load_file",
)


class AdapterFile(NamedTuple):
    """One loading of an adapter. This tells the adapter from an earlier one that had the same address."""

    path: Path | None
    loaded_at: float


class WatchedAdapter(NamedTuple):
    """An adapter that was set on a context, as the arguments of that call describe it."""

    handle: int
    scale: float
    file: AdapterFile | None
    """Where the adapter came from. None means that it was loaded before this module was imported."""


class Counts(NamedTuple):
    """The numbers of the program's calls on a context. They stay the same while only the cache uses it."""

    changes: int = 0
    """The calls that moved or removed cells, or changed the adapters, the control vector or the attention."""
    loaded_states: int = 0
    decodes: int = 0


@dataclass
class ContextWatch:
    """What has been done to one context through the C API."""

    is_watched_from_start: bool = False
    has_known_past: bool | None = None
    """Whether the context is free of adapters and control vectors that were set unseen. None until probed."""
    adapters: frozenset[WatchedAdapter] | None = None
    """The LoRA adapters that were set last, by anyone. None means that no such call was seen."""
    program_adapters: frozenset[WatchedAdapter] | None = None
    """The adapters that the program set last. None if it set none, or `set_adapters` has replaced them."""
    control_hashes: dict[int, str] = field(default_factory=dict)
    """A hash of the control vector of each layer. llama.cpp keeps a layer's vector until a call replaces it."""
    controlled_layers: range = range(0)
    is_causal: bool | None = None
    """Whether attention was last set to be causal. None means that no such call was seen."""
    counts: Counts = field(default_factory=Counts)
    is_counting: bool = True

    @property
    def control_vector(self) -> list[list[object]]:
        """The layers that a control vector applies to, each with the hash of its values."""
        hashes = sorted(self.control_hashes.items())
        return [[layer, value] for layer, value in hashes if layer in self.controlled_layers]

    @contextmanager
    def own_calls(self) -> Iterator[None]:
        """Leave the calls made inside the block out of the counts, since the cache makes them itself."""
        was_counting, self.is_counting = self.is_counting, False
        try:
            yield
        finally:
            self.is_counting = was_counting

    def count(self, kind: str) -> None:
        """Add one call to the field of `counts` that has this name."""
        if self.is_counting:
            self.counts = self.counts._replace(**{kind: getattr(self.counts, kind) + 1})


_by_context: dict[int, ContextWatch] = {}
_by_memory: dict[int, ContextWatch] = {}
_adapter_files: dict[int, AdapterFile] = {}


def watch_of(context: llama_cpp.llama_context_p) -> ContextWatch:
    """Return the watch on a context. A context that is older than this module is watched from now on."""
    watch = _by_context.setdefault(address_of(context), ContextWatch())
    _by_memory[address_of(llama_cpp.llama_get_memory(context))] = watch
    return watch


def file_of(handle: Any) -> AdapterFile | None:
    """Return where the adapter at this address was loaded from, or None if that was not seen."""
    return _adapter_files.get(address_of(handle))


def address_of(pointer: Any) -> int:
    """Return the address in any of the forms that ctypes takes for a pointer, or 0 for a null one."""
    return pointer if isinstance(pointer, int) else (ctypes.cast(pointer, ctypes.c_void_p).value or 0)


def _value(number: Any) -> Any:
    """Return the Python value of an argument, which a caller may have wrapped in a ctypes type."""
    return getattr(number, "value", number)


def _note_new_context(context: Any, *arguments: Any) -> None:
    if context:
        _by_context[context] = ContextWatch(is_watched_from_start=True, has_known_past=True, adapters=frozenset())
        watch_of(context)


def _note_adapter_file(handle: Any, model: Any, path: Any) -> None:
    """Note where an adapter came from. `path` is None if it was read from an open file."""
    if handle:
        source = None if path is None else Path(os.fsdecode(_value(path))).absolute()
        _adapter_files[address_of(handle)] = AdapterFile(source, time.time())


def _note_adapters(failed: int, context: Any, handles: Any, count: Any, scales: Any) -> None:
    handles = ctypes.cast(handles, ctypes.POINTER(ctypes.c_void_p))
    scales = ctypes.cast(scales, ctypes.POINTER(ctypes.c_float))
    adapters: dict[int, WatchedAdapter] = {}
    for index in range(_value(count)):
        # llama.cpp skips a scale of zero, and keeps the first scale of an adapter that is listed twice.
        if scales[index]:
            handle = handles[index]
            adapters.setdefault(handle, WatchedAdapter(handle, scales[index], _adapter_files.get(handle)))
    watch = watch_of(context)
    applied = frozenset(adapters.values())
    if watch.is_counting:
        watch.program_adapters = applied
    if watch.adapters != applied:
        watch.adapters = applied
        watch.count("changes")


def _note_control_vector(failed: int, context: Any, data: Any, *numbers: Any) -> None:
    if failed:
        return
    length, width, first_layer, last_layer = map(_value, numbers)
    watch = watch_of(context)
    before = watch.control_vector
    if isinstance(data, ctypes.c_float):  # ctypes passes it by reference.
        data = ctypes.byref(data)
    if address := address_of(data):
        watch.controlled_layers = range(first_layer, last_layer + 1)
        row_bytes = width * ctypes.sizeof(ctypes.c_float)
        for row in range(length // width):
            values = ctypes.string_at(address + row * row_bytes, row_bytes)
            watch.control_hashes[row + 1] = xxhash.xxh3_128_hexdigest(values)  # Layer 0 has no vector.
    else:
        watch.controlled_layers = range(0)
    if watch.control_vector != before:
        watch.count("changes")


def _note_attention(result: None, context: Any, is_causal: Any) -> None:
    watch = watch_of(context)
    watch.is_causal = bool(_value(is_causal))
    watch.count("changes")


def _note_loaded_state(result: Any, context: Any, *arguments: Any) -> None:
    if watch := _by_context.get(address_of(context)):
        watch.count("loaded_states")


def _note_moved_positions(result: None, memory: Any, *arguments: Any) -> None:
    if watch := _by_memory.get(address_of(memory)):
        watch.count("changes")


def _note_removed_cells(result: bool, memory: Any, sequence: Any, start: Any, end: Any) -> None:
    """Count a removal that leaves a hole before other cells. Removing a sequence's end is an ordinary rewind."""
    if _value(end) >= 0 and llama_cpp.llama_memory_seq_pos_max(memory, max(0, _value(sequence))) >= _value(end):
        _note_moved_positions(None, memory)


def _note_decode(result: int, context: Any, *arguments: Any) -> None:
    if watch := _by_context.get(address_of(context)):
        watch.count("decodes")


def _observe(name: str, observer: Callable[..., None]) -> None:
    """Call `observer` with the result and the arguments of every later call of a llama.cpp function."""

    def after_call(result: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
        observer(result, *arguments)
        return result

    # The module's own names may have been replaced by Python functions, which end up in these.
    getattr(llama_cpp.llama_cpp._lib, name).errcheck = after_call


_OBSERVERS: dict[str, Callable[..., None]] = {
    "llama_init_from_model": _note_new_context,
    "llama_adapter_lora_init": _note_adapter_file,
    "llama_adapter_lora_init_from_file_ptr": lambda handle, *arguments: _note_adapter_file(handle, None, None),
    "llama_set_adapters_lora": _note_adapters,
    "llama_set_adapter_cvec": _note_control_vector,
    "llama_set_causal_attn": _note_attention,
    "llama_memory_seq_rm": _note_removed_cells,
    **dict.fromkeys(_STATE_LOADERS, _note_loaded_state),
    **dict.fromkeys(("llama_memory_seq_add", "llama_memory_seq_div"), _note_moved_positions),
    **dict.fromkeys(("llama_decode", "llama_process"), _note_decode),
}
for _name, _observer in _OBSERVERS.items():
    _observe(_name, _observer)
