"""The rows that no worker has yet: read a window at a time, and cut into parts of like cost between prefixes.

The driver has no tokenizer, so costs are in characters of the prompt.
"""

import json
from collections.abc import Iterable
from itertools import accumulate, islice, pairwise
from typing import Any

from llamakv.jobs.recipe import RequestFields
from llamakv.settings import WINDOW_ROWS

Numbered = tuple[int, RequestFields]

# A generated token costs several prompt tokens of about four characters, and most answers end well before their limit.
_CHARS_PER_GENERATED_TOKEN = 12
_EXPECTED_ANSWER_TOKENS = 64

# A worker's share comes in pieces, so that another can take over its tail, but each must keep a batch full for long.
_MOST_PIECES = 4
_BATCHES_PER_PIECE = 8


def partition(rows: list[Numbered], count: int) -> list[list[Numbered]]:
    """Exactly `count` parts, in the order of their prompts. Some are empty if splitting further would not pay."""
    keyed = sorted(((_prefix_key(row[1]), row) for row in rows), key=lambda pair: pair[0])
    shared = [0, *(_common_length(before[0], after[0]) for before, after in pairwise(keyed))]
    costs = (len(key) - common + _answer_cost(row[1]) for (key, row), common in zip(keyed, shared, strict=False))
    totals = [0, *accumulate(costs)]

    def cost(start: int, stop: int) -> int:
        return totals[stop] - totals[start] + shared[start] if start < stop else 0

    def bounds(start: int, stop: int, parts: int) -> list[int]:
        if parts == 1 or stop - start < 2:
            return [stop] * parts
        left = parts // 2

        # The slower side's time, plus the prefix that the cut repeats: waste must buy more time than it takes.
        def finish(cut: int) -> float:
            return max(cost(start, cut) / left, cost(cut, stop) / (parts - left)) + shared[cut] / parts

        cut = min(range(start + 1, stop), key=finish)
        if finish(cut) >= cost(start, stop):
            return [stop] * parts
        return bounds(start, cut, left) + bounds(cut, stop, parts - left)

    return [[row for _, row in keyed[start:stop]] for start, stop in pairwise([0, *bounds(0, len(keyed), count)])]


def _prefix_key(request: RequestFields) -> str:
    prompt: Any = request.get("messages", request.get("prompt"))
    if isinstance(prompt, list):
        prompt = [[item.get("role"), item.get("content")] if isinstance(item, dict) else item for item in prompt]
    return json.dumps([request.get("adapters"), request.get("tools"), prompt], ensure_ascii=False, sort_keys=True)


def _answer_cost(request: RequestFields) -> int:
    limit = request.get("max_completion_tokens", request.get("max_tokens"))
    is_short = isinstance(limit, int) and 0 < limit < _EXPECTED_ANSWER_TOKENS
    return _CHARS_PER_GENERATED_TOKEN * (limit if is_short and limit else _EXPECTED_ANSWER_TOKENS)


def _common_length(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if second.startswith(first[low:middle], low) else (low, middle - 1)
    return low


class Backlog:
    """Share `k` of every window goes first to worker `k`, so a prefix that recurs tends to find its cache again."""

    def __init__(self, rows: Iterable[Numbered], workers: int, parallel: int) -> None:
        self._rows = iter(rows)
        self._workers = workers
        self._piece_rows = _BATCHES_PER_PIECE * parallel
        self._pieces: list[tuple[int, list[Numbered]]] = []

    def take(self, worker: int, *, steal: bool) -> list[Numbered]:
        """The next piece meant for `worker`, or with `steal` the oldest of anyone's. Empty if there is none."""
        window_rows = WINDOW_ROWS * self._workers
        if self._own(worker) is None and sum(len(piece) for _, piece in self._pieces) < window_rows:
            self._add(list(islice(self._rows, window_rows)))
        position = self._own(worker)
        if position is None and not (steal and self._pieces):
            return []
        return self._pieces.pop(position or 0)[1]

    def give_back(self, worker: int, rows: list[Numbered]) -> None:
        if rows:
            self._pieces.insert(0, (worker, rows))

    def __bool__(self) -> bool:
        if not self._pieces:
            self._add(list(islice(self._rows, WINDOW_ROWS * self._workers)))
        return bool(self._pieces)

    def _own(self, worker: int) -> int | None:
        return next((position for position, (home, _) in enumerate(self._pieces) if home == worker), None)

    def _add(self, window: list[Numbered]) -> None:
        for worker, share in enumerate(partition(window, self._workers)):
            count = max(1, min(_MOST_PIECES, len(share) // self._piece_rows))
            self._pieces += [(worker, piece) for piece in partition(share, count) if piece]
