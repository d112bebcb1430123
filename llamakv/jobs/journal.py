"""A job's resume file: a SQLite database of its description and its finished rows, in whatever order they finished.

A job's output is only ever a copy of the journal's first rows, so a kill at any moment loses nothing that had finished.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from llamakv.errors import LlamaKVError

FORMAT_VERSION = 1
ANSWER_RULES = 2
"""A release raises this when it finds that earlier ones answered some rows wrongly. `migration` then finds the rows."""
DIGEST_BYTES = 16
"""The size of the hash of a row's columns. A row that names image files has a second hash after it."""
_APPLICATION_ID = int.from_bytes(b"lkvj", "big")
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE job (id INTEGER PRIMARY KEY, description TEXT NOT NULL);
CREATE TABLE rows (position INTEGER PRIMARY KEY, outcome INTEGER NOT NULL, digest BLOB NOT NULL, text BLOB NOT NULL);
COMMIT;
"""


class Outcome(IntEnum):
    """How a row ended, from best to worst. The numbers are stored."""

    EMPTY = -1
    """The row had nothing to ask about, and was passed through."""
    ANSWERED = 0
    CUT_OFF = 1
    FAILED = 2


class SavedRow(NamedTuple):
    """A finished row: its `Outcome`, the `Row.digest` of its input, and its bytes for the output."""

    outcome: int
    digest: bytes
    text: bytes


@dataclass(frozen=True)
class JobDescription:
    """What a job's rows were answered under, for a later run to compare. It is stored as JSON under these names."""

    fixed: dict[str, Any]
    """The settings that must not change, each under the name that an error gives it. None means that one is unset."""
    max_tokens: int | None
    context: int
    """The context's size. 0 stands for the largest there is."""
    date: str | None = None
    """The day that the chat template takes for today. None means that it was not recorded."""
    modelfile: str | None = None
    """A hash of what an Ollama model's Modelfile adds to requests. None means that none was recorded."""
    unrecorded: list[str] = field(default_factory=list)
    """The names of settings that are missing from `fixed` because their values are unknown. Any value passes."""
    rules: int = ANSWER_RULES

    # Only a job that reads and writes files sets the rest.
    files: dict[str, str] = field(default_factory=dict)
    """The hashes of adapters and projectors, by path. A later run may use others, but none of these may change."""
    input: str | None = None
    """A hash of all the input's rows."""
    data_keys: list[str] = field(default_factory=list)
    """See `JobSpec.data_keys`."""
    detects_by_first_line: bool = False
    """See `InputSettings.detects_by_first_line`."""
    keeps_markup: bool = False
    """See `FilesSource.keeps_markup`."""
    reads_markup_as_lines: bool = False
    """See `InputSettings.reads_markup_as_lines`."""
    format: str = "jsonl"
    header: str = ""
    fields: dict[str, str] = field(default_factory=dict)
    """The names of the new columns, as in `AnswerColumns.names`."""
    parses_json: bool = True
    """See `OutputSettings.parses_json`."""
    is_assembled: bool = False
    """Whether the output is written whole when the job ends."""
    written: list[str] = field(default_factory=list)
    """The hashes of the assembled outputs that are the job's own, and which it may therefore replace."""


class Journal:
    """An open resume file. Each method that writes is one transaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def stored_description(self) -> dict[str, Any] | None:
        """Return the description as some release stored it, or None if no job began. `migration` upgrades it."""
        found = self._database.execute("SELECT description FROM job").fetchone()
        return dict(json.loads(found[0])) if found else None

    def describe(self, description: JobDescription, *, forget: Iterable[int] = ()) -> None:
        """Store the description, and in the same transaction delete the rows whose indexes are in `forget`."""
        with self._database:
            self._database.executemany("DELETE FROM rows WHERE position = ?", ((index,) for index in forget))
            self._database.execute("REPLACE INTO job VALUES (1, ?)", (json.dumps(asdict(description)),))

    def put(self, index: int, saved: SavedRow) -> None:
        with self._database:
            self._database.execute("REPLACE INTO rows VALUES (?, ?, ?, ?)", (index, *saved))

    def get(self, index: int) -> SavedRow | None:
        query = "SELECT outcome, digest, text FROM rows WHERE position = ?"
        found = self._database.execute(query, (index,)).fetchone()
        return SavedRow(*found) if found else None

    def consecutive_rows(self, index: int = 0) -> Iterator[SavedRow]:
        """Yield the saved rows from `index` up to the first one that is missing."""
        while saved := self.get(index):
            yield saved
            index += 1

    def outcomes(self) -> Iterator[tuple[int, int]]:
        """Yield the index and the outcome of every saved row. A row may be deleted once it has been yielded."""
        return self._database.execute("SELECT position, outcome FROM rows")

    def has_answers(self, start: int = 0) -> bool:
        """Return whether any row from the index `start` on was answered, even if the answer was cut off."""
        query = "SELECT 1 FROM rows WHERE outcome IN (?, ?) AND position >= ?"
        return self._database.execute(query, (Outcome.ANSWERED, Outcome.CUT_OFF, start)).fetchone() is not None

    def has_media(self) -> bool:
        """Return whether any saved row names an image file."""
        query = "SELECT 1 FROM rows WHERE length(digest) > ?"
        return self._database.execute(query, (DIGEST_BYTES,)).fetchone() is not None


@contextmanager
def open_journal(path: Path | None) -> Iterator[Journal]:
    """Open or create the journal at `path`, and lock it against other jobs. None gives a temporary one.

    The file is removed afterwards if no job began in it. SQLite's errors become `LlamaKVError`.
    """
    is_unused = False
    try:
        if path and not path.exists():
            path.touch(mode=0o600)
        with closing(sqlite3.connect(path or "", timeout=0.5)) as database:
            _prepare(database, path)
            journal = Journal(database)
            try:
                yield journal
            finally:
                is_unused = journal.stored_description() is None
    except sqlite3.Error as error:
        raise _explained(error, path) from error
    finally:
        if path and is_unused:
            path.unlink(missing_ok=True)


def _prepare(database: sqlite3.Connection, path: Path | None) -> None:
    """Take the lock, and create the tables of a new file. Raise if the file is another program's, or too new."""
    # Holding the lock also lets the write-ahead log work without shared memory, as on a network drive.
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    (application,) = database.execute("PRAGMA application_id").fetchone()
    (version,) = database.execute("PRAGMA user_version").fetchone()
    is_new = application == 0 and not database.execute("SELECT 1 FROM sqlite_master").fetchall()
    if not is_new and application != _APPLICATION_ID:
        raise LlamaKVError(f"{path} is not a llamakv resume file; move it away, or choose another output")
    if version > FORMAT_VERSION:
        raise LlamaKVError(f"{path} was written by a newer llamakv; upgrade, or choose another output")
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = NORMAL")
    database.executescript(_SCHEMA if is_new else "BEGIN EXCLUSIVE; COMMIT;")


def _explained(error: sqlite3.Error, path: Path | None) -> LlamaKVError:
    if "locked" in str(error):
        return LlamaKVError(f"another job is using {path}; wait for it, or choose another output")
    if "malformed" in str(error) or "not a database" in str(error):
        return LlamaKVError(f"{path} is damaged or not a llamakv resume file; move it away, or choose another output")
    return LlamaKVError(f"cannot save progress in {path or 'a temporary file'}: {error}; check space and permissions")
