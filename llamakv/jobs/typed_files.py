"""Reading Parquet and Excel, whose cells have types."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import InputRecord, cell_text, column_of, fold, listed, missing_column
from llamakv.jobs.extras import table_library
from llamakv.jobs.table import HEADER_SEARCH_LINES, check_header, unique_names
from llamakv.text import printable

BATCH_ROWS = 1024
_BUFFER_BYTES = 2**20
_log = logging.getLogger("llamakv")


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
