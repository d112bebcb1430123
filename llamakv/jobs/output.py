"""Writes a job's output: each finished row as bytes, and whole files in the formats that cannot be appended to.

`OutputFormat.render` makes the bytes that the journal saves for a row. JSONL, CSV and TSV are just those bytes, one row
after another. `assemble` builds Parquet, Excel, a JSON array or gzip from them when the job ends.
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
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.answers import AnswerColumns, Result
from llamakv.jobs.columns import cell_text, json_value
from llamakv.jobs.rows import JobInput, Row
from llamakv.jobs.sources import BATCH_ROWS, ParquetSource, table_library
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
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)*([eE][+-]?\d+)?")
# These are legal in JSON, but terminals act on the first range, and some readers split lines at the others.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")

_EXCEL_ROWS = 1_048_575
_EXCEL_CHARACTERS = 32_767
_EXCEL_DIGITS = 15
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


@dataclass(frozen=True)
class OutputSettings:
    """How to write a job's output. A `format` of None is the one that the output's name asks for."""

    format: str | None = None
    answer_column: str | None = None
    guards_formulas: bool = True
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
        self.is_assembled = self.is_compressed or self.format in ("json", *TYPED_FORMATS)
        """Whether the output cannot be appended to, and so is written whole when the job ends."""
        self.delimiter = _DELIMITERS.get(self.format)
        self.columns = list(source.columns)
        """The input's columns, which come before the new ones."""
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
        """The name of each new column, by its field."""
        self.header = b""
        if self.delimiter:
            # Without the mark, Excel reads UTF-8 as the local code page.
            self.header = codecs.BOM_UTF8 + self._table_line([*self.columns, *self.names.values()])

    def render(self, row: Row, result: Result) -> bytes:
        """Return a finished row as the journal saves it.

        That is the row's line in the output. For Parquet and Excel it is only the new columns, as a line of JSON.
        """
        if row.is_openai and self.is_json:
            return _json_line(_openai_shape(row, result))
        if self.format in TYPED_FORMATS:
            return _json_line(self.answers.typed_values(result, row.line))
        values = self.answers.values(result, row.line)
        if self.delimiter:
            return self._table_line([*map(row.columns.get, self.columns), *map(values.get, self.names)])
        record = _finite(row.columns) | {name: values.get(field) for field, name in self.names.items()}
        # Several choices give a list, whose items may all be None.
        if any(values.get("reasoning") or ()):
            record[self.answers.reasoning_name] = values["reasoning"]
        return _json_line(record)

    def _table_line(self, values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        csv.writer(line, delimiter=self.delimiter or ",").writerow(self._guarded(cell_text(value)) for value in values)
        return line.getvalue().encode("utf-8", "backslashreplace")

    def _guarded(self, text: str) -> str:
        """Return a CSV cell's text with a leading `'` if a spreadsheet would run it as a formula, and count that."""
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


# Outputs that are written whole


def check_assembly(output: OutputFormat, source: JobInput, rows: int) -> None:
    """Raise now, before any row runs, if `assemble` would fail for lack of a library or at Excel's limits."""
    if output.format == "parquet":
        table_library("pyarrow.parquet", "Parquet")
    if output.format == "xlsx":
        table_library("xlsxwriter", "Excel")
        if rows > _EXCEL_ROWS:
            raise LlamaKVError(f"a sheet holds {_EXCEL_ROWS:,} rows, and the input has more; write .parquet or .csv")
        for record in islice(source.source.records(), rows):
            _check_cells(record.columns.values(), record.line)


def assemble(file: Any, output: OutputFormat, source: JobInput, texts: Iterator[bytes]) -> None:
    """Write a whole output to a binary file, from what `OutputFormat.render` made of each row."""
    with gzip.GzipFile("", "wb", fileobj=file, mtime=0) if output.is_compressed else nullcontext(file) as stream:
        if output.format == "parquet":
            _write_parquet(stream, output, source, map(json.loads, texts))
        elif output.format == "xlsx":
            _write_excel(stream, output, source, map(json.loads, texts))
        elif output.format == "json":
            stream.writelines((b",\n" if index else b"[\n") + text.rstrip() for index, text in enumerate(texts))
            stream.write(b"\n]\n")
        else:
            stream.write(output.header)
            stream.writelines(texts)


def _write_excel(file: Any, output: OutputFormat, source: JobInput, answers: Iterator[dict[str, Any]]) -> None:
    with table_library("xlsxwriter", "Excel").Workbook(file, {"constant_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        styles = {kind: workbook.add_format({"num_format": style}) for kind, style in _EXCEL_FORMATS.items()}
        _write_excel_row(sheet, styles, 0, [*output.columns, *output.names.values()])
        for row, (answer, record) in enumerate(zip(answers, source.source.records(), strict=False), start=1):
            _write_excel_row(sheet, styles, row, [*map(record.columns.get, output.columns), *answer.values()])


def _write_excel_row(sheet: Any, styles: dict[Any, Any], row: int, values: list[Any]) -> None:
    """Write each value with its own type if Excel can hold it exactly, and otherwise as text."""
    _check_cells(values, row)
    for column, value in enumerate(values):
        time_style = next((style for kind, style in styles.items() if isinstance(value, kind)), None)
        if isinstance(value, bool):
            sheet.write_boolean(row, column, value)
        elif _fits_a_number(value):
            sheet.write_number(row, column, _WholeFloat(value))
        elif time_style and not getattr(value, "tzinfo", None) and getattr(value, "year", _EXCEL_YEAR) >= _EXCEL_YEAR:
            sheet.write_datetime(row, column, value, time_style)
        elif value is not None:
            text = cell_text(value).encode(errors="backslashreplace").decode()
            # XlsxWriter takes text within these tags for markup of its own making, unless a space follows.
            is_like_markup = text.startswith("<r>") and text.endswith("</r>")
            sheet.write_string(row, column, f"{text} " if is_like_markup else text)


def _check_cells(values: Iterable[Any], line: int) -> None:
    if any(len(cell_text(value)) > _EXCEL_CHARACTERS for value in values):
        raise LlamaKVError(
            f"row {line} has over {_EXCEL_CHARACTERS:,} characters in a cell; write .parquet, .csv or .jsonl"
        )


def _fits_a_number(value: Any) -> bool:
    """Return whether Excel can hold the value as a number. It would round one of many digits, such as a long id."""
    if isinstance(value, int | decimal.Decimal):
        whole, _, fraction = f"{decimal.Decimal(value):f}".partition(".")
        return len((whole + fraction.rstrip("0")).lstrip("-0")) <= _EXCEL_DIGITS
    return isinstance(value, float) and math.isfinite(value)


class _WholeFloat(float):
    """A float that formats with all its digits. XlsxWriter asks for 16, and a float can need 17."""

    def __format__(self, style: str) -> str:
        return repr(self).upper().removesuffix(".0")


def _write_parquet(file: Any, output: OutputFormat, source: JobInput, answers: Iterator[dict[str, Any]]) -> None:
    """Write the input's columns with the answers beside them. A Parquet input's columns keep their types."""
    arrow = table_library("pyarrow", "Parquet")
    types = {"integer": arrow.int64(), "number": arrow.float64(), "boolean": arrow.bool_(), "string": arrow.string()}
    types["object"] = arrow.struct([(label, arrow.float64()) for label in source.spec.labels])
    added = [(name, types[output.answers.type_of(field)]) for field, name in output.names.items()]
    if isinstance(source.source, ParquetSource):
        schema, batches = source.source.schema, source.source.batches()
    else:
        schema, batches = _as_batches(arrow, output, source)
    schema = arrow.schema([*schema, *added], schema.metadata)

    def answered() -> Iterator[Any]:
        for batch in batches:
            if not (rows := list(islice(answers, len(batch)))):
                return
            new = [arrow.array([row[name] for row in rows], kind) for name, kind in added]
            yield arrow.record_batch([*batch.slice(0, len(rows)).columns, *new], schema=schema)

    with table_library("pyarrow.parquet", "Parquet").ParquetWriter(file, schema) as writer:
        remaining = answered()
        while group := list(islice(remaining, _ROW_GROUP_BATCHES)):
            writer.write_table(arrow.Table.from_batches(group, schema))


def _as_batches(arrow: Any, output: OutputFormat, source: JobInput) -> tuple[Any, Iterator[Any]]:
    """Return the Arrow schema and the record batches of an input that is not Parquet.

    Each column gets the one type that all its values have, or else is text. Finding that takes a pass of its own.
    """

    def groups() -> Iterator[dict[str, list[Any]]]:
        records = source.source.records()
        while group := list(islice(records, BATCH_ROWS)):
            yield {name: [record.columns.get(name) for record in group] for name in output.columns}

    # `types` has each column's Arrow type so far, or None once it must be text. `kinds` has its Python types.
    types: dict[str, Any] = dict.fromkeys(output.columns, arrow.null())
    kinds: dict[str, set[object]] = {name: set() for name in output.columns}
    for group in groups():
        for name, values in group.items():
            kinds[name] |= {_kind_of(value) for value in values if value is not None}
            is_typed = types[name] is not None and _have_one_type(kinds[name])
            types[name] = _common_type(arrow, types[name], values) if is_typed else None
    types |= {name: arrow.timestamp("us") for name in types if kinds[name] == _DAYS_AND_TIMES}

    def array(name: str, values: list[Any]) -> Any:
        if kinds[name] == _DAYS_AND_TIMES:
            values = [datetime.datetime(v.year, v.month, v.day) if type(v) is datetime.date else v for v in values]
        if types[name] is not None:
            return arrow.array(values, types[name])
        texts = (None if value is None else cell_text(value).encode(errors="backslashreplace") for value in values)
        return arrow.array(list(texts), arrow.string())

    schema = arrow.schema([(name, arrow.string() if kind is None else kind) for name, kind in types.items()])
    batches = (arrow.record_batch([array(*column) for column in group.items()], schema=schema) for group in groups())
    return schema, batches


def _kind_of(value: Any) -> object:
    return _LONG_INTEGER if type(value) is int and abs(value) > 2**53 else type(value)


def _have_one_type(kinds: set[object]) -> bool:
    """Return whether Arrow can hold values of these kinds in one column without changing them.

    It would turn other mixtures into one of their types, and nested values into records with every key.
    """
    return kinds in ({int, float}, {int, _LONG_INTEGER}) or (len(kinds) < 2 and not kinds & {dict, list})


def _common_type(arrow: Any, known: Any, values: list[Any]) -> Any:
    """Return the Arrow type that holds both the type `known` and these values, or None if there is none."""
    try:
        schemas = [arrow.schema([("column", kind)]) for kind in (known, arrow.array(values).type)]
        return arrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (arrow.ArrowException, OverflowError, UnicodeError):
        return None
