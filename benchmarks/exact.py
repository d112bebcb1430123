"""What exact mode costs an engine, over the commands' usual settings."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

import llamakv
from benchmarks.harness import Bench, duration, ratio, require, stopwatch
from benchmarks.page import table
from benchmarks.texts import document, question

ROUNDS = 3


def measure(bench: Bench) -> Iterator[str]:
    length = bench.size(1000, 130)
    with ExitStack() as stack:
        engines = {}
        for name, exact in (("usual", False), ("exact", True)):
            llm = stack.enter_context(closing(bench.on_disk(flash_attn=not exact)))
            engines[name] = stack.enter_context(llamakv.Engine(llm, 1, exact=exact)), llm
        texts = [document(llm, seed, length) for seed in range(ROUNDS)]

        def call(name: str, number: int, *, is_hit: bool) -> float:
            engine, llm = engines[name]
            prompt = texts[0 if is_hit else number] + question(number)
            engine.create(prompt="Something else is in the context.", max_tokens=1)
            with stopwatch() as watch:
                reply = engine.create(
                    prompt=prompt, max_tokens=1 if is_hit else bench.size(128, 2), seed=1, ignore_eos=True
                )
            llm.kv.flush()
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            require((cached > 0.9 * length) == is_hit, f"{cached} tokens were cached")
            return watch.seconds

        misses = bench.interleave({name: partial(call, name, is_hit=False) for name in engines}, ROUNDS)
        hits = bench.interleave_warm({name: partial(call, name, is_hit=True) for name in engines}, 11, first=ROUNDS)
    cases = {"A miss, with a 128-token reply": misses.values(), "A new question from disk, one token": hits.values()}
    rows = [[name, duration(usual), duration(exact), ratio(exact, usual)] for name, (usual, exact) in cases.items()]
    yield table(["Call", "Usual", "Exact", "Exact over usual"], *rows)
