"""What the store knows about an entry besides its payload."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Tier = Literal["ram", "disk"]
Payload = bytes | memoryview

DIGEST_BYTES = 16
# A key is also a relative path, so keys that come from files are checked against this before use.
_KEY = re.compile(rf"[a-z]{{1,16}}/[0-9a-f]{{{2 * DIGEST_BYTES}}}")


def make_key(kind: str, content: bytes) -> str:
    return f"{kind}/{hashlib.blake2b(content, digest_size=DIGEST_BYTES).hexdigest()}"


def is_key(text: object) -> bool:
    return isinstance(text, str) and _KEY.fullmatch(text) is not None


def kind_of(key: str) -> str:
    return key.partition("/")[0]


@dataclass(frozen=True, slots=True)
class Record:
    key: str
    parent: str = ""
    """The entry that this one extends. A parent is evicted only after its children."""
    owner: str = ""
    """The entry that describes the model this one belongs to."""
    note: bytes = b""
    """What a lookup needs to know without reading the payload."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A record and its payload, on their way into the store."""

    record: Record
    payload: Payload
    replace: bool = False
    on_conflict: Callable[[Record], Record | None] | None = None
    """Given the record that another writer put under the key first, says where this entry goes instead."""
    since: int | None = None
    """The store's `purges_seen` when the work on it began. After a purge, such an entry is no longer taken."""


class FoundEntry(NamedTuple):
    record: Record
    tier: Tier
    size: int


@dataclass(frozen=True, slots=True)
class KindRules:
    """How one kind of entry is bounded and evicted, inside a tier's budget."""

    max_share: float = 1.0
    max_bytes: int | None = None
    max_entries: int | None = None
    plain_lru: bool = False
    """Evict by recency alone, with no credit for being used often."""

    def byte_limit(self, budget: int) -> int:
        share = int(budget * self.max_share)
        return share if self.max_bytes is None else min(share, self.max_bytes)
