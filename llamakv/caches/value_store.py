"""Values of one kind in a store, least recently used first."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from llamakv.caches import values
from llamakv.files import StrPath, default_cache_dir
from llamakv.prefix import kinds
from llamakv.store.entryfile import bytes_on_disk
from llamakv.store.layout import DEFAULT_DISK_BYTES, CacheLayout, read_settings
from llamakv.store.record import Entry, KindRules, Record
from llamakv.store.store import Store

MISSING: Any = object()
# Room for the index, so that a capacity is all for entries.
_DIRECTORY_SLACK = 1.05


def _budget_for(layout: CacheLayout, capacity_bytes: int) -> int | None:
    """A directory with no budget of its own gets one, if the default is too small for this capacity."""
    needed = int(capacity_bytes * _DIRECTORY_SLACK)
    return needed if needed > DEFAULT_DISK_BYTES and "disk_bytes" not in read_settings(layout) else None


class ValueStore:
    def __init__(self, store: Store, kind: str) -> None:
        self.store = store
        self.kind = kind

    def get(self, key: str, *, touch: bool = True) -> Any:
        """The value, or MISSING."""
        payload = self.store.get(key)
        if payload is None:
            return MISSING
        try:
            value = values.decode(payload)
        except ValueError as error:
            self.store.discard(key, error)
            return MISSING
        if touch:
            self.store.touch([key])
            self.store.start_writing()
        return value

    def put(self, record: Record, value: object, *, since: int | None = None) -> None:
        self.store.put(Entry(record, values.encode(value), replace=True, since=since))


class BoundedValueStore(ValueStore):
    """A value store with a capacity of its own, in RAM or else in a directory that other caches may share."""

    def __init__(self, kind: str, capacity_bytes: int, cache_dir: StrPath | None, max_entries: int | None = None):
        self._rules = kinds.RULES | {kind: KindRules(max_entries=max_entries, plain_lru=True)}
        self._is_on_disk = cache_dir is not None
        directory = default_cache_dir() if cache_dir is None else Path(cache_dir)
        disk_bytes = _budget_for(CacheLayout(directory), capacity_bytes) if self._is_on_disk else 0
        store = Store(
            directory, ram_bytes=0, disk_bytes=disk_bytes, rules=self._rules, honours_removals=self._is_on_disk
        )
        super().__init__(store, kind)
        self.resize(capacity_bytes)

    def resize(self, capacity_bytes: int) -> None:
        """Takes effect with the next entry."""
        self.capacity_bytes = capacity_bytes
        self._rules[self.kind] = replace(self._rules[self.kind], max_bytes=capacity_bytes)
        self.store.ram.budget = 0 if self._is_on_disk else capacity_bytes

    def put(self, record: Record, value: object, *, since: int | None = None) -> None:
        """Returns once other processes can see the value, as the stock disk cache does."""
        super().put(record, value, since=since)
        self.store.flush()

    def totals(self) -> tuple[int, int]:
        """Bytes and entries."""
        if not self._is_on_disk:
            return self.store.ram.accounts.bytes_used(self.kind), self.store.ram.accounts.count(self.kind)
        found = [found for key in self.store.stored_keys(self.kind) if (found := self.store.first(key))]
        return sum(bytes_on_disk(each.record, each.size) for each in found), len(found)

    def clear(self) -> None:
        keys = list(self.store.stored_keys(self.kind))
        self.store.remove_from_ram(keys)
        if self._is_on_disk and keys:
            self.store.transact(lambda transaction: transaction.remove(keys))
