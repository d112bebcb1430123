"""Finished results by request."""

from typing import Any

from llamakv.caches import values
from llamakv.caches.value_store import MISSING, BoundedValueStore
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.prefix import kinds
from llamakv.store.record import Record, make_key
from llamakv.units import parse_size


def _key(request: object) -> str:
    return make_key(kinds.VALUE, values.encode(request, canonical=True))


class ResultCache:
    """Maps requests to results, and drops the least recently used. In RAM, or on disk when given `cache_dir`.

    Both are JSON-like data with numpy arrays nested anywhere. A result comes back as a copy of its own.
    """

    def __init__(
        self, capacity_bytes: int | str = "256MiB", *, max_entries: int | None = None, cache_dir: StrPath | None = None
    ) -> None:
        if max_entries is not None and (not isinstance(max_entries, int) or max_entries < 0):
            raise LlamaKVError(f"max_entries is {max_entries!r}; give a whole number, or None for no limit")
        self._values = BoundedValueStore(kinds.VALUE, parse_size(capacity_bytes), cache_dir, max_entries)

    @property
    def capacity_bytes(self) -> int:
        return self._values.capacity_bytes

    @property
    def cache_size(self) -> int:
        """Bytes in use."""
        return self._values.totals()[0]

    def get(self, request: object, default: Any = None) -> Any:
        result = self._values.get(_key(request))
        return default if result is MISSING else result

    def set(self, request: object, result: object) -> None:
        """A result larger than the capacity is not kept."""
        self._values.put(Record(_key(request)), result)

    def clear(self) -> None:
        self._values.clear()

    def __contains__(self, request: object) -> bool:
        return self._values.store.first(_key(request)) is not None

    def __len__(self) -> int:
        return self._values.totals()[1]

    def __bool__(self) -> bool:
        """True even when empty, so that `if cache:` does not skip filling it."""
        return True
