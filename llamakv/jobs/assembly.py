"""Writes the outputs that cannot be appended to, from a job's finished rows: Parquet, Excel, a JSON array and gzip."""

import datetime
import decimal
import gzip
import io
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, TypeVar

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import cell_text, json_bytes
from llamakv.jobs.libraries import table_library
from llamakv.jobs.output import OutputFormat
from llamakv.jobs.rows import JobInput
from llamakv.jobs.sources import ParquetSource

_Item = TypeVar("_Item")

_EXCEL_ROWS = 1_048_575
_EXCEL_COLUMNS = 16_384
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
_BATCH_BYTES = 2**20
_ROW_GROUP_BYTES = 32 * 2**20
# A cell or an array takes about this much memory besides its content.
_CELL_BYTES = 64
_ARRAY_BYTES = 512
_LONG_INTEGER = "an integer that a float would round"
# A workbook's times read as days where they fall on midnight.
_DAYS_AND_TIMES = {datetime.date, datetime.datetime}


def check_assembly(output: OutputFormat, source: JobInput, rows: int) -> None:
    """Raise now, before any row runs, if `assemble` would fail for lack of a library or at Excel's limits."""
    if output.format == "parquet":
        table_library("pyarrow.parquet", "Parquet")
    if output.format == "xlsx":
        table_library("xlsxwriter", "Excel")
        if rows > _EXCEL_ROWS:
            raise LlamaKVError(f"a sheet holds {_EXCEL_ROWS:,} rows, and the input has more; write .parquet or .csv")
        header = [*output.columns, *output.names.values()]
        if len(header) > _EXCEL_COLUMNS:
            raise LlamaKVError(f"a sheet holds {_EXCEL_COLUMNS:,} columns, and this has more; write .parquet or .csv")
        _check_cells(header, "the header")
        for record in islice(source.source.records(), rows):
            _check_cells(record.columns.values(), f"row {record.line}")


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
    xlsxwriter = table_library("xlsxwriter", "Excel")
    # After a failed write, XlsxWriter leaves its temporary files, and an archive that tries again when it is freed.
    archive = io.BytesIO()
    try:
        with tempfile.TemporaryDirectory(prefix="llamakv-", ignore_cleanup_errors=True) as folder:
            workbook = xlsxwriter.Workbook(archive, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
            sheet = workbook.add_worksheet()
            styles = {kind: workbook.add_format({"num_format": style}) for kind, style in _EXCEL_FORMATS.items()}
            _write_excel_row(sheet, styles, 0, [*output.columns, *output.names.values()])
            for row, (answer, record) in enumerate(zip(answers, source.source.records(), strict=False), start=1):
                cells = [_cut_to_fit(value) if isinstance(value, str) else value for value in answer.values()]
                output.cut_cells += sum(cell is not value for cell, value in zip(cells, answer.values(), strict=True))
                _write_excel_row(sheet, styles, row, [*map(record.columns.get, output.columns), *cells])
            workbook.close()
    except (OSError, xlsxwriter.exceptions.FileCreateError) as error:
        raise LlamaKVError(
            f"cannot build the workbook in {tempfile.gettempdir()} ({error}); "
            "set TMPDIR to a folder that has room for it, and run the same command again"
        ) from error
    file.write(archive.getbuffer())


def _write_excel_row(sheet: Any, styles: dict[Any, Any], row: int, values: list[Any]) -> None:
    """Write each value with its own type if Excel can hold it exactly, and otherwise as text."""
    for column, value in enumerate(values):
        time_style = next((style for kind, style in styles.items() if isinstance(value, kind)), None)
        if isinstance(value, bool):
            sheet.write_boolean(row, column, value)
        elif _fits_a_number(value):
            sheet.write_number(row, column, _WholeFloat(value))
        elif time_style and not getattr(value, "tzinfo", None) and getattr(value, "year", _EXCEL_YEAR) >= _EXCEL_YEAR:
            sheet.write_datetime(row, column, value, time_style)
        elif value is not None:
            sheet.write_string(row, column, _excel_text(value))


def _excel_text(value: Any) -> str:
    text = cell_text(value).encode(errors="backslashreplace").decode()
    # XlsxWriter takes text within these tags for markup of its own making, unless a space follows.
    return f"{text} " if text.startswith("<r>") and text.endswith("</r>") else text


def _fits_a_cell(value: Any) -> bool:
    # Excel counts in UTF-16, in which an emoji is two characters.
    return len(_excel_text(value).encode("utf-16-le")) <= 2 * _EXCEL_CHARACTERS


def _cut_to_fit(text: str) -> str:
    """Return an answer as it is if a cell can hold it, and otherwise its start with a note."""
    if _fits_a_cell(text):
        return text
    note = f" [cut from {len(text):,} characters]"
    start = _excel_text(text).encode("utf-16-le")[: 2 * (_EXCEL_CHARACTERS - len(note))]
    return start.decode("utf-16-le", "ignore") + note


def _check_cells(values: Iterable[Any], place: str) -> None:
    if not all(map(_fits_a_cell, values)):
        raise LlamaKVError(
            f"{place} has over {_EXCEL_CHARACTERS:,} characters in a cell; write .parquet, .csv or .jsonl"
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
    added = [
        (name, arrow.struct([(label, arrow.float64()) for label in labels]) if kind == "object" else types[kind])
        for name, kind, labels in output.answers.columns.values()
    ]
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
        for group in _in_groups(answered(), lambda batch: batch.nbytes + _ARRAY_BYTES * len(schema), _ROW_GROUP_BYTES):
            writer.write_table(arrow.Table.from_batches(group, schema))


def _in_groups(items: Iterable[_Item], size_of: Callable[[_Item], int], group_size: int) -> Iterator[list[_Item]]:
    """Yield the items in lists, each of which ends with the item that takes it to `group_size`."""
    group: list[_Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= group_size:
            yield group
            group, size = [], 0
    if group:
        yield group


def _as_batches(arrow: Any, output: OutputFormat, source: JobInput) -> tuple[Any, Iterator[Any]]:
    """Return the Arrow schema and the record batches of an input that is not Parquet.

    Each column gets the one type that all its values have, or else is text. Finding that takes a pass of its own.
    """

    def groups() -> Iterator[dict[str, list[Any]]]:
        rows = (record.columns for record in source.source.records())
        cells = _CELL_BYTES * len(output.columns)
        # Each batch costs some time for each column, so a wide table's batches are larger.
        for group in _in_groups(rows, lambda row: len(json_bytes(row)) + cells, _BATCH_BYTES + 32 * cells):
            yield {name: [row.get(name) for row in group] for name in output.columns}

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
