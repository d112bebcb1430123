"""The stored prefixes as a tree."""

from collections import defaultdict
from dataclasses import dataclass, field

from llamakv.directory.inventory import current_pins, holdings, identities, short_id
from llamakv.prefix import kinds
from llamakv.prefix.segment_note import PREVIEW_TOKENS, SegmentNote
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


@dataclass
class _Node:
    segment: SegmentNote
    size_bytes: int
    pins: set[str]
    children: list["_Node"] = field(default_factory=list)
    reach: int = 0
    """The end of the longest prompt below."""


def _branch_point(parent: SegmentNote, child: SegmentNote) -> int:
    position = child.start
    while position < child.end and parent.packed_token(position) == child.packed_token(position):
        position += 1
    return position


def _roots_by_owner(store: Store) -> dict[str, list[_Node]]:
    held = holdings(store)
    pins_by_key = defaultdict(set)
    for name, pin in current_pins(store).items():
        for key in pin.keys:
            pins_by_key[key].add(name)
    nodes = {
        key: _Node(segment, holding.disk_bytes or holding.ram_bytes, pins_by_key[key], reach=segment.end)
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


def _preview(run: list[_Node], start: int) -> str:
    """A segment's preview covers all of it only if it is short, and then the next one's follows on."""
    text = ""
    for node in run:
        text += node.segment.preview
        if node.segment.end - start >= PREVIEW_TOKENS:
            break
    return text


def list_prefixes(store: Store) -> list[StoredPrefix]:
    names = {owner: identity.name for owner, identity in identities(store).items()}
    listed = []
    for owner, roots in sorted(_roots_by_owner(store).items(), key=lambda item: (names.get(item[0], ""), item[0])):
        waiting = [(0, root.segment.start, root) for root in sorted(roots, key=lambda root: root.segment.preview)][::-1]
        while waiting:
            depth, start, node = waiting.pop()
            run, branches = _run_from(node)
            size_bytes, end = sum(each.size_bytes for each in run), run[-1].segment.end
            model = names.get(owner, "(no model)")
            preview, pins = _preview(run, start), sorted(node.pins)
            listed.append(StoredPrefix(model, short_id(owner), depth, start, end, size_bytes, preview, pins))
            waiting += [(depth + 1, at, child) for at, child in reversed(branches)]
    return listed
