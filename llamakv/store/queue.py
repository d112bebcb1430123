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
        self._thread: threading.Thread | None = None
        self._gave_up_waiting = False

    def pending(self, key: str) -> Entry | None:
        return self._pending.get(key)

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

    def start(self) -> threading.Thread | None:
        with self._lock:
            if not self._writes or (self._thread is not None and self._thread.is_alive()):
                return self._thread
            thread = self._thread = threading.Thread(target=self._drain, name="llamakv-writer", daemon=False)
            # An interpreter that is shutting down, or is out of threads, leaves the work to the caller.
            with suppress(RuntimeError):
                if not sys.is_finalizing():
                    thread.start()
                    return thread
            self._thread = threading.current_thread()
        self._drain()
        return None

    def flush(self) -> None:
        while (thread := self.start()) and thread.is_alive() and thread is not threading.current_thread():
            if is_in_transaction():
                return
            thread.join()

    def _drain(self) -> None:
        while batch := self._next_batch():
            accepted = self._apply(batch)
            with self._lock:
                for _ in range(len(batch) if accepted else len(self._writes)):
                    self._writes.popleft()
                self._queued_bytes = sum(write.size for write in self._writes)
                self._pending = {write.entry.record.key: write.entry for write in self._writes if write.entry}
                self._gave_up_waiting = False

    def _next_batch(self) -> list[Write]:
        batch: list[Write] = []
        size = 0
        with self._lock:
            # An interrupted `start` can leave a second thread behind, and only one may write.
            if self._thread is not threading.current_thread():
                return batch
            while len(batch) < len(self._writes) and size < _MAX_BATCH_BYTES:
                batch.append(self._writes[len(batch)])
                size += batch[-1].size
            if not batch:
                self._thread = None
        return batch
