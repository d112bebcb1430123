"""`warm`: prefills a prompt ahead of time so that its KV is stored, and can pin it there."""

import datetime
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from llamakv.cache.manage.pins import make_room, pin_prefix
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import blocks
from llamakv.cache.store.layout import read_budgets
from llamakv.cache.store.pins import check_pin_name
from llamakv.cache.store.store import Store
from llamakv.engine.scheduler import Scheduler
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.context import StateSize
from llamakv.llamacpp.prompts import Prompt
from llamakv.model import Model
from llamakv.request import Done, Failed, Progress, Request
from llamakv.reuse.preview import Preview
from llamakv.settings import PromptSource
from llamakv.units import format_size

_DATED_PIN = (
    "the chat template writes today's date at token %d, so the pin %s will stop matching at midnight; "
    "give --date %s (date=) wherever it is to be used"
)
_ADDED_UP = ("ram_tokens", "disk_tokens", "restore_seconds", "prefill_seconds", "save_seconds", "total_seconds")


class WarmContext(Protocol):
    """Where a prompt is prefilled: in an engine's context, or in that of a wrapped `Llama`."""

    def identity(self) -> Identity | None: ...

    def measure_state(self) -> StateSize: ...

    def prefill(self, prompt: Prompt, *, is_pinning: bool) -> CallStats:
        """Restore what is stored of the prompt, decode the rest, and store that."""


def warm(preview: Preview, context: WarmContext, pin: str | None = None, *, add: bool = False) -> CallStats:
    """Prefill and store a prompt. With `pin`, keep it from eviction under that name.

    The prompt takes the place of what the pin had, unless `add` is set.
    """
    model, prompt = preview.model, preview.rendered
    if model.family is None:
        raise LlamaKVError("this model has no prefixes to keep: it is no causal decoder")
    if not len(prompt.tokens):
        raise LlamaKVError("there is nothing to warm: the prompt is empty")
    prompt.check_fits(model.context_tokens)
    model.check_media_allowed(prompt)
    if pin is None:
        return context.prefill(prompt, is_pinning=False)
    stats = _warm_and_pin(model, model.family, context, prompt, pin, replaces=not add)
    has_fixed_date = preview.settings is not None and preview.settings.date is not None
    if not has_fixed_date and (dated := preview.date_positions()):
        logging.getLogger("llamakv").warning(_DATED_PIN, dated.start, pin, datetime.date.today())
    return stats


class EngineWarmContext:
    """Prefills one prompt of a loaded model in a scheduler, on the caller's thread.

    `branches` are the positions at which later prompts will leave this one. `report` hears how many of its tokens the
    context holds after each step.
    """

    def __init__(
        self,
        model: Model,
        scheduler: Scheduler,
        source: PromptSource,
        branches: tuple[int, ...],
        report: Callable[[int], None],
    ) -> None:
        self.identity = model.identity
        self.measure_state = model.measure_state
        self._scheduler = scheduler
        self._report = report
        self._new_request = partial(
            Request,
            max_tokens=0,
            adapters=model.adapters,
            namespace=model.settings.namespace,
            source=source,
            branches=branches,
        )

    def prefill(self, prompt: Prompt, *, is_pinning: bool) -> CallStats:
        self._scheduler.add(self._new_request(prompt, is_pinning=is_pinning))
        while True:
            for _, event in self._scheduler.step():
                if isinstance(event, Progress):
                    self._report(len(prompt.tokens) - event.total + event.done)
                elif isinstance(event, Failed):
                    raise event.error
                elif isinstance(event, Done):
                    return event.stats


def check_on_disk(model: Model, prompt: Prompt) -> None:
    """Raise unless another process would find all of a prompt that an engine has warmed."""
    identity, store, length = model.identity(), model.store, len(prompt.tokens)
    store.flush()
    if identity is None or model.family is None:
        raise LlamaKVError("nothing was stored, since this model runs uncached")
    stored = Matcher(store.disk_view(), PrefixKeys(identity.key, prompt.tokens)).resumable_length(model.family, length)
    if stored < length:
        _check_not_purged(store, 0)
        raise LlamaKVError(
            f"only {stored:,} of {length:,} tokens are on disk; raise its budget of "
            f"{format_size(read_budgets(store.layout).disk_bytes)}, or free some space"
        )


def _warm_and_pin(
    model: Model, family: MemoryFamily, context: WarmContext, prompt: Prompt, name: str, *, replaces: bool
) -> CallStats:
    """Make room for the whole pin first, so that its own blocks cannot evict each other. Then prefill, and pin."""
    check_pin_name(name)
    identity, store = context.identity(), model.store
    if identity is None or model.is_private:
        raise LlamaKVError("nothing can be pinned while the model runs uncached or inside private()")
    size = context.measure_state()
    needed_bytes = size.fixed_bytes + size.bytes_per_token * prompt.cells
    pieces = Matcher(store, PrefixKeys(identity.key, prompt.tokens)).match(family.grid)
    stored = {piece.key: (piece.end - piece.start) * size.bytes_per_token for piece in pieces}
    replaced = {identity.settings["namespace"]} if replaces else set()
    store.transact(lambda transaction: make_room(transaction, name, needed_bytes, stored, replaced=replaced))

    store.notice_removals()
    purges_before = store.purges_seen
    if family.window:
        stats = _prefill_by_blocks(context, prompt, family.grid)
    else:
        stats = context.prefill(prompt, is_pinning=True)
    _check_not_purged(store, purges_before)
    pin_prefix(store, name, identity, family, prompt.tokens, needed_bytes, replaces=replaces)
    return stats


def _prefill_by_blocks(context: WarmContext, prompt: Prompt, grid: int) -> CallStats:
    """Restore or decode each block, and save it before the next, since a sliding window forgets its older cells."""
    total = CallStats()
    for start, end in blocks(prompt.tokens, grid):
        part = context.prefill(replace(prompt, tokens=prompt.tokens[:end]), is_pinning=True)
        # The earlier blocks are in the context by now, and are counted already.
        part.cached_tokens = total.cached_tokens + max(0, part.cached_tokens - start)
        for name in _ADDED_UP:
            setattr(part, name, getattr(part, name) + getattr(total, name))
        part.live_tokens = max(0, part.cached_tokens - part.ram_tokens - part.disk_tokens)
        # The sums go into the last block's own statistics, since those are what `llm.kv.last` shows.
        total = part
    return total


def _check_not_purged(store: Store, purges_before: int) -> None:
    store.notice_removals()
    if store.purges_seen != purges_before:
        raise LlamaKVError("`clear` or `forget` ran meanwhile, so the rest was not stored; warm it again")
