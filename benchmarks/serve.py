"""`llamakv serve` against llama-server, through the same route and the same clients."""

import json
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Bench, document, parser, question, require, stopwatch, timed
from benchmarks.peer import Server

CLIENTS = 8
REQUESTS = 24
REPLY_TOKENS = 32
CONTEXT_TOKENS = 8192
# llama-server needs room for every slot's own copy of a document.
_SLOT_TOKENS = 1280
# Both servers get every sampling field whose default differs between them.
GREEDY = {"temperature": 0, "repeat_penalty": 1.0}


def ours(bench, setting, *more):
    flags = ["-c", CONTEXT_TOKENS, "--cache-dir", tempfile.mkdtemp(dir=bench.folder), "-np", setting]
    return Server(bench, [sys.executable, "-m", "llamakv", "serve"], *flags, *more)


def theirs(bench, setting, *more):
    slots, *flags = setting.split()
    context = max(CONTEXT_TOKENS, _SLOT_TOKENS * int(slots))
    return Server(bench, [bench.options.peer], "-c", context, "-np", slots, *flags, *more)


def stream(server, prompt, max_tokens, on_chunk=lambda: None, sampling=GREEDY):
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **sampling}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with server.request("/v1/completions", body) as response:
        events = [(on_chunk(), line)[1] for line in response if line.startswith(b"data: {")]
    usage = json.loads(events[-1].removeprefix(b"data: "))["usage"]
    require(usage["completion_tokens"] == max_tokens, "a reply ended early")


def against_peer(bench, prompts):
    """Every run has a new server with an empty cache. Starting it is not timed."""

    def run(server):
        with server, ThreadPoolExecutor(CLIENTS) as clients, stopwatch() as watch:
            list(clients.map(lambda prompt: stream(server, prompt, REPLY_TOKENS), prompts))
        return watch.seconds

    options = bench.options
    our_sides = {f"llamakv -np {each}": lambda _, each=each: run(ours(bench, each)) for each in options.parallel}
    peers = {
        f"llama-server -np {each}": lambda _, each=each: run(theirs(bench, each)) for each in options.peer_settings
    }
    if len(peers) > 1:
        tried = bench.interleave(peers, 1, warm_up=0)
        best = min(tried, key=tried.get)
        peers = {best: peers[best]}
    seconds = bench.interleave(our_sides | peers, warm_up=0)
    for side in our_sides:
        bench.ratio(seconds, *peers, side)


def documents(bench):
    """8 clients send 24 shuffled questions over two 1,000-token documents, 32 tokens each"""
    texts = [document(bench.plain(), seed, 1000) for seed in range(2)]
    prompts = [texts[number % 2] + question(number) for number in range(REQUESTS)]
    against_peer(bench, random.Random(0).sample(prompts, len(prompts)))


def unshared(bench):
    """8 clients send 24 prompts of about 75 tokens with no shared prefix, 32 tokens each"""
    llm = bench.plain()
    against_peer(bench, [f"{question(n).split()[0]} {document(llm, n, 60)}{question(n)}" for n in range(REQUESTS)])


def one_stream(bench):
    """the time from the first to the last of 200 streamed tokens"""

    def run(server, number):
        times = []
        stream(server, question(number), 200, lambda: times.append(time.perf_counter()))
        return times[-1] - times[0]

    with ours(bench, "4") as our_server, theirs(bench, "1") as peer:
        sides = {"llamakv": lambda n: run(our_server, n), "llama-server -np 1": lambda n: run(peer, n)}
        bench.ratio(bench.interleave(sides, 5 * bench.options.rounds), "llama-server -np 1", "llamakv")


def short_beside_long(bench):
    """a one-token request, sent when another client's 400-token reply has begun"""
    seconds = {"one token": [], "400 tokens": []}
    with ours(bench, "4") as server, ThreadPoolExecutor(1) as other_client:
        for number in range(bench.options.rounds):
            has_begun = threading.Event()
            long = other_client.submit(timed, stream, server, question(2 * number), 400, has_begun.set)
            has_begun.wait(60)
            seconds["one token"].append(timed(stream, server, question(2 * number + 1), 1))
            seconds["400 tokens"].append(long.result())
    bench.ratio(seconds, "one token", "400 tokens")


if __name__ == "__main__":
    arguments = parser(__doc__, peer=True, rounds=5)
    arguments.add_argument(
        "--parallel", nargs="+", default=["8"], help="our -np, which is 8 by default on a dense model"
    )
    arguments.add_argument(
        "--peer-settings",
        nargs="+",
        default=["1", "2", "4", "8", "4 -kvu", "8 -kvu"],
        help="the fastest of these is used",
    )
    options = arguments.parse_args()
    if not options.peer:
        arguments.error("give --peer")
    Bench(options).run(documents, unshared, one_stream, short_beside_long)
