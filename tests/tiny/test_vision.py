"""The tiny projectors work with the stock handler, and each cuts media into the chunks that it is there to test."""

from contextlib import contextmanager

import pytest
from llama_cpp import mtmd_cpp
from llama_cpp.llama_chat_format import MTMDChatHandler

from tests.tiny import VISION_KINDS, audio_uri, image_uri, write_vision
from tests.tiny.test_models import distance, last_logits, load

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
IMAGE, AUDIO = mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_IMAGE, mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_AUDIO


@contextmanager
def load_vision(folder, kind, seed=0, flash_attn=False):
    model, projector = write_vision(folder, kind, seed)
    with load(model, chat_handler=MTMDChatHandler(str(projector), verbose=False), flash_attn=flash_attn) as llm:
        yield llm


def logits_about(llm, uri):
    content = [{"type": "image_url", "image_url": {"url": uri}}, {"type": "text", "text": "What is this?"}]
    llm.create_chat_completion([{"role": "user", "content": content}], max_tokens=1, temperature=0)
    return last_logits(llm)


@pytest.mark.parametrize("flash_attn", [False, True])
@pytest.mark.parametrize("kind", VISION_KINDS)
def test_logits_depend_on_the_image(tmp_path, kind, flash_attn):
    with load_vision(tmp_path, kind, flash_attn=flash_attn) as llm:
        red, green, blue, red_again = (logits_about(llm, image_uri(rgb)) for rgb in (RED, GREEN, BLUE, RED))
    assert distance(red, red_again) < 0.01
    assert min(distance(red, green), distance(red, blue), distance(green, blue)) > 0.3


def test_logits_depend_on_the_sound(tmp_path):
    with load_vision(tmp_path, "audio") as llm:
        low, high, low_again = (logits_about(llm, audio_uri(frequency)) for frequency in (440, 880, 440))
    assert distance(low, low_again) < 0.01
    assert distance(low, high) > 0.1


def test_logits_depend_on_the_projector(tmp_path):
    logits = []
    for seed in (0, 1):
        with load_vision(tmp_path, "plain", seed) as llm:
            logits.append(logits_about(llm, image_uri(RED)))
    assert distance(*logits) > 0.3


@pytest.mark.parametrize(
    ("kind", "uri", "expected"),
    [
        pytest.param("plain", image_uri(RED), [(IMAGE, 16, 16)] * 5, id="square"),
        pytest.param("plain", image_uri(RED, (64, 32)), [(IMAGE, 16, 16)] * 3, id="wide"),
        pytest.param("non-causal", image_uri(RED, (200, 100)), [(IMAGE, 16, 16)], id="non-causal"),
        pytest.param("mrope", image_uri(RED, (64, 32)), [(IMAGE, 32, 8)], id="mrope"),
        pytest.param("mrope-hybrid", image_uri(RED, (64, 32)), [(IMAGE, 32, 8)], id="mrope-hybrid"),
        pytest.param("audio", audio_uri(440), [(AUDIO, 30, 30)], id="audio"),
    ],
)
def test_media_chunks_have_the_expected_type_cells_and_positions(tmp_path, monkeypatch, kind, uri, expected):
    chunks, evaluate = [], mtmd_cpp.mtmd_helper_eval_chunk_single

    def record(projector, context, chunk, *rest):
        cells, positions = mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk), mtmd_cpp.mtmd_input_chunk_get_n_pos(chunk)
        chunks.append((mtmd_cpp.mtmd_input_chunk_get_type(chunk), cells, positions))
        assert mtmd_cpp.mtmd_decode_use_non_causal(projector, chunk) == (kind == "non-causal")
        return evaluate(projector, context, chunk, *rest)

    monkeypatch.setattr(mtmd_cpp, "mtmd_helper_eval_chunk_single", record)
    with load_vision(tmp_path, kind) as llm:
        logits_about(llm, uri)
    assert chunks == expected
