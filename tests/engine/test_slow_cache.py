"""A request that waits for the disk or for the weights' hash stalls no other stream.

Each test blocks the slow thing, and counts the tokens that a stream gets meanwhile.
"""

import threading
from dataclasses import replace

import pytest

from llamakv.cache import fingerprint
from llamakv.cache.store import disk
from llamakv.cache.store.transaction import Transaction
from llamakv.engine.scheduler import Scheduler
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.prepare import prepare
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests.client.test_engine import Stepper
from tests.helpers.support import LogitSpy, cached, fresh_logits, gap, plain, random_tokens, tolerance

PROMPT = random_tokens(0, 700)
SMALL_WINDOW = {"swa_full": False, "n_ubatch": 64}


class Gate:
    """Holds up whoever calls a function, until it is opened. The thread that steps the scheduler must not call it."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self._is_open = monkeypatch, threading.Event()
        self.open, self.calls = self._is_open.set, []

    def block(self, owner, name):
        real = getattr(owner, name)

        def blocked(*arguments):
            self.calls.append((name, threading.current_thread()))
            assert self._is_open.is_set() or threading.current_thread() is not threading.main_thread()
            self._is_open.wait(20)
            return real(*arguments)

        self._monkeypatch.setattr(owner, name, blocked)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.open()


def streaming(llm):
    """Return an engine, and a stream in it that has had its first token."""
    engine = Stepper(llm)
    engine.scheduler.close()
    engine.scheduler = Scheduler(model_of(llm), 4, step_seconds=0.5)
    stream = engine.add(prompt="Go on", max_tokens=60)
    engine.step()
    return engine, stream


def tokens_during(steps, engine, stream):
    before = len(engine.text(stream))
    engine.step(steps)
    return len(engine.text(stream)) - before


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35", "mamba"])
def test_a_stream_goes_on_while_files_are_read(models, decoded, gate, family):
    llm, spy = cached(models[family], SMALL_WINDOW, ram_bytes=0), LogitSpy()
    llm.kv.warm(PROMPT)
    llm.kv.flush()
    engine, stream = streaming(llm)
    gate.block(disk, "read_header")
    gate.block(disk, "map_file")
    first = engine.add(prompt=[*PROMPT, 65], max_tokens=1, logits_processor=[spy])
    second, cancelled = (engine.add(prompt=[*PROMPT, token], max_tokens=1) for token in (66, 67))
    assert tokens_during(20, engine, stream) == 20
    assert (engine.events[first], len(gate.calls)) == ([], 1)
    engine.scheduler.cancel(cancelled)
    gate.open()
    engine.finish()
    assert [engine.ending(each).stats.cached_tokens for each in (first, second)] == [700, 700]
    assert engine.ending(cancelled).finish_reason == "cancelled"
    assert gap(spy.seen[0], fresh_logits(plain(models[family]), [*PROMPT, 65])) <= tolerance(family)


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35", "mamba"])
def test_files_are_checked_on_another_thread_than_the_streams(models, decoded, gate, family):
    llm = cached(models[family], SMALL_WINDOW, ram_bytes=0)
    llm.kv.warm(PROMPT)
    llm.kv.flush()
    engine = Stepper(llm)
    engine.add(prompt="Go on", max_tokens=20)
    engine.step()
    gate.block(disk, "map_file")
    gate.open()
    request = engine.add(prompt=[*PROMPT, 65], max_tokens=1)
    engine.step()
    assert engine.ending(request).stats.disk_tokens == 700
    assert {thread.name for _, thread in gate.calls} == {"llamakv-fetcher"}


def test_damage_that_another_thread_finds_is_healed_by_that_request(models, cache_dir):
    llm = cached(models["dense"], ram_bytes=0)
    llm.kv.warm(PROMPT)
    llm.kv.flush()
    for path in cache_dir.glob("*/entries/segment/*"):
        path.write_bytes(path.read_bytes()[:-64] + b"\xff" * 64)
    engine = Stepper(llm)
    engine.add(prompt="Go on", max_tokens=20)
    engine.step()
    request = engine.add(prompt=PROMPT, max_tokens=1)
    engine.finish()
    llm.kv.flush()
    llm.reset()
    assert (engine.ending(request).stats.disk_tokens, llm.kv.warm(PROMPT).disk_tokens) == (0, 700)


def test_a_seeded_group_starts_together_however_slow_the_disk_is(models, gate):
    engine, _ = streaming(cached(models["dense"], ram_bytes=0))
    engine.finish()
    engine.llm.kv.warm(PROMPT)
    engine.llm.kv.flush()
    gate.block(disk, "read_header")
    gate.open()
    body = parse_body({"prompt": [[*PROMPT, 65], [*PROMPT[:300], 66]], "max_tokens": 2, "seed": 1})
    requests = prepare(model_of(engine.llm), body, TemplateSettings()).requests
    for request in requests:
        engine.events[request] = []
        engine.scheduler.add(request)
    engine.step()
    assert [len(engine.text(each)) for each in requests] == [1, 1]
    assert {thread for _, thread in gate.calls} == {threading.main_thread()}


@pytest.mark.parametrize("family", ["dense", "swa"])
@pytest.mark.parametrize("results", [False, True])
def test_a_stream_goes_on_while_the_weights_are_hashed(models, decoded, gate, monkeypatch, family, results):
    monkeypatch.setattr(fingerprint, "_BACKGROUND_FROM_BYTES", 0)
    gate.block(fingerprint, "fingerprint_model")
    llm = cached(models[family], SMALL_WINDOW)
    engine, stream = streaming(llm)
    model_of(llm).reconfigure(replace(model_of(llm).settings, results=results))
    request = engine.add(prompt=PROMPT, max_tokens=1)
    cancelled = engine.add(prompt="Another stream", max_tokens=100)
    assert tokens_during(20, engine, stream) == 20
    engine.scheduler.cancel(cancelled)
    assert tokens_during(20, engine, stream) == 20
    gate.open()
    engine.finish()
    assert [engine.ending(each).finish_reason for each in (request, cancelled)] == ["length", "cancelled"]
    assert llm.kv.explain([*PROMPT, 65]).cached_tokens == 700


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_full_write_queue_holds_up_a_prefill_and_no_stream(models, decoded, gate, monkeypatch, is_stuck):
    llm = cached(models["dense"], {"n_ubatch": 64}, ram_bytes=0)
    block_bytes = 256 * model_of(llm).measure_state().bytes_per_token
    engine, stream = streaming(llm)
    llm.kv.flush()
    monkeypatch.setattr(disk, "MAX_QUEUED_BYTES", block_bytes)
    monkeypatch.setattr(disk, "_MAX_WAIT_SECONDS", 0 if is_stuck else 1000)
    gate.block(Transaction, "_write")
    request = engine.add(prompt=PROMPT, max_tokens=1)
    assert tokens_during(40, engine, stream) == 40
    # A disk that makes no progress is not waited for at all.
    assert (engine.ending(request) is not None) == is_stuck
    gate.open()
    engine.finish()
    llm.kv.flush()
    assert llm.kv.explain([*PROMPT, 65]).disk_tokens == 700
