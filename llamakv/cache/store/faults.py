"""Faults of the cache directory, and how they are reported."""

import logging
import math
import time

from llamakv.errors import LlamaKVError

_QUIET_SECONDS = 60.0
logger = logging.getLogger("llamakv")


class DamagedError(Exception):
    """A stored file is not what was written."""


class NewerFormatError(LlamaKVError):
    """The directory is in a format that only a later release of llamakv can read."""


class FaultLog:
    """Logs at most one warning a minute on each topic, since one fault can break many files or fail many writes."""

    def __init__(self) -> None:
        self._warned_at: dict[str, float] = {}

    def warn(self, topic: str, message: str) -> None:
        """Log `message` as a warning, or at debug level if `topic` has had a warning lately."""
        now = time.monotonic()
        if now - self._warned_at.get(topic, -math.inf) < _QUIET_SECONDS:
            logger.debug("%s", message)
        else:
            self._warned_at[topic] = now
            logger.warning("%s", message)

    def damage(self, what: object, problem: object) -> None:
        """Warn that `what`, a file or an entry, is damaged."""
        self.warn("damage", f"{what} is damaged ({problem}); it will be rebuilt")
