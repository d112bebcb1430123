"""The usage index of a tier: the size of each entry, and how it has been used. Eviction works from this alone.

The RAM tier keeps its `UsageIndex` in a dict. The disk tier keeps it in SQLite through diskcache, where `IndexDatabase`
opens it as a `DiskUsageIndex`. Lookups never read the index, and it can be rebuilt from the entry files.
"""

import json
import os
import sqlite3
import struct
import time
import zlib
from collections.abc import Container, Iterable, Iterator, MutableMapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import diskcache
from diskcache.core import MODE_RAW

from llamakv.cache.store.entry import Record, is_key, kind_of
from llamakv.cache.store.faults import DamagedError

_TIMEOUT_SECONDS = 1.0
_USAGE = struct.Struct("<QQQQd")
# SQLite's words for a disk that refuses, as opposed to a file that is damaged.
_REFUSALS = ("locked", "readonly", "disk is full", "disk I/O error", "unable to open")


class Usage(NamedTuple):
    """One entry's row in the index."""

    size: int
    parent: str
    owner: str
    born: int
    """The index's clock when the entry was stored."""
    tick: int
    """The index's clock at the last use."""
    uses: int
    """How many calls have stored or reused the entry. It stays 0 for kinds under plain LRU."""
    used_at: float
    """The wall time when the entry was last used to its end. `clear --older-than` goes by this."""


@dataclass
class Totals:
    """The sums over an index's rows, and its clock."""

    clock: int = 0
    """A logical time that advances with every byte stored, so that ages can be measured in budgets."""
    bytes_by_kind: dict[str, int] = field(default_factory=dict)
    entries_by_kind: dict[str, int] = field(default_factory=dict)


class UsageIndex:
    """A row for each entry of a tier, with running totals."""

    def __init__(self, rows: MutableMapping[str, Usage], totals: Totals | None = None) -> None:
        self.rows = rows
        self.totals = totals or Totals()
        self._history = b""

    def read_history(self) -> bytes:
        """Return what the eviction policy stored after its last scan."""
        return self._history

    def write_history(self, history: bytes) -> None:
        self._history = history

    def snapshot(self) -> dict[str, Usage]:
        """Return a copy of all rows."""
        return dict(self.rows.items())

    def bytes_used(self, kind: str | None = None) -> int:
        """Return the total size of the entries of one kind, or of all."""
        sizes = self.totals.bytes_by_kind
        return sum(sizes.values()) if kind is None else sizes.get(kind, 0)

    def count(self, kind: str | None = None) -> int:
        """Return the number of entries of one kind, or of all."""
        counts = self.totals.entries_by_kind
        return sum(counts.values()) if kind is None else counts.get(kind, 0)

    def add(self, record: Record, size: int, uses: int = 1) -> None:
        """Give a new entry its row, in place of any under its key."""
        self.remove(record.key)
        self.totals.clock += size
        # A changed tick tells every evictor with an older plan that the parent is no longer a leaf.
        if record.parent:
            self.touch([record.parent], reused=False, in_part=[record.parent])
        clock = self.totals.clock
        self.rows[record.key] = Usage(size, record.parent, record.owner, clock, clock, uses, time.time())
        self._count(record.key, size, 1)

    def resize(self, key: str, size: int) -> None:
        """Change an entry's size, and nothing else about it."""
        usage = self.rows[key]
        self.rows[key] = usage._replace(size=size)
        self._count(key, size - usage.size, 0)

    def remove(self, key: str) -> None:
        usage = self.rows.pop(key, None)
        if usage is not None:
            self._count(key, -usage.size, -1)

    def touch(self, keys: Iterable[str], *, reused: bool, in_part: Container[str] = ()) -> None:
        """Mark `keys` as just used.

        Args:
            keys: The entries. Those without a row are ignored.
            reused: Whether this counts as one more use, or only renews their recency.
            in_part: Those of the keys that were not used to their end, and so keep their `used_at`.
        """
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


class DiskUsageIndex(UsageIndex):
    """The disk tier's index for the length of one transaction. Any method may raise DamagedError or OSError.

    It also holds small named JSON values, such as the statistics and copies of the pins and settings.
    """

    def __init__(self, table: "_Table") -> None:
        self._table = table
        totals = self.read_json("totals")
        self.is_new = not totals
        with _translated_errors():
            super().__init__(table, Totals(**totals))

    def snapshot(self) -> dict[str, Usage]:
        try:
            return super().snapshot()
        except KeyError as error:
            raise DamagedError("a listed row cannot be read") from error

    def read_history(self) -> bytes:
        return self._table.read("#history") or b""

    def write_history(self, history: bytes) -> None:
        self._table.write("#history", history)

    def read_json(self, name: str) -> dict[str, Any]:
        """Return a named value, which is empty if it was never written."""
        with _translated_errors():
            return dict(json.loads(self._table.read(f"#{name}") or b"{}"))

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        self._table.write(f"#{name}", json.dumps(value).encode())


class IndexDatabase:
    """The SQLite file of the disk tier's index. Whoever changes it holds the directory's lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cache: diskcache.Cache | None = None

    def copy_in_memory(self) -> DiskUsageIndex:
        """Return a copy of the index, which needs no lock or write access. It is empty if the file cannot be read."""
        with suppress(OSError, DamagedError), _translated_errors():
            with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True)) as database:
                query = "SELECT key, value FROM Cache WHERE typeof(key) = 'text' AND typeof(value) = 'blob'"
                table = _Table(_MemoryCopy(database.execute(query)))
            index = DiskUsageIndex(table)
            index.snapshot()
            return index
        return DiskUsageIndex(_Table(_MemoryCopy()))

    def delete(self) -> None:
        for suffix in ("-journal", ""):
            with suppress(FileNotFoundError):
                os.unlink(f"{self._path}{suffix}")

    def recreate(self) -> None:
        """Replace the file with an empty one."""
        self._cache = None
        self.delete()
        # SQLite gives its journal the permissions of this file.
        self._path.touch(mode=0o600)

    @contextmanager
    def transaction(self, timeout: float) -> Iterator[DiskUsageIndex]:
        """Open the index for a block, and commit only if the block succeeds."""
        # An interrupt can leave a connection half closed, so it is kept only if this runs to its end.
        cache = self._open(timeout)
        self._cache = None
        transaction = cache.transact()
        try:
            with _translated_errors():
                transaction.__enter__()
            try:
                index = DiskUsageIndex(_Table(cache))
                yield index
                index.write_json("totals", asdict(index.totals))
            except BaseException as error:
                # After a full disk SQLite has rolled back by itself, and complains about a second rollback.
                with suppress(sqlite3.Error):
                    transaction.__exit__(type(error), error, error.__traceback__)
                raise
            with _translated_errors():
                transaction.__exit__(None, None, None)
        finally:
            # A connection kept open would outlive a rebuilt index, and must not cross a fork.
            cache.close()
        self._cache = cache

    def _open(self, timeout: float) -> diskcache.Cache:
        if not self._path.exists():
            raise DamagedError("it is missing")
        if os.path.expandvars(self._path) != str(self._path):
            raise OSError("diskcache would expand the variable in this path; choose one without `$`")
        self._try_lock(min(timeout, _TIMEOUT_SECONDS))
        if self._cache is not None:
            return self._cache
        with _translated_errors():
            # No WAL and no mmap: both map files, and a mapped file that someone truncates kills the process.
            return diskcache.Cache(
                str(self._path.parent),
                timeout=_TIMEOUT_SECONDS,
                disk=_BytesOnly,
                eviction_policy="none",
                cull_limit=0,
                statistics=0,
                sqlite_journal_mode="delete",
                sqlite_mmap_size=0,
                sqlite_secure_delete=1,
                sqlite_synchronous=0,
                sqlite_cache_size=512,
            )

    def _try_lock(self, timeout: float) -> None:
        """Raise if the database cannot be locked and written within `timeout`.

        diskcache itself waits a minute for a locked database, whatever its timeout.
        """
        try:
            with (
                _translated_errors(),
                closing(sqlite3.connect(self._path, timeout=timeout, isolation_level=None)) as database,
            ):
                database.execute("BEGIN EXCLUSIVE")
                # Only a write shows a header that claims to be read-only. Closing rolls it back.
                database.execute("PRAGMA user_version = 0")
        except OSError as error:
            if "locked" in str(error):
                raise TimeoutError("the index is locked") from error
            # A lack of file descriptors gives "unable to open" too, and says nothing about the file.
            is_blocked = not os.access(self._path, os.R_OK | os.W_OK) or os.path.isdir(f"{self._path}-journal")
            is_misset = "readonly" in str(error) or ("unable to open" in str(error) and is_blocked)
            if is_misset and os.access(self._path.parent, os.W_OK):
                raise DamagedError(str(error)) from error
            raise


class _Table(MutableMapping[str, Usage]):
    """The checksummed rows in the diskcache: one for each entry, and a few named ones whose keys start with '#'."""

    def __init__(self, cache: diskcache.Cache) -> None:
        self._cache = cache

    def read(self, key: str) -> bytes | None:
        with _translated_errors():
            value: bytes | None = self._cache.get(key)
        if value is not None and value[:4] != _row_checksum(key, value[4:]):
            raise DamagedError("a row fails its checksum")
        return None if value is None else value[4:]

    def write(self, key: str, value: bytes) -> None:
        with _translated_errors():
            self._cache.set(key, _row_checksum(key, value) + value)

    def __getitem__(self, key: str) -> Usage:
        value = self.read(key)
        if value is None:
            raise KeyError(key)
        with _translated_errors():
            size, born, tick, uses, used_at = _USAGE.unpack_from(value)
            parent, owner = value[_USAGE.size :].decode().split(" ")
        return Usage(size, parent, owner, born, tick, uses, used_at)

    def __setitem__(self, key: str, usage: Usage) -> None:
        numbers = _USAGE.pack(usage.size, usage.born, usage.tick, usage.uses, usage.used_at)
        self.write(key, numbers + f"{usage.parent} {usage.owner}".encode())

    def __delitem__(self, key: str) -> None:
        with _translated_errors():
            self._cache.delete(key)

    def __iter__(self) -> Iterator[str]:
        with _translated_errors():
            keys = [key for key in self._cache if not key.startswith("#")]
        if not all(map(is_key, keys)):
            raise DamagedError("a row has no valid key")
        return iter(keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """A diskcache codec that takes only bytes in the row itself.

    The stock one unpickles, opens and deletes whatever a row names (CVE-2025-69872).
    """

    def get(self, key: object, raw: bool) -> str:
        if not raw or not isinstance(key, str):
            raise DamagedError("a key is not text")
        return key

    def store(self, value: bytes, read: bool, key: object = None) -> tuple[int, int, None, bytes]:
        return 0, MODE_RAW, None, value

    def fetch(self, mode: int, filename: object, value: object, read: bool) -> bytes:
        if mode != MODE_RAW or not isinstance(value, bytes):
            raise DamagedError("a value is not plain bytes")
        return value

    def remove(self, file_path: object) -> None:
        """Delete nothing, since no row of ours owns a file."""


@contextmanager
def _translated_errors() -> Iterator[None]:
    """Turn whatever SQLite and diskcache raise into OSError (the disk refused) or DamagedError."""
    try:
        yield
    except diskcache.Timeout as error:
        raise TimeoutError("the index is locked") from error
    except sqlite3.Error as error:
        if isinstance(error, sqlite3.ProgrammingError) or any(refusal in str(error) for refusal in _REFUSALS):
            raise OSError(f"index: {error}") from error
        raise DamagedError(str(error)) from error
    except (ValueError, TypeError, KeyError, AttributeError, struct.error) as error:
        raise DamagedError(repr(error)) from error


class _MemoryCopy(dict[str, bytes]):
    """A stand-in for the diskcache, for when nothing can be written."""

    set = dict.__setitem__

    def delete(self, key: str) -> None:
        self.pop(key, None)


def _row_checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(4, "little")
