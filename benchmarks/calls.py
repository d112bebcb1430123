"""Whole calls on a document and a new short question: a hit, a miss, and the step that a hit still decodes."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import closing, redirect_stderr
from functools import partial

from llama_cpp import Llama, LlamaDiskCache

import llamakv
from benchmarks.harness import Bench, Side, duration, ratio, require, stopwatch, timed
from benchmarks.page import table
from benchmarks.peer import Peer
from benchmarks.texts import document, question
from tests.helpers.web import serving_folder

ONE_TOKEN = {"max_tokens": 1, "temperature": 0}
FLOOR, DISK = "The floor", "llamakv from disk"
# A step of 64 tokens is the shortest that llama.cpp's fast kernel for flash attention takes on a CPU.
STEP_TOKENS = (1, 17, 63, 64)


def floor_side(bench: Bench, documents: list[str]) -> Side:
    """The floor is a plain `Llama` with the document in its context already."""
    models = [bench.plain() for _ in documents]
    for llm, text in zip(models, documents, strict=True):
        llm(text, **ONE_TOKEN)
    return lambda number: timed(models[number % 2], documents[number % 2] + question(number), **ONE_TOKEN)


def disk_side(bench: Bench, documents: list[str], *, stores_with_flash: bool) -> Side:
    cache = f"flash {stores_with_flash}"
    with closing(bench.on_disk(cache=cache, flash_attn=stores_with_flash)) as writer:
        for text in documents:
            writer(text, **ONE_TOKEN)
    llm = bench.on_disk(cache=cache)

    def call(number: int) -> float:
        seconds = timed(llm, documents[number % 2] + question(number), **ONE_TOKEN)
        require(llm.kv.last.disk_tokens > llm.kv.last.prompt_tokens - 40, "llamakv did not restore from disk")
        llm.kv.flush()
        return seconds

    return call


def stock_side(bench: Bench, documents: list[str]) -> Side:
    llm = bench.plain()
    llm.set_cache(LlamaDiskCache(str(bench.folder / "stock")))

    def call(prompt: str) -> float:
        with redirect_stderr(io.StringIO()):
            return timed(llm, prompt, **ONE_TOKEN)

    for text in documents:
        call(text)
    return lambda number: call(documents[number % 2] + question(number))


def hit(bench: Bench) -> Iterator[str]:
    """Two documents take turns, so that each call finds the other in the context."""
    documents = [document(bench.plain(), seed, bench.size(2000, 100)) for seed in (1, 2)]
    ours = {FLOOR: floor_side(bench, documents), DISK: disk_side(bench, documents, stores_with_flash=True)}
    across = disk_side(bench, documents, stores_with_flash=False)
    with (
        Peer(bench, "1", context_tokens=4096) as cached,
        Peer(bench, "1", "-cram", 0, "--slot-save-path", bench.folder, context_tokens=4096) as manual,
    ):
        for number, text in enumerate(documents):
            cached.complete(text, 1)
            manual.complete(text, 1)
            manual.slot("save", number)

        def ask(peer: Peer, number: int) -> float:
            return timed(peer.ask_cached, documents[number % 2] + question(number))

        sides = ours | {
            "The same, stored with flash attention off": across,
            "llama-server, restoring a slot by hand": lambda n: timed(manual.slot, "restore", n % 2) + ask(manual, n),
            "llama-server's RAM cache": partial(ask, cached),
        }
        rounds = bench.size(29, 1)
        seconds = bench.interleave_warm(sides, rounds)
    # This cache writes a whole state in each call, which would disturb the other sides.
    stock = "llama-cpp-python's disk cache"
    apart = bench.interleave_warm(ours | {stock: stock_side(bench, documents)}, 7, first=rounds + 1)
    rows = [
        [name, duration(times[name]), *("" if name == to else ratio(times[name], times[to]) for to in ours)]
        for name, times in [*((name, seconds) for name in sides), (stock, apart)]
    ]
    yield table(["Side", "Time", "Over the floor", "Over llamakv from disk"], *rows)


def flash_attention(bench: Bench) -> Iterator[str]:
    length, rows = bench.size(2000, 70), []
    for name, is_on in (("On", True), ("Off", False)):
        with closing(bench.plain(flash_attn=is_on)) as llm:
            tokens = llm.tokenize(document(llm, 0, length + 80).encode())
            prefill = timed(llm.eval, tokens[:length])

            def step(count: int, number: int, llm: Llama = llm, tokens: list[int] = tokens) -> float:
                llm.n_tokens = length
                return timed(llm.eval, tokens[length : length + count])

            seconds = bench.interleave({str(count): partial(step, count) for count in STEP_TOKENS}, 3)
        rows.append([name, duration([prefill]), *map(duration, seconds.values())])
    yield table(["Flash attention", "The document", *(f"A step of {count}" for count in STEP_TOKENS)], *rows)


def miss(bench: Bench) -> Iterator[str]:
    """Every call has a new `Llama` and an empty cache with default settings. Its write is timed too."""

    def call(number: int, remote: str | None) -> float:
        with tempfile.TemporaryDirectory(dir=bench.folder) as cache, closing(bench.plain()) as llm:
            prompt = document(llm, number, bench.size(1000, 300)) + question(number)
            if remote is None:
                return timed(llm, prompt, **ONE_TOKEN)
            with stopwatch() as watch:
                llamakv.wrap(llm, cache, remote=remote)(prompt, **ONE_TOKEN)
                llm.kv.flush()
            require(not llm.kv.last.cached_tokens, "the miss was a hit")
        return watch.seconds

    def with_dead_remote(number: int) -> float:
        with serving_folder(bench.folder / "remote") as link:
            link.is_open.clear()
            return call(number, link.url)

    sides = {
        "plain": partial(call, remote=None),
        "A miss": partial(call, remote=""),
        "A miss, with a remote that never answers": with_dead_remote,
    }
    seconds = bench.interleave(sides, 5)
    pairs = {name: (seconds["plain"], seconds[name]) for name in list(sides)[1:]}
    pairs["Generating a reply"] = generating(bench)
    rows = [[name, duration(plain), duration(ours), ratio(ours, plain)] for name, (plain, ours) in pairs.items()]
    yield table(["Work", "A plain `Llama`", "llamakv", "llamakv over plain"], *rows)


def generating(bench: Bench) -> tuple[list[float], list[float]]:
    """Return the seconds of a plain and of a wrapped `Llama`, which generate a token each in turn."""
    models = bench.plain(), llamakv.wrap(bench.plain(), bench.folder / "cache")
    seconds: tuple[list[float], list[float]] = [], []
    for number in range(bench.size(3, 1)):
        prompt = models[0].tokenize(question(number).encode())
        streams = [llm.generate(prompt, temp=0) for llm in models]
        for stream, times in zip(streams, seconds, strict=True):
            next(stream)
            times.append(0.0)
        for step in range(bench.size(300, 4)):
            for side in (step % 2, 1 - step % 2):
                seconds[side][-1] += timed(next, streams[side])
        # Writes would slow both sides alike, so the wrapped side pays for one whole write once more.
        seconds[1][-1] += timed(streams[1].close) + timed(models[1].kv.flush)
    return seconds
