"""A full disk, no file descriptors, Ctrl-C, a fork, and files that behave as on Windows."""

import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading

import diskcache
import filelock
import pytest
import xxhash

import llamakv
from llamakv.cache.fingerprint import hash_files
from llamakv.llamacpp.sampling import Grammar
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.support import assert_right, cached, disk_use, plain, random_tokens, run_cli

PROMPT = random_tokens(0, 600)


def without_room(*arguments):
    """Not one byte can be written, however many are freed."""
    return run_cli(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))


@pytest.fixture
def filled(models, cache_dir):
    llm = cached(models["dense"])
    llm.kv.warm(random_tokens(1, 100), pin="kept")
    llm(PROMPT, max_tokens=1)
    llm.close()
    return llamakv.CacheDirectory(cache_dir)


@pytest.mark.parametrize("command", [["clear"], ["clear", "--to-size", "200kB"], ["clear", "--model", "dense"]])
@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.one_in(2)
def test_clearing_needs_no_room(filled, cache_dir, command, has_index):
    if not has_index:
        (cache_dir / "store-v1/cache.db").unlink()
    before = disk_use(cache_dir)
    result = without_room(*command)
    assert (result.returncode, bool(result.stderr)) == (0, not has_index)
    assert disk_use(cache_dir) < before - 250_000
    assert [prefix.pins for prefix in filled.ls()] == [["kept"]]
    assert filled.stats().pins["kept"] > 0
    assert filled.verify().problems == []


def test_unpinning_and_a_lower_budget_free_room_without_any(filled, cache_dir, caplog):
    assert without_room("unpin", "kept").returncode == 0
    without_room("budget", "--disk", "100kB")  # The new budget itself cannot be written here.
    assert disk_use(cache_dir) < 100_000
    assert (filled.stats().pins, caplog.records) == ({}, [])


@pytest.mark.parametrize("spare", range(1, 5))
@pytest.mark.one_in(2)
def test_a_lack_of_file_descriptors_is_not_taken_for_damage(models, cache_dir, spare):
    program = f"""if True:
        import contextlib, os, resource
        from tests.helpers.support import cached
        llm = cached({str(models["dense"])!r})
        llm("One", max_tokens=1), llm("Two", max_tokens=1), llm.kv.flush()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for descriptor in taken[:{spare}]:
            os.close(descriptor)
        llm("Three", max_tokens=1), llm.kv.flush()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, "damaged" in done.stderr) == (0, False), done.stderr
    assert llamakv.CacheDirectory(cache_dir).stats().calls >= 2


def test_ctrl_c_at_any_call_of_the_index_loses_no_counts(models, caplog):
    llm = cached(models["dense"])
    llm("One", max_tokens=1)
    llm.kv.flush()

    def interrupt(frame, event, argument):
        nonlocal countdown
        if event == "c_return" and frame.f_code.co_filename == diskcache.core.__file__:
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

    for moment in range(1, 1000):
        countdown = moment
        llm.kv.stats()
        sys.setprofile(interrupt)
        try:
            llm.kv.stats()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
    assert (20 < moment < 999, llamakv.CacheDirectory().stats().calls, caplog.records) == (True, 1, [])


def test_ctrl_c_in_flush_leaves_one_writer(models, cache_dir):
    llm = cached(models["dense"], ram_bytes=0)
    llm.kv.warm([65] * 20)
    llm.kv.flush()
    with filelock.FileLock(cache_dir / "store-v1/lock"):
        llm([66] * 20, max_tokens=1)
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            llm.kv.flush()
        llm([67] * 20, max_tokens=1)
        assert sum(thread.name == "llamakv-writer" for thread in threading.enumerate()) == 1
    llm.close()
    assert len(llamakv.CacheDirectory(cache_dir).ls()) == 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("family", ["dense", "qwen35"])
def test_a_child_forked_during_another_threads_call_answers(models, family):
    llm, is_inside, may_go_on = cached(models[family]), threading.Event(), threading.Event()
    engine = llamakv.Engine(llm)

    def pause(input_ids, logits):
        is_inside.set()
        may_go_on.wait(60)
        return logits

    def in_the_child():
        assert_right(llm, plain(models[family]), [*PROMPT, 65])
        with pytest.raises(llamakv.LlamaKVError, match="fork"):
            engine.create(prompt="Hi")
        llm.close()

    caller = threading.Thread(target=lambda: llm(PROMPT, max_tokens=1, logits_processor=[pause]))
    caller.start()
    is_inside.wait(60)
    child = multiprocessing.get_context("fork").Process(target=in_the_child)
    child.start()
    child.join(30)
    child.kill()
    may_go_on.set()
    caller.join()
    llm.close()
    assert child.exitcode == 0


def test_wrapping_again_keeps_the_ram_tier(models):
    llm = cached(models["dense"], disk_bytes=0)
    llm(PROMPT, max_tokens=1)
    llamakv.wrap(llm, results=True).reset()
    llm(PROMPT, max_tokens=1)
    assert llm.kv.last.ram_tokens == len(PROMPT) - 1


def test_a_file_that_cannot_be_deleted_is_still_counted(models, cache_dir, monkeypatch):
    llm = cached(models["dense"], ram_bytes=0, disk_bytes="500kB")
    llm(PROMPT, max_tokens=1)
    llm.kv.flush()
    unlink = os.unlink

    def refuse_entries(path, **options):
        if "entries" in str(path):
            raise PermissionError("mapped")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refuse_entries)
    assert llm.kv.clear().entries == 0
    llm(random_tokens(1, 600), max_tokens=1)
    assert (llm.kv.verify().problems, disk_use(cache_dir) <= 500_000) == ([], True)


def test_without_change_times_no_hash_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr("llamakv.cache.fingerprint._HAS_CHANGE_TIME", False)
    monkeypatch.setattr("llamakv.cache.fingerprint._SETTLED_AFTER_SECONDS", 0)
    monkeypatch.setattr("llamakv.cache.fingerprint._stamp", lambda path: (1, 2, 3, 4, 5))
    for seed in (0, 1):
        path = tiny.write_model(tmp_path / "model.gguf", seed=seed)
        llm = cached(path)
        assert_right(llm, plain(path), PROMPT)
        llm.close()


def test_llama_cpp_prints_no_control_characters(models, tmp_path):
    escape = "\x1b]0;title\x07"
    (tmp_path / f"{escape}.gguf").write_bytes(models["mamba"].read_bytes())
    rows = [{"grammar": f"root ::= {escape} ("}, {"grammar": 'root ::= "\r\\\x1b" (\r'}]
    rows.append({"adapters": {str(tmp_path / f"{escape}.gguf"): 1}})
    lines = "\n".join(json.dumps({"prompt": "x"} | row) for row in rows)
    result = run_cli("batch", "-m", models["dense"], "-t", 1, input=lines)
    assert "3 failed" in result.stderr
    assert not {"\x1b", "\x07"} & set(result.stderr)


def test_control_characters_in_a_sound_grammar_keep_their_meaning(models):
    llm = cached(models["dense"])
    grammar = '# A "comment\r\nroot ::= "\x1b\r" [\x07] rest\r\nrest ::= "\\\\\x01"\r\n'
    (result,) = llamakv.batch(llm, [{"prompt": "x", "grammar": grammar}])
    assert result["choices"][0]["text"] == "\x1b\r\x07\\\x01"
    with pytest.raises(llamakv.LlamaKVError):
        Grammar('root ::= "\\\x1b"').check(model_of(llm).vocabulary)


def test_a_file_hashes_alike_by_path_and_by_a_descriptor_that_stays_open(tmp_path):
    path, content = tmp_path / "rows.csv", b"one,two\n" * 200_000
    with open(path, "w+b", buffering=0) as file:
        file.write(content)
        assert hash_files(file.fileno()) == hash_files(path) == xxhash.xxh3_128_hexdigest(content)
        assert file.tell() == len(content)
