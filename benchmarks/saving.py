"""What saving costs a fast prefill, and how it grows with the prompt."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from llama_cpp import Llama

from benchmarks.harness import Bench, duration, ratio, require, timed
from benchmarks.page import table
from tests import tiny
from tests.helpers.support import random_tokens

# The KV shape of Qwen3-8B, whose block takes 36 MiB, with hardly any weights.
SHAPE_8B = {"layers": 36, "heads": 8, "kv_heads": 8, "head_size": 128, "width": 32, "feed_forward": 32}
BLOCK_TOKENS = 256


def save_prompt(bench: Bench, model: Path, length: int, number: int) -> float:
    with closing(bench.on_disk(model, f"{length}-{number}", n_ctx=length + 256)) as llm:
        prompt = random_tokens(number, length)
        llm.create_completion(prompt, max_tokens=1)
        seconds = llm.kv.last.save_seconds
        llm.kv.flush()
        llm.reset()
        require(llm.kv.explain(prompt).disk_tokens == length - 1, "not everything was saved")
    return seconds


def measure(bench: Bench) -> Iterator[str]:
    wide = tiny.write_dense(bench.folder / "wide.gguf", **SHAPE_8B)
    wrapped = bench.on_disk(wide, n_ctx=512)

    def prefill(llm: Llama, number: int) -> float:
        wrapped.kv.flush()
        llm.reset()
        return timed(llm.create_completion, random_tokens(number, BLOCK_TOKENS), max_tokens=1)

    sides = {"prefill": partial(prefill, bench.plain(wide, n_ctx=512)), "and save": partial(prefill, wrapped)}
    cases = {"Prefilling one block, and also saving it": bench.interleave_warm(sides, 9).values()}
    hybrid = tiny.write_model(bench.folder / "hybrid.gguf", "lfm2")
    short = bench.size(2000, 30)
    sides = {f"{length} tokens": partial(save_prompt, bench, hybrid, length) for length in (short, 10 * short)}
    cases["Saving 2,000 tokens of a hybrid model, and 20,000"] = bench.interleave(sides, 2).values()
    rows = [[name, duration(first), duration(second), ratio(second, first)] for name, (first, second) in cases.items()]
    yield table(["Work", "The first", "The second", "Ratio"], *rows)
