"""Saving what is new in a sequence, as it grows.

Where a model that cannot rewind should stop to save its state: where later prompts are likely to branch.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import (
    Matcher,
    Piece,
    PrefixKeys,
    Segment,
    branch_off,
    checkpoint_kind,
    exact_cover,
    matched_length,
)
from llamakv.cache.prefix.memory import MAX_GRID, SequenceMemory
from llamakv.cache.prefix.restore import RestorePlan
from llamakv.cache.prefix.segment_header import TokenReader, spell, with_source
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, blocks, edge_after
from llamakv.cache.store.entry import Entry, FoundEntry, Payload, Record, kind_of, make_key
from llamakv.cache.store.store import Store
from llamakv.settings import PromptSource

# A block in more pieces than this is also stored whole, or a long chat would load one piece for each turn.
_MAX_PIECES = 4
# A segment also takes in the start of its block when that is this many times shorter. Without that, each prompt
# would load a whole segment of some other prompt for the first few tokens that they share.
_LEAD_RATIO = 8


@dataclass(frozen=True)
class WriteOrigin:
    """The call or request on whose behalf entries are stored."""

    source: PromptSource
    since: int
    """The store's `purges_seen` when it began."""
    segment_keys: list[str] = field(default_factory=list)
    """Collects the keys of the segments that it has stored."""

    @classmethod
    def beginning_now(cls, store: Store, source: PromptSource) -> "WriteOrigin":
        store.notice_removals()
        return cls(source, store.purges_seen)


class Recorder:
    """Follows one sequence through one call. The tokens given to it may only grow."""

    def __init__(
        self,
        memory: SequenceMemory,
        store: Store,
        identity: Identity,
        reader: TokenReader,
        writer: WriteOrigin,
        *,
        exact: bool = False,
    ) -> None:
        """With `exact`, each block is also made available in entries that hold no other prompt's tokens."""
        self._writer = writer
        self._exact = exact
        self._memory = memory
        self._store = store
        self._identity = identity
        self._reader = reader
        self._damage_before = store.damage_seen
        self._seen: set[str] = set()
        self._seen_in_part: set[str] = set()
        self._last_source: PromptSource | None = None
        self._settled = 0
        self._parent = identity.key
        self._stopped = False
        self._keys = PrefixKeys(identity.key, NO_TOKENS)

    def start_from(self, plan: RestorePlan, prompt: Tokens) -> None:
        """Mark the matched chain as used, also where RAM or the live context served it, and skip what it covers."""
        self._use(self._identity.register(self._store))
        self._use_pieces(plan.pieces)
        if plan.checkpoint:
            self._use([plan.checkpoint.found.record.key])
        if self._exact or self._store.damage_seen > self._damage_before:
            return
        index_by_end = {piece.end: index for index, piece in enumerate(plan.pieces)}
        previous = -1
        for _, end in blocks(prompt, self._memory.family.grid):
            index = index_by_end.get(end)
            if index is None or end > plan.length or index - previous > _MAX_PIECES:
                break
            self._settled, self._parent, previous = end, plan.pieces[index].key, index
            self._last_source = plan.pieces[index].segment.source

    def has_full_block(self, length: int) -> bool:
        grid = self._memory.family.grid
        return not self._stopped and length // grid > self._settled // grid

    def save(self, tokens: Tokens, *, tail: bool, checkpoint: bool = False) -> None:
        """Store the full blocks of `tokens`, which the sequence holds, and with `tail` the unfinished one too."""
        if self._stopped or not len(tokens):
            return
        keys = self._keys
        keys.tokens = tokens  # Its hashes of earlier tokens still hold.
        # One damaged file makes its neighbours suspect, and this call is the one that can replace them.
        matcher = Matcher(self._store, keys, check_payloads=self._store.damage_seen > self._damage_before)
        last_key = self._parent
        with self._memory.exporting():
            for start, end in blocks(tokens, self._memory.family.grid, self._settled):
                if end > len(tokens) and not (tail or checkpoint):
                    break
                pieces = self._save_block(matcher, keys, start, end, tail)
                if not pieces:
                    self._stopped = True
                    return
                last_key, self._last_source = pieces[-1].key, pieces[-1].segment.source
                if end <= len(tokens):
                    self._settled, self._parent = end, last_key
            if checkpoint and not self._memory.family.rewinds:
                key = keys.key(checkpoint_kind(self._memory.family), len(tokens))
                self._save_point(matcher, key, last_key, self._memory.export_checkpoint)
        if tail and self._last_source != self._writer.source:
            # The tokens end in another source's segment, so only a mark shows that this source needs them too.
            key = make_key(kinds.MARK, with_source(keys.key(kinds.MARK, len(tokens)).encode(), self._writer.source))
            self._save_point(matcher, key, last_key, lambda: b"", self._writer.source)

    def _save_block(self, matcher: Matcher, keys: PrefixKeys, start: int, line: int, tail: bool) -> list[Piece]:
        """Returns the pieces that now cover the block, or none if that cannot be had."""
        end = min(line, len(keys.tokens))
        pieces = matcher.match_block(start, line)
        self._use_pieces(pieces)
        family = self._memory.family
        # Only an image makes a block longer than the grid, and a window's cache has no room to load it in one piece.
        most = family.grid if family.window else end - start
        while (position := matched_length(pieces) or start) < end:
            has_lead = _LEAD_RATIO * (position - start) <= end - position and end - start <= most
            key, parent = keys.key(kinds.SEGMENT, position + 1), pieces[-1].key if pieces else self._parent
            first, piece_end = start if has_lead else position, min(end, position + most)
            if (piece := self._put(keys, Record(key, parent), first, position, piece_end)) is None:
                return []
            pieces.append(piece)
        if end - start > most:
            return pieces
        lacks_exact = self._exact and (end == line or tail) and not exact_cover(pieces)
        if lacks_exact or (end == line and len(pieces) > _MAX_PIECES):
            key = keys.key(kinds.BLOCK, end)
            whole = matcher.best_piece(key, start, end) or self._put(keys, Record(key, self._parent), start, start, end)
            if whole and end == line:
                return [whole]
        return pieces

    def _put(self, keys: PrefixKeys, place: Record, first: int, entered_at: int, end: int) -> Piece | None:
        has_ranges = self._memory.family.has_ranges
        if has_ranges and not self._can_export(keys.tokens, first, end):
            return None
        tokens = keys.tokens[:end]
        spelling = spell(self._reader, keys.tokens, first, end)
        segment = Segment(first, tokens[first:], spelling=spelling, source=self._writer.source)
        record = Record(place.key, place.parent, keys.owner, segment.pack())
        payload = self._memory.export_range(first, end) if has_ranges else b""
        on_conflict = partial(branch_off, keys.owner, tokens, record)
        if not self._store.put(Entry(record, payload, on_conflict=on_conflict, since=self._writer.since)):
            return None
        if kind_of(record.key) == kinds.SEGMENT:
            self._writer.segment_keys.append(record.key)
        self._seen.add(record.key)
        return Piece(FoundEntry(record, "ram", len(payload)), segment, entered_at, end)

    def _can_export(self, tokens: Tokens, start: int, end: int) -> bool:
        """Nothing resumes inside an image, so of its sliding-window cells only the last window is ever read."""
        if window := self._memory.family.window:
            start = max(start, edge_after(tokens, end) - window) if tokens[start] < 0 else start
        return start >= end or self._memory.can_export(start, end)

    def _save_point(
        self, matcher: Matcher, key: str, parent: str, export: Callable[[], Payload], source: PromptSource | None = None
    ) -> None:
        """Store a checkpoint or a mark at the end of the tokens. If it is stored already, only count a use."""
        if matcher.find(key):
            self._use([key])
        else:
            note = Segment(len(self._keys.tokens), NO_TOKENS, source=source).pack()
            self._store.put(Entry(Record(key, parent, self._keys.owner, note), export(), since=self._writer.since))
            self._seen.add(key)

    def _use_pieces(self, pieces: list[Piece]) -> None:
        in_part = {piece.key for piece in pieces if piece.end < piece.segment.end}
        # A reply can follow a segment to its end after the prompt has matched only its start.
        if completed := [piece.key for piece in pieces if piece.key in self._seen_in_part - in_part]:
            self._store.touch(completed, reused=False)
        self._seen_in_part = (self._seen_in_part | in_part).difference(completed)
        self._use((piece.key for piece in pieces), in_part)

    def _use(self, keys: Iterable[str], in_part: Container[str] = ()) -> None:
        if fresh := [key for key in keys if key not in self._seen]:
            self._seen.update(fresh)
            self._store.touch(fresh, in_part=in_part)


# Decoding this many tokens again costs less than another checkpoint.
_MIN_GAP = 8
# In long text, checkpoints cost at most this much for each token: about what a dense model's KV does.
_BYTES_PER_TOKEN = 64 * 1024


class CheckpointSchedule:
    def __init__(
        self,
        memory: SequenceMemory,
        prompt: Tokens,
        start: int,
        diverged_at: int,
        message_starts: Iterable[int],
        *,
        branches: Iterable[int] = (),
        repeats: bool = True,
    ) -> None:
        """`repeats`: the prompt may come again just as it is, and must then resume before its last token."""
        self._memory = memory
        self.saved_at = start
        messages = list(message_starts)
        media_ends = (np.flatnonzero(prompt < 0)[-1:] + 1).tolist()
        # The first message is the system prompt. The last two are the newest turn and the reply's header.
        wanted = {*messages[:1], *messages[-2:], *media_ends, *branches, diverged_at, len(prompt) - repeats}
        self._stops: list[int] = []
        for position in sorted(wanted):
            if position - (self._stops[-1] if self._stops else start) >= _MIN_GAP or start < position in messages[:1]:
                self._stops.append(position)

    def next_stop(self, position: int) -> int:
        interval = self._interval()
        return min([(position // interval + 1) * interval, *(stop for stop in self._stops if stop > position)])

    def is_due(self, position: int) -> bool:
        interval = self._interval()
        is_stop = position in self._stops or position // interval > self.saved_at // interval
        return is_stop and position > self.saved_at

    def _interval(self) -> int:
        # A snapshot grows with the sequence, so this spaces snapshots further and further apart.
        size, interval = self._memory.checkpoint_bytes(), MAX_GRID
        while interval * _BYTES_PER_TOKEN < size:
            interval *= 2
        return interval
