"""`ls`: the stored prefixes as the lines of a tree, each with a preview and with where it came from.

Lines do not follow the edges of segments. `_parts_of` splits each segment wherever a prompt branches off or ends in it,
`_run_from` joins consecutive parts into a line, and `_preview_of` chooses the words that tell that line from the
others.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PurePath
from typing import Literal

from llamakv.cache import kinds
from llamakv.cache.manage.remove import KeptLengths, Remover, pin_reaches
from llamakv.cache.manage.stats import current_pins, model_names, short_id, stored_entries, usages
from llamakv.cache.manage.tree import Node, Tree
from llamakv.cache.prefix.segment_header import BOILERPLATE, SegmentHeader
from llamakv.cache.store.pins import Pin
from llamakv.cache.store.store import Store
from llamakv.cache.store.usage import Usage
from llamakv.conversations.conversation import current_documents
from llamakv.conversations.folder import ConversationFolder
from llamakv.errors import LlamaKVError
from llamakv.settings import PromptSource

_PREVIEW_CHARACTERS = 80
_GAP, _BAR = " ... ", " | "

Order = Literal["size", "used"]
_ID_CHARACTERS = 10
_NAMED_FILES = 3
_DELETED = "an unsaved or deleted conversation"


@dataclass(frozen=True)
class StoredPrefix:
    """One line of `ls`: the tokens [start, end) of a prompt.

    It branches off the nearest line before it that has a smaller `depth`.
    """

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
    """The last use of the line or any of its branches, in seconds since the epoch. None if the index cannot be read."""
    id: str = ""
    """The id that `clear` takes to remove the line with its branches."""
    total_bytes: int = 0
    """The size of the line with its branches."""
    sources: list[str] = field(default_factory=list)
    """The conversations, files, jobs, servers and programs whose prompts go through it."""
    packed_tokens: int = 0
    """How many of its tokens are in packed entries, which have a small loss."""


@dataclass(eq=False)
class _SegmentPart:
    """The tokens of one entry between two positions at which prompts branch or end."""

    node: Node
    start: int
    end: int
    size_bytes: int
    pins: set[str]
    hits: int
    last_used: float | None
    sources: set[PromptSource] = field(default_factory=set)
    children: list["_SegmentPart"] = field(default_factory=list)
    reach: int = 0
    """The end of the longest prompt that goes through it."""
    total_bytes: int = 0

    @property
    def id(self) -> str:
        return hashlib.blake2b(f"{self.node.record.key} {self.start}".encode()).hexdigest()[:_ID_CHARACTERS]

    @property
    def has_users_text(self) -> bool:
        """Whether any of the tokens is more than white space and the chat template's own text."""
        pieces = self.node.header.pieces_from(self.start)[: self.end - self.start]
        return not pieces or any(piece.strip() and not piece.startswith(BOILERPLATE) for piece in pieces)


def list_prefixes(store: Store, owners: set[str] | None = None, order: Order = "size") -> list[StoredPrefix]:
    """Return the lines of `ls` in depth-first order, for the identities in `owners` or else for all."""
    if order not in ("size", "used"):
        raise LlamaKVError(f'sort is {order!r}; give "size" or "used"')
    entries = stored_entries(store)
    tree = Tree(entries)
    packed = {key for key, entry in entries.items() if entry.is_packed}
    pins = current_pins(store)
    # Reading the pins rebuilds a lost index, so the usages come after them.
    roots = [parts[0] for node, parts in _parts_of(tree, pins, usages(store)).items() if _is_root(node)]
    by_owner: dict[str, list[_SegmentPart]] = defaultdict(list)
    for root in _sorted(roots, order):
        by_owner[root.node.record.owner].append(root)
    names = model_names(store)
    labels = _conversation_labels()
    shown = [owner for owner in by_owner if owners is None or owner in owners]
    return [
        line
        for owner in shown
        for line in _lines(names[owner], short_id(owner), by_owner[owner], order, labels, packed)
    ]


def limits_of_lines(remover: Remover, ids: Sequence[str]) -> KeptLengths:
    """Return what is to go for the lines with these ids, and for their branches. Raise if an id is unknown."""
    parts_by_node = _parts_of(remover.tree, remover.transaction.pins, {})
    by_id = {part.id: part for parts in parts_by_node.values() for part in parts}
    limits = KeptLengths()
    for line_id in ids:
        if (part := by_id.get(line_id.lower())) is None:
            raise LlamaKVError(f"no line has the id {line_id!r}, so nothing was removed; `llamakv ls` shows the ids")
        limits[part.node] = min(limits.get(part.node, part.start), part.start)
        waiting = [child for child in _below(part.node) if _position_of(child) > part.start]
        while waiting:
            node = waiting.pop()
            limits[node] = 0
            waiting += _below(node)
        limits.update(dict.fromkeys(_results_through(remover.tree, part), 0))
    return limits


def _results_through(tree: Tree, part: _SegmentPart) -> list[Node]:
    """Return the stored results whose prompts go through a part. Their notes start with the prompt's text."""
    path = part.node.path(part.start + 1)
    pieces = (piece for node, end in path for piece in node.header.pieces_from(node.branch)[: end - node.branch])
    text = b"".join(pieces).translate(None, BOILERPLATE)
    results = (node for node in tree.top_down if node.kind == kinds.RESULT and node.record.note.startswith(text))
    return [node for node in results if text and node.record.owner == part.node.record.owner]


def _parts_of(tree: Tree, pins: Mapping[str, Pin], used: Mapping[str, Usage]) -> dict[Node, list[_SegmentPart]]:
    """Split each range into parts, and work out from the leaves up what goes through each part."""
    pinned: dict[Node, dict[str, int]] = defaultdict(dict)
    for name, pin in pins.items():
        for node, reach in pin_reaches(tree, pin).items():
            ends = node.twin.path(reach) if node.twin else [(node, reach)]
            for each, end in ends:
                pinned[each][name] = max(pinned[each].get(name, 0), end)
    parts_by_node: dict[Node, list[_SegmentPart]] = {}
    ranges = [node for node in tree.top_down if node.is_range and not node.twin and node.branch < node.header.end]
    for node in sorted(ranges, key=lambda node: -node.branch):
        parts_by_node[node] = parts = _split(node, pinned.get(node, {}), used)
        for child in _below(node):
            part = next((part for part in parts if _position_of(child) <= part.end), parts[-1])
            if child in parts_by_node:
                part.children.append(parts_by_node[child][0])
                continue
            part.size_bytes += child.size
            part.sources.update(_without_turn(child.header.source))
            if usage := used.get(child.record.key):
                part.last_used = max(part.last_used or 0, usage.used_at)
        parts[-1].sources.update(_without_turn(node.header.source))
        for part, following in pairwise(parts):
            part.children.append(following)
        for part in reversed(parts):
            part.reach = max([part.end, *(child.reach for child in part.children)])
            part.total_bytes = part.size_bytes + sum(child.total_bytes for child in part.children)
            part.sources = part.sources.union(*(child.sources for child in part.children))
            part.last_used = max(filter(None, (each.last_used for each in (part, *part.children))), default=None)
    return parts_by_node


def _split(node: Node, pin_ends: Mapping[str, int], used: Mapping[str, Usage]) -> list[_SegmentPart]:
    """Split one range wherever a prompt branches off or a pin ends, and share its size and hits out."""
    first, last = node.branch, node.header.end
    usage = used.get(node.record.key)
    forks = [child for child in _below(node) if child.kind not in kinds.CHECKPOINTS and not child.twin]
    inner = {edge for edge in (*(child.branch for child in forks), *pin_ends.values()) if first < edge < last}
    hits = usage.uses - 1 if usage else 0  # The first use stored it.
    parts = []
    for start, end in pairwise([first, *sorted(inner), last]):
        size = node.size * (end - first) // (last - first) - node.size * (start - first) // (last - first)
        pins = {name for name, reach in pin_ends.items() if reach >= end}
        parts.append(_SegmentPart(node, start, end, size, pins, max(0, hits), usage.used_at if usage else None))
        # The entry's count includes the calls that left it here.
        hits -= sum(each.uses for child in forks if child.branch == end and (each := used.get(child.record.key)))
    return parts


def _below(node: Node) -> list[Node]:
    """Return the entries that the listing puts below a range.

    A block that is also stored in pieces is listed under its twin, and so are its children.
    """
    if node.twin:
        return []
    below = [child for child in node.children if not child.twin]
    for block in node.blocks:
        below += [block, *(child for child in block.children if not child.twin)]
    return below


def _position_of(node: Node) -> int:
    """Return the position at which an entry hangs on the range that it is listed below."""
    return node.header.end if node.twin else node.branch


def _is_root(node: Node) -> bool:
    return node.parent is None or not node.parent.is_range


def _without_turn(source: PromptSource | None) -> list[PromptSource]:
    return [source._replace(turn="")] if source else []


def _lines(
    model: str, model_id: str, roots: list[_SegmentPart], order: Order, labels: Mapping[str, str], packed: set[str]
) -> Iterator[StoredPrefix]:
    """Yield the lines of one model, in depth-first order. `packed` has the keys of the entries that are packed."""
    waiting = [(0, root) for root in reversed(roots)]
    while waiting:
        depth, first = waiting.pop()
        run, branches = _run_from(first)
        headers = [node.header for node in dict.fromkeys(part.node for part in run)]
        forks = [branch.start for branch in branches if branch.start < run[-1].end]
        preview = _preview_of(headers, first.start, run[-1].end, forks)
        sources = {_label(source, labels) for source in first.sources}
        yield StoredPrefix(
            model,
            model_id,
            depth,
            first.start,
            run[-1].end,
            sum(part.size_bytes for part in run),
            preview,
            sorted(first.pins),
            hits=max(part.hits for part in run),
            last_used=first.last_used,
            id=first.id,
            total_bytes=first.total_bytes,
            sources=sorted(sources - {_DELETED} if len(sources) > 1 else sources),
            packed_tokens=sum(part.end - part.start for part in run if part.node.record.key in packed),
        )
        waiting += [(depth + 1, branch) for branch in reversed(_sorted(branches, order))]


def _run_from(first: _SegmentPart) -> tuple[list[_SegmentPart], list[_SegmentPart]]:
    """Return the parts of the line that starts with `first`, and the first parts of its branches.

    A line follows the longest prompt for as long as its sources and pins stay the same. What prompts share of the chat
    template alone is a line of its own, so that no prompt looks like a branch of an unrelated one.
    """
    run = [first]
    has_text = False
    branches: list[_SegmentPart] = []
    while True:
        last = run[-1]
        has_text = has_text or last.has_users_text
        alike = [child for child in last.children if (child.sources, child.pins) == (last.sources, last.pins)]
        following = max(alike, key=lambda child: (child.reach, child.node is last.node), default=None)
        if following is None or (len(last.children) > 1 and not has_text):
            return run, branches + last.children
        branches += [child for child in last.children if child is not following]
        run.append(following)


def _sorted(parts: Iterable[_SegmentPart], order: Order) -> list[_SegmentPart]:
    if order == "size":
        return sorted(parts, key=lambda part: (-part.total_bytes, part.start, part.id))
    return sorted(parts, key=lambda part: (-(part.last_used or 0), part.start, part.id))


def _conversation_labels() -> dict[str, str]:
    """Return the name of each saved conversation, with its first few files, by its id."""
    labels = {}
    for name, conversation in ConversationFolder().readable().items():
        documents = [*conversation.system_files, *current_documents(conversation.turns)]
        files = [PurePath(document.name).name for document in documents if document.name]
        more = ", ..." if len(files) > _NAMED_FILES else ""
        labels[conversation.id] = f"{name} ({', '.join(files[:_NAMED_FILES])}{more})" if files else name
    return labels


def _label(source: PromptSource, conversations: Mapping[str, str]) -> str:
    if source == PromptSource("files"):
        return "a warmed system prompt"
    if source.kind != "conversation":
        return f"{source.kind} {source.name}".strip()
    return f"conversation {conversations[source.name]}" if source.name in conversations else _DELETED


def _preview_of(run: Sequence[SegmentHeader], start: int, end: int, forks: Sequence[int]) -> str:
    """Return a line's first words, and those with which it goes on where its first and last branches leave.

    `run` has the segments of the tokens [start, end), and `forks` the positions of the branches. Segments without a
    spelling can show only the previews that were stored with them.
    """
    if not run[0].spelling:
        return _tidy("".join(segment.preview for segment in run))[:_PREVIEW_CHARACTERS]
    preview = ""
    later = [fork for fork in sorted(set(forks)) if _text(run, start, fork) and _text(run, fork, end)]
    cuts = sorted({*later[:1], *later[-1:]})
    for number, cut in enumerate(cuts, 1):
        room = _PREVIEW_CHARACTERS * number // (len(cuts) + 1) - len(preview)
        if len(text := _text(run, start, cut)) > room:
            preview += text[: room - len(_GAP)].rstrip() + _GAP
            start = cut
    return (preview + _text(run, start, end))[:_PREVIEW_CHARACTERS]


def _text(run: Sequence[SegmentHeader], start: int, end: int) -> str:
    """Return the text of the tokens [start, end), or of enough of them to fill a preview."""
    spelled, text = b"", ""
    for segment in (segment for segment in run if segment.end > start):
        if start >= end or not segment.spelling or len(text) > _PREVIEW_CHARACTERS:
            break
        pieces = segment.pieces_from(start)[: end - start]
        spelled += b"".join(BOILERPLATE if piece.startswith(BOILERPLATE) else piece for piece in pieces)
        text = _tidy(spelled.decode(errors="ignore"))
        start = segment.end
    return text


def _tidy(text: str) -> str:
    """Return text as one line, with a bar wherever the template had written something."""
    parts = (" ".join(part.split()) for part in text.split(BOILERPLATE.decode()))
    return _BAR.join(filter(None, parts))
