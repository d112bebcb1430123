"""Reads CSV and TSV files as people and spreadsheets save them.

`find_header` finds the header and the delimiter, and `table_records` reads the rows below it. `QuoteCheck` stops a job
in which a stray quote may have made several rows into one cell.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import MAX_COLUMNS, InputRecord, absent_names, column_of, fold, missing_column
from llamakv.jobs.text_input import DELIMITERS, HEADER_SEARCH_LINES, MAX_ROW_CHARS, MAX_ROW_LINES, TOO_LONG, Line, Lines

_PUNCTUATION = ",;"
# A spreadsheet may write empty cells up to its last column, which is this.
_MOST_HEADER_CELLS = 16_384
_QUOTED_CELL = r'"[^"]*(?:""[^"]*)*"'
# One or two pairs of stray quotes can pass for quoted cells by chance.
_CONVINCING_ROWS = 3
# A table of one column has no delimiter, and spreadsheets leave the other locales' delimiters unquoted in it.
_NO_DELIMITER = "\x1f"
Quoting = Literal["csv", "none"]
"""Whether quotes enclose cells, or are text like any other."""


@dataclass(frozen=True)
class TableHeader:
    """A table's header row, and how the rows below it are to be read."""

    first_line: int
    last_line: int
    cells: list[str]
    delimiter: str
    widest_above: int
    """The most cells that any row above the header has filled. 0 means that nothing is above it."""
    quoting: Quoting | None
    """How to read quotes. None is like "csv", but a quoted cell that may have swallowed rows is an error."""

    @cached_property
    def width(self) -> int:
        """The number of cells that have a title."""
        return len(self.cells) - self.cells.count("")

    @property
    def row_delimiter(self) -> str:
        """The delimiter to split rows at, which in a table of one column is none that occurs."""
        return self.delimiter if len(self.cells) > 1 else _NO_DELIMITER


def find_header(lines: Lines, needed: Sequence[str], quoting: Quoting | None) -> TableHeader:
    """Return the first row that has all the `needed` columns, under whichever delimiter gives it them.

    If there is none, raise an error that lists the columns of the likeliest header.
    """
    head = lines.head()
    candidates = [header for delimiter in DELIMITERS for header in _candidates(head, delimiter, quoting)]
    if not candidates:
        raise LlamaKVError(f"{lines.name} has no header in its first {HEADER_SEARCH_LINES} lines; put one at the top")
    fitting = [header for header in candidates if not absent_names(needed, header.cells)]
    if not fitting:
        likely = max(candidates, key=lambda header: _likelihood(header, candidates, needed))
        _check_size(max(candidates, key=lambda header: len(header.cells)), lines)
        raise missing_column(absent_names(needed, likely.cells)[0], list(filter(None, likely.cells)), lines.name)
    header = min(fitting, key=lambda header: (header.first_line, -len(header.cells)))
    _check_size(header, lines)
    check_header(header.cells, needed, header.widest_above, lines.name, f"line {header.first_line}")
    return header


def _check_size(header: TableHeader, lines: Lines) -> None:
    """Raise if a header was not read whole."""
    if len(header.cells) > _MOST_HEADER_CELLS:
        raise LlamaKVError(f"{lines.name}, line {header.first_line}: over {MAX_COLUMNS:,} columns; drop some")
    if any(line.problem == TOO_LONG for line in islice(lines, header.first_line - 1, header.last_line)):
        raise LlamaKVError(f"{lines.name}, line {header.first_line}: {TOO_LONG}")


def check_header(cells: list[str], needed: Sequence[str], widest_above: int, source: str, place: str) -> None:
    """Raise if a row above this header could be the real one, or if a needed name fits several of its columns."""
    if widest_above >= max(2, len(cells) - cells.count("")):
        raise LlamaKVError(
            f"{source}: {place} has the template's columns, but a row above it could be the "
            "header too; delete what is above the header, or correct the template"
        )
    counts = Counter(map(fold, cells))
    for name in needed:
        if counts[fold(name)] > 1 and cells.count(name) != 1:
            raise LlamaKVError(f"{source} has several columns called {name!r}; rename all but one")


def table_records(lines: Lines, header: TableHeader, needed: Sequence[str]) -> Iterator[InputRecord]:
    """Yield the rows below the header, apart from blank ones and repeats of the header.

    Cells are stripped unless they are quoted. In a table of one column, a quoted empty cell is a row.
    """
    names = unique_names(header.cells)
    # Some programs leave out empty cells at the end of a row, which is harmless unless the prompt uses them.
    fewest_cells = 1 + max(names.index(column_of(name, names) or name) for name in needed)
    quotes = QuoteCheck(lines.name, header.delimiter, len(names))
    for line, text, cells, problem in _rows(lines, header):
        stripped = [cell.strip() for cell in cells]
        is_blank = not any(stripped) and not (len(names) == 1 and '"' in text)
        is_repeated_header = stripped == header.cells and header.width > 1
        closes_markdown_fence = header.widest_above > 0 and text.strip() == "```"
        if closes_markdown_fence or (problem is None and (is_blank or is_repeated_header)):
            continue
        if header.quoting is None and '"' in text:
            quotes.take(line, text, cells)
        has_quotes = '"' in text and header.quoting != "none"
        cells = _strip_unquoted(cells, text, header) if has_quotes and stripped != cells else stripped
        if problem is None and any(stripped[len(names) :]):
            fix = f"quote cells with {header.delimiter!r}"
            problem = f"the row has {len(cells)} cells but the header {len(names)}; {fix}"
        if problem is None and len(cells) < fewest_cells:
            problem = f"the row ends before its {names[fewest_cells - 1]!r} cell; complete it or delete it"
        cells += [""] * (len(names) - len(cells))
        titled = zip(names, header.cells, cells, strict=False)
        yield InputRecord(line, {name: cell for name, title, cell in titled if title or cell}, problem)
    quotes.finish()


def unique_names(titles: list[str]) -> list[str]:
    """Return a different name for each column. An empty or repeated title gets the column's position."""
    names: dict[str, None] = {}
    given = set(titles)
    for position, title in enumerate(titles, start=1):
        name = title or f"column {position}"
        while name in names or (name != title and name in given):
            name += f" ({position})"
        names[name] = None
    return list(names)


class QuoteCheck:
    """A check that follows a table's rows, and raises `LlamaKVError` if a quoted cell may really be several rows.

    Programs that never quote cells still write cells that start or end with a quote, as in `"it broke` and `a 27"`. A
    CSV reader takes everything from the one to the other for a single cell. A column may hold anything, so a cell is
    judged only by its quotes and delimiters, and never by what its words say.
    """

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
        if self._first_doubt is None and self._could_be_rows(text, cells.index(long_cells[0])):
            self._first_doubt = self._error(line, text)

    def finish(self) -> None:
        """Raise for a cell that could be read either way, unless the whole file shows that its quotes are meant."""
        if self._first_doubt and (self._has_stray_quote or self._quoted_rows < _CONVINCING_ROWS):
            raise self._first_doubt

    def _is_surely_one_row(self, text: str, long_cells: list[str]) -> bool:
        """Return whether a row with multi-line cells cannot be several rows.

        Swallowed rows leave their delimiters in the cell, and stray quotes do not enclose every cell of a row.
        """
        if not any(self._delimiter in cell for cell in long_cells):
            return True
        return bool(re.fullmatch(rf"{_QUOTED_CELL}(?:{re.escape(self._delimiter)}{_QUOTED_CELL})+\s*", text))

    def _could_be_rows(self, text: str, column: int) -> bool:
        """Return whether the multi-line cell in this column could come from stray quotes in two different rows."""
        if self._width > 1 and self._delimiter not in _PUNCTUATION:
            return True
        # Those rows would reach at least to this column, and may end in an empty cell.
        counts = self._cells_on_each_line(text, prose=" ")
        return min(counts[0], counts[-1]) >= min(self._width, max(2, column + 1))

    def _has_whole_rows(self, text: str) -> bool:
        """Return whether each of the row's lines looks like a whole row of the table."""
        counts = self._cells_on_each_line(text, prose=r"\s")
        if set(counts) != {self._width}:
            return False
        if len(counts) > 2 or self._delimiter not in _PUNCTUATION:
            return True
        # Two lines of prose or code often have that many commas by chance, but then they are not numbered.
        return all(line.partition(self._delimiter)[0].strip().isdigit() for line in text.splitlines() if line.strip())

    def _cells_on_each_line(self, text: str, prose: str) -> list[int]:
        """Count the cells on each line that is not blank, with quotes read as text.

        A delimiter before the pattern `prose` is taken for punctuation, unless the table puts spaces after its own.
        """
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


def _candidates(head: list[str], delimiter: str, quoting: Quoting | None) -> Iterator[TableHeader]:
    """Yield each row that is not blank as a possible header."""
    reader = _reader(head, delimiter, quoting, strict=False)
    first_line, widest = 1, 0
    with suppress(csv.Error):
        for cells in reader:
            titles = list(map(str.strip, cells[: _MOST_HEADER_CELLS + 1]))
            header = TableHeader(first_line, reader.line_num, titles, delimiter, widest, quoting)
            if header.width:
                yield header
            first_line = reader.line_num + 1
            widest = max(widest, header.width)


def _likelihood(header: TableHeader, candidates: list[TableHeader], needed: Sequence[str]) -> tuple[int, int, int]:
    """Return a key that ranks guesses at the header. They serve only to list the real columns in an error."""
    alike = [(other.delimiter, len(other.cells)) for other in candidates].count((header.delimiter, len(header.cells)))
    # The true delimiter splits most rows into as many cells as the header has.
    splits_most = header.width > max(1, header.widest_above) and 2 * alike > len(candidates) / len(DELIMITERS)
    matches = len(set(map(fold, needed)) & set(map(fold, header.cells)))
    return matches, header.width if splits_most else 0, -header.first_line


def _rows(lines: Lines, header: TableHeader) -> Iterator[tuple[int, str, list[str], str | None]]:
    """Yield the first line, the text, the cells and the problem of each row. Raise if it is unclear where one ends."""
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        """Give the reader its lines, and keep those of the present row in `taken`."""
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

    reader = _reader(feed(), header.row_delimiter, header.quoting, strict=True)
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
        problems = (line.problem for line in taken if line.problem)
        yield taken[0].number, "".join(line.text for line in taken), cells, next(problems, None)


def _reader(lines: Iterable[str], delimiter: str, quoting: Quoting | None, *, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 1))
    quote = None if quoting == "none" else '"'
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quotechar=quote)


def _strip_unquoted(cells: list[str], text: str, header: TableHeader) -> list[str]:
    """Strip the cells that have no quotes in the row's `text`. The csv module does not say which those are."""
    delimiter = re.escape(header.row_delimiter)
    matches = re.finditer(rf"(?:( *{_QUOTED_CELL})|[^{delimiter}]*)(?:{delimiter}|\s*\Z)", text)
    quoted = {position for position, match in enumerate(matches) if match[1]}
    return [cell if position in quoted else cell.strip() for position, cell in enumerate(cells)]
