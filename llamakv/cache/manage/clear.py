"""`clear`: removes entries by model, by age, by their line in the listing, or down to a size."""

import time
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field

from llamakv.cache.manage.listing import limits_of_lines
from llamakv.cache.manage.remove import Claims, KeptLengths, Removal, Remover, with_remover
from llamakv.cache.manage.stats import is_bookkeeping, model_names
from llamakv.cache.store.eviction import Evictor
from llamakv.cache.store.store import Store
from llamakv.cache.store.usage import Usage, UsageIndex


@dataclass(frozen=True)
class Cleared:
    """What left the disk, or in a dry run, what would. An entry that is cut short counts as one."""

    entries: int = 0
    size_bytes: int = 0
    bytes_by_model: dict[str, int] = field(default_factory=dict, hash=False)
    kept_by_pins: list[str] = field(default_factory=list, hash=False)
    """The pins without which more would go."""


@dataclass(frozen=True)
class Selection:
    owners: set[str] | None = None
    max_idle_seconds: float | None = None
    to_bytes: int | None = None
    line_ids: tuple[str, ...] = ()

    @property
    def is_only_a_size(self) -> bool:
        return self.to_bytes is not None and self == Selection(to_bytes=self.to_bytes)

    @property
    def is_purge(self) -> bool:
        """Whether it also means the prompts that are being answered just now."""
        return self == Selection(self.owners)


def clear(store: Store, selection: Selection, *, dry_run: bool) -> Cleared:
    def change(remover: Remover) -> Cleared:
        transaction = remover.transaction
        rows, pins = transaction.index.snapshot(), dict(transaction.pins)
        limits = _selected(remover, selection, rows)
        removal = _plan(remover, selection, rows, limits, remover.pin_claims())
        freed = sum(removal.freed_bytes.values())
        # Where other entries can go in their place, pins stand in nobody's way.
        excess = sum(usage.size for usage in rows.values()) + transaction.overhead_bytes - (selection.to_bytes or 0)
        held = set()
        if pins and not (selection.is_only_a_size and freed >= excess):
            unpinned = _plan(remover, selection, rows, limits, {})
            held = {node.record.key for node, end in unpinned.ends.items() if removal.ends.get(node, -1) != end}
        if not dry_run and (removal.ends or selection.is_purge):
            remover.carry_out(removal, is_purge=selection.is_purge)
            if selection == Selection():
                transaction.index.write_json("counters", {})
                transaction.index.write_history(b"")
        content, by_model = [], Counter[str]()
        for node, size in removal.freed_bytes.items():
            # Windows cannot delete a file that is mapped.
            if not dry_run and removal.removes(node) and transaction.has(node.record.key):
                freed -= size
            elif not is_bookkeeping(node.record.key):
                content.append(node)
                by_model[names[node.record.owner]] += size
        held = {key for key in held if not is_bookkeeping(key)}
        holders = sorted(name for name, pin in pins.items() if held.intersection(pin.keys))
        return Cleared(len(content), freed, dict(by_model.most_common()), holders)

    store.flush()
    names = model_names(store)
    return with_remover(store, change) or Cleared()


def _selected(remover: Remover, selection: Selection, rows: dict[str, Usage]) -> KeptLengths:
    if selection.is_only_a_size:
        return {}
    tree = remover.tree
    limits = limits_of_lines(remover, selection.line_ids) if selection.line_ids else dict.fromkeys(tree.top_down, 0)
    if selection.owners is not None:
        limits = {node: limit for node, limit in limits.items() if node.record.owner in selection.owners}
    if selection.max_idle_seconds is not None:
        cutoff = time.time() - selection.max_idle_seconds
        recent = {key for key, usage in rows.items() if usage.used_at > cutoff}
        limits = {node: limit for node, limit in limits.items() if node.record.key not in recent}
    return limits


def _plan(
    remover: Remover, selection: Selection, rows: dict[str, Usage], limits: KeptLengths, claims: Claims
) -> Removal:
    """Evicts from a copy of the index, so that a dry run names just what a real one removes."""
    removal = remover.plan(limits, claims)
    if selection.to_bytes is None:
        return removal
    transaction = remover.transaction
    index = UsageIndex(dict(rows), deepcopy(transaction.index.totals))
    index.write_history(transaction.index.read_history())
    room = selection.to_bytes - transaction.overhead_bytes
    for node, end in removal.ends.items():
        if end is None:
            index.remove(node.record.key)
        else:
            room += removal.freed_bytes[node]
    evicted = Evictor().shrink(index, room, {node.record.key for node in claims})
    return remover.plan(limits | dict.fromkeys(filter(None, map(remover.tree.nodes.get, evicted)), 0), claims)
