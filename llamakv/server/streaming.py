"""Sends answers to clients that may read slowly, never read, or leave.

`WholeAnswer` sends one JSON body. `EventStream` sends chunks as they come, which a `StreamEncoder` frames as
their protocol asks. Both cancel the request when its client disconnects.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from fastapi import Response
from starlette.types import Receive, Scope, Send

from llamakv.errors import UnavailableError
from llamakv.protocols.completions import Json
from llamakv.server.encoders import StreamEncoder
from llamakv.server.errors import ErrorFormat, error_response, json_response
from llamakv.server.request_log import CLIENT_LEFT, request_log_of

Results = AsyncGenerator[Json, None]
"""The chunks of a stream, or else the one whole answer. Closing the generator cancels the request."""

_PING_SECONDS = 15.0
_STOPPED = "the server stopped before the answer was complete; send the request again"
_STREAM_HEADERS = [(b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]


@dataclass
class OpenAnswers:
    """The answers in progress, which a shutdown or a newer request may have to end."""

    sends_pings: bool
    streams: dict["EventStream", str] = field(default_factory=dict)
    """Each open stream, with the namespace of its API key."""
    unstreamed: int = 0
    """How many whole answers are being computed. A shutdown waits for them."""
    is_stopping: bool = False

    def interrupt_streams(self, namespace: str) -> None:
        for stream, owner in self.streams.items():
            if owner == namespace:
                stream.interrupt()

    def stop(self) -> None:
        """End every stream, and any later one, with an error. One that just stopped would pass for a whole answer."""
        self.is_stopping = True
        for stream in self.streams:
            stream.end(UnavailableError(_STOPPED))


class WholeAnswer(Response):
    """A response with one JSON body, which is computed only for as long as the client stays connected."""

    def __init__(self, results: Results, answers: OpenAnswers, error_format: ErrorFormat) -> None:
        super().__init__()
        self._results = results
        self._answers = answers
        self._error_format = error_format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer())
        leaving = asyncio.create_task(_wait_for_disconnect(receive))
        self._answers.unstreamed += 1
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._answers.unstreamed -= 1
            was_cancelled = answering.cancel()
            leaving.cancel()
        if not was_cancelled:
            await answering.result()(scope, receive, send)

    async def _answer(self) -> Response:
        try:
            async with aclosing(self._results) as results:
                return json_response(await anext(results))
        except Exception as error:
            return error_response(error, self._error_format)


class EventStream(Response):
    """A streamed response.

    One task generates into a buffer, and another sends from it. There is no back-pressure, so a request ends and frees
    its model however slowly the client reads.
    """

    def __init__(self, results: Results, answers: OpenAnswers, encoder: StreamEncoder) -> None:
        super().__init__()
        self._results = results
        self._answers = answers
        self._encoder = encoder
        self._unsent: list[str] = []
        self._changed = asyncio.Event()
        self._has_answered = False
        self._has_ended = False
        self._is_interrupted = False
        self._error: Exception | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._generating = asyncio.create_task(self._generate())
        leaving = asyncio.create_task(_wait_for_disconnect(receive))
        leaving.add_done_callback(lambda _: self.end())
        self._answers.streams[self] = request_log_of(scope).namespace
        if self._answers.is_stopping:
            self._answers.stop()
        try:
            await self._send_events(scope, receive, send)
        finally:
            if leaving.done() and not (self._has_answered or self._error or self._is_interrupted):
                request_log_of(scope).status = CLIENT_LEFT  # This replaces the 200 that a ping may have sent.
            del self._answers.streams[self]
            self.end()
            leaving.cancel()

    def end(self, error: Exception | None = None) -> None:
        """Stop generating. The buffered events are still sent, and then `error`. Only the first call counts."""
        if not self._has_ended:
            self._has_ended = True
            self._error = error
            self._changed.set()
            if asyncio.current_task() is not self._generating:
                self._generating.cancel()

    def interrupt(self) -> None:
        """End the stream because a newer request has come, as `interrupt_requests` asks."""
        if not self._has_ended:
            self._is_interrupted = True
            self.end()

    async def _generate(self) -> None:
        try:
            async with aclosing(self._results) as results:
                async for chunk in results:
                    self._unsent.append(self._encoder.frame(chunk))
                    self._has_answered = True
                    self._changed.set()
        except Exception as error:
            self.end(error)
        self.end()

    async def _send_events(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The status line waits for something to send, so that a refused prompt still gets its 400.
        await self._wait_for_news()
        if self._error and not self._unsent:
            await error_response(self._error, self._encoder.error_format)(scope, receive, send)
            return
        headers = [(b"content-type", self._encoder.content_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while not self._has_ended:
            text = "".join(self._unsent)
            self._unsent.clear()
            if not text and self._answers.sends_pings:
                text = self._encoder.ping()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            await self._wait_for_news()
        last = self._encoder.interruption() if self._is_interrupted else self._encoder.ending(self._error)
        await send({"type": "http.response.body", "body": "".join([*self._unsent, last]).encode()})

    async def _wait_for_news(self) -> None:
        """Wait until there is an event to send, the stream has ended, or it is time for a ping."""
        timer = asyncio.get_running_loop().call_later(_PING_SECONDS, self._changed.set)
        if not (self._unsent or self._has_ended):
            self._changed.clear()
            await self._changed.wait()
        timer.cancel()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
