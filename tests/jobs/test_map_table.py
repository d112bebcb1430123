"""`map_table` on a model's path or name, and the resume rules that it shares with `llamakv batch`."""

import json
import os
from contextlib import closing

import pandas as pd
import pytest

import llamakv
from llamakv.client import llama_adapter
from llamakv.jobs.journal import Journal
from tests.helpers.mock_ollama import OllamaStore
from tests.helpers.support import cached

TABLE = pd.DataFrame({"body": ["late parcel", "charged twice", "broken"]})
JOB = {"template": "Sort: {body}", "temperature": 0, "ignore_eos": True, "progress": False}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr("llamakv.loader.usable_cores", lambda: 1)


@pytest.fixture
def loaded(monkeypatch):
    """The models that were loaded from a path or a name."""
    found, load_model = [], llama_adapter.load_model

    def noting(*arguments, **named):
        found.append(load_model(*arguments, **named))
        assert found[-1].llm.n_ctx() <= 256, "the KV is held twice"
        return found[-1]

    monkeypatch.setattr(llama_adapter, "load_model", noting)
    return found


def test_a_path_answers_like_a_llama_resumes_and_is_freed(models, tmp_path, loaded, decoded):
    job = JOB | {"max_tokens": 4, "n_ctx": 512, "resume": tmp_path / "saved"}
    first = llamakv.map_table(models["dense"], TABLE[:2], **job)
    decoded.take()
    whole = llamakv.map_table(str(models["dense"]), TABLE, **job)
    assert 0 < decoded.take() < whole["prompt_tokens"][2] + 4
    pd.testing.assert_frame_equal(whole[:2], first)
    assert [(model.context_tokens, model.is_closed) for model in loaded] == [(512, True)] * 2
    with closing(cached(models["dense"], llama={"flash_attn": True})) as llm:
        assert list(llamakv.map_table(llm, TABLE, max_tokens=4, **JOB)["answer"]) == list(whole["answer"])
        with pytest.raises(llamakv.LlamaKVError, match="n_ctx goes with"):
            llamakv.map_table(llm, TABLE, **job)


def test_the_model_is_freed_after_a_refusal_or_an_interruption(models, tmp_path, loaded, monkeypatch):
    job = JOB | {"max_tokens": 2, "resume": tmp_path / "saved"}
    put = Journal.put

    def put_and_stop(*arguments):
        put(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "put", put_and_stop)
        with pytest.raises(KeyboardInterrupt):
            llamakv.map_table(models["dense"], TABLE, **job)
    with pytest.raises(llamakv.LlamaKVError, match="the model changed"):
        llamakv.map_table(models["lfm2"], TABLE, **job)
    assert [model.is_closed for model in loaded] == [True, True]
    with pytest.raises(llamakv.LlamaKVError, match="no column 'text'"):
        llamakv.map_table(models["dense"], TABLE, template="{text}")
    assert len(loaded) == 2
    assert list(llamakv.map_table(models["dense"], TABLE, **job)["completion_tokens"]) == [2] * 3


def test_a_name_brings_its_modelfile_and_does_not_go_on_under_another(models, tmp_path):
    store, parameters = OllamaStore(os.environ["OLLAMA_MODELS"]), json.dumps({"num_predict": 3}).encode()
    store.pull("persona:latest", model=models["dense"], system=b"Be brief.", params=parameters)
    job = JOB | {"resume": tmp_path / "saved"}
    table = llamakv.map_table("persona", TABLE, **job)
    spelled_out = llamakv.map_table(models["dense"], TABLE, system="Be brief.", max_tokens=3, **JOB)
    columns = ["answer", "prompt_tokens", "completion_tokens"]
    pd.testing.assert_frame_equal(table[columns], spelled_out[columns])
    assert list(llamakv.map_table("persona", TABLE, max_tokens=5, **job)["completion_tokens"]) == [5] * 3
    store.pull("persona:latest", model=models["dense"], system=b"Someone else.", params=parameters)
    with pytest.raises(llamakv.LlamaKVError, match="the model's Modelfile changed"):
        llamakv.map_table("persona", TABLE, max_tokens=5, **job)


def test_a_larger_context_reruns_what_was_cut_off_and_a_changed_row_runs_again(models, tmp_path):
    def mapped(body, n_ctx):
        table = pd.DataFrame({"body": [body]})
        return llamakv.map_table(models["dense"], table, max_tokens=40, n_ctx=n_ctx, resume=tmp_path / "saved", **JOB)

    assert mapped("x" * 210, 256)["completion_tokens"][0] < 40
    assert mapped("x" * 210, 512)["completion_tokens"][0] == 40
    assert mapped("x", 512)["prompt_tokens"][0] < 100
