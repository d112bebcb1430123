"""What a user chooses about a model and its cache, as plain values that can travel to a worker."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
SERVER_PARALLEL = 4
BATCH_PARALLEL = 16
# A batch is planned this many rows at a time, which bounds memory whatever the length of the job.
WINDOW_ROWS = 2048

Storing = Literal["shared", "all", "none"]
"""What goes into the cache: the prefixes that requests share, all of each request, or nothing."""


@dataclass(frozen=True)
class CacheSettings:
    """The arguments of `wrap`. None leaves a choice to the cache directory, then to the default."""

    cache_dir: Path | None = None
    ram_bytes: int | None = None
    disk_bytes: int | None = None
    read_only: bool = False
    namespace: str = ""
    results: bool = False


@dataclass(frozen=True)
class ModelSettings:
    """The model flags of the command line. None leaves a choice to the model and the installed build."""

    path: Path | None = None
    hf_repo: str | None = None
    context_tokens: int | None = None
    gpu_layers: int | None = None
    threads: int | None = None
    flash_attention: bool | None = None
    key_type: str = "f16"
    value_type: str = "f16"
    adapters: dict[str, float] = field(default_factory=dict)
    projector: Path | None = None
    full_window: bool = False
