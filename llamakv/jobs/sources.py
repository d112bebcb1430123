"""The libraries of the `tables` extra.

A job's input as records, whatever kind of file it is.

Reading Parquet and Excel, whose cells have types.
"""

import gzip
import importlib
import json
import logging
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, Protocol

from llamakv.documents.folders import walk_files
from llamakv.documents.text import printable, read_text
from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import InputRecord, RowTemplate, cell_text, column_of, fold, listed, missing_column
from llamakv.jobs.csv_input import Quoting, check_header, find_header, table_records, unique_names
from llamakv.jobs.text_input import (
    HEADER_SEARCH_LINES,
    TEXT_COLUMN,
    TYPED_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    Lines,
    check_not_by_columns,
    detect_format,
    json_records,
    text_records,
)


def table_library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        fix = "in llamakv's checkout, run: pip install '.[tables]'"
        raise LlamaKVError(f"{purpose} needs {name.partition('.')[0]}, which is not installed; {fix}") from error


_BY_SIGNATURE = {b"PAR1": "parquet", b"PK\x03\x04": "excel", b"\xd0\xcf\x11\xe0": "excel"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".gz", *TYPED_SUFFIXES)
_GZIP_SIGNATURE = b"\x1f\x8b"
_log = logging.getLogger("llamakv")


class RecordSource(Protocol):
    name: str
    format: str

    def records(self) -> Iterator[InputRecord]:
        """From the top, each time."""


@dataclass(frozen=True)
class InputSettings:
    """How to read a job's input. None leaves a choice to what the file shows."""

    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    quoting: Quoting | None = None


class TextSource:
    def __init__(self, lines: Lines, template: RowTemplate | None, settings: InputSettings) -> None:
        self.name = lines.name
        self.format = settings.format or detect_format(lines, template)
        self._lines = lines
        if self.format == "csv":
            self._needed = template.names if template else ["prompt"]
            self._header = find_header(lines, self._needed, settings.quoting)
            if self._header.widest_above:
                _log.warning("%s: the header is on line %d; skipping what is above", self.name, self._header.first_line)
        if self.format == "jsonl" and template and not settings.format:
            check_not_by_columns(lines)

    def records(self) -> Iterator[InputRecord]:
        if self.format == "csv":
            return table_records(self._lines, self._header, self._needed)
        return text_records(self._lines) if self.format == "text" else json_records(self._lines)


class FilesSource:
    """One row for each file. Each is read once, into `copy`, so that later edits cannot change the job's rows."""

    format = "files"

    def __init__(self, name: str, files: Mapping[Path, str], encoding: str | None, copy: IO[bytes]) -> None:
        self.name = name
        self._copy = copy
        for number, (file, title) in enumerate(files.items(), start=1):
            try:
                text, problem = read_text(file, encoding).strip(), None
            except LlamaKVError as error:
                text, problem = "", str(error)
            copy.write(json.dumps([number, {"name": title, TEXT_COLUMN: text}, problem]).encode() + b"\n")
        copy.flush()

    def records(self) -> Iterator[InputRecord]:
        self._copy.seek(0)
        return (InputRecord(*json.loads(line)) for line in self._copy)


@contextmanager
def open_source(
    paths: Sequence[Path], template: RowTemplate | None, settings: InputSettings, output: Path | None = None
) -> Iterator[RecordSource]:
    """Open a copy of the input, so that every pass over it sees the same rows, whatever is saved in its place.

    With no paths it is standard input, which must not be the content of `output`.
    """
    file_format, encoding, sheet = settings.format, settings.encoding, settings.sheet
    with ExitStack() as stack:
        if file_format == "files" or len(paths) > 1 or (paths and (paths[0].is_dir() or _suffix(paths[0]) == ".pdf")):
            yield _open_files(paths, file_format, encoding, stack)
            return
        path = paths[0] if paths else None
        name = str(path or "standard input")
        if path and not file_format and _suffix(path) in UNSUPPORTED_SUFFIXES:
            raise LlamaKVError(f"cannot read {_suffix(path)} files; unpack {name}, or save it as Parquet or CSV")
        file = _copy_of_input(path, name, stack)
        if path is None and output and _has_same_bytes(file, output):
            raise LlamaKVError(f"{output} is also read by this job, as its standard input; choose another output")
        if _start_of(file).startswith(_GZIP_SIGNATURE):
            file.seek(0)
            file = _copied(gzip.GzipFile(fileobj=file), name, stack)
        file_format = file_format or _BY_SIGNATURE.get(_start_of(file))
        if sheet is not None and file_format != "excel":
            raise LlamaKVError(f"{name} is no workbook; leave out --sheet")
        if file_format == "parquet":
            yield ParquetSource(file, name)
        elif file_format == "excel":
            yield ExcelSource(file, name, template.names if template else ["prompt"], sheet)
        else:
            lines = Lines(file, name, encoding)
            yield TextSource(lines, template, settings)


def _open_files(paths: Sequence[Path], file_format: str | None, encoding: str | None, stack: ExitStack) -> FilesSource:
    if file_format not in (None, "files") or not paths:
        raise LlamaKVError(
            "a folder, a PDF or several files give one row for each file; give files, and no other --format"
        )
    files: dict[Path, str] = {}
    for path in paths:
        if not path.exists():
            raise LlamaKVError(f"cannot read {path}: there is no such file or folder")
        if not path.is_dir():
            files[path] = path.as_posix()
            continue
        # The order of the rows is stored with a job's progress, so it must stay that of `sorted`.
        for file in sorted(walk_files(path)):
            files[file] = (file.relative_to(path) if len(paths) == 1 else file).as_posix()
    tables = [file for file in files if _suffix(file) in _TABLE_SUFFIXES]
    if not file_format and tables and 2 * len(tables) >= len(files):
        raise LlamaKVError(
            f"{tables[0]} is a table, but each of several files would be a single row; "
            "run tables one at a time, or if that is what you want, add --format files"
        )
    source = str(paths[0]) if len(paths) == 1 else "the input"
    try:
        return FilesSource(source, files, encoding, stack.enter_context(tempfile.TemporaryFile()))
    except OSError as error:
        raise _cannot_copy(source, error) from error


def _suffix(path: Path) -> str:
    return fold(path.suffix)


def _start_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(4)


def _copy_of_input(path: Path | None, name: str, stack: ExitStack) -> IO[bytes]:
    if path is None:
        return _copied(sys.stdin.buffer, name, stack)
    try:
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            copy = _copied(file, name, stack)
            after = os.fstat(file.fileno())
    except OSError as error:
        raise LlamaKVError(f"cannot read {name}: {error.strerror}") from error
    if stat.S_ISREG(before.st_mode) and (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise LlamaKVError(f"{name} changed while it was read; run the command again once it is saved")
    return copy


def _copied(stream: Any, name: str, stack: ExitStack) -> IO[bytes]:
    try:
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(stream, copy)
        copy.flush()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise LlamaKVError(f"cannot read {name}: {error}") from error
    except OSError as error:
        raise _cannot_copy(name, error) from error
    return copy


def _cannot_copy(name: str, error: OSError) -> LlamaKVError:
    return LlamaKVError(
        f"cannot copy {name} to a temporary file: {error.strerror}; set TMPDIR to a folder that has room for it"
    )


def _has_same_bytes(file: IO[bytes], path: Path) -> bool:
    """Say whether `file` has just the bytes of the file at `path`.

    A pipe does not say which file it comes from, but its content does.
    """
    if not path.is_file() or not 0 < path.stat().st_size == os.fstat(file.fileno()).st_size:
        return False
    file.seek(0)
    with path.open("rb") as other:
        return all(block == other.read(len(block)) for block in iter(lambda: file.read(2**20), b""))


BATCH_ROWS = 1024
_BUFFER_BYTES = 2**20


class ParquetSource:
    format = "parquet"

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self._arrow, parquet = (table_library(each, "Parquet") for each in ("pyarrow", "pyarrow.parquet"))
        try:
            # Without these, a whole row group is read at once, and one can hold the whole file.
            self._file = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (self._arrow.ArrowException, OSError) as error:
            raise self._damaged(error) from error
        self.schema = self._file.schema_arrow
        if len(set(self.schema.names)) < len(self.schema.names):
            raise LlamaKVError(f"{name} has several columns of one name; rename all but one")

    def batches(self) -> Iterator[Any]:
        try:
            yield from self._file.iter_batches(BATCH_ROWS, use_threads=False)
        except (self._arrow.ArrowException, OSError) as error:
            raise self._damaged(error) from error

    def records(self) -> Iterator[InputRecord]:
        columns = (map(self._values, self.schema.names, batch.columns) for batch in self.batches())
        rows = (row for batch in columns for row in zip(*batch, strict=True))
        for number, row in enumerate(rows, start=1):
            yield InputRecord(number, dict(zip(self.schema.names, row, strict=True)))

    def _values(self, name: str, column: Any) -> list[Any]:
        with suppress(ValueError, OverflowError):  # Times that Python's types cannot hold.
            return list(column.to_pylist())
        try:
            return list(column.cast(self._arrow.string()).to_pylist())
        except (ValueError, self._arrow.ArrowException) as error:
            raise LlamaKVError(
                f"{self.name}: the column {name!r} has text that is not UTF-8, or a time out of range; mend or drop it"
            ) from error

    def _damaged(self, error: Exception) -> LlamaKVError:
        return LlamaKVError(f"{self.name} is no readable Parquet file ({error!s:.120}); write it again")


class ExcelSource:
    """The first sheet that has the needed columns, with hidden ones last."""

    format = "excel"

    def __init__(self, file: IO[bytes], name: str, needed: Sequence[str], sheet: str | None) -> None:
        self.name = name
        calamine = table_library("python_calamine", "Excel")
        try:
            file.seek(0)
            workbook = calamine.CalamineWorkbook.from_filelike(file)
            titles = [title for title in workbook.sheet_names if sheet is None or fold(title) == fold(sheet)]
            shown = {
                each.name for each in workbook.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible
            }
            # A hidden sheet is not the one that its user was looking at.
            titles.sort(key=lambda title: title not in shown)
            if not titles:
                raise LlamaKVError(f"{name} has no sheet {sheet!r}; give --sheet one of {workbook.sheet_names}")
            title = self._find_header(((title, workbook.get_sheet_by_name(title)) for title in titles), needed)
        except calamine.CalamineError as error:
            raise LlamaKVError(f"{name} is no readable workbook ({error!s:.120}); save it as .xlsx or CSV") from error
        if len(titles) > 1:
            _log.warning("%s: reading the sheet %s; --sheet chooses another", printable(name), printable(repr(title)))

    def records(self) -> Iterator[InputRecord]:
        names = unique_names(self._header)
        for number, cells in islice(self._rows(), self._header_line, None):
            is_repeated_header = len(names) > 1 and [cell_text(cell).strip() for cell in cells] == self._header
            if any(cell_text(cell).strip() for cell in cells) and not is_repeated_header:
                titled = zip(names, self._header, cells, strict=False)
                yield InputRecord(number, {name: cell for name, title, cell in titled if title or cell is not None})

    def _rows(self) -> Iterator[tuple[int, list[Any]]]:
        rows = self._sheet.iter_rows() if self._sheet.height else ()
        return enumerate(([_value(cell) for cell in row] for row in rows), start=1)

    def _find_header(self, sheets: Iterator[tuple[str, Any]], needed: Sequence[str]) -> str:
        widest_rows: dict[str, list[str]] = {}
        for title, self._sheet in sheets:
            widest: list[str] = []
            for self._header_line, cells in islice(self._rows(), HEADER_SEARCH_LINES):  # noqa: B020
                self._header = [cell_text(cell).strip() for cell in cells]
                filled = list(filter(None, self._header))
                if not _absent(needed, filled):
                    check_header(self._header, needed, len(widest), self.name, f"row {self._header_line}")
                    if widest:
                        _log.warning(
                            "%s: the header is in row %d; skipping what is above", self.name, self._header_line
                        )
                    return title
                widest = widest_rows[title] = max(widest, filled, key=len)
        title, widest = max(widest_rows.items(), key=lambda sheet: len(sheet[1]), default=("", []))
        if not widest:
            raise LlamaKVError(f"{self.name} has no header in its first {HEADER_SEARCH_LINES} rows; put one at the top")
        error = missing_column(_absent(needed, widest)[0], widest, self.name)
        if len(widest_rows) == 1:
            raise error
        raise LlamaKVError(f"{error} in the sheet {title!r}; --sheet lists another's: {listed(widest_rows)}")


def _absent(needed: Sequence[str], cells: list[str]) -> list[str]:
    return [name for name in needed if not column_of(fold(name), set(map(fold, cells)))]


def _value(cell: Any) -> Any:
    """A workbook has one type for numbers, and an empty cell reads as empty text."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return None if cell == "" else cell
