"""Threads, interleaved and abandoned streams, and Ctrl-C."""

import gc
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import zip_longest

import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import llamakv
from llamakv.wrapper import runner
from llamakv.wrapper.live_context import LiveContext
from tests.helpers.support import (
    LogitSpy,
    assert_right,
    cached,
    chat_messages,
    first_logits,
    plain,
    random_text,
    random_tokens,
    tolerance,
)
from tests.helpers.traces import holders

SAMPLED = {"max_tokens": 24, "temperature": 1.0, "seed": 4}


def answer(llm, prompt, stream=False, **arguments):
    result = llm(prompt, stream=stream, **SAMPLED | arguments)
    return "".join(chunk["choices"][0]["text"] for chunk in (result if stream else [result]))


@pytest.mark.parametrize("family", ["dense", "qwen35"])
def test_threads_each_get_their_own_answer(models, family):
    llm, reference = cached(models[family]), plain(models[family])
    prompts = [random_text(n % 3, 200) + random_text(n, 20) for n in range(24)]

    def ask(number):
        if number % 3 == 2:
            chunks = llm.create_chat_completion(chat_messages("s", prompts[number]), stream=True, **SAMPLED)
            return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        return answer(llm, prompts[number], stream=bool(number % 3))

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, range(24)))
    llm = reference
    assert answers == [ask(number) for number in range(24)]


def test_another_thread_waits_for_a_stream_that_is_being_read(models, decoded, monkeypatch):
    monkeypatch.setattr(runner, "_STREAM_PATIENCE_SECONDS", 60)
    llm = cached(models["dense"], ram_bytes=0, disk_bytes=0)
    stream = llm("a" * 100, stream=True, **SAMPLED)
    next(stream)
    other = threading.Thread(target=answer, args=(llm, "b" * 50))
    other.start()
    other.join(0.2)
    list(stream)
    other.join()
    assert decoded.batches == [99, *[1] * 24, 49, *[1] * 24]


def test_an_abandoned_stream_blocks_no_one_and_can_go_on_later(models, monkeypatch):
    monkeypatch.setattr(runner, "_STREAM_PATIENCE_SECONDS", 0.05)
    llm, reference = cached(models["dense"]), plain(models["dense"])
    stream = llm("a" * 100, stream=True, **SAMPLED)
    start = next(stream)["choices"][0]["text"]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(answer, llm, "b" * 50).result(30) == answer(reference, "b" * 50)
    assert start + "".join(chunk["choices"][0]["text"] for chunk in stream) == answer(reference, "a" * 100)


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "mamba"])
@pytest.mark.parametrize("budget", [None, 0])
def test_two_streams_read_in_turn(models, family, budget):
    llama = {"swa_full": False, "logits_all": True}
    llm, reference = cached(models[family], llama, ram_bytes=budget, disk_bytes=budget), plain(models[family], **llama)
    requests = [{"prompt": random_text(0, 250), "seed": 1}, {"prompt": random_text(1, 90), "seed": 2, "logprobs": 1}]
    streams = [llm(stream=True, **SAMPLED | request) for request in requests]
    for request, chunks in zip(requests, zip(*zip(*streams, strict=True), strict=True), strict=True):
        for ours, theirs in zip(chunks, reference(stream=True, **SAMPLED | request), strict=True):
            ours, theirs = ours["choices"][0], theirs["choices"][0]
            assert ours["text"] == theirs["text"]
            if theirs["logprobs"]:
                assert ours["logprobs"]["token_logprobs"] == pytest.approx(
                    theirs["logprobs"]["token_logprobs"], abs=0.01
                )


def test_a_stream_that_cannot_go_on_says_so(models, adapters):
    drafting = cached(models["dense"], {"draft_model": LlamaPromptLookupDecoding(), "logits_all": True})
    llm = cached(models["dense"])
    for model, meddle in ((drafting, lambda: drafting("b")), (llm, lambda: llm.kv.set_adapters({adapters["a"]: 1}))):
        stream = model("a" * 50, stream=True, **SAMPLED)
        next(stream)
        model.kv.flush()
        next(stream)
        meddle()
        with pytest.raises(llamakv.LlamaKVError, match="took over"):
            next(stream)


def test_streams_and_calls_after_close_are_harmless(models):
    llm = cached(models["dense"])
    dropped, read = (llm(random_text(seed, 300), stream=True, **SAMPLED) for seed in (0, 1))
    next(dropped)
    next(read)
    llm.close()
    del dropped
    gc.collect()
    for use in (lambda: next(read), lambda: llm("a"), lambda: llm.eval([65]), llm.save_state):
        with pytest.raises(llamakv.LlamaKVError, match="closed"):
            use()
    llm.close()
    assert cached(models["dense"]).kv.explain(random_text(1, 300) + "?").disk_tokens == 300


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "mamba"])
def test_an_interrupted_prefill_keeps_what_it_finished(models, decoded, monkeypatch, family):
    decode, finished = decoded._decode, []

    def decode_then_interrupt(context, batch):
        """Python sees Ctrl-C only once the C call has returned."""
        code = decode(context, batch)
        finished.append(batch.n_tokens)
        if sum(finished) >= 400:
            monkeypatch.setattr(decoded, "_decode", decode)
            raise KeyboardInterrupt
        return code

    llm, prompt = cached(models[family], {"n_batch": 100}), random_tokens(0, 900)
    monkeypatch.setattr(decoded, "_decode", decode_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        first_logits(llm, prompt)
    llm.kv.flush()
    for model in (cached(models[family], read_only=True), llm):
        assert_right(model, plain(models[family]), prompt, tolerance(family))
        assert model.kv.last.cached_tokens == sum(finished)


class Interrupter:
    """Raises KeyboardInterrupt at the n-th point where Python checks for signals: as a function starts or ends."""

    PACKAGES = tuple(os.path.dirname(module.__file__) for module in (llamakv, sys.modules["llama_cpp"]))

    def __init__(self, at):
        self.remaining = at

    def __call__(self, frame, event, argument):
        is_resumed_generator = frame.f_code.co_flags & 0x20
        if (
            event in ("call", "c_return")
            and frame.f_code.co_filename.startswith(self.PACKAGES)
            and not is_resumed_generator
        ):
            self.remaining -= 1
            if self.remaining == 0:
                raise KeyboardInterrupt

    def run(self, action):
        sys.setprofile(self)
        try:
            action()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_point_leaves_a_usable_model(models, long_mode, family):
    rng, llama = random.Random(0), {"swa_full": False, "n_ubatch": 64}
    llm, reference = cached(models[family], llama, ram_bytes="1MB"), plain(models[family], **llama)
    documents, interrupted = [random_tokens(seed, 270) for seed in range(2)], 0
    points = Interrupter(0)
    for round_ in range(3000 if long_mode else 60):
        prompt = rng.choice(documents)[: rng.randint(240, 270)] + random_tokens(round_, 12)

        def call(prompt=prompt):
            return llm(prompt, max_tokens=2)

        if round_ == 2:
            points.run(call)
        elif round_ > 2:
            interrupted += Interrupter(rng.randint(1, -points.remaining)).run(call)
        assert_right(llm, reference, rng.choice([prompt, prompt[:-5], [*prompt, 65]]))
    assert interrupted > (1000 if long_mode else 20)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_right, llm, reference, documents[0]).result(30)
    assert llm.kv.verify().problems == []


def read_streams(llm, prompts, *, in_turns, **arguments):
    streams = [llm(prompt, max_tokens=60, temperature=0, stream=True, **arguments) for prompt in prompts]
    chunks = zip(*zip_longest(*streams), strict=True) if in_turns else map(list, streams)
    return ["".join(chunk["choices"][0]["text"] for chunk in each if chunk) for each in chunks]


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize("family", ["dense", "swa", "qwen35", "mamba"])
def test_streams_that_are_read_in_turns_cost_what_they_cost_alone(models, tmp_path, decoded, family, is_private):
    prompts, outcomes = [random_text(seed, 200) for seed in range(2)], []
    for in_turns in (False, True):
        folder = tmp_path / str(in_turns)
        with closing(cached(models[family], {"swa_full": False}, cache_dir=folder)) as llm:
            with llm.kv.private() if is_private else nullcontext():
                # A callback of the program's keeps a stream from running ahead, so every chunk switches.
                texts = read_streams(llm, prompts, in_turns=in_turns, logits_processor=LogitSpy().processors)
            outcomes.append((texts, decoded.take(), sum(model.disk_bytes for model in llm.kv.stats().models)))
    alone, together = outcomes
    assert together[:2] == alone[:2]
    assert together[2] <= 1.1 * alone[2]


def test_a_stream_runs_ahead_only_while_it_takes_turns_and_raises_in_order(models, monkeypatch):
    monkeypatch.setattr("llamakv.wrapper.runner._RUN_AHEAD_FACTOR", 1e9)
    monkeypatch.setattr("llamakv.wrapper.runner._MOST_RUN_AHEAD_SECONDS", 1e9)
    prompts, switches, put_back = [random_text(seed, 100) for seed in range(2)], [], LiveContext.put_back
    monkeypatch.setattr(LiveContext, "put_back", lambda *arguments: switches.append(1) or put_back(*arguments))
    with closing(cached(models["dense"])) as llm:
        assert read_streams(llm, prompts, in_turns=True) == read_streams(llm, prompts, in_turns=False)
        assert 2 <= len(switches) <= 4
        decode = LiveContext.decode
        monkeypatch.setattr(
            LiveContext, "decode", lambda self, *rest: decode(self, *rest) or 1 / (len(self.tokens) - 120)
        )
        first, second = (llm(prompt, max_tokens=60, temperature=0, stream=True) for prompt in prompts)
        for _ in range(8):
            next(first), next(second)
        with pytest.raises(ZeroDivisionError):
            list(first)


def open_streams(llm, prompts):
    """Return streams that have been read in turns for a while."""
    options = {"max_tokens": 60, "stream": True, "logit_bias": {llm.token_eos(): -100}}
    streams = [llm(prompt, logits_processor=LogitSpy().processors, **options) for prompt in prompts]
    for stream in streams * 5:
        next(stream)
    return streams


def test_looking_at_the_cache_leaves_the_context_alone_while_streams_are_open(models):
    with closing(cached(models["dense"])) as llm:
        _streams, mine = open_streams(llm, [random_text(seed, 100) for seed in range(2)]), random_tokens(7, 40)
        llm.reset()
        llm.eval(mine)
        llm.kv.stats()
        assert llm.input_ids[: llm.n_tokens].tolist() == list(mine)


def test_an_open_stream_is_not_stored_under_a_later_namespace(models):
    prompts = [random_text(seed, 100) for seed in range(2)]
    with closing(cached(models["dense"], namespace="first")) as llm:
        _streams = open_streams(llm, prompts)
        llamakv.wrap(llm, namespace="second")
    with closing(cached(models["dense"], namespace="second")) as llm:
        assert [llm.kv.explain(prompt).cached_tokens for prompt in prompts] == [0, 0]


def test_an_open_stream_does_not_bring_back_what_was_forgotten(models, tmp_path):
    secret = "the code is 7391 ok"
    with closing(cached(models["dense"], cache_dir=tmp_path)) as llm:
        streams = open_streams(llm, [secret + random_text(0, 100), random_text(1, 100)])
        llamakv.CacheDirectory(tmp_path).forget(secret)
        llm("Another", max_tokens=1)
        for stream in reversed(streams):
            list(stream)
        next(llm.generate([65], reset=False))
    assert not holders(tmp_path, secret)


def test_seeded_streams_switch_whatever_the_clock_says(models, monkeypatch):
    monkeypatch.setattr("llamakv.wrapper.runner._RUN_AHEAD_FACTOR", 1e9)
    switches, put_back = [], LiveContext.put_back
    monkeypatch.setattr(LiveContext, "put_back", lambda *arguments: switches.append(1) or put_back(*arguments))
    with closing(cached(models["dense"])) as llm:
        texts = read_streams(llm, [random_text(seed, 100) for seed in range(2)], in_turns=True, seed=1)
    assert len(switches) >= min(map(len, texts))


def test_closing_stores_the_streams_that_are_set_aside(models, tmp_path):
    with closing(cached(models["dense"], cache_dir=tmp_path)) as llm:
        _streams = open_streams(llm, [random_text(seed, 100) for seed in range(2)])
    assert min(line.end for line in llamakv.CacheDirectory(tmp_path).ls()) >= 104
