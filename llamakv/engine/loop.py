"""Runs a scheduler on a thread of its own, and carries its events to callers on any threads and event loops."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from llamakv.cache.prefix.stats import CallStats
from llamakv.engine.scheduler import Scheduler
from llamakv.engine.tuning import tuning_for
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.model import Model
from llamakv.process import restart_after_fork
from llamakv.request import Done, Event, Failed, Output, Request

# Waking an event loop takes a core from the model, so text that comes faster than this is read in bursts.
_BURST_SECONDS = 0.05
_RESTART_SECONDS = 2.0
# Idle work starts only after a pause this long, so that a client whose requests follow at once never meets any.
_PAUSE_SECONDS = 0.05
STOPPED = "the engine stopped before the answer was complete; send the request again"
_FAILED = "the engine failed before the answer was complete (the log says why); send the request again"
_NOT_RESTARTED = "the engine failed and cannot start again yet (the log says why); try again later"

_log = logging.getLogger("llamakv")
_Item = TypeVar("_Item")


class Channel(Generic[_Item]):
    """A queue from one worker thread to one reader, which may iterate over it with `for` or with `async for`.

    The queue has no bound, so a slow reader never holds up the worker.
    """

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[tuple[_Item, bool] | None] = queue.SimpleQueue()
        self._wake: Callable[[], object] | None = None
        self._is_resting = False

    def put(self, item: _Item, *, is_text: bool = False) -> None:
        """Add an item. An async reader that has just read text is not woken for 50 ms, and then reads a burst."""
        self._items.put((item, is_text))
        if not self._is_resting:
            self._wake_reader()

    def end(self) -> None:
        self._items.put(None)
        self._wake_reader()

    def __iter__(self) -> Iterator[_Item]:
        return (item for item, _ in iter(self._items.get, None))

    async def __aiter__(self) -> AsyncIterator[_Item]:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        self._wake = partial(loop.call_soon_threadsafe, arrived.set)
        while True:
            has_read_text = False
            while not self._items.empty():
                if (entry := self._items.get()) is None:
                    return
                item, is_text = entry
                has_read_text = has_read_text or is_text
                yield item
            self._is_resting = has_read_text
            timer = loop.call_later(_BURST_SECONDS, arrived.set) if has_read_text else None
            if self._items.empty():
                await arrived.wait()
            arrived.clear()
            if timer:
                timer.cancel()

    def _wake_reader(self) -> None:
        if self._wake:
            with suppress(RuntimeError):  # Its event loop has closed.
                self._wake()


class Submission(Channel[tuple[int, Event]]):
    """The events of requests that were submitted together, each with its request's index."""

    def __init__(self, requests: Sequence[Request], cancel: Callable[[Request], None]) -> None:
        super().__init__()
        self.requests = requests
        self._cancel = cancel
        self._open = len(requests)

    def cancel(self) -> None:
        """End the requests that have not ended yet as "cancelled"."""
        if self._open:
            for request in self.requests:
                self._cancel(request)

    def deliver(self, index: int, event: Event) -> None:
        self.put((index, event), is_text=isinstance(event, Output))
        if isinstance(event, Done | Failed):
            self._open -= 1
            if not self._open:
                self.end()


class EngineLoop:
    """A thread that steps a scheduler until it is closed. Other threads reach it only through its inbox.

    An unexpected exception fails the requests that the scheduler had taken. A new scheduler, with a new context,
    then takes its place. If none can be made, this is tried again for each request and every few seconds.
    """

    def __init__(self, model: Model, parallel: int) -> None:
        self._model = model
        step_seconds = tuning_for(is_offloaded=model.is_offloaded).step_seconds
        self._new_scheduler = partial(Scheduler, model, parallel, step_seconds=step_seconds)
        self._scheduler: Scheduler | None = self._new_scheduler()
        self._taken: set[Request] = set()
        """The requests that have left the inbox and have not ended."""
        self._has_logged_failed_start = False
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._readers: dict[Request, tuple[Submission, int]] = {}
        self._last_ended_at = 0.0
        self._lock = threading.Lock()
        self._is_closed = False
        self._has_ended = threading.Event()
        # The thread holds the Llama, so that the collector cannot free it in the middle of a step.
        self._thread = threading.Thread(target=self._run, args=[model.llm], name="llamakv-engine", daemon=True)
        self._thread.start()
        model.add_engine(self)
        restart_after_fork(self)

    @property
    def is_running(self) -> bool:
        return self._scheduler is not None and not self._is_closed

    def submit(self, requests: Sequence[Request]) -> Submission:
        """Queue some requests, and return the channel on which their events will come."""
        if threading.current_thread() is self._thread:
            raise LlamaKVError("a request's own callback cannot wait for its engine; use another engine there")
        submission = Submission(requests, self._ask_to_cancel)
        with self._lock:
            if self._is_closed:
                raise UnavailableError("this engine is closed, or was made before a fork; make a new one")
            self._readers.update({request: (submission, index) for index, request in enumerate(requests)})
            self._inbox.put(partial(self._add, requests))
        if scheduler := self._scheduler:
            scheduler.interrupt_idle_work(requests)
        return submission

    def wait_for_pause(self) -> bool:
        """Wait until no request has been open for a moment. Return False if the engine closes first."""
        while not self._is_closed and (self._readers or time.monotonic() - self._last_ended_at < _PAUSE_SECONDS):
            time.sleep(_PAUSE_SECONDS / 2)
        return not self._is_closed

    def run_idle_work(self, request: Request) -> CallStats | None:
        """Run a request that is `IdleWork`, and return its statistics, or None if it had to give way to another."""
        *_, (_, last) = self.submit([request])
        if isinstance(last, Failed):
            raise last.error
        return last.stats if isinstance(last, Done) and last.finish_reason != "cancelled" else None

    def stop(self) -> None:
        """Tell the thread to end, without waiting. It stores what open requests have computed, and fails them."""
        self._is_closed = True
        self._inbox.put(lambda: None)

    def close(self) -> None:
        """Stop the thread, and wait for it."""
        self.stop()
        if threading.current_thread() is not self._thread:
            self._has_ended.wait()

    def restart_in_child(self) -> None:
        self._lock = threading.Lock()
        self._is_closed = True
        self._has_ended = threading.Event()
        self._has_ended.set()

    def _ask_to_cancel(self, request: Request) -> None:
        """Cancel a request from any thread. This takes no lock, as the collector can close a stream at any time."""
        self._inbox.put(partial(self._cancel, request))

    def _cancel(self, request: Request) -> None:
        if self._scheduler:
            self._scheduler.cancel(request)

    def _add(self, requests: Sequence[Request]) -> None:
        self._taken.update(requests)
        if self._scheduler is None:
            self._fail(requests, _NOT_RESTARTED)
            return
        for request in requests:
            self._scheduler.add(request)

    def _run(self, llm: object) -> None:
        try:
            while not (self._is_closed or self._model.is_closing):
                try:
                    self._do_next()
                except BaseException:
                    _log.exception("the engine failed; starting a new one")
                    self._close_scheduler()
                    self._restart()
                    self._fail(list(self._taken), _FAILED)
            self._close_scheduler()
        finally:
            with self._lock:
                self._is_closed = True
            self._fail(list(self._readers), STOPPED)
            self._has_ended.set()

    def _do_next(self) -> None:
        """Run one step, or one message from the inbox. Messages come first."""
        if self._scheduler is None:
            message = None
            with suppress(queue.Empty):
                message = self._inbox.get(timeout=_RESTART_SECONDS)
            self._restart()
            if message:
                message()
        elif self._scheduler.has_work and self._inbox.empty():
            for request, event in self._scheduler.step():
                self._deliver(request, event)
        else:
            self._inbox.get()()

    def _close_scheduler(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        try:
            if scheduler:
                scheduler.close()
        except Exception:
            _log.exception("the engine did not close cleanly")

    def _restart(self) -> None:
        if self._is_closed:
            return
        try:
            self._scheduler = self._new_scheduler()
            self._has_logged_failed_start = False
        except Exception as error:
            if not self._has_logged_failed_start:
                _log.error("cannot start a new engine, and will keep trying: %s", error)
            self._has_logged_failed_start = True

    def _fail(self, requests: Sequence[Request], reason: str) -> None:
        for request in requests:
            self._deliver(request, Failed(UnavailableError(reason)))

    def _deliver(self, request: Request, event: Event) -> None:
        submission, index = self._readers[request]
        if isinstance(event, Done | Failed):
            self._last_ended_at = time.monotonic()
            del self._readers[request]
            self._taken.discard(request)
        submission.deliver(index, event)
