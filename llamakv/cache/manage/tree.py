"""The entries of a store as a tree of prefixes, built from their headers alone."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from llamakv.cache import kinds
from llamakv.cache.manage.stats import Holding
from llamakv.cache.prefix.segment_header import SegmentHeader
from llamakv.cache.store.entry import DIGEST_BYTES, Record, kind_of

_LOOKED_UP_RANGES = (kinds.SEGMENT, kinds.BLOCK)
_POINTS = (*kinds.CHECKPOINTS, kinds.MARK)
_NO_NOTE = SegmentHeader(0, b"")


@dataclass(eq=False, slots=True)
class Node:
    """One entry. A range holds tokens, a point (a checkpoint or a mark) has a position, and the rest have neither."""

    record: Record
    kind: str
    size: int
    note: SegmentHeader = _NO_NOTE
    is_range: bool = False
    is_point: bool = False
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    branch: int = 0
    """How many tokens it shares with its parent's prompt. Its own text starts there."""
    is_orphan: bool = False
    """The tokens before it are not in the store, so nothing says what it was computed from."""
    twin: "Node | None" = None
    """For a block whose tokens are also stored in pieces, the segment that has the last of them."""
    blocks: list["Node"] = field(default_factory=list)
    """The blocks whose twin this is. Later entries can name either of the two as their parent."""
    hasher: Any = None
    """Has hashed the tokens before `branch`, as `PrefixKeys` does."""

    def descendants(self) -> Iterator["Node"]:
        waiting = list(self.children)
        while waiting:
            yield (node := waiting.pop())
            waiting += node.children

    def path(self, end: int) -> list[tuple["Node", int]]:
        """Returns the ranges that hold its prompt up to `end`, in order, each with where the prompt leaves it."""
        ranges = [(self, end)]
        while (node := ranges[-1][0]).parent and node.parent.is_range:
            ranges.append((node.parent, node.branch))
        return ranges[::-1]


class Tree:
    """Links each entry to the one whose prompt it continues."""

    def __init__(self, held: Mapping[str, Holding]) -> None:
        self.nodes = {key: _node_of(holding) for key, holding in held.items()}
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
        """Follows the keys of segments through a block, as a lookup does."""
        position, piece = block.branch, None
        while position < block.note.end:
            hasher = block.hasher.copy()
            hasher.update(block.note.tokens_between(block.branch, position + 1))
            piece = self.nodes.get(f"{kinds.SEGMENT}/{hasher.hexdigest()}")
            if piece is None or piece.is_orphan or (reach := first_difference(piece.note, block.note)) <= position:
                return None
            position = reach
        return piece

    def _attach_children(self, key: str, parent: Node | None) -> None:
        waiting = [(child, parent) for child in self._stated_children.pop(key, ())]
        while waiting:
            node, parent = waiting.pop()
            if _continues(node, parent):
                self._add(node, parent)
                waiting += [(child, node) for child in self._stated_children.pop(node.record.key, ())]
            else:
                self._misfits.append(node)

    def _place(self, node: Node) -> None:
        """Finds the parent of a node that does not continue the one it names, or else makes it an orphan.

        When two processes store under one key at once, the loser's segment goes below the winner's. Its children
        still name that key.
        """
        stated = self.nodes.get(node.record.parent)
        candidates = stated.descendants() if stated and not stated.is_orphan else ()
        parent = next((each for each in candidates if each.is_range and _continues(node, each)), None)
        if parent is None:
            node.is_orphan, node.branch = True, node.note.start
        self._add(node, parent)
        self._attach_children(node.record.key, node)

    def _add(self, node: Node, parent: Node | None) -> None:
        node.parent = parent
        self.top_down.append(node)
        if parent:
            parent.children.append(node)


def _node_of(holding: Holding) -> Node:
    record, kind = holding.record, kind_of(holding.record.key)
    node = Node(record, kind, holding.disk_bytes or holding.ram_bytes)
    if kind in kinds.RANGES + _POINTS and (note := SegmentHeader.unpack(record.note)):
        node.note, node.is_range, node.is_point = note, kind in _LOOKED_UP_RANGES, kind in _POINTS
    return node


def _continues(node: Node, parent: Node | None) -> bool:
    """Works out where `node` leaves `parent`, and returns whether its key agrees that it follows on from there."""
    if not (node.is_range or node.is_point):
        return True
    note, record = node.note, node.record
    if parent is None or not parent.is_range:
        node.branch, node.hasher = 0, hashlib.blake2b(record.owner.encode(), digest_size=DIGEST_BYTES)
        if note.start or record.parent != record.owner:
            return False
    else:
        node.branch = first_difference(parent.note, note)
        if not parent.branch < node.branch <= parent.note.end:
            return False
        if parent.is_orphan:
            node.is_orphan = True
            return True
        node.hasher = parent.hasher.copy()
        node.hasher.update(parent.note.tokens_between(parent.branch, node.branch))
    if node.kind == kinds.MARK:
        return True
    keyed = node.hasher.copy()
    keyed.update(note.tokens_between(node.branch, node.branch + 1 if node.kind == kinds.SEGMENT else note.end))
    return bool(record.key == f"{node.kind}/{keyed.hexdigest()}")


def first_difference(first: SegmentHeader, second: SegmentHeader) -> int:
    """Returns the first position, from the later start on, at which two notes differ or one of them ends."""
    position, end = max(first.start, second.start), min(first.end, second.end)
    if first.tokens_between(position, end) == second.tokens_between(position, end):
        return max(position, end)
    while position < end and first.packed_token(position) == second.packed_token(position):
        position += 1
    return position
