"""`llamakv serve` against llama-server, through the same route and the same clients."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Bench, stopwatch
from benchmarks.page import table
from benchmarks.peer import Peer, Server, against_best_setting, our_server
from benchmarks.texts import document, shuffled_questions, unshared_prompts

CLIENTS = 8


def against_peer(bench: Bench, prompts: list[str], settings: tuple[str, ...]) -> list[str]:
    """Every run has a new server with an empty cache. Starting it is not timed."""

    def run(server: Server) -> float:
        with server, ThreadPoolExecutor(CLIENTS) as clients, stopwatch() as watch:
            list(clients.map(lambda prompt: server.stream(prompt, bench.size(32, 2)), prompts))
        return watch.seconds

    return against_best_setting(
        bench, lambda number: run(our_server(bench)), lambda setting, number: run(Peer(bench, setting)), *settings
    )


def measure(bench: Bench) -> Iterator[str]:
    llm, count = bench.plain(), bench.size(24, 3)
    questions = shuffled_questions([document(llm, seed, bench.size(1000, 20)) for seed in range(2)], count)
    unshared = unshared_prompts(llm, count, bench.size(60, 10))
    yield table(
        ["Requests", "llamakv", "llama-server", "llama-server over llamakv"],
        ["Shuffled questions about two 1,000-token documents", *against_peer(bench, questions, ("1", "4 -kvu"))],
        ["Prompts of about 75 tokens that share nothing", *against_peer(bench, unshared, ("4 -kvu", "8"))],
    )
