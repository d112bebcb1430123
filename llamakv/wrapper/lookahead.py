"""Drafts under the stock `generate`, which sees one token at a time and never learns that more were decoded."""

import time
from collections import deque
from collections.abc import Callable

import numpy as np

from llamakv.drafting.drafter import Drafter, DraftPolicy
from llamakv.llama.batch import TokenSpan
from llamakv.llama.handle import Logits
from llamakv.llama.model import Model
from llamakv.prefix.tokens import as_tokens
from llamakv.wrapper.live import LiveContext


class Lookahead:
    def __init__(self, model: Model, live: LiveContext) -> None:
        self._model = model
        self._live = live
        self._policy = DraftPolicy()
        self._logits: deque[Logits] = deque()
        """Those after each of the context's unchecked tokens."""
        self._plain_seconds = 0.0

    def append(self, drafter: Drafter, token: int, most_tokens: int, decode_plainly: Callable[[], None]) -> None:
        """Make the context end in `token`, with its logits. At most `most_tokens` will be decoded after it."""
        live, llm = self._live, self._model.llm
        drafter.learn(token)
        if live.unchecked and live.unchecked[0] == token:
            drafter.count_accepted(self._plain_seconds)
            live.guarded(lambda: live.accept(live.unchecked.popleft(), self._logits.popleft()))
            return
        live.drop_unchecked()
        tokens, batch = np.append(live.tokens, token), self._model.own_batch
        (draft,) = self._policy.choose([(drafter, tokens, min(most_tokens, llm.n_ctx() - len(tokens)))], batch.size, 1)
        started = time.perf_counter()
        if draft:
            live.guarded(lambda: self._decode(token, draft))
        else:
            decode_plainly()
        seconds = time.perf_counter() - started
        self._plain_seconds = self._policy.record(1, 1 + len(draft), seconds)
        if draft:
            drafter.count_draft(len(draft), seconds - self._plain_seconds)

    def _decode(self, token: int, draft: list[int]) -> None:
        """Until this ends, the context has cells and logits of which the `Llama` knows nothing."""
        live, batch, tokens = self._live, self._model.own_batch, as_tokens([token, *draft])
        if not batch.decode([TokenSpan(0, len(live.tokens), tokens, len(tokens), live.tokens)]):
            raise RuntimeError(f"llama_decode found no room for {len(tokens)} tokens")
        self._logits = deque(batch.logits(output).copy() for output in range(len(tokens)))
        live.unchecked = deque(draft)
        live.accept(token, self._logits.popleft())
