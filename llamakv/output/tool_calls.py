"""Reads one tool call from a reply that may still be growing, and gives its arguments as JSON text.

`read_call` follows the gaps of a `CallFormat`. `_read_literal` reads the values between them, which models write in
JSON, in Python, or with special tokens for quotes.
"""

import ast
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import regex

from llamakv.cache.namespaces import compiled, memoized
from llamakv.output.schemas import json_type_of
from llamakv.output.tool_formats import PYTHON_QUOTES, CallFormat, ValueStyle, gap_pattern
from llamakv.output.tools import Toolset

_NAME = r"[\w.\-]++"
_KEY = r"""[^\s<>"'=(){}[\],:]++"""
_ARGUMENT_FIELDS = ("arguments", "parameters", "args")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_DEPTH_CHANGES = {"{": 1, "[": 1, "}": -1, "]": -1}


class MalformedError(Exception):
    """The text is not what was expected, and more text cannot change that."""


class _IncompleteError(Exception):
    """The text ends too early, and more text could still make it whole."""


@dataclass
class ReadCall:
    """As much of a tool call as has been read."""

    name: str = ""
    """The tool's name. It is empty until all that comes before the arguments has been read."""
    arguments: str = ""
    """The arguments as JSON text, or the start of that."""
    id: str | None = None
    """The id that the model gave the call, if its format has one."""
    end: int | None = None
    """Where the call ends in the text. None means that it is unfinished."""


def read_call(call_format: CallFormat, opening: str, tools: Toolset, text: str, start: int) -> ReadCall | None:
    """Read the call whose `opening` gap is at `start`, as far as it goes. Return None if this cannot become a call."""
    reader = _CallReader(call_format, tools, text, start)
    try:
        with suppress(_IncompleteError):
            reader.read(opening)
    except MalformedError:
        return None
    return reader.call


def name_start(opening: str, text: str, start: int) -> int | None:
    """Return where the `opening` gap that is at `start` ends, or None while that is not whole."""
    found = compiled(rf"\s*{gap_pattern(opening)}").match(text, start)
    return found.end() if found else None


class _CallReader:
    """A cursor over the text, which fills in `call` as it goes. Any step may raise either of this module's errors."""

    def __init__(self, call_format: CallFormat, tools: Toolset, text: str, start: int) -> None:
        self.call = ReadCall()
        self._format = call_format
        self._tools = tools
        self._text = text
        self._position = start

    def read(self, opening: str) -> None:
        if self._format.arguments == "object":
            self._take(rf"{gap_pattern(opening)}\s*(?=\{{)")
            self._read_object()
        elif self._format.arguments == "json":
            self._read_json(self._read_name(opening))
        else:
            self._read_keys(self._read_name(opening))
        self.call.end = self._position

    def _read_name(self, opening: str) -> str:
        found = self._take(rf"{gap_pattern(opening)}\s*(?P<name>{_known_or(self._tools.names, _NAME)})(?=.)")
        return self._checked_name(found["name"])

    def _checked_name(self, name: object) -> str:
        if not isinstance(name, str) or not name or (self._format.is_bare and name not in self._tools.names):
            raise MalformedError
        return name

    def _take(self, pattern: str) -> regex.Match[str]:
        """Move past any white space and a match of `pattern`, and note the call's id if the match has it."""
        found = compiled(rf"\s*{pattern}").match(self._text, self._position, partial=True)
        if found is None:
            raise MalformedError
        if found.partial:
            raise _IncompleteError
        self.call.id = next(iter(found.capturesdict().get("id", [])), self.call.id)
        self._position = found.end()
        return found

    def _take_literal(self) -> str:
        value, self._position = _read_literal(self._text, self._position, self._format.quote)
        return value

    def _read_json(self, name: str) -> None:
        self._take(rf"{gap_pattern(self._format.after_name)}\s*(?=\{{)")
        # While the JSON is unfinished, all the rest of the text is its start.
        self.call.name, self.call.arguments = name, self._text[self._position :]
        self.call.arguments = self._take_literal()
        self._take(gap_pattern(self._format.call_end))

    def _read_object(self) -> None:
        whole = strict_loads(self._take_literal())
        name = self._checked_name(whole.get("name"))
        arguments: Any = next((whole[field] for field in _ARGUMENT_FIELDS if field in whole), {})
        arguments = strict_loads(arguments) if isinstance(arguments, str) else arguments
        # With further keys, it would be a call with its arguments lost, or some other object with a name.
        if whole.keys() - {"name", "id", "type", *_ARGUMENT_FIELDS} or not isinstance(arguments, dict):
            raise MalformedError
        self.call.name, self.call.arguments = name, _dumps(arguments)
        self._take(gap_pattern(self._format.call_end))

    def _read_keys(self, name: str) -> None:
        call_format = self._format
        call = self.call
        # The longest comes first, since one style's start can begin with another's.
        styles = sorted(call_format.values, key=lambda style: -len(style.start))
        starts = "|".join(f"(?P<style{index}>{gap_pattern(style.start)})" for index, style in enumerate(styles))
        key = rf"\s*(?P<key>{_known_or(self._tools.keys_of(name), _KEY)})\s*(?:{starts})"
        found = self._take(
            f"(?:{gap_pattern(call_format.after_name)}{key}|{gap_pattern(call_format.without_arguments)})"
        )
        call.name, call.arguments = name, "{"
        next_key_or_end = rf"(?:{gap_pattern(call_format.next_key)}{key}|{gap_pattern(call_format.call_end)})"
        while found["key"] is not None:
            style = next(each for index, each in enumerate(styles) if found[f"style{index}"] is not None)
            self._check_style_is_certain(styles, found.end("key"))
            separator = "" if call.arguments == "{" else ", "
            call.arguments += f"{separator}{_dumps(found['key'])}: "
            self._read_value(style, self._tools.types_of(name, found["key"]), next_key_or_end)
            found = self._take(next_key_or_end)
        call.arguments += "}"

    def _check_style_is_certain(self, styles: list[ValueStyle], key_end: int) -> None:
        """Raise `_IncompleteError` while the text after a key could still become the start of another style."""
        for style in styles:
            found = compiled(rf"\s*{gap_pattern(style.start)}.").match(self._text, key_end, partial=True)
            if found and found.partial:
                raise _IncompleteError

    def _read_value(self, style: ValueStyle, types: set[str], following: str) -> None:
        """Add one value to the arguments. `types` are those of its schema, and `following` matches what comes next."""
        if self._format.quote and style.kind == "other":
            self.call.arguments += self._take_literal()
            return
        is_string = style.kind == "string" or (style.kind == "either" and types == {"string"})
        is_python = self._format.quote in PYTHON_QUOTES
        # White space next to a string belongs to it, except for what the template puts there.
        padding = style.start[len(style.start.rstrip()) :]
        start = self._position + len(padding) if self._text.startswith(padding, self._position) else self._position
        ending = gap_pattern(style.end)
        if padding := style.end.removesuffix(style.end.lstrip()):
            ending = f"(?:{regex.escape(padding)})?{ending}"
        if is_python:
            # An escaped quote ends nothing, and neither does the one in `print('a')`.
            ending = rf"(?<!(?<!\\)\\(?:\\\\)*){ending}"
            following = rf"{following}(?(key)|\s*[],])"
        # A value may hold the text that ends one, unless another key or the call's end comes after that.
        end = compiled(rf"{ending}(?=\s*{following})").search(self._text, start, partial=True)
        value = self._text[start : end.start() if end else None]
        if end is None or end.partial:
            if is_string and not is_python:
                self.call.arguments += _dumps(value)[:-1]
            raise _IncompleteError
        self._position = end.end()
        if is_string and is_python:
            value = _unescaped(value)
        self.call.arguments += _dumps(value) if is_string else _typed(value, types)


def _known_or(names: list[str], usual: str) -> str:
    """Return a pattern that matches the `usual` one, and also those of the `names` that do not fit it."""
    unusual = sorted((name for name in names if not regex.fullmatch(usual, name)), key=len, reverse=True)
    return f"(?:{'|'.join([*map(regex.escape, unusual), usual])})"


def _typed(value: str, types: set[str]) -> str:
    """Return an unquoted value as JSON. It is a string, unless it reads as another of the `types` that it may have."""
    try:
        literal, end = _read_literal(value + " ", 0)
    except (_IncompleteError, MalformedError):
        return _dumps(value)
    kind = json_type_of(strict_loads(literal))
    is_allowed = kind != "string" and (kind in types or "string" not in types)
    return literal if is_allowed and not value[end:].strip() else _dumps(value)


def _read_literal(text: str, start: int, quote: str = "") -> tuple[str, int]:
    """Return the value at `start` as JSON, and where it ends. Valid JSON is kept as it is written.

    `quote` is a marker that the model writes around strings.
    """
    tokens: list[regex.Match[str]] = []
    position = start
    depth = 0
    while depth or not tokens:
        token = _literal_token(quote).match(text, position, partial=True)
        if token is None:
            raise MalformedError
        if token.partial or (token["word"] and token.end() == len(text)):
            raise _IncompleteError
        tokens.append(token)
        position = token.end()
        depth += _DEPTH_CHANGES.get(token["sign"], 0)
        if depth < 0:
            raise MalformedError
    written = text[start:position].strip()
    try:
        strict_loads(written)
    except MalformedError:
        written = _dumps(strict_loads(" ".join(_as_json(token, is_nested=len(tokens) > 1) for token in tokens)))
    return written, position


@memoized(16)
def _literal_token(quote: str) -> regex.Pattern[str]:
    """Return the pattern of one token of a literal: a string between markers or quotes, a sign, or a bare word."""
    marker = regex.escape(quote) if len(quote) > 1 else "(?!)"
    return regex.compile(
        rf"""\s*+(?:{marker}(?P<raw>.*?){marker}|(?P<q>["'])(?P<string>(?:[^"'\\]++|\\.|(?!(?P=q)).)*+)(?P=q)"""
        r"|(?P<sign>[][{}:,])|(?P<word>[\w.+\-$@/]++)(?P<is_key>(?=\s*:))?)",
        regex.DOTALL,
    )


def _as_json(token: regex.Match[str], *, is_nested: bool) -> str:
    if token["raw"] is not None:
        return _dumps(token["raw"])
    if token["string"] is not None:
        return _dumps(_unescaped(token["string"]))
    word: str = token["word"] or token["sign"]
    return _dumps(word) if token["is_key"] is not None and is_nested else _PYTHON_WORDS.get(word, word)


def _unescaped(body: str) -> str:
    """Return the value of a JSON or Python string, given the text between its quotes."""
    # Models leave line breaks and quotes unescaped.
    safe = regex.sub(r'(?s)(\\.)|["\n\r]', lambda found: found[1] or _dumps(found[0])[1:-1], body)
    with suppress(ValueError):
        return str(json.loads(f'"{safe}"', strict=False))
    with suppress(ValueError, SyntaxError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of an escape that it does not know, and keeps it.
        return str(ast.literal_eval(f'"{safe}"'))
    return body


def strict_loads(text: str) -> Any:
    """Parse strict JSON, which has no NaN or Infinity. Raise `MalformedError` for anything else."""
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        raise MalformedError from None


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def _dumps(value: Any) -> str:
    """Return a value as JSON, in which half of a surrogate pair stays escaped."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
