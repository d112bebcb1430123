"""The description of a Hugging Face model, checked before its weights are downloaded."""

import json
import re
from dataclasses import dataclass
from typing import Any, NoReturn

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


def refuse(repo: str, reason: str) -> NoReturn:
    raise LlamaKVError(f"cannot convert {repo}: {reason}; give a GGUF model with -m or -hf")


@dataclass(frozen=True)
class Checkpoint:
    repo: str
    weight_files: list[str]
    config: dict[str, Any]
    tokenizer: dict[str, Any]
    tokenizer_config: dict[str, Any]

    @classmethod
    def download(cls, repository: Repository) -> "Checkpoint":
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
