"""Noticing cells that were removed or added behind the cache's back.

llama.cpp does not count a sequence's cells for us, but the size of its saved state does: each takes the same bytes.
"""

from collections.abc import Callable

from llamakv.llama.memory import ContextMemory


class CellCount:
    def __init__(self, memory: ContextMemory) -> None:
        self._memory = memory
        self._length = self._bytes = 0
        self._bytes_per_token: float | None = None

    def trust(self, length: int) -> None:
        """The sequence is known to be sound now, with `length` positions."""
        self._length, self._bytes = length, self._size() if length else 0

    def decode_text(self, length: int, count: int, decode: Callable[[], None]) -> None:
        """Run a decode of `count` tokens after `length`. The first ones show how the size grows."""
        # Unfamiliar memory need not grow evenly.
        is_measured = self._bytes_per_token is None and length and count and self._memory.family.name != "snapshot"
        is_measured = is_measured and self._memory.length() == length
        before = self._size() if is_measured else 0
        decode()
        if is_measured:
            self._bytes_per_token = (self._size() - before) / count
        elif not length:
            self.trust(count)

    def is_as_expected(self, length: int) -> bool:
        trusted_length, trusted_bytes = self._length, self._bytes
        self.trust(length)
        if not trusted_length or (length != trusted_length and self._bytes_per_token is None):
            return True
        return self._bytes == trusted_bytes + (length - trusted_length) * (self._bytes_per_token or 0)

    def _size(self) -> int:
        return self._memory.sequence_bytes() - self._memory.window_bytes()
