"""Exclusive access to a cache directory: the lock, the index, and recovery from what went before."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

import filelock

from llamakv.store.eviction import Evictor
from llamakv.store.faults import DamagedError, FaultLog
from llamakv.store.index import IndexDatabase
from llamakv.store.layout import CacheLayout, delete_path
from llamakv.store.record import KindRules
from llamakv.store.transaction import Transaction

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
