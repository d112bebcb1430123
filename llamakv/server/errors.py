"""Failures as OpenAI clients expect them. Clients retry a 500, so a bad request must not look like one."""

import json
import logging
import re
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from llama_cpp.server.errors import ErrorResponse, RouteErrorHandler

from llamakv.errors import LlamaKVError

# The first is `Llama`'s wording, and the second the multimodal handlers'.
_TOO_LONG = re.compile(r"Requested tokens \((\d+)\) exceed context window of (\d+)|exceeds n_ctx: (\d+) > (\d+)")


class ServerError(LlamaKVError):
    """A failure that the request did not cause."""


def first_problem(problems: Sequence[Any]) -> str:
    """One line from pydantic's list, without the value, which may be a secret or a whole prompt."""
    problem = problems[0]
    reason = "no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{'.'.join(map(str, problem['loc']))}: {reason.removeprefix('Value error, ')}"


def describe(error: Exception) -> tuple[int, ErrorResponse]:
    """The HTTP status and the error object."""
    if isinstance(error, RequestValidationError):
        return _bad_request(first_problem(error.errors()))
    if isinstance(error, ValueError) and not isinstance(error, ServerError):
        return _describe_refusal(str(error))
    logging.getLogger("llamakv").error("%s", error, exc_info=None if isinstance(error, ServerError) else error)
    return 500, ErrorResponse(message=str(error), type="internal_server_error", param=None, code=None)


def error_response(error: Exception) -> Response:
    status, described = describe(error)
    return JSONResponse({"error": described}, status)


def _describe_refusal(message: str) -> tuple[int, ErrorResponse]:
    if too_long := _TOO_LONG.search(message):
        prompt, context = filter(None, too_long.groups())
        reason = f"This model's maximum context length is {context} tokens, and the prompt has at least {prompt}"
        return _bad_request(f"{reason}; shorten it, or serve with a larger context", "context_length_exceeded")
    if "logits_all=False" in message:
        return _bad_request("logprobs need every position's logits; start the server with --logits-all")
    return _bad_request(message)


def _bad_request(message: str, code: str | None = None) -> tuple[int, ErrorResponse]:
    return 400, ErrorResponse(message=message, type="invalid_request_error", param=None, code=code)


class DescribingRoute(RouteErrorHandler):
    def error_message_wrapper(self, error: Exception, body: object = None) -> tuple[int, ErrorResponse]:
        return describe(error)

    def get_route_handler(self) -> Callable[[Request], Coroutine[None, None, Response]]:
        stock_handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await stock_handler(request)
            except (json.JSONDecodeError, UnicodeDecodeError):  # The stock handler parses the body to report errors.
                return error_response(LlamaKVError("the request's body is not valid JSON; send one JSON object"))

        return handle
