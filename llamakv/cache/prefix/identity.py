"""A model's identity: everything besides the tokens that changes the KV."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llamakv.cache import kinds
from llamakv.cache.store.entry import Entry, Record, make_key
from llamakv.cache.store.store import Store


@dataclass(frozen=True)
class Identity:
    """The weights, adapters, KV types, namespace and other settings under which KV was computed.

    Every key of a prefix is a hash that begins with the identity's key, so two identities never share an entry.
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
