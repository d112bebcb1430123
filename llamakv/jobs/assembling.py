"""Outputs that cannot be appended to, written whole from a job's saved rows."""

import datetime
import decimal
import gzip
import json
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import cell_text
from llamakv.jobs.extras import table_library
from llamakv.jobs.output import OutputFormat
from llamakv.jobs.rows import JobInput
from llamakv.jobs.typed_files import BATCH_ROWS, ParquetSource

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
        (name, arrow_type(output.answers.type_of(field), source.recipe.labels)) for field, name in output.names.items()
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
