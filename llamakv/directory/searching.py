"""Finds a text in the stored prefixes, by their spellings, wherever tokens and segments cut it up."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from llamakv.directory.removing import KeptLengths
from llamakv.directory.tree import Node, Tree
from llamakv.prefix.segment_note import BOILERPLATE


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
