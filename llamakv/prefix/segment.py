"""A stored token range, as matching sees it."""

from typing import NamedTuple

import numpy as np

from llamakv.prefix.segment_note import SegmentNote
from llamakv.prefix.tokens import TOKEN_TYPE, Tokens


class Segment(NamedTuple):
    start: int
    tokens: Tokens
    preview: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def pack(self) -> bytes:
        return SegmentNote(self.start, self.tokens.tobytes(), self.preview).pack()

    @classmethod
    def unpack(cls, note: bytes) -> "Segment | None":
        parts = SegmentNote.unpack(note)
        return cls(parts.start, np.frombuffer(parts.packed_tokens, TOKEN_TYPE), parts.preview) if parts else None
