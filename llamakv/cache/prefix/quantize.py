"""Rounds one tensor of KV to a byte for each number, and turns those bytes back into numbers.

Every rounded number is a *level* of one fixed table, which has a row of evenly spaced levels for each of 256 spacings.
A channel has an *origin* in that table, and each of its numbers has a *code*, which counts levels from there. Restoring
is thus one lookup for each number, which is several times quicker than numpy's conversion to F16.

The lowest bit of every level is set. In computed KV that bit is random, so a cell that has it in all its channels has
been rounded before. That holds wherever the cell has been since, and such a cell is never rounded again.
"""

import functools
import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from llamakv.cache.prefix.state_bytes import Array

# By ggml's number for a type.
_FLOAT_TYPES: dict[int, Any] = {0: np.float32, 1: np.float16, 30: ml_dtypes.bfloat16}
_SPACINGS_PER_OCTAVE = 8
_SPACINGS = np.exp2(np.arange(256) / _SPACINGS_PER_OCTAVE - 20).astype(np.float32)
# With a power of two, the middles of all rows would compete for the same few lines of the CPU's cache.
_LEVELS_PER_ROW = 4320
_LARGEST_CODE = 255
_USUAL_CODE = 128
# A state does not say how wide a head is, but nearly every width is a multiple of this.
_HEAD_CHANNELS = 64
# The table indices of this many numbers stay in the CPU's cache, and take long enough that two threads seldom meet.
_CHUNK_NUMBERS = 2**17
_BUFFER_NUMBERS = 128


class Quantized(NamedTuple):
    """A tensor in its rounded form.

    A *stack* is several tensors of one shape. Its arrays have one more axis, and its whole cells are joined.
    """

    origins: Array
    """For each channel, the index in the table of the level whose code is 0."""
    codes: Array
    """A byte for each number, with a row for each cell."""
    is_whole: Array
    """For each cell, whether it is kept to the bit. Its codes then mean nothing."""
    whole_cells: Array

    def only(self, is_kept: Array) -> "Quantized":
        """Return some of the cells, with the same numbers. The origins are new, since the old tell of the others."""
        levels = self.codes[is_kept & ~self.is_whole] + self.origins.astype(np.int32)
        return _coded(levels, self.is_whole[is_kept], self.whole_cells[is_kept[self.is_whole]])


def was_rounded(bits: Array) -> Array:
    """Return for each cell whether it has the mark that rounding leaves."""
    marks: Array = (np.bitwise_and.reduce(bits, axis=1) & 1).astype(bool)
    return marks


def quantize(bits: Array, ggml_type: int, step: float, is_whole: Array) -> Quantized | None:
    """Round a tensor, or return None if it has no cell to round or a number that the table cannot hold.

    Args:
        bits: The numbers as unsigned integers, with a row for each cell.
        step: The spacing of the levels, as a share of a head's standard deviation around its channels' means.
        is_whole: Which cells to keep as they are.
    """
    is_whole = is_whole | was_rounded(bits)
    if is_whole.all():
        return None
    values = bits[~is_whole].view(_FLOAT_TYPES[ggml_type]).astype(np.float32)
    lowest, highest = values.min(axis=0), values.max(axis=0)
    largest = np.maximum(highest, -lowest)
    if not (largest < _SPACINGS[-1] * _USUAL_CODE).all():  # NaN fails this too.
        return None
    head = math.gcd(bits.shape[1], _HEAD_CHANNELS)
    spread = np.sqrt(values.var(axis=0).reshape(-1, head).mean(axis=1)).repeat(head)
    # A channel gets a wider spacing if its range would not fit in a byte, or would lie beyond the row's ends.
    least = np.maximum((highest - lowest) / (_LARGEST_CODE - 1), largest / (_LEVELS_PER_ROW // 2 - _LARGEST_CODE))
    rows = np.searchsorted(_SPACINGS, np.maximum(step * spread, least)).clip(max=len(_SPACINGS) - 1)
    values /= _SPACINGS[rows]
    levels = np.floor(values, out=values).astype(np.int32)
    levels += (rows * _LEVELS_PER_ROW + _LEVELS_PER_ROW // 2).astype(np.int32)
    return _coded(levels, is_whole, bits[is_whole])


def _coded(levels: Array, is_whole: Array, whole_cells: Array) -> Quantized:
    """Return a tensor whose rounded cells have these indices in the table."""
    origins = np.zeros(levels.shape[1], np.int32)
    if len(levels):
        # With every channel's mean at the same code, one table of frequencies serves all channels.
        centred = np.rint(levels.mean(axis=0)).astype(np.int32) - _USUAL_CODE
        origins = centred.clip(levels.max(axis=0) - _LARGEST_CODE, levels.min(axis=0))
    codes = np.full((len(is_whole), len(origins)), _USUAL_CODE, np.uint8)
    codes[~is_whole] = levels - origins
    return Quantized(origins, codes, is_whole, whole_cells)


def dequantize(stack: Quantized, ggml_type: int, target: Array) -> None:
    """Write the numbers of a stack of tensors into `target`, where each lies in memory by rows or by columns."""
    table = _table(ggml_type)
    is_by_rows = target[0].flags.c_contiguous
    codes, rows = (stack.codes, target) if is_by_rows else (stack.codes.swapaxes(1, 2), target.swapaxes(1, 2))
    origins = stack.origins.astype(np.intp)
    count = max(1, _CHUNK_NUMBERS // rows.shape[2])
    # With its usual buffer, numpy copies the origins once for each row, which takes longer than adding them.
    usual_buffer = np.setbufsize(_BUFFER_NUMBERS)
    try:
        for start in range(0, rows.shape[1], count):
            chunk = slice(start, start + count)
            indices = codes[:, chunk].astype(np.intp)
            indices += origins[:, None] if is_by_rows else origins[:, chunk, None]
            if len(rows) == 1:
                table.take(indices, out=rows[:, chunk], mode="clip")  # The default mode copies its output.
            else:  # There are gaps between the tensors, and `take` would copy such an output both in and out.
                rows[:, chunk] = table.take(indices, mode="clip")
    finally:
        np.setbufsize(usual_buffer)
    if len(stack.whole_cells):
        target[stack.is_whole] = stack.whole_cells


@functools.cache
def _table(ggml_type: int) -> Array:
    """Return the bits of every level, row after row."""
    float_type = _FLOAT_TYPES[ggml_type]
    # Levels lie halfway between the multiples of their spacing. A level of 0 would become a subnormal number.
    levels = np.outer(_SPACINGS, np.arange(_LEVELS_PER_ROW, dtype=np.float32) - (_LEVELS_PER_ROW - 1) / 2)
    largest = float(ml_dtypes.finfo(float_type).max)
    numbers = levels.clip(-largest, largest).astype(float_type).ravel()
    table: Array = numbers.view(f"<u{numbers.itemsize}") | 1
    return table
