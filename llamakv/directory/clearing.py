"""Removing entries on request."""

import time
from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import filterfalse

from llamakv.directory.inventory import is_bookkeeping, model_names
from llamakv.store.accounts import Accounts, Usage
from llamakv.store.eviction import Evictor
from llamakv.store.store import Store
from llamakv.store.transaction import Transaction


@dataclass(frozen=True)
class Cleared:
    """What left the disk, or in a dry run, what would."""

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

    @property
    def is_only_a_size(self) -> bool:
        return self.to_bytes is not None and self == Selection(to_bytes=self.to_bytes)

    def doomed(self, rows: dict[str, Usage], pinned: Iterable[str] = ()) -> list[str]:
        """The selected keys, except pinned ones and those that a surviving entry extends."""
        cutoff = time.time() - self.max_idle_seconds if self.max_idle_seconds is not None else float("inf")
        selected = {
            key
            for key, usage in rows.items()
            if usage.used_at <= cutoff and (self.owners is None or usage.owner in self.owners)
        }.difference(pinned)
        for key in rows.keys() - selected:
            parent = rows[key].parent
            while parent in selected:
                selected.remove(parent)
                parent = rows[parent].parent
        return sorted(selected)


def clear(store: Store, selection: Selection, *, dry_run: bool) -> Cleared:
    def change(transaction: Transaction) -> Cleared:
        before, pins = transaction.accounts.snapshot(), transaction.pins
        keys = _victims(transaction, selection, before, transaction.pinned_keys())
        spared = _victims(transaction, selection, before, set()) if pins else []
        # Where other entries can go in their place, pins stand in nobody's way.
        is_met = selection.is_only_a_size and _size(keys, before) >= _excess(transaction, selection, before)
        held = set() if is_met else set(filterfalse(is_bookkeeping, spared)).difference(keys)
        if not dry_run:
            transaction.remove(keys)
            keys = [key for key in keys if key not in transaction.accounts.rows]
            if selection == Selection():
                transaction.accounts.write_json("counters", {})
                transaction.accounts.write_history(b"")
        content, by_model = list(filterfalse(is_bookkeeping, keys)), Counter[str]()
        for key in content:
            by_model[names[before[key].owner]] += before[key].size
        holders = sorted(name for name, pin in pins.items() if held.intersection(pin.keys))
        return Cleared(len(content), _size(keys, before), dict(by_model.most_common()), holders)

    store.flush()
    names = model_names(store)
    if not (dry_run or selection.is_only_a_size):
        store.remove_from_ram(selection.doomed(store.ram.accounts.snapshot()))
    return store.free_room(change) if store.writes_disk and store.layout.home.is_dir() else Cleared()


def _victims(transaction: Transaction, selection: Selection, rows: dict[str, Usage], pinned: set[str]) -> list[str]:
    """Worked out on a copy of the accounts, so that a dry run names just what a real one removes."""
    doomed = [] if selection.is_only_a_size else selection.doomed(rows, pinned)
    if selection.to_bytes is None:
        return doomed
    accounts = Accounts(dict(rows), deepcopy(transaction.accounts.totals))
    accounts.write_history(transaction.accounts.read_history())
    for key in doomed:
        accounts.remove(key)
    return doomed + Evictor().shrink(accounts, selection.to_bytes - transaction.overhead_bytes, pinned)


def _excess(transaction: Transaction, selection: Selection, rows: dict[str, Usage]) -> int:
    return _size(rows, rows) + transaction.overhead_bytes - (selection.to_bytes or 0)


def _size(keys: Iterable[str], rows: dict[str, Usage]) -> int:
    return sum(rows[key].size for key in keys)
