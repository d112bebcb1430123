"""A wrapped `Llama` behaves as a plain one."""

import copy
import gc
import inspect
import pickle
import weakref

import llama_cpp
import numpy as np
import pytest
from llama_cpp import Llama, LlamaGrammar, StoppingCriteriaList
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import llamakv
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.support import (
    assert_right,
    cached,
    chat_messages,
    first_logits,
    fresh_logits,
    gap,
    plain,
    random_text,
    random_tokens,
)

DOCUMENT = random_text(0, 400)
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}}


def warmed(path, llama=None):
    """A new model whose next call will restore from disk."""
    first = cached(path, llama)
    first(DOCUMENT, max_tokens=1)
    first.create_chat_completion(chat_messages(DOCUMENT, "hi"), max_tokens=1)
    first.close()
    return cached(path, llama)


def essence(result):
    if not isinstance(result, dict):
        # A plain Llama sends an empty chunk for the start of a stop string.
        return [essence(c) for c in result if c["choices"][0].get("text") != "" or c["choices"][0]["finish_reason"]]
    usage = {name: count for name, count in result.get("usage", {}).items() if name != "prompt_tokens_details"}
    choice = copy.deepcopy(result["choices"][0])
    for call in choice.get("message", {}).get("tool_calls", []):
        del call["id"]
    return list(result), choice, usage


@pytest.mark.parametrize("family", ["dense", "qwen35"])
def test_sampling_arguments_give_the_same_results(models, family):
    llm, reference = warmed(models[family], {"seed": 5}), plain(models[family], seed=5)
    greedy = reference(DOCUMENT + "?", max_tokens=12, temperature=0, seed=1)["choices"][0]["text"]
    completions = [
        {"seed": 9, "temperature": 1.2},
        {"temperature": 1.2},
        {"temperature": 1.2},
        {"temperature": 0, "stop": [greedy[4:7]]},
        {"temperature": 0, "stop": greedy[4:7], "stream": True},
        {"seed": 2, "mirostat_mode": 2, "repeat_penalty": 1.5, "echo": True},
        {"seed": 2, "grammar": LlamaGrammar.from_string("root ::= [0-9]+", verbose=False)},
        {"seed": 2, "logit_bias": {66: 5.0}},
        {"seed": 2, "stopping_criteria": StoppingCriteriaList([lambda ids, logits: len(ids) > 404])},
    ]
    for arguments in completions:
        results = []
        for model in (llm, reference):
            model.reset()
            results.append(essence(model(DOCUMENT + "?", max_tokens=12, **arguments)))
        assert results[0] == results[1]
        assert llm.kv.last.cached_tokens >= 399
    chosen = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": {"type": "function", "function": TOOL}}
    for arguments in (
        chosen,
        {"stream": True},
        {"response_format": {"type": "json_object", "schema": TOOL["parameters"]}},
    ):
        messages = chat_messages(DOCUMENT, "call it")
        ours, theirs = (
            m.create_chat_completion(messages, seed=1, max_tokens=30, **arguments) for m in (llm, reference)
        )
        assert essence(ours) == essence(theirs)
        assert llm.kv.last.cached_tokens > 400


def test_logit_processors_see_the_whole_prompt(models):
    seen, llm = [], warmed(models["dense"])
    llm(
        DOCUMENT + "!",
        max_tokens=1,
        logits_processor=[lambda ids, scores: (seen.append(bytes(ids.tolist())), scores)[1]],
    )
    assert seen == [DOCUMENT.encode() + b"!"]


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2"])
def test_logprobs_after_a_restore(models, family):
    llama = {"logits_all": True}
    llm, reference = warmed(models[family], llama), plain(models[family], **llama)
    for echo, is_reused in ((False, True), (True, False), (True, True)):
        ours = llm(DOCUMENT + "?", max_tokens=3, temperature=0, logprobs=2, echo=echo)["choices"][0]["logprobs"]
        # With echo, a plain Llama's own list is off by one unless the prompt starts with BOS.
        tokens = list((DOCUMENT + "?" + "".join(ours["tokens"][-3:])).encode())
        reference.reset()
        reference.eval(tokens)
        expected = reference.logits_to_logprobs(reference.scores[:403])[range(403), tokens[1:]].tolist()
        assert ours["token_logprobs"] == pytest.approx([None, *expected] if echo else expected[-3:], abs=0.01)
        assert (llm.kv.last.cached_tokens > 0) == (is_reused and (family != "lfm2" or not echo))


def test_eval_logits_cover_restored_positions(models):
    llama = {"logits_all": True}
    llm, reference = warmed(models["dense"], llama), plain(models["dense"], **llama)
    for model in (llm, reference):
        model(DOCUMENT + "?", max_tokens=1)
    assert gap(np.array(llm.eval_logits), np.array(reference.eval_logits)) <= 0.01


@pytest.mark.parametrize("family", ["dense", "swa"])
def test_draft_model(models, family):
    llama = {"draft_model": LlamaPromptLookupDecoding(2, 6), "logits_all": True, "swa_full": False, "n_ubatch": 64}
    llm, reference = warmed(models[family], llama), plain(models[family], **llama)
    ours, theirs = (model(DOCUMENT + "?", max_tokens=200, temperature=0) for model in (llm, reference))
    assert essence(ours) == essence(theirs)
    assert llm.kv.last.disk_tokens == 400
    llm.close()
    later = cached(models[family])
    assert_right(later, plain(models[family]), f"{DOCUMENT}?{ours['choices'][0]['text']}!")
    assert later.kv.last.disk_tokens >= 600


@pytest.mark.parametrize("family", ["dense", "mamba"])
def test_eval_sample_reset_and_send(models, family):
    def drive(model):
        model.eval(random_tokens(0, 300))
        picked = [model.sample(temp=0), model.n_tokens]
        tokens = model.generate([65, 66], temp=0, reset=False)
        picked += [next(tokens), tokens.send([67, 68] if family == "dense" else None), next(tokens), model.n_tokens]
        model.eval([70])
        picked += [model.sample(temp=0), model.input_ids[: model.n_tokens].tolist()]
        model.reset()
        model.eval([71, 72])
        return [*picked, model.sample(temp=0), model.n_tokens]

    assert drive(cached(models[family], {"logits_all": True})) == drive(plain(models[family], logits_all=True))


def test_embed_between_completions(models):
    llama = {"embedding": True}
    llm, reference = cached(models["dense"], llama), plain(models["dense"], **llama)
    llm(DOCUMENT, max_tokens=1)
    assert llm.embed(["one", "two"]) == reference.embed(["one", "two"])
    assert_right(llm, reference, DOCUMENT + "?")
    assert llm.kv.last.ram_tokens == 400


def test_a_loaded_state_is_used_but_never_saved(models, tmp_path):
    other = plain(tiny.write_model(tmp_path / "other.gguf", seed=1))
    other(DOCUMENT, max_tokens=1)
    state, llm, reference = other.save_state(), cached(models["dense"]), plain(models["dense"])
    for model in (llm, reference):
        model.load_state(state)
    assert gap(first_logits(llm, DOCUMENT + "?"), first_logits(reference, DOCUMENT + "?")) == 0
    assert llm.kv.last.live_tokens == 400
    assert llm.kv.stats().disk.entries == 0
    llm.reset()
    assert_right(llm, reference, DOCUMENT + "?")
    assert llm.kv.stats().disk.entries > 0


def test_save_state_after_a_restore(models):
    llm, reference = warmed(models["dense"]), plain(models["dense"])
    llm(DOCUMENT + "?", max_tokens=1)
    reference.load_state(llm.save_state())
    assert gap(first_logits(reference, DOCUMENT + "?!"), fresh_logits(reference, DOCUMENT + "?!")) <= 0.01


def clear_memory(llm):
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llm.ctx), True)


def lower_count(llm):
    llm.n_tokens = 20


def edit_ids(llm):
    llm.input_ids[5] = 126


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2"])
@pytest.mark.parametrize("meddle", [clear_memory, lower_count, edit_ids])
def test_changes_behind_the_caches_back_poison_nothing(models, family, meddle):
    llama = {"swa_full": False, "n_ubatch": 64}
    llm, reference = cached(models[family], llama), plain(models[family], **llama)
    unfinished = llm(DOCUMENT, max_tokens=9, stream=True)
    next(unfinished)
    meddle(llm)
    for prompt in (DOCUMENT[:5] + "~" + DOCUMENT[6:] + "?", DOCUMENT + "?"):
        assert_right(llm, reference, prompt)


class Shouting(Llama):
    """Adds an argument, and changes the tokens before the stock method sees them."""

    def generate(self, tokens, *, mark=33, **arguments):
        return super().generate([mark, *tokens], **arguments)


def test_subclasses_and_signatures_survive(models):
    llm = llamakv.wrap(plain(models["dense"], cls=Shouting))
    assert isinstance(llm, Shouting)
    assert (type(llm).__name__, type(llm).__doc__) == ("Shouting", Shouting.__doc__)
    for name, method in inspect.getmembers(Shouting, inspect.isfunction):
        assert inspect.signature(getattr(type(llm), name)) == inspect.signature(method)
    for _ in range(2):
        llm.reset()
        assert gap(first_logits(llm, DOCUMENT), fresh_logits(plain(models["dense"]), "!" + DOCUMENT)) <= 0.01
    assert llm.kv.last.ram_tokens == 400


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda llm: pickle.loads(pickle.dumps(llm))])
@pytest.mark.parametrize("cls", [Llama, Shouting])
def test_a_copy_is_wrapped_with_the_same_settings(models, adapters, tmp_path, duplicate, cls):
    llm = llamakv.wrap(plain(models["dense"], cls=cls), tmp_path, ram_bytes="5MB", namespace="n", results=True)
    llm.kv.set_adapters({adapters["a"]: 0.5})
    logits = first_logits(llm, DOCUMENT)
    llm.kv.flush()
    twin = duplicate(llm)
    assert (type(twin), model_of(twin).settings) == (type(llm), model_of(llm).settings)
    assert gap(first_logits(twin, DOCUMENT), logits) <= 0.01
    assert twin.kv.last.disk_tokens >= 399


def test_wrapping_twice_changes_only_the_settings_given(models, tmp_path):
    llm = plain(models["dense"])
    assert llamakv.wrap(llm, cache_dir=tmp_path, disk_bytes=0) is llm
    wrapped_class = type(llm)
    llm(DOCUMENT, max_tokens=1)
    assert type(llamakv.wrap(llm)) is wrapped_class
    llm.reset()
    llm(DOCUMENT, max_tokens=1)
    assert llm.kv.last.ram_tokens == 399
    llamakv.wrap(llm, disk_bytes="1GB", namespace="other")
    llm(DOCUMENT, max_tokens=1)
    assert llm.kv.last.cached_tokens == 0
    assert (llm.kv.stats().directory, llm.kv.stats().disk.entries) == (str(tmp_path), 2)


def test_wrap_replaces_a_stock_cache_and_a_used_context(models, caplog):
    llm = plain(models["dense"])
    llm.set_cache(llama_cpp.LlamaRAMCache())
    llm(DOCUMENT, max_tokens=1)
    llamakv.wrap(llm)
    assert llm.cache is None
    assert "takes the place of this Llama's LlamaRAMCache" in caplog.text
    assert_right(llm, plain(models["dense"]), DOCUMENT + "?")
    assert llm.kv.explain(DOCUMENT).matched_tokens == 400


@pytest.mark.parametrize("route", ["__call__", "create_completion", "create_chat_completion"])
def test_only_stream_options_add_a_usage_chunk(models, route):
    create = getattr(warmed(models["dense"]), route)
    prompt = chat_messages(DOCUMENT, "hi") if "chat" in route else DOCUMENT
    arguments = {"max_tokens": 5, "temperature": 0}
    *chunks, last = create(prompt, stream=True, stream_options={"include_usage": True}, **arguments)
    whole = create(prompt, stream_options={"include_usage": True}, **arguments)
    assert (last["choices"], last["usage"], last["id"], last["object"]) == (
        [],
        whole["usage"],
        chunks[0]["id"],
        chunks[0]["object"],
    )
    for options in ({}, {"stream_options": {"include_usage": False}}):
        assert essence(create(prompt, stream=True, **arguments, **options)) == essence(chunks)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


@pytest.mark.parametrize("family", ["dense", "qwen35"])
def test_private_reads_and_stores_nothing(models, cache_dir, family):
    def files():
        return {path: path.read_bytes() for path in cache_dir.rglob("*") if path.is_file()}

    llm = llamakv.wrap(warmed(models[family]), results=True)
    before, secret = files(), DOCUMENT + random_text(1, 400)
    with llm.kv.private():
        llm(secret, max_tokens=3, temperature=0)
        assert llm.kv.last.disk_tokens >= 399
        unread = llm(secret + "more", max_tokens=3, stream=True)
    list(unread)
    next(llm.generate([65], reset=False))
    llm.kv.flush()
    assert files() == before
    assert not model_of(llm).store.ram.entries


def test_a_dropped_model_is_freed_at_once_and_flushed(models):
    gc.disable()
    try:
        llm = cached(models["dense"])
        list(llm.create_chat_completion(chat_messages(DOCUMENT, "hi"), max_tokens=2, stream=True))
        alive = weakref.ref(llm)
        del llm
        assert alive() is None
    finally:
        gc.enable()
    assert cached(models["dense"]).kv.explain(chat_messages(DOCUMENT, "hi")).disk_tokens > 400


def test_errors_are_the_plain_ones_and_leave_it_usable(models):
    llm = cached(models["dense"])
    with pytest.raises(ValueError, match="exceed context window"):
        llm("x" * 2000)
    with pytest.raises(RuntimeError, match="llama_decode"):
        next(llm.generate([65] * 2000))
    with pytest.raises(RuntimeError, match="llama_decode"):
        llm([65, 10**6])
    with pytest.raises(TypeError, match="temprature"):
        llm.create_completion("x", temprature=1)
    assert_right(llm, plain(models["dense"]), [65] * 700)


class Retrying(Llama):
    def generate(self, tokens, **arguments):
        first = next(super().generate(tokens, **arguments))
        yield from super().generate([*tokens, first, *b" Wait, think again."], **arguments)


def test_a_subclass_may_generate_twice_in_one_completion(models):
    llm, reference = llamakv.wrap(plain(models["dense"], cls=Retrying)), plain(models["dense"], cls=Retrying)
    assert essence(llm(DOCUMENT, temperature=0)) == essence(reference(DOCUMENT, temperature=0))
    assert llm.n_tokens == reference.n_tokens


def test_a_saved_state_has_the_logits_of_restored_positions(models):
    llama = {"logits_all": True}
    llm, reference = warmed(models["dense"], llama), plain(models["dense"], **llama)
    for model in (llm, reference):
        model(DOCUMENT + "?", max_tokens=1)
    assert gap(llm.save_state().scores, reference.save_state().scores) <= 0.01


@pytest.mark.parametrize("family", ["dense", "lfm2"])
def test_sampling_after_a_prefix_was_restored_whole(models, family):
    cached(models[family]).kv.warm(DOCUMENT)
    llm = cached(models[family])
    assert llm.kv.warm(DOCUMENT).disk_tokens == 400
    assert llm.sample(temp=0) == fresh_logits(plain(models[family]), DOCUMENT).argmax()


def test_a_prompt_over_a_small_context_costs_no_entry(models):
    long = random_tokens(0, 900)
    cached(models["dense"]).kv.warm(long)
    with pytest.raises(RuntimeError, match="llama_decode"):
        next(cached(models["dense"], {"n_ctx": 256}).generate(long))
    assert cached(models["dense"]).kv.warm(long).disk_tokens == 900


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("processor", "error"),
    [
        (lambda ids, scores: {}["no such state"], KeyError),
        (lambda ids, scores: scores[:5], ValueError),
        (lambda ids, scores: None, llamakv.LlamaKVError),
        (lambda ids, scores: scores - np.inf, llamakv.LlamaKVError),
    ],
    ids=["raises", "gives too few", "gives nothing", "allows nothing"],
)
def test_a_logits_processor_that_fails_ends_the_call(models, processor, error, stream):
    llm, processors = cached(models["dense"]), llama_cpp.LogitsProcessorList([processor])
    with pytest.raises(error):
        list(llm("Digits only:", max_tokens=4, logits_processor=processors, stream=stream))
    with pytest.raises(error):
        next(llm.generate([65, 66], logits_processor=processors))
    assert_right(llm, plain(models["dense"]), "Digits only: 1")


def test_a_seed_holds_when_a_stock_cache_hits(models):
    def reply(llm):
        llm.set_cache(llama_cpp.LlamaRAMCache())
        llm(DOCUMENT, max_tokens=1, seed=1)
        llm.reset()
        return llm(DOCUMENT + "?", max_tokens=8, seed=2, temperature=5)["choices"]

    assert reply(cached(models["dense"])) == reply(plain(models["dense"]))


def test_a_closed_llama_refuses_a_state(models):
    llm = cached(models["dense"])
    state = llm.save_state()
    llm.close()
    with pytest.raises(llamakv.LlamaKVError, match="closed"):
        llm.load_state(state)
