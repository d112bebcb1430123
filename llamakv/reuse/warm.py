"""`warm`: prefills a prompt ahead of time so that its KV is stored, and can pin it there."""

import datetime
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from llamakv.cache.manage.pins import PinTarget, make_room, pin_prefix
from llamakv.cache.manage.recipes import PinOrigin, PinRecipe
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Matcher
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.renewal import Renewal
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import blocks
from llamakv.cache.store.layout import read_budgets
from llamakv.cache.store.pins import check_pin_name
from llamakv.cache.store.store import Store
from llamakv.engine.scheduler import Scheduler
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.context import StateSize
from llamakv.llamacpp.metadata import ggml_type_name
from llamakv.llamacpp.prompts import Prompt
from llamakv.model import Model
from llamakv.prompt.template import follows_gguf
from llamakv.request import Done, Failed, Progress, Request
from llamakv.reuse.preview import Preview
from llamakv.settings import ModelSettings, PromptSource
from llamakv.units import format_size

_DATED_PIN = (
    "the chat template writes today's date at token %d, so the pin %s will stop matching at midnight; "
    "give --date %s (date=) wherever it is to be used, or renew it with `llamakv warm --pins` or --watch"
)
_ADDED_UP = (
    "ram_tokens",
    "disk_tokens",
    "remote_tokens",
    "restore_seconds",
    "prefill_seconds",
    "save_seconds",
    "total_seconds",
)


class WarmContext(Protocol):
    """Where a prompt is prefilled: in an engine's context, or in that of a wrapped `Llama`."""

    def identity(self) -> Identity | None: ...

    def measure_state(self) -> StateSize: ...

    def prefill(self, prompt: Prompt, *, is_pinning: bool) -> CallStats:
        """Restore what is stored of the prompt, decode the rest, and store that."""


def warm(preview: Preview, context: WarmContext, pin: PinTarget | None = None) -> CallStats:
    """Prefill and store a prompt. With `pin`, keep it from eviction there."""
    model, prompt = preview.model, preview.rendered
    if model.family is None:
        raise LlamaKVError("this model has no prefixes to keep: it is no causal decoder")
    if not len(prompt.tokens):
        raise LlamaKVError("there is nothing to warm: the prompt is empty")
    prompt.check_fits(model.context_tokens)
    model.check_media_allowed(prompt)
    if pin is None:
        return context.prefill(prompt, is_pinning=False)
    stats = _warm_and_pin(model, model.family, context, prompt, pin)
    has_fixed_date = preview.settings is not None and preview.settings.date is not None
    if not has_fixed_date and pin.in_place_of is None and (dated := preview.date_positions()):
        logging.getLogger("llamakv").warning(_DATED_PIN, dated.start, pin.name, datetime.date.today())
    return stats


def recipe_of(preview: Preview, file: Path | None) -> PinRecipe:
    """Return how a program's prompt was made. `file` is where its text came from, if anywhere.

    Messages are remembered only if a command would render them alike. Otherwise the pin's tokens must do.
    """
    model, prompt, params = preview.model, preview.prompt, preview.model.context_params
    settings = ModelSettings(
        Path(model.llm.model_path).absolute(),
        key_type=ggml_type_name(params.type_k),
        value_type=ggml_type_name(params.type_v),
        adapters={str(adapter.path): adapter.scale for adapter in model.adapters},
        exact=model.is_exact,
    )
    recipe = PinRecipe(origin=PinOrigin(settings, has_all_settings=False, text_file=file.absolute() if file else None))
    if isinstance(prompt, str):
        return replace(recipe, prompt=prompt, continued=preview.continued)
    messages = [dict(each) for each in prompt if isinstance(each, Mapping)]
    if not messages or preview.rendered.media or not follows_gguf(model):
        return recipe
    tools = list(preview.tools) if preview.tools else None
    return replace(recipe, prompt=messages, continued=preview.continued, tools=tools, template=preview.settings)


class EngineWarmContext:
    """Prefills one prompt of a loaded model as a request, which `run` runs.

    `branches` are the positions at which later prompts will leave this one.
    """

    def __init__(
        self,
        model: Model,
        run: Callable[[Request], CallStats],
        namespace: str,
        source: PromptSource,
        branches: tuple[int, ...],
    ) -> None:
        self.identity = partial(model.identity, namespace=namespace)
        self.measure_state = model.measure_state
        self._run = run
        self._new_request = partial(
            Request, max_tokens=0, adapters=model.adapters, namespace=namespace, source=source, branches=branches
        )

    def prefill(self, prompt: Prompt, *, is_pinning: bool) -> CallStats:
        return self._run(self._new_request(prompt, is_pinning=is_pinning))


def run_alone(scheduler: Scheduler, request: Request, report: Callable[[int], None]) -> CallStats:
    """Run a request on this thread. `report` hears how many of its tokens the context holds after each step."""
    scheduler.add(request)
    while True:
        for _, event in scheduler.step():
            if isinstance(event, Progress):
                report(len(request.prompt.tokens) - event.total + event.done)
            elif isinstance(event, Failed):
                raise event.error
            elif isinstance(event, Done):
                return event.stats


def check_on_disk(model: Model, prompt: Prompt, namespace: str) -> None:
    """Raise unless another process would find all of a prompt that an engine has warmed."""
    identity, store, length = model.identity(namespace=namespace), model.store, len(prompt.tokens)
    store.flush()
    if identity is None or model.family is None:
        raise LlamaKVError("nothing was stored, since this model runs uncached")
    keys = model.cache.keys_of(identity, model.family, prompt.tokens)
    stored = Matcher(store.disk_view(), keys).resumable_length(model.family, length)
    if stored < length:
        _check_not_purged(store, 0)
        raise LlamaKVError(
            f"only {stored:,} of {length:,} tokens are on disk; raise its budget of "
            f"{format_size(read_budgets(store.layout).disk_bytes)}, or free some space"
        )


def _warm_and_pin(
    model: Model, family: MemoryFamily, context: WarmContext, prompt: Prompt, target: PinTarget
) -> CallStats:
    """Make room for the whole pin first, so that its own blocks cannot evict each other. Then prefill, and pin."""
    check_pin_name(target.name)
    identity, store = context.identity(), model.store
    if identity is None or model.is_private:
        raise LlamaKVError("nothing can be pinned while the model runs uncached or inside private()")
    size = context.measure_state()
    needed_bytes = size.fixed_bytes + size.bytes_per_token * prompt.cells
    keys = model.cache.keys_of(identity, family, prompt.tokens)
    stored = {
        piece.key: min(piece.found.size, (piece.end - piece.start) * size.bytes_per_token)
        for piece in Matcher(store, keys).match(family.grid)
    }
    store.notice_removals()
    purges_before = store.purges_seen
    namespaces = {identity.settings["namespace"]}
    store.transact(
        lambda transaction: make_room(transaction, store.disk_view(), target, namespaces, needed_bytes, stored)
    )

    # Only an import or a pull of a packed pin puts packed entries in a chain, and a refresh keeps that choice.
    stays_packed = any(found.is_packed for key in target.in_place_of or () for found in store.find(key))
    renewal = None if stays_packed else Renewal(store, keys, family)

    def prefill() -> CallStats:
        with model.cache.pinning_whole(renewal):
            if family.window:
                return _prefill_by_blocks(context, prompt, family.grid)
            return context.prefill(prompt, is_pinning=True)

    stats = prefill()
    _check_not_purged(store, purges_before)
    owner = model.cache.owner_of(identity, family, prompt.tokens)
    pin_prefix(store, target, owner, family, prompt.tokens, needed_bytes)
    # Another writer may have packed a block meanwhile, or a missing block may have hidden packed ones behind it.
    if renewal and renewal.find_loss():
        prefill()
        if renewal.find_loss():
            raise LlamaKVError(f"{target.name!r} is pinned, but some of it is still packed; warm it again")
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
        part.live_tokens = max(0, part.cached_tokens - part.ram_tokens - part.disk_tokens - part.remote_tokens)
        # The sums go into the last block's own statistics, since those are what `llm.kv.last` shows.
        total = part
    return total


def _check_not_purged(store: Store, purges_before: int) -> None:
    store.notice_removals()
    if store.purges_seen != purges_before:
        raise LlamaKVError("`clear` or `forget` ran meanwhile, so the rest was not stored; warm it again")
