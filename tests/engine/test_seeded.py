"""A seeded run that hits computes the same logits, to the bit, as the run before it that missed."""

import random
from contextlib import closing, nullcontext

import numpy as np
import pytest

import llamakv
from llamakv.client import batch as windows
from tests.helpers.support import LogitSpy, cached, plain, random_tokens, tolerance
from tests.tiny import FAMILIES

DOCUMENT = random_tokens(0, 600)
PROMPT = DOCUMENT + random_tokens(1, 30)
SAMPLING = {"max_tokens": 24, "temperature": 1.0}
EVERY_KIND = [*FAMILIES, "lfm2-swa"]


def on_wrapper(llm, prompt, **body):
    spy = LogitSpy()
    llm(prompt, **SAMPLING | body, logits_processor=spy.processors)
    return np.array(spy.seen)


def on_engine(engine, prompt, **body):
    spy = LogitSpy()
    engine.create(prompt=prompt, **SAMPLING | body, logits_processor=[spy])
    return np.array(spy.seen)


@pytest.fixture(params=["wrapper", "engine"])
def opened(request):
    """Opens a model, and gives it with a function from a body to the logits of its reply."""
    models = []

    def open_model(path, llama=None, **settings):
        for llm in models:
            llm.close()
        llm = cached(path, {"swa_full": False} | (llama or {}), drafts=True, **settings)
        models.append(llm)
        target, ask = (llm, on_wrapper) if request.param == "wrapper" else (llamakv.Engine(llm), on_engine)
        return llm, lambda prompt, **body: ask(target, prompt, **body)

    yield open_model
    models[-1].close()


@pytest.mark.parametrize("flash_attention", [False, True])
@pytest.mark.parametrize("family", EVERY_KIND)
def test_a_lone_call_repeats_whatever_ran_before_and_in_between(models, opened, family, flash_attention):
    llama = {"flash_attn": flash_attention}
    _, ask = opened(models[family], llama)
    ask(DOCUMENT[:333] + random_tokens(2, 50))
    first = ask(PROMPT, seed=1)
    assert np.array_equal(ask(PROMPT, seed=1), first)
    ask(DOCUMENT[:500] + random_tokens(3, 70))
    ask(random_tokens(4, 100), seed=2)
    assert np.array_equal(ask(PROMPT, seed=1), first)
    _, ask = opened(models[family], llama)
    assert np.array_equal(ask(PROMPT, seed=1), first)
    assert np.abs(first[0] - on_wrapper(plain(models[family], **llama), PROMPT)[0]).max() < 5 * tolerance("dense")


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_each_turn_of_a_conversation_repeats_by_itself(models, opened, decoded, family):
    _, ask = opened(models[family])
    prompts = [PROMPT[:end] for end in (280, 420, 630)]
    first = [ask(prompt, seed=1) for prompt in prompts]
    for prompt, expected in reversed(list(zip(prompts, first, strict=True))):
        _, ask = opened(models[family])
        decoded.take()
        assert np.array_equal(ask(prompt, seed=1), expected)
        assert decoded.batches[0] == 1


def test_the_seed_of_the_llama_counts_too(models, opened):
    runs = [opened(models["dense"], {"seed": 5})[1](PROMPT) for _ in range(2)]
    assert np.array_equal(*runs)


@pytest.mark.parametrize("settings", [{}, {"ram_bytes": 0, "disk_bytes": 0}], ids=["private", "no tiers"])
def test_a_call_that_stores_nothing_repeats_from_the_context(models, opened, decoded, settings):
    llm, ask = opened(models["dense"], **settings)
    with nullcontext() if settings else llm.kv.private():
        first = ask(PROMPT, seed=1, max_tokens=2)
        assert decoded.take() == len(PROMPT) + 1
        assert np.array_equal(ask(PROMPT, seed=1, max_tokens=2), first)
        assert decoded.take() == 2


def test_the_clock_and_the_history_shape_no_seeded_step(models, opened, monkeypatch, tmp_path):
    """Both runs miss. Here drafts are real: the prompt repeats itself, and so does a greedy reply."""
    prompt, runs = DOCUMENT[:40] * 10, []
    for speed in (1e-3, 1e3):
        clock = iter(range(10**9))
        monkeypatch.setattr("time.perf_counter", lambda speed=speed, clock=clock: next(clock) * speed * random.random())
        llm, ask = opened(models["dense"], cache_dir=tmp_path / str(speed))
        with llm.kv.progress(lambda done, total: None):
            runs += [ask(prompt, seed=1, temperature=0, max_tokens=150) for _ in range(2)]
        assert llm.kv.stats().rejected_draft_tokens + llm.kv.stats().accepted_draft_tokens > 0
    assert all(np.array_equal(run, runs[0]) for run in runs)


def test_a_miss_is_decoded_once_and_reported_as_one(models, decoded):
    llm, reports = cached(models["dense"]), []
    with llm.kv.progress(lambda done, total: reports.append((done, total))):
        llm(PROMPT, max_tokens=1, seed=1)
    assert (decoded.take(), llm.kv.last.cached_tokens) == (630, 0)
    assert (reports == sorted(reports), reports[0], reports[-1]) == (True, (0, 630), (630, 630))
    with llamakv.Engine(llm) as engine:
        usage = engine.create(prompt=DOCUMENT[:400] + PROMPT[:99], max_tokens=1, seed=1, n=3)["usage"]
    assert (decoded.take(), usage["prompt_tokens_details"]["cached_tokens"]) == (98 + 3, 400)


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_several_choices_repeat(models, family):
    with closing(cached(models[family])) as llm, llamakv.Engine(llm, parallel=2) as engine:
        assert np.array_equal(*(on_engine(engine, PROMPT, seed=1, n=3) for _ in range(2)))


def job_rows():
    """Questions on three documents, some of which begin alike, and rows that share nothing."""
    rng, documents = random.Random(0), [DOCUMENT[:300], DOCUMENT[:90] + random_tokens(5, 310), random_tokens(6, 500)]
    opening = random_tokens(7, 20)
    rows = [rng.choice(documents) + opening[: rng.choice([0, 5, 12])] + random_tokens(row, 9) for row in range(14)]
    rows += [random_tokens(100 + length, length) for length in (1, 40, 300)]
    rng.shuffle(rows)
    return rows


def run_job(path, store, **llama):
    rows, spies = job_rows(), [LogitSpy() for _ in job_rows()]
    requests = [{"prompt": row, "logits_processor": [spy]} for row, spy in zip(rows, spies, strict=True)]
    with closing(cached(path, {"swa_full": False} | llama)) as llm:
        results = list(llamakv.batch(llm, requests, parallel=4, store=store, seed=1, max_tokens=8, temperature=1.0))
    usages = [result["usage"] for result in results]
    missed = sum(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return np.array([spy.seen for spy in spies]), missed


@pytest.mark.parametrize("store", ["shared", "all", "none"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_job_repeats(models, family, store):
    (first, missed), (second, missed_again) = (run_job(models[family], store, flash_attn=True) for _ in range(2))
    assert np.array_equal(first, second)
    assert missed < 1800
    assert missed_again == {"none": missed, "all": 17}.get(store) or missed_again < 700


def test_a_job_of_several_windows_repeats(models, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_ROWS", 5)
    assert np.array_equal(run_job(models["dense"], "shared")[0], run_job(models["dense"], "shared")[0])


def test_a_job_repeats_after_one_of_its_rows_was_asked_alone(models):
    first, _ = run_job(models["dense"], "shared")
    with closing(cached(models["dense"], {"swa_full": False})) as llm:
        for row in job_rows():
            llm(row, max_tokens=2)
    assert np.array_equal(run_job(models["dense"], "shared")[0], first)


def test_a_seeded_job_that_stores_all_reuses_what_was_warmed_and_decodes_no_token_twice(models, decoded):
    llm = cached(models["dense"])
    llm.kv.warm(DOCUMENT)
    decoded.take()
    other = random_tokens(2, 300)
    rows = [{"prompt": PROMPT}, *({"prompt": other + [65 + row] * 10} for row in range(3))]
    results = list(llamakv.batch(llm, rows, store="all", seed=1, max_tokens=1))
    reused = [result["usage"]["prompt_tokens_details"]["cached_tokens"] for result in results]
    assert (decoded.take(), sorted(reused)) == (30 + 300 + 3 * 10, [0, 300, 300, 600])
