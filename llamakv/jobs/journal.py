"""The finished rows of a job, in whatever order they finished.

The output is only ever a copy of the journal's first rows, so a kill at any moment loses nothing that had finished.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from llamakv.errors import LlamaKVError

FORMAT_VERSION = 1
DIGEST_BYTES = 16
"""Of the hash of a row's columns. A row that names image files has a second hash after it."""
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
    ANSWERED = 0
    CUT_OFF = 1
    FAILED = 2


class SavedRow(NamedTuple):
    outcome: int
    digest: bytes
    text: bytes


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def description(self) -> dict[str, Any] | None:
        found = self._database.execute("SELECT description FROM job").fetchone()
        return dict(json.loads(found[0])) if found else None

    def begin(
        self, description: dict[str, Any], *, drop_from: Outcome, limit: int | None, outdated: Iterable[int] = ()
    ) -> None:
        """Describe the job anew, and in the same step forget the rows that must run again.

        Those are the `outdated` ones, and any before `limit` that ended as `drop_from` or worse.
        """
        with self._database:
            self._database.executemany("DELETE FROM rows WHERE position = ?", ((index,) for index in outdated))
            self._database.execute("REPLACE INTO job VALUES (1, ?)", (json.dumps(description),))
            self._database.execute(
                "DELETE FROM rows WHERE outcome >= :outcome AND (:limit IS NULL OR position < :limit)",
                {"outcome": int(drop_from), "limit": limit},
            )

    def describe(self, description: dict[str, Any]) -> None:
        with self._database:
            self._database.execute("REPLACE INTO job VALUES (1, ?)", (json.dumps(description),))

    def put(self, index: int, entry: SavedRow) -> None:
        with self._database:
            self._database.execute("REPLACE INTO rows VALUES (?, ?, ?, ?)", (index, int(entry.outcome), *entry[1:]))

    def get(self, index: int) -> SavedRow | None:
        query = "SELECT outcome, digest, text FROM rows WHERE position = ?"
        found = self._database.execute(query, (index,)).fetchone()
        return SavedRow(*found) if found else None

    def run_from(self, index: int) -> Iterator[SavedRow]:
        """The entries from `index` up to the first gap."""
        while entry := self.get(index):
            yield entry
            index += 1

    def rows(self, *, better_than: Outcome) -> Iterator[tuple[int, SavedRow]]:
        """Yield each such row with its index."""
        query = "SELECT position, outcome, digest, text FROM rows WHERE outcome < ?"
        for index, *entry in self._database.execute(query, (int(better_than),)):
            yield index, SavedRow(*entry)

    def has_media(self) -> bool:
        """Say whether any saved row names an image file."""
        query = "SELECT 1 FROM rows WHERE length(digest) > ?"
        return self._database.execute(query, (DIGEST_BYTES,)).fetchone() is not None

    def count(self, *, better_than: Outcome, start: int = 0, stop: int | None = None) -> int:
        query = "SELECT count(*) FROM rows WHERE outcome < ? AND position >= ? AND position < ?"
        return int(self._database.execute(query, (int(better_than), start, stop or 2**62)).fetchone()[0])


@contextmanager
def open_journal(path: Path | None) -> Iterator[Journal]:
    """The journal at `path`, locked against other jobs, or a temporary one. It is removed if no job began."""
    unused = False
    try:
        if path and not path.exists():
            path.touch(mode=0o600)
        with closing(sqlite3.connect(path or "", timeout=0.5)) as database:
            _prepare(database, path)
            journal = Journal(database)
            try:
                yield journal
            finally:
                unused = journal.description() is None
    except sqlite3.Error as error:
        raise _explained(error, path) from error
    finally:
        if path and unused:
            path.unlink(missing_ok=True)


def _prepare(database: sqlite3.Connection, path: Path | None) -> None:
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
