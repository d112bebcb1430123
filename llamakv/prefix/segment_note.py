"""The note on a segment: its place, its tokens, and a little text for listings."""

import struct
from typing import NamedTuple

PREVIEW_TOKENS = 48
_HEAD = struct.Struct("<II")
_TOKEN_BYTES = 8


class SegmentNote(NamedTuple):
    """The tokens stay packed here, so that listing a cache need not load numpy."""

    start: int
    packed_tokens: bytes
    preview: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.packed_tokens) // _TOKEN_BYTES

    def packed_token(self, position: int) -> bytes:
        """Empty outside the segment."""
        offset = (position - self.start) * _TOKEN_BYTES
        return self.packed_tokens[offset : offset + _TOKEN_BYTES] if offset >= 0 else b""

    def pack(self) -> bytes:
        return _HEAD.pack(self.start, self.end - self.start) + self.packed_tokens + self.preview.encode()

    @classmethod
    def unpack(cls, note: bytes) -> "SegmentNote | None":
        if len(note) < _HEAD.size:
            return None
        start, count = _HEAD.unpack_from(note)
        text_start = _HEAD.size + count * _TOKEN_BYTES
        if text_start > len(note):
            return None
        return cls(start, note[_HEAD.size : text_start], note[text_start:].decode(errors="replace"))
