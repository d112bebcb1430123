"""Removes prompts from a directory, and keeps exactly the tokens that other prompts still need.

Prompts that begin alike share a segment, which holds the whole of the first one. So a segment whose own prompt goes is
cut after the last token that another prompt or a pin uses.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from llamakv.cache import kinds
from llamakv.cache.manage.stats import Holding, holdings
from llamakv.cache.manage.tree import Node, Tree, first_difference
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.segment_header import TOKEN_BYTES, SegmentHeader
from llamakv.cache.store.entry import Entry, FoundEntry, Record, bytes_on_disk, is_key
from llamakv.cache.store.layout import add_removals, delete_path, read_removals
from llamakv.cache.store.pins import Pin
from llamakv.cache.store.store import Store
from llamakv.cache.store.transaction import Transaction

if TYPE_CHECKING:
    from llamakv.cache.prefix.state_bytes import Array

_Result = TypeVar("_Result")
# Earlier releases kept text in entries of these kinds. Nothing reads them now, so they go with any removal.
_RETIRED_KINDS = ("history", "reply")

KeptLengths = dict[Node, int]
"""The entries that are to go, each with the position up to which it may stay for its own sake."""
Claims = dict[Node, int]
"""The entries that are needed whatever else goes, each with the position up to which it is."""
PrefixLength = Callable[[list[Node]], int]


@dataclass
class Removal:
    ends: dict[Node, int | None] = field(default_factory=dict)
    """The new end of each entry that changes, parents first, or None for one that goes whole."""
    freed_bytes: dict[Node, int] = field(default_factory=dict)

    def removes(self, node: Node) -> bool:
        """Whether the entry's key will be gone. The key of a block or a copy names all of it, so a cut changes that."""
        return node in self.ends and (self.ends[node] is None or node.kind != kinds.SEGMENT)


class Remover:
    """Plans and carries out removals inside one transaction."""

    def __init__(self, disk: Store, transaction: Transaction, held: Mapping[str, Holding]) -> None:
        self.transaction = transaction
        self.tree = Tree(held)
        self._disk = disk

    def payload_of(self, node: Node) -> memoryview | bytes | None:
        return self._disk.read(FoundEntry(node.record, "disk", node.size))

    def pin_claims(self, length_of: PrefixLength | None = None) -> Claims:
        """Returns what the pins need. `length_of` is as for `pin_reaches`."""
        claims: Claims = {}
        for pin in self.transaction.pins.values():
            for node, reach in pin_reaches(self.tree, pin, length_of).items():
                claims[node] = max(claims.get(node, 0), reach)
        return claims

    def plan(self, limits: KeptLengths, claims: Claims, *, spares_pins: bool = True) -> Removal:
        """Works out what goes. A segment that cannot be cut goes with all that follows it, unless a pin is spared."""
        limits = limits | {node: 0 for node in self.tree.top_down if node.kind in (*_RETIRED_KINDS, kinds.COPY)}
        claims, sizes = dict(claims), dict[tuple[Node, int], int | None]()
        while True:
            ends = _new_ends(self.tree, limits, claims)
            cuts = [(node, end) for node, end in ends.items() if end is not None]
            sizes |= {cut: self._size_when_cut(*cut) for cut in cuts if cut not in sizes}
            uncuttable = [node for node, end in cuts if sizes[node, end] is None]
            if not uncuttable:
                left = {node: sizes[node, end] or 0 for node, end in cuts}
                return Removal(ends, {node: node.size - left.get(node, 0) for node in ends})
            for node in uncuttable:
                if spares_pins and node.record.key in self.transaction.pinned_keys():
                    claims[node] = node.note.end
                    continue
                for lost in (node, *node.descendants()):
                    limits[lost] = 0
                    claims.pop(lost, None)

    def changed_pins(self, removal: Removal) -> list[Pin]:
        """Returns the pins whose prefixes become shorter, or that lose entries, as they will then be."""
        pins = []
        for pin in self.transaction.pins.values():
            if any(self.tree.nodes.get(key) in removal.ends for key in pin.keys):
                keys = [key for key in pin.keys if (node := self.tree.nodes.get(key)) and not removal.removes(node)]
                chains = [shorter for chain in pin.chains if (shorter := self._shortened(chain, removal))]
                pins.append(Pin(pin.name, keys, chains))
        return pins

    def carry_out(self, removal: Removal, *, is_purge: bool, is_forgetting: bool = False) -> None:
        """Changes the files. If this is killed, what it leaves of the removed prompts are orphans."""
        transaction = self.transaction
        # Other processes hear of it before anything goes, and again afterwards, in case they read it in between.
        with suppress(OSError):  # A full disk may have no room for the file until something has gone.
            add_removals(transaction.layout, 1, int(is_purge), int(is_forgetting))
        pins_before = dict(transaction.pins)
        for pin in self.changed_pins(removal):
            transaction.set_pin(pin.name, pin)
        rekeyed: dict[Node, Entry] = {}
        for node, end in removal.ends.items():
            entry = None if end is None else self._cut_entry(node, end)
            if entry and node.kind == kinds.SEGMENT:
                transaction.rewrite(entry.record, entry.payload)
                continue
            transaction.remove([node.record.key])
            if entry:
                rekeyed[node] = entry
        for node, entry in rekeyed.items():
            if node.kind == kinds.BLOCK:
                transaction.add(_as_segment(node, entry, removal.ends[node] or 0))
        for pin in pins_before.values() if rekeyed else ():
            self._pin_again(pin, removal, rekeyed)
        # A damaged entry, and what a killed writer has left, can hold text too.
        for key in filter(is_key, set(transaction.layout.stored_keys()) - self.tree.nodes.keys()):
            transaction.stored_record(key)  # This removes one that cannot be read.
        for path in transaction.leftovers():
            delete_path(path)
        with suppress(OSError):
            add_removals(transaction.layout, 1)

    def _shortened(self, chain: list[str], removal: Removal, new_keys: Mapping[Node, str] | None = None) -> list[str]:
        """Returns what is left of a pinned prefix, which must have no gap. It is empty if no token is left."""
        kept, length, has_ended = [], 0, False
        for node in filter(None, map(self.tree.nodes.get, chain)):
            key = (new_keys or {}).get(node) if removal.removes(node) else node.record.key
            if node.kind not in kinds.RANGES:
                if key and node.note.start <= length:
                    kept.append(key)
            elif key and not has_ended:
                length, has_ended = removal.ends.get(node) or node.note.end, node in removal.ends
                kept.append(key)
            else:
                has_ended = True
        return kept if length else []

    def _pin_again(self, before: Pin, removal: Removal, rekeyed: Mapping[Node, Entry]) -> None:
        """Give a pin back the starts of its blocks and copies that were cut, and so lost their keys.

        `before` is the pin as it was before the removal.
        """
        added_keys, chains = [], []
        for chain in before.chains:
            ranges = _ranges_of(self.tree, chain)
            # The prefix now ends in the first of its ranges that changed.
            last = next((node for node in ranges if node in removal.ends), None)
            new_keys = {}
            if last and last in rekeyed and (keys := self._store_copy(rekeyed[last], ranges)):
                new_keys[last] = keys[0]
                added_keys += keys
            if shorter := self._shortened(chain, removal, new_keys):
                chains.append(shorter)
        if added_keys:
            keys = self.transaction.pins[before.name].keys + added_keys
            self.transaction.set_pin(before.name, Pin(before.name, list(dict.fromkeys(keys)), chains))

    def _store_copy(self, entry: Entry, ranges: list[Node]) -> list[str]:
        """Store `entry`, which is one of a pinned prefix's `ranges` after a cut, as a copy for exports.

        Return the copy's key and then those of the segments that a lookup follows to its end, or no key on failure.
        """
        from llamakv.cache.manage.pins import copy_key
        from llamakv.cache.prefix.match import Matcher, PrefixKeys
        from llamakv.cache.prefix.tokens import unpacked

        identity, header = self._identity_of(entry.record), SegmentHeader.unpack(entry.record.note)
        if identity is None or header is None:
            return []
        prefix = PrefixKeys(identity.key, unpacked(_joined(ranges, None).tokens_between(0, header.end)))
        record = replace(entry.record, key=copy_key(prefix, header.start, len(prefix.tokens)), parent=identity.key)
        if not (self.transaction.has(record.key) or self.transaction.add(Entry(record, entry.payload))):
            return []
        return [record.key, *(piece.key for piece in Matcher(self._disk, prefix).match(identity.settings["grid"]))]

    def _identity_of(self, record: Record) -> Identity | None:
        model = self.tree.nodes.get(record.owner)
        return Identity.from_record(model.record) if model else None

    def _cut_arrays(self, node: Node, end: int) -> "list[Array] | None":
        from llamakv.cache.prefix.state_bytes import cut_range

        identity, payload = self._identity_of(node.record), self.payload_of(node)
        if payload is None or not identity:
            return None
        return cut_range(payload, str(identity.settings.get("memory")), node.note.start, node.note.end, end)

    def _size_when_cut(self, node: Node, end: int) -> int | None:
        arrays = self._cut_arrays(node, end)
        return None if arrays is None else bytes_on_disk(_cut_record(node, end), sum(array.nbytes for array in arrays))

    def _cut_entry(self, node: Node, end: int) -> Entry | None:
        arrays = self._cut_arrays(node, end)
        return None if arrays is None else Entry(_cut_record(node, end), b"".join(array.tobytes() for array in arrays))


def with_remover(store: Store, change: Callable[[Remover], _Result]) -> _Result | None:
    """Runs `change` with the directory to itself. It returns None if there is no directory that could be changed."""
    store.flush()
    if not (store.writes_disk and store.layout.home.is_dir()):
        return None
    disk = Store(store.layout.root, ram_bytes=0, read_only=True, even_without_budget=True)
    # Reading the headers is the slow part, and other writers must not wait for it.
    removals_before, known = read_removals(store.layout), holdings(disk)

    def run(transaction: Transaction) -> _Result:
        is_current = read_removals(store.layout) == removals_before
        return change(Remover(disk, transaction, holdings(disk, known if is_current else {})))

    try:
        return store.free_room(run)
    finally:
        store.notice_removals()


def pin_reaches(tree: Tree, pin: Pin, length_of: PrefixLength | None = None) -> Claims:
    """Returns how far a pin needs each of its entries. Lookups pass through some that go on with other prompts' text.

    `length_of` is given the ranges of each pinned prefix, and says how many of its tokens count. By default all do.
    """
    nodes = list(filter(None, map(tree.nodes.get, pin.keys)))
    if length_of is None and len(nodes) < len(pin.keys):
        return {node: node.note.end for node in nodes}  # Its tokens are no longer known.
    prompts = []
    for chain in pin.chains:
        if ranges := _ranges_of(tree, chain):
            prompts.append((ranges[0].record.owner, _joined(ranges, length_of)))
    reaches = {node: node.note.end for node in nodes}
    for node in (node for node in nodes if node.kind in kinds.RANGES):
        reaches[node] = max(
            (_reach(node, prompt) for owner, prompt in prompts if owner == node.record.owner), default=0
        )
    return reaches


def _new_ends(tree: Tree, limits: KeptLengths, claims: Claims) -> dict[Node, int | None]:
    kept: dict[Node, int] = {}
    for node in reversed(tree.top_down):
        # A checkpoint only makes tokens usable, so it is no reason to keep them.
        needed = [child.branch for child in node.children if child in kept and child.kind not in kinds.CHECKPOINTS]
        if node.is_range:
            end = max(min(limits.get(node, node.note.end), node.note.end), claims.get(node, 0), *needed)
            if end > node.branch:
                kept[node] = end
        elif node.kind == kinds.COPY:
            if claims.get(node, 0) > node.note.start:
                kept[node] = claims[node]
        elif needed or node not in limits or claims.get(node, -1) >= node.note.end:
            kept[node] = node.note.end
    ends: dict[Node, int | None] = {}
    for node in tree.top_down:
        if node.is_point and node.parent and node.parent.is_range and node.branch > kept.get(node.parent, 0):
            kept.pop(node, None)
        if kept.get(node) != node.note.end:
            ends[node] = kept.get(node)
    return ends


def _ranges_of(tree: Tree, chain: list[str]) -> list[Node]:
    """Returns the entries of a pinned prefix that hold tokens."""
    return [node for key in chain if (node := tree.nodes.get(key)) and node.kind in kinds.RANGES]


def _joined(ranges: list[Node], length_of: PrefixLength | None) -> SegmentHeader:
    """Returns the tokens of a pinned prefix as one note."""
    tokens = bytearray()
    for node in ranges:
        tokens[node.note.start * TOKEN_BYTES :] = node.note.packed_tokens
    whole = SegmentHeader(0, bytes(tokens))
    return whole.until(length_of(ranges)) if length_of else whole


def _reach(node: Node, prompt: SegmentHeader) -> int:
    """Returns the position up to which a range has the prompt's tokens, or 0 if it has none of them."""
    note = node.note
    end = min(first_difference(prompt, note), prompt.end)
    return end if end > note.start else 0


def _cut_record(node: Node, end: int) -> Record:
    return replace(node.record, note=node.note.until(end).pack())


def _as_segment(block: Node, entry: Entry, end: int) -> Entry:
    """Returns a block that was cut under the key at which a lookup would need it, if other segments do not cover it."""
    from llamakv.cache.prefix.match import PrefixKeys, branch_off
    from llamakv.cache.prefix.tokens import unpacked

    packed = b"".join(node.note.tokens_between(node.branch, stop) for node, stop in block.path(end))
    owner, tokens = entry.record.owner, unpacked(packed)
    record = replace(entry.record, key=PrefixKeys(owner, tokens).key(kinds.SEGMENT, block.note.start + 1))
    return Entry(record, entry.payload, on_conflict=partial(branch_off, owner, tokens, record))
