"""Finding the stored key that shares the longest prefix with another, by bisection."""

import os
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator

import numpy as np

from llamakv.store.store import Store

# File times are coarse, so a folder changed this recently could change again without showing it.
_SETTLED_AFTER_NS = 20_000_000


def _common_bytes(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)
    return int(differs.argmax()) if differs.any() else length


class SortedKeys:
    """The names of one kind of entry, in order. In sorted order, the closest name is always a neighbour."""

    def __init__(self, store: Store, kind: str, name_in: Callable[[bytes], bytes]) -> None:
        """`name_in` gives the name in a record's note."""
        self._name_in = name_in
        self._store = store
        self._kind = kind
        self._ordered: list[tuple[bytes, str]] = []
        self._names: dict[str, bytes] = {}
        self._listed_at: int | None = None

    def add(self, key: str, name: bytes) -> None:
        if key not in self._names:
            self._names[key] = name
            insort(self._ordered, (name, key))

    def discard(self, key: str) -> None:
        if (name := self._names.pop(key, None)) is not None:
            del self._ordered[bisect_left(self._ordered, (name, key))]

    def beginnings(self, start: bytes, length: int) -> Iterator[bytes]:
        """Yields the distinct first `length` bytes of the names that begin with `start`."""
        index = bisect_left(self._ordered, (start, ""))
        while index < len(self._ordered) and self._ordered[index][0].startswith(start):
            beginning = self._ordered[index][0][:length]
            yield beginning
            index = bisect_right(self._ordered, beginning, key=lambda item: item[0][:length])

    def closest(self, name: bytes, min_common: int) -> Iterator[tuple[int, str]]:
        """Yields the keys that share at least `min_common` bytes with `name`, each after that number, most first."""
        ordered = self._ordered
        above = bisect_left(ordered, (name, ""))
        below = above - 1
        while True:
            up = _common_bytes(name, ordered[above][0]) if above < len(ordered) else -1
            down = _common_bytes(name, ordered[below][0]) if below >= 0 else -1
            if max(up, down) < min_common:
                return
            yield max(up, down), ordered[above if up >= down else below][1]
            above, below = (above + 1, below) if up >= down else (above, below - 1)

    def refresh(self) -> None:
        """Catch up with evictions and with other processes. Only the headers of new entries are read."""
        if not self._may_be_stale():
            return
        stored = self._store.stored_keys(self._kind)
        for key in self._names.keys() - stored:
            self.discard(key)
        for key in stored - self._names.keys():
            if found := self._store.first(key):
                self.add(key, self._name_in(found.record.note))

    def _may_be_stale(self) -> bool:
        if not self._store.reads_disk:
            return len(self._names) > 2 * len(self._store.ram.entries)
        try:
            changed_at = os.stat(self._store.layout.entries / self._kind).st_mtime_ns
        except OSError:
            return bool(self._names)
        was_listed_at = self._listed_at
        # A time in whole seconds comes from a file system that keeps no finer ones.
        settled_after = _SETTLED_AFTER_NS if changed_at % 10**9 else 2 * 10**9
        self._listed_at = changed_at if abs(time.time_ns() - changed_at) > settled_after else None
        return changed_at != was_listed_at
