"""A scheduler on a thread of its own, for callers on any threads and event loops."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from llamakv.engine.scheduler import Scheduler
from llamakv.errors import UnavailableError
from llamakv.llama.model import Model
from llamakv.request import Done, Event, Failed, Request, Text

# Long enough to prefill at full speed, and short enough for streams, arrivals and cancellations.
_STEP_SECONDS = 0.5
# Waking an event loop takes a core from the model, so text that comes faster than this is read in bursts.
_BURST_SECONDS = 0.05
_STOPPED = "the engine stopped before the answer was complete; send the request again"


class Submission:
    """The events of some requests, each with its request's index. They queue up, so a slow reader delays nobody."""

    def __init__(self, requests: Sequence[Request], cancel: Callable[[Request], None]) -> None:
        self._requests = requests
        self._cancel = cancel
        self._open = len(requests)
        self._events: queue.SimpleQueue[tuple[int, Event] | None] = queue.SimpleQueue()
        """None comes last."""
        self._wake: Callable[[], object] | None = None
        self._is_resting = False

    def __iter__(self) -> Iterator[tuple[int, Event]]:
        return iter(self._events.get, None)

    async def __aiter__(self) -> AsyncIterator[tuple[int, Event]]:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        self._wake = partial(loop.call_soon_threadsafe, arrived.set)
        while True:
            has_read_text = False
            while not self._events.empty():
                if (item := self._events.get()) is None:
                    return
                has_read_text |= isinstance(item[1], Text)
                yield item
            self._is_resting = has_read_text
            timer = loop.call_later(_BURST_SECONDS, arrived.set) if has_read_text else None
            if self._events.empty():
                await arrived.wait()
            arrived.clear()
            if timer:
                timer.cancel()

    def cancel(self) -> None:
        """Requests that have not ended yet then end as "cancelled"."""
        for request in self._requests if self._open else ():
            self._cancel(request)

    def deliver(self, index: int, event: Event) -> None:
        self._events.put((index, event))
        self._open -= isinstance(event, Done | Failed)
        if not self._open:
            self._events.put(None)
        if self._wake and not (self._is_resting and self._open):
            with suppress(RuntimeError):  # The reader's event loop has closed.
                self._wake()


class EngineLoop:
    def __init__(self, model: Model, parallel: int) -> None:
        self._scheduler = Scheduler(model, parallel, step_seconds=_STEP_SECONDS)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._readers: dict[Request, tuple[Submission, int]] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="llamakv-engine", daemon=True)
        self._thread.start()
        model.engines.add(self)

    def submit(self, requests: Sequence[Request]) -> Submission:
        submission = Submission(requests, self._cancel)
        with self._lock:
            if self._is_closed:
                raise UnavailableError("this engine is closed; make a new one")
            self._readers.update({request: (submission, index) for index, request in enumerate(requests)})
            self._inbox.put(partial(self._add, requests))
        return submission

    def close(self) -> None:
        """Requests that have not ended fail, and what they have computed is stored."""
        self._is_closed = True
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _cancel(self, request: Request) -> None:
        # It takes no lock, since the collector can close a stream on any thread at any moment.
        self._inbox.put(partial(self._scheduler.cancel, request))

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._scheduler.add(request)

    def _run(self) -> None:
        scheduler, ending = self._scheduler, UnavailableError(_STOPPED)
        try:
            while not self._is_closed:
                if not (scheduler.has_work and self._inbox.empty()):
                    self._inbox.get()()
                    continue
                for request, event in scheduler.step():
                    self._deliver(request, event)
        except BaseException as error:
            logging.getLogger("llamakv").exception("the engine failed")
            ending = UnavailableError(f"the engine failed ({error!r}); make a new one")
        try:
            scheduler.close()
        finally:
            with self._lock:
                self._is_closed = True
            for request in list(self._readers):
                self._deliver(request, Failed(ending))

    def _deliver(self, request: Request, event: Event) -> None:
        submission, index = self._readers.pop(request) if isinstance(event, Done | Failed) else self._readers[request]
        submission.deliver(index, event)
