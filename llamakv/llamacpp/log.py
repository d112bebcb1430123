"""Listens to llama.cpp's log, which alone says why something failed, what memory it took, and what a device can do."""

import ctypes
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp import _logger

from llamakv.documents.text import printable

# From ggml.h. llama-cpp-python takes this level for debugging, and so prints no error unless it is verbose.
_ERROR_LEVEL = 4
_PREAMBLE = re.compile(r"^\w+: (error loading model: |failed to initialize the context: )?")
_SAYS_NOTHING = re.compile(r"failed to load (CLIP )?model( '.*'| from \S+)?|error|", re.IGNORECASE)
_TOO_NEW = re.compile(r"unknown (model architecture|pre-tokenizer|tokenizer|projector)|ggml type|only supports up to")
_MEMORY_LINE = re.compile(r"^(llama_\w+): size = +([\d.]+) MiB \( *(\d+) cells", re.MULTILINE)
# A hybrid's recurrent part says this of each range that `SoleMemory` loads under its spare id, and then goes on.
_HARMLESS = re.compile(r"seq_rm: invalid seq_id \(1\)")
# A stored block is loaded whole. In a nearly full context it may not fit, and its tokens are then prefilled.
_NO_FREE_CELLS = re.compile(r"state_read_meta: failed to find \d+ available cells")
_FAILED_LOAD = "state_seq_set_data: error loading state"
_MOST_CHARACTERS = 300


class LoggedErrors:
    """What llama.cpp has logged, with its error lines set apart.

    `str` gives the errors as a remark to follow the cause in a message, or gives nothing if none says anything.
    """

    def __init__(self, *, is_quiet: bool = False) -> None:
        self.is_quiet = is_quiet
        self.lines: list[str] = []
        self.whole_log = ""
        """All that was logged, errors or not."""

    def __str__(self) -> str:
        reasons = dict.fromkeys(_PREAMBLE.sub("", " ".join(line.split())) for line in self.lines)
        text = "; ".join(reason for reason in reasons if not _SAYS_NOTHING.fullmatch(reason))
        return f" (llama.cpp: {text[:_MOST_CHARACTERS]})" if text else ""

    def memory_parts(self) -> list["MemoryPart"]:
        """Return the parts of the memory of a context that was made meanwhile, in llama.cpp's order."""
        found = _MEMORY_LINE.findall(self.whole_log)
        return [MemoryPart("recurrent" in name, int(float(size) * 2**20), int(cells)) for name, size, cells in found]

    @property
    def is_unsupported(self) -> bool:
        """Whether the file has something that this llama.cpp does not know, as opposed to damage."""
        return any(map(_TOO_NEW.search, self.lines))


class MemoryPart(NamedTuple):
    """One KV cache of a context, or its recurrent state. Sliding-window layers have a KV cache of their own."""

    is_recurrent: bool
    size: int
    cells: int
    """How many tokens a KV cache holds, or how many sequences the recurrent state."""


class FailedStepError(RuntimeError):
    """The device did not compute a step, although llama.cpp reported success. What the step wrote is garbage."""


class _ErrorListener:
    """A listener for the error lines of llama.cpp's log. It passes every line on to the program's callback."""

    def __init__(self) -> None:
        self.collecting: ContextVar[LoggedErrors | None] = ContextVar("llama.cpp errors", default=None)
        self.failed_steps = 0
        self._own_addresses: set[int | None] = set()
        self._lacked_cells = False
        """Whether the last error was a lack of free cells, which llama.cpp then reports again as a failed load."""

    def callback_before(self, pass_on: Callable[[int, bytes, Any], None]) -> Any:
        """Return a log callback that listens and then calls `pass_on`."""
        is_exiting = sys.is_finalizing

        def log(level: int, text: bytes, user_data: Any) -> None:
            if is_exiting():  # llama.cpp still logs while Python exits, when the names in modules are gone.
                return
            if errors := self.collecting.get():
                errors.whole_log += text.decode(errors="replace")
            if level == _ERROR_LEVEL:
                self._hear(printable(text.decode(errors="backslashreplace")))
            # llama.cpp warns of each fused operation that it tries and a device lacks, though nothing is amiss.
            if not (errors and (errors.is_quiet or text.startswith(b"resolve_fused_ops"))):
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
        is_repeat = self._lacked_cells and line.startswith(_FAILED_LOAD)
        self._lacked_cells = bool(_NO_FREE_CELLS.match(line))
        if self._lacked_cells or is_repeat or _HARMLESS.match(line):
            return
        if errors := self.collecting.get():
            errors.lines.append(line)
        elif not _logger.logger.isEnabledFor(logging.DEBUG):  # A verbose `Llama` prints the line itself.
            # This cannot wait for an exception to carry it, since after a CUDA error llama.cpp aborts the process.
            logging.getLogger("llamakv").error("llama.cpp: %s", line.strip())


_listener = _ErrorListener()


@contextmanager
def logged_errors(*, is_quiet: bool = False) -> Iterator[LoggedErrors]:
    """Collect what llama.cpp logs on this thread inside the block. Outside such a block, its errors go to our log.

    With `is_quiet`, the program's own callback hears nothing of it, as suits a trial.
    """
    _listener.listen()
    errors = LoggedErrors(is_quiet=is_quiet)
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
