"""The latest prompts and replies of one identity, as tokens to take guesses from.

The store keeps no second copy of that text. It keeps a list of the latest segments, whose headers hold their tokens,
so that whatever is removed from the cache is gone from the history too.
"""

import threading
from collections.abc import Sequence

import numpy as np

from llamakv.drafting.guessing import Odds, PackedTokens
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.prefix.matching import Segment
from llamakv.store.record import Entry, Record, is_key, make_key
from llamakv.store.store import Store

MOST_TOKENS = 2**18
# Each costs the reading of a header before a process's first reply.
MOST_SEGMENTS = 512
_TOKEN = np.dtype("<i4")
_GAP = np.array([-1], _TOKEN)


class DraftHistory:
    def __init__(self, store: Store, identity: Identity) -> None:
        self.store = store
        self.removals_seen = store.removals_seen
        self.odds = Odds()
        """What one namespace's text teaches must not show in another's drafts."""
        self._identity = identity
        self._key = make_key(kinds.RECENT, identity.key.encode())
        self._lock = threading.Lock()
        self.text = self._stored_text()

    def add(self, tokens: PackedTokens, segment_keys: Sequence[str]) -> None:
        """Adds tokens for this process, and lists the segments that hold them for later ones."""
        with self._lock:
            self.text = np.concatenate([self.text, tokens.clip(-1).astype(_TOKEN), _GAP])[-MOST_TOKENS:]
            if segment_keys:
                keys = list(dict.fromkeys([*self._listed_keys(), *segment_keys]))[-MOST_SEGMENTS:]
                record = Record(self._key, self._identity.key, self._identity.key)
                self.store.put(Entry(record, " ".join(keys).encode(), replace=True))

    def _listed_keys(self) -> list[str]:
        if self.store.writes_disk:  # Another process may have added to the list.
            self.store.remove_from_ram([self._key])
        return [key for key in bytes(self.store.get(self._key) or b"").decode("latin-1").split() if is_key(key)]

    def _stored_text(self) -> PackedTokens:
        runs, previous_key, previous_end = [_GAP], "", 0
        for key in self._listed_keys():
            found = self.store.first(key)
            if found and (segment := Segment.unpack(found.record.note)):
                if (found.record.parent, segment.start) != (previous_key, previous_end):
                    runs.append(_GAP)
                runs.append(segment.tokens.clip(-1).astype(_TOKEN))
                previous_key, previous_end = key, segment.end
        return np.concatenate([*runs, _GAP])
