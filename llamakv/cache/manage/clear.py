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
    """Which entries `clear` takes. An entry must meet every condition that is set, so by default all go."""

    owners: set[str] | None = None
    """The keys of the identities whose entries go."""
    max_idle_seconds: float | None = None
    to_bytes: int | None = None
    """The size down to which the directory is then evicted."""
    line_ids: tuple[str, ...] = ()

    @property
    def is_only_a_size(self) -> bool:
        """Whether `to_bytes` is the only condition, so that eviction alone chooses."""
        return self.to_bytes is not None and self == Selection(to_bytes=self.to_bytes)

    @property
    def is_purge(self) -> bool:
        """Whether the selection also covers the prompts that are being answered just now."""
        return self == Selection(self.owners)


def clear(store: Store, selection: Selection, *, dry_run: bool) -> Cleared:
    """Remove the selected entries from the disk tier, except for what pins and the other prompts need."""
    names = model_names(store)

    def change(remover: Remover) -> Cleared:
        transaction = remover.transaction
        rows = transaction.index.snapshot()
        limits = _selected(remover, selection, rows)
        removal = _plan(remover, selection, rows, limits, remover.pin_claims())
        kept_by_pins = _pins_in_the_way(remover, selection, rows, limits, removal)
        freed = removal.freed_bytes
        if not dry_run and (removal.ends or selection.is_purge):
            remover.carry_out(removal, is_purge=selection.is_purge)
            if selection == Selection():
                transaction.index.write_json("counters", {})
                transaction.index.write_history(b"")
            # Windows cannot delete a file that is mapped.
            stuck = {node for node in freed if removal.removes(node) and transaction.has(node.record.key)}
            freed = {node: size for node, size in freed.items() if node not in stuck}
        content = [node for node in freed if not is_bookkeeping(node.record.key)]
        by_model = Counter[str]()
        for node in content:
            by_model[names[node.record.owner]] += freed[node]
        return Cleared(len(content), sum(freed.values()), dict(by_model.most_common()), kept_by_pins)

    return with_remover(store, change) or Cleared()


def _pins_in_the_way(
    remover: Remover, selection: Selection, rows: dict[str, Usage], limits: KeptLengths, removal: Removal
) -> list[str]:
    """Return the names of the pins without which `removal` would take more."""
    pins = remover.transaction.pins
    # Where other entries can go in their place, pins stand in nobody's way.
    excess = sum(usage.size for usage in rows.values()) + remover.transaction.overhead_bytes - (selection.to_bytes or 0)
    if not pins or (selection.is_only_a_size and sum(removal.freed_bytes.values()) >= excess):
        return []
    unpinned = _plan(remover, selection, rows, limits, {})
    spared = {node.record.key for node, end in unpinned.ends.items() if removal.ends.get(node, -1) != end}
    content = {key for key in spared if not is_bookkeeping(key)}
    return sorted(name for name, pin in pins.items() if content.intersection(pin.keys))


def _selected(remover: Remover, selection: Selection, rows: dict[str, Usage]) -> KeptLengths:
    """Return the entries that meet the selection's conditions of line, model and age."""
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
    """Plan the removal of `limits`, and then of what eviction needs to reach the selection's size.

    Eviction runs on a copy of the index, so that a dry run names just what a real one removes.
    """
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
    evicted = Evictor(transaction.evictor.obsolete_owners).shrink(index, room, {node.record.key for node in claims})
    return remover.plan(limits | dict.fromkeys(filter(None, map(remover.tree.nodes.get, evicted)), 0), claims)
