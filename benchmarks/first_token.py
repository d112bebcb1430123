"""The first token of an answer about a stored document, in a new `Llama` or a new server."""

import itertools
import os
import statistics
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from llama_cpp import Llama, LlamaDiskCache

import llamakv
from benchmarks.chart import draw_first_tokens
from benchmarks.harness import Bench, counting_decodes, duration, require, stopwatch, timed
from benchmarks.page import table
from benchmarks.peer import Peer
from benchmarks.texts import document, question
from llamakv.wrapper.llama import runner_of
from tests.helpers.web import serving_folder

NO_CACHE = "No cache"
RESTARTED = "llama-server after a restart"
REMOTE = "llamakv from a remote at 1 Gbit/s"
STOCK = "llama-cpp-python's disk cache"
SLOT = "llama-server, restoring a slot by hand"
DISK = "llamakv from disk"
SIDES = (NO_CACHE, RESTARTED, REMOTE, STOCK, SLOT, DISK)
PACKED_LINKS = {"1 Gbit/s": 1e9, "100 Mbit/s": 1e8}
ROUNDS = 3
DELAY_SECONDS = 0.02
# A prompt that lacks fewer tokens than this does not ask a remote.
_BLOCK_TOKENS = 256
_QUESTION_ROOM = 64
# The default capacity of llama-cpp-python's cache is too near to the size of the longest document's state.
_STOCK_BYTES = 2**34


def await_first_token(llm: Llama, prompt: str) -> None:
    """Stream, so that llama-cpp-python's cache is not charged for the state that it saves after a reply."""
    with closing(llm(prompt, max_tokens=1, temperature=0, stream=True)) as chunks:
        next(chunks)


class StoredDocument:
    """One document, with a method for each side. The two sides that prefill also store it for the others."""

    def __init__(self, bench: Bench, length: int) -> None:
        self._bench, self._length = bench, length
        with closing(bench.plain(n_ctx=_QUESTION_ROOM)) as llm:
            self._text = document(llm, 0, length)
        self._numbers = itertools.count()
        self._pin = f"document-{length}"
        self._cache = bench.folder / f"llamakv {length}"

    def _new_prompt(self) -> str:
        return self._text + question(next(self._numbers))

    def _new_llama(self) -> closing[Llama]:
        return closing(self._bench.plain(n_ctx=self._length + _QUESTION_ROOM))

    def _new_server(self) -> Peer:
        flags = ("--slot-save-path", self._bench.folder)
        return Peer(self._bench, "1", *flags, context_tokens=self._length + _QUESTION_ROOM)

    def _stock_cache(self) -> LlamaDiskCache:
        return LlamaDiskCache(str(self._bench.folder / f"stock {self._length}"), _STOCK_BYTES)

    def without_cache(self, record: Callable[[float], None]) -> None:
        with self._new_llama() as llm:
            record(timed(await_first_token, llm, self._new_prompt()))
            state = llm.save_state()
            self._stock_cache()[state.input_ids[: state.n_tokens].tolist()] = state
            # llamakv stores no KV that it did not see computed. Vouching for this state spares a third prefill.
            runner = runner_of(llamakv.wrap(llm, self._cache, ram_bytes=0))
            runner.probe_once()
            llm.load_state(state)
            runner.live.adopt("ours")
            # Pinning empties the context, so the document is stored first.
            for pin in (None, self._pin):
                stats = llm.kv.warm(self._text, pin=pin)
                llm.kv.flush()
                print(f"  storing reused {stats.cached_tokens} of {stats.prompt_tokens} tokens", flush=True)

    def restarted_server(self, record: Callable[[float], None]) -> None:
        with self._new_server() as server:
            record(timed(server.complete, self._new_prompt(), 1))
            server.slot("save", self._length)

    def push(self, *, pack: bool) -> int:
        """Put the document on a remote, and return the bytes that it takes there."""
        remote = self._remote(pack)
        llamakv.Remote(remote, self._cache).push(self._pin, pack=pack, model=self._bench.model)
        return sum(path.stat().st_size for path in remote.rglob("*") if path.is_file())

    def _remote(self, is_packed: bool) -> Path:
        return self._bench.folder / f"remote {self._length} {'packed' if is_packed else 'whole'}"

    def from_slot(self) -> float:
        with self._new_server() as server, stopwatch() as watch:
            server.slot("restore", self._length)
            server.ask_cached(self._new_prompt())
        return watch.seconds

    def from_stock_cache(self) -> float:
        with self._new_llama() as llm, counting_decodes() as decoded, stopwatch() as watch:
            llm.set_cache(self._stock_cache())
            await_first_token(llm, self._new_prompt())
        require(0 < decoded.take() < _QUESTION_ROOM, "llama-cpp-python's cache missed")
        return watch.seconds

    def from_disk(self) -> float:
        with self._new_llama() as llm:
            with stopwatch() as watch:
                await_first_token(llamakv.wrap(llm, self._cache), self._new_prompt())
            require(llm.kv.last.disk_tokens > self._length - 8, "llamakv did not restore from disk")
        return watch.seconds

    def from_remote(self, bits_per_second: float = 1e9, *, is_packed: bool = False) -> float:
        with (
            serving_folder(self._remote(is_packed), bits_per_second, DELAY_SECONDS) as link,
            tempfile.TemporaryDirectory(dir=self._bench.folder) as cache,
            self._new_llama() as llm,
        ):
            with stopwatch() as watch:
                await_first_token(llamakv.wrap(llm, cache, remote=link.url), self._new_prompt())
            print(f"  {llm.kv.last.remote_tokens} tokens were fetched", flush=True)
        # A fetch that is given up for its speed is a loss to show, and no fault of the benchmark.
        require(link.asked or self._length < _BLOCK_TOKENS, "the remote was not asked")
        return watch.seconds


class Results:
    """The seconds of each side at each length. The run is long, so a failure costs only its own point."""

    def __init__(self) -> None:
        self.seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
        self.failed: set[tuple[str, int]] = set()

    @contextmanager
    def point(self, side: str, length: int) -> Iterator[Callable[[float], None]]:
        def record(seconds: float) -> None:
            print(f"  {side}, {length} tokens: {seconds:.2f} s", flush=True)
            self.seconds[side, length].append(seconds)

        try:
            yield record
        except Exception:
            traceback.print_exc()
            self.failed.add((side, length))

    def cell(self, side: str, length: int) -> str:
        seconds = self.seconds[side, length]
        return duration(seconds) if seconds else "failed"

    def gain(self, side: str, length: int) -> str:
        """Return how many times as soon as without a cache the side had its first token."""
        above, below = self.seconds[NO_CACHE, length], self.seconds[side, length]
        return f"{above[0] / statistics.median(below):.1f}x" if above and below else "failed"

    def medians(self, side: str, lengths: tuple[int, ...]) -> dict[int, float]:
        return {length: statistics.median(times) for length in lengths if (times := self.seconds[side, length])}


def measure_length(bench: Bench, results: Results, length: int) -> StoredDocument:
    stored = StoredDocument(bench, length)
    with results.point(NO_CACHE, length) as record:
        stored.without_cache(record)
    os.sync()
    with results.point(RESTARTED, length) as record:
        stored.restarted_server(record)
    with results.point(REMOTE, length):
        stored.push(pack=False)
    hits = [(DISK, stored.from_disk), (SLOT, stored.from_slot), (STOCK, stored.from_stock_cache)]
    for number in range(bench.size(ROUNDS, 1)):
        # The link sets most of a remote's time, so that side runs once.
        for side, run in hits[number:] + hits[:number] + ([] if number else [(REMOTE, stored.from_remote)]):
            if (side, length) not in results.failed:
                os.sync()  # No side should wait for the writes of another.
                with results.point(side, length) as record:
                    record(run())
    return stored


def measure(bench: Bench) -> Iterator[str]:
    lengths, packed_length = bench.size(((125, 500, 2000, 8000), 2000), ((40, 300), 300))
    results = Results()
    documents = {length: measure_length(bench, results, length) for length in lengths}
    rows = [[side, *(results.cell(side, length) for length in lengths)] for side in SIDES]
    gains = ["No cache over llamakv from disk", *map(partial(results.gain, DISK), lengths)]
    yield table(["Tokens in the document", *(f"{length:,}" for length in lengths)], *rows, gains)
    draw_first_tokens({side: results.medians(side, lengths) for side in SIDES}, bench.options.page.parent)

    stored = documents[packed_length]
    sizes = [f"{stored.push(pack=pack) / 1e6:.0f} MB" for pack in (False, True)]
    rows = [["1 Gbit/s", sizes[0], results.cell(REMOTE, packed_length), results.gain(REMOTE, packed_length)]]
    for link, bits_per_second in PACKED_LINKS.items():
        os.sync()
        with results.point(link, packed_length) as record:
            record(stored.from_remote(bits_per_second, is_packed=True))
        rows.append([f"{link}, packed", sizes[1], results.cell(link, packed_length), results.gain(link, packed_length)])
    yield table([f"{packed_length:,} tokens from a remote", "Size", "First token", "No cache over this"], *rows)
    require(not results.failed, f"these points failed: {sorted(results.failed)}")
