"""Has a child process extract a document's text, and ends that process if it takes too much memory or time.

A file of a few kilobytes can make a library take gigabytes, abort, or never return: by one long string that a million
cells refer to, for instance. No check of the file finds every such way, and native code cannot be interrupted. The
child runs `converter.serve`, and is kept for the next file.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

from llamakv.documents.formats import DocumentFormat
from llamakv.errors import LlamaKVError

MAX_TEXT_BYTES = 16 * 2**20
# These limits are for the smallest file. They grow with its size.
_MOST_MEMORY_BYTES = 2**30
_MEMORY_PER_FILE_BYTE = 8
_MOST_CPU_SECONDS = 30
_CPU_SECONDS_PER_MIB = 30
_POLL_SECONDS = 0.02
_MOST_IDLE_BYTES = 2**28
# With `-m`, Python would import modules from the working directory, which may be a stranger's repository.
_CHILD_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from llamakv.documents.converter import serve; serve()"


class Extracted(NamedTuple):
    """A document's text."""

    text: str
    remark: str = ""
    """What the user should know is missing from it, as words that follow the file's name."""


def too_long(source: str) -> LlamaKVError:
    """Return the error for a file with over `MAX_TEXT_BYTES` of text."""
    return LlamaKVError(f"{source} has over {MAX_TEXT_BYTES >> 20} MiB, which no context holds; give a part of it")


class _Extractor:
    """The child process, which starts with the first document and takes one at a time."""

    def __init__(self) -> None:
        self._start_afresh()
        if hasattr(os, "register_at_fork"):  # A fork must leave the process to its parent.
            os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self.stop)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def extract(self, document_format: DocumentFormat, data: bytes, source: str) -> Extracted:
        """Return the text of a document. Markup must be in UTF-8. `source` names the file in errors."""
        with self._lock:
            try:
                answer = json.loads(self._ask(document_format, data, source))
            except BaseException:
                self.stop()
                raise
        if "error" in answer:
            raise LlamaKVError(answer["error"])
        return Extracted(**answer)

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError), process:  # This closes its pipes, and waits for it.
                pass

    def _ask(self, document_format: DocumentFormat, data: bytes, source: str) -> bytes:
        """Send a document to the child, and watch that until it has answered with a line of JSON."""
        import psutil

        process = self._running()
        lines: list[bytes] = []

        def exchange() -> None:
            assert process.stdin
            assert process.stdout
            with suppress(OSError, ValueError):  # The child has ended, or `stop` has closed the pipes.
                process.stdin.write(json.dumps([document_format, source, len(data)]).encode() + b"\n")
                process.stdin.write(data)
                process.stdin.flush()
                lines.append(process.stdout.readline())

        most_bytes = _MOST_MEMORY_BYTES + _MEMORY_PER_FILE_BYTE * len(data)
        most_seconds = _MOST_CPU_SECONDS + _CPU_SECONDS_PER_MIB * len(data) / 2**20
        advice = "save a part of it, or save it as plain text"
        thread = threading.Thread(target=exchange, name="llamakv-extract", daemon=True)
        with suppress(psutil.NoSuchProcess):
            child, held = psutil.Process(process.pid), 0
            seconds_before = child.cpu_times().user
            thread.start()
            while thread.is_alive():
                thread.join(_POLL_SECONDS)
                held = child.memory_info().rss
                if held > most_bytes:
                    raise LlamaKVError(f"{source} takes over {most_bytes >> 20:,} MiB of memory to read; {advice}")
                if child.cpu_times().user - seconds_before > most_seconds:
                    raise LlamaKVError(f"{source} takes over {most_seconds:,.0f} seconds to read; {advice}")
            if held > _MOST_IDLE_BYTES:
                self.stop()
        if not (lines and lines[0].endswith(b"\n")):
            raise LlamaKVError(f"{source} crashed its reader, which may have run out of memory; {advice}")
        return lines[0]

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            command = [sys.executable, "-c", _CHILD_PROGRAM, *map(str, sys.path)]
            # The libraries log each flaw that they work around.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        return self._process


extract = _Extractor().extract
