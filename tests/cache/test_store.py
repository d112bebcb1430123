"""The store and the prefix layer against naive models, with no llama.cpp."""

import contextlib
import os
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import llamakv
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys, matched_length
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.record import Recorder, WriteOrigin
from llamakv.cache.prefix.restore import restore
from llamakv.cache.prefix.tokens import NO_TOKENS, as_tokens, common_length, edge_before, media_tokens
from llamakv.cache.store import disk
from llamakv.cache.store.entry import Entry, KindRules, Record, make_key
from llamakv.cache.store.eviction import Evictor
from llamakv.cache.store.store import Store
from llamakv.cache.store.transaction import Transaction
from llamakv.cache.store.usage import UsageIndex
from llamakv.settings import PromptSource
from tests.helpers.support import disk_use

NO_TEXT = SimpleNamespace(chat_template="", contains=lambda token: False, describe=lambda tokens: "")
IDENTITY = Identity("model", {"weights": "none"})


def key(name):
    return make_key("segment", str(name).encode())


class ListMemory:
    """Its "KV" for a position is a hash of all tokens up to it, so a cell from another prompt cannot pass."""

    family = MemoryFamily("window", 16)
    shares_cells = False

    def __init__(self, tokens=NO_TOKENS):
        self.cells = cells_of(tokens)

    def length(self):
        return len(self.cells)

    def clear(self):
        self.cells = []

    def can_rewind(self, position):
        return True

    def can_export(self, start, end):
        return True

    def cut(self, position):
        del self.cells[position:]

    def exporting(self):
        return contextlib.nullcontext()

    def export_range(self, start, end):
        return as_tokens([start, *self.cells[start:end]]).tobytes()

    def import_range(self, payload, start, end):
        first, *cells = np.frombuffer(payload, np.int64).tolist()
        assert first <= start == len(self.cells)
        self.cells += cells[start - first : end - first]
        return True


def cells_of(tokens):
    return [hash(tuple(tokens[: end + 1].tolist())) for end in range(len(tokens))]


def save(store, tokens):
    IDENTITY.register(store)
    writer = WriteOrigin.beginning_now(store, PromptSource("program"))
    Recorder(ListMemory(tokens), store, IDENTITY, NO_TEXT, writer).save(tokens, tail=True)


def random_prompt(rng, earlier):
    base = rng.choice(earlier) if earlier else NO_TOKENS
    parts = [base[: edge_before(base, rng.randint(0, len(base)))]]
    for _ in range(rng.randint(1, 3)):
        image = rng.randrange(3)
        is_media = rng.random() < 0.15
        parts.append(
            media_tokens(str(image), 3 + 6 * image) if is_media else as_tokens(rng.choices([1, 2], k=rng.randint(1, 9)))
        )
    return np.concatenate(parts)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("tiers", [{"ram_bytes": 0}, {"disk_bytes": 0}])
def test_the_match_is_the_longest_common_prefix_with_anything_saved(tmp_path, seed, tiers):
    rng, store, saved = random.Random(seed), Store(tmp_path, **tiers), []
    for _ in range(250):
        prompt, live = random_prompt(rng, saved), rng.choice([NO_TOKENS, *saved[-2:]])
        memory = ListMemory(live)
        plan = restore(memory, live, store, PrefixKeys(IDENTITY.key, prompt), len(prompt))
        assert plan.length == max((common_length(prompt, other) for other in saved), default=0)
        assert memory.cells == cells_of(prompt[: plan.length])
        save(store, prompt)
        saved.append(prompt)
    store.flush()


@pytest.mark.parametrize("seed", range(3))
def test_under_eviction_a_match_is_shorter_but_never_wrong(tmp_path, seed):
    rng, saved = random.Random(seed), []
    stores = [Store(tmp_path, ram_bytes=20_000, disk_bytes=250_000) for _ in range(2)]
    for _ in range(200):
        store, prompt, memory = rng.choice(stores), random_prompt(rng, saved[-30:]), ListMemory()
        plan = restore(memory, NO_TOKENS, store, PrefixKeys(IDENTITY.key, prompt), len(prompt))
        assert memory.cells == cells_of(prompt[: plan.length])
        save(store, prompt)
        saved.append(prompt)
        assert store.ram.index.bytes_used() <= 20_000
    for store in stores:
        store.flush()
    assert 150_000 < disk_use(tmp_path) <= 250_000


def test_a_writer_that_loses_a_race_branches_off_the_winner(tmp_path):
    prompts = [as_tokens([1, 2, 3, ending, *range(40)]) for ending in (7, 8)]
    winner, loser = Store(tmp_path), Store(tmp_path)
    loser.reads_disk = False  # It looks before the winner has written.
    save(winner, prompts[0])
    winner.flush()
    save(loser, prompts[1])
    loser.flush()
    for prompt in prompts:
        memory = ListMemory()
        restore(memory, NO_TOKENS, Store(tmp_path), PrefixKeys(IDENTITY.key, prompt), len(prompt))
        assert memory.cells == cells_of(prompt)


def test_a_lookup_reads_one_header_for_each_piece(tmp_path, monkeypatch):
    store, prompt = Store(tmp_path, ram_bytes=0), as_tokens(range(64))
    for number in range(100):
        save(store, as_tokens([1000 + number] * 20))
    save(store, prompt)
    store.flush()
    opened, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda path, flags: (opened.append(path), real_open(path, flags))[1])
    assert matched_length(Matcher(store, PrefixKeys(IDENTITY.key, prompt)).match(16)) == 64
    assert len(opened) == 2 * 4


class Tier:
    """A usage index and an evictor, driven as the real tiers drive them."""

    def __init__(self, budget, rules=None):
        self.budget, self.rules, self.index, self.evictor = budget, rules or KindRules(), UsageIndex({}), Evictor()

    def request(self, names, size=1000, pinned=frozenset()):
        keys = [key(name) for name in names]
        hits = [each for each in keys if each in self.index.rows]
        self.index.touch(hits, reused=True)
        for parent, each in list(zip(["", *keys], keys, strict=False))[len(hits) :]:
            victims = self.evictor.make_room(self.index, Record(each, parent), size, self.budget, self.rules, pinned)
            if victims is None:
                break
            for victim in victims:
                self.index.remove(victim)
            self.index.add(Record(each, parent), size, uses=0 if self.rules.plain_lru else 1)
        return len(hits)


@pytest.mark.parametrize("seed", range(5))
def test_eviction_keeps_the_budget_every_prefix_and_every_pin(seed):
    rng, tier, chains = random.Random(seed), Tier(200_000), [[]]
    tier.request(["pin", "pin 2"])
    pinned = {key("pin"), key("pin 2")}
    for step in range(1500):
        base = rng.choice(chains[-200:])
        chains.append(base[: rng.randint(0, len(base))] + [(step, n) for n in range(rng.randint(0, 4))])
        tier.request(chains[-1], rng.randint(100, 3000), pinned)
        rows = tier.index.rows
        assert tier.index.bytes_used() == sum(usage.size for usage in rows.values()) <= 200_000
        assert all(usage.parent in rows for usage in rows.values() if usage.parent)
        assert pinned <= rows.keys()
    assert tier.index.bytes_used() > 195_000


@pytest.mark.parametrize("seed", range(3))
def test_plain_lru_evicts_exactly_as_a_list_does(seed):
    rng, tier, naive = random.Random(seed), Tier(60_000, KindRules(plain_lru=True, max_entries=50)), []
    for _ in range(2000):
        name = int(rng.expovariate(1 / 60))
        tier.request([name])
        naive = [*(other for other in naive if other != name), name][-50:]
        assert tier.index.rows.keys() == set(map(key, naive))


def test_a_one_off_scan_leaves_a_hot_prompt_alone():
    tier, hot = Tier(100_000), [("system", n) for n in range(20)]
    for question in range(5):
        tier.request([*hot, question])
    for document in range(400):
        tier.request([(document, n) for n in range(10)])
    tier.request([("larger than the budget", n) for n in range(300)])
    assert tier.request(hot) == 20


@pytest.mark.parametrize("uses", [2, 4])
def test_traffic_that_suits_lru_is_served_nearly_as_well(uses):
    """Each item is used a few times in quick succession and never again, so past uses only mislead."""
    rng = random.Random(0)
    events = sorted((item + rng.uniform(0, 220) * bool(use), item) for item in range(8000) for use in range(uses))
    ours, lru = (
        sum(tier.request([item]) for _, item in events)
        for tier in (Tier(300_000), Tier(300_000, KindRules(plain_lru=True)))
    )
    print(f"{ours / lru:.3f} of LRU's hits")
    assert ours >= 0.95 * lru


def test_an_entry_larger_than_the_budget_is_skipped_and_evicts_nothing(tmp_path):
    store = Store(tmp_path, ram_bytes=500_000, disk_bytes=500_000)
    store.put(Entry(Record(key("small")), b"x" * 1000))
    store.put(Entry(Record(key("huge")), b"x" * 600_000))
    store.flush()
    assert [found.tier for found in store.find(key("small"))] == ["ram", "disk"]
    assert store.first(key("huge")) is None


def test_writes_are_off_the_callers_path_and_the_queue_is_bounded(tmp_path, monkeypatch):
    disk_is_free, write = threading.Event(), Transaction._write
    monkeypatch.setattr(Transaction, "_write", lambda *arguments: (disk_is_free.wait(30), write(*arguments)))
    monkeypatch.setattr(disk, "MAX_QUEUED_BYTES", 350_000)
    monkeypatch.setattr(disk, "_MAX_WAIT_SECONDS", 0.01)
    store = Store(tmp_path, ram_bytes=0)
    accepted = [store.put(Entry(Record(key(n)), bytes([n]) * 100_000)) for n in range(6)]
    assert accepted == [True] * 3 + [False] * 3
    assert store.get(key(2)) == b"\2" * 100_000
    disk_is_free.set()
    store.flush()
    assert Store(tmp_path).stored_keys("segment") == {key(n) for n in range(3)}


def test_the_directory_keeps_its_budget_for_users_who_name_none(tmp_path):
    Store(tmp_path, disk_bytes=400_000).flush()
    store = Store(tmp_path)
    for number in range(20):
        store.put(Entry(Record(key(number)), b"x" * 50_000))
    store.flush()
    assert 300_000 < disk_use(tmp_path) <= 400_000
    Store(tmp_path, disk_bytes=200_000).flush()
    assert disk_use(tmp_path) <= 200_000


@pytest.mark.parametrize("tiers", [{}, {"ram_bytes": 0}, {"disk_bytes": 0}])
def test_a_purge_that_is_noticed_late_refuses_only_the_work_that_began_before_it(tmp_path, tiers):
    store, source = Store(tmp_path, **tiers), PromptSource("program")
    earlier = WriteOrigin.beginning_now(store, source)
    llamakv.CacheDirectory(tmp_path).forget("anything")
    store.put(Entry(Record(key("earlier")), b"x", since=earlier.since))
    store.flush()
    later = WriteOrigin.beginning_now(store, source)
    store.put(Entry(Record(key("later")), b"x", since=later.since))
    assert store.stored_keys("segment") == {key("later")}

    llamakv.CacheDirectory(tmp_path).forget("anything")
    store.put(Entry(Record(key("of no call")), b"x"))
    store.notice_removals()
    assert (store.first(key("earlier")), key("of no call") in store.stored_keys("segment")) == (None, True)
