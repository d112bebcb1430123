"""Disk work done off the caller's path, in order, through a queue that is bounded in bytes."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from llamakv.store.locking import is_in_transaction
from llamakv.store.record import Entry
from llamakv.store.transaction import Transaction

MAX_QUEUED_BYTES = 128 * 2**20
# A caller waits this long for room, then goes on without writing.
_MAX_WAIT_SECONDS = 1.0
# Other processes wait for the lock while a batch is written.
_MAX_BATCH_BYTES = 32 * 2**20
_WRITE_OVERHEAD_BYTES = 4096


class Write(NamedTuple):
    change: Callable[[Transaction], object]
    entry: Entry | None = None
    since: int | None = None
    """As for `Entry`."""

    @property
    def size(self) -> int:
        return _WRITE_OVERHEAD_BYTES + (len(self.entry.payload) if self.entry else 0)


class WriteQueue:
    """The thread lives only while there is work. It is no daemon, so an exiting process waits for it."""

    def __init__(self, apply: Callable[[list[Write]], bool]) -> None:
        """`apply` writes a batch and says whether the disk took it. After a refusal the rest is dropped too."""
        self._apply = apply
        self.forget()

    def forget(self) -> None:
        """Start empty. A forked child must: the thread and its writes belong to the parent."""
        self._lock = threading.RLock()
        self._writes: deque[Write] = deque()
        self._pending: dict[str, Entry] = {}
        self._queued_bytes = 0
        # The writer takes this itself. Python takes a thread for dead once Ctrl-C has interrupted a `join` on it.
        self._writing = threading.Lock()
        self._writer = 0
        self._gave_up_waiting = False

    def pending(self, key: str) -> Entry | None:
        return self._pending.get(key)

    def hide_pending(self) -> None:
        """Stops serving the entries that are queued now. They are still handed to `apply`."""
        with self._lock:
            self._pending = {}

    def submit(self, write: Write, *, start: bool = True) -> bool:
        """Queue `write` unless there is no room. Without `start` it waits for the next write that starts the thread."""
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while self._writes and self._queued_bytes + write.size > MAX_QUEUED_BYTES:
            self.start()
            if self._gave_up_waiting or time.monotonic() > deadline:
                self._gave_up_waiting = True
                return False
            time.sleep(0.001)
        with self._lock:
            self._writes.append(write)
            self._queued_bytes += write.size
            if write.entry:
                self._pending[write.entry.record.key] = write.entry
        if start:
            self.start()
        return True

    def start(self) -> None:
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
        self.start()
        while self._writes and self._writer != threading.get_ident() and not is_in_transaction():
            if sys.is_finalizing():  # Other threads no longer run, so a writer would never finish.
                return
            time.sleep(0.001)
            self.start()

    def _drain(self) -> None:
        # Writes that came just as the last writer left have no thread of their own.
        while self._writes and self._writing.acquire(blocking=False):
            try:
                self._writer = threading.get_ident()
                while batch := self._next_batch():
                    self._finish(len(batch) if self._apply(batch) else None)
            finally:
                self._writer = 0
                self._writing.release()

    def _finish(self, count: int | None) -> None:
        """Take `count` writes off the queue, or all."""
        with self._lock:
            for _ in range(count or len(self._writes)):
                self._writes.popleft()
            self._queued_bytes = sum(write.size for write in self._writes)
            queued = {id(write.entry) for write in self._writes}
            self._pending = {key: entry for key, entry in self._pending.items() if id(entry) in queued}
            self._gave_up_waiting = False

    def _next_batch(self) -> list[Write]:
        batch: list[Write] = []
        size = 0
        with self._lock:
            while len(batch) < len(self._writes) and size < _MAX_BATCH_BYTES:
                batch.append(self._writes[len(batch)])
                size += batch[-1].size
        return batch
