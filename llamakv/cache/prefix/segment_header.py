"""The note in a segment's header: its place, its tokens, their text, and where they came from.

The text that is stored with a segment, so that it can be listed and searched without the model.
"""

import json
import re
import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

from llamakv.settings import PromptSource

if TYPE_CHECKING:  # Listing a cache must not load numpy.
    from llamakv.cache.prefix.tokens import Tokens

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


# A segment can start or end in the middle of a template's line.
_LONGEST_LINE_TOKENS = 64
# Templates take these from the messages, so their source need not hold them.
_ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
_LITERAL_START = re.compile(r"""(?:['"\n>}]|\\n)\s*\Z""")
_LITERAL_END = re.compile(r"""\s*(?:['"\n<{]|\\n)""")
_LITERAL_MARGIN = 16


class TokenReader(Protocol):
    chat_template: str

    def contains(self, token: int) -> bool: ...

    def piece(self, token_id: int) -> bytes:
        """Empty for a control token."""

    def describe(self, tokens: "Tokens") -> str: ...

    def message_starts(self, tokens: "Tokens") -> list[int]: ...


def spell(reader: TokenReader, tokens: "Tokens", start: int, end: int) -> bytes:
    """The spelling of `tokens[start:end]`."""
    first = max(0, start - _LONGEST_LINE_TOKENS)
    nearby = tokens[first : end + _LONGEST_LINE_TOKENS]
    ids = nearby.tolist()
    pieces = {token: _piece(reader, token, nearby) for token in set(ids)}
    spelled: list[bytes] = []
    for line in _lines([pieces[token] for token in ids]):
        is_boilerplate = _is_boilerplate(b"".join(line).decode(errors="replace").strip(), reader.chat_template)
        spelled += [BOILERPLATE + piece for piece in line] if is_boilerplate else line
    return pack_spelling(spelled[start - first : end - first])


def _piece(reader: TokenReader, token: int, nearby: "Tokens") -> bytes:
    """Return the text of one of the `nearby` tokens, with `BOILERPLATE` before it if it is a control token."""
    is_in_vocabulary = reader.contains(token)
    if is_in_vocabulary and (piece := reader.piece(token)):
        return piece.replace(BOILERPLATE, b"")  # A user's text must not pass for the template's.
    description = reader.describe(nearby[nearby == token][:1]).encode()
    return BOILERPLATE + description if is_in_vocabulary else description


def _lines(pieces: list[bytes]) -> Iterator[list[bytes]]:
    """A control token is a line of its own."""
    line: list[bytes] = []
    for piece in pieces:
        if piece.startswith(BOILERPLATE):
            yield from (line, [piece])
            line = []
        elif b"\n" in piece:
            yield [*line, piece]
            line = []
        else:
            line.append(piece)
    yield line


def _is_boilerplate(line: str, template: str) -> bool:
    """A role, a line that the template holds whole, or a label of the template's with a value, such as the date."""
    label, colon, _ = line.partition(": ")
    return line in _ROLES or _is_literal(line, template) or (" " in label and _is_literal(label + colon, template))


def _is_literal(text: str, template: str) -> bool:
    position = template.find(text) if text else -1
    while position >= 0:
        opens = _LITERAL_START.search(template, max(0, position - _LITERAL_MARGIN), position)
        if opens and _LITERAL_END.match(template, position + len(text)):
            return True
        position = template.find(text, position + 1)
    return False
