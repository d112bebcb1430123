"""What a caller does to the context behind the cache's back is never stored."""

import llama_cpp
import pytest
from llama_cpp import Llama
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from tests.helpers.edits import EDITS
from tests.helpers.support import assert_right, cached, plain, random_tokens
from tests.helpers.workload import run_workload

DOCUMENT = random_tokens(0, 200)


def assert_nothing_wrong_was_stored(model, *prompts, **llama):
    llm, reference = cached(model, llama), plain(model, **llama)
    for prompt in prompts:
        llm.reset()
        assert_right(llm, reference, [*prompt, 65])


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("family", ["dense", "swa"])
@pytest.mark.parametrize("moment", ["after eval", "after a call", "in a stream", "in a subclass's eval"])
def test_an_edited_context_is_not_stored(models, edit, family, moment):
    class Editing(Llama):
        has_edited = False

        def eval(self, tokens):
            if len(tokens) and self.n_tokens == len(DOCUMENT) and not self.has_edited:
                self.has_edited = True
                edit(self)
            super().eval(tokens)

    llm = cached(models[family], {"cls": Editing if "subclass" in moment else Llama})
    if moment.startswith("after"):
        llm.eval(DOCUMENT) if moment == "after eval" else llm(DOCUMENT, max_tokens=1)
        edit(llm)
    stream = llm.generate(
        [66] if moment.startswith("after") else DOCUMENT, reset=not moment.startswith("after"), temp=0
    )
    reply = [next(stream)]
    if moment == "in a stream":
        edit(llm)
    # Long enough to cross a line of the grid. The stock loop pauses until a shifted context has grown back.
    reply += [next(stream) for _ in range(80 if edit.keeps_length or moment != "in a stream" else 0)]
    if not edit.keeps_length:
        llm.eval(random_tokens(1, 200))
    listed = llm.input_ids[: llm.n_tokens].tolist()
    llm.close()
    assert_nothing_wrong_was_stored(models[family], listed, DOCUMENT + reply)


def test_a_hole_made_in_a_prefill_is_not_stored(models):
    class Forgetful(Llama):
        def eval(self, tokens):
            super().eval(tokens)
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.ctx), 0, 4, 40)

    prompt = random_tokens(0, 700)
    llm = cached(models["dense"], {"cls": Forgetful}, results=True)
    llm(prompt, max_tokens=3, temperature=0)
    llm.close()
    assert_nothing_wrong_was_stored(models["dense"], prompt)
    again = cached(models["dense"], results=True)
    again(prompt, max_tokens=3, temperature=0)
    assert not again.kv.last.replayed


def test_a_reply_that_was_rewound_midway_is_not_replayed(models):
    llm, body = cached(models["dense"], results=True), {"max_tokens": 9, "temperature": 0}
    stream = llm(DOCUMENT, stream=True, **body)
    next(stream)
    llm.n_tokens -= 50
    list(stream)
    llm(DOCUMENT, **body)
    assert not llm.kv.last.replayed


def test_a_hole_after_a_private_call_is_seen_in_unfamiliar_memory(models, monkeypatch):
    monkeypatch.setattr("llamakv.llamacpp.memory._UNFAMILIAR", {"llama"})
    llm = cached(models["dense"])
    with llm.kv.private():
        llm(DOCUMENT, max_tokens=5)
    EDITS["hole"](llm)
    assert_right(llm, plain(models["dense"]), [*llm.input_ids[: llm.n_tokens].tolist(), 65])


def test_a_hole_is_not_reused_by_the_next_call(models):
    llm = cached(models["dense"], ram_bytes=0, disk_bytes=0)
    llm(DOCUMENT, max_tokens=5)
    EDITS["hole"](llm)
    assert_right(llm, plain(models["dense"]), [*DOCUMENT, 65])


@pytest.mark.parametrize("family", ["dense", "swa"])
def test_rejected_drafts_are_no_edit(models, family):
    llama = {"draft_model": LlamaPromptLookupDecoding(1, 6), "logits_all": True}
    llm = cached(models[family], llama)
    reply = list(llm(DOCUMENT, max_tokens=150, temperature=0)["choices"][0]["text"].encode())
    llm.close()
    llm = cached(models[family])
    assert_right(llm, plain(models[family]), DOCUMENT + reply)
    assert llm.kv.last.disk_tokens == 349


@pytest.mark.parametrize("family", ["dense", "swa"])
def test_the_random_workload_with_edits(models, decoded, long_mode, family):
    outcome = run_workload(models[family], decoded, seed=3, steps=400 if long_mode else 50, edits=True)
    assert (outcome.worst_gap <= 0.01, outcome.reuse > 0.5) == (True, True)


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2"])
@pytest.mark.parametrize("length", [100, 700])
def test_cells_that_the_user_keeps_in_another_sequence_are_not_stored(models, family, length):
    llm, first = cached(models[family]), random_tokens(0, length)
    second = first[: length - 50] + random_tokens(1, 60)
    llm(first, max_tokens=1)
    llm._ctx.kv_cache_seq_cp(0, 1, 0, -1)
    llm(second, max_tokens=5)
    llm.close()
    assert_nothing_wrong_was_stored(models[family], second, second[:-1])


def test_a_look_ahead_that_recycles_the_window_is_noticed(models):
    llama = {"swa_full": False, "n_batch": 64, "n_ubatch": 64}
    llm, prompt = cached(models["swa"], llama), random_tokens(0, 158)
    llm(prompt[:128], max_tokens=1)
    for position in range(128, 352, 32):
        llm._batch.set_batch(random_tokens(position, 32), position, False)
        llm._ctx.decode(llm._batch)
    llm._ctx.kv_cache_seq_rm(0, 128, -1)
    llm(prompt, max_tokens=1)
    llm.close()
    assert_nothing_wrong_was_stored(models["swa"], prompt, **llama)
