"""`LlamaState` caches for `Llama.set_cache`."""

import random

import llama_cpp
import numpy as np
import pytest
from llama_cpp import Llama, LlamaState

import llamakv
from llamakv import LlamaCacheKey
from llamakv.cache.store import disk
from tests import tiny
from tests.helpers.support import LogitSpy, assert_right, cached, first_logits, gap, plain, random_tokens

PROMPT = random_tokens(0, 300)


def state_of(tokens, size=100):
    return LlamaState(np.array(tokens, np.intc), np.ones((2, 3), np.single), len(tokens), bytes(size), size, seed=7)


@pytest.fixture(params=["ram", "disk"])
def make(request, tmp_path):
    def make(capacity=2 << 30, module=llamakv, **arguments):
        if request.param == "ram":
            return module.LlamaRAMCache(capacity_bytes=capacity, **arguments)
        return module.LlamaDiskCache(cache_dir=str(tmp_path / module.__name__), capacity_bytes=capacity, **arguments)

    return make


def matched(cache, key):
    try:
        return Llama.longest_token_prefix(cache[key].input_ids.tolist(), key)
    except KeyError:
        return None


@pytest.mark.parametrize("seed", range(2))
def test_matches_agree_with_the_stock_classes(make, seed):
    rng, ours, stock, keys = random.Random(seed), make(), make(module=llama_cpp), [[]]
    for _ in range(400):
        base = rng.choice(keys)
        key = base[: rng.randint(0, len(base))] + rng.choices([1, 2, 256, 257, 70000], k=rng.randint(0, 4))
        assert (key in ours, matched(ours, key)) == (key in stock, matched(stock, key))
        if rng.random() < 0.3:
            ours[key] = stock[key] = state_of(key)
            keys.append(key)


def test_least_recently_used_goes_first_as_in_the_stock_classes(make):
    size, rng = 400_000, random.Random(0)
    ours, stock = make(int(5.5 * size)), make(int(5.5 * size), module=llama_cpp)
    for _ in range(120):
        key = [rng.randrange(9), 1]
        if rng.random() < 0.5:
            ours[key] = stock[key] = state_of(key, size)
        assert matched(ours, key) == matched(stock, key)
        assert [[n] in ours for n in range(9)] == [[n] in stock for n in range(9)]
        assert ours.cache_size <= ours.capacity_bytes


def test_a_state_comes_back_whole_and_stays(make, capfd):
    cache = make()
    assert cache
    assert isinstance(cache, llamakv.BaseLlamaCache)
    assert (cache.cache_size, llamakv.LlamaCache) == (0, llamakv.LlamaRAMCache)
    cache[(1, 2)] = state_of([9])
    cache[np.array([1, 2])] = state_of([1, 2], 50_000)
    for _ in range(2):
        state = cache[[1, 2, 3]]
        assert (state.input_ids.tolist(), state.llama_state, state.n_tokens, state.seed) == (
            [1, 2],
            bytes(50_000),
            2,
            7,
        )
        assert (state.scores.tolist(), state.scores.dtype) == ([[1] * 3] * 2, np.single)
        state.input_ids[0] = 5
    assert 50_000 < cache.cache_size < 60_000
    assert capfd.readouterr() == ("", "")


def test_adapters_and_scales_must_match_exactly(make):
    cache = make()
    cache[LlamaCacheKey((("a", 0.5), ("b", 1.0)), (1, 2, 3))] = state_of([1, 2, 3])
    cache[[4]] = state_of([4])
    assert LlamaCacheKey({"b": 1, "a": 0.5}, [1, 2]) in cache
    assert cache[LlamaCacheKey((), [4, 5])].n_tokens == 1
    for adapters in ((), {"a": 0.5}, {"a": 0.6, "b": 1}, {"a": 0.5, "c": 1}):
        assert LlamaCacheKey(adapters, [1, 2, 3]) not in cache
        with pytest.raises(KeyError):
            cache[LlamaCacheKey(adapters, [1, 2, 3])]
    assert [1, 2, 3] not in cache
    assert LlamaCacheKey({"a": 0.5, "b": 1}, [4]) not in cache


def test_a_lookup_reads_one_entry_however_many_there_are(tmp_path, monkeypatch):
    cache = llamakv.LlamaDiskCache(tmp_path)
    for number in range(100):
        cache[[0, number]] = state_of([0, number])
    opened, read_header = set(), disk.read_header
    monkeypatch.setattr(disk, "read_header", lambda path: (opened.add(path), read_header(path))[1])
    assert matched(cache, [0, 57, 1]) == 2
    assert len(opened) == 1


def test_two_caches_share_a_directory_and_survive_damage(tmp_path, caplog):
    first, second = llamakv.LlamaDiskCache(tmp_path), llamakv.LlamaDiskCache(tmp_path)
    first[[1]] = state_of([1])
    assert matched(second, [1, 2]) == 1
    (short,) = tmp_path.glob("store-v1/entries/state/*")
    first[[1, 2]] = state_of([1, 2])
    assert matched(second, [1, 2]) == 2
    (long,) = set(tmp_path.glob("store-v1/entries/state/*")) - {short}
    long.write_bytes(long.read_bytes()[:-1] + b"?")
    assert matched(second, [1, 2]) == 1
    assert len(caplog.records) == 1


def test_a_small_state_cache_does_not_shrink_the_directory_that_it_shares(models, cache_dir):
    llm = cached(models["dense"], ram_bytes=0)
    llm.kv.warm(PROMPT)
    llm.kv.flush()
    cache = llamakv.LlamaDiskCache(cache_dir, 100_000)
    for number in range(5):
        cache[[number]] = state_of([number], 40_000)
    assert (cache.cache_size <= 100_000, llm.kv.explain(PROMPT).matched_tokens) == (True, 300)


@pytest.mark.parametrize("is_bound", [True, False])
@pytest.mark.parametrize("family", ["dense", "lfm2"])
def test_under_set_cache(models, make, decoded, family, is_bound):
    llm = plain(models[family])
    llm.set_cache(make(model=llm if is_bound else None))
    first_logits(llm, PROMPT)
    assert llm.cache.cache_size <= 1.2 * llm.save_state().llama_state_size
    first_logits(llm, [65] * 20)
    decoded.take()
    assert_right(llm, plain(models[family]), [*PROMPT, 66, 67])
    assert decoded.batches[0] == 2


@pytest.fixture(params=["with model=", "as the stock class is made"])
def with_disk_cache(request):
    def load(path, directory, **llama):
        llm = plain(path, **llama)
        llm.set_cache(llamakv.LlamaDiskCache(directory, model=llm if "=" in request.param else None))
        return llm

    return load


def test_models_and_adapters_are_kept_apart(models, adapters, tmp_path, with_disk_cache, decoded):
    other = tiny.write_model(tmp_path / "other.gguf", seed=1)
    for path, llama in ((models["dense"], {}), (other, {}), (models["dense"], {"lora_path": adapters["a"]})):
        llm = with_disk_cache(path, tmp_path / "cache", **llama)
        decoded.take()
        assert_right(llm, plain(path, **llama), PROMPT)
        assert (decoded.batches[0], PROMPT in llm.cache) == (300, True)


def test_one_cache_serves_each_of_several_models_its_own_states(models, tmp_path, make, decoded):
    paths, cache = (models["dense"], tiny.write_model(tmp_path / "other.gguf", seed=1)), make()

    class Counting(llamakv.BaseLlamaCache):
        """A program's own class between the Llama and the cache."""

        cache_size = 0

        def __getitem__(self, key):
            return cache[key]

        def __contains__(self, key):
            return key in cache

        def __setitem__(self, key, value):
            cache[key] = value

    for expected in (301, 1):
        for path in paths:
            llm = plain(path)
            llm.cache = Counting()
            decoded.take()
            assert_right(llm, plain(path), [*PROMPT, 65 + expected % 7])
            assert decoded.batches[0] == expected


def test_a_llama_is_never_given_a_state_of_unknown_origin(models, tmp_path, make):
    other, cache = plain(tiny.write_model(tmp_path / "other.gguf", seed=1)), make()
    other.eval(PROMPT)
    cache[PROMPT] = other.save_state()
    for llm in (plain(models["dense"]), cached(models["dense"], disk_bytes=0)):
        llm.set_cache(cache)
        spy = LogitSpy()
        list(llm([*PROMPT, 65], max_tokens=1, stream=True, logits_processor=spy.processors))
        assert gap(spy.seen[0], first_logits(plain(models["dense"]), [*PROMPT, 65])) < 0.01


def test_a_direct_lookup_finds_what_a_llama_stored(models, tmp_path):
    llm = plain(models["dense"])
    llm.set_cache(llamakv.LlamaDiskCache(tmp_path))
    first_logits(llm, PROMPT)
    cache, fresh = llamakv.LlamaDiskCache(tmp_path), plain(models["dense"])
    cache[PROMPT[:5]] = state_of(PROMPT[:5])
    assert (matched(cache, PROMPT), matched(cache, PROMPT[:5])) == (300, 5)
    assert LlamaCacheKey({"a.gguf": 1}, PROMPT) not in cache
    fresh.load_state(cache[PROMPT])
    assert_right(fresh, plain(models["dense"]), [*PROMPT, 65, 66])


def test_a_bound_cache_follows_a_wrapped_models_adapters(models, adapters):
    llm = cached(models["dense"])
    llm.set_cache(llamakv.LlamaRAMCache(model=llm))
    first_logits(llm, PROMPT)
    llm.kv.set_adapters({adapters["a"]: 1})
    assert_right(llm, plain(models["dense"], lora_path=adapters["a"]), PROMPT)


def test_a_hit_does_not_replay_the_stored_seed(models, tmp_path, with_disk_cache):
    llm, reference = with_disk_cache(models["dense"], tmp_path, seed=3), plain(models["dense"], seed=3)

    def texts(model):
        return [model(prompt, temperature=2.0)["choices"][0]["text"] for prompt in [PROMPT, "other"] * 3]

    assert texts(llm) == texts(reference)


def test_a_state_from_another_context_size_is_safe(models, tmp_path, decoded, with_disk_cache):
    long = random_tokens(0, 900)
    first_logits(with_disk_cache(models["dense"], tmp_path, n_ctx=512), PROMPT)
    assert_right(with_disk_cache(models["dense"], tmp_path, n_ctx=2048), plain(models["dense"]), long)
    decoded.take()
    assert_right(with_disk_cache(models["dense"], tmp_path, n_ctx=512), plain(models["dense"]), long[:400])
    assert decoded.batches[0] == 100


@pytest.mark.parametrize("swa_full", [True, False])
def test_nothing_is_kept_for_a_sliding_window_model(models, tmp_path, caplog, swa_full, with_disk_cache):
    llm = with_disk_cache(models["swa"], tmp_path, swa_full=swa_full)
    first_logits(llm, PROMPT)
    assert (PROMPT in llm.cache, llm.cache.cache_size) == (False, 0)
    assert "use wrap()" in caplog.text


def test_a_bad_key_is_named(make):
    with pytest.raises(llamakv.LlamaKVError, match="tokenize"):
        make()["text"]
    with pytest.raises(llamakv.LlamaKVError, match="pairs"):
        LlamaCacheKey(["a.gguf"], [1])
