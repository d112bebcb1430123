"""The entries of a store as a tree of prefixes, built from their headers alone."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from llamakv.cache import kinds
from llamakv.cache.manage.stats import StoredEntry
from llamakv.cache.prefix.segment_header import SegmentHeader
from llamakv.cache.store.entry import DIGEST_BYTES, Record, kind_of

_LOOKED_UP_RANGES = (kinds.SEGMENT, kinds.BLOCK)
_POINTS = (*kinds.CHECKPOINTS, kinds.MARK)
_NO_HEADER = SegmentHeader(0, b"")


@dataclass(eq=False, slots=True)
class Node:
    """One entry in the tree.

    A *range* is a segment or a block, which holds tokens that lookups follow. A *point* is a checkpoint or a mark,
    which has only a position. Other entries are neither.
    """

    record: Record
    kind: str
    size: int
    header: SegmentHeader = _NO_HEADER
    """The entry's parsed note. It is empty unless the entry has tokens or a position."""
    is_range: bool = False
    is_point: bool = False
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    branch: int = 0
    """The position at which the entry leaves its parent's prompt. Its own tokens start there."""
    is_orphan: bool = False
    """Whether the tokens before the entry are missing from the store, so that nothing says what it follows."""
    twin: "Node | None" = None
    """For a block whose tokens are also stored in pieces, the segment that has the last of them."""
    blocks: list["Node"] = field(default_factory=list)
    """The blocks whose twin this segment is. Later entries can name either of the two as their parent."""
    hasher: Any = None
    """A hash of the tokens before `branch`, in the state that `PrefixKeys` would have there."""

    def descendants(self) -> Iterator["Node"]:
        waiting = list(self.children)
        while waiting:
            node = waiting.pop()
            yield node
            waiting += node.children

    def path(self, end: int) -> list[tuple["Node", int]]:
        """Return the ranges that hold this entry's prompt up to `end`, each with where the prompt leaves it."""
        ranges = [(self, end)]
        while (node := ranges[-1][0]).parent and node.parent.is_range:
            ranges.append((node.parent, node.branch))
        return ranges[::-1]


class Tree:
    """All entries, each linked to the one whose prompt it continues.

    A record names its parent, but that can be wrong after a race or a removal. So each link is checked by working out
    the entry's key again from the tokens that lead to it.
    """

    def __init__(self, entries: Mapping[str, StoredEntry]) -> None:
        self.nodes = {key: _node_of(entry) for key, entry in entries.items()}
        self.top_down: list[Node] = []
        """Every node, each after its parent."""
        self._stated_children: dict[str, list[Node]] = defaultdict(list)
        self._misfits: list[Node] = []
        for node in self.nodes.values():
            self._stated_children[node.record.parent].append(node)
        for parent in [key for key in self._stated_children if key not in self.nodes]:
            self._attach_children(parent, None)
        while self._misfits or self._stated_children:
            if self._misfits:
                self._place(self._misfits.pop())
            else:  # Only parents that name each other are left.
                self._attach_children(next(iter(self._stated_children)), None)
        for block in self.top_down:
            if block.kind == kinds.BLOCK and block.is_range and not block.is_orphan:
                block.twin = self._last_piece_of(block)
                if block.twin:
                    block.twin.blocks.append(block)

    def _last_piece_of(self, block: Node) -> Node | None:
        """Follow segments through a block's tokens as a lookup does. Return the last, or None if one is missing."""
        position = block.branch
        piece = None
        while position < block.header.end:
            hasher = block.hasher.copy()
            hasher.update(block.header.tokens_between(block.branch, position + 1))
            piece = self.nodes.get(f"{kinds.SEGMENT}/{hasher.hexdigest()}")
            if piece is None or piece.is_orphan or (reach := first_difference(piece.header, block.header)) <= position:
                return None
            position = reach
        return piece

    def _attach_children(self, key: str, parent: Node | None) -> None:
        """Add the entries that name `key` as their parent, and their descendants. Set aside those that do not fit."""
        waiting = [(child, parent) for child in self._stated_children.pop(key, ())]
        while waiting:
            node, parent = waiting.pop()
            if _link(node, parent):
                self._add(node, parent)
                waiting += [(child, node) for child in self._stated_children.pop(node.record.key, ())]
            else:
                self._misfits.append(node)

    def _place(self, node: Node) -> None:
        """Find the parent of a node that does not continue the one it names, or else make it an orphan.

        When two processes store under one key at once, the loser's segment goes below the winner's. Its children still
        name that key.
        """
        stated = self.nodes.get(node.record.parent)
        candidates = stated.descendants() if stated and not stated.is_orphan else ()
        parent = next((each for each in candidates if each.is_range and _link(node, each)), None)
        if parent is None:
            node.is_orphan = True
            node.branch = node.header.start
        self._add(node, parent)
        self._attach_children(node.record.key, node)

    def _add(self, node: Node, parent: Node | None) -> None:
        node.parent = parent
        self.top_down.append(node)
        if parent:
            parent.children.append(node)


def _node_of(entry: StoredEntry) -> Node:
    kind = kind_of(entry.record.key)
    size = entry.disk_bytes or entry.ram_bytes
    if kind in kinds.RANGES + _POINTS and (header := SegmentHeader.unpack(entry.record.note)):
        return Node(entry.record, kind, size, header, is_range=kind in _LOOKED_UP_RANGES, is_point=kind in _POINTS)
    return Node(entry.record, kind, size)


def _link(node: Node, parent: Node | None) -> bool:
    """Set where `node` would leave `parent`, and return whether its key confirms that it follows on from there."""
    if not (node.is_range or node.is_point):
        return True
    header, record = node.header, node.record
    if parent is None or not parent.is_range:
        node.branch = 0
        node.hasher = hashlib.blake2b(record.owner.encode(), digest_size=DIGEST_BYTES)
        if header.start or record.parent != record.owner:
            return False
    else:
        node.branch = first_difference(parent.header, header)
        if not parent.branch < node.branch <= parent.header.end:
            return False
        if parent.is_orphan:
            node.is_orphan = True
            return True
        node.hasher = parent.hasher.copy()
        node.hasher.update(parent.header.tokens_between(parent.branch, node.branch))
    if node.kind == kinds.MARK:
        return True
    keyed = node.hasher.copy()
    keyed.update(header.tokens_between(node.branch, node.branch + 1 if node.kind == kinds.SEGMENT else header.end))
    return bool(record.key == f"{node.kind}/{keyed.hexdigest()}")


def first_difference(first: SegmentHeader, second: SegmentHeader) -> int:
    """Return the first position, from the later start on, at which two segments differ or one of them ends."""
    position, end = max(first.start, second.start), min(first.end, second.end)
    if first.tokens_between(position, end) == second.tokens_between(position, end):
        return max(position, end)
    while position < end and first.packed_token(position) == second.packed_token(position):
        position += 1
    return position
