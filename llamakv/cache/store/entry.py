"""An entry of the store, its key, and the file that holds it on disk. docs/format.md describes the file."""

import hashlib
import mmap
import os
import re
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import xxhash

from llamakv.cache.store.faults import DamagedError
from llamakv.cache.store.mounts import is_on_network

if TYPE_CHECKING:
    from llamakv.cache.store.layout import CacheLayout, JsonDocument

Tier = Literal["ram", "disk"]
Payload = bytes | memoryview

DIGEST_BYTES = 16
# A key is also a relative path, so keys that come from files are checked against this before use.
_KEY = re.compile(rf"[a-z]{{1,16}}/[0-9a-f]{{{2 * DIGEST_BYTES}}}")

PACKED_MAGIC = b"llamakv pack"
"""The first bytes of a payload that is packed. llama.cpp refuses a state that begins with them."""
_MAGIC = b"llamakv\x01"
# Magic, checksum of the rest of the header, payload checksum, payload size, sizes of the names and of the note.
_FIXED = struct.Struct("<8s8s8sQII")
_CHECKED_FROM = 16
_PAYLOAD_ALIGNMENT = 64
_MAX_NAMES_BYTES = 256
BLOCK_BYTES = 4096
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


@dataclass(frozen=True, slots=True)
class Record:
    """What the store knows about an entry besides its payload. On disk, this is the file's header."""

    key: str
    parent: str = ""
    """The key of the entry that this one extends, if any. A parent is evicted only after its children."""
    owner: str = ""
    """The key of the identity (the model and its settings) that this entry belongs to, if any."""
    note: bytes = b""
    """What a lookup needs to know without reading the payload, such as a segment's tokens."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A record and its payload, on their way into the store."""

    record: Record
    payload: Payload
    replace: bool = False
    """Whether it takes the place of a file under the same key. Otherwise the first writer wins."""
    on_conflict: Callable[[Record], Record | None] | None = None
    """Given the record that another writer put under the key first, returns another record to try, or None."""
    since: int | None = None
    """The store's `purges_seen` when the work on this entry began. None means that it begins now."""


class FoundEntry(NamedTuple):
    """The result of a lookup: a record, the tier that has it, and the size of its payload."""

    record: Record
    tier: Tier
    size: int
    is_packed: bool = False


@dataclass(frozen=True, slots=True)
class KindRules:
    """How one kind of entry is bounded and evicted, inside a tier's budget."""

    max_share: float = 1.0
    """The largest share of the budget that entries of this kind may take together."""
    max_bytes: int | None = None
    max_entries: int | None = None
    plain_lru: bool = False
    """Whether to evict by recency alone, with no credit for being used often."""
    only_while_pinned: bool = False
    """Whether an entry goes as soon as no pin has it."""
    is_obsolete: Callable[[Record], bool] | None = None
    """Says whether all that an entry of this kind owns is of no use any more, and is to be evicted first."""
    pack: "Callable[[CacheLayout, JsonDocument, Record], Payload | None] | None" = None
    """Given a directory and its settings, returns the packed payload of a stored entry, or None to leave it alone."""

    def byte_limit(self, budget: int) -> int:
        """Return the most bytes that this kind may take of a tier with this budget."""
        share = int(budget * self.max_share)
        return share if self.max_bytes is None else min(share, self.max_bytes)


class EntryHeader(NamedTuple):
    """The parsed header of an entry file."""

    record: Record
    payload_offset: int
    payload_size: int
    payload_checksum: bytes
    is_packed: bool


def make_key(kind: str, content: bytes) -> str:
    """Return the key `KIND/HASH` for `content`. The key is also the path of the entry's file."""
    return f"{kind}/{hashlib.blake2b(content, digest_size=DIGEST_BYTES).hexdigest()}"


def is_key(text: object) -> bool:
    """Return whether `text` has the form of a key, and is therefore safe to use as a path."""
    return isinstance(text, str) and _KEY.fullmatch(text) is not None


def kind_of(key: str) -> str:
    return key.partition("/")[0]


def is_packed(payload: Payload) -> bool:
    """Return whether a payload is packed, in any version of the format."""
    return payload[: len(PACKED_MAGIC)] == PACKED_MAGIC


def bytes_on_disk(record: Record, payload_size: int) -> int:
    """Return the space that an entry's file takes, in whole blocks of the file system."""
    header_size = rounded_up(_FIXED.size + len(_names(record)) + len(record.note), _PAYLOAD_ALIGNMENT)
    return rounded_up(header_size + payload_size, BLOCK_BYTES)


def encode_header(record: Record, payload: Payload) -> bytes:
    """Return the bytes that go before `payload` in its file."""
    names = _names(record)
    fixed = _FIXED.pack(_MAGIC, b"", xxhash.xxh3_64_digest(payload), len(payload), len(names), len(record.note))
    header = fixed + names + record.note
    checked = header.ljust(rounded_up(len(header), _PAYLOAD_ALIGNMENT), b"\0")[_CHECKED_FROM:]
    return _MAGIC + xxhash.xxh3_64_digest(checked) + checked


def parse(data: memoryview) -> tuple[Record, memoryview]:
    """Return the record and the payload of a whole file. Raise DamagedError if either fails its checksum."""
    header = _parse_header(lambda size: bytes(data[:size]), len(data))
    payload = data[header.payload_offset :]
    if xxhash.xxh3_64_digest(payload) != header.payload_checksum:
        raise DamagedError("its payload fails its checksum")
    return header.record, payload


def read_header(path: str) -> EntryHeader:
    """Read and check a file's header, but not its payload. Raise DamagedError or OSError."""
    descriptor = os.open(path, _OPEN_FLAGS)
    try:
        block = os.read(descriptor, BLOCK_BYTES)

        def first_bytes(size: int) -> bytes:
            return block[:size] if size <= len(block) else block + os.read(descriptor, size - len(block))

        return _parse_header(first_bytes, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)


def map_file(path: str) -> memoryview:
    """Return a file's bytes through mmap. The file stays mapped until the last view of them is dropped.

    A file on a network file system is read instead. Another machine can delete it, or the server can go away, and
    touching a mapped page would then kill the process.
    """
    descriptor = os.open(path, _OPEN_FLAGS)
    try:
        if is_on_network(path, os.fstat(descriptor).st_dev):
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                return memoryview(file.read() or b"")
        if sys.platform == "linux":
            # One call that maps every page is several times cheaper than a fault for each few.
            return memoryview(mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ))
        return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    except ValueError as error:
        raise DamagedError("it is empty") from error
    finally:
        os.close(descriptor)


def _parse_header(first_bytes: Callable[[int], bytes], file_size: int) -> EntryHeader:
    """Check and parse a header, or raise DamagedError. `first_bytes(n)` returns the file's first n bytes."""
    fixed = first_bytes(_FIXED.size)
    if len(fixed) < _FIXED.size or not fixed.startswith(_MAGIC):
        raise DamagedError("not an entry file")
    _, checksum, payload_checksum, payload_size, names_size, note_size = _FIXED.unpack(fixed)
    note_start = _FIXED.size + names_size
    payload_offset = rounded_up(note_start + note_size, _PAYLOAD_ALIGNMENT)
    if names_size > _MAX_NAMES_BYTES or payload_offset + payload_size != file_size:
        raise DamagedError("its size is not what its header says")
    opening = first_bytes(payload_offset + len(PACKED_MAGIC))
    header = opening[:payload_offset]
    if xxhash.xxh3_64_digest(header[_CHECKED_FROM:]) != checksum:
        raise DamagedError("its header fails its checksum")
    key, *links = header[_FIXED.size : note_start].decode("latin-1").split(" ")
    if len(links) != 2 or not is_key(key) or not all(link == "" or is_key(link) for link in links):
        raise DamagedError("its header names no valid key")
    record = Record(key, links[0], links[1], header[note_start : note_start + note_size])
    return EntryHeader(record, payload_offset, payload_size, payload_checksum, is_packed(opening[payload_offset:]))


def rounded_up(size: int, unit: int) -> int:
    return size + -size % unit


def _names(record: Record) -> bytes:
    return f"{record.key} {record.parent} {record.owner}".encode()
