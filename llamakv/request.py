"""The one request type, and the events that answer it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llamakv.llama.adapters import Adapter
from llamakv.llama.handle import Logits
from llamakv.llama.prompts import Prompt
from llamakv.llama.sampling import Sampling, TokenIds
from llamakv.prefix.stats import CallStats
from llamakv.settings import Storing

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt and one reply. It has been checked against its model, and the engine trusts it."""

    prompt: Prompt
    max_tokens: int
    """It fits in the context. 0 only computes the prompt."""
    adapters: list[Adapter]
    namespace: str
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    stopping_criteria: tuple[Callable[[TokenIds, Logits], bool], ...] = ()
    logprobs: int | None = None
    """How many alternatives to give for each token. None: no log probabilities at all."""
    scores_prompt: bool = False
    is_seeded: bool = False
    is_private: bool = False
    storing: Storing = "all"
    branches: tuple[int, ...] = ()
    """Positions at which requests still to come will leave this prompt."""
    shared_tokens: int = 0
    """How much of the prompt is stored under "shared"."""


class TokenLogprob(NamedTuple):
    piece: bytes
    logprob: float | None
    """None for a prompt's first token."""
    alternatives: tuple[tuple[bytes, float], ...] = ()


class Progress(NamedTuple):
    """Of the prompt tokens that must be decoded."""

    done: int
    total: int


class PromptLogprobs(NamedTuple):
    logprobs: tuple[TokenLogprob, ...]


class Text(NamedTuple):
    """Whole characters that no stop string can take back."""

    text: str
    logprobs: tuple[TokenLogprob, ...] = ()


class Done(NamedTuple):
    finish_reason: FinishReason
    stats: CallStats


class Failed(NamedTuple):
    error: Exception


Event = Progress | PromptLogprobs | Text | Done | Failed
"""A request's events end with exactly one `Done` or `Failed`."""
