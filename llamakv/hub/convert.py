"""Converts a Hugging Face checkpoint of the plain Llama architecture into a Q8_0 GGUF file, without PyTorch.

The checkpoint's JSON files are checked before its weights are downloaded. The tensors are then read, quantized and
written one at a time, so memory use depends only on the largest.
"""

import json
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import gguf
import ml_dtypes  # noqa: F401  (It registers bfloat16 with numpy, where safetensors looks for it.)
import numpy as np
import safetensors
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from llamakv.errors import LlamaKVError
from llamakv.files import TEMPORARY_SUFFIX
from llamakv.hub.huggingface import Repository

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_JSON_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_PLAIN_LLAMA = {"model_type": "llama", "hidden_act": "silu", "rope_scaling": None}
# llama.cpp has pre-tokenizers built in by name, and a wrong name gives wrong tokens silently. These steps are "smollm".
_PRE_TOKENIZER = "smollm"
_PRE_TOKENIZER_STEPS: list[dict[str, object]] = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
]

_FLOAT_TYPES = ("BF16", "F16", "F32")
_Q8_0 = gguf.GGMLQuantizationType.Q8_0


@dataclass(frozen=True)
class _CheckpointJson:
    """The content of a Hugging Face checkpoint's JSON files."""

    repo: str
    config: dict[str, Any]
    tokenizer: dict[str, Any]
    tokenizer_config: dict[str, Any]


@dataclass(frozen=True)
class _SourceTensor:
    """A tensor in a safetensors file, whose values are read only when they are needed."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> NDArray[np.float32]:
        with _open_safetensors(self.path) as file:
            return np.asarray(file.get_tensor(self.name), np.float32)


def download_and_convert(repo: str, target: Path) -> None:
    """Write `repo` as a Q8_0 GGUF file at `target`, which appears whole or not at all. The caller holds its lock."""
    repository = Repository.look_up(repo)
    weight_files = sorted(filter(_WEIGHTS.fullmatch, repository.files))
    if not weight_files or not set(_JSON_FILES) <= set(repository.files):
        _refuse(repo, f"it lacks one of model.safetensors, {', '.join(_JSON_FILES)}")
    checkpoint = _CheckpointJson(repo, *(_read_json(repository.download(name)) for name in _JSON_FILES))
    _check_supported(checkpoint)
    print(f"Downloading {repo} and converting it to {target} (first use only)", file=sys.stderr)
    weights = [repository.download(name) for name in weight_files]
    # The lock allows a fixed name, so what a killed process left behind is overwritten rather than piled up.
    partial = target.with_name(f".{target.name}{TEMPORARY_SUFFIX}")
    try:
        _write_gguf(checkpoint, _list_tensors(checkpoint, weights), partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise LlamaKVError(f"{path} is damaged; delete {path.resolve()} and try again") from error
    return content


def _check_supported(checkpoint: _CheckpointJson) -> None:
    """Refuse anything but the plain Llama architecture with SmolLM's tokenizer."""
    for key, expected in _PLAIN_LLAMA.items():
        if checkpoint.config.get(key) != expected:
            _refuse(checkpoint.repo, f"its {key} is {checkpoint.config.get(key)!r}, and only plain Llama is supported")
    steps = (checkpoint.tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    is_known = len(steps) == len(_PRE_TOKENIZER_STEPS) and all(
        expected.items() <= step.items() for expected, step in zip(_PRE_TOKENIZER_STEPS, steps, strict=True)
    )
    if not is_known or checkpoint.tokenizer.get("normalizer"):
        _refuse(checkpoint.repo, "only SmolLM's tokenizer is supported")


def _refuse(repo: str, reason: str) -> NoReturn:
    raise LlamaKVError(f"cannot convert {repo}: {reason}; give a GGUF model with -m or -hf")


def _list_tensors(checkpoint: _CheckpointJson, weights: list[Path]) -> dict[str, _SourceTensor]:
    """Return the files' tensors by their GGUF names, in the order of their data. Refuse unknown names and types."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, checkpoint.config["num_hidden_layers"])
    tensors = {}
    for path in weights:
        with _open_safetensors(path) as file:
            headers = {name: file.get_slice(name) for name in file.offset_keys()}
        if not headers:
            _refuse(checkpoint.repo, f"{path.name} holds no tensors")
        for source_name, header in headers.items():
            name = names.get_name(source_name, try_suffixes=[".weight"])
            if name is None:
                _refuse(checkpoint.repo, f"plain Llama has no tensor {source_name!r}")
            if header.get_dtype() not in _FLOAT_TYPES:
                _refuse(checkpoint.repo, f"{source_name} is {header.get_dtype()}, and not {' or '.join(_FLOAT_TYPES)}")
            tensors[name] = _SourceTensor(path, source_name, tuple(header.get_shape()))
    return tensors


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    """Open a safetensors file. It is read with `pread`, since the pages of an mmap would count as our memory."""
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise LlamaKVError(f"{path} is damaged ({error!s:.120}); delete {path.resolve()} and try again") from error


def _write_gguf(checkpoint: _CheckpointJson, tensors: dict[str, _SourceTensor], target: Path) -> None:
    """Write the GGUF file: a header with every tensor's shape and type, and then their data in that order."""
    console = Console(stderr=True)
    with closing(gguf.GGUFWriter(target, "llama")) as writer:
        _add_architecture(writer, checkpoint)
        _add_vocabulary(writer, checkpoint)
        for name, tensor in tensors.items():
            gguf_type = _gguf_type(tensor)
            num_bytes = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, gguf_type))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), num_bytes, gguf_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in track(tensors, "Converting", console=console, transient=True, disable=not console.is_terminal):
            values = tensors[name].read()
            if name.endswith((".attn_q.weight", ".attn_k.weight")):
                values = _interleave_rotary_halves(values, _head_size(checkpoint))
            writer.write_tensor_data(gguf.quantize(values, _gguf_type(tensors[name])))


def _gguf_type(tensor: _SourceTensor) -> gguf.GGMLQuantizationType:
    """Return Q8_0 for a matrix whose rows divide into its blocks, and F32 for any other tensor."""
    block_values, _ = gguf.GGML_QUANT_SIZES[_Q8_0]
    return _Q8_0 if len(tensor.shape) == 2 and tensor.shape[1] % block_values == 0 else gguf.GGMLQuantizationType.F32


def _head_size(checkpoint: _CheckpointJson) -> int:
    config = checkpoint.config
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _interleave_rotary_halves(matrix: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorder the rows of a query or key matrix for llama.cpp's RoPE.

    Transformers rotates row i of a head with row i + head_size / 2, and llama.cpp rotates neighbouring rows.
    """
    order = np.arange(len(matrix)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return matrix[order.ravel()]


def _add_architecture(writer: gguf.GGUFWriter, checkpoint: _CheckpointJson) -> None:
    config = checkpoint.config
    writer.add_name(checkpoint.repo.partition("/")[2])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_size(checkpoint))
    writer.add_value_length(_head_size(checkpoint))
    writer.add_rope_dimension_count(_head_size(checkpoint))
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: _CheckpointJson) -> None:
    model = checkpoint.tokenizer["model"]
    tokens = [f"[PAD{token_id}]" for token_id in range(checkpoint.config["vocab_size"])]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for text, token_id in model["vocab"].items():
        tokens[token_id] = text
        types[token_id] = gguf.TokenType.NORMAL
    for added in checkpoint.tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZER)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]])
    writer.add_bos_token_id(checkpoint.config["bos_token_id"])
    writer.add_eos_token_id(checkpoint.config["eos_token_id"])
    writer.add_add_bos_token(checkpoint.tokenizer_config.get("add_bos_token", False))
    if template := checkpoint.tokenizer_config.get("chat_template"):
        writer.add_chat_template(template)
