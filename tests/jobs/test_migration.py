"""Which finished rows of a job from 0.1.0 run again."""

import json
from contextlib import closing

import pandas as pd
import pytest

import llamakv
from llamakv.hub.local import ModelFiles
from llamakv.jobs.job import journal_path
from llamakv.jobs.journal import open_journal
from llamakv.jobs.migration import ModelChanges, changes_of_files, reason_to_run_again
from llamakv.settings import Modelfile
from tests import tiny
from tests.cache.test_commands import cli
from tests.helpers.support import cached
from tests.jobs.test_resume import Bench
from tests.output.test_validation import HI, SET, shape, tool
from tests.test_model_defaults import with_bos

ANSWERS = ['{"a": [1, 2]}', '{"a": [1, 1]}', '{"a": []}', '{"a": [']


def make_old(path):
    with open_journal(path) as journal:
        journal.describe({key: value for key, value in journal.description().items() if key != "rules"})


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
