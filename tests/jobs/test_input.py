"""Reading rows: every format, as people save it."""

import csv
import inspect
import io
import json
import re

import pytest
from llama_cpp import Llama

from llamakv.documents.text import read_text
from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import RowTemplate
from llamakv.jobs.migration import saved_answer
from llamakv.jobs.output import OutputFormat, OutputSettings
from llamakv.jobs.rows import JobInput
from llamakv.jobs.sources import InputSettings, open_source
from llamakv.jobs.spec import ARGUMENTS, DEFAULT_MAX_TOKENS, JobSpec, read_examples, read_schema
from llamakv.jobs.text_input import MAX_ROW_CHARS

CSV = 'id,Product Name,review\n1,Café,"Nice, but small"\n2,Lamp,"Said ""wow""\ntwice"\n'
TEMPLATE = "{Product Name}: {review}"
RENDERED = ["Café: Nice, but small", 'Lamp: Said "wow"\ntwice']


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.jsonl", template=None, encoding=None, quoting=None, **spec):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        template = RowTemplate(template) if template else None
        with open_source(
            [path], template.names if template else [], InputSettings(encoding=encoding, quoting=quoting)
        ) as source:
            return list(JobInput(source, JobSpec(template, **spec)))

    return read


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def user(text):
    return {"role": "user", "content": text}


def texts(rows):
    return [row.problem or (row.request["messages"][-1]["content"] if row.requests else "(empty)") for row in rows]


SEMICOLONS = 'id;Product Name;review\n1;Café;Nice, but small\n2;Lamp;"Said ""wow""\ntwice"\n'
SAVED_AS = {
    "clean": CSV,
    "bom": CSV.encode("utf-8-sig"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "utf-16": CSV.encode("utf-16"),
    "utf-32": CSV.encode("utf-32"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "blank rows": "\n" + CSV.replace("\n2,", "\n\n,,\n2,") + ",,\n\n",
    "title": "Reviews, 2024\n,,\nExported today,,\n" + CSV,
    "header case and spaces": CSV.replace("Product Name,review", " PRODUCT  NAME , Review "),
    "spaces around cells": CSV.replace(",Café,", ", Café , "),
    "repeated header": CSV.replace("\n2,", "\n\ufeffid,Product Name,review\n2,"),
    "markdown fence": f"```csv\n{CSV}```\n",
    "no last newline": CSV.rstrip(),
}


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("name", ["in.csv", "in.txt"])
def test_a_table_reads_the_same_however_it_was_saved(read, saved, name):
    assert texts(read(SAVED_AS[saved], name, TEMPLATE)) == RENDERED


def test_a_single_column_keeps_unquoted_delimiters(read):
    assert texts(read('Title\nreview\na, b; c\n"d, e"\n', "in.csv", "{review}")) == ["a, b; c", "d, e"]


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "Café"), ("cp1251", "Посылка"), ("shift_jis", "荷物")])
def test_text_that_is_not_unicode_is_read_only_once_its_encoding_is_named(read, tmp_path, encoding, word):
    content = ("plain\r\n" * 3000 + word).encode(encoding)
    message = r"in.txt, line 3001: not UTF-8 text; .* --encoding"
    with pytest.raises(LlamaKVError, match=message):
        read(content, "in.txt")
    with pytest.raises(LlamaKVError, match=message):
        read_text(tmp_path / "in.txt", None)
    with pytest.raises(LlamaKVError, match=r"line 3001: not ascii text; .* correct --encoding"):
        read(content, "in.txt", encoding="ascii")
    assert texts(read(content, "in.txt", encoding=encoding))[-1] == word
    assert read_text(tmp_path / "in.txt", encoding).endswith(f"plain\n{word}")


def test_a_file_that_encoding_does_not_apply_to_is_not_told_to_use_it(tmp_path):
    (tmp_path / "f").write_bytes('{\n"const": "é"}'.encode("cp1252"))
    with pytest.raises(LlamaKVError, match=r"line 2: not UTF-8 text; save it as UTF-8$"):
        read_schema(tmp_path / "f")


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "table",
    [
        'id|text\n2|"it broke\n3|fine\n4|screen is 27"\n5|ok\n',
        'id|text\n2|"it broke\n4|he said so"\n',
        'who|text\nAnn|"it broke\nMary Lou|27"\n',
        'id|text|note\n1|"a|\n2|27"|\n',
        'text|id\n"it broke|2\n27"|3\n',
        'id|text|day\n1|"a|Mon\n2|b\n3|27"|Tue\n',
        'id|text|note\n1|"a\n2|b|c\n3|27"\n',
        'id|text|note\n1|"a|x\n2|b|27"\n',
        'text\n"it broke\nfine\nscreen is 27"\nok\n',
        'text\n"it broke\nfine\nhe called it great"\nok\n',
        'text\n"a\nb"\n"c\nd"\n"e\nf"\nscreen is 27" wide\n',
        'id|text\n1|"it broke\n2|size is 5"" or so\n4|a 27"\n',
        'title|text\nBad|"it broke\nNot what I had hoped for|fine\nA very good screen indeed|a 27"\n',
        'text|note\n"it broke|\na 27"|\n',
        'tag|text\nbug|"it broke\n|a 27"\n',
        'score|text\n4|"it broke\nn/a|a 27"\n',
    ],
)
def test_a_quote_that_would_swallow_rows_stops_the_job_until_the_user_says_what_it_is(read, table, delimiter):
    content = table.replace("|", delimiter)
    with pytest.raises(LlamaKVError, match=r"line 2: a quote opens a cell .* --quoting none"):
        read(content, "in.csv", "{text}")
    header, *rows = (line.split("|") for line in table.splitlines())
    assert texts(read(content, "in.csv", "{text}", quoting="none")) == [row[header.index("text")] for row in rows]
    assert "\n" in read(content, "in.csv", "{text}", quoting="csv")[0].columns["text"]


MULTI_LINE_CELLS = [
    "Hello,\nthanks, Bob",
    "Dear Bob,\n\nFirst, it broke.\nThen, it burned.\n\nRegards,\nAnn",
    "Dear Bob,\nthe price of it is 1,000",
    "Steps:\n1. Open it; then wait\n2. Call 555 1234",
    "def f(a, b):\n    c = a\n    return c",
    'He said "no",\nand sent {"a":1,"b":2}',
]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("columns", ["id text", "who text", "text id", "id text who", "text"])
def test_ordinary_multi_line_cells_pass_in_silence(read, caplog, columns, delimiter):
    writer = csv.DictWriter(file := io.StringIO(), columns.split(), extrasaction="ignore", delimiter=delimiter)
    writer.writeheader()
    writer.writerows({"id": number, "who": "Ann", "text": text} for number, text in enumerate(MULTI_LINE_CELLS))
    assert (texts(read(file.getvalue(), "in.csv", "{text}")), caplog.text) == (MULTI_LINE_CELLS, "")


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("row", ['1|"Hello,\nthanks, Bob"', '1|"12 High St\n\nLeeds"'])
def test_a_lone_multi_line_cell_passes(read, row, delimiter):
    assert texts(read(f"id|text\n{row}\n".replace("|", delimiter), "in.csv", "{text}")) == [row[3:-1]]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("table", "cell"),
    [
        ('id|text|status\n1|"It broke.\nPlease help"|open\n2|x|open\n', "It broke.\nPlease help"),
        ('"id"|"text"\n"1"|"a|b\nc|d"\n', "a|b\nc|d"),
        ('id|text\n1|"main() {\n|print(1)\n}"\n2|"a\nb"\n3|"c\nd"\n', "main() {\n|print(1)\n}"),
    ],
)
def test_a_cell_that_cannot_be_rows_passes(read, table, cell, delimiter):
    assert texts(read(table.replace("|", delimiter), "in.csv", "{text}"))[0] == cell.replace("|", delimiter)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_well_quoted_cells_do_not_excuse_two_numbered_rows_within_quotes(read, delimiter):
    table = "id|text\n" + '1|"a| b"\n' * 3 + '4|"it broke\n5|my screen is 27"\n6|ok\n'
    with pytest.raises(LlamaKVError, match="line 5: a quote opens a cell that ends on line 6"):
        read(table.replace("|", delimiter), "in.csv", "{text}")


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_well_quoted_cells_do_not_excuse_whole_rows_within_quotes(read, delimiter):
    table = "id|text\n" + '1|"one\ntwo"\n' * 5 + '2|"it broke\n3|fine\n4|27"\n'
    with pytest.raises(LlamaKVError, match="line 12: a quote opens a cell that ends on line 14"):
        read(table.replace("|", delimiter), "in.csv", "{text}")


def test_a_tables_request_columns_apply_as_they_do_in_jsonl(read):
    fields = {"system": "Be brief.", "max_tokens": 2, "temperature": 0.5, "stop": "1", "ignore_eos": True}
    expected = [row.request for row in read(jsonl({"prompt": "a"} | fields, {"prompt": "b"}), seed=1)]
    table = "prompt,System,Max_Tokens,temperature,stop,ignore_eos\na,Be brief.,2,0.5,1,TRUE\nb,,,,,\n"
    assert [row.request for row in read(table, "in.csv", seed=1)] == expected
    assert expected[0]["messages"] == [{"role": "system", "content": "Be brief."}, user("a")]
    (row,) = read(jsonl({"system": "One", "messages": [{"role": "system", "content": "Two"}]}))
    assert "no system message" in row.problem


@pytest.mark.parametrize("cells", ["1000;0.5", "1,000;0.5", "1.000;0,5", "1\xa0000;0,500"])
def test_a_request_column_reads_numbers_as_spreadsheets_write_them(read, cells):
    (row,) = read(f"prompt;Max Tokens;temperature\na;{cells}\n", "in.csv")
    assert row.request == {"prompt": "a", "max_tokens": 1000, "temperature": 0.5}


def test_lines_with_thousands_are_no_table(read):
    assert len(read("What is 1,000 + 1?\nWhat is 2,000 + 1?\n", "in.txt")) == 2


def test_repeated_and_unnamed_columns_are_all_kept(read):
    (row,) = read("a,a,,text,\n1,2,3,x,\n", "in.csv", "{text}")
    assert row.columns == {"a": "1", "a (2)": "2", "column 3": "3", "text": "x"}


def test_bad_table_rows_fail_alone_with_their_line(read):
    rows = read('a,b\n1,"two\nlines"\n1,x,extra\n1\n1,"x"y\n1,\n1,fine\n', "in.csv", "{b}")
    assert [row.line for row in rows] == [2, 4, 5, 6, 7, 8]
    for found, expected in zip(texts(rows), ["two", "3 cells", "ends before", "quote", "(empty)", "fine"], strict=True):
        assert expected in found


@pytest.mark.parametrize(
    ("content", "name", "template", "message"),
    [
        (CSV, "in.csv", "{reveiw}", "no column 'reveiw'.*'id', 'Product Name', 'review'$"),
        ("Sales, by day\n" + SEMICOLONS, "in.csv", "{reveiw}", "'id', 'Product Name', 'review'$"),
        ("review\na, b\nc\nd\n", "in.csv", "{reveiw}", "columns: 'review'$"),
        (CSV, "in.csv", None, "no column 'prompt'.*--template"),
        (CSV, "in.csv", "{Lamp}", "line 3 .* could be the header"),
        ("a,a\n1,2\n", "in.csv", "{a}", "several columns"),
        ('a,b\n1,"open\n2,x\n3,y\n', "in.csv", "{b}", "line 2: a quoted cell"),
        ('a,b\n1,"open\n2,"x"\n3,y\n', "in.csv", "{b}", "line 2: a quoted cell"),
        ("a,b\n", "in.csv", "{b}", "no rows"),
        (b"PK\x03\x04\x14\0", "in.xlsx", "{b}", "no readable workbook"),
        (b"\x7fELF\x02\0\0", "in.txt", None, "not text"),
        (CSV.encode("utf-16-le"), "in.csv", TEMPLATE, "line 1: .* --encoding utf-16-le"),
        ("abc\n".encode("utf-16")[:-1], "in.txt", None, "damaged"),
        (jsonl({"question": "x"}), "in.jsonl", None, "--template.*'question'"),
        (jsonl({"question": "x"}), "in.jsonl", "{qeustion}", "no column 'qeustion'.*'question'"),
        ('[{"prompt": "x"},\n{"prompt": "y"}', "in.json", None, "never closes"),
        ("\n \n", "in.jsonl", None, "no rows"),
    ],
)
def test_a_fault_of_the_whole_file_names_its_cause(read, content, name, template, message):
    with pytest.raises(LlamaKVError, match=message):
        read(content, name, template)


@pytest.mark.parametrize("above", ["```json", "// Exported in May"])
def test_text_above_a_json_array_is_named_and_its_lines_are_no_rows(read, above):
    with pytest.raises(LlamaKVError, match="the JSON starts only on line 2"):
        read(above + '\n[\n{"prompt": "a"},\n{"prompt": "b"}\n]\n', "in.json")
    assert [row.problem is None for row in read(above + '\n{"prompt": "a"}\n[\n')] == [False, True, False]


def test_rows_over_the_size_limit_are_refused(read):
    huge = "x" * (MAX_ROW_CHARS + 1)
    rows = read(f"{huge}\n{huge[1:]}\nlast", "in.txt")
    assert [(row.line, row.problem is None) for row in rows] == [(1, False), (2, True), (3, True)]
    assert "8,000,000 characters" in rows[0].problem
    for cell in (huge, '"' + f"{huge[:100_000]}\n" * 81):
        with pytest.raises(LlamaKVError, match=r"line 2: .* over the limit"):
            read(f"a,b\n1,{cell}\n", "in.csv", "{b}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "x"', "not valid JSON"),
        ('"text"', "not a JSON object"),
        ('{"prompt": "a", "prompt": "b"}', "two values"),
        ('{"prompt": "a", "messages": []}', "either"),
        ('{"prompt": ""}', "empty"),
        (r'{"prompt": "x", "adapters": {"~\u0000": 1}}', "null"),
        ('{"id": 1, "prompt": "x"}', "already used on line 1"),
        pytest.param('{"prompt": ' + "[" * 500 + "]" * 500 + "}", "nested", id="deep"),
        pytest.param("[" * 100_000, "nested", id="very deep"),
        ('{"url": "/v1/completions", "body": {"prompt": "x"}}', "no custom_id"),
        ('{"custom_id": "a", "method": "GET", "body": {}}', "use POST"),
        ('{"custom_id": "a", "url": "/v1/embeddings", "body": {}}', "/v1/embeddings"),
        ('{"custom_id": "a", "url": "/v1/chat/completions", "body": {"prompt": "x"}}', "no 'messages'"),
        ('{"custom_id": "a", "url": "/v1/completions", "body": "x"}', "not a JSON object"),
    ],
)
def test_a_bad_json_row_fails_alone(read, line, message):
    first, bad, last = read(f'{{"id": 1, "prompt": "x"}}\n\n{line}\n{{"prompt": "y"}}')
    assert (first.problem, last.problem, bad.line) == (None, None, 3)
    assert message in bad.problem


def test_a_rows_own_arguments_win_and_other_keys_stay_out_of_the_request(read):
    own = {"prompt": "a", "label": 1, "max_completion_tokens": 5, "temperature": 0, "seed": None, "grammar": "g"}
    first, second = read(jsonl(own, {"Prompt": "b"}), temperature=0.5, seed=3, schema={"type": "object"})
    assert first.request == {"prompt": "a", "max_completion_tokens": 5, "temperature": 0, "seed": 3, "grammar": "g"}
    assert second.request == {
        "prompt": "b",
        "max_tokens": DEFAULT_MAX_TOKENS,
        "temperature": 0.5,
        "seed": 3,
        "response_format": {"type": "json_object", "schema": {"type": "object"}},
    }


def test_a_rows_salt_isolates_it_and_a_prediction_is_its_own_column(read):
    (row,) = read(jsonl({"prompt": "a", "cache_salt": "tenant", "prediction": "cat"}))
    assert row.request == {"prompt": "a", "cache_salt": "tenant", "max_tokens": DEFAULT_MAX_TOKENS}


def test_no_completion_argument_is_mistaken_for_a_column():
    names = {*inspect.signature(Llama.create_completion).parameters}
    names |= {*inspect.signature(Llama.create_chat_completion).parameters}
    assert names - ARGUMENTS <= {"self", "prompt", "messages", "model"}


def test_with_a_template_every_column_is_data(read):
    record = {"id": 1, "temperature": 31.5, "tags": ["é"], "note": None}
    rows = read(jsonl(record, record), template="{temperature} {tags}{note}")
    assert [row.request for row in rows] == [{"max_tokens": DEFAULT_MAX_TOKENS, "messages": [user('31.5 ["é"]')]}] * 2


def test_the_system_prompt_and_examples_go_first(read):
    system, own = {"role": "system", "content": "ours"}, {"role": "system", "content": "own"}
    examples = [user("q"), {"role": "assistant", "content": "a"}]
    raw = {"custom_id": "r", "body": {"prompt": "x"}}
    content = jsonl({"prompt": "x"}, {"messages": [user("x")]}, {"messages": [own, user("x")]}, raw)
    *rows, refused = read(content, system="ours", examples=examples)
    assert [row.request["messages"] for row in rows] == [[head, *examples, user("x")] for head in (system, system, own)]
    assert "--system" in refused.problem


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{ Two  WORDS }!", "{a}!"),
        ('Like {"k": {"j": 1}}: {a}', 'Like {"k": {"j": 1}}: 1'),
        ('Like {{"k": {{"j": {a}}}}} {{a}}', 'Like {"k": {"j": 1}} {a}'),
        ("{a.b[0]}", r"\1"),
    ],
)
def test_template_syntax(template, expected):
    parsed = RowTemplate(template)
    assert parsed.filled(parsed.values({"a": 1, "two words": "{a}", "a.b[0]": r"\1"})) == expected


@pytest.mark.parametrize(
    ("template", "message"), [("prompt.txt", "--template-file"), ("{{a}}", "single braces"), ("{a} {b", "never closes")]
)
def test_bad_templates_are_refused(template, message):
    with pytest.raises(LlamaKVError, match=message):
        RowTemplate(template)


def test_examples_and_schemas_in_their_usual_wrappings(tmp_path):
    path, messages, schema = tmp_path / "f", [user("é"), {"role": "assistant", "content": "a"}], {"enum": [1]}
    for text in (jsonl(*messages), json.dumps(messages, indent=2), jsonl({"messages": messages})):
        path.write_bytes(text.encode("utf-16"))
        assert read_examples(path) == messages
    for value in (schema, {"name": "n", "schema": schema}, {"type": "json_schema", "json_schema": {"schema": schema}}):
        path.write_text(json.dumps(value))
        assert read_schema(path) == schema


@pytest.mark.parametrize("reader", [read_examples, read_schema])
@pytest.mark.parametrize("text", ["", "{", '{"label": "good"}', "[1]"])
def test_bad_examples_and_schemas_are_refused_by_name(tmp_path, reader, text):
    (tmp_path / "f").write_text(text)
    with pytest.raises(LlamaKVError, match=re.escape(str(tmp_path / "f"))):
        reader(tmp_path / "f")


def test_a_saved_row_with_a_huge_cell_is_read_back(tmp_path):
    (tmp_path / "in.jsonl").write_text(jsonl({"text": "Hi"}))
    template, limit = RowTemplate("{text}"), csv.field_size_limit(131_072)
    try:
        with open_source([tmp_path / "in.jsonl"], template.names, InputSettings()) as source:
            rows = JobInput(source, JobSpec(template))
            (row,) = rows
            output = OutputFormat(rows, tmp_path / "out.csv", OutputSettings())
        assert saved_answer(output, row, b"x" * 140_000 + b",Yes,stop,5,0,1,\n") == "Yes"
    finally:
        csv.field_size_limit(limit)
