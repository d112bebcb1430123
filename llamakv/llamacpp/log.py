"""Listens to llama.cpp's log, which alone says why a load failed, and that a step failed on Apple's Metal."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import llama_cpp
from llama_cpp import _logger

from llamakv.documents.text import printable

# From ggml.h. llama-cpp-python takes this level for debugging, and so prints no error unless it is verbose.
_ERROR_LEVEL = 4
_PREAMBLE = re.compile(r"^\w+: (error loading model: |failed to initialize the context: )?")
_SAYS_NOTHING = re.compile(r"failed to load (CLIP )?model( '.*'| from \S+)?|error|", re.IGNORECASE)
_TOO_NEW = re.compile(r"unknown (model architecture|pre-tokenizer|tokenizer|projector)|ggml type|only supports up to")
_MOST_CHARACTERS = 300


class LoggedErrors:
    """The error lines that llama.cpp has logged.

    `str` gives them as a remark to follow the cause in an error message, or gives nothing if none says anything.
    """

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


class FailedStepError(RuntimeError):
    """The device did not compute a step, although llama.cpp reported success. What the step wrote is garbage."""


class _ErrorListener:
    """A listener for the error lines of llama.cpp's log. It passes every line on to the program's callback."""

    def __init__(self) -> None:
        self.collecting: ContextVar[LoggedErrors | None] = ContextVar("llama.cpp errors", default=None)
        self.failed_steps = 0
        self._own_addresses: set[int | None] = set()

    def callback_before(self, pass_on: Callable[[int, bytes, Any], None]) -> Any:
        """Return a log callback that listens and then calls `pass_on`."""
        error_level = _ERROR_LEVEL  # llama.cpp still logs while Python exits, when a module's names are gone.

        def log(level: int, text: bytes, user_data: Any) -> None:
            if level == error_level:
                self._hear(printable(text.decode(errors="backslashreplace")))
            pass_on(level, text, user_data)

        callback = llama_cpp.llama_log_callback(log)
        # llama.cpp, or a callback that the program sets later, may call it until the process ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
        self._own_addresses.add(ctypes.cast(callback, ctypes.c_void_p).value)
        return callback

    def listen(self) -> None:
        """Put a listening callback in front of the present one, unless that listens already."""
        present, user_data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
        llama_cpp.llama_log_get(ctypes.byref(present), ctypes.byref(user_data))
        if ctypes.c_void_p.from_buffer(present).value not in self._own_addresses:
            llama_cpp.llama_log_set(self.callback_before(present), user_data)

    def _hear(self, line: str) -> None:
        # Other errors either make the call fail, or are ones from which llama.cpp recovers.
        if "synchronize: error" in line:
            self.failed_steps += 1
        if errors := self.collecting.get():
            errors.lines.append(line)


_listener = _ErrorListener()


@contextmanager
def logged_errors() -> Iterator[LoggedErrors]:
    """Collect the errors that llama.cpp logs on this thread inside the block."""
    _listener.listen()
    errors = LoggedErrors()
    token = _listener.collecting.set(errors)
    try:
        yield errors
    finally:
        _listener.collecting.reset(token)


def failed_steps() -> int:
    """Return how many steps a device has failed in this process since the first call of this function."""
    _listener.listen()
    return _listener.failed_steps


@contextmanager
def checked_step(context: llama_cpp.llama_context_p | None = None) -> Iterator[None]:
    """Wait for the work that the block gave to the device, and raise `FailedStepError` if it was not done.

    When Metal runs out of memory, `llama_decode` still returns 0, and the failure is only logged while waiting for it.
    Leave out `context` for calls that wait by themselves.
    """
    before = failed_steps()
    try:
        yield
    finally:
        if context:
            llama_cpp.llama_synchronize(context)
        if _listener.failed_steps != before:
            raise FailedStepError("the GPU failed a step, most likely for lack of memory; try a smaller -c or -ngl")


def _log_printably(level: int, text: bytes, user_data: Any) -> None:
    """Log a line with its control characters spelled out.

    llama.cpp quotes file names and models' metadata as they are, control characters included.
    """
    _logger.llama_log_callback(level, printable(text.decode(errors="backslashreplace")).encode(), user_data)


printable_log = _listener.callback_before(_log_printably)


def spell_out_control_characters() -> None:
    """Make llama.cpp's log safe for a terminal. Only the commands call this, since a program's log is its own."""
    llama_cpp.llama_log_set(printable_log, ctypes.c_void_p(0))
