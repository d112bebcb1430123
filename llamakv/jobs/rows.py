"""Turns the records of a job's input into rows, each with its request or the reason why it has none."""

import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import xxhash

from llamakv.cache.fingerprint import hash_files
from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import (
    MAX_COLUMNS,
    absent_names,
    fold,
    json_bytes,
    json_digest,
    listed,
    missing_column,
)
from llamakv.jobs.sources import RecordSource
from llamakv.jobs.spec import ARGUMENTS, JobSpec, RequestFields, field_name, is_openai_row

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    """One row of a job, with its requests or else the `problem` that fails it.

    `index` counts rows from 0, and `line` is the place that messages give.
    """

    index: int
    line: int
    columns: dict[str, Any]
    requests: dict[str, RequestFields]
    """The request for each question, by its name. An empty row has none, and no problem either."""
    problem: str | None = None
    is_openai: bool = False
    """Whether the row is in OpenAI's batch format, and so gets its answer in that shape."""

    @property
    def request(self) -> RequestFields:
        """The request of a row in a job without questions."""
        return self.requests.get("", {})

    @property
    def size(self) -> int:
        """The bytes of its columns as JSON, which is about the memory that they take."""
        return self._size_and_hash[0]

    @cached_property
    def digest(self) -> bytes:
        """A hash of the columns, followed by one of the image files if the request names any."""
        first = next(iter(self.requests.values()), {})
        return self._size_and_hash[1] + media_digest(first.get("messages"))

    @cached_property
    def _size_and_hash(self) -> tuple[int, bytes]:
        """The hash is that of `json_digest`. Large cells take long to encode, so one encoding gives both."""
        encoded = json_bytes(self.columns)
        return len(encoded), xxhash.xxh3_128_digest(encoded)

    def has_digest(self, saved: bytes) -> bool:
        """Return whether this is the row that was saved. If `saved` has no hash of images, only the columns count."""
        return self.digest.startswith(saved)


def make_row(
    index: int,
    line: int,
    columns: dict[str, Any],
    requests_of: Callable[[dict[str, Any]], dict[str, RequestFields]],
    *,
    is_openai: bool = False,
) -> Row:
    """Return the row with the requests that `requests_of` makes of its columns, or with the reason why that raises."""
    try:
        return Row(index, line, columns, requests_of(columns), is_openai=is_openai)
    except ValueError as error:  # This is a LlamaKVError, or a path that the system rejects.
        return Row(index, line, columns, {}, str(error), is_openai)


class JobInput:
    """The rows of an input under a job's spec. They can be iterated any number of times.

    The constructor reads the whole input once, so that a fault of the file as a whole stops a job before it starts.
    """

    def __init__(self, source: RecordSource, spec: JobSpec) -> None:
        self.source = source
        self.name = source.name
        self.format = source.format
        self.spec = spec
        self.count = 0
        self.columns: dict[str, None] = {}
        """The columns of all rows, in the order in which they first appear."""
        self.adapters: set[str] = set()
        """The paths of the LoRA adapters that rows name."""
        self.has_labels = False
        """Whether any row brings labels of its own."""
        self._has_openai_rows = False
        self._are_json_requests = source.format == "jsonl" and spec.template is None
        self.digest = self._survey()
        self._check_columns()

    def __iter__(self) -> Iterator[Row]:
        # A nameless database spills to a temporary file, which keeps memory flat however many ids there are.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for index, (line, columns, problem) in enumerate(self.source.records()):
                # A row that could not be read gets its error in the shape of the other rows.
                is_openai = self._is_openai(columns) if columns else self._has_openai_rows
                if problem is None:
                    yield make_row(index, line, columns, partial(self._requests, line, ids), is_openai=is_openai)
                else:
                    yield Row(index, line, columns, {}, problem, is_openai)

    def is_field_column(self, name: str) -> bool:
        """Return whether a column is a row's system prompt, or a request field of a table's row."""
        return fold(name) == "system" or (not self._are_json_requests and field_name(name) in ARGUMENTS)

    def _is_openai(self, columns: dict[str, Any]) -> bool:
        return self._are_json_requests and is_openai_row(columns)

    def _requests(self, line: int, ids: sqlite3.Connection, columns: dict[str, Any]) -> dict[str, RequestFields]:
        self._claim_id(line, columns, ids)
        if self.spec.template or self.format in ("text", "files"):
            return self.spec.from_template(columns)
        if self._is_openai(columns):
            return {"": self.spec.from_openai(columns)}
        return {"": self.spec.from_simple(columns, is_json=self._are_json_requests)}

    def _claim_id(self, line: int, columns: dict[str, Any], ids: sqlite3.Connection) -> None:
        """Note the row's id in `ids`, and raise if an earlier row has the same."""
        # In records for a template, "id" is the user's data and may well repeat.
        key = "id" if self.spec.template is None and "custom_id" not in columns else "custom_id"
        value = columns.get(key)
        if value is None or value == "":
            return
        if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (json_digest(value), line)).rowcount:
            (first,) = ids.execute("SELECT line FROM ids WHERE digest = ?", (json_digest(value),)).fetchone()
            raise LlamaKVError(f"the {key} {value!r} is already used on line {first}; make it unique")

    def _survey(self) -> str:
        """Count the records, note their columns, labels and adapters, and return one hash of them all."""
        digest = xxhash.xxh3_128()
        for record in self.source.records():
            self.count += 1
            digest.update(json_digest(record.columns))
            fields: Any = record.columns
            if self._is_openai(record.columns):
                self._has_openai_rows = True
                self.columns["custom_id"] = None
                fields = record.columns.get("body")
            else:
                self.columns |= dict.fromkeys(record.columns)
            if len(self.columns) > MAX_COLUMNS:
                raise LlamaKVError(f"{self.name} has over {MAX_COLUMNS:,} different columns; nest or drop some")
            if self._are_json_requests and isinstance(fields, dict):
                if isinstance(fields.get("labels"), list) and "labels" not in self.spec.data_keys:
                    self.has_labels = True
                if isinstance(fields.get("adapters"), dict):
                    self.adapters.update(fields["adapters"])
        return digest.hexdigest()

    def _check_columns(self) -> None:
        """Raise if no row could make a request, and warn of columns that will act as request fields."""
        if not self.count:
            raise LlamaKVError(f"{self.name} has no rows; add some, or name another file with -i")
        if self.has_labels and self.spec.is_calibrated:
            raise LlamaKVError(f"rows of {self.name} bring their own labels, and --calibrate needs one set for all")
        if not self.columns or self._has_openai_rows:
            return
        if self.spec.template:
            if absent := absent_names(self.spec.column_names, self.columns):
                raise missing_column(absent[0], self.columns, self.name)
            return
        # In JSONL a request field is expected. In a table it may be a surprise.
        if applied := [name for name in self.columns if self.is_field_column(name)]:
            note = "%s: each row's request takes its %s; to keep that as data only, rename it or use --template"
            _log.warning(note, self.name, listed(applied))
        folded = set(map(fold, self.columns))
        if self.format == "parquet" and "prompt" not in folded:
            raise missing_column("prompt", self.columns, self.name)
        if self._are_json_requests and not folded & {"prompt", "messages"}:
            fix = f"give a --template that uses its columns: {listed(self.columns)}"
            raise LlamaKVError(f"no row of {self.name} has 'prompt' or 'messages'; {fix}")


def media_digest(messages: Any) -> bytes:
    """Hash the files that the messages name, which can change while the row does not. No files give empty bytes."""
    try:
        digests = [_file_digest(path) for path in _media_files(messages)]
    except ValueError:  # The engine fails a row whose URL is malformed.
        return b""
    return xxhash.xxh3_128_digest(b"".join(digests)) if digests else b""


def _media_files(messages: Any) -> Iterator[Path]:
    """Yield the path of each image's `file:` URL. The messages are not checked yet, so they may have any shape."""
    for message in _mappings_in(messages):
        for part in _mappings_in(message.get("content")):
            image = part.get("image_url")
            url = image.get("url") if isinstance(image, Mapping) else image
            if isinstance(url, str) and url[:5].lower() == "file:":
                yield Path(url2pathname(urlsplit(url).path))


def _mappings_in(value: Any) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list) else []


def _file_digest(path: Path) -> bytes:
    """Hash a regular file. Any other counts as empty, since reading a pipe would take its content from the engine."""
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return bytes.fromhex(hash_files(path) if is_readable else hash_files())
