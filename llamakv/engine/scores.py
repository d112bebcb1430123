"""The log probabilities of a prompt's own tokens, which `echo` with `logprobs` asks for.

KV has no logits, so a request that scores its prompt can skip only the tokens whose scores it has already. A token's
score depends only on the tokens up to it, as its KV does. So scores go through the prefix cache too, under an identity
of their own, and are matched, evicted and forgotten like any prefix.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace

import numpy as np

from llamakv.cache.prefix.cache import CachePolicy, OpenPrefix, PrefixCache
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.tokens import Tokens, common_length
from llamakv.cache.store.entry import Payload
from llamakv.llamacpp.handle import Logits
from llamakv.output.detokenizer import likeliest_tokens, log_softmax
from llamakv.request import TokenLogprob

# Requests that ask for up to this many alternatives share their scores. OpenAI allows no more.
_LEAST_ALTERNATIVES = 5
_NO_CHECKPOINTS = "scores rewind, and so have no checkpoints"


class PromptScores:
    """The scores of a prompt's first tokens. To the cache, it is a `SequenceMemory` with a row for each token."""

    family = MemoryFamily("dense")
    shares_cells = False

    def __init__(self, tokens: Tokens, alternatives: int, vocabulary_size: int) -> None:
        self._tokens = tokens
        self._wanted = max(0, alternatives)
        self._width = width = min(max(alternatives, _LEAST_ALTERNATIVES), vocabulary_size)
        row = [("logprob", "<f4"), ("tokens", "<i4", (width,)), ("logprobs", "<f4", (width,))]
        self._rows = np.zeros(len(tokens), row)
        self._length = 0

    @property
    def known(self) -> int:
        """How many tokens have their score. The first needs none, since nothing predicts it."""
        return max(1, self._length)

    def add(self, logits: Logits) -> None:
        """Score the next token, given the logits after the one before it."""
        position, logprobs = self.known, log_softmax(logits)
        best = likeliest_tokens(logprobs, self._width)
        self._rows[position] = logprobs[self._tokens[position]], best, logprobs[best]
        self._length = position + 1

    def logprobs(self, piece: Callable[[int], bytes]) -> Iterator[TokenLogprob]:
        """Yield each token's score, once all are known. `piece` gives a token's bytes."""
        yield TokenLogprob(piece(int(self._tokens[0])), None)
        rows = self._rows[1:]
        best, scores = (rows[name][:, : self._wanted].tolist() for name in ("tokens", "logprobs"))
        for index, (token, logprob) in enumerate(zip(self._tokens[1:].tolist(), rows["logprob"].tolist(), strict=True)):
            yield TokenLogprob(piece(token), logprob, tuple(zip(map(piece, best[index]), scores[index], strict=True)))

    def can_copy(self, other: "PromptScores") -> bool:
        return other._width == self._width

    def copy_from(self, other: "PromptScores", limit: int) -> None:
        """Take another request's scores of the tokens that both prompts begin with, up to `limit` tokens."""
        end = min(common_length(self._tokens, other._tokens), other._length, limit)
        if end > self._length and self.can_copy(other):
            self._rows[self._length : end] = other._rows[self._length : end]
            self._length = end

    def restore(self, cache: PrefixCache, policy: CachePolicy) -> None:
        """Load what the cache has of the scores, up to the policy's `reuse_limit`. This leaves no trace there."""
        self._open(cache, replace(policy, is_private=True))

    def save(self, cache: PrefixCache, policy: CachePolicy) -> None:
        """Store the scores that are known, up to the policy's `reuse_limit`."""
        part = copy(self)
        part._length = length = min(self._length, policy.reuse_limit)
        part._tokens = self._tokens[:length]
        if length:
            part._open(cache, policy).save_all(part._tokens)

    def _open(self, cache: PrefixCache, policy: CachePolicy) -> OpenPrefix:
        def identity(wait: bool) -> Identity | None:
            of_kv = policy.identity(wait)
            return of_kv.for_scores(self._width) if of_kv else None

        return cache.open(self, self._tokens[: self._length], self._tokens, replace(policy, identity=identity))

    # `SequenceMemory`

    def length(self) -> int:
        return self._length

    def clear(self) -> None:
        self._length = 0

    def can_rewind(self, position: int) -> bool:
        return True

    def cut(self, position: int) -> None:
        self._length = position

    def import_range(self, payload: Payload, start: int, end: int) -> bool:
        rows = np.frombuffer(payload, self._rows.dtype)
        if len(rows) < end - start:
            return False
        self._rows[start:end] = rows[: end - start]
        self._length = end
        return True

    def can_export(self, start: int, end: int) -> bool:
        return True

    def exporting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def drop_window(self) -> None:
        raise NotImplementedError("scores have no sliding window")

    def import_checkpoint(self, payload: Payload) -> bool:
        raise NotImplementedError(_NO_CHECKPOINTS)

    def export_checkpoint(self) -> Payload:
        raise NotImplementedError(_NO_CHECKPOINTS)

    def checkpoint_bytes(self) -> int:
        raise NotImplementedError(_NO_CHECKPOINTS)

    def export_range(self, start: int, end: int) -> Payload:
        return self._rows[start:end].tobytes()
