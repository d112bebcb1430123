"""Resets objects in the child of a fork.

A child has only the thread that forked, so the locks that other threads held, and their work, must start afresh.
"""

import os
import weakref
from typing import Protocol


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
