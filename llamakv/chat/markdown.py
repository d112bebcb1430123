"""A reply's Markdown as styled terminal text, while it streams.

Output is only ever added to, and all that goes is markup that has become a style. CommonMark renderers need the whole
text, and they hide tags, renumber lists, join lines and take the marks out of `__init__` and `2*3*4`.
"""

import re

import click
from pygments import highlight
from pygments.formatters.terminal import TerminalFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

# Text that waits for a closing mark, or for the end of a line of code, is shown as it is once it is this long.
_MOST_HELD_CHARACTERS = 160
_MOST_ROW_CHARACTERS = 600
_LEXED_LINES = 100
_LEAST_COLUMN_WIDTH = 12

_UNDECIDED_START = re.compile(r"\s*(?:#*|[*-]*|`{0,2}|~{0,2})")
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})\s*(\S*).*")
_HEADING = re.compile(r"#{1,6} (?=.*\S)")
_BULLET = re.compile(r"(\s*)[*-] (?=.*[^\s*-])")
_BLOCK_MARK_ALONE = re.compile(r"\s*(?:#{1,6}|[*-]) [\s*-]*")
_TABLE_RULE = re.compile(r"(?::?-+:?)")
_CELL_EDGE = re.compile(r"(?<!\\)\|")
_CODE_OPENER = r"(?<![`\\])(?P<ticks>`+)(?!`)"
# Stars inside a word, a path or a formula are no emphasis.
_STARS_OPENER = r"(?<![A-Za-z0-9_*/\\)\].])(?P<stars>\*{1,3})(?![\s*/.,)])"
_OPENER = re.compile(f"{_CODE_OPENER}|{_STARS_OPENER}")
_SPAN = re.compile(
    rf"{_CODE_OPENER}(?P<code>.+?)(?<!`)(?P=ticks)(?!`)"
    rf"|{_STARS_OPENER}(?P<inner>(?:`[^`]+`|[^`])+?)(?<![\s*\\/(])(?P=stars)(?![A-Za-z0-9*])"
)

Style = dict[str, bool]


def _styled(text: str, style: Style, colour: str | None = None) -> str:
    return click.style(text, fg=colour, **style) if text and (style or colour) else text


def _spans(line: str, start: int, style: Style, *, is_whole: bool) -> tuple[str, int]:
    """`line` from `start` with its code and emphasis styled, as far as later text cannot change that, and how far."""
    shown = ""
    while opener := _OPENER.search(line, start):
        shown += _styled(line[start : opener.start()], style)
        span = _SPAN.match(line, opener.start())
        is_open = span is None or span.end() == len(line)
        if is_open and not is_whole and len(line) - opener.start() < _MOST_HELD_CHARACTERS:
            return shown, opener.start()
        if span is None:
            shown += _styled(opener[0], style)
        elif span["code"]:
            shown += _styled(span["code"], style, "cyan")
        else:
            stars = len(span["stars"])
            emphasis = {"italic": True} if stars == 1 else {"bold": True} | ({"italic": True} if stars == 3 else {})
            shown += _spans(span["inner"], 0, style | emphasis, is_whole=True)[0]
        start = (span or opener).end()
    return shown + _styled(line[start:], style), len(line)


def _inline(text: str) -> str:
    return _spans(text, 0, {}, is_whole=True)[0]


class MarkdownStream:
    """Takes text without control characters, and gives text with a terminal's escapes."""

    def __init__(self) -> None:
        self._line = ""
        self._shown = 0
        self._style: Style = {}
        self._fence = self._language = ""
        self._code: list[str] = []
        self._rows: list[str] = []

    def feed(self, text: str) -> str:
        *ended, rest = text.split("\n")
        shown = ""
        for part in ended:
            self._line += part
            shown += self._end_line("\n")
        self._line += rest
        return shown + self._advance(is_whole=False)

    def finish(self) -> str:
        """What was still held back."""
        return (self._end_line("") if self._line else "") + self._table()

    def _end_line(self, ending: str) -> str:
        shown = self._advance(is_whole=True)
        is_row = self._is_row()
        if is_row:
            self._rows.append(self._line)
        self._line, self._shown, self._style = "", 0, {}
        return shown + ("" if is_row else ending)

    def _is_row(self) -> bool:
        return not self._fence and self._line.startswith("|") and len(self._line) < _MOST_ROW_CHARACTERS

    def _advance(self, *, is_whole: bool) -> str:
        line, shown = self._line, ""
        if self._fence:
            return self._advance_code(is_whole=is_whole)
        if self._is_row():
            return ""
        if not self._shown:
            fence = _FENCE.fullmatch(line)
            is_undecided = fence or _UNDECIDED_START.fullmatch(line) or _BLOCK_MARK_ALONE.fullmatch(line)
            if is_undecided and not is_whole and len(line) < _MOST_HELD_CHARACTERS:
                return ""
            shown = self._table()
            if fence and is_whole:
                self._fence, self._language, self._code = fence[1], fence[2], []
                return shown + _styled(line, {"dim": True})
            if heading := _HEADING.match(line):
                self._shown, self._style = heading.end(), {"bold": True, "underline": True}
            elif bullet := _BULLET.match(line):
                self._shown, shown = bullet.end(), f"{shown}{bullet[1]}• "
        text, self._shown = _spans(line, self._shown, self._style, is_whole=is_whole)
        return shown + text

    def _advance_code(self, *, is_whole: bool) -> str:
        line = self._line
        if self._shown or not is_whole:
            if len(line) < _MOST_HELD_CHARACTERS:
                return ""
            rest, self._shown = line[self._shown :], len(line)
            return rest
        if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
            self._fence = ""
            return _styled(line, {"dim": True})
        # Earlier lines tell the lexer whether this one is inside a string or a comment.
        self._code = [*self._code[-_LEXED_LINES:], line]
        try:
            lexer = get_lexer_by_name(self._language, stripnl=False)
        except ClassNotFound:
            return line
        coloured: str = highlight("\n".join(self._code) + "\n", lexer, TerminalFormatter())
        coloured = coloured.removesuffix("\n").rpartition("\n")[2]
        return coloured if click.unstyle(coloured) == line else line

    def _table(self) -> str:
        """Its columns are aligned once all rows are there. An irregular or crowded one stays as it was written."""
        lines, self._rows = self._rows, []
        if not lines:
            return ""
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        console = Console()
        rows = [[cell.strip() for cell in _CELL_EDGE.split(line.rstrip().removesuffix("|")[1:])] for line in lines]
        is_regular = len(rows) > 2 and len(set(map(len, rows))) == 1 and all(map(_TABLE_RULE.fullmatch, rows[1]))
        if not is_regular or len(rows[0]) * _LEAST_COLUMN_WIDTH > console.width:
            return "".join(f"{_inline(line)}\n" for line in lines)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for title, rule in zip(*rows[:2], strict=True):
            is_right = rule.endswith(":") and not rule.startswith(":")
            table.add_column(Text.from_ansi(_inline(title)), justify="right" if is_right else "left", overflow="fold")
        for row in rows[2:]:
            table.add_row(*(Text.from_ansi(_inline(cell)) for cell in row))
        with console.capture() as captured:
            console.print(table)
        return captured.get()
