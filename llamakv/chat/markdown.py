"""Styles a reply's Markdown for a terminal, while it streams.

Output is only ever appended to, and nothing is removed from the text but markup that has become a style. A CommonMark
renderer would need the whole text, and would hide tags, renumber lists, join lines, and take the marks out of
`__init__` and `2*3*4`.
"""

import re

import click

# Text that waits for a closing mark, or for the end of a line of code, is shown as it is once it is this long.
_MOST_HELD_CHARACTERS = 160
# A longer line is not held back as a row of a table.
_MOST_ROW_CHARACTERS = 600
_LEXED_LINES = 100
_LEAST_COLUMN_WIDTH = 12

# The start of a line that may yet become a heading, a bullet or a fence.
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
_EMPHASIS_OF_STARS = {"*": {"italic": True}, "**": {"bold": True}, "***": {"bold": True, "italic": True}}


class MarkdownStream:
    """Turns the pieces of one reply, which must hold no control characters, into text with terminal escapes.

    Text is held back only while its style is undecided: an open span, a line of code, or a table's rows.
    """

    def __init__(self) -> None:
        self._line = ""
        self._shown_length = 0
        """How much of the current line has been given out."""
        self._style: Style = {}
        """The style of the whole current line, as of a heading."""
        self._fence = self._language = ""
        """The fence that opened the current block of code, and its language. Outside code, the fence is empty."""
        self._code: list[str] = []
        self._rows: list[str] = []

    def feed(self, text: str) -> str:
        """Take the next piece of the reply, and return what can be printed now."""
        *ended, rest = text.split("\n")
        shown = ""
        for part in ended:
            self._line += part
            shown += self._end_line("\n")
        self._line += rest
        return shown + self._advance(is_whole=False)

    def finish(self) -> str:
        """Return what was still held back when the reply ended."""
        return (self._end_line("") if self._line else "") + self._flush_table()

    def _end_line(self, ending: str) -> str:
        shown = self._advance(is_whole=True)
        if self._is_row():
            self._rows.append(self._line)
        else:
            shown += ending
        self._line, self._shown_length, self._style = "", 0, {}
        return shown

    def _is_row(self) -> bool:
        return not self._fence and self._line.startswith("|") and len(self._line) < _MOST_ROW_CHARACTERS

    def _advance(self, *, is_whole: bool) -> str:
        """Return the further part of the current line that can be printed. `is_whole` says that the line has ended."""
        line = self._line
        if self._fence:
            return self._advance_code(is_whole=is_whole)
        if self._is_row():
            return ""
        shown = ""
        if not self._shown_length:
            fence = _FENCE.fullmatch(line)
            is_undecided = fence or _UNDECIDED_START.fullmatch(line) or _BLOCK_MARK_ALONE.fullmatch(line)
            if is_undecided and not is_whole and len(line) < _MOST_HELD_CHARACTERS:
                return ""
            shown = self._flush_table()
            if fence and is_whole:
                self._fence, self._language, self._code = fence[1], fence[2], []
                return shown + _styled(line, {"dim": True})
            if heading := _HEADING.match(line):
                self._shown_length = heading.end()
                self._style = {"bold": True, "underline": True}
            elif bullet := _BULLET.match(line):
                self._shown_length = bullet.end()
                shown += f"{bullet[1]}• "
        text, self._shown_length = _styled_spans(line, self._shown_length, self._style, is_whole=is_whole)
        return shown + text

    def _advance_code(self, *, is_whole: bool) -> str:
        """Do the work of `_advance` inside a fence. A line is highlighted once it is whole, unless it is very long."""
        line = self._line
        if self._shown_length or not is_whole:
            if len(line) < _MOST_HELD_CHARACTERS:
                return ""
            rest = line[self._shown_length :]
            self._shown_length = len(line)
            return rest
        if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
            self._fence = ""
            return _styled(line, {"dim": True})
        from pygments import highlight
        from pygments.formatters.terminal import TerminalFormatter
        from pygments.lexers import get_lexer_by_name
        from pygments.util import ClassNotFound

        # Earlier lines tell the lexer whether this one is inside a string or a comment.
        self._code = [*self._code[-_LEXED_LINES:], line]
        try:
            lexer = get_lexer_by_name(self._language, stripnl=False)
        except ClassNotFound:
            return line
        coloured: str = highlight("\n".join(self._code) + "\n", lexer, TerminalFormatter())
        coloured = coloured.removesuffix("\n").rpartition("\n")[2]
        return coloured if click.unstyle(coloured) == line else line

    def _flush_table(self) -> str:
        """Return the held rows with their columns aligned. An irregular or crowded table stays as it was written."""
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
            return "".join(f"{_styled_line(line)}\n" for line in lines)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for title, rule in zip(*rows[:2], strict=True):
            is_right = rule.endswith(":") and not rule.startswith(":")
            table.add_column(
                Text.from_ansi(_styled_line(title)), justify="right" if is_right else "left", overflow="fold"
            )
        for row in rows[2:]:
            table.add_row(*(Text.from_ansi(_styled_line(cell)) for cell in row))
        with console.capture() as captured:
            console.print(table)
        return captured.get()


def _styled_line(text: str) -> str:
    return _styled_spans(text, 0, {}, is_whole=True)[0]


def _styled_spans(line: str, start: int, style: Style, *, is_whole: bool) -> tuple[str, int]:
    """Style the code spans and emphasis in `line` from `start` on. Return that text, and the index where it ends.

    Unless the line `is_whole`, this stops before a span that later text may still close or extend.
    """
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
            emphasis = _EMPHASIS_OF_STARS[span["stars"]]
            shown += _styled_spans(span["inner"], 0, style | emphasis, is_whole=True)[0]
        start = (span or opener).end()
    return shown + _styled(line[start:], style), len(line)


def _styled(text: str, style: Style, colour: str | None = None) -> str:
    return click.style(text, fg=colour, **style) if text and (style or colour) else text
