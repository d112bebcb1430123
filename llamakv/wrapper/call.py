"""One call on a wrapped `Llama`.

Turns on one `Llama`, for calls and streams on any number of threads.
"""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from llamakv.cache.prefix.cache import OpenPrefix
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.stats import CallStats, Counters
from llamakv.cache.prefix.tokens import Tokens, common_length, edge_after
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.adapters import Adapter
from llamakv.llamacpp.handle import SamplingState
from llamakv.llamacpp.prompts import Prompt
from llamakv.speculative import Drafter
from llamakv.wrapper.last_call import StreamOrigin


@dataclass
class Suspension:
    """What a stream needs to go on after another call has used the context."""

    tokens: Tokens
    sampling: SamplingState
    adapters: list[Adapter]
    can_be_rebuilt: bool
    may_save: bool


@dataclass(eq=False)
class LlamaCall:
    private: bool = False
    media_prompt: Prompt | None = None
    """Token ids cannot describe media, so such a prompt is given in advance."""
    handler_tokens: Tokens | None = None
    """The context that a chat handler decoded for this call by itself. The cache cannot rebuild it."""
    continues: bool = False
    """The tokens go after whatever the context holds."""
    needs_prompt_logits: bool = False
    is_repeatable: bool = False
    """It has a seed, so it must give the same text on a hit as on a miss."""
    is_warming: bool = False
    is_pinning: bool = False
    should_stop: Callable[[], bool] | None = None
    max_tokens: int = sys.maxsize
    origin: StreamOrigin | None = None
    writer: WriteOrigin = field(init=False)
    """It is set when the call takes its first step."""
    stats: CallStats = field(default_factory=CallStats)
    decoded_tokens: int = 0
    accepted_length: int = 0
    """What the context holds before the latest sampled token. A rejected draft is cut back to here."""
    started_at: float = 0.0
    has_begun: bool = False
    is_edited: bool = False
    """Its context was changed under it, so its reply does not follow from its arguments."""
    is_open: bool = True
    is_counted: bool = False
    may_save: bool = False
    prefix: OpenPrefix | None = None
    suspension: Suspension | None = None
    drafter: Drafter | None = None

    def prompt_for(self, tokens: Tokens) -> Prompt:
        """`tokens` with this call's media in place of their placeholders. A subclass may have changed the rest."""
        given = self.media_prompt
        if given is None or not given.media:
            return Prompt(tokens)
        end = edge_after(given.tokens, max(given.media) + 1)
        if common_length(given.tokens.clip(0), tokens.clip(0)) < end:
            raise LlamaKVError("the tokens before an image were changed after the chat handler placed it")
        return Prompt(np.concatenate([given.tokens[:end], tokens[end:]]), given.media)

    def elapsed(self) -> float:
        return time.perf_counter() - self.started_at

    def report(self) -> CallStats:
        return replace(self.stats)

    def counters(self) -> Counters:
        return Counters.of_call(self.stats, self.decoded_tokens, is_warming=self.is_warming)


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
