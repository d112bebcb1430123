"""A step that the device failed is never stored or sampled from, even though `llama_decode` reported success."""

import ctypes

import llama_cpp
import pytest
from llama_cpp import mtmd_cpp
from llama_cpp.llama_chat_format import MTMDChatHandler

import llamakv
from llamakv.llamacpp.metadata import ggml_function
from tests import tiny
from tests.client.test_engine import Stepper
from tests.helpers.support import assert_right, cached, first_logits, plain, random_tokens

PROMPT = random_tokens(0, 700)
ERROR_LEVEL = 4


def log_failure():
    """Through ggml's own logging, and so to whichever callback is set."""
    log = ggml_function("ggml_log_internal", None)
    log(ERROR_LEVEL, b"ggml_metal_synchronize: error: command buffer 0 failed with status 5\n")


class Metal:
    """Plays Metal's part: one step writes garbage and only logs that, and its context then refuses every other."""

    def __init__(self, monkeypatch, failing_step):
        self._decode, self._steps_left, self._broken = llama_cpp.llama_cpp.llama_decode, failing_step, None
        monkeypatch.setattr(llama_cpp.llama_cpp, "llama_decode", self._decode_or_fail)
        free = llama_cpp.llama_cpp.llama_free

        def free_and_forget(context):
            self._broken = None if context == self._broken else self._broken
            free(context)

        monkeypatch.setattr(llama_cpp.llama_cpp, "llama_free", free_and_forget)

    def _decode_or_fail(self, context, batch):
        if context == self._broken:
            return -3
        self._steps_left -= 1
        if self._steps_left == 0:
            self._broken = context
            for row in range(batch.n_tokens):
                batch.token[row] = 0
            log_failure()
        return self._decode(context, batch)


@pytest.fixture
def own_log():
    """The program sets a log callback of its own, which must go on hearing everything."""
    lines, before, data = [], llama_cpp.llama_log_callback(), ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.byref(before), ctypes.byref(data))
    callback = llama_cpp.llama_log_callback(lambda level, text, data: lines.append(text))
    llama_cpp.llama_log_set(callback, None)
    yield lines
    llama_cpp.llama_log_set(before, data)


def complete(llm):
    llm(PROMPT, max_tokens=1)


def warm(llm):
    llm.kv.warm(PROMPT)


def ask_engine(llm):
    with llamakv.Engine(llm) as engine:
        engine.create(prompt=PROMPT, max_tokens=1)


@pytest.mark.parametrize("family", ["dense", "lfm2"])
@pytest.mark.parametrize("failing_step", [1, 2])
@pytest.mark.parametrize("use", [complete, warm, ask_engine])
def test_the_call_fails_and_nothing_of_the_step_is_stored(models, monkeypatch, own_log, family, failing_step, use):
    llm = cached(models[family])
    with monkeypatch.context() as patch:
        Metal(patch, failing_step)
        with pytest.raises(RuntimeError, match="the GPU failed a step"):
            use(llm)
        llm.close()
    assert sum(b"failed with status" in line for line in own_log) == 1
    assert_right(cached(models[family]), plain(models[family]), [*PROMPT, 65])


def test_an_engine_goes_on_in_a_new_context(models, monkeypatch):
    engine = Stepper(cached(models["dense"]), parallel=1)
    expected = plain(models["dense"])(PROMPT[:50], max_tokens=5, temperature=0)["choices"][0]["text"]
    failing, waiting = engine.add(prompt=PROMPT, max_tokens=5), engine.add(prompt=PROMPT[:50], max_tokens=5)
    Metal(monkeypatch, failing_step=1)
    engine.finish()
    assert ("the GPU failed" in str(engine.ending(failing).error), engine.text(waiting)) == (True, expected)


def test_a_state_cache_does_not_keep_a_failed_last_step(models, monkeypatch, tmp_path):
    llm, other = plain(models["dense"]), plain(models["dense"])
    for each in (llm, other):
        each.set_cache(llamakv.LlamaDiskCache(tmp_path))
    with monkeypatch.context() as patch:
        Metal(patch, failing_step=2)
        first_logits(llm, PROMPT)
    assert_right(other, plain(models["dense"]), [*PROMPT, 65])


def test_a_failed_embedding_is_not_replayed(models, monkeypatch):
    llm = cached(models["dense"], {"embedding": True}, results=True)
    with monkeypatch.context() as patch:
        Metal(patch, failing_step=1)
        with pytest.raises(RuntimeError, match="the GPU failed a step"):
            llm.embed("Hello")
    assert llm.embed("Hello") == plain(models["dense"], embedding=True).embed("Hello")


@pytest.mark.parametrize("step", ["mtmd_encode_chunk", "mtmd_helper_decode_image_chunk"])
def test_a_failed_image_is_not_stored(tmp_path, monkeypatch, cache_dir, step):
    model, projector = tiny.write_vision(tmp_path)
    llm, real = cached(model, {"chat_handler": MTMDChatHandler(str(projector), verbose=False)}), getattr(mtmd_cpp, step)
    monkeypatch.setattr(mtmd_cpp, step, lambda *arguments: (real(*arguments), log_failure())[0])
    image = {"type": "image_url", "image_url": {"url": tiny.image_uri((255, 0, 0))}}
    with pytest.raises(RuntimeError, match="the GPU failed a step"):
        llm.create_chat_completion([{"role": "user", "content": [image, {"type": "text", "text": "Hi"}]}], max_tokens=1)
    assert not any("image" in prefix.preview for prefix in llm.kv.ls())
    assert len(list(cache_dir.glob("*/entries/encoding/*"))) == (step != "mtmd_encode_chunk")
