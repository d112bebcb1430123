"""What a user chooses about a model and its cache. These are plain values, so they can be sent to a Ray worker."""

import datetime
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from llamakv.errors import LlamaKVError

KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
MOST_CONTEXT_TOKENS = 2**25
"""The largest context that can be asked for, which is more than any model's own.

llama.cpp wraps a size at 32 bits, and fills memory with cells before it refuses a huge one.
"""
SERVER_PARALLEL = 4
DENSE_SERVER_PARALLEL = 8
"""A dense model's requests take no memory of their own, so by default more of them run at once."""
SERVER_QUEUE = 256
BATCH_PARALLEL = 16
# A batch is planned this many rows at a time, which bounds memory whatever the length of the job.
WINDOW_ROWS = 2048

Pooling = Literal["none", "mean", "cls", "last"]
SplitMode = Literal["none", "layer", "row", "tensor"]
Storing = Literal["shared", "all", "none"]
"""What goes into the cache: the prefixes that requests share, all of each request, or nothing."""


class PromptSource(NamedTuple):
    """Where a prompt came from. It is kept with the prompt's entries, for `ls` and for deleting a conversation."""

    kind: Literal["conversation", "files", "job", "server", "program"]
    name: str = ""
    """The name of the program, the job or the files, or the id of a conversation."""
    turn: str = ""
    """The id of a conversation's turn. It is empty for what comes before the first."""


def _this_program() -> PromptSource:
    return PromptSource("program", os.path.basename(sys.argv[0]) if sys.argv else "")


@dataclass(frozen=True)
class CacheSettings:
    """The arguments of `wrap`, or the cache flags. None leaves a choice to the directory, and then to the default."""

    cache_dir: Path | None = None
    ram_bytes: int | None = None
    disk_bytes: int | None = None
    read_only: bool = False
    namespace: str = ""
    results: bool = False
    drafts: bool | None = None
    """Whether to use speculative decoding. None means that an engine does, and a `Llama`'s own methods do not."""
    exact: bool = False
    source: PromptSource = field(default_factory=_this_program)
    remote: str | None = None
    """The URL of a remote. None means the one in the environment, and an empty one means none."""
    remote_write: bool = False


ReasoningMode = Literal["on", "off", "auto"]


@dataclass(frozen=True)
class TemplateSettings:
    """How the chat template turns messages into a prompt."""

    reasoning: ReasoningMode = "auto"
    variables: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None
    """Jinja text to use in place of the model's own template."""
    date: datetime.date | None = None
    """The day that the template takes for today."""
    has_raw_replies: bool = False
    """Whether an earlier reply with no field for reasoning may have that in its text, as in saved conversations."""

    def __post_init__(self) -> None:
        if self.reasoning not in ("on", "off", "auto"):
            raise LlamaKVError(f'reasoning is {self.reasoning!r:.80}; give "on", "off" or "auto"')
        if not isinstance(self.variables, Mapping) or not all(isinstance(name, str) for name in self.variables):
            raise LlamaKVError("chat_template_kwargs must map names to values")
        if not isinstance(self.source, str | None) or not isinstance(self.date, datetime.date | None):
            raise LlamaKVError("chat_template must be Jinja text, and date a datetime.date")

    def dated(self) -> "TemplateSettings":
        """Return these settings with the date fixed, for work whose prefixes must still match after midnight."""
        return replace(self, date=self.date or datetime.date.today())


@dataclass(frozen=True)
class Modelfile:
    """The defaults that come with a model of Ollama's. Flags and the fields of a request win over them."""

    system: str | None = None
    messages: tuple[tuple[str, str], ...] = ()
    """The role and the text of each example that opens a conversation."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The sampling parameters, named as the fields of a request are."""
    penalty_tokens: int | None = None
    """How many of the latest tokens the penalties count. A negative number is the whole context."""
    context_tokens: int | None = None
    gpu_layers: int | None = None
    threads: int | None = None
    has_template: bool = False
    """Whether Ollama formats its chats with a Go template or a renderer, which llamakv cannot run."""


@dataclass(frozen=True)
class ModelSettings:
    """The model flags of the command line. None leaves a choice to the model and the installed build."""

    path: Path | None = None
    hf_repo: str | None = None
    context_tokens: int | None = None
    gpu_layers: int | None = None
    """How many layers go on a GPU. A negative number means all, and None as many as fit."""
    threads: int | None = None
    flash_attention: bool | None = None
    key_type: str = "f16"
    value_type: str = "f16"
    adapters: dict[str, float] = field(default_factory=dict)
    projector: Path | None = None
    full_window: bool = False
    template: TemplateSettings = field(default_factory=TemplateSettings)
    hf_file: str | None = None
    ollama_name: str | None = None
    finds_projector: bool = True
    """Whether to use a projector that comes with the model, if `projector` names none."""
    exact: bool = False
    cpu_expert_layers: int | None = None
    """How many of the first layers keep their experts on the CPU. None means as few as fit."""
    tensor_split: tuple[float, ...] | None = None
    split_mode: SplitMode = "layer"
    main_gpu: int = 0
    batch_tokens: int = 2048
    micro_batch_tokens: int = 512
    offloads_projector: bool = True

    @property
    def is_chosen(self) -> bool:
        """Whether the settings name a model."""
        return bool(self.path or self.hf_repo is not None or self.ollama_name)

    @property
    def may_have_projector(self) -> bool:
        return bool(self.projector or (self.finds_projector and (self.hf_repo or self.ollama_name)))


def model_name(model: ModelSettings) -> str:
    """Return a short name for the model that the settings choose, without finding or loading it."""
    if model.hf_repo and model.hf_file:
        return f"{model.hf_repo.partition(':')[0]}/{model.hf_file}"
    return model.path.name if model.path else model.ollama_name or model.hf_repo or "default"
