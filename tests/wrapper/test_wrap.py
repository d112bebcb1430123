"""The main job: reuse across calls, tiers and restarts, and a truthful report of it."""

import subprocess
import sys

import pytest

import llamakv
from llamakv.units import parse_size
from llamakv.wrapper.llama import runner_of
from tests.helpers.support import (
    assert_right,
    cached,
    chat_messages,
    disk_use,
    first_logits,
    gap,
    plain,
    random_text,
    random_tokens,
)

DOCUMENT = random_text(0, 600)
GREEDY = {"max_tokens": 1, "temperature": 0}


def take_one(tokens):
    next(tokens)
    tokens.close()


ROUTES = {
    "call": lambda llm, text: llm(text, **GREEDY),
    "completion": lambda llm, text: llm.create_completion(text, **GREEDY),
    "streamed completion": lambda llm, text: list(llm.create_completion(text, stream=True, **GREEDY)),
    "chat": lambda llm, text: llm.create_chat_completion([{"role": "user", "content": text}], **GREEDY),
    "streamed chat": lambda llm, text: list(
        llm.create_chat_completion([{"role": "user", "content": text}], stream=True, **GREEDY)
    ),
    "generate": lambda llm, text: take_one(llm.generate(llm.tokenize(text.encode()))),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_restores_to_the_token_and_says_so(models, decoded, route):
    ask, shared = ROUTES[route], 600 + (len("<user\n") if "chat" in route else 0)
    llm = cached(models["dense"])
    assert llm.kv.last is None
    ask(llm, DOCUMENT + "First?")
    assert (llm.kv.last.cached_tokens, llm.kv.last.prompt_tokens) == (0, decoded.take())
    llm.kv.flush()
    restarted = cached(models["dense"])
    for model, question, tier in ((llm, "Second?", "live"), (llm, "Third?", "ram"), (restarted, "Last?", "disk")):
        if tier == "ram":
            model.reset()
        result = ask(model, DOCUMENT + question)
        last = model.kv.last
        assert last.cached_tokens == getattr(last, f"{tier}_tokens") == shared
        assert decoded.take() == last.prompt_tokens - shared
        assert 0 < last.restore_seconds < last.first_token_seconds <= last.total_seconds
        if isinstance(result, dict):
            assert result["usage"]["prompt_tokens_details"] == {"cached_tokens": shared}


def test_a_reply_is_stored_without_its_last_token(models):
    llm = cached(models["dense"])
    reply = llm(DOCUMENT, max_tokens=20, temperature=0)["choices"][0]["text"]
    llm.close()
    llm = cached(models["dense"])
    assert_right(llm, plain(models["dense"]), DOCUMENT + reply + "more")
    assert llm.kv.last.disk_tokens == 600 + 19


@pytest.mark.parametrize(("settings", "tier"), [({"ram_bytes": 0}, "disk"), ({"disk_bytes": 0}, "ram")])
def test_zero_turns_a_tier_off(models, cache_dir, settings, tier):
    llm = cached(models["dense"], **settings)
    for prompt in (DOCUMENT, "other", DOCUMENT):
        llm(prompt, **GREEDY)
    assert getattr(llm.kv.last, f"{tier}_tokens") == 599
    stats = llm.kv.stats()
    assert (stats.ram.used_bytes > 0, cache_dir.exists()) == (tier == "ram", tier == "disk")


def test_questions_on_one_document_store_it_once(models, cache_dir):
    llm = cached(models["dense"])
    llm.kv.warm(DOCUMENT)
    one_document = llm.kv.stats().models[0].disk_bytes
    for number in range(10):
        llm(f"{DOCUMENT}{number} and so on?", **GREEDY)
    assert llm.kv.stats().models[0].disk_bytes < 1.5 * one_document
    assert llm.kv.stats().disk.used_bytes == disk_use(cache_dir)


def test_recomputing_a_lost_root_finds_its_descendants_again(models, cache_dir):
    llm, prompt = cached(models["dense"], ram_bytes=0), random_tokens(0, 1000)
    llm.kv.warm(prompt[:200])
    llm.kv.flush()
    (root,) = cache_dir.glob("store-v1/entries/segment/*")
    llm.kv.warm(prompt)
    llm.kv.flush()
    root.unlink()
    llm.reset()
    llm.kv.warm(prompt[:300])
    llm.reset()
    assert llm.kv.warm(prompt).cached_tokens == 1000


def test_a_long_conversation_is_written_twice_at_most_and_loads_in_few_pieces(models, monkeypatch):
    from llamakv.cache.store.store import Store
    from llamakv.cache.store.transaction import Transaction

    written, write, loads, read = [], Transaction._write, [], Store.read
    monkeypatch.setattr(
        Transaction,
        "_write",
        lambda transaction, r, payload: (written.append(len(payload)), write(transaction, r, payload)),
    )
    llm, messages = cached(models["dense"], {"n_ctx": 4096}), chat_messages("Be brief.")
    for turn in range(50):
        messages.append({"role": "user", "content": random_text(turn, 12)})
        messages.append(llm.create_chat_completion(messages, max_tokens=12, temperature=0)["choices"][0]["message"])
    final_kv = runner_of(llm).live.memory.sequence_bytes()
    llm.close()
    print(f"written / final KV: {sum(written) / final_kv:.3f}")
    assert sum(written) <= 2.2 * final_kv
    monkeypatch.setattr(Store, "read", lambda store, found: (loads.append(found), read(store, found))[1])
    llm = cached(models["dense"], {"n_ctx": 4096})
    assert_right(llm, plain(models["dense"], n_ctx=4096), [*messages, {"role": "user", "content": "and?"}])
    assert len(loads) <= llm.kv.last.prompt_tokens // 256 + 7


@pytest.mark.parametrize("ending", ["", "stream = llm(prompt, stream=True); next(stream)"])
def test_a_normal_exit_flushes(models, ending):
    script = f"""
from tests.helpers.support import cached
llm, prompt = cached({str(models["dense"])!r}), {DOCUMENT!r}
{ending or "llm(prompt, max_tokens=1)"}
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert cached(models["dense"]).kv.explain(DOCUMENT + "x").disk_tokens == 600


@pytest.mark.parametrize("size", ["lots", "-1GB", -1, "1.5.2GB", "10 parsecs", "", True, float("nan")])
def test_a_bad_size_is_named(models, size):
    with pytest.raises(llamakv.LlamaKVError, match="is not a size"):
        cached(models["dense"], disk_bytes=size)


def test_sizes():
    assert [parse_size(size) for size in ("1GiB", "20GB", " 1.5 kb ", "0", 7, 2e3)] == [
        2**30,
        20 * 10**9,
        1500,
        0,
        7,
        2000,
    ]


def test_wrapping_something_else_is_refused(models):
    with pytest.raises(llamakv.LlamaKVError, match="cannot wrap a str"):
        llamakv.wrap("model.gguf")
    closed = plain(models["dense"])
    closed.close()
    with pytest.raises(llamakv.LlamaKVError, match="closed"):
        llamakv.wrap(closed)


@pytest.mark.parametrize("flash_attn", [False, True])
def test_a_real_model_gives_the_very_logits_of_an_uncached_run(smol, flash_attn):
    """Q8_0 logits depend on how tokens are batched, so the uncached run is given the same batches."""
    llama = {"flash_attn": flash_attn}
    reference = plain(smol, **llama)
    text = " ".join(f"Shelf {number} holds {number * 7} maps." for number in range(30))
    document, question = reference.tokenize(text.encode()), reference.tokenize(b" Which shelf holds 21 maps?")
    first = cached(smol, llama)
    first(text, **GREEDY)
    first.close()
    second = cached(smol, llama)
    second("Shelf 0 is empty.", **GREEDY)
    reference.eval(document)
    assert gap(first_logits(second, document + question), first_logits(reference, document + question)) == 0
    assert second.kv.last.disk_tokens == len(document) > 256
