"""Other tests compare logits on the tiny models. These show that such a comparison can both pass and fail."""

from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from llama_cpp import Llama

from tests import tiny

ALL_FAMILIES = (*tiny.FAMILIES, "lfm2-swa", "longrope", "mrope")
PROMPT = np.random.default_rng(0).choice(tiny.TEXT_TOKENS, 600).tolist()
SHORT_PROMPT = PROMPT[:100]


def load(path, n_ctx=1024, **options):
    return closing(Llama(str(path), n_ctx=n_ctx, n_threads=1, n_threads_batch=1, verbose=False, **options))


def last_logits(llm):
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),)).copy()


def logits_after(llm, tokens, cuts=()):
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llm.ctx), True)
    llm.reset()
    for start, end in zip((0, *cuts), (*cuts, len(tokens)), strict=True):
        llm.eval(tokens[start:end])
    return last_logits(llm)


def logits_of(path, **options):
    with load(path, **options) as llm:
        return logits_after(llm, SHORT_PROMPT)


def distance(first, second):
    return np.abs(first - second).max()


def with_wrong_token(tokens, back):
    changed = list(tokens)
    changed[-1 - back] = ord("a") if tokens[-1 - back] != ord("a") else ord("b")
    return changed


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny") / "dense.gguf")


@pytest.mark.parametrize("flash_attn", [False, True])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_logits_ignore_batch_splits_and_notice_one_wrong_token(tmp_path, family, flash_attn):
    tolerance = 0.0001 if family == "mamba" else 0.01
    # With a window on every attention layer, nothing reaches further back than two windows.
    distances_back = (1, 30, 60) if family == "lfm2-swa" else (1, 30, 200, 590)
    with load(tiny.write_model(tmp_path / "model.gguf", family), flash_attn=flash_attn) as llm:
        expected = logits_after(llm, PROMPT)
        for cuts in [(7, 256, 599), range(580, 600)]:
            assert distance(logits_after(llm, PROMPT, cuts), expected) < tolerance / 2
        for back in distances_back:
            assert distance(logits_after(llm, with_wrong_token(PROMPT, back)), expected) > 3 * tolerance


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_greedy_replies_are_printable_varied_and_as_long_as_asked(tmp_path, family):
    with load(tiny.write_model(tmp_path / "model.gguf", family)) as llm:
        result = llm.create_chat_completion([{"role": "user", "content": "Hello"}], max_tokens=40, temperature=0)
    reply = result["choices"][0]["message"]["content"]
    assert len(reply) == 40
    assert set(reply.encode()) <= set(tiny.TEXT_TOKENS)
    assert len(set(reply)) >= 5


@pytest.mark.parametrize(
    ("family", "window", "hybrid", "recurrent"),
    [
        ("dense", 0, False, False),
        ("swa", tiny.WINDOW, False, False),
        ("lfm2", 0, True, False),
        ("lfm2-swa", tiny.WINDOW, True, False),
        ("qwen35", 0, True, False),
        ("mamba", 0, False, True),
    ],
)
def test_each_family_has_its_kind_of_memory(tmp_path, family, window, hybrid, recurrent):
    with load(tiny.write_model(tmp_path / "model.gguf", family)) as llm:
        assert llama_cpp.llama_model_n_swa(llm.model) == window
        assert llama_cpp.llama_model_is_hybrid(llm.model) == hybrid
        assert llama_cpp.llama_model_is_recurrent(llm.model) == recurrent


@pytest.mark.parametrize("kv_type", [llama_cpp.GGML_TYPE_Q8_0, llama_cpp.GGML_TYPE_Q4_0])
@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "qwen35"])
def test_quantized_kv_approximates_f16(tmp_path, family, kv_type):
    path = tiny.write_model(tmp_path / "model.gguf", family)
    quantized = logits_of(path, flash_attn=True, type_k=kv_type, type_v=kv_type)
    exact = logits_of(path, flash_attn=True)
    assert distance(quantized, exact) > 0
    assert np.corrcoef(quantized, exact)[0, 1] > 0.9


def test_a_token_is_a_byte(dense):
    text = bytes(range(128)) + " don 't , naïve 日本 🙂\r\n".encode()
    with load(dense) as llm:
        assert llm.tokenize(text) == list(text)
        assert llm.detokenize(list(text)) == text
        assert llm.tokenize(b"<|im_start|><|im_end|>", special=True) == [tiny.IM_START, llm.token_eos()]


@pytest.mark.parametrize("content", ["Hi", [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]])
def test_the_template_is_chatml(dense, content):
    with load(dense) as llm:
        llm.create_chat_completion([{"role": "user", "content": content}], max_tokens=1)
        prompt = llm.detokenize(llm.input_ids[: llm.n_tokens].tolist(), special=True)
    assert prompt == b"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_a_seed_changes_only_the_values(dense, tmp_path):
    other = tiny.write_model(tmp_path / "other.gguf", seed=1)
    assert tiny.write_model(tmp_path / "same.gguf").read_bytes() == dense.read_bytes()
    assert other.stat().st_size == dense.stat().st_size
    with load(dense) as first, load(other) as second:
        assert first.metadata == second.metadata
        assert distance(logits_after(first, SHORT_PROMPT), logits_after(second, SHORT_PROMPT)) > 1


def test_shards_hold_the_same_model(dense, tmp_path):
    first = tiny.write_model(tmp_path / "split.gguf", shards=3)
    assert first.name == "split-00001-of-00003.gguf"
    assert len(list(tmp_path.iterdir())) == 3
    assert distance(logits_of(first), logits_of(dense)) == 0


def test_longrope_depends_on_the_context_size(tmp_path):
    path = tiny.write_model(tmp_path / "model.gguf", "longrope")
    assert distance(logits_of(path, n_ctx=512), logits_of(path, n_ctx=1024)) < 0.01
    assert distance(logits_of(path, n_ctx=tiny.LONGROPE_ORIGINAL_CONTEXT), logits_of(path, n_ctx=512)) > 0.1


def test_adapters_move_the_logits(dense, tmp_path):
    first, second = (logits_of(dense, lora_path=str(tiny.write_lora(tmp_path / f"{n}.gguf", n))) for n in (0, 1))
    assert distance(first, logits_of(dense)) > 0.1
    assert distance(first, second) > 0.1


def test_a_small_file_can_have_a_large_models_kv(tmp_path):
    path = tiny.write_dense(
        tmp_path / "wide.gguf", layers=32, heads=8, kv_heads=8, head_size=128, width=32, feed_forward=32
    )
    with load(path, n_ctx=256) as llm:
        llm.eval(PROMPT[:10])
        state_bytes = llama_cpp.llama_state_seq_get_size(llm.ctx, 0)
    assert state_bytes == pytest.approx(10 * 32 * 2 * 8 * 128 * 2, rel=0.01)
    assert path.stat().st_size < 10_000_000
