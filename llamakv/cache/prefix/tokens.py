"""Token sequences. An image or audio chunk stands in one as a run of negative numbers made from its hash."""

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
    return np.frombuffer(packed, TOKEN_TYPE)


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = first[:length] != second[:length]
    position = int(differs.argmax())
    return position if differs[position] else length


def media_tokens(content_key: str, positions: int) -> Tokens:
    """An even number for the chunk's first position and an odd one for the rest, so that its edges show."""
    number = int.from_bytes(hashlib.blake2b(content_key.encode(), digest_size=8).digest(), "little") >> 3
    first = -2 * (number | 1 << 60)
    return as_tokens([first] + [first + 1] * (positions - 1))


def splits_media(tokens: Tokens, position: int) -> bool:
    return position < len(tokens) and bool(tokens[position] < 0 and tokens[position] & 1)


def edge_before(tokens: Tokens, position: int) -> int:
    while position > 0 and splits_media(tokens, position):
        position -= 1
    return position


def edge_after(tokens: Tokens, position: int) -> int:
    while splits_media(tokens, position):
        position += 1
    return position


def blocks(tokens: Tokens, grid: int, start: int = 0) -> Iterator[tuple[int, int]]:
    """The grid blocks from `start` on; the last can end past the tokens. A chunk on a grid line is its own block."""
    while start < len(tokens):
        line = (start // grid + 1) * grid
        before = edge_before(tokens, line)
        end = before if before > start else edge_after(tokens, line)
        yield start, end
        start = end
