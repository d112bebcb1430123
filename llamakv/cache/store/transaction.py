"""Changes to the disk tier, made while its lock is held and its index is open.

Exclusive access to a cache directory: the lock, the index, and recovery from what went before.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import filelock

from llamakv.cache.store import entry as entryfile
from llamakv.cache.store.entry import Entry, KindRules, Payload, Record, is_key, kind_of
from llamakv.cache.store.eviction import Evictor
from llamakv.cache.store.faults import DamagedError, FaultLog
from llamakv.cache.store.layout import (
    Budgets,
    CacheLayout,
    JsonDocument,
    delete_path,
    list_names,
    read_document,
    write_document,
)
from llamakv.cache.store.pins import Pin, pin_path, read_pins, write_pin
from llamakv.cache.store.usage import DiskUsageIndex, IndexDatabase, Usage
from llamakv.files import TEMPORARY_SUFFIX, atomic_writer, make_private_dir
from llamakv.units import format_size

# Room for SQLite's journal, and for the index to grow before the transaction ends.
_INDEX_SLACK_BYTES = 32 * 1024
_MAX_RESERVE_BYTES = 2**30
_RESERVE_SHARE = 0.05


class Transaction:
    def __init__(
        self,
        layout: CacheLayout,
        accounts: DiskUsageIndex,
        evictor: Evictor,
        faults: FaultLog,
        rules: Mapping[str, KindRules],
    ) -> None:
        self.layout = layout
        self.accounts = accounts
        self._evictor = evictor
        self._faults = faults
        self._rules = rules
        self._marked = False
        self.settings = self._read_settings()

    @property
    def budget(self) -> int:
        return Budgets.from_settings(self.settings).disk_bytes

    @cached_property
    def overhead_bytes(self) -> int:
        return self.layout.overhead_bytes() + _INDEX_SLACK_BYTES

    @cached_property
    def pins(self) -> dict[str, Pin]:
        """Pin files, restored from their copies in the index where they are damaged or missing."""
        pins, damaged = read_pins(self.layout)
        copies = self.accounts.read_json("pins")
        for name in copies.keys() - pins.keys():
            self._faults.damage(pin_path(self.layout, name), f"the pin {name!r} cannot be read")
            pins[name] = Pin.from_document(copies[name])
            write_pin(self.layout, pins[name])
        for path in set(damaged) - {pin_path(self.layout, name) for name in pins}:
            self._faults.warn("damage", f"{path} is damaged and has no copy; that pin is lost, so make it again")
            delete_path(path)
        if copies != (current := {name: asdict(pin) for name, pin in pins.items()}):
            self.accounts.write_json("pins", current)
        return pins

    def pinned_keys(self) -> set[str]:
        return {key for pin in self.pins.values() for key in pin.keys}

    def set_pin(self, name: str, pin: Pin | None) -> None:
        pins = self.pins
        if pin is None:
            del pins[name]
            pin_path(self.layout, name).unlink()
        else:
            pins[name] = pin
            write_pin(self.layout, pin)
        self.accounts.write_json("pins", {name: asdict(pin) for name, pin in pins.items()})

    def set_budgets(self, **sizes: int) -> None:
        if (settings := self.settings | sizes) != self.settings:
            self.settings = settings
            write_document(self.layout.settings, settings)
            self.accounts.write_json("settings", settings)

    def has(self, key: str) -> bool:
        return os.path.exists(self.layout.entry(key))

    def stored_record(self, key: str) -> Record | None:
        try:
            record = entryfile.read_header(self.layout.entry(key)).record
            if record.key == key:
                return record
        except FileNotFoundError:
            if key in self.accounts.rows:
                self.reconcile()
            return None
        except (DamagedError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            self._faults.damage(self.layout.entry(key), error)
        self.remove([key])
        return None

    def add(self, entry: Entry) -> Record | None:
        """Store `entry`, and return the record that it went under. None: it did not fit, or is there already."""
        record: Record | None = entry.record
        if entry.replace:
            self.remove([entry.record.key])
        while record is not None and (existing := self.stored_record(record.key)):
            record = entry.on_conflict(existing) if entry.on_conflict else None
        # Without its parent an entry is out of reach, and making room for it could evict its own prefix.
        if record is None or (record.parent and not self.has(record.parent)):
            return None
        size = entryfile.bytes_on_disk(record, len(entry.payload))
        rules = self._rules.get(kind_of(record.key), KindRules())
        if not self._make_room(record, size, rules):
            return None
        self._write(record, entry.payload)
        self.accounts.add(record, size, uses=0 if rules.plain_lru else 1)
        return record

    def remove(self, keys: Iterable[str]) -> bool:
        """False if a file stays, as a mapped one does on Windows. It is then still counted."""
        are_gone = True
        for key in keys:
            self._mark_unfinished()
            delete_path(self.layout.entry(key))
            if os.path.lexists(self.layout.entry(key)):
                are_gone = False
            else:
                self.accounts.remove(key)
        return are_gone

    def rewrite(self, record: Record, payload: Payload) -> None:
        """Puts a smaller entry in place of the one under its key, and keeps the account of its uses."""
        usage = self.accounts.rows.get(record.key)
        self._write(record, payload)
        size = entryfile.bytes_on_disk(record, len(payload))
        self.accounts.add(record, size)
        if usage:
            self.accounts.rows[record.key] = usage._replace(size=size)

    def enforce_budget(self) -> None:
        if self.budget:  # 0 turns the tier off, and `clear` is the way to empty it.
            self.shrink(self.budget)

    def shrink(self, total_bytes: int, also_keep: Iterable[str] = ()) -> None:
        room = total_bytes - self.overhead_bytes
        if self.accounts.bytes_used() > room:
            self.remove(self._evictor.shrink(self.accounts, room, self.pinned_keys().union(also_keep)))

    def fits(self, key: str, usage: Usage) -> bool:
        """Whether a row has the size of its file."""
        return 0 <= usage.size - os.stat(self.layout.entry(key)).st_size < entryfile.BLOCK_BYTES

    def count(self, owner: str, amounts: Mapping[str, float]) -> None:
        counters = self.accounts.read_json("counters")
        mine = counters.setdefault(owner, {})
        for name, amount in amounts.items():
            mine[name] = mine.get(name, 0) + amount
        self.accounts.write_json("counters", counters)

    def reconcile(self, *, after_interruption: bool = False) -> None:
        """Make the index agree with the files, and sweep what interrupted writers left behind."""
        self._mark_unfinished()
        for path in self.leftovers():
            delete_path(path)
        rows = self.accounts.snapshot()
        self.accounts.recount(rows)
        on_disk = set(self.layout.stored_keys())
        for key in rows.keys() - on_disk:
            if not after_interruption:
                self._faults.damage(self.layout.entry(key), "it is missing")
            self.accounts.remove(key)
        found = []
        for key in on_disk:
            with suppress(OSError):
                stat = os.stat(self.layout.entry(key))
                # A rolled-back transaction can leave the row of a file that was since replaced.
                if key not in rows or not self.fits(key, rows[key]):
                    found.append((stat.st_mtime, stat.st_size, key))
        for modified_at, size, key in sorted(found):
            if record := self.stored_record(key):
                plain_lru = self._rules.get(kind_of(key), KindRules()).plain_lru
                self.accounts.add(record, size + -size % entryfile.BLOCK_BYTES, uses=0 if plain_lru else 1)
                self.accounts.rows[key] = self.accounts.rows[key]._replace(used_at=modified_at)
        self.accounts.write_json("swept", {"at": time.time()})

    def leftovers(self) -> list[Path]:
        layout = self.layout
        paths = [layout.entries / key for key in layout.stored_keys() if not is_key(key)]
        paths += [path for kind in layout.kinds() if not (path := layout.entries / kind).is_dir()]
        for folder in (layout.home, layout.pins):
            paths += [folder / name for name in list_names(folder) if name.endswith(TEMPORARY_SUFFIX)]
        return paths

    def _make_room(self, record: Record, size: int, rules: KindRules) -> bool:
        room = self.budget - self.overhead_bytes
        disk = shutil.disk_usage(self.layout.home)
        reserve = min(_MAX_RESERVE_BYTES, int(disk.total * _RESERVE_SHARE))
        if disk.free - size < reserve:
            message = f"{self.layout.root} is on a nearly full disk ({format_size(disk.free)} free)"
            self._faults.warn("disk", f"{message}; the cache will not grow until there is room")
            room = min(room, self.accounts.bytes_used())
        victims = self._evictor.make_room(self.accounts, record, size, room, rules, self.pinned_keys())
        return victims is not None and self.remove(victims)

    def _write(self, record: Record, payload: Payload) -> None:
        """Never in place: a reader may have the old file mapped. No fsync: the checksum catches a torn file."""
        self._mark_unfinished()
        target = Path(self.layout.entry(record.key))
        if not target.parent.is_dir():
            make_private_dir(target.parent)
            del self.overhead_bytes
        with atomic_writer(target, durable=False, folder=self.layout.home) as file:
            file.write(entryfile.encode_header(record, payload))
            file.write(payload)

    def _mark_unfinished(self) -> None:
        """Files change before the index commits. If this process dies between, the next one finds the mark."""
        if not self._marked:
            # On a full disk, removing must go on. The folders' times then show that something changed.
            with suppress(OSError):
                self.layout.unfinished.touch(mode=0o600)
            self._marked = True

    def _read_settings(self) -> JsonDocument:
        copy = self.accounts.read_json("settings")
        try:
            settings = read_document(self.layout.settings)
            if settings is None and copy:
                raise DamagedError("it is missing")
        except DamagedError as error:
            self._faults.damage(self.layout.settings, error)
            write_document(self.layout.settings, copy)
            return copy
        if settings and settings != copy:
            self.accounts.write_json("settings", settings)
        return settings or {}


LOCK_TIMEOUT_SECONDS = 3.0
BRIEF_TIMEOUT_SECONDS = 0.05
_SWEEP_EVERY_SECONDS = 3600.0
_Result = TypeVar("_Result")

# A child forked in the middle of an edit would inherit the file lock and SQLite's mutexes, held forever.
_fork_guard = threading.RLock()
_this_thread = threading.local()


def is_in_transaction() -> bool:
    """Whether this thread holds a directory. A finalizer that runs on it must not wait for other writers."""
    return getattr(_this_thread, "in_transaction", False)


def _renew_fork_guard() -> None:
    global _fork_guard
    _fork_guard = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _fork_guard.acquire(),
        after_in_parent=lambda: _fork_guard.release(),
        after_in_child=_renew_fork_guard,
    )


class DirectoryLock:
    def __init__(
        self,
        layout: CacheLayout,
        faults: FaultLog,
        rules: Mapping[str, KindRules] | None = None,
    ) -> None:
        self._layout = layout
        self._faults = faults
        self._rules = rules or {}
        self._was_locked_out = False
        self._index = IndexDatabase(layout.index)
        self._evictor = Evictor()
        self._has_written = False

    def run(
        self, change: Callable[[Transaction], _Result], *, heal: bool = True, lock_timeout: float | None = None
    ) -> _Result:
        """Apply `change` in one transaction. With `heal`, a damaged index is rebuilt and `change` runs again.

        Raises OSError when the directory is locked or cannot be written.
        """
        # A lock that has outlasted one wait should not cost every later write another.
        timeout = lock_timeout or (BRIEF_TIMEOUT_SECONDS if self._was_locked_out else LOCK_TIMEOUT_SECONDS)
        try:
            with self._locked(timeout):
                result = self._run_locked(change, timeout, heal=heal)
        except TimeoutError:
            self._was_locked_out |= lock_timeout is None
            raise
        self._has_written, self._was_locked_out = True, False
        return result

    def run_without_room(self, change: Callable[[Transaction], _Result]) -> _Result:
        """Apply `change` to the files, by a copy of the index in memory, and then to the index if there is room."""
        with self._locked(LOCK_TIMEOUT_SECONDS):
            accounts = self._index.copy_in_memory()
            transaction = Transaction(self._layout, accounts, Evictor(), self._faults, self._rules)
            transaction.reconcile(after_interruption=True)
            pins, result = set(transaction.pins), change(transaction)
            if pins != set(transaction.pins):
                self._index.delete()  # Its copy of a pin would bring that back.
                return result
            with suppress(OSError):
                self._run_locked(change, LOCK_TIMEOUT_SECONDS, heal=True)
        return result

    def _run_locked(self, change: Callable[[Transaction], _Result], timeout: float, *, heal: bool) -> _Result:
        try:
            return self._attempt(change, timeout, sweep=heal)
        except DamagedError as error:
            was_deleted_by_us = self._layout.unfinished.exists() and not self._layout.index.exists()
            if (self._layout.entries.exists() or self._has_written) and not was_deleted_by_us:
                if not heal:
                    raise
                self._faults.damage(self._layout.index, error)
        # Until the new index commits, whoever finds an empty one takes it for this rebuild, not for damage.
        self._layout.unfinished.touch(mode=0o600)
        self._index.recreate()
        return self._attempt(change, timeout, sweep=True)

    def _attempt(self, change: Callable[[Transaction], _Result], timeout: float, *, sweep: bool) -> _Result:
        interrupted = self._layout.unfinished.exists()
        with self._index.transaction(timeout) as accounts:
            if accounts.is_new and not interrupted:
                raise DamagedError("it is empty")
            transaction = Transaction(self._layout, accounts, self._evictor, self._faults, self._rules)
            # Other times mean that someone else changed the files, or put an older index back.
            folder_times = accounts.read_json("folders")
            is_due = abs(time.time() - accounts.read_json("swept").get("at", 0)) > _SWEEP_EVERY_SECONDS
            if interrupted or (sweep and (is_due or folder_times != self._layout.folder_times())):
                transaction.reconcile(after_interruption=interrupted)
            result = change(transaction)
            if (sweep or interrupted) and folder_times != (now := self._layout.folder_times()):
                accounts.write_json("folders", now)
        delete_path(self._layout.unfinished)
        return result

    @contextmanager
    def _locked(self, timeout: float) -> Iterator[None]:
        self._layout.create(self._faults)
        deadline = time.monotonic() + timeout
        lock = filelock.FileLock(self._layout.lock, mode=0o600)
        while True:
            # The guard is dropped between tries, so that waiting for one directory holds up no other.
            with _fork_guard:
                try:
                    held = lock.acquire(blocking=False)
                except filelock.Timeout:
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"another process holds {self._layout.lock}") from None
                else:
                    with held:
                        try:
                            _this_thread.in_transaction = True
                            yield
                        finally:
                            _this_thread.in_transaction = False
                    return
            time.sleep(0.002)
