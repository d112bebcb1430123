"""Which finished rows of a job from 0.1.0 run again."""

import json
from contextlib import closing
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import llamakv
from llamakv.hub.local import ModelFiles
from llamakv.jobs.job import journal_path
from llamakv.jobs.migration import ModelChanges, changes_of_files, reason_to_run_again
from llamakv.jobs.output import OutputSettings
from llamakv.jobs.spec import JobSpec
from llamakv.settings import Modelfile
from tests import tiny
from tests.cache.test_commands import cli
from tests.helpers.support import cached
from tests.jobs.test_command import batch, read_rows, write_rows  # noqa: F401
from tests.jobs.test_resume import Bench, make_old
from tests.jobs.test_tables import read_any
from tests.output.test_validation import HI, SET, shape, tool
from tests.test_model_defaults import with_bos

ANSWERS = ['{"a": [1, 2]}', '{"a": [1, 1]}', '{"a": []}', '{"a": [']


@pytest.mark.parametrize("output", ["out.jsonl", "out.json", "out.csv", "out.tsv", "out.parquet"])
@pytest.mark.parametrize("is_openai", [False, True])
def test_only_answers_that_break_their_schema_run_again(tmp_path, caplog, output, is_openai):
    bench = Bench(tmp_path)  # It answers each prompt with itself.
    bench.output = tmp_path / output
    rows = [{"prompt": answer} for answer in ANSWERS]
    bench.write(*({"custom_id": row["prompt"], "body": row} if is_openai else row for row in rows))
    bench.run(schema=SET)
    make_old(journal_path(bench.output))
    assert (bench.run(schema=SET).kept, sorted(bench.ran)) == (2, [1, 3])
    assert "run again: 2; the llamakv that answered them did not check answers against" in caplog.text
    assert bench.run(schema=SET).kept == 4


def test_calls_and_several_choices_are_checked():
    def runs_again(answer, **request):
        return reason_to_run_again({"messages": HI} | request, answer, ModelChanges()) is not None

    good, bad = (json.dumps([{"function": {"name": "weather", "arguments": each}}]) for each in ANSWERS[:2])
    strict, lax = [tool(SET, strict=True)], [tool(SET)]
    assert [runs_again(each, tools=strict) for each in (good, bad, "No call.")] == [False, True, False]
    assert [runs_again(bad, tools=lax, tool_choice=choice) for choice in ("auto", "required")] == [False, True]
    two = {"n": 2, "response_format": shape(SET)}
    assert [runs_again(each, **two) for each in (ANSWERS[:2], json.dumps(ANSWERS[::2]))] == [True, False]


def test_each_change_in_how_a_model_is_run_is_noticed(models, tmp_path):
    def changed(path, template=None, **modelfile):
        return tuple(map(bool, changes_of_files(ModelFiles(path, modelfile=Modelfile(**modelfile)), template)))

    dense, bare = models["dense"], tiny.write_model(tmp_path / "bare.gguf", chat_template="")
    needs_bos = with_bos(tmp_path / "bos.gguf", tiny.CHATML_TEMPLATE)
    separated = tiny.write_model(tmp_path / "sep.gguf", edit=lambda writer: writer.add_sep_token_id(tiny.IM_END))
    assert changed(dense) == changed(dense, sampling={"max_tokens": 5}) == (False, False)
    assert changed(bare, tiny.CHATML_TEMPLATE) == changed(needs_bos, "{{ bos_token }}") == (False, False)
    assert changed(bare) == changed(needs_bos) == changed(dense, system="Be brief.") == (True, False)
    assert changed(separated) == (False, True)
    assert changed(models["yarn"]) == changed(dense, sampling={"top_k": 1}) == (True, True)


def test_chat_rows_from_without_bos_are_not_mixed_with_new_ones(tmp_path, caplog):
    model, output = with_bos(tmp_path / "m.gguf", tiny.CHATML_TEMPLATE), tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text(f"{json.dumps({'messages': HI})}\n{json.dumps({'prompt': 'Hi'})}\n")
    job = ("batch", "-m", model, "-t", 1, "-n", 2, "-i", tmp_path / "in.jsonl", "-o", output)
    cli(*job)
    make_old(journal_path(output))
    cli(*job)
    with closing(cached(model)) as llm:
        for _ in range(2):
            table = pd.DataFrame({"word": ["a", "b"]})
            llamakv.map_table(llm, table, template="{word}", max_tokens=2, resume=tmp_path / "frame", progress=False)
            make_old(tmp_path / "frame")
    for count in (1, 2):
        assert f"run again: {count}; the llamakv that answered them left out the BOS token" in caplog.text


@pytest.fixture
def begin_as_6d09ff9(batch, monkeypatch):  # noqa: F811
    """Run a job's first rows, with its input read and its output written as that release did."""

    def begin(*job, output, rows):
        with monkeypatch.context() as patch:
            patch.setattr("llamakv.cli.batch.JobSpec", partial(JobSpec, data_keys=("labels", "cache_salt")))
            patch.setattr("llamakv.cli.batch.OutputSettings", partial(OutputSettings, parses_json=False))
            assert batch(*job, "-o", output, "--limit", rows).exit_code == 0
        make_old(journal_path(Path(output)), edition=False)
        return Path(output).read_bytes()

    return begin


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("answer", ["good", {"kind": 1}])
def test_a_first_job_keeps_its_columns_and_its_answers_as_text(batch, begin_as_6d09ff9, output, answer):  # noqa: F811
    Path("in.csv").write_text("word\na\nb\nc\n")
    schema = {"const": answer} | ({"properties": {"kind": {"const": 1}}} if isinstance(answer, dict) else {})
    job = ["-i", "in.csv", "--template", "{word}", "--schema", json.dumps(schema), "-n", 99]
    finished = begin_as_6d09ff9(*job, output=output, rows=1)
    # The second of these runs finds the journal upgraded.
    assert "1 answered, 1 kept" in batch(*job, "-o", output, "--limit", 2).stderr
    assert "1 answered, 2 kept" in batch(*job, "-o", output).stderr
    assert Path(output).read_bytes().startswith(finished)
    assert [(json.loads(row["answer"]), "kind" in row) for row in read_any(output)] == [(answer, False)] * 3


def test_a_first_jobs_labels_stay_data(batch, begin_as_6d09ff9):  # noqa: F811
    write_rows(Path("in.jsonl"), [{"prompt": prompt, "labels": ["x", "y"]} for prompt in "ab"])
    begin_as_6d09ff9("-i", "in.jsonl", output="out", rows=1)
    assert "1 answered, 1 kept" in batch("-i", "in.jsonl", "-o", "out").stderr
    assert [(row["usage"]["completion_tokens"], "confidence" in row) for row in read_rows(Path("out"))] == [
        (4, False)
    ] * 2


def test_rows_whose_quoted_spaces_were_dropped_run_again(batch, begin_as_6d09ff9, caplog):  # noqa: F811
    job = ["-i", "in.csv", "--template", "{word}"]
    Path("in.csv").write_text("word\na\nb\nc\nd\n")
    finished = begin_as_6d09ff9(*job, "--labels", "x,y", output="labels", rows=3)
    # A row that must run again anyway is still compared with the input.
    Path("in.csv").write_text("word\na\nB\nc\nd\n")
    assert "line 3) changed" in batch(*job, "--labels", "x,y", "-o", "labels").stderr
    assert Path("labels").read_bytes() == finished

    Path("in.csv").write_text("word\na\nb\nc\nd\n")
    finished = begin_as_6d09ff9(*job, output="out", rows=3)
    # That release read both of these files as the one above.
    Path("in.csv").write_text('word\na\n""\n" b "\nc\nd\n')
    assert "line 3: the llamakv that began this job skipped rows" in batch(*job, "-o", "out").stderr
    assert Path("out").read_bytes() == finished
    Path("in.csv").write_text('word\na\n" b "\nc\nd\n')
    assert "2 answered, 2 kept" in batch(*job, "-o", "out").stderr
    assert "run again: 1; the llamakv that answered them dropped the spaces" in caplog.text
    assert [row["word"] for row in read_rows(Path("out"))] == ["a", " b ", "c", "d"]


@pytest.mark.parametrize(
    ("lines", "flags"), [("a,b\nc,d\ne,f\n", ()), ("one\nfont, text, colour\nthree\n", ("--template", "S {text}"))]
)
def test_a_first_job_on_lines_that_now_look_like_a_table_stays_one_on_lines(batch, begin_as_6d09ff9, lines, flags):  # noqa: F811
    Path("in.txt").write_text(lines)
    begin_as_6d09ff9("-i", "in.txt", *flags, "--format", "text", output="out", rows=1)
    assert "1 answered, 1 kept" in batch("-i", "in.txt", *flags, "-o", "out", "--limit", 2).stderr
    assert "1 answered, 2 kept" in batch("-i", "in.txt", *flags, "-o", "out").stderr
