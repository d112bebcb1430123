"""Telling a table's multi-line cell from rows that a stray quote has swallowed.

Programs that never quote cells still write cells that start or end with a quote, as in `"it broke` and `a 27"`. A CSV
reader takes everything from the one to the other for a single cell.
"""

import re
from itertools import takewhile

_QUOTED = re.compile(r'"[^"]*"')
_ENDS_IN_INCHES = re.compile(r'\d"\s*\Z')
_SENTENCE_WORDS = 4


def may_hold_rows(text: str, cells: list[str], delimiter: str, width: int) -> bool:
    """Say whether the lines of `text`, which read as one row of `cells`, could each be a row of `width` columns."""
    first, *others = (line for line in text.split("\n") if line.strip())
    if not others or _has_escaped_quote(others, delimiter):
        return False
    if width == 1:
        return bool(_ENDS_IN_INCHES.search(text))
    # Set aside the cells that open and close within one line, which leaves only the quotes in doubt.
    first = _QUOTED.sub("quoted", first)
    inside, quote, after = others[-1].partition('"')
    others[-1] = inside + quote + _QUOTED.sub("quoted", after)
    # In prose a space follows each comma. In a table it does only if this one is written that way.
    is_spaced = delimiter == "\t" or f"{delimiter} " in first.partition('"')[0]
    separator = re.compile(re.escape(delimiter) + ("" if is_spaced else "(?! )"))
    # The cells around the long one show what the columns hold. After it they may be out of place.
    known = cells if len(cells) == width else list(takewhile(lambda cell: "\n" not in cell, cells))
    opening, *middle, closing = (_resembles(separator.split(line), known, width) for line in (first, *others))
    return (opening and closing) or 2 * sum(middle) > len(middle)


def _has_escaped_quote(lines: list[str], delimiter: str) -> bool:
    """Only a writer that quotes its cells doubles the quotes inside them. An empty cell is no such case."""
    return any('""' in cell and cell.strip() != '""' for line in lines for cell in line.split(delimiter))


def _resembles(cells: list[str], known: list[str], width: int) -> bool:
    """Say whether `cells` could be a row of a table that has `known` in its first columns."""
    is_indented = cells[0].startswith("  ")
    if len(cells) != width or is_indented:
        return False
    pairs = []
    for ours, cell in zip(known, cells, strict=False):
        if "\n" in ours and not cell:  # A line of prose or code that ends in the delimiter.
            return False
        if ours.strip() and "\n" not in ours and '"' not in cell:
            pairs.append((ours.strip(), cell.strip()))
    unlike = sum(_is_another_kind(ours, cell) for ours, cell in pairs)
    return not unlike or 2 * unlike < len(pairs)


def _is_another_kind(known: str, cell: str) -> bool:
    """Say whether two values are unlikely in one column: a number and a word, or a word and a sentence."""
    if not cell:
        return True
    if not any(map(str.isalpha, known)):
        return not any(map(str.isdigit, cell)) or len(cell.split()) >= _SENTENCE_WORDS
    return len(known.split()) == 1 and len(cell.split()) >= _SENTENCE_WORDS
