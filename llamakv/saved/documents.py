"""The files and piped text that a conversation holds."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

DOCUMENT_SEPARATOR = "\n\n"
# A name such as /dev/stdin means something else in the next process.
_DESCRIPTOR = re.compile(r"/dev/stdin|/dev/fd/\d+|/proc/\w+/fd/\d+")


@dataclass(frozen=True)
class Document:
    """A file or piped text, which goes before a question and outlasts it in the context."""

    name: str | None
    text: str
    """As the model reads it, with a file's name around it."""
    changed_at: float = field(default=0.0, compare=False)
    """The file's modification time. In a conversation that was opened again, the time of its turn."""
    path: str | None = field(default=None, compare=False)
    """The absolute path at which the file can be read again, if there is one."""
    digest: str | None = field(default=None, compare=False)
    """A hash of the file's bytes when it was read."""


def message_text(documents: Sequence[Document], question: str) -> str:
    return DOCUMENT_SEPARATOR.join(filter(None, [*(document.text for document in documents), question]))


def can_be_read_again(path: Path) -> bool:
    return os.path.isfile(path) and not is_descriptor(str(path))


def is_descriptor(name: str) -> bool:
    return bool(_DESCRIPTOR.fullmatch(name))
