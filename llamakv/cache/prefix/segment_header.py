"""The note in a segment's header: its place, its tokens, their text, and where they came from.

The text is stored as a *spelling*, which is each token's bytes in order. With it, `ls` and `forget` can list and search
the cache without a model. `spell` makes one, and marks the tokens that the chat template wrote.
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
"""In a spelling, the byte before the text of a control token, or of a token that the chat template wrote."""
# UTF-8 has no use for these bytes.
_BEFORE_PIECE, _BEFORE_SOURCE = b"\xff", b"\xfe\xfe"

# A segment can start or end in the middle of a template's line, so this many tokens around it are read too.
_LONGEST_LINE_TOKENS = 64
# Templates take these from the messages, so their source need not hold them.
_ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
# What comes before and after a literal text in a Jinja template: a quote, a line break, a tag or a special token.
_LITERAL_START = re.compile(r"""(?:['"\n>}]|\\n)\s*\Z""")
_LITERAL_END = re.compile(r"""\s*(?:['"\n<{]|\\n)""")
_LITERAL_MARGIN = 16


class SegmentHeader(NamedTuple):
    """The note of a segment that holds the tokens [start, end). A checkpoint or a mark has one with no tokens.

    The tokens stay packed as bytes here, so that listing a cache need not load numpy.
    """

    start: int
    packed_tokens: bytes
    preview: str = ""
    """The text of the first tokens, in a segment that has no spelling."""
    spelling: bytes = b""
    """The text of each token. The segments that the first release stored have none."""
    source: PromptSource | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.packed_tokens) // TOKEN_BYTES

    def packed_token(self, position: int) -> bytes:
        """Return the packed token at a position of the sequence, or no bytes outside the segment."""
        offset = (position - self.start) * TOKEN_BYTES
        return self.packed_tokens[offset : offset + TOKEN_BYTES] if offset >= 0 else b""

    def tokens_between(self, start: int, end: int) -> bytes:
        """Return the packed tokens at the positions [start, end) of the sequence."""
        return self.packed_tokens[(start - self.start) * TOKEN_BYTES : (end - self.start) * TOKEN_BYTES]

    def pieces_from(self, position: int) -> list[bytes]:
        """Return the text of each token from `position` on."""
        return self.spelling.split(_BEFORE_PIECE)[1 + position - self.start :]

    def until(self, end: int) -> "SegmentHeader":
        """Return the header of the tokens before `end`. It has no preview, which could reach beyond them."""
        spelling = pack_spelling(self.pieces_from(self.start)[: end - self.start])
        return SegmentHeader(self.start, self.tokens_between(self.start, end), "", spelling, self.source)

    def pack(self) -> bytes:
        head = _HEAD.pack(self.start, self.end - self.start)
        return with_source(head + self.packed_tokens + self.preview.encode() + self.spelling, self.source)

    @classmethod
    def unpack(cls, note: bytes) -> "SegmentHeader | None":
        """Return the header in a record's note, or None if the note is malformed."""
        if len(note) < _HEAD.size:
            return None
        start, count = _HEAD.unpack_from(note)
        text_start = _HEAD.size + count * TOKEN_BYTES
        if text_start > len(note):
            return None
        text, source = split_source(note[text_start:])
        preview, mark, rest = text.partition(_BEFORE_PIECE)
        return cls(start, note[_HEAD.size : text_start], preview.decode(errors="replace"), mark + rest, source)


def with_source(note: bytes, source: PromptSource | None) -> bytes:
    """Return a note of any kind with `source` at its end."""
    return note + _BEFORE_SOURCE + json.dumps(source).encode() if source else note


def split_source(note: bytes) -> tuple[bytes, PromptSource | None]:
    """Return a note without its source, and that source or None."""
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


class TokenReader(Protocol):
    """What the cache needs from a model's vocabulary."""

    chat_template: str

    def contains(self, token: int) -> bool:
        """Return whether `token` is in the vocabulary. One that stands for media is not."""

    def piece(self, token_id: int) -> bytes:
        """Return a token's text, which is empty for a control token."""

    def describe(self, tokens: "Tokens") -> str:
        """Return text for people, with control tokens spelled out and each media chunk named once."""

    def message_starts(self, tokens: "Tokens") -> list[int]:
        """Return the positions at which the chat messages after the first begin."""


def spell(reader: TokenReader, tokens: "Tokens", start: int, end: int) -> bytes:
    """Return the spelling of `tokens[start:end]`."""
    first = max(0, start - _LONGEST_LINE_TOKENS)
    nearby = tokens[first : end + _LONGEST_LINE_TOKENS]
    ids = nearby.tolist()
    pieces = {token: _piece(reader, token, nearby) for token in set(ids)}
    spelled: list[bytes] = []
    for line in _lines([pieces[token] for token in ids]):
        is_boilerplate = _is_boilerplate(b"".join(line).decode(errors="replace").strip(), reader.chat_template)
        spelled += [BOILERPLATE + piece for piece in line] if is_boilerplate else line
    return pack_spelling(spelled[start - first : end - first])


def pack_spelling(pieces: Iterable[bytes]) -> bytes:
    """Join the texts of tokens into a spelling."""
    return b"".join(_BEFORE_PIECE + piece.translate(None, b"\xfe\xff") for piece in pieces)


def _piece(reader: TokenReader, token: int, nearby: "Tokens") -> bytes:
    """Return the text of one of the `nearby` tokens, with `BOILERPLATE` before it if it is a control token."""
    is_in_vocabulary = reader.contains(token)
    if is_in_vocabulary and (piece := reader.piece(token)):
        return piece.replace(BOILERPLATE, b"")  # A user's text must not pass for the template's.
    description = reader.describe(nearby[nearby == token][:1]).encode()
    return BOILERPLATE + description if is_in_vocabulary else description


def _lines(pieces: list[bytes]) -> Iterator[list[bytes]]:
    """Group the texts of tokens into lines. A control token is a line of its own."""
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
    """Return whether the chat template wrote this line.

    That is taken to be so for a role, a line that the template holds whole, and one of its labels with a value, such as
    the date.
    """
    label, colon, _ = line.partition(": ")
    return line in _ROLES or _is_literal(line, template) or (" " in label and _is_literal(label + colon, template))


def _is_literal(text: str, template: str) -> bool:
    """Return whether the template's source has `text` as a whole literal or line."""
    position = template.find(text) if text else -1
    while position >= 0:
        opens = _LITERAL_START.search(template, max(0, position - _LITERAL_MARGIN), position)
        if opens and _LITERAL_END.match(template, position + len(text)):
            return True
        position = template.find(text, position + 1)
    return False
