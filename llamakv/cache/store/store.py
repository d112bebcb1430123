"""The store: entries by key, in a RAM tier and a disk tier."""

import os
import threading
from collections.abc import Callable, Container, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from llamakv.cache.store.disk import DiskReader, QueuedWrite, WriteQueue, read_ahead
from llamakv.cache.store.entry import Entry, FoundEntry, KindRules, Payload, Record, is_key, is_packed, kind_of
from llamakv.cache.store.faults import FaultLog, NewerFormatError
from llamakv.cache.store.layout import Budgets, CacheLayout, Removals, add_removals, read_removals, read_settings
from llamakv.cache.store.ram import RamTier
from llamakv.cache.store.transaction import BRIEF_TIMEOUT_SECONDS, DirectoryLock, Transaction
from llamakv.errors import LlamaKVError
from llamakv.process import restart_after_fork

_Result = TypeVar("_Result")


class Store:
    """A key-value store with two tiers: this process's RAM, and a directory that any number of processes share.

    An entry is a small `Record` and a payload, such as the KV of some tokens. Each tier has its own budget in bytes and
    evicts by itself, so an entry can be in either or in both.

    Reading has two steps. `find` returns records, which is enough to match a prompt, and `read` returns a payload,
    which on disk is mmapped and checksummed. Neither takes a lock. `put` adds to RAM at once and queues the write for a
    background thread. Lookups see an entry while it is queued.

    A fault of the disk is logged and shows as a miss. Only `transact`, `free_room` and `rewrite` raise.

    A *removal* is a deletion that a user asked for, as opposed to an eviction. Every process must then drop its copies
    in RAM, or it would serve the removed text and write it back. A *purge* (`forget`, or a full `clear`) is a removal
    that also covers the work under way: the entries of a call that began before it are refused.

    Attributes:
        damage_seen: How many entries have proved damaged or unusable.
        removals_seen: How often the RAM tier has been emptied for a removal.
        purges_seen: How many of those removals were purges.
    """

    def __init__(
        self,
        directory: Path,
        *,
        ram_bytes: int | None = None,
        disk_bytes: int | None = None,
        read_only: bool = False,
        rules: Mapping[str, KindRules] | None = None,
        even_without_budget: bool = False,
        honours_removals: bool = True,
    ) -> None:
        """Open a store. Nothing is created on disk before the first write.

        Args:
            directory: The cache directory.
            ram_bytes: The RAM budget. None takes the directory's setting, and 0 turns the tier off.
            disk_bytes: The disk budget, with the same meanings of None and 0. The directory keeps any other value.
            read_only: Read the disk tier, but never write to it.
            rules: The limits and eviction rules of each kind of entry.
            even_without_budget: Use the disk tier even if its budget is 0, as the commands that manage it must.
            honours_removals: Watch the directory for removals. A RAM cache that has nothing to do with it does not.
        """
        self.layout = CacheLayout(directory)
        self.faults = FaultLog()
        self._rules = rules or {}
        self._known_budgets = read_settings(self.layout)
        budgets = Budgets.from_settings(self._known_budgets)
        self.ram = RamTier(budgets.ram_bytes if ram_bytes is None else ram_bytes)
        has_budget = (budgets.disk_bytes if disk_bytes is None else disk_bytes) > 0
        self.reads_disk = (has_budget or even_without_budget) and self._format_is_known()
        self.writes_disk = self.reads_disk and not read_only
        self.damage_seen = self.removals_seen = self.purges_seen = 0
        self._honours_removals = honours_removals
        self._removals = read_removals(self.layout) or Removals()
        self._lock = threading.RLock()
        # The keys whose files are damaged or outdated. Lookups skip them until the writer has removed the files.
        self._condemned: set[str] = set()
        self._reader = DiskReader(self.layout, self.faults, self._condemn)
        self._directory_lock = DirectoryLock(self.layout, self.faults, self._rules)
        self._queue = WriteQueue(self._apply)
        self._unsaved_budgets = {} if disk_bytes is None else {"disk_bytes": disk_bytes}
        restart_after_fork(self)
        if disk_bytes is not None and disk_bytes != budgets.disk_bytes:
            self._submit(lambda transaction: None)  # Any transaction saves the budget, and evicts down to it.

    @property
    def accepts_entries(self) -> bool:
        """Whether any tier can be written."""
        return self.writes_disk or self.ram.budget > 0

    @property
    def is_backlogged(self) -> bool:
        """Whether the write queue is full, so that whoever works `without_waiting` should store less for now."""
        return self._queue.is_backlogged

    def find(self, key: str) -> Iterator[FoundEntry]:
        """Yield what each tier holds under `key`, the faster tier first. The two can differ when processes race."""
        if entry := self.ram.entries.get(key):
            yield FoundEntry(entry.record, "ram", len(entry.payload), is_packed(entry.payload))
        elif entry := self._queue.pending(key):
            yield FoundEntry(entry.record, "disk", len(entry.payload), is_packed(entry.payload))
        if self.reads_disk and key not in self._condemned and (found := self._reader.find(key)):
            yield found

    def stored_keys(self, kind: str, *, flush: bool = True) -> set[str]:
        """Return every key of one kind, in either tier. This lists a folder, so keep it off the path of a hit.

        Without `flush`, it does not wait for the entries that are only queued, and may leave them out.
        """
        if flush:
            self.flush()
        with self._lock:
            keys = {key for key in self.ram.entries if kind_of(key) == kind}
        if self.reads_disk:
            with suppress(OSError):
                keys.update(filter(is_key, self.layout.stored_keys(kind)))
        return keys

    def first(self, key: str) -> FoundEntry | None:
        """Return what the fastest tier that has `key` holds under it, or None."""
        return next(self.find(key), None)

    def read(self, found: FoundEntry) -> Payload | None:
        """Return the payload of an entry that `find` gave, or None if it has gone or is damaged."""
        key = found.record.key
        in_ram = self.ram.entries.get(key) if found.tier == "ram" else None
        entry = in_ram or self._queue.pending(key)
        if entry and entry.record == found.record:
            return entry.payload
        return self._reader.read(found.record) if self.reads_disk else None

    def get(self, key: str) -> Payload | None:
        """Return the first sound payload under `key`, or None."""
        return next((payload for found in self.find(key) if (payload := self.read(found)) is not None), None)

    def read_ahead(
        self, wanted: Sequence[FoundEntry], read: Callable[[FoundEntry], Payload | None]
    ) -> Generator[Payload | None, None, None]:
        """Yield what `read` gives for each entry, while another thread runs it for the next ones."""
        return read_ahead(read, self._reader.prefetch, wanted)

    def put(self, entry: Entry) -> bool:
        """Offer `entry` to both tiers, and return whether either may keep it. The payload must not change afterwards.

        An entry is refused if a purge has come since its work began. A purge that this process has not noticed yet
        holds too: the writer thread looks for one before it writes, and the next call does before it reads RAM.
        """
        if entry.since is None:  # Its work begins now, so an earlier purge must not be held against it.
            self.notice_removals()
        with self._lock:
            since = self.purges_seen
            if entry.since not in (None, since):
                return False
            if entry.replace and self.writes_disk:  # If the write fails, the old value must not come back.
                self._condemned.add(entry.record.key)
            in_ram = self.ram.add(entry, self._rules.get(kind_of(entry.record.key), KindRules()))
        is_queued = self.writes_disk and self._queue.submit(QueuedWrite(partial(self._write, entry), entry, since))
        return is_queued or in_ram

    def touch(self, keys: Sequence[str], *, reused: bool = True, in_part: Container[str] = ()) -> None:
        """Record a use of the entries of a prefix, given parents first. The options are those of `UsageIndex.touch`.

        The disk tier hears of the use with the next `put` or `start_writing`, so that a hit need not wait for a thread.
        """
        with self._lock:
            self.ram.index.touch(keys, reused=reused, in_part=in_part)
        self._submit(partial(self._touch_on_disk, keys, reused, in_part), start=False)

    def notice_removals(self) -> None:
        """Empty the RAM tier if a user has removed anything from the directory since the last look.

        Whoever holds tokens elsewhere, as in a context, calls this and then compares `removals_seen`.
        """
        if not self._honours_removals:
            return
        with self._lock:
            known, now = self._removals, read_removals(self.layout)
            if now is None or now == known:
                return
            self._removals = now
            is_same_directory = known.directory in ("", now.directory)
            is_purge = not is_same_directory or now.purges != known.purges
            # A store that cannot write anything back keeps its RAM through the removals of single prompts.
            if is_purge or (now.total != known.total and self.writes_disk):
                self.drop_held(is_purge=is_purge)

    def drop_held(self, *, is_purge: bool) -> None:
        """Empty the RAM tier. After a purge, nothing is stored of the work that is queued or under way either."""
        with self._lock:
            self.ram = RamTier(self.ram.budget)
            self.removals_seen += 1
            if is_purge:
                self.purges_seen += 1
                self._queue.hide_pending()

    def count(self, owner: str, amounts: Mapping[str, float]) -> None:
        """Add `amounts` to the counters that the directory keeps for one identity, with the next write."""
        self._submit(lambda transaction: transaction.count(owner, amounts), start=False)

    def discard(self, key: str, problem: object) -> None:
        """Drop an entry that passed its checksum but proved unusable, or it would block its key."""
        self.faults.damage(f"the cache entry {key}", problem)
        self.remove_from_ram([key])
        self._condemn(key)

    def remove_from_ram(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                self.ram.remove(key)

    def start_writing(self) -> None:
        """Start writing whatever is queued, without waiting for it."""
        self._queue.start()

    def disk_view(self) -> "Store":
        """Return a read-only store that sees the directory as another process does: without RAM or queued writes."""
        return Store(self.layout.root, ram_bytes=0, read_only=True, even_without_budget=True)

    def flush(self) -> None:
        """Wait until the queued writes have been carried out or dropped."""
        self._queue.flush()

    def transact(self, change: Callable[[Transaction], _Result], *, patient: bool = True) -> _Result:
        """Run `change` now, under the directory's lock and after everything queued, and return its result.

        This raises OSError when the disk refuses. Without `patient`, it hardly waits for the lock.
        """
        if not self.writes_disk:
            raise LlamaKVError("this needs a disk tier that can be written, and here it is off or read-only")
        self.flush()
        return self._directory_lock.run(change, lock_timeout=None if patient else BRIEF_TIMEOUT_SECONDS)

    def free_room(self, change: Callable[[Transaction], _Result]) -> _Result:
        """Run a `change` that removes things. This is `transact`, but works on a full disk too."""
        try:
            return self.transact(change)
        except OSError as error:
            if isinstance(error, TimeoutError) or not os.access(self.layout.home, os.W_OK):
                raise
        return self._directory_lock.run_without_room(change)

    def rewrite(self, record: Record, payload: Payload) -> None:
        """Give an entry another payload, unless it has gone from the disk. This raises as `transact` does."""

        def change(transaction: Transaction) -> None:
            if transaction.stored_record(record.key) == record:
                transaction.rewrite(record, payload)
                transaction.enforce_budget()

        self.transact(change)
        self.remove_from_ram([record.key])

    def pack_down_to(self, total_bytes: int) -> None:
        """Do the packing that a new, lower budget calls for, while other processes go on writing."""
        if self.writes_disk and total_bytes and read_settings(self.layout).get("pack"):
            with suppress(OSError):  # What is left is packed or evicted when the budget is set.
                self._directory_lock.pack_down_to(total_bytes)

    def _submit(self, change: Callable[[Transaction], object], *, start: bool = True) -> None:
        if self.writes_disk:
            self._queue.submit(QueuedWrite(change), start=start)

    def _apply(self, writes: list[QueuedWrite]) -> bool:
        """Write one batch from the queue in one transaction, and return whether the disk took it."""

        def change(transaction: Transaction) -> None:
            # A directory that was removed while in use gets its budgets back.
            transaction.update_settings(**self._known_budgets | transaction.settings | self._unsaved_budgets)
            self._known_budgets = transaction.settings
            add_removals(self.layout)
            self.notice_removals()
            for write in writes:
                if write.since in (None, self.purges_seen):
                    write.change(transaction)
            transaction.enforce_budget()

        try:
            self.pack_down_to(self._unsaved_budgets.get("disk_bytes", 0))
            self._directory_lock.run(change)
        except NewerFormatError as error:
            self.reads_disk = self.writes_disk = False
            self.faults.warn("format", str(error))
        except Exception as error:
            self.faults.warn("disk", f"cannot write the cache in {self.layout.root} ({error}); going on without it")
        else:
            self._unsaved_budgets = {}
            return True
        return False

    def _write(self, entry: Entry, transaction: Transaction) -> None:
        key = entry.record.key
        self._remove_condemned(key, transaction)
        stored = transaction.add(entry)
        if stored is not None and stored.key != key:
            # Lookups must follow the disk's chain from now on, or it would never be touched.
            self.remove_from_ram([key])

    def _touch_on_disk(
        self, keys: Sequence[str], reused: bool, in_part: Container[str], transaction: Transaction
    ) -> None:
        """Record a use in the disk's index, and write back the entries that only RAM still has."""
        for key in keys:
            if (entry := self.ram.entries.get(key)) and not transaction.has(key):
                transaction.add(entry)
        transaction.index.touch(keys, reused=reused, in_part=in_part)

    def _condemn(self, key: str) -> None:
        """Hide a file from lookups, and queue its removal."""
        self.damage_seen += 1
        self._condemned.add(key)
        self._submit(partial(self._remove_condemned, key), start=False)

    def _remove_condemned(self, key: str, transaction: Transaction) -> None:
        if key in self._condemned and transaction.remove([key]):
            self._condemned.discard(key)

    def _format_is_known(self) -> bool:
        try:
            self.layout.stated_format()
        except NewerFormatError as error:
            self.faults.warn("format", str(error))
            return False
        return True

    def restart_in_child(self) -> None:
        """Drop the parent's lock and queued writes after a fork."""
        self._lock = threading.RLock()
        self._queue.reset()
