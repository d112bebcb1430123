"""What the parts share: loading models, interleaved timing, and the wording of figures."""

import random
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import llama_cpp
from llama_cpp import Llama

import llamakv
from tests.helpers.support import DecodeCounter

_Size = TypeVar("_Size")
Side = Callable[[int], float]
"""One of the things that are compared. It takes the round's number, and returns the seconds that it measured."""

# Long enough for the last side's threads to stop spinning.
_PAUSE_SECONDS = 0.05


@dataclass
class Bench:
    """What a part is given: the options of the run, an empty folder, and the model that it loads by default."""

    options: Namespace
    folder: Path
    model: Path | None

    def size(self, full: _Size, quick: _Size) -> _Size:
        return quick if self.options.quick else full

    def plain(self, model: Path | None = None, **settings: Any) -> Llama:
        threads = self.options.threads
        defaults = {"n_ctx": 4096, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
        defaults |= {"n_gpu_layers": self.options.gpu_layers, "verbose": False}
        return Llama(str(model or self.model), **defaults | settings)

    def on_disk(self, model: Path | None = None, cache: str = "cache", **settings: Any) -> Llama:
        """Return a wrapped model with no RAM tier, so that every hit comes from files."""
        return llamakv.wrap(self.plain(model, **settings), self.folder / cache, ram_bytes=0)

    def interleave(self, sides: Mapping[str, Side], rounds: int, *, first: int = 0) -> dict[str, list[float]]:
        """Run the sides in a new order in each round, and return the seconds of each. Rounds count from `first`."""
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for number in range(first, first + self.size(rounds, min(rounds, 1))):
            for name in random.Random(number).sample(list(sides), len(sides)):
                time.sleep(_PAUSE_SECONDS)
                seconds[name].append(sides[name](number))
        for name, times in seconds.items():
            print(f"  {name}: {' '.join(f'{each:.4g}' for each in times)}", flush=True)
        return seconds

    def interleave_warm(self, sides: Mapping[str, Side], rounds: int, *, first: int = 0) -> dict[str, list[float]]:
        """Interleave the sides after one round that does not count."""
        for side in sides.values():
            side(first)
        return self.interleave(sides, rounds, first=first + 1)

    def against_fastest(
        self, sides: Mapping[str, Side], peers: Mapping[str, Side], rounds: int
    ) -> tuple[dict[str, list[float]], str]:
        """Interleave the sides with all peers once, and then with the fastest. Return the seconds, and its name."""
        tried = self.interleave({**sides, **peers}, 1)
        best = min(peers, key=tried.__getitem__)
        later = self.interleave({**sides, best: peers[best]}, self.size(rounds - 1, 0), first=1)
        return {name: tried[name] + times for name, times in later.items()}, best


def duration(seconds: Sequence[float]) -> str:
    """Return the median time, to three digits."""
    median = statistics.median(seconds)
    if median < 0.9995:
        return f"{1000 * median:.3g} ms"
    return f"{median:.3g} s" if median < 100 else f"{median:.0f} s"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Return the median of the rounds' own ratios, which cancels slow drift of the machine, and their spread."""
    ratios = [first / second for first, second in zip(above, below, strict=True)]
    text = f"{statistics.median(ratios):.2f}x"
    if len(ratios) == 1:
        return text
    low, *_, high = sorted(ratios) if len(ratios) < 5 else statistics.quantiles(ratios, method="inclusive")
    return f"{text} ({low:.2f} to {high:.2f})"


class Stopwatch:
    seconds = 0.0


@contextmanager
def stopwatch() -> Iterator[Stopwatch]:
    watch, started = Stopwatch(), time.perf_counter()
    yield watch
    watch.seconds = time.perf_counter() - started


def timed(action: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    with stopwatch() as watch:
        action(*arguments, **keywords)
    return watch.seconds


@contextmanager
def counting_decodes() -> Iterator[DecodeCounter]:
    """Count the tokens that reach `llama_decode`."""
    with mock.patch.object(llama_cpp.llama_cpp, "llama_decode", DecodeCounter(llama_cpp.llama_cpp.llama_decode)) as spy:
        yield spy


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(f"the benchmark did not measure what it claims: {message}")
