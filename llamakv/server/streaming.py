"""The stock server's event stream, made to go through the cache and to report its failures."""

import json
from collections.abc import Callable, Generator
from typing import Any

from fastapi import Response
from llama_cpp import Llama
from pydantic_core import to_jsonable_python
from starlette.types import Message, Receive, Scope, Send

from llamakv.server.errors import ServerError, describe, error_response

_LAST_EVENT = b"data: [DONE]"


def plain_data(result: object) -> Any:
    """Logprobs are numpy floats, which `json` refuses."""
    return to_jsonable_python(result, fallback=float, inf_nan_mode="null")


class Stream(Response):
    """Holds the status line back until there is something to send, so that a refused prompt still gets its 400."""

    def __init__(self, events: Any, method_of: Callable[[Llama], Callable[..., Any]]) -> None:
        super().__init__()
        self._events = events
        self._method_of = method_of
        self._stock_publish, events.data_sender_callable = events.data_sender_callable, self._publish
        self.raw_headers = events.raw_headers
        self._chunks: Generator[Any, None, None] | None = None
        self._error: Exception | None = None
        self._start: Message | None = None
        self._has_started = self._is_complete = self._is_abandoned = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> Message:
            message = await receive()
            self._is_abandoned |= message["type"] == "http.disconnect"
            return message

        try:
            await self._events(scope, watch, lambda message: self._forward(message, send))
        except Exception:
            if self._error is None:
                raise
        finally:
            if self._chunks is not None:
                self._chunks.close()  # Or the next request would wait to see whether this stream goes on.
        await self._end(scope, receive, send)

    async def _publish(self) -> None:
        try:
            await self._stock_publish(llama_call=self._call)
        except Exception as error:
            self._error = error  # It leaves the stock response inside an exception group.
            raise

    def _call(self, llama: Llama, **arguments: Any) -> Generator[Any, None, None]:
        """In place of `Llama`'s unbound method, which would skip the wrapped class's."""
        self._chunks = (plain_data(chunk) for chunk in self._method_of(llama)(**arguments))
        return self._chunks

    async def _forward(self, message: Message, send: Send) -> None:
        if message["type"] == "http.response.start":
            self._start = message
        elif message["body"]:
            if self._start and not self._has_started:
                self._has_started = True
                await send(self._start)
            self._is_complete |= message["body"].startswith(_LAST_EVENT)
            await send(message)

    async def _end(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A stream that just stopped would pass for a whole answer, so one that is cut short ends with an error."""
        if self._error is None and self._is_abandoned:
            return
        error = self._error or ServerError("the server stopped before the answer was complete; send the request again")
        if not self._has_started:
            await error_response(error)(scope, receive, send)
            return
        last = "" if self._is_complete else f"data: {json.dumps({'error': describe(error)[1]})}\n\n"
        await send({"type": "http.response.body", "body": last.encode(), "more_body": False})
