"""Processes that the system kills during a push, a pull or a fetch."""

import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

import llamakv
from tests.helpers.support import cached
from tests.helpers.web import serving_folder
from tests.remote.support import DOCUMENT, ask_elsewhere, objects_in, pushed

PUSH = """
import os, resource, signal, sys, llamakv

def progress(done, total):
    if done and sys.argv[2] == "SIGKILL":
        os.kill(os.getpid(), signal.SIGKILL)
    elif done:  # The system ends the process in the middle of the next block's file.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

llamakv.Remote(sys.argv[1]).push("handbook", progress=progress)
"""
PULL = "import sys, llamakv; llamakv.Remote(sys.argv[1], sys.argv[2]).pull('handbook')"
FETCH = """
import sys
from llamakv.cache.remote import fetch
from tests.helpers.support import cached
from tests.remote.support import DOCUMENT

fetch._ALLOWANCE_SECONDS = fetch._UNJUDGED_SECONDS = 60
cached(sys.argv[3], cache_dir=sys.argv[2], remote=sys.argv[1])(DOCUMENT, max_tokens=1)
"""


@pytest.fixture(autouse=True)
def only_if_long(long_mode):
    if not long_mode or sys.platform == "win32":
        pytest.skip("needs --long, and POSIX signals")


def kill_when(is_due, script, *arguments):
    with subprocess.Popen([sys.executable, "-c", script, *arguments]) as process:
        while not is_due() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("cause", ["SIGKILL", "SIGXFSZ"])
def test_a_killed_push_shows_no_pin_and_the_next_goes_on(models, folder, tmp_path, cause):
    with closing(cached(models["dense"])) as llm:
        llm.kv.warm(DOCUMENT, pin="handbook")
    assert subprocess.run([sys.executable, "-c", PUSH, folder, cause]).returncode == -signal.Signals[cause]
    assert (50_000 in [path.stat().st_size for path in objects_in(folder)]) == (cause == "SIGXFSZ")
    remote = llamakv.Remote(folder)
    assert remote.pins() == []
    assert ask_elsewhere(models["dense"], folder, tmp_path / "a").remote_tokens == 256
    assert remote.push("handbook").moved_blocks == 2
    assert ask_elsewhere(models["dense"], folder, tmp_path / "b").remote_tokens == 700


def test_a_killed_fetch_keeps_the_blocks_that_have_arrived(models, folder, tmp_path):
    pushed(models["dense"], folder)
    cache = tmp_path / "a"
    with serving_folder(folder, bits_per_second=2e6) as web:
        kill_when(lambda: any(cache.glob("*/entries/segment/*")), FETCH, web.url, cache, models["dense"])
    stats = ask_elsewhere(models["dense"], folder, cache)
    assert (stats.cached_tokens, 256 <= stats.disk_tokens < 700) == (700, True)


def test_a_killed_pull_leaves_no_pin_and_no_file(models, folder, tmp_path):
    pushed(models["dense"], folder)
    cache = tmp_path / "a"
    with serving_folder(folder, bits_per_second=4e6) as web:
        kill_when(lambda: sum("/pinned/" in path for _, path in web.asked) > 1, PULL, web.url, cache)
    assert llamakv.CacheDirectory(cache).stats().pins == {}
    assert max(path.stat().st_size for path in cache.rglob("*")) < 100_000
    llamakv.Remote(folder, cache).pull("handbook")
    assert ask_elsewhere(models["dense"], "", cache).cached_tokens == 700
