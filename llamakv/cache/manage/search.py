"""Finds a text in the stored prefixes, by their spellings, wherever tokens and segments cut it up.

The regular expressions that find a text as users and models really write it.

A reply often repeats a text in another letter case, a tool's arguments hold it as JSON, and a file may wrap it.
"""

import json
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from llamakv.cache.manage.remove import KeptLengths
from llamakv.cache.manage.tree import Node, Tree
from llamakv.cache.prefix.segment_header import BOILERPLATE
from llamakv.errors import LlamaKVError


class TextMatch(NamedTuple):
    """The tokens [start, end) hold the text."""

    start: int
    end: int


def folded(text: bytes) -> str:
    """Returns the text in lower case and without white space."""
    return "".join(text.decode(errors="ignore").lower().split())


class PartialMatch(NamedTuple):
    """Finds a text that a prompt breaks off in, as one does whose reading was interrupted or whose end was evicted."""

    pattern: re.Pattern[bytes]
    """It matches the text's first characters."""
    forms: list[str]
    """The ways to write the whole text, `folded`."""

    def start_in(self, data: bytes, first: int) -> int | None:
        """Returns the first offset, from `first` on, after which `data` has only a beginning of the text."""
        while found := self.pattern.search(data, first):
            rest = folded(data[found.start() :])
            if any(form.startswith(rest) for form in self.forms):
                return found.start()
            first = found.start() + 1
        return None


class Search(NamedTuple):
    pattern: re.Pattern[bytes]
    most_bytes: int
    """No match is longer."""
    sees_template: bool = True
    """Without this, each token that the chat template wrote reads as the byte `BOILERPLATE`."""
    opening: PartialMatch | None = None

    def first_in(self, pieces: list[bytes], position: int, *, is_last: bool = False) -> TextMatch | None:
        """Returns the first match in these spellings of the tokens from `position` on.

        With `is_last`, the prompt ends with them, so they may hold just the beginning of the text.
        """
        if not self.sees_template:
            pieces = [BOILERPLATE if piece.startswith(BOILERPLATE) else piece for piece in pieces]
        hidden = BOILERPLATE if self.sees_template else b""
        data = b"".join(pieces).translate(None, hidden)
        start, end = None, len(data)
        if found := self.pattern.search(data):
            start, end = found.span()
        elif is_last and self.opening:
            start = self.opening.start_in(data, max(0, end - self.most_bytes))
        if start is None:
            return None
        ends = list(accumulate(len(piece.translate(None, hidden)) for piece in pieces))
        return TextMatch(position + bisect_right(ends, start), position + bisect_right(ends, end - 1) + 1)


def matches_in(tree: Tree, search: Search, is_searched: Callable[[Node], bool]) -> Iterator[tuple[Node, TextMatch]]:
    """Yields the first match on each prompt, with the range in which it ends."""
    before: dict[Node, list[bytes]] = {}
    found_earlier: set[Node] = set()
    for node in tree.top_down:
        if not node.is_range:
            continue
        earlier = before.pop(node, [])
        if node in found_earlier:
            found_earlier.update(node.children)
            continue
        if not (node.note.spelling and is_searched(node)):
            continue
        pieces, position = earlier + node.note.pieces_from(node.branch), node.branch - len(earlier)
        if match := search.first_in(pieces, position, is_last=_is_last(node)):
            yield node, match
        for child in node.children:
            if match and child.branch >= match.end:
                found_earlier.add(child)
            elif child.is_range:  # A token has at least one byte, so this many hold the start of any match.
                before[child] = pieces[max(0, child.branch - position - search.most_bytes) : child.branch - position]


def _is_last(node: Node) -> bool:
    """Returns whether no stored prompt goes on after a range, nor after another copy of its tokens."""
    copies = filter(None, (node, node.twin, *node.blocks))
    return not any(child.is_range and child.branch >= node.note.end for copy in copies for child in copy.children)


def limit_to_before(limits: KeptLengths, node: Node, match: TextMatch) -> None:
    """Adds to `limits` a text that ends in `node`, and all that was computed after it."""
    for child in node.children:
        if child.branch >= match.end:
            limits.update(dict.fromkeys((child, *child.descendants()), 0))
    waiting = [node]
    while waiting:
        node = waiting.pop()
        limits[node] = min(limits.get(node, match.start), match.start)
        if match.start < node.branch and (parent := node.parent):
            alike = filter(None, (parent, parent.twin, *parent.blocks))
            # One that goes on in another way has the text's start for the sake of another prompt.
            waiting += [
                each for each in alike if each.note.end == node.branch and limits.get(each, node.branch) > match.start
            ]


MOST_CHARACTERS = 10_000
# A shorter text, such as "Ann", is part of too many other words.
_WHOLE_WORD_BELOW_CHARACTERS = 8
# A prompt that breaks off after this much of the text holds a part of it.
_OPENING_CHARACTERS = 16
_MOST_SPACES = 64
_SPACES = re.compile("[ \t\r\n\xa0]+")
_SPACE = r"(?:[ \t\r\n]|\\[nrt]|" + "\xa0)"
# The Latin, Greek and Cyrillic letters. Many other scripts put no spaces between words.
_LETTER = "[a-z\u00c0-\u04ff]"
_NOT_WITHIN_LETTERS = f"(?<!{_LETTER})", f"(?!{_LETTER})"
_NOT_WITHIN_UTF8_LETTERS = r"(?<![a-z])(?<![\xc3-\xd3][\x80-\xbf])", r"(?![a-z\xc3-\xd3])"
# An escape of JSON or of a URL ends with a letter or a digit that is no part of the next word.
_AFTER_AN_ESCAPE = r"(?<=\\[nrt])|(?<=\\u[0-9a-f]{4})|(?<=%[0-9a-f]{2})"


class Patterns(NamedTuple):
    in_strings: re.Pattern[str]
    in_cache: Search
    inside_words: re.Pattern[str]
    """This also finds a short text inside a longer word."""


def patterns_for(text: str) -> Patterns:
    if not isinstance(text, str) or not text.replace(BOILERPLATE.decode(), "").strip():
        raise LlamaKVError("the text to forget is empty; give some")
    if len(text) > MOST_CHARACTERS:
        raise LlamaKVError(f"the text to forget has over {MOST_CHARACTERS:,} characters; give a part that only it has")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LlamaKVError("the text to forget is not valid Unicode; type it again") from None
    text = text.strip()
    forms = _forms(text)
    anywhere = _any_of(forms)
    # Spellings leave this byte out. Few texts have it, and the pattern of a long text is slow to build.
    if BOILERPLATE.decode() in text:
        forms = _forms(text.replace(BOILERPLATE.decode(), ""))
        in_spellings = _any_of(forms)
    else:
        in_spellings = anywhere
    # A token has at least a byte, and mostly several, so this leaves room for wider white space.
    most_bytes = max(len(form.encode()) for form in forms) + 2 * _MOST_SPACES
    in_cache = _as_word(in_spellings, text, _NOT_WITHIN_UTF8_LETTERS)
    opening = None
    if len(text) > _OPENING_CHARACTERS:
        start = _any_of(_forms(text[:_OPENING_CHARACTERS].rstrip()))
        opening = PartialMatch(re.compile(start.encode(), re.IGNORECASE), [folded(form.encode()) for form in forms])
    return Patterns(
        re.compile(_as_word(anywhere, text, _NOT_WITHIN_LETTERS), re.IGNORECASE),
        Search(re.compile(in_cache.encode(), re.IGNORECASE), most_bytes, opening=opening),
        re.compile(anywhere, re.IGNORECASE),
    )


def _forms(text: str) -> list[str]:
    # JSON's escapes for a letter's two cases have nothing in common.
    forms = [text, text.lower(), text.upper(), text.capitalize(), text.title()]
    forms += [unicodedata.normalize(kind, form) for form in forms for kind in ("NFC", "NFD")]
    forms += [json.dumps(form, ensure_ascii=is_ascii)[1:-1] for form in forms for is_ascii in (False, True)]
    return list({form.lower(): form for form in reversed(forms)}.values())


def _any_of(texts: list[str]) -> str:
    most_spaces = max([_MOST_SPACES, *(len(run) for text in texts for run in _SPACES.findall(text))])
    spaces = f"{_SPACE}{{1,{most_spaces}}}"
    return "|".join(spaces.join("".join(map(_in_any_case, word)) for word in _SPACES.split(text)) for text in texts)


@cache
def _in_any_case(character: str) -> str:
    """Returns a pattern for a character in either letter case.

    A pattern of bytes ignores the case of ASCII letters only, so other letters' cases are spelled out.
    """
    cases = dict.fromkeys((character, character.lower(), character.upper()))
    if character.isascii() or len(cases) == 1:
        return re.escape(character)
    return f"(?:{'|'.join(cases)})"


def _as_word(pattern: str, text: str, not_within_letters: tuple[str, str]) -> str:
    """Keeps a short text from matching where a letter continues its letters, or a digit its digits."""
    if len(text) >= _WHOLE_WORD_BELOW_CHARACTERS:
        return pattern
    before = after = ""
    for kind, (not_after, not_before) in ((_LETTER, not_within_letters), ("[0-9]", ("(?<![0-9])", "(?![0-9])"))):
        if re.fullmatch(kind, text[0], re.IGNORECASE):
            before = f"(?:{not_after}|{_AFTER_AN_ESCAPE})"
        if re.fullmatch(kind, text[-1], re.IGNORECASE):
            after = not_before
    return f"{before}(?:{pattern}){after}"
