"""CSV files as spreadsheets save them."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import InputRecord, find_column, fold, missing_column
from llamakv.jobs.lines import MAX_ROW_CHARS, MAX_ROW_LINES, TOO_LONG, Line, Lines

DELIMITERS = ",;\t|"
# A table of one column has no delimiter, and spreadsheets leave the other locales' delimiters unquoted in it.
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 50


@dataclass(frozen=True)
class TableHeader:
    first_line: int
    last_line: int
    cells: list[str]
    delimiter: str
    widest_above: int

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


def find_header(lines: Lines, needed: Sequence[str]) -> TableHeader:
    """The first row that has all the `needed` columns, under whichever delimiter gives it them."""
    head = [line.text[:100_000] for line in islice(lines, _HEADER_SEARCH_LINES)]
    candidates = [header for delimiter in DELIMITERS for header in _candidates(head, delimiter)]
    if not candidates:
        raise LlamaKVError(f"{lines.name} has no header in its first {_HEADER_SEARCH_LINES} lines; put one at the top")
    wanted = set(map(fold, needed))
    fitting = [header for header in candidates if wanted <= set(map(fold, header.cells))]
    if not fitting:
        likely = max(candidates, key=lambda header: _likelihood(header, candidates, wanted))
        absent = next(name for name in needed if fold(name) not in map(fold, likely.cells))
        raise missing_column(absent, list(filter(None, likely.cells)), lines.name)
    header = min(fitting, key=lambda header: (header.first_line, -len(header.cells)))
    if header.widest_above >= max(2, header.width):
        raise LlamaKVError(
            f"{lines.name}: line {header.first_line} has the template's columns, but a row above it could be the "
            "header too; delete what is above the header, or correct the template"
        )
    for name in needed:
        if sum(fold(cell) == fold(name) for cell in header.cells) > 1 and header.cells.count(name) != 1:
            raise LlamaKVError(f"{lines.name} has several columns called {name!r}; rename all but one")
    return header


def _candidates(head: list[str], delimiter: str) -> Iterator[TableHeader]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    first_line, widest = 1, 0
    with suppress(csv.Error):
        for cells in reader:
            header = TableHeader(first_line, reader.line_num, [cell.strip() for cell in cells], delimiter, widest)
            if header.width:
                yield header
            first_line, widest = reader.line_num + 1, max(widest, header.width)


def _likelihood(header: TableHeader, candidates: list[TableHeader], wanted: set[str]) -> tuple[int, bool, int, int]:
    """Ranks guesses at the header, which serve only to list the real columns in an error."""
    alike = sum(other.delimiter == header.delimiter and len(other.cells) == len(header.cells) for other in candidates)
    splits_all = header.width > max(1, header.widest_above) and 2 * alike > len(candidates) / len(DELIMITERS)
    return len(wanted & set(map(fold, header.cells))), splits_all, header.width * splits_all, -header.first_line


def table_records(lines: Lines, header: TableHeader, needed: Sequence[str]) -> Iterator[InputRecord]:
    names = _unique_names(header.cells)
    # Some programs leave out empty cells at the end of a row, which is harmless unless the prompt uses them.
    fewest_cells = 1 + max(names.index(find_column(name, names) or name) for name in needed)
    for line, cells, problem in _rows(lines, header):
        if problem is None and (not any(cells) or (cells == header.cells and header.width > 1)):
            continue
        if problem is None and any(cells[len(names) :]):
            problem = (
                f"the row has {len(cells)} cells but the header {len(names)}; quote cells with {header.delimiter!r}"
            )
        if problem is None and len(cells) < fewest_cells:
            problem = f"the row ends before its {names[fewest_cells - 1]!r} cell; complete it or delete it"
        cells += [""] * (len(names) - len(cells))
        titled = zip(names, header.cells, cells, strict=False)
        yield InputRecord(line, {name: cell for name, title, cell in titled if title or cell}, problem)


def _unique_names(titles: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for position, title in enumerate(titles, start=1):
        name = title or f"column {position}"
        while name in names or (name != title and name in titles):
            name += f" ({position})"
        names[name] = None
    return list(names)


def _rows(lines: Lines, header: TableHeader) -> Iterator[tuple[int, list[str], str | None]]:
    """The first line, cells and problem of each row. Raises where it is unclear at which line a row ends."""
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
    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = 'a quoted cell does not end in a quote; close it, and write quotes inside it as ""'
            if len(taken) > 1:
                raise LlamaKVError(f"{lines.name}, line {taken[0].number}: {problem}") from error
            yield taken[0].number, [], problem
            continue
        if cells is None:
            return
        yield taken[0].number, [cell.strip() for cell in cells], next((n.problem for n in taken if n.problem), None)
