"""Telling a table's multi-line cell from rows that a stray quote has swallowed.

Programs that never quote cells still write cells that start or end with a quote, as in `"it broke` and `a 27"`. A CSV
reader takes everything from the one to the other for a single cell. A column may hold anything, so a cell is never
accepted for what its words say.

CSV files as spreadsheets save them.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Literal

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import InputRecord, column_of, fold, missing_column
from llamakv.jobs.text_input import DELIMITERS, HEADER_SEARCH_LINES, MAX_ROW_CHARS, MAX_ROW_LINES, TOO_LONG, Line, Lines

_PUNCTUATION = ",;"
QUOTED_CELL = r'"[^"]*(?:""[^"]*)*"'
# One or two pairs of stray quotes can pass for quoted cells by chance.
_CONVINCING_ROWS = 3


class QuoteCheck:
    """Follows a table's rows, and raises `LlamaKVError` if a quoted cell may really be several rows."""

    def __init__(self, source: str, delimiter: str, width: int) -> None:
        self._source = source
        self._delimiter = delimiter
        self._width = width
        self._first_doubt: LlamaKVError | None = None
        self._quoted_rows = 0
        self._has_stray_quote = False

    def take(self, line: int, text: str, cells: list[str]) -> None:
        """Check the row that starts at `line`, and whose `text` was read as `cells`."""
        # A program that quotes cells doubles each quote inside them, so the text has more than the cells do.
        inner_quotes = sum(cell.count('"') for cell in cells)
        if text.count('"') > 2 * inner_quotes:
            self._quoted_rows += 1
        elif '"' in text:
            self._has_stray_quote = True
        long_cells = [cell for cell in cells if "\n" in cell]
        if not long_cells or (self._width > 1 and self._is_surely_one_row(text, long_cells)):
            return
        if self._width > 1 and self._has_whole_rows(text):
            raise self._error(line, text)
        if self._width > 1 and self._delimiter not in _PUNCTUATION:
            self._first_doubt = self._first_doubt or self._error(line, text)
            return
        # Stray quotes would be in rows of their own, which reach at least to this column, and may end in an empty cell.
        counts = self._cells_on_each_line(text, prose=" ")
        fewest = min(self._width, max(2, cells.index(long_cells[0]) + 1))
        if min(counts[0], counts[-1]) >= fewest:
            self._first_doubt = self._first_doubt or self._error(line, text)

    def finish(self) -> None:
        """Raise for a cell that could be read either way, unless the whole file shows that its quotes are meant."""
        if self._first_doubt and (self._has_stray_quote or self._quoted_rows < _CONVINCING_ROWS):
            raise self._first_doubt

    def _is_surely_one_row(self, text: str, long_cells: list[str]) -> bool:
        """Say whether a row with multi-line cells cannot be several rows.

        Swallowed rows leave their delimiters in the cell, and stray quotes do not enclose every cell of a row.
        """
        if not any(self._delimiter in cell for cell in long_cells):
            return True
        return bool(re.fullmatch(rf"{QUOTED_CELL}(?:{re.escape(self._delimiter)}{QUOTED_CELL})+\s*", text))

    def _has_whole_rows(self, text: str) -> bool:
        counts = self._cells_on_each_line(text, prose=r"\s")
        if set(counts) != {self._width}:
            return False
        if len(counts) > 2 or self._delimiter not in _PUNCTUATION:
            return True
        # Two lines of prose or code often have that many commas by chance, but then they are not numbered.
        return all(line.partition(self._delimiter)[0].strip().isdigit() for line in text.splitlines() if line.strip())

    def _cells_on_each_line(self, text: str, prose: str) -> list[int]:
        """Count cells with quotes as text. A comma before the pattern `prose` is no delimiter in an unspaced table."""
        outside = text.partition('"')[0] + text.rpartition('"')[2]
        is_spaced = f"{self._delimiter} " in outside
        separator = re.compile(re.escape(self._delimiter) + ("" if is_spaced else f"(?!{prose})"))
        lines = [line + "\n" for line in text.split("\n") if line.strip()]
        lines[-1] = lines[-1].rstrip()
        return [len(separator.split(line)) for line in lines]

    def _error(self, line: int, text: str) -> LlamaKVError:
        last = line + text.count("\n", 0, -1)
        return LlamaKVError(
            f"{self._source}, line {line}: a quote opens a cell that ends on line {last}, but those lines could be "
            "rows; if they are rows, add --quoting none, and if they are one cell, add --quoting csv"
        )


# A table of one column has no delimiter, and spreadsheets leave the other locales' delimiters unquoted in it.
_NO_DELIMITER = "\x1f"
Quoting = Literal["csv", "none"]
"""Whether quotes enclose cells, or are text like any other."""


@dataclass(frozen=True)
class TableHeader:
    first_line: int
    last_line: int
    cells: list[str]
    delimiter: str
    widest_above: int
    quoting: Quoting | None
    """None: quotes enclose cells, but one that may have swallowed rows is an error."""

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


def find_header(lines: Lines, needed: Sequence[str], quoting: Quoting | None) -> TableHeader:
    """The first row that has all the `needed` columns, under whichever delimiter gives it them."""
    head = [line.text[:100_000] for line in islice(lines, HEADER_SEARCH_LINES)]
    candidates = [header for delimiter in DELIMITERS for header in _candidates(head, delimiter, quoting)]
    if not candidates:
        raise LlamaKVError(f"{lines.name} has no header in its first {HEADER_SEARCH_LINES} lines; put one at the top")
    wanted = set(map(fold, needed))
    fitting = [header for header in candidates if all(column_of(name, set(map(fold, header.cells))) for name in wanted)]
    if not fitting:
        likely = max(candidates, key=lambda header: _likelihood(header, candidates, wanted))
        absent = next(name for name in needed if not column_of(fold(name), set(map(fold, likely.cells))))
        raise missing_column(absent, list(filter(None, likely.cells)), lines.name)
    header = min(fitting, key=lambda header: (header.first_line, -len(header.cells)))
    check_header(header.cells, needed, header.widest_above, lines.name, f"line {header.first_line}")
    return header


def check_header(cells: list[str], needed: Sequence[str], widest_above: int, source: str, place: str) -> None:
    if widest_above >= max(2, sum(map(bool, cells))):
        raise LlamaKVError(
            f"{source}: {place} has the template's columns, but a row above it could be the "
            "header too; delete what is above the header, or correct the template"
        )
    for name in needed:
        if sum(fold(cell) == fold(name) for cell in cells) > 1 and cells.count(name) != 1:
            raise LlamaKVError(f"{source} has several columns called {name!r}; rename all but one")


def _candidates(head: list[str], delimiter: str, quoting: Quoting | None) -> Iterator[TableHeader]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True, quotechar=_quote_of(quoting))
    first_line, widest = 1, 0
    with suppress(csv.Error):
        for cells in reader:
            header = TableHeader(
                first_line, reader.line_num, [cell.strip() for cell in cells], delimiter, widest, quoting
            )
            if header.width:
                yield header
            first_line, widest = reader.line_num + 1, max(widest, header.width)


def _quote_of(quoting: Quoting | None) -> str | None:
    return None if quoting == "none" else '"'


def _likelihood(header: TableHeader, candidates: list[TableHeader], wanted: set[str]) -> tuple[int, bool, int, int]:
    """Ranks guesses at the header, which serve only to list the real columns in an error."""
    alike = sum(other.delimiter == header.delimiter and len(other.cells) == len(header.cells) for other in candidates)
    splits_all = header.width > max(1, header.widest_above) and 2 * alike > len(candidates) / len(DELIMITERS)
    return len(wanted & set(map(fold, header.cells))), splits_all, header.width * splits_all, -header.first_line


def table_records(lines: Lines, header: TableHeader, needed: Sequence[str]) -> Iterator[InputRecord]:
    """Quoted cells keep their spaces, and a quoted empty cell alone is a row."""
    names = unique_names(header.cells)
    # Some programs leave out empty cells at the end of a row, which is harmless unless the prompt uses them.
    fewest_cells = 1 + max(names.index(column_of(name, names) or name) for name in needed)
    quotes = QuoteCheck(lines.name, header.delimiter, len(names))
    for line, text, cells, problem in _rows(lines, header):
        stripped = [cell.strip() for cell in cells]
        is_blank = not any(stripped) and not (len(names) == 1 and '"' in text)
        if problem is None and (is_blank or (stripped == header.cells and header.width > 1)):
            continue
        if header.widest_above and text.strip() == "```":  # The end of the Markdown fence that is above the header.
            continue
        if header.quoting is None and '"' in text:
            quotes.take(line, text, cells)
        if stripped != cells and '"' in text and header.quoting != "none":
            quoted = chain(_quoted_cells(text, header), repeat(False))
            stripped = [cell if is_quoted else cell.strip() for cell, is_quoted in zip(cells, quoted, strict=False)]
        cells = stripped
        if problem is None and any(map(str.strip, cells[len(names) :])):
            problem = (
                f"the row has {len(cells)} cells but the header {len(names)}; quote cells with {header.delimiter!r}"
            )
        if problem is None and len(cells) < fewest_cells:
            problem = f"the row ends before its {names[fewest_cells - 1]!r} cell; complete it or delete it"
        cells += [""] * (len(names) - len(cells))
        titled = zip(names, header.cells, cells, strict=False)
        yield InputRecord(line, {name: cell for name, title, cell in titled if title or cell}, problem)
    quotes.finish()


def _quoted_cells(text: str, header: TableHeader) -> Iterator[bool]:
    """The csv module does not say which were."""
    delimiter = re.escape(header.delimiter if len(header.cells) > 1 else _NO_DELIMITER)
    return (bool(cell[1]) for cell in re.finditer(rf"(?:( *{QUOTED_CELL})|[^{delimiter}]*)(?:{delimiter}|\s*\Z)", text))


def unique_names(titles: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for position, title in enumerate(titles, start=1):
        name = title or f"column {position}"
        while name in names or (name != title and name in titles):
            name += f" ({position})"
        names[name] = None
    return list(names)


def _rows(lines: Lines, header: TableHeader) -> Iterator[tuple[int, str, list[str], str | None]]:
    """The first line, text, cells and problem of each row. Raises where it is unclear at which line a row ends."""
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        size = 0
        for line in islice(lines, header.last_line, None):
            size = len(line.text) + (size if taken else 0)
            taken.append(line)
            if line.problem == TOO_LONG or size > MAX_ROW_CHARS + 1:
                raise LlamaKVError(f"{lines.name}, line {taken[0].number}: {TOO_LONG}, or close its quote")
            if len(taken) > MAX_ROW_LINES:
                problem = f"the row is over the limit of {MAX_ROW_LINES:,} lines; split it, or close its quote"
                raise LlamaKVError(f"{lines.name}, line {taken[0].number}: {problem}")
            yield line.text

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 1))
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    reader = csv.reader(
        feed(), delimiter=delimiter, skipinitialspace=True, strict=True, quotechar=_quote_of(header.quoting)
    )
    while True:
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = (
                'a quoted cell does not end in a quote; close it and write quotes inside it as "", '
                "or if this file's quotes are all text, add --quoting none"
            )
            if len(taken) > 1:
                raise LlamaKVError(f"{lines.name}, line {taken[0].number}: {problem}") from error
            yield taken[0].number, "", [], problem
            continue
        if cells is None:
            return
        yield (
            taken[0].number,
            "".join(each.text for each in taken),
            cells,
            next((n.problem for n in taken if n.problem), None),
        )
