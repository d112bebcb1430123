"""Makes a stored prefix whole again, for a pin that would otherwise reuse packed entries.

Everything from the first rounded cell on is prefilled again, since the later KV was computed from that cell. The new KV
goes into the entries that are there. No key changes, so other prompts and pins that share those entries lose nothing.
"""

from llamakv.cache import kinds
from llamakv.cache.prefix.match import Matcher, Piece, PrefixKeys, checkpoint_kind
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.packing import first_rounded, with_cells_of
from llamakv.cache.prefix.tokens import blocks, edge_before
from llamakv.cache.store.entry import Payload
from llamakv.cache.store.store import Store


class Renewal:
    """What is left to compute again of the prompt in `keys`. Making one reads the prompt's entries.

    Attributes:
        whole_length: How many of the prompt's tokens may be reused. It grows as entries are renewed.
        checkpoints: The positions of the stored checkpoints beyond that, at which the prefill must stop.
    """

    def __init__(self, store: Store, keys: PrefixKeys, family: MemoryFamily) -> None:
        self._store = store
        self._family = family
        matcher, length = Matcher(store, keys), len(keys.tokens)
        pieces = matcher.match(family.grid)
        # An unfinished last block may have a copy, which only exports read.
        *_, (last_start, _) = blocks(keys.tokens, family.grid)
        pieces += filter(None, [matcher.best_piece(keys.key(kinds.BLOCK, length), last_start, length)])
        rounded = (position for piece in pieces if (position := self._first_rounded(piece)) is not None)
        self.whole_length = edge_before(keys.tokens, next(rounded, length))
        self.checkpoints: set[int] = set()
        at_most = 0 if family.rewinds else length
        while found := matcher.last_checkpoint(checkpoint_kind(family), at_most, above=self.whole_length):
            self.checkpoints.add(found.position)
            at_most = found.position - 1

    def renew(self, piece: Piece, payload: Payload) -> None:
        """Put new KV, for the tokens from the start of a piece's segment to the end of the piece, into its entry."""
        if piece.end < piece.segment.end:
            stored = self._store.read(piece.found)
            if stored is None:
                return
            payload = with_cells_of(stored, payload, self._family.name)
        self._store.rewrite(piece.found.record, payload)

    def _first_rounded(self, piece: Piece) -> int | None:
        """Return the position of a piece's first rounded cell, or None if it has none within the prompt."""
        position = first_rounded(self._store.read(piece.found) or b"", self._family.name)
        return position if position is not None and position < piece.end else None
