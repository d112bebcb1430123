"""Makes a stored prefix whole again, for a pin that would otherwise reuse packed entries.

Everything from the first rounded cell on is prefilled again, since the later KV was computed from that cell. The new KV
goes into the entries that are there. No key changes, so other prompts and pins that share those entries lose nothing.
An entry that goes on with another prompt's tokens stays packed, and the pin gets a copy of that block for itself.
"""

from llamakv.cache import kinds
from llamakv.cache.prefix.match import Matcher, Piece, PrefixKeys, checkpoint_kind, matched_length, unshared_cover
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.packing import first_rounded
from llamakv.cache.prefix.tokens import blocks, edge_before
from llamakv.cache.store.entry import FoundEntry, Payload
from llamakv.cache.store.store import Store


class Renewal:
    """What is left to compute again of the prompt in `keys`. Making one reads the prompt's entries.

    Attributes:
        whole_length: How many of the prompt's tokens may be reused. It grows as entries are renewed.
        checkpoints: The positions of the stored checkpoints beyond that, at which the prefill must stop.
    """

    def __init__(self, store: Store, keys: PrefixKeys, family: MemoryFamily) -> None:
        self._store = store
        self._keys = keys
        self._family = family
        self._known_whole: set[FoundEntry] = set()
        self.find_loss()

    def find_loss(self) -> bool:
        """Set the attributes by what the store has now, and return whether anything is to be computed again.

        An entry that has proved whole is not read again.
        """
        keys, family = self._keys, self._family
        matcher, length = Matcher(self._store, keys), len(keys.tokens)
        pieces: list[Piece] = []
        for start, line in blocks(keys.tokens, family.grid):
            end = min(line, length)
            matched = matcher.match_block(start, line)
            copy = matcher.best_piece(keys.key(kinds.BLOCK, end), start, end)
            pieces += unshared_cover(matched) or ([copy] if copy else matched)
            if matched_length(matched) < end:
                break
        rounded = (position for piece in pieces if (position := self._first_rounded(piece)) is not None)
        self.whole_length = edge_before(keys.tokens, next(rounded, length))
        self.checkpoints: set[int] = set()
        at_most = 0 if family.rewinds else length
        while found := matcher.last_checkpoint(checkpoint_kind(family), at_most, above=self.whole_length):
            self.checkpoints.add(found.position)
            at_most = found.position - 1
        return self.whole_length < length

    def renew(self, piece: Piece, payload: Payload) -> None:
        """Put new KV into the entry of a piece that ends where its segment does."""
        self._store.rewrite(piece.found.record, payload)

    def _first_rounded(self, piece: Piece) -> int | None:
        """Return the position of a piece's first rounded cell, or None if it has none within the prompt."""
        positions = []
        # The disk's entry may have been packed while RAM still has it whole.
        for found in self._store.find(piece.key):
            if found in self._known_whole or (payload := self._store.read(found)) is None:
                continue
            position = first_rounded(payload, self._family.name)
            if position is None:
                self._known_whole.add(found)
            elif position < piece.end:
                positions.append(position)
        return min(positions, default=None)
