"""Prompts made from a record's columns."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import find_column, missing_column

# Quotes cannot be part of a name, so a JSON example needs no escaping.
_FIELD = r"\{(?P<name>[ \t]*[^\s{}\"'][^{}\"\n]*)\}|(?P<unclosed>\{\w+)"
_ESCAPE = r"(?P<brace>\{\{|\}\})|"


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Template:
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
