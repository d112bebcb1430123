"""Frames a stream's chunks, its pings and its end as each protocol asks."""

import json
from abc import ABC, abstractmethod

from llamakv.cache.prefix.stats import CallStats
from llamakv.protocols.completions import Json
from llamakv.protocols.ollama_responses import OllamaResponse
from llamakv.protocols.responses import ItemResponse
from llamakv.request import Started
from llamakv.server.errors import RefusalError, anthropic_error, describe, ollama_error, openai_error

_INTERRUPTED = "a newer request cut this answer off; send it again, or serve without `interrupt_requests`"


class StreamEncoder(ABC):
    """The framing of one protocol's streams. By default these are server-sent events (SSE)."""

    content_type = "text/event-stream; charset=utf-8"
    error_format = staticmethod(openai_error)

    def frame(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"

    @abstractmethod
    def ping(self) -> str:
        """Return what keeps an idle connection alive."""

    def ending(self, error: BaseException | None) -> str:
        """Return the last frame of a stream, which reports `error` if there is one."""
        return self.frame(self.error_format(describe(error))) if error else ""

    def interruption(self) -> str:
        """Return the last frame of a stream that a newer request has cut off.

        That is an error, since most clients take a stream that just stops for a whole answer.
        """
        return self.ending(RefusalError(500, _INTERRUPTED))


class CompletionEncoder(StreamEncoder):
    """The framing of OpenAI's chats and completions."""

    def ping(self) -> str:
        return ": ping\n\n"

    def ending(self, error: BaseException | None) -> str:
        return super().ending(error) or "data: [DONE]\n\n"

    def interruption(self) -> str:
        # As in llama-cpp-python's server, only the lack of a `finish_reason` tells the client.
        return self.ending(None)


class _NamedEventEncoder(StreamEncoder):
    """The framing of protocols that name each event."""

    def frame(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\n{super().frame(chunk)}"


class AnthropicEncoder(_NamedEventEncoder):
    """The framing of Anthropic's Messages."""

    error_format = staticmethod(anthropic_error)

    def ping(self) -> str:
        return self.frame({"type": "ping"})


class ResponsesEncoder(_NamedEventEncoder):
    """The framing of OpenAI's Responses. Pings and errors are events of `response`, even while its request waits."""

    def __init__(self, response: ItemResponse) -> None:
        self._response = response

    def ping(self) -> str:
        # Codex does not count an SSE comment as a sign of life.
        return self._opening() or self.frame(self._response.keep_alive())

    def ending(self, error: BaseException | None) -> str:
        if not error:
            return ""
        opening, problem = self._opening(), describe(error)
        # Codex shortens its conversation for the first code, gives up for the second, and retries for any other.
        code = "server_error"
        if problem.overflow:
            code = problem.code or code
        elif problem.status == 400 and not problem.code:
            code = "invalid_prompt"
        return opening + self.frame(self._response.failure(problem.message, code))

    def _opening(self) -> str:
        """Return the events that start the stream, unless they have been sent. The real start then adds none."""
        if self._response.has_begun:
            return ""
        return "".join(map(self.frame, self._response.chunks(0, Started(CallStats()))))


class OllamaEncoder(StreamEncoder):
    """The framing of Ollama's streams, which have one JSON object on each line."""

    content_type = "application/x-ndjson"
    error_format = staticmethod(ollama_error)

    def __init__(self, response: OllamaResponse) -> None:
        self._response = response

    def frame(self, chunk: Json) -> str:
        return f"{json.dumps(chunk)}\n"

    def ping(self) -> str:
        return self.frame(self._response.keep_alive())
