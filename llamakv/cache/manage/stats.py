"""What a store holds, read from the entries' own headers.

Sizes against budgets, and what the cache has saved.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.stats import Counters
from llamakv.cache.store.entry import Record, bytes_on_disk, is_key, kind_of
from llamakv.cache.store.layout import read_budgets
from llamakv.cache.store.pins import Pin, read_pins
from llamakv.cache.store.ram import bytes_in_ram
from llamakv.cache.store.store import Store
from llamakv.cache.store.usage import IndexDatabase, Usage
from llamakv.errors import LlamaKVError

_SHORT_ID_CHARACTERS = 8


class Holding(NamedTuple):
    record: Record
    ram_bytes: int
    disk_bytes: int


def holdings(store: Store, known: Mapping[str, Holding] | None = None) -> dict[str, Holding]:
    """Returns what both tiers hold. The files whose keys are in `known` are not read again."""
    held = {key: Holding(entry.record, bytes_in_ram(entry), 0) for key, entry in list(store.ram.entries.items())}
    for key in filter(is_key, store.layout.stored_keys() if store.reads_disk else ()):
        if known and key in known:
            held[key] = known[key]
            continue
        for found in store.find(key):
            if found.tier == "disk":
                ram_bytes = held[key].ram_bytes if key in held else 0
                held[key] = Holding(found.record, ram_bytes, bytes_on_disk(found.record, found.size))
    return held


def identities(store: Store) -> dict[str, Identity]:
    found = filter(None, map(store.first, sorted(store.stored_keys(kinds.MODEL))))
    return {each.record.key: identity for each in found if (identity := Identity.from_record(each.record))}


def model_names(store: Store) -> defaultdict[str, str]:
    """By owner."""
    return defaultdict(lambda: "(no model)", {owner: identity.name for owner, identity in identities(store).items()})


def owners_named(store: Store, model: str) -> set[str]:
    known, file = identities(store), Path(model).name
    # Ollama ignores case, and its names have a tag. Its `me/model:4b` is no path to `model:4b`.
    tagged = (model.lower(), f"{model.lower()}:latest")

    def is_meant(name: str) -> bool:
        is_tagged = ":" in name and not name.endswith(".gguf")
        return name.lower() in tagged if is_tagged else name in (model, file, f"{file}.gguf")

    owners = {key for key, each in known.items() if model == short_id(key) or is_meant(each.name)}
    if not owners:
        names = ", ".join(sorted({identity.name for identity in known.values()})) or "none"
        raise LlamaKVError(f"the cache holds nothing of the model {model!r}; it holds: {names}")
    return owners


def usages(store: Store) -> dict[str, Usage]:
    """From a copy of the index, which read-only media give too."""
    on_disk = IndexDatabase(store.layout.index).copy_in_memory().snapshot() if store.reads_disk else {}
    in_ram = dict(store.ram.accounts.rows)
    return in_ram | on_disk if store.writes_disk else on_disk | in_ram


def current_pins(store: Store) -> dict[str, Pin]:
    """Through the index where it is within reach, since that restores a damaged pin file."""
    if not (store.reads_disk and store.layout.home.is_dir()):
        return {}
    with suppress(OSError):
        if store.writes_disk:
            return store.transact(lambda transaction: transaction.pins, patient=False)
    return read_pins(store.layout)[0]


def short_id(owner: str) -> str:
    """Tells apart identities of one model file: other adapters, KV types and so on."""
    return owner.partition("/")[2][:_SHORT_ID_CHARACTERS]


def is_bookkeeping(key: str) -> bool:
    return kind_of(key) in kinds.BOOKKEEPING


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
        counters = store.transact(lambda transaction: transaction.index.read_json("counters"))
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
