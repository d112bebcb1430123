"""A model's identity: everything besides the tokens that changes the KV."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llamakv.cache import kinds
from llamakv.cache.prefix.memory import MAX_GRID
from llamakv.cache.store.entry import Entry, KindRules, Record, make_key
from llamakv.cache.store.store import Store

FLASH_ATTENTION = "flash attention"
REVISION = "llama.cpp revision"
_SCORES = "prompt scores"


@dataclass(frozen=True)
class Identity:
    """The weights, adapters, KV types, namespace and other settings under which KV was computed.

    Every key of a prefix is a hash that begins with the identity's key, so two identities never share an entry.
    Only an identity and its `twin` can go on from each other's prefixes.
    """

    name: str
    """The model's name, for people. It is not part of the key."""
    settings: dict[str, Any]
    file_entries: tuple[Entry, ...] = ()
    """The entries that remember the model's files. The first is the identity's parent, and so outlives it."""

    @cached_property
    def key(self) -> str:
        """The key of the entry that describes this identity, which is the `owner` of its other entries."""
        return make_key(kinds.MODEL, json.dumps(self.settings, sort_keys=True).encode())

    @cached_property
    def twin(self) -> "Identity | None":
        """The identity that differs only in flash attention, and so has the same KV. Exact mode has no twin."""
        if FLASH_ATTENTION not in self.settings or "exact" in self.settings:
            return None
        return replace(self, settings=self.settings | {FLASH_ATTENTION: not self.settings[FLASH_ATTENTION]})

    def for_scores(self, alternatives: int) -> "Identity":
        """Return the identity under which the log probabilities of this model's prompts are stored, in place of KV."""
        settings = {name: value for name, value in self.settings.items() if name != FLASH_ATTENTION}
        return replace(self, settings=settings | {"memory": _SCORES, "grid": MAX_GRID, "alternatives": alternatives})

    @property
    def has_scores(self) -> bool:
        return self.settings.get("memory") == _SCORES

    def is_outdated(self, revision: str | None) -> bool:
        """Return whether another llama.cpp than this one computed the KV. None means that the revision is unknown."""
        return revision is not None and self.settings.get(REVISION, revision) != revision

    @classmethod
    def stored(cls, store: Store, key: str) -> "Identity | None":
        """Return the identity that a store has under `key`, or None."""
        found = store.first(key)
        return cls.from_record(found.record) if found else None

    @classmethod
    def from_record(cls, record: Record) -> "Identity | None":
        """Return the identity that a stored record describes, or None if its note is malformed."""
        try:
            described = json.loads(record.note)
            return cls(str(described["name"]), dict(described["settings"]))
        except (ValueError, KeyError, TypeError):
            return None

    def register(self, store: Store) -> list[str]:
        """Store the entries that describe this identity, and return the keys of those that were there already."""
        parent = self.file_entries[0].record.key if self.file_entries else ""
        note = json.dumps({"name": self.name, "settings": self.settings}).encode()
        present = []
        for entry in (*self.file_entries, Entry(Record(self.key, parent, self.key, note), b"")):
            if store.first(entry.record.key):
                present.append(entry.record.key)
            else:
                store.put(entry)
        return present

    def differences(self, other: "Identity") -> list[str]:
        """Return the names of the settings in which two identities differ."""
        names = sorted(self.settings.keys() | other.settings.keys())
        return [name for name in names if self.settings.get(name) != other.settings.get(name)]


def rules_under(revision: Callable[[], str | None]) -> dict[str, KindRules]:
    """Return a store's rules, by which the entries of any other llama.cpp than this one are evicted first."""
    from llamakv.cache.prefix.packer import pack_stored  # That module imports this one.

    def is_obsolete(record: Record) -> bool:
        identity = Identity.from_record(record)
        return identity is not None and identity.is_outdated(revision())

    packable = dict.fromkeys(kinds.RANGES, KindRules(pack=pack_stored))
    return kinds.RULES | packable | {kinds.MODEL: KindRules(is_obsolete=is_obsolete)}
