"""Getting answers to clients that may read slowly, never, or leave."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from llamakv.errors import UnavailableError
from llamakv.protocols.completions import Json
from llamakv.server.errors import SSEEncoder, json_response
from llamakv.server.request_log import CLIENT_LEFT, request_log_of

Results = AsyncGenerator[Json, None]

_PING_SECONDS = 15.0
_STOPPED = "the server stopped before the answer was complete; send the request again"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class Deliveries:
    """The answers that are on their way."""

    def __init__(self, *, pings: bool) -> None:
        self.pings = pings
        self.streams: dict[EventStream, str] = {}
        """Each with the namespace of its key."""
        self.unstreamed = 0
        self.is_stopping = False

    def interrupt_streams(self, namespace: str) -> None:
        for stream, owner in self.streams.items():
            if owner == namespace:
                stream.interrupt()

    def stop(self) -> None:
        """A stream that just stopped would pass for a whole answer, so each ends with an error."""
        self.is_stopping = True
        for stream in self.streams:
            stream.end(UnavailableError(_STOPPED))


class WholeAnswer(Response):
    def __init__(self, results: Results, deliveries: Deliveries, wire: SSEEncoder) -> None:
        super().__init__()
        self._wire = wire
        self._results = results
        self._deliveries = deliveries

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering, leaving = asyncio.create_task(self._answer()), asyncio.create_task(_client_leaves(receive))
        self._deliveries.unstreamed += 1
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._deliveries.unstreamed -= 1
            is_answered = not answering.cancel()
            leaving.cancel()
        if is_answered:
            await answering.result()(scope, receive, send)

    async def _answer(self) -> Response:
        try:
            async with aclosing(self._results) as results:
                return json_response(await anext(results))
        except Exception as error:
            return self._wire.error_response(error)


class EventStream(Response):
    """Generation runs ahead into a buffer, so that it ends and frees its model however slowly the client reads."""

    def __init__(self, results: Results, deliveries: Deliveries, wire: SSEEncoder) -> None:
        super().__init__()
        self._wire = wire
        self._results = results
        self._deliveries = deliveries
        self._unsent: list[str] = []
        self._changed = asyncio.Event()
        self._has_answered = False
        self._has_ended = False
        self._is_interrupted = False
        self._error: Exception | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._generating = asyncio.create_task(self._generate())
        leaving = asyncio.create_task(_client_leaves(receive))
        leaving.add_done_callback(lambda _: self.end())
        self._deliveries.streams[self] = request_log_of(scope).namespace
        if self._deliveries.is_stopping:
            self._deliveries.stop()
        try:
            await self._send_events(scope, receive, send)
        finally:
            if leaving.done() and not (self._has_answered or self._error or self._is_interrupted):
                request_log_of(scope).status = CLIENT_LEFT  # Also where a ping took a status line with it.
            del self._deliveries.streams[self]
            self.end()
            leaving.cancel()

    def end(self, error: Exception | None = None) -> None:
        if not self._has_ended:
            self._has_ended, self._error = True, error
            self._changed.set()
            if asyncio.current_task() is not self._generating:
                self._generating.cancel()

    def interrupt(self) -> None:
        self._is_interrupted |= not self._has_ended
        self.end()

    async def _generate(self) -> None:
        try:
            async with aclosing(self._results) as results:
                async for chunk in results:
                    self._unsent.append(self._wire.frame(chunk))
                    self._has_answered = True
                    self._changed.set()
        except Exception as error:
            self.end(error)
        self.end()

    async def _send_events(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The status line waits for something to send, so that a refused prompt still gets its 400."""
        await self._wait()
        if self._error and not self._unsent:
            await self._wire.error_response(self._error)(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        while not self._has_ended:
            text, self._unsent = "".join(self._unsent) or (self._wire.ping() if self._deliveries.pings else ""), []
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            await self._wait()
        last = self._wire.interruption() if self._is_interrupted else self._wire.ending(self._error)
        await send({"type": "http.response.body", "body": "".join([*self._unsent, last]).encode()})

    async def _wait(self) -> None:
        """Until there is news, or it is time for a ping."""
        timer = asyncio.get_running_loop().call_later(_PING_SECONDS, self._changed.set)
        if not (self._unsent or self._has_ended):
            self._changed.clear()
            await self._changed.wait()
        timer.cancel()


async def _client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
