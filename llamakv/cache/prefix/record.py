"""Saves what is new in a sequence as it grows, and decides where checkpoints are taken."""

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
    matched_length,
    unshared_cover,
)
from llamakv.cache.prefix.memory import MAX_GRID, SequenceMemory
from llamakv.cache.prefix.renewal import Renewal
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

# Decoding this many tokens again costs less than another checkpoint.
_MIN_GAP = 8
# In long text, checkpoints cost at most this much for each token: about what a dense model's KV does.
_BYTES_PER_TOKEN = 64 * 1024


@dataclass(frozen=True)
class WriteOrigin:
    """The call or request on whose behalf entries are stored."""

    source: PromptSource
    """Where the prompt came from. It is stored with each segment."""
    since: int
    """The store's `purges_seen` when the call began. After a later purge, the call's entries are refused."""
    segment_keys: list[str] = field(default_factory=list)
    """The keys of the segments that the call has stored so far, for the history that drafts come from."""

    @classmethod
    def beginning_now(cls, store: Store, source: PromptSource) -> "WriteOrigin":
        """Return the origin of a call that begins now. The store first catches up with any removal."""
        store.notice_removals()
        return cls(source, store.purges_seen)


class Recorder:
    """Saves one sequence during one call, block by block. The tokens given to it may only grow.

    For each block it looks up what is stored, counts a use of that, and exports only the rest. Once a block cannot be
    stored it stops, since no lookup could reach the blocks after that one.
    """

    def __init__(
        self,
        memory: SequenceMemory,
        store: Store,
        identity: Identity,
        reader: TokenReader,
        origin: WriteOrigin,
        *,
        unshared: bool = False,
        counts_uses: bool = True,
        damage_before: int | None = None,
        renewal: Renewal | None = None,
    ) -> None:
        """Start at position 0.

        With `unshared`, each block is also stored in entries that hold no other prompt's tokens. `damage_before` is
        the store's `damage_seen` from before the call's first read, if that is not now. Without `counts_uses`, the
        entries that are there already only become recent. Those that `renewal` covers get the sequence's KV.
        """
        self._origin = origin
        self._unshared = unshared
        self._renewal = renewal
        self._counts_uses = counts_uses
        self._memory = memory
        self._store = store
        self._identity = identity
        self._reader = reader
        self._damage_before = store.damage_seen if damage_before is None else damage_before
        # The keys whose use has been counted for this call, and those of them that were not used to their end.
        self._seen: set[str] = set()
        self._seen_in_part: set[str] = set()
        self._last_source: PromptSource | None = None
        # The end of the full blocks that are stored, and the key of the last of their pieces.
        self._settled = 0
        self._parent = identity.key
        self._stopped = False
        self._keys = PrefixKeys(identity.key, NO_TOKENS)

    def start_from(self, plan: RestorePlan, prompt: Tokens) -> None:
        """Count a use of the entries that matched, and skip the full blocks that they cover.

        An entry counts as used even if the sequence already held its tokens.
        """
        self._use(self._identity.register(self._store))
        self._use_pieces(plan.pieces)
        if plan.checkpoint:
            self._use([plan.checkpoint.found.record.key])
        if self._unshared or self._store.damage_seen > self._damage_before:
            return  # Every block must be looked at again.
        index_by_end = {piece.end: index for index, piece in enumerate(plan.pieces)}
        previous = -1
        for _, end in blocks(prompt, self._memory.family.grid):
            index = index_by_end.get(end)
            if index is None or end > plan.length or index - previous > _MAX_PIECES:
                break
            self._settled, self._parent = end, plan.pieces[index].key
            previous = index
            self._last_source = plan.pieces[index].segment.source

    def has_full_block(self, length: int) -> bool:
        """Return whether a sequence of this length has a full block that is not saved yet."""
        grid = self._memory.family.grid
        return not self._stopped and length // grid > self._settled // grid

    def save(self, tokens: Tokens, *, tail: bool, checkpoint: bool = False) -> None:
        """Store the full blocks of `tokens`, which the sequence holds.

        With `tail`, also store the unfinished block. With `checkpoint`, store that block and, if the model cannot
        rewind, its state at the end of `tokens`.
        """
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
                pieces = self._save_block(matcher, start, end, tail)
                if not pieces:
                    self._stopped = True
                    return
                if self._renewal:
                    self._renewal.whole_length = max(self._renewal.whole_length, pieces[-1].end)
                last_key = pieces[-1].key
                self._last_source = pieces[-1].segment.source
                if end <= len(tokens):
                    self._settled, self._parent = end, last_key
            if checkpoint and not self._memory.family.rewinds:
                key = keys.key(checkpoint_kind(self._memory.family), len(tokens))
                self._save_point(matcher, key, last_key, self._memory.export_checkpoint)
                if self._renewal and len(tokens) in self._renewal.checkpoints and (found := matcher.find(key)):
                    self._store.rewrite(found.record, self._memory.export_checkpoint())
        if tail and self._last_source != self._origin.source:
            # The tokens end in another source's segment, so only a mark shows that this source needs them too.
            key = make_key(kinds.MARK, with_source(keys.key(kinds.MARK, len(tokens)).encode(), self._origin.source))
            self._save_point(matcher, key, last_key, lambda: b"", self._origin.source)

    def _save_block(self, matcher: Matcher, start: int, block_end: int, tail: bool) -> list[Piece]:
        """Store what the store lacks of one block. Return the pieces that now cover it, or none after a failure."""
        end = min(block_end, len(self._keys.tokens))
        pieces = matcher.match_block(start, block_end)
        self._use_pieces(pieces)
        self._renew(pieces)
        # Only an image makes a block longer than the grid, and a window's cache has no room to load it in one piece.
        most = self._memory.family.grid if self._memory.family.window else end - start
        while (position := matched_length(pieces) or start) < end:
            has_lead = _LEAD_RATIO * (position - start) <= end - position and end - start <= most
            place = Record(self._keys.key(kinds.SEGMENT, position + 1), pieces[-1].key if pieces else self._parent)
            piece = self._put(place, start if has_lead else position, position, min(end, position + most))
            if piece is None:
                return []
            pieces.append(piece)
        if end - start > most:
            return pieces
        is_full = end == block_end
        lacks_unshared = self._unshared and (is_full or tail) and not unshared_cover(pieces)
        if lacks_unshared or (is_full and len(pieces) > _MAX_PIECES):
            key = self._keys.key(kinds.BLOCK, end)
            if whole := matcher.best_piece(key, start, end):
                self._renew([whole])
            else:
                whole = self._put(Record(key, self._parent), start, start, end)
            if whole and is_full:
                return [whole]
        return pieces

    def _renew(self, pieces: list[Piece]) -> None:
        """Give the sequence's KV to those of these stored pieces that the renewal covers."""
        if self._renewal is None:
            return
        for piece in pieces:
            start = piece.segment.start
            is_due = piece.end == piece.segment.end and piece.end > self._renewal.whole_length
            if is_due and self._can_export(self._keys.tokens, start, piece.end):
                self._renewal.renew(piece, self._memory.export_range(start, piece.end))

    def _put(self, place: Record, first: int, entered_at: int, end: int) -> Piece | None:
        """Store the tokens [first, end) under the key and the parent of `place`.

        Return them as a piece that lookups enter at `entered_at`, or None if their cells are gone or the store refuses
        them.
        """
        keys = self._keys
        has_ranges = self._memory.family.has_ranges
        if has_ranges and not self._can_export(keys.tokens, first, end):
            return None
        tokens = keys.tokens[:end]
        spelling = spell(self._reader, keys.tokens, first, end)
        segment = Segment(first, tokens[first:], spelling=spelling, source=self._origin.source)
        record = Record(place.key, place.parent, keys.owner, segment.pack())
        payload = self._memory.export_range(first, end) if has_ranges else b""
        on_conflict = partial(branch_off, keys.owner, tokens, record)
        if not self._store.put(Entry(record, payload, on_conflict=on_conflict, since=self._origin.since)):
            return None
        if kind_of(record.key) == kinds.SEGMENT:
            self._origin.segment_keys.append(record.key)
        self._seen.add(record.key)
        return Piece(FoundEntry(record, "ram", len(payload)), segment, entered_at, end)

    def _can_export(self, tokens: Tokens, start: int, end: int) -> bool:
        """Return whether the sequence still has the cells of [start, end) that a later prompt could read.

        Nothing resumes inside an image, so of its sliding-window cells only the last window is ever read.
        """
        if (window := self._memory.family.window) and tokens[start] < 0:
            start = max(start, edge_after(tokens, end) - window)
        return start >= end or self._memory.can_export(start, end)

    def _save_point(
        self, matcher: Matcher, key: str, parent: str, export: Callable[[], Payload], source: PromptSource | None = None
    ) -> None:
        """Store a checkpoint or a mark at the end of the tokens. If it is stored already, only count a use."""
        if matcher.find(key):
            self._use([key])
        else:
            note = Segment(len(self._keys.tokens), NO_TOKENS, source=source).pack()
            self._store.put(Entry(Record(key, parent, self._keys.owner, note), export(), since=self._origin.since))
            self._seen.add(key)

    def _use_pieces(self, pieces: list[Piece]) -> None:
        """Count a use of each piece, and note which of them were not used to their end."""
        in_part = {piece.key for piece in pieces if piece.end < piece.segment.end}
        # A reply can follow a segment to its end after the prompt has matched only its start.
        if completed := [piece.key for piece in pieces if piece.key in self._seen_in_part - in_part]:
            self._store.touch(completed, reused=False)
        self._seen_in_part = (self._seen_in_part | in_part).difference(completed)
        self._use((piece.key for piece in pieces), in_part)

    def _use(self, keys: Iterable[str], in_part: Container[str] = ()) -> None:
        """Count a use of each entry, but only once for this call."""
        if fresh := [key for key in keys if key not in self._seen]:
            self._seen.update(fresh)
            self._store.touch(fresh, reused=self._counts_uses, in_part=in_part)


class CheckpointSchedule:
    """The positions at which the prefill of a model that cannot rewind stops to save a checkpoint.

    Such a model resumes only from a checkpoint, and each one is large. So they go where later prompts are likely to
    branch: after the system prompt, before the newest turn, after the last image, where this prompt left a stored one,
    and at its end. Long text also gets one at regular intervals.
    """

    def __init__(
        self,
        memory: SequenceMemory,
        prompt: Tokens,
        start: int,
        diverged_at: int,
        message_starts: Iterable[int],
        last_stop: int,
        required: Iterable[int] = (),
    ) -> None:
        """Plan the checkpoints of `prompt` after `start`, which is where prefill begins.

        `diverged_at` is where the prompt leaves the stored ones. `last_stop` is where it would resume if it came
        again. The `required` positions get a checkpoint however close they are.
        """
        self._memory = memory
        self.saved_at = start
        messages = list(message_starts)
        media_ends = (np.flatnonzero(prompt < 0)[-1:] + 1).tolist()
        # The first message is the system prompt. The last two are the newest turn and the reply's header.
        wanted = {*messages[:1], *messages[-2:], *media_ends, diverged_at, last_stop}
        self._stops: list[int] = []
        for position in sorted(wanted):
            previous = self._stops[-1] if self._stops else start
            if position - previous >= _MIN_GAP or (position > start and position in messages[:1]):
                self._stops.append(position)
        self._stops += required

    def next_stop(self, position: int) -> int:
        """Return the first position after `position` that gets a checkpoint."""
        interval = self._interval()
        return min([(position // interval + 1) * interval, *(stop for stop in self._stops if stop > position)])

    def is_due(self, position: int) -> bool:
        """Return whether a sequence of this length should save a checkpoint now."""
        interval = self._interval()
        is_stop = position in self._stops or position // interval > self.saved_at // interval
        return is_stop and position > self.saved_at

    def _interval(self) -> int:
        """Return the distance between the regular checkpoints, in tokens."""
        # A snapshot grows with the sequence, so this spaces snapshots further and further apart.
        size = self._memory.checkpoint_bytes()
        interval = MAX_GRID
        while interval * _BYTES_PER_TOKEN < size:
            interval *= 2
        return interval
