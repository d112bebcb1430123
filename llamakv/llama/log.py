"""llama.cpp's log, which quotes file names and models' metadata as they are."""

import ctypes
from typing import Any

import llama_cpp
from llama_cpp import _logger

from llamakv.text import printable


def _log_printably(level: int, text: bytes, user_data: Any) -> None:
    _logger.llama_log_callback(level, printable(text.decode(errors="backslashreplace")).encode(), user_data)


printable_log = llama_cpp.llama_log_callback(_log_printably)


def spell_out_control_characters() -> None:
    """For the commands. A library leaves the process's log to its user."""
    llama_cpp.llama_log_set(printable_log, ctypes.c_void_p(0))
