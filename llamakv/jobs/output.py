"""The format of a job's output, and each finished row as bytes in it.

JSONL, CSV and TSV are just those bytes, one row after another. `assembly` builds the other formats from them.
"""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.answers import AnswerColumns, Result, RowResults
from llamakv.jobs.columns import cell_text, json_value
from llamakv.jobs.rows import JobInput, Row
from llamakv.jobs.spec import asks_for_response
from llamakv.jobs.text_input import TYPED_SUFFIXES, UNSUPPORTED_SUFFIXES

OUTPUT_FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "xlsx")
TYPED_FORMATS = ("parquet", "xlsx")
"""The binary formats, whose cells have types."""
# These names promise a format that llamakv cannot write.
# Any name that promises none, such as `out` or `out.txt`, gets JSONL.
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
# These are legal in JSON, but terminals act on the first range, and some readers split lines at the others.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


@dataclass(frozen=True)
class OutputSettings:
    """How to write a job's output. A `format` of None is the one that the output's name asks for."""

    format: str | None = None
    answer_column: str | None = None
    guards_formulas: bool = True
    has_probabilities: bool = False
    """Whether each label's probability gets a column."""
    parses_json: bool = True
    """Whether an answer under a schema is parsed: each property gets a column, and a table's string has no quotes."""
    earlier_format: str | None = None
    """The format that a resumed job began in. It holds if the output's name promises one that cannot be written."""


class OutputFormat:
    """The format and the columns of one job's output. A `path` of None is standard output."""

    def __init__(self, source: JobInput, path: Path | None, settings: OutputSettings) -> None:
        name = path.name.lower() if path else ""
        self.format = settings.format or _format_of(name.removesuffix(".gz"), settings.earlier_format)
        self.is_json = self.format in ("json", "jsonl")
        self.is_compressed = name.endswith(".gz")
        self.is_assembled = self.is_compressed or self.format in ("json", *TYPED_FORMATS) or source.spec.is_calibrated
        """Whether the output cannot be appended to, and so is written whole when the job ends."""
        self.delimiter = _DELIMITERS.get(self.format)
        self.columns = list(source.columns)
        """The input's columns, which come before the new ones."""
        self.guarded_cells = 0
        self.cut_cells = 0
        self.settings = settings
        self.answers = AnswerColumns(
            self.columns,
            source.spec if settings.parses_json else replace(source.spec, schema=None),
            settings.answer_column,
            is_table=not self.is_json,
            is_flat=self.format in ("csv", "tsv", "xlsx"),
            rows_have_labels=source.has_labels,
            has_probabilities=settings.has_probabilities,
        )
        self.names = self.answers.names
        """The name of each new column, by its field."""
        self.header = b""
        if self.delimiter:
            # Without the mark, Excel reads UTF-8 as the local code page.
            self.header = codecs.BOM_UTF8 + self._table_line([*self.columns, *self.names.values()])

    def render(self, row: Row, results: RowResults) -> bytes:
        """Return a finished row as bytes.

        That is the row's line in the output. For Parquet and Excel it is only the new columns, as a line of JSON.
        """
        if row.is_openai and self.is_json:
            return _json_line(_openai_shape(row, results[""]))
        if self.format in TYPED_FORMATS:
            return _json_line(self.answers.typed_values(results, row.line))
        values = self.answers.values(results, row.line)
        if self.delimiter:
            return self._table_line([*map(row.columns.get, self.columns), *map(values.get, self.names)])
        record = _finite(row.columns) | {name: values.get(field) for field, name in self.names.items()}
        for field, name in self.answers.reasoning_names.items():
            # Several choices give a list, whose items may all be None.
            if any(values.get(field) or ()):
                record[name] = values[field]
        return _json_line(record)

    def read_back(self, row: Row, text: bytes) -> dict[str, Any]:
        """Return the new values by field, from the `text` that `render` made of a row. Those of CSV are all text."""
        if self.delimiter:
            csv.field_size_limit(max(csv.field_size_limit(), len(text)))
            cells = next(csv.reader(io.StringIO(text.decode(), newline=""), delimiter=self.delimiter))
            return dict(zip(self.names, map(self._unguarded, cells[len(self.columns) :]), strict=True))
        record = json.loads(text)
        if not (row.is_openai and self.is_json):
            return {field: record[name] for field, name in self.names.items()}
        body = record["response"]["body"] if record["response"] else {}
        return self.answers.values({"": body}, row.line) if "choices" in body else {}

    def _table_line(self, values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        csv.writer(line, delimiter=self.delimiter or ",").writerow(self._guarded(cell_text(value)) for value in values)
        return line.getvalue().encode("utf-8", "backslashreplace")

    def _guarded(self, text: str) -> str:
        """Return a CSV cell's text with a leading `'` if a spreadsheet would run it as a formula, and count that."""
        text = text.replace("\0", "\\x00")
        if not (self.settings.guards_formulas and _FORMULA.match(text)) or _NEGATIVE_NUMBER.fullmatch(text):
            return text
        self.guarded_cells += 1
        return f"'{text}"

    def _unguarded(self, text: str) -> str:
        is_guarded = self.settings.guards_formulas and text.startswith("'") and _FORMULA.match(text[1:])
        return text[1:] if is_guarded else text


def _format_of(name: str, earlier_format: str | None) -> str:
    """Return the format that a file's name asks for."""
    suffix = Path(name).suffix[1:]
    if suffix not in _UNWRITABLE:
        return suffix if suffix in OUTPUT_FORMATS else "jsonl"
    if earlier_format is None:
        raise LlamaKVError(
            f"cannot write .{suffix} files; end the output's name in .xlsx, .csv, .tsv, .parquet, .json or .jsonl, "
            "or keep the name and choose with --output-format"
        )
    return earlier_format


def _openai_shape(row: Row, result: Result) -> dict[str, Any]:
    """Return a row as a line of the output of OpenAI's Batch API."""
    shape = {"id": f"batch_req_{row.index + 1}", "custom_id": row.columns.get("custom_id")}
    if "error" in result:
        message = f"line {row.line}: {result['error']['message']}"
        error = {"code": result["error"]["type"], "message": message, "line": row.line}
        return shape | {"response": None, "error": error}
    if asks_for_response(row.columns):
        from llamakv.protocols.responses import response_for

        result = response_for(row.columns["body"], result)
    return shape | {"response": {"status_code": 200, "request_id": result["id"], "body": result}, "error": None}


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None, as pandas and polars do."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json_line(value: dict[str, Any]) -> bytes:
    text = json.dumps(value, ensure_ascii=False, default=json_value)
    text = _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"{text}\n".encode("utf-8", "backslashreplace")
