"""One call on a wrapped `Llama`.

Turns on one `Llama`, for calls and streams on any number of threads.
"""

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
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.adapters import Adapter
from llamakv.llamacpp.handle import SamplingState
from llamakv.llamacpp.prompts import Prompt
from llamakv.speculative import Drafter

Caller = threading.Thread | asyncio.Task[Any]
# Those who called a model in this context, or in one that it was copied from.
_lineage: ContextVar[tuple[weakref.ref[Caller], ...]] = ContextVar("llamakv_lineage", default=())
_clock = count(1)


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
    origin: "StreamOrigin | None" = None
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


class _Sighting(NamedTuple):
    time: int
    stats: CallStats | None


_NOTHING = _Sighting(0, None)


@dataclass
class _View:
    latest: _Sighting = _NOTHING
    from_tasks: dict[asyncio.Task[Any], _Sighting] = field(default_factory=dict)
    """The calls of tasks that this one started. Each counts once its task has ended."""

    def current(self) -> _Sighting:
        ended = [sighting for task, sighting in list(self.from_tasks.items()) if task.done()]
        return max([self.latest, *ended], key=lambda sighting: sighting.time)

    def offer(self, sighting: _Sighting) -> None:
        if sighting.time > self.latest.time:
            self.latest = sighting

    def offer_when_done(self, task: asyncio.Task[Any], sighting: _Sighting) -> None:
        if task not in self.from_tasks:
            for ended in [each for each in self.from_tasks if each.done()]:
                self.offer(self.from_tasks.pop(ended))
        self.from_tasks[task] = sighting


class StreamOrigin(NamedTuple):
    """Who made a stream, and when. Someone else may read it."""

    view: _View
    time: int


class LastCalls:
    """Only whoever has the `Llama`'s turn may record."""

    def __init__(self) -> None:
        self._views: weakref.WeakKeyDictionary[Caller, _View] = weakref.WeakKeyDictionary()
        self._anyones: CallStats | None = None

    def seen_from_here(self) -> CallStats | None:
        view = self._views.get(_caller())
        return (view and view.current().stats) or self._anyones

    def origin(self) -> StreamOrigin:
        _join_lineage(caller := _caller())
        return StreamOrigin(self._view_of(caller), next(_clock))

    def record_start(self, stats: CallStats) -> None:
        """Of a call, or of a stream's step. Its callbacks see it from here on."""
        self._view_of(_caller()).latest = _Sighting(next(_clock), stats)

    def record_end(self, stats: CallStats, origin: StreamOrigin | None) -> None:
        """Others see it only now, or a caller that wakes after its own call would find the next one in the queue."""
        caller, sighting = _caller(), _Sighting(next(_clock), stats)
        self._anyones = stats
        if origin:
            origin.view.offer(_Sighting(origin.time, stats))
        for ancestor in _join_lineage(caller):
            if isinstance(caller, asyncio.Task) and isinstance(ancestor, asyncio.Task):
                self._view_of(ancestor).offer_when_done(caller, sighting)
            else:
                self._view_of(ancestor).offer(sighting)
        self._view_of(threading.current_thread()).offer(sighting)

    def _view_of(self, caller: Caller) -> _View:
        return self._views.get(caller) or self._views.setdefault(caller, _View())


def _join_lineage(caller: Caller) -> list[Caller]:
    """Returns the others in it, on whose behalf `caller` works."""
    ancestors = [each for reference in _lineage.get() if (each := reference()) and each is not caller]
    _lineage.set(tuple(map(weakref.ref, [*ancestors, caller])))
    return ancestors


def _caller() -> Caller:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:  # No loop runs on this thread.
        return threading.current_thread()
