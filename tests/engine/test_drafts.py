"""Drafts change how many steps a reply takes, and nothing else."""

import itertools
from contextlib import closing
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest

import llamakv
from llamakv import speculative as history
from llamakv.cache.prefix.stats import CallStats
from llamakv.llamacpp import handle
from llamakv.llamacpp.batch import Batch
from llamakv.llamacpp.handle import LlamaHandle
from llamakv.speculative import StepCosts
from llamakv.wrapper.llama import model_of
from tests.helpers.support import LogitSpy, assert_right, cached, gap, plain, random_text, random_tokens, run_cli
from tests.helpers.traces import holders
from tests.tiny import WINDOW

pytestmark = pytest.mark.usefixtures("eager_drafts")

PROMPT = random_text(0, WINDOW + 30)
SETTINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.9, "seed": 3},
    "penalties": {"temperature": 0.5, "seed": 4, "repeat_penalty": 1.3, "presence_penalty": 0.4},
    "grammar": {"temperature": 0.9, "seed": 5, "grammar": llama_cpp.LlamaGrammar.from_string("root ::= [a-k]+")},
}


@pytest.fixture(autouse=True)
def seeds_only_fix_the_sampling(monkeypatch):
    """A seeded reply takes no guesses from the history, which these tests need. `test_seeded` covers its drafts."""
    monkeypatch.setattr("llamakv.model.Model.must_repeat", lambda self, seed: False)


def answer(create, prompt=PROMPT, **arguments):
    """The text, every row of logits, and how many draft tokens were accepted and rejected."""
    spy = LogitSpy()
    result = create(prompt=prompt, logits_processor=spy.processors, **{"max_tokens": 150} | arguments)
    details = result["usage"].get("completion_tokens_details", {})
    counts = [details.get(f"{kind}_prediction_tokens", 0) for kind in ("accepted", "rejected")]
    return result["choices"][0], np.array(spy.seen), counts


def with_mistakes(text):
    return "".join("#" if index % 17 == 16 else character for index, character in enumerate(text))


def accepted(llm, **arguments):
    with llamakv.Engine(llm) as engine:
        return answer(engine.create, **SETTINGS["seeded"] | arguments)[2][0]


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "qwen35"])
def test_an_engine_gives_the_same_tokens_in_fewer_steps(models, family, decoded):
    llama = {"swa_full": False, "flash_attn": family != "lfm2"}
    with closing(cached(models[family], llama)) as llm, llamakv.Engine(llm) as engine:
        for name, settings in SETTINGS.items():
            llamakv.wrap(llm, drafts=False, namespace="")
            expected, logits, counts = answer(engine.create, **settings, logprobs=2)
            assert counts == [0, 0]
            llamakv.wrap(llm, drafts=True, namespace=name)
            decoded.take()
            prediction = {"type": "content", "content": with_mistakes(expected["text"])}
            choice, drafted_logits, (kept, lost) = answer(engine.create, **settings, logprobs=2, prediction=prediction)
            assert (choice["text"], choice["finish_reason"]) == (expected["text"], expected["finish_reason"]), name
            assert gap(drafted_logits, logits) < 0.01
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(
                expected["logprobs"]["token_logprobs"], abs=0.01
            )
            assert (kept > 60, lost > 0, len(decoded.batches) < 100) == (True, True, True), name
            assert decoded.take() == len(PROMPT) + len(logits) - 1 + lost
            # What was stored holds no rejected token, wherever a later prompt goes on.
            with closing(plain(models[family], **llama)) as reference:
                for length in (150, 100):
                    assert_right(llm, reference, PROMPT + choice["text"][:length] + "#?")
                    assert llm.kv.last.cached_tokens >= len(PROMPT) - 1


@pytest.mark.parametrize("family", ["dense", "swa"])
def test_a_wrapped_llama_gives_the_same_tokens_in_fewer_steps(models, family, decoded):
    llama = {"swa_full": False, "n_ctx": 256}
    with (
        closing(cached(models[family], llama, drafts=True)) as llm,
        closing(plain(models[family], **llama)) as reference,
    ):
        for name, settings in SETTINGS.items():
            reference.reset()
            expected, logits, _ = answer(reference, **settings, max_tokens=None)
            answer(llm, **settings, max_tokens=100)
            decoded.take()
            choice, drafted_logits, (kept, _) = answer(llm, **settings, max_tokens=None)
            assert (choice, kept > 60, len(decoded.batches) < 100) == (expected, True, True), name
            assert gap(drafted_logits, logits) < 0.01
        stop = expected["text"][70:74]
        assert answer(llm, **settings, stop=stop)[0]["text"] == expected["text"].partition(stop)[0]
        assert llm._ctx.ctx and llama_cpp.llama_memory_seq_pos_max(llm._ctx.memory, 0) + 1 == llm.n_tokens  # noqa: PT018


def test_a_drafting_stream_can_be_left_saved_and_taken_over(models):
    settings = {"max_tokens": 80, **SETTINGS["seeded"]}
    with closing(cached(models["dense"], drafts=True)) as llm, closing(plain(models["dense"])) as reference:
        expected = llm(PROMPT, **settings)["choices"][0]["text"]
        stream = (chunk["choices"][0]["text"] for chunk in llm(PROMPT, **settings, stream=True))
        text = "".join(itertools.islice(stream, 10))
        assert llm.kv.last.rejected_draft_tokens > 0, "no draft is waiting to be checked"
        reference.load_state(llm.save_state())
        assert llama_cpp.llama_memory_seq_pos_max(reference._ctx.memory, 0) + 1 == reference.n_tokens
        text += "".join(itertools.islice(stream, 10))
        assert_right(llm, reference, PROMPT + text + "?")
        assert text + "".join(stream) == expected


@pytest.mark.parametrize(
    ("owner", "name", "nth"), [(Batch, "logits", 0), (LlamaHandle, "list_decoded", 0), (handle, "logits_at", 1)]
)
def test_ctrl_c_around_a_draft_leaves_no_stale_logits(models, monkeypatch, owner, name, nth):
    real, calls = getattr(owner, name), itertools.count()

    def interrupt(*arguments):
        if next(calls) == nth:
            raise KeyboardInterrupt
        return real(*arguments)

    prompt = random_tokens(0, 40)
    with closing(cached(models["dense"], drafts=True)) as llm, closing(plain(models["dense"])) as reference:
        llm(prompt, max_tokens=8, temperature=0)
        monkeypatch.setattr(owner, name, interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm(prompt, max_tokens=8, temperature=0)
        assert_right(llm, reference, llm.input_ids[: llm.n_tokens].tolist() or prompt)


@pytest.mark.parametrize(("family", "settings"), [("qwen35", {}), ("mamba", {}), ("dense", {"logits_all": True})])
def test_a_llama_that_cannot_draft_does_not(models, family, settings):
    with closing(cached(models[family], settings, drafts=True)) as llm:
        first, second = (answer(llm, **SETTINGS["seeded"]) for _ in range(2))
    assert (second[0], second[2]) == (first[0], [0, 0])


def test_earlier_replies_are_drafted_from_after_a_restart_but_only_in_their_namespace(models, cache_dir):
    with closing(cached(models["dense"])) as llm:
        alone = accepted(llm, cache_salt="first")
        with llm.kv.private():
            accepted(llm, cache_salt="private")
    with closing(cached(models["dense"])) as llm:
        assert alone < 70 < 120 < accepted(llm, cache_salt="first")
        assert accepted(llm, cache_salt="second") == accepted(llm, cache_salt="private") == alone
        stats = llm.kv.stats()
        assert stats.accepted_draft_tokens > 120
        assert f"Drafts     {stats.accepted_draft_tokens:,} of " in run_cli("stats").stdout
        llm.kv.clear()
        assert accepted(llm, cache_salt="first") == alone
        llm.kv.flush()
        llamakv.CacheDirectory(cache_dir).clear()
        assert accepted(llm, cache_salt="first") == alone


def test_a_stream_that_cannot_go_on_stores_no_other_calls_text(models, adapters, cache_dir):
    with closing(cached(models["dense"], drafts=True)) as llm:
        stream = llm("public", max_tokens=9, stream=True)
        next(stream)
        llm.kv.set_adapters({adapters["a"]: 1.0})
        with llm.kv.private():
            llm(PROMPT + "secret", max_tokens=1)
        with pytest.raises(llamakv.LlamaKVError, match="took over"):
            list(stream)
        model = model_of(llm)
        texts = [
            model._draft_histories.of(model.store, model.identity(adapters=each)).text for each in ([], model.adapters)
        ]
    assert (holders(cache_dir, "secret"), any(b"secret" in bytes(text.clip(0).tolist()) for text in texts)) == (
        [],
        False,
    )


def test_text_that_another_process_removed_gives_no_more_drafts(models):
    with closing(cached(models["dense"])) as llm:
        alone = accepted(llm)
        accepted(llm, prompt=PROMPT[::-1])
        llm.kv.flush()
        llamakv.CacheDirectory().forget(PROMPT[10:30])
        assert accepted(llm) < alone + 20 < 120 < accepted(llm, prompt=PROMPT[::-1])


def test_a_batch_drafts_from_its_own_rows_and_stores_none_of_them(models, cache_dir):
    rows = [{"prompt": PROMPT, "max_tokens": 60, **SETTINGS["seeded"]}] * 2
    with closing(cached(models["dense"])) as llm:
        first, second = llamakv.batch(llm, rows, parallel=1)
    assert first["choices"] == second["choices"]
    assert second["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 40
    assert holders(cache_dir, first["choices"][0]["text"][:20]) == []


def test_the_history_keeps_to_its_latest_segments_and_survives_damage(models, cache_dir, monkeypatch):
    monkeypatch.setattr(history, "MOST_SEGMENTS", 2)
    with closing(cached(models["dense"])) as llm:
        for seed in range(4):
            accepted(llm, seed=seed)
    with closing(cached(models["dense"])) as llm:
        assert accepted(llm, seed=3) > 120 > 70 > accepted(llm, seed=0)
    (listing,) = cache_dir.glob("*/entries/recent/*")
    listing.write_bytes(listing.read_bytes()[:-9])
    with closing(cached(models["dense"])) as llm:
        assert accepted(llm, seed=3) < 70


@pytest.mark.parametrize(
    ("row_cost", "chance", "replies", "lengths"),
    [
        (0.01, 0.6, 1, range(3, 8)),
        (0.3, 0.99, 1, range(15, 32)),
        (0.3, 0.2, 1, [0]),
        (1, 0.9, 1, [0]),
        (0.3, 0.5, 8, [0]),
    ],
)
def test_the_length_of_a_draft_follows_the_measured_cost(row_cost, chance, replies, lengths, monkeypatch):
    monkeypatch.undo()
    costs, chances = StepCosts(replies), sorted([chance**n for n in range(1, 32)] * replies, reverse=True)
    for step in range(200):
        count = costs.best_count(chances)
        slowing = 1 + step / 100
        costs.record(replies + count, 0.05 * slowing * (1 + row_cost * (replies + count - 1)))
    assert count in lengths


@pytest.mark.parametrize(("step_seconds", "rests"), [(0.001, True), (0.1, False)])
def test_a_reply_that_keeps_missing_searches_less_only_where_steps_are_quick(monkeypatch, step_seconds, rests):
    monkeypatch.setattr(history, "_QUICK_STEP_SECONDS", 0.004)
    searches, search = [], history.ngram_matches
    monkeypatch.setattr(history, "ngram_matches", lambda *a, **k: (searches.append(1), search(*a, **k))[1])
    policy, drafter = (
        history.DraftPolicy(),
        history.Drafter(CallStats(), None, 1000, is_private=False, is_repeatable=False),
    )
    policy._costs[1] = SimpleNamespace(plain_seconds=step_seconds, best_count=len)
    # 200 new tokens are followed by a copy of the first 50.
    text, drafts = np.array([*range(200), *range(50)]), []
    for length in range(40, len(text)):
        drafts += policy.choose([(drafter, text[:length], 1)], 2, 1)
        drafter.learn(int(text[length]))
    assert (len(searches) < 100) == rests
    assert drafts[-40:] == [[token] for token in range(10, 50)]
