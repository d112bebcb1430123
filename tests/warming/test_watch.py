"""`warm --watch` and `serve --watch`, as real processes beside real edits."""

import datetime
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import llamakv
from llamakv.cache.manage.recipes import PinRecipe
from llamakv.warming import watch
from tests.chat.test_files import write_folder
from tests.helpers.serving import serving
from tests.helpers.support import random_text
from tests.helpers.traces import holders
from tests.warming.test_pins import QUESTION_TOKENS, in_a_folder, ok, run, uncached  # noqa: F401


def wait_for(log, text, count=1):
    deadline = time.monotonic() + 60
    while log.read_text().count(text) < count:
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)


def save(path, text):
    """Replace the file, as most editors do."""
    Path("draft").write_text(text)
    os.replace("draft", path)


@contextmanager
def watching(*flags):
    log = Path("watch.log")
    with log.open("w") as output:
        command = [sys.executable, "-m", "llamakv", "warm", "--watch", "-t", "1", *map(str, flags)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        wait_for(log, "Watching")
        yield log
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0, log.read_text()
    finally:
        process.kill()
        process.wait()


def test_warm_follows_saved_files_new_pins_and_a_file_that_is_gone_for_a_while(models):
    files, flags = write_folder(Path("notes"), 5, 60), ("-m", models["lfm2"])
    Path("rules.txt").write_text("One.")
    ok("warm", *flags, "-f", "notes", "--pin", "notes")
    with watching() as log:
        wait_for(log, "up to date")
        save(files[1], random_text(9, 60))
        wait_for(log, "computed")
        assert uncached(*flags, "-f", "notes") == QUESTION_TOKENS
        ok("warm", *flags, "--system-file", "rules.txt", "--pin", "rules")
        for count, text in enumerate(["Two.", "Three."], 2):
            save("rules.txt", text)
            wait_for(log, "computed", count)
        Path("rules.txt").unlink()
        wait_for(log, "was left as it is")
        save("rules.txt", "Four.")
        wait_for(log, "computed", 4)
        assert uncached(*flags, "--system", "Four.") == QUESTION_TOKENS
    assert log.read_text().count("was left as it is") == 1


def test_warm_follows_files_that_are_in_no_pin(models):
    files, flags = write_folder(Path("notes"), 2, 60), ("-m", models["dense"], "-f", "notes/*.txt")
    with watching(*flags) as log:
        wait_for(log, "already stored", 2)
        save(files[0], random_text(9, 60))
        wait_for(log, "already stored", 3)
        assert uncached(*flags) == QUESTION_TOKENS
    assert llamakv.CacheDirectory().stats().pins == {}


def test_the_server_follows_the_pins_of_its_own_model(models, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAKV_CACHE_DIR", str(tmp_path / "cache"))
    files, flags = write_folder(Path("notes"), 3, 60), ("-m", models["dense"], "-t", 1)
    ok("warm", *flags, "-f", "notes", "--pin", "own")
    ok("warm", "-m", models["lfm2"], "-f", "notes", "--pin", "other")
    with serving(tmp_path, *flags, "--watch") as server:
        wait_for(server.log, "own (notes)")
        save(files[0], random_text(9, 60))
        wait_for(server.log, "computed")
        assert uncached(*flags, "-f", "notes") == QUESTION_TOKENS
        assert server.client.completions.create(model="m", prompt="Hi", max_tokens=1).usage.completion_tokens == 1
        server.stop()
    assert "other (" not in server.log.read_text()


@pytest.mark.parametrize("change", ["date", "occasion"])
def test_all_prompts_are_due_at_the_start_and_at_midnight(monkeypatch, change):
    looks, stop, recipes = iter(range(100)), threading.Event(), [PinRecipe("Be brief.")]

    def value():
        look = next(looks)
        if look == 6:
            stop.set()
        return look >= 3

    monkeypatch.setattr(watch, "_POLL_MILLISECONDS", 1)
    if change == "date":
        monkeypatch.setattr(datetime, "date", type("Day", (), {"today": staticmethod(value)}))
    with closing(
        watch.due_prompts(lambda: recipes, stop, **{"occasion": value} if change == "occasion" else {})
    ) as due:
        assert list(due) == [recipes, recipes]


def test_the_watchers_own_log_and_cache_are_no_part_of_its_folder(models, monkeypatch):
    monkeypatch.setenv("LLAMAKV_CACHE_DIR", "cache")
    Path("a.txt").write_text("One")
    with watching("-m", models["dense"], "-f", ".", "--pin", "p") as log:
        wait_for(log, "up to date")
        Path("a.txt").write_text("Two")
        wait_for(log, "computed")
    (prompt,) = llamakv.CacheDirectory().pinned_prompts()
    assert [Path(document.name).name for document in prompt.recipe.documents] == ["a.txt"]


def test_a_watcher_without_a_pin_stops_after_forget(models, monkeypatch, cache_dir):
    def due_after_forget(current, stop):
        llamakv.CacheDirectory().forget("7391")
        yield current()

    monkeypatch.setattr(watch, "due_prompts", due_after_forget)
    assert "`forget` has run" in run("warm", "-m", models["dense"], "--system", "It is 7391.", "--watch").stderr
    assert holders(cache_dir, "7391") == []


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8_does_not_end_the_watch(monkeypatch):
    monkeypatch.setattr(watch, "_POLL_MILLISECONDS", 50)
    occasions, stop = [], threading.Event()
    with closing(watch.due_prompts(lambda: [PinRecipe()], stop, also_watch=[Path()], occasion=occasions.copy)) as due:
        next(due)
        Path(os.fsdecode(b"caf\xe9.txt")).touch()
        threading.Timer(0.5, occasions.append, ["later"]).start()
        assert next(due) == [PinRecipe()]
