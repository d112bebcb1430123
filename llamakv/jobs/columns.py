"""A record's columns: matching their names as people type them, and putting their values into a template."""

import base64
import decimal
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from llamakv.errors import LlamaKVError

_MOST_LISTED = 30

# Quotes cannot be part of a name, so a JSON example needs no escaping.
_FIELD = r"\{(?P<name>[ \t]*[^\s{}\"'][^{}\"\n]*)\}|(?P<unclosed>\{\w+)"
_ESCAPE = r"(?P<brace>\{\{|\}\})|"


class InputRecord(NamedTuple):
    line: int
    columns: dict[str, Any]
    problem: str | None = None


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column called `name`: exactly, or else but for case and spacing."""
    if name in columns:
        return name
    folded = fold(name)
    matches = [column for column in columns if fold(column) == folded]
    if len(matches) > 1:
        raise LlamaKVError(f"{name!r} could be any of the columns {listed(matches)}; spell it exactly")
    return matches[0] if matches else None


def column_of(name: str, columns: Collection[str]) -> str | None:
    """The column that a template's `name` reads: its own, or for `ticket.body`, the one that holds that."""
    starts = (name.rsplit(".", count)[0] for count in range(name.count(".") + 1))
    return next((column for start in starts if (column := find_column(start, columns)) is not None), None)


def _value_at(name: str, record: Any) -> Any:
    """Raises LookupError if there is none."""
    if isinstance(record, str) and record.lstrip().startswith(("{", "[")):  # A table keeps JSON as text.
        with suppress(ValueError, RecursionError):
            record = json.loads(record)
    if isinstance(record, Iterable) and not isinstance(record, Mapping | str | bytes):
        record = {str(index): item for index, item in enumerate(record)}
    if not isinstance(record, Mapping):
        raise LookupError(name)
    if not all(isinstance(key, str) for key in record):  # A data frame's cell may have any keys.
        record = {str(key): value for key, value in record.items()}
    if (column := column_of(name, record)) is None:
        raise LookupError(name)
    rest = name.split(".", column.count(".") + 1)[column.count(".") + 1 :]
    return _value_at(rest[0], record[column]) if rest and record[column] is not None else record[column]


def json_value(value: Any) -> Any:
    """For the cells of typed tables: times, decimals, bytes and arrays."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"  # `str` writes a zero with 18 places as 0E-18.
    return value.tolist() if hasattr(value, "tolist") else str(value)


def json_digest(value: Any) -> bytes:
    """Return a hash of the value as JSON. Journals store these hashes, so they must not change."""
    return xxhash.xxh3_128_digest(json.dumps(value, default=json_value).encode())


def listed(columns: Collection[str]) -> str:
    names = [repr(column[:60]) for column in list(columns)[:_MOST_LISTED]]
    return ", ".join(names + ["..."] * (len(columns) > _MOST_LISTED))


def missing_column(name: str, columns: Collection[str], source: str) -> LlamaKVError:
    return LlamaKVError(f"{source} has no column {name!r}; in --template, use its columns: {listed(columns)}")


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    value = value if isinstance(value, str | int | float | list | dict | tuple) else json_value(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=json_value)


class RowTemplate:
    """Text in which `{name}` stands for a column, and `{{` and `}}` for braces."""

    def __init__(self, text: str) -> None:
        self.text = text
        # Nested JSON ends in "}}" but never holds "{{", so that tells whether the author doubles braces.
        self._pattern = re.compile(_ESCAPE + _FIELD if "{{" in text else _FIELD)
        found = list(self._pattern.finditer(text))
        for match in found:
            if match["unclosed"]:
                raise LlamaKVError(f"the template never closes {match[0]!r}; add }}, or write {{{{ for a plain brace")
        self.names = list(dict.fromkeys(match["name"].strip() for match in found if match["name"]))
        if not self.names:
            raise LlamaKVError(
                "the template names no column, so all rows would be alike; write {column} with single braces, "
                "or use --template-file to read a file"
            )

    def render(self, record: Mapping[str, Any]) -> str:
        values = {}
        for name in self.names:
            try:
                value = _value_at(name, record)
                # Some writers of Parquet store text as bytes, and no model could answer about their Base64.
                values[name] = value.decode() if isinstance(value, bytes) else cell_text(value)
            except UnicodeError:
                raise LlamaKVError(f"the row's {name!r} is bytes that are not UTF-8; make it text") from None
            except LookupError:
                raise missing_column(name, record, "the row") from None
        if not any(value.strip() for value in values.values()):
            raise LlamaKVError(f"the row has nothing in {', '.join(map(repr, values))}; fill it in or delete it")
        return self._pattern.sub(lambda m: values[m["name"].strip()] if m["name"] else m[0][0], self.text)
