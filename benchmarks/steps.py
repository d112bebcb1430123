"""The server's own work in each step, against llama-server's.

The model has one narrow layer under a real vocabulary, so a step takes about as long as a large model's on a GPU.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.harness import Bench, duration, ratio, stopwatch
from benchmarks.page import table
from benchmarks.peer import Peer, Server, our_server
from benchmarks.texts import question
from tests.tiny import shaped

# llama-server cannot ban end tokens under a grammar, so this one does that, by never getting to its end.
GRAMMAR = 'root ::= [^"]* "§§§§§§§§"'
ONE_CLIENT = {
    "One client": {},
    "One client, with a repeat penalty": {"repeat_penalty": 1.1},
    "One client, with a GBNF grammar": {"grammar": GRAMMAR, "ignore_eos": False},
}


def against_peer(bench: Bench, clients: int, cases: dict[str, dict[str, Any]], rounds: int) -> Iterator[list[str]]:
    """Both servers sample as they do by default. The text is then random, so drafts gain nothing."""
    tokens = bench.size(300, 4)

    def run(server: Server, sampling: dict[str, Any], number: int) -> float:
        prompts = [question(clients * number + client) for client in range(clients)]
        with ThreadPoolExecutor(clients) as threads, stopwatch() as watch:
            list(threads.map(lambda prompt: server.stream(prompt, tokens, sampling), prompts))
        return watch.seconds / (clients * tokens)

    with our_server(bench, "-np", clients) as server, Peer(bench, str(clients)) as peer:
        for name, sampling in cases.items():
            sides = {"llamakv": partial(run, server, sampling), "llama-server": partial(run, peer, sampling)}
            ours, theirs = bench.interleave_warm(sides, rounds).values()
            yield [name, duration(ours), duration(theirs), ratio(theirs, ours)]


def measure(bench: Bench) -> Iterator[str]:
    bench.model = shaped.write_one_layer(bench.folder / "model.gguf", bench.options.vocabulary)
    yield table(
        ["For each token", "llamakv", "llama-server", "llama-server over llamakv"],
        *against_peer(bench, 1, ONE_CLIENT, 5),
        *against_peer(bench, 16, {"Sixteen clients": {}}, 2),
    )
