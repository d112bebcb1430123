"""The JSON files that go with a job: few-shot messages and a schema."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from llamakv.conversation.schemas import json_rule
from llamakv.errors import LlamaKVError
from llamakv.jobs.formats import JSON
from llamakv.text import read_text

_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def _json_values(path: Path | str) -> list[Any]:
    """The values of a JSON or JSONL file, or of text given in its place."""
    text, values, end = read_text(path) if isinstance(path, Path) else path, [], 0
    path = path if isinstance(path, Path) else "--schema"
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = JSON.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise LlamaKVError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}); correct it") from error
    except (ValueError, RecursionError) as error:
        raise LlamaKVError(f"{path}: {error}") from error
    return values


def read_examples(path: Path) -> list[dict[str, Any]]:
    """Messages from a file of messages, lists of messages, or objects with a list under "messages"."""
    messages = []
    for value in _json_values(path):
        group = value.get("messages", value) if isinstance(value, dict) else value
        messages += group if isinstance(group, list) else [group]
    shape = '{"role": "user" or "assistant", "content": "..."}'
    if not messages:
        raise LlamaKVError(f"{path} has no messages; write each as {shape}")
    for number, message in enumerate(messages, start=1):
        is_message = isinstance(message, dict) and message.get("role") in _ROLES
        if not is_message or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise LlamaKVError(f"{path}: entry {number} is not a message; write it as {shape}")
    return messages


def read_schema(path: Path | str) -> dict[str, Any]:
    """A JSON schema, bare or inside OpenAI's `response_format` wrapping."""
    values = _json_values(path)
    path = path if isinstance(path, Path) else "--schema"
    schema = values[0] if len(values) == 1 else None
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and "properties" not in schema:
            schema = schema.get(wrapper, schema)
    keywords = {"type", "properties", "items", "prefixItems", "enum", "const", "oneOf", "anyOf", "allOf", "$ref"}
    if not isinstance(schema, dict) or not keywords & schema.keys():
        raise LlamaKVError(f'{path} is not a JSON schema; write one such as {{"type": "object", "properties": ...}}')
    try:
        json_rule(schema)
    except LlamaKVError as error:
        raise LlamaKVError(f"{path}: {error}") from None
    return schema


def read_labels(listed: str | None, path: Path | None, encoding: str | None) -> tuple[str, ...]:
    """From a list with commas, or a file with one on each line."""
    if listed is not None and path is not None:
        raise LlamaKVError("--labels and --labels-file both give labels; give one of them")
    lines = (read_text(path, encoding) if path else listed or "").strip().splitlines()
    cells = next(csv.reader(lines, skipinitialspace=True)) if len(lines) == 1 else lines
    labels = tuple(filter(None, map(str.strip, cells)))
    if (path or listed is not None) and not 1 < len(labels) == len(set(labels)):
        raise LlamaKVError(f"{path or '--labels'} needs two or more different labels, as in a,b,c or one on each line")
    return labels
