"""`Engine` and `batch` on a model's path or name, and what an `Engine` leaves behind on a `Llama`."""

import gc
import os
import subprocess
import sys
import weakref
from contextlib import closing

import llama_cpp
import pytest

import llamakv
from llamakv.client import llama_adapter
from tests import tiny
from tests.helpers.support import (
    LogitSpy,
    cached,
    chat_messages,
    first_logits,
    gap,
    plain,
    random_text,
    random_tokens,
    run_cli,
    tolerance,
)


@pytest.fixture
def contexts(monkeypatch):
    """The size of each context that llama.cpp is asked for."""
    sizes, make = [], llama_cpp.llama_cpp.llama_init_from_model

    def note(model, params):
        if params.n_ubatch > 1 or params.n_ctx == 1:  # A small trial, which is freed at once, does not count.
            sizes.append(params.n_ctx)
        return make(model, params)

    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_init_from_model", note)
    return sizes


@pytest.fixture
def loaded(monkeypatch):
    """The models that the clients load, kept alive so that only `close` can free them."""
    models, load = [], llama_adapter.load_model
    monkeypatch.setattr(
        llama_adapter, "load_model", lambda *given, **named: models.append(load(*given, **named)) or models[-1]
    )
    return models


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "mamba"])
def test_an_engine_on_a_path_is_right_holds_the_kv_once_and_hits_after_it_closes(models, family, contexts, decoded):
    prompt, seen = random_tokens(0, 300), []
    for expected_decodes in (300, 1):
        spy = LogitSpy()
        with llamakv.Engine(models[family], n_ctx=512) as engine:
            engine.create(prompt=prompt, max_tokens=1, logits_processor=spy.processors)
        assert decoded.take() == expected_decodes
        seen.append(spy.seen[0])
    assert contexts == [1, 512, 1, 512]
    expected = first_logits(plain(models[family], flash_attn=True), prompt)
    assert max(gap(logits, expected) for logits in seen) <= tolerance(family)


def test_a_batch_on_a_path_reuses_what_the_warm_command_stored(models, loaded):
    system = random_text(0, 400)
    assert run_cli("warm", "-m", models["dense"], "--system", system).returncode == 0
    (result,) = llamakv.batch(str(models["dense"]), [{"messages": chat_messages(system, "Hi")}], max_tokens=1)
    assert result["usage"]["prompt_tokens_details"]["cached_tokens"] > 400
    assert [model.is_closed for model in loaded] == [True]


def test_a_model_that_a_client_loaded_is_freed_however_the_client_ends(models, loaded, monkeypatch):
    results = llamakv.batch(models["dense"], [{"prompt": "a"}, {"prompt": "b"}], max_tokens=1)
    next(results)
    results.close()
    engine = llamakv.Engine(models["dense"])
    engine.close()
    engine.close()
    monkeypatch.setattr("llamakv.model.Model.new_context", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llamakv.Engine(models["dense"])
    assert [model.is_closed for model in loaded] == [True, True, True]


def test_a_stream_outlives_its_dropped_engine_and_then_the_model_goes_without_the_collector(models):
    gc.disable()
    try:
        engine = llamakv.Engine(models["dense"])
        thread, weights = engine._responder.start()._thread, weakref.ref(engine._lease.model.llm)
        stream = engine.create(prompt=random_text(0, 300), max_tokens=20, ignore_eos=True, stream=True)
        del engine
        assert [chunk["choices"][0]["finish_reason"] for chunk in stream][-1] == "length"
        del stream
        thread.join()
        assert weights() is None
    finally:
        gc.enable()
    assert llamakv.CacheDirectory().ls()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("gone.gguf", {}, "gone.gguf does not exist"),
        ("", {}, "name is empty"),
        ("dense", {"n_ctx": "big"}, "n_ctx is 'big'"),
        ("dense", {"n_ctx": -1}, "n_ctx is -1"),
        ("llama", {"n_ctx": 512}, "n_ctx goes with a model's path"),
        (7, {}, "cannot wrap a int"),
    ],
)
def test_a_bad_model_or_size_is_named_at_once(models, source, options, message):
    source = {"dense": models["dense"], "llama": plain(models["dense"])}.get(source, source)
    for client in (llamakv.Engine, lambda source, **options: llamakv.batch(source, [], **options)):
        with pytest.raises(llamakv.LlamaKVError, match=message):
            client(source, **options)


def test_warm_follows_the_latest_open_engine_and_no_closed_one(models):
    messages = chat_messages("Be brief.", "Hi")
    with closing(cached(models["dense"])) as llm:

        def length():
            return llm.kv.warm(messages).prompt_tokens

        own = length()
        with llamakv.Engine(llm, chat_template="1" + tiny.CHATML_TEMPLATE):
            with llamakv.Engine(llm, chat_template="22" + tiny.CHATML_TEMPLATE):
                assert length() == own + 2
            assert length() == own + 1
        assert length() == own


def test_loading_a_path_leaves_the_programs_log_callback_in_place(models):
    code = f"""
import llama_cpp, llamakv
lines = []
callback = llama_cpp.llama_log_callback(lambda level, text, data: lines.append(text))
llama_cpp.llama_log_set(callback, None)
llamakv.Engine({str(models["dense"])!r}).close()
assert any(b"KV buffer size" in line for line in lines)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("source", ["path", "plain(path)"])
def test_an_unfinished_batch_goes_quietly_in_a_cycle_and_at_exit(models, source):
    code = f"""
import gc, llamakv
from tests.helpers.support import plain
path = {str(models["dense"])!r}
def unfinished(word):
    rows = [{{"prompt": word * 40 + str(row), "max_tokens": 1 + 20 * row, "ignore_eos": True}} for row in range(4)]
    results = llamakv.batch({source}, rows, store="all")
    next(results)
    return results
cycle = [unfinished("a")]
cycle.append(cycle)
del cycle
gc.collect()
left = unfinished("b")
"""
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | {"MALLOC_PERTURB_": "85"}
    )
    assert (done.returncode, done.stderr) == (0, "")
