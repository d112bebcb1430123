"""What a finished row looks like in the output."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from llamakv.jobs.columns import cell_text, fold
from llamakv.jobs.recipe import asks_for_response
from llamakv.jobs.rows import Row

Result = dict[str, Any]

_DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}
_JSON_FIELDS = ("answer", "finish_reason", "usage", "error")
_TABLE_FIELDS = ("answer", "finish_reason", "prompt_tokens", "cached_tokens", "completion_tokens", "error")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)*([eE][+-]?\d+)?")
# Legal in JSON, but terminals act on the first range, and some readers split lines at the others.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


def token_counts(result: Result) -> dict[str, int]:
    usage = result["usage"]
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "completion_tokens": usage["completion_tokens"],
    }


class OutputFormat:
    """JSONL, or a table if `path` is named like one."""

    def __init__(self, columns: Collection[str], path: Path | None) -> None:
        self._delimiter = _DELIMITER_BY_SUFFIX.get(path.suffix.lower()) if path else None
        self._columns = list(columns)
        fields = [*(_TABLE_FIELDS if self._delimiter else _JSON_FIELDS), *["logprobs"] * ("logprobs" in columns)]
        taken = set(map(fold, columns))
        self.names = {field: _free_name(field, taken) for field in fields}
        self._reasoning_name = _free_name("reasoning_content", taken)
        self.header = b""
        if self._delimiter:
            # Without the mark, Excel reads UTF-8 as the local code page.
            self.header = codecs.BOM_UTF8 + _table_line([*self._columns, *self.names.values()], self._delimiter)

    def render(self, row: Row, result: Result) -> bytes:
        if row.is_openai and not self._delimiter:
            return _json_line(_openai_shape(row, result))
        values = _values(row, result)
        if self._delimiter:
            values["error"] = values.get("error", {}).get("message")
            return _table_line([*map(row.columns.get, self._columns), *map(values.get, self.names)], self._delimiter)
        reasoning = {self._reasoning_name: values["reasoning"]} if any(values.get("reasoning") or ()) else {}
        return _json_line(row.columns | {name: values.get(field) for field, name in self.names.items()} | reasoning)


def _free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"llamakv_{name}"
    return name


def _error_message(row: Row, result: Result) -> str:
    return f"line {row.line}: {result['error']['message']}"


def _values(row: Row, result: Result) -> dict[str, Any]:
    if "error" in result:
        return {"error": {"message": _error_message(row, result), "type": result["error"]["type"], "line": row.line}}
    choices = [
        {
            "answer": _answer(choice),
            "reasoning": choice.get("message", {}).get("reasoning_content"),
            "finish_reason": choice["finish_reason"],
            "logprobs": choice.get("logprobs"),
        }
        for choice in result["choices"]
    ]
    fields = choices[0] if len(choices) == 1 else {name: [choice[name] for choice in choices] for name in choices[0]}
    return token_counts(result) | fields | {"usage": result["usage"]}


def _answer(choice: Result) -> str:
    message = choice.get("message")
    return cell_text(message.get("tool_calls") or message.get("content")) if message else str(choice["text"])


def _openai_shape(row: Row, result: Result) -> dict[str, Any]:
    shape = {"id": f"batch_req_{row.index + 1}", "custom_id": row.columns.get("custom_id")}
    if "error" in result:
        error = {"code": result["error"]["type"], "message": _error_message(row, result), "line": row.line}
        return shape | {"response": None, "error": error}
    if asks_for_response(row.columns):
        from llamakv.api.responses import response_for  # It loads llama.cpp.

        result = response_for(row.columns["body"], result)
    return shape | {"response": {"status_code": 200, "request_id": result["id"], "body": result}, "error": None}


def _json_line(value: dict[str, Any]) -> bytes:
    text = _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))
    return f"{text}\n".encode("utf-8", "backslashreplace")


def _table_line(values: Iterable[Any], delimiter: str) -> bytes:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(_inert(cell_text(value)) for value in values)
    return line.getvalue().encode("utf-8", "backslashreplace")


def _inert(text: str) -> str:
    text = text.replace("\0", "\\x00")
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
