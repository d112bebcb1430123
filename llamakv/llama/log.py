"""llama.cpp's log, which quotes file names and models' metadata as they are, and alone says why a load failed."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import llama_cpp
from llama_cpp import _logger

from llamakv.text import printable

# From ggml.h. llama-cpp-python takes this level for debugging, and so prints no error unless it is verbose.
_ERROR_LEVEL = 4
_PREAMBLE = re.compile(r"^\w+: (error loading model: |failed to initialize the context: )?")
_SAYS_NOTHING = re.compile(r"failed to load (CLIP )?model( '.*'| from \S+)?|error|", re.IGNORECASE)
_TOO_NEW = re.compile(r"unknown (model architecture|pre-tokenizer|tokenizer|projector)|ggml type|only supports up to")
_MOST_CHARACTERS = 300


class LoggedErrors:
    """Formats as a remark to follow the cause in a message, or as nothing if no error was logged."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def __str__(self) -> str:
        reasons = dict.fromkeys(_PREAMBLE.sub("", " ".join(line.split())) for line in self.lines)
        text = "; ".join(reason for reason in reasons if not _SAYS_NOTHING.fullmatch(reason))
        return f" (llama.cpp: {text[:_MOST_CHARACTERS]})" if text else ""

    @property
    def is_unsupported(self) -> bool:
        """Whether the file has something that this llama.cpp does not know, as opposed to damage."""
        return any(map(_TOO_NEW.search, self.lines))


_listener: ContextVar[LoggedErrors | None] = ContextVar("llama.cpp errors", default=None)


@contextmanager
def logged_errors() -> Iterator[LoggedErrors]:
    """Collects this thread's errors, if the process's log is `printable_log`."""
    errors = LoggedErrors()
    token = _listener.set(errors)
    try:
        yield errors
    finally:
        _listener.reset(token)


def _log_printably(level: int, text: bytes, user_data: Any) -> None:
    line = printable(text.decode(errors="backslashreplace"))
    if level == _ERROR_LEVEL and (errors := _listener.get()):
        errors.lines.append(line)
    _logger.llama_log_callback(level, line.encode(), user_data)


printable_log = llama_cpp.llama_log_callback(_log_printably)


def spell_out_control_characters() -> None:
    """For the commands. A library leaves the process's log to its user."""
    llama_cpp.llama_log_set(printable_log, ctypes.c_void_p(0))
