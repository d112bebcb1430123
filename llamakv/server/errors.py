"""What went wrong, as a status and a message. Clients retry a 500, so a bad request must not look like one."""

import logging
import re
from typing import NamedTuple

from llamakv.conversation.checking import InvalidAnswerError
from llamakv.errors import ContextLengthError, LlamaKVError, UnavailableError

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
