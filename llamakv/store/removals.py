"""The file through which a removal reaches the other processes that use a directory.

They hold copies of its entries in RAM and in their contexts, and would otherwise write removed text back.
"""

import os
import secrets
from typing import NamedTuple

from llamakv.store.layout import CacheLayout

_LINE = "{:16} {:12} {:12} {:12}\n"


class Removals(NamedTuple):
    directory: str = ""
    """A random id. It is empty while there is no file, and changes if the directory is deleted and made again."""
    total: int = 0
    purges: int = 0
    """How many of them were meant for everything that anyone has computed so far, as a full `clear` is."""
    forgets: int = 0
    """How many of those were of a text, which an open chat may hold too."""


def read_removals(layout: CacheLayout) -> Removals | None:
    """Returns what the file says, or None if it cannot be read just now. A damaged file counts as a missing one."""
    try:
        with open(layout.removals, "rb", buffering=0) as file:
            directory, total, purges, forgets = file.read(64).decode("ascii").split()
        return Removals(directory, int(total), int(purges), int(forgets))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return Removals()
    except OSError:
        return None


def add_removals(layout: CacheLayout, total: int = 0, purges: int = 0, forgets: int = 0) -> None:
    """Adds to the counts, and makes the file if it is missing. The caller holds the directory's lock."""
    known = read_removals(layout) or Removals()
    if known.directory and not total:
        return
    counts = (known.total + total, known.purges + purges, known.forgets + forgets)
    line = _LINE.format(known.directory or secrets.token_hex(8), *counts)
    # It is written in place, at a fixed length, since a removal must work on a full disk too.
    with open(os.open(layout.removals, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
        file.write(line.encode())
        file.truncate()
