"""Images and audio through the stock multimodal handlers."""

import functools
import gc
import weakref

import pytest
from llama_cpp import mtmd_cpp
from llama_cpp.llama_chat_format import Llava15ChatHandler, MTMDChatHandler, Qwen25VLChatHandler

import llamakv
from tests import tiny
from tests.helpers.support import LogitSpy, first_logits, gap, plain, random_text

RED, BLUE = tiny.image_uri((255, 0, 0), size=(64, 64)), tiny.image_uri((0, 0, 255), size=(64, 64))
OPENING = random_text(0, 235)  # The first image then lies across a grid line.
WHOLE = {"n_batch": 576, "n_ubatch": 576}  # Room for the 529 tokens of a long image.


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    write = functools.cache(lambda kind, seed: tiny.write_vision(tmp_path_factory.mktemp(kind), kind, seed=seed))

    def load(kind="plain", handler=MTMDChatHandler, seed=0, **llama):
        model, projector = write(kind, seed)
        return plain(model, chat_handler=handler(str(projector), verbose=False), **llama)

    return load


@pytest.fixture
def encoded(monkeypatch):
    """Chunks that the cache has had encoded. A stock handler encodes inside llama.cpp, and is not counted."""
    calls, encode = [], mtmd_cpp.mtmd_encode_chunk
    monkeypatch.setattr(mtmd_cpp, "mtmd_encode_chunk", lambda *arguments: (calls.append(1), encode(*arguments))[1])
    return calls


def ask(*parts):
    content = [
        {"type": "image_url", "image_url": {"url": part}}
        if part.startswith("data:")
        else {"type": "text", "text": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def check(llm, reference, messages):
    assert gap(first_logits(llm, messages, 3), first_logits(reference, messages, 3)) <= 0.01
    llm.kv.flush()
    return llm.kv.last


@pytest.mark.parametrize("kind", tiny.VISION_KINDS)
def test_media_is_encoded_once_and_its_kv_reused_in_place(vision, encoded, kind):
    seen, other = (tiny.audio_uri(440), tiny.audio_uri(2000)) if kind == "audio" else (RED, BLUE)
    reference = vision(kind, swa_full=False)

    def in_a_new_process(*parts):
        encoded.clear()
        last = check(llamakv.wrap(vision(kind, swa_full=False)), reference, ask(*parts))
        return last.prompt_tokens - last.cached_tokens, len(encoded)

    whole, chunks = in_a_new_process(OPENING, seen, "What?")
    assert chunks > 0
    decoded, encodings = in_a_new_process(OPENING, seen, "Where?")
    assert (decoded <= 24, encodings) == (True, 0)
    decoded, encodings = in_a_new_process("Other text.", seen, "What?")
    assert (decoded >= whole - len(OPENING), encodings) == (True, 0)
    decoded, encodings = in_a_new_process(OPENING, other, "What?")
    assert (decoded > 20, encodings) == (True, chunks)
    assert in_a_new_process(OPENING, "What?")[1] == 0
    assert in_a_new_process(OPENING, seen, other, seen, "Which?")[1] == 0
    assert in_a_new_process(OPENING, seen, other, seen, "Why?")[0] <= 24


@pytest.mark.parametrize(
    "llama", [{"swa_full": True}, {"swa_full": False}, {"swa_full": False, "n_ubatch": 64}], ids=str
)
@pytest.mark.parametrize("route", ["wrap", "engine"])
def test_an_image_longer_than_the_window_is_reused_with_all_around_it(vision, llama, route):
    llama = llama | {"n_ctx": 2048, "n_batch": llama.get("n_ubatch", 512)}
    reference, later = vision("long", **llama | WHOLE), random_text(1, 150)
    if route == "wrap":  # An engine sizes its own micro-batch.
        llama |= WHOLE

    def uncached_tokens(*parts):
        llm, spy = llamakv.wrap(vision("long", **llama)), LogitSpy()
        body = {"messages": ask(*parts), "max_tokens": 1, "logits_processor": spy.processors}
        usage = (llamakv.Engine(llm).create if route == "engine" else llm.create_chat_completion)(**body)["usage"]
        llm.close()
        assert gap(spy.seen[0], first_logits(reference, ask(*parts))) <= 0.01
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    assert uncached_tokens(OPENING, RED, later, BLUE, "What?") > 2 * 529
    assert uncached_tokens(OPENING, RED, later, BLUE, "Where?") < 24
    assert uncached_tokens(OPENING, RED, "Where?") < 24
    assert uncached_tokens(OPENING, RED, later[:100], "Where?") < 24
    assert uncached_tokens(OPENING, "Where?") < 24
    assert 529 < uncached_tokens(OPENING, BLUE, "Where?") < 529 + 24


def test_a_long_image_survives_a_lost_part_and_a_pin(vision, cache_dir, tmp_path):
    llama, messages = {"swa_full": False, "n_ctx": 2048} | WHOLE, ask(OPENING, RED, "Look. What?")
    reference, llm = vision("long", **llama), llamakv.wrap(vision("long", **llama))
    llm.kv.warm(ask(OPENING, RED, "Look."), pin="picture", continued=True)
    llm.kv.export_pin("picture", tmp_path / "pin")
    other = llamakv.wrap(vision("long", **llama), tmp_path / "other")
    other.kv.import_pin(tmp_path / "pin")
    assert check(other, reference, messages).disk_tokens > len(OPENING) + 529
    llm.close()
    for segment in sorted(cache_dir.glob("*/entries/segment/*"))[::3]:
        content = bytearray(segment.read_bytes())
        content[-20] ^= 1
        segment.write_bytes(content)
        for _ in range(2):
            last = check(llamakv.wrap(vision("long", **llama)), reference, messages)
        assert last.cached_tokens == last.prompt_tokens - 1


def test_a_wrapped_llama_refuses_to_split_an_image_that_attends_both_ways(vision):
    llm = llamakv.wrap(vision("long"))
    with pytest.raises(llamakv.LlamaKVError, match="n_ubatch of at least 529"):
        first_logits(llm, ask(RED, "What?"))
    check(llm, vision("long"), ask("What?"))


@pytest.mark.parametrize("size", [(400, 400), (512, 256)], ids=str)
@pytest.mark.parametrize("route", ["wrap", "engine"])
def test_a_large_image_that_attends_both_ways_is_scaled_down_to_one_micro_batch(vision, monkeypatch, route, size):
    messages, roomy = ask(tiny.image_uri((200, 30, 0), size), "What?"), {"n_ctx": 2048, "n_batch": 2048}

    def answer(**llama):
        llm, spy = llamakv.wrap(vision("scalable", **roomy | llama), disk_bytes=0), LogitSpy()
        create = llamakv.Engine(llm).create if route == "engine" else llm.create_chat_completion
        usage = create(messages=messages, max_tokens=1, logits_processor=spy.processors)["usage"]
        llm.close()
        return spy.seen[0], usage["prompt_tokens"]

    logits, scaled_tokens = answer()
    whole_logits, whole_tokens = answer(n_ubatch=2048)
    assert 450 < scaled_tokens < 560 < 1050 < whole_tokens < 1160
    assert gap(whole_logits, first_logits(vision("scalable", **roomy, n_ubatch=2048), messages)) <= 0.01
    # The reference has the same limit on an image, as llama-server sets it, and ample room.
    params = mtmd_cpp.mtmd_context_params_default()
    params.image_max_tokens = 512
    monkeypatch.setattr(mtmd_cpp, "mtmd_context_params_default", lambda: params)
    assert gap(logits, first_logits(vision("scalable", **roomy, n_ubatch=2048), messages)) <= 0.01


@pytest.mark.parametrize("handler", [Llava15ChatHandler, Qwen25VLChatHandler])
def test_the_other_stock_handlers(vision, handler):
    llm, reference = llamakv.wrap(vision(handler=handler)), vision(handler=handler)
    shares = [check(llm, reference, ask(image, text)) for image, text in ((RED, "a?"), (BLUE, "a?"), (RED, "b?"))]
    assert shares[0].cached_tokens < shares[1].cached_tokens < shares[2].cached_tokens > shares[2].prompt_tokens - 30


def test_another_projector_misses(vision, encoded):
    check(llamakv.wrap(vision()), vision(), ask(RED, "What?"))
    encoded.clear()
    check(llamakv.wrap(vision(seed=1)), vision(seed=1), ask(RED, "What?"))
    assert encoded


def test_text_never_matches_the_placeholders_of_an_image(vision):
    llm, reference = llamakv.wrap(vision()), vision()
    first_logits(llm, ask(RED, "What?"))
    placeholders = llm.input_ids[: llm.n_tokens].tolist()
    assert gap(first_logits(llm, placeholders), first_logits(reference, placeholders)) <= 0.01


class OwnHandler(MTMDChatHandler):
    def __call__(self, **arguments):
        return super().__call__(**arguments)


def test_a_handler_that_the_cache_cannot_follow_runs_uncached_and_right(vision):
    llm, reference = llamakv.wrap(vision(handler=OwnHandler)), vision()
    assert [check(llm, reference, ask(image, "What?")).cached_tokens for image in (RED, BLUE, RED)] == [0, 0, 0]
    assert llm.kv.stats().disk.entries == 0


@pytest.mark.parametrize(("handler", "cause"), [(MTMDChatHandler, "images"), (OwnHandler, "chat handler")])
def test_exact_mode_refuses_images_whoever_decodes_them(vision, handler, cause):
    llm = llamakv.wrap(vision(handler=handler), exact=True)
    with pytest.raises(llamakv.LlamaKVError, match=f"exact mode .* {cause}"):
        first_logits(llm, ask(RED, "What?"))
    assert llm("still usable", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_stream_about_an_image_goes_on_after_another_call(vision):
    def text(chunks):
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    llm, arguments = (
        llamakv.wrap(vision("mrope"), ram_bytes=0, disk_bytes=0),
        {"stream": True, "max_tokens": 9, "temperature": 0},
    )
    red, blue = (llm.create_chat_completion(ask(image, "What?"), **arguments) for image in (RED, BLUE))
    start = text([next(red) for _ in range(4)])
    assert text(blue) == text(vision("mrope").create_chat_completion(ask(BLUE, "What?"), **arguments))
    assert start + text(red) == text(vision("mrope").create_chat_completion(ask(RED, "What?"), **arguments))


def test_batch_rows_replay_and_pins_with_images(vision, encoded, tmp_path):
    llm, spies = llamakv.wrap(vision(), results=True), [LogitSpy() for _ in range(4)]
    prompts = [ask(image, text) for text in ("What?", "Why?") for image in (RED, BLUE)]
    rows = [
        {"messages": p, "max_tokens": 1, "logits_processor": s.processors} for p, s in zip(prompts, spies, strict=True)
    ]
    assert [
        bool(result["usage"]["prompt_tokens_details"]["cached_tokens"] > 80) for result in llamakv.batch(llm, rows)
    ] == [False, False, True, True]
    assert len(encoded) == 2 * 5
    assert all(
        gap(spy.seen[0], first_logits(vision(), prompt)) <= 0.01 for spy, prompt in zip(spies, prompts, strict=True)
    )
    replays = []
    for image in (RED, BLUE, RED):
        llm.create_chat_completion(ask(image, "What?"), temperature=0, max_tokens=2)
        replays.append(llm.kv.last.replayed)
    assert replays == [False, False, True]
    llm.kv.warm(ask(OPENING, RED, "Look."), pin="picture", continued=True)
    llm.kv.export_pin("picture", tmp_path / "pin")
    other = llamakv.wrap(vision(), tmp_path / "other")
    other.kv.import_pin(tmp_path / "pin")
    assert check(other, vision(), ask(OPENING, RED, "Look. What?")).disk_tokens > len(OPENING) + 80


def test_private_stores_no_encoding(vision):
    llm = llamakv.wrap(vision())
    with llm.kv.private():
        first_logits(llm, ask(RED, "What?"))
    assert llm.kv.stats().disk.entries == 0


def test_m_rope_images_count_by_their_cells(vision):
    llm, large = llamakv.wrap(vision("mrope", n_ctx=256)), tiny.image_uri((1, 2, 3), size=(96, 96))
    with pytest.raises(llamakv.LlamaKVError, match="context holds 256"):
        llm.create_chat_completion(ask(large, large, "What?"))
    assert llm.create_chat_completion(ask(large, "What?"), temperature=0)["choices"][0]["finish_reason"] == "length"


def test_an_undecodable_image_is_named(vision):
    with pytest.raises(llamakv.LlamaKVError, match="cannot be decoded"):
        llamakv.wrap(vision()).create_chat_completion(ask("data:image/png;base64,AAAA", "What?"))


def test_a_dropped_vision_model_is_freed_at_once(vision):
    gc.disable()
    try:
        llm = llamakv.wrap(vision())
        llm.create_chat_completion(ask(RED, "What?"), max_tokens=1)
        alive = weakref.ref(llm)
        del llm
        assert alive() is None
    finally:
        gc.enable()


def test_a_custom_handlers_images_are_never_replayed_or_mixed_up(vision):
    llm = llamakv.wrap(vision(handler=OwnHandler), results=True)
    for image in (RED, BLUE, RED):
        llm.create_chat_completion(ask(image, "What?"), temperature=0, max_tokens=2)
        assert not llm.kv.last.replayed
    red, blue = (llm.create_chat_completion(ask(image, "What?"), stream=True, max_tokens=2) for image in (RED, BLUE))
    assert list(blue)
    with pytest.raises(llamakv.LlamaKVError, match="took over"):
        next(red)
