"""What a finished row looks like in the output.

Outputs that cannot be appended to, written whole from a job's saved rows.
"""

import codecs
import csv
import datetime
import decimal
import gzip
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.answers import AnswerColumns, Result
from llamakv.jobs.columns import cell_text, json_value
from llamakv.jobs.rows import JobInput, Row
from llamakv.jobs.sources import BATCH_ROWS, ParquetSource, table_library
from llamakv.jobs.spec import asks_for_response
from llamakv.jobs.text_input import TYPED_SUFFIXES, UNSUPPORTED_SUFFIXES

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
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)*([eE][+-]?\d+)?")
# Legal in JSON, but terminals act on the first range, and some readers split lines at the others.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


@dataclass(frozen=True)
class OutputSettings:
    format: str | None = None
    answer_column: str | None = None
    guards_formulas: bool = True
    parses_json: bool = True
    """Whether an answer under a schema is parsed: each property gets a column, and a table's string has no quotes."""
    earlier_format: str | None = None
    """The format that a resumed job began in. It holds if the output's name promises one that cannot be written."""


class OutputFormat:
    """By default, the one that `path` is named for."""

    def __init__(self, source: JobInput, path: Path | None, settings: OutputSettings) -> None:
        name = path.name.lower() if path else ""
        self.format = settings.format or _format_of(name.removesuffix(".gz"), settings.earlier_format)
        self.is_json = self.format in ("json", "jsonl")
        self.is_compressed = name.endswith(".gz")
        self.is_assembled = self.is_compressed or self.format in ("json", *TYPED_FORMATS)
        """Whether the output cannot be appended to, and so is written whole when the job ends."""
        self.delimiter = _DELIMITERS.get(self.format)
        self.columns = list(source.columns)
        self.guarded_cells = 0
        self.settings = settings
        self.answers = AnswerColumns(
            self.columns,
            source.spec if settings.parses_json else replace(source.spec, schema=None),
            settings.answer_column,
            is_table=not self.is_json,
            is_flat=self.format in ("csv", "tsv", "xlsx"),
            rows_have_labels=source.has_labels,
        )
        self.names = self.answers.names
        self.header = b""
        if self.delimiter:
            # Without the mark, Excel reads UTF-8 as the local code page.
            self.header = codecs.BOM_UTF8 + self._table_line([*self.columns, *self.names.values()])

    def render(self, row: Row, result: Result) -> bytes:
        """For a typed format, only the new columns, as JSON."""
        if row.is_openai and self.is_json:
            return _json_line(_openai_shape(row, result))
        values = self.answers.values(result, row.line)
        if self.format in TYPED_FORMATS:
            return _json_line(self.answers.typed(values))
        if self.delimiter:
            return self._table_line([*map(row.columns.get, self.columns), *map(values.get, self.names)])
        reasoning = {self.answers.reasoning_name: values["reasoning"]} if any(values.get("reasoning") or ()) else {}
        return _json_line(
            _finite(row.columns) | {name: values.get(field) for field, name in self.names.items()} | reasoning
        )

    def _table_line(self, values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        csv.writer(line, delimiter=self.delimiter or ",").writerow(self._inert(cell_text(value)) for value in values)
        return line.getvalue().encode("utf-8", "backslashreplace")

    def _inert(self, text: str) -> str:
        text = text.replace("\0", "\\x00")
        if not (self.settings.guards_formulas and FORMULA.match(text)) or _NEGATIVE_NUMBER.fullmatch(text):
            return text
        self.guarded_cells += 1
        return f"'{text}"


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
    shape = {"id": f"batch_req_{row.index + 1}", "custom_id": row.columns.get("custom_id")}
    if "error" in result:
        message = f"line {row.line}: {result['error']['message']}"
        return shape | {
            "response": None,
            "error": {"code": result["error"]["type"], "message": message, "line": row.line},
        }
    if asks_for_response(row.columns):
        from llamakv.protocols.responses import response_for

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


_EXCEL_ROWS, _EXCEL_CHARACTERS, _EXCEL_DIGITS = 1_048_575, 32_767, 15
# Excel's calendar is wrong in 1900, and has nothing earlier.
_EXCEL_YEAR = 1901
_EXCEL_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}
_ROW_GROUP_BATCHES = 64
_LONG_INTEGER = "an integer that a float would round"
# A workbook's times read as days where they fall on midnight.
_DAYS_AND_TIMES = {datetime.date, datetime.datetime}


def check_assembly(output: OutputFormat, source: JobInput, rows: int) -> None:
    """Before any row runs."""
    if output.format == "parquet":
        table_library("pyarrow.parquet", "Parquet")
    if output.format == "xlsx":
        table_library("xlsxwriter", "Excel")
        if rows > _EXCEL_ROWS:
            raise LlamaKVError(f"a sheet holds {_EXCEL_ROWS:,} rows, and the input has more; write .parquet or .csv")
        for record in islice(source.source.records(), rows):
            _check_cells(record.columns.values(), record.line)


def assemble(file: IO[bytes], output: OutputFormat, source: JobInput, texts: Iterator[bytes]) -> None:
    if output.is_compressed:
        with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as compressed:
            _write(compressed, output, source, texts)
    else:
        _write(file, output, source, texts)


def _write(file: Any, output: OutputFormat, source: JobInput, texts: Iterator[bytes]) -> None:
    if output.format == "parquet":
        _write_parquet(file, output, source, map(json.loads, texts))
    elif output.format == "xlsx":
        _write_excel(file, output, source, map(json.loads, texts))
    elif output.format == "json":
        file.writelines((b",\n" if index else b"[\n") + text.rstrip() for index, text in enumerate(texts))
        file.write(b"\n]\n")
    else:
        file.write(output.header)
        file.writelines(texts)


def _check_cells(values: Iterable[Any], line: int) -> None:
    if any(len(cell_text(value)) > _EXCEL_CHARACTERS for value in values):
        raise LlamaKVError(
            f"row {line} has over {_EXCEL_CHARACTERS:,} characters in a cell; write .parquet, .csv or .jsonl"
        )


class _WholeFloat(float):
    """XlsxWriter formats 16 digits, and a float can need 17."""

    def __format__(self, style: str) -> str:
        return repr(self).upper().removesuffix(".0")


def _write_excel(file: Any, output: OutputFormat, source: JobInput, answers: Iterator[dict[str, Any]]) -> None:
    with table_library("xlsxwriter", "Excel").Workbook(file, {"constant_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        formats = {kind: workbook.add_format({"num_format": style}) for kind, style in _EXCEL_FORMATS.items()}

        def write(row: int, values: list[Any]) -> None:
            _check_cells(values, row)
            for column, value in enumerate(values):
                kind = next((kind for kind in formats if isinstance(value, kind)), None)
                if isinstance(value, bool):
                    sheet.write_boolean(row, column, value)
                elif _fits_a_number(value):
                    sheet.write_number(row, column, _WholeFloat(value))
                elif kind and not getattr(value, "tzinfo", None) and getattr(value, "year", _EXCEL_YEAR) >= _EXCEL_YEAR:
                    sheet.write_datetime(row, column, value, formats[kind])
                elif value is not None:
                    text = cell_text(value).encode(errors="backslashreplace").decode()
                    # The library takes text within these tags for markup of its own making.
                    is_like_markup = text.startswith("<r>") and text.endswith("</r>")
                    sheet.write_string(row, column, text + " " * is_like_markup)

        write(0, [*output.columns, *output.names.values()])
        for row, (answer, record) in enumerate(zip(answers, source.source.records(), strict=False), start=1):
            write(row, [*map(record.columns.get, output.columns), *answer.values()])


def _fits_a_number(value: Any) -> bool:
    """Excel would round a long id."""
    if isinstance(value, int | decimal.Decimal):
        whole, _, fraction = f"{decimal.Decimal(value):f}".partition(".")
        return len((whole + fraction.rstrip("0")).lstrip("-0")) <= _EXCEL_DIGITS
    return isinstance(value, float) and math.isfinite(value)


def arrow_type(kind: str, labels: Iterable[str]) -> Any:
    arrow = table_library("pyarrow", "Parquet")
    plain = {"integer": arrow.int64(), "number": arrow.float64(), "boolean": arrow.bool_(), "string": arrow.string()}
    return plain[kind] if kind in plain else arrow.struct([(label, arrow.float64()) for label in labels])


def _write_parquet(file: Any, output: OutputFormat, source: JobInput, answers: Iterator[dict[str, Any]]) -> None:
    arrow, parquet = (table_library(each, "Parquet") for each in ("pyarrow", "pyarrow.parquet"))
    added = [
        (name, arrow_type(output.answers.type_of(field), source.spec.labels)) for field, name in output.names.items()
    ]
    own = source.source
    schema, batches = (
        (own.schema, own.batches()) if isinstance(own, ParquetSource) else _as_batches(arrow, output, source)
    )
    schema = arrow.schema([*schema, *added], schema.metadata)

    def answered() -> Iterator[Any]:
        for batch in batches:
            if not (rows := list(islice(answers, len(batch)))):
                return
            new = [arrow.array([row[name] for row in rows], kind) for name, kind in added]
            yield arrow.record_batch([*batch.slice(0, len(rows)).columns, *new], schema=schema)

    with parquet.ParquetWriter(file, schema) as writer:
        remaining = answered()
        while group := list(islice(remaining, _ROW_GROUP_BATCHES)):
            writer.write_table(arrow.Table.from_batches(group, schema))


def _as_batches(arrow: Any, output: OutputFormat, source: JobInput) -> tuple[Any, Iterator[Any]]:
    """Each column gets the one type that all its values have, or else is text."""

    def groups() -> Iterator[dict[str, list[Any]]]:
        records = source.source.records()
        while group := list(islice(records, BATCH_ROWS)):
            yield {name: [record.columns.get(name) for record in group] for name in output.columns}

    types: dict[str, Any] = dict.fromkeys(output.columns, arrow.null())
    kinds: dict[str, set[object]] = {name: set() for name in output.columns}
    for name, values in (column for group in groups() for column in group.items()):
        kinds[name] |= {_kind_of(value) for value in values if value is not None}
        is_typed = types[name] is not None and _have_one_type(kinds[name])
        types[name] = _common_type(arrow, types[name], values) if is_typed else None
    types |= {name: arrow.timestamp("us") for name in types if kinds[name] == _DAYS_AND_TIMES}

    def array(name: str, values: list[Any]) -> Any:
        if kinds[name] == _DAYS_AND_TIMES:
            values = [
                datetime.datetime.combine(each, datetime.time()) if type(each) is datetime.date else each
                for each in values
            ]
        if types[name] is not None:
            return arrow.array(values, types[name])
        texts = (None if value is None else cell_text(value).encode(errors="backslashreplace") for value in values)
        return arrow.array(list(texts), arrow.string())

    schema = arrow.schema([(name, arrow.string() if kind is None else kind) for name, kind in types.items()])
    return schema, (
        arrow.record_batch([array(*column) for column in group.items()], schema=schema) for group in groups()
    )


def _kind_of(value: Any) -> object:
    return _LONG_INTEGER if type(value) is int and abs(value) > 2**53 else type(value)


def _have_one_type(kinds: set[object]) -> bool:
    """Arrow would turn other mixtures into one of their types, and nested values into records with every key."""
    return kinds in ({int, float}, {int, _LONG_INTEGER}) or (len(kinds) < 2 and not kinds & {dict, list})


def _common_type(arrow: Any, known: Any, values: list[Any]) -> Any:
    try:
        schemas = [arrow.schema([("column", kind)]) for kind in (known, arrow.array(values).type)]
        return arrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (arrow.ArrowException, OverflowError, UnicodeError):
        return None
