"""Pins, which are named sets of keys that eviction leaves alone, and their files."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from llamakv.cache.store.entry import is_key
from llamakv.cache.store.faults import DamagedError
from llamakv.cache.store.layout import CacheLayout, JsonDocument, list_names, read_document, write_document
from llamakv.errors import LlamaKVError

_MAX_NAME_CHARACTERS = 200


@dataclass
class Pin:
    """A name under which prefixes are kept from eviction."""

    name: str
    keys: list[str] = field(default_factory=list)
    """Every entry that is kept. A lookup can pass through a segment that goes on with another prompt's text."""
    chains: list[list[str]] = field(default_factory=list)
    """For each pinned prefix, the keys that an export carries, parents first. They hold no other prompt's text."""

    @classmethod
    def from_document(cls, document: JsonDocument) -> "Pin":
        """Return the pin that a stored document describes, or raise DamagedError."""
        try:
            pin = cls(document["name"], list(document["keys"]), [list(chain) for chain in document["chains"]])
            check_pin_name(pin.name)
        except (KeyError, TypeError, LlamaKVError) as error:
            raise DamagedError("it does not describe a pin") from error
        if not all(is_key(key) for keys in (pin.keys, *pin.chains) for key in keys):
            raise DamagedError("it names an invalid key")
        return pin

    def merged(self, other: "Pin") -> "Pin":
        """Return a pin of this name that has the prefixes of both."""
        chains = self.chains + [chain for chain in other.chains if chain not in self.chains]
        return Pin(self.name, list(dict.fromkeys(self.keys + other.keys)), chains)


def check_pin_name(name: str) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _MAX_NAME_CHARACTERS):
        raise LlamaKVError(f"{name!r} is not a pin name; use 1 to {_MAX_NAME_CHARACTERS} printable characters")


def pin_path(layout: CacheLayout, name: str) -> Path:
    """Return the path of a pin's file."""
    # Names are free text, and file systems fold case and reserve characters.
    return layout.pins / f"{hashlib.blake2b(name.encode(errors='replace'), digest_size=16).hexdigest()}.json"


def read_pins(layout: CacheLayout) -> tuple[dict[str, Pin], list[Path]]:
    """Return the pins by name, and the paths of the pin files that are damaged."""
    pins, damaged = {}, []
    for path in (layout.pins / name for name in list_names(layout.pins) if name.endswith(".json")):
        try:
            if document := read_document(path):
                pin = Pin.from_document(document)
                pins[pin.name] = pin
        except DamagedError:
            damaged.append(path)
    return dict(sorted(pins.items())), damaged


def write_pin(layout: CacheLayout, pin: Pin) -> None:
    write_document(pin_path(layout, pin.name), asdict(pin))


def pin_named(pins: Mapping[str, Pin], name: str) -> Pin:
    """Return the pin of this name, or raise an error that lists the pins there are."""
    if name not in pins:
        raise LlamaKVError(f"there is no pin named {name!r}; the pins are: {', '.join(pins) or 'none'}")
    return pins[name]
