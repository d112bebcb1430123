"""Ordering rows by prefix, so that what they share is decoded once and held only while it is needed."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from llamakv.batching.row import Row
from llamakv.prefix.tokens import Tokens, common_length

# A shared prefix takes a sequence and delays its rows by a step, so it must save at least this many tokens.
_MIN_SAVED_TOKENS = 8


@dataclass(eq=False)
class Step:
    """Decode `tokens`, going on from the parent's. A step with no row is a prefix that its children share."""

    tokens: Tokens
    parent: "Step | None"
    row: Row | None = None
    children: int = 0

    @property
    def start(self) -> int:
        return len(self.parent.tokens) if self.parent else 0


def plan(rows: list[Row]) -> list[Step]:
    """Steps in depth-first order. Small subtrees go first, so that few prefixes are held at a time."""
    rows = sorted(rows, key=lambda row: row.tokens.tobytes())
    # Each row decodes its own last token, for the logits.
    shared = np.array([common_length(a.tokens[:-1], b.tokens[:-1]) for a, b in pairwise(rows)], np.int64)
    steps: list[Step] = []
    waiting: list[tuple[int, int, Step | None]] = [(0, len(rows), None)] if rows else []

    def add(step: Step) -> Step:
        if step.parent:
            step.parent.children += 1
        steps.append(step)
        return step

    while waiting:
        low, high, parent = waiting.pop()
        if high - low == 1:
            add(Step(rows[low].tokens, parent, rows[low]))
            continue
        length = int(shared[low : high - 1].min())
        edges = [low, *(np.flatnonzero(shared[low : high - 1] == length) + low + 1).tolist(), high]
        groups = sorted(pairwise(edges), key=lambda group: (group[1] - group[0], rows[group[0]].index))
        if (length - (len(parent.tokens) if parent else 0)) * (len(groups) - 1) >= _MIN_SAVED_TOKENS:
            parent = add(Step(rows[low].tokens[:length], parent))
        waiting += [(start, end, parent) for start, end in reversed(groups)]
    return steps
