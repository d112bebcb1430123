"""Replay a Mooncake-format trace through the product's eviction policy, and report the block hit rate."""

import argparse
import gzip
import json
from collections import OrderedDict
from itertools import takewhile
from pathlib import Path

from llamakv.cache.store.entry import KindRules, Record, make_key
from llamakv.cache.store.eviction import Evictor
from llamakv.cache.store.usage import UsageIndex

# The accounts' clock counts bytes, so a block has the size of a real segment.
BLOCK_BYTES = 2**23


def read_trace(path):
    data = path.read_bytes()
    lines = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).splitlines()
    return [json.loads(line)["hash_ids"] for line in lines if line.strip()]


def replay(trace, capacity):
    """The calls that a tier makes: touch the matched chain, then make room for each new block and add it."""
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


def replay_lru(trace, capacity):
    cached, hits = OrderedDict(), 0
    for blocks in trace:
        hits += sum(1 for _ in takewhile(cached.__contains__, blocks))
        for block in reversed(blocks):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > capacity:
            cached.popitem(last=False)
    return hits / max(1, sum(map(len, trace)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="JSON lines with `hash_ids`, plain or gzipped")
    parser.add_argument("--blocks", type=int, required=True, help="capacity in blocks")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    trace = read_trace(arguments.trace)
    ours, lru = replay(trace, arguments.blocks), replay_lru(trace, arguments.blocks)
    report = {"hit_rate": ours, "lru_hit_rate": lru}
    print(json.dumps(report) if arguments.json else f"hit rate {ours:.4f}, LRU {lru:.4f}")


if __name__ == "__main__":
    main()
