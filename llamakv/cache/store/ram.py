"""The RAM tier, and the memory for its payloads."""

import mmap
import sys

from llamakv.cache.store.entry import Entry, KindRules
from llamakv.cache.store.eviction import Evictor
from llamakv.cache.store.usage import UsageIndex

# The Python objects around one payload: its record, its row in the index and its share of the eviction history.
ENTRY_OVERHEAD_BYTES = 1024
_MAPPED_FROM_BYTES = 128 * 1024


class RamTier:
    """The entries that this process holds in memory, under a budget. `Store` guards changes with its lock."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.entries: dict[str, Entry] = {}
        self.index = UsageIndex({})
        self._evictor = Evictor()

    def add(self, entry: Entry, rules: KindRules) -> bool:
        """Add `entry` in place of any under its key, and evict to make room. Return False if it cannot fit."""
        record = entry.record
        size = bytes_in_ram(entry)
        self.remove(record.key)
        victims = self._evictor.make_room(self.index, record, size, self.budget, rules)
        if victims is None:
            return False
        for key in victims:
            self.remove(key)
        # The index goes first here and last in `remove`, so that an interrupt never leaves an entry uncounted.
        self.index.add(record, size, uses=0 if rules.plain_lru else 1)
        self.entries[record.key] = Entry(record, entry.payload)
        return True

    def remove(self, key: str) -> None:
        self.entries.pop(key, None)
        self.index.remove(key)


def allocate(size: int) -> memoryview:
    """Return a writable payload. A large one bypasses malloc, which would keep its memory after it is evicted."""
    if size < _MAPPED_FROM_BYTES:
        return memoryview(bytearray(size))
    if sys.platform == "win32":
        return memoryview(mmap.mmap(-1, size))
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)))


def bytes_in_ram(entry: Entry) -> int:
    """Return what an entry counts towards the RAM budget."""
    size = len(entry.payload)
    padding = -size % mmap.PAGESIZE if size >= _MAPPED_FROM_BYTES else 0
    return size + padding + len(entry.record.note) + ENTRY_OVERHEAD_BYTES
