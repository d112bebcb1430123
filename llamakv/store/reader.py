"""Reading the disk tier. A key is a file name, so this takes no lock, writes nothing and needs no index."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from llamakv.store import entryfile
from llamakv.store.faults import DamagedError, FaultLog
from llamakv.store.layout import CacheLayout
from llamakv.store.record import FoundEntry, Payload, Record

_Result = TypeVar("_Result")

# Below this, starting a thread costs more than checking the files in turn.
_OVERLAP_FROM_BYTES = 4 * 2**20
_ENTRIES_AHEAD = 3
# In /proc/<pid>/stat, counted from the field after the command's name.
_PROCESSOR_FIELD = 36


class DiskReader:
    def __init__(self, layout: CacheLayout, faults: FaultLog, on_damage: Callable[[str], None]) -> None:
        self._layout = layout
        self._faults = faults
        self._on_damage = on_damage

    def find(self, key: str) -> FoundEntry | None:
        def attempt(path: str) -> FoundEntry:
            header = entryfile.read_header(path)
            if header.record.key != key:
                raise DamagedError("it holds another key")
            return FoundEntry(header.record, "disk", header.payload_size)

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


def read_ahead(
    read: Callable[[FoundEntry], Payload | None], prefetch: Callable[[str], None], wanted: Sequence[FoundEntry]
) -> Generator[Payload | None, None, None]:
    """`read` of each in turn. Only a few files are mapped at a time, however many are wanted."""
    if sum(found.size for found in wanted[1:] if found.tier == "disk") < _OVERLAP_FROM_BYTES:
        yield from map(read, wanted)
        return

    def read_and_look_ahead(index: int) -> Payload | None:
        for following in wanted[index + 1 : index + 2]:
            prefetch(following.record.key)
        return read(wanted[index])

    reads: deque[Future[Payload | None]] = deque()
    with ThreadPoolExecutor(1, "llamakv-reader", _move_to, (_other_processors(),)) as pool:
        reads.extend(pool.submit(read_and_look_ahead, index) for index in range(1, len(wanted))[:_ENTRIES_AHEAD])
        yield read(wanted[0])
        for index in range(1 + _ENTRIES_AHEAD, len(wanted)):
            reads.append(pool.submit(read_and_look_ahead, index))
            yield reads.popleft().result()
        while reads:
            yield reads.popleft().result()


def _other_processors() -> set[int]:
    """Linux starts a short-lived thread on its creator's core and leaves it there, where nothing overlaps."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError, IndexError):
            fields = Path("/proc/thread-self/stat").read_bytes().rpartition(b")")[2].split()
            return os.sched_getaffinity(0) - {int(fields[_PROCESSOR_FIELD])}
    return set()


def _move_to(processors: set[int]) -> None:
    if sys.platform == "linux" and processors:
        with suppress(OSError):
            os.sched_setaffinity(0, processors)
