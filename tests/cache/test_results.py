"""`ResultCache`, and replaying repeated requests."""

import inspect

import filelock
import numpy as np
import pytest
from llama_cpp import Llama, LlamaGrammar, StoppingCriteriaList

import llamakv
from tests import tiny
from tests.helpers.support import cached, chat_messages, plain


@pytest.fixture(params=["ram", "disk"])
def make(request, tmp_path):
    return lambda *a, **k: llamakv.ResultCache(*a, **k, cache_dir=tmp_path if request.param == "disk" else None)


ARRAYS = [
    np.arange(24, dtype=np.float16).reshape(2, 3, 4),
    np.arange(6, dtype=">i4").reshape(2, 3).T,
    np.zeros((0, 3), np.complex64),
    np.array(3.5),
    np.array(["a", "bc"]),
    np.array([True, False]),
    np.array([(1, 2.0)], dtype=[("id", "i4"), ("logit", "f4")]),
    np.float32(0.1),
    np.float64(0.1),
]


def test_values_come_back_equal_and_independent(make):
    cache, plain_data = make(), {"text": "é\ud800\0", 7: [None, True, 2**70, -0.0, float("inf"), (b"\xff", "array")]}
    value = {"plain": plain_data, "nested": [{"arrays": [array.copy() for array in ARRAYS]}]}
    cache.set({"prompt": "p"}, value)
    value["nested"][0]["arrays"][0][:] = 0
    for _ in range(2):
        stored = cache.get({"prompt": "p"})
        assert stored["plain"] == plain_data
        for ours, theirs in zip(stored["nested"][0]["arrays"], ARRAYS, strict=True):
            assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
            assert np.array_equal(ours, theirs)
        stored["nested"][0]["arrays"][0][:] = 0


def test_requests_are_told_apart_unambiguously(make):
    cache = make()
    requests = [
        1,
        1.0,
        True,
        "1",
        [1],
        [[1]],
        ["a", "b"],
        ["ab"],
        {"1": 1},
        {1: 1},
        None,
        np.array([1]),
        np.array([1.0]),
    ]
    for number, request in enumerate(requests):
        cache.set(request, number)
    assert [cache.get(request) for request in requests] == list(range(len(requests)))
    cache.set({"a": 1, "b": 2}, None)
    assert (cache.get({"b": 2, "a": 1}, "absent"), cache.get("other", "absent")) == (None, "absent")


def test_bounded_by_count_and_by_bytes(make):
    cache = make("100kB", max_entries=3)
    for name in "abc":
        cache.set(name, name)
    cache.get("a")
    cache.set("d", "d")
    assert ([name in cache for name in "abcd"], len(cache)) == ([True, False, True, True], 3)
    cache.set("huge", bytes(200_000))
    assert ("huge" in cache, len(cache)) == (False, 3)
    for name in "xy":
        cache.set(name, bytes(60_000))
    assert ("x" in cache, "y" in cache, 60_000 < cache.cache_size <= cache.capacity_bytes) == (False, True, True)
    cache.clear()
    assert (len(cache), cache.cache_size, cache.get("y")) == (0, 0, None)


@pytest.mark.parametrize("value", [object(), {1, 2}, np.array([{}]), np.ma.array([1], mask=[True]), [print]])
def test_what_would_need_pickle_is_refused(make, value):
    with pytest.raises(llamakv.LlamaKVError, match="cannot be stored"):
        make().set("key", value)


def joined(result):
    chunks = [result] if isinstance(result, dict) else list(result)
    choices = [chunk["choices"][0] for chunk in chunks]
    texts = (c["text"] if "text" in c else c.get("message", c.get("delta")).get("content", "") for c in choices)
    return "".join(texts), choices[-1]["finish_reason"]


@pytest.mark.parametrize("route", ["create_completion", "create_chat_completion"])
@pytest.mark.parametrize("first_streamed", [False, True])
@pytest.mark.parametrize("deterministic", [{"temperature": 0}, {"temperature": 1.0, "seed": 3}])
def test_a_repeated_request_is_replayed_with_no_decode(models, decoded, route, first_streamed, deterministic):
    prompt, arguments = chat_messages("s", "u") if "chat" in route else "hello", {"max_tokens": 9, **deterministic}
    expected = getattr(plain(models["dense"]), route)(prompt, **arguments)
    first = cached(models["dense"], results=True)
    joined(getattr(first, route)(prompt, stream=first_streamed, **arguments))
    first.close()
    llm = cached(models["dense"], results=True)
    decoded.take()
    whole = getattr(llm, route)(prompt, **arguments)
    *chunks, last = getattr(llm, route)(prompt, stream=True, stream_options={"include_usage": True}, **arguments)
    assert decoded.take() == 0
    assert (whole["choices"], joined(chunks)) == (expected["choices"], joined(expected))
    details = {"prompt_tokens_details": {"cached_tokens": expected["usage"]["prompt_tokens"]}}
    assert whole["usage"] == last["usage"] == expected["usage"] | details
    assert llm.kv.last.replayed


CHANGES = {
    "prompt": "hello!",
    "suffix": "x",
    "max_tokens": 5,
    "temperature": 0.7,
    "top_p": 0.9,
    "min_p": 0.1,
    "typical_p": 0.9,
    "logprobs": 1,
    "stop": ["zz"],
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "repeat_penalty": 1.1,
    "top_k": 5,
    "seed": 2,
    "tfs_z": 0.9,
    "mirostat_mode": 2,
    "mirostat_tau": 4.0,
    "mirostat_eta": 0.2,
    "grammar": LlamaGrammar.from_string("root ::= [a-z]+", verbose=False),
    "logit_bias": {65: 1.0},
}
CALLBACKS = {
    "stopping_criteria": StoppingCriteriaList([lambda ids, logits: False]),
    "logits_processor": [lambda ids, scores: scores],
}


def is_replayed(llm, **arguments):
    llm.create_completion(**{"prompt": "hello", "max_tokens": 4, "seed": 1} | arguments)
    return llm.kv.last.replayed


def test_changing_any_one_argument_misses(models, adapters):
    assert {*CHANGES, *CALLBACKS, "self", "stream", "echo", "model"} == set(
        inspect.signature(Llama.create_completion).parameters
    )
    llm = cached(models["dense"], {"logits_all": True}, results=True)
    assert [is_replayed(llm), is_replayed(llm)] == [False, True]
    for name, value in CHANGES.items():
        assert [is_replayed(llm, **{name: value}) for _ in range(2)] == [False, True], name
    assert not is_replayed(llm, logprobs=1, echo=True)
    shaped = llm.create_completion("hello", max_tokens=4, seed=1, echo=True, model="other")
    assert (llm.kv.last.replayed, shaped["model"], shaped["choices"][0]["text"][:-4]) == (True, "other", "hello")
    llm.last_n_tokens_size = 8
    assert not is_replayed(llm)
    llm.kv.set_adapters({adapters["a"]: 1})
    assert not is_replayed(llm)


@pytest.mark.parametrize(
    "arguments", [{"seed": None}, {"seed": -1}, {"seed": 2**32 - 1}, *({k: v} for k, v in CALLBACKS.items())]
)
def test_sampled_calls_and_calls_with_callbacks_are_never_replayed(models, arguments):
    llm = cached(models["dense"], results=True)
    assert [is_replayed(llm, **arguments) for _ in range(2)] == [False, False]


def test_replay_is_off_by_default_and_skips_unfinished_streams(models):
    llm = cached(models["dense"])
    assert [is_replayed(llm) for _ in range(2)] == [False, False]
    next(llamakv.wrap(llm, results=True)("hello", max_tokens=4, seed=1, stream=True))
    assert not is_replayed(llm)


def test_logprobs_and_the_seeds_of_later_calls_survive_a_replay(models):
    llm, reference = (
        cached(models["dense"], {"logits_all": True}, results=True),
        plain(models["dense"], logits_all=True),
    )
    for arguments in [{"temperature": 0, "logprobs": 2}] * 2 + [{"temperature": 2.0}]:
        reference.reset()
        llm.reset()
        assert llm("hello", **arguments)["choices"] == reference("hello", **arguments)["choices"]


def test_a_repeated_embedding_is_replayed(models, decoded):
    llama = {"embedding": True, "pooling_type": 1}
    llm, expected = (
        cached(models["dense"], llama, results=True),
        plain(models["dense"], **llama).create_embedding(["a", "bc"]),
    )
    llm.create_embedding(["a", "bc"])
    decoded.take()
    assert (llm.create_embedding(["a", "bc"]), decoded.take()) == (expected, 0)
    assert llm.embed(["a", "bc"], normalize=True) != llm.embed(["a", "bc"])


def test_what_follows_from_a_loaded_state_is_not_recorded(models, tmp_path):
    other = plain(tiny.write_model(tmp_path / "other.gguf", seed=1))
    other("hello", max_tokens=1)
    llm = cached(models["dense"], results=True)
    llm.load_state(other.save_state())
    is_replayed(llm)
    llm.reset()
    assert [is_replayed(llm) for _ in range(2)] == [False, True]
    assert llm.n_tokens == 0


def test_a_result_cache_leaves_a_models_results_alone(models, cache_dir):
    llm = cached(models["dense"], results=True, ram_bytes=0)
    is_replayed(llm)
    llm.kv.flush()
    cache = llamakv.ResultCache(max_entries=1, cache_dir=cache_dir)
    cache.set("a", 1)
    cache.clear()
    assert is_replayed(llm)


def test_a_view_of_wider_items_does_not_shift_what_follows(make):
    cache = make()
    cache.set("key", [memoryview(np.arange(2)), np.arange(3)])
    assert cache.get("key")[1].tolist() == [0, 1, 2]


def test_a_failed_write_does_not_bring_the_old_value_back(tmp_path, monkeypatch):
    monkeypatch.setattr("llamakv.cache.store.transaction.LOCK_TIMEOUT_SECONDS", 0.01)
    cache = llamakv.ResultCache(cache_dir=tmp_path)
    cache.set("key", "old")
    with filelock.FileLock(tmp_path / "store-v1/lock"):
        cache.set("key", "new")
    assert cache.get("key") is None


def test_a_capacity_above_the_default_budget_raises_the_directorys(tmp_path):
    llamakv.ResultCache("100GB", cache_dir=tmp_path).set("key", 1)
    assert llamakv.CacheDirectory(tmp_path).budget().disk_bytes >= 10**11
