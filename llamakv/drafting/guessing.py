"""What followed the end of a text where it occurred before, and how often such guesses come true."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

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
