"""Batch jobs on Parquet, Excel, gzip, JSON arrays, folders and data frames."""

import csv
import datetime
import decimal
import gzip
import json
import sys
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook

import llamakv
from llamakv.settings import TemplateSettings
from tests.helpers.documents import pdf
from tests.helpers.support import cached
from tests.jobs.test_command import batch, read_rows, write_rows  # noqa: F401
from tests.tiny import CHATML_TEMPLATE, write_model

TEXTS = ["late parcel", "=1+1", "Посылка"]
CYRILLIC = f"body\n{TEXTS[2]}\n".encode("cp1251")
STRAY_QUOTE = b'id\tbody\n1\t"a\n2\tb\n3\t27"\n4\tc\n'
LABEL = ("--template", "Sort: {body}", "--labels", "a,ab,b")
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["x", "y"]},
        "rank": {"enum": [1, 2], "type": "integer"},
        "id": {"type": "boolean"},
    },
    "required": ["kind", "rank", "id"],
}


def write_sheets(path, **sheets):
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False, "default_date_format": "yyyy-mm-dd"}) as workbook:
        for title, rows in sheets.items():
            sheet = workbook.add_worksheet(title)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)


def read_any(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    if name.endswith(".xlsx"):
        header, *rows = CalamineWorkbook.from_path(name).get_sheet_by_index(0).to_python()
        return [dict(zip(header, row, strict=True)) for row in rows]
    data = Path(name).read_bytes()
    lines = (gzip.decompress(data) if name.endswith(".gz") else data).decode("utf-8-sig").splitlines()
    if name.endswith(".json"):
        return json.loads("".join(lines))
    return list(csv.DictReader(lines) if ".csv" in name else map(json.loads, lines))


@pytest.fixture
def run(batch):  # noqa: F811
    def run(*more, code=0, **options):
        result = batch(*more, **options)
        assert result.exit_code == code, result.output
        return result

    write_rows(Path("in.jsonl"), [{"id": number, "body": text} for number, text in enumerate(TEXTS)])
    return run


def test_every_input_format_gives_the_same_answers(run):
    records = read_rows(Path("in.jsonl"))
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    table = [["id", "Body "], [], *(list(record.values()) for record in records)]
    write_sheets("in.xlsx", notes=[["Nothing here"]], tickets=[["Tickets of May"], [], *table])
    Path("in.csv.gz").write_bytes(gzip.compress("\n".join(";".join(map(str, row)) for row in table).encode()))
    Path("in.json").write_text(json.dumps(records, indent=2))
    Path("cyrillic.csv").write_bytes("\n".join(["body", *TEXTS]).encode("cp1251"))
    write_rows(Path("nested.jsonl"), [{"ticket": record} for record in records])
    Path("folder/.git").mkdir(parents=True)
    for name, text in zip(("1.txt", "2.md", "3", ".git/HEAD"), [*TEXTS, "hidden"], strict=True):
        Path("folder", name).write_text(text + "\n", "utf-8")

    def scores(*more, template="Sort: {body}", **options):
        result = run("--template", template, "--labels", "a,ab,b", *more, **options)
        return [json.loads(line)["probabilities"]["ab"] for line in result.stdout.splitlines()]

    expected = pytest.approx(scores("-i", "in.jsonl"), rel=0.02)
    for name in ("in.parquet", "in.xlsx", "in.csv.gz", "in.json"):
        assert scores("-i", name) == expected, name
    assert scores(stdin=Path("in.parquet").read_bytes()) == expected
    assert scores("-i", "cyrillic.csv", "--encoding", "cp1251") == expected
    assert scores("-i", "nested.jsonl", template="Sort: {ticket.body}") == expected
    assert scores("-i", "folder", template="Sort: {text}") == expected
    assert scores("folder/1.txt", "folder/2.md", "folder/3", template="Sort: {text}") == expected


@pytest.mark.parametrize("name", ["out.parquet", "out.xlsx", "out.csv.gz", "out.jsonl.gz", "out.json", "out.csv"])
def test_every_output_format_resumes(run, name):
    job = ["-i", "in.jsonl", "-o", name, *LABEL, "--answer-column", "topic", "--no-formula-guard"]
    run(*job, "--limit", 2)
    assert "Rows: 1, of which 0 would fail; 2 more are done already" in run(*job, "--dry-run").stdout
    assert "1 answered, 2 kept" in run(*job).stderr
    rows = read_any(name)
    assert [(int(row["id"]), row["body"]) for row in rows] == list(enumerate(TEXTS))
    assert all(row["topic"] in ("a", "ab", "b") and 0 < float(row["confidence"]) <= 1 for row in rows)
    assert ("probabilities" in rows[0]) == (".csv" not in name and ".xlsx" not in name)
    Path(name).unlink()
    assert "0 answered, 3 kept" in run(*job).stderr
    assert read_any(name) == rows
    Path(name).write_bytes(b"the user's own work\n")
    assert "edited or replaced" in run(*job, code=1).stderr


def test_parquet_keeps_its_types_and_a_schema_adds_typed_columns(run):
    table = pa.table(
        {
            "id": pa.array([2**62, None], pa.int64()),
            "body": pa.array(["a", "b"]).dictionary_encode(),
            "at": pa.array([1, 2], pa.timestamp("ns", "UTC")),
            "price": [decimal.Decimal("1.10"), None],
            "tags": [["x"], []],
            "raw": [b"\xff", b""],
        }
    )
    pq.write_table(table, "in.parquet")
    run("-i", "in.parquet", "-o", "out.parquet", "--template", "{body}", "--schema", json.dumps(SCHEMA), "-n", 99)
    written = pq.read_table("out.parquet")
    assert written.select(table.column_names).equals(pq.read_table("in.parquet"))
    assert [str(written[name].type) for name in ("kind", "rank", "llamakv_id")] == ["string", "int64", "bool"]
    for row in written.select(["answer", "kind", "rank", "llamakv_id"]).to_pylist():
        assert json.loads(row["answer"]) == {"kind": row["kind"], "rank": row["rank"], "id": row["llamakv_id"]}


def test_excel_keeps_its_types_and_text_is_never_a_formula(run):
    row = ["=SUM(1,2)", 7, 1.5, True, datetime.date(2024, 2, 1), "007", "http://127.0.0.1/"]
    write_sheets("in.xlsx", sheet=[["body", *"abcdef"], row])
    run("-i", "in.xlsx", "-o", "out.xlsx", *LABEL)
    assert list(read_any("out.xlsx")[0].values())[: len(row)] == row
    with zipfile.ZipFile("out.xlsx") as workbook:
        assert b"<f>" not in workbook.read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize(
    ("name", "content", "more", "code", "said"),
    [
        ("in.csv", CYRILLIC, LABEL, 1, "in.csv, line 2: not UTF-8 text"),
        ("in.csv", CYRILLIC, (*LABEL, "--encoding", "ascii"), 1, "correct --encoding"),
        ("in.csv", b"body\na\n", (*LABEL, "--encoding", "klingon"), 1, "--encoding klingon is unknown"),
        ("in.csv", b'body\na\n""\nb\n', LABEL, 0, "2 answered, 1 empty and passed through, 0 failed"),
        ("in.txt", b"Report\nid\tbody\n1\ta\n2\tb\n", (), 1, "--format"),
        ("in.csv", b"prompt,max_tokens,system\na,2,b\n", (), 0, "request takes its 'max_tokens', 'system'"),
        ("in.tsv", STRAY_QUOTE, LABEL, 1, "line 2: a quote opens a cell that ends on line 4"),
        ("in.tsv", STRAY_QUOTE, (*LABEL, "--quoting", "none"), 0, "4 answered"),
        ("in.tsv", STRAY_QUOTE, (*LABEL, "--quoting", "csv"), 0, "2 answered"),
        ("in.csv", "body\na\n".encode("utf-8-sig"), (*LABEL, "--encoding", "cp1251"), 0, "1 answered"),
        ("in.csv", b"body\na\n", (*LABEL, "--encoding", "idna"), 1, "not for files"),
        ("in.csv", b"body\na\n", ("--template", "{body}", "--labels", "a\nb"), 0, "1 answered"),
        ("in.csv", b"body\na\n", (*LABEL, "-o", "out.xlsm"), 1, "cannot write .xlsm"),
        ("in.csv", b"body\n+44 20\n", (*LABEL, "-o", "out.csv"), 0, "runs them: 1; --no-formula-guard"),
        ("in.csv", b"body\na\n", (*LABEL, "-o", "out.md", "--output-format", "csv"), 0, "1 answered"),
        ("in.csv", b"body\na\n", (*LABEL, "--schema", '{"type": "string"}'), 1, "cannot both"),
        ("in.csv", b"body\na\n", ("--template", "{body}", "--labels", "a"), 1, "two or more"),
        ("in.parquet", b"PAR1 and no more", LABEL, 1, "no readable Parquet"),
        ("in.gz", b"\x1f\x8b\x08", LABEL, 1, "cannot read in.gz"),
        ("in.json", b'{"body":{"0":"a","1":"b"}}', LABEL, 1, 'orient="records"'),
        ("in.json", b'{"body":{"0":"a","1":"b"}}', (*LABEL, "--format", "jsonl"), 0, "1 answered"),
        ("in.txt", b'Report\nid,body\n1,"a, b"\n2,c\n', (), 1, "looks like a table"),
        ("in.xls", b"<html>\n<td>text</td>\n", (), 1, "no .xls file, but text that starts '<html>'"),
        ("in.xls", b"id\tbody\n1\ta\n", (*LABEL, "--format", "csv"), 0, "1 answered"),
        ("in.csv.xz", b"\xfd7zXZ\0", LABEL, 1, "cannot read .xz files"),
    ],
)
def test_what_could_be_misread_is_named(run, caplog, name, content, more, code, said):
    Path(name).write_bytes(content)
    assert said in run("-i", name, *more, code=code).stderr + caplog.text


def test_a_quoted_cell_is_kept_exactly(run):
    Path("in.csv").write_text('id,body\n1,"  indented\n  code "\n2,  loose \n')
    assert [json.loads(line)["body"] for line in run("-i", "in.csv", *LABEL).stdout.splitlines()] == [
        "  indented\n  code ",
        "loose",
    ]


def test_a_missing_library_names_its_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "xlsxwriter", None)
    assert "[tables]" in run("-i", "in.jsonl", "-o", "out.xlsx", *LABEL, code=1).stderr


def test_each_remedy_for_a_cut_off_answer_works(run):
    row = {"prompt": "x" * 250, "ignore_eos": True, "max_tokens": 2}

    def generated(*more, **changes):
        write_rows(Path("in.jsonl"), [row | changes])
        assert "Answers cut off: 1" in run("-i", "in.jsonl", "-o", "out", *more).stderr
        return read_rows(Path("out"))[0]["usage"]["completion_tokens"]

    assert generated("-c", 256) == 2
    assert 2 < generated("-c", 256, max_tokens=20) < 20
    assert generated("-c", 512, max_tokens=20) == 20


def test_the_weights_are_hashed_once(run, monkeypatch):
    monkeypatch.setattr("llamakv.cache.fingerprint._SETTLED_AFTER_SECONDS", 0)
    run("-i", "in.jsonl", "-o", "out", *LABEL, "--limit", 1)
    monkeypatch.setattr("llamakv.cache.fingerprint.fingerprint_model", lambda path: pytest.fail("hashed again"))
    assert "2 answered" in run("-i", "in.jsonl", "-o", "out", *LABEL).stderr


def test_sampling_flags_win_over_the_files_defaults(run, tmp_path):
    model = write_model(tmp_path / "narrow.gguf", floats={"general.sampling.min_p": 1.0})
    Path("grammar").write_text('root ::= "only this"')

    def answers(*more, **options):
        result = run("-i", "in.jsonl", "--template", "{body}", "-n", 12, *more, **options)
        return [json.loads(line)["answer"] for line in result.stdout.splitlines()]

    greedy, hot = answers(), ("--temp", 5, "--seed", 1)
    assert answers(*hot) != greedy
    for flag, value in (("--top-k", 1), ("--top-p", 0), ("--min-p", 1)):
        assert answers(*hot, flag, value) == greedy
    assert answers(*hot, model=model) == greedy != answers(*hot, "--min-p", 0, model=model)
    assert answers("--repeat-penalty", 0.01) != greedy
    assert answers("--grammar-file", "grammar", "--stop", " th") == ["only"] * 3
    assert "no finite number" in run("-i", "in.jsonl", "--temp", "inf", code=1).stderr


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_map_table_returns_the_same_kind_with_new_columns(models, kind, tmp_path, decoded):
    table = kind({"id": [5, 6, 7, 8], "body": [*TEXTS, None]})
    table = table.set_index(pd.Index([9, 9, 1, 0])) if kind is pd.DataFrame else table
    job = {"template": "Sort: {body}", "labels": np.array(["a", "b"]), "progress": False, "resume": tmp_path / "saved"}
    with closing(cached(models["dense"])) as llm:
        mapped = llamakv.map_table(llm, table, **job)
        rows = pa.table(mapped).to_pylist()
        messages = [{"role": "user", "content": f"Sort: {TEXTS[2]}"}]
        (alone,) = llamakv.batch(llm, [{"messages": messages}], np.int64(2), labels=["a", "b"], max_tokens=np.int64(1))
        assert type(mapped) is type(table)
        assert [row["id"] for row in rows] == [5, 6, 7, 8]
        assert rows[2]["probabilities"] == pytest.approx(alone["choices"][0]["probabilities"], rel=0.02)
        assert (rows[3]["answer"], rows[3]["error"]) == (None, None)
        decoded.take()
        assert (pa.table(llamakv.map_table(llm, table, **job)).to_pylist(), decoded.take()) == (rows, 0)
        with pytest.raises(llamakv.LlamaKVError, match="the labels changed"):
            llamakv.map_table(llm, table, **job | {"labels": ["a", "c"]})
        shaped = pa.table(llamakv.map_table(llm, table, template="{id}", schema=SCHEMA, progress=False))
        assert set(shaped["rank"].to_pylist()) <= {1, 2}
        with pytest.raises(llamakv.LlamaKVError, match="no column 'text'"):
            llamakv.map_table(llm, table, template="{text}")


def test_a_hidden_sheet_gives_way_to_one_that_is_shown(run):
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        old, new = workbook.add_worksheet("old"), workbook.add_worksheet("new")
        for sheet in (old, new):
            sheet.write_column(0, 0, ["body", sheet.name])
        new.activate()
        old.hide()
    assert json.loads(run("-i", "in.xlsx", *LABEL).stdout)["body"] == "new"
    assert json.loads(run("-i", "in.xlsx", *LABEL, "--sheet", "old").stdout)["body"] == "old"


def test_odd_parquet_values_reach_the_prompt_and_json_or_are_named(run):
    pq.write_table(pa.table({"body": [b"late", b"\xff"], "x": [[float("nan"), 1.5], [float("inf")]]}), "in.parquet")
    assert "Sort: late" in run("-i", "in.parquet", *LABEL, "--dry-run", code=1).stdout
    result = run("-i", "in.parquet", *LABEL, code=1)
    assert [json.loads(line)["x"] for line in result.stdout.splitlines()] == [[None, 1.5], [None]]
    assert "line 2: the row's 'body' is bytes" in result.stderr
    for column in (pa.array([b"\xff"]).view(pa.string()), pa.array([[3_000_000]], pa.list_(pa.date32()))):
        pq.write_table(pa.table({"body": ["a"], "odd": column}), "in.parquet")
        assert "the column 'odd'" in run("-i", "in.parquet", *LABEL, code=1).stderr


def test_a_column_keeps_its_values_across_formats_and_batches(run, monkeypatch):
    monkeypatch.setattr("llamakv.jobs.assembly._BATCH_BYTES", -(2**20))
    times = [datetime.datetime(2024, 2, 1), datetime.datetime(2024, 2, 1, 9, 30)]
    write_sheets("in.xlsx", sheet=[["body", "at"], *(["a", each] for each in times)])
    run("-i", "in.xlsx", "-o", "times.parquet", *LABEL)
    assert [row["at"] for row in read_any("times.parquet")] == times
    columns = {"body": "ab", "long": [2**60 + 1, 0.5], "id": [1, 2**60 + 1], "share": [1, 0.1 + 0.2]}
    write_rows(Path("in.jsonl"), [{name: values[row] for name, values in columns.items()} for row in range(2)])
    run("-i", "in.jsonl", "-o", "out.parquet", *LABEL)
    written = pq.read_table("out.parquet", columns=list(columns)).to_pydict()
    assert written == columns | {"body": ["a", "b"], "long": [str(2**60 + 1), "0.5"]}
    run("-i", "in.jsonl", "-o", "out.xlsx", *LABEL)
    assert [row["share"] for row in read_any("out.xlsx")] == columns["share"]


def test_optional_and_referred_properties_get_typed_columns(run):
    properties = {"rank": {"$ref": "#/$defs/Rank"}, "sure": {"anyOf": [{"const": True}, {"type": "null"}]}}
    properties |= {"late": {"type": ["boolean", "null"]}, "mixed": {"enum": [1, "x"]}}
    ticket = {"type": "object", "properties": properties, "required": list(properties)}
    schema = {"$ref": "#/$defs/Ticket", "$defs": {"Ticket": ticket, "Rank": {"enum": [1, 2]}}}
    run("-i", "in.jsonl", "-o", "out.parquet", "--template", "{body}", "--schema", json.dumps(schema), "-n", 99)
    written = pq.read_table("out.parquet")
    assert [str(written[name].type) for name in properties] == ["int64", "bool", "bool", "string"]
    assert all(row["rank"] == json.loads(row["answer"])["rank"] for row in written.to_pylist())


def test_a_rows_own_labels_keep_their_scores_in_a_table(run):
    request = {"prompt": "a", "labels": ["x", "y"]}
    for number, row in enumerate((request, {"custom_id": "1", "body": request})):
        write_rows(Path("in.jsonl"), [row])
        run("-i", "in.jsonl", "-o", f"{number}.parquet", *["--labels", "a,b"] * (row is request))
        (written,) = read_any(f"{number}.parquet")
        assert json.loads(written["probabilities"])[written["answer"]] >= written["confidence"] > 0


def test_several_tables_are_one_row_each_only_on_request(run):
    Path("tables").mkdir()
    Path("tables/a.csv").write_text("text\nx\ny\n")
    assert "run tables one at a time" in run("-i", "tables", code=1).stderr
    assert "1 answered" in run("-i", "tables", "--format", "files").stderr


def test_a_resumed_map_table_keeps_its_date(tmp_path, monkeypatch):
    path = write_model(tmp_path / "dated.gguf", chat_template="{{ strftime_now('%B') }}" + CHATML_TEMPLATE)
    job = {"template": "{body}", "resume": tmp_path / "job.resume", "progress": False, "max_tokens": 1}
    # This month's name has another length than today's.
    then = datetime.date(2020, 9 if datetime.date.today().month == 5 else 5, 1)
    with closing(cached(path)) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(TemplateSettings, "dated", lambda settings: replace(settings, date=settings.date or then))
            llamakv.map_table(llm, pd.DataFrame({"body": ["a"]}), **job)
        table = llamakv.map_table(llm, pd.DataFrame({"body": ["a", "b"]}), **job)
        assert table["prompt_tokens"].nunique() == 1
        today = llamakv.map_table(llm, table[["body"]], **job | {"resume": None})
        assert today["prompt_tokens"][0] != table["prompt_tokens"][0]


def test_map_table_takes_a_higher_limit_and_names_bad_arguments(models, tmp_path):
    table, job = pd.DataFrame({"body": [{1: "a"}]}), {"template": "{body.1}", "progress": False}
    with closing(cached(models["dense"])) as llm:
        saved = job | {"resume": tmp_path / "saved", "ignore_eos": True}
        for limit in (np.int64(2), 2, 3):
            assert list(llamakv.map_table(llm, table, max_tokens=limit, **saved)["completion_tokens"]) == [limit]
        assert list(llamakv.map_table(llm, table, max_completion_tokens=4, **saved)["completion_tokens"]) == [4]
        for given, more, message in [
            (table, saved | {"max_tokens": 2}, "token limit changed"),
            (pd.concat([table, table], axis=1), {}, "several columns"),
            (table, {"labels": []}, "labels is empty"),
            (table, {"schema": "{}"}, "give a dict"),
            (table, {"n": 2}, "one answer"),
            (table, {"examples": [("late", "shipping")]}, "must be messages"),
            (table, {"resume": tmp_path / "no" / "saved"}, "folder that exists"),
        ]:
            with pytest.raises(llamakv.LlamaKVError, match=message):
                llamakv.map_table(llm, given, **job | more)
        for kind in (pl.DataFrame, pa.table):
            failed = llamakv.map_table(llm, kind({"body": [""]}), template="{body}", labels=["a", "b"], progress=False)
            assert pa.types.is_struct(pa.table(failed)["probabilities"].type)


def test_a_pdf_is_one_row_and_an_empty_file_is_passed_through(run):
    Path("one.PDF").write_bytes(pdf("late parcel"))
    Path("empty.txt").touch()
    assert json.loads(run("one.PDF").stdout)["text"] == "late parcel"
    assert "is a PDF" in run(stdin=pdf("late parcel"), code=1).stderr
    assert "1 answered, 1 empty" in run("one.PDF", "empty.txt").stderr


def test_prose_with_commas_gets_no_note(run, caplog):
    assert "table" not in run(stdin="Hello, Ann\nHello, Bo\n").stderr + caplog.text


def test_a_workbook_without_the_column_says_whose_columns_it_lists(run):
    write_sheets("in.xlsx", cover=[["a", "b", "c"]], tickets=[["id", "text"], [1, "x"]])
    assert "'c' in the sheet 'cover'; --sheet lists" in run("-i", "in.xlsx", *LABEL, code=1).stderr
    write_sheets("in.xlsx", blank=[])
    assert "has no header" in run("-i", "in.xlsx", *LABEL, code=1).stderr


def test_decimals_with_many_places_stay_numbers(run):
    prices = pa.array(map(decimal.Decimal, ["0", "-12.5", "1.000000000000000001"]), pa.decimal128(38, 18))
    pq.write_table(pa.table({"body": prices}), "in.parquet")
    assert "Sort: 0.000" in run("-i", "in.parquet", *LABEL, "--dry-run").stdout
    run("-i", "in.parquet", "-o", "out.xlsx", *LABEL)
    assert [row["body"] for row in read_any("out.xlsx")] == [0, -12.5, "1.000000000000000001"]
