"""Finds what a piece from the middle of a document needs above it: its headings, and its table's header.

Without them, a row of the sheet "2024" would know neither its year nor its columns.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import PurePath

from llamakv.documents.formats import is_document_name

_HEADING = re.compile(r"(#+) |\[Slide \d")
_CELL = re.compile(r"[^|,;\t]*\w[^|,;\t]*")
_MOST_TITLE_LINES = 6


class Captions:
    """The lines to repeat at each place of one text. `name` is the file's, which tells how to read the text."""

    def __init__(self, text: str, name: str) -> None:
        suffix = PurePath(name).suffix.lower()
        is_csv = suffix in (".csv", ".tsv")
        # In source code, a line that looks like a heading is a comment.
        has_headings = suffix in (".md", ".markdown") or is_document_name(name)
        self._starts, self._captions = [0], [""]
        headings: list[tuple[int, str]] = []
        lines = text.splitlines(keepends=True)
        header: Sequence[str] = ()
        header_start = position = 0
        for index, line in enumerate(lines):
            is_row = is_csv or line.startswith("|")
            if has_headings and (heading := _HEADING.match(line)) and (index == 0 or lines[index - 1].isspace()):
                level = len(heading[1] or "")
                headings = [each for each in headings if each[0] < level]
                self._change(position, headings, ())
                headings.append((level, line))
            if not is_row:
                header = ()
            elif not header:
                header = _header_of(lines[index : index + _MOST_TITLE_LINES])
                header_start = index
            position += len(line)
            self._change(position, headings, header[: index + 1 - header_start])

    def at(self, position: int) -> str:
        """Return the lines that belong above a piece which starts here."""
        return self._captions[bisect_right(self._starts, position) - 1]

    def _change(self, position: int, headings: list[tuple[int, str]], header: Sequence[str]) -> None:
        caption = "".join([*(line for _, line in headings), *header])
        if caption != self._captions[-1]:
            self._starts.append(position)
            self._captions.append(caption)


def _header_of(lines: list[str]) -> list[str]:
    """Return a table's lines up to its column names, which are the first row with several cells. A title has one."""
    has_several = (index for index, line in enumerate(lines) if len(_CELL.findall(line)) > 1)
    return lines[: next(has_several, 0) + 1]
