"""The note on a segment: its place, its tokens, and a little text for listings."""

import struct
from typing import NamedTuple

import numpy as np

from llamakv.prefix.tokens import TOKEN_TYPE, Tokens

PREVIEW_TOKENS = 48
_HEAD = struct.Struct("<II")


class Segment(NamedTuple):
    start: int
    tokens: Tokens
    preview: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def pack(self) -> bytes:
        return _HEAD.pack(self.start, len(self.tokens)) + self.tokens.tobytes() + self.preview.encode()

    @classmethod
    def unpack(cls, note: bytes) -> "Segment | None":
        if len(note) < _HEAD.size:
            return None
        start, count = _HEAD.unpack_from(note)
        text_start = _HEAD.size + count * TOKEN_TYPE.itemsize
        if text_start > len(note):
            return None
        tokens = np.frombuffer(note, TOKEN_TYPE, count, _HEAD.size)
        return cls(start, tokens, note[text_start:].decode(errors="replace"))
