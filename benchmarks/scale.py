"""What must not slow down as the cache or the model grows."""

import json
import os
import subprocess
import sys
import time

import numpy as np

import llamakv
from benchmarks.harness import Bench, bytes_in, document, parser, require, stopwatch, timed
from llamakv.cache import kinds
from llamakv.cache.fingerprint import fingerprint_model
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys, Segment, matched_length
from llamakv.cache.prefix.segment_header import pack_spelling
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.cache.store.entry import Entry, Record
from llamakv.cache.store.store import Store

IDENTITY = Identity("filler", {"weights": "none"})
PROMPT_SEGMENTS = 8


def prompt(number):
    return as_tokens([number, *np.random.default_rng(number).integers(49152, size=256 * PROMPT_SEGMENTS - 1)])


def filled_store(directory, segments, payload, vocabulary=None):
    """With the text of each token in `vocabulary`, the segments get spellings."""
    store = Store(directory, ram_bytes=0)
    IDENTITY.register(store)
    for number in range(-(-segments // PROMPT_SEGMENTS)):
        keys, parent = PrefixKeys(IDENTITY.key, prompt(number)), IDENTITY.key
        for start in range(0, len(keys.tokens), 256):
            tokens = keys.tokens[start : start + 256]
            spelling = pack_spelling(vocabulary[token] for token in tokens) if vocabulary else b""
            note = Segment(start, tokens, "" if vocabulary else "filler", spelling).pack()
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


def forgetting(bench):
    """`llamakv forget` on 1 GB, on 10 GB, and on 10 GB in ten times as many entries, with Python's start"""
    llm, secret = bench.plain(), "The safe code is 7391."
    vocabulary = [llm.detokenize([token]) for token in range(llm.n_vocab())]

    def side(segments, payload_bytes):
        directory = bench.folder / str(segments)
        filled_store(directory, segments, bytes(payload_bytes), vocabulary)
        cached = llamakv.wrap(bench.plain(), directory, ram_bytes=0)
        print(f"  {segments:,} segments: {bytes_in(directory) / 1e9:.1f} GB")

        def forget(number):
            cached(f"{document(llm, 1, 300)} {secret} {document(llm, 2, 300)}", max_tokens=1)
            cached.kv.flush()
            line = [sys.executable, "-m", "llamakv", "forget", secret, "--yes", "--json", "--cache-dir", directory]
            environment = os.environ | {"LLAMAKV_DATA_DIR": str(bench.folder / "data")}
            with stopwatch() as watch:
                report = json.loads(subprocess.run(line, env=environment, capture_output=True, check=True).stdout)
            require(
                report["entries"] >= 2 and not report["unsearchable"], "the text was not found, or not all was searched"
            )
            return watch.seconds

        return forget

    sizes = {170: 5_900_000, 1700: 5_900_000, 17_000: 590_000}
    seconds = bench.interleave({f"{segments:,} segments": side(segments, size) for segments, size in sizes.items()}, 5)
    bench.ratio(seconds, "1,700 segments", "170 segments")
    bench.ratio(seconds, "17,000 segments", "1,700 segments")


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
    Bench(parser(__doc__).parse_args()).run(lookup, large_cache, forgetting, first_use)
