"""Computing a prefix ahead of time, and pinning it."""

import datetime
import logging
from collections.abc import Callable

from llamakv.cache.manage.pins import disk_view, make_room, pin_prefix
from llamakv.cache.prefix.match import Matcher, PrefixKeys
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import blocks
from llamakv.cache.store.layout import read_budgets
from llamakv.cache.store.pins import check_pin_name
from llamakv.cache.store.store import Store
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.prompts import Prompt
from llamakv.reuse.preview import Preview
from llamakv.settings import PromptSource
from llamakv.units import format_size
from llamakv.wrapper.call import LlamaCall
from llamakv.wrapper.live_context import LiveContext
from llamakv.wrapper.prefill import Prefiller
from llamakv.wrapper.runner import CallRunner

_DATED_PIN = (
    "the chat template writes today's date at token %d, so the pin %s will stop matching at midnight; "
    "give --date %s (date=) wherever it is to be used"
)


def warm(
    runner: CallRunner,
    preview: Preview,
    pin: str | None,
    should_stop: Callable[[], bool] | None,
    *,
    add: bool = False,
    branches: tuple[int, ...] = (),
    source: PromptSource | None = None,
) -> tuple[Prompt, CallStats]:
    prompt = preview.render()
    live, prefiller, context_tokens = runner.live, runner.prefiller, runner.model.llm.n_ctx()
    if live is None or prefiller is None:
        raise LlamaKVError("this model has no prefixes to keep: it is no causal decoder")
    if not len(prompt.tokens):
        raise LlamaKVError("there is nothing to warm: the prompt is empty")
    prompt.check_fits(context_tokens)
    call = LlamaCall(runner.model.is_private, is_warming=True, is_pinning=pin is not None, should_stop=should_stop)
    call.branches, call.source = branches, source
    if pin is None:
        runner.run(call, lambda: prefiller.prepare(call, prompt, len(prompt.tokens)))
    else:
        _warm_and_pin(runner, live, prefiller, call, prompt, pin, replaces=not add)
        if not (preview.settings and preview.settings.date) and (dated := preview.date_positions()):
            logging.getLogger("llamakv").warning(_DATED_PIN, dated.start, pin, datetime.date.today())
    return prompt, call.report()


def check_on_disk(runner: CallRunner, prompt: Prompt) -> None:
    """Raise unless another process would find all of a warmed prompt."""
    runner.flush()
    identity, family, store = runner.model.identity(), runner.model.family, runner.model.store
    if identity is None or family is None:
        raise LlamaKVError("nothing was stored, since this model runs uncached")
    matcher = Matcher(disk_view(store), PrefixKeys(identity.key, prompt.tokens))
    if (stored := matcher.resumable_length(family, len(prompt.tokens))) < len(prompt.tokens):
        _check_not_purged(store, 0)
        raise LlamaKVError(
            f"only {stored:,} of {len(prompt.tokens):,} tokens are on disk; raise its budget of "
            f"{format_size(read_budgets(store.layout).disk_bytes)}, or free some space"
        )


def _warm_and_pin(
    runner: CallRunner,
    live: LiveContext,
    prefiller: Prefiller,
    call: LlamaCall,
    prompt: Prompt,
    name: str,
    *,
    replaces: bool,
) -> None:
    check_pin_name(name)
    identity, store, family = runner.model.identity(), runner.model.store, live.memory.family
    if identity is None or call.private:
        raise LlamaKVError("nothing can be pinned while the model runs uncached or inside private()")
    matcher = Matcher(store, PrefixKeys(identity.key, prompt.tokens))
    fixed_bytes, bytes_per_token = runner.between_calls(lambda: _measure(live))
    sizes = {piece.key: (piece.end - piece.start) * bytes_per_token for piece in matcher.match(family.grid)}
    needed_bytes = fixed_bytes + bytes_per_token * prompt.cells
    replaced = {identity.settings["namespace"]} if replaces else set()
    store.transact(
        lambda transaction: make_room(transaction, name, needed_bytes, already_stored=sizes, replaced=replaced)
    )

    runner.run(call, lambda: _prepare_exactly(live, prefiller, call, prompt))
    _check_not_purged(store, call.writer.since)
    pin_prefix(store, name, identity, family, prompt.tokens, needed_bytes, replaces=replaces)


def _check_not_purged(store: Store, since: int) -> None:
    store.notice_removals()
    if store.purges_seen != since:
        raise LlamaKVError("`clear` or `forget` ran meanwhile, so the rest was not stored; warm it again")


def _measure(live: LiveContext) -> tuple[int, int]:
    """The size of a sequence's state, as a fixed part and a part for each token. This empties the context."""
    sizes = []
    live.clear()
    for _ in range(2):
        live.decode([0])
        sizes.append(live.memory.sequence_bytes())
    live.clear()
    return sizes[0], sizes[1] - sizes[0]


def _prepare_exactly(live: LiveContext, prefiller: Prefiller, call: LlamaCall, prompt: Prompt) -> None:
    """A sliding window forgets cells, so there each is restored and saved before the next."""
    family, length = live.memory.family, len(prompt.tokens)
    ends = [min(end, length) for _, end in blocks(prompt.tokens, family.grid)] if family.window else [length]
    stats, ram_tokens, disk_tokens = call.stats, 0, 0
    for end in ends:
        plan = prefiller.prepare(call, Prompt(prompt.tokens[:end], prompt.media), end)
        prefiller.save_due(call)
        ram_tokens, disk_tokens = ram_tokens + plan.tokens_from("ram"), disk_tokens + plan.tokens_from("disk")
    stats.prompt_tokens, stats.cached_tokens = length, ram_tokens + disk_tokens
    stats.ram_tokens, stats.disk_tokens = ram_tokens, disk_tokens
