"""Moving token ranges in and out of a context, with public llama.cpp calls and no parsing of its state bytes.

A spare sequence id serves as a label on cells, so copying between sequences moves no data.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp
import numpy as np

from llamakv.prefix.memory import Family
from llamakv.store.ram import allocate
from llamakv.store.record import Payload

_WHOLE = 0
# The recurrent state of a hybrid, or the sliding-window layers.
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_BYTES = ctypes.POINTER(ctypes.c_uint8)


def _pointer(buffer: Payload) -> "ctypes.Array[ctypes.c_uint8]":
    # ctypes refuses read-only buffers such as a mapped file; numpy gives their address.
    return ctypes.cast(np.frombuffer(buffer, np.uint8).ctypes.data, _BYTES)  # type: ignore[return-value]


class ContextMemory:
    """One sequence of a context. It implements `SequenceMemory`, except for what depends on the spare ids."""

    shares_cells: bool

    def __init__(self, context: llama_cpp.llama_context_p, family: Family, sequence: int, spare: int) -> None:
        self.family = family
        self.sequence = sequence
        self._context = context
        self._spare = spare
        self._checkpoint_flags = _PARTIAL if family.name == "hybrid" else _WHOLE
        memory = llama_cpp.llama_get_memory(context)
        if memory is None:
            raise RuntimeError("this context has no memory")
        self._memory = memory

    def length(self) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, self.sequence)) + 1

    def can_rewind(self, position: int) -> bool:
        # seq_rm succeeds even when the window's cells are gone, and the logits are then silently wrong.
        return position == 0 or self._holds_from(max(0, position - self.family.window))

    def can_export(self, start: int, end: int) -> bool:
        return self._holds_from(start) and end - start <= (self.family.window or end)

    def import_checkpoint(self, payload: Payload) -> bool:
        return self._set(self.sequence, payload, self._checkpoint_flags)

    def export_checkpoint(self) -> Payload:
        return self._get(self.sequence, self._checkpoint_flags)

    def checkpoint_bytes(self) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, self.sequence, self._checkpoint_flags))

    def sequence_bytes(self) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, self.sequence, _WHOLE))

    def window_bytes(self) -> int:
        """The part of `sequence_bytes` that stops growing once the sliding window is full."""
        has_window = self.family.name == "window"
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, self.sequence, _PARTIAL)) if has_window else 0

    def _holds_from(self, position: int) -> bool:
        return (
            not self.family.window or 0 <= llama_cpp.llama_memory_seq_pos_min(self._memory, self.sequence) <= position
        )

    def _copy(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)

    def _remove(self, sequence: int, start: int = -1) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1):
            raise RuntimeError("llama.cpp refused to remove a range of tokens")

    def _get(self, sequence: int, flags: int = _WHOLE) -> Payload:
        size = llama_cpp.llama_state_seq_get_size_ext(self._context, sequence, flags)
        payload = allocate(size)
        written = size and llama_cpp.llama_state_seq_get_data_ext(
            self._context, _pointer(payload), size, sequence, flags
        )
        if not size or written != size:
            raise RuntimeError("llama.cpp could not save a sequence")
        return payload

    def _set(self, sequence: int, payload: Payload, flags: int = _WHOLE) -> bool:
        size = len(payload)
        read = size and llama_cpp.llama_state_seq_set_data_ext(self._context, _pointer(payload), size, sequence, flags)
        return 0 < size == read


class SoleMemory(ContextMemory):
    """The only sequence of an ordinary `Llama`. Sequence 1 can label cells there, but only 0 can be saved."""

    shares_cells = False

    def __init__(self, context: llama_cpp.llama_context_p, family: Family) -> None:
        super().__init__(context, family, sequence=0, spare=1)
        self._recurrent_state: Payload | None = None

    def clear(self) -> None:
        self._recurrent_state = None
        llama_cpp.llama_memory_clear(self._memory, self.family.name == "snapshot")

    def cut(self, position: int) -> None:
        if self.family.rewinds:
            self._remove(0, position)
        else:
            self._copy(0, 1, 0, position)
            self._remove(0)
            self._take_back()

    def import_range(self, payload: Payload, start: int, end: int) -> bool:
        loaded = self._set(1, payload)
        if loaded:
            self._copy(1, 0, start, end)
        self._drop_labels()
        return loaded

    @contextmanager
    def exporting(self) -> Iterator[None]:
        yield
        state, self._recurrent_state = self._recurrent_state, None
        if state is not None and not self.import_checkpoint(state):
            raise RuntimeError("llama.cpp could not take its recurrent state back")

    def export_range(self, start: int, end: int) -> Payload:
        if not self.family.rewinds:
            # Emptying sequence 0 drops it.
            self._recurrent_state = self.export_checkpoint()
        self._copy(0, 1)
        self._remove(0)
        self._copy(1, 0, start, end)
        payload = self._get(0)
        self._remove(0)
        self._take_back()
        return payload

    def export_checkpoint(self) -> Payload:
        return self._recurrent_state or super().export_checkpoint()

    def _take_back(self) -> None:
        self._copy(1, 0)
        self._drop_labels()

    def _drop_labels(self) -> None:
        # seq_keep visits every cell in use, but recurrent memory refuses to remove a sequence that it does not have.
        if self.family.rewinds:
            self._remove(1)
        else:
            llama_cpp.llama_memory_seq_keep(self._memory, 0)


class SharedMemory(ContextMemory):
    """One sequence of a unified context whose last two ids are left to this class."""

    SPARE_SEQUENCES = 2
    shares_cells = True

    def __init__(self, context: llama_cpp.llama_context_p, family: Family, sequence: int) -> None:
        sequences = llama_cpp.llama_n_seq_max(context)
        super().__init__(context, family, sequence, spare=sequences - 1)
        # Copying from a sequence that is always empty is the one way to drop recurrent state and keep the cells.
        self._empty = sequences - 2

    def clear(self) -> None:
        self._remove(self.sequence)
        self._remove(self._spare)

    def fork_from(self, source: ContextMemory, length: int) -> None:
        """Share the cells of the first `length` positions of `source`, and its recurrent state."""
        self._remove(self.sequence)
        self._copy(source.sequence, self.sequence, 0, length)

    def copy_window(self) -> bool:
        """Swap shared sliding-window cells for a copy of those still in the window. After False, clear the sequence.

        llama.cpp never recycles a shared cell, so sharing would fill a window's small cache with stale ones.
        """
        return self._set(self.sequence, self._get(self.sequence, _PARTIAL), _PARTIAL)

    def cut(self, position: int) -> None:
        self._copy(self._empty, self.sequence)
        self._remove(self.sequence, position)

    def import_range(self, payload: Payload, start: int, end: int) -> bool:
        loaded = self._set(self._spare, payload)
        if loaded:
            self._copy(self._spare, self.sequence, start, end)
        self._remove(self._spare)
        return loaded

    @contextmanager
    def exporting(self) -> Iterator[None]:
        yield

    def export_range(self, start: int, end: int) -> Payload:
        self._copy(self.sequence, self._spare, start, end)
        self._copy(self._empty, self._spare)
        payload = self._get(self._spare)
        self._remove(self._spare)
        return payload


def main_memory(context: llama_cpp.llama_context_p, family: Family) -> SoleMemory | SharedMemory:
    """Sequence 0 of a `Llama`, whose context has many sequences when it was made with `embedding=True`."""
    if family.has_ranges and llama_cpp.llama_n_seq_max(context) > SharedMemory.SPARE_SEQUENCES:
        return SharedMemory(context, family, 0)
    return SoleMemory(context, family)
