"""The objects that hold a prefix on a remote: their names, their contents, and how they are read from a store.

A *block* object has the KV of one whole block, and its name follows from the prompt alone. An *ending* has the tokens
from the last whole block up to a place where a prefix ends, and any checkpoint there. A reader cannot know those
places, so the endings that follow one block lie in a folder, which has an index.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import FLASH_ATTENTION, Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys, Segment, matched_length
from llamakv.cache.prefix.packing import cut_packed
from llamakv.cache.prefix.segment_header import SegmentHeader
from llamakv.cache.prefix.state_bytes import cut_range
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, blocks
from llamakv.cache.remote.bucket import Bucket
from llamakv.cache.store.entry import FoundEntry, Payload, is_packed
from llamakv.cache.store.store import Store

PINNED, RECENT, PACKED = AREAS = ("pinned", "recent", "packed")
"""The folders of a remote's prefixes. `RECENT` has what no pin needs, so that a lifecycle rule can expire it alone.

Only `PACKED` has KV with a loss, so that a pin which is pushed without packing never relies on such a block.
"""

# A prompt's last tokens often change when more text follows. So an ending is found by what comes this far before.
_LOOSE_TOKENS = 16
_PART_HEAD = struct.Struct("<IQ")


class ObjectPart(NamedTuple):
    """One entry within an object: a range of tokens with its KV, or with no tokens, a checkpoint."""

    segment: Segment
    payload: Payload

    @property
    def is_checkpoint(self) -> bool:
        return not len(self.segment.tokens)


class Span(NamedTuple):
    """The tokens [start, end) that one object is for."""

    start: int
    end: int
    is_block: bool


class PrefixNames:
    """Names the objects of one sequence's prefixes. The names leave out the area."""

    def __init__(self, bucket: Bucket, identity: Identity, tokens: Tokens) -> None:
        self._bucket = bucket
        self._has_checkpoints = identity.settings["memory"] not in ("dense", "window")
        # Flash attention on and off share their objects, as they do their entries.
        if identity.twin and identity.settings["memory"] != "snapshot" and not identity.settings[FLASH_ATTENTION]:
            identity = identity.twin
        self._keys = PrefixKeys(identity.key, tokens)

    def of(self, span: Span) -> str:
        if span.is_block:
            return self._digest("block", span.end)
        anchor = span.end if self._has_checkpoints else max(span.start + 1, span.end - _LOOSE_TOKENS)
        return f"{self.endings_after(span.start)}/{self._digest('anchor', anchor)}-{self._digest('end', span.end)}"

    def endings_after(self, start: int) -> str:
        """Return the folder of the endings in the block that begins at `start`."""
        return self._digest("endings", start)

    def last_ending(self, start: int, at_most: int, listed: Sequence[str]) -> tuple[int, str] | None:
        """Return the furthest position up to which one of the `listed` endings surely matches, and that one's name."""
        by_anchor = {name.partition("-")[0]: name for name in listed}
        for position in range(at_most, start - 1, -1) if listed else ():
            if name := by_anchor.get(self._digest("anchor", position)):
                return position, f"{self.endings_after(start)}/{name}"
        return None

    def _digest(self, kind: str, length: int) -> str:
        return self._bucket.digest(f"{kind} {self._keys.key(kinds.BLOCK, length)}")


def spans_of(tokens: Tokens, grid: int, endings: Sequence[int]) -> list[Span]:
    """Return the whole blocks of a sequence, followed by the endings at these positions."""
    whole = [Span(start, end, True) for start, end in blocks(tokens, grid) if end <= len(tokens)]
    edges = [0, *(span.end for span in whole)]
    return whole + [Span(max(edge for edge in edges if edge <= end), end, False) for end in endings]


def encode(parts: Sequence[ObjectPart]) -> bytes:
    """Return the content of an object. The name of the job or the program that made an entry is no part of that."""
    chunks: list[Payload] = []
    for segment, payload in parts:
        note = segment._replace(source=None).pack()
        chunks += [_PART_HEAD.pack(len(note), len(payload)), note, payload]
    return b"".join(chunks)


def decode(content: bytes) -> Iterator[ObjectPart]:
    """Yield the parts of an object that has been authenticated."""
    rest = memoryview(content)
    while rest:
        note_size, payload_size = _PART_HEAD.unpack_from(rest)
        note, rest = rest[_PART_HEAD.size :][:note_size], rest[_PART_HEAD.size + note_size :]
        segment = Segment.unpack(bytes(note))
        assert segment
        yield ObjectPart(segment, rest[:payload_size])
        rest = rest[payload_size:]


def stored_parts(
    store: Store, identity: Identity, tokens: Tokens, span: Span, entries: Sequence[FoundEntry] = ()
) -> list[ObjectPart] | None:
    """Return what the store has for a span, without any token of another prompt. None means that it lacks some.

    The ranges are taken from `entries`, such as a pin's, or else are looked up.
    """
    memory = identity.settings["memory"]
    keys = PrefixKeys(identity.key, tokens)
    matcher = Matcher(store, keys)
    if not entries and span.start < span.end:
        line = next(blocks(tokens, identity.settings["grid"], span.start))[1]
        pieces = matcher.match_block(span.start, line)
        entries = [piece.found for piece in pieces] if matched_length(pieces) >= span.end else ()
    parts: list[ObjectPart] = []
    end = span.end
    for found in reversed(entries):
        segment = Segment.unpack(found.record.note)
        if end > span.start and segment and span.start <= segment.start < end <= keys.agreement(segment):
            part = _read_until(store, found, segment, end, memory)
            if part is None or keys.agreement(part.segment) < part.segment.end:
                return None
            parts.insert(0, part)
            end = segment.start
    if end > span.start:
        return None
    if not span.is_block and memory not in ("dense", "window"):
        state = store.get(keys.key(checkpoint_kind_of(identity), span.end))
        if state is None:
            return None
        parts.append(ObjectPart(Segment(span.end, NO_TOKENS), state))
    return parts


def checkpoint_kind_of(identity: Identity) -> str:
    return kinds.CHECKPOINT if identity.settings["memory"] == "hybrid" else kinds.SNAPSHOT


def _read_until(store: Store, found: FoundEntry, segment: Segment, end: int, memory: str) -> ObjectPart | None:
    """Read a segment, and cut it at `end` if its bytes are understood."""
    payload = store.read(found)
    if payload is None:
        return None
    header, cut = SegmentHeader.unpack(found.record.note), cut_packed if is_packed(payload) else cut_range
    if end < segment.end and header and (arrays := cut(payload, memory, segment.start, segment.end, end)) is not None:
        shorter = Segment(segment.start, segment.tokens[: end - segment.start], spelling=header.until(end).spelling)
        return ObjectPart(shorter, b"".join(array.tobytes() for array in arrays))
    return ObjectPart(segment, payload)
