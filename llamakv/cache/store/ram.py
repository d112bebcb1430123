"""The RAM tier."""

import mmap
import sys

from llamakv.cache.store.entry import Entry, KindRules
from llamakv.cache.store.eviction import Evictor
from llamakv.cache.store.usage import UsageIndex

# The Python objects around one payload: its record, its row in the accounts and its share of the eviction history.
ENTRY_OVERHEAD_BYTES = 1024
_MAPPED_FROM_BYTES = 128 * 1024


def allocate(size: int) -> memoryview:
    """A writable payload. Large ones bypass malloc, which would keep their memory after they are evicted."""
    if size < _MAPPED_FROM_BYTES:
        return memoryview(bytearray(size))
    if sys.platform == "win32":
        return memoryview(mmap.mmap(-1, size))
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)))


def bytes_in_ram(entry: Entry) -> int:
    size = len(entry.payload)
    padding = -size % mmap.PAGESIZE if size >= _MAPPED_FROM_BYTES else 0
    return size + padding + len(entry.record.note) + ENTRY_OVERHEAD_BYTES


class RamTier:
    """Entries of this process. The store guards it with a lock."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.entries: dict[str, Entry] = {}
        self.accounts = UsageIndex({})
        self._evictor = Evictor()

    def add(self, entry: Entry, rules: KindRules) -> bool:
        record, size = entry.record, bytes_in_ram(entry)
        self.remove(record.key)
        victims = self._evictor.make_room(self.accounts, record, size, self.budget, rules)
        if victims is None:
            return False
        for key in victims:
            self.remove(key)
        # The accounts go first here and last in `remove`, so that an interrupt never leaves an entry uncounted.
        self.accounts.add(record, size, uses=0 if rules.plain_lru else 1)
        self.entries[record.key] = Entry(record, entry.payload)
        return True

    def remove(self, key: str) -> None:
        self.entries.pop(key, None)
        self.accounts.remove(key)
