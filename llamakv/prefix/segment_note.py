"""The note on a segment: its place, its tokens, and their text for listings."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

PREVIEW_TOKENS = 48
_HEAD = struct.Struct("<II")
_TOKEN_BYTES = 8
BOILERPLATE = b"\x1f"
"""In a spelling, it stands for a token that the chat template wrote."""
# UTF-8 has no use for this byte.
_BEFORE_PIECE = b"\xff"


def pack_spelling(pieces: Iterable[bytes]) -> bytes:
    return b"".join(_BEFORE_PIECE + piece.replace(_BEFORE_PIECE, b"") for piece in pieces)


class SegmentNote(NamedTuple):
    """The tokens stay packed here, so that listing a cache need not load numpy."""

    start: int
    packed_tokens: bytes
    preview: str = ""
    """The first tokens from where the writer's lookup entered the segment."""
    spelling: bytes = b""
    """The text of each token. Older segments have none."""

    @property
    def end(self) -> int:
        return self.start + len(self.packed_tokens) // _TOKEN_BYTES

    def packed_token(self, position: int) -> bytes:
        """Empty outside the segment."""
        offset = (position - self.start) * _TOKEN_BYTES
        return self.packed_tokens[offset : offset + _TOKEN_BYTES] if offset >= 0 else b""

    def pieces_from(self, position: int) -> list[bytes]:
        return self.spelling.split(_BEFORE_PIECE)[1 + position - self.start :]

    def pack(self) -> bytes:
        head = _HEAD.pack(self.start, self.end - self.start)
        return head + self.packed_tokens + self.preview.encode() + self.spelling

    @classmethod
    def unpack(cls, note: bytes) -> "SegmentNote | None":
        if len(note) < _HEAD.size:
            return None
        start, count = _HEAD.unpack_from(note)
        text_start = _HEAD.size + count * _TOKEN_BYTES
        if text_start > len(note):
            return None
        preview, mark, rest = note[text_start:].partition(_BEFORE_PIECE)
        return cls(start, note[_HEAD.size : text_start], preview.decode(errors="replace"), mark + rest)
