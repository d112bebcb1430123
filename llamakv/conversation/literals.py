"""A value as a model writes it, in JSON, in Python or with quote tokens, as JSON text."""

import ast
import json
import warnings
from typing import Any

import regex

from llamakv.llama.memos import memoized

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
