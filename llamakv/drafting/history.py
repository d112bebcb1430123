"""The latest prompts and replies of one identity, as tokens. They are kept in the store as a ring of pages."""

import os
import threading
from contextlib import suppress

import numpy as np

from llamakv.drafting.guessing import Odds, Text
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.store.record import Entry, Record, make_key
from llamakv.store.store import Store

PAGE_TOKENS, PAGES = 8192, 32
_UNSTORED_TOKENS = 2**16
_TOKEN = np.dtype("<i4")
_GAP = np.array([-1], _TOKEN)


class History:
    _stored: Text
    _unstored: Text
    _page: int
    """The number of the page that is being filled. Numbers only rise."""
    _page_tokens: int
    _on_disk: tuple[str, Record | None]
    """The key of the last page that was read or written, and what the disk had there."""

    def __init__(self, store: Store, identity: Identity) -> None:
        self.store = store
        self.is_forgotten = False
        self.odds = Odds()
        """What one namespace's text teaches must not show in another's drafts."""
        self._identity = identity
        self._lock = threading.Lock()
        self._load()

    @property
    def texts(self) -> tuple[Text, Text]:
        return self._stored, self._unstored

    def refresh(self) -> None:
        """Read the pages again if another process has written or cleared them. Cleared text must not come back."""
        with self._lock:
            key, record = self._on_disk
            if (found := self.store.record_on_disk(key)) != record:
                self.store.remove_from_ram([self._key(page) for page in range(PAGES)])
                self._load()
                self.odds = self.odds if found else Odds()

    def add(self, tokens: Text, *, stores: bool) -> None:
        text = np.concatenate([tokens[-_UNSTORED_TOKENS:].clip(-1).astype(_TOKEN), _GAP])
        self.refresh()
        with self._lock:
            if stores and self.store.accepts_entries and not self.is_forgotten:
                self._write(text)
            else:
                self._unstored = np.concatenate([self._unstored, text])[-_UNSTORED_TOKENS:]

    def _write(self, text: Text) -> None:
        unwritten = np.concatenate([self._stored[len(self._stored) - self._page_tokens :], text])
        self._stored = np.concatenate([self._stored, text])[-PAGE_TOKENS * PAGES :]
        self._identity.register(self.store)
        first, owner = self._page, self._identity.key
        for self._page, start in enumerate(range(0, len(unwritten), PAGE_TOKENS), first):
            page = unwritten[start : start + PAGE_TOKENS]
            # The stamp tells this write from another process's of the same page.
            record = Record(self._key(self._page), owner, owner, b"%d %s" % (self._page, os.urandom(4).hex().encode()))
            self.store.put(Entry(record, page.tobytes(), replace=True, follows=self._on_disk[1]))
            self._page_tokens = len(page)
            if self.store.writes_disk:
                self._on_disk = record.key, record

    def _load(self) -> None:
        pages: dict[int, Text] = {}
        # These come first, so that a write in between shows as a change.
        records = {key: self.store.record_on_disk(key) for key in map(self._key, range(PAGES))}
        if self.store.writes_disk:  # RAM may still hold what another process has replaced or cleared.
            self.store.remove_from_ram(list(records))
        for found in filter(None, map(self.store.first, records)):
            with suppress(ValueError):
                tokens = np.frombuffer(self.store.read(found) or b"", _TOKEN)
                pages[int(found.record.note.partition(b" ")[0])] = tokens[:PAGE_TOKENS].copy()
        self._page = max(pages, default=0)
        self._page_tokens = len(pages.get(self._page, ()))
        self._on_disk = self._key(self._page), records[self._key(self._page)]
        self._unstored = _GAP
        self._stored = np.concatenate([_GAP, *(pages[number] for number in sorted(pages))])

    def _key(self, page: int) -> str:
        return make_key(kinds.HISTORY, f"{self._identity.key} {page % PAGES}".encode())
