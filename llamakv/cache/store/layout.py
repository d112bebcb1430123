"""The paths in a cache directory, and its small files: the format, the budgets and the count of removals.

docs/format.md describes them.
"""

import json
import os
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from llamakv.cache.store.entry import BLOCK_BYTES, rounded_up
from llamakv.cache.store.faults import DamagedError, FaultLog, NewerFormatError
from llamakv.files import absolute_path, atomic_writer, make_private_dir

FORMAT_VERSION = 1
_FORMAT_LINE = re.compile(rb"llamakv cache format (\d{1,9})\n")

JsonDocument = dict[str, Any]

DEFAULT_RAM_BYTES = 2**30
DEFAULT_DISK_BYTES = 20 * 10**9

_REMOVALS_LINE = "{:16} {:12} {:12} {:12}\n"


class CacheLayout:
    """The paths of one cache directory, and what can be learned from listing its folders."""

    def __init__(self, root: Path) -> None:
        self.root = absolute_path(root)
        self.format_file = self.root / "llamakv-format"
        # Sweeping stays inside this folder, so a directory that also holds other files loses none of them.
        self.home = self.root / "store-v1"
        self.entries = self.home / "entries"
        self.pins = self.home / "pins"
        self.settings = self.home / "settings.json"
        self.index = self.home / "cache.db"
        self.lock = self.home / "lock"
        self.unfinished = self.home / "unfinished"
        self.removals = self.home / "removals"
        self._entry_prefix = f"{self.entries}{os.sep}"

    def entry(self, key: str) -> str:
        """Return the path of an entry's file. It is a string, since a `Path` is slow to make for each lookup."""
        return self._entry_prefix + key

    def kinds(self) -> list[str]:
        """Return the kinds of entry that have a folder."""
        return list_names(self.entries)

    def stored_keys(self, kind: str | None = None) -> Iterator[str]:
        """Yield `KIND/NAME` for every file of one kind or of all, whether or not that is a valid key."""
        folders = self.kinds() if kind is None else [kind]
        for folder in folders:
            for name in list_names(self.entries / folder):
                yield f"{folder}/{name}"

    def stated_format(self) -> int | None:
        """Return the directory's format version, or None if it states none. Raise NewerFormatError if it is too new."""
        try:
            with open(self.format_file, "rb") as file:
                found = _FORMAT_LINE.match(file.read(64))
        except OSError:
            return None
        if found and int(found[1]) > FORMAT_VERSION:
            raise NewerFormatError(
                f"{self.root} is in cache format {int(found[1])} and this llamakv reads format {FORMAT_VERSION}, "
                "so it is left untouched; upgrade llamakv or use another cache directory"
            )
        return int(found[1]) if found else None

    def create(self, faults: FaultLog) -> None:
        """Create whatever is missing. The format file comes first, so that `home` without it means damage."""
        existed = self.home.is_dir()
        if self.stated_format() != FORMAT_VERSION:
            if existed:
                faults.damage(self.format_file, "it states no format")
            make_private_dir(self.root)
            with atomic_writer(self.format_file, durable=False) as file:
                file.write(b"llamakv cache format %d\n" % FORMAT_VERSION)
        make_private_dir(self.home)
        for path in self.misshapen():
            faults.damage(path, "a file and a folder are mixed up")
            delete_path(path)

    def misshapen(self) -> list[Path]:
        """Return the paths that are folders where files belong, or files where folders belong."""
        files = (self.index, self.lock, self.settings, self.unfinished, self.removals)
        folders = (self.entries, self.pins)
        return [path for path in files if path.is_dir()] + [path for path in folders if path.is_file()]

    def folder_times(self) -> dict[str, int]:
        """Return the modification time of each kind's folder, which changes whenever an entry comes or goes."""
        return {kind: os.stat(self.entries / kind).st_mtime_ns for kind in self.kinds()}

    def bytes_by_kind(self, kinds: Sequence[str] = ()) -> Counter[str]:
        """Return the total size of the entry files of each of `kinds`, or else of every kind. No file is opened."""
        sizes = Counter[str]()
        for kind in kinds or self.kinds():
            for key in self.stored_keys(kind):
                with suppress(OSError):
                    sizes[kind] += os.stat(self.entry(key)).st_size
        return sizes

    def overhead_bytes(self) -> int:
        """Return the disk space that everything but the entries takes."""
        paths = [self.root, self.home, self.entries, self.pins]
        paths += [self.format_file, self.settings, self.index, self.removals]
        paths += [self.entries / kind for kind in self.kinds()]
        paths += [self.pins / name for name in list_names(self.pins)]
        total = 0
        for path in paths:
            with suppress(OSError):
                total += rounded_up(os.stat(path).st_size, BLOCK_BYTES)
        return total


class Budgets(NamedTuple):
    """The most bytes that each tier may take. The RAM budget holds for each process."""

    ram_bytes: int = DEFAULT_RAM_BYTES
    disk_bytes: int = DEFAULT_DISK_BYTES

    @classmethod
    def from_settings(cls, settings: JsonDocument) -> "Budgets":
        """Return the budgets in a settings document, with the default for any that is missing or invalid."""
        return cls(**{name: size for name in cls._fields if isinstance(size := settings.get(name), int) and size >= 0})


def read_budgets(layout: CacheLayout) -> Budgets:
    return Budgets.from_settings(read_settings(layout))


def read_settings(layout: CacheLayout) -> JsonDocument:
    """Return the directory's settings. An unreadable file counts as empty here, and the next write repairs it."""
    with suppress(OSError, DamagedError):
        return read_document(layout.settings) or {}
    return {}


class Removals(NamedTuple):
    """The counts of the deletions that users have asked for, through which those reach other processes.

    Other processes hold copies of entries in RAM and in their contexts, and would otherwise write removed text back.
    """

    directory: str = ""
    """A random id. It is empty while there is no file, and changes if the directory is deleted and made again."""
    total: int = 0
    """A number that grows with every removal."""
    purges: int = 0
    """How many removals were meant for everything that anyone has computed so far, as a full `clear` is."""
    forgets: int = 0
    """How many of the purges were of a text, which an open chat may hold too."""


def read_removals(layout: CacheLayout) -> Removals | None:
    """Return the directory's counts, or None if they cannot be read just now. A damaged file counts as missing."""
    try:
        with open(layout.removals, "rb", buffering=0) as file:
            directory, total, purges, forgets = file.read(64).decode("ascii").split()
        return Removals(directory, int(total), int(purges), int(forgets))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return Removals()
    except OSError:
        return None


def add_removals(layout: CacheLayout, total: int = 0, purges: int = 0, forgets: int = 0) -> None:
    """Add to the counts, and create the file if it is missing. The caller holds the directory's lock."""
    known = read_removals(layout) or Removals()
    if known.directory and not total:
        return
    counts = (known.total + total, known.purges + purges, known.forgets + forgets)
    line = _REMOVALS_LINE.format(known.directory or secrets.token_hex(8), *counts)
    # It is written in place, at a fixed length, since a removal must work on a full disk too.
    with open(os.open(layout.removals, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
        file.write(line.encode())
        file.truncate()


def read_document(path: Path) -> JsonDocument | None:
    """Return the document in a file, or None if there is no file. Raise DamagedError if it is damaged."""
    try:
        return decode_document(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_document(path: Path, document: JsonDocument) -> None:
    """Replace a document's file atomically, and sync it."""
    make_private_dir(path.parent)
    with atomic_writer(path) as file:
        file.write(encode_document(document))


def encode_document(document: JsonDocument) -> bytes:
    """Return a JSON document as bytes, with a checksum."""
    return json.dumps({"checksum": _checksum(document), "content": document}, indent=1).encode()


def decode_document(data: bytes) -> JsonDocument:
    """Return the document that `encode_document` encoded, or raise DamagedError."""
    try:
        stored = json.loads(data)
        content = stored["content"]
        if isinstance(content, dict) and stored["checksum"] == _checksum(content):
            return content
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError("it is not a document of llamakv") from error
    raise DamagedError("it fails its checksum")


def _checksum(document: JsonDocument) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(document, sort_keys=True).encode())


def delete_path(path: str | Path) -> None:
    """Delete a file or a folder, and ignore a failure.

    A later sweep meets a file that stays, as a mapped one does on Windows.
    """
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            os.unlink(path)


def list_names(folder: Path) -> list[str]:
    """Return the names in a folder, or none if there is no such folder."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
