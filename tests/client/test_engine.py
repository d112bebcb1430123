"""`llamakv.Engine`, and the scheduler under it."""

import asyncio
import functools
import gc
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import llama_cpp
import pytest
from llama_cpp import llama_chat_format, mtmd_cpp

import llamakv
from llamakv.engine.scheduler import Scheduler
from llamakv.llamacpp.media import Projector
from llamakv.loader import load_model
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.prepare import prepare
from llamakv.request import Done, Failed, Text
from llamakv.settings import CacheSettings, ModelSettings, TemplateSettings
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.support import (
    LogitSpy,
    cached,
    chat_messages,
    first_logits,
    fresh_logits,
    gap,
    plain,
    random_text,
    random_tokens,
    tolerance,
)
from tests.tiny import FAMILIES

GREEDY = {"temperature": 0, "max_tokens": 6}
ENDLESS = {"prompt": "Go on", "max_tokens": None, "stream": True}
EVERY_KIND = [*FAMILIES, "lfm2-swa"]


def text(result):
    choice = result["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def reused(result):
    return result["usage"]["prompt_tokens_details"]["cached_tokens"]


class Stepper:
    """A scheduler that the test steps by hand."""

    def __init__(self, llm, parallel=4):
        self.llm, self.events = llm, {}
        self.scheduler = Scheduler(model_of(llm), parallel, step_seconds=1e9)

    def add(self, **body):
        model = model_of(self.llm)
        (request,) = prepare(model, parse_body({"temperature": 0} | body), TemplateSettings()).requests
        self.scheduler.add(request)
        self.events[request] = []
        return request

    def step(self, count=1):
        for _ in range(count):
            for request, event in self.scheduler.step():
                self.events[request].append(event)

    def finish(self):
        while self.scheduler.has_work:
            self.step()

    def text(self, request):
        return "".join(event.text for event in self.events[request] if isinstance(event, Text))

    def ending(self, request):
        return next((event for event in self.events[request] if isinstance(event, Done | Failed)), None)


@pytest.mark.parametrize("family", EVERY_KIND)
def test_requests_that_arrive_together_compute_what_they_share_once(models, decoded, family):
    engine, document = Stepper(cached(models[family], {"swa_full": False})), random_tokens(0, 400)
    for number in range(7):
        engine.add(prompt=[*document, *[65 + number] * 10], max_tokens=1)
    engine.finish()
    assert decoded.take() == 400 + 7 * 10


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_joins_a_prefill_under_way_without_any_store(models, decoded, family):
    llm = cached(models[family], {"n_ubatch": 64, "swa_full": False}, ram_bytes=0, disk_bytes=0)
    engine, document = Stepper(llm), random_tokens(0, 400)
    engine.add(prompt=[*document, *[65] * 10], max_tokens=1)
    engine.step(2)
    late = engine.add(prompt=[*document, *[66] * 10], max_tokens=1)
    engine.finish()
    assert (decoded.take(), engine.ending(late).stats.live_tokens) == (420, 400)


@pytest.mark.parametrize("flash_attn", [False, True])
def test_a_long_prefill_stalls_neither_a_stream_nor_a_short_request(models, flash_attn):
    engine = Stepper(cached(models["dense"], {"n_ctx": 4096, "n_ubatch": 64, "flash_attn": flash_attn}))
    stream = engine.add(prompt="Go on", max_tokens=500)
    long = engine.add(prompt=random_tokens(0, 3000), max_tokens=1)
    # Under flash attention, the stream's token and the chunk of prefill are separate batches.
    steps_per_chunk = 2 if flash_attn else 1
    engine.step(1 + 9 * steps_per_chunk)
    short = engine.add(prompt="And me?", max_tokens=1)
    engine.step(3 * steps_per_chunk)
    assert len(engine.text(stream)) == 13
    assert (engine.ending(short).finish_reason, engine.ending(long)) == ("length", None)


@pytest.mark.parametrize("family", EVERY_KIND)
def test_a_cancelled_prefill_keeps_what_it_computed(models, decoded, family):
    llama, prompt = {"n_ubatch": 64, "swa_full": False}, random_tokens(0, 900)
    engine = Stepper(cached(models[family], llama))
    request = engine.add(prompt=prompt)
    engine.step(5)
    engine.scheduler.cancel(request)
    engine.finish()
    assert (engine.ending(request).finish_reason, decoded.take()) == ("cancelled", 320)
    engine.llm.close()
    llm = cached(models[family], llama)
    assert gap(first_logits(llm, prompt), fresh_logits(plain(models[family]), prompt)) <= tolerance(family)
    assert llm.kv.last.disk_tokens == 320


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "qwen35"])
def test_a_preempted_request_resumes_from_the_cache(models, decoded, family):
    engine = Stepper(cached(models[family], {"n_ctx": 512, "swa_full": False}, drafts=False))
    prompts = [[65 + number, *random_tokens(number, 39)] for number in range(3)]
    requests = [engine.add(prompt=prompt, max_tokens=300) for prompt in prompts]
    engine.step(10)
    assert all(map(engine.text, requests))
    engine.finish()
    assert [len(engine.text(request)) for request in requests] == [300] * 3
    assert decoded.take() == 3 * (40 + 299)


def test_a_request_that_fails_leaves_its_neighbours_alone(models):
    def failing(input_ids, logits):
        if len(input_ids) > 8:
            raise KeyError("mine")
        return logits

    engine = Stepper(cached(models["dense"]))
    good = engine.add(prompt="A good one", max_tokens=12)
    bad = [engine.add(prompt="Bad", logits_processor=[failing]), engine.add(prompt="Bad", grammar='root ::= "\\x00"')]
    engine.finish()
    assert [type(engine.ending(request).error) for request in bad] == [KeyError, llamakv.LlamaKVError]
    assert engine.text(good) == text(plain(models["dense"])("A good one", max_tokens=12, temperature=0))


@pytest.mark.parametrize("family", ["dense", "qwen35"])
@pytest.mark.parametrize("step", ["import_range", "export_range"])
def test_a_fault_of_the_cache_costs_only_a_miss(models, monkeypatch, caplog, family, step):
    prompt, spy = random_tokens(0, 600), LogitSpy()
    llm = cached(models[family])
    llm.kv.warm(prompt[:300])
    monkeypatch.setattr(f"llamakv.llamacpp.memory.SharedMemory.{step}", lambda *_: 1 / 0)
    with llamakv.Engine(llm) as engine:
        engine.create(prompt=prompt, logits_processor=[spy], **GREEDY)
    assert gap(spy.seen[0], fresh_logits(plain(models[family]), prompt)) <= tolerance(family)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("family", EVERY_KIND)
def test_many_threads_get_their_own_answers(models, family):
    reference, system = plain(models[family]), random_text(0, 200)
    bodies = [{"messages": chat_messages(system, letter * 20), **GREEDY} for letter in "AK5#zq7Wbc2M"]
    with llamakv.Engine(plain(models[family]), parallel=3) as engine, ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda body: engine.create(**body), bodies))
    for body, result in zip(bodies, results, strict=True):
        reference.reset()
        assert text(result) == text(reference.create_chat_completion(**body))
    assert sum(reused(result) >= 200 for result in results) == 11


def test_streams_and_tasks_give_the_same_answer(models):
    body = {"messages": chat_messages("Be brief.", "Hi"), **GREEDY}
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}

    async def ask():
        async with llamakv.Engine(plain(models["dense"])) as engine:
            whole, stream = await asyncio.gather(engine.acreate(**body), engine.acreate(**streamed))
            return whole, [chunk async for chunk in stream], list(engine.create(**streamed))

    whole, *streams = asyncio.run(ask())
    assert text(whole) == text(plain(models["dense"]).create_chat_completion(**body))
    for *chunks, last in streams:
        assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text(whole)
        assert (chunks[-1]["choices"][0]["finish_reason"], last["usage"]["completion_tokens"]) == ("length", 6)


@pytest.mark.parametrize("way", ["close", "drop", "drop unread", "cancel the task", "cancel the streaming task"])
def test_leaving_cancels_the_request(models, decoded, way):
    has_begun = threading.Event()
    endless = ENDLESS | {"logits_processor": [lambda ids, logits: (has_begun.set(), logits)[1]]}

    async def read():
        result = await engine.acreate(**endless | {"stream": "streaming" in way})
        return [chunk async for chunk in result]

    async def cancel():
        task = asyncio.create_task(read())
        await asyncio.to_thread(has_begun.wait, 60)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    with llamakv.Engine(cached(models["dense"], {"n_ctx": 32768}), parallel=1) as engine:
        if "task" in way:
            asyncio.run(cancel())
        else:
            stream = engine.create(**endless)
            assert has_begun.wait(60) if "unread" in way else next(stream)
            stream.close() if way == "close" else (stream := None)
        assert engine.create(prompt="Next", **GREEDY)["usage"]["completion_tokens"] == 6
    assert decoded.take() < 16000


def test_a_stream_that_nobody_reads_blocks_nobody(models):
    with llamakv.Engine(plain(models["dense"]), parallel=1) as engine:
        unread = engine.create(prompt="First", max_tokens=200, stream=True)
        assert engine.create(prompt="Second", **GREEDY)["usage"]["completion_tokens"] == 6
        assert sum(len(text(chunk)) for chunk in unread) == 200


@pytest.mark.parametrize("closing", ["engine", "model"])
def test_closing_ends_requests_with_an_error_and_stores_their_work(models, closing):
    llm = cached(models["dense"], {"n_ctx": 32768})
    engine = llamakv.Engine(llm)
    stream = engine.create(**ENDLESS)
    received = "".join(text(chunk) for chunk in islice(stream, 20))
    (engine if closing == "engine" else llm).close()
    with pytest.raises(llamakv.LlamaKVError, match="stopped before the answer was complete"):
        list(stream)
    with pytest.raises(llamakv.LlamaKVError, match="closed"):
        engine.create(prompt="Hi")
    llm.close()
    assert cached(models["dense"]).kv.explain("Go on" + received).disk_tokens == 24


def test_a_dropped_engine_frees_its_model_but_not_under_a_stream(models):
    llm, others = plain(models["dense"]), set(threading.enumerate())
    alive, stream = weakref.ref(llm), llamakv.Engine(llm).create(prompt="Hi", max_tokens=300, stream=True)
    del llm
    gc.collect()
    assert sum(len(text(chunk)) for chunk in stream) == 300
    del stream
    for thread in set(threading.enumerate()) - others:
        thread.join(60)
    assert alive() is None


def test_a_program_that_just_ends_stores_its_work(models):
    program = f"""if True:
        import llamakv
        from tests.helpers.support import plain
        engine = llamakv.Engine(plain({str(models["dense"])!r}, n_ctx=32768))
        stream = engine.create(prompt="A prompt to keep.", max_tokens=None, stream=True)
        next(stream)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert cached(models["dense"]).kv.explain("A prompt to keep. And").disk_tokens >= 17


@pytest.mark.parametrize("family", EVERY_KIND)
def test_the_engine_and_the_wrapped_llama_share_one_cache(models, family):
    first, second = random_text(1, 400), random_text(2, 400)
    llm = cached(models[family], disk_bytes=0)
    with llamakv.Engine(llm) as engine:
        llm.create_chat_completion(chat_messages(first, "One"), **GREEDY)
        assert reused(engine.create(messages=chat_messages(first, "Two"), **GREEDY)) >= 400
        engine.create(messages=chat_messages(second, "One"), **GREEDY)
        assert reused(llm.create_chat_completion(chat_messages(second, "Two"), **GREEDY)) >= 400
        assert llm.kv.stats().calls == 4
        llm.kv.clear()
        assert reused(engine.create(messages=chat_messages(second, "One"), **GREEDY)) == 0


def test_private_requests_store_nothing_and_namespaces_share_nothing(models):
    llm, prompt = cached(models["dense"]), random_text(0, 400)
    with llamakv.Engine(llm) as engine:
        with llm.kv.private():
            engine.create(prompt=prompt, **GREEDY)
        assert llm.kv.stats().ram.used_bytes == llm.kv.stats().disk.used_bytes == 0
        engine.create(prompt=prompt, **GREEDY)
        llamakv.wrap(llm, namespace="other")
        assert reused(engine.create(prompt=prompt, **GREEDY)) == 0


@pytest.mark.parametrize("family", ["dense", "swa", "mamba"])
def test_a_prompt_is_scored_as_a_plain_llama_scores_it(models, family):
    body = {"prompt": random_text(0, 200), "echo": True, "logprobs": 1, "temperature": 0}
    reference = plain(models[family], logits_all=True)
    reference.eval(list(body["prompt"].encode()))
    expected = [reference.logits_to_logprobs(reference.scores[n])[ord(c)] for n, c in enumerate(body["prompt"][1:])]
    with llamakv.Engine(plain(models[family])) as engine:
        for max_tokens in (0, 2):
            logprobs = engine.create(**body, max_tokens=max_tokens)["choices"][0]["logprobs"]
            assert logprobs["text_offset"] == list(range(200 + max_tokens))
            assert logprobs["token_logprobs"][0] is None
            assert logprobs["token_logprobs"][1:200] == pytest.approx(expected, abs=0.01)


def about(image, question):
    parts = [{"type": "text", "text": random_text(0, 235)}, {"type": "image_url", "image_url": {"url": image}}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


@pytest.mark.parametrize("kind", tiny.VISION_KINDS)
@pytest.mark.parametrize("route", ["engine", "batch"])
def test_media_goes_through_the_engine_and_is_encoded_once(tmp_path, monkeypatch, kind, route):
    model, projector = tiny.write_vision(tmp_path, kind)

    def load():
        handler = llama_chat_format.MTMDChatHandler(str(projector), verbose=False)
        return plain(model, chat_handler=handler, swa_full=False)

    media = [tiny.audio_uri(440), tiny.audio_uri(2000)] if kind == "audio" else []
    media = media or [tiny.image_uri(colour, size=(64, 64)) for colour in ((255, 0, 0), (0, 0, 255))]
    bodies = [
        {"messages": about(each, question), "logits_processor": [LogitSpy()], **GREEDY}
        for question in ("What is it?", "Describe it, please.", "Is it mine?")
        for each in media
    ]
    encoded, encode = [], mtmd_cpp.mtmd_encode_chunk
    monkeypatch.setattr(mtmd_cpp, "mtmd_encode_chunk", lambda *given: (encoded.append(1), encode(*given))[1])
    if route == "batch":
        results = list(llamakv.batch(load(), bodies))
    else:
        with llamakv.Engine(load()) as engine, ThreadPoolExecutor(6) as pool:
            results = list(pool.map(lambda body: engine.create(**body), bodies))
    reference = load()
    for body in bodies:
        assert gap(body["logits_processor"][0].seen[0], first_logits(reference, body["messages"])) <= 0.01
    assert sum(result["usage"]["prompt_tokens"] - reused(result) < 40 for result in results) >= 4
    encodings, llm = len(encoded), llamakv.wrap(load(), ram_bytes=0, disk_bytes=0)
    first_logits(llm, bodies[0]["messages"])
    assert encodings == 2 * (len(encoded) - encodings)


def test_a_stream_goes_on_while_an_image_is_encoded(tmp_path, monkeypatch):
    model, projector = tiny.write_vision(tmp_path)
    may_encode, encode = threading.Event(), Projector.encode
    monkeypatch.setattr(Projector, "encode", lambda *given, **named: may_encode.wait(60) and encode(*given, **named))
    llm = plain(model, chat_handler=llama_chat_format.MTMDChatHandler(str(projector), verbose=False))
    with llamakv.Engine(llm) as engine:
        seeing = engine.create(messages=about(tiny.image_uri((9, 9, 9)), "What?"), stream=True, **GREEDY)
        assert engine.create(prompt="Meanwhile", max_tokens=100)["usage"]["completion_tokens"] == 100
        assert not may_encode.is_set()
        may_encode.set()
        assert list(seeing)[-1]["choices"][0]["finish_reason"] == "length"


def test_a_chat_handler_of_the_users_own_still_answers(models):
    def handler(*, llama, messages, max_tokens, stream, **rest):
        first = llama.create_completion(messages[0]["content"], max_tokens=2, temperature=0)
        second = llama.create_completion(text(first), max_tokens=max_tokens, temperature=0, stream=stream)
        return llama_chat_format._convert_completion_to_chat(second, stream=stream)

    body = {"messages": [{"role": "user", "content": "Hi"}], **GREEDY}
    expected = text(plain(models["dense"], chat_handler=handler).create_chat_completion(**body))
    llm = plain(models["dense"], chat_handler=handler)
    with llamakv.Engine(llm) as engine:
        deltas = [chunk["choices"][0]["delta"] for chunk in engine.create(**body, stream=True)]
        assert "".join(delta.get("content", "") for delta in deltas) == expected
        assert text(asyncio.run(engine.acreate(**body))) == text(next(llamakv.batch(llm, [body]))) == expected
        with pytest.raises(llamakv.LlamaKVError, match="`n`"):
            engine.create(**body, n=2)


def test_a_handlers_chat_keeps_its_adapters_and_privacy_to_itself_and_can_be_stopped(models, adapters, decoded):
    llm = cached(models["dense"], {"chat_format": "chatml-function-calling", "n_ctx": 32768})
    body, has_begun = {"messages": chat_messages("A secret", "u"), **GREEDY}, threading.Event()
    reference = plain(models["dense"], chat_format="chatml-function-calling")
    endless = {"messages": chat_messages("s", "u"), "adapters": {adapters["a"]: 1}}
    endless["logits_processor"] = [lambda ids, logits: (has_begun.set(), logits)[1]]

    async def ask_beside_an_adapted_chat():
        adapted = asyncio.create_task(engine.acreate(**endless))
        await asyncio.to_thread(has_begun.wait, 60)
        with llm.kv.private():
            stream = engine.create(**body, stream=True)
        completion = engine.create(prompt="Plain", **GREEDY)
        adapted.cancel()
        await asyncio.gather(adapted, return_exceptions=True)
        return completion, "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in stream)

    with llamakv.Engine(llm) as engine:
        completion, streamed = asyncio.run(ask_beside_an_adapted_chat())
    assert decoded.take() < 16000
    assert text(completion) == text(reference("Plain", **GREEDY))
    assert streamed == text(reference.create_chat_completion(**body))
    assert not any("secret" in prefix.preview for prefix in llm.kv.ls())


def test_a_decorated_stock_handler_is_not_skipped(models):
    stock = llama_chat_format.get_chat_completion_handler("chatml")

    @functools.wraps(stock)
    def with_system(*, messages, **rest):
        return stock(messages=[{"role": "system", "content": "x" * 100}, *messages], **rest)

    llm, body = plain(models["dense"], chat_handler=with_system), {"messages": chat_messages("s", "u"), **GREEDY}
    expected = llm.create_chat_completion(**body)["usage"]["prompt_tokens"]
    assert next(llamakv.batch(llm, [body]))["usage"]["prompt_tokens"] == expected
    assert llm.kv.explain(body["messages"]).prompt_tokens == expected


def test_a_handler_that_drops_the_seed_still_obeys_it(models):
    class Narrow(llama_cpp.Llama):
        def create_chat_completion(self, messages, max_tokens, temperature, seed=None):
            return super().create_chat_completion(messages, max_tokens=max_tokens, temperature=temperature, seed=seed)

    body = {"messages": chat_messages("s", "u"), "max_tokens": 20, "temperature": 2}
    rows = [body, body | {"seed": 7}]
    (first, seeded), (second, again) = (
        map(text, llamakv.batch(plain(models["dense"], Narrow, chat_format="chatml-function-calling"), rows))
        for _ in range(2)
    )
    assert first != second
    assert seeded == again


@pytest.mark.parametrize("seed", [llama_cpp.LLAMA_DEFAULT_SEED, -1])
def test_the_engine_and_the_wrapped_llama_keep_their_seeds_apart(models, seed):
    def sample():
        llm, body = cached(models["dense"], {"seed": seed}), {"prompt": "Hi", "temperature": 2, "max_tokens": 20}
        with llamakv.Engine(llm) as engine, llm.kv.progress(lambda *_: engine.create(**body)):
            return text(llm(**body, seed=7)), text(engine.create(**body))

    (seeded, unseeded), (again, other) = sample(), sample()
    assert (seeded == again, unseeded == other) == (True, False)


def test_a_private_block_between_two_steps_still_counts(models):
    engine = Stepper(cached(models["dense"]))
    engine.add(prompt="Open all along", max_tokens=5)
    engine.step()
    with engine.llm.kv.private():
        pass
    engine.finish()
    assert engine.llm.kv.ls() == []


def test_a_callback_cannot_take_the_engine_down(models):
    llm = cached(models["dense"], {"n_ctx": 32})
    with llamakv.Engine(llm) as engine:
        for misdeed in (sys.exit, llm.close, lambda: engine.create(prompt="Me too")):
            with pytest.raises((RuntimeError, llamakv.LlamaKVError), match="callback"):
                engine.create(prompt="Hi", logits_processor=[lambda *_, misdeed=misdeed: misdeed()])
        assert engine.create(prompt="x" * 100, **GREEDY)["usage"]["completion_tokens"] == 6


def test_closing_waits_for_an_image_that_is_being_encoded(tmp_path, monkeypatch):
    model, projector = tiny.write_vision(tmp_path)
    handler, has_begun, was_loaded = llama_chat_format.MTMDChatHandler(str(projector), False), threading.Event(), []

    def encode_slowly(*arguments):
        has_begun.set()
        time.sleep(0.3)
        was_loaded.append(handler.mtmd_ctx is not None)
        return 1

    monkeypatch.setattr(mtmd_cpp, "mtmd_encode_chunk", encode_slowly)
    llm = plain(model, chat_handler=handler)
    stream = llamakv.Engine(llm).create(messages=about(tiny.image_uri((9, 9, 9)), "What?"), stream=True)
    assert has_begun.wait(60)
    llm.close()
    stream.close()
    assert was_loaded == [True]


@pytest.mark.parametrize("full_window", [False, True])
def test_the_commands_hold_one_contexts_worth_of_kv(models, monkeypatch, full_window):
    made, make = [], llama_cpp.llama_cpp.llama_init_from_model

    def note(model, params):
        if params.n_ubatch > 1 or params.n_ctx == 1:  # A small trial, which is freed at once, does not count.
            made.append((params.n_ctx, params.swa_full))
        return make(model, params)

    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_init_from_model", note)
    llm = load_model(ModelSettings(models["swa"], context_tokens=4096, full_window=full_window), CacheSettings())
    (result,) = llamakv.batch(llm, [{"prompt": random_text(0, 3000), "max_tokens": 1}])
    assert (result["usage"]["prompt_tokens"], made) == (3000, [(1, full_window), (4096, full_window)])


def test_the_commands_and_a_llama_of_their_size_agree_on_long_rope(models):
    prompt, long = random_tokens(0, 200), 4 * tiny.LONGROPE_ORIGINAL_CONTEXT
    llm = load_model(ModelSettings(models["longrope"], context_tokens=long), CacheSettings())
    list(llamakv.batch(llm, [{"prompt": prompt, "max_tokens": 1}], store="all"))
    llm.close()
    for n_ctx, expected in ((long, 199), (tiny.LONGROPE_ORIGINAL_CONTEXT, 0)):
        assert (
            cached(models["longrope"], {"n_ctx": n_ctx, "flash_attn": True}).kv.explain(prompt).disk_tokens == expected
        )


@pytest.mark.parametrize("parallel", [0, "4"])
def test_a_bad_parallel_is_named(models, parallel):
    with pytest.raises(llamakv.LlamaKVError, match="parallel"):
        llamakv.Engine(plain(models["dense"]), parallel)
