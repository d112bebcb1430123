"""Batch jobs. Each side starts with an empty cache. Loading a model is not timed, but making our context is."""

import json
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
from llama_cpp import Llama

import llamakv
from benchmarks.harness import Bench, duration, ratio, require, stopwatch
from benchmarks.page import table
from benchmarks.peer import CONTEXT_TOKENS, Peer, against_best_setting
from benchmarks.texts import document, sentence, shuffled_questions, unshared_prompts
from llamakv.cache.prefix.tokens import Tokens, common_length
from llamakv.llamacpp.batch import Batch
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.prompt.render import ChatInput, render_chat
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of

LABELS = ["billing", "billing dispute", "shipping", "other"]
QUESTIONS = {
    "topic": ("What is it about?", ["Trade", "Repair", "Storage"]),
    "tone": ("What is its tone?", ["Formal", "Casual"]),
    "urgent": ("Is it urgent?", ["Yes", "No"]),
}
PREFILLING, SCORING = "Steps that prefill", "Steps that score labels"


def with_empty_cache(bench: Bench) -> closing[Llama]:
    cache = bench.folder / f"cache {len(list(bench.folder.iterdir()))}"
    cache.mkdir()
    return closing(llamakv.wrap(bench.plain(n_ctx=CONTEXT_TOKENS), cache))


def post_all(bench: Bench, setting: str, bodies: list[dict[str, Any]]) -> tuple[float, list[Any]]:
    """Send the bodies to a new llama-server, with a client for each slot. Return the seconds and the answers."""
    with Peer(bench, setting) as peer, ThreadPoolExecutor(int(setting.split()[0])) as clients, stopwatch() as watch:
        answers = list(clients.map(partial(peer.post, "/completion"), bodies))
    return watch.seconds, answers


def against_peer(bench: Bench, prompts: list[str], settings: tuple[str, ...]) -> list[str]:
    llm, tokens = bench.plain(), bench.size(32, 2)
    # Every side must generate all its tokens, and a small model likes to stop at once.
    banned = dict.fromkeys(filter(Vocabulary(llm).ends_generation, range(llm.n_vocab())), -1000.0)

    def check(generated: int) -> None:
        require(1 <= generated / (len(prompts) * tokens) < 1.01, "the sides did unequal work")

    def ours(number: int) -> float:
        requests = [{"prompt": each, "max_tokens": tokens, "temperature": 0, "logit_bias": banned} for each in prompts]
        with with_empty_cache(bench) as llm, stopwatch() as watch:
            results = list(llamakv.batch(llm, requests))
            llm.kv.flush()
        check(sum(result["usage"]["completion_tokens"] for result in results))
        return watch.seconds

    def theirs(setting: str, number: int) -> float:
        bodies = [{"prompt": each, "n_predict": tokens, "temperature": 0, "ignore_eos": True} for each in prompts]
        seconds, answers = post_all(bench, setting, bodies)
        check(sum(answer["tokens_predicted"] for answer in answers))
        return seconds

    return against_best_setting(bench, ours, theirs, *settings)


def jobs(bench: Bench) -> Iterator[str]:
    llm, count = bench.plain(), bench.size(24, 3)
    questions = shuffled_questions([document(llm, seed, bench.size(500, 20)) for seed in range(4)], count)
    unshared = unshared_prompts(llm, count, bench.size(60, 10))
    yield table(
        ["Job", "llamakv", "llama-server", "llama-server over llamakv"],
        ["Shuffled questions about four 500-token documents", *against_peer(bench, questions, ("1", "4"))],
        ["Prompts of about 75 tokens that share nothing", *against_peer(bench, unshared, ("4", "16"))],
    )


@contextmanager
def timed_steps(totals: dict[str, Any]) -> Iterator[None]:
    """Add up the tokens and the seconds of the steps that prefill, and of those with one token for each row."""
    decode = Batch.decode

    def timed_decode(batch: Batch, spans: list[Any]) -> bool:
        with stopwatch() as watch:
            has_room = decode(batch, spans)
        tokens = sum(len(span.tokens) for span in spans)
        totals[PREFILLING if tokens > len(spans) else SCORING] += (tokens, watch.seconds)
        return has_room

    with mock.patch.object(Batch, "decode", timed_decode):
        yield


def prefill_distinct(bench: Bench, prompts: list[Tokens], number: int) -> float:
    """Prefill the shared prefix, and then as many tokens as are distinct after it, in full batches with no logits."""
    ordered = sorted(prompts, key=lambda tokens: tokens.tobytes())
    distinct = sum(map(len, prompts)) - sum(common_length(*pair) for pair in pairwise(ordered))
    shared = common_length(ordered[0], ordered[-1])
    rest = np.concatenate([tokens[shared:] for tokens in ordered])[: distinct - shared].tolist()
    with closing(bench.plain(n_ctx=CONTEXT_TOKENS)) as llm, stopwatch() as watch:
        llm.eval(ordered[0][:shared].tolist())
        for start in range(0, len(rest), llm.n_batch):
            llm.n_tokens = shared
            llm.eval(rest[start : start + llm.n_batch])
    return watch.seconds


def labelling(bench: Bench) -> Iterator[str]:
    """Sort short rows into four labels, under one chat prompt with examples."""
    rng = random.Random(0)
    shots = [{"role": "system", "content": f"Sort each note into one of: {', '.join(LABELS)}."}]
    for number in range(bench.size(12, 1)):
        shots += [{"role": "user", "content": sentence(rng)}, {"role": "assistant", "content": LABELS[number % 4]}]
    notes = (f"{sentence(rng)} {sentence(rng)}" for _ in range(bench.size(100, 3)))
    rows = [[*shots, {"role": "user", "content": note}] for note in notes]
    with with_empty_cache(bench) as llm:
        prompts = [render_chat(model_of(llm), ChatInput(row, TemplateSettings())).prompt.tokens for row in rows]
    totals = {PREFILLING: np.zeros(2), SCORING: np.zeros(2)}

    def ours(number: int) -> float:
        with with_empty_cache(bench) as llm, timed_steps(totals), stopwatch() as watch:
            results = list(llamakv.batch(llm, ({"messages": row} for row in rows), labels=LABELS))
            llm.kv.flush()
        require(all(result["choices"][0]["confidence"] for result in results), "a row has no confidence")
        return watch.seconds

    def theirs(setting: str, number: int) -> float:
        grammar = "root ::= " + " | ".join(map(json.dumps, LABELS))
        bodies = [{"prompt": tokens.tolist(), "grammar": grammar, "temperature": 0} for tokens in prompts]
        seconds, answers = post_all(bench, setting, bodies)
        require(all(answer["content"] in LABELS for answer in answers), "llama-server gave no label")
        return seconds

    sides = {"llamakv": ours, "floor": partial(prefill_distinct, bench, prompts)}
    seconds, best = bench.against_fastest(sides, {each: partial(theirs, each) for each in ("1", "4")}, 2)
    own, floor = seconds["llamakv"], seconds["floor"]
    yield table(
        ["Side", "Time", "Over the prefill", "Over llamakv"],
        ["Prefilling only the distinct tokens", duration(floor), "", ratio(floor, own)],
        ["llamakv", duration(own), ratio(own, floor), ""],
        [f"llama-server at `-np {best}`", duration(seconds[best]), *(ratio(seconds[best], to) for to in (floor, own))],
    )
    profile = [
        [name, f"{tokens / len(rows) / len(own):.1f}", f"{spent / sum(own):.0%}"]
        for name, (tokens, spent) in totals.items()
    ]
    rest = 1 - sum(spent for _, spent in totals.values()) / sum(own)
    yield table(["llamakv's time", "Tokens for each row", "Share"], *profile, ["Everything else", "", f"{rest:.0%}"])


def several_questions(bench: Bench) -> Iterator[str]:
    """Ask three questions with labels about each row of a table, against the first question alone."""
    llm = bench.plain()
    rows = pa.table({"body": [document(llm, row, bench.size(200, 10)) for row in range(bench.size(50, 2))]})

    def mapped(names: list[str], number: int) -> float:
        ask, labels = ({name: QUESTIONS[name][part] for name in names} for part in range(2))
        with with_empty_cache(bench) as llm, stopwatch() as watch:
            answered = llamakv.map_table(llm, rows, template="{body}", ask=ask, labels=labels, progress=False)
            llm.kv.flush()
        require(not any(answered[name].null_count for name in names), "a question has no answer")
        return watch.seconds

    sides = {"one": partial(mapped, list(QUESTIONS)[:1]), "three": partial(mapped, list(QUESTIONS))}
    one, three = bench.interleave(sides, 1).values()
    header = ["One question", "Three questions", "Three over one"]
    yield table(header, [duration(one), duration(three), ratio(three, one)])
