"""Packs the saved KV of a range to about a third of its size, with a small loss, and unpacks it.

`quantize.py` rounds each tensor to a byte for each number, and Zstandard's Huffman stage codes those bytes. All other
bytes of the state are kept as they are. docs/format.md describes the payload.
"""

import struct
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

from llamakv.cache.prefix.quantize import Quantized, dequantize, quantize, was_rounded
from llamakv.cache.prefix.state_bytes import Array, FloatTensor, cut_range, float_tensors
from llamakv.cache.store.disk import helper_thread
from llamakv.cache.store.entry import PACKED_MAGIC, Payload, is_packed
from llamakv.cache.store.faults import DamagedError
from llamakv.cache.store.ram import allocate

FORMAT_VERSION = 1
# The magic, the version, a checksum of all that follows it, and the number of tensors.
_HEADER = struct.Struct("<12sI8sI")
_CHECKED_FROM = 24
# How many plain bytes come before the tensor, its type, cells and channels, whether it is transposed, its frame's size.
_TENSOR_HEADER = struct.Struct("<Q5I")

# Attention leans heavily on a prompt's first tokens, the "attention sinks", so they are kept to the bit.
_WHOLE_TOKENS = 4
# A smaller saving is not worth any loss.
_LARGEST_SHARE = 0.75
_TWO_THREADS_FROM_BYTES = 2**20
_MOST_STACKED_NUMBERS = 250_000
# Codes hardly ever repeat in runs, and a frame without matches decodes fastest.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6)


class _Frame(NamedTuple):
    """One tensor of a packed payload, and its place in the state."""

    tensor: FloatTensor
    compressed: Payload


def has_loss(payload: Payload, family: str) -> bool:
    """Return whether a range is packed, or holds cells that were unpacked and then saved again at full size."""
    return is_packed(payload) or first_rounded(payload, family) is not None


def first_rounded(payload: Payload, family: str) -> int | None:
    """Return the first position in a range whose cell has been rounded, or None. One that cannot be read has none."""
    try:
        state = unpack(payload)
    except DamagedError:
        return None
    tensors = float_tensors(state, family)
    rounded = (positions[was_rounded(tensor.bits(state))] for tensor, positions in tensors[:1] + tensors[-1:])
    return min((int(positions.min()) for positions in rounded if len(positions)), default=None)


def pack(payload: Payload, family: str, start: int, key_step: float, value_step: float) -> Payload:
    """Return the packed form of a range that begins at the position `start`, or else `payload` itself.

    A payload stays as it is if it is packed already, is not understood, or would hardly shrink. `family` is the name
    of the memory family, and the steps are those of `quantize`, for K and for V.
    """
    tensors = [] if is_packed(payload) else float_tensors(payload, family)
    if not tensors or any(positions.min() < start for _, positions in tensors):
        return payload
    frames = []
    for tensor, positions in tensors:
        step = key_step if tensor.is_key else value_step
        if quantized := quantize(tensor.bits(payload), tensor.type, step, positions < _WHOLE_TOKENS):
            frames.append(_compress(tensor, quantized))
    packed = _assemble(payload, frames)
    return packed if len(packed) <= _LARGEST_SHARE * len(payload) else payload


def unpack(payload: Payload) -> Payload:
    """Return the state that a packed payload stands for, or any other payload as it is.

    Raise DamagedError if it is damaged, or is in an unknown version of the format.
    """
    if not is_packed(payload):
        return payload
    try:
        frames, plain_parts = _parse(payload)
        last_offset, last_part = plain_parts[-1]
        state = allocate(last_offset + len(last_part))
        for offset, part in plain_parts:
            state[offset : offset + len(part)] = part
        waiting = iter(_stacks(frames))
        if len(state) < _TWO_THREADS_FROM_BYTES:
            _fill(state, waiting)
            return state
        with helper_thread("llamakv-unpacker") as pool:
            helper = pool.submit(_fill, state, waiting)
            _fill(state, waiting)
            helper.result()
    except (struct.error, zstandard.ZstdError, KeyError, ValueError, OverflowError) as error:
        raise DamagedError(f"it cannot be unpacked: {error}") from error
    return state


def cut_packed(payload: Payload, family: str, start: int, end: int, new_end: int) -> list[Array] | None:
    """Do what `cut_range` does to a packed payload. The result is packed, and nothing in it is rounded again."""
    try:
        state = unpack(payload)
    except DamagedError:
        return None
    arrays = cut_range(state, family, start, end, new_end)
    if arrays is None:
        return None
    shorter = b"".join(array.tobytes() for array in arrays)
    frames = {frame.tensor.offset: frame for frame in _parse(payload)[0]}
    remaining = [(old, positions) for old, positions in float_tensors(state, family) if positions.min() < new_end]
    cut_frames = []
    for (old, positions), (new, _) in zip(remaining, float_tensors(shorter, family), strict=True):
        if old.offset in frames:
            stack = _decompress([frames[old.offset]], state, zstandard.ZstdDecompressor())
            quantized = Quantized(stack.origins[0], stack.codes[0], stack.is_whole[0], stack.whole_cells)
            cut_frames.append(_compress(new, quantized.only(positions < new_end)))
    return [np.frombuffer(_assemble(shorter, cut_frames), np.uint8)]


def _compress(tensor: FloatTensor, quantized: Quantized) -> _Frame:
    """Code a rounded tensor as one Zstandard frame."""
    origins = quantized.origins.astype("<u4").view(np.uint8).reshape(-1, 4)
    codes = quantized.codes.T if tensor.is_transposed else quantized.codes
    sections = [origins.T.tobytes() + quantized.is_whole.tobytes(), codes.tobytes(), quantized.whole_cells.tobytes()]
    compressor = zstandard.ZstdCompressor(compression_params=_HUFFMAN_ONLY).compressobj(sum(map(len, sections)))
    # A block has one table of frequencies, so each section starts a new one.
    blocks = [compressor.compress(each) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for each in sections]
    return _Frame(tensor, b"".join(blocks) + compressor.flush())


def _decompress(frames: list[_Frame], state: Payload, decompressor: zstandard.ZstdDecompressor) -> Quantized:
    """Undo `_compress` for a stack of tensors. Raise ValueError if a section does not have the size that it needs."""
    tensor, count = frames[0].tensor, len(frames)
    joined = b"".join(decompressor.decompress(frame.compressed) for frame in frames)
    data = np.frombuffer(joined, np.uint8).reshape(count, -1)
    origins_end = 4 * tensor.channels
    codes_start = origins_end + tensor.cells
    codes_end = codes_start + tensor.cells * tensor.channels
    origins = data[:, :origins_end].reshape(count, 4, tensor.channels).swapaxes(1, 2).copy().view("<u4")[..., 0]
    is_whole = data[:, origins_end:codes_start] != 0
    codes = data[:, codes_start:codes_end]
    if tensor.is_transposed:
        codes = codes.reshape(count, tensor.channels, tensor.cells).swapaxes(1, 2)
    else:
        codes = codes.reshape(count, tensor.cells, tensor.channels)
    whole_cells = data[:, codes_end:].ravel().view(tensor.bits(state).dtype)
    return Quantized(origins, codes, is_whole, whole_cells.reshape(np.count_nonzero(is_whole), tensor.channels))


def _stacks(frames: list[_Frame]) -> list[list[_Frame]]:
    """Group small tensors that are alike and evenly spaced.

    Two threads that take small tensors one by one spend most of their time waiting for Python's lock.
    """
    stacks: list[list[_Frame]] = []
    for _, alike in groupby(frames, _shape_of):
        stacks.append([])
        for frame in alike:
            stack, tensor = stacks[-1], frame.tensor
            is_full = (len(stack) + 1) * tensor.cells * tensor.channels > _MOST_STACKED_NUMBERS
            if stack and (is_full or _spacing([stack[-1], frame]) != _spacing([*stack, frame])):
                stacks.append([])
            stacks[-1].append(frame)
    return stacks


def _shape_of(frame: _Frame) -> tuple[object, int]:
    """Return what the frames of a stack have in common: all of the tensor but its offset, and their plain size."""
    return frame.tensor[1:], zstandard.frame_content_size(frame.compressed)


def _spacing(frames: list[_Frame]) -> int:
    """Return the bytes from the first tensor of a stack to the second."""
    return frames[1].tensor.offset - frames[0].tensor.offset if len(frames) > 1 else 0


def _fill(state: Payload, stacks: Iterator[list[_Frame]]) -> None:
    """Write the numbers of tensors into a state. Several threads can share one iterator."""
    decompressor = zstandard.ZstdDecompressor()
    for frames in stacks:
        tensor = frames[0].tensor
        first = tensor.bits(state)
        shape, strides = (len(frames), *first.shape), (_spacing(frames), *first.strides)
        target = np.ndarray(shape, first.dtype, state, tensor.offset, strides)
        dequantize(_decompress(frames, state, decompressor), tensor.type, target)


def _assemble(state: Payload, frames: list[_Frame]) -> bytes:
    """Return the packed payload of a state, in which `frames` take the place of their tensors."""
    parts: list[Payload] = []
    done = 0
    for tensor, compressed in frames:
        shape = (tensor.type, tensor.cells, tensor.channels, tensor.is_transposed)
        header = _TENSOR_HEADER.pack(tensor.offset - done, *shape, len(compressed))
        parts += [header, state[done : tensor.offset], compressed]
        done = tensor.end
    checked = b"".join([len(frames).to_bytes(4, "little"), *parts, state[done:]])
    return _HEADER.pack(PACKED_MAGIC, FORMAT_VERSION, xxhash.xxh3_64_digest(checked), 0)[:_CHECKED_FROM] + checked


def _parse(payload: Payload) -> tuple[list[_Frame], list[tuple[int, Payload]]]:
    """Return the frames of a packed payload, and the bytes around them, each with its offset in the state."""
    view = memoryview(payload)
    _, version, checksum, count = _HEADER.unpack_from(view)
    if version != FORMAT_VERSION:
        raise DamagedError(f"it is packed in format {version}, and this llamakv reads format {FORMAT_VERSION}")
    if xxhash.xxh3_64_digest(view[_CHECKED_FROM:]) != checksum:
        raise DamagedError("its packed form fails its checksum")
    frames = []
    plain_parts: list[tuple[int, Payload]] = []
    position, done = _HEADER.size, 0
    for _ in range(count):
        plain_size, ggml_type, cells, channels, is_transposed, frame_size = _TENSOR_HEADER.unpack_from(view, position)
        frame_start = position + _TENSOR_HEADER.size + plain_size
        plain_parts.append((done, view[frame_start - plain_size : frame_start]))
        position = frame_start + frame_size
        tensor = FloatTensor(done + plain_size, ggml_type, cells, channels, bool(is_transposed))
        frames.append(_Frame(tensor, view[frame_start:position]))
        if not 0 < cells * channels < zstandard.frame_content_size(frames[-1].compressed):
            raise DamagedError("a packed tensor has the wrong size")
        done = tensor.end
    return frames, [*plain_parts, (done, view[position:])]
