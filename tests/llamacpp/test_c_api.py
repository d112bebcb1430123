"""What a program sets or loads through llama.cpp's C API never reaches a context that lacks it."""

import ctypes
import shutil

import llama_cpp
import numpy as np
import pytest
from llama_cpp import llama_set_adapters_lora

import llamakv
from llamakv.llamacpp import watch
from tests import tiny
from tests.helpers.support import assert_right, cached, first_logits, fresh_logits, gap, plain, random_tokens

PROMPT = random_tokens(0, 300)


def set_adapter(llm, path, scale=1.0):
    handle = llama_cpp.llama_adapter_lora_init(llm.model, str(path).encode())
    llama_set_adapters_lora(
        llm.ctx, (llama_cpp.llama_adapter_lora_p_ctypes * 1)(handle), 1, (ctypes.c_float * 1)(scale)
    )
    return handle


def set_control_vector(llm, seed, last_layer=99):
    values = np.random.default_rng(seed).standard_normal(llm.n_embd() * 4, np.float32)
    data = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    assert llama_cpp.llama_set_adapter_cvec(llm.ctx, data, len(values), llm.n_embd(), 1, last_layer) == 0


def clear_all(llm):
    llama_set_adapters_lora(llm.ctx, None, 0, None)
    llama_cpp.llama_set_adapter_cvec(llm.ctx, None, 0, 0, 0, 0)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A control vector acts on a layer's output, from the second on, so it takes three layers to change the KV."""
    path = tmp_path_factory.mktemp("deep") / "model.gguf"
    return tiny.write_dense(path, layers=4, heads=2, kv_heads=2, head_size=32, width=64, feed_forward=64)


@pytest.fixture(params=["adapter", "control vector"])
def steering(request, models, adapters, deep):
    """A model, and two different ways to steer it."""
    if request.param == "adapter":
        return models["dense"], [lambda llm, name=name: set_adapter(llm, adapters[name]) for name in "ab"]
    return deep, [lambda llm, seed=seed: set_control_vector(llm, seed) for seed in (1, 2)]


def steered(path, steer):
    llm = plain(path)
    steer(llm)
    return llm


def as_if_llamakv_were_imported_now(llm):
    del watch._by_context[llm.ctx]
    watch._adapter_files.clear()
    return llm


def test_each_setting_has_entries_of_its_own(steering, decoded):
    path, (first, second) = steering
    references = {steer: fresh_logits(steered(path, steer), PROMPT) for steer in (first, second, clear_all)}
    assert min(gap(references[first], references[other]) for other in (second, clear_all)) > 0.1
    llm = cached(path)
    for expected in (300, 1):
        for steer in (first, second, clear_all):
            steer(llm)
            decoded.take()
            assert gap(first_logits(llm, PROMPT), references[steer]) < 0.01
            assert decoded.take() == expected
    llm.close()
    assert_right(cached(path), plain(path), PROMPT)


def test_an_adapter_shares_its_entries_with_set_adapters(models, adapters):
    llm = cached(models["dense"])
    set_adapter(llm, adapters["a"], 0.5)
    first_logits(llm, PROMPT)
    llm.kv.set_adapters({})
    assert_right(llm, plain(models["dense"]), PROMPT)
    llm.kv.set_adapters({adapters["a"]: 0.5})
    assert_right(llm, plain(models["dense"], lora_path=adapters["a"], lora_scale=0.5), PROMPT)
    assert llm.kv.last.cached_tokens == 299


def test_the_layers_of_a_control_vector_count(deep):
    llm = cached(deep)
    for last_layer in (1, 2):
        set_control_vector(llm, 1, last_layer)
        assert_right(llm, steered(deep, lambda each, last=last_layer: set_control_vector(each, 1, last)), PROMPT)


def test_a_change_in_the_middle_of_a_reply_is_not_stored(steering):
    path, (steer, _) = steering
    llm = cached(path)
    stream = llm.generate(PROMPT[:200], temp=0)
    reply = [next(stream)]
    steer(llm)
    reply += [next(stream) for _ in range(80)]
    llm.close()
    assert_right(cached(path), plain(path), PROMPT[:200] + reply)
    assert_right(llamakv.wrap(steered(path, steer)), steered(path, steer), PROMPT[:200] + reply)


@pytest.mark.parametrize("cache", ["wrap", "results", "states"])
def test_what_was_set_before_llamakv_was_imported_is_found(steering, caplog, tmp_path, cache):
    path, (steer, _) = steering

    def answer(llm):
        if cache == "states":
            llm.set_cache(llamakv.LlamaDiskCache(tmp_path))
        else:
            llamakv.wrap(llm, results=cache == "results")
        text = llm(PROMPT, max_tokens=20, temperature=0)["choices"][0]["text"]
        llm.close()
        return text

    expected = [
        llm(PROMPT, max_tokens=20, temperature=0)["choices"][0]["text"] for llm in (steered(path, steer), plain(path))
    ]
    assert expected[0] != expected[1]
    for _ in range(2):
        loaded = (steered(path, steer), plain(path))
        assert [answer(as_if_llamakv_were_imported_now(llm)) for llm in loaded] == expected
    assert caplog.text.count("before llamakv could see that") == 2


@pytest.mark.parametrize(
    ("family", "llama"),
    [*((family, {}) for family in tiny.FAMILIES), ("longrope", {}), ("dense", {"embedding": True})],
)
def test_an_untouched_context_passes_the_probe_and_keeps_its_contents(models, caplog, family, llama):
    llm, reference = as_if_llamakv_were_imported_now(plain(models[family], **llama)), plain(models[family], **llama)
    for each in (llm, reference):
        each.eval(PROMPT[:100])
    streams = [each.generate([], reset=False, temp=0) for each in (llamakv.wrap(llm), reference)]
    ours, stock = ([next(stream) for _ in range(8)] for stream in streams)
    assert (ours, watch.watch_of(llm.ctx).has_known_past, caplog.text) == (stock, True, "")


def test_the_adapter_of_lora_path_passes_the_probe(models, adapters):
    for expected in (0, 299):
        llm = llamakv.wrap(as_if_llamakv_were_imported_now(plain(models["dense"], lora_path=adapters["a"])))
        first_logits(llm, PROMPT)
        assert llm.kv.last.cached_tokens == expected
        llm.close()


def test_an_adapter_whose_file_was_replaced_runs_uncached(models, adapters, tmp_path, caplog):
    llm, path = cached(models["dense"]), shutil.copy(adapters["a"], tmp_path / "style.gguf")
    set_adapter(llm, path)
    loaded_at = max(file.loaded_at for file in watch._adapter_files.values())
    while path.stat().st_ctime <= loaded_at:
        shutil.copy(adapters["b"], path)
    first_logits(llm, PROMPT)
    llm.close()
    assert "changed after it was loaded" in caplog.text
    b = {"lora_path": adapters["b"]}
    assert_right(cached(models["dense"], b), plain(models["dense"], **b), PROMPT)


def load_whole_state(llm, source):
    state = source.save_state().llama_state
    assert llama_cpp.llama_state_set_data(llm.ctx, (ctypes.c_uint8 * len(state)).from_buffer_copy(state), len(state))


def load_sequence(llm, source):
    state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(source.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(source.ctx, state, len(state), 0)
    assert llama_cpp.llama_state_seq_set_data(llm.ctx, state, len(state), 0)


def decode_other_tokens(llm, source):
    llm._ctx.kv_cache_seq_rm(0, 0, -1)
    llm._batch.set_batch(source.input_ids[: source.n_tokens].tolist(), 0, False)
    llm._ctx.decode(llm._batch)


def swap_two_halves(llm, source):
    half = llm.n_tokens // 2
    llm._ctx.kv_cache_seq_shift(0, 0, half, 2 * half)
    llm._ctx.kv_cache_seq_shift(0, half, -1, -half)


@pytest.mark.parametrize("replace", [load_whole_state, load_sequence, decode_other_tokens, swap_two_halves])
def test_other_kv_of_the_same_length_is_not_taken_for_ours(models, replace):
    llm, source = cached(models["dense"]), plain(models["dense"])
    source.eval(random_tokens(1, 200))
    first_logits(llm, PROMPT[:200])
    replace(llm, source)
    assert_right(llm, plain(models["dense"]), PROMPT)
    llm.close()
    assert_right(cached(models["dense"]), plain(models["dense"]), PROMPT)


def test_attention_that_was_made_non_causal_is_not_cached(models):
    llm = cached(models["dense"])
    llama_cpp.llama_set_causal_attn(llm.ctx, False)
    first_logits(llm, PROMPT)
    llama_cpp.llama_set_causal_attn(llm.ctx, True)
    assert_right(llm, plain(models["dense"]), PROMPT)


def test_a_state_cache_follows_the_c_api_too(steering, tmp_path):
    path, (steer, _) = steering

    def with_cache(llm):
        llm.set_cache(llamakv.LlamaDiskCache(tmp_path))
        return llm

    llm = with_cache(plain(path))
    first_logits(llm, PROMPT[:200])
    steer(llm)
    first_logits(llm, PROMPT)  # The context still has the KV that it computed unsteered.
    for _ in range(2):
        assert_right(with_cache(steered(path, steer)), steered(path, steer), [*PROMPT, 65])
        assert_right(with_cache(plain(path)), plain(path), [*PROMPT, 65])


@pytest.mark.parametrize("is_seen", [True, False])
def test_an_adapter_that_takes_the_address_of_a_freed_one_is_told_from_it(models, adapters, is_seen):
    a = {"lora_path": adapters["a"]}
    llm = cached(models["dense"], a) if is_seen else plain(models["dense"], **a)
    clear_all(llm)
    llama_cpp.llama_adapter_lora_free(llm._lora_adapter)
    llm._lora_adapter = set_adapter(llm, adapters["b"])
    first_logits(llm if is_seen else llamakv.wrap(as_if_llamakv_were_imported_now(llm)), PROMPT)
    llm.close()
    assert_right(cached(models["dense"], a), plain(models["dense"], **a), PROMPT)


def test_a_batch_uses_the_adapters_that_were_set_on_its_llama(models, adapters):
    llm, body = cached(models["dense"]), {"prompt": PROMPT, "max_tokens": 12, "temperature": 0}
    for path in (adapters["a"], adapters["b"], None):
        set_adapter(llm, path) if path else clear_all(llm)
        (result,) = llamakv.batch(llm, [body])
        assert result["choices"][0]["text"] == plain(models["dense"], lora_path=path)(**body)["choices"][0]["text"]


@pytest.mark.parametrize("is_seen", [True, False])
def test_an_engine_refuses_a_llama_whose_control_vector_it_would_lack(deep, is_seen):
    llm = steered(deep, lambda llm: set_control_vector(llm, 1))
    engine = llamakv.Engine(llm if is_seen else as_if_llamakv_were_imported_now(llm))
    with engine, pytest.raises(llamakv.LlamaKVError, match="has a control vector"):
        engine.create(prompt=PROMPT, max_tokens=1)


@pytest.mark.parametrize("past", ["an adapter that is gone", "a hole"])
def test_a_state_cache_stores_nothing_of_a_context_with_a_past(models, adapters, tmp_path, decoded, past):
    llm, other = plain(models["dense"]), plain(models["dense"])
    if past == "a hole":
        first_logits(llm, PROMPT[:200])
        llm._ctx.kv_cache_seq_rm(0, 4, 40)
    else:
        set_adapter(llm, adapters["a"])
        first_logits(llm, PROMPT[:200])
        clear_all(llm)
        as_if_llamakv_were_imported_now(llm)
    for each in (llm, other):
        each.set_cache(llamakv.LlamaDiskCache(tmp_path))
    first_logits(llm, PROMPT)
    decoded.take()
    assert_right(other, plain(models["dense"]), [*PROMPT, 65])
    assert decoded.batches[0] == 1


@pytest.mark.parametrize("event", ["a hit whose stream is dropped", "a loaded state"])
def test_a_state_cache_goes_on_storing(models, event):
    llm, cache = plain(models["dense"]), llamakv.LlamaRAMCache()
    llm.set_cache(cache)
    for prompt in (PROMPT, random_tokens(1, 50)):
        first_logits(llm, prompt)
    if event == "a loaded state":
        llm.load_state(llm.save_state())
    else:
        next(llm(PROMPT, max_tokens=9, stream=True))
    before = cache.cache_size
    first_logits(llm, [*PROMPT[:100], 65] if "hit" in event else [1, 2, 3])
    assert cache.cache_size > before


def test_a_state_cache_on_a_wrapped_llama_keeps_steered_states_apart(steering):
    path, (steer, _) = steering
    states, llm, other = llamakv.LlamaRAMCache(), cached(path), cached(path)
    steer(llm)
    for each in (llm, other):
        each.set_cache(states)
    first_logits(llm, PROMPT)
    assert PROMPT in states
    assert_right(other, plain(path), [*PROMPT, 65])
