"""This process and the operating system: its cores, its memory and its threads, and what a fork does to it.

A forked child has only the thread that forked, so the locks that other threads held, and their work, must start afresh.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol, TypeVar

_Result = TypeVar("_Result")

# A container sees its own control group here. Version 2 and version 1 name the limit and what is in use differently.
_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


class Restartable(Protocol):
    """An object that has locks or threads, and can start afresh without them."""

    def restart_in_child(self) -> None: ...


_registered: "weakref.WeakSet[Restartable]" = weakref.WeakSet()


def restart_after_fork(owner: Restartable) -> None:
    """Have `owner.restart_in_child` called after each fork, for as long as `owner` lives."""
    _registered.add(owner)


def _restart_all() -> None:
    for owner in list(_registered):
        owner.restart_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)


def future_of(work: Callable[[], _Result], *, on_thread: str | None, daemon: bool | None = None) -> Future[_Result]:
    """Run `work` on a new thread of this name, or else at once, and return the future of its result."""
    future: Future[_Result] = Future()
    # Ctrl-C must reach the caller, but whatever ends another thread must not leave its future open.
    caught = BaseException if on_thread else Exception

    def run() -> None:
        try:
            future.set_result(work())
        except caught as error:
            future.set_exception(error)

    if on_thread:
        threading.Thread(target=run, name=on_thread, daemon=daemon).start()
    else:
        run()
    return future


def usable_cores() -> int:
    """Return how many cores this process may keep busy, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_words("cpu.max") or _cgroup_words("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if quota and quota[0].isdecimal():
        return min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def available_memory() -> int:
    """Return how many more bytes of RAM this process may take, within its container's limit.

    Cached file pages count as available, since the system gives them back.
    """
    import psutil

    available = int(psutil.virtual_memory().available)
    for limit_file, stat_file, used_key in _MEMORY_FILES:
        limit, stat = _cgroup_words(limit_file), _cgroup_words(stat_file)
        if limit and limit[0].isdecimal() and used_key in stat:
            available = min(available, int(limit[0]) - int(stat[stat.index(used_key) + 1]))
    return max(0, available)


def _cgroup_words(*names: str) -> list[str]:
    """Return the words in these files of the process's control group, or none if it has no such files."""
    try:
        return [word for name in names for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
