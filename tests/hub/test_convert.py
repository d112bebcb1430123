"""The converter, checked against a forward pass written the way Transformers defines Llama."""

import errno
import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
from filelock import FileLock

from llamakv.errors import LlamaKVError
from llamakv.hub import converted_model
from tests import tiny
from tests.helpers.mock_hub import mock_hub
from tests.tiny.test_models import distance, load, logits_after
from tests.tiny.vocabulary import byte_tokens

REPO = "owner/model"
WIDTH, HEADS, HEAD_SIZE, VOCABULARY, ROPE_BASE = 64, 2, 32, 264, 500.0
CONFIG = {
    "model_type": "llama",
    "hidden_act": "silu",
    "num_hidden_layers": 1,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "rope_theta": ROPE_BASE,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCABULARY,
    "bos_token_id": 258,
    "eos_token_id": 259,
}
TOKENIZER = {
    "pre_tokenizer": {
        "pretokenizers": [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]
    },
    "model": {
        "vocab": {text: token_id for token_id, text in enumerate([*byte_tokens(), "hi", "12"])},
        "merges": [["h", "i"], "1 2"],
    },
    "added_tokens": [
        {"id": 258, "content": "<|im_start|>", "special": True},
        {"id": 259, "content": "<|im_end|>", "special": True},
    ],
}


def random_weights():
    """Multiples of 1/128 with few enough digits for bfloat16 to hold them exactly."""
    shapes = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (WIDTH if name in "qo" else HEAD_SIZE, WIDTH) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    random = np.random.default_rng(0)
    return {
        f"model.{name}.weight": (random.integers(-32, 33, shape) / 128 + (len(shape) == 1)).astype("<f4")
        for name, shape in shapes.items()
    }


WEIGHTS = random_weights()


def safetensors(weights, dtype="BF16"):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        stored = {"BF16": values.view("<u2")[..., 1::2], "F16": values.astype("<f2"), "F32": values}[dtype].tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(stored)]}
        data += stored
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def expected_logits(tokens):
    def weight(name):
        return WEIGHTS[f"model.{name}.weight"]

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weight(name)

    def project(x, name):
        return x @ weight(f"layers.0.{name}_proj").T

    def rotate(head):
        angles = np.outer(range(len(tokens)), ROPE_BASE ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
        real, imaginary = np.hsplit(head, 2)
        return (real + 1j * imaginary) * np.exp(1j * angles)

    embedded = weight("embed_tokens")[tokens]
    queries, keys, values = (project(norm(embedded, "layers.0.input_layernorm"), f"self_attn.{n}") for n in "qkv")
    scores = [(rotate(keys).conj() @ rotate(head)[-1]).real / HEAD_SIZE**0.5 for head in np.hsplit(queries, HEADS)]
    attended = np.concatenate([np.exp(score) @ values / np.exp(score).sum() for score in scores])
    state = embedded[-1] + project(attended, "self_attn.o")
    gate, up = (project(norm(state, "layers.0.post_attention_layernorm"), f"mlp.{n}") for n in ("gate", "up"))
    state = state + project(gate / (1 + np.exp(-gate)) * up, "mlp.down")
    return weight("embed_tokens") @ norm(state, "norm")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.repos[REPO] = {
            "config.json": json.dumps(CONFIG).encode(),
            "tokenizer.json": json.dumps(TOKENIZER).encode(),
            "tokenizer_config.json": json.dumps({"chat_template": tiny.CHATML_TEMPLATE}).encode(),
            "model.safetensors": safetensors(WEIGHTS),
        }
        yield hub


def model_files(tmp_path):
    return [path.name for path in (tmp_path / "models").iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_converted_logits_match_the_definition(hub, dtype):
    hub.repos[REPO]["model.safetensors"] = safetensors(WEIGHTS, dtype)
    tokens = list(b"The quick brown fox jumps over the lazy dog")
    with load(converted_model(REPO)) as llm:
        assert distance(logits_after(llm, tokens), expected_logits(tokens)) < 0.15


def test_the_tokenizer_and_template_are_kept(hub):
    with load(converted_model(REPO)) as llm:
        # "12" has a merge, which only SmolLM's splitting of digits keeps from applying.
        assert llm.tokenize(b"hi12<|im_end|>", special=True) == [256, *b"12", llm.token_eos()]
        assert llm.metadata["tokenizer.chat_template"] == tiny.CHATML_TEMPLATE


def test_a_second_call_needs_no_hub_and_prints_nothing(hub, capsys):
    path = converted_model(REPO)
    first = capsys.readouterr()
    assert (first.out, REPO in first.err) == ("", True)
    hub.requests.clear()
    assert converted_model(REPO) == path
    assert (hub.requests, capsys.readouterr().err) == ([], "")


def test_two_processes_at_once_convert_once(hub, tmp_path):
    name = "owner_model-Q8_0.gguf"
    command = [sys.executable, "-c", f"import llamakv.hub; llamakv.hub.converted_model({REPO!r})"]
    # Holding the lock until both are waiting makes the race certain.
    with FileLock(tmp_path / "models" / f".{name}.lock"):
        processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
        assert all("Waiting" in process.stderr.readline() for process in processes)
    messages = "".join(process.communicate(timeout=120)[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert messages.count("converting") == 1
    assert model_files(tmp_path) == [name]


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), LlamaKVError)]
)
def test_an_interrupted_conversion_leaves_nothing(hub, tmp_path, monkeypatch, fault, raised):
    def fail(*_):
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
        with pytest.raises(raised):
            converted_model(REPO)
    assert model_files(tmp_path) == []
    assert [converted_model(REPO).name] == model_files(tmp_path)


def test_an_unusable_models_folder_is_reported_before_any_download(hub, tmp_path):
    (tmp_path / "models").touch()
    with pytest.raises(LlamaKVError, match="set LLAMAKV_MODELS_DIR"):
        converted_model(REPO)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", CONFIG | {"model_type": "qwen3"}, "model_type is 'qwen3'"),
        ("config.json", CONFIG | {"rope_scaling": {"factor": 8}}, "rope_scaling"),
        ("tokenizer.json", TOKENIZER | {"pre_tokenizer": {"type": "Metaspace"}}, "only SmolLM's tokenizer"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, file, content, message):
    hub.repos[REPO][file] = json.dumps(content).encode()
    with pytest.raises(LlamaKVError, match=message):
        converted_model(REPO)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(safetensors(WEIGHTS)[:-1], "is damaged", id="truncated"),
        pytest.param(b"<html>not found</html>", "is damaged", id="other-format"),
        pytest.param(safetensors({"model.norm.bias": np.ones(WIDTH, "<f4")}), "has no tensor", id="unknown-tensor"),
        pytest.param(safetensors(WEIGHTS).replace(b'"BF16"', b'"I16" '), "embed_tokens.weight is I16", id="integers"),
        pytest.param(safetensors({}), "holds no tensors", id="empty"),
    ],
)
def test_bad_weights_are_refused(hub, tmp_path, content, message):
    hub.repos[REPO]["model.safetensors"] = content
    with pytest.raises(LlamaKVError, match=message):
        converted_model(REPO)
    assert model_files(tmp_path) == []


def test_a_real_model_answers():
    with load(converted_model("HuggingFaceTB/SmolLM2-135M-Instruct"), n_ctx=256) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = llm.create_chat_completion(question, max_tokens=10, temperature=0)
    assert "Paris" in reply["choices"][0]["message"]["content"]
