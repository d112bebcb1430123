"""Any fault of the cache directory costs a miss and nothing more."""

import os
import pickle
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import filelock
import pytest

import llamakv
from llamakv.cache.store import entry, transaction, usage
from llamakv.cache.store.entry import Record, make_key
from llamakv.cache.store.faults import DamagedError
from llamakv.llamacpp.memory import ContextMemory
from tests.helpers.support import assert_right, cached, disk_use, first_logits, plain, random_tokens, run_cli

PROMPT = random_tokens(0, 600)


def flip_a_late_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "garbage": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
    "deleted": Path.unlink,
    "flipped": flip_a_late_bit,
}
FILES = {
    "segment": "store-v1/entries/segment/*",
    "checkpoint": "store-v1/entries/checkpoint/*",
    "model": "store-v1/entries/model/*",
    "file hash": "store-v1/entries/file/*",
    "index": "store-v1/cache.db",
    "settings": "store-v1/settings.json",
    "pin": "store-v1/pins/*",
    "format": "llamakv-format",
}
# A flipped bit in SQLite's unused space, or a later digit in the format file, is no damage that can be told.
CASES = [
    (kind, damage) for kind in FILES for damage in DAMAGE if damage != "flipped" or kind not in ("index", "format")
]


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def ask(llm, reference, prompt=PROMPT):
    llm.reset()
    assert_right(llm, reference, prompt)
    llm.kv.flush()
    return llm.kv.last


@pytest.mark.parametrize(("kind", "damage"), CASES)
@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.one_in(3)
def test_damage_gives_the_right_answer_one_warning_and_heals(models, cache_dir, caplog, kind, damage, while_open):
    path = models["lfm2" if kind == "checkpoint" else "dense"]
    llm, reference = cached(path, ram_bytes=0, disk_bytes="50MB"), plain(path)
    ask(llm, reference)
    if kind == "pin":
        llm.kv.warm(PROMPT[:300], pin="kept")
    llm.kv.flush()
    files = list(cache_dir.glob(FILES[kind]))
    assert files
    for file in files:
        DAMAGE[damage](file)
    llm = llm if while_open else cached(path, ram_bytes=0)
    ask(llm, reference, [*PROMPT, 65] if kind == "pin" else PROMPT)
    assert len(warnings_in(caplog)) == 1
    assert ask(cached(path), reference).disk_tokens == 599
    assert len(warnings_in(caplog)) == 1
    directory = llamakv.CacheDirectory()
    assert directory.verify().problems == []
    assert (directory.budget().disk_bytes, list(directory.stats().pins)) == (50_000_000, ["kept"] * (kind == "pin"))


@pytest.mark.parametrize("damage", ["garbage", "deleted"])
def test_the_lock_file_holds_nothing_to_damage(models, cache_dir, damage):
    llm, reference = cached(models["dense"], ram_bytes=0), plain(models["dense"])
    ask(llm, reference)
    (cache_dir / "store-v1/lock").write_text("x" * 50)
    DAMAGE[damage](cache_dir / "store-v1/lock")
    assert [ask(llm, reference, PROMPT[::-1]).disk_tokens for _ in range(2)] == [0, 599]


@pytest.mark.parametrize("ram_bytes", [0, None])
def test_the_directory_removed_while_in_use(models, cache_dir, caplog, ram_bytes):
    llm, reference = cached(models["dense"], ram_bytes=ram_bytes, disk_bytes="50MB"), plain(models["dense"])
    ask(llm, reference)
    shutil.rmtree(cache_dir)
    ask(llm, reference)
    assert len(warnings_in(caplog)) == 1
    assert ask(cached(models["dense"]), reference).disk_tokens == 599
    assert llamakv.CacheDirectory().budget().disk_bytes == 50_000_000


def test_entries_under_each_others_names_are_not_used(models, cache_dir):
    llm, reference = cached(models["dense"], ram_bytes=0), plain(models["dense"])
    ask(llm, reference)
    files = sorted(cache_dir.glob(FILES["segment"]))
    for file, content in zip(files, [file.read_bytes() for file in files[1:] + files[:1]], strict=True):
        file.write_bytes(content)
    assert [ask(llm, reference).disk_tokens for _ in range(2)] == [0, 599]


def test_a_payload_that_llama_cpp_refuses_is_dropped(models, cache_dir):
    llm, reference = cached(models["dense"], ram_bytes=0), plain(models["dense"])
    ask(llm, reference)
    for file in cache_dir.glob(FILES["segment"]):
        record, _ = entry.parse(memoryview(file.read_bytes()))
        file.write_bytes(entry.encode_header(record, b"nonsense") + b"nonsense")
    assert [ask(llm, reference).disk_tokens for _ in range(2)] == [0, 599]


@pytest.mark.parametrize("family", ["dense", "qwen35"])
@pytest.mark.parametrize("method", ["_save_state", "_load_state"])
def test_a_failure_in_the_middle_of_moving_cells(models, monkeypatch, caplog, family, method):
    def fail(*arguments):
        raise MemoryError

    llm, reference = cached(models[family]), plain(models[family])
    ask(llm, reference, PROMPT[:300])
    llm.reset()
    monkeypatch.setattr(ContextMemory, method, fail)
    for prompt in (PROMPT, PROMPT[100:350]):
        ours, theirs = (model(prompt, max_tokens=20, temperature=0)["choices"] for model in (llm, reference))
        assert ours == theirs
    assert 1 <= len(warnings_in(caplog)) <= 2


def run_script(script, **options):
    prelude = "from tests.helpers.support import *\nimport os, resource, signal\n"
    return subprocess.run(
        [sys.executable, "-c", prelude + script], capture_output=True, text=True, timeout=60, **options
    )


@pytest.mark.parametrize("limit", [0, 20_000, 100_000])
@pytest.mark.one_in(2)
def test_a_write_that_really_fails(models, cache_dir, limit):
    done = run_script(f"""
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
llm, reference = cached({str(models["dense"])!r}), plain({str(models["dense"])!r})
for seed in (0, 1, 0):
    assert_right(llm, reference, random_tokens(seed, 600))
    llm.kv.flush()
assert llm.kv.last.ram_tokens == 599
""")
    assert done.returncode == 0, done.stderr
    assert [line.partition(" in ")[0] for line in done.stderr.splitlines()] == ["cannot write the cache"]
    llm, reference = cached(models["dense"], ram_bytes=0), plain(models["dense"])
    assert [ask(llm, reference).disk_tokens for _ in range(2)] == [0, 599]
    assert llamakv.CacheDirectory().verify().problems == []


def test_a_nearly_full_disk_keeps_its_reserve(models, cache_dir, monkeypatch, caplog):
    llm, reference = cached(models["dense"], ram_bytes=0), plain(models["dense"])
    ask(llm, reference)
    before = llm.kv.stats().disk.used_bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "total free")(10**12, 10**9))
    for seed in range(1, 4):
        ask(llm, reference, random_tokens(seed, 600))
    assert llm.kv.stats().disk.used_bytes <= before
    assert ["nearly full" in warning for warning in warnings_in(caplog)] == [True]


def snapshot(directory):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.one_in(2)
def test_a_directory_that_cannot_be_written(models, cache_dir, read_only):
    ask(cached(models["dense"]), plain(models["dense"]))
    shutil.copy(models["dense"], cache_dir / "model.gguf")
    for path in [cache_dir, *cache_dir.rglob("*")]:
        path.chmod(0o555)
    before = snapshot(cache_dir)
    # Root writes anywhere, so it becomes nobody, who can reach the directory only as its working directory.
    done = run_script(f"""
import llamakv.wrapper.llama, concurrent.futures.thread, psutil
os.chdir({str(cache_dir)!r})
llm, reference = plain("model.gguf"), plain("model.gguf")
from llamakv.wrapper.llama import model_of
llamakv.wrap(llm, "/proc/self/cwd", read_only={read_only})
if os.geteuid() == 0:
    os.setuid(65534)
assert_right(llm, reference, {PROMPT + [65] * 50})
assert llm.kv.last.disk_tokens == 600
llm.close()
""")
    assert done.returncode == 0, done.stderr
    assert len(done.stderr.splitlines()) == (0 if read_only else 1)
    assert snapshot(cache_dir) == before
    for path in [cache_dir, *cache_dir.rglob("*")]:
        path.chmod(0o700)


def test_a_file_in_place_of_the_directory(models, cache_dir, caplog):
    cache_dir.write_text("mine")
    llm, reference = cached(models["dense"]), plain(models["dense"])
    assert [ask(llm, reference).ram_tokens for _ in range(2)] == [0, 599]
    assert (len(warnings_in(caplog)), cache_dir.read_text()) == (1, "mine")


@pytest.mark.parametrize("held", ["lock", "index"])
def test_a_locked_directory_still_serves_and_answers(models, cache_dir, monkeypatch, caplog, held):
    monkeypatch.setattr(transaction, "LOCK_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(usage, "_TIMEOUT_SECONDS", 0.1)
    reference = plain(models["dense"])
    ask(cached(models["dense"]), reference)
    lock = filelock.FileLock(cache_dir / "store-v1" / ("lock" if held == "lock" else "unrelated"))
    with lock, closing(sqlite3.connect(cache_dir / "store-v1/cache.db", isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE" if held == "index" else "SELECT 1")
        llm = cached(models["dense"], ram_bytes=0)
        assert [ask(llm, reference, PROMPT + [65] * 9).disk_tokens for _ in range(2)] == [600, 600]
    assert len(warnings_in(caplog)) == 1
    assert [ask(llm, reference, PROMPT + [65] * 9).disk_tokens for _ in range(2)] == [600, 608]


def test_everything_is_private_whatever_the_umask(models, cache_dir):
    before = os.umask(0)
    try:
        llm = cached(models["dense"], disk_bytes="1GB")
        llm.kv.warm(PROMPT, pin="p")
        llm.close()
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [cache_dir, *cache_dir.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


class MakesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("column", ["value", "key", "filename"])
def test_nothing_that_the_index_names_is_unpickled_or_deleted(models, cache_dir, tmp_path, column):
    llm, reference = cached(models["dense"]), plain(models["dense"])
    ask(llm, reference)
    proof, victim = tmp_path / "unpickled", tmp_path / "victim"
    payload = pickle.dumps(MakesDirectory(proof))
    victim.write_bytes(payload)
    statement, value = {
        "value": ("UPDATE Cache SET mode = 4, value = ?", payload),
        "key": ("UPDATE Cache SET raw = 0, key = ? WHERE rowid = (SELECT MAX(rowid) FROM Cache)", payload),
        "filename": ("UPDATE Cache SET filename = ?", str(victim)),
    }[column]
    with closing(sqlite3.connect(cache_dir / "store-v1/cache.db")) as connection, connection:
        connection.execute(statement, [value])
    ask(llm, reference)
    llm.kv.clear()
    assert (proof.exists(), victim.exists(), llm.kv.verify().problems) == (False, True, [])


def test_the_entry_parser_survives_fuzzing(tmp_path, long_mode):
    rng = random.Random(0)
    record = Record(make_key("segment", b"a"), make_key("model", b"b"), make_key("model", b"b"), b"note" * 20)
    sound = entry.encode_header(record, b"payload" * 30) + b"payload" * 30
    assert entry.parse(memoryview(sound)) == (record, b"payload" * 30)
    for round_ in range(300_000 if long_mode else 10_000):
        data = bytearray(sound)
        start = rng.randrange(len(data) if round_ % 2 else 48)
        junk = rng.choice([rng.randbytes(rng.randint(0, 9)), b"\xff" * 8, bytes(4)])
        data[start : start + rng.choice([len(junk), 1, len(data)])] = junk
        if data == sound:
            continue
        with pytest.raises(DamagedError):
            entry.parse(memoryview(data))
        # With the header's checksum made to fit, only the checks of lengths and names are left.
        data[8:16] = entry.xxhash.xxh3_64_digest(bytes(data[16 : len(sound) - 210]))
        try:
            parsed, payload = entry.parse(memoryview(data))
        except DamagedError:
            continue
        assert payload == b"payload" * 30
        assert all(entry.is_key(name) for name in (parsed.key, parsed.parent or parsed.key))


def test_a_newer_format_is_left_untouched(models, cache_dir, caplog):
    reference = plain(models["dense"])
    ask(cached(models["dense"]), reference)
    (cache_dir / "llamakv-format").write_text("llamakv cache format 2\n")
    before, llm = snapshot(cache_dir), cached(models["dense"], disk_bytes="1MB")
    assert [(last.disk_tokens, last.ram_tokens) for last in (ask(llm, reference), ask(llm, reference))] == [
        (0, 0),
        (0, 599),
    ]
    assert ["upgrade llamakv" in warning for warning in warnings_in(caplog)] == [True]
    for command in (["stats"], ["clear"], ["verify", "--repair"], ["budget", "--disk", "1MB"]):
        done = run_cli(*command)
        assert (done.returncode, "format 2" in done.stderr, len(done.stderr.splitlines())) == (1, True, 1)
    assert snapshot(cache_dir) == before


def test_other_files_in_the_directory_are_never_swept(models, cache_dir):
    (cache_dir / "entries").mkdir(parents=True)
    mine = [cache_dir / name for name in ("notes.tmp", "cache.db", "entries/a", "settings.json")]
    for path in mine:
        path.write_text("mine")
    llm = cached(models["dense"])
    first_logits(llm, PROMPT)
    llm.kv.clear()
    assert llm.kv.verify(repair=True).problems == []
    assert [path.read_text() for path in mine] == ["mine"] * 4


def claim_read_only(home):
    with open(home / "cache.db", "r+b") as file:
        file.seek(18)
        file.write(b"\5")


def swap_type(name):
    def swap(home):
        was_folder = (home / name).is_dir()
        shutil.rmtree(home / name) if was_folder else (home / name).unlink(missing_ok=True)
        (home / name).touch() if was_folder else (home / name).mkdir()

    return swap


@pytest.mark.parametrize("spoil", [claim_read_only, *map(swap_type, ["entries", "cache.db", "lock", "settings.json"])])
def test_damage_that_looks_like_a_refusing_disk_heals_too(models, cache_dir, caplog, spoil):
    llm, reference = cached(models["dense"], ram_bytes=0, disk_bytes="50MB"), plain(models["dense"])
    ask(llm, reference)
    spoil(cache_dir / "store-v1")
    assert llm.kv.verify().problems
    assert [ask(llm, reference, PROMPT[::-1]).disk_tokens for _ in range(2)] == [0, 599]
    assert (len(warnings_in(caplog)), llm.kv.verify().problems) == (1, [])


def test_an_unreadable_entry_is_replaced(models, cache_dir, monkeypatch):
    llm, reference = cached(models["dense"], ram_bytes=0), plain(models["dense"])
    ask(llm, reference)
    for path in cache_dir.glob(FILES["segment"]):
        path.chmod(0)
    real_open = os.open

    def open_as_a_user(path, *arguments, **keywords):
        """Root reads anything."""
        if os.path.exists(path) and not os.stat(path).st_mode & 0o400:
            raise PermissionError(13, "Permission denied", path)
        return real_open(path, *arguments, **keywords)

    monkeypatch.setattr(os, "open", open_as_a_user)
    assert [ask(llm, reference).disk_tokens for _ in range(2)] == [0, 599]


@pytest.mark.parametrize("accident", ["an older index", "a removed directory"])
def test_the_budget_holds_after(models, cache_dir, accident):
    llamakv.CacheDirectory().budget(disk_bytes="1MB")
    index_file, llm = cache_dir / "store-v1/cache.db", cached(models["dense"], ram_bytes=0)
    older = index_file.read_bytes()
    if accident == "a removed directory":
        shutil.rmtree(cache_dir)
    for seed in range(6):
        if seed == 3 and accident == "an older index":
            index_file.write_bytes(older)
        first_logits(llm, random_tokens(seed, 900))
        llm.kv.flush()
        assert disk_use(cache_dir) <= 1_000_000


def test_a_lock_is_waited_for_once(tmp_path, monkeypatch):
    waits, locked = [], transaction.DirectoryLock._locked
    monkeypatch.setattr(transaction, "LOCK_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(
        transaction.DirectoryLock, "_locked", lambda self, timeout: (waits.append(timeout), locked(self, timeout))[1]
    )
    cache = llamakv.ResultCache(cache_dir=tmp_path)
    cache.set(0, 0)
    with filelock.FileLock(tmp_path / "store-v1/lock"):
        cache.set(1, 1)
        cache.set(2, 2)
    cache.set(3, 3)
    cache.set(4, 4)
    assert waits == [0.2, 0.2, transaction.BRIEF_TIMEOUT_SECONDS, transaction.BRIEF_TIMEOUT_SECONDS, 0.2]
