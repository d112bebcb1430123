"""Caches of values that are no KV: JSON-like data with numpy arrays nested anywhere, evicted by LRU.

`ResultCache` is the public one. It and the state caches are `BoundedValueStore`s, and replayed results use a
`ValueStore` on the model's own store. `encode` and `decode` turn values into bytes without pickle.
"""

import json
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from llamakv.cache import kinds
from llamakv.cache.store.entry import Entry, KindRules, Payload, Record, bytes_on_disk, make_key
from llamakv.cache.store.layout import DEFAULT_DISK_BYTES, CacheLayout, read_settings
from llamakv.cache.store.store import Store
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath, default_cache_dir
from llamakv.units import parse_size

_TREE_SIZE = struct.Struct("<Q")

MISSING: Any = object()
"""What `ValueStore.get` returns for a key that has no value, since None is a value too."""
# Room for the index, so that a capacity is all for entries.
_DIRECTORY_SLACK = 1.05


class ResultCache:
    """An LRU map from requests to results, in RAM or, when it is given `cache_dir`, on disk.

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
        """The bytes in use."""
        return self._values.totals()[0]

    def get(self, request: object, default: Any = None) -> Any:
        result = self._values.get(_key(request))
        return default if result is MISSING else result

    def set(self, request: object, result: object) -> None:
        """Store the result of a request. A result larger than the capacity is not kept."""
        self._values.put(Record(_key(request)), result)

    def clear(self) -> None:
        self._values.clear()

    def __contains__(self, request: object) -> bool:
        return self._values.store.first(_key(request)) is not None

    def __len__(self) -> int:
        return self._values.totals()[1]

    def __bool__(self) -> bool:
        """Return True even when the cache is empty, so that `if cache:` does not skip filling it."""
        return True


def _key(request: object) -> str:
    return make_key(kinds.VALUE, encode(request, canonical=True))


class ValueStore:
    """The values of one kind in a `Store`."""

    def __init__(self, store: Store, kind: str) -> None:
        self.store = store
        self.kind = kind

    def get(self, key: str, *, touch: bool = True) -> Any:
        """Return the value under `key`, or `MISSING`. With `touch`, a hit counts as a use."""
        payload = self.store.get(key)
        if payload is None:
            return MISSING
        try:
            value = decode(payload)
        except ValueError as error:
            self.store.discard(key, error)
            return MISSING
        if touch:
            self.store.touch([key])
            self.store.start_writing()
        return value

    def put(self, record: Record, value: object, *, since: int | None = None) -> None:
        """Store a value in place of any under the record's key. `since` is that of `Entry`."""
        self.store.put(Entry(record, encode(value), replace=True, since=since))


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
        """Set the capacity. Nothing is evicted before the next entry is stored."""
        self.capacity_bytes = capacity_bytes
        self._rules[self.kind] = replace(self._rules[self.kind], max_bytes=capacity_bytes)
        self.store.ram.budget = 0 if self._is_on_disk else capacity_bytes

    def put(self, record: Record, value: object, *, since: int | None = None) -> None:
        """Store a value, and return once other processes can see it, as the stock disk cache does."""
        super().put(record, value, since=since)
        self.store.flush()

    def totals(self) -> tuple[int, int]:
        """Return the bytes in use and the number of entries."""
        if not self._is_on_disk:
            return self.store.ram.index.bytes_used(self.kind), self.store.ram.index.count(self.kind)
        found = [found for key in self.store.stored_keys(self.kind) if (found := self.store.first(key))]
        return sum(bytes_on_disk(each.record, each.size) for each in found), len(found)

    def clear(self) -> None:
        keys = list(self.store.stored_keys(self.kind))
        self.store.remove_from_ram(keys)
        if self._is_on_disk and keys:
            self.store.transact(lambda transaction: transaction.remove(keys))


def _budget_for(layout: CacheLayout, capacity_bytes: int) -> int | None:
    """Return the disk budget that a directory needs for this capacity, or None to leave its budget as it is.

    Only a directory that has no budget of its own gets one, and only if the default is too small.
    """
    needed = int(capacity_bytes * _DIRECTORY_SLACK)
    return needed if needed > DEFAULT_DISK_BYTES and "disk_bytes" not in read_settings(layout) else None


def encode(value: object, *, canonical: bool = False) -> bytes:
    """Return a value as bytes. Distinct values give distinct bytes, so the result can also serve as a key.

    With `canonical`, the order of a mapping's keys does not count. Raise LlamaKVError for a type that cannot be stored.
    """
    buffers: list[Payload] = []

    def flatten(node: object) -> object:
        # Every container is a tagged list, so no data can pass for a tag.
        if isinstance(node, np.ndarray | np.generic) and not hasattr(node, "mask"):
            if node.dtype.hasobject:
                raise LlamaKVError("an array of Python objects cannot be stored; give it a numeric or text dtype")
            buffers.append(node.tobytes() if isinstance(node, np.generic) else np.ascontiguousarray(node).tobytes())
            shape = list(node.shape) if isinstance(node, np.ndarray) else None
            return ["array", np.lib.format.dtype_to_descr(node.dtype), shape, len(buffers[-1])]
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, bytes | memoryview):
            buffers.append(bytes(node))
            return ["bytes", len(buffers[-1])]
        if isinstance(node, list | tuple):
            return ["list" if isinstance(node, list) else "tuple", *map(flatten, node)]
        if isinstance(node, Mapping):
            items = sorted(node.items(), key=lambda item: repr(item[0])) if canonical else node.items()
            return ["dict", *(flatten(part) for item in items for part in item)]
        raise LlamaKVError(f"a {type(node).__name__} cannot be stored; use JSON-like data and numpy arrays")

    try:
        tree = json.dumps(flatten(value), separators=(",", ":")).encode()
    except RecursionError:
        raise LlamaKVError("a value that contains itself, or is nested this deeply, cannot be stored") from None
    return b"".join([_TREE_SIZE.pack(len(tree)), tree, *buffers])


def decode(payload: Payload) -> Any:
    """Return the value in `payload`, sharing no memory with it. Raise ValueError if `encode` did not make it."""
    view = memoryview(payload)
    offset = 0

    def take(size: int) -> memoryview:
        nonlocal offset
        if not 0 <= size <= len(view) - offset:
            raise ValueError("a length runs past the end")
        offset += size
        return view[offset - size : offset]

    def build(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        tag, *parts = node
        if tag == "array":
            description, shape, size = parts
            dtype = np.lib.format.descr_to_dtype(description)
            # A size of 0 means an array without items or one empty string.
            array = np.frombuffer(take(size), dtype).copy() if size else np.zeros(0 if shape else 1, dtype)
            return array[0] if shape is None else array.reshape(shape)
        if tag == "bytes":
            return bytes(take(parts[0]))
        items = [build(part) for part in parts]
        if tag == "dict":
            return dict(zip(items[::2], items[1::2], strict=True))
        return tuple(items) if tag == "tuple" else items

    try:
        return build(json.loads(bytes(take(*_TREE_SIZE.unpack(take(_TREE_SIZE.size))))))
    except (TypeError, IndexError, RecursionError) as error:
        raise ValueError(f"not a stored value: {error}") from error
