"""Many processes on one directory."""

import contextlib
import ctypes
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import pytest

import llamakv
from llamakv.cache.store.disk import MAX_QUEUED_BYTES
from tests import tiny
from tests.helpers import stress_writer
from tests.helpers.support import assert_right, cached, disk_use, first_logits, plain, random_tokens


class Progress(ctypes.Structure):
    _fields_ = (("calls", ctypes.c_long), ("disk_tokens", ctypes.c_long))


def use_at_one_moment(directory):
    """Writers are stopped meanwhile, or a file could be counted along with the one that replaced it."""
    children = multiprocessing.active_children()
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid, signal.SIGSTOP)
    try:
        # A writer stops only once its system call returns, so read until two readings agree.
        readings = [None]
        while True:
            time.sleep(0.005)
            with contextlib.suppress(FileNotFoundError):
                readings.append(disk_use(directory) if directory.exists() else 0)
                if readings[-1] == readings[-2]:
                    return readings[-1]
    finally:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGCONT)


def test_four_writers_killed_at_random(models, cache_dir, long_mode):
    cap, rng, context = 2_000_000, random.Random(0), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.helpers.stress_writer", "llamakv.wrapper.llama"])
    paths = [models["dense"], models["dense"], models["lfm2"], models["swa"]]
    expected = {path: stress_writer.expected_logits(path) for path in set(paths)}
    progress = [context.RawValue(Progress) for _ in paths]

    def start(slot):
        arguments = (paths[slot], expected[paths[slot]], cache_dir, cap, rng.random(), progress[slot])
        writer = context.Process(target=stress_writer.write_until_killed, args=arguments, daemon=True)
        writer.start()
        return writer

    writers, peak, interrupted = [start(slot) for slot in range(4)], 0, 0
    try:
        for _ in range(200 if long_mode else 12):
            slot = rng.randrange(4)
            wanted = progress[slot].calls + rng.randint(1, 4)
            while progress[slot].calls < wanted and writers[slot].is_alive():
                time.sleep(0.002)
            time.sleep(rng.random() * 0.01)
            writers[slot].kill()
            writers[slot].join()
            assert writers[slot].exitcode == -signal.SIGKILL
            interrupted += (cache_dir / "store-v1/unfinished").exists()
            peak = max(peak, use_at_one_moment(cache_dir))
            writers[slot] = start(slot)
        assert all(writer.is_alive() for writer in writers)
    finally:
        for writer in writers:
            writer.kill()
            writer.join()
    served = sum(each.disk_tokens for each in progress)
    print(f"peak {peak / cap:.3f} of the cap, {sum(p.calls for p in progress)} calls, {served} tokens from disk")
    print(f"a write was under way at {interrupted} kills")
    assert 0.8 * cap < peak <= 1.1 * cap
    assert served > 0
    assert llamakv.CacheDirectory().verify().problems == []


@pytest.mark.parametrize(
    "dies_in", ["os.replace", "llamakv.cache.store.usage.UsageIndex.add", "llamakv.cache.store.usage.UsageIndex.remove"]
)
def test_a_kill_at_each_step_of_a_write_is_swept_up(models, cache_dir, caplog, dies_in):
    llm = cached(models["dense"], disk_bytes="600kB")
    first_logits(llm, random_tokens(0, 900))
    llm.close()
    script = f"""
import os, signal, llamakv.cache.store.usage
from tests.helpers.support import *
llm = cached({str(models["dense"])!r}, ram_bytes=0)
real, die = {dies_in}, lambda: os.kill(os.getpid(), signal.SIGKILL)
{dies_in} = lambda *a, **k: real(*a, **k) if type(a[0]).__name__ == "UsageIndex" else die()
first_logits(llm, random_tokens(1, 900))
llm.close()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert (cache_dir / "store-v1/unfinished").exists()
    assert llamakv.CacheDirectory().verify().problems == []
    assert not list(cache_dir.rglob("*.tmp"))
    assert not caplog.records


def answer_in_worker(llm, inherited, new):
    assert_right(llm, plain(llm.model_path), inherited)
    assert llm.kv.last.cached_tokens == len(inherited) - 1
    first_logits(llm, new)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_workers_read_the_parents_entries_and_leave_their_own(models, method):
    llm, inherited = cached(models["dense"]), random_tokens(0, 600)
    first_logits(llm, inherited)
    llm.kv.flush()
    workers = []
    for seed in (1, 2):
        first_logits(llm, random_tokens(10 + seed, 600))  # The parent is still writing this when it forks.
        arguments = (llm, inherited, random_tokens(seed, 600))
        workers.append(multiprocessing.get_context(method).Process(target=answer_in_worker, args=arguments))
        workers[-1].start()
    for seed, worker in enumerate(workers, 1):
        worker.join(60)
        assert worker.exitcode == 0
        assert_right(llm, plain(models["dense"]), random_tokens(seed, 600))
        assert llm.kv.last.disk_tokens == 599
    assert llm.kv.verify().problems == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("disk_bytes", [0, "100MB"])
def test_private_memory_stays_near_the_ram_budget(tmp_path, long_mode, disk_bytes):
    path = tiny.write_dense(
        tmp_path / "wide.gguf", layers=4, heads=8, kv_heads=8, head_size=128, width=32, feed_forward=32
    )
    budget = 400_000_000 if long_mode else 40_000_000
    script = f"""
import re
from tests.helpers.support import *
def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])
llm = cached({str(path)!r}, {{"flash_attn": True}}, ram_bytes={budget}, disk_bytes={disk_bytes!r})
with llm.kv.private():
    first_logits(llm, random_tokens(0, 300))
before, peak, seed, pushed = private_bytes(), 0, 0, 0
while pushed < {10 if long_mode else 3} * {budget}:
    seed += 1
    first_logits(llm, random_tokens(seed, 20 + seed * 37 % 260))
    pushed += (llm.kv.last.prompt_tokens - llm.kv.last.cached_tokens) * 4 * 8 * 128 * 2 * 2
    peak = max(peak, private_bytes())
print(peak - before)
"""
    growth = int(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout)
    print(f"private memory grew by {growth / budget:.3f} of the budget")
    assert 0.8 * budget < growth <= 1.2 * budget + (MAX_QUEUED_BYTES if disk_bytes else 0)
