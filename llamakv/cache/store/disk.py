"""The disk tier's two paths: reads on the caller's thread, and a queue of writes for a background thread."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypeVar

from llamakv.cache.store.entry import Entry, FoundEntry, Payload, Record, map_file, parse, read_header
from llamakv.cache.store.faults import DamagedError, FaultLog
from llamakv.cache.store.layout import CacheLayout
from llamakv.cache.store.transaction import Transaction, is_in_transaction

_Result = TypeVar("_Result")

# Below this, starting a thread costs more than checking the files in turn.
_OVERLAP_FROM_BYTES = 4 * 2**20
_ENTRIES_AHEAD = 3
# In /proc/<pid>/stat, counted from the field after the command's name.
_PROCESSOR_FIELD = 36

MAX_QUEUED_BYTES = 128 * 2**20
# A caller waits this long for room, then goes on without writing.
_MAX_WAIT_SECONDS = 1.0
# A caller that must not wait may fill the queue to this many times its limit.
_MOST_OVERFILL = 4
# Other processes wait for the lock while a batch is written.
_MAX_BATCH_BYTES = 32 * 2**20
_WRITE_OVERHEAD_BYTES = 4096

_may_wait = ContextVar("may_wait", default=True)


class DiskReader:
    """Reads entry files. A key is a file name, so reading takes no lock, writes nothing and needs no index.

    A damaged file is logged, reported to `on_damage` by its key, and treated as missing.
    """

    def __init__(self, layout: CacheLayout, faults: FaultLog, on_damage: Callable[[str], None]) -> None:
        self._layout = layout
        self._faults = faults
        self._on_damage = on_damage

    def find(self, key: str) -> FoundEntry | None:
        """Return the entry under `key` from its header alone, or None."""

        def attempt(path: str) -> FoundEntry:
            header = read_header(path)
            if header.record.key != key:
                raise DamagedError("it holds another key")
            return FoundEntry(header.record, "disk", header.payload_size, header.is_packed)

        return self._guarded(key, attempt)

    def read(self, record: Record) -> memoryview | None:
        """Return the mapped and checked payload, or None if the file has gone, is damaged or holds another record."""

        def attempt(path: str) -> memoryview | None:
            stored, payload = parse(map_file(path))
            return payload if stored == record else None

        return self._guarded(record.key, attempt)

    def prefetch(self, key: str) -> None:
        """Ask the kernel to start reading a file that will be needed soon."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), open(self._layout.entry(key), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def _guarded(self, key: str, attempt: Callable[[str], _Result]) -> _Result | None:
        """Return what `attempt` gives for the path of `key`, or None after any fault."""
        path = self._layout.entry(key)
        try:
            return attempt(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (DamagedError, IsADirectoryError) as error:
            self._faults.damage(path, error)
            self._on_damage(key)
        except OSError as error:
            self._faults.warn("disk", f"cannot read the cache in {self._layout.root} ({error}); going on without it")
        return None


def read_ahead(
    read: Callable[[FoundEntry], Payload | None], prefetch: Callable[[str], None], wanted: Sequence[FoundEntry]
) -> Generator[Payload | None, None, None]:
    """Yield what `read` gives for each of `wanted`, in order.

    While the caller copies one payload into the context, a thread maps and checks the next few. Only those few are
    mapped at a time, however many are wanted.
    """
    if sum(found.size for found in wanted[1:] if found.tier == "disk") < _OVERLAP_FROM_BYTES:
        yield from map(read, wanted)
        return

    def read_and_look_ahead(index: int) -> Payload | None:
        for following in wanted[index + 1 : index + 2]:
            prefetch(following.record.key)
        return read(wanted[index])

    reads: deque[Future[Payload | None]] = deque()
    pool = helper_thread("llamakv-reader")
    try:
        reads.extend(pool.submit(read_and_look_ahead, index) for index in range(1, len(wanted))[:_ENTRIES_AHEAD])
        yield read(wanted[0])
        for index in range(1 + _ENTRIES_AHEAD, len(wanted)):
            reads.append(pool.submit(read_and_look_ahead, index))
            yield reads.popleft().result()
        while reads:
            yield reads.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def helper_thread(name: str) -> ThreadPoolExecutor:
    """Return a pool of one thread, which runs on other cores than its caller."""
    return ThreadPoolExecutor(1, name, _move_to, (_other_processors(),))


def _other_processors() -> set[int]:
    """Return the cores that the process may use, apart from the one that this thread is on.

    Linux starts a short-lived thread on its creator's core and leaves it there, where nothing overlaps.
    """
    if sys.platform == "linux":
        with suppress(OSError, ValueError, IndexError):
            fields = Path("/proc/thread-self/stat").read_bytes().rpartition(b")")[2].split()
            return os.sched_getaffinity(os.getpid()) - {int(fields[_PROCESSOR_FIELD])}
    return set()


def _move_to(processors: set[int]) -> None:
    """Keep the calling thread on these cores, if there are any."""
    if sys.platform == "linux" and processors:
        with suppress(OSError):
            os.sched_setaffinity(0, processors)


class QueuedWrite(NamedTuple):
    """A change to the disk tier that waits for the writer thread."""

    change: Callable[[Transaction], object]
    entry: Entry | None = None
    """The entry that the change stores, if any. Lookups are served from here until it is on disk."""
    since: int | None = None
    """The store's `purges_seen` when the entry was accepted. The write is dropped if a purge has come since."""

    @property
    def size(self) -> int:
        """What the write counts towards the queue's limit, in bytes."""
        return _WRITE_OVERHEAD_BYTES + (len(self.entry.payload) if self.entry else 0)


@contextmanager
def without_waiting() -> Iterator[None]:
    """Have this thread's writes overfill a full queue, and then be dropped, in place of waiting for room."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


class WriteQueue:
    """Carries out writes in order on a background thread, with back-pressure at `MAX_QUEUED_BYTES`.

    The thread lives only while there is work. It is no daemon, so an exiting process waits for it.
    """

    def __init__(self, apply: Callable[[list[QueuedWrite]], bool]) -> None:
        """Take the function that writes a batch. If `apply` returns False, the rest of the queue is dropped too."""
        self._apply = apply
        self.reset()

    def reset(self) -> None:
        """Start with an empty queue. A forked child must, since the thread and its writes belong to the parent."""
        self._lock = threading.RLock()
        self._writes: deque[QueuedWrite] = deque()
        self._pending: dict[str, Entry] = {}
        self._queued_bytes = 0
        # The writer holds this while it works. `is_alive` is no test: it is False once Ctrl-C has interrupted a `join`.
        self._writing = threading.Lock()
        self._writer_thread = 0
        self._gave_up_waiting = False
        self._progressed_at = 0.0

    @property
    def is_backlogged(self) -> bool:
        """Whether the queue is full, and its writer is worth waiting for."""
        return self._queued_bytes > MAX_QUEUED_BYTES and time.monotonic() - self._progressed_at < _MAX_WAIT_SECONDS

    def pending(self, key: str) -> Entry | None:
        """Return the entry that is queued under `key`, or None."""
        return self._pending.get(key)

    def hide_pending(self) -> None:
        """Stop serving the entries that are queued now. They are still handed to `apply`."""
        with self._lock:
            self._pending = {}

    def submit(self, write: QueuedWrite, *, start: bool = True) -> bool:
        """Queue `write`, and return False if the queue stayed too full for it.

        Without `start`, the write stays queued until something else starts the thread.
        """
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        limit = MAX_QUEUED_BYTES if _may_wait.get() else _MOST_OVERFILL * MAX_QUEUED_BYTES
        while self._writes and self._queued_bytes + write.size > limit:
            self.start()
            if self._gave_up_waiting or not _may_wait.get() or time.monotonic() > deadline:
                self._gave_up_waiting = True
                return False
            time.sleep(0.001)
        with self._lock:
            if not self._writing.locked():
                self._progressed_at = time.monotonic()
            self._writes.append(write)
            self._queued_bytes += write.size
            if write.entry:
                self._pending[write.entry.record.key] = write.entry
        if start:
            self.start()
        return True

    def start(self) -> None:
        """Start the writer thread, unless it is running or has nothing to do."""
        with self._lock:
            if not self._writes or self._writing.locked():
                return
        # An interpreter that is shutting down, or is out of threads, leaves the work to the caller.
        with suppress(RuntimeError):
            if not sys.is_finalizing():
                threading.Thread(target=self._drain, name="llamakv-writer", daemon=False).start()
                return
        self._drain()

    def flush(self) -> None:
        """Wait until the queue is empty. A thread that the writer would have to wait for returns at once."""
        self.start()
        while self._writes and self._writer_thread != threading.get_ident() and not is_in_transaction():
            if sys.is_finalizing():  # Other threads no longer run, so a writer would never finish.
                return
            time.sleep(0.001)
            self.start()

    def _drain(self) -> None:
        """Write batches until the queue is empty. This is the body of the writer thread."""
        # Writes that came just as the last writer left have no thread of their own.
        while self._writes and self._writing.acquire(blocking=False):
            try:
                self._writer_thread = threading.get_ident()
                while batch := self._next_batch():
                    was_written = self._apply(batch)
                    self._finish(len(batch) if was_written else None)
            finally:
                self._writer_thread = 0
                self._writing.release()

    def _finish(self, count: int | None) -> None:
        """Take the first `count` writes off the queue, or all of them if it is None."""
        with self._lock:
            for _ in range(count or len(self._writes)):
                self._writes.popleft()
            self._queued_bytes = sum(write.size for write in self._writes)
            queued = {id(write.entry) for write in self._writes}
            self._pending = {key: entry for key, entry in self._pending.items() if id(entry) in queued}
            self._progressed_at = time.monotonic()
            self._gave_up_waiting = False

    def _next_batch(self) -> list[QueuedWrite]:
        """Return the writes for the next transaction. They stay in the queue until `_finish`."""
        batch: list[QueuedWrite] = []
        size = 0
        with self._lock:
            while len(batch) < len(self._writes) and size < _MAX_BATCH_BYTES:
                batch.append(self._writes[len(batch)])
                size += batch[-1].size
        return batch
