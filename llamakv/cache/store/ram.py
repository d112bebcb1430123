"""The RAM tier, and the memory for its payloads."""

import mmap
import sys
import weakref
from collections import deque
from contextlib import suppress

from llamakv.cache.store.entry import Entry, KindRules, Payload
from llamakv.cache.store.eviction import Evictor
from llamakv.cache.store.usage import UsageIndex

# The Python objects around one payload: its record, its row in the index and its share of the eviction history.
ENTRY_OVERHEAD_BYTES = 1024
_MAPPED_FROM_BYTES = 128 * 1024
_MOST_REUSED_BYTES = 96 * 2**20
# Huge pages are several times quicker to get, except in a virtual machine that hands free memory back to its host.
# So they are asked for only where small pages would take as long as a GPU's step.
_HUGE_FROM_BYTES = 16 * 2**20
# Linux has had this since 5.14, but Python has no name for it.
_MADV_POPULATE_WRITE = 23

_unused_mappings: deque[mmap.mmap] = deque(maxlen=2)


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
    """Return a writable payload with any content.

    A large one bypasses malloc, which would keep its memory after it is evicted. Fresh pages cost several times as much
    as copying KV into them, so the last two mappings that fell out of use are kept for payloads of the same size.
    """
    import numpy as np  # The commands that only manage a cache do without it.

    if size < _MAPPED_FROM_BYTES:
        return memoryview(bytearray(size))
    try:
        mapping = _unused_mappings.pop()
    except IndexError:
        mapping = None
    if mapping is None or len(mapping) != size:
        mapping = _new_mapping(size)
    # Every view of the payload keeps this array alive, so the mapping is unused once the array has gone.
    owner = np.frombuffer(mapping, np.uint8)
    if size <= _MOST_REUSED_BYTES:
        weakref.finalize(owner, _unused_mappings.append, mapping).atexit = False
    return owner.data


def join(*parts: Payload) -> memoryview:
    """Return a writable copy of the parts, one after the other. Other threads can run meanwhile."""
    import numpy as np

    joined = allocate(sum(map(len, parts)))
    np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=np.frombuffer(joined, np.uint8))
    return joined


def _new_mapping(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    if sys.platform == "linux" and size >= _HUGE_FROM_BYTES:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
            with suppress(OSError):  # A kernel may lack either.
                mapping.madvise(advice)
        return mapping
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))


def bytes_in_ram(entry: Entry) -> int:
    """Return what an entry counts towards the RAM budget."""
    size = len(entry.payload)
    padding = -size % mmap.PAGESIZE if size >= _MAPPED_FROM_BYTES else 0
    return size + padding + len(entry.record.note) + ENTRY_OVERHEAD_BYTES
