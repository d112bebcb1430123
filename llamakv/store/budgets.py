"""The budgets that a cache directory remembers."""

from contextlib import suppress
from typing import NamedTuple

from llamakv.store.faults import DamagedError
from llamakv.store.layout import Document, Layout, read_document

DEFAULT_RAM_BYTES = 2**30
DEFAULT_DISK_BYTES = 20 * 10**9


class Budgets(NamedTuple):
    ram_bytes: int = DEFAULT_RAM_BYTES
    disk_bytes: int = DEFAULT_DISK_BYTES

    @classmethod
    def from_settings(cls, settings: Document) -> "Budgets":
        return cls(**{name: size for name in cls._fields if isinstance(size := settings.get(name), int) and size >= 0})


def read_settings(layout: Layout) -> Document:
    """An unreadable settings file counts as none here. The next write reports and repairs it."""
    with suppress(OSError, DamagedError):
        return read_document(layout.settings) or {}
    return {}


def read_budgets(layout: Layout) -> Budgets:
    return Budgets.from_settings(read_settings(layout))
