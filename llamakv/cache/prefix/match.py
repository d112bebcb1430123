"""Finds what the store holds of one token sequence.

A lookup starts at position 0. It hashes the tokens up to and including the next one, gets the segment under that key,
and advances by as many tokens as that segment's header agrees with the sequence. Then it repeats. No index or tree is
kept, so the cost depends only on the number of segments that match.

A block that came in many pieces, as in a long chat, is also stored whole under the hash of the tokens up to its end.
That key is tried first.
"""

import hashlib
from dataclasses import replace
from typing import NamedTuple

from llamakv.cache import kinds
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.segment_header import SegmentHeader
from llamakv.cache.prefix.tokens import Tokens, blocks, common_length, edge_before, splits_media, unpacked
from llamakv.cache.store.entry import DIGEST_BYTES, FoundEntry, Record
from llamakv.cache.store.store import Store
from llamakv.settings import PromptSource

# The hash's state is kept after every this many tokens, so that a key costs little however long the prefix is.
_HASH_STRIDE = 256


class Segment(NamedTuple):
    """The header of a stored range of tokens. This is a `SegmentHeader` with its tokens as an array."""

    start: int
    tokens: Tokens
    preview: str = ""
    spelling: bytes = b""
    source: PromptSource | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def pack(self) -> bytes:
        return SegmentHeader(self.start, self.tokens.tobytes(), self.preview, self.spelling, self.source).pack()

    @classmethod
    def unpack(cls, note: bytes) -> "Segment | None":
        """Return the segment that a record's note describes, or None if the note is malformed."""
        parts = SegmentHeader.unpack(note)
        if parts is None:
            return None
        return cls(parts.start, unpacked(parts.packed_tokens), parts.preview, parts.spelling, parts.source)


class Piece(NamedTuple):
    """One step of a match: a stored segment, whose tokens [start, end) continue the match.

    The segment itself can begin before `start`, and can go on after `end` with another prompt's tokens.
    """

    found: FoundEntry
    segment: Segment
    start: int
    end: int

    @property
    def key(self) -> str:
        return self.found.record.key


class Checkpoint(NamedTuple):
    """A stored checkpoint, which holds the state after `position` tokens."""

    found: FoundEntry
    position: int


class PrefixKeys:
    """Makes the keys for the prefixes of one sequence, under the identity whose key is `owner`."""

    def __init__(self, owner: str, tokens: Tokens) -> None:
        self.owner = owner
        self.tokens = tokens
        # Prompts can come from strangers, so this hash must resist collisions made on purpose.
        self._hashers = [hashlib.blake2b(owner.encode(), digest_size=DIGEST_BYTES)]

    def key(self, kind: str, length: int) -> str:
        """Return the key of an entry of `kind` for the first `length` tokens."""
        stride = length // _HASH_STRIDE
        while (known := len(self._hashers)) <= stride:
            hasher = self._hashers[-1].copy()
            hasher.update(self.tokens[(known - 1) * _HASH_STRIDE : known * _HASH_STRIDE].tobytes())
            self._hashers.append(hasher)
        hasher = self._hashers[stride].copy()
        hasher.update(self.tokens[stride * _HASH_STRIDE : length].tobytes())
        return f"{kind}/{hasher.hexdigest()}"

    def agreement(self, segment: Segment) -> int:
        """Return the position up to which `segment` has the sequence's tokens."""
        return segment.start + common_length(segment.tokens, self.tokens[segment.start :])


class Matcher:
    """Looks one sequence up in a store.

    Only headers are read, unless `check_payloads` is set. An entry whose payload is damaged then counts as missing.
    """

    def __init__(self, store: Store, keys: PrefixKeys, *, check_payloads: bool = False) -> None:
        self._store = store
        self._keys = keys
        self._check_payloads = check_payloads

    def match(self, grid: int) -> list[Piece]:
        """Return the pieces of the longest stored prefix, in order."""
        pieces: list[Piece] = []
        for start, end in blocks(self._keys.tokens, grid):
            pieces += self.match_block(start, end)
            if matched_length(pieces) < end:
                break
        return pieces

    def has_start(self, grid: int) -> bool:
        """Return whether anything of the sequence is stored."""
        first_block = next(blocks(self._keys.tokens, grid), None)
        return bool(first_block and self.match_block(*first_block))

    def reach(self, family: MemoryFamily) -> tuple[int, int]:
        """Return how many tokens could be restored, and how many match, so that more of either compares as greater."""
        length = matched_length(self.match(family.grid))
        return self._last_resumable(family, length), length

    def match_block(self, start: int, end: int) -> list[Piece]:
        """Return the pieces that match the block [start, end), for as far as it is stored."""
        length = len(self._keys.tokens)
        if end <= length and (whole := self.best_piece(self._keys.key(kinds.BLOCK, end), start, end)):
            return [whole]
        pieces = []
        end = min(end, length)
        while start < end and (piece := self.best_piece(self._keys.key(kinds.SEGMENT, start + 1), start, end)):
            pieces.append(piece)
            start = piece.end
        return pieces

    def last_checkpoint(self, kind: str, at_most: int, above: int) -> Checkpoint | None:
        """Return the last checkpoint whose position is over `above` and at most `at_most`, or None.

        Each position is tried, from the top. A try costs far less than the prefill of the token that it could save.
        """
        for position in range(at_most, above, -1):
            if not splits_media(self._keys.tokens, position) and (found := self.find(self._keys.key(kind, position))):
                return Checkpoint(found, position)
        return None

    def resumable_length(self, family: MemoryFamily, at_most: int) -> int:
        """Return how many tokens, up to `at_most`, could be restored from the store alone."""
        return self._last_resumable(family, min(matched_length(self.match(family.grid)), at_most))

    def _last_resumable(self, family: MemoryFamily, at_most: int) -> int:
        length = edge_before(self._keys.tokens, at_most)
        if family.rewinds:
            return length
        checkpoint = self.last_checkpoint(checkpoint_kind(family), at_most=length, above=0)
        return checkpoint.position if checkpoint else 0

    def find(self, key: str) -> FoundEntry | None:
        """Return the entry under `key` from the fastest tier that has it, or None."""
        return next(filter(self._is_sound, self._store.find(key)), None)

    def best_piece(self, key: str, start: int, end: int) -> Piece | None:
        """Return the segment under `key` as a piece that starts at `start` and ends by `end`, or None.

        If the tiers hold different segments, the one that matches further wins. A segment whose tokens contradict its
        key is discarded.
        """
        best = None
        for found in filter(self._is_sound, self._store.find(key)):
            segment = Segment.unpack(found.record.note)
            if segment is None or segment.start > start or (reach := self._keys.agreement(segment)) <= start:
                self._store.discard(key, "its tokens are not those of its key")
                return None
            if best is None or reach > best.end:
                best = Piece(found, segment, start, min(reach, end))
            if reach >= end:
                break
        return best

    def _is_sound(self, found: FoundEntry) -> bool:
        return not self._check_payloads or self._store.read(found) is not None


def matched_length(pieces: list[Piece]) -> int:
    """Return the position at which a match ends."""
    return pieces[-1].end if pieces else 0


def unshared_cover(pieces: list[Piece]) -> list[Piece]:
    """Return those of a block's pieces that cover it without holding another prompt's tokens.

    The result is empty if that cannot be done.
    """
    cover: list[Piece] = []
    for piece in reversed(pieces):
        if not cover or piece.start < cover[0].segment.start:
            if piece.end != piece.segment.end:
                return []
            cover.insert(0, piece)
    return cover


def checkpoint_kind(family: MemoryFamily) -> str:
    """Return the kind of entry that holds this family's checkpoints."""
    return kinds.CHECKPOINT if family.has_ranges else kinds.SNAPSHOT


def branch_off(owner: str, tokens: Tokens, record: Record, existing: Record) -> Record | None:
    """Return `record` under a new key, after another writer has stored `existing` under its own.

    `record` is the segment that ends `tokens`. It becomes a child of `existing`, keyed by the first token at which the
    two differ. None means that it need not or cannot be stored.
    """
    keys = PrefixKeys(owner, tokens)
    segment = Segment.unpack(existing.note)
    if segment is None or (position := keys.agreement(segment)) >= len(tokens):
        return None
    key = keys.key(kinds.SEGMENT, position + 1)
    return None if key == existing.key else replace(record, key=key, parent=existing.key)
