"""`stats`, and the readings of a store that the other commands share: its entries, identities, usage and pins."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from llamakv.cache import kinds
from llamakv.cache.manage.recipes import owner_in
from llamakv.cache.prefix.identity import Identity, rules_under
from llamakv.cache.prefix.stats import Counters
from llamakv.cache.store.entry import Record, bytes_on_disk, is_key, is_packed, kind_of
from llamakv.cache.store.layout import read_budgets
from llamakv.cache.store.pins import Pin, read_pins
from llamakv.cache.store.ram import bytes_in_ram
from llamakv.cache.store.store import Store
from llamakv.cache.store.usage import IndexDatabase, Usage
from llamakv.errors import LlamaKVError

_SHORT_ID_CHARACTERS = 8

RevisionFinder = Callable[[], str | None]
"""Returns the revision of the installed llama.cpp, or None if that is unknown. It is slow the first time."""


@dataclass(frozen=True)
class TierStats:
    """The size and use of the RAM or the disk tier. `tokens_served` counts the prompt tokens restored from it."""

    used_bytes: int
    budget_bytes: int
    entries: int
    tokens_served: int


@dataclass(frozen=True)
class ModelStats:
    """The size and use of one identity's entries."""

    name: str
    id: str
    ram_bytes: int
    disk_bytes: int
    entries: int
    calls: int
    hit_rate: float
    settings: dict[str, Any] = field(default_factory=dict, hash=False)
    """Those of its settings in which it differs from another identity of the same model."""
    is_outdated: bool = False
    """Whether another llama.cpp made these entries, so that this one cannot use them."""


@dataclass(frozen=True)
class Stats:
    """What a cache holds and has saved.

    `hit_rate` is the share of prompt tokens that skipped prefill. The RAM tier is this process's own.
    """

    directory: str
    ram: TierStats
    disk: TierStats
    models: list[ModelStats]
    pins: dict[str, int]
    """The size of each pin on disk, by name."""
    calls: int
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float
    estimated_seconds_saved: float
    """The time that reusing prompts has saved. What drafts have saved is counted apart."""
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    draft_seconds_saved: float = 0.0
    outdated_pins: list[str] = field(default_factory=list)
    """The pins that another llama.cpp made, which `llamakv warm --pins` computes again."""
    remote_tokens: int = 0
    """The prompt tokens that were fetched from a remote."""
    packed_entries: int = 0
    packed_bytes: int = 0
    """The size on disk of the entries that are packed, which have a small loss."""
    packed_pins: list[str] = field(default_factory=list)


class StoredEntry(NamedTuple):
    """An entry's record, and the space that it takes in each tier. That is 0 in a tier that lacks it."""

    record: Record
    ram_bytes: int
    disk_bytes: int
    is_packed: bool = False


def gather_stats(store: Store, own_counters: dict[str, Counters], revision: RevisionFinder) -> Stats:
    """Return a store's statistics. `own_counters` stand in where the directory is off, read-only or out of reach."""
    counters_by_owner = stored_counters(store) or own_counters
    total = Counters()
    for counters in counters_by_owner.values():
        total.add(counters)
    entries = stored_entries(store)
    content = [entry for key, entry in entries.items() if not is_bookkeeping(key)]
    in_ram = [entry for entry in content if entry.ram_bytes]
    on_disk = [entry for entry in content if entry.disk_bytes]
    has_disk = store.reads_disk and store.layout.home.is_dir()
    disk_bytes = sum(entry.disk_bytes for entry in entries.values()) + store.layout.overhead_bytes() if has_disk else 0
    disk_budget = read_budgets(store.layout).disk_bytes if store.reads_disk else 0
    pins = current_pins(store)
    packed = {entry.record.key: entry.disk_bytes for entry in on_disk if entry.is_packed}
    return Stats(
        str(store.layout.root),
        TierStats(store.ram.index.bytes_used(), store.ram.budget, len(in_ram), total.ram_tokens),
        TierStats(disk_bytes, disk_budget, len(on_disk), total.disk_tokens),
        sorted(
            _model_stats(store, content, counters_by_owner, revision), key=lambda model: (-model.disk_bytes, model.id)
        ),
        {name: sum(entries[key].disk_bytes for key in pin.keys if key in entries) for name, pin in pins.items()},
        total.calls,
        total.prompt_tokens,
        total.cached_tokens,
        _hit_rate(total),
        sum(counters.seconds_saved for counters in counters_by_owner.values()),
        total.accepted_draft_tokens,
        total.rejected_draft_tokens,
        total.draft_seconds_saved,
        outdated_pins(store, pins, revision),
        total.remote_tokens,
        len(packed),
        sum(packed.values()),
        [name for name, pin in pins.items() if any(key in packed for chain in pin.chains for key in chain)],
    )


def outdated_pins(store: Store, pins: Mapping[str, Pin], revision: RevisionFinder) -> list[str]:
    """Return the names of the pins that have a prompt which another llama.cpp computed."""

    def is_outdated(chain: list[str]) -> bool:
        identity = Identity.stored(store, owner_in(chain))
        return identity is not None and identity.is_outdated(revision())

    return [name for name, pin in pins.items() if any(map(is_outdated, pin.chains))]


def _model_stats(
    store: Store, content: list[StoredEntry], by_owner: dict[str, Counters], revision: RevisionFinder
) -> Iterator[ModelStats]:
    """Yield the statistics of each identity that has entries in `content`, given the counters `by_owner`."""
    known, names = identities(store), model_names(store)
    owner_of = attrgetter("record.owner")
    owners = set(map(owner_of, content))
    differing = _differing_settings([identity for key, identity in known.items() if key in owners])
    for owner, group in groupby(sorted(content, key=owner_of), owner_of):
        owned, identity = list(group), known.get(owner)
        sizes = sum(entry.ram_bytes for entry in owned), sum(entry.disk_bytes for entry in owned)
        counters = Counters()
        counters.add(by_owner.get(owner, Counters()))
        if identity and identity.twin and identity.twin.key not in owners:  # It has used only these entries.
            counters.add(by_owner.get(identity.twin.key, Counters()))
        settings = {name: identity.settings.get(name) for name in differing[identity.name]} if identity else {}
        is_outdated = identity is not None and identity.is_outdated(revision())
        yield ModelStats(
            names[owner],
            short_id(owner),
            *sizes,
            len(owned),
            counters.calls,
            _hit_rate(counters),
            settings,
            is_outdated,
        )


def _differing_settings(known: list[Identity]) -> defaultdict[str, list[str]]:
    """Return, by a model's name, the settings in which its identities differ."""
    differing = defaultdict[str, list[str]](list)
    for name, group in groupby(sorted(known, key=attrgetter("name")), attrgetter("name")):
        of_model = list(group)
        of_kv = [identity for identity in of_model if not identity.has_scores]
        names = {setting for identity in of_kv for setting in identity.differences(of_kv[0])}
        differing[name] = sorted(names | {"memory"} if len(of_kv) < len(of_model) else names)
    return differing


def stored_counters(store: Store) -> dict[str, Counters]:
    """Return the directory's counters by identity, which are none if its index cannot be written."""
    if not (store.writes_disk and store.layout.home.is_dir()):
        return {}
    try:
        counters = store.transact(lambda transaction: transaction.index.read_json("counters"))
    except OSError as error:
        store.faults.warn("disk", f"the counts of calls and tokens cannot be read ({error})")
        return {}
    return {owner: Counters.from_mapping(counts) for owner, counts in counters.items()}


def _hit_rate(counters: Counters) -> float:
    return counters.cached_tokens / counters.prompt_tokens if counters.prompt_tokens else 0.0


def open_directory(directory: Path, revision: RevisionFinder = lambda: None) -> Store:
    """Open a cache directory in order to manage it, whatever its budget."""
    return Store(directory, rules=rules_under(revision), even_without_budget=True)


def stored_entries(store: Store, known: Mapping[str, StoredEntry] | None = None) -> dict[str, StoredEntry]:
    """Return what both tiers hold, by key. The files whose keys are in `known` are not read again."""
    entries = {
        key: StoredEntry(entry.record, bytes_in_ram(entry), 0, is_packed(entry.payload))
        for key, entry in list(store.ram.entries.items())
    }
    if not store.reads_disk:
        return entries
    for key in filter(is_key, store.layout.stored_keys()):
        if known and key in known:
            entries[key] = known[key]
            continue
        for found in store.find(key):
            if found.tier == "disk":
                ram_bytes = entries[key].ram_bytes if key in entries else 0
                disk_bytes = bytes_on_disk(found.record, found.size)
                entries[key] = StoredEntry(found.record, ram_bytes, disk_bytes, found.is_packed)
    return entries


def identities(store: Store) -> dict[str, Identity]:
    """Return the stored identities by key."""
    keys = sorted(store.stored_keys(kinds.MODEL))
    return {key: identity for key in keys if (identity := Identity.stored(store, key))}


def model_names(store: Store) -> defaultdict[str, str]:
    """Return each identity's model name by its key, with a stand-in for any other key."""
    return defaultdict(lambda: "(no model)", {owner: identity.name for owner, identity in identities(store).items()})


def owners_named(store: Store, model: str) -> set[str]:
    """Return the keys of the identities that a model's name, path or short id means. Raise if there are none."""
    known = identities(store)
    file = Path(model).name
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
    """Return each entry's row of the usage index. This reads a copy, so it works on read-only media too."""
    on_disk = IndexDatabase(store.layout.index).copy_in_memory().snapshot() if store.reads_disk else {}
    in_ram = dict(store.ram.index.rows)
    return in_ram | on_disk if store.writes_disk else on_disk | in_ram


def current_pins(store: Store) -> dict[str, Pin]:
    """Return the pins by name. They are read through the index if possible, since that restores a damaged pin file."""
    if not (store.reads_disk and store.layout.home.is_dir()):
        return {}
    with suppress(OSError):
        if store.writes_disk:
            return store.transact(lambda transaction: transaction.pins, patient=False)
    return read_pins(store.layout)[0]


def short_id(owner: str) -> str:
    """Return the id by which users tell apart the identities of one model file: other adapters, KV types and so on."""
    return owner.partition("/")[2][:_SHORT_ID_CHARACTERS]


def is_bookkeeping(key: str) -> bool:
    """Return whether an entry only serves other entries, so that reports do not count it."""
    return kind_of(key) in kinds.BOOKKEEPING
