"""Reads the rows of a workbook's sheet, in a child process whose memory is limited.

calamine holds a sheet as one block, from its first cell to its last. A single cell far from the table thus makes a file
of a few kilobytes take gigabytes, or abort the process. The child, which runs `copy_sheet`, writes only the rows that
have cells to a temporary file, and `ExcelSource` reads them from there as often as it is asked.
"""

import datetime
import json
import logging
import os
import re
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any, NamedTuple

from llamakv.documents.formats import OLE_MARK
from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import InputRecord, absent_names, cell_text, fold, listed, missing_column
from llamakv.jobs.csv_input import check_header, unique_names
from llamakv.jobs.libraries import table_library
from llamakv.jobs.text_input import HEADER_SEARCH_LINES

# A sheet that is filled takes up to about 100 times the bytes of its compressed file.
_MOST_MEMORY_BYTES = 256 * 2**20
_MEMORY_PER_FILE_BYTE = 200
_POLL_SECONDS = 0.01
# The child's exit statuses: Python's own for an exception, and those for a full disk and for too much memory.
_CRASHED, _NO_ROOM, _NO_MEMORY = 1, 75, 76
# In an .xls file, the record that holds the key follows the one that opens the workbook, or a mark of write protection.
_ENCRYPTED_XLS = re.compile(rb"\x09\x08\x10\x00\x00\x06\x05\x00.{12}(\x86\x00\x00\x00)?\x2f\x00", re.DOTALL)
# With `-m`, Python would import modules from the working directory.
_CHILD_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; import json, llamakv.jobs.workbook as workbook; "
    "workbook.copy_sheet(*json.loads(sys.argv[1]))"
)
_log = logging.getLogger("llamakv")


class _SheetHeader(NamedTuple):
    """The row that names a sheet's columns."""

    cells: list[str]
    number: int
    has_rows_above: bool
    has_other_sheets: bool


class ExcelSource:
    """The rows of a workbook's first sheet that has the needed columns. Hidden sheets are tried last.

    The child writes lines of JSON to `copy`: each sheet that it opens, then an error or the header, then the rows.
    """

    format = "excel"

    def __init__(self, file: IO[bytes], name: str, needed: Sequence[str], sheet: str | None, copy: IO[bytes]) -> None:
        self.name = name
        self._copy = copy
        table_library("python_calamine", "Excel")
        most_bytes = memory_limit(file)
        status = _run_child([name, list(needed), sheet], file, copy, most_bytes)
        found: dict[str, Any] = {}
        for message in self._messages(0):
            found |= message
            if "sheet" not in message:
                break
        if "error" in found:
            raise LlamaKVError(found["error"])
        title = found.get("sheet")
        if status == _NO_ROOM:
            raise LlamaKVError(f"cannot copy {name} to a temporary file; set TMPDIR to a folder that has room for it")
        if status == _CRASHED:
            raise LlamaKVError(f"{name} crashed its reader; save it again as .xlsx or CSV")
        # calamine aborts if it is refused the memory, so any other end has that cause too.
        if status or "header" not in found:
            part = name if title is None else f"the sheet {title!r} of {name}"
            raise LlamaKVError(
                f"{part} takes over {most_bytes >> 20:,} MiB of memory to read, as a stray cell far from the table "
                "or very much text makes it do; delete the cell that Ctrl-End goes to, or save the table as CSV"
            )
        header = _SheetHeader(*found["header"])
        self._header, self._rows_start = header.cells, copy.tell()
        if header.has_rows_above:
            _log.warning("%s: the header is in row %d; skipping what is above", name, header.number)
        if header.has_other_sheets:
            _log.warning("%s: reading the sheet %s; --sheet chooses another", printable(name), printable(repr(title)))

    def records(self) -> Iterator[InputRecord]:
        names = unique_names(self._header)
        titled = {position: None for position, title in enumerate(self._header) if title}
        for number, filled in self._messages(self._rows_start):
            cells = titled | {position: _decoded(cell) for position, cell in filled}
            yield InputRecord(number, {names[position]: cells[position] for position in sorted(cells)})

    def _messages(self, start: int) -> Iterator[Any]:
        self._copy.seek(start)
        # A child that was stopped may have left a torn line.
        return (json.loads(line) for line in self._copy if line.endswith(b"\n"))


def memory_limit(file: IO[bytes]) -> int:
    """Return the most bytes that reading a compressed table may take."""
    return _MOST_MEMORY_BYTES + _MEMORY_PER_FILE_BYTE * os.fstat(file.fileno()).st_size


def _encoded(cell: datetime.date | datetime.time | datetime.timedelta) -> list[Any]:
    """Return a cell that JSON has no type for as the name of its class, and its value."""
    if isinstance(cell, datetime.timedelta):
        return ["timedelta", [cell.days, cell.seconds, cell.microseconds]]
    return [type(cell).__name__, cell.isoformat()]


def _decoded(cell: Any) -> Any:
    if not isinstance(cell, list):
        return cell
    kind, value = cell
    return datetime.timedelta(*value) if kind == "timedelta" else getattr(datetime, kind).fromisoformat(value)


def _run_child(arguments: list[Any], file: IO[bytes], copy: IO[bytes], most_bytes: int) -> int:
    """Run `copy_sheet` from `file` to `copy`, and return its exit status. It is killed if it takes too much memory."""
    import psutil

    command = [sys.executable, "-c", _CHILD_PROGRAM, json.dumps(arguments), *map(str, sys.path)]
    with subprocess.Popen(command, stdin=file, stdout=copy, stderr=subprocess.DEVNULL) as child:
        try:
            with suppress(psutil.NoSuchProcess):
                watched = psutil.Process(child.pid)
                while child.poll() is None:
                    if watched.memory_info().rss > most_bytes:
                        return _NO_MEMORY
                    time.sleep(_POLL_SECONDS)
            return child.wait()
        finally:
            child.kill()


# The child process


def copy_sheet(name: str, needed: Sequence[str], sheet: str | None) -> None:
    """Read a workbook from standard input, and write what `ExcelSource` expects to standard output."""
    copy = sys.stdout.buffer

    def write(message: object) -> None:
        copy.write(json.dumps(message, default=_encoded).encode() + b"\n")

    def announce(title: str) -> None:
        write({"sheet": title})
        copy.flush()

    try:
        try:
            header, rows = _open_table(sys.stdin.buffer, name, needed, sheet, announce)
        except LlamaKVError as error:
            write({"error": str(error)})
        else:
            write({"header": header})
            titles = {position: title for position, title in enumerate(header.cells) if title}
            for number, cells in rows:
                texts = {position: text for position, cell in cells.items() if (text := cell_text(cell).strip())}
                is_repeated_header = len(header.cells) > 1 and texts == titles
                if texts and not is_repeated_header:
                    write([number, list(cells.items())])
        copy.flush()
    except OSError:
        os._exit(_NO_ROOM)
    except MemoryError:
        os._exit(_NO_MEMORY)


def _open_table(
    file: IO[bytes], name: str, needed: Sequence[str], sheet: str | None, announce: Callable[[str], None]
) -> tuple[_SheetHeader, Iterator[tuple[int, dict[int, Any]]]]:
    """Find the first row that has the needed columns. Return it, and the rows below it."""
    calamine = table_library("python_calamine", "Excel")
    widest_rows: dict[str, list[str]] = {}
    try:
        file.seek(0)
        workbook = calamine.CalamineWorkbook.from_filelike(file)
        titles = [title for title in workbook.sheet_names if sheet is None or fold(title) == fold(sheet)]
        if not titles:
            raise LlamaKVError(f"{name} has no sheet {sheet!r}; give --sheet one of {workbook.sheet_names}")
        shown = {each.name for each in workbook.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible}
        # A hidden sheet is not the one that its user was looking at.
        for title in sorted(titles, key=lambda title: title not in shown):
            announce(title)
            cells = workbook.get_sheet_by_name(title)
            rows = enumerate(cells.iter_rows() if cells.height else (), start=1)
            widest: list[str] = []
            for number, row in islice(rows, HEADER_SEARCH_LINES):
                header = [cell_text(_cell_of(cell)).strip() for cell in row]
                filled = list(filter(None, header))
                if not absent_names(needed, filled):
                    check_header(header, needed, len(widest), name, f"row {number}")
                    return _SheetHeader(header, number, bool(widest), len(titles) > 1), _filled_cells(rows)
                widest = widest_rows[title] = max(widest, filled, key=len)
    except (LlamaKVError, MemoryError, OSError):
        raise
    except BaseException as error:  # A panic in calamine is no `Exception`.
        if "Cell limit exceeded" in str(error):  # Newer versions do not even try the largest blocks.
            raise MemoryError from error
        if isinstance(error, calamine.PasswordError) or _has_password(file):
            raise LlamaKVError(f"{name} has a password; save a copy without one") from error
        raise LlamaKVError(f"{name} is no readable workbook ({error!s:.120}); save it as .xlsx or CSV") from error
    raise _no_header(name, needed, widest_rows)


def _no_header(name: str, needed: Sequence[str], widest_rows: dict[str, list[str]]) -> LlamaKVError:
    """Return an error that lists the widest of the sheets' first rows, which is most likely the header."""
    title, widest = max(widest_rows.items(), key=lambda sheet: len(sheet[1]), default=("", []))
    if not widest:
        return LlamaKVError(f"{name} has no header in its first {HEADER_SEARCH_LINES} rows; put one at the top")
    error = missing_column(absent_names(needed, widest)[0], widest, name)
    if len(widest_rows) == 1:
        return error
    return LlamaKVError(f"{error} in the sheet {title!r}; --sheet lists another's: {listed(widest_rows)}")


def _has_password(file: IO[bytes]) -> bool:
    """Return whether a workbook is encrypted. calamine says so only when it opens a path whose suffix it knows."""
    file.seek(0)
    data = file.read()
    if data.startswith(OLE_MARK):
        return "EncryptedPackage".encode("utf-16-le") in data or bool(_ENCRYPTED_XLS.search(data))
    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(file) as package:
        return b"encryption-data" in package.read("META-INF/manifest.xml")
    return False


def _filled_cells(rows: Iterator[tuple[int, list[Any]]]) -> Iterator[tuple[int, dict[int, Any]]]:
    """Yield the number of each row that has cells, and those by their position. An empty cell comes as empty text."""
    for number, row in rows:
        if row.count("") < len(row):
            yield number, {position: _cell_of(cell) for position, cell in enumerate(row) if cell != ""}


def _cell_of(cell: Any) -> Any:
    """Return a cell's value. A workbook stores integers as floats."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell
