"""A job's input as rows, each with its request or the reason it has none."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import InputRecord, RowTemplate, column_of, fold, json_digest, listed, missing_column
from llamakv.jobs.sources import RecordSource
from llamakv.jobs.spec import (
    ARGUMENTS,
    JobSpec,
    RequestFields,
    field_name,
    is_openai_row,
    media_digest,
)
from llamakv.jobs.text_input import TEXT_COLUMN

MAX_COLUMNS = 16_000
_ONLY_TEXT = RowTemplate(f"{{{TEXT_COLUMN}}}")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    index: int
    line: int
    columns: dict[str, Any]
    request: RequestFields
    problem: str | None = None
    is_openai: bool = False

    @cached_property
    def digest(self) -> bytes:
        """A hash of the columns, and after it one of the image files, if the request names any."""
        return json_digest(self.columns) + media_digest(self.request.get("messages"))

    def has_digest(self, saved: bytes) -> bool:
        """Say whether this is the row that was saved. Some saved rows have no hash of their images."""
        return self.digest.startswith(saved)


class JobInput:
    """Reads the whole file once when made, so that a fault of the file as a whole stops a job before it starts."""

    def __init__(self, source: RecordSource, spec: JobSpec) -> None:
        self.name = source.name
        self.spec = spec
        self.source = source
        self.format = source.format
        self.count = 0
        self.columns: dict[str, None] = {}
        self.adapters: set[str] = set()
        self.has_labels = False
        """Some row brings its own."""
        self._openai_count = 0
        self.digest = self._survey()
        self._check_columns()

    def __iter__(self) -> Iterator[Row]:
        # A nameless database spills to a temporary file, which keeps memory flat however many ids there are.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for index, record in enumerate(self.source.records()):
                is_openai = self._is_openai(record.columns) if record.columns else self._openai_count > 0
                request, problem = {}, record.problem
                if problem is None:
                    try:
                        self._claim_id(record, ids)
                        request = self._request(record.columns, is_openai)
                    except ValueError as error:  # LlamaKVError, or a path that the system rejects.
                        problem = str(error)
                yield Row(index, record.line, record.columns, request, problem, is_openai)

    def is_field_column(self, name: str) -> bool:
        """Say whether a column is a row's system prompt, or a request field of a table's row."""
        return fold(name) == "system" or (not self._has_arguments() and field_name(name) in ARGUMENTS)

    def _has_arguments(self) -> bool:
        return self.format == "jsonl" and self.spec.template is None

    def _is_openai(self, columns: dict[str, Any]) -> bool:
        return self._has_arguments() and is_openai_row(columns)

    def _request(self, columns: dict[str, Any], is_openai: bool) -> RequestFields:
        if self.spec.template:
            return self.spec.from_text(self.spec.template.render(columns))
        if self.format in ("text", "files"):
            return self.spec.from_text(_ONLY_TEXT.render(columns))
        if is_openai:
            return self.spec.from_openai(columns)
        return self.spec.from_simple(columns, is_json=self._has_arguments())

    def _claim_id(self, record: InputRecord, ids: sqlite3.Connection) -> None:
        # In records for a template, "id" is the user's data and may well repeat.
        key = "id" if self.spec.template is None and "custom_id" not in record.columns else "custom_id"
        value = record.columns.get(key)
        if value is None or value == "":
            return
        if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (json_digest(value), record.line)).rowcount:
            (first,) = ids.execute("SELECT line FROM ids WHERE digest = ?", (json_digest(value),)).fetchone()
            raise LlamaKVError(f"the {key} {value!r} is already used on line {first}; make it unique")

    def _survey(self) -> str:
        digest = xxhash.xxh3_128()
        for record in self.source.records():
            self.count += 1
            digest.update(json_digest(record.columns))
            is_openai = self._is_openai(record.columns)
            self._openai_count += is_openai
            self.columns |= dict.fromkeys(["custom_id"] if is_openai else record.columns)
            if len(self.columns) > MAX_COLUMNS:
                raise LlamaKVError(f"{self.name} has over {MAX_COLUMNS:,} different columns; nest or drop some")
            arguments = record.columns.get("body") if is_openai else record.columns
            if self._has_arguments() and isinstance(arguments, dict):
                if isinstance(arguments.get("labels"), list) and "labels" not in self.spec.data_keys:
                    self.has_labels = True
                if isinstance(arguments.get("adapters"), dict):
                    self.adapters.update(arguments["adapters"])
        return digest.hexdigest()

    def _check_columns(self) -> None:
        if not self.count:
            raise LlamaKVError(f"{self.name} has no rows; add some, or name another file with -i")
        if not self.columns:
            return
        # In JSONL a request field is expected. In a table it may be a surprise.
        applied = [name for name in self.columns if self.is_field_column(name)]
        if applied and self.spec.template is None and not self._openai_count:
            _log.warning(
                "%s: each row's request takes its %s; to keep that as data only, rename it or use --template",
                self.name,
                listed(applied),
            )
        if self.format == "parquet" and not self.spec.template and "prompt" not in map(fold, self.columns):
            raise missing_column("prompt", self.columns, self.name)
        if self.spec.template:
            for name in self.spec.template.names:
                if not column_of(fold(name), set(map(fold, self.columns))):
                    raise missing_column(name, self.columns, self.name)
        elif (
            self._has_arguments() and not self._openai_count and not {"prompt", "messages"} & {*map(fold, self.columns)}
        ):
            raise LlamaKVError(
                f"no row of {self.name} has 'prompt' or 'messages'; give a --template that uses its columns: "
                + listed(self.columns)
            )
