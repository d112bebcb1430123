"""The server's own work in each step, against llama-server's.

The model has one narrow layer under a real vocabulary, so a step takes about as long as a large model's on a GPU.
"""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Bench, parser, question, stopwatch
from benchmarks.serve import ours, stream, theirs
from tests.tiny import shaped

REPLY_TOKENS = 300
# llama-server cannot ban end tokens under a grammar, so this one does that, by never getting to its end.
GRAMMAR = 'root ::= [^"]* "§§§§§§§§"'


def against_peer(bench, clients, **sampling):
    """Both servers sample as they do by default. The text is then random, so drafts gain nothing."""

    def run(server, number):
        prompts = [question(clients * number + client) for client in range(clients)]
        with stopwatch() as watch:
            list(threads.map(lambda prompt: stream(server, prompt, REPLY_TOKENS, sampling=sampling), prompts))
        return watch.seconds / (clients * REPLY_TOKENS)

    vocabulary = bench.options.model
    bench.options.model = shaped.write_one_layer(bench.folder / "model.gguf", vocabulary)
    with (
        ours(bench, clients) as our_server,
        theirs(bench, str(clients)) as peer,
        ThreadPoolExecutor(clients) as threads,
    ):
        sides = {"llamakv": lambda n: run(our_server, n), "llama-server": lambda n: run(peer, n)}
        bench.ratio(bench.interleave(sides), "llama-server", "llamakv")
    bench.options.model = vocabulary


def one_client(bench):
    """the time for each token of one stream"""
    against_peer(bench, 1)


def sixteen_clients(bench):
    """the time for each token of sixteen streams"""
    against_peer(bench, 16)


def penalty(bench):
    """one stream with a repeat penalty"""
    against_peer(bench, 1, repeat_penalty=1.1)


def grammar(bench):
    """one stream under a GBNF grammar that allows nearly every token"""
    against_peer(bench, 1, grammar=GRAMMAR, ignore_eos=False)


if __name__ == "__main__":
    arguments = parser(
        f"{__doc__} Give any GGUF that has the vocabulary, such as llama.cpp's ggml-vocab-qwen35.gguf.",
        peer=True,
        rounds=9,
    )
    options = arguments.parse_args()
    if not options.peer:
        arguments.error("give --peer")
    Bench(options).run(one_client, sixteen_clients, penalty, grammar)
