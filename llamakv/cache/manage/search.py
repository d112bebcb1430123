"""Finds a text in the stored prefixes, as users and models really write it.

`patterns_for` turns the text into regular expressions. These allow for a reply that repeats it in another letter case,
a tool's arguments that hold it as JSON, and a file that wraps it. `matches_in` searches the segments' spellings with
them, wherever tokens and segments cut the text up.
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


class TextMatch(NamedTuple):
    """The tokens [start, end) of a prompt, which hold the text."""

    start: int
    end: int


class PartialMatch(NamedTuple):
    """A search for a text that a prompt breaks off in, as when its prefill was interrupted or its end was evicted."""

    pattern: re.Pattern[bytes]
    """The pattern of the text's first characters."""
    forms: list[str]
    """The ways to write the whole text, `folded`."""

    def start_in(self, data: bytes, first: int) -> int | None:
        """Return the first offset, from `first` on, after which `data` has only a beginning of the text, or None."""
        while found := self.pattern.search(data, first):
            rest = folded(data[found.start() :])
            if any(form.startswith(rest) for form in self.forms):
                return found.start()
            first = found.start() + 1
        return None


class Search(NamedTuple):
    """A search for a text in spellings."""

    pattern: re.Pattern[bytes]
    most_bytes: int
    """A bound on the length of a match."""
    sees_template: bool = True
    """Whether to search what the chat template wrote. Otherwise each such token reads as the byte `BOILERPLATE`."""
    opening: PartialMatch | None = None

    def first_in(self, pieces: list[bytes], position: int, *, is_last: bool = False) -> TextMatch | None:
        """Return the first match in `pieces`, the texts of the tokens from `position` on, or None.

        With `is_last`, the prompt ends with them, so they may hold just the beginning of the text.
        """
        if not self.sees_template:
            pieces = [BOILERPLATE if piece.startswith(BOILERPLATE) else piece for piece in pieces]
        hidden = BOILERPLATE if self.sees_template else b""
        data = b"".join(pieces).translate(None, hidden)
        start = None
        end = len(data)
        if found := self.pattern.search(data):
            start, end = found.span()
        elif is_last and self.opening:
            start = self.opening.start_in(data, max(0, end - self.most_bytes))
        if start is None:
            return None
        ends = list(accumulate(len(piece.translate(None, hidden)) for piece in pieces))
        return TextMatch(position + bisect_right(ends, start), position + bisect_right(ends, end - 1) + 1)


class Patterns(NamedTuple):
    """The ways to look for one text."""

    in_strings: re.Pattern[str]
    """The pattern for conversations and the input history. A short text matches only as a whole word."""
    in_cache: Search
    """The search for the same in the cache's bytes."""
    inside_words: re.Pattern[str]
    """The pattern for strings that also finds a short text inside a longer word."""


def patterns_for(text: str) -> Patterns:
    """Return the patterns that find `text`. Raise LlamaKVError if it is empty, too long or not valid Unicode."""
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
    anywhere = in_spellings = _any_of(forms)
    if BOILERPLATE.decode() in text:  # Spellings leave this byte out.
        forms = _forms(text.replace(BOILERPLATE.decode(), ""))
        in_spellings = _any_of(forms)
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


def matches_in(tree: Tree, search: Search, is_searched: Callable[[Node], bool]) -> Iterator[tuple[Node, TextMatch]]:
    """Yield the first match on each prompt, with the range in which it ends."""
    # For each range still to come, the text of the tokens just before it.
    before: dict[Node, list[bytes]] = {}
    found_earlier: set[Node] = set()
    for node in tree.top_down:
        if not node.is_range:
            continue
        earlier = before.pop(node, [])
        if node in found_earlier:
            found_earlier.update(node.children)
            continue
        if not (node.header.spelling and is_searched(node)):
            continue
        pieces = earlier + node.header.pieces_from(node.branch)
        position = node.branch - len(earlier)
        if match := search.first_in(pieces, position, is_last=_is_last(node)):
            yield node, match
        for child in node.children:
            if match and child.branch >= match.end:
                found_earlier.add(child)
            elif child.is_range:  # A token has at least one byte, so this many hold the start of any match.
                before[child] = pieces[max(0, child.branch - position - search.most_bytes) : child.branch - position]


def limit_to_before(limits: KeptLengths, node: Node, match: TextMatch) -> None:
    """Add to `limits` a text that ends in `node`, and all that was computed after it."""
    for child in node.children:
        if child.branch >= match.end:
            limits.update(dict.fromkeys((child, *child.descendants()), 0))
    waiting = [node]
    while waiting:
        node = waiting.pop()
        limits[node] = min(limits.get(node, match.start), match.start)
        if match.start < node.branch and (parent := node.parent):
            # One that goes on in another way has the text's start for the sake of another prompt.
            ending_here = [each for each in _with_copies(parent) if each.header.end == node.branch]
            waiting += [each for each in ending_here if limits.get(each, node.branch) > match.start]


def _is_last(node: Node) -> bool:
    """Return whether no stored prompt goes on after a range, nor after another copy of its tokens."""
    children = (child for copy in _with_copies(node) for child in copy.children)
    return not any(child.is_range and child.branch >= node.header.end for child in children)


def _with_copies(node: Node) -> list[Node]:
    """Return a range and the others that hold its last tokens: its twin, and the blocks whose twin it is."""
    return list(filter(None, (node, node.twin, *node.blocks)))


def folded(text: bytes) -> str:
    """Return text in lower case and without white space."""
    return "".join(text.decode(errors="ignore").lower().split())


def _forms(text: str) -> list[str]:
    """Return the distinct ways to write a text: in other letter cases, in both Unicode forms, and escaped as JSON."""
    # JSON's escapes for a letter's two cases have nothing in common.
    forms = [text, text.lower(), text.upper(), text.capitalize(), text.title()]
    forms += [unicodedata.normalize(kind, form) for form in forms for kind in ("NFC", "NFD")]
    forms += [json.dumps(form, ensure_ascii=is_ascii)[1:-1] for form in forms for is_ascii in (False, True)]
    return list({form.lower(): form for form in reversed(forms)}.values())


def _any_of(texts: list[str]) -> str:
    """Return a pattern for any of these texts, with any white space between their words."""
    most_spaces = max([_MOST_SPACES, *(len(run) for text in texts for run in _SPACES.findall(text))])
    spaces = f"{_SPACE}{{1,{most_spaces}}}"
    return "|".join(spaces.join("".join(map(_in_any_case, word)) for word in _SPACES.split(text)) for text in texts)


@cache
def _in_any_case(character: str) -> str:
    """Return a pattern for a character in either letter case.

    A pattern of bytes ignores the case of ASCII letters only, so other letters' cases are spelled out.
    """
    cases = dict.fromkeys((character, character.lower(), character.upper()))
    if character.isascii() or len(cases) == 1:
        return re.escape(character)
    return f"(?:{'|'.join(cases)})"


def _as_word(pattern: str, text: str, not_within_letters: tuple[str, str]) -> str:
    """Keep the pattern of a short text from matching where a letter continues its letters, or a digit its digits."""
    if len(text) >= _WHOLE_WORD_BELOW_CHARACTERS:
        return pattern
    before = after = ""
    for kind, (not_after, not_before) in ((_LETTER, not_within_letters), ("[0-9]", ("(?<![0-9])", "(?![0-9])"))):
        if re.fullmatch(kind, text[0], re.IGNORECASE):
            before = f"(?:{not_after}|{_AFTER_AN_ESCAPE})"
        if re.fullmatch(kind, text[-1], re.IGNORECASE):
            after = not_before
    return f"{before}(?:{pattern}){after}"
