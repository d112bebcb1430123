"""Checked bodies in, OpenAI's objects out, for callers that block and callers that await."""

import threading
import weakref
from collections.abc import AsyncGenerator, Generator
from contextlib import closing

from llamakv.api.bodies import Body, ChatBody, CompletionBody
from llamakv.api.requests import prepare
from llamakv.api.responses import Json, Response
from llamakv.engine.loop import EngineLoop, Submission
from llamakv.engine.own_handler import HandlerChat, needs_own_handler
from llamakv.errors import UnavailableError
from llamakv.request import Event
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import CachedLlama, model_of


class Answer:
    """A body that the engine has taken. Closing it, or dropping it, cancels what is left."""

    def __init__(self, owner: "Responder", submission: Submission, response: Response, body: Body) -> None:
        self._owner = owner  # A stream keeps its engine alive.
        self._submission = submission
        self._response = response
        self._body = body

    def results(self) -> Generator[Json, None, None]:
        """The chunks of a stream, or else the one whole completion."""
        with closing(self):
            for index, event in self._submission:
                yield from self._results_of(index, event)

    async def aresults(self) -> AsyncGenerator[Json, None]:
        with closing(self):
            async for index, event in self._submission:
                for result in self._results_of(index, event):
                    yield result

    def close(self) -> None:
        self._submission.cancel()

    __del__ = close

    def _results_of(self, index: int, event: Event) -> list[Json]:
        response = self._response
        if not self._body.stream:
            response.take(index, event)
            return [response.whole()] if response.is_complete else []
        chunks = response.chunks(index, event)
        return [*chunks, response.usage_chunk()] if self._body.includes_usage and response.is_complete else chunks


class HandlerAnswer:
    """The same, for a chat that runs on the wrapped `Llama`."""

    def __init__(self, chat: HandlerChat) -> None:
        self._chat = chat
        self._results = chat.start()

    def results(self) -> Generator[Json, None, None]:
        with closing(self):
            yield from map(_unless_failed, self._results)

    async def aresults(self) -> AsyncGenerator[Json, None]:
        with closing(self):
            async for result in self._results:
                yield _unless_failed(result)

    def close(self) -> None:
        self._chat.close()

    __del__ = close


def _unless_failed(result: Json | Exception) -> Json:
    if isinstance(result, Exception):
        raise result
    return result


class Responder:
    def __init__(self, llm: CachedLlama, parallel: int, template: TemplateSettings) -> None:
        self.llm = llm
        self._template = template
        self._parallel = parallel
        self._loop: EngineLoop | None = None
        self._chats: weakref.WeakSet[HandlerChat] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> EngineLoop:
        """Make the engine's context now. Otherwise the first request that needs it does."""
        with self._lock:
            if self._loop is None:
                self._loop = EngineLoop(model_of(self.llm), self._parallel)
                weakref.finalize(self, self._loop.stop)
            return self._loop

    def answer(self, body: ChatBody | CompletionBody) -> Answer | HandlerAnswer:
        """This renders and tokenizes the prompt, so an event loop should call it on another thread."""
        if self._is_closed:
            raise UnavailableError("this engine is closed; make a new one")
        if needs_own_handler(self.llm, body, self._template):
            self._chats.add(chat := HandlerChat(self.llm, body))
            return HandlerAnswer(chat)
        requests, response = prepare(model_of(self.llm), body, self._template)
        return Answer(self, self.start().submit(requests), response, body)

    def close(self) -> None:
        self._is_closed = True
        for chat in list(self._chats):
            chat.close()
        if self._loop:
            self._loop.close()
