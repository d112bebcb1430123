"""Flash attention on and off use each other's entries."""

import zipfile
from contextlib import closing

import llama_cpp
import numpy as np
import pytest

import llamakv
from llamakv.cache.prefix import state_bytes
from llamakv.llamacpp.revision import llama_cpp_revision
from tests import tiny
from tests.cache.test_stored_fixture import FIXTURE, REVISION, TEXT
from tests.helpers.support import LogitSpy, assert_right, cached, disk_use, fresh_logits, gap, plain, random_tokens
from tests.helpers.traces import holders

PROMPT = random_tokens(0, 600)
# The two settings round differently even with no cache, by up to a third of this.
WITHIN = 0.03
each_way = pytest.mark.parametrize("first", [True, False], ids=["on-to-off", "off-to-on"])


def opened(path, flash, **llama):
    return closing(cached(path, {"flash_attn": flash, "swa_full": False} | llama))


def tokens_decoded(path, flash, prompt, decoded, **llama):
    with opened(path, flash, **llama) as llm, closing(plain(path, flash_attn=flash, **llama)) as reference:
        assert_right(llm, reference, prompt, WITHIN)
    return decoded.take() - len(prompt)


@each_way
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "mrope"])
def test_entries_cross_in_both_directions_and_mix_within_one_prompt(models, decoded, caplog, family, first):
    steps = [(first, 200), (not first, 400), (first, 600), (not first, 600), (first, 600)]
    counts = [tokens_decoded(models[family], flash, PROMPT[:length], decoded) for flash, length in steps]
    again = int(family in ("lfm2", "qwen35", "mamba"))  # Their checkpoint is before a prompt's last token.
    assert counts == [200, 200 + again, 200 + again, 1, 1]
    assert not caplog.records


@each_way
@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_an_engine_uses_the_other_setting_and_stores_nothing_twice(models, cache_dir, family, first):
    with opened(models[family], first) as llm:
        llm(PROMPT, max_tokens=1)
    before, spy = disk_use(cache_dir), LogitSpy()
    with opened(models[family], not first) as llm, llamakv.Engine(llm) as engine:
        usage = engine.create(prompt=PROMPT, max_tokens=1, logits_processor=spy.processors)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 599
    assert gap(spy.seen[0], fresh_logits(plain(models[family]), PROMPT)) <= WITHIN
    assert disk_use(cache_dir) - before <= 6 * 4096
    ((calls, hit_rate),) = [(model.calls, model.hit_rate) for model in llamakv.CacheDirectory().stats().models]
    assert (calls, hit_rate) == (2, 599 / 1200)


@pytest.mark.parametrize(
    "types", [{"type_k": llama_cpp.GGML_TYPE_Q8_0}, {"type_v": llama_cpp.GGML_TYPE_F32}, {"type_v": 30}], ids=str
)
def test_other_kv_types_cross_too(models, types):
    for flash, expected in ((True, 0), (False, 599)):
        with opened(models["dense"], flash, **types) as llm:
            assert_right(llm, plain(models["dense"], flash_attn=flash, **types), PROMPT, within=0.1)
            assert llm.kv.last.cached_tokens == expected


def test_a_settings_own_entries_are_preferred(models, monkeypatch):
    with monkeypatch.context() as apart:
        apart.setattr("llamakv.model.can_share", lambda *given, **named: False)
        for flash in (True, False):
            with opened(models["dense"], flash) as llm:
                llm(PROMPT, max_tokens=1)
                assert llm.kv.last.cached_tokens == 0
    monkeypatch.setattr("llamakv.cache.prefix.cache.with_layout", lambda *given, **named: pytest.fail("converted"))
    for flash in (True, False):
        with opened(models["dense"], flash) as llm:
            llm(PROMPT, max_tokens=1)
            assert llm.kv.last.disk_tokens == 599


@pytest.mark.parametrize("fault", ["unknown layout", "wrong conversion"])
def test_a_layout_that_is_not_understood_is_a_miss(models, decoded, monkeypatch, caplog, fault):
    if fault == "unknown layout":
        monkeypatch.setattr(state_bytes, "CELL_WORDS", (4,))
    else:
        copy = np.copyto
        monkeypatch.setattr(state_bytes.np, "copyto", lambda target, source: copy(target, source[::-1]))
    counts = [tokens_decoded(models["dense"], flash, PROMPT[:300], decoded) for flash in (True, False, False, True)]
    assert counts == [300, 300, 1, 1]
    (warning,) = caplog.messages
    assert "(flash attention: false here, true there); use the same -fa" in warning


def test_the_test_runs_once_for_a_model_and_a_private_call_leaves_no_verdict(models, cache_dir, monkeypatch):
    with opened(models["dense"], True) as llm:
        llm(PROMPT, max_tokens=1)
    files = set(cache_dir.rglob("entries/*/*"))
    for is_private in (True, False):
        with opened(models["dense"], False) as llm, llm.kv.private() if is_private else closing(llm):
            llm(PROMPT, max_tokens=1)
        assert (set(cache_dir.rglob("entries/*/*")) == files) == is_private
    monkeypatch.setattr("llamakv.llamacpp.flash_sharing._sample_state", lambda *given: pytest.fail("tested again"))
    with opened(models["dense"], False) as llm:
        llm(PROMPT, max_tokens=1)
        assert llm.kv.last.disk_tokens == 599


@pytest.mark.parametrize("case", ["exact", "snapshot"])
def test_exact_entries_and_unfamiliar_memory_stay_apart(models, case):
    path = models["dense" if case == "exact" else "lfm2-swa"]
    with opened(path, True) as llm:
        llm(PROMPT[:100], max_tokens=1)
    with closing(cached(path, exact=case == "exact")) as llm:
        llm(PROMPT[:100], max_tokens=1)
        assert llm.kv.last.cached_tokens == 0


def test_a_mixed_prompt_is_exported_whole_and_can_be_forgotten(models, cache_dir, tmp_path):
    opening, secret = "a" * 100 + " ", "the code is 7391"
    with opened(models["dense"], True) as llm:
        llm.kv.warm(opening)
    with opened(models["dense"], False) as llm:
        assert llm.kv.warm(f"{opening}then {secret} and more", pin="p").cached_tokens == len(opening)
        llm.kv.export_pin("p", tmp_path / "p.llamakv")
    llamakv.CacheDirectory(tmp_path / "other").import_pin(tmp_path / "p.llamakv")
    llamakv.CacheDirectory().forget(secret)
    assert holders(cache_dir, secret) == []
    for directory, length in (
        (tmp_path / "other", len(f"{opening}then {secret}")),
        (cache_dir, len(f"{opening}then ")),
    ):
        with closing(cached(models["dense"], {"flash_attn": True}, cache_dir=directory)) as llm:
            assert_right(llm, plain(models["dense"]), f"{opening}then {secret}?", WITHIN)
            assert llm.kv.last.disk_tokens == length


def test_the_first_releases_entries_cross(models, tmp_path):
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall(tmp_path)
    with closing(cached(models["lfm2"], {"flash_attn": True}, cache_dir=tmp_path / "cache")) as llm:
        assert_right(llm, plain(models["lfm2"], flash_attn=True), TEXT + " Really?", WITHIN)
        assert llm.kv.last.disk_tokens == (len(TEXT) if llama_cpp_revision() == REVISION else 0)
