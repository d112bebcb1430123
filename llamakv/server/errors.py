"""Turns an exception into an HTTP status, and an error body in the format of the request's protocol.

Clients retry a 500, so a bad request must never look like one.
"""

import json
import logging
import re
from collections.abc import Callable
from typing import NamedTuple

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Scope

from llamakv.errors import ContextLengthError, LlamaKVError, UnavailableError
from llamakv.output.validation import InvalidAnswerError
from llamakv.protocols.completions import Json

# How `Llama` words a prompt that is too long, in a chat that runs on the model's own handler.
_TOO_LONG = re.compile(r"Requested tokens \((\d+)\) exceed context window of (\d+)")
# Each protocol's error types by status. Any other status is an "invalid_request_error" in both.
_OPENAI_ERRORS = {429: "rate_limit_error", 500: "internal_server_error"}
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}
_log = logging.getLogger("llamakv")


class RefusalError(LlamaKVError):
    """An error with an HTTP status of its own, and a message that the client may see."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Problem(NamedTuple):
    """What a client is told about an error, in any protocol."""

    status: int
    message: str
    code: str | None = None
    overflow: ContextLengthError | None = None
    """The error itself, if the prompt does not fit in the context."""


ErrorFormat = Callable[[Problem], Json]


def error_response(error: BaseException, error_format: ErrorFormat) -> Response:
    problem = describe(error)
    return json_response(error_format(problem), problem.status)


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
    # A message can quote a request, and a request can hold half a surrogate pair.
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
    # An unexpected error's text can name the server's files, so only the log gets it.
    _log.error("a request failed unexpectedly", exc_info=error)
    return Problem(500, f"the server failed with {type(error).__name__}; its log says why")


def error_format_for(scope: Scope) -> ErrorFormat:
    """Choose the format from a request's path and headers, for an error that comes before its answer has begun."""
    if scope["path"].removeprefix(scope.get("root_path", "")).startswith("/api/"):
        return ollama_error
    is_anthropic = "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)
    return anthropic_error if is_anthropic else openai_error


def openai_error(problem: Problem) -> Json:
    kind = _OPENAI_ERRORS.get(problem.status, "invalid_request_error")
    # llama-cpp-python's server gives a bare `detail` for these statuses.
    detail = {"detail": problem.message} if problem.status in (401, 404, 405) else {}
    return detail | {"error": {"message": problem.message, "type": kind, "param": None, "code": problem.code}}


def anthropic_error(problem: Problem) -> Json:
    message = problem.message
    if overflow := problem.overflow:  # Claude Code looks for these words, and then shortens its conversation.
        message = f"prompt is too long: {overflow.prompt_tokens} tokens > {overflow.context_tokens} maximum. {message}"
    kind = _ANTHROPIC_ERRORS.get(problem.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def ollama_error(problem: Problem) -> Json:
    return {"error": problem.message}


def json_response(body: Json, status: int = 200) -> Response:
    """Return `body` as a JSON response. Half a surrogate pair, which it may repeat from a request, is escaped."""
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    return Response(content, status, {"retry-after": "1"} if status == 429 else None, "application/json")
