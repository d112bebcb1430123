"""Token sequences as arrays, and the blocks that they are cut into.

An image or audio chunk stands in a sequence as a run of negative numbers made from its hash, so it is matched like
text. No sequence may resume inside such a run.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

Tokens = npt.NDArray[np.int64]
TOKEN_TYPE = np.dtype("<i8")
NO_TOKENS: Tokens = np.empty(0, TOKEN_TYPE)


def as_tokens(ids: Sequence[int] | npt.NDArray[np.integer]) -> Tokens:
    return np.array(ids, dtype=TOKEN_TYPE)


def unpacked(packed: bytes) -> Tokens:
    """Return a read-only view of tokens that were stored as bytes."""
    return np.frombuffer(packed, TOKEN_TYPE)


def common_length(first: Tokens, second: Tokens) -> int:
    """Return the length of the longest common prefix of two sequences."""
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = first[:length] != second[:length]
    position = int(differs.argmax())
    return position if differs[position] else length


def media_tokens(content_key: str, positions: int) -> Tokens:
    """Return the stand-in tokens of a media chunk that takes this many positions.

    The first is even and the rest are odd, so that the chunk's edges show even between two equal chunks.
    """
    number = int.from_bytes(hashlib.blake2b(content_key.encode(), digest_size=8).digest(), "little") >> 3
    first = -2 * (number | (1 << 60))
    return as_tokens([first] + [first + 1] * (positions - 1))


def splits_media(tokens: Tokens, position: int) -> bool:
    """Return whether a cut before `position` would fall inside a media chunk."""
    return position < len(tokens) and bool(tokens[position] < 0 and tokens[position] & 1)


def edge_before(tokens: Tokens, position: int) -> int:
    """Return `position`, or the start of the media chunk that it falls inside."""
    while position > 0 and splits_media(tokens, position):
        position -= 1
    return position


def edge_after(tokens: Tokens, position: int) -> int:
    """Return `position`, or the end of the media chunk that it falls inside."""
    while splits_media(tokens, position):
        position += 1
    return position


def blocks(tokens: Tokens, grid: int, start: int = 0) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each block from `start` on. The last block can end past the tokens.

    Blocks end at multiples of `grid`, but a media chunk that lies across such a line is a block of its own.
    """
    while start < len(tokens):
        line = (start // grid + 1) * grid
        before = edge_before(tokens, line)
        end = before if before > start else edge_after(tokens, line)
        yield start, end
        start = end
