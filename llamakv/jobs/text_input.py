"""Reads text input: a file as numbered lines, and the records of JSONL, a JSON array or plain lines.

`detect_format` tells these apart from each other and from CSV, which `csv_input` reads.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from llamakv.documents.formats import is_pdf
from llamakv.documents.text import codec_for, encoding_error, nul_problem
from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import MAX_COLUMNS, InputRecord, fold

FORMATS = ("jsonl", "csv", "text", "parquet", "excel", "files")
TEXT_COLUMN = "text"
TYPED_SUFFIXES = (".parquet", ".xlsx", ".xls", ".xlsm", ".xlsb", ".ods")
UNSUPPORTED_SUFFIXES = (".feather", ".arrow", ".zip", ".bz2", ".xz", ".zst")
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
MAX_ROW_CHARS = 8_000_000
MAX_ROW_LINES = 200_000
TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARS:,} characters; split it"

_MAX_DOCUMENT_CHARS = 128 * 2**20
# This is far below the recursion limit, so that what was read can also be written and sent to a worker.
_MAX_DEPTH = 100
_MOST_TITLE_LINES = 3
_FORMAT_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_STARTS_AS_JSON = re.compile(r"""\{\s*(["']|$)|\[\s*(\{|$)""")
_STARTS_AS_DOCUMENT = re.compile(r"\{$|\[\s*(\{|$)")
_START_OF_VALUE = re.compile(r"[^\s,]")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3})")
# This decoder only finds where a value ends, and keeps no object. A row with a repeated key thus fails alone.
_LENIENT_JSON = json.JSONDecoder(strict=False, object_pairs_hook=len)

# A file is decoded a block at a time, so an exception could not say which line was at fault. This mark can.
_UNDECODABLE = "\udcff"
_MARK_UNDECODABLE = "llamakv.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


class Line(NamedTuple):
    """A line with its line ending. `problem` says why it cannot be a row, and is None for a good line."""

    number: int
    text: str
    problem: str | None = None


class Lines:
    """A text file as numbered lines, which can be read several times in bounded memory.

    Each iteration starts at the top. They share one file position, so only the latest may be continued.
    """

    def __init__(self, file: IO[bytes], name: str, encoding: str | None = None) -> None:
        self.name = name
        self._file = file
        file.seek(0)
        head = file.read(4096)
        if head.startswith(_WORKBOOK_SIGNATURES):
            raise LlamaKVError(f"{name} is a workbook or an archive, not text; leave out --format")
        if is_pdf(head, name):
            raise LlamaKVError(f"{name} is a PDF, which has no rows; give its path with --format files")
        self._encoding = encoding
        self._codec = codec_for(head, encoding)
        try:
            first_line = head.decode(self._codec, "replace").partition("\n")[0]
        except UnicodeError as error:
            raise LlamaKVError(f"--encoding {encoding} is not for files; give a name such as cp1251") from error
        if "\0" in first_line:
            raise LlamaKVError(nul_problem(name, 1, encoding))

    def __iter__(self) -> Iterator[Line]:
        return self.read(MAX_ROW_CHARS)

    def head(self) -> list[str]:
        """Return the lines in which a table's header is looked for. They end early once they are as long as a row."""
        texts: list[str] = []
        for line in islice(self, HEADER_SEARCH_LINES):
            texts.append(line.text)
            if sum(map(len, texts)) > MAX_ROW_CHARS:
                break
        return texts

    def read(self, most_chars: int) -> Iterator[Line]:
        """Yield each line. One of over `most_chars` is shortened, and has a `problem`.

        A line that is not in the file's encoding raises `LlamaKVError`, since no other line can then be trusted.
        """
        with open(self._file.fileno(), encoding=self._codec, errors=_MARK_UNDECODABLE, closefd=False) as file:
            file.seek(0)
            number = 0
            try:
                while text := file.readline(most_chars + 1):
                    number += 1
                    if len(text) <= most_chars or text.endswith("\n"):
                        yield self._checked(number, text)
                        continue
                    yield Line(number, text[:100], TOO_LONG)
                    while text and not text.endswith("\n"):
                        text = file.readline(MAX_ROW_CHARS)
            except UnicodeError:  # Such as --encoding utf-16 for a file without a byte order mark.
                raise encoding_error(self.name, number + 1, self._codec, self._encoding) from None

    def _checked(self, number: int, text: str) -> Line:
        if _UNDECODABLE in text:
            raise encoding_error(self.name, number, self._codec, self._encoding)
        # Joined files have byte order marks in the middle, and DOS tools end a file with Ctrl-Z.
        text = text.removeprefix("\ufeff").removesuffix("\x1a")
        if "\0" in text:
            return Line(number, text.replace("\0", "\ufffd"), "the row is not text: it holds NUL bytes; remove them")
        return Line(number, text)


# Telling formats apart


def detect_format(lines: Lines, names: Sequence[str], *, by_first_line: bool) -> str:
    """Return "jsonl", "csv" or "text", by the file's name or else by its first lines. `names` are the template's.

    Where a guess could misread every row, raise an error that asks for `--format`.
    """
    suffix = Path(lines.name.lower().removesuffix(".gz")).suffix
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    first = _first_line(lines)
    # Web applications export HTML as .xls, and Git LFS leaves a pointer in a file's place.
    if first and suffix in TYPED_SUFFIXES and not by_first_line:
        raise LlamaKVError(
            f"{lines.name} is no {suffix} file, but text that starts {first[:40]!r}; "
            "save it again, or if it is a table of text, add --format csv"
        )
    if _STARTS_AS_JSON.match(first):
        return "jsonl"
    if not names:
        # Prose has these delimiters too, but with a space after them.
        separators = ["\t", *(f"[{each}](?! )" for each in DELIMITERS)]
        if not by_first_line and any(_looks_like_table(lines, separator) for separator in separators):
            raise LlamaKVError(
                f"{lines.name} looks like a table; give a --template that names its columns, "
                "or --format text to make each line a prompt"
            )
        return "text"
    # A template of `{text}` alone means each line, unless the file has a header with that column. A title may be above
    # the header, so later lines count too, but not a line of prose that is just the word.
    later_lines = [] if by_first_line else lines.head()
    head = [cells for text in later_lines if len(cells := _cells_of(text)) > 1]
    titles = [fold(cell).strip('"') for cells in (_cells_of(first), *head) for cell in cells]
    return "text" if set(map(fold, names)) == {TEXT_COLUMN} and TEXT_COLUMN not in titles else "csv"


def _cells_of(text: str) -> list[str]:
    return re.split(f"[{DELIMITERS}]", text, maxsplit=MAX_COLUMNS)


def _first_line(lines: Lines) -> str:
    """Return the first line that is not blank, stripped."""
    return next((text for line in lines if (text := line.text.strip())), "")


def _looks_like_table(lines: Lines, separator: str) -> bool:
    """Return whether all the first lines, apart from a title, have the same number of matches for `separator`."""
    texts = list(filter(None, map(str.strip, lines.head())))
    rows = list(dropwhile(lambda text: not re.search(separator, text), texts))
    counts = {len(re.findall(separator, text)) for text in rows}
    if len(rows) < 2 or len(counts) > 1 or len(texts) - len(rows) > _MOST_TITLE_LINES:
        return False
    # The comma of "What is 1,000 + 1?" is in no header.
    return bool(re.search(separator, _THOUSANDS.sub("", rows[0])))


def check_not_by_columns(lines: Lines) -> None:
    """Refuse a file that is one JSON object with a list or a mapping for each column, as pandas writes by default."""
    records = list(islice(json_records(lines), 2))
    if len(records) != 1:
        return
    # A table by columns has only lists or mappings as its values, all of one size.
    sizes = {len(value) if isinstance(value, dict | list) else 0 for value in records[0].columns.values()}
    if len(sizes) == 1 and min(sizes) > 1:
        raise LlamaKVError(
            f'{lines.name} looks like a table by columns; write it with orient="records", '
            "or if it is a single row, add --format jsonl"
        )


# Records


def text_records(lines: Lines) -> Iterator[InputRecord]:
    """Yield each line that is not blank as a record with the one column `text`."""
    for line in lines:
        if line.problem or line.text.strip():
            yield InputRecord(line.number, {TEXT_COLUMN: line.text.strip()}, line.problem)


def json_records(lines: Lines) -> Iterator[InputRecord]:
    """Yield the records of JSONL. An array, or objects that span lines, are read into memory whole."""
    if _STARTS_AS_DOCUMENT.match(_first_line(lines)):
        yield from _document_records(lines)
        return
    _check_nothing_above_document(lines)
    for line in lines:
        if line.problem:
            yield InputRecord(line.number, {}, line.problem)
        elif text := line.text.strip():
            yield _json_record(line.number, text)


def _check_nothing_above_document(lines: Lines) -> None:
    """Raise if a comment or a Markdown fence hides that the file is a JSON array, whose lines are no rows."""
    for line in islice(lines, HEADER_SEARCH_LINES):
        text = line.text.strip()
        if _STARTS_AS_DOCUMENT.match(text):
            raise LlamaKVError(
                f"{lines.name}: the JSON starts only on line {line.number}; delete the text above it, and any below"
            )
        if text.startswith("{"):
            return


def _document_records(lines: Lines) -> Iterator[InputRecord]:
    """Yield the records of a JSON array of objects, or of indented objects one after another."""
    text = _whole_text(lines).rstrip()
    position, end = 0, len(text)
    if text.lstrip().startswith("["):
        if not text.endswith("]"):
            raise LlamaKVError(f"{lines.name} is a JSON array that never closes; end it with ]")
        position, end = text.find("[") + 1, len(text) - 1
    number, counted_to = 1, 0
    while found := _START_OF_VALUE.search(text, position, end):
        start = found.start()
        number += text.count("\n", counted_to, start)
        counted_to = start
        try:
            _, position = _LENIENT_JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where, cause = getattr(error, "lineno", number), getattr(error, "msg", "nested too deeply")
            raise LlamaKVError(f"{lines.name}, line {where}: not valid JSON ({cause}); correct it") from None
        if position - start > MAX_ROW_CHARS:
            yield InputRecord(number, {}, TOO_LONG)
        else:
            yield _json_record(number, text[start:position])


def _whole_text(lines: Lines) -> str:
    parts = io.StringIO()
    for line in lines.read(_MAX_DOCUMENT_CHARS):
        parts.write(line.text)
        if line.problem or parts.tell() > _MAX_DOCUMENT_CHARS:
            problem = line.problem if line.problem != TOO_LONG else None
            fix = "it is too long for a JSON array; put one object on each line, as jq -c '.[]' does"
            raise LlamaKVError(f"{lines.name}, line {line.number}: {problem or fix}")
    return parts.getvalue()


def _json_record(number: int, text: str) -> InputRecord:
    """Parse one row. If it is no valid JSON object, the record has a `problem` and no columns."""
    try:
        value = JSON.decode(text)
        if text.count("{") + text.count("[") > _MAX_DEPTH and _is_too_deep(value):
            raise RecursionError
    except json.JSONDecodeError as error:
        return InputRecord(number, {}, f"the row is not valid JSON ({error.msg}: column {error.colno}); correct it")
    except RecursionError:
        return InputRecord(number, {}, f"the row is nested more than {_MAX_DEPTH} deep; flatten it")
    except ValueError as error:
        return InputRecord(number, {}, str(error))
    if not isinstance(value, dict):
        return InputRecord(number, {}, 'the row is not a JSON object; write it as {"prompt": ...}')
    return InputRecord(number, value)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [child for group in groups for child in group]
    return bool(level)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object, and raise for a key with two values, of which `json` would keep the last in silence."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise LlamaKVError(f"the key {key!r} has two values; keep one")
        found[key] = value
    return found


# This decoder is not strict, since a tab that was typed into a string can mean only one thing.
JSON = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
