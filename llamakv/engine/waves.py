"""Plans a seeded batch so that it takes the same steps whether its prefixes miss or hit.

Rows that decode together affect each other's rounding. So a batch runs in waves. Each wave first stores the prefixes
of its rows, which is the only work that depends on the cache, and then starts all of them from the store.
"""

from collections.abc import Iterator, Sequence

from llamakv.llama.model import Model
from llamakv.prefix.memory import MAX_GRID
from llamakv.prefix.tokens import NO_TOKENS, common_length
from llamakv.request import Request, Staging


def staged_waves(
    model: Model, requests: Sequence[Request], *, is_last_window: bool
) -> Iterator[list[tuple[Request, Staging]]]:
    """Yields the waves of a window's requests, which are in planned order, each request with its staging.

    A wave's prefixes add up to about one context, so that the cache need not hold more than that for it.
    """
    lengths = [_prefix_length(model, request, is_last_window=is_last_window) for request in requests]
    wave: list[tuple[Request, Staging]] = []
    group, wave_tokens, previous = object(), 0, NO_TOKENS
    for request, length in zip(requests, lengths, strict=True):
        prefix = request.prompt.tokens[:length]
        new_tokens = length - common_length(prefix, previous)
        if wave and wave_tokens + new_tokens > model.context_tokens:
            yield wave
            wave, group, wave_tokens, new_tokens = [], object(), 0, length
        wave.append((request, Staging(group, length)))
        wave_tokens, previous = wave_tokens + new_tokens, prefix
    yield wave


def _prefix_length(model: Model, request: Request, *, is_last_window: bool) -> int:
    """Returns how many tokens a request takes from the store. The next run of the batch must find the same number."""
    tokens = request.prompt.tokens
    if request.scores_prompt:
        return 0
    if request.storing == "all":
        return len(tokens) - 1
    # What goes far beyond the prefixes of this window was stored by someone else, or else by a later window.
    if is_last_window and model.family:
        identity = model.identity(False, adapters=request.adapters, namespace=request.namespace)
        stored = model.cache.stored_length(identity, model.family, tokens, len(tokens) - 1)
        if stored >= max(request.branches, default=0) + MAX_GRID:
            return stored
    return request.shared_tokens
