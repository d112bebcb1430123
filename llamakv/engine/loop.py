"""A scheduler on a thread of its own, for callers on any threads and event loops."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

from llamakv.engine.mailbox import Mailbox
from llamakv.engine.scheduler import Scheduler
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.forking import restart_after_fork
from llamakv.llama.model import Model
from llamakv.request import Done, Event, Failed, Output, Request

# Long enough to prefill at full speed, and short enough for streams, arrivals and cancellations.
_STEP_SECONDS = 0.5
STOPPED = "the engine stopped before the answer was complete; send the request again"


class Submission(Mailbox[tuple[int, Event]]):
    """The events of some requests, each with its request's index."""

    def __init__(self, requests: Sequence[Request], cancel: Callable[[Request], None]) -> None:
        super().__init__()
        self._requests = requests
        self._cancel = cancel
        self._open = len(requests)

    def cancel(self) -> None:
        """Requests that have not ended yet then end as "cancelled"."""
        for request in self._requests if self._open else ():
            self._cancel(request)

    def deliver(self, index: int, event: Event) -> None:
        self.put((index, event), is_text=isinstance(event, Output))
        self._open -= isinstance(event, Done | Failed)
        if not self._open:
            self.end()


class EngineLoop:
    def __init__(self, model: Model, parallel: int) -> None:
        self._scheduler = Scheduler(model, parallel, step_seconds=_STEP_SECONDS)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._readers: dict[Request, tuple[Submission, int]] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._has_ended = threading.Event()
        # The thread holds the Llama, so that the collector cannot free it in the middle of a step.
        self._thread = threading.Thread(target=self._run, args=[model.llm], name="llamakv-engine", daemon=True)
        self._thread.start()
        model.engines.add(self)
        restart_after_fork(self)

    def submit(self, requests: Sequence[Request]) -> Submission:
        if threading.current_thread() is self._thread:
            raise LlamaKVError("a request's own callback cannot wait for its engine; use another engine there")
        submission = Submission(requests, self._cancel)
        with self._lock:
            if self._is_closed:
                raise UnavailableError("this engine is closed, or was made before a fork; make a new one")
            self._readers.update({request: (submission, index) for index, request in enumerate(requests)})
            self._inbox.put(partial(self._add, requests))
        return submission

    def stop(self) -> None:
        """Requests that have not ended fail, and what they have computed is stored. This does not wait for that."""
        self._is_closed = True
        self._inbox.put(lambda: None)

    def close(self) -> None:
        self.stop()
        if threading.current_thread() is not self._thread:
            self._has_ended.wait()

    def restart_in_child(self) -> None:
        self._lock, self._is_closed = threading.Lock(), True
        self._has_ended = threading.Event()
        self._has_ended.set()

    def _cancel(self, request: Request) -> None:
        # It takes no lock, since the collector can close a stream on any thread at any moment.
        self._inbox.put(partial(self._scheduler.cancel, request))

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._scheduler.add(request)

    def _run(self, llm: object) -> None:
        scheduler, ending = self._scheduler, UnavailableError(STOPPED)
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
            self._has_ended.set()

    def _deliver(self, request: Request, event: Event) -> None:
        submission, index = self._readers.pop(request) if isinstance(event, Done | Failed) else self._readers[request]
        submission.deliver(index, event)
