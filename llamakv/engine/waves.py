"""Plans a seeded batch so that it takes the same steps whether its prefixes miss or hit.

Rows that decode together affect each other's rounding. So a batch runs in waves. Each wave first stores the prefixes
of its rows, which is the only work that depends on the cache, and then starts all of them from the store.
"""

from collections.abc import Iterator, Sequence

from llamakv.prefix.tokens import NO_TOKENS, common_length
from llamakv.request import Request, Staging


def staged_waves(requests: Sequence[Request], context_tokens: int) -> Iterator[list[tuple[Request, Staging]]]:
    """Yields the waves of a window's requests, which are in planned order, each request with its staging.

    A wave's prefixes add up to about one context, so that the cache need not hold more than that for it.
    """
    wave: list[tuple[Request, Staging]] = []
    group, wave_tokens, previous = object(), 0, NO_TOKENS
    for request in requests:
        length = _prefix_length(request)
        prefix = request.prompt.tokens[:length]
        new_tokens = length - common_length(prefix, previous)
        if wave and wave_tokens + new_tokens > context_tokens:
            yield wave
            wave, group, wave_tokens, new_tokens = [], object(), 0, length
        wave.append((request, Staging(group, length)))
        wave_tokens, previous = wave_tokens + new_tokens, prefix
    yield wave


def _prefix_length(request: Request) -> int:
    """Returns how many tokens a request takes from the store. It follows from the batch alone, not from the cache."""
    if request.scores_prompt:
        return 0
    return len(request.prompt.tokens) - 1 if request.storing == "all" else request.shared_tokens
