"""Removes prompts from a directory, and keeps exactly the tokens that other prompts still need.

Prompts that begin alike share a segment, which holds the whole of the first one. So a segment whose own prompt goes is
not always deleted: it is cut after the last token that another prompt or a pin uses.

A caller runs inside `with_remover`. It says what should go (`KeptLengths`) and what must stay (`Claims`), gets a
`Removal` from `Remover.plan`, and passes that to `Remover.carry_out` unless this is a dry run.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from llamakv.cache import kinds
from llamakv.cache.manage.stats import StoredEntry, stored_entries
from llamakv.cache.manage.tree import Node, Tree, first_difference
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.segment_header import TOKEN_BYTES, SegmentHeader
from llamakv.cache.store.entry import Entry, FoundEntry, Record, bytes_on_disk, is_key, is_packed, kind_of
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
"""The entries that are to go, each with the position up to which it may stay. At 0, it stays only for others' sake."""
Claims = dict[Node, int]
"""The entries that must stay whatever else goes, each with the position up to which it must."""
PrefixLength = Callable[[list[Node]], int]
"""A function that is given the ranges of a pinned prefix, and returns how many of its tokens the pin may keep."""


@dataclass
class Removal:
    """A plan of which entries are deleted or cut."""

    ends: dict[Node, int | None] = field(default_factory=dict)
    """The new end of each entry that changes, parents first, or None for one that goes whole."""
    freed_bytes: dict[Node, int] = field(default_factory=dict)

    def removes(self, node: Node) -> bool:
        """Return whether an entry's key will be gone.

        A cut changes the key of a block or a copy, but not a segment's.
        """
        return node in self.ends and (self.ends[node] is None or node.kind != kinds.SEGMENT)


class Remover:
    """Plans and carries out removals inside one transaction."""

    def __init__(self, disk: Store, transaction: Transaction, entries: Mapping[str, StoredEntry]) -> None:
        self.transaction = transaction
        self.tree = Tree(entries)
        self._disk = disk

    def payload_of(self, node: Node) -> memoryview | bytes | None:
        """Return an entry's payload from disk, or None if it has gone or is damaged."""
        return self._disk.read(FoundEntry(node.record, "disk", node.size))

    def pin_claims(self, length_of: PrefixLength | None = None) -> Claims:
        """Return what all pins need. By default that is every token of their prefixes."""
        claims: Claims = {}
        for pin in self.transaction.pins.values():
            for node, reach in pin_reaches(self.tree, pin, length_of).items():
                claims[node] = max(claims.get(node, 0), reach)
        return claims

    def plan(self, limits: KeptLengths, claims: Claims, *, spares_pins: bool = True) -> Removal:
        """Work out which entries are deleted or cut. Nothing changes yet.

        A segment whose bytes are not understood cannot be cut, so it goes with all that follows it. With `spares_pins`,
        a pinned one stays whole instead.
        """
        limits = limits | {node: 0 for node in self.tree.top_down if node.kind in (*_RETIRED_KINDS, kinds.COPY)}
        claims = dict(claims)
        sizes: dict[tuple[Node, int], int | None] = {}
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
                    claims[node] = node.header.end
                    continue
                for lost in (node, *node.descendants()):
                    limits[lost] = 0
                    claims.pop(lost, None)

    def carry_out(self, removal: Removal, *, is_purge: bool, is_forgetting: bool = False) -> None:
        """Change the files and the pins, and tell other processes.

        Files change from the root down. So if this is killed, what it leaves of the removed prompts are orphans, which
        the next `forget` removes.
        """
        transaction = self.transaction
        # Other processes hear of it before anything goes, and again afterwards, in case they read it in between.
        with suppress(OSError):  # A full disk may have no room for the file until something has gone.
            add_removals(transaction.layout, total=1, purges=int(is_purge), forgets=int(is_forgetting))
        pins_before = list(transaction.pins.values())
        for pin in pins_before:
            self._shorten_pin(pin, removal)
        # The key of a block or a copy names all its tokens, so what is left of one needs a new key.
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
        for pin in pins_before:
            self._pin_again(pin, removal, rekeyed)
        # A damaged entry, and what a killed writer has left, can hold text too.
        for key in filter(is_key, set(transaction.layout.stored_keys()) - self.tree.nodes.keys()):
            transaction.stored_record(key)  # This removes one that cannot be read.
        for path in transaction.leftovers():
            delete_path(path)
        with suppress(OSError):
            add_removals(transaction.layout, total=1)

    def _shorten_pin(self, pin: Pin, removal: Removal) -> None:
        """Rewrite a pin without the entries and tokens that `removal` takes, if it has any of them."""
        if any(self.tree.nodes.get(key) in removal.ends for key in pin.keys):
            keys = [key for key in pin.keys if (node := self.tree.nodes.get(key)) and not removal.removes(node)]
            chains = [shorter for chain in pin.chains if (shorter := self._shortened(chain, removal, {}))]
            in_chains = {key for chain in chains for key in chain}
            keys = [key for key in keys if kind_of(key) != kinds.RECIPE or key in in_chains]
            self.transaction.set_pin(pin.name, Pin(pin.name, keys, chains))

    def _shortened(self, chain: list[str], removal: Removal, new_keys: Mapping[Node, str]) -> list[str]:
        """Return the keys that are left of a pinned prefix, up to its first gap. They are none if no token is left.

        `new_keys` has the keys under which cut blocks and copies were stored again.
        """
        kept = []
        length = 0
        has_ended = False
        for node in filter(None, map(self.tree.nodes.get, chain)):
            key = new_keys.get(node) if removal.removes(node) else node.record.key
            if node.kind not in kinds.RANGES:
                # A recipe, which comes last, would bring back the tokens that were cut off.
                if key and node.header.start <= length and not (has_ended and node.kind == kinds.RECIPE):
                    kept.append(key)
            elif key and not has_ended:
                kept.append(key)
                length = removal.ends.get(node) or node.header.end
                has_ended = node in removal.ends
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

        identity = self._identity_of(entry.record)
        header = SegmentHeader.unpack(entry.record.note)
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
        """Return the payload of an entry that is cut at `end`, in parts, or None if it cannot be cut."""
        from llamakv.cache.prefix.packing import cut_packed
        from llamakv.cache.prefix.state_bytes import cut_range

        identity = self._identity_of(node.record)
        payload = self.payload_of(node)
        if payload is None or not identity:
            return None
        cut = cut_packed if is_packed(payload) else cut_range
        return cut(payload, str(identity.settings.get("memory")), node.header.start, node.header.end, end)

    def _size_when_cut(self, node: Node, end: int) -> int | None:
        arrays = self._cut_arrays(node, end)
        return None if arrays is None else bytes_on_disk(_cut_record(node, end), sum(array.nbytes for array in arrays))

    def _cut_entry(self, node: Node, end: int) -> Entry | None:
        arrays = self._cut_arrays(node, end)
        return None if arrays is None else Entry(_cut_record(node, end), b"".join(array.tobytes() for array in arrays))


def with_remover(store: Store, change: Callable[[Remover], _Result]) -> _Result | None:
    """Run `change` under the directory's lock, and return its result, or None if there is no directory to change."""
    store.flush()
    if not (store.writes_disk and store.layout.home.is_dir()):
        return None
    disk = store.disk_view()
    # Reading the headers is the slow part, and other writers must not wait for it.
    removals_before = read_removals(store.layout)
    known = stored_entries(disk)

    def run(transaction: Transaction) -> _Result:
        is_current = read_removals(store.layout) == removals_before
        return change(Remover(disk, transaction, stored_entries(disk, known if is_current else {})))

    try:
        return store.free_room(run)
    finally:
        store.notice_removals()


def pin_reaches(tree: Tree, pin: Pin, length_of: PrefixLength | None = None) -> Claims:
    """Return how far a pin needs each of its entries. Some go on with other prompts' tokens, which it does not need."""
    nodes = list(filter(None, map(tree.nodes.get, pin.keys)))
    if length_of is None and len(nodes) < len(pin.keys):
        return {node: node.header.end for node in nodes}  # Its tokens are no longer known.
    chains = (_ranges_of(tree, chain) for chain in pin.chains)
    prompts = [(ranges[0].record.owner, _joined(ranges, length_of)) for ranges in chains if ranges]
    return {node: _reach(node, prompts) for node in nodes}


def _new_ends(tree: Tree, limits: KeptLengths, claims: Claims) -> dict[Node, int | None]:
    """Return the new end of each entry that changes, parents first, or None for one that goes whole."""
    # From the leaves up, since an entry must keep the tokens from which a child that stays branches off.
    kept: dict[Node, int] = {}
    for node in reversed(tree.top_down):
        # A checkpoint only makes tokens usable, so it is no reason to keep them.
        needed = [child.branch for child in node.children if child in kept and child.kind not in kinds.CHECKPOINTS]
        if node.is_range:
            end = max(min(limits.get(node, node.header.end), node.header.end), claims.get(node, 0), *needed)
            if end > node.branch:
                kept[node] = end
        elif node.kind == kinds.COPY:
            if claims.get(node, 0) > node.header.start:
                kept[node] = claims[node]
        elif needed or node not in limits or claims.get(node, -1) >= node.header.end:
            kept[node] = node.header.end
    ends: dict[Node, int | None] = {}
    for node in tree.top_down:
        # A checkpoint or a mark goes with the tokens before it.
        if node.is_point and node.parent and node.parent.is_range and node.branch > kept.get(node.parent, 0):
            kept.pop(node, None)
        if kept.get(node) != node.header.end:
            ends[node] = kept.get(node)
    return ends


def _ranges_of(tree: Tree, chain: list[str]) -> list[Node]:
    """Return the entries of a pinned prefix that hold tokens."""
    return [node for key in chain if (node := tree.nodes.get(key)) and node.kind in kinds.RANGES]


def _joined(ranges: list[Node], length_of: PrefixLength | None) -> SegmentHeader:
    """Return the tokens of a pinned prefix as one header, cut to the length that `length_of` gives."""
    tokens = bytearray()
    for node in ranges:
        tokens[node.header.start * TOKEN_BYTES :] = node.header.packed_tokens
    whole = SegmentHeader(0, bytes(tokens))
    return whole.until(length_of(ranges)) if length_of else whole


def _reach(node: Node, prompts: list[tuple[str, SegmentHeader]]) -> int:
    """Return the position up to which these prompts, each with its owner, need an entry, or 0 if they do not."""
    if node.kind not in kinds.RANGES:
        return node.header.end
    own = (prompt for owner, prompt in prompts if owner == node.record.owner)
    end = max((min(first_difference(prompt, node.header), prompt.end) for prompt in own), default=0)
    return end if end > node.header.start else 0


def _cut_record(node: Node, end: int) -> Record:
    return replace(node.record, note=node.header.until(end).pack())


def _as_segment(block: Node, entry: Entry, end: int) -> Entry:
    """Return what is left of a cut block as a segment, which is stored only if others do not cover its tokens."""
    from llamakv.cache.prefix.match import PrefixKeys, branch_off
    from llamakv.cache.prefix.tokens import unpacked

    packed = b"".join(node.header.tokens_between(node.branch, stop) for node, stop in block.path(end))
    owner = entry.record.owner
    tokens = unpacked(packed)
    record = replace(entry.record, key=PrefixKeys(owner, tokens).key(kinds.SEGMENT, block.header.start + 1))
    return Entry(record, entry.payload, on_conflict=partial(branch_off, owner, tokens, record))
