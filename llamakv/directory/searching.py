"""Finds a text in the stored prefixes, by their spellings, wherever tokens and segments cut it up."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from llamakv.directory.removing import Limits
from llamakv.directory.tree import Node, Tree
from llamakv.prefix.segment_note import BOILERPLATE


class Match(NamedTuple):
    """The tokens [start, end) hold the text."""

    start: int
    end: int


class Search(NamedTuple):
    pattern: re.Pattern[bytes]
    most_bytes: int
    """No match is longer."""
    sees_template: bool = True
    """Without this, each token that the chat template wrote reads as the byte `BOILERPLATE`."""

    def first_in(self, pieces: list[bytes], position: int) -> Match | None:
        """Returns the first match in these spellings of the tokens from `position` on."""
        if not self.sees_template:
            pieces = [BOILERPLATE if piece.startswith(BOILERPLATE) else piece for piece in pieces]
        hidden = BOILERPLATE if self.sees_template else b""
        found = self.pattern.search(b"".join(pieces).translate(None, hidden))
        if found is None:
            return None
        ends = list(accumulate(len(piece.translate(None, hidden)) for piece in pieces))
        return Match(position + bisect_right(ends, found.start()), position + bisect_right(ends, found.end() - 1) + 1)


def matches_in(tree: Tree, search: Search, is_searched: Callable[[Node], bool]) -> Iterator[tuple[Node, Match]]:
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
        if match := search.first_in(pieces, position):
            yield node, match
        for child in node.children:
            if match and child.branch >= match.end:
                found_earlier.add(child)
            elif child.is_range:  # A token has at least one byte, so this many hold the start of any match.
                before[child] = pieces[max(0, child.branch - position - search.most_bytes) : child.branch - position]


def limit_to_before(limits: Limits, node: Node, match: Match) -> None:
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
