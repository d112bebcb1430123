"""What followed the end of a text where it occurred before, and how often such guesses come true.

The latest prompts and replies of one identity, as tokens to take guesses from.

The store keeps no second copy of that text. It keeps a list of the latest segments, whose headers hold their tokens,
so that whatever is removed from the cache is gone from the history too.

What a step costs for each number of rows, as measured on the steps that are taken anyway.

Drafts for one reply, and how long they should be.
"""

import statistics
import threading
from bisect import bisect_right
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Segment
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens
from llamakv.cache.store.entry import Entry, Record, is_key, make_key
from llamakv.cache.store.store import Store

PackedTokens = npt.NDArray[np.signedinteger[Any]]
"""Tokens. A negative number is a gap, which no guess crosses."""

LONGEST_MATCH = 32
_MOST_SEARCHED, _MOST_COMPARED, _MOST_VOTERS = 4096, 48, 16
_LENGTH_STEPS = (2, 3, 4, 6, 9, 14, 22, LONGEST_MATCH)
_SHARE_STEPS = (0.5, 0.75, 0.95)
# A kind of guess starts from its prior as if that had been tried this often, and forgets over this many tries.
_PRIOR_TRIES, _REMEMBERED_TRIES = 6, 200

Kind = tuple[int, int, bool, bool]
"""Steps of the match's length and of the vote's share; whether several agree; whether the request's own text does."""


class NgramMatch(NamedTuple):
    length: int
    is_own: bool
    end: int
    following: list[int]


class Guess(NamedTuple):
    token: int
    kind: Kind


def matches_in(text: PackedTokens, suffix: PackedTokens, most_tokens: int, *, is_own: bool) -> list[NgramMatch]:
    """A scan costs about a tenth of a millisecond for 250,000 tokens, so there is no index to build or to keep."""
    ends = (text[:-1] == int(suffix[-1])).nonzero()[0]
    for depth in range(1, len(suffix)):
        if len(ends) <= _MOST_COMPARED or not len(longer := ends[text[ends - depth] == suffix[-1 - depth]]):
            break
        ends = longer[-_MOST_SEARCHED:]
    if not len(ends := ends[-_MOST_COMPARED:]):
        return []
    agrees = text.take(ends[:, None] - np.arange(len(suffix)), mode="clip") == suffix[::-1]
    lengths = np.logical_and.accumulate(agrees, axis=1).sum(axis=1)
    best = sorted(zip(lengths.tolist(), ends.tolist(), strict=True))[-_MOST_VOTERS:]
    return [NgramMatch(length, is_own, end, text[end + 1 : end + 1 + most_tokens].tolist()) for length, end in best]


def guesses(matches: Sequence[NgramMatch]) -> Iterator[Guess]:
    """The matches vote on each token, the longer with more weight. Those that lose drop out."""
    voters, step = sorted(matches, reverse=True)[:_MOST_VOTERS], 0
    while voters := [each for each in voters if step < len(each.following) and each.following[step] >= 0]:
        votes: dict[int, float] = defaultdict(float)
        for each in voters:
            votes[each.following[step]] += (each.length + step) ** 2
        token = max(votes, key=votes.__getitem__)
        voters = [each for each in voters if each.following[step] == token]
        length = bisect_right(_LENGTH_STEPS, voters[0].length + step)
        share = bisect_right(_SHARE_STEPS, votes[token] / sum(votes.values()))
        yield Guess(token, (length, share, len(voters) > 2, any(each.is_own for each in voters)))
        step += 1


class Odds:
    """Every sampled token tests the guess for it, drafted or not, so this learns while drafts do not pay."""

    def __init__(self, known: "Odds | None" = None) -> None:
        self._records: dict[Kind, tuple[float, int]] = dict(known._records) if known else {}

    def chance(self, kind: Kind) -> float:
        return self._record(kind)[0]

    def learn(self, kind: Kind, *, came_true: bool) -> None:
        chance, tries = self._record(kind)
        self._records[kind] = chance + (came_true - chance) / (tries + 1), min(tries + 1, _REMEMBERED_TRIES)

    def _record(self, kind: Kind) -> tuple[float, int]:
        if kind not in self._records:
            length, share = (1, *_LENGTH_STEPS)[kind[0]], (0.35, 0.6, 0.85, 1)[kind[1]]
            self._records[kind] = share * length / (length + (1 if kind[2] else 2)), _PRIOR_TRIES
        return self._records[kind]


MOST_TOKENS = 2**18
# Each costs the reading of a header before a process's first reply.
MOST_SEGMENTS = 512
_TOKEN = np.dtype("<i4")
_GAP = np.array([-1], _TOKEN)


class DraftHistory:
    def __init__(self, store: Store, identity: Identity) -> None:
        self.store = store
        self.removals_seen = store.removals_seen
        self.odds = Odds()
        """What one namespace's text teaches must not show in another's drafts."""
        self._identity = identity
        self._key = make_key(kinds.RECENT, identity.key.encode())
        self._lock = threading.Lock()
        self.text = self._stored_text()

    def add(self, tokens: PackedTokens, segment_keys: Sequence[str]) -> None:
        """Adds tokens for this process, and lists the segments that hold them for later ones."""
        with self._lock:
            self.text = np.concatenate([self.text, tokens.clip(-1).astype(_TOKEN), _GAP])[-MOST_TOKENS:]
            if segment_keys:
                keys = list(dict.fromkeys([*self._listed_keys(), *segment_keys]))[-MOST_SEGMENTS:]
                record = Record(self._key, self._identity.key, self._identity.key)
                self.store.put(Entry(record, " ".join(keys).encode(), replace=True))

    def _listed_keys(self) -> list[str]:
        if self.store.writes_disk:  # Another process may have added to the list.
            self.store.remove_from_ram([self._key])
        return [key for key in bytes(self.store.get(self._key) or b"").decode("latin-1").split() if is_key(key)]

    def _stored_text(self) -> PackedTokens:
        runs, previous_key, previous_end = [_GAP], "", 0
        for key in self._listed_keys():
            found = self.store.first(key)
            if found and (segment := Segment.unpack(found.record.note)):
                if (found.record.parent, segment.start) != (previous_key, previous_end):
                    runs.append(_GAP)
                runs.append(segment.tokens.clip(-1).astype(_TOKEN))
                previous_key, previous_end = key, segment.end
        return np.concatenate([*runs, _GAP])


# Kernels work on four rows at a time, so most sizes between these cost as much as the next.
STEP_ROWS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SAMPLES, _TRUSTED_FROM = 7, 2
# How much of a step's surprise is put down to the machine or the context's length, and not to its size.
_DRIFT = 0.3
# A draft must promise this much more, since its chances and its cost are both estimates.
_MARGIN = 1.03
# What a further row adds, as a share of a step without drafts.
_USUAL_ROW_COST, _LEAST_ROW_COST, _HOPE = 0.35, 0.01, 0.85


class StepCosts:
    """For steps that have one number of replies."""

    def __init__(self, replies: int, *, is_measured: bool = True) -> None:
        """Costs that are not measured stay at their first estimates, and so choose alike in every run."""
        self._replies = replies
        self._is_measured = is_measured
        self._unit_seconds = 1.0
        self._samples: dict[int, deque[float]] = {}
        self._costs = self._estimates()

    @property
    def plain_seconds(self) -> float:
        """Of a step without drafts."""
        return self._costs[self._replies] * self._unit_seconds

    def record(self, rows: int, seconds: float) -> None:
        if rows not in self._costs:
            return
        samples = self._samples.setdefault(rows, deque(maxlen=_SAMPLES))
        if len(samples) > _TRUSTED_FROM:
            surprise = seconds / (self._costs[rows] * self._unit_seconds)
            self._unit_seconds *= min(max(surprise, 0.5), 2) ** _DRIFT
        samples.append(max(seconds, 1e-6) / self._unit_seconds)
        self._costs = self._estimates()

    def best_count(self, chances: Sequence[float]) -> int:
        """How many draft tokens give the most tokens a second. `chances` are those of each being kept, falling."""
        replies = self._replies
        if self._is_measured and len(self._samples.get(replies, ())) < _TRUSTED_FROM:
            return 0
        rates = {0: _MARGIN * replies / self._costs[replies]}
        for rows, cost in self._costs.items():
            if 0 < (count := rows - replies) <= len(chances):
                rates[count] = (replies + sum(chances[:count])) / cost
        return max(rates, key=rates.__getitem__)

    def _estimates(self) -> dict[int, float]:
        """A size that has hardly been tried gets a hopeful cost, so that it is tried where it could pay."""
        replies = self._replies
        known = {
            rows: statistics.median_low(each) for rows, each in self._samples.items() if len(each) >= _TRUSTED_FROM
        }
        plain = known.pop(replies, 1.0)
        row_costs = [(cost - plain) / (rows - replies) for rows, cost in known.items()]
        hope = max(_HOPE * min(row_costs, default=_USUAL_ROW_COST * plain), _LEAST_ROW_COST * plain)
        sizes = (replies, *(rows for rows in STEP_ROWS if rows > replies))
        return {rows: max(plain, known.get(rows, plain + hope * (rows - replies))) for rows in sizes}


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
