"""Which call `llm.kv.last` shows to each thread and asyncio task.

A context variable alone would not do: what `asyncio.run`, `to_thread` or `wait_for` sets in one is lost to its caller.
"""

import asyncio
import threading
import weakref
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from llamakv.cache.prefix.stats import CallStats

Caller = threading.Thread | asyncio.Task[Any]

# Those who called a model in this context, or in one that it was copied from.
_lineage: ContextVar[tuple[weakref.ref[Caller], ...]] = ContextVar("llamakv_lineage", default=())
_clock = count(1)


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
