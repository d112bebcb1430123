"""Plans a batch job's requests before they reach the scheduler, which a server cannot do.

`plan` orders prompts by prefix, so that what they share is prefilled once, and held only while it is needed.

`staged_waves` makes a seeded batch take the same steps whether its prefixes miss or hit. Rows that decode together
affect each other's rounding, so such a batch runs in waves. Each wave first stores the prefixes of its rows, which is
the only work that depends on the cache, and then starts all of them from the store.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, common_length, edge_before
from llamakv.engine.scheduler import MIN_SHARED_TOKENS
from llamakv.request import Request, Staging

# Prompts that happen to begin a question alike share too little to be worth a file.
_MIN_STORED_TOKENS = 16


class Placed(NamedTuple):
    """A prompt's place in the tree of prefixes."""

    prompt: int
    """The index of the prompt."""
    branches: tuple[int, ...]
    """The lengths of the prefixes that it shares with others."""

    @property
    def shared_tokens(self) -> int:
        """The length of its longest shared prefix that is worth storing."""
        return max(
            (end for start, end in pairwise((0, *self.branches)) if end - start >= _MIN_STORED_TOKENS), default=0
        )


def plan(prompts: Sequence[Tokens]) -> list[Placed]:
    """Return the prompts in depth-first order of their tree of prefixes.

    Small subtrees go first, so that few prefixes are held at a time. The tree is not built: in sorted order, a subtree
    is a range of prompts, and it splits wherever two neighbours share least.
    """
    order = sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes())
    # Each request decodes its own last token, for the logits.
    shared = np.array([common_length(prompts[a][:-1], prompts[b][:-1]) for a, b in pairwise(order)], np.int64)
    placed = []
    subtrees: list[tuple[int, int, tuple[int, ...]]] = [(0, len(order), ())] if order else []
    while subtrees:
        low, high, branches = subtrees.pop()
        if high - low == 1:
            placed.append(Placed(order[low], branches))
            continue
        length = int(shared[low : high - 1].min())
        edges = [low, *(np.flatnonzero(shared[low : high - 1] == length) + low + 1).tolist(), high]
        groups = sorted(pairwise(edges), key=lambda group: (group[1] - group[0], order[group[0]]))
        length = edge_before(prompts[order[low]], length)
        if (length - max(branches, default=0)) * (len(groups) - 1) >= MIN_SHARED_TOKENS:
            branches = (*branches, length)
        subtrees += [(start, end, branches) for start, end in reversed(groups)]
    return placed


def staged_waves(requests: Sequence[Request], context_tokens: int) -> Iterator[list[tuple[Request, Staging]]]:
    """Yield the waves of some requests that are in planned order, each request with its staging.

    A wave's prefixes add up to about one context, so that the cache need not hold more than that for it.
    """
    wave: list[tuple[Request, Staging]] = []
    group, wave_tokens, previous = object(), 0, NO_TOKENS
    for request in requests:
        length = request.tokens_to_stage
        prefix = request.prompt.tokens[:length]
        new_tokens = length - common_length(prefix, previous)
        if wave and wave_tokens + new_tokens > context_tokens:
            yield wave
            wave, group, wave_tokens, new_tokens = [], object(), 0, length
        wave.append((request, Staging(group, length)))
        wave_tokens, previous = wave_tokens + new_tokens, prefix
    yield wave
