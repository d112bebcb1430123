"""The note in a segment's header: its place, its tokens, their text, and where they came from."""

import json
import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from llamakv.settings import PromptSource

PREVIEW_TOKENS = 48
_HEAD = struct.Struct("<II")
TOKEN_BYTES = 8
BOILERPLATE = b"\x1f"
"""In a spelling, this opens the text of a control token, or of one that the chat template wrote."""
# UTF-8 has no use for these bytes.
_BEFORE_PIECE, _BEFORE_SOURCE = b"\xff", b"\xfe\xfe"


def pack_spelling(pieces: Iterable[bytes]) -> bytes:
    return b"".join(_BEFORE_PIECE + piece.translate(None, b"\xfe\xff") for piece in pieces)


def with_source(note: bytes, source: PromptSource | None) -> bytes:
    """Returns a note of any kind with the source at its end."""
    return note + _BEFORE_SOURCE + json.dumps(source).encode() if source else note


def split_source(note: bytes) -> tuple[bytes, PromptSource | None]:
    """Returns a note without its source, and that source. Notes from before sources were kept have none."""
    rest, mark, packed = note.rpartition(_BEFORE_SOURCE)
    source = _unpack_source(packed) if mark else None
    return (rest, source) if source else (note, None)


@lru_cache(maxsize=1024)
def _unpack_source(packed: bytes) -> PromptSource | None:
    try:
        kind, name, turn = json.loads(packed)
    except (ValueError, TypeError, RecursionError):
        return None
    return PromptSource(kind, name, turn) if all(isinstance(each, str) for each in (kind, name, turn)) else None


class SegmentHeader(NamedTuple):
    """The tokens stay packed here, so that listing a cache need not load numpy."""

    start: int
    packed_tokens: bytes
    preview: str = ""
    """The text of the first tokens, which is all the text that a segment without a spelling has."""
    spelling: bytes = b""
    """The text of each token. Older segments have none."""
    source: PromptSource | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.packed_tokens) // TOKEN_BYTES

    def packed_token(self, position: int) -> bytes:
        """Empty outside the segment."""
        offset = (position - self.start) * TOKEN_BYTES
        return self.packed_tokens[offset : offset + TOKEN_BYTES] if offset >= 0 else b""

    def tokens_between(self, start: int, end: int) -> bytes:
        return self.packed_tokens[(start - self.start) * TOKEN_BYTES : (end - self.start) * TOKEN_BYTES]

    def pieces_from(self, position: int) -> list[bytes]:
        return self.spelling.split(_BEFORE_PIECE)[1 + position - self.start :]

    def until(self, end: int) -> "SegmentHeader":
        """Returns the note of the tokens before `end`. It has no preview, which could reach beyond them."""
        spelling = pack_spelling(self.pieces_from(self.start)[: end - self.start])
        return SegmentHeader(self.start, self.tokens_between(self.start, end), "", spelling, self.source)

    def pack(self) -> bytes:
        head = _HEAD.pack(self.start, self.end - self.start)
        return with_source(head + self.packed_tokens + self.preview.encode() + self.spelling, self.source)

    @classmethod
    def unpack(cls, note: bytes) -> "SegmentHeader | None":
        if len(note) < _HEAD.size:
            return None
        start, count = _HEAD.unpack_from(note)
        text_start = _HEAD.size + count * TOKEN_BYTES
        if text_start > len(note):
            return None
        text, source = split_source(note[text_start:])
        preview, mark, rest = text.partition(_BEFORE_PIECE)
        return cls(start, note[_HEAD.size : text_start], preview.decode(errors="replace"), mark + rest, source)
