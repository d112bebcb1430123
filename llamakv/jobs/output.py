"""What a finished row looks like in the output."""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.answers import AnswerColumns, Result, Shape
from llamakv.jobs.columns import cell_text, json_value
from llamakv.jobs.formats import TYPED_SUFFIXES, UNSUPPORTED_SUFFIXES
from llamakv.jobs.recipe import asks_for_response
from llamakv.jobs.rows import JobInput, Row

OUTPUT_FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "xlsx")
TYPED_FORMATS = ("parquet", "xlsx")
# Names that promise another format. Any name that promises none, such as `out` or `out.txt`, gets JSONL.
_UNWRITABLE = {
    *(suffix[1:] for suffix in (*TYPED_SUFFIXES, *UNSUPPORTED_SUFFIXES) if suffix[1:] not in TYPED_FORMATS),
    *"""
    7z avro br db dbf doc docx dta duckdb geojson gzip h5 hdf5 htm html ini ipc json5 lz4 lzma markdown md mat msgpack
    npy npz numbers odt orc parq pdf pickle pkl pq psv rar rds rtf sav sql sqlite sqlite3 tab tar tex tgz toml xlt xltx
    xml yaml yml zstd
    """.split(),  # noqa: SIM905
}
_DELIMITERS = {"csv": ",", "tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)*([eE][+-]?\d+)?")
# Legal in JSON, but terminals act on the first range, and some readers split lines at the others.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


@dataclass(frozen=True)
class OutputSettings:
    format: str | None = None
    answer_column: str | None = None
    guards_formulas: bool = True


class OutputFormat:
    """By default, the one that `path` is named for."""

    def __init__(self, source: JobInput, path: Path | None, settings: OutputSettings) -> None:
        columns, recipe = source.columns, source.recipe
        name = path.name.lower() if path else ""
        self.is_compressed = name.endswith(".gz")
        suffix = Path(name.removesuffix(".gz")).suffix[1:]
        if suffix in _UNWRITABLE and not settings.format and not recipe.is_first_edition:
            raise LlamaKVError(
                f"cannot write .{suffix} files; end the output's name in .xlsx, .csv, .tsv, .parquet, .json or .jsonl, "
                "or keep the name and choose with --output-format"
            )
        self.format = settings.format or (suffix if suffix in OUTPUT_FORMATS else "jsonl")
        self.is_assembled = self.is_compressed or self.format in ("json", *TYPED_FORMATS)
        """It cannot be appended to, so it is written whole when the job ends."""
        self.columns = list(columns)
        self.guarded_cells = 0
        self.settings = settings
        self._delimiter = _DELIMITERS.get(self.format)
        shape = Shape(not self.format.startswith("json"), bool(self._delimiter) or self.format == "xlsx")
        self.answers = AnswerColumns(columns, recipe, shape, settings.answer_column, rows_have_labels=source.has_labels)
        self.names = self.answers.names
        self.header = b""
        if self._delimiter:
            # Without the mark, Excel reads UTF-8 as the local code page.
            self.header = codecs.BOM_UTF8 + self._table_line([*self.columns, *self.names.values()])

    def render(self, row: Row, result: Result) -> bytes:
        """For a typed format, only the new columns, as JSON."""
        if row.is_openai and self.format.startswith("json"):
            return _json_line(_openai_shape(row, result))
        values = self.answers.values(result, row.line)
        if self.format in TYPED_FORMATS:
            return _json_line(self.answers.typed(values))
        if self._delimiter:
            return self._table_line([*map(row.columns.get, self.columns), *map(values.get, self.names)])
        reasoning = {self.answers.reasoning_name: values["reasoning"]} if any(values.get("reasoning") or ()) else {}
        return _json_line(
            _finite(row.columns) | {name: values.get(field) for field, name in self.names.items()} | reasoning
        )

    def answer_in(self, row: Row, saved: bytes) -> Any:
        """Return the answer column of what `render` gave for `row`."""
        if self._delimiter:
            csv.field_size_limit(max(csv.field_size_limit(), len(saved)))
            cells = next(csv.reader(io.StringIO(saved.decode(), newline=""), delimiter=self._delimiter))
            answer = cells[len(self.columns)]
            return answer[1:] if answer.startswith("'") and _FORMULA.match(answer[1:]) else answer
        record = json.loads(saved)
        if not (row.is_openai and self.format.startswith("json")):
            return record[self.names["answer"]]
        body = record["response"]["body"]
        if "choices" in body:
            return self.answers.values(body, row.line)["answer"]
        calls = [{"function": item} for item in body["output"] if item["type"] == "function_call"]
        messages = [item for item in body["output"] if item["type"] == "message"]
        return json.dumps(calls) if calls else "".join(part["text"] for item in messages for part in item["content"])

    def _table_line(self, values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        csv.writer(line, delimiter=self._delimiter or ",").writerow(self._inert(cell_text(value)) for value in values)
        return line.getvalue().encode("utf-8", "backslashreplace")

    def _inert(self, text: str) -> str:
        text = text.replace("\0", "\\x00")
        if not (self.settings.guards_formulas and _FORMULA.match(text)) or _NEGATIVE_NUMBER.fullmatch(text):
            return text
        self.guarded_cells += 1
        return f"'{text}"


def _openai_shape(row: Row, result: Result) -> dict[str, Any]:
    shape = {"id": f"batch_req_{row.index + 1}", "custom_id": row.columns.get("custom_id")}
    if "error" in result:
        message = f"line {row.line}: {result['error']['message']}"
        return shape | {
            "response": None,
            "error": {"code": result["error"]["type"], "message": message, "line": row.line},
        }
    if asks_for_response(row.columns):
        from llamakv.api.responses import response_for  # It loads llama.cpp.

        result = response_for(row.columns["body"], result)
    return shape | {"response": {"status_code": 200, "request_id": result["id"], "body": result}, "error": None}


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity. Null is what pandas and polars write for them."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json_line(value: dict[str, Any]) -> bytes:
    text = json.dumps(value, ensure_ascii=False, default=json_value)
    return f"{_UNSAFE_IN_JSON.sub(_escaped, text)}\n".encode("utf-8", "backslashreplace")


def _escaped(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"
