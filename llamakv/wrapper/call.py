"""The record of one call on a wrapped `Llama`, and the choice of which call each thread sees as `llm.kv.last`."""

import asyncio
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from llamakv.cache.prefix.cache import OpenPrefix
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import Tokens, common_length, edge_after
from llamakv.cache.store.entry import Payload
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.adapters import Adapter
from llamakv.llamacpp.handle import SamplingState
from llamakv.llamacpp.prompts import Prompt
from llamakv.speculative import Drafter

Caller = threading.Thread | asyncio.Task[Any]
# The threads and tasks that have called a model in this `contextvars` context, or in one that it was copied from.
_callers: ContextVar[tuple[weakref.ref[Caller], ...]] = ContextVar("llamakv_lineage", default=())
_clock = count(1)


@dataclass
class Suspension:
    """What a stream needs in order to resume after another call has used the context."""

    tokens: Tokens
    sampling: SamplingState
    adapters: list[Adapter]
    can_be_rebuilt: bool
    """Whether `tokens` can be restored or prefilled again if the context no longer holds them."""
    may_save: bool
    state: Payload | None = None
    """A copy of the whole context, with which the stream resumes without the cache."""
    computed_under: object = None
    """What must be unchanged for `state` to serve."""


@dataclass(eq=False)
class LlamaCall:
    """The options and the progress of one completion, `generate` or `warm`. `CallRunner` describes its states."""

    private: bool = False
    """Whether the call must store nothing."""
    media_prompt: Prompt | None = None
    """The prompt, if it has images or audio. The token ids that `generate` gets cannot describe those."""
    handler_tokens: Tokens | None = None
    """The context that a chat handler decoded for this call by itself. The cache cannot rebuild it."""
    continues: bool = False
    """Whether the call's tokens go after what the context holds, as with `generate(reset=False)`."""
    needs_prompt_logits: bool = False
    """Whether the logits of every prompt token are needed, as for `echo` with `logprobs`."""
    is_repeatable: bool = False
    """Whether the call has a seed, and so must give the same text on a hit as on a miss."""
    is_warming: bool = False
    is_pinning: bool = False
    should_stop: Callable[[], bool] | None = None
    """Asked between chunks of prefill. True ends the prefill early."""
    max_tokens: int = sys.maxsize
    origin: "StreamOrigin | None" = None
    """Who made the stream. None means that the call is not streamed."""
    write_origin: WriteOrigin = field(init=False)
    """On whose behalf entries are stored. This is set when the call takes its first step."""
    stats: CallStats = field(default_factory=CallStats)
    decoded_tokens: int = 0
    """The number of prompt tokens that were prefilled."""
    accepted_length: int = 0
    """The context's length before the latest sampled token. A `draft_model`'s rejected draft is cut back to here."""
    started_at: float = 0.0
    has_begun: bool = False
    """Whether the prompt has been looked up in the cache. Any later `eval` adds generated tokens."""
    is_edited: bool = False
    """Whether the context was changed during the call, so that the reply does not follow from the arguments."""
    is_open: bool = True
    is_counted: bool = False
    """Whether the call's statistics have been added to the cache's counters."""
    may_save: bool = False
    """Whether `prefix` is still open for storing what the context holds."""
    prefix: OpenPrefix | None = None
    suspension: Suspension | None = None
    was_resumed: bool = False
    may_run_ahead: bool = False
    """Whether its items may be made before they are asked for, because no code of the program's would notice."""
    switch_seconds: float = 0.0
    """How long its latest step took to get the context back. This is 0 if it had the context."""
    drafter: Drafter | None = None
    sampler: object = None
    """What samples a native chat's tokens. None leaves that to the arguments of `generate`."""

    def prompt_for(self, tokens: Tokens) -> Prompt:
        """Return `tokens` with this call's media in place of their placeholders.

        A subclass's `generate` may have changed the tokens. That is allowed after the last image, and raises before it.
        """
        given = self.media_prompt
        if given is None or not given.media:
            return Prompt(tokens)
        end = edge_after(given.tokens, max(given.media) + 1)
        if common_length(given.tokens.clip(0), tokens.clip(0)) < end:
            raise LlamaKVError("the tokens before an image were changed after the chat handler placed it")
        return Prompt(np.concatenate([given.tokens[:end], tokens[end:]]), given.media)

    def elapsed(self) -> float:
        return time.perf_counter() - self.started_at


class _SeenCall(NamedTuple):
    """A call's statistics, with a count that orders it among other calls."""

    time: int
    stats: CallStats | None


_NOTHING = _SeenCall(0, None)


@dataclass
class _View:
    """The latest call as one thread or task sees it."""

    latest: _SeenCall = _NOTHING
    from_tasks: dict[asyncio.Task[Any], _SeenCall] = field(default_factory=dict)
    """The latest call of each task that this one has started. Such a call counts once its task has ended."""

    def current(self) -> _SeenCall:
        ended = [seen for task, seen in list(self.from_tasks.items()) if task.done()]
        return max([self.latest, *ended], key=lambda seen: seen.time)

    def offer(self, seen: _SeenCall) -> None:
        """Make `seen` the latest call, unless a later one is known."""
        if seen.time > self.latest.time:
            self.latest = seen

    def offer_when_done(self, task: asyncio.Task[Any], seen: _SeenCall) -> None:
        """Make `seen` a candidate for the latest call from when `task` ends."""
        if task not in self.from_tasks:
            for ended in [each for each in self.from_tasks if each.done()]:
                self.offer(self.from_tasks.pop(ended))
        self.from_tasks[task] = seen


class StreamOrigin(NamedTuple):
    """The thread or task that made a stream, and when it did. Another one may read the stream."""

    view: _View
    time: int


class LastCalls:
    """The latest call on one `Llama`, for each thread and asyncio task. Only the lock's holder may record a call.

    A context variable alone would not do: what `asyncio.run`, `to_thread` or `wait_for` sets in one is lost to its
    caller. So the variable lists the callers that handed the work on, and a call is recorded for each of them.
    """

    def __init__(self) -> None:
        self._views: weakref.WeakKeyDictionary[Caller, _View] = weakref.WeakKeyDictionary()
        self._latest_of_all: CallStats | None = None

    def seen_from_here(self) -> CallStats | None:
        """Return the latest call of the running thread or task, or anyone's latest if it has made none."""
        view = self._views.get(_caller(), _View())
        return view.current().stats or self._latest_of_all

    def origin(self) -> StreamOrigin:
        """Return the origin of a stream that the running thread or task makes now."""
        _join_callers(caller := _caller())
        return StreamOrigin(self._view_of(caller), next(_clock))

    def record_start(self, stats: CallStats) -> None:
        """Show a call to its own caller, and so to its callbacks. A stream does this at each step."""
        self._view_of(_caller()).latest = _SeenCall(next(_clock), stats)

    def record_end(self, stats: CallStats, origin: StreamOrigin | None) -> None:
        """Show a call, or a stream's step, to the stream's maker and to all who handed the work on.

        They see it only now. Otherwise a caller that wakes after its own call would find the next one in the queue.
        """
        caller = _caller()
        seen = _SeenCall(next(_clock), stats)
        self._latest_of_all = stats
        if origin:
            origin.view.offer(_SeenCall(origin.time, stats))
        for ancestor in _join_callers(caller):
            if isinstance(caller, asyncio.Task) and isinstance(ancestor, asyncio.Task):
                self._view_of(ancestor).offer_when_done(caller, seen)
            else:
                self._view_of(ancestor).offer(seen)
        self._view_of(threading.current_thread()).offer(seen)

    def _view_of(self, caller: Caller) -> _View:
        return self._views.get(caller) or self._views.setdefault(caller, _View())


def _join_callers(caller: Caller) -> list[Caller]:
    """Add `caller` to the callers of this context. Return the others, on whose behalf it works."""
    ancestors = [each for reference in _callers.get() if (each := reference()) and each is not caller]
    _callers.set(tuple(map(weakref.ref, [*ancestors, caller])))
    return ancestors


def _caller() -> Caller:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:  # No loop runs on this thread.
        return threading.current_thread()
