"""`Link`: one model's use of a remote. No fault of the remote is raised from here: it costs a miss and one warning."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.packing import has_loss
from llamakv.cache.prefix.restore import PrefillSpeed
from llamakv.cache.prefix.tokens import Tokens
from llamakv.cache.remote.bucket import Bucket, DamagedObjectError, RemoteError, all_at_once, in_background
from llamakv.cache.remote.fetch import Transfer, Wanted
from llamakv.cache.remote.objects import PINNED, RECENT, PrefixNames, encode, spans_of, stored_parts
from llamakv.cache.store.faults import logger
from llamakv.cache.store.store import Store
from llamakv.process import restart_after_fork

LEAST_FETCHED_TOKENS = 256
"""A prompt that lacks fewer tokens than this is not worth a round trip."""
_PAUSE_SECONDS = 60.0
_QUIET_SECONDS = 3600.0
_NOTICED_SECONDS = 3.0
_MOST_QUEUED_PREFIXES = 256
_MOST_REMEMBERED_NAMES = 2**16
# A lifecycle rule may remove an object, so that it is there is not believed for long.
_REMEMBERED_SECONDS = 600.0


class Offer(NamedTuple):
    """A prefix in the local store that is to be uploaded."""

    store: Store
    identity: Identity
    family: MemoryFamily
    tokens: Tokens
    checkpoints: Sequence[int]


class Link:
    """Fetches prompts from a remote, and with `writes`, uploads what the model computes.

    Args:
        speed: How fast the model has prefilled in this process.
        measure: Returns the seconds that prefill takes for a token, for a process that has prefilled nothing yet.
    """

    def __init__(self, url: str, speed: PrefillSpeed, measure: Callable[[], float], *, writes: bool) -> None:
        self.writes = writes
        self._bucket = Bucket(url, writes=writes)
        self._speed = speed
        self._measure = measure
        self._paused_until = 0.0
        self._warned_at = -math.inf
        self._is_known_to_be_used = writes
        self._uploaded_at: dict[str, float] = {}
        self.restart_in_child()
        restart_after_fork(self)

    def restart_in_child(self) -> None:
        """Start with no thread and nothing queued, as a forked child must."""
        self._lock = threading.Lock()
        self._offers: deque[Offer] = deque(maxlen=_MOST_QUEUED_PREFIXES)
        self._uploader: Future[None] | None = None
        self._measured: Future[float] | None = None
        self._given_up: Future[None] | None = None

    @property
    def is_paused(self) -> bool:
        """Whether the remote is left alone, because it has failed lately, or a fetch that was given up still waits."""
        return time.monotonic() < self._paused_until or not (self._given_up is None or self._given_up.done())

    def fetch(self, store: Store, most_tokens: int, find_wanted: Callable[[], Wanted | None]) -> Transfer:
        """Start to fetch a prompt. `find_wanted` runs on the fetch's thread, since it may wait for a hash."""
        is_speed_known = self._measured is not None or self._speed.most_seconds_per_token(0) < math.inf
        transfer = Transfer(most_tokens, self._seconds_per_token, self._note_slowness, is_speed_known=is_speed_known)

        def run() -> None:
            try:
                if wanted := find_wanted():
                    was_found = transfer.run(self._bucket, store, wanted)
                    if not (was_found or self._is_known_to_be_used):
                        self._warn_if_unused()
                    self._is_known_to_be_used = True
            except Exception as error:
                self._fail(error)

        transfer.task = in_background(run)
        return transfer

    def offer(self, offer: Offer) -> None:
        """Have a prefix uploaded in the background. If too many are waiting, the oldest is dropped."""
        if self.is_paused or len(offer.tokens) < LEAST_FETCHED_TOKENS:
            return
        with self._lock:
            self._offers.append(offer)
            self._uploader = self._uploader or in_background(self._upload_all)

    def flush(self) -> None:
        """Wait until the uploads have ended, or the remote has failed."""
        try:
            if (uploader := self._uploader) and not self.is_paused and wait([uploader], _NOTICED_SECONDS).not_done:
                logger.warning("waiting for the uploads to %s; Ctrl-C drops them", self._bucket.label)
            while (uploader := self._uploader) and time.monotonic() >= self._paused_until:
                wait([uploader], 0.1)
        except KeyboardInterrupt:
            self._offers.clear()
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise

    def _upload_all(self) -> None:
        while True:
            with self._lock:
                if not self._offers:
                    self._uploader = None
                    return
                offer = self._offers.popleft()
            try:
                self._upload(offer)
            except Exception as error:
                self._offers.clear()
                self._fail(error)

    def _upload(self, offer: Offer) -> None:
        names = PrefixNames(self._bucket, offer.identity, offer.tokens)
        checkpoints = [position for position in offer.checkpoints if position >= LEAST_FETCHED_TOKENS]
        for span in spans_of(offer.tokens, offer.family.grid, checkpoints):
            name = names.of(span)
            if time.monotonic() - self._uploaded_at.get(name, -math.inf) < _REMEMBERED_SECONDS:
                continue
            if not any(all_at_once(self._bucket.has, (f"{area}/{name}" for area in (PINNED, RECENT)))):
                offer.store.notice_removals()  # What a user has had removed must not leave the machine now.
                parts = stored_parts(offer.store, offer.identity, offer.tokens, span)
                if parts is None or any(has_loss(part.payload, offer.family.name) for part in parts):
                    return
                self._bucket.mark_as_used()
                self._bucket.put(f"{RECENT}/{name}", encode(parts))
                if not span.is_block:
                    self._bucket.write_index(f"{RECENT}/{names.endings_after(span.start)}")
            if len(self._uploaded_at) >= _MOST_REMEMBERED_NAMES:
                self._uploaded_at.clear()
            self._uploaded_at[name] = time.monotonic()

    def _seconds_per_token(self) -> Future[float]:
        known: Future[float] = Future()
        known.set_result(self._speed.most_seconds_per_token(0))
        if known.result() < math.inf:
            return known
        self._measured = self._measured or in_background(self._measure)
        return self._measured

    def _warn_if_unused(self) -> None:
        if reason := self._bucket.why_unused():
            self._warn(reason)

    def _note_slowness(self, transfer: Transfer) -> None:
        if not transfer.has_answer:
            self._given_up = transfer.task
        self._warn(f"the remote {self._bucket.label} is slower than prefill just now, so the prompt is computed")

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, DamagedObjectError):
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        self._warn(f"{error if isinstance(error, RemoteError) else repr(error)}; going on without the remote")

    def _warn(self, message: str) -> None:
        """Log the first fault as a warning. A process that runs for long hears of another after an hour."""
        is_news = time.monotonic() - self._warned_at > _QUIET_SECONDS
        if is_news:
            self._warned_at = time.monotonic()
        (logger.warning if is_news else logger.debug)("%s", message)
