"""What saving costs: for a large model's blocks, and as a prompt grows on a tiny model of each family that has KV."""

import time
from functools import partial

import numpy as np

import llamakv
from benchmarks.harness import Bench, parser, require, timed
from llamakv.cache import kinds
from llamakv.cache.store.entry import Entry, Record, make_key
from llamakv.wrapper.llama import runner_of
from tests import tiny
from tests.helpers.support import random_tokens

SHORT, LONG = 3_000, 30_000
# The KV shape of Qwen3-8B, whose block takes 36 MiB, with hardly any weights.
SHAPE_8B = {"layers": 36, "heads": 8, "kv_heads": 8, "head_size": 128, "width": 32, "feed_forward": 32}
BLOCK_TOKENS = 256


def saving_side(bench, model, length):
    def save(number):
        llm = bench.on_disk(model, f"{length}-{number}", n_ctx=length + 256, swa_full=False)
        prompt = random_tokens(number, length)
        llm.create_completion(prompt, max_tokens=1)
        seconds = llm.kv.last.save_seconds
        llm.kv.flush()
        llm.reset()
        require(llm.kv.explain(prompt).disk_tokens == length - 1, "not everything was saved")
        llm.close()
        return seconds

    return save


def growth(bench, family):
    model = tiny.write_model(bench.folder / "model.gguf", family)
    sides = {f"{length:,}": saving_side(bench, model, length) for length in (SHORT, LONG)}
    bench.ratio(bench.interleave(sides, warm_up=0), f"{LONG:,}", f"{SHORT:,}")


def dense(bench):
    """Llama"""
    growth(bench, "dense")


def window(bench):
    """Gemma 3 with a window of 64, and no more than that kept"""
    growth(bench, "swa")


def hybrid(bench):
    """LFM2"""
    growth(bench, "lfm2")


def block(bench):
    """one 36 MiB block, against a memcpy and a plain write of as many bytes, and against its prefill"""
    model = tiny.write_dense(bench.folder / "model.gguf", **SHAPE_8B)
    on_disk = bench.on_disk(model, n_ctx=512)
    in_ram = llamakv.wrap(bench.plain(model, n_ctx=512), bench.folder / "unused", ram_bytes="4GiB", disk_bytes=0)
    plain = bench.plain(model, n_ctx=512)
    on_disk.kv.warm(random_tokens(-1, BLOCK_TOKENS))
    source = np.ones(runner_of(on_disk).live.memory.sequence_bytes(), np.uint8)
    target = source.copy()

    def prompt(side, number):
        return random_tokens(f"{side} {number}", BLOCK_TOKENS)

    def save(llm, number):
        llm.reset()
        seconds = llm.kv.warm(prompt("save", number)).save_seconds
        llm.kv.flush()
        return seconds

    def write(number):
        store = runner_of(on_disk).model.store
        entry = Entry(Record(make_key(kinds.SEGMENT, b"%d" % number)), source.data)
        started = time.perf_counter()
        require(store.put(entry), "the block was not queued")
        store.flush()
        return time.perf_counter() - started

    def prefill(llm, number):
        on_disk.kv.flush()
        llm.reset()
        return timed(llm.create_completion, prompt("prefill", number), max_tokens=1)

    def compare(sides):
        bench.ratio(bench.interleave(sides, 3 * bench.options.rounds), *sides)

    def memcpy(number):
        return timed(np.copyto, target, source)

    def plain_write(number):
        return timed((bench.folder / f"plain-{number}").write_bytes, source.data)

    # The pairs run apart, or the RAM tier would take the buffers that the other side has freed.
    compare({"save, into fresh memory": lambda number: save(in_ram, number), "memcpy": memcpy})
    compare({"save, into reused memory": lambda number: save(on_disk, number), "memcpy": memcpy})
    compare({"write": write, "plain write": plain_write})
    compare({"prefill and save": partial(prefill, on_disk), "prefill": partial(prefill, plain)})


if __name__ == "__main__":
    Bench(parser(__doc__, rounds=3).parse_args()).run(block, dense, window, hybrid)
