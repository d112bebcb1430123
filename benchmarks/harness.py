"""What the benchmarks share: models, documents, interleaved timing and reports."""

import argparse
import os
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from llama_cpp import Llama

import llamakv

THREADS = os.cpu_count()
# Long enough for the last side's threads to stop spinning.
_PAUSE_SECONDS = 0.05
_SUBJECTS = [
    "harbour",
    "orchard",
    "library",
    "foundry",
    "observatory",
    "bakery",
    "museum",
    "railway",
    "vineyard",
    "workshop",
]
_VERBS = ["ordered", "repaired", "counted", "shipped", "inspected", "painted", "stored", "sold", "borrowed", "measured"]
_THINGS = ["crates", "lanterns", "ledgers", "barrels", "engines", "maps", "ropes", "clocks", "tiles", "baskets"]
_OPENERS = [
    "Why",
    "When",
    "Where",
    "How",
    "Who",
    "Which",
    "Whose",
    "Did",
    "Does",
    "Was",
    "Were",
    "Is",
    "Are",
    "Can",
    "Could",
    "Should",
    "Would",
    "Will",
    "Has",
    "Had",
]


def parser(description, *, peer=False, rounds=15):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("model", type=Path, help="SmolLM2-135M-Instruct in Q8_0, for the published figures")
    if peer:
        arguments.add_argument("--peer", type=Path, help="llama-server, built from llama-cpp-python's source")
    arguments.add_argument("--flash-attn", choices=["on", "off"], default="on")
    arguments.add_argument("--gpu-layers", type=int, default=0)
    arguments.add_argument("--rounds", type=int, default=rounds)
    arguments.add_argument("--only", nargs="+", metavar="PART", help="run only these parts")
    return arguments


class Bench:
    def __init__(self, options):
        self.options = options
        self.flash_attn = options.flash_attn == "on"

    def run(self, *parts):
        for part in parts:
            if not self.options.only or part.__name__ in self.options.only:
                print(f"\n{part.__name__}, flash attention {self.options.flash_attn}: {part.__doc__}", flush=True)
                with tempfile.TemporaryDirectory(prefix="llamakv-bench-") as self.folder:
                    self.folder = Path(self.folder)
                    part(self)

    def plain(self, model=None, **settings):
        defaults = {"n_ctx": 4096, "n_threads": THREADS, "n_threads_batch": THREADS, "flash_attn": self.flash_attn}
        defaults |= {"n_gpu_layers": self.options.gpu_layers, "verbose": False}
        return Llama(str(model or self.options.model), **defaults | settings)

    def on_disk(self, model=None, cache="cache", **settings):
        """A wrapped model with no RAM tier, so that every hit comes from files."""
        return llamakv.wrap(self.plain(model, **settings), self.folder / cache, ram_bytes=0)

    def interleave(self, sides, rounds=None, *, warm_up=1):
        """Each side takes the round's number and returns seconds. The order is shuffled anew in each round."""
        seconds, rng = {name: [] for name in sides}, random.Random(0)
        for number in range((rounds or self.options.rounds) + warm_up):
            for name in rng.sample(list(sides), len(sides)):
                time.sleep(_PAUSE_SECONDS)
                seconds[name].append(sides[name](number))
        seconds = {name: times[warm_up:] for name, times in seconds.items()}
        for name, times in seconds.items():
            median, low, high = (1000 * value for value in _spread(times))
            print(f"  {name:<44} {median:10.2f} ms  ({low:.2f} to {high:.2f})")
        return seconds

    def ratio(self, seconds, above, below):
        """The median of the rounds' own ratios, which cancels slow drift of the machine."""
        ratios = [first / second for first, second in zip(seconds[above], seconds[below], strict=True)]
        self.figure(f"{above} / {below}", *_spread(ratios))

    def figure(self, name, value, low=None, high=None):
        print(f"  = {name}: {value:.3f}" + ("" if low is None else f"  ({low:.3f} to {high:.3f})"), flush=True)


def _spread(values):
    """The median and the quartiles."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    return median, low, high


class Stopwatch:
    seconds = 0.0


@contextmanager
def stopwatch():
    watch, started = Stopwatch(), time.perf_counter()
    yield watch
    watch.seconds = time.perf_counter() - started


def timed(action, *arguments, **keywords):
    with stopwatch() as watch:
        action(*arguments, **keywords)
    return watch.seconds


def sentence(rng):
    return f"The {rng.choice(_SUBJECTS)} {rng.choice(_VERBS)} {rng.randint(2, 99)} {rng.choice(_THINGS)}."


def document(llm, seed, tokens):
    rng = random.Random(seed)
    text = f"{seed} is the number of this report. " + " ".join(sentence(rng) for _ in range(tokens // 5))
    return llm.detokenize(llm.tokenize(text.encode())[: tokens - 1]).decode().rstrip(" .") + "\n"


def question(number):
    """About 17 tokens. Sixty in a row differ from their first token on."""
    rng, openers = random.Random(f"question {number}"), _OPENERS + _SUBJECTS + _VERBS + _THINGS + list("0123456789")
    opener = openers[number % len(openers)]
    return f"{opener} the {rng.choice(_SUBJECTS)} need more {rng.choice(_THINGS)}, going by the report above?\nAnswer:"


def bytes_in(directory):
    return sum(path.stat().st_blocks * 512 for path in [directory, *directory.rglob("*")])


def require(condition, message):
    if not condition:
        raise SystemExit(f"the benchmark did not measure what it claims: {message}")
