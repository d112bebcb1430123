"""Reading a Hugging Face checkpoint: its description, checked before the weights are downloaded, and its tensors.

The safetensors library needs torch for bfloat16, which numpy lacks.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from llamakv.errors import LlamaKVError
from llamakv.hub.repository import Repository

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_DESCRIPTIONS = ("config.json", "tokenizer.json", "tokenizer_config.json")
_PLAIN_LLAMA = {"model_type": "llama", "hidden_act": "silu", "rope_scaling": None}
# llama.cpp has pre-tokenizers built in by name, and a wrong name gives wrong tokens silently. These steps are "smollm".
PRE_TOKENIZER = "smollm"
_PRE_TOKENIZER_STEPS: list[dict[str, object]] = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
]

_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LENGTH_BYTES = 8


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
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * np.dtype(_STORED_AS[self.dtype]).itemsize

    def read(self) -> NDArray[np.float32]:
        values = np.fromfile(self.path, _STORED_AS[self.dtype], math.prod(self.shape), offset=self.offset)
        if self.dtype == "BF16":  # The upper half of a float32.
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(self.shape)


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    damaged = LlamaKVError(f"{path} is damaged or does not hold floats; delete {path.resolve()} and try again")
    size = path.stat().st_size
    with path.open("rb") as file:
        data_start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if data_start > size:
            raise damaged
        header = file.read(data_start - _LENGTH_BYTES)
    try:
        tensors = {
            name: StoredTensor(path, data_start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
            for name, entry in json.loads(header).items()
            if name != "__metadata__"
        }
        complete = max(tensor.end for tensor in tensors.values()) <= size
    except (ValueError, KeyError) as error:
        raise damaged from error
    if not complete:
        raise damaged
    return tensors
