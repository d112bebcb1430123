"""Tables that used to take gigabytes or never end, or whose output could not be written."""

import datetime
import json
import os
import struct
import sys
import tempfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import RowTemplate
from llamakv.jobs.sources import InputSettings, open_source
from llamakv.jobs.text_input import MAX_ROW_CHARS, TOO_LONG
from tests.jobs.test_resume import Bench
from tests.jobs.test_tables import read_any


def records(path):
    with open_source([path], ["body"], InputSettings()) as source:
        return list(source.records())


def workbook_with(path, stray):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet("May")
        sheet.write_column(0, 0, ["body", "first", "second\nline"])
        sheet.write(stray, "x")
    return path


@pytest.mark.parametrize("stray", ["Z1048576", "XFD1048576"])
def test_a_stray_cell_that_would_take_gigabytes_is_named(tmp_path, stray):
    with pytest.raises(LlamaKVError, match=r"the sheet 'May' of .* takes over 257 MiB .* stray cell"):
        records(workbook_with(tmp_path / "in.xlsx", stray))


@pytest.mark.parametrize(("stray", "line", "column"), [("B200000", 200_000, 2), ("XFD9", 9, 16_384)])
def test_a_stray_cell_that_fits_is_a_row(tmp_path, stray, line, column):
    assert [record[:2] for record in records(workbook_with(tmp_path / "in.xlsx", stray))] == [
        (2, {"body": "first"}),
        (3, {"body": "second\nline"}),
        (line, {"body": None, f"column {column}": "x"}),
    ]


def test_a_workbooks_values_keep_their_types(tmp_path):
    times = {
        "yyyy-mm-dd": datetime.date(2024, 2, 1),
        "yyyy-mm-dd hh:mm": datetime.datetime(2024, 2, 1, 9, 30),
        "hh:mm": datetime.time(9, 30),
        "[h]:mm:ss": datetime.timedelta(hours=36),
    }
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(0, 0, ["body", 0, 1.5, False, "[1]"])
        for row, (style, value) in enumerate(times.items(), start=5):
            sheet.write_datetime(row, 0, value, workbook.add_format({"num_format": style}))
    assert repr([row.columns["body"] for row in records(tmp_path / "in.xlsx")]) == repr(
        [0, 1.5, False, "[1]", *times.values()]
    )


def test_a_long_text_that_many_cells_share_is_refused(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as workbook:
        workbook.add_worksheet().write_column(0, 0, ["body", *["x" * 32_000] * 15_000])
    with pytest.raises(LlamaKVError, match="MiB of memory to read"):
        records(tmp_path / "in.xlsx")


def test_a_workbook_with_a_password_is_named(tmp_path):
    ole = bytes.fromhex("d0cf11e0a1b11ae1").ljust(512, b"\0")
    (tmp_path / "in.xlsx").write_bytes(ole + "EncryptedPackage".encode("utf-16-le"))
    (tmp_path / "in.xls").write_bytes(ole + struct.pack("<4H12x2H", 0x809, 16, 0x600, 5, 0x2F, 54))
    with zipfile.ZipFile(tmp_path / "in.ods", "w") as package:
        package.writestr("META-INF/manifest.xml", "<manifest:encryption-data/>")
    for name in ("in.xlsx", "in.xls", "in.ods"):
        with pytest.raises(LlamaKVError, match=f"{name} has a password"):
            records(tmp_path / name)
    (tmp_path / "in.xlsx").write_bytes(ole)
    with pytest.raises(LlamaKVError, match="no readable workbook"):
        records(tmp_path / "in.xlsx")


@pytest.mark.parametrize(("is_repeated", "size", "most_bytes"), [(True, 100_000, 4e6), (False, 1_000_000, 5e6)])
def test_parquet_with_large_cells_is_read_a_few_rows_at_a_time(tmp_path, is_repeated, size, most_bytes):
    rows = 200 if is_repeated else 20
    pq.write_table(pa.table({"body": ["x" * size] * rows}), tmp_path / "in.parquet", use_dictionary=is_repeated)
    with open_source([tmp_path / "in.parquet"], ["body"], InputSettings()) as source:
        sizes = [(len(batch), batch.nbytes) for batch in source.batches()]
    assert (sum(count for count, _ in sizes), max(size for _, size in sizes) < most_bytes) == (rows, True)


def test_a_large_cell_that_parquet_stores_once_is_not_unpacked_for_many_rows_at_once(tmp_path):
    body = pa.DictionaryArray.from_arrays([0] * 40, ["x" * 5_000_000])
    pq.write_table(pa.table({"body": body}), tmp_path / "in.parquet", store_schema=False)
    with open_source([tmp_path / "in.parquet"], ["body"], InputSettings()) as source:
        assert next(source.batches()).nbytes <= 2**25


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_a_parquet_page_that_is_too_large_is_refused_unread(tmp_path, monkeypatch, use_dictionary):
    monkeypatch.setattr("llamakv.jobs.workbook._MOST_MEMORY_BYTES", 2**22)
    path = tmp_path / "in.parquet"
    pq.write_table(pa.table({"body": ["x" * 3 * 2**20]}), path, use_dictionary=use_dictionary, compression="zstd")
    refusal = pytest.raises(LlamaKVError, match="the column 'body' has a page that unpacks to 3 MiB")
    with refusal, open_source([path], ["body"], InputSettings()):
        pass


@pytest.mark.parametrize("bit", [2, 128])
def test_damage_to_any_byte_of_a_parquet_footer_is_an_error_or_harmless(tmp_path, bit):
    path = tmp_path / "in.parquet"
    table = pa.table({"body": ["x" * 2**21, "short", None]})
    pq.write_table(table, path, compression="zstd", store_schema=False)
    whole, refusals = path.read_bytes(), 0
    for place in range(-8 - int.from_bytes(whole[-8:-4], "little"), -8):
        damaged = bytearray(whole)
        damaged[place] ^= bit
        path.write_bytes(damaged)
        try:
            assert len(records(path)) == 3
        except LlamaKVError:
            refusals += 1
    assert refusals


def test_a_parquet_row_has_the_limit_of_every_row(tmp_path):
    path, half = tmp_path / "in.parquet", "x" * (MAX_ROW_CHARS // 2)
    pq.write_table(pa.table({"body": [half, half], "more": [half, half + "x"], "image": [b"a", b"b"]}), path)
    with pytest.raises(LlamaKVError, match="row 2: the row is over the limit"):
        records(path)


def test_large_rows_are_written_to_parquet_in_small_groups(tmp_path, monkeypatch):
    monkeypatch.setattr("llamakv.jobs.assembly._ROW_GROUP_BYTES", 2**20)
    bench = Bench(tmp_path)
    bench.output = tmp_path / "out.parquet"
    bench.write(*({"prompt": f"p{row}", "page": "x" * 2**19} for row in range(8)))
    bench.run()
    assert pq.ParquetFile(bench.output).num_row_groups > 2
    assert pq.read_table(bench.output)["answer"].to_pylist() == [f"p{row}" for row in range(8)]


def test_a_row_of_a_json_array_has_the_limit_of_every_row(tmp_path):
    path = tmp_path / "in.json"
    path.write_text(json.dumps([{"body": "x" * MAX_ROW_CHARS}, {"body": "short"}]))
    assert [record.problem for record in records(path)] == [TOO_LONG, None]


def test_a_wide_header_is_read_whole_or_refused(tmp_path):
    path = tmp_path / "in.csv"
    names = [f"feature_{number:05}" for number in range(15_998)]
    path.write_text(",".join([*names, "", "body"]) + "\n" + "1," * 15_999 + "hello\n")
    ((_, columns, problem),) = records(path)
    assert (len(columns), columns["body"], problem) == (16_000, "hello", None)
    for header, said in [
        ("body" + ",a" * 20_000, "line 1: over 16,000 columns"),
        ("a," * 20_000 + "body", "line 1: over 16,000 columns"),
        ("body," + "a" * MAX_ROW_CHARS, "line 1: the row is over the limit"),
    ]:
        path.write_text(f"{header}\nhello\n")
        with pytest.raises(LlamaKVError, match=said):
            records(path)


def test_an_answer_too_long_for_a_cell_is_cut_and_counted(tmp_path):
    bench = Bench(tmp_path)
    bench.output = tmp_path / "out.xlsx"
    bench.write({"a": "short"}, {"a": "x" * 20_000}, {"a": "\U0001f600" * 10_000})
    assert bench.run(template=RowTemplate("{a}{a}")).cut_cells == 2
    short, long, emoji = (row["answer"] for row in read_any(str(bench.output)))
    assert (short, len(long), long[-30:]) == ("shortshort", 32_767, "x [cut from 40,000 characters]")
    assert 32_760 < len(emoji.encode("utf-16-le")) / 2 <= 32_767


def test_more_columns_than_a_sheet_holds_are_refused_before_any_row_runs(tmp_path):
    bench = Bench(tmp_path)
    bench.output = tmp_path / "out.xlsx"
    bench.write({"prompt": "a"} | dict.fromkeys(map(str, range(15_999)), 1))
    with pytest.raises(LlamaKVError, match="a sheet holds 16,384 columns"):
        bench.run(schema={"type": "object", "properties": {f"p{number}": {} for number in range(400)}})
    assert bench.ran == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("name", ["out.xlsx", "out.parquet", "out.jsonl.gz"])
@pytest.mark.parametrize("most_bytes", [2000, 12_000])
def test_a_failed_write_leaves_no_file_and_loses_no_row(tmp_path, monkeypatch, name, most_bytes):
    import resource

    from llamakv.jobs import job

    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    bench, assemble, usual = Bench(tmp_path), job.assemble, resource.getrlimit(resource.RLIMIT_FSIZE)
    bench.output = tmp_path / name
    bench.write(*({"prompt": f"p{row}", "pad": os.urandom(300).hex()} for row in range(60)))

    def assemble_on_a_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, usual[1]))
        try:
            assemble(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    with monkeypatch.context() as patch:
        patch.setattr(job, "assemble", assemble_on_a_full_disk)
        with pytest.raises(LlamaKVError, match=r"File too large.*run the same command again"):
            bench.run()
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"in.jsonl", f"{name}.resume"}
    assert (bench.run().kept, len(read_any(str(bench.output)))) == (60, 60)
