"""Items on their way from a worker thread to one reader, which may block or await."""

import asyncio
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

# Waking an event loop takes a core from the model, so text that comes faster than this is read in bursts.
_BURST_SECONDS = 0.05
_Item = TypeVar("_Item")


class Channel(Generic[_Item]):
    """It has no bound, so a slow reader delays nobody."""

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[tuple[_Item, bool] | None] = queue.SimpleQueue()
        self._wake: Callable[[], object] | None = None
        self._is_resting = False

    def put(self, item: _Item, *, is_text: bool = False) -> None:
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
                has_read_text |= entry[1]
                yield entry[0]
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
