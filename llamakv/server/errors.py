"""What went wrong, as a status and a message. Clients retry a 500, so a bad request must not look like one."""

import logging
import re
from typing import NamedTuple

from llamakv.errors import ContextLengthError, LlamaKVError, UnavailableError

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
    if isinstance(error, ValueError) and not isinstance(error, UnavailableError):
        return Problem(400, message)
    logging.getLogger("llamakv").error("%s", error, exc_info=None if isinstance(error, UnavailableError) else error)
    return Problem(500, message)
