"""Requests with `echo` and `logprobs` reuse the context that they share, and get the scores of an uncached run."""

from contextlib import closing

import numpy as np
import pytest

import llamakv
from tests.helpers.support import cached, plain, random_text, random_tokens, tolerance
from tests.helpers.traces import holders
from tests.tiny import FAMILIES

CONTEXT = random_tokens(0, 300)
CHOICES = [[*CONTEXT, letter] for letter in b"ABCD"]
# lm-evaluation-harness sends these fields.
SCORING = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
UNSEEDED = SCORING | {"seed": None}


def opened(path, **settings):
    return closing(cached(path, {"swa_full": False}, **settings))


def assert_scores(path, prompt, choice, within):
    with closing(plain(path, logits_all=True)) as reference:
        reference.eval(prompt)
        expected = reference.logits_to_logprobs(reference.scores[: len(prompt) - 1])
    scores = choice["logprobs"]["token_logprobs"][1 : len(prompt)]
    assert scores == pytest.approx(expected[np.arange(len(scores)), prompt[1:]].tolist(), abs=within)
    best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1 : len(prompt)]]
    assert best == pytest.approx(expected.max(axis=1).tolist(), abs=within)


@pytest.mark.parametrize("body", [SCORING, UNSEEDED], ids=["seeded", "unseeded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_choices_sent_in_turn_decode_their_context_once_also_across_restarts(models, decoded, family, body):
    counts, answers = [], []
    for prompts in (CHOICES[:2], CHOICES[2:]):
        with opened(models[family]) as llm, llamakv.Engine(llm) as engine:
            for prompt in prompts:
                answers.append(engine.create(prompt=prompt, **body)["choices"][0])
                counts.append(decoded.take())
    assert counts == [301, 2, 2, 2]
    assert_scores(models[family], CHOICES[3], answers[3], tolerance(family))


@pytest.mark.parametrize("stores", [True, False])
@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_choices_sent_together_decode_their_context_once(models, decoded, family, stores):
    prompts = [[*choice, *random_tokens(1, 5)] for choice in CHOICES]
    budgets = {} if stores else {"ram_bytes": 0, "disk_bytes": 0}
    with opened(models[family], **budgets) as llm, llamakv.Engine(llm) as engine:
        choices = engine.create(prompt=prompts, **SCORING if stores else UNSEEDED)["choices"]
    assert decoded.take() == 306 + 3 * 7
    assert_scores(models[family], prompts[2], choices[2], tolerance(family))


@pytest.mark.parametrize("body", [SCORING, UNSEEDED], ids=["seeded", "unseeded"])
@pytest.mark.parametrize("family", ["dense", "lfm2"])
def test_a_batch_stores_the_shared_scores_and_repeats_itself(models, decoded, family, body):
    runs = []
    for expected in (301 + 3 * 2, 4 * 2):
        with opened(models[family]) as llm:
            runs.append([each["choices"][0] for each in llamakv.batch(llm, [{"prompt": p} for p in CHOICES], **body)])
        assert decoded.take() == expected
    assert body is UNSEEDED or runs[0] == runs[1]
    assert_scores(models[family], CHOICES[1], runs[1][1], tolerance(family))


def test_kv_without_scores_and_scores_without_kv_are_both_computed_again(models, decoded):
    with opened(models["dense"], ram_bytes=0) as llm:
        llm.kv.warm(CONTEXT)
        with llamakv.Engine(llm) as engine:
            engine.create(prompt=CHOICES[0], **UNSEEDED)
        assert decoded.take() == 300 + 301
        (of_kv,) = [model.id for model in llm.kv.stats().models if model.settings["memory"] == "dense"]
        llm.kv.clear(model=of_kv)
        with llamakv.Engine(llm) as engine:
            choice = engine.create(prompt=CHOICES[1], **UNSEEDED)["choices"][0]
        assert decoded.take() == 301
    assert_scores(models["dense"], CHOICES[1], choice, 0.01)


def test_each_request_gets_as_many_alternatives_as_it_asks_for(models, decoded):
    with opened(models["dense"]) as llm, llamakv.Engine(llm) as engine:
        for count, expected in ((1, 301), (5, 1), (0, 1), (8, 301)):
            tops = engine.create(prompt=CHOICES[0], **UNSEEDED | {"logprobs": count})["choices"][0]["logprobs"]
            assert {len(top) for top in tops["top_logprobs"][1:]} <= {count, count + 1}
            assert decoded.take() == expected


def test_scores_obey_salts_privacy_and_forget(models, decoded, cache_dir):
    secret = "the code is 7391"
    prompt = f"{random_text(0, 100)} {secret} and more"
    with opened(models["dense"]) as llm, llamakv.Engine(llm) as engine:
        with llm.kv.private():
            engine.create(prompt=prompt, **UNSEEDED)
        llm.kv.flush()
        assert holders(cache_dir, secret) == []
        decoded.take()
        engine.create(prompt=prompt, cache_salt="other", **UNSEEDED)
        assert decoded.take() == len(prompt)
        llm.kv.flush()
        assert len(holders(cache_dir, secret)) == 2
        llm.kv.forget(secret)
        assert holders(cache_dir, secret) == []
        assert llm.kv.verify().problems == []


def test_a_reply_that_ends_at_once_still_has_a_last_score_for_harnesses_to_drop(models):
    with opened(models["dense"]) as llm, llamakv.Engine(llm) as engine:
        choice = engine.create(prompt=CHOICES[0], logit_bias={llm.token_eos(): 100}, **SCORING)["choices"][0]
    assert (choice["finish_reason"], len(choice["logprobs"]["token_logprobs"])) == ("stop", len(CHOICES[0]) + 1)
