"""Moves ranges of KV in and out of a context, with public llama.cpp calls. This implements `SequenceMemory`.

llama.cpp saves and loads only whole sequences. But a sequence id is just a label on KV cells, so copying between
sequences moves no data. To save a range, its cells are labelled with a spare id, and that sequence is saved. To load
one, it is loaded under the spare id and then relabelled.

`SharedMemory` does this in a context that has ids to spare, such as an engine's. `SoleMemory` does it in an ordinary
`Llama`, which was made for one sequence. `family_of` tells which kind of memory a model has.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import Llama

from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.state_bytes import CELL_WORDS, room_for_ids, window_cell_at, with_sequence_ids
from llamakv.cache.store.entry import Payload
from llamakv.cache.store.ram import allocate
from llamakv.llamacpp.fit import gpus
from llamakv.llamacpp.metadata import architecture, model_setting

_WHOLE = 0
# The recurrent state of a hybrid, or the sliding-window layers.
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_ON_DEVICE = llama_cpp.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
# A copy that is kept on a GPU must leave this much free there, since kernels allocate as they run.
_DEVICE_RESERVE_BYTES = 512 * 2**20
# Up to here, relabelling a whole sequence costs less than copying a block.
_LONG_FROM_TOKENS = 512
_SAMPLE_TOKENS = 3
_BYTE_POINTER = ctypes.POINTER(ctypes.c_uint8)

# Under the tested revisions, `llama_model::create_memory` gives these a memory class of their own.
_UNFAMILIAR = frozenset(
    {
        "deepseek32",
        "deepseek4",
        "deepseek41",
        "dflash",
        "dots3note",
        "eagle3",
        "gemma4-assistant",
        "glm-dsa",
        "glm5-next",
        "hy_v4",
        "kimi-k31",
        "minimax-m3",
        "mistral-large4",
        "moshi",
        "qwen4exp",
    }
)
_MIN_WINDOW = 16


class Bookmark(NamedTuple):
    """A sequence's checkpoint, or with `_ON_DEVICE` among the flags, a reference to one that llama.cpp keeps."""

    state: Payload
    flags: int


class ContextMemory(ABC):
    """One sequence of a context: the part of `SequenceMemory` that needs no spare id. See there for the contracts."""

    shares_cells: bool

    def __init__(self, context: llama_cpp.llama_context_p, family: MemoryFamily, sequence: int) -> None:
        self.family = family
        self.sequence = sequence
        self._context = context
        self._checkpoint_flags = _PARTIAL if family.is_hybrid else _WHOLE
        self._has_device_buffer = False
        self.keeps_spare_labels = False
        """Whether a save may leave spare labels on the cells, because only this object will remove cells."""
        memory = llama_cpp.llama_get_memory(context)
        if memory is None:
            raise RuntimeError("this context has no memory")
        self._memory = memory

    def length(self) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, self.sequence)) + 1

    def can_rewind(self, position: int) -> bool:
        # seq_rm succeeds even when the window's cells are gone, and the logits are then silently wrong.
        return position == 0 or self._holds_from(max(0, position - self.family.window))

    def take_back(self, position: int) -> None:
        """Remove the end of the last step's tokens. Recurrent state goes back too, if the context keeps it for that."""
        self._remove(self.sequence, position)

    def can_export(self, start: int, end: int) -> bool:
        return self._holds_from(start) and end - start <= (self.family.window or end)

    def import_checkpoint(self, payload: Payload) -> bool:
        return self._load_state(self.sequence, payload, self._checkpoint_flags)

    def export_checkpoint(self) -> Payload:
        return self._save_state(self.sequence, self._checkpoint_flags)

    def bookmark(self) -> Bookmark:
        """Return a copy of what `export_checkpoint` would give, which serves until this sequence's next bookmark.

        The copy stays on the GPU if there is one with room. llama.cpp keeps one such buffer for each sequence until the
        context is freed, and aborts if it cannot allocate one.
        """
        if not (self._has_device_buffer or self.family.is_opaque) and (devices := gpus()):
            needed = self.checkpoint_bytes() + _DEVICE_RESERVE_BYTES
            self._has_device_buffer = all(gpu.free_bytes() >= needed for gpu in devices)
        flags = self._checkpoint_flags | (_ON_DEVICE if self._has_device_buffer else 0)
        return Bookmark(self._save_state(self.sequence, flags), flags)

    def return_to(self, bookmark: Bookmark) -> bool:
        """Load a bookmark of this sequence, as `import_checkpoint` would."""
        return self._load_state(self.sequence, *bookmark)

    @abstractmethod
    def export_range(self, start: int, end: int) -> Payload: ...

    def drop_window(self) -> None:
        # Only a load removes cells from the sliding layers alone. So one cell is loaded past the end, and then cut off.
        if length := self.length():
            cell = window_cell_at(self.export_range(length - 1, length), length)
            if cell is None or not self._load_state(self.sequence, cell, _PARTIAL):
                raise RuntimeError("llama.cpp could not drop a sliding window")
            self._remove(self.sequence, length)

    def export_whole(self) -> Payload:
        return self._save_state(self.sequence)

    def import_whole(self, payload: Payload) -> bool:
        """Load what `export_whole` gave into the empty sequence. If this returns False, clear the sequence."""
        return self._load_state(self.sequence, payload)

    def checkpoint_bytes(self) -> int:
        return self._size(self.sequence, self._checkpoint_flags)

    def sequence_bytes(self) -> int:
        """Return the size of the whole sequence's saved state."""
        return self._size(self.sequence)

    def window_bytes(self) -> int:
        """Return the part of `sequence_bytes` that stops growing once the sliding window is full."""
        return self._size(self.sequence, _PARTIAL) if self.family.window else 0

    def _holds_from(self, position: int) -> bool:
        """Return whether the cells from `position` on are all there. A sliding window recycles the oldest."""
        if not self.family.window:
            return True
        return bool(0 <= llama_cpp.llama_memory_seq_pos_min(self._memory, self.sequence) <= position)

    def _copy(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)

    def _remove(self, sequence: int, start: int = -1) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1):
            raise RuntimeError("llama.cpp refused to remove a range of tokens")

    def _size(self, sequence: int, flags: int = _WHOLE) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, sequence, flags))

    def _save_state(self, sequence: int, flags: int = _WHOLE, *, room: int = 0) -> memoryview:
        """Return a new buffer that has `room` free bytes and then the sequence's state."""
        size = self._size(sequence, flags)
        payload = allocate(room + size)
        save = llama_cpp.llama_state_seq_get_data_ext
        if not size or save(self._context, _pointer(payload[room:]), size, sequence, flags) != size:
            raise RuntimeError("llama.cpp could not save a sequence")
        return payload

    def _load_state(self, sequence: int, payload: Payload, flags: int = _WHOLE) -> bool:
        """Replace the sequence's state with `payload`. Return False if llama.cpp refuses it."""
        size = len(payload)
        load = llama_cpp.llama_state_seq_set_data_ext
        return size > 0 and bool(load(self._context, _pointer(payload), size, sequence, flags) == size)


class SoleMemory(ContextMemory):
    """The only sequence of an ordinary `Llama`, which is sequence 0.

    Sequence 1 lies beyond `n_seq_max` here. It can still label cells, but llama.cpp saves them as belonging to no
    sequence, and refuses to load such a state. So there are two ways to save a range:

    - Relabelling makes the range all of sequence 0 for a moment. Its cost grows with the sequence.
    - Saving it as sequence 1 costs the same at any length, but `with_sequence_ids` must then repair the bytes. This is
      used beyond `long_from` tokens, once it has given just the bytes that relabelling gives.

    On a hybrid, dropping such a label visits every cell too. So under `keeps_spare_labels`, each range gets the next
    unused id, and all are dropped together. They lie only on cells that sequence 0 holds, and so take no room.
    """

    shares_cells = False

    def __init__(
        self, context: llama_cpp.llama_context_p, family: MemoryFamily, long_from: int = _LONG_FROM_TOKENS
    ) -> None:
        super().__init__(context, family, sequence=0)
        self._long_from = long_from
        self._recurrent_state: Payload | None = None
        """A hybrid's recurrent state, while relabelling has dropped it from the context."""
        self._cell_width: int | None = None
        self._last_label = 0
        """The last of the spare ids, counted from 1, that saves have left on cells."""

    def clear(self) -> None:
        self._recurrent_state = None
        self._last_label = 0
        llama_cpp.llama_memory_clear(self._memory, self.family.is_opaque)

    def cut(self, position: int) -> None:
        if self.family.rewinds:
            self._remove(0, position)
        else:
            self._drop_labels()
            self._copy(0, 1, 0, position)
            self._remove(0)
            self._relabel_as_own()

    def import_range(self, payload: Payload, start: int, end: int) -> bool:
        loaded = self._load_state(1, payload)
        if loaded:
            self._copy(1, 0, start, end)
        # Each load drops the labels of the one before, and a hybrid's checkpoint follows the last.
        if self.family.rewinds:
            self._drop_labels()
        return loaded

    def import_checkpoint(self, payload: Payload) -> bool:
        if self.family.has_ranges:
            self._drop_labels()
        return super().import_checkpoint(payload)

    @contextmanager
    def exporting(self) -> Iterator[None]:
        yield
        state, self._recurrent_state = self._recurrent_state, None
        if state is not None and not self.import_checkpoint(state):
            raise RuntimeError("llama.cpp could not take its recurrent state back")

    def export_range(self, start: int, end: int) -> Payload:
        if self._cell_width is None and end > self._long_from:
            self._cell_width = self._proven_cell_width(start, min(end, start + _SAMPLE_TOKENS))
        payload = self._export_as_spare(start, end, self._cell_width) if self._cell_width else None
        return payload or self._export_by_relabelling(start, end)

    def _proven_cell_width(self, start: int, end: int) -> int | None:
        """Return the cell width with which both ways of saving give the same bytes, or None unless just one does.

        An image may leave the range no cells to tell by.
        """
        expected = self._export_by_relabelling(start, end)
        widths = [width for width in CELL_WORDS if self._export_as_spare(start, end, width) == expected]
        return widths[0] if len(widths) == 1 else None

    def _export_as_spare(self, start: int, end: int, cell_width: int) -> Payload | None:
        """Save a range under a spare id, and repair the bytes. Return None if they are not laid out as expected."""
        if self.family.rewinds:
            # The user may have put cells there. A hybrid's would overflow the room, which leads to the other way.
            self._drop_labels()
        self._last_label += 1
        self._copy(0, self._last_label, start, end)
        # Sliding-window layers have a KV cache of their own, with a second cell for each token.
        room = room_for_ids((end - start) * (2 if self.family.window else 1))
        buffer = self._save_state(self._last_label, room=room)
        window_bytes = self._size(1, _PARTIAL) if self.family.window else 0
        has_more_ids = self._last_label + 1 < llama_cpp.llama_max_parallel_sequences()
        if not (self.keeps_spare_labels and self.family.is_hybrid and has_more_ids):
            self._drop_labels()
        return with_sequence_ids(buffer, room, window_bytes, cell_width)

    def _export_by_relabelling(self, start: int, end: int) -> Payload:
        """Save a range as sequence 0, while sequence 1 keeps all the cells. This visits each cell several times."""
        if not self.family.rewinds:
            # Emptying sequence 0 drops its recurrent state, which `exporting` puts back.
            self._recurrent_state = self.export_checkpoint()
        self._drop_labels()
        self._copy(0, 1)
        self._remove(0)
        self._copy(1, 0, start, end)
        payload = self._save_state(0)
        self._remove(0)
        self._relabel_as_own()
        return payload

    def export_checkpoint(self) -> Payload:
        return self._recurrent_state or super().export_checkpoint()

    def _relabel_as_own(self) -> None:
        self._copy(1, 0)
        self._drop_labels()

    def drop_spare_labels(self) -> None:
        """Remove what saves have left behind under `keeps_spare_labels`."""
        if self._last_label:
            self._drop_labels()

    def _drop_labels(self) -> None:
        """Take the spare labels off every cell."""
        self._last_label = 0
        # seq_keep visits every cell in use, but recurrent memory refuses to remove a sequence that it does not have.
        if self.family.rewinds:
            self._remove(1)
        else:
            llama_cpp.llama_memory_seq_keep(self._memory, 0)


class SharedMemory(ContextMemory):
    """One of several sequences in a unified KV cache. The context's last sequence id is left to this class."""

    shares_cells = True

    def __init__(self, context: llama_cpp.llama_context_p, family: MemoryFamily, sequence: int) -> None:
        super().__init__(context, family, sequence)
        self._spare = llama_cpp.llama_n_seq_max(context) - 1
        self._taken_back_to: int | None = None

    def clear(self) -> None:
        self._remove(self.sequence)
        if self.family.has_ranges:
            self._remove(self._spare)

    def fork_from(self, source: ContextMemory, length: int) -> None:
        """Share the cells of the first `length` positions of `source`, and its recurrent state."""
        if isinstance(source, SharedMemory):
            source._settle()
        self._remove(self.sequence)
        self._copy(source.sequence, self.sequence, 0, length)

    def take_back(self, position: int) -> None:
        super().take_back(position)
        self._taken_back_to = None if self.family.rewinds else position

    def _settle(self) -> None:
        """Make a recurrent state that was just taken back ready to be forked, by saving and loading it.

        Until the next decode, only this sequence knows which copy of its recurrent state counts, and a fork would not.
        """
        is_pending = self._taken_back_to == self.length()
        self._taken_back_to = None
        if is_pending and not self.import_checkpoint(self.export_checkpoint()):
            raise RuntimeError("llama.cpp could not take its recurrent state back")

    def copy_window(self) -> bool:
        """Swap shared sliding-window cells for a copy of those still in the window. After False, clear the sequence.

        llama.cpp never recycles a shared cell, so sharing would fill a window's small cache with stale ones.
        """
        return self._load_state(self.sequence, self._save_state(self.sequence, _PARTIAL), _PARTIAL)

    def cut(self, position: int) -> None:
        self._drop_recurrent_state(self.sequence, self._empty_spare())
        self._remove(self.sequence, position)

    def import_range(self, payload: Payload, start: int, end: int) -> bool:
        loaded = self._load_state(self._spare, payload)
        if loaded:
            self._copy(self._spare, self.sequence, start, end)
        self._remove(self._spare)
        return loaded

    def exporting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def export_range(self, start: int, end: int) -> Payload:
        no_state = self._empty_spare()
        self._copy(self.sequence, self._spare, start, end)
        self._drop_recurrent_state(self._spare, no_state)
        payload = self._save_state(self._spare)
        self._remove(self._spare)
        return payload

    def _empty_spare(self) -> Payload:
        """Empty the spare sequence. On a hybrid, return its checkpoint, which then holds no state."""
        self._remove(self._spare)
        return self._save_state(self._spare, _PARTIAL) if self.family.is_hybrid else b""

    def _drop_recurrent_state(self, sequence: int, no_state: Payload) -> None:
        """Remove a hybrid sequence's recurrent state and keep its cells, which only a load can do."""
        if self.family.is_hybrid and not self._load_state(sequence, no_state, _PARTIAL):
            raise RuntimeError("llama.cpp could not drop a recurrent state")


def spare_sequences(family: MemoryFamily) -> int:
    """Return how many sequence ids `SharedMemory` keeps for itself. Each costs a window, or a recurrent state."""
    return 1 if family.has_ranges else 0


def main_memory(context: llama_cpp.llama_context_p, family: MemoryFamily) -> SoleMemory | SharedMemory:
    """Return sequence 0 of a `Llama`'s own context, which has many sequences if it was made with `embedding=True`."""
    if family.has_ranges and llama_cpp.llama_n_seq_max(context) > 2:
        return SharedMemory(context, family, 0)
    return SoleMemory(context, family)


def family_of(llm: Llama) -> MemoryFamily | None:
    """Return the kind of memory that a model has. It is never found by trying, since a wrong try aborts.

    None means that nothing can be reused: there is no state, or a prefix's state depends on what follows it.
    """
    if not _is_causal_decoder(llm):
        return None
    if architecture(llm) in _UNFAMILIAR:
        return MemoryFamily("snapshot")
    if llama_cpp.llama_model_is_recurrent(llm.model):
        return MemoryFamily("recurrent")
    window = llama_cpp.llama_model_n_swa(llm.model)
    if llama_cpp.llama_model_is_hybrid(llm.model):
        # To set the recurrent state aside, `SoleMemory` needs exactly one sequence, and `main_memory` gives it two.
        return MemoryFamily("snapshot" if window or llama_cpp.llama_n_seq_max(llm.ctx) == 2 else "hybrid")
    if not window:
        return MemoryFamily("dense")
    family = MemoryFamily("window", window)
    # Llama 4 attends within fixed chunks, and a saved range must not cross one.
    crosses_chunks = architecture(llm) == "llama4" and window % family.grid != 0
    return MemoryFamily("snapshot") if window < _MIN_WINDOW or crosses_chunks else family


def _is_causal_decoder(llm: Llama) -> bool:
    attention = llm.context_params.attention_type
    if attention == llama_cpp.LLAMA_ATTENTION_TYPE_UNSPECIFIED:
        causal = model_setting(llm, "attention.causal") not in ("false", False)
    else:
        causal = attention == llama_cpp.LLAMA_ATTENTION_TYPE_CAUSAL
    has_memory = not llm.model_params.vocab_only and llama_cpp.llama_get_memory(llm.ctx) is not None
    return causal and has_memory and not llama_cpp.llama_model_has_encoder(llm.model)


def rewinds_into_window(llm: Llama) -> bool:
    """Return whether a plain `Llama` will go back to positions whose sliding window may be gone."""
    return bool(llama_cpp.llama_model_n_swa(llm.model)) and not llama_cpp.llama_model_is_hybrid(llm.model)


def _pointer(buffer: Payload) -> "ctypes.Array[ctypes.c_uint8]":
    # ctypes refuses read-only buffers such as a mapped file; numpy gives their address.
    return ctypes.cast(np.frombuffer(buffer, np.uint8).ctypes.data, _BYTE_POINTER)  # type: ignore[return-value]
