"""Copies the longest prefix of a prompt from a remote into the local store, for as long as that beats prefill.

Nothing is predicted. The request that waits keeps an account: each token that arrives earns the time that its prefill
would have taken. Once the wait is longer than those earnings and a small allowance, it gives up, and uses what it has.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple, TypeVar

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys, branch_off, checkpoint_kind, matched_length
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.tokens import Tokens, blocks
from llamakv.cache.remote.bucket import Bucket, all_at_once, in_background
from llamakv.cache.remote.objects import AREAS, ObjectPart, PrefixNames, Span, decode, spans_of
from llamakv.cache.store.entry import Entry, Payload, Record
from llamakv.cache.store.store import Store

_Answer = TypeVar("_Answer")
_Ask = Callable[[Callable[[str], Any], Iterable[str]], list[Any]]

# The allowance is this long, and this share of the prefill that a fetch could save.
_ALLOWANCE_SECONDS = 0.05
_ALLOWANCE_SHARE = 0.025
# Nothing can be asked until the weights are hashed. That happens once on a machine, and may take this share.
_HASHING_SHARE = 0.25
# An arriving token earns a little less than its prefill, since it must still be stored and restored.
_EARNED_SHARE = 0.9
# Measuring the prefill takes a moment of the CPU, so a fetch that is over sooner than this does without.
_UNJUDGED_SECONDS = 0.25
_PROBED_BLOCKS = 16
_FIRST_INDEXES = 8
_LATER_INDEXES = 32
_MOST_DOWNLOADS = 4


class Wanted(NamedTuple):
    """A prompt that the local cache has too little of."""

    identity: Identity
    """The identity under which the local store keeps this prompt."""
    family: MemoryFamily
    tokens: Tokens
    have: int
    """How many of its tokens need no prefill as it is."""
    limit: int
    """The most tokens that it can reuse."""
    origin: WriteOrigin
    can_load: Callable[[Payload], bool]
    """Says whether the model can use a range, which may come from the other setting of flash attention."""


class _StoppedError(Exception):
    """Nobody waits for the fetch any more."""


class Transfer:
    """One request's fetch, which runs on other threads. The request asks `is_over` until that says so.

    Args:
        tokens: How many tokens the fetch could save at most.
        seconds_per_token: Returns the future of what prefill takes for a token.
        is_speed_known: Whether asking for that costs nothing.
        on_slow: Is called if the fetch is given up for its speed.
    """

    def __init__(
        self,
        tokens: int,
        seconds_per_token: Callable[[], Future[float]],
        on_slow: Callable[["Transfer"], None],
        *,
        is_speed_known: bool,
    ) -> None:
        self.total = 0
        """How many tokens are being fetched, once the lookup has found that out."""
        self.fetched = range(0)
        """The positions that the local store has gained."""
        self.task: Future[None] = Future()
        self._most_tokens = tokens
        self._measure = seconds_per_token
        self._speed = seconds_per_token() if is_speed_known else None
        self._on_slow = on_slow
        self._started_at = time.perf_counter()
        self._arrived: dict[Span, float] = {}
        self._is_stopped = False
        self.has_answer = False
        self._has_asked = self._has_ended = self._has_found = False
        self._excused_seconds = 0.0
        self._weights: dict[Span, float] = {}
        """How many tokens each object stands for."""

    @property
    def done(self) -> int:
        """How many tokens have arrived."""
        return int(sum(list(self._arrived.values())))

    def is_over(self, wait_seconds: float = 0.0) -> bool:
        """Return whether the request should go on, because the fetch has ended or has fallen behind prefill."""
        if self._is_stopped or wait([self.task], wait_seconds).done:
            return True
        if self._elapsed > _UNJUDGED_SECONDS and self._speed is None:
            self._speed = self._measure()
        has_asked = self._has_asked
        share = _ALLOWANCE_SHARE if has_asked else _HASHING_SHARE
        earned_tokens = share * self._most_tokens + _EARNED_SHARE * self.done
        if self._elapsed > _ALLOWANCE_SECONDS + self._excused_seconds + earned_tokens * self._seconds_per_token:
            self.stop()
            if has_asked:
                self._on_slow(self)
        return self._is_stopped

    def stop(self) -> None:
        self._is_stopped = True

    @property
    def _elapsed(self) -> float:
        return time.perf_counter() - self._started_at

    @property
    def _seconds_per_token(self) -> float:
        return self._speed.result() if self._speed and self._speed.done() else math.inf

    def run(self, bucket: Bucket, store: Store, wanted: Wanted) -> bool:
        """Look the prompt up, and store what the remote has of it. Return whether it has anything."""
        graft = _Graft(store, wanted)
        self._started_at = time.perf_counter()
        self._has_asked, self._most_tokens = True, wanted.limit - wanted.have
        objects = _look_up(bucket, wanted, graft.matched, self._ask)
        if not objects:
            return False
        self._weights = {span: span.end - span.start for span, _ in objects}
        if not wanted.family.rewinds:
            # The blocks are of no use without the checkpoint, which may be larger than all of them. So that comes
            # first, and every byte earns the same.
            objects.insert(0, objects.pop())
            sizes = _sizes_of(bucket, objects, self._ask)
            gain = objects[0][0].end - wanted.have
            self._weights = {span: gain * size / sum(sizes) for (span, _), size in zip(objects, sizes, strict=True)}
        self.total = round(sum(self._weights.values()))
        areas = list(AREAS)

        def download(span: Span, name: str) -> bytes | None:
            for area in areas.copy():
                if (content := bucket.get(f"{area}/{name}", partial(self._note_arrival, span))) is not None:
                    areas[:] = [area, *(each for each in AREAS if each != area)]  # The next is most likely there too.
                    return content
            return None

        waiting = deque(objects)
        arrived: list[tuple[Span, list[ObjectPart]]] = []
        downloads: deque[tuple[Span, Future[bytes | None]]] = deque()
        try:
            while (waiting or downloads) and not self._is_stopped:
                while waiting and len(downloads) < self._downloads_at_once():
                    downloads.append((waiting[0][0], in_background(partial(download, *waiting.popleft()))))
                span, future = downloads.popleft()
                content = future.result()
                parts = list(decode(content)) if content else []
                can_load = all(part.is_checkpoint or wanted.can_load(part.payload) for part in parts)
                if not (parts and can_load):
                    break
                arrived.insert(0, (span, parts))
                if not span.is_block and (waiting or downloads):
                    continue  # An ending is stored last.
                ready, arrived = (arrived[:1], arrived[1:]) if waiting or downloads else (arrived, [])
                if not all(graft.add(each.start, its_parts) for each, its_parts in ready):
                    break
                self.fetched = range(wanted.have, graft.matched)
        except _StoppedError:
            pass
        finally:
            self._has_ended = True
        return True

    def _ask(self, question: Callable[[str], _Answer], names: Iterable[str]) -> list[_Answer]:
        """Make one round of the lookup.

        Once the remote is known to have something, the round trips until its first byte are not held against it.
        """
        started = time.perf_counter()
        answers = all_at_once(question, names)
        self.has_answer = True
        self._has_found = self._has_found or any(answers)
        if self._has_found:
            self._excused_seconds = self._elapsed + 2 * (time.perf_counter() - started)
        return answers

    def _downloads_at_once(self) -> int:
        """Return how many objects may be on their way. Those are lost on giving up, so a close race has only one."""
        is_far_ahead = self.done and self._elapsed < self.done * self._seconds_per_token / 2 < math.inf
        return _MOST_DOWNLOADS if is_far_ahead else 1

    def _note_arrival(self, span: Span, share: float) -> None:
        if self._is_stopped or self._has_ended:
            raise _StoppedError
        self._arrived[span] = share * self._weights[span]


def _look_up(bucket: Bucket, wanted: Wanted, matched: int, ask: _Ask) -> list[tuple[Span, str]]:
    """Return the objects that lead from the `matched` tokens of the local store to the remote's longest prefix."""
    family, tokens = wanted.family, wanted.tokens
    names = PrefixNames(bucket, wanted.identity, tokens)
    whole = [span for span in spans_of(tokens, family.grid, ()) if span.start < wanted.limit]
    missing = [span for span in whole if span.end > matched]
    found = missing[: _count_present(bucket, [names.of(span) for span in missing], ask)]
    edges = [0, *(span.end for span in whole[: len(whole) - len(missing) + len(found)])]
    # A model that cannot rewind needs a checkpoint. The last one is mostly near, but may lie any number of blocks back.
    starts = edges[-1:] if family.rewinds else [edge for edge in edges[::-1] if edge + family.grid > wanted.have]
    endings: list[tuple[Span, str]] = []
    count = _FIRST_INDEXES
    while starts and not endings:
        places = [(start, area) for start in starts[:count] for area in AREAS]
        starts, count = starts[count:], _LATER_INDEXES
        listed = ask(bucket.read_index, (f"{area}/{names.endings_after(start)}" for start, area in places))
        for (start, _), listing in zip(places, listed, strict=True):
            line = next(blocks(tokens, family.grid, start), (start, start))[1]
            ending = names.last_ending(start, min(line, len(tokens) if family.rewinds else wanted.limit), listing)
            if ending and ending[0] > wanted.have:
                endings.append((Span(start, ending[0], False), ending[1]))
    last = sorted(endings)[-1:]
    if not family.rewinds:
        found = [span for span in found if last and span.end <= last[0][0].start]
    return [*((span, names.of(span)) for span in found), *last]


def _sizes_of(bucket: Bucket, objects: Sequence[tuple[Span, str]], ask: _Ask) -> list[int]:
    """Return the sizes of an ending and the blocks that follow it in the list. Blocks are all about as large."""
    answers = ask(bucket.size_of, (f"{area}/{name}" for _, name in objects[:2] for area in AREAS))
    ending, block = (next(filter(None, part), 1) for part in (answers[: len(AREAS)], answers[len(AREAS) :]))
    return [ending] + [block] * (len(objects) - 1)


def _count_present(bucket: Bucket, names: Sequence[str], ask: _Ask) -> int:
    """Return how many of these blocks the remote has, from the first on.

    Each round asks about evenly spaced blocks at once, so two rounds settle 256 blocks, and three settle 4,096.
    """
    present, absent = 0, len(names)
    while present < absent:
        probes = range(present, absent, math.ceil((absent - present) / (_PROBED_BLOCKS + 1)))
        places = [(index, area) for index in probes for area in AREAS]
        answers = ask(bucket.has, (f"{area}/{names[index]}" for index, area in places))
        there = {index for (index, _), answer in zip(places, answers, strict=True) if answer}
        absent = next((index for index in probes if index not in there), absent)
        present = max((index + 1 for index in there if index < absent), default=present)
    return present


class _Graft:
    """Stores fetched parts under the keys by which lookups will reach them, whatever the store holds already."""

    def __init__(self, store: Store, wanted: Wanted) -> None:
        self._store = store
        self._wanted = wanted
        self._keys = PrefixKeys(wanted.identity.key, wanted.tokens)
        self._matcher = Matcher(store, self._keys)
        self._pieces = self._matcher.match(wanted.family.grid)

    @property
    def matched(self) -> int:
        """How many of the prompt's tokens the store has segments for."""
        return matched_length(self._pieces)

    def add(self, start: int, parts: Sequence[ObjectPart]) -> bool:
        """Store the parts of the block that begins at `start`. Return False if that cannot be done."""
        wanted, keys = self._wanted, self._keys
        wanted.identity.register(self._store)
        for part in parts:
            segment, position = part.segment, self.matched
            if position < segment.start:
                return False
            if part.is_checkpoint:
                key = keys.key(checkpoint_kind(wanted.family), segment.start)
                parent = next(piece.key for piece in self._pieces if piece.end >= segment.start)
                entry = Entry(Record(key, parent, keys.owner, segment.pack()), part.payload, since=wanted.origin.since)
            elif position < (end := keys.agreement(segment)):
                note = segment._replace(source=wanted.origin.source).pack()
                parent = self._pieces[-1].key if self._pieces else keys.owner
                record = Record(keys.key(kinds.SEGMENT, position + 1), parent, keys.owner, note)
                on_conflict = partial(branch_off, keys.owner, wanted.tokens[:end], record)
                entry = Entry(record, part.payload, on_conflict=on_conflict, since=wanted.origin.since)
            else:
                continue
            if self._store.is_backlogged:
                self._store.flush()
            if not self._store.put(entry):
                return False
            if not part.is_checkpoint:
                earlier = [piece for piece in self._pieces if piece.end <= start]
                self._pieces = earlier + self._matcher.match_block(
                    *next(blocks(keys.tokens, wanted.family.grid, start))
                )
        return True
