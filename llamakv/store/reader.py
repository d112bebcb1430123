"""Reading the disk tier. A key is a file name, so this takes no lock, writes nothing and needs no index."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from llamakv.store import entryfile
from llamakv.store.faults import DamagedError, FaultLog
from llamakv.store.layout import Layout
from llamakv.store.record import Found, Record

_Result = TypeVar("_Result")


class DiskReader:
    def __init__(self, layout: Layout, faults: FaultLog, on_damage: Callable[[str], None]) -> None:
        self._layout = layout
        self._faults = faults
        self._on_damage = on_damage

    def find(self, key: str) -> Found | None:
        def attempt(path: str) -> Found:
            header = entryfile.read_header(path)
            if header.record.key != key:
                raise DamagedError("it holds another key")
            return Found(header.record, "disk", header.payload_size)

        return self._guarded(key, attempt)

    def read(self, record: Record) -> memoryview | None:
        """The checked payload, or None if the file has gone, is damaged or now holds another record."""

        def attempt(path: str) -> memoryview | None:
            stored, payload = entryfile.parse(entryfile.map_file(path))
            return payload if stored == record else None

        return self._guarded(record.key, attempt)

    def prefetch(self, key: str) -> None:
        """Ask the kernel to start reading a file that will be needed soon."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), open(self._layout.entry(key), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def _guarded(self, key: str, attempt: Callable[[str], _Result]) -> _Result | None:
        path = self._layout.entry(key)
        try:
            return attempt(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (DamagedError, IsADirectoryError) as error:
            self._faults.damage(path, error)
            self._on_damage(key)
        except OSError as error:
            self._faults.warn("disk", f"cannot read the cache in {self._layout.root} ({error}); going on without it")
        return None
