"""A record's columns: matching their names as people type them, and putting their values into a template."""

import json
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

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


def listed(columns: Collection[str]) -> str:
    names = [repr(column[:60]) for column in list(columns)[:_MOST_LISTED]]
    return ", ".join(names + ["..."] * (len(columns) > _MOST_LISTED))


def missing_column(name: str, columns: Collection[str], source: str) -> LlamaKVError:
    return LlamaKVError(f"{source} has no column {name!r}; in --template, use its columns: {listed(columns)}")


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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
            column = find_column(name, record)
            if column is None:
                raise missing_column(name, record, "the row")
            values[name] = cell_text(record[column])
        if not any(value.strip() for value in values.values()):
            raise LlamaKVError(f"the row has nothing in {', '.join(map(repr, values))}; fill it in or delete it")
        return self._pattern.sub(lambda m: values[m["name"].strip()] if m["name"] else m[0][0], self.text)
