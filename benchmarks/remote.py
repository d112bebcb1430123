"""The first token on a machine with an empty cache, whose remote has the prompt, over a throttled link."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

import llamakv
from benchmarks.harness import Bench, document, parser, question, require, stopwatch
from tests.helpers.web import serving_folder

DELAY_SECONDS = 0.02


def first_token(bench):
    """a pinned document and a new question, each time on a new Llama with an empty cache, through HTTP on loopback"""
    os.environ["LLAMAKV_REMOTE_SECRET"] = "a made-up secret for the benchmark"
    tokens = bench.options.tokens
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def answer(number, url, *, fetches=False, pins=False):
            with tempfile.TemporaryDirectory() as cache, closing(bench.plain(n_ctx=tokens + 256)) as llm:
                text = document(llm, 0, tokens)
                with stopwatch() as watch:
                    llamakv.wrap(llm, cache, remote=url)(text + question(number), max_tokens=1)
                fetched = llm.kv.last.remote_tokens
                require((fetched > 0.99 * tokens) == fetches, f"{fetched} tokens were fetched")
                if pins:
                    llm.kv.warm(text, pin="document")
                    llamakv.Remote(folder / "plain", cache).push("document")
                    llamakv.Remote(folder / "packed", cache).push("document", pack=True)
            return watch.seconds

        def through(name, bits_per_second, *, fetches=True, is_dead=False):
            def side(number):
                with serving_folder(folder / name, bits_per_second, DELAY_SECONDS) as link:
                    if is_dead:
                        link.is_open.clear()
                    return answer(number, link.url, fetches=fetches)

            return side

        # Computing takes minutes on a large model, so the first side also makes the pin, and the order stays as it is.
        sides = {
            "computing": lambda number: answer(number, "", pins=number == 0),
            "1 Gbit/s": through("plain", 1e9),
            "1 Gbit/s, packed": through("packed", 1e9),
            "100 Mbit/s, packed": through("packed", 1e8),
            "1 Mbit/s": through("plain", 1e6, fetches=False),
            "dead": through("plain", 1e9, fetches=False, is_dead=True),
        }
        times = {name: [] for name in sides}
        for number in range(bench.options.rounds):
            for name, side in sides.items():
                times[name].append(side(number))
                print(f"  {name}: {times[name][-1]:.2f} s", flush=True)
    for name in list(sides)[1:4]:
        bench.ratio(times, "computing", name)
    for name in list(sides)[4:]:
        bench.ratio(times, name, "computing")


if __name__ == "__main__":
    arguments = parser(__doc__, rounds=1)
    arguments.add_argument("--tokens", type=int, default=4000, help="the length of the document")
    Bench(arguments.parse_args()).run(first_token)
