"""Telling a table's multi-line cell from rows that a stray quote has swallowed.

Programs that never quote cells still write cells that start or end with a quote, as in `"it broke` and `a 27"`. A CSV
reader takes everything from the one to the other for a single cell. A column may hold anything, so a cell is never
accepted for what its words say.
"""

import re

from llamakv.errors import LlamaKVError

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
