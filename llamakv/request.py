"""`Request`, which is all that the engine takes, and the events with which it answers one.

Every route ends here: the server's protocols, `Engine`, `batch` and chat all turn their input into requests. A request
gives any `Progress` of a fetch from a remote, `Started`, any `Progress` of its prefill, the parts of its reply, and
last exactly one `Done` or `Failed`. One that ends while it is still waiting gives no `Started`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, as_tokens, common_length
from llamakv.llamacpp.adapters import Adapter
from llamakv.llamacpp.handle import Logits
from llamakv.llamacpp.prompts import Prompt
from llamakv.llamacpp.sampling import Sampling, Steering, TokenIds
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.settings import PromptSource, Storing

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True, eq=False)
class Labels:
    """The only answers that a reply may have. The engine scores each of them, in place of sampling."""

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
        """The most tokens that scoring adds after the prompt."""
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
    """The most tokens of reply, which fit in the context. With 0, the prompt is only prefilled and stored."""
    adapters: list[Adapter]
    namespace: str
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    stopping_criteria: tuple[Callable[[TokenIds, Logits], bool], ...] = ()
    reading: "Reading | None" = None
    """How the reply is parsed. None means that it is plain text."""
    has_tools: bool = False
    new_check: "Callable[[], Check] | None" = None
    """Makes what validates the reply, if the request has schemas for it."""
    logprobs: int | None = None
    """How many alternatives to give for each token. None means no log probabilities at all."""
    scores_prompt: bool = False
    labels: Labels | None = None
    """The answers to choose among. With these, `sampling.grammar` constrains only the reasoning before the label."""
    scores_every_label: bool = False
    """Whether even the labels that are too improbable to matter are scored in full, and none is estimated."""
    prediction: tuple[int, ...] = ()
    """The tokens that the client expects in the reply, from which speculative decoding takes drafts."""
    source: PromptSource | None = None
    """Where the prompt came from. None means the source in the model's settings."""
    has_own_seed: bool = False
    """Whether the client gave a seed, which lets the result cache answer it."""
    is_private: bool = False
    is_pinning: bool = False
    """Whether the prompt is to be pinned. It then goes to disk at once, in entries of its own."""
    storing: Storing = "all"
    branches: tuple[int, ...] = ()
    """The positions at which prompts still to come will leave this one, so that its state is kept there."""
    shared_tokens: int = 0
    """How much of the prompt is stored if `storing` is "shared"."""
    is_repeatable: bool = False
    """Whether a second run must give the same text, so that no clock and no earlier request may shape its batches."""
    staging: "Staging | None" = None
    idle: "IdleWork | None" = None

    @property
    def tokens_to_stage(self) -> int:
        """How many tokens it takes from the store if it is staged. This must not depend on what the cache holds."""
        return len(self.prompt.tokens) - 1 if self.storing == "all" else self.shared_tokens


class Staging(NamedTuple):
    """Makes a seeded request compute the same logits on a miss as on the hit that follows it.

    Rounding depends on how a prompt is split into batches, and on where its cells lie. So the requests of a group
    first see that a prefix of each is stored. Then they all start from the store, in an empty context, as on a hit.
    """

    group: object
    """Any object that the requests which start together have in common."""
    tokens: int
    """The length of this request's prefix."""


class IdleWork(NamedTuple):
    """Marks a prefill that nobody waits for. It runs only while no other request is open.

    It ends as "cancelled" as soon as another request comes. It ends as "stop", with nothing done, if it is outdated or
    would have to push another conversation out of the context.
    """

    follows: Tokens = NO_TOKENS
    """The prompt of the turn before. Only a slot that begins with this, or an empty one, may be taken."""
    removals_seen: int | None = None
    """The store's `removals_seen` when the text came. After a later removal, it must not be stored again."""


class TokenLogprob(NamedTuple):
    """A token's text and log probability, and those of the likeliest alternatives."""

    piece: bytes
    logprob: float | None
    """This is None for a prompt's first token, which nothing predicts."""
    alternatives: tuple[tuple[bytes, float], ...] = ()


class Started(NamedTuple):
    """The request has left the queue, and what the cache has of it has been restored."""

    stats: CallStats
    """What was reused. The same object is filled in further as the request runs."""
    diverged_at: int | None = None
    """Where the prompt left a stored one, if that cost much."""


class Progress(NamedTuple):
    """How far the prefill has come, in prompt tokens that were not cached."""

    done: int
    total: int
    is_fetching: bool = False
    """Whether these are the tokens of a fetch from a remote instead. Such events come before `Started`."""


class PromptLogprobs(NamedTuple):
    """The log probability of each prompt token, for a request with `scores_prompt`."""

    logprobs: tuple[TokenLogprob, ...]


class Text(NamedTuple):
    """A part of the answer: whole characters that no stop string can take back."""

    text: str
    logprobs: tuple[TokenLogprob, ...] = ()


class Reasoning(NamedTuple):
    """A part of what a thinking model writes before its answer."""

    text: str


class ToolCall(NamedTuple):
    """A part of a tool call. The first part has the tool's name, and the others have pieces of its arguments' JSON."""

    number: int
    arguments: str
    name: str | None = None
    id: str | None = None
    """The call's id, if the model wrote one."""
    logprobs: tuple[TokenLogprob, ...] = ()


class Scores(NamedTuple):
    """The outcome of scoring labels."""

    probabilities: dict[str, float]
    """The probability of each label. They add up to 1."""
    confidence: float
    """The best label's probability, times the probability that the model would write any label at all."""


class Done(NamedTuple):
    """The request has ended, because its reply is complete or it was cancelled."""

    finish_reason: FinishReason
    stats: CallStats
    stop_string: str | None = None
    reasoning_tokens: int = 0


class Failed(NamedTuple):
    """The request has ended with an error."""

    error: Exception


Output = Text | Reasoning | ToolCall
"""A part of what the model wrote."""
Event = Started | Progress | PromptLogprobs | Output | Scores | Done | Failed


class GrowingReply(Protocol):
    """Turns one reply's tokens into events as they are sampled, and notices when the reply must end."""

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
    """Says how a chat's reply is parsed into reasoning, an answer and tool calls."""

    @property
    def markers(self) -> frozenset[int]:
        """The control tokens whose text the parser must see. The text of all others is left out."""

    @property
    def key(self) -> object:
        """Plain data for the result cache, which differs wherever the same tokens would be parsed differently."""

    def new_reply(
        self, stop: Iterable[str], max_tokens: int, vocabulary: Vocabulary
    ) -> tuple[GrowingReply, Steering | None]: ...
