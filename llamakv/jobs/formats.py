"""Telling JSONL, CSV and text apart, and reading the records of JSONL and text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import InputRecord, RowTemplate, fold
from llamakv.jobs.lines import Lines
from llamakv.jobs.table import DELIMITERS

FORMATS = ("jsonl", "csv", "text")
TEXT_COLUMN = "text"

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_STARTS_AS_JSON = re.compile(r"""\{\s*(["']|$)|\[\s*(\{|$)""")
_STARTS_AS_DOCUMENT = re.compile(r"\{$|\[\s*(\{|$)")
# Far below the interpreter's recursion limit, so that what was read can also be written and sent to a worker.
_MAX_DEPTH = 100


def _first_line(lines: Lines) -> str:
    return next((text for line in lines if (text := line.text.strip())), "")


def detect_format(lines: Lines, template: RowTemplate | None) -> str:
    if known := _BY_SUFFIX.get(Path(lines.name).suffix.lower()):
        return known
    first = _first_line(lines)
    if _STARTS_AS_JSON.match(first):
        return "jsonl"
    if template is None:
        return "text"
    titles = [fold(cell).strip('"') for cell in re.split(f"[{DELIMITERS}]", first)]
    return "text" if set(map(fold, template.names)) == {TEXT_COLUMN} and TEXT_COLUMN not in titles else "csv"


def text_records(lines: Lines) -> Iterator[InputRecord]:
    for line in lines:
        if line.problem or line.text.strip():
            yield InputRecord(line.number, {TEXT_COLUMN: line.text.strip()}, line.problem)


def json_records(lines: Lines) -> Iterator[InputRecord]:
    if _STARTS_AS_DOCUMENT.match(_first_line(lines)):
        raise LlamaKVError(
            f"{lines.name} is a JSON array or indented JSON; put one object on each line, "
            "as jq -c '.[]' does for an array and jq -c . for objects"
        )
    for line in lines:
        if line.problem:
            yield InputRecord(line.number, {}, line.problem)
        elif text := line.text.strip():
            yield _json_record(line.number, text)


def _json_record(number: int, text: str) -> InputRecord:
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
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise LlamaKVError(f"the key {key!r} has two values; keep one")
        found[key] = value
    return found


# Not strict: a tab typed into a string can mean only one thing.
JSON = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
