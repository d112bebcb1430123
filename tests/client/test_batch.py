import json
import random

import pytest
from llama_cpp import LlamaGrammar, StoppingCriteriaList

import llamakv
from llamakv.client import batch as windows
from llamakv.engine.scheduler import Scheduler
from llamakv.jobs.estimate import estimate
from llamakv.jobs.rows import Row
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests.helpers.support import (
    LogitSpy,
    assert_right,
    cached,
    chat_messages,
    fresh_logits,
    gap,
    plain,
    random_text,
    random_tokens,
    tolerance,
)
from tests.tiny import FAMILIES

GREEDY = {"temperature": 0, "max_tokens": 6}


def questions(documents=3, each=5, length=300):
    """Documents under one opening, with questions of different lengths, a repeat and a bare prefix, shuffled."""
    opening, prompts = random_tokens("opening", 40), []
    for number in range(documents):
        document = opening + random_tokens(number, length)
        prompts += [document + random_tokens(f"{number} {n}", 3 + 9 * n) for n in range(each)]
        prompts += [prompts[-1], document[:200]]
    random.Random(0).shuffle(prompts)
    return prompts


def cached_tokens(result):
    return result["usage"]["prompt_tokens_details"]["cached_tokens"]


def text(result):
    choice = result["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def assert_rows_match_alone(llm, reference, prompts, within, max_tokens=6, **options):
    spies = [LogitSpy() for _ in prompts]
    requests = [
        {"prompt": prompt, "temperature": 0, "max_tokens": max_tokens + n % 3, "logits_processor": spy.processors}
        for n, (prompt, spy) in enumerate(zip(prompts, spies, strict=True))
    ]
    results = list(llamakv.batch(llm, requests, **options))
    for prompt, spy, result in zip(prompts, spies, results, strict=True):
        reply = list(text(result).encode())
        assert gap(spy.seen[0], fresh_logits(reference, prompt)) <= within
        assert gap(spy.seen[-1], fresh_logits(reference, prompt + reply[: len(spy.seen) - 1])) <= within
    return results


@pytest.mark.parametrize("family", [*FAMILIES, "lfm2-swa"])
@pytest.mark.parametrize("flash_attn", [False, True])
def test_each_row_matches_that_row_alone_cold_and_warm(models, family, flash_attn):
    llama, prompts = {"flash_attn": flash_attn, "swa_full": False}, questions()
    reference = plain(models[family], **llama)
    shares = []
    for _ in range(2):
        llm = cached(models[family], llama)
        results = assert_rows_match_alone(llm, reference, prompts, tolerance(family), parallel=4)
        shares.append(sum(map(cached_tokens, results)) / sum(map(len, prompts)))
        llm.close()
    assert shares[0] > 0.65
    assert shares[1] > max(shares[0], 0.88)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shared_prefix_is_decoded_once_and_usage_says_so(models, decoded, family):
    document = random_tokens(0, 400)
    requests = [{"prompt": [*document, *[65 + n] * 10], "max_tokens": 1} for n in range(20)]
    llm = cached(models[family], ram_bytes=0, disk_bytes=0)
    rows = [Row(index, index, {}, {"": request}) for index, request in enumerate(requests)]
    assert estimate(model_of(llm), rows, TemplateSettings()).reused_tokens == 19 * 400
    results = list(llamakv.batch(llm, requests))
    assert decoded.take() == 400 + 20 * 10 == sum(r["usage"]["prompt_tokens"] - cached_tokens(r) for r in results)


@pytest.mark.parametrize("family", FAMILIES)
def test_prefixes_pass_between_wrap_and_batch(models, decoded, family):
    first, second = random_text(1, 400), random_text(2, 400)
    reference = plain(models[family])
    with_wrap = cached(models[family])
    with_wrap.create_chat_completion(chat_messages(first, "hello"), **GREEDY)
    with_wrap.close()
    with_batch = cached(models[family])
    requests = [{"messages": chat_messages(s, f"Question {n}?"), **GREEDY} for s in (first, second) for n in range(3)]
    results = list(llamakv.batch(with_batch, requests))
    assert all(cached_tokens(result) >= 400 for result in results[:3])
    assert [text(r) for r in results] == [text(reference.create_chat_completion(**request)) for request in requests]
    with_batch.close()
    again = cached(models[family])
    assert_right(again, reference, chat_messages(second, "Another one"), tolerance(family))
    assert again.kv.last.disk_tokens >= 400


@pytest.mark.parametrize(("store", "kept"), [("none", 0), ("shared", 300), ("all", 349)])
def test_only_shared_prefixes_are_stored_by_default(models, store, kept):
    prompts = [random_tokens(0, 300) + [70 + n] * 50 for n in range(3)] + [random_tokens(1, 300)]
    llm = cached(models["dense"])
    list(llamakv.batch(llm, [{"prompt": prompt, **GREEDY} for prompt in prompts], store=store))
    assert llm.kv.explain(prompts[0]).cached_tokens == kept
    assert (llm.kv.explain(prompts[-1]).cached_tokens > 0) == (store == "all")


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
@pytest.mark.parametrize("budget", [0, None])
def test_rows_wait_or_are_set_back_when_the_context_fills(models, monkeypatch, family, budget):
    set_back, make_room = [], Scheduler._evict_or_preempt
    monkeypatch.setattr(Scheduler, "_evict_or_preempt", lambda self: (set_back.append(1), make_room(self)))
    llm = cached(models[family], {"n_ctx": 512}, ram_bytes=budget, disk_bytes=budget)
    prompts = questions(documents=2, each=4, length=250)
    assert_rows_match_alone(llm, plain(models[family]), prompts, tolerance(family), max_tokens=90, parallel=8)
    assert set_back


def test_nested_prefixes_deeper_than_the_sequences(models, decoded):
    turns = random_tokens(0, 900)
    prompts = [[*turns[: 20 * n], 126, 126] for n in range(1, 45)]
    llm = cached(models["lfm2"], ram_bytes=0, disk_bytes=0)
    list(llamakv.batch(llm, [{"prompt": prompt, "max_tokens": 1} for prompt in prompts], parallel=2))
    assert decoded.take() <= 880 + 2 * 44


def test_a_seeded_row_does_not_depend_on_its_neighbours(models):
    llm, row = cached(models["dense"]), {"prompt": random_text(0, 80), "seed": 7, "temperature": 1.5, "max_tokens": 20}
    others = [{"prompt": random_text(n, 30 * n), "max_tokens": 5 * n} for n in range(1, 6)]
    alone = text(plain(models["dense"]).create_completion(**row))
    assert text(next(llamakv.batch(llm, [row]))) == alone
    assert text(list(llamakv.batch(llm, [*others, row]))[-1]) == alone
    assert text(next(llamakv.batch(llm, [row | {"seed": 8}]))) != alone


def test_unseeded_rows_differ_from_each_other_and_from_the_next_job(models):
    llm, rows = cached(models["dense"]), [{"prompt": "same", "temperature": 2.0, "max_tokens": 12}] * 4
    assert len({text(result) for _ in range(2) for result in llamakv.batch(llm, rows)}) == 8


def test_rows_honour_their_own_arguments_as_a_plain_llama_does(models):
    reference, prompt = plain(models["dense"], logits_all=True), random_text(0, 50)
    greedy = text(reference.create_completion(prompt, temperature=0, max_tokens=12))
    base = {"prompt": prompt, "temperature": 0, "max_tokens": 12}
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}}
    requests = [
        base | {"stop": [greedy[5:8]]},
        base | {"echo": True, "max_tokens": 5.0},
        base | {"logit_bias": {65: 100.0}},
        base | {"repeat_penalty": 2.0, "frequency_penalty": 1.0},
        base | {"temperature": 1.0, "seed": 3, "top_k": 5, "mirostat_mode": 2},
        base | {"stopping_criteria": StoppingCriteriaList([lambda ids, logits: len(ids) >= 54])},
        base | {"logprobs": 2, "echo": True},
        base | {"grammar": LlamaGrammar.from_string("root ::= [0-9]+", verbose=False), "temperature": 1.0, "seed": 5},
        {"messages": chat_messages("s", "u"), **GREEDY},
    ]
    llm = cached(models["dense"], {"logits_all": True})
    for request, result in zip(requests, llamakv.batch(llm, requests), strict=True):
        create = reference.create_chat_completion if "messages" in request else reference.create_completion
        expected = create(**request)
        assert text(result) == text(expected)
        assert result["choices"][0]["finish_reason"] == expected["choices"][0]["finish_reason"]
        assert result["usage"]["completion_tokens"] == expected["usage"]["completion_tokens"]
        assert result.keys() == expected.keys()
    chosen = {"tools": [{"type": "function", "function": tool}], "tool_choice": {"type": "function", "function": tool}}
    (called,) = llamakv.batch(llm, [{"messages": chat_messages("s", "u"), "temperature": 0, **chosen}])
    assert json.loads(called["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": 1}


def test_logprobs_need_no_logits_all(models):
    request = {"prompt": random_text(0, 50), "logprobs": 3, **GREEDY}
    expected = plain(models["dense"], logits_all=True).create_completion(**request)["choices"][0]["logprobs"]
    (result,) = llamakv.batch(cached(models["dense"]), [request])
    logprobs = result["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == (expected["tokens"], expected["text_offset"])
    assert logprobs["token_logprobs"] == pytest.approx(expected["token_logprobs"], abs=0.01)
    assert [list(top) for top in logprobs["top_logprobs"]] == [list(top) for top in expected["top_logprobs"]]


SCHEMA = {"type": "object", "properties": {"label": {"enum": ["yes", "no"]}}, "required": ["label"]}


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
    ],
)
def test_both_response_formats_and_cut_off_json(models, response_format):
    row = {"messages": chat_messages("s", "u"), "response_format": response_format, "temperature": 0}
    whole, cut, free = llamakv.batch(cached(models["dense"]), [row, row | {"max_tokens": 4}, {"prompt": "x", **GREEDY}])
    assert json.loads(text(whole))["label"] in ("yes", "no")
    assert cut["error"]["type"] == "incomplete_json"
    assert not text(free).startswith("{")


def failing_processor(input_ids, scores):
    raise KeyError("mine")


BAD_ROWS = [
    ("not a dict", "not a str"),
    ({}, "either"),
    ({"prompt": "a", "temprature": 0}, "temprature"),
    ({"prompt": "a", "n": 0}, "`n`"),
    ({"prompt": "a", "stream": True}, "`stream`"),
    ({"prompt": "a", "tfs_z": 0.5}, "tfs_z"),
    ({"prompt": "a", "temperature": "hot"}, "temperature"),
    ({"prompt": "a", "repeat_penalty": "high"}, "repeat_penalty"),
    ({"prompt": "a", "top_p": float("nan")}, "top_p"),
    ({"prompt": "a", "max_tokens": 1.5}, "max_tokens"),
    ({"prompt": "a", "stop": [1]}, "stop"),
    ({"prompt": "a", "logit_bias": {"999999": 1}}, "999999"),
    ({"prompt": "a", "grammar": "root ::= ("}, "grammar"),
    ({"prompt": "a", "response_format": {"type": "xml"}}, "response_format"),
    ({"prompt": "a", "response_format": {"type": "json_object", "schema": {"type": "nope"}}}, "schema"),
    ({"prompt": "a", "adapters": {"missing.gguf": 1.0}}, "missing.gguf"),
    ({"prompt": "a", "logits_processor": [failing_processor]}, "mine"),
    ({"prompt": "a", "grammar": 'root ::= "\\x00"'}, "allows no token"),
    (
        {"prompt": "a", "grammar": 'root ::= "A"', "logit_bias": {65: -float("inf")}, "temperature": 0},
        "allows no token",
    ),
    ({"prompt": ""}, "empty"),
    ({"prompt": "a" * 1024}, "1,024"),
    ({"prompt": [65, 999999]}, "999999"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "user"}]}, "content"),
    ({"messages": [{"role": "User", "content": "hi"}]}, "role"),
    ({"prompt": "a\ud800"}, "surrogate"),
    ({"prompt": "a", "adapters": {"a\0b": 1.0}}, "cannot read the adapter"),
    ({"messages": chat_messages("s", "u"), "tool_choice": "required"}, "required"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}]}, "projector"),
]


def test_a_bad_row_is_that_rows_error(models):
    good = {"prompt": "fine", **GREEDY}
    results = list(llamakv.batch(cached(models["dense"]), [row for bad, _ in BAD_ROWS for row in (bad, good)]))
    for (_, cause), result in zip(BAD_ROWS, results[::2], strict=True):
        assert cause in result["error"]["message"]
    assert {text(result) for result in results[1::2]} == {text(plain(models["dense"])(**good))}


def test_rows_are_grouped_by_adapter(models, adapters, decoded):
    document = random_tokens(0, 200)
    choices = [{adapters["a"]: 1.0}, {}, {adapters["b"]: 0.5}] * 3
    spies = [LogitSpy() for _ in choices]
    requests = [
        {"prompt": [*document, 65 + n], "adapters": chosen, "max_tokens": 1, "logits_processor": spy.processors}
        for n, (chosen, spy) in enumerate(zip(choices, spies, strict=True))
    ]
    list(llamakv.batch(cached(models["dense"]), requests))
    assert decoded.take() == 3 * 200 + 9
    for request, spy in zip(requests, spies, strict=True):
        lora = [{"lora_path": path, "lora_scale": scale} for path, scale in request["adapters"].items()]
        assert gap(spy.seen[0], fresh_logits(plain(models["dense"], **(lora or [{}])[0]), request["prompt"])) <= 0.01


def test_requests_are_read_a_window_at_a_time(models, monkeypatch, decoded):
    monkeypatch.setattr(windows, "WINDOW_ROWS", 10)
    read, document = [], random_text(0, 100)

    def endless():
        while True:
            read.append(1)
            yield {"prompt": f"{document}{len(read):03}", "max_tokens": 1, "echo": True}

    results = llamakv.batch(plain(models["dense"]), endless())
    assert [text(next(results))[100:103] for _ in range(25)] == [f"{n:03}" for n in range(1, 26)]
    assert len(read) == 30
    assert decoded.take() < 100 + 30 * 4


def test_closing_the_model_ends_a_job_with_an_error(models):
    llm = cached(models["dense"])
    results = llamakv.batch(llm, [{"prompt": f"row {n}", "max_tokens": 1 + 30 * n} for n in range(4)])
    next(results)
    llm.close()
    with pytest.raises(llamakv.LlamaKVError, match="closed"):
        list(results)


def test_repeated_deterministic_rows_are_replayed(models, decoded):
    llm = cached(models["dense"], results=True)
    rows = [{"prompt": "one", **GREEDY}, {"messages": chat_messages("s", "u"), "seed": 1, "max_tokens": 4}]
    first = list(llamakv.batch(llm, rows))
    decoded.take()
    assert [result["choices"] for result in llamakv.batch(llm, rows)] == [result["choices"] for result in first]
    assert decoded.take() == 0


def test_a_private_job_stores_nothing(models):
    llm = cached(models["dense"])
    with llm.kv.private():
        results = llamakv.batch(llm, [{"prompt": prompt, **GREEDY} for prompt in questions(1)])
    list(results)
    assert llm.kv.stats().disk.used_bytes == llm.kv.stats().ram.used_bytes == 0


def test_a_job_stops_storing_when_private_begins(models):
    llm = cached(models["dense"], results=True)
    results = llamakv.batch(llm, [{"prompt": prompt, **GREEDY} for prompt in sorted(questions(6))], parallel=1)
    next(results)
    before = llm.kv.stats().ram.entries
    with llm.kv.private():
        for _ in range(20):
            next(results)
    list(results)
    assert llm.kv.stats().ram.entries == before < 30
