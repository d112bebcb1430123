"""Keeps what was typed at the chat's prompt, for the Up key, and removes it again with its conversation or turn.

In the file, each input is a comment line and then its own lines, each after a plus sign, as prompt_toolkit writes them.
The comment has the time, and then the id of the conversation.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from llamakv.files import TEMPORARY_SUFFIX, atomic_writer, default_data_dir, make_private_dir

_INPUT = re.compile(r"(?:^#([^\n]*)\n)?((?:^\+[^\n]*\n?)+)", re.MULTILINE)
_AROUND_A_MESSAGE = re.compile(r'\s*(?:/system\s+)?("""|)(.*)\1\s*', re.DOTALL | re.IGNORECASE)
_BEFORE_ID = " in "
_LOCK_WAIT_SECONDS = 5


class HistoryEntry(NamedTuple):
    """One input, which is a message or a command, and the comment line before it."""

    comment: str
    text: str

    @property
    def conversation(self) -> str:
        """The id of the conversation that the input was typed in. It is empty if none was recorded."""
        return self.comment.partition(_BEFORE_ID)[2]

    @property
    def message(self) -> str:
        """The message or the system prompt that the input gave, without `/system` and triple quotes."""
        found = _AROUND_A_MESSAGE.fullmatch(self.text)
        return (found[2] if found else self.text).strip()

    def encode(self) -> bytes:
        lines = "".join(f"+{line}\n" for line in self.text.split("\n"))
        return f"\n#{self.comment}\n{lines}".encode(errors="replace")


class InputHistory:
    """The history file in the user's data directory, which all terminals share."""

    def __init__(self) -> None:
        self.path: Path = default_data_dir() / "history"

    def read(self) -> list[HistoryEntry]:
        """Return the inputs, the oldest first."""
        try:
            content = self.path.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return []
        found = _INPUT.findall(content)
        return [HistoryEntry(comment, lines[1:].removesuffix("\n").replace("\n+", "\n")) for comment, lines in found]

    def add(self, text: str, conversation: str) -> None:
        """Append an input that was typed in the conversation with this id."""
        with self._locked(), open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            file.write(HistoryEntry(f" {datetime.now()}{_BEFORE_ID}{conversation}", text).encode())

    def remove(
        self, is_meant: Callable[[HistoryEntry], bool], *, most: int | None = None, dry_run: bool = False
    ) -> int:
        """Remove the inputs for which `is_meant` is true, or the latest `most` of them. Return how many those are."""
        if not self.path.is_file():
            return 0
        with self._locked():
            inputs = self.read()
            latest_first = [index for index in reversed(range(len(inputs))) if is_meant(inputs[index])]
            meant = set(latest_first[:most])
            if dry_run:
                return len(meant)
            # A killed writer's temporary copy would keep the text.
            for leftover in self.path.parent.glob(f".{self.path.name}.*{TEMPORARY_SUFFIX}"):
                leftover.unlink()
            if meant:
                with atomic_writer(self.path) as file:
                    file.writelines(each.encode() for index, each in enumerate(inputs) if index not in meant)
        return len(meant)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        make_private_dir(self.path.parent)
        with FileLock(self.path.with_name(".history.lock"), timeout=_LOCK_WAIT_SECONDS, mode=0o600):
            yield
