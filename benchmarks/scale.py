"""What must not slow down as the cache or the model grows."""

import os
import subprocess
import sys
import time

import numpy as np

import llamakv
from benchmarks.harness import Bench, bytes_in, document, parser, require, stopwatch, timed
from llamakv.llama.fingerprint import fingerprint_model
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.prefix.matching import Matcher, PrefixKeys, Segment, matched_length
from llamakv.prefix.tokens import as_tokens
from llamakv.store.record import Entry, Record
from llamakv.store.store import Store

IDENTITY = Identity("filler", {"weights": "none"})
PROMPT_SEGMENTS = 8


def prompt(number):
    return as_tokens([number, *np.random.default_rng(number).integers(49152, size=256 * PROMPT_SEGMENTS - 1)])


def filled_store(directory, segments, payload):
    store = Store(directory, ram_bytes=0)
    IDENTITY.register(store)
    for number in range(-(-segments // PROMPT_SEGMENTS)):
        keys, parent = PrefixKeys(IDENTITY.key, prompt(number)), IDENTITY.key
        for start in range(0, len(keys.tokens), 256):
            note = Segment(start, keys.tokens[start : start + 256], "filler").pack()
            record = Record(keys.key(kinds.SEGMENT, start + 1), parent, IDENTITY.key, note)
            require(store.put(Entry(record, payload)), "the store refused an entry")
            parent = record.key
        if payload or number % 50 == 0:
            store.flush()
    store.flush()
    require(len(store.stored_keys(kinds.SEGMENT)) >= segments, "entries are missing")
    return store


def lookup(bench):
    """matching 50 prompts of 2,048 tokens on disk, among 500 and among 50,000 segments"""

    def side(segments):
        store, rng = filled_store(bench.folder / str(segments), segments, b""), np.random.default_rng(0)

        def match(number):
            prompts = [prompt(int(each)) for each in rng.integers(segments // PROMPT_SEGMENTS, size=50)]
            with stopwatch() as watch:
                matched = [
                    matched_length(Matcher(store, PrefixKeys(IDENTITY.key, each)).match(256)) for each in prompts
                ]
            require(set(matched) == {2048}, "a lookup missed")
            return watch.seconds / len(prompts)

        return match

    sides = {f"lookup among {segments:,}": side(segments) for segments in (500, 50_000)}
    bench.ratio(bench.interleave(sides), "lookup among 50,000", "lookup among 500")


def large_cache(bench):
    """wrapping a model seen before, and the reporting commands, with 10 GB in the cache"""
    directory = bench.folder / "cache"
    filled_store(directory, 1700, bytes(5_900_000))
    seen = llamakv.wrap(bench.plain(), directory)
    seen("Hello", max_tokens=1)
    seen.close()
    os.sync()
    print(f"  {bytes_in(directory) / 1e9:.1f} GB")

    def command(*arguments):
        line = [sys.executable, "-m", "llamakv", *arguments, "--cache-dir", directory]
        return lambda number: timed(subprocess.run, line, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    seconds = bench.interleave(
        {
            "load": lambda number: timed(bench.plain),
            "wrap": lambda number: timed(llamakv.wrap, bench.plain(), directory),
            "llamakv stats": command("stats"),
            "llamakv ls": command("ls"),
            "llamakv clear --older-than 30d": command("clear", "--older-than", "30d"),
        }
    )
    bench.ratio(seconds, "wrap", "load")


def first_use(bench):
    """wrapping and a first 2,000-token call, on a model file padded to 4 GB that was never hashed"""
    padded = bench.folder / "padded.gguf"
    with open(padded, "wb") as file:
        file.write(bench.options.model.read_bytes())
        for _ in range(4000):
            file.write(bytes(10**6))
    os.sync()
    time.sleep(1)
    text = document(bench.plain(), 1, 2000)

    def first_call(number):
        llm = bench.plain(padded)
        with stopwatch() as watch:
            llamakv.wrap(llm, bench.folder / str(number))(text, max_tokens=1)
        llm.close()
        require(bytes_in(bench.folder / str(number)) > 40e6, "the prefix was not stored")
        return watch.seconds

    def first_wrap(number):
        llm = bench.plain(padded)
        seconds = timed(llamakv.wrap, llm, disk_bytes=0)
        llm.kv.explain("Waits for the hash.")
        return seconds

    sides = {
        "unwrapped first call": lambda number: timed(bench.plain(padded), text, max_tokens=1),
        "first wrap and call": first_call,
        "first wrap": first_wrap,
        "hashing alone": lambda number: timed(fingerprint_model, padded),
    }
    bench.ratio(bench.interleave(sides, 3, warm_up=0), "first wrap and call", "unwrapped first call")


if __name__ == "__main__":
    Bench(parser(__doc__).parse_args()).run(lookup, large_cache, first_use)
