"""Speculative decoding with n-gram drafts (prompt lookup), which needs no draft model.

A reply often repeats text from its prompt or from earlier replies. A `Drafter` finds where the reply's last tokens
occurred before, and proposes what followed them. The next step decodes that draft as extra rows of its batch, and the
real sampler keeps those of its tokens that it would have chosen anyway.

- `DraftHistory` holds the earlier text of one identity, and `AcceptanceRates` how often each kind of guess came true.
- `StepCosts` measures what a step costs for each number of rows.
- `DraftPolicy` weighs the two, and so decides how long each reply's draft is. It may well be empty.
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
"""Tokens of any integer width. A negative number is a gap, which no guess crosses."""

LONGEST_MATCH = 32
# Occurrences are narrowed down in three steps: so many are searched further, compared in full, and given a vote.
_MOST_SEARCHED, _MOST_COMPARED, _MOST_VOTERS = 4096, 48, 16
# The bucket edges of a guess's kind: for the length of its match, and for its share of the vote.
_LENGTH_STEPS = (2, 3, 4, 6, 9, 14, 22, LONGEST_MATCH)
_SHARE_STEPS = (0.5, 0.75, 0.95)
# A kind of guess starts from its prior as if that had been tried this often, and forgets over this many tries.
_PRIOR_TRIES, _REMEMBERED_TRIES = 6, 200

GuessKind = tuple[int, int, bool, bool]
"""The features by which guesses are grouped to estimate their chances.

They are the bucket of the match's length, the bucket of the vote's share, whether more than two matches agree, and
whether one of those is in the request's own text.
"""

MOST_TOKENS = 2**18
# Each listed segment costs the reading of a header before a process's first reply.
MOST_SEGMENTS = 512
_TOKEN = np.dtype("<i4")
_GAP = np.array([-1], _TOKEN)

# Kernels work on four rows at a time, so most sizes between these cost as much as the next.
STEP_ROWS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SAMPLES, _TRUSTED_FROM = 7, 2
# How much of a step's surprise is put down to the machine or the context's length, and not to its size.
_DRIFT = 0.3
# A draft must promise this much more, since its chances and its cost are both estimates.
_MARGIN = 1.03
# What a further row adds, as a share of a step without drafts, and the discount for a size that is hardly tried.
_USUAL_ROW_COST, _LEAST_ROW_COST, _HOPE = 0.35, 0.01, 0.85

# A search for guesses takes about a tenth of a millisecond, which shows in steps that are quicker than this. There, a
# reply that has missed so many times in a row searches only once in a few tokens, until a guess comes true.
_QUICK_STEP_SECONDS, _MISSES_BEFORE_REST, _REST_TOKENS = 0.004, 16, 8

MOST_ROWS = STEP_ROWS[-1]
# With more replies than this, a step has rows enough.
_MOST_REPLIES = 8
_LEAST_CHANCE = 0.05
_MOST_HISTORIES = 16


class NgramMatch(NamedTuple):
    """An earlier occurrence of the reply's last `length` tokens, which ends at `end`, and the tokens after it.

    `is_own` says whether it is in the request's own text. Matches sort from the least to the most trusted.
    """

    length: int
    is_own: bool
    end: int
    following: list[int]


class Guess(NamedTuple):
    """One proposed token."""

    token: int
    kind: GuessKind


class AcceptanceRates:
    """For each kind of guess, a running estimate of how often the sampler agrees with it.

    Every sampled token tests the guess for it, drafted or not, so this learns even while drafts do not pay.
    """

    def __init__(self, known: "AcceptanceRates | None" = None) -> None:
        self._records: dict[GuessKind, tuple[float, int]] = dict(known._records) if known else {}

    def chance(self, kind: GuessKind) -> float:
        return self._record(kind)[0]

    def learn(self, kind: GuessKind, *, came_true: bool) -> None:
        chance, tries = self._record(kind)
        outcome = 1.0 if came_true else 0.0
        self._records[kind] = chance + (outcome - chance) / (tries + 1), min(tries + 1, _REMEMBERED_TRIES)

    def _record(self, kind: GuessKind) -> tuple[float, int]:
        """Return a kind's chance and its number of tries. A new kind starts from a prior."""
        if kind not in self._records:
            length_step, share_step, several_agree, _ = kind
            length, share = (1, *_LENGTH_STEPS)[length_step], (0.35, 0.6, 0.85, 1)[share_step]
            self._records[kind] = share * length / (length + (1 if several_agree else 2)), _PRIOR_TRIES
        return self._records[kind]


class DraftHistory:
    """The latest prompts and replies of one identity, as tokens to take guesses from.

    The store keeps no second copy of that text. It keeps a list of the latest segments, whose headers hold their
    tokens, so that whatever is removed from the cache is gone from the history too.
    """

    def __init__(self, store: Store, identity: Identity) -> None:
        self.store = store
        self.removals_seen = store.removals_seen
        self.rates = AcceptanceRates()
        """Kept for each identity, since what one namespace's text teaches must not show in another's drafts."""
        self._identity = identity
        self._key = make_key(kinds.RECENT, identity.key.encode())
        self._lock = threading.Lock()
        self.text = self._stored_text()

    def add(self, tokens: PackedTokens, segment_keys: Sequence[str]) -> None:
        """Add tokens for this process, and list the segments that hold them for later processes."""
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
        """Return the tokens of the listed segments, with a gap wherever one does not continue the one before."""
        runs = [_GAP]
        previous_key, previous_end = "", 0
        for key in self._listed_keys():
            found = self.store.first(key)
            if found and (segment := Segment.unpack(found.record.note)):
                if (found.record.parent, segment.start) != (previous_key, previous_end):
                    runs.append(_GAP)
                runs.append(segment.tokens.clip(-1).astype(_TOKEN))
                previous_key, previous_end = key, segment.end
        return np.concatenate([*runs, _GAP])


class DraftHistories:
    """An LRU cache of the histories of a model's identities."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: OrderedDict[str, DraftHistory] = OrderedDict()

    def of(self, store: Store, identity: Identity) -> DraftHistory:
        """Return an identity's history. It is read from the store again after any removal."""
        with self._lock:
            history = self._open.pop(identity.key, None)
            if history is None or history.store is not store or history.removals_seen != store.removals_seen:
                history = DraftHistory(store, identity)
            self._open[identity.key] = history
            if len(self._open) > _MOST_HISTORIES:
                self._open.popitem(last=False)
            return history


class Drafter:
    """Proposes drafts for one reply, and counts how they fare.

    The real sampler chooses every token. A draft only decides which tokens are decoded in case it chooses them.
    """

    def __init__(
        self,
        stats: CallStats,
        history: DraftHistory | None,
        vocabulary_size: int,
        *,
        is_private: bool,
        is_repeatable: bool = False,
    ) -> None:
        """Take guesses from the reply's own tokens, and from `history` if there is one.

        A private reply does not change the shared acceptance rates. A repeatable reply adds to the history but takes no
        guesses from it, since the next run would find another.
        """
        self.stats = stats
        self.is_repeatable = is_repeatable
        self._history = history
        self._source = None if is_repeatable else history
        self._vocabulary_size = vocabulary_size
        shared = self._source.rates if self._source else None
        self._rates = shared if shared and not is_private else AcceptanceRates(shared)
        self._prediction: PackedTokens = NO_TOKENS
        self._untested: deque[Guess] = deque()
        self._misses_in_a_row = 0

    def expect(self, prompt: Tokens, prediction: Sequence[int]) -> None:
        """Also take guesses from `prediction`, the caller's guess at the reply.

        The prompt's end goes before it, so that it matches from the reply's first token.
        """
        self._prediction = np.concatenate([prompt[-LONGEST_MATCH:], prediction]) if len(prediction) else NO_TOKENS

    def propose(self, tokens: Tokens, most: int, *, may_rest: bool = False) -> list[float]:
        """Guess up to `most` tokens after `tokens`. Return for each the chance that all up to it come true.

        With `may_rest`, most searches are left out while guesses keep missing.
        """
        if may_rest and self._misses_in_a_row > _MISSES_BEFORE_REST and self._misses_in_a_row % _REST_TOKENS:
            return []
        suffix = tokens[-LONGEST_MATCH:].clip(-1)
        most = max(0, min(most, MOST_ROWS - 1))
        sources = [(tokens, True), (self._prediction, True)]
        if self._source:
            sources.append((self._source.text, False))
        found = (ngram_matches(text, suffix, most, is_own=own) for text, own in sources if len(text) >= len(suffix))
        chances = []
        chance = 1.0
        self._untested.clear()
        for guess in guesses([match for matches in found for match in matches]):
            if guess.token >= self._vocabulary_size or chance < _LEAST_CHANCE:
                break
            self._untested.append(guess)
            chance *= self._rates.chance(guess.kind)
            chances.append(chance)
        return chances

    def draft(self, count: int) -> list[int]:
        """Return the first `count` tokens of the last proposal."""
        return [guess.token for guess in islice(self._untested, count)]

    def learn(self, sampled: int) -> None:
        """Test the next guess against the token that was sampled. A miss drops the rest of the proposal."""
        self._misses_in_a_row += 1
        if self._untested:
            guess = self._untested.popleft()
            self._rates.learn(guess.kind, came_true=guess.token == sampled)
            if guess.token == sampled:
                self._misses_in_a_row = 0
            else:
                self._untested.clear()

    def count_draft(self, length: int, extra_seconds: float) -> None:
        """Count a draft that was decoded at a cost of `extra_seconds`. Its tokens are rejected until accepted."""
        self.stats.rejected_draft_tokens += length
        self.stats.draft_seconds_saved -= extra_seconds

    def count_accepted(self, saved_seconds: float) -> None:
        """Count one draft token as accepted, which saved a step of `saved_seconds`."""
        self.stats.accepted_draft_tokens += 1
        self.stats.rejected_draft_tokens -= 1
        self.stats.draft_seconds_saved += saved_seconds

    def remember(self, tokens: Tokens, segment_keys: Sequence[str]) -> None:
        """Add what is new of a prompt and its reply to the history, with enough before it to be matched."""
        if self._history:
            self._history.add(tokens[max(0, self.stats.cached_tokens - LONGEST_MATCH) :], segment_keys)


class DraftPolicy:
    """Shares the spare rows of one context's steps among the replies, by expected tokens over measured cost.

    With `needs_equal_drafts`, every reply of a step gets a draft of the same length.
    """

    def __init__(self, *, needs_equal_drafts: bool = False) -> None:
        self._needs_equal_drafts = needs_equal_drafts
        self._costs = {replies: StepCosts(replies) for replies in range(1, _MOST_REPLIES + 1)}

    def choose(self, replies: Sequence[tuple[Drafter, Tokens, int]], most_rows: int, in_step: int) -> list[list[int]]:
        """Return a draft, which may be empty, for each of `replies`.

        Args:
            replies: For each reply, its drafter, its tokens so far, and the most tokens that its draft may have.
            most_rows: The most rows that the step may have, drafts included.
            in_step: How many replies the step has, including those that take no drafts.
        """
        counts = [0] * len(replies)
        if costs := self._costs.get(in_step):
            if any(drafter.is_repeatable for drafter, _, _ in replies):
                costs = StepCosts(in_step, is_measured=False)
            may_rest = costs.plain_seconds < _QUICK_STEP_SECONDS * in_step
            ranked = self._ranked([each.propose(tokens, most, may_rest=may_rest) for each, tokens, most in replies])
            chances = [chance for chance, _ in ranked[: max(0, most_rows - in_step)]]
            for _, index in ranked[: costs.best_count(chances)]:
                counts[index] += 1
        if self._needs_equal_drafts:
            counts = [min(counts) if len(replies) == in_step else 0 for _ in counts]
        return [drafter.draft(count) for (drafter, _, _), count in zip(replies, counts, strict=True)]

    def _ranked(self, proposals: list[list[float]]) -> list[tuple[float, int]]:
        """Return each guess's chance and its reply's index, in the order in which they get rows."""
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


class StepCosts:
    """The time of a decode step by its number of rows, for steps that have one number of replies.

    It is measured on the steps that are taken anyway. Costs are kept in a unit that drifts with the machine's load and
    the context's length, so that sizes measured at different times stay comparable.
    """

    def __init__(self, replies: int, *, is_measured: bool = True) -> None:
        """Start from estimates. Without `is_measured` they are used at once, and so choose alike in every run."""
        self._replies = replies
        self._is_measured = is_measured
        self._unit_seconds = 1.0
        self._samples: dict[int, deque[float]] = {}
        self._costs = self._estimates()

    @property
    def plain_seconds(self) -> float:
        """The time of a step without drafts."""
        return self._costs[self._replies] * self._unit_seconds

    def record(self, rows: int, seconds: float) -> None:
        """Learn from a step of `rows` rows that took `seconds`."""
        if rows not in self._costs:
            return
        samples = self._samples.setdefault(rows, deque(maxlen=_SAMPLES))
        if len(samples) > _TRUSTED_FROM:
            surprise = seconds / (self._costs[rows] * self._unit_seconds)
            self._unit_seconds *= min(max(surprise, 0.5), 2) ** _DRIFT
        samples.append(max(seconds, 1e-6) / self._unit_seconds)
        self._costs = self._estimates()

    def best_count(self, chances: Sequence[float]) -> int:
        """Return the number of draft tokens that gives the most tokens a second.

        `chances` has each token's chance of being accepted, the likeliest first. The result is 0 until a step without
        drafts has been measured.
        """
        replies = self._replies
        if self._is_measured and len(self._samples.get(replies, ())) < _TRUSTED_FROM:
            return 0
        rates = {0: _MARGIN * replies / self._costs[replies]}
        for rows, cost in self._costs.items():
            if 0 < (count := rows - replies) <= len(chances):
                rates[count] = (replies + sum(chances[:count])) / cost
        return max(rates, key=rates.__getitem__)

    def _estimates(self) -> dict[int, float]:
        """Return the cost of each size of step. One that is hardly tried gets a hopeful cost, so that it will be."""
        replies = self._replies
        known = {
            rows: statistics.median_low(each) for rows, each in self._samples.items() if len(each) >= _TRUSTED_FROM
        }
        plain = known.pop(replies, 1.0)
        row_costs = [(cost - plain) / (rows - replies) for rows, cost in known.items()]
        hope = max(_HOPE * min(row_costs, default=_USUAL_ROW_COST * plain), _LEAST_ROW_COST * plain)
        sizes = (replies, *(rows for rows in STEP_ROWS if rows > replies))
        return {rows: max(plain, known.get(rows, plain + hope * (rows - replies))) for rows in sizes}


def ngram_matches(text: PackedTokens, suffix: PackedTokens, most_tokens: int, *, is_own: bool) -> list[NgramMatch]:
    """Return the longest matches of the end of `suffix` in `text`, each with up to `most_tokens` that follow it.

    A scan costs about a tenth of a millisecond for 250,000 tokens, so there is no index to build or to keep.
    """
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
    """Yield the next tokens, as the matches vote on each. Longer matches weigh more, and those that lose drop out."""
    voters = sorted(matches, reverse=True)[:_MOST_VOTERS]
    step = 0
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
