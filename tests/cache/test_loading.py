"""What a restore hands to llama.cpp, and when it leaves the rest to prefill."""

import llama_cpp
import pytest

import llamakv
from llamakv.cache.prefix import restore
from llamakv.cache.store import disk
from llamakv.cache.store.ram import allocate
from llamakv.llamacpp.memory import ContextMemory
from llamakv.model import Model
from llamakv.wrapper.llama import model_of, runner_of
from tests.client.test_engine import Stepper
from tests.helpers.support import LogitSpy, assert_right, cached, fresh_logits, gap, plain, random_tokens, tolerance

PROMPT = random_tokens(0, 900)
# The window's cache has room for every cell here, so that a cell is missing only if the restore left it out.
ROOMY_WINDOW = {"swa_full": False, "n_ubatch": 1024, "n_batch": 1024}
Q8 = {"flash_attn": True, "type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q8_0}


@pytest.fixture
def loaded(monkeypatch):
    """The payloads that llama.cpp is given."""
    payloads, load = [], ContextMemory._load_state
    monkeypatch.setattr(ContextMemory, "_load_state", lambda *given: (payloads.append(given[2]), load(*given))[1])
    return payloads


def stored(path, llama=None):
    """Return a model whose cache has `PROMPT` on disk alone."""
    llm = cached(path, llama, ram_bytes=0)
    llm.kv.warm(PROMPT)
    llm.kv.flush()
    llm.reset()
    return llm


def assert_right_in(engine, reference, prompt, within=0.01):
    spy = LogitSpy()
    request = engine.add(prompt=prompt, max_tokens=1, logits_processor=[spy])
    while not engine.ending(request):
        engine.step()
    assert gap(spy.seen[0], fresh_logits(reference, prompt)) <= within
    return engine.ending(request).stats


@pytest.mark.parametrize("family", ["dense", "qwen35"])
@pytest.mark.parametrize("is_offloaded", [False, True])
def test_only_a_gpu_gets_a_writable_copy_of_a_file(models, monkeypatch, loaded, family, is_offloaded):
    llm = stored(models[family])
    monkeypatch.setattr(Model, "is_offloaded", is_offloaded)
    loaded.clear()
    with llm.kv.private():
        assert_right(llm, plain(models[family]), [*PROMPT, 65], tolerance(family))
        assert_right_in(Stepper(llm), plain(models[family]), [*PROMPT, 65], tolerance(family))
    assert {payload.readonly for payload in loaded} == {not is_offloaded}


def test_a_buffer_is_reused_only_once_no_view_of_it_is_left():
    size = 2**20 + 7
    first = allocate(size)
    first[-3:] = b"old"
    view = first[-3:]
    del first
    second = allocate(size)
    second[-3:] = b"new"
    assert view == b"old"
    del view
    assert allocate(size)[-3:] == b"old"


@pytest.mark.parametrize("llama", [{}, Q8], ids=["f16", "q8_0"])
def test_only_the_last_window_is_loaded_unless_the_context_keeps_all(models, loaded, llama):
    sizes, reference = {}, plain(models["swa"], **llama)
    for swa_full in (False, True):
        llm = stored(models["swa"], llama | {"swa_full": swa_full})
        loaded.clear()
        assert_right(llm, reference, [*PROMPT, 65], within=0.1 if llama else 0.01)
        assert llm.kv.last.disk_tokens == 900
        assert runner_of(llm).live.memory.can_rewind(300) == swa_full
        sizes[swa_full] = sum(map(len, loaded))
    assert sizes[False] < 0.7 * sizes[True]


@pytest.mark.parametrize("kept", [0, 30, 128, 200])
@pytest.mark.parametrize("branch", [100, 500, 790, 880])
@pytest.mark.one_in(2)
def test_a_rewind_or_a_fork_reads_no_cell_that_was_left_out(models, kept, branch):
    llm, reference = stored(models["swa"], ROOMY_WINDOW), plain(models["swa"])
    engine = Stepper(llm)
    with llm.kv.private():
        for prompt in ([*PROMPT[:kept], 1], [*PROMPT, 65], [*PROMPT[:branch], 2]):
            assert_right(llm, reference, prompt)
            assert llm.kv.last.cached_tokens == assert_right_in(engine, reference, prompt).cached_tokens
            assert llm.kv.last.cached_tokens == len(prompt) - 1


def test_a_damaged_block_leaves_the_prefix_before_it_with_its_window(models, monkeypatch):
    llm, read, reads = stored(models["swa"], ROOMY_WINDOW), disk.DiskReader.read, iter(range(1000))
    monkeypatch.setattr(disk.DiskReader, "read", lambda *given: None if next(reads) == 8 else read(*given))
    assert_right(llm, plain(models["swa"]), [*PROMPT, 65])
    assert llm.kv.last.disk_tokens == 8 * 64


class Disk:
    """A disk on which each file takes `seconds` by the restore's clock, which otherwise stands still."""

    def __init__(self, monkeypatch, seconds):
        self.seconds, self._now, read = seconds, 0.0, disk.DiskReader.read

        def slowly(*arguments):
            self._now += self.seconds
            return read(*arguments)

        monkeypatch.setattr(disk.DiskReader, "read", slowly)
        monkeypatch.setattr(restore, "time", self)
        monkeypatch.setattr(restore, "_JUDGED_FROM_BYTES", 1)

    def perf_counter(self):
        return self._now


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_a_disk_that_is_slower_than_prefill_is_left_and_tried_again(models, monkeypatch, family):
    llm, reference = stored(models[family], {"swa_full": False}), plain(models[family])
    slow = Disk(monkeypatch, seconds=1000)
    with llm.kv.private():
        assert_right(llm, reference, [*PROMPT, 65], tolerance(family))
        assert llm.kv.last.cached_tokens == model_of(llm).family.grid
        slow.seconds = 0
        llm.reset()
        assert_right(llm, reference, [*PROMPT, 65], tolerance(family))
        assert llm.kv.last.cached_tokens == 900


@pytest.mark.parametrize("family", ["dense", "qwen35"])
def test_an_engine_leaves_a_slow_disk_beside_a_stream_too(models, monkeypatch, family):
    engine = Stepper(stored(models[family]))
    engine.add(prompt="Go on", max_tokens=50)
    engine.step()
    Disk(monkeypatch, seconds=1000)
    assert assert_right_in(engine, plain(models[family]), [*PROMPT, 65], tolerance(family)).cached_tokens == 256


@pytest.mark.parametrize("use", ["seed", "seed in an engine", "pin", "exact"])
def test_the_clock_does_not_decide_what_must_repeat(models, monkeypatch, use):
    llm = cached(models["dense"], ram_bytes=0, exact=use == "exact")
    llm.kv.warm(PROMPT)
    llm.kv.flush()
    llm.reset()
    Disk(monkeypatch, seconds=1000)
    if use == "seed in an engine":
        with llamakv.Engine(llm) as engine:
            usage = engine.create(prompt=[*PROMPT, 65], max_tokens=1, seed=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 900
        return
    if use == "pin":
        llm.kv.warm(PROMPT, pin="kept")
    else:
        llm([*PROMPT, 65], max_tokens=1, seed=1 if use == "seed" else None)
    assert llm.kv.last.cached_tokens == 900


def test_prefill_is_taken_to_slow_down_beyond_the_positions_that_were_measured():
    speed = restore.PrefillSpeed()
    assert speed.most_seconds_per_token(100) == float("inf")
    speed.record(0, 1000, seconds=2)
    assert [speed.most_seconds_per_token(position) for position in (100, 5000)] == pytest.approx([0.002, 0.02])
