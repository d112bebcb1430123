"""Restoring alone, checksum included, against copying and reading the same bytes."""

import os
import re
import threading
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, document, parser, require, timed
from llamakv.wrapper.llama import runner_of
from tests import tiny
from tests.helpers.support import random_tokens

# The KV shape of an 8B model, and that of SmolLM2-135M, with hardly any weights, so that long prompts are cheap.
SHAPE_8B = {"layers": 32, "heads": 8, "kv_heads": 8, "head_size": 128, "width": 32, "feed_forward": 32}
SHAPE_135M = {"layers": 30, "heads": 3, "kv_heads": 3, "head_size": 64, "width": 32, "feed_forward": 32}


def restore_side(llm, tokens):
    def restore(number=0):
        llm.kv.flush()
        llm.reset()
        last = llm.kv.warm(tokens)
        require(last.disk_tokens == len(tokens), "not everything came from disk")
        llm.kv.flush()
        return last.restore_seconds

    llm.kv.warm(tokens)
    return restore


def memcpy_side(llm):
    size = runner_of(llm).live.memory.sequence_bytes()
    print(f"  {llm.n_tokens:,} tokens, {size / 1e6:.1f} MB")
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return lambda number: timed(np.copyto, target, source)


def smol_restore(bench):
    llm = bench.on_disk()
    return llm, restore_side(llm, llm.tokenize(document(llm, 1, 2000).encode()))


def warm(bench):
    """2,000 tokens, with the files in the page cache"""
    llm, restore = smol_restore(bench)
    seconds = bench.interleave({"restore": restore, "memcpy": memcpy_side(llm)}, 3 * bench.options.rounds)
    bench.ratio(seconds, "restore", "memcpy")


def cold(bench):
    """2,000 tokens, with the files dropped from the page cache"""
    llm, restore = smol_restore(bench)
    llm.kv.flush()
    files, block = sorted(bench.folder.glob("cache/*/entries/segment/*")), bytearray(2**20)

    def drop():
        for path in files:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read():
        for path in files:
            with open(path, "rb", buffering=0) as file:
                while file.readinto(block):
                    pass

    sides = {"cold restore": lambda number: drop() or restore(), "cold read": lambda number: drop() or timed(read)}
    bench.ratio(bench.interleave(sides), "cold restore", "cold read")


def extra_memory(action):
    """The most that resident memory, mapped files included, grows while `action` runs."""

    def resident():
        return 1024 * int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    before, seen, done = resident(), [], threading.Event()

    def watch():
        while not done.wait(0.0005):
            seen.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    action()
    done.set()
    watcher.join()
    return max([before, *seen]) - before


def growth(bench, name, shape, short, long):
    model, sides = tiny.write_dense(bench.folder / "model.gguf", **shape), {}
    llm, tokens = bench.on_disk(model, n_ctx=long + 256), random_tokens(0, long)
    for length in (short, long):
        restore = sides[f"{name} restore, {length:,}"] = restore_side(llm, tokens[:length])
        sides[f"{name} memcpy, {length:,}"] = memcpy_side(llm)
        bench.figure(f"{name} extra MB, {length:,}", max(extra_memory(restore) for _ in range(3)) / 1e6)
    seconds = bench.interleave(sides)
    for length in (short, long):
        bench.ratio(seconds, f"{name} restore, {length:,}", f"{name} memcpy, {length:,}")
    bench.ratio(seconds, f"{name} restore, {long:,}", f"{name} restore, {short:,}")


def ten_times(bench):
    """a random-weight model with the 135M's KV shape, at ten times the length"""
    growth(bench, "135M shape", SHAPE_135M, 2000, 20_000)


def large_model(bench):
    """a random-weight model with an 8B model's KV shape"""
    growth(bench, "8B shape", SHAPE_8B, 1000, 4000)


def conversation(bench):
    """100 turns stored one by one, against the same tokens stored in one call"""
    llm, messages = bench.on_disk(cache="turns"), []
    for turn in range(100):
        messages.append({"role": "user", "content": f"Name animal number {turn}."})
        messages.append(llm.create_chat_completion(messages, max_tokens=12, temperature=0)["choices"][0]["message"])
    tokens = llm.input_ids[: llm.n_tokens].tolist()
    print(f"  {len(tokens):,} tokens")
    sides = {"100 turns": restore_side(llm, tokens), "one call": restore_side(bench.on_disk(cache="whole"), tokens)}
    bench.ratio(bench.interleave(sides, 3 * bench.options.rounds), "100 turns", "one call")


if __name__ == "__main__":
    Bench(parser(__doc__).parse_args()).run(warm, cold, conversation, ten_times, large_model)
