"""Reads and rewrites the bytes in which llama.cpp saves a range of tokens. No other module looks inside them.

The layout is that of `state_write` in llama.cpp's `llama-kv-cache.cpp`. Its numbers are 32-bit *words*:

- A magic number and the sequence's id.
- One *part* for each attention cache. A dense model has one, and a sliding-window model has two.
- For a hybrid, whose one part comes first, the headers of an empty recurrent state.

A part has its numbers of streams and of cells, and an empty one has nothing else. Each cell's description follows, and
then whether V is transposed, the number of layers and two sizes of rotations. Last come every layer's K and every
layer's V, each after a header of three words. With flash attention, V has a row for each cell, as K has. Without it,
V is transposed, and has a row for each channel.

Bytes that do not fit this layout to the last one are never rewritten.
"""

import struct
from collections.abc import Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from llamakv.cache.store.entry import Payload
from llamakv.cache.store.ram import allocate, join

Array = npt.NDArray[Any]

CELL_WORDS = (3, 6)
"""A cell has a position, a count of sequences and one sequence. Some models add a place in an image and a token."""
# By the name of a memory family: how many attention caches it has, and whether a recurrent state follows them.
_PARTS = {"dense": (1, False), "window": (2, False), "hybrid": (1, True)}
# By ggml's number for a type, the bytes of F32, F16 and BF16. llama.cpp cannot transpose a quantized V.
_FLOAT_BYTES = {0: 4, 1: 2, 30: 2}
_F16 = 1
_WORD_BYTES = 4
_CACHE_LINE_BYTES = 64
_STATE_HEADER = _PART_HEADER = struct.Struct("<2I")
_LAYERS_HEADER = struct.Struct("<4I")
_TENSOR_HEADER = _RECURRENT_HEADER = struct.Struct("<3I")
_MOST_LAYERS = 1024
_MOST_RECURRENT_HEADER_BYTES = 32
# Rounding makes two computations of a tensor differ by about a hundredth, and a wrong layout by more than its size.
_MOST_RELATIVE_ERROR = 0.25


class _Tensor(NamedTuple):
    """Where one layer's K or V lies in a state."""

    start: int
    """The offset of its header."""
    type: int
    size: int
    """The bytes of a cell's row, or in a transposed V, of one number."""
    channels: int
    """This is 0 unless the tensor is transposed."""
    cells: int

    @property
    def data_start(self) -> int:
        return self.start + _TENSOR_HEADER.size

    @property
    def end(self) -> int:
        return self.data_start + self.cells * self.size * (self.channels or 1)

    def view(self, state: Payload) -> Array:
        """Return its bytes, in an array whose last axis but one runs over the cells."""
        shape = (self.channels, self.cells, self.size) if self.channels else (self.cells, self.size)
        return np.ndarray(shape, np.uint8, state, self.data_start)

    def numbers(self, state: Payload) -> Array:
        """Return the numbers of a floating-point tensor as unsigned integers, with a row for each cell."""
        data = self.view(state).view(f"<u{_FLOAT_BYTES[self.type]}")
        return data[:, :, 0].T if self.channels else data


class _Part(NamedTuple):
    """Where one attention cache lies in a state."""

    start: int
    end: int
    cells: Array
    """A row of words for each cell, which begins with its position."""
    is_transposed: bool = False
    keys: Sequence[_Tensor] = ()
    values: Sequence[_Tensor] = ()

    @property
    def layers_start(self) -> int:
        return self.start + _PART_HEADER.size + int(self.cells.nbytes)


def cut_range(payload: Payload, family: str, start: int, end: int, new_end: int) -> list[Array] | None:
    """Return the state of the tokens [start, new_end), given that of [start, end), or None if it is not understood.

    `family` is the name of the memory family in the stored identity. The result is a list of arrays whose bytes make up
    the state. Most are views of `payload`.
    """
    if not len(payload):  # The segments of a recurrent model hold only tokens.
        return []
    parts = _parts_of(payload, family)
    if parts is None:
        return None
    data = np.frombuffer(payload, np.uint8)
    arrays = [data[: _STATE_HEADER.size]]
    for part in parts:
        positions = part.cells[:, 0]
        if ((positions < start) | (positions >= end)).any():
            return None
        is_kept = positions < new_end
        count = int(is_kept.sum())
        arrays.append(np.array([1, count], "<u4"))
        if count:
            # Cells nearly always lie in the order of their positions, and a slice copies nothing.
            kept = slice(count) if is_kept[:count].all() else is_kept
            arrays += [part.cells[kept], data[part.layers_start : part.keys[0].start]]
            for tensor in (*part.keys, *part.values):
                arrays += [data[tensor.start : tensor.data_start], tensor.view(payload)[..., kept, :]]
    return [*arrays, data[parts[-1].end :]]


def without_window(payload: Payload) -> Payload | None:
    """Return a sliding-window model's state without its sliding layers' cells, or None if it is not understood."""
    parts = _parts_of(payload, "window")
    return join(payload[: parts[1].start], _PART_HEADER.pack(1, 0)) if parts else None


def window_cell_at(payload: Payload, position: int) -> Payload | None:
    """Return the sliding layers' part of one token's state, moved to `position`, or None if it is not understood."""
    parts = _parts_of(payload, "window")
    if parts is None:
        return None
    start = parts[1].start
    cell = start + _PART_HEADER.size
    moved = position.to_bytes(_WORD_BYTES, "little")
    return join(payload[: _STATE_HEADER.size], payload[start:cell], moved, payload[cell + _WORD_BYTES :])


# Flash attention on and off


def may_have_layout(payload: Payload, *, is_transposed: bool) -> bool:
    """Return False if V certainly does not have this layout. This reads a few words, so every load can afford it."""
    try:
        start = _STATE_HEADER.size
        if not _PART_HEADER.unpack_from(payload, start)[1]:  # All of the model's layers have a sliding window.
            start += _PART_HEADER.size
        _, count = _PART_HEADER.unpack_from(payload, start)
        for cell_words in CELL_WORDS:
            offset = start + _PART_HEADER.size + count * cell_words * _WORD_BYTES
            flag, layers, _, _ = _LAYERS_HEADER.unpack_from(payload, offset)
            if flag == is_transposed and 0 < layers <= _MOST_LAYERS:
                return True
    except struct.error:
        pass
    return False


def with_layout(payload: Payload, family: str, *, is_transposed: bool) -> Payload | None:
    """Return a state whose V is transposed or not, as asked, or None if the state is not understood.

    Both layouts take the same room, so every tensor keeps its offset.
    """
    parts = _parts_of(payload, family)
    if parts is None or any(tensor.type not in _FLOAT_BYTES for part in parts for tensor in part.values):
        return None
    parts = [part for part in parts if part.keys and part.is_transposed != is_transposed]
    if not parts:
        return payload
    result = allocate(len(payload))
    source, target = np.frombuffer(payload, np.uint8), np.frombuffer(result, np.uint8)
    done = 0
    for part in parts:
        target[done : part.keys[-1].end] = source[done : part.keys[-1].end]
        result[part.layers_start] = is_transposed
        for old in part.values:
            if is_transposed:
                size = _FLOAT_BYTES[old.type]
                new = old._replace(size=size, channels=old.size // size)
            else:
                new = old._replace(size=old.size * old.channels, channels=0)
            _TENSOR_HEADER.pack_into(result, new.start, new.type, new.size, new.channels)
            _copy_transposed(old.numbers(payload), new.numbers(result))
        done = part.end
    target[done:] = source[done:]
    return result


def _copy_transposed(source: Array, target: Array) -> None:
    """Copy between two arrays of one shape, of which one lies in memory by rows and the other by columns.

    A row's size is mostly a power of two, so that a column falls into a few sets of the CPU's cache. Going through
    slightly longer rows is therefore two to four times as quick.
    """
    if not source.flags.c_contiguous:
        source, target = source.T, target.T
    rows, columns = source.shape
    padded = np.empty((rows, columns + _CACHE_LINE_BYTES // source.itemsize), source.dtype)[:, :columns]
    padded[:] = source
    np.copyto(target.T, padded.T)


def converts_rightly(with_flash: Payload, without_flash: Payload, family: str) -> bool:
    """Return whether `with_layout` turns each of these into the other, which llama.cpp saved for the same tokens."""
    transposed = with_layout(with_flash, family, is_transposed=True)
    in_rows = with_layout(without_flash, family, is_transposed=False)
    if transposed is None or in_rows is None:
        return False
    return _are_alike(transposed, without_flash, family) and _are_alike(in_rows, with_flash, family)


def _are_alike(first: Payload, second: Payload, family: str) -> bool:
    """Return whether two states have the same bytes, but for the rounding of their tensors."""
    parts = _parts_of(first, family)
    if parts is None or len(first) != len(second):
        return False
    done = 0
    for tensor in (tensor for part in parts for tensor in (*part.keys, *part.values)):
        if first[done : tensor.data_start] != second[done : tensor.data_start]:
            return False
        if tensor.type in _FLOAT_BYTES:
            expected = _floats(tensor, second)
            error = np.linalg.norm(_floats(tensor, first) - expected)
            if not error <= _MOST_RELATIVE_ERROR * np.linalg.norm(expected):
                return False
        done = tensor.end
    return first[done:] == second[done:]


def _floats(tensor: _Tensor, state: Payload) -> Array:
    numbers = tensor.numbers(state)
    if tensor.type == _F16:
        return numbers.view("<f2").astype(np.float32)
    # A BF16 number is the upper half of an F32 one.
    words: Array = numbers.astype("<u4") << 8 * (_WORD_BYTES - numbers.itemsize)
    return words.view("<f4")


# Tensors for packing


class FloatTensor(NamedTuple):
    """Where one layer's K or V lies in a state, as a matrix of floating-point numbers."""

    offset: int
    type: int
    """ggml's number for the type, which is F32, F16 or BF16."""
    cells: int
    channels: int
    is_transposed: bool
    is_key: bool = False

    @property
    def end(self) -> int:
        return self.offset + self.cells * self.channels * _FLOAT_BYTES[self.type]

    def bits(self, state: Payload) -> Array:
        """Return a view of the numbers as unsigned integers, with a row for each cell."""
        order: Literal["C", "F"] = "F" if self.is_transposed else "C"
        return np.ndarray((self.cells, self.channels), f"<u{_FLOAT_BYTES[self.type]}", state, self.offset, order=order)


def float_tensors(payload: Payload, family: str) -> list[tuple[FloatTensor, Array]]:
    """Return each tensor that is not quantized, with its cells' positions. A state that is not understood has none."""
    found = []
    for part in _parts_of(payload, family) or ():
        for index, tensor in enumerate((*part.keys, *part.values)):
            if tensor.type in _FLOAT_BYTES and tensor.size:
                channels = tensor.channels or tensor.size // _FLOAT_BYTES[tensor.type]
                is_transposed, is_key = bool(tensor.channels), index < len(part.keys)
                place = FloatTensor(tensor.data_start, tensor.type, tensor.cells, channels, is_transposed, is_key)
                if place.end != tensor.end:
                    return []
                found.append((place, part.cells[:, 0]))
    return found


# A sequence that llama.cpp saves without its id


def room_for_ids(cells: int) -> int:
    """Return how many bytes `with_sequence_ids` adds to a state that has this many cells in all its parts."""
    return _WORD_BYTES * cells


def with_sequence_ids(buffer: memoryview, room: int, window_bytes: int, cell_words: int) -> memoryview | None:
    """Rewrite the state in `buffer[room:]`, in place, so that its cells belong to sequence 0, and return it.

    llama.cpp leaves a sequence's id out of each cell if that id is beyond the context's own. Each cell thus gains a
    word, and the state grows backwards into `room`. The result is None if that is too small, or if the cells do not
    fit `cell_words`. `window_bytes` is the size of a state of the sliding layers alone, or 0 if there are none.
    """
    saved = buffer[room:]
    starts = [_STATE_HEADER.size]
    if window_bytes:
        starts.append(len(saved) - window_bytes + _STATE_HEADER.size)
    counts = [_PART_HEADER.unpack_from(saved, start)[1] for start in starts]
    growth = room_for_ids(sum(counts))
    if growth > room:
        return None
    state = buffer[room - growth :]
    _STATE_HEADER.pack_into(state, 0, _STATE_HEADER.unpack_from(saved)[0], 0)
    position = _STATE_HEADER.size
    for start, end, count in zip(starts, [*starts[1:], len(saved)], counts, strict=True):
        cells_start = start + _PART_HEADER.size
        data_start = cells_start + count * (cell_words - 1) * _WORD_BYTES
        if data_start > end:
            return None
        cells = np.zeros((count, cell_words), "<u4")
        cells[:, :-1] = np.frombuffer(saved[cells_start:data_start], "<u4").reshape(count, cell_words - 1)
        cells[:, 1] = 1
        opening = bytes(saved[start:cells_start]) + cells.tobytes()
        state[position : position + len(opening)] = opening
        position += len(opening)
        if position != growth + data_start:  # The last part's KV is in its place already.
            state[position : position + end - data_start] = saved[data_start:end]
        position += end - data_start
    return state


# Parsing


class _LayoutError(Exception):
    """The bytes do not have the layout that was tried."""


def _parts_of(payload: Payload, family: str) -> list[_Part] | None:
    """Return the attention parts of a state, or None unless its bytes fit just one layout."""
    if family not in _PARTS:
        return None
    count, has_recurrent_part = _PARTS[family]
    readings = []
    # The bytes do not say how wide a cell is, nor whether V is stored, which it is not under latent attention.
    for cell_words, has_values in product(CELL_WORDS, (True, False)):
        parts: list[_Part] = []
        try:
            for _ in range(count):
                start = parts[-1].end if parts else _STATE_HEADER.size
                parts.append(_part_at(payload, start, cell_words, has_values=has_values))
            rest = payload[parts[-1].end :]
            if _is_empty_recurrent_state(rest) if has_recurrent_part else not len(rest):
                readings.append(parts)
        except (_LayoutError, struct.error):
            continue
    return readings[0] if len(readings) == 1 else None


def _part_at(payload: Payload, start: int, cell_words: int, *, has_values: bool) -> _Part:
    streams, count = _PART_HEADER.unpack_from(payload, start)
    cells_start = start + _PART_HEADER.size
    offset = cells_start + count * cell_words * _WORD_BYTES
    if streams != 1 or offset > len(payload):
        raise _LayoutError
    cells = np.frombuffer(payload[cells_start:offset], "<u4").reshape(count, cell_words)
    if not count:
        return _Part(start, offset, cells)
    is_transposed, layers, _, _ = _LAYERS_HEADER.unpack_from(payload, offset)
    if is_transposed > 1 or not 0 < layers <= _MOST_LAYERS or (cells[:, 1] != 1).any():
        raise _LayoutError
    offset += _LAYERS_HEADER.size
    tensors = []
    for index in range(2 * layers if has_values else layers):
        # Where a tensor has rows for its cells, the last two words are one 64-bit size of such a row.
        kind, size, channels = _TENSOR_HEADER.unpack_from(payload, offset)
        tensors.append(_Tensor(offset, kind, size, channels, count))
        offset = tensors[-1].end
        if bool(channels) != bool(is_transposed and index >= layers) or offset > len(payload):
            raise _LayoutError
    return _Part(start, offset, cells, bool(is_transposed), tensors[:layers], tensors[layers:])


def _is_empty_recurrent_state(rest: Payload) -> bool:
    """Return whether these bytes are the headers of a recurrent state that has no cells."""
    cells, is_transposed, layers = _RECURRENT_HEADER.unpack_from(rest)
    most_bytes = _RECURRENT_HEADER.size + _MOST_RECURRENT_HEADER_BYTES * min(layers, _MOST_LAYERS)
    return not (cells or is_transposed) and len(rest) <= most_bytes
