"""Keeps the text that was extracted from documents, under a hash of their bytes."""

import hashlib
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property

from llamakv.cache import kinds
from llamakv.cache.store.entry import Entry, Record, make_key
from llamakv.cache.store.store import Store
from llamakv.documents.extraction import Extracted
from llamakv.documents.formats import DocumentFormat
from llamakv.files import default_cache_dir
from llamakv.settings import CacheSettings, PromptSource

# Raise this when a reader is changed to give other text for the same file.
_READERS_VERSION = 4


@dataclass
class TextCache:
    """The extracted texts in the directory of `settings`, which is opened with the first document.

    An entry's payload is the text, as `forget` searches it. Its note is the reader's remark, and the source.
    """

    settings: CacheSettings
    conversation: Callable[[], str] | None = None
    """Gives the id of the conversation that files are read for, so that deleting it removes their text."""
    _unstored: dict[str, tuple[Extracted, int]] = field(default_factory=dict, init=False)
    """The texts that wait for `keep`, by key, each with the count of purges from before it was extracted."""

    def text_of(self, document_format: DocumentFormat, data: bytes, extract: Callable[[], Extracted]) -> Extracted:
        """Return the text of the document with these bytes. On a miss, `extract` gives it, and it is stored.

        For a conversation, storing waits for `keep`, since nothing would delete the text of a message that is refused.
        """
        from llamakv.cache.prefix.segment_header import split_source  # This imports numpy.

        store = self._store
        key = make_key(kinds.TEXT, f"{_READERS_VERSION} {document_format} ".encode() + hashlib.sha256(data).digest())
        store.notice_removals()
        found = store.first(key)
        if found and (payload := store.read(found)) is not None:
            store.touch([key])
            store.start_writing()
            return Extracted(str(payload, "utf-8"), split_source(found.record.note)[0].decode())
        since = store.purges_seen
        extracted, since = self._unstored.get(key) or (extract(), since)
        if self.conversation:
            self._unstored[key] = extracted, since
        else:
            self._put(key, extracted, since)
        return extracted

    def keep(self, texts: Container[str]) -> None:
        """Store the waiting texts that are among these stripped ones, and drop the others."""
        for key, (extracted, since) in self._unstored.items():
            if extracted.text.strip() in texts:
                self._put(key, extracted, since)
        self._unstored.clear()

    def _put(self, key: str, extracted: Extracted, since: int) -> None:
        from llamakv.cache.prefix.segment_header import with_source

        # No turn has this id, so the text also goes when `/file ""` drops the files of a turn that was undone.
        source = PromptSource("conversation", self.conversation(), "files") if self.conversation else None
        record = Record(key, note=with_source(extracted.remark.encode(), source))
        self._store.put(Entry(record, extracted.text.encode(), since=since))

    @cached_property
    def _store(self) -> Store:
        from llamakv.cache.prefix.identity import rules_under

        settings = self.settings
        return Store(
            settings.cache_dir or default_cache_dir(),
            ram_bytes=0,
            disk_bytes=settings.disk_bytes,
            read_only=settings.read_only,
            rules=rules_under(lambda: None),
        )
