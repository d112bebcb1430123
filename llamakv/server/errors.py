"""Failures as OpenAI clients expect them. Clients retry a 500, so a bad request must not look like one."""

import logging
import re

from fastapi.responses import JSONResponse

from llamakv.api.responses import Json
from llamakv.errors import ContextLengthError, LlamaKVError, UnavailableError

# As `Llama` words it, for a chat that runs on the model's own handler.
_TOO_LONG = re.compile(r"Requested tokens \((\d+)\) exceed context window of (\d+)")


class BodyTooLargeError(LlamaKVError):
    pass


def error_object(message: str, kind: str = "invalid_request_error", code: str | None = None) -> Json:
    return {"message": message, "type": kind, "param": None, "code": code}


def describe(error: BaseException) -> tuple[int, Json]:
    """The HTTP status and the error object."""
    if too_long := _TOO_LONG.search(str(error)):
        error = ContextLengthError(int(too_long[1]), int(too_long[2]), is_exact=False)
    if isinstance(error, ContextLengthError):
        message = (
            f"This model's maximum context length is {error.context_tokens} tokens, and the prompt has "
            f"{'' if error.is_exact else 'at least '}{error.prompt_tokens}; shorten it, or serve with a larger context"
        )
        return 400, error_object(message, code="context_length_exceeded")
    if isinstance(error, BodyTooLargeError):
        return 413, error_object(str(error))
    if isinstance(error, ValueError) and not isinstance(error, UnavailableError):
        return 400, error_object(str(error))
    logging.getLogger("llamakv").error("%s", error, exc_info=None if isinstance(error, UnavailableError) else error)
    return 500, error_object(str(error), "internal_server_error")


def error_response(error: BaseException) -> JSONResponse:
    status, described = describe(error)
    # A message can quote a request, and a request can hold what is not text.
    described["message"] = described["message"].encode(errors="backslashreplace").decode()
    return JSONResponse({"error": described}, status)
