"""A local miss fetches from a remote. Whatever that does, the logits are right and no call fails."""

import logging
import threading
from contextlib import closing

import pytest

import llamakv
from llamakv.cache.remote import fetch
from llamakv.cache.remote.bucket import Bucket
from tests.helpers.support import LogitSpy, cached, fresh_logits, gap, plain, random_tokens, tolerance
from tests.helpers.web import serving_folder
from tests.remote.support import DOCUMENT, FAMILIES, QUESTION, ask_elsewhere, objects_in, pushed


def warnings_in(caplog):
    return [each.message for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("family", FAMILIES)
def test_another_machine_decodes_only_its_question(models, folder, tmp_path, decoded, caplog, family):
    pushed(models[family], folder, llama={"flash_attn": True})
    with serving_folder(folder) as web:
        for url, name in ((folder, "a"), (web.url, "b")):
            stats = ask_elsewhere(models[family], url, tmp_path / name)
            assert (stats.cached_tokens, stats.remote_tokens, stats.ram_tokens + stats.disk_tokens) == (700, 700, 0)
        web.asked.clear()
        again = ask_elsewhere(models[family], web.url, tmp_path / "b")
        assert (again.disk_tokens >= 700, again.remote_tokens, web.asked) == (True, 0, [])
    assert llamakv.CacheDirectory(tmp_path / "b").stats().remote_tokens == 700
    spy = LogitSpy()
    with closing(cached(models[family], {"flash_attn": True}, cache_dir=tmp_path / "c")) as llm:
        with llamakv.Engine(llm, remote=folder) as engine:
            decoded.take()
            engine.create(prompt=DOCUMENT + QUESTION, max_tokens=1, logits_processor=spy.processors)
            assert decoded.take() == len(QUESTION)
        with closing(plain(models[family], flash_attn=True)) as reference:
            assert gap(spy.seen[0], fresh_logits(reference, DOCUMENT + QUESTION)) <= tolerance(family)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(("shared", "fetched"), [(699, 699), (690, 690), (600, 512), (200, 0)])
def test_a_prompt_that_leaves_the_pin_gets_what_they_share(models, folder, tmp_path, shared, fetched):
    pushed(models["dense"], folder)
    stats = ask_elsewhere(models["dense"], folder, tmp_path / "a", DOCUMENT[:shared] + random_tokens(2, 300))
    assert stats.remote_tokens == fetched


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_only_what_the_local_cache_lacks_is_fetched(models, folder, tmp_path, family):
    pushed(models[family], folder)
    ask_elsewhere(models[family], "", tmp_path / "a", DOCUMENT[:300] + random_tokens(2, 100))
    with serving_folder(folder) as web:
        stats = ask_elsewhere(models[family], web.url, tmp_path / "a")
    assert (stats.cached_tokens, stats.remote_tokens >= 400) == (700, True)
    downloads = [path for command, path in web.asked if command == "GET" and not path.endswith(".index")]
    assert len(downloads) < len([each for each in objects_in(folder, "pinned") if each.suffix != ".index"])


def cut(path, other):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def changed(path, other):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def swapped(path, other):
    path.write_bytes(other.read_bytes())


def emptied(path, other):
    path.write_bytes(b"")


def missing(path, other):
    path.unlink()


@pytest.mark.parametrize("family", ["dense", "qwen35"])
@pytest.mark.parametrize("harm", [cut, changed, swapped, emptied, missing])
def test_any_object_may_be_harmed(models, folder, tmp_path, caplog, family, harm):
    pushed(models[family], folder)
    objects, reused = objects_in(folder, "pinned"), []
    for index, path in enumerate(objects):
        sound = path.read_bytes()
        harm(path, objects[index - 1])
        caplog.clear()
        reused.append(ask_elsewhere(models[family], folder, tmp_path / str(index)).cached_tokens)
        warnings = warnings_in(caplog)
        assert len(warnings) <= 1
        assert all("is damaged or was changed" in each for each in warnings)
        path.write_bytes(sound)
    assert sum(each < 700 for each in reused) >= 4


def test_a_wrong_secret_a_missing_folder_and_a_closed_port_each_warn_once(
    models, folder, tmp_path, monkeypatch, caplog
):
    pushed(models["dense"], folder)
    monkeypatch.setenv("LLAMAKV_REMOTE_SECRET", "another made-up secret")
    with serving_folder(folder) as web:
        pass
    cases = {folder: "has nothing under this $LLAMAKV_REMOTE_SECRET", tmp_path / "gone": "no such folder"}
    for index, (url, words) in enumerate((cases | {web.url: "cannot use the remote"}).items()):
        caplog.clear()
        with closing(cached(models["dense"], cache_dir=tmp_path / str(index), remote=url)) as llm:
            for prompt in (DOCUMENT, random_tokens(5, 600)):
                llm(prompt, max_tokens=1)
                assert llm.kv.last.remote_tokens == 0
        (warning,) = warnings_in(caplog)
        assert words in warning
    assert not (tmp_path / "gone").exists()


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_link_that_is_slower_than_prefill_is_given_up(models, folder, tmp_path, monkeypatch, caplog, is_silent):
    pushed(models["dense"], folder)
    monkeypatch.setattr(fetch, "_ALLOWANCE_SECONDS", 0.3)
    monkeypatch.setattr(fetch, "_UNJUDGED_SECONDS", 0.3)
    with serving_folder(folder, bits_per_second=8000) as web:
        if is_silent:
            web.is_open.clear()
        assert ask_elsewhere(models["dense"], web.url, tmp_path / "a").cached_tokens == 0
    (warning,) = warnings_in(caplog)
    assert "is slower than prefill" in warning


def test_a_slow_link_is_used_where_prefill_is_slower_still(models, folder, tmp_path, monkeypatch):
    pushed(models["dense"], folder)
    monkeypatch.setattr(fetch, "_ALLOWANCE_SECONDS", 0)
    monkeypatch.setattr(fetch, "_UNJUDGED_SECONDS", 0)
    monkeypatch.setattr("llamakv.model.measure_prefill", lambda llm, params: 1.0)
    with serving_folder(folder, bits_per_second=1e7, delay=0.02) as web:
        assert ask_elsewhere(models["dense"], web.url, tmp_path / "a").remote_tokens == 700


def test_other_requests_go_on_during_a_fetch_which_can_be_cancelled(models, folder, tmp_path):
    pushed(models["dense"], folder)
    with serving_folder(folder) as web, closing(cached(models["dense"], cache_dir=tmp_path / "a")) as llm:
        web.is_open.clear()
        with llamakv.Engine(llm, remote=web.url) as engine:
            results = []
            waiting = threading.Thread(target=lambda: results.append(engine.create(prompt=DOCUMENT, max_tokens=1)))
            waiting.start()
            while not web.asked:
                waiting.join(0.01)
            assert engine.create(prompt=QUESTION, max_tokens=3)["choices"]
            assert results == []
            web.is_open.set()
            waiting.join()
        assert results[0]["usage"]["prompt_tokens_details"]["cached_tokens"] == 699


def test_a_batch_fetches_what_its_rows_share_once(models, folder, tmp_path, decoded):
    pushed(models["dense"], folder)
    rows = [{"prompt": DOCUMENT + random_tokens(seed, 10)} for seed in range(1, 5)]
    with serving_folder(folder) as web, closing(cached(models["dense"], cache_dir=tmp_path / "a")) as llm:
        llm(QUESTION, max_tokens=1)
        decoded.take()
        assert len(list(llamakv.batch(llm, rows, max_tokens=1, remote=web.url))) == 4
    assert decoded.take() <= 40
    assert len(web.asked) == len(set(web.asked))


@pytest.mark.parametrize("count", [1, 16, 17, 100, 289])
def test_a_lookup_finds_the_last_block_in_two_rounds(folder, monkeypatch, count):
    bucket, rounds, ask = Bucket(str(folder)), [], fetch.all_at_once
    monkeypatch.setattr(fetch, "all_at_once", lambda *arguments: rounds.append(1) or ask(*arguments))
    for present in {0, 1, count // 2, count - 1, count}:
        rounds.clear()
        monkeypatch.setattr(bucket, "has", lambda name, most=present: int(name.partition("/")[2]) < most)
        assert fetch._count_present(bucket, list(map(str, range(count)))) == present
        assert len(rounds) <= 2


def test_namespaces_stay_apart_and_a_private_call_asks_nothing(models, folder, tmp_path):
    pushed(models["dense"], folder, namespace="first")
    assert ask_elsewhere(models["dense"], folder, tmp_path / "a", namespace="second").cached_tokens == 0
    with serving_folder(folder) as web:
        llm = cached(models["dense"], cache_dir=tmp_path / "a", namespace="first", remote=web.url)
        with closing(llm), llm.kv.private():
            llm(DOCUMENT, max_tokens=1)
        assert web.asked == []
    assert ask_elsewhere(models["dense"], folder, tmp_path / "a", namespace="first").remote_tokens == 700


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fleet_shares_what_it_computes_only_if_asked(models, folder, tmp_path, family):
    folder.mkdir()
    ask_elsewhere(models[family], folder, tmp_path / "reader", DOCUMENT)
    with closing(cached(models[family], cache_dir=tmp_path / "a", remote=folder, remote_write=True)) as llm:
        with llm.kv.private():
            llm(random_tokens(7, 600), max_tokens=1)
        llm.kv.flush()
        assert objects_in(folder) == []
        llm(DOCUMENT[:300] + random_tokens(3, 20), max_tokens=1)
        llm(DOCUMENT, max_tokens=1)
    assert objects_in(folder) == objects_in(folder, "recent")
    assert ask_elsewhere(models[family], folder, tmp_path / "b").remote_tokens >= 512


def test_an_upload_holds_no_token_of_another_prompt(models, folder, tmp_path):
    other = random_tokens(3, 100)
    with closing(cached(models["dense"], cache_dir=tmp_path / "a")) as llm:
        llm(DOCUMENT[:100] + other, max_tokens=1)
        llamakv.wrap(llm, remote=folder, remote_write=True)(DOCUMENT, max_tokens=1)
    assert ask_elsewhere(models["dense"], folder, tmp_path / "b").remote_tokens == 512
    assert ask_elsewhere(models["dense"], "", tmp_path / "b", DOCUMENT[:100] + other).cached_tokens == 100
