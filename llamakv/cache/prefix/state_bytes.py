"""Reads the bytes in which llama.cpp saves a range of tokens, so that a stored segment can be cut without a model.

The layout is that of `state_write` in llama.cpp's `llama-kv-cache.cpp`. After a magic number and the sequence's id
comes one part for each attention cache: a dense model has one, and a sliding-window model has two. A hybrid has one,
followed by the headers of an empty recurrent state. Bytes that do not fit this layout to the last one are not cut.
"""

from itertools import product
from typing import Any

import numpy as np
import numpy.typing as npt

from llamakv.cache.store.entry import Payload
from llamakv.cache.store.ram import join

Array = npt.NDArray[Any]

# By the name of a memory family: how many attention caches it has, and whether a recurrent state follows them.
_PARTS = {"dense": (1, False), "window": (2, False), "hybrid": (1, True)}
# A cell has a position, a count of sequences and one sequence. Some models add a place in an image and a token.
_CELL_WORDS = (3, 6)
_MOST_LAYERS = 1024
_MOST_RECURRENT_HEADER_BYTES = 32
_HEADER_BYTES = 8
# A part opens with its numbers of streams and of cells, and an empty one has nothing else.
_EMPTY_PART = np.array([1, 0], "<u4").tobytes()
_ANY_POSITION = range(2**31)


def cut_range(payload: Payload, family: str, start: int, end: int, new_end: int) -> list[Array] | None:
    """Return the state of the tokens [start, new_end), given that of [start, end), or None if it is not understood.

    `family` is the name of the memory family in the stored identity. The result is a list of arrays whose bytes make up
    the state. Most are views of `payload`.
    """
    if not len(payload):  # The segments of a recurrent model hold only tokens.
        return []
    if family not in _PARTS:
        return None
    attention_parts, has_recurrent_part = _PARTS[family]
    results = []
    # The bytes do not say how wide a cell is, nor whether V is stored, which it is not under latent attention.
    for cell_words, has_values in product(_CELL_WORDS, (True, False)):
        reader = _StateReader(payload)
        try:
            arrays = [reader.words(2)]
            for _ in range(attention_parts):
                arrays += _cut_part(reader, range(start, end), new_end, cell_words, has_values=has_values)
            if has_recurrent_part:
                arrays += _empty_recurrent_state(reader)
        except _LayoutError:
            continue
        if not len(reader.rest):
            results.append(arrays)
    return results[0] if len(results) == 1 else None


def without_window(payload: Payload) -> Payload | None:
    """Return a sliding-window model's state without its sliding layers' cells, or None if it is not understood."""
    offset = _window_offset(payload)
    return join(payload[:offset], _EMPTY_PART) if offset else None


def window_cell_at(payload: Payload, position: int) -> Payload | None:
    """Return the sliding layers' part of one token's state, moved to `position`, or None if it is not understood."""
    offset = _window_offset(payload)
    if offset is None:
        return None
    cell_start = offset + len(_EMPTY_PART)
    moved = np.array([position], "<u4").tobytes()
    return join(payload[:_HEADER_BYTES], payload[offset:cell_start], moved, payload[cell_start + len(moved) :])


def _window_offset(payload: Payload) -> int | None:
    """Return where the sliding layers' part begins, or None unless the bytes fit just one layout."""
    offsets = set()
    for cell_words, has_values in product(_CELL_WORDS, (True, False)):
        reader = _StateReader(payload)
        try:
            reader.take(_HEADER_BYTES)
            _cut_part(reader, _ANY_POSITION, 0, cell_words, has_values=has_values)
            offset = len(payload) - len(reader.rest)
            _cut_part(reader, _ANY_POSITION, 0, cell_words, has_values=has_values)
        except _LayoutError:
            continue
        if not len(reader.rest):
            offsets.add(offset)
    return offsets.pop() if len(offsets) == 1 else None


def _cut_part(
    reader: "_StateReader", positions: range, new_end: int, cell_words: int, *, has_values: bool
) -> list[Array]:
    """Read the part of one attention cache, and return it without the cells from `new_end` on."""
    streams, count = reader.words(2).tolist()
    if streams != 1:
        raise _LayoutError
    if not count:
        return [np.array([1, 0], "<u4")]
    cells = reader.words(count * cell_words).reshape(count, cell_words)
    if (cells[:, 1] != 1).any() or cells[:, 0].min() < positions.start or cells[:, 0].max() >= positions.stop:
        raise _LayoutError
    is_kept = cells[:, 0] < new_end
    kept_count = int(is_kept.sum())
    # Cells nearly always lie in the order of their positions, and a slice copies nothing.
    kept = slice(kept_count) if is_kept[:kept_count].all() else is_kept

    header = reader.words(4)
    is_transposed, layers = header[:2].tolist()
    if is_transposed > 1 or layers > _MOST_LAYERS:
        raise _LayoutError
    arrays = [cells[kept], header]
    for index in range(2 * layers if has_values else layers):
        tensor_header = reader.words(3)
        _, size, channels = tensor_header.tolist()
        if is_transposed and index >= layers:
            # Without flash attention, V has a row for each channel, and `size` is that of one number.
            tensor = reader.take(channels * count * size).reshape(channels, count, size)[:, kept]
        elif channels:  # Here the two words are one 64-bit size of a cell's row.
            raise _LayoutError
        else:
            tensor = reader.take(count * size).reshape(count, size)[kept]
        arrays += [tensor_header, tensor]
    counts = np.array([1, kept_count], "<u4")
    return [counts, *arrays] if kept_count else [counts]


def _empty_recurrent_state(reader: "_StateReader") -> list[Array]:
    """Read the headers of a recurrent state that has no cells, and return them unchanged."""
    header = reader.words(3)
    cells, is_transposed, layers = header.tolist()
    if cells or is_transposed or len(reader.rest) > _MOST_RECURRENT_HEADER_BYTES * min(layers, _MOST_LAYERS):
        raise _LayoutError
    return [header, reader.take(len(reader.rest))]


class _LayoutError(Exception):
    """The bytes do not have the layout that was tried."""


class _StateReader:
    """A cursor over state bytes, which raises `_LayoutError` at their end. A word has 32 bits."""

    def __init__(self, payload: Payload) -> None:
        self.rest: Array = np.frombuffer(payload, np.uint8)

    def take(self, size: int) -> Array:
        if size > len(self.rest):
            raise _LayoutError
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def words(self, count: int) -> Array:
        return self.take(4 * count).view("<u4")
