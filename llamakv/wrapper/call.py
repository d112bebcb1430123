"""One call on a wrapped `Llama`."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from llamakv.drafting.drafter import Drafter
from llamakv.errors import LlamaKVError
from llamakv.llama.adapters import Adapter
from llamakv.llama.handle import SamplingState
from llamakv.llama.prompts import Prompt
from llamakv.prefix.cache import OpenPrefix
from llamakv.prefix.recording import WriteOrigin
from llamakv.prefix.stats import CallStats, Counters
from llamakv.prefix.tokens import Tokens, common_length, edge_after
from llamakv.settings import PromptSource
from llamakv.wrapper.last_call import StreamOrigin


@dataclass
class Suspension:
    """What a stream needs to go on after another call has used the context."""

    tokens: Tokens
    sampling: SamplingState
    adapters: list[Adapter]
    can_be_rebuilt: bool
    may_save: bool


@dataclass(eq=False)
class LlamaCall:
    private: bool = False
    media_prompt: Prompt | None = None
    """Token ids cannot describe media, so such a prompt is given in advance."""
    handler_tokens: Tokens | None = None
    """The context that a chat handler decoded for this call by itself. The cache cannot rebuild it."""
    continues: bool = False
    """The tokens go after whatever the context holds."""
    needs_prompt_logits: bool = False
    is_repeatable: bool = False
    """It has a seed, so it must give the same text on a hit as on a miss."""
    is_warming: bool = False
    is_pinning: bool = False
    should_stop: Callable[[], bool] | None = None
    max_tokens: int = sys.maxsize
    origin: StreamOrigin | None = None
    branches: tuple[int, ...] = ()
    """Positions at which later prompts will leave this one."""
    source: PromptSource | None = None
    """None means that of the model's settings."""

    writer: WriteOrigin = field(init=False)
    """It is set when the call takes its first step."""
    stats: CallStats = field(default_factory=CallStats)
    decoded_tokens: int = 0
    accepted_length: int = 0
    """What the context holds before the latest sampled token. A rejected draft is cut back to here."""
    started_at: float = 0.0
    has_begun: bool = False
    is_edited: bool = False
    """Its context was changed under it, so its reply does not follow from its arguments."""
    is_open: bool = True
    is_counted: bool = False
    may_save: bool = False
    prefix: OpenPrefix | None = None
    suspension: Suspension | None = None
    drafter: Drafter | None = None

    def prompt_for(self, tokens: Tokens) -> Prompt:
        """`tokens` with this call's media in place of their placeholders. A subclass may have changed the rest."""
        given = self.media_prompt
        if given is None or not given.media:
            return Prompt(tokens)
        end = edge_after(given.tokens, max(given.media) + 1)
        if common_length(given.tokens.clip(0), tokens.clip(0)) < end:
            raise LlamaKVError("the tokens before an image were changed after the chat handler placed it")
        return Prompt(np.concatenate([given.tokens[:end], tokens[end:]]), given.media)

    def elapsed(self) -> float:
        return time.perf_counter() - self.started_at

    def report(self) -> CallStats:
        return replace(self.stats)

    def counters(self) -> Counters:
        return Counters.of_call(self.stats, self.decoded_tokens, is_warming=self.is_warming)
