"""A job's input as records, whatever kind of file it is."""

import gzip
import logging
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import InputRecord, RowTemplate, fold
from llamakv.jobs.formats import (
    TEXT_COLUMN,
    TYPED_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    detect_format,
    json_records,
    text_records,
)
from llamakv.jobs.lines import Lines
from llamakv.jobs.table import find_header, table_records
from llamakv.jobs.typed_files import ExcelSource, ParquetSource
from llamakv.text import printable, read_text

_BY_SIGNATURE = {b"PAR1": "parquet", b"PK\x03\x04": "excel", b"\xd0\xcf\x11\xe0": "excel"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".gz", *TYPED_SUFFIXES)
_GZIP_SIGNATURE = b"\x1f\x8b"
_log = logging.getLogger("llamakv")


class Source(Protocol):
    name: str
    format: str

    def records(self) -> Iterator[InputRecord]:
        """From the top, each time."""


class TextSource:
    def __init__(
        self,
        lines: Lines,
        template: RowTemplate | None,
        file_format: str | None = None,
        *,
        is_first_edition: bool = False,
    ) -> None:
        self.name = lines.name
        self.format = file_format or detect_format(lines, template, is_strict=not is_first_edition)
        self._lines = lines
        self._template = template
        self._is_first_edition = is_first_edition
        self._has_been_read = False
        if self.format == "csv":
            self._needed = template.names if template else ["prompt"]
            self._header = find_header(lines, self._needed)
            if self._header.widest_above:
                _log.warning("%s: the header is on line %d; skipping what is above", self.name, self._header.first_line)

    def records(self) -> Iterator[InputRecord]:
        warns, self._has_been_read = not self._has_been_read, True
        if self.format == "csv":
            return table_records(
                self._lines, self._header, self._needed, is_exact=not self._is_first_edition, warns=warns
            )
        return text_records(self._lines) if self.format == "text" else json_records(self._lines)


class FilesSource:
    format = "files"

    def __init__(self, paths: Sequence[Path], encoding: str | None) -> None:
        self.name = str(paths[0]) if len(paths) == 1 else "the input"
        self._encoding = encoding
        self.files: dict[Path, str] = {}
        for path in paths:
            if not path.exists():
                raise LlamaKVError(f"cannot read {path}: there is no such file or folder")
            found = sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]
            for file in found:
                name = file.relative_to(path) if path.is_dir() else file
                if not (path.is_dir() and any(part.startswith(".") for part in name.parts)):
                    self.files[file] = (name if len(paths) == 1 else file).as_posix()

    def records(self) -> Iterator[InputRecord]:
        for number, (file, name) in enumerate(self.files.items(), start=1):
            columns: dict[str, Any] = {"name": name, TEXT_COLUMN: ""}
            try:
                yield InputRecord(number, columns | {TEXT_COLUMN: read_text(file, self._encoding).strip()})
            except LlamaKVError as error:
                yield InputRecord(number, columns, str(error))


@contextmanager
def open_source(
    paths: Sequence[Path],
    template: RowTemplate | None,
    file_format: str | None = None,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    is_first_edition: bool = False,
) -> Iterator[Source]:
    """With no paths, standard input."""
    if file_format == "files" or len(paths) > 1 or (paths and (paths[0].is_dir() or _suffix(paths[0]) == ".pdf")):
        if file_format not in (None, "files") or not paths:
            raise LlamaKVError(
                "a folder, a PDF or several files give one row for each file; give files, and no other --format"
            )
        source = FilesSource(paths, encoding)
        if tables := [path for path in source.files if _suffix(path) in _TABLE_SUFFIXES and not file_format]:
            _log.warning(
                "%s is one row, as each of several files is; run tables one at a time", printable(str(tables[0]))
            )
        yield source
        return
    with ExitStack() as stack:
        name = str(paths[0]) if paths else "standard input"
        file = _seekable(paths[0] if paths else None, name, stack)
        if paths and not file_format and _suffix(paths[0]) in UNSUPPORTED_SUFFIXES:
            raise LlamaKVError(f"cannot read {_suffix(paths[0])} files; unpack {name}, or save it as Parquet or CSV")
        file_format = file_format or _BY_SIGNATURE.get(_start_of(file))
        if sheet is not None and file_format != "excel":
            raise LlamaKVError(f"{name} is no workbook; leave out --sheet")
        if file_format == "parquet":
            yield ParquetSource(file, name)
        elif file_format == "excel":
            yield ExcelSource(file, name, template.names if template else ["prompt"], sheet)
        else:
            yield TextSource(Lines(file, name, encoding), template, file_format, is_first_edition=is_first_edition)


def _suffix(path: Path) -> str:
    return fold(path.suffix)


def _start_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(4)


def _seekable(path: Path | None, name: str, stack: ExitStack) -> IO[bytes]:
    """The input is read more than once, so a pipe or compressed data goes to a temporary file."""

    def copied(stream: Any) -> IO[bytes]:
        shutil.copyfileobj(stream, copy := stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        return copy

    try:
        file: IO[bytes] = sys.stdin.buffer if path is None else stack.enter_context(path.open("rb"))
        file = file if path and path.is_file() else copied(file)
        if _start_of(file).startswith(_GZIP_SIGNATURE):
            file.seek(0)
            file = copied(gzip.GzipFile(fileobj=file))
    except (OSError, EOFError, zlib.error) as error:
        raise LlamaKVError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
    return file
