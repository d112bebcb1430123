"""The columns of an input record: finding them by name as people type it, and putting their values into a template."""

import base64
import decimal
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from llamakv.errors import LlamaKVError

MAX_COLUMNS = 16_000
_MOST_LISTED = 30

# Quotes cannot be part of a name, so a JSON example needs no escaping.
_PLACEHOLDER = r"\{(?P<name>[ \t]*[^\s{}\"'][^{}\"\n]*)\}|(?P<unclosed>\{\w+)"
_DOUBLED_BRACE = r"\{\{|\}\}|"


class InputRecord(NamedTuple):
    """One row as the input file has it. `problem` says why it cannot be read, and is None for a good row."""

    line: int
    columns: dict[str, Any]
    problem: str | None = None


class RowTemplate:
    """The text of a row's user message, in which `{name}` stands for a column, and `{{` and `}}` for braces.

    `names` lists each placeholder once.
    """

    def __init__(self, text: str, *, needs_column: bool = True) -> None:
        self.text = text
        # Nested JSON ends in "}}" but never holds "{{", so that tells whether the author doubles braces.
        self._pattern = re.compile(_DOUBLED_BRACE + _PLACEHOLDER if "{{" in text else _PLACEHOLDER)
        found = list(self._pattern.finditer(text))
        for match in found:
            if match["unclosed"]:
                raise LlamaKVError(f"the template never closes {match[0]!r}; add }}, or write {{{{ for a plain brace")
        self.names = list(dict.fromkeys(match["name"].strip() for match in found if match["name"]))
        if needs_column and not self.names:
            raise LlamaKVError(
                "the template names no column, so all rows would be alike; write {column} with single braces, "
                "or use --template-file to read a file"
            )

    def values(self, record: Mapping[str, Any]) -> dict[str, str]:
        """Return a record's text for each name. Raise `LlamaKVError` if one is missing or not text."""
        values = {}
        for name in self.names:
            try:
                value = none_if_nan(value_at(name, record))
                # Some writers of Parquet store text as bytes, and no model could answer about their Base64.
                values[name] = value.decode() if isinstance(value, bytes) else cell_text(value)
            except UnicodeError:
                raise LlamaKVError(f"the row's {name!r} is bytes that are not UTF-8; make it text") from None
            except LookupError:
                raise missing_column(name, record, "the row") from None
        return values

    def filled(self, values: Mapping[str, str]) -> str:
        """Return the text with these values for its names."""
        # A match without a name is a doubled brace.
        return self._pattern.sub(lambda m: values[m["name"].strip()] if m["name"] else m[0][0], self.text)

    def reordered(self, names: Sequence[str]) -> "RowTemplate":
        """Return the template with its placeholders in the order of `names`, and the words between them in place."""
        placed = [match["name"].strip() for match in self._pattern.finditer(self.text) if match["name"]]
        moved = iter(sorted(placed, key=names.index))
        return RowTemplate(self._pattern.sub(lambda m: f"{{{next(moved)}}}" if m["name"] else m[0], self.text))


def value_at(name: str, record: Any) -> Any:
    """Return the value at a dotted `name` in nested mappings, lists or JSON text, or raise LookupError."""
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
    value = record[column]
    inner_names = name.split(".")[column.count(".") + 1 :]
    return value_at(".".join(inner_names), value) if inner_names and value is not None else value


# Names


def fold(name: str) -> str:
    """Return a name without the differences that people overlook: case, spacing and Unicode's variant forms."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Return the column called `name`, exactly or else when folded. Return None for none, and raise for several."""
    if name in columns:
        return name
    folded = fold(name)
    matches = [column for column in columns if fold(column) == folded]
    if len(matches) > 1:
        raise LlamaKVError(f"{name!r} could be any of the columns {listed(matches)}; spell it exactly")
    return matches[0] if matches else None


def column_of(name: str, columns: Collection[str]) -> str | None:
    """Return the column that a template's `name` reads, or None. For `ticket.body` that may be `ticket`."""
    while (column := find_column(name, columns)) is None and "." in name:
        name = name.rpartition(".")[0]
    return column


def absent_names(names: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Return those of a template's names that none of the columns provides."""
    folded = set(map(fold, columns))
    return [name for name in names if not column_of(fold(name), folded)]


def missing_column(name: str, columns: Collection[str], source: str) -> LlamaKVError:
    return LlamaKVError(f"{source} has no column {name!r}; in --template, use its columns: {listed(columns)}")


def listed(columns: Collection[str]) -> str:
    """Return the first columns' names, quoted, for a message."""
    names = ", ".join(repr(column[:60]) for column in list(columns)[:_MOST_LISTED])
    return f"{names}, ..." if len(columns) > _MOST_LISTED else names


# Values


def cell_text(value: Any) -> str:
    """Return a cell as text. A missing value is empty, and a number or a nested value is JSON."""
    if value is None:
        return ""
    if not isinstance(value, str | int | float | list | dict | tuple):
        value = json_value(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=json_value)


def json_value(value: Any) -> Any:
    """Return what JSON can hold of a typed table's cell, such as a time, a decimal, bytes or an array."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"  # `str` writes a zero with 18 places as 0E-18.
    return value.tolist() if hasattr(value, "tolist") else str(value)


def json_digest(value: Any) -> bytes:
    """Return a hash of the value as JSON. Journals store these hashes, so they must not change."""
    return xxhash.xxh3_128_digest(json_bytes(value))


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, default=json_value).encode()


def none_if_nan(value: Any) -> Any:
    """Return None for a NaN, which is how data frames spell an empty cell, and any other value as it is."""
    return None if isinstance(value, float) and math.isnan(value) else value
