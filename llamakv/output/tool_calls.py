"""A value as a model writes it, in JSON, in Python or with quote tokens, as JSON text.

Reading one tool call from a reply that may still be growing.
"""

import ast
import json
import warnings
from dataclasses import dataclass, field
from typing import Any

import regex

from llamakv.cache.namespaces import compiled, memoized
from llamakv.output.schemas import json_type_of
from llamakv.output.tool_formats import PYTHON_QUOTES, CallFormat, ValueStyle, pattern
from llamakv.output.tools import Toolset

_WORDS = {"True": "true", "False": "false", "None": "null"}


class IncompleteError(Exception):
    """More text could still make it whole."""


class MalformedError(Exception):
    pass


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def loads(text: str) -> Any:
    """Strict JSON, so without NaN."""
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        raise MalformedError from None


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def python_string(body: str) -> str:
    """What is between the quotes. Models leave line breaks and quotes in it unescaped."""
    safe = regex.sub(
        r'\\.|["\n\r]', lambda found: found[0] if len(found[0]) > 1 else dumps(found[0])[1:-1], body, flags=regex.DOTALL
    )
    try:
        return str(json.loads(f'"{safe}"', strict=False))
    except ValueError:
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of an escape that Python does not know, and keeps.
            return str(ast.literal_eval(f'"{safe}"'))
    except (ValueError, SyntaxError):
        return body


@memoized(16)
def _token(quote: str) -> regex.Pattern[str]:
    marker = regex.escape(quote) if len(quote) > 1 else "(?!)"
    return regex.compile(
        rf"""\s*+(?:{marker}(?P<raw>.*?){marker}|(?P<q>["'])(?P<string>(?:[^"'\\]++|\\.|(?!(?P=q)).)*+)(?P=q)"""
        r"|(?P<sign>[][{}:,])|(?P<word>[\w.+\-$@/]++)(?P<is_key>(?=\s*:))?)",
        regex.DOTALL,
    )


def read_literal(text: str, start: int, quote: str = "") -> tuple[str, int]:
    """The JSON for the value at `start`, and where that ends. Valid JSON is kept as it is written."""
    tokens: list[regex.Match[str]] = []
    position, depth = start, 0
    while depth or not tokens:
        token = _token(quote).match(text, position, partial=True)
        if token is None:
            raise MalformedError
        if token.partial or (token["word"] and token.end() == len(text)):
            raise IncompleteError
        tokens.append(token)
        position, depth = token.end(), depth + (token["sign"] in ("{", "[")) - (token["sign"] in ("}", "]"))
        if depth < 0:
            raise MalformedError
    written = text[start:position].strip()
    try:
        loads(written)
    except MalformedError:
        written = dumps(loads(" ".join(_as_json(token, is_nested=len(tokens) > 1) for token in tokens)))
    return written, position


def _as_json(token: regex.Match[str], *, is_nested: bool) -> str:
    if token["raw"] is not None:
        return dumps(token["raw"])
    if token["string"] is not None:
        return dumps(python_string(token["string"]))
    word: str = token["word"] or token["sign"]
    return dumps(word) if token["is_key"] is not None and is_nested else _WORDS.get(word, word)


_NAME = r"[\w.\-]++"
_KEY = r"""[^\s<>"'=(){}[\],:]++"""
_ARGUMENT_FIELDS = ("arguments", "parameters", "args")


@dataclass
class ReadCall:
    name: str = ""
    """Empty until all that comes before the arguments has been read."""
    arguments: str = ""
    """JSON text, or its start."""
    id: str | None = None
    labels: list[str] = field(default_factory=list)
    """The ids and numbers that the model gave the call."""
    end: int | None = None
    """None while it is unfinished."""


def read_call(calls: CallFormat, opening: str, tools: Toolset, text: str, start: int) -> ReadCall | None:
    """The call whose `opening` gap is at `start`, as far as it goes. None if this cannot become one."""
    reader = _CallReader(calls, tools, text, start)
    try:
        reader.read(opening)
    except IncompleteError:
        pass
    except MalformedError:
        return None
    return reader.call


def _one_of(names: list[str], other: str) -> str:
    odd = sorted((name for name in names if not regex.fullmatch(other, name)), key=len, reverse=True)
    return f"(?:{'|'.join([*map(regex.escape, odd), other])})"


def _padding(space: str) -> str:
    """White space next to a string belongs to it, except for what the template puts there."""
    return f"(?:{regex.escape(space)})?" if space else ""


class _CallReader:
    def __init__(self, calls: CallFormat, tools: Toolset, text: str, start: int) -> None:
        self.call = ReadCall()
        self._format = calls
        self._tools = tools
        self._text = text
        self._position = start

    def read(self, opening: str) -> None:
        calls = self._format
        if calls.arguments == "object":
            self._take(rf"{pattern(opening)}\s*(?=\{{)")
            self._read_object()
        else:
            name = self._take(rf"{pattern(opening)}\s*(?P<name>{_one_of(self._tools.names, _NAME)})(?=.)")["name"]
            self._check_name(name)
            (self._read_json if calls.arguments == "json" else self._read_keys)(name)
        self.call.end = self._position

    def _check_name(self, name: object) -> None:
        if not isinstance(name, str) or not name or (self._format.is_bare and name not in self._tools.names):
            raise MalformedError

    def _take(self, source: str) -> regex.Match[str]:
        found = compiled(rf"\s*{source}").match(self._text, self._position, partial=True)
        if found is None:
            raise MalformedError
        if found.partial:
            raise IncompleteError
        captures = found.capturesdict()
        self.call.labels += captures.get("label", [])
        self.call.id = next(iter(captures.get("id", [])), self.call.id)
        self._position = found.end()
        return found

    def _literal(self) -> str:
        value, self._position = read_literal(self._text, self._position, self._format.quote)
        return value

    def _read_json(self, name: str) -> None:
        self._take(rf"{pattern(self._format.after_name)}\s*(?=\{{)")
        self.call.name, self.call.arguments = name, self._text[self._position :]
        self.call.arguments = self._literal()
        self._take(pattern(self._format.call_end))

    def _read_object(self) -> None:
        whole = loads(self._literal())
        self._check_name(whole.get("name"))
        arguments: Any = next((whole[name] for name in _ARGUMENT_FIELDS if name in whole), {})
        arguments = loads(arguments) if isinstance(arguments, str) else arguments
        # Otherwise it would be a call with its arguments lost, or some other object with a name.
        has_others = whole.keys() - {"name", "id", "type", *_ARGUMENT_FIELDS}
        if has_others or not isinstance(arguments, dict):
            raise MalformedError
        self.call.name, self.call.arguments = whole["name"], dumps(arguments)
        self._take(pattern(self._format.call_end))

    def _read_keys(self, name: str) -> None:
        calls, call = self._format, self.call
        # The longest first, since one style's start can begin with another's.
        styles = sorted(calls.values, key=lambda style: -len(style.start))
        starts = "|".join(f"(?P<style{index}>{pattern(style.start)})" for index, style in enumerate(styles))
        key = rf"\s*(?P<key>{_one_of(self._tools.keys_of(name), _KEY)})\s*(?:{starts})"
        found = self._take(f"(?:{pattern(calls.after_name)}{key}|{pattern(calls.without_arguments)})")
        call.name, call.arguments = name, "{"
        following = rf"(?:{pattern(calls.next_key)}{key}|{pattern(calls.call_end)})"
        while found["key"] is not None:
            style = next(each for index, each in enumerate(styles) if found[f"style{index}"] is not None)
            self._await_longer_start(styles, found)
            call.arguments += ", " * (call.arguments != "{") + dumps(found["key"]) + ": "
            self._read_value(style, self._tools.types_of(name, found["key"]), following)
            found = self._take(following)
        call.arguments += "}"

    def _await_longer_start(self, styles: list[ValueStyle], found: regex.Match[str]) -> None:
        starts = (compiled(rf"\s*{pattern(style.start)}.") for style in styles)
        if any((each := start.match(self._text, found.end("key"), partial=True)) and each.partial for start in starts):
            raise IncompleteError

    def _read_value(self, style: ValueStyle, types: set[str], following: str) -> None:
        if self._format.quote and style.kind == "other":
            self.call.arguments += self._literal()
            return
        is_string = style.kind == "string" or (style.kind == "either" and types == {"string"})
        is_python = self._format.quote in PYTHON_QUOTES
        opening = compiled(_padding(style.start[len(style.start.rstrip()) :])).match(self._text, self._position)
        start = opening.end() if opening else self._position
        ending = _padding(style.end[: len(style.end) - len(style.end.lstrip())]) + pattern(style.end)
        if is_python:
            # An escaped quote ends nothing, and neither does the one in `print('a')`.
            ending, following = rf"(?<!(?<!\\)\\(?:\\\\)*){ending}", rf"{following}(?(key)|\s*[],])"
        # A value may hold the text that ends one, unless another key or the call's end comes after that.
        end = compiled(rf"{ending}(?=\s*{following})").search(self._text, start, partial=True)
        value = self._text[start : end.start() if end else None]
        if end is None or end.partial:
            self.call.arguments += dumps(value)[:-1] if is_string and not is_python else ""
            raise IncompleteError
        self._position = end.end()
        self.call.arguments += (
            dumps(python_string(value) if is_python else value) if is_string else _typed(value, types)
        )


def _typed(value: str, types: set[str]) -> str:
    """An unquoted value is a string, unless it reads as other JSON that the tool takes there."""
    try:
        literal, end = read_literal(value + " ", 0)
    except (IncompleteError, MalformedError):
        return dumps(value)
    kind = json_type_of(loads(literal))
    is_taken = kind != "string" and (kind in types or "string" not in types)
    return literal if is_taken and not value[end:].strip() else dumps(value)
