"""The accounts of one tier: what it holds, and how each entry has been used."""

import time
from collections.abc import Container, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import NamedTuple

from llamakv.store.record import Record, kind_of


class Usage(NamedTuple):
    size: int
    parent: str
    owner: str
    born: int
    """The accounts' clock when the entry was stored."""
    tick: int
    """The accounts' clock at the last use."""
    uses: int
    """Stays 0 for kinds under plain LRU."""
    used_at: float
    """When all of it was last used. A prompt that only begins as a segment does keeps its end no fresher."""


@dataclass
class Totals:
    clock: int = 0
    """Advances with every byte stored, so that ages can be measured in budgets."""
    bytes_by_kind: dict[str, int] = field(default_factory=dict)
    entries_by_kind: dict[str, int] = field(default_factory=dict)


class UsageIndex:
    def __init__(self, rows: MutableMapping[str, Usage], totals: Totals | None = None) -> None:
        self.rows = rows
        self.totals = totals or Totals()
        self._history = b""

    def read_history(self) -> bytes:
        """What the eviction policy remembers between scans."""
        return self._history

    def write_history(self, history: bytes) -> None:
        self._history = history

    def snapshot(self) -> dict[str, Usage]:
        return dict(self.rows.items())

    def bytes_used(self, kind: str | None = None) -> int:
        sizes = self.totals.bytes_by_kind
        return sum(sizes.values()) if kind is None else sizes.get(kind, 0)

    def count(self, kind: str | None = None) -> int:
        counts = self.totals.entries_by_kind
        return sum(counts.values()) if kind is None else counts.get(kind, 0)

    def add(self, record: Record, size: int, uses: int = 1) -> None:
        self.remove(record.key)
        self.totals.clock += size
        # A changed tick tells every evictor with an older plan that the parent is no longer a leaf.
        if record.parent:
            self.touch([record.parent], reused=False, in_part=[record.parent])
        clock = self.totals.clock
        self.rows[record.key] = Usage(size, record.parent, record.owner, clock, clock, uses, time.time())
        self._count(record.key, size, 1)

    def remove(self, key: str) -> None:
        usage = self.rows.pop(key, None)
        if usage is not None:
            self._count(key, -usage.size, -1)

    def touch(self, keys: Iterable[str], *, reused: bool, in_part: Container[str] = ()) -> None:
        """Marks `keys` as just used, those of `in_part` not to their end. Without `reused` it counts no use."""
        self.totals.clock += 1
        now = time.time()
        for key in keys:
            usage = self.rows.get(key)
            if usage is not None:
                uses = usage.uses + 1 if reused and usage.uses else usage.uses
                used_at = usage.used_at if key in in_part else now
                self.rows[key] = usage._replace(tick=self.totals.clock, uses=uses, used_at=used_at)

    def recount(self, rows: dict[str, Usage]) -> None:
        """Derive the totals from a snapshot of all rows."""
        self.totals = Totals(max([self.totals.clock, *(usage.tick for usage in rows.values())]))
        for key, usage in rows.items():
            self._count(key, usage.size, 1)

    def _count(self, key: str, size: int, entries: int) -> None:
        kind = kind_of(key)
        self.totals.bytes_by_kind[kind] = self.bytes_used(kind) + size
        self.totals.entries_by_kind[kind] = self.count(kind) + entries
