"""Replays a trace in Mooncake's format through the eviction policy, and reports the share of blocks that hit."""

import gzip
import json
import multiprocessing
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice, takewhile

from benchmarks.harness import Bench
from benchmarks.page import table
from llamakv.cache.store.entry import KindRules, Record, make_key
from llamakv.cache.store.eviction import Evictor
from llamakv.cache.store.usage import UsageIndex

# The accounts' clock counts bytes, so a block has the size of a real segment.
BLOCK_BYTES = 2**23


def replay(trace: list[list[int]], capacity: int) -> float:
    """Make the calls of a tier: touch the matched chain, then make room for each new block and add it."""
    accounts, evictor, hits = UsageIndex({}), Evictor(), 0
    for blocks in trace:
        keys = [make_key("segment", str(block).encode()) for block in blocks]
        matched = list(takewhile(accounts.rows.__contains__, keys))
        hits += len(matched)
        accounts.touch(matched, reused=True)
        for position in range(len(matched), len(keys)):
            if keys[position] in accounts.rows:
                continue
            record = Record(keys[position], keys[position - 1] if position else "")
            victims = evictor.make_room(accounts, record, BLOCK_BYTES, capacity * BLOCK_BYTES, KindRules())
            if victims is None:
                break
            for key in victims:
                accounts.remove(key)
            accounts.add(record, BLOCK_BYTES)
    return hits / max(1, sum(map(len, trace)))


def replay_lru(trace: list[list[int]], capacity: int) -> float:
    cached, hits = OrderedDict(), 0
    for blocks in trace:
        hits += sum(1 for _ in takewhile(cached.__contains__, blocks))
        for block in reversed(blocks):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > capacity:
            cached.popitem(last=False)
    return hits / max(1, sum(map(len, trace)))


def measure(bench: Bench) -> Iterator[str]:
    with gzip.open(bench.options.trace) as file:
        trace = [json.loads(line)["hash_ids"] for line in islice(file, bench.size(2000, 20))]
    capacities = bench.size((2000, 5000, 10_000, 30_000), (100,))
    # Nothing here is timed, so the replays may share the machine.
    with ProcessPoolExecutor(min(len(capacities), bench.options.threads), multiprocessing.get_context("spawn")) as pool:
        rates = zip(capacities, pool.map(partial(replay, trace), capacities), strict=True)
        rows = [[f"{capacity:,}", f"{rate:.1%}", f"{replay_lru(trace, capacity):.1%}"] for capacity, rate in rates]
    yield table(["Capacity in blocks", "llamakv", "LRU"], *rows)
