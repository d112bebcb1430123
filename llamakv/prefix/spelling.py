"""The text that is stored with a segment, so that it can be listed and searched without the model."""

import re
from collections.abc import Iterator
from typing import Protocol

from llamakv.prefix.segment_note import BOILERPLATE, pack_spelling
from llamakv.prefix.tokens import Tokens, as_tokens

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

    def describe(self, tokens: Tokens) -> str: ...

    def message_starts(self, tokens: Tokens) -> list[int]: ...


def spell(reader: TokenReader, tokens: Tokens, start: int, end: int) -> bytes:
    """The spelling of `tokens[start:end]`."""
    first = max(0, start - _LONGEST_LINE_TOKENS)
    ids = tokens[first : end + _LONGEST_LINE_TOKENS].tolist()
    pieces = {token: _piece(reader, token) for token in set(ids)}
    spelled: list[bytes] = []
    for line in _lines([pieces[token] for token in ids]):
        is_boilerplate = _is_boilerplate(b"".join(line).decode(errors="replace").strip(), reader.chat_template)
        spelled += [BOILERPLATE + piece for piece in line] if is_boilerplate else line
    return pack_spelling(spelled[start - first : end - first])


def _piece(reader: TokenReader, token: int) -> bytes:
    if reader.contains(token):
        piece = reader.piece(token)
        # The mark must not be taken from a user's text.
        return piece.replace(BOILERPLATE, b"") if piece else BOILERPLATE + reader.describe(as_tokens([token])).encode()
    return reader.describe(as_tokens([token])).encode()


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
