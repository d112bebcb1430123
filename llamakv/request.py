"""The one request type, and the events that answer it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import as_tokens, common_length
from llamakv.llamacpp.adapters import Adapter
from llamakv.llamacpp.handle import Logits
from llamakv.llamacpp.prompts import Prompt
from llamakv.llamacpp.sampling import Sampling, TokenIds
from llamakv.settings import PromptSource, Storing

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True, eq=False)
class Labels:
    """The only answers that a reply may have."""

    names: tuple[str, ...]
    spellings: dict[tuple[int, ...], str]
    """The tokens of each way to write a label, with that label."""
    closers: npt.NDArray[np.intp]
    """The tokens that may follow a complete label."""
    opener: tuple[int, ...] = ()
    """Tokens to put between the reasoning and the label."""
    probes: tuple[Prompt, ...] = ()
    """Prompts that hold nothing of the row, and whose mean answer is the model's bias among the labels."""

    @property
    def longest(self) -> int:
        return len(self.opener) + max(map(len, self.spellings))

    @property
    def decoded_tokens(self) -> int:
        """How many tokens scoring decodes. Spellings share those that they begin with."""
        ordered = [as_tokens(spelling) for spelling in sorted(self.spellings)]
        return len(self.opener) + sum(map(len, ordered)) - sum(common_length(*pair) for pair in pairwise(ordered))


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
    reading: "Reading | None" = None
    """Without one, the reply is plain text."""
    new_check: "Callable[[], Check] | None" = None
    """Makes what validates the reply, if the request has schemas for it."""
    logprobs: int | None = None
    """How many alternatives to give for each token. None: no log probabilities at all."""
    scores_prompt: bool = False
    labels: Labels | None = None
    """They are scored, not sampled. With them, the sampling's grammar is that of the reasoning alone."""
    prediction: tuple[int, ...] = ()
    """What the client expects the reply to be like."""
    source: PromptSource | None = None
    """None means that of the model's settings."""
    is_seeded: bool = False
    is_private: bool = False
    is_pinning: bool = False
    """The prompt is to be pinned, so it goes to disk at once, in entries that hold no other prompt's tokens."""
    storing: Storing = "all"
    branches: tuple[int, ...] = ()
    """Positions at which requests still to come will leave this prompt."""
    shared_tokens: int = 0
    """How much of the prompt is stored under "shared"."""
    is_repeatable: bool = False
    """It must give the same text when it is run again, so no clock and no earlier request may shape its steps."""
    staging: "Staging | None" = None


class Staging(NamedTuple):
    """Makes a miss compute the same logits as the hit that follows it.

    Rounding depends on how a prompt is split into batches, and on where its cells lie. So the requests of a group
    first see that a prefix of each is stored. Then they all start from the store, in an empty context, as on a hit.
    """

    group: object
    """Any object that the requests which start together have in common."""
    tokens: int
    """The length of this request's prefix."""


class TokenLogprob(NamedTuple):
    piece: bytes
    logprob: float | None
    """None for a prompt's first token."""
    alternatives: tuple[tuple[bytes, float], ...] = ()


class Started(NamedTuple):
    stats: CallStats
    """It says what was reused, and is filled in further as the request runs."""
    diverged_at: int | None = None
    """Where the prompt left a stored one, if that cost much."""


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


class Reasoning(NamedTuple):
    text: str


class ToolCall(NamedTuple):
    """The first event of a call has its name, and the others have parts of its arguments' JSON."""

    number: int
    arguments: str
    name: str | None = None
    id: str | None = None
    """Only if the model wrote one."""
    logprobs: tuple[TokenLogprob, ...] = ()


class Scores(NamedTuple):
    probabilities: dict[str, float]
    """Of each label. They add up to 1."""
    confidence: float
    """The best label's probability, times the probability that the model would write any label at all."""


class Done(NamedTuple):
    finish_reason: FinishReason
    stats: CallStats
    stop_string: str | None = None
    reasoning_tokens: int = 0


class Failed(NamedTuple):
    error: Exception


Output = Text | Reasoning | ToolCall
Event = Started | Progress | PromptLogprobs | Output | Scores | Done | Failed
"""A request's events end with exactly one `Done` or `Failed`."""


class GrowingReply(Protocol):
    finish_reason: FinishReason | None
    stop_string: str | None

    @property
    def token_count(self) -> int: ...

    def add(self, piece: bytes, logprob: TokenLogprob | None = None) -> Sequence[Output]: ...

    def end(self, reason: FinishReason) -> Sequence[Output]: ...


class Check(Protocol):
    """Validates one reply. Both methods raise `LlamaKVError` if it breaks a schema."""

    def take(self, event: "Event") -> None: ...

    def finish(self, *, is_cut_off: bool, stop_string: str | None = None) -> None: ...


class Reading(Protocol):
    @property
    def markers(self) -> frozenset[int]:
        """The control tokens whose text the reply must be given."""

    @property
    def key(self) -> object:
        """Plain data that differs wherever the same tokens would be read differently."""

    def new_reply(self, stop: Iterable[str], max_tokens: int) -> GrowingReply: ...
