"""What changes the KV misses, and what does not, hits."""

import os
import shutil
import threading
import time

import llama_cpp
import pytest

import llamakv
from llamakv.cache import fingerprint
from llamakv.llamacpp import identity
from tests import tiny
from tests.helpers.support import assert_right, cached, first_logits, fresh_logits, gap, plain, random_tokens

PROMPT = random_tokens(0, 200)


def reused(path, llama=None, **settings):
    """Tokens that a new model takes from the cache. Its logits must be right either way."""
    llm = cached(path, llama, **settings)
    assert_right(llm, plain(path, **llama or {}), PROMPT, within=0.05)
    llm.close()
    return llm.kv.last.cached_tokens


@pytest.mark.parametrize(
    "llama",
    [{"n_ctx": 4096}, {"n_batch": 32}, {"n_threads_batch": 2}, {"use_mmap": False}, {"logits_all": True}],
    ids=str,
)
def test_settings_that_leave_the_kv_alone_hit(models, llama):
    assert (reused(models["dense"]), reused(models["dense"], llama)) == (0, 199)


@pytest.mark.parametrize(
    "llama",
    [
        {"rope_freq_base": 500.0},
        {"rope_freq_scale": 0.5},
        {"rope_scaling_type": llama_cpp.LLAMA_ROPE_SCALING_TYPE_YARN, "rope_freq_scale": 0.25},
        {"type_k": llama_cpp.GGML_TYPE_Q8_0},
        {"type_v": llama_cpp.GGML_TYPE_F32},
        {"kv_overrides": {"llama.rope.freq_base": 700.0}},
    ],
    ids=str,
)
def test_settings_that_change_the_kv_miss(models, llama):
    assert [reused(models["dense"], each) for each in (None, llama, llama)] == [0, 0, 199]


def test_namespace_rotation_and_revision_miss(models, monkeypatch):
    assert (reused(models["dense"]), reused(models["dense"], namespace="steered")) == (0, 0)
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    assert reused(models["dense"]) == 0
    monkeypatch.setattr(identity, "llama_cpp_revision", lambda: "another")
    assert reused(models["dense"]) == 0


def test_long_rope_depends_on_the_context_size(models):
    short, long = tiny.LONGROPE_ORIGINAL_CONTEXT, 4 * tiny.LONGROPE_ORIGINAL_CONTEXT
    assert [reused(models["longrope"], {"n_ctx": size}) for size in (short, long, 2 * long, short)] == [0, 0, 199, 199]


def test_a_renamed_model_hits(models, tmp_path):
    reused(models["dense"])
    assert reused(shutil.copy(models["dense"], tmp_path / "renamed.gguf")) == 199


def test_other_weights_at_the_same_path_miss_even_with_the_same_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLED_AFTER_SECONDS", 0)
    path, other = tiny.write_model(tmp_path / "a.gguf"), tiny.write_model(tmp_path / "b.gguf", seed=1)
    before = path.stat()
    assert (reused(path), reused(path)) == (0, 199)
    shutil.copyfile(other, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reused(path) == 0


def test_weights_are_hashed_once(models, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLED_AFTER_SECONDS", 0)
    hashed, hash_model = [], fingerprint.fingerprint_model
    monkeypatch.setattr(fingerprint, "fingerprint_model", lambda path: (hashed.append(path), hash_model(path))[1])
    assert [reused(models["dense"]) for _ in range(3)] == [0, 199, 199]
    assert len(hashed) == 1


@pytest.mark.parametrize("family", ["dense", "lfm2"])
def test_a_large_new_model_is_hashed_while_it_prefills(models, monkeypatch, decoded, family):
    """The hash here cannot finish until the first batch has been decoded."""
    has_decoded, hash_model, decode = threading.Event(), fingerprint.fingerprint_model, decoded._decode
    monkeypatch.setattr(fingerprint, "_BACKGROUND_FROM_BYTES", 0)
    monkeypatch.setattr(fingerprint, "fingerprint_model", lambda path: has_decoded.wait(20) and hash_model(path))
    monkeypatch.setattr(decoded, "_decode", lambda *arguments: (decode(*arguments), has_decoded.set())[0])
    assert (reused(models[family]), reused(models[family])) == (0, 199)


def test_a_file_replaced_between_loading_and_wrapping_runs_uncached(tmp_path, caplog):
    path = tiny.write_model(tmp_path / "a.gguf")
    stale = plain(path)
    time.sleep(0.05)  # File times are coarser than the clock.
    tiny.write_model(tmp_path / "b.gguf", seed=1).replace(path)
    first_logits(llamakv.wrap(stale), PROMPT)
    stale.close()
    assert "changed after it was loaded" in caplog.text
    assert reused(path) == 0


@pytest.mark.parametrize("embedding", [False, True])
def test_a_verbose_llama_that_answered_after_its_file_was_replaced_runs_uncached(tmp_path, caplog, embedding):
    """Each of its calls resets the clock that says when it was loaded."""
    path = tiny.write_model(tmp_path / "model.gguf")
    llm = plain(path, embedding=embedding)
    llm.verbose = True
    os.replace(tiny.write_model(tmp_path / "other.gguf", seed=1), path)
    time.sleep(0.05)
    llm.embed("Hi") if embedding else llm("Hi", max_tokens=1)
    first_logits(llamakv.wrap(llm), PROMPT)
    llm.close()
    assert "runs uncached" in caplog.text
    assert reused(path) == 0


def test_a_file_overwritten_under_a_running_model_stops_the_caching(tmp_path, caplog):
    path = tiny.write_model(tmp_path / "a.gguf")
    original, llm = path.read_bytes(), cached(path)
    time.sleep(0.05)
    with open(path, "r+b") as file:
        file.write(tiny.write_model(tmp_path / "b.gguf", seed=1).read_bytes())
    first_logits(llm, PROMPT)
    llm.close()
    assert "overwritten" in caplog.text
    path.write_bytes(original)
    assert reused(path) == 0


def test_split_models_hash_every_shard(tmp_path):
    (tmp_path / "other").mkdir()
    first = tiny.write_model(tmp_path / "m.gguf", shards=3)
    assert (reused(first), reused(first)) == (0, 199)
    other = tiny.write_model(tmp_path / "other" / "m.gguf", seed=1, shards=3)
    middle = first.name.replace("00001-of", "00002-of")
    other.with_name(middle).replace(first.with_name(middle))
    assert reused(first) == 0


def test_adapters_swap_and_come_back(models, adapters):
    llm, hits = cached(models["dense"]), []
    for name, scale in (("a", 1.0), ("b", 1.0), (None, 0), ("a", 1.0), ("a", 0.5), ("a", 0.0)):
        llm.kv.set_adapters({adapters[name]: scale} if name else {})
        assert_right(llm, plain(models["dense"], lora_path=adapters.get(name), lora_scale=scale), PROMPT)
        hits.append(llm.kv.last.cached_tokens)
    assert hits == [0, 0, 0, 199, 0, 199]


def test_several_adapters_in_any_order_and_under_any_name(models, adapters, tmp_path):
    llm = cached(models["dense"])
    llm.kv.set_adapters({adapters["a"]: 0.5, adapters["b"]: 1})
    both = first_logits(llm, PROMPT)
    for name, scale in (("a", 0.5), ("b", 1)):
        assert (
            gap(both, fresh_logits(plain(models["dense"], lora_path=adapters[name], lora_scale=scale), PROMPT)) > 0.01
        )
    llm.kv.set_adapters({adapters["b"]: 1.0, shutil.copy(adapters["a"], tmp_path / "copy.gguf"): 0.5})
    assert gap(first_logits(llm, PROMPT), both) <= 0.01
    assert llm.kv.last.ram_tokens == 199


def test_an_adapter_given_to_the_llama_is_the_same_as_one_set_later(models, adapters):
    llm = cached(models["dense"], {"lora_path": adapters["a"], "lora_scale": 0.8})
    first_logits(llm, PROMPT)
    llm.kv.set_adapters({})
    assert_right(llm, plain(models["dense"]), PROMPT)
    llm.kv.set_adapters({adapters["a"]: 0.8})
    assert_right(llm, plain(models["dense"], lora_path=adapters["a"], lora_scale=0.8), PROMPT)
    assert llm.kv.last.ram_tokens == 199


def test_a_bad_adapter_is_named_and_changes_nothing(models, adapters):
    llm = cached(models["dense"])
    llm.kv.set_adapters({adapters["a"]: 1})
    for bad, cause in (
        ({"nope.gguf": 1}, "nope.gguf"),
        ({models["dense"]: 1}, "not a LoRA"),
        ({adapters["b"]: "x"}, "scale"),
    ):
        with pytest.raises(llamakv.LlamaKVError, match=cause):
            llm.kv.set_adapters({adapters["b"]: 1} | bad)
    assert_right(llm, plain(models["dense"], lora_path=adapters["a"]), PROMPT)
