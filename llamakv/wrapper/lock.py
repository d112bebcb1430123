"""Turns on one `Llama`, for calls and streams on any number of threads."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from llamakv.wrapper.call import LlamaCall

# Other threads wait for a stream while it is being read, and take over once it has been idle for this long.
_STREAM_PATIENCE_SECONDS = 1.0
_Result = TypeVar("_Result")


class CallLock:
    """The lock is never held between two steps of a stream, so an abandoned stream cannot block anyone."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        self._stream: LlamaCall | None = None
        self._stream_thread = 0
        self._stream_read_at = 0.0

    @property
    def is_inside(self) -> bool:
        # Asking the lock itself stays right whatever line an interrupt lands on.
        return bool(self._lock._is_owned())

    def run(self, action: Callable[[], _Result], call: LlamaCall | None = None, *, queue: bool = True) -> _Result:
        """Run `action` alone. With `queue`, first wait for any other thread's stream."""
        queue = queue and not self.is_inside
        while True:
            with self._lock:
                if not queue or self._is_free_for(call):
                    try:
                        return action()
                    finally:
                        if call is not None:
                            self._stream, self._stream_thread = call, threading.get_ident()
                            self._stream_read_at = time.monotonic()
            time.sleep(0.005)

    def run_if_idle(self, action: Callable[[], None], *, wait_seconds: float = 0.0) -> None:
        """For finalizers, which can run on any thread, also in the middle of a call."""
        if not self.is_inside and self._lock.acquire(timeout=wait_seconds):
            try:
                action()
            finally:
                self._lock.release()

    def is_held_elsewhere(self) -> bool:
        if is_free := self._lock.acquire(blocking=False):
            self._lock.release()
        return not is_free

    def was_read_here(self, call: LlamaCall) -> bool:
        return self._stream is call and self._stream_thread == threading.get_ident()

    def _is_free_for(self, call: LlamaCall | None) -> bool:
        stream = self._stream
        return (
            stream is None
            or stream is call
            or not stream.is_open
            or self.was_read_here(stream)
            or time.monotonic() - self._stream_read_at > _STREAM_PATIENCE_SECONDS
        )
