"""Brings a sequence to the longest prefix of a prompt that needs no prefill.

`plan_restore` decides how much of the sequence to keep and what to load, and `restore` carries that out. An engine
first runs `fetch` on another thread, so that its own need not wait for the disk.
"""

import math
import mmap
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from llamakv.cache.prefix.match import Checkpoint, Matcher, Piece, PrefixKeys, checkpoint_kind, matched_length
from llamakv.cache.prefix.memory import MemoryFamily, SequenceMemory
from llamakv.cache.prefix.packing import unpack
from llamakv.cache.prefix.state_bytes import without_window
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, common_length, edge_before, splits_media
from llamakv.cache.store.entry import FoundEntry, Payload, Record
from llamakv.cache.store.faults import DamagedError
from llamakv.cache.store.ram import join
from llamakv.cache.store.store import Store

# A failed load removes its entry, so the next plan is a shorter one.
_ATTEMPTS = 3
# With less than this read or prefilled, a rate says more about the moment than about the disk or the model.
_JUDGED_FROM_BYTES = 64 * 2**20
_JUDGED_FROM_TOKENS = 256
# A payload that was unpacked, or read from a network file system, takes memory that a mapped file does not.
_MOST_FETCHED_BYTES = 2**30


class Load(NamedTuple):
    """A stored segment, of which the tokens [start, end) are to be copied into the sequence."""

    found: FoundEntry
    start: int
    end: int


@dataclass
class RestorePlan:
    """How a sequence gets to a prefix: keep its first `kept` tokens, append `loads`, and then load `checkpoint`."""

    length: int
    """The length of the prefix, which is where prefill starts."""
    kept: int
    """How many of the sequence's own tokens stay."""
    loads: list[Load] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    pieces: list[Piece] = field(default_factory=list)
    """The whole stored match, used or not."""

    def tokens_from(self, tier: str) -> int:
        """Return how many tokens come from one tier of the store."""
        if self.checkpoint and not self.loads:
            return self.length - self.kept if self.checkpoint.found.tier == tier else 0
        return sum(load.end - load.start for load in self.loads if load.found.tier == tier)


class PrefillSpeed:
    """How fast a model has prefilled in this process."""

    def __init__(self) -> None:
        self._seconds = self._tokens = self._sum_of_positions = 0.0

    def record(self, start: int, end: int, seconds: float) -> None:
        """Note that the tokens [start, end) took this long."""
        self._seconds += seconds
        self._tokens += end - start
        self._sum_of_positions += (end - start) * (start + end) / 2

    def most_seconds_per_token(self, position: float) -> float:
        """Return a high estimate of what a token at `position` takes, or infinity if nothing has been measured.

        A token costs a fixed part, and a part for each token before it. So its cost grows at most as its position does.
        """
        if self._tokens < _JUDGED_FROM_TOKENS:
            return math.inf
        return self._seconds / self._tokens * max(1, position * self._tokens / self._sum_of_positions)


class Fetched(NamedTuple):
    """What `fetch` has read ahead of a restore."""

    payloads: dict[Record, Payload]
    limit: int
    """The most tokens to restore. The rest is quicker to prefill, or could not be read."""
    damage_before: int
    """The store's `damage_seen` when the fetch began."""


class LoadOptions(NamedTuple):
    """How a restore gets its payloads to llama.cpp."""

    is_offloaded: bool = False
    """Whether the KV goes to a GPU. CUDA can pin only writable pages, so a mapped file is then copied first."""
    skips_old_windows: bool = False
    """Whether sliding-window layers get only the end of the prefix, so that the sequence cannot rewind far."""
    prefill_speed: PrefillSpeed | None = None
    """If this is given, loading stops once the disk has proved slower than prefill."""
    fetched: Fetched | None = None
    convert: Callable[[Payload], Payload] | None = None
    """Gives a range the layout that the context needs, if it was saved under the other setting of flash attention."""


_PLAINLY = LoadOptions()


def restore(
    memory: SequenceMemory, held: Tokens, store: Store, keys: PrefixKeys, limit: int, options: LoadOptions = _PLAINLY
) -> RestorePlan:
    """Restore at most `limit` tokens of the prompt in `keys`, and return the plan that was carried out.

    Afterwards the sequence holds exactly `plan.length` tokens of the prompt. An entry that cannot be loaded only makes
    the prefix shorter.
    """
    if options.fetched:
        limit = max(min(limit, options.fetched.limit), reusable_length(memory, held, keys.tokens, limit))
    plan = _restore(memory, held, store, keys, limit, options)
    # After media the last position says nothing, since under M-RoPE a chunk uses only its first.
    if plan.length and keys.tokens[plan.length - 1] >= 0 and memory.length() != plan.length:
        for part in filter(None, (*plan.loads, plan.checkpoint)):
            store.discard(part.found.record.key, "it does not hold the positions that it names")
        return rewind(memory, held, 0)
    return plan


def _restore(
    memory: SequenceMemory, held: Tokens, store: Store, keys: PrefixKeys, limit: int, options: LoadOptions
) -> RestorePlan:
    """Plan and load, and plan again where a failure has left the sequence with nothing to go on from."""
    for _ in range(_ATTEMPTS):
        plan = plan_restore(memory, held, store, keys, limit)
        if not plan.loads and not plan.checkpoint:
            rewind(memory, held, plan.length)
            return plan
        state = _read(store, options, plan.checkpoint.found) if plan.checkpoint else b""
        if state is None:
            continue
        done = _load_ranges(memory, store, plan, options)
        if done < len(plan.loads):
            limit = plan.loads[done].start
            # The cells so far are no use without a checkpoint, without their window, or with part of an image.
            if memory.family.rewinds and memory.can_rewind(limit) and not splits_media(keys.tokens, limit):
                plan.loads, plan.length = plan.loads[:done], limit
                return plan
        elif plan.checkpoint is None or memory.import_checkpoint(_for_device(state, options)):
            return plan
        else:
            store.discard(plan.checkpoint.found.record.key, "llama.cpp refused it")
        memory.clear()
        held = NO_TOKENS
    return rewind(memory, held, reusable_length(memory, held, keys.tokens, limit))


def _load_ranges(memory: SequenceMemory, store: Store, plan: RestorePlan, options: LoadOptions) -> int:
    """Cut the sequence back to `plan.kept` and append the plan's loads. Return how many of them succeeded."""
    if plan.kept:
        memory.cut(plan.kept)
    else:
        memory.clear()
    window_start = _window_start(memory.family, plan.length) if options.skips_old_windows else 0
    windowless = {load.found for load in plan.loads if load.end <= window_start}
    lost_window: set[FoundEntry] = set()

    def read(found: FoundEntry) -> Payload | None:
        payload = _read(store, options, found)
        if payload is None:
            return None
        if found in windowless and (shorter := without_window(payload)) and len(shorter) < len(payload):
            payload = shorter
            lost_window.add(found)
        return _for_device(options.convert(payload) if options.convert else payload, options)

    with closing(_read_loads(store, plan.loads, read, options.prefill_speed)) as payloads:
        for done, (load, payload) in enumerate(zip(plan.loads, payloads, strict=True)):
            if payload is None:
                return done
            if load.found in lost_window:
                # `can_rewind` looks only at the first cell of the window, so there must be none before a gap.
                memory.drop_window()
            if not memory.import_range(payload, load.start, load.end):
                # With media, or in a shared or sliding cache, a lack of free cells is as likely a cause as the entry.
                has_media = any(piece.segment.tokens.min() < 0 for piece in plan.pieces)
                if not (has_media or memory.shares_cells or (load.start and memory.family.window)):
                    for suspect in plan.loads[done:]:
                        store.discard(suspect.found.record.key, "llama.cpp refused it")
                return done
    return len(plan.loads)


def _window_start(family: MemoryFamily, length: int) -> int:
    """Return the position from which a prefix of `length` tokens gets its sliding-window cells.

    There is a block to spare, so that the next prompt can rewind a little. The position is a block's edge, so that the
    same cells are loaded whichever entries hold them.
    """
    return ((length - family.window) // family.grid - 1) * family.grid if family.window else 0


def _read(store: Store, options: LoadOptions, found: FoundEntry) -> Payload | None:
    """Return an entry's payload, or None if it has gone or is damaged."""
    payload = options.fetched.payloads.pop(found.record, None) if options.fetched else None
    return _read_unpacked(store, found) if payload is None else payload


def _read_unpacked(store: Store, found: FoundEntry) -> Payload | None:
    """Read an entry from the store, and unpack it if it is packed. One that cannot be unpacked is discarded."""
    payload = store.read(found)
    try:
        return None if payload is None else unpack(payload)
    except DamagedError as error:
        store.discard(found.record.key, error)
        return None


def _added_bytes(found: FoundEntry, payload: Payload) -> int:
    """Return how much memory it takes to keep a payload that was just read."""
    is_mapped = isinstance(memoryview(payload).obj, mmap.mmap)
    is_from_ram = found.tier == "ram" and len(payload) == found.size
    return 0 if is_mapped or is_from_ram else len(payload)


def _for_device(payload: Payload, options: LoadOptions) -> Payload:
    return join(payload) if options.is_offloaded and memoryview(payload).readonly else payload


def _read_loads(
    store: Store, loads: list[Load], read: Callable[[FoundEntry], Payload | None], speed: PrefillSpeed | None
) -> Generator[Payload | None, None, None]:
    """Yield what `read` gives for each load, or None as soon as prefill would be quicker for the rest.

    Only a try tells whether files are in the page cache. So each restore times its own loads, the caller's share
    included, and nothing is remembered of a slow one.
    """
    started, disk_bytes = time.perf_counter(), 0
    with closing(store.read_ahead([load.found for load in loads], read)) as payloads:
        for load in loads:
            if speed and disk_bytes >= _JUDGED_FROM_BYTES:
                seconds_per_token = (time.perf_counter() - started) / (load.start - loads[0].start)
                if seconds_per_token > speed.most_seconds_per_token((load.start + loads[-1].end) / 2):
                    yield None
                    return
            yield next(payloads)
            disk_bytes += load.found.size if load.found.tier == "disk" else 0


def fetch(
    store: Store, keys: PrefixKeys, family: MemoryFamily, kept: int, limit: int, speed: PrefillSpeed | None
) -> Fetched:
    """Map, check and unpack what a restore will need, if its sequence holds `kept` tokens. Any thread may do this.

    Beyond `_MOST_FETCHED_BYTES` of memory, the rest is left for the restore to read as it goes.
    """
    damage_before = store.damage_seen
    matcher = Matcher(store, keys)
    pieces = matcher.match(family.grid)
    length, checkpoint = _last_resumable(matcher, family, edge_before(keys.tokens, min(matched_length(pieces), limit)))
    loads = _loads(pieces, kept, length) if family.has_ranges else []
    payloads = {}
    added_bytes = 0
    with closing(_read_loads(store, loads, partial(_read_unpacked, store), speed)) as read:
        for load, payload in zip(loads, read, strict=True):
            if payload is None:
                limit = load.start
                _, checkpoint = _last_resumable(matcher, family, limit)
                break
            payloads[load.found.record] = payload
            added_bytes += _added_bytes(load.found, payload)
            if added_bytes >= _MOST_FETCHED_BYTES:
                break
    if checkpoint and (state := store.read(checkpoint.found)) is not None:
        payloads[checkpoint.found.record] = state
    return Fetched(payloads, limit, damage_before)


def _last_resumable(
    matcher: Matcher, family: MemoryFamily, at_most: int, above: int = 0
) -> tuple[int, Checkpoint | None]:
    """Return the last position of a match at which a sequence can resume, and the checkpoint that this takes."""
    if family.rewinds:
        return at_most, None
    checkpoint = matcher.last_checkpoint(checkpoint_kind(family), at_most=at_most, above=above)
    return checkpoint.position if checkpoint else 0, checkpoint


def plan_restore(memory: SequenceMemory, held: Tokens, store: Store, keys: PrefixKeys, limit: int) -> RestorePlan:
    """Return the best way to hold at most `limit` tokens of the prompt, without changing the sequence."""
    family = memory.family
    prompt = keys.tokens
    matcher = Matcher(store, keys)
    pieces = matcher.match(family.grid)
    reusable = reusable_length(memory, held, prompt, limit)
    length = edge_before(prompt, min(matched_length(pieces), limit))
    length, checkpoint = _last_resumable(matcher, family, length, above=reusable)
    if length <= reusable:
        return RestorePlan(reusable, reusable, pieces=pieces)
    if not family.has_ranges:
        return RestorePlan(length, 0, [], checkpoint, pieces)
    kept = reusable if family.rewinds else min(common_length(held, prompt), length)
    loads = _loads(pieces, kept, length)
    if loads and loads[0].start < kept:
        # Loading a segment from its start keeps cells in position order, and so logits bit for bit the same.
        if memory.shares_cells or not memory.can_rewind(loads[0].start):
            loads[0] = loads[0]._replace(start=kept)
        kept = loads[0].start
    return RestorePlan(length, kept, loads, checkpoint, pieces)


def _loads(pieces: list[Piece], above: int, end: int) -> list[Load]:
    """Return the loads that cover the positions from `above` to `end`.

    They are chosen from the last, since a segment can start before the point where lookups enter it, and so spare a
    load.
    """
    loads = []
    for piece in reversed(pieces):
        if end <= above:
            break
        if piece.start < end:
            loads.append(Load(piece.found, piece.segment.start, end))
            end = piece.segment.start
    return loads[::-1]


def reusable_length(memory: SequenceMemory, held: Tokens, prompt: Tokens, limit: int) -> int:
    """Return how many tokens of `prompt`, up to `limit`, a sequence that holds `held` can go on from by itself.

    Matching tokens are not enough: to go on from before its end, the sequence must be able to rewind that far.
    """
    common = edge_before(prompt, min(common_length(held, prompt), limit))
    return common if common == len(held) or (memory.family.rewinds and memory.can_rewind(common)) else 0


def rewind(memory: SequenceMemory, held: Tokens, length: int) -> RestorePlan:
    """Cut a sequence back to a length that `reusable_length` allows, and return that as a plan."""
    if length == 0:
        memory.clear()
    elif length < len(held):
        memory.cut(length)
    return RestorePlan(length, length)
