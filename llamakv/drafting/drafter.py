"""Drafts for one reply, and how long they should be."""

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import islice

import numpy as np

from llamakv.drafting.costs import STEP_ROWS, StepCosts
from llamakv.drafting.guessing import LONGEST_MATCH, Guess, Odds, PackedTokens, guesses, matches_in
from llamakv.drafting.history import DraftHistory
from llamakv.prefix.identity import Identity
from llamakv.prefix.stats import CallStats
from llamakv.prefix.tokens import NO_TOKENS, Tokens
from llamakv.store.store import Store

MOST_ROWS = STEP_ROWS[-1]
# With more replies than this, a step has rows enough.
_MOST_REPLIES = 8
_LEAST_CHANCE = 0.05
_MOST_HISTORIES = 16


class DraftHistories:
    """Those of the namespaces that were used last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: OrderedDict[str, DraftHistory] = OrderedDict()

    def of(self, store: Store, identity: Identity) -> DraftHistory:
        with self._lock:
            history = self._open.pop(identity.key, None)
            if history is None or history.store is not store or history.removals_seen != store.removals_seen:
                history = DraftHistory(store, identity)
            self._open[identity.key] = history
            if len(self._open) > _MOST_HISTORIES:
                self._open.popitem(last=False)
            return history


class Drafter:
    """The real sampler chooses every token. A draft only decides which tokens are decoded in case it chooses them."""

    def __init__(
        self,
        stats: CallStats,
        history: DraftHistory | None,
        vocabulary_size: int,
        *,
        is_private: bool,
        is_repeatable: bool = False,
    ) -> None:
        """A repeatable reply adds to the history, but takes no guesses from it: the next run would find another."""
        self.stats = stats
        self.is_repeatable = is_repeatable
        self._history = history
        self._source = source = None if is_repeatable else history
        self._vocabulary_size = vocabulary_size
        self._odds = source.odds if source and not is_private else Odds(source.odds if source else None)
        self._prediction: PackedTokens = NO_TOKENS
        self._untested: deque[Guess] = deque()

    def expect(self, prompt: Tokens, prediction: Sequence[int]) -> None:
        """The prompt's end goes first, so that the prediction matches from the reply's first token."""
        self._prediction = np.concatenate([prompt[-LONGEST_MATCH:], prediction]) if len(prediction) else NO_TOKENS

    def propose(self, tokens: Tokens, most: int) -> list[float]:
        """For each of the next tokens that it can guess, the chance that all up to there come true."""
        suffix, most = tokens[-LONGEST_MATCH:].clip(-1), max(0, min(most, MOST_ROWS - 1))
        sources = [(tokens, True), (self._prediction, True)]
        if self._source:
            sources.append((self._source.text, False))
        found = (matches_in(text, suffix, most, is_own=is_own) for text, is_own in sources if len(text) >= len(suffix))
        chances, chance = [], 1.0
        self._untested.clear()
        for guess in guesses([match for matches in found for match in matches]):
            if guess.token >= self._vocabulary_size or chance < _LEAST_CHANCE:
                break
            self._untested.append(guess)
            chances.append(chance := chance * self._odds.chance(guess.kind))
        return chances

    def draft(self, count: int) -> list[int]:
        """The start of what it last proposed."""
        return [guess.token for guess in islice(self._untested, count)]

    def learn(self, sampled: int) -> None:
        if self._untested:
            guess = self._untested.popleft()
            self._odds.learn(guess.kind, came_true=guess.token == sampled)
            if guess.token != sampled:
                self._untested.clear()

    def count_draft(self, length: int, extra_seconds: float) -> None:
        """Its tokens count as rejected until they are accepted."""
        self.stats.rejected_draft_tokens += length
        self.stats.draft_seconds_saved -= extra_seconds

    def count_accepted(self, saved_seconds: float) -> None:
        self.stats.accepted_draft_tokens += 1
        self.stats.rejected_draft_tokens -= 1
        self.stats.draft_seconds_saved += saved_seconds

    def remember(self, tokens: Tokens, segment_keys: Sequence[str]) -> None:
        """Add what is new of a prompt and its reply to the history, with enough before it to be matched."""
        if self._history:
            self._history.add(tokens[max(0, self.stats.cached_tokens - LONGEST_MATCH) :], segment_keys)


class DraftPolicy:
    """For one context. It shares a step's rows among the replies, by expected tokens over measured cost."""

    def __init__(self, *, needs_equal_drafts: bool = False) -> None:
        self._needs_equal_drafts = needs_equal_drafts
        self._costs = {replies: StepCosts(replies) for replies in range(1, _MOST_REPLIES + 1)}

    def choose(self, replies: Sequence[tuple[Drafter, Tokens, int]], most_rows: int, in_step: int) -> list[list[int]]:
        """A draft for each reply, given its tokens so far and the most that may follow. The step has `in_step`."""
        counts = [0] * len(replies)
        if costs := self._costs.get(in_step):
            if any(drafter.is_repeatable for drafter, _, _ in replies):
                costs = StepCosts(in_step, is_measured=False)
            ranked = self._ranked([drafter.propose(tokens, most) for drafter, tokens, most in replies])
            chances = [chance for chance, _ in ranked[: max(0, most_rows - in_step)]]
            for _, index in ranked[: costs.best_count(chances)]:
                counts[index] += 1
        if self._needs_equal_drafts:
            counts = [min(counts) if len(replies) == in_step else 0 for _ in counts]
        return [drafter.draft(count) for (drafter, _, _), count in zip(replies, counts, strict=True)]

    def _ranked(self, proposals: list[list[float]]) -> list[tuple[float, int]]:
        """Each guess's chance and its reply's index, in the order in which they get rows."""
        if self._needs_equal_drafts:
            return [(chance, index) for level in zip(*proposals, strict=False) for index, chance in enumerate(level)]
        return sorted(((chance, index) for index, each in enumerate(proposals) for chance in each), reverse=True)

    def record(self, replies: int, rows: int, seconds: float) -> float:
        """Note a step's time, and return what it would have been without drafts."""
        if (costs := self._costs.get(replies)) is None:
            return seconds
        plain_seconds = costs.plain_seconds if rows > replies else seconds
        costs.record(rows, seconds)
        return plain_seconds
