"""The stored prefixes as a tree."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from llamakv.directory.excerpts import preview_of
from llamakv.directory.inventory import current_pins, holdings, model_names, short_id, usages
from llamakv.prefix import kinds
from llamakv.prefix.segment_note import SegmentNote
from llamakv.store.accounts import Usage
from llamakv.store.record import kind_of
from llamakv.store.store import Store


@dataclass(frozen=True)
class StoredPrefix:
    """Tokens [start, end) of a prompt. It branches off the nearest item before it that has a smaller `depth`."""

    model: str
    model_id: str
    depth: int
    start: int
    end: int
    size_bytes: int
    preview: str
    pins: list[str]
    hits: int = 0
    """How often a later call reused any of the range."""
    last_used: float | None = None
    """In seconds since the epoch. None if the index cannot be read."""


@dataclass
class _Node:
    segment: SegmentNote
    size_bytes: int
    pins: set[str]
    usage: Usage | None
    parent: SegmentNote | None = None
    children: list["_Node"] = field(default_factory=list)
    reach: int = 0
    """The end of the longest prompt below."""


def _branch_point(parent: SegmentNote, child: SegmentNote) -> int:
    position = max(child.start, parent.start)
    while position < child.end and parent.packed_token(position) == child.packed_token(position):
        position += 1
    return position


def _roots_by_owner(store: Store) -> dict[str, list[_Node]]:
    held = holdings(store)
    pins_by_key = defaultdict(set)
    for name, pin in current_pins(store).items():
        for key in pin.keys:
            pins_by_key[key].add(name)
    used = usages(store)  # After the pins, whose reading rebuilds a lost index.
    nodes = {
        key: _Node(segment, holding.disk_bytes or holding.ram_bytes, pins_by_key[key], used.get(key), reach=segment.end)
        for key, holding in held.items()
        if kind_of(key) in (kinds.SEGMENT, kinds.BLOCK) and (segment := SegmentNote.unpack(holding.record.note))
    }
    roots = defaultdict(list)
    for key, holding in sorted(held.items(), key=lambda item: -nodes[item[0]].reach if item[0] in nodes else 0):
        parent = nodes.get(holding.record.parent)
        if key not in nodes:
            if parent:  # A checkpoint counts towards the segment where it stands.
                parent.size_bytes += holding.disk_bytes or holding.ram_bytes
        elif parent:
            nodes[key].parent = parent.segment
            parent.children.append(nodes[key])
            parent.reach = max(parent.reach, nodes[key].reach)
        else:
            roots[holding.record.owner].append(nodes[key])
    return roots


def _run_from(node: _Node) -> tuple[list[_Node], list[tuple[int, _Node]]]:
    """Follow the longest prompt that goes on from `node`. Returns its segments, and where others branch off."""
    run, branches = [node], []
    while True:
        last = run[-1]
        children = [(_branch_point(last.segment, child.segment), child) for child in last.children]
        onward = [child for start, child in children if start == last.segment.end and child.pins == last.pins]
        following = max(onward, key=lambda child: child.reach, default=None)
        branches += [(start, child) for start, child in children if child is not following]
        if following is None:
            return run, sorted(branches, key=lambda branch: (branch[0], branch[1].segment.preview))
        run.append(following)


def list_prefixes(store: Store, owners: set[str] | None = None) -> list[StoredPrefix]:
    names, roots = model_names(store), _roots_by_owner(store)
    shown = sorted((owner for owner in roots if owners is None or owner in owners), key=lambda key: (names[key], key))
    return [prefix for owner in shown for prefix in _tree(names[owner], short_id(owner), roots[owner])]


def _tree(model: str, model_id: str, roots: list[_Node]) -> Iterator[StoredPrefix]:
    waiting = [(0, root.segment.start, root) for root in sorted(roots, key=lambda root: root.segment.preview)][::-1]
    while waiting:
        depth, start, node = waiting.pop()
        run, branches = _run_from(node)
        used = [each.usage for each in run if each.usage]
        yield StoredPrefix(
            model,
            model_id,
            depth,
            start,
            run[-1].segment.end,
            sum(each.size_bytes for each in run),
            preview_of([each.segment for each in run], start, [at for at, _ in branches], node.parent),
            sorted(node.pins),
            hits=max((usage.uses - 1 for usage in used), default=0),
            last_used=max((usage.used_at for usage in used), default=None),
        )
        waiting += [(depth + 1, at, child) for at, child in reversed(branches)]
