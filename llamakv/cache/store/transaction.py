"""Changes to the disk tier: the lock that writers take, what they can do under it, and recovery from a crash.

The entry files are the truth, and the index only describes them. A writer takes the lock, creates the file
`unfinished`, changes entry files, commits the index and deletes `unfinished`. Whoever finds that file, or a damaged
index, reconciles the index with the files first.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import filelock

from llamakv.cache.store.cold import ColdEntries
from llamakv.cache.store.entry import (
    BLOCK_BYTES,
    Entry,
    KindRules,
    Payload,
    Record,
    bytes_on_disk,
    encode_header,
    is_key,
    kind_of,
    read_header,
    rounded_up,
)
from llamakv.cache.store.eviction import Evictor
from llamakv.cache.store.faults import DamagedError, FaultLog
from llamakv.cache.store.layout import (
    Budgets,
    CacheLayout,
    JsonDocument,
    delete_path,
    list_names,
    read_document,
    read_settings,
    write_document,
)
from llamakv.cache.store.pins import Pin, pin_path, read_pins, write_pin
from llamakv.cache.store.usage import DiskUsageIndex, IndexDatabase, Usage
from llamakv.files import TEMPORARY_SUFFIX, atomic_writer, make_private_dir
from llamakv.units import format_size

_USUAL_PACKING_RATIO = 3
# Room for SQLite's journal, and for the index to grow before the transaction ends.
_INDEX_SLACK_BYTES = 32 * 1024
_MAX_RESERVE_BYTES = 2**30
_RESERVE_SHARE = 0.05

LOCK_TIMEOUT_SECONDS = 3.0
BRIEF_TIMEOUT_SECONDS = 0.05
_SWEEP_EVERY_SECONDS = 3600.0
_Result = TypeVar("_Result")

# A child forked in the middle of an edit would inherit the file lock and SQLite's mutexes, held forever.
_fork_guard = threading.RLock()
_this_thread = threading.local()


class Transaction:
    """The disk tier while its lock is held and its index is open. Every change to its entries goes through this.

    Only the index is rolled back after an error. Files change at once.
    """

    def __init__(
        self,
        layout: CacheLayout,
        index: DiskUsageIndex,
        evictor: Evictor,
        cold: ColdEntries,
        faults: FaultLog,
        rules: Mapping[str, KindRules],
    ) -> None:
        self.layout = layout
        self.index = index
        self.evictor = evictor
        self._cold = cold
        self._faults = faults
        self._rules = rules
        self._is_marked_unfinished = False
        self.settings = self._read_settings()

    @property
    def budget(self) -> int:
        """The directory's disk budget in bytes."""
        return Budgets.from_settings(self.settings).disk_bytes

    @cached_property
    def overhead_bytes(self) -> int:
        """The part of the budget that goes to everything but the entries."""
        return self.layout.overhead_bytes() + _INDEX_SLACK_BYTES

    @cached_property
    def pins(self) -> dict[str, Pin]:
        """The pins by name. A pin file that is damaged or missing is restored from its copy in the index."""
        pins, damaged = read_pins(self.layout)
        copies = self.index.read_json("pins")
        for name in copies.keys() - pins.keys():
            self._faults.damage(pin_path(self.layout, name), f"the pin {name!r} cannot be read")
            pins[name] = Pin.from_document(copies[name])
            write_pin(self.layout, pins[name])
        for path in set(damaged) - {pin_path(self.layout, name) for name in pins}:
            self._faults.warn("damage", f"{path} is damaged and has no copy; that pin is lost, so make it again")
            delete_path(path)
        if copies != (current := {name: asdict(pin) for name, pin in pins.items()}):
            self.index.write_json("pins", current)
        return pins

    def pinned_keys(self) -> set[str]:
        return {key for pin in self.pins.values() for key in pin.keys}

    def set_pin(self, name: str, pin: Pin | None) -> None:
        """Write a pin, or remove it if `pin` is None."""
        pins, before = self.pins, self.pinned_keys()
        if pin is None:
            del pins[name]
            pin_path(self.layout, name).unlink()
        else:
            pins[name] = pin
            write_pin(self.layout, pin)
        self.index.write_json("pins", {name: asdict(pin) for name, pin in pins.items()})
        released = before - self.pinned_keys()
        self.remove(key for key in released if self._rules.get(kind_of(key), KindRules()).only_while_pinned)

    def update_settings(self, **changes: object) -> None:
        """Save some of the directory's settings, such as `ram_bytes` and `disk_bytes`. Nothing is evicted yet."""
        if (settings := self.settings | changes) != self.settings:
            self.settings = settings
            write_document(self.layout.settings, settings)
            self.index.write_json("settings", settings)

    def has(self, key: str) -> bool:
        """Return whether `key` has a file, sound or not."""
        return os.path.exists(self.layout.entry(key))

    def stored_record(self, key: str) -> Record | None:
        """Return the record in the file of `key`, or None. A file whose header cannot be read is removed."""
        try:
            record = read_header(self.layout.entry(key)).record
            if record.key == key:
                return record
        except FileNotFoundError:
            if key in self.index.rows:
                self.reconcile()
            return None
        except (DamagedError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            self._faults.damage(self.layout.entry(key), error)
        self.remove([key])
        return None

    def add(self, entry: Entry) -> Record | None:
        """Store `entry`, evicting to make room, and return the record that it went under.

        Return None if it is there already, does not fit, or has lost its parent.
        """
        record: Record | None = entry.record
        if entry.replace:
            self.remove([entry.record.key])
        while record is not None and (existing := self.stored_record(record.key)):
            record = entry.on_conflict(existing) if entry.on_conflict else None
        # Without its parent an entry is out of reach, and making room for it could evict its own prefix.
        if record is None or (record.parent and not self.has(record.parent)):
            return None
        size = bytes_on_disk(record, len(entry.payload))
        rules = self._rules.get(kind_of(record.key), KindRules())
        if not self._make_room(record, size, rules):
            return None
        self._write(record, entry.payload)
        self.index.add(record, size, uses=0 if rules.plain_lru else 1)
        return record

    def remove(self, keys: Iterable[str]) -> bool:
        """Delete entries. Return False if a file stays, as a mapped one does on Windows; it is then still counted."""
        are_gone = True
        for key in keys:
            self._mark_unfinished()
            delete_path(self.layout.entry(key))
            if os.path.lexists(self.layout.entry(key)):
                are_gone = False
            else:
                self.index.remove(key)
        return are_gone

    def rewrite(self, record: Record, payload: Payload) -> None:
        """Put another payload in place of the one under its key, and keep its use count and recency."""
        self._write(record, payload)
        size = bytes_on_disk(record, len(payload))
        if record.key in self.index.rows:
            self.index.resize(record.key, size)
        else:
            self.index.add(record, size)

    def enforce_budget(self) -> None:
        """Evict until the directory fits its budget."""
        if self.budget:  # 0 turns the tier off, and `clear` is the way to empty it.
            self.shrink(self.budget)

    def shrink(self, total_bytes: int, also_keep: Iterable[str] = ()) -> None:
        """Evict until the directory takes at most `total_bytes`, or only pins and `also_keep` are left."""
        room = total_bytes - self.overhead_bytes
        if self.index.bytes_used() > room:
            kept = self.pinned_keys().union(also_keep)
            self._evict_what_packing_cannot_keep(room, kept)
            self._pack_cold_entries(room, kept, is_urgent=True)
            self.remove(self.evictor.shrink(self.index, room, kept))

    def next_to_pack(self, total_bytes: int) -> str | None:
        """Return the key of the next entry that `shrink` would pack, or None if it would only evict."""
        room, kept = total_bytes - self.overhead_bytes, self.pinned_keys()
        self._evict_what_packing_cannot_keep(room, kept)
        return next(self._keys_to_pack(room, kept, is_urgent=True), None)

    def has_right_size(self, key: str, usage: Usage) -> bool:
        """Return whether a row of the index has the size of its entry's file."""
        return 0 <= usage.size - os.stat(self.layout.entry(key)).st_size < BLOCK_BYTES

    def count(self, owner: str, amounts: Mapping[str, float]) -> None:
        """Add `amounts` to the statistics of one identity."""
        counters = self.index.read_json("counters")
        totals = counters.setdefault(owner, {})
        for name, amount in amounts.items():
            totals[name] = totals.get(name, 0) + amount
        self.index.write_json("counters", counters)

    def reconcile(self, *, after_interruption: bool = False) -> None:
        """Make the index agree with the files, and sweep what interrupted writers left behind."""
        self._mark_unfinished()
        for path in self.leftovers():
            delete_path(path)
        rows = self.index.snapshot()
        self.index.recount(rows)
        on_disk = set(self.layout.stored_keys())
        for key in rows.keys() - on_disk:
            if not after_interruption:
                self._faults.damage(self.layout.entry(key), "it is missing")
            self.index.remove(key)
        found = []
        for key in on_disk:
            with suppress(OSError):
                stat = os.stat(self.layout.entry(key))
                # A rolled-back transaction can leave the row of a file that was since replaced.
                if key not in rows or not self.has_right_size(key, rows[key]):
                    found.append((stat.st_mtime, stat.st_size, key))
        for modified_at, size, key in sorted(found):
            if record := self.stored_record(key):
                plain_lru = self._rules.get(kind_of(key), KindRules()).plain_lru
                self.index.add(record, rounded_up(size, BLOCK_BYTES), uses=0 if plain_lru else 1)
                self.index.rows[key] = self.index.rows[key]._replace(used_at=modified_at)
        self.index.write_json("swept", {"at": time.time()})

    def leftovers(self) -> list[Path]:
        """Return the paths that belong to no entry or pin, such as a killed writer's temporary files."""
        layout = self.layout
        paths = [layout.entries / key for key in layout.stored_keys() if not is_key(key)]
        paths += [path for kind in layout.kinds() if not (path := layout.entries / kind).is_dir()]
        for folder in (layout.home, layout.pins):
            paths += [folder / name for name in list_names(folder) if name.endswith(TEMPORARY_SUFFIX)]
        return paths

    def _make_room(self, record: Record, size: int, rules: KindRules) -> bool:
        """Evict for a new entry, and return whether it fits. On a nearly full disk, the cache does not grow."""
        room = self.budget - self.overhead_bytes
        disk = shutil.disk_usage(self.layout.home)
        reserve = min(_MAX_RESERVE_BYTES, int(disk.total * _RESERVE_SHARE))
        if disk.free - size < reserve:
            message = f"{self.layout.root} is on a nearly full disk ({format_size(disk.free)} free)"
            self._faults.warn("disk", f"{message}; the cache will not grow until there is room")
            room = min(room, self.index.bytes_used())
        pinned = self.pinned_keys()
        if size <= rules.byte_limit(room):
            self._pack_cold_entries(room - size, pinned, is_urgent=False)
        victims = self.evictor.make_room(self.index, record, size, room, rules, pinned)
        return victims is not None and self.remove(victims)

    def _pack_cold_entries(self, room: int, kept: Set[str], *, is_urgent: bool) -> None:
        """If the settings ask for that, pack entries until all fit in `room` bytes, or no cold one is left."""
        for key in self._keys_to_pack(room, kept, is_urgent=is_urgent):
            if packed := _packed(self.layout, self.settings, self._rules, key):
                with suppress(OSError):  # An entry for which the disk has no room is left to eviction.
                    self.rewrite(packed.record, packed.payload)

    def _keys_to_pack(self, room: int, kept: Set[str], *, is_urgent: bool) -> Iterator[str]:
        """Yield the keys of cold entries for as long as all do not fit in `room` bytes, if packing is on."""
        if not self.settings.get("pack") or self.index.bytes_used() <= room:
            return
        self._cold.follow(self.settings)
        for key in self._cold.coldest_first(self.index, min(self.budget, room), kept, is_urgent=is_urgent):
            if self._rules.get(kind_of(key), KindRules()).pack:
                yield key
                if self.index.bytes_used() <= room:
                    return

    def _evict_what_packing_cannot_keep(self, room: int, kept: Set[str]) -> None:
        """Evict what could not stay even if all were packed, since that is not worth packing."""
        if self.settings.get("pack"):
            self.remove(self.evictor.shrink(self.index, _USUAL_PACKING_RATIO * room, kept))

    def _write(self, record: Record, payload: Payload) -> None:
        """Write an entry's file under a temporary name, and rename it.

        A file is never changed in place, since a reader may have it mapped. It is not synced, since the checksum
        catches a torn file.
        """
        self._mark_unfinished()
        target = Path(self.layout.entry(record.key))
        if not target.parent.is_dir():
            make_private_dir(target.parent)
            del self.overhead_bytes  # The new folder takes room too.
        with atomic_writer(target, durable=False, folder=self.layout.home) as file:
            file.write(encode_header(record, payload))
            file.write(payload)

    def _mark_unfinished(self) -> None:
        """Create the file `unfinished`, which tells the next writer if this one dies before the index commits."""
        if not self._is_marked_unfinished:
            # On a full disk, removing must go on. The folders' times then show that something changed.
            with suppress(OSError):
                self.layout.unfinished.touch(mode=0o600)
            self._is_marked_unfinished = True

    def _read_settings(self) -> JsonDocument:
        """Return the settings. A file that is damaged or missing is restored from its copy in the index."""
        copy = self.index.read_json("settings")
        try:
            settings = read_document(self.layout.settings)
            if settings is None and copy:
                raise DamagedError("it is missing")
        except DamagedError as error:
            self._faults.damage(self.layout.settings, error)
            write_document(self.layout.settings, copy)
            return copy
        if settings and settings != copy:
            self.index.write_json("settings", settings)
        return settings or {}


class DirectoryLock:
    """The file lock through which the writers of all processes take turns. It runs each change in a `Transaction`."""

    def __init__(self, layout: CacheLayout, faults: FaultLog, rules: Mapping[str, KindRules] | None = None) -> None:
        self._layout = layout
        self._faults = faults
        self._rules = rules or {}
        self._was_locked_out = False
        self._database = IndexDatabase(layout.index)
        self._evictor = self._new_evictor()
        self._cold = ColdEntries()
        self._has_written = False

    def run(
        self, change: Callable[[Transaction], _Result], *, heal: bool = True, lock_timeout: float | None = None
    ) -> _Result:
        """Apply `change` in one transaction, and return its result.

        With `heal`, a damaged index is rebuilt and `change` runs again; without, DamagedError is raised. Raise OSError
        if the directory stays locked or cannot be written.
        """
        # A lock that has outlasted one wait should not cost every later write another.
        timeout = lock_timeout or (BRIEF_TIMEOUT_SECONDS if self._was_locked_out else LOCK_TIMEOUT_SECONDS)
        try:
            with self._locked(timeout):
                result = self._run_locked(change, timeout, heal=heal)
        except TimeoutError:
            if lock_timeout is None:
                self._was_locked_out = True
            raise
        self._has_written = True
        self._was_locked_out = False
        return result

    def run_without_room(self, change: Callable[[Transaction], _Result]) -> _Result:
        """Apply `change` on a disk that is too full for the index to be written.

        The change first runs against a copy of the index in memory, which deletes files and so frees room. Then it runs
        again on the real index, if that works now.
        """
        with self._locked(LOCK_TIMEOUT_SECONDS):
            index = self._database.copy_in_memory()
            transaction = Transaction(
                self._layout, index, self._new_evictor(), ColdEntries(), self._faults, self._rules
            )
            transaction.reconcile(after_interruption=True)
            pins = set(transaction.pins)
            result = change(transaction)
            if pins != set(transaction.pins):
                self._database.delete()  # Its copy of a pin would bring that back.
                return result
            with suppress(OSError):
                self._run_locked(change, LOCK_TIMEOUT_SECONDS, heal=True)
        return result

    def pack_down_to(self, total_bytes: int) -> None:
        """Pack cold entries until the directory takes at most `total_bytes`, or none is left.

        Packing takes seconds for each gigabyte, so the lock is held only to choose an entry and to write it.
        """
        packed: Entry | None = None

        def write_and_choose(transaction: Transaction) -> str | None:
            # The entry may have been pinned, cut or removed while it was packed.
            is_unchanged = packed is not None and transaction.stored_record(packed.record.key) == packed.record
            if packed and is_unchanged and packed.record.key not in transaction.pinned_keys():
                transaction.rewrite(packed.record, packed.payload)
            return transaction.next_to_pack(total_bytes)

        while key := self.run(write_and_choose):
            packed = _packed(self._layout, read_settings(self._layout), self._rules, key)

    def _new_evictor(self) -> Evictor:
        return Evictor(partial(_obsolete_owners, self._layout, self._rules))

    def _run_locked(self, change: Callable[[Transaction], _Result], timeout: float, *, heal: bool) -> _Result:
        """Attempt `change`, and once more with a new index if the index is missing or damaged."""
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
        self._database.recreate()
        return self._attempt(change, timeout, sweep=True)

    def _attempt(self, change: Callable[[Transaction], _Result], timeout: float, *, sweep: bool) -> _Result:
        """Open the index, reconcile it if need be, and run `change`.

        The index is always reconciled after an interrupted write. With `sweep`, it also is once an hour, and when the
        folders have changed without it.
        """
        interrupted = self._layout.unfinished.exists()
        with self._database.transaction(timeout) as index:
            if index.is_new and not interrupted:
                raise DamagedError("it is empty")
            transaction = Transaction(self._layout, index, self._evictor, self._cold, self._faults, self._rules)
            # Other times mean that someone else changed the files, or put an older index back.
            folder_times = index.read_json("folders")
            is_due = abs(time.time() - index.read_json("swept").get("at", 0)) > _SWEEP_EVERY_SECONDS
            if interrupted or (sweep and (is_due or folder_times != self._layout.folder_times())):
                transaction.reconcile(after_interruption=interrupted)
            result = change(transaction)
            if (sweep or interrupted) and folder_times != (now := self._layout.folder_times()):
                index.write_json("folders", now)
        delete_path(self._layout.unfinished)
        return result

    @contextmanager
    def _locked(self, timeout: float) -> Iterator[None]:
        """Create the directory if it is missing, and hold its lock for a block. Raise TimeoutError after `timeout`."""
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


def _packed(layout: CacheLayout, settings: JsonDocument, rules: Mapping[str, KindRules], key: str) -> Entry | None:
    """Return the packed form of a stored entry, or None if it is to stay as it is, or is damaged."""
    pack = rules.get(kind_of(key), KindRules()).pack
    with suppress(DamagedError, OSError):
        record = read_header(layout.entry(key)).record
        if pack and record.key == key and (payload := pack(layout, settings, record)):
            return Entry(record, payload)
    return None


def _obsolete_owners(layout: CacheLayout, rules: Mapping[str, KindRules]) -> set[str]:
    """Return the keys of the entries that their kind's rules call obsolete."""
    owners = set()
    for kind, is_obsolete in ((kind, each.is_obsolete) for kind, each in rules.items() if each.is_obsolete):
        for key in filter(is_key, layout.stored_keys(kind)):
            with suppress(DamagedError, OSError):
                if is_obsolete(read_header(layout.entry(key)).record):
                    owners.add(key)
    return owners


def is_in_transaction() -> bool:
    """Return whether this thread holds a directory's lock. A finalizer that runs on it must not wait for writers."""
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
