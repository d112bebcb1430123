"""Cutting rows into parts of like cost, between prefixes where that is possible.

The driver has no tokenizer, so costs are in characters of the prompt.
"""

import json
from itertools import accumulate, pairwise
from typing import Any

from llamakv.jobs.recipe import Request

Numbered = tuple[int, Request]

# A generated token costs several prompt tokens of about four characters, and most answers end well before their limit.
_CHARS_PER_GENERATED_TOKEN = 12
_EXPECTED_ANSWER_TOKENS = 64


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


def _prefix_key(request: Request) -> str:
    prompt: Any = request.get("messages", request.get("prompt"))
    if isinstance(prompt, list):
        prompt = [[item.get("role"), item.get("content")] if isinstance(item, dict) else item for item in prompt]
    return json.dumps([request.get("adapters"), request.get("tools"), prompt], ensure_ascii=False, sort_keys=True)


def _answer_cost(request: Request) -> int:
    limit = request.get("max_completion_tokens", request.get("max_tokens"))
    is_short = isinstance(limit, int) and 0 < limit < _EXPECTED_ANSWER_TOKENS
    return _CHARS_PER_GENERATED_TOKEN * (limit if is_short and limit else _EXPECTED_ANSWER_TOKENS)


def _common_length(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if second.startswith(first[low:middle], low) else (low, middle - 1)
    return low
