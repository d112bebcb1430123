"""What went wrong, as a status and a message. Clients retry a 500, so a bad request must not look like one.

Each protocol's errors and stream frames.
"""

import json
import logging
import re
from typing import NamedTuple

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Scope

from llamakv.errors import ContextLengthError, LlamaKVError, UnavailableError
from llamakv.output.validation import InvalidAnswerError
from llamakv.protocols.completions import Json
from llamakv.protocols.responses import ItemResponse

_log = logging.getLogger("llamakv")
# As `Llama` words it, for a chat that runs on the model's own handler.
_TOO_LONG = re.compile(r"Requested tokens \((\d+)\) exceed context window of (\d+)")


class RefusalError(LlamaKVError):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Problem(NamedTuple):
    status: int
    message: str
    code: str | None = None
    overflow: ContextLengthError | None = None


def describe(error: BaseException) -> Problem:
    """Choose the status and message for an error, and log it if it is the server's own fault."""
    if too_long := _TOO_LONG.search(str(error)):
        error = ContextLengthError(int(too_long[1]), int(too_long[2]), is_exact=False)
    if isinstance(error, ContextLengthError):
        message = (
            f"This model's maximum context length is {error.context_tokens} tokens, and the prompt has "
            f"{'' if error.is_exact else 'at least '}{error.prompt_tokens}; shorten it, or serve with a larger context"
        )
        return Problem(400, message, "context_length_exceeded", error)
    # A message can quote a request, and a request can hold what is not text.
    message = str(error).encode(errors="backslashreplace").decode()
    if isinstance(error, RefusalError):
        return Problem(error.status, message, error.code)
    if isinstance(error, UnavailableError):
        _log.error("%s", error)
        return Problem(500, message)
    if isinstance(error, InvalidAnswerError):
        return Problem(400, message, "invalid_answer")
    if isinstance(error, LlamaKVError):
        return Problem(400, message)
    # Such an error's text can name the server's files, so only the log gets it.
    _log.error("a request failed unexpectedly", exc_info=error)
    return Problem(500, f"the server failed with {type(error).__name__}; its log says why")


_COMMENT = ": ping\n\n"
_INTERRUPTED = "a newer request cut this answer off; send it again, or serve without `interrupt_requests`"
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}


def json_response(body: Json, status: int = 200) -> Response:
    """A response can repeat a request's text, and half a surrogate pair can only be written escaped."""
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    return Response(content, status, {"retry-after": "1"} if status == 429 else None, "application/json")


class SSEEncoder:
    """OpenAI's completions."""

    def error_response(self, error: BaseException) -> Response:
        problem = describe(error)
        return json_response(self._error(problem), problem.status)

    def frame(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"

    def ping(self) -> str:
        return _COMMENT

    def ending(self, error: BaseException | None) -> str:
        return self.frame(self._error(describe(error))) if error else "data: [DONE]\n\n"

    def interruption(self) -> str:
        """As in llama-cpp-python's server: only the lack of a `finish_reason` tells."""
        return self.ending(None)

    def _error(self, problem: Problem) -> Json:
        kind = {429: "rate_limit_error", 500: "internal_server_error"}.get(problem.status, "invalid_request_error")
        # llama-cpp-python's server gives a bare `detail` for these.
        detail = {"detail": problem.message} if problem.status in (401, 404, 405) else {}
        return detail | {"error": {"message": problem.message, "type": kind, "param": None, "code": problem.code}}


class _NamedEvents(SSEEncoder):
    def frame(self, chunk: Json) -> str:
        return f"event: {chunk.get('type', 'error')}\n{super().frame(chunk)}"

    def ending(self, error: BaseException | None) -> str:
        return super().ending(error) if error else ""

    def interruption(self) -> str:
        """The clients take a stream that just stops for a whole answer."""
        return self.ending(RefusalError(500, _INTERRUPTED))


class AnthropicEncoder(_NamedEvents):
    def ping(self) -> str:
        return self.frame({"type": "ping"})

    def _error(self, problem: Problem) -> Json:
        message = problem.message
        if overflow := problem.overflow:  # Claude Code looks for these words, and then shortens its conversation.
            message = (
                f"prompt is too long: {overflow.prompt_tokens} tokens > {overflow.context_tokens} maximum. {message}"
            )
        kind = _ANTHROPIC_ERRORS.get(problem.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


class ResponsesEncoder(_NamedEvents):
    def __init__(self, response: ItemResponse) -> None:
        self._response = response

    def ping(self) -> str:
        """Codex takes no comment for a sign of life."""
        return self.frame(self._response.keep_alive()) if self._response.has_begun else _COMMENT

    def ending(self, error: BaseException | None) -> str:
        if error and self._response.has_begun:
            return self.frame(self._response.failure(describe(error).message))
        return super().ending(error)


def encoder_for(scope: Scope) -> SSEEncoder:
    is_anthropic = "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)
    return AnthropicEncoder() if is_anthropic else SSEEncoder()
