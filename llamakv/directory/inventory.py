"""What a store holds, read from the entries' own headers."""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llamakv.errors import LlamaKVError
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.store.accounts import Usage
from llamakv.store.entryfile import bytes_on_disk
from llamakv.store.index import IndexDatabase
from llamakv.store.layout import CacheLayout
from llamakv.store.pins import Pin, read_pins
from llamakv.store.ram import bytes_in_ram
from llamakv.store.record import Record, is_key, kind_of
from llamakv.store.store import Store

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


def bytes_besides_prefixes(layout: CacheLayout) -> dict[str, int]:
    """Returns the size on disk of the results, values, states and encodings, by kind."""
    sizes: dict[str, int] = defaultdict(int)
    for kind in (kinds.RESULT, kinds.VALUE, kinds.STATE, kinds.ENCODING):
        for key in layout.stored_keys(kind):
            with suppress(OSError):
                sizes[kind] += os.stat(layout.entry(key)).st_size
    return sizes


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
