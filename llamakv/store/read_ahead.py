"""Mapping and checking the next files on a second core, while the caller copies the last one."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from llamakv.store.record import Found, Payload

# Below this, starting a thread costs more than checking the files in turn.
_OVERLAP_FROM_BYTES = 4 * 2**20
_ENTRIES_AHEAD = 3
# In /proc/<pid>/stat, counted from the field after the command's name.
_PROCESSOR_FIELD = 36


def read_ahead(
    read: Callable[[Found], Payload | None], prefetch: Callable[[str], None], wanted: Sequence[Found]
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
