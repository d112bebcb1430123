"""Removing entries on request."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from llamakv.directory.inventory import identities, is_bookkeeping, short_id
from llamakv.errors import LlamaKVError
from llamakv.store.accounts import Usage
from llamakv.store.store import Store
from llamakv.store.transaction import Transaction


@dataclass(frozen=True)
class Cleared:
    """What left the disk."""

    entries: int = 0
    size_bytes: int = 0


@dataclass(frozen=True)
class Selection:
    owners: set[str] | None = None
    max_idle_seconds: float | None = None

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


def owners_named(store: Store, model: str) -> set[str]:
    known, name = identities(store), Path(model).name
    spellings = (name, f"{name}.gguf", model, f"{model}:latest")
    owners = {key for key, each in known.items() if model == short_id(key) or each.name in spellings}
    if not owners:
        names = ", ".join(sorted({identity.name for identity in known.values()})) or "none"
        raise LlamaKVError(f"the cache holds nothing of the model {model!r}; it holds: {names}")
    return owners


def clear(store: Store, selection: Selection, to_bytes: int | None) -> Cleared:
    is_filtered = selection != Selection()

    def change(transaction: Transaction) -> Cleared:
        before = transaction.accounts.snapshot()
        if is_filtered or to_bytes is None:
            transaction.remove(selection.doomed(before, transaction.pinned_keys()))
        if to_bytes is not None:
            transaction.shrink(to_bytes)
        elif not is_filtered:
            transaction.accounts.write_json("counters", {})
            transaction.accounts.write_history(b"")
        gone = before.keys() - set(transaction.accounts.rows)
        return Cleared(sum(not is_bookkeeping(key) for key in gone), sum(before[key].size for key in gone))

    store.flush()
    if is_filtered or to_bytes is None:
        store.remove_from_ram(selection.doomed(store.ram.accounts.snapshot()))
    return store.free_room(change) if store.writes_disk and store.layout.home.is_dir() else Cleared()
