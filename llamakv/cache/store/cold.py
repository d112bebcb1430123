"""Chooses the entries that a full directory packs before it evicts any, under `llamakv budget --pack on`."""

from collections import deque
from collections.abc import Iterator, Set

from llamakv.cache.store.eviction import cold_keys
from llamakv.cache.store.layout import JsonDocument
from llamakv.cache.store.usage import UsageIndex

# A scan reads every row of the index, so another waits until this share of the budget has been stored.
_SCAN_EVERY = 0.1
# An entry is cold once this share of the budget has been stored since its last use. A new prompt thus has time to
# become hot, or to be pinned, even where all older entries are packed already.
_LEAST_AGE = 0.25


class ColdEntries:
    """The entries that are next in line for packing. One scan of the index lines up all that are cold."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, int]] = deque()
        self._scanned_at: int | None = None
        # Each entry that has had its turn, with the time of its birth, so that none is read twice in vain.
        self._tried: dict[str, int] = {}
        self._settings: JsonDocument = {}

    def follow(self, settings: JsonDocument) -> None:
        """Start afresh if the directory's settings have changed, since another model may be calibrated now."""
        if settings != self._settings:
            self._settings = settings
            self._waiting.clear()
            self._scanned_at = None
            self._tried = {}

    def coldest_first(self, index: UsageIndex, budget: int, kept: Set[str], *, is_urgent: bool) -> Iterator[str]:
        """Yield the keys of cold entries that are not in `kept`. With `is_urgent`, a new scan does not wait."""
        yield from self._take(index, kept)
        clock = index.totals.clock
        if is_urgent or self._scanned_at is None or abs(clock - self._scanned_at) >= _SCAN_EVERY * budget:
            self._scanned_at = clock
            rows = index.snapshot()
            self._tried = {key: born for key, born in self._tried.items() if key in rows and rows[key].born == born}
            cold = (key for key in cold_keys(rows, budget) if clock - rows[key].tick >= _LEAST_AGE * budget)
            self._waiting.extend((key, rows[key].uses) for key in cold if key not in self._tried)
            yield from self._take(index, kept)

    def _take(self, index: UsageIndex, kept: Set[str]) -> Iterator[str]:
        """Yield the waiting keys, but for those that have been used or removed since the scan."""
        while self._waiting:
            key, uses = self._waiting.popleft()
            usage = index.rows.get(key)
            if usage and usage.uses == uses and key not in kept:
                self._tried[key] = usage.born
                yield key
