"""Sizes against budgets, and what the cache has saved."""

from collections import defaultdict
from dataclasses import dataclass

from llamakv.directory.inventory import Holding, current_pins, holdings, is_bookkeeping, model_names, short_id
from llamakv.prefix.stats import Counters
from llamakv.store.layout import read_budgets
from llamakv.store.store import Store


@dataclass(frozen=True)
class TierStats:
    used_bytes: int
    budget_bytes: int
    entries: int
    tokens_served: int


@dataclass(frozen=True)
class ModelStats:
    name: str
    id: str
    ram_bytes: int
    disk_bytes: int
    entries: int
    calls: int
    hit_rate: float


@dataclass(frozen=True)
class Stats:
    """`hit_rate` is the share of prompt tokens that were not decoded. The RAM tier is this process's own."""

    directory: str
    ram: TierStats
    disk: TierStats
    models: list[ModelStats]
    pins: dict[str, int]
    calls: int
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float
    estimated_seconds_saved: float
    """By reusing prompts."""
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    draft_seconds_saved: float = 0.0


def _hit_rate(counters: Counters) -> float:
    return counters.cached_tokens / counters.prompt_tokens if counters.prompt_tokens else 0.0


def _stored_tallies(store: Store) -> dict[str, Counters]:
    if not (store.writes_disk and store.layout.home.is_dir()):
        return {}
    try:
        counters = store.transact(lambda transaction: transaction.accounts.read_json("counters"))
    except OSError as error:
        store.faults.warn("disk", f"the counts of calls and tokens cannot be read ({error})")
        return {}
    return {owner: Counters.from_mapping(counts) for owner, counts in counters.items()}


def gather_stats(store: Store, own_counters: dict[str, Counters]) -> Stats:
    """`own_counters` stand in where the directory keeps no counts: it is off, read-only or out of reach."""
    counters_by_model, held = _stored_tallies(store) or own_counters, holdings(store)
    total = Counters()
    for counters in counters_by_model.values():
        total.add(counters)
    content = [holding for key, holding in held.items() if not is_bookkeeping(key)]
    by_owner: dict[str, list[Holding]] = defaultdict(list)
    for holding in content:
        by_owner[holding.record.owner].append(holding)
    names = model_names(store)
    models = [
        ModelStats(
            names[owner],
            short_id(owner),
            sum(holding.ram_bytes for holding in owned),
            sum(holding.disk_bytes for holding in owned),
            len(owned),
            counters_by_model.get(owner, Counters()).calls,
            _hit_rate(counters_by_model.get(owner, Counters())),
        )
        for owner, owned in by_owner.items()
    ]
    has_disk = store.reads_disk and store.layout.home.is_dir()
    disk_bytes = sum(holding.disk_bytes for holding in held.values()) + store.layout.overhead_bytes() if has_disk else 0
    disk_budget = read_budgets(store.layout).disk_bytes if store.reads_disk else 0
    pins = current_pins(store)
    return Stats(
        str(store.layout.root),
        TierStats(
            store.ram.accounts.bytes_used(), store.ram.budget, sum(h.ram_bytes > 0 for h in content), total.ram_tokens
        ),
        TierStats(disk_bytes, disk_budget, sum(h.disk_bytes > 0 for h in content), total.disk_tokens),
        sorted(models, key=lambda model: (-model.disk_bytes, model.id)),
        {name: sum(held[key].disk_bytes for key in pin.keys if key in held) for name, pin in pins.items()},
        total.calls,
        total.prompt_tokens,
        total.cached_tokens,
        _hit_rate(total),
        sum(counters.seconds_saved for counters in counters_by_model.values()),
        total.accepted_draft_tokens,
        total.rejected_draft_tokens,
        total.draft_seconds_saved,
    )
