"""Reading a Hugging Face checkpoint: its description, checked before the weights are downloaded, and its tensors.

Writing a Llama checkpoint as a Q8_0 GGUF file, one tensor at a time.
"""

import json
import math
import re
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
from llamakv.hub.huggingface import Repository

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_DESCRIPTIONS = ("config.json", "tokenizer.json", "tokenizer_config.json")
_PLAIN_LLAMA = {"model_type": "llama", "hidden_act": "silu", "rope_scaling": None}
# llama.cpp has pre-tokenizers built in by name, and a wrong name gives wrong tokens silently. These steps are "smollm".
PRE_TOKENIZER = "smollm"
_PRE_TOKENIZER_STEPS: list[dict[str, object]] = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
]

_FLOAT_TYPES = ("BF16", "F16", "F32")


def refuse(repo: str, reason: str) -> NoReturn:
    raise LlamaKVError(f"cannot convert {repo}: {reason}; give a GGUF model with -m or -hf")


@dataclass(frozen=True)
class ModelDescription:
    repo: str
    weight_files: list[str]
    config: dict[str, Any]
    tokenizer: dict[str, Any]
    tokenizer_config: dict[str, Any]

    @classmethod
    def download(cls, repository: Repository) -> "ModelDescription":
        weight_files = sorted(filter(_WEIGHTS.fullmatch, repository.files))
        if not weight_files or not set(_DESCRIPTIONS) <= set(repository.files):
            refuse(repository.name, f"it lacks one of model.safetensors, {', '.join(_DESCRIPTIONS)}")
        checkpoint = cls(repository.name, weight_files, *(_read_json(repository, name) for name in _DESCRIPTIONS))
        checkpoint._check_supported()
        return checkpoint

    def _check_supported(self) -> None:
        for key, expected in _PLAIN_LLAMA.items():
            if self.config.get(key) != expected:
                refuse(self.repo, f"its {key} is {self.config.get(key)!r}, and only plain Llama is supported")
        steps = (self.tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
        known = len(steps) == len(_PRE_TOKENIZER_STEPS) and all(
            expected.items() <= step.items() for expected, step in zip(_PRE_TOKENIZER_STEPS, steps, strict=True)
        )
        if not known or self.tokenizer.get("normalizer"):
            refuse(self.repo, "only SmolLM's tokenizer is supported")


def _read_json(repository: Repository, name: str) -> dict[str, Any]:
    path = repository.download(name)
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise LlamaKVError(f"{path} is damaged; delete {path.resolve()} and try again") from error
    return content


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> NDArray[np.float32]:
        with _open_safetensors(self.path) as file:
            return np.asarray(file.get_tensor(self.name), np.float32)


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise LlamaKVError(f"{path} is damaged ({error!s:.120}); delete {path.resolve()} and try again") from error


_F32, _Q8_0 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q8_0


def write_q8_0(checkpoint: ModelDescription, weights: list[Path], target: Path) -> None:
    tensors = _by_gguf_name(checkpoint, weights)
    console = Console(stderr=True)
    with closing(gguf.GGUFWriter(target, "llama")) as writer:
        _add_architecture(writer, checkpoint)
        _add_vocabulary(writer, checkpoint)
        for name, tensor in tensors.items():
            stored_type = _stored_type(tensor)
            num_bytes = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored_type))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), num_bytes, stored_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in track(tensors, "Converting", console=console, transient=True, disable=not console.is_terminal):
            values = tensors[name].read()
            if name.endswith((".attn_q.weight", ".attn_k.weight")):
                values = _interleave_rotary_halves(values, _head_size(checkpoint))
            writer.write_tensor_data(gguf.quantize(values, _stored_type(tensors[name])))


def _by_gguf_name(checkpoint: ModelDescription, weights: list[Path]) -> dict[str, StoredTensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, checkpoint.config["num_hidden_layers"])
    tensors = {}
    for path in weights:
        with _open_safetensors(path) as file:
            headers = {name: file.get_slice(name) for name in file.offset_keys()}
        if not headers:
            refuse(checkpoint.repo, f"{path.name} holds no tensors")
        for source_name, header in headers.items():
            name = names.get_name(source_name, try_suffixes=[".weight"])
            if name is None:
                refuse(checkpoint.repo, f"plain Llama has no tensor {source_name!r}")
            if header.get_dtype() not in _FLOAT_TYPES:
                refuse(checkpoint.repo, f"{source_name} is {header.get_dtype()}, and not {' or '.join(_FLOAT_TYPES)}")
            tensors[name] = StoredTensor(path, source_name, tuple(header.get_shape()))
    return tensors


def _stored_type(tensor: StoredTensor) -> gguf.GGMLQuantizationType:
    block_values, _ = gguf.GGML_QUANT_SIZES[_Q8_0]
    return _Q8_0 if len(tensor.shape) == 2 and tensor.shape[1] % block_values == 0 else _F32


def _head_size(checkpoint: ModelDescription) -> int:
    config = checkpoint.config
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _interleave_rotary_halves(matrix: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Transformers rotates row i of a head with row i + head_size / 2; llama.cpp rotates neighbours."""
    order = np.arange(len(matrix)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return matrix[order.ravel()]


def _add_architecture(writer: gguf.GGUFWriter, checkpoint: ModelDescription) -> None:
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


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: ModelDescription) -> None:
    model = checkpoint.tokenizer["model"]
    tokens = [f"[PAD{token_id}]" for token_id in range(checkpoint.config["vocab_size"])]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for text, token_id in model["vocab"].items():
        tokens[token_id], types[token_id] = text, gguf.TokenType.NORMAL
    for added in checkpoint.tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZER)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]])
    writer.add_bos_token_id(checkpoint.config["bos_token_id"])
    writer.add_eos_token_id(checkpoint.config["eos_token_id"])
    writer.add_add_bos_token(checkpoint.tokenizer_config.get("add_bos_token", False))
    if template := checkpoint.tokenizer_config.get("chat_template"):
        writer.add_chat_template(template)
