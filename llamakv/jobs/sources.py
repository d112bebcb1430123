"""Opens a job's input as records, whatever kind of file it is.

`open_source` copies the input and chooses a `RecordSource` for it. Text is parsed in `text_input` and `csv_input`, and
Excel in `workbook`. Parquet and whole files are read here.
"""

import gzip
import json
import logging
import os
import re
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol

from llamakv.cache.fingerprint import hash_files
from llamakv.documents.folders import Exclusions, walk_files
from llamakv.documents.formats import MARKUP_FORMATS, START_BYTES, format_of
from llamakv.documents.text import AS_TEXT, ReadSettings, read_text
from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import InputRecord, fold
from llamakv.jobs.csv_input import Quoting, find_header, table_records
from llamakv.jobs.libraries import table_library
from llamakv.jobs.text_input import (
    MAX_ROW_CHARS,
    TEXT_COLUMN,
    TOO_LONG,
    TYPED_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    Lines,
    check_not_by_columns,
    detect_format,
    json_records,
    text_records,
)
from llamakv.jobs.workbook import ExcelSource, memory_limit

_FORMAT_BY_SIGNATURE = {b"PAR1": "parquet", b"PK\x03\x04": "excel", b"\xd0\xcf\x11\xe0": "excel"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".gz", *TYPED_SUFFIXES)
# One such file is one row. A workbook is a document only among other files.
_DOCUMENT_SUFFIXES = (".pdf", ".docx", ".docm", ".doc", ".pptx", ".pptm", ".ppt", ".odt", ".odp", ".epub", ".rtf")
_MARKUP_SUFFIXES = (".html", ".htm", ".xhtml", ".ipynb")
_GZIP_SIGNATURE = b"\x1f\x8b"
_log = logging.getLogger("llamakv")

# A file's metadata gives only the mean size of its rows, so a batch is small even where they seem to be.
_MOST_BATCH_ROWS = 32
_BATCH_BYTES = 2**22
# Writers fill a dictionary to about 1 MiB, so only one with large cells makes a batch smaller.
_MOST_REPEATED_BYTES = 2**25
_BUFFER_BYTES = 2**20
# A page's header is in Thrift's compact encoding. It opens with the page's type and its unpacked size, as varints.
_PAGE_HEADER = re.compile(rb"\x15[\x00-\x7f]\x15([\x80-\xff]{0,4}[\x00-\x7f])")


@dataclass(frozen=True)
class InputSettings:
    """How to read a job's input. None leaves a choice to what the file shows."""

    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    quoting: Quoting | None = None
    detects_by_first_line: bool = False
    """Whether only the first line tells the format. A job that began in that way keeps to it."""
    documents: ReadSettings = AS_TEXT
    """How files that are one row each are chosen and read."""
    began_with_markup: bool = False
    """Whether a resumed job read HTML and notebooks as markup. It keeps to that, so that all answers are alike."""
    reads_markup_as_lines: bool = False
    """Whether one HTML file or notebook has a row for each line. A job that began in that way keeps to it."""


class RecordSource(Protocol):
    """An opened input. `name` is for messages, and `format` is one of `FORMATS`."""

    name: str
    format: str

    def records(self) -> Iterator[InputRecord]:
        """Yield the records, from the top on each call."""


@contextmanager
def open_source(
    paths: Sequence[Path], names: Sequence[str], settings: InputSettings, output: Path | None = None
) -> Iterator[RecordSource]:
    """Open a copy of the input, so that every pass over it sees the same rows, whatever is saved in its place.

    `names` are the columns that the job's template reads. With no paths it is standard input, which must not be the
    content of `output`.
    """
    path = paths[0] if paths else None
    name = str(path or "standard input")
    with ExitStack() as stack:
        if settings.format == "files" or len(paths) > 1 or (path and _has_whole_files(path, settings)):
            yield _open_files(paths, settings, stack)
            return
        if settings.documents.exclude:
            raise LlamaKVError(f"--exclude chooses among the files of a folder, and {name} is none; leave it out")
        if path and not settings.format and _suffix(path) in UNSUPPORTED_SUFFIXES:
            raise LlamaKVError(f"cannot read {_suffix(path)} files; unpack {name}, or save it as Parquet or CSV")
        file = _copy_of_file(path, stack) if path else _temporary_copy(sys.stdin.buffer, name, stack)
        if path is None and output and _has_same_bytes(file, output):
            raise LlamaKVError(f"{output} is also read by this job, as its standard input; choose another output")
        if _signature(file).startswith(_GZIP_SIGNATURE):
            file.seek(0)
            file = _temporary_copy(gzip.GzipFile(fileobj=file), name, stack)
        file_format = settings.format or _FORMAT_BY_SIGNATURE.get(_signature(file))
        if settings.sheet is not None and file_format != "excel":
            raise LlamaKVError(f"{name} is no workbook; leave out --sheet")
        if file_format == "parquet":
            yield ParquetSource(file, name)
        elif file_format == "excel":
            yield ExcelSource(file, name, _needed_columns(names), settings.sheet, _temporary_file(name, stack))
        else:
            yield TextSource(Lines(file, name, settings.encoding), names, settings)


class TextSource:
    """The records of a CSV table, of JSON, or of plain lines."""

    def __init__(self, lines: Lines, names: Sequence[str], settings: InputSettings) -> None:
        self.name = lines.name
        self.format = settings.format or detect_format(lines, names, by_first_line=settings.detects_by_first_line)
        self._lines = lines
        if self.format == "csv":
            self._needed = _needed_columns(names)
            self._header = find_header(lines, self._needed, settings.quoting)
            if self._header.widest_above:
                _log.warning("%s: the header is on line %d; skipping what is above", self.name, self._header.first_line)
        if self.format == "jsonl" and names and not settings.format:
            check_not_by_columns(lines)

    def records(self) -> Iterator[InputRecord]:
        if self.format == "csv":
            return table_records(self._lines, self._header, self._needed)
        return text_records(self._lines) if self.format == "text" else json_records(self._lines)


class FilesSource:
    """One record for each of `files`, which maps each path to the `name` that its record gets.

    Each file is read once, into `copy`, so that later edits cannot change the job's rows.
    """

    format = "files"

    def __init__(self, name: str, files: Mapping[Path, str], settings: InputSettings, copy: IO[bytes]) -> None:
        self.name = name
        reading = settings.documents
        self.keeps_markup = (reading.is_raw or settings.began_with_markup) and any(map(_is_markup, files))
        """Whether any record is the markup of an HTML file or a notebook, and not its text."""
        if self.keeps_markup and not reading.is_raw:
            _log.warning(
                "this job began with the markup of its HTML files and notebooks, and goes on so, as with --raw; "
                "--overwrite starts again with their text"
            )
            reading = replace(reading, is_raw=True)
        self._copy = copy
        for number, (file, title) in enumerate(files.items(), start=1):
            try:
                text = read_text(file, settings.encoding, reading).strip()
                record = InputRecord(number, {"name": title, TEXT_COLUMN: text})
            except LlamaKVError as error:
                record = InputRecord(number, {"name": title, TEXT_COLUMN: ""}, str(error))
            copy.write(json.dumps(record).encode() + b"\n")
        copy.flush()

    def records(self) -> Iterator[InputRecord]:
        self._copy.seek(0)
        return (InputRecord(*json.loads(line)) for line in self._copy)


class ParquetSource:
    """The rows of a Parquet file, read a batch at a time."""

    format = "parquet"

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self._arrow = table_library("pyarrow", "Parquet")
        parquet = table_library("pyarrow.parquet", "Parquet")
        try:
            # Without these, a whole row group is read at once, and one can hold the whole file.
            self._file = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            self._batch_rows = [self._rows_per_batch(number, file) for number in range(self._file.num_row_groups)]
            self.schema = self._file.schema_arrow
        except (self._arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise self._damaged(error) from error
        if len(set(self.schema.names)) < len(self.schema.names):
            raise LlamaKVError(f"{name} has several columns of one name; rename all but one")

    def batches(self) -> Iterator[Any]:
        """Yield the file's Arrow record batches, with their own types."""
        missing_rows = self._file.metadata.num_rows
        try:
            for number, rows in enumerate(self._batch_rows):
                for batch in self._file.iter_batches(rows, [number], use_threads=False):
                    missing_rows -= batch.num_rows
                    yield batch
        except (self._arrow.ArrowException, OSError) as error:
            raise self._damaged(error) from error
        if missing_rows > 0:  # pyarrow stops early without an error where a count in the footer is damaged.
            raise self._damaged(f"rows that are missing: {missing_rows:,}")

    def records(self) -> Iterator[InputRecord]:
        names = self.schema.names
        columns = (map(self._values, names, batch.columns) for batch in self.batches())
        rows = (row for batch in columns for row in zip(*batch, strict=True))
        for number, row in enumerate(rows, start=1):
            if sum(len(cell) for cell in row if isinstance(cell, str)) > MAX_ROW_CHARS:
                raise LlamaKVError(f"{self.name}, row {number}: {TOO_LONG}")
            yield InputRecord(number, dict(zip(names, row, strict=True)))

    def _rows_per_batch(self, number: int, file: IO[bytes]) -> int:
        """Return how many of a row group's rows to read at once. Raise if a page is too large to be unpacked."""
        group = self._file.metadata.row_group(number)
        rows = min(_MOST_BATCH_ROWS, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        if _MOST_BATCH_ROWS * group.total_byte_size <= _MOST_REPEATED_BYTES:
            return int(max(1, rows))
        # pyarrow's `column` aborts the process on damaged metadata. Reading no rows reports the same damage.
        next(self._file.reader.iter_batches(0, [number]), None)
        for column in map(group.column, range(group.num_columns)):
            page_bytes = _first_page_bytes(column, file)
            # Arrow holds a page whole, and a dictionary's cells once more.
            if 2 * page_bytes > memory_limit(file):
                raise LlamaKVError(
                    f"{self.name}: the column {column.path_in_schema!r} has a page that unpacks to "
                    f"{page_bytes >> 20:,} MiB; shorten its largest cells, or write it with smaller row groups"
                )
            if column.has_dictionary_page:  # Every row may repeat a cell that fills the dictionary.
                rows = min(rows, _MOST_REPEATED_BYTES // max(1, page_bytes))
        return int(max(1, rows))

    def _values(self, name: str, column: Any) -> list[Any]:
        with suppress(ValueError, OverflowError):  # Python's types cannot hold every time, so those become text.
            return list(column.to_pylist())
        try:
            return list(column.cast(self._arrow.string()).to_pylist())
        except (ValueError, self._arrow.ArrowException) as error:
            raise LlamaKVError(
                f"{self.name}: the column {name!r} has text that is not UTF-8, or a time out of range; mend or drop it"
            ) from error

    def _damaged(self, cause: Exception | str) -> LlamaKVError:
        return LlamaKVError(f"{self.name} is no readable Parquet file ({cause!s:.120}); write it again")


def _first_page_bytes(column: Any, file: IO[bytes]) -> int:
    """Return the unpacked size of a Parquet column chunk's first page, which is its dictionary if it has one.

    pyarrow does not tell it. A damaged page gives 0, and is reported when it is read.
    """
    file.seek(max(0, column.dictionary_page_offset or column.data_page_offset))
    header = _PAGE_HEADER.match(file.read(8))
    if header is None:
        return 0
    return sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(header[1])) // 2


def _needed_columns(names: Sequence[str]) -> list[str]:
    """Return the names that a table's header must have."""
    return list(names) or ["prompt"]


def _has_whole_files(path: Path, settings: InputSettings) -> bool:
    """Return whether a job's only input is a folder or a document, whose files are one row each."""
    if _suffix(path) in _MARKUP_SUFFIXES and not (settings.format or settings.reads_markup_as_lines):
        return True
    return path.is_dir() or _suffix(path) in _DOCUMENT_SUFFIXES


def _is_markup(path: Path) -> bool:
    # Reading a pipe would take its content, and a file that cannot be read fails as a row.
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return format_of(file.read(START_BYTES), str(path)) in MARKUP_FORMATS


def _open_files(paths: Sequence[Path], settings: InputSettings, stack: ExitStack) -> FilesSource:
    """Open files and folders as one record for each file."""
    if settings.format not in (None, "files") or not paths:
        raise LlamaKVError(
            "a folder, a document or several files give one row for each file; give files, and no other --format"
        )
    files: dict[Path, str] = {}
    exclude = settings.documents.exclude
    for path in paths:
        if not path.exists():
            raise LlamaKVError(f"cannot read {path}: there is no such file or folder")
        if not path.is_dir():
            if not Exclusions(exclude, path.parent).excludes(path):
                files[path] = path.as_posix()
            continue
        # The order of the rows is stored with a job's progress, so it must stay that of `sorted`.
        for file in sorted(walk_files(path, Exclusions(exclude, path))):
            files[file] = (file.relative_to(path) if len(paths) == 1 else file).as_posix()
    if exclude and not files:
        raise LlamaKVError("--exclude leaves out every file; give a narrower glob")
    tables = [file for file in files if _suffix(file) in _TABLE_SUFFIXES]
    if not settings.format and tables and 2 * len(tables) >= len(files):
        raise LlamaKVError(
            f"{tables[0]} is a table, but each of several files would be a single row; "
            "run tables one at a time, or if that is what you want, add --format files"
        )
    source = str(paths[0]) if len(paths) == 1 else "the input"
    try:
        return FilesSource(source, files, settings, _temporary_file(source, stack))
    except OSError as error:
        raise _cannot_copy(source, error) from error


def _copy_of_file(path: Path, stack: ExitStack) -> IO[bytes]:
    """Copy a file, and raise if it was written to meanwhile."""
    try:
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            copy = _temporary_copy(file, str(path), stack)
            after = os.fstat(file.fileno())
    except OSError as error:
        raise LlamaKVError(f"cannot read {path}: {error.strerror}") from error
    if stat.S_ISREG(before.st_mode) and (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise LlamaKVError(f"{path} changed while it was read; run the command again once it is saved")
    return copy


def _temporary_copy(stream: Any, name: str, stack: ExitStack) -> IO[bytes]:
    """Copy a stream into a temporary file, which lasts until `stack` closes."""
    copy = _temporary_file(name, stack)
    try:
        shutil.copyfileobj(stream, copy)
        copy.flush()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise LlamaKVError(f"cannot read {name}: {error}") from error
    except OSError as error:
        raise _cannot_copy(name, error) from error
    return copy


def _temporary_file(name: str, stack: ExitStack) -> IO[bytes]:
    """Return a file for a copy of the input `name`, which lasts until `stack` closes."""
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    except OSError as error:
        raise _cannot_copy(name, error) from error

    def close() -> None:
        # Closing tries a failed write again, and that error would replace the one that explains it.
        with suppress(OSError):
            file.close()

    stack.callback(close)
    return file


def _cannot_copy(name: str, error: OSError) -> LlamaKVError:
    return LlamaKVError(
        f"cannot copy {name} to a temporary file: {error.strerror}; set TMPDIR to a folder that has room for it"
    )


def _has_same_bytes(file: IO[bytes], path: Path) -> bool:
    """Return whether `file` has just the bytes of the file at `path`.

    A pipe does not say which file it comes from, but its content does.
    """
    size = os.fstat(file.fileno()).st_size
    return size > 0 and path.is_file() and path.stat().st_size == size and hash_files(file.fileno()) == hash_files(path)


def _suffix(path: Path) -> str:
    return fold(path.suffix)


def _signature(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(4)
