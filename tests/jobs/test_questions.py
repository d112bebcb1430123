"""Several questions for each row, equal rows, empty rows, and the advice on the order of a template's fields."""

import json
from contextlib import closing
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import llamakv
from llamakv.jobs import loop
from llamakv.jobs.columns import RowTemplate
from llamakv.jobs.field_order import best_order
from llamakv.jobs.questions import make_questions, split_name, split_question
from llamakv.jobs.repeats import Repeats
from llamakv.jobs.spec import JobSpec
from llamakv.settings import TemplateSettings
from tests.helpers.support import cached, random_text
from tests.jobs.test_command import batch, read_rows, write_rows  # noqa: F401
from tests.jobs.test_resume import Bench
from tests.jobs.test_tables import TEXTS, read_any, run  # noqa: F401
from tests.tiny import FAMILIES

SURE = {"type": "object", "properties": {"sure": {"const": True}}, "required": ["sure"]}
TICKET = ("-i", "in.jsonl", "--template", "Ticket: {body}")
ASK = (*TICKET, "--ask", "topic=Is it a or b?", "--labels", "topic=a,b", "--ask", "summary=Sum up {id}.")


def printed(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_each_question_gets_the_answer_that_it_would_get_alone(run):  # noqa: F811
    Path("schema.json").write_text(json.dumps(SURE))
    rows = printed(run(*ASK, "--ask", "check=Sure?", "--schema", "Check=schema.json", "-n", 160))
    topics = printed(run("-i", "in.jsonl", "--template", "Ticket: {body}\n\nIs it a or b?", "--labels", "a,b"))
    summaries = printed(run("-i", "in.jsonl", "--template", "Ticket: {body}\n\nSum up {id}.", "-n", 160))
    assert list(rows[0]) == [
        *("id", "body", "topic", "topic_confidence", "topic_probabilities", "summary", "check", "check_sure"),
        *("finish_reason", "usage", "error"),
    ]
    for row, topic, summary in zip(rows, topics, summaries, strict=True):
        assert (row["topic"], row["summary"], row["check_sure"]) == (topic["answer"], summary["answer"], True)
        assert row["topic_probabilities"] == pytest.approx(topic["probabilities"], abs=0.005)
        assert row["finish_reason"] == summary["finish_reason"]
        assert row["usage"]["prompt_tokens"] > topic["usage"]["prompt_tokens"] + summary["usage"]["prompt_tokens"]


@pytest.mark.parametrize(("family", "seed"), [*((family, None) for family in FAMILIES), ("dense", 1), ("qwen35", 1)])
def test_a_rows_text_is_computed_once_for_all_its_questions(models, family, seed, decoded):
    table = pd.DataFrame({"body": [f"{row}{random_text(row, 200)}" for row in range(5)]})
    job = {"template": "{body}", "max_tokens": 1, "progress": False, "parallel": 4, "seed": seed}
    with closing(cached(models[family], {"n_ctx": 1024})) as llm:
        decoded.take()
        llamakv.map_table(llm, table, ask={"one": "A?", "two": "B?", "three": "C?"}, **job)
        assert decoded.take() <= 5 * (212 + 3 * 16)
        # No other row shares that text, so only a seeded job, which starts from the store, has stored it.
        later = llamakv.map_table(llm, table, ask={"four": "D?"}, **job | {"seed": None})
    assert (later["cached_tokens"].min() > 200) == (seed is not None)


@pytest.mark.parametrize(("family", "flash_attn"), [("dense", True), ("dense", False), ("qwen35", True)])
def test_questions_that_wait_for_their_labels_bias_still_share_their_row(models, family, flash_attn, decoded):
    job = {"template": "{body}", "ask": {"one": "A?", "two": "B?", "three": "C?"}, "max_tokens": 1, "progress": False}
    job |= {"labels": {"one": ["a", "b"], "three": ["c", "d"]}, "store": "none", "parallel": 4}
    tokens = []
    with closing(cached(models[family], {"n_ctx": 2048, "flash_attn": flash_attn})) as llm:
        for rows in (1, 13):
            decoded.take()
            llamakv.map_table(llm, pd.DataFrame({"body": [f"{n}{random_text(n, 200)}" for n in range(rows)]}), **job)
            tokens.append(decoded.take())
    assert tokens[1] - tokens[0] <= 12 * (212 + 3 * 16 + 2 * 20)


@pytest.mark.parametrize("name", ["out.parquet", "out.xlsx", "out.csv", "out.jsonl.gz", "out.json"])
def test_questions_resume_in_every_format(run, name):  # noqa: F811
    job = (*ASK, "-o", name, "--probabilities", "--no-formula-guard", "--stop", "\\n")
    run(*job, "--limit", 2)
    assert f"cannot resume {name}: the questions" in run(*job, "--ask", "more=More?", code=1).stderr
    assert "1 answered, 2 kept" in run(*job).stderr
    rows = read_any(name)
    assert [row["body"] for row in rows] == TEXTS
    for row in rows:
        shares = {label: float(row[f"topic_probability_{label}"]) for label in "ab"}
        assert (max(shares, key=shares.get), sum(shares.values())) == (row["topic"], pytest.approx(1))
        assert row["summary"] is not None


def test_a_question_that_fails_is_named_beside_the_other_answers(run):  # noqa: F811
    job = (*ASK, "--ask", "check=Sure?", "--schema", f"check={json.dumps(SURE)}", "-o", "out.jsonl")
    assert "line 1: check: the JSON was cut off" in run(*job, code=1).stderr
    assert all(row["topic"] and row["check"] is None for row in read_rows(Path("out.jsonl")))
    assert "3 answered" in run(*job, "-n", 99).stderr
    estimate = run(*TICKET, "--ask", "a=" + "x" * 2000, "--ask", "b=" + "y" * 2000, "--dry-run", code=1)
    assert ("Rows: 3, of which 3 would fail" in estimate.stdout, "line 1: a: " in estimate.stderr) == (True, True)


def test_one_question_needs_no_name_for_its_labels_and_lines_need_no_template(run):  # noqa: F811
    Path("labels.txt").write_text("x=1\ny=2\n")
    for labels in (("--labels", "Topic=x=1,y=2"), ("--labels-file", "labels.txt"), ("--labels", "z,x=1,y=2")):
        (row,) = printed(run("--ask", "topic=Which?", *labels, stdin="late parcel\n"))
        assert list(row["topic_probabilities"])[-2:] == ["x=1", "y=2"]
    assert list(printed(run(*TICKET, "--labels", "x=1,y=2"))[0]["probabilities"]) == ["x=1", "y=2"]
    assert printed(run(*TICKET, "--ask", "ID=Which?"))[0].keys() >= {"id", "llamakv_ID"}


def test_questions_that_name_columns_need_no_template(run, models):  # noqa: F811
    asked = printed(
        run("-i", "in.jsonl", "--ask", "topic=Sort {body}", "--ask", "n=Is {id} odd?", "--labels", "topic=a,b")
    )
    alone = printed(run("-i", "in.jsonl", "--template", "Sort {body}", "--labels", "a,b"))
    for row, expected in zip(asked, alone, strict=True):
        assert row["topic_probabilities"] == pytest.approx(expected["probabilities"], abs=0.005)
    # A question that names none would be asked about nothing.
    assert "no column 'text'" in run("-i", "in.jsonl", "--ask", "a=Sort {body}", "--ask", "b=Why?", code=1).stderr
    table = pa.table({"body": ["late parcel"]})
    answered = llamakv.map_table(models["dense"], table, ask={"topic": "Sort {body}"}, labels=["a", "b"], n_ctx=256)
    assert answered["topic"][0].as_py() in ("a", "b")
    with pytest.raises(llamakv.LlamaKVError, match="give a template"):
        llamakv.map_table(models["dense"], table)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ((*TICKET, "--ask", "What is it?"), "write it as 'NAME=QUESTION'"),
        ((*TICKET, "--ask", "topic="), "needs both a name and a text"),
        ((*TICKET, "--ask", "topic=Is it {colour}?"), "no column 'colour'"),
        ((*TICKET, "--labels", "a,b", "--labels", "c,d"), "--labels is given 2 times"),
        ((*TICKET, "--probabilities"), "needs labels"),
        ((*ASK, "--ask", "Topic=Again?"), "two questions are called 'Topic'"),
        ((*ASK, "--labels", "c,d"), "does not say which question"),
        ((*ASK, "--labels", "topc=c,d"), "'topc', which is none of the questions 'topic', 'summary'"),
        ((*ASK, "--labels", "topic=c,d"), "given twice for 'topic'"),
        ((*ASK, "--labels-file", "topic=in.jsonl"), "both give labels"),
        ((*ASK, "--labels-file", "summary=grammar", "-o", "grammar"), "is also read by this job"),
        ((*ASK, "--schema", f"topic={json.dumps(SURE)}"), "cannot both"),
        ((*ASK, "--answer-column", "x"), "under the question's name"),
    ],
)
def test_bad_questions_are_refused_by_name(run, more, said):  # noqa: F811
    Path("grammar").write_text("a\nb\n")
    assert said in run(*more, code=1).stderr


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_map_table_asks_and_resumes(models, kind, tmp_path, decoded):
    job = {"template": "{body}", "ask": {"topic": "Which?", "type": "Sure?"}, "labels": {"topic": ["a", "b"]}}
    job |= {"schema": {"type": SURE}, "probabilities": True, "progress": False, "resume": tmp_path / "saved"}
    table = kind({"body": ["late parcel", None]})
    with closing(cached(models["dense"])) as llm:
        answered, empty = rows = pa.table(llamakv.map_table(llm, table, **job)).to_pylist()
        assert answered["topic_probability_a"] == answered["topic_probabilities"]["a"]
        assert (answered["type_sure"], set(empty.values())) == (True, {None})
        decoded.take()
        assert (pa.table(llamakv.map_table(llm, table, **job)).to_pylist(), decoded.take()) == (rows, 0)
        for change, message in [
            ({"ask": {"topic": "Other?", "type": "Sure?"}}, "the questions changed"),
            ({"ask": "Which?"}, "give a dict of questions"),
            ({"labels": ["a", "b"]}, "labels does not say which question"),
            ({"schema": SURE}, "schema does not say which question"),
        ]:
            with pytest.raises(llamakv.LlamaKVError, match=message):
                llamakv.map_table(llm, table, **job | change)


# Equal rows


def test_equal_rows_are_computed_once_however_far_apart(run, decoded, monkeypatch):  # noqa: F811
    monkeypatch.setattr("llamakv.client.batch.WINDOW_ROWS", 2)
    job = (*TICKET, "--ask", "topic=Which?", "--labels", "topic=a,b", "--ask", "summary=Sum up.", "--store", "none")
    decoded.take()
    distinct = printed(run(*job))
    once = decoded.take()
    write_rows(Path("in.jsonl"), [{"id": number, "body": TEXTS[number // 2 % 3]} for number in range(12)])
    result = run(*job)
    assert (decoded.take(), "took its answer: 9" in result.stderr) == (once, True)
    for number, row in enumerate(printed(result)):
        assert (row["id"], row["summary"]) == (number, distinct[number // 2 % 3]["summary"])
    assert row["usage"]["prompt_tokens_details"]["cached_tokens"] == row["usage"]["prompt_tokens"]
    assert "take its answer: 9" in run(*job, "--dry-run").stdout


def test_equal_rows_that_are_sampled_get_answers_of_their_own(run):  # noqa: F811
    write_rows(Path("in.jsonl"), [{"body": "same"}] * 4)
    assert len({row["answer"] for row in printed(run(*TICKET, "--temp", 5, "--top-k", 0, "--min-p", 0))}) > 1


@pytest.mark.parametrize(
    ("fields", "settings", "is_deterministic"),
    [
        ({"temperature": 0}, {"reasoning": "on"}, True),
        ({"seed": 3}, {}, True),
        ({"seed": -1}, {}, False),
        ({"labels": ["a", "b"]}, {}, True),
        ({"labels": ["a", "b"]}, {"reasoning": "on"}, False),
        ({"labels": ["a", "b"], "reasoning_effort": "low"}, {}, False),
        ({"temperature": 0, "logits_processor": [print]}, {}, False),
    ],
)
def test_only_a_deterministic_answer_is_shared(fields, settings, is_deterministic):
    with closing(Repeats(TemplateSettings(**settings))) as repeats:
        assert (repeats.key_of({"prompt": "a"} | fields) is not None) == is_deterministic


def test_rows_that_wait_for_an_equal_one_take_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_MOST_OPEN_BYTES", 10_000)
    held, save = [], loop.RowLoop._save
    monkeypatch.setattr(loop.RowLoop, "_save", lambda self, *row: (held.append(self._open_bytes), save(self, *row)))
    bench = Bench(tmp_path)
    bench.write(*[{"prompt": "same"}] * 100, {"prompt": "other"})
    assert (bench.run(temperature=0).answered, bench.ran) == (101, [0, 100])
    assert max(held) < 13_000
    assert [row["answer"] for row in read_rows(bench.output)] == ["same"] * 100 + ["other"]


def test_equal_rows_fail_together_and_run_again(tmp_path):
    bench = Bench(tmp_path)
    bench.write(*[{"prompt": "same"}] * 3)
    assert bench.run(temperature=0, failing=[0]).failed == 3
    assert (bench.run(temperature=0).answered, bench.ran) == (3, [0])


# Empty rows


def test_an_empty_row_is_passed_through_and_answered_once_it_is_filled_in(tmp_path):
    bench, template = Bench(tmp_path), RowTemplate("{a}{b}")
    rows = [{"a": "x", "b": ""}, {"a": " ", "b": None, "id": 7}, {"a": "y", "b": "z"}, {"a": "", "b": ""}]
    bench.write(*rows)
    totals = bench.run(template=template)
    assert (totals.answered, totals.empty, totals.failed, sorted(bench.ran)) == (2, 2, 0, [0, 2])
    assert read_rows(bench.output)[1] == rows[1] | dict.fromkeys(["answer", "finish_reason", "usage", "error"])
    assert bench.run(template=template, stop_after="load").kept == 4
    bench.write(rows[0], rows[1] | {"a": "now"}, rows[2])
    assert (bench.run(template=template).kept, bench.ran) == (2, [1])
    assert [row["answer"] for row in read_rows(bench.output)] == ["x", "now", "yz"]
    bench.write({"a": "", "b": ""})
    bench.run(template=template, overwrite=True)
    bench.write({"a": "new", "b": ""})
    assert bench.run(template=template, overwrite=True).answered == 1


# The order of fields


def test_a_dry_run_names_a_better_order_and_its_figure_holds(run):  # noqa: F811
    rows = [{"review": f"{row} {random_text(row, 20)}", "product": random_text(row % 2, 200)} for row in range(20)]
    write_rows(Path("in.jsonl"), rows)

    def dry_run(template):
        return run("-i", "in.jsonl", "--template", template, "--dry-run").stdout

    def reuse(text):
        return text.partition("Expected reuse: ")[2].partition("(")[2].partition(")")[0]

    worse, better = dry_run("{review}\n{{x}} {product}"), dry_run("{product}\n{{x}} {review}")
    assert f"{{product}}, {{review}}, the first 20 rows would reuse {reuse(better)} of" in worse
    assert f"against {reuse(worse)} now" in worse
    assert "in the order" not in better
    write_rows(Path("in.jsonl"), [{"review": row["product"] + row["review"], "product": "a"} for row in rows])
    assert "in the order" not in dry_run("{review} {product}")


def test_fields_go_first_by_what_they_save_together():
    rows = [{"id": str(n), "shop": "ab"[n % 2] * 5, "terms": "t" * 50, "item": f"{n % 4}" * 9} for n in range(40)]
    assert best_order(rows) == ["terms", "item", "shop", "id"]


def test_a_sign_within_a_question_or_its_labels_is_no_name():
    with pytest.raises(llamakv.LlamaKVError, match="has no name"):
        split_question("Rate the urgency, 1=low and 5=high")
    assert split_question("due date=When, if x=1?") == ("due date", "When, if x=1?")
    assert split_name("<=5,>5", ["n"]) == (None, "<=5,>5")


def test_a_row_is_empty_only_if_its_questions_cells_are_too_and_nan_is_empty():
    spec = JobSpec(RowTemplate("Title: {title}"), questions=make_questions([("s", "Sum up: {body}")], {}, {}))
    assert "Lost" in str(spec.from_template({"title": "", "body": "Lost"}))
    assert spec.from_template({"title": float("nan"), "body": None}) == {}
    with pytest.raises(llamakv.LlamaKVError, match="too many for 1 questions"):
        spec.from_template({"title": "x" * 2**25, "body": ""})


@pytest.mark.parametrize("name", ["विषय", "หัวข้อ", "cafe\u0301"])
def test_a_questions_name_may_have_combining_marks(name):
    assert split_question(f"{name}=Which?") == (name, "Which?")
