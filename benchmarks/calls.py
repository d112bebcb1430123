"""Whole calls on a 2,000-token document and a new short question, against the floor and the peers."""

import contextlib
import io
from itertools import chain, zip_longest

import llama_cpp

import llamakv
from benchmarks.harness import Bench, bytes_in, document, parser, question, require, stopwatch, timed
from benchmarks.peer import Peer
from llamakv.wrapper.llama import runner_of

DOCUMENT_TOKENS = 2000
ONE_TOKEN = {"max_tokens": 1, "temperature": 0}


def two_documents(llm):
    return [document(llm, seed, DOCUMENT_TOKENS) for seed in (1, 2)]


def floor_side(bench, documents):
    """The floor is a plain `Llama` with the document in its context already."""
    models = [bench.plain() for _ in documents]
    for llm, text in zip(models, documents, strict=True):
        llm(text, **ONE_TOKEN)
    return lambda number: timed(models[number % 2], documents[number % 2] + question(number), **ONE_TOKEN)


def disk_side(bench, documents, *, is_across=False):
    """With `is_across`, the documents are stored under the other setting of flash attention."""
    cache = "across" if is_across else "cache"
    with contextlib.closing(bench.on_disk(cache=cache, flash_attn=bench.flash_attn != is_across)) as writer:
        for text in documents:
            writer(text, **ONE_TOKEN)
    llm = bench.on_disk(cache=cache)

    def call(number):
        llm.kv.flush()
        seconds = timed(llm, documents[number % 2] + question(number), **ONE_TOKEN)
        require(llm.kv.last.disk_tokens >= DOCUMENT_TOKENS - 5, "llamakv did not restore from disk")
        llm.kv.flush()
        return seconds

    return call


def state_cache_side(bench, documents, make_cache):
    llm = bench.plain()
    llm.set_cache(make_cache(llm))

    def call(prompt):
        with contextlib.redirect_stderr(io.StringIO()):
            return timed(llm, prompt, **ONE_TOKEN)

    for text in documents:
        call(text)
    return lambda number: call(documents[number % 2] + question(number))


def hit(bench):
    """two documents in turn, so that each call finds the other in the context"""
    documents = two_documents(bench.plain())
    sides = {"floor": floor_side(bench, documents), "disk hit": disk_side(bench, documents)}
    sides["disk hit across settings"] = disk_side(bench, documents, is_across=True)
    seconds = bench.interleave(sides, 3 * bench.options.rounds)
    bench.ratio(seconds, "disk hit", "floor")
    bench.ratio(seconds, "disk hit across settings", "floor")


def streams(bench):
    """two streams of 100 tokens on those documents, read in turns or one after the other"""
    documents, llm = two_documents(bench.plain()), bench.on_disk()
    for text in documents:
        llm(text, **ONE_TOKEN)

    def read(number, combine):
        arguments = {"max_tokens": 100, "temperature": 0, "stream": True, "logit_bias": {0: -100, 2: -100}}
        return timed(lambda: list(combine(*(llm(text + question(number), **arguments) for text in documents))))

    sides = {"in turns": lambda n: read(2 * n, zip_longest), "one after the other": lambda n: read(2 * n + 1, chain)}
    bench.ratio(bench.interleave(sides, 3, warm_up=0), "in turns", "one after the other")


def stock_cache(bench):
    """the same calls through Llama.set_cache"""
    documents = two_documents(bench.plain())
    stock, ours = str(bench.folder / "stock"), bench.folder / "states"
    seconds = bench.interleave(
        {
            "disk hit": disk_side(bench, documents),
            "stock LlamaDiskCache": state_cache_side(bench, documents, lambda llm: llama_cpp.LlamaDiskCache(stock)),
            "our LlamaDiskCache": state_cache_side(
                bench, documents, lambda llm: llamakv.LlamaDiskCache(ours, model=llm)
            ),
        }
    )
    bench.ratio(seconds, "stock LlamaDiskCache", "disk hit")
    bench.ratio(seconds, "stock LlamaDiskCache", "our LlamaDiskCache")
    llm = bench.plain()
    llm.set_cache(llamakv.LlamaDiskCache(bench.folder / "one state", model=llm))
    llm(documents[0], **ONE_TOKEN)
    bench.figure("state entry / state bytes", llm.cache.cache_size / llm.save_state().llama_state_size)


def server(bench):
    """the same calls to llama-server, from its RAM cache and from a saved slot"""
    if not bench.options.peer:
        print("  skipped: no --peer")
        return
    documents = two_documents(bench.plain())
    one_slot = ["-c", 4096, "-np", 1]
    with (
        Peer(bench, *one_slot) as cached,
        Peer(bench, *one_slot, "-cram", 0, "--slot-save-path", bench.folder) as manual,
    ):
        for number, text in enumerate(documents):
            cached.complete(text, 1)
            manual.complete(text, 1)
            manual.post("/slots/0?action=save", {"filename": f"{number}.slot"})

        def ask(peer, number):
            answer = peer.complete(documents[number % 2] + question(number), 1)
            require(answer["timings"]["prompt_n"] < 30, "llama-server missed")

        def restore_and_ask(number):
            manual.post("/slots/0?action=restore", {"filename": f"{number % 2}.slot"})
            ask(manual, number)

        sides = {
            "floor": floor_side(bench, documents),
            "disk hit": disk_side(bench, documents),
            "llama-server RAM cache": lambda number: timed(ask, cached, number),
            "llama-server slot restore": lambda number: timed(restore_and_ask, number),
        }
        seconds = bench.interleave(sides, 3 * bench.options.rounds)
    for name in ("llama-server RAM cache", "llama-server slot restore"):
        bench.ratio(seconds, name, "disk hit")
        bench.ratio(seconds, name, "floor")


def back_to_back(bench):
    """six calls with no pause, so that each one's background write competes with the next; the last flush counts"""
    documents = two_documents(bench.plain())
    floor, llm = floor_side(bench, documents), bench.on_disk()
    for text in documents:
        llm(text, **ONE_TOKEN)

    def ours(round_):
        with stopwatch() as watch:
            for number in range(6 * round_, 6 * round_ + 6):
                llm(documents[number % 2] + question(number), **ONE_TOKEN)
            llm.kv.flush()
        return watch.seconds

    sides = {"six floors": lambda round_: sum(map(floor, range(6 * round_, 6 * round_ + 6))), "six disk hits": ours}
    bench.ratio(bench.interleave(sides, 9), "six disk hits", "six floors")


def miss(bench):
    """a new document each time, with default settings; the flush counts"""
    plain, llm = bench.plain(), llamakv.wrap(bench.plain(), bench.folder / "cache")
    texts = [document(plain, seed, DOCUMENT_TOKENS) + question(0) for seed in range(100, 101 + bench.options.rounds)]

    own = {"whole miss": [], "its decoding alone": []}

    def ours(number):
        seconds = timed(llm, texts[number], **ONE_TOKEN) + timed(llm.kv.flush)
        require(llm.kv.last.cached_tokens < 5, "the miss was a hit")
        own["whole miss"].append(seconds)
        own["its decoding alone"].append(llm.kv.last.prefill_seconds)
        return seconds

    sides = {"unwrapped": lambda number: timed(plain, texts[number], **ONE_TOKEN), "miss": ours}
    bench.ratio(bench.interleave(sides), "miss", "unwrapped")
    # Two long calls differ by more than the cache costs. Within one call, that noise cancels.
    bench.ratio(own, "whole miss", "its decoding alone")


def decode(bench):
    """generating 300 tokens after a short prompt, wrapped and not, a token from each in turn"""
    models = {"unwrapped decode": bench.plain(), "wrapped decode": llamakv.wrap(bench.plain(), bench.folder / "cache")}
    seconds = {name: [] for name in models}
    for number in range(bench.options.rounds):
        prompt = models["unwrapped decode"].tokenize(question(number).encode())
        streams = {name: llm.generate(prompt, temp=0) for name, llm in models.items()}
        for name, stream in streams.items():
            next(stream)
            seconds[name].append(0.0)
        for step in range(300):
            for name in list(streams)[:: 1 if step % 2 else -1]:
                seconds[name][-1] += timed(next, streams[name])
        # Writes would slow both sides alike, so the wrapped side pays for one whole write once more.
        seconds["wrapped decode"][-1] += timed(streams["wrapped decode"].close) + timed(
            models["wrapped decode"].kv.flush
        )
    bench.ratio(seconds, "wrapped decode", "unwrapped decode")


def storage(bench):
    """forty questions on one document, with answers of up to 16 tokens"""
    llm = bench.on_disk()
    text, distinct = document(llm, 1, DOCUMENT_TOKENS), set()
    for number in range(40):
        llm(text + question(number), max_tokens=16, temperature=0)
        tokens = llm.input_ids[: llm.n_tokens].tobytes()
        distinct.update(hash(tokens[:end]) for end in range(4, len(tokens) + 1, 4))
    bytes_per_token = runner_of(llm).live.memory.sequence_bytes() / llm.n_tokens
    llm.close()
    print(f"  {bytes_in(bench.folder / 'cache') / 1e6:.1f} MB on disk for {len(distinct):,} distinct tokens")
    bench.figure("bytes on disk / distinct KV", bytes_in(bench.folder / "cache") / (len(distinct) * bytes_per_token))


if __name__ == "__main__":
    Bench(parser(__doc__, peer=True).parse_args()).run(
        hit, streams, stock_cache, server, back_to_back, miss, decode, storage
    )
