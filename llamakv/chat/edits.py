"""Finding the files of a conversation that were edited since it read them."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from llamakv.chat.files import file_digest, read_file
from llamakv.chat.prompt import file_document
from llamakv.errors import LlamaKVError
from llamakv.saved.documents import Document


class EditFinder:
    """Compares documents with their files. `note` tells the user of a file that cannot be compared, once."""

    def __init__(self, encoding: str | None, note: Callable[[str], None]) -> None:
        self._encoding = encoding
        self._note = note
        self._noted: set[str] = set()

    def attachment(self, document: Document) -> Document:
        """Return the attached file as it is now, or `document` itself if its text is the same."""
        content = self._edited_content(document)
        if content is None:
            return document
        present = file_document(content)
        return document if present.text == document.text else present

    def system_file(self, document: Document) -> Document:
        """Return the system prompt's file as it is now, or `document` itself if its text is the same."""
        content = self._edited_content(document)
        if content is None or content.text.strip() == document.text:
            return document
        return replace(content, text=content.text.strip())

    def _edited_content(self, document: Document) -> Document | None:
        """Read the document's file again if its bytes may have changed."""
        name, path = document.name, document.path
        if name is None:
            return None
        if path is None:
            # Here the name may well be another project's file, so the user must decide.
            if os.path.isfile(name) and os.path.getmtime(name) > document.changed_at and not os.path.isabs(name):
                self._note_once(
                    f"{name} here is newer than the one attached, whose folder the conversation does not record. "
                    f"If it is the same file, attach it again with -f or /file."
                )
            return None
        if not os.path.isfile(path):
            self._note_once(f"{name} is no longer at {path}; the conversation keeps the text that it had.")
            return None
        try:
            if not _has_changed(document, path):
                return None
            return read_file(Path(path), name, self._encoding)
        except (LlamaKVError, OSError) as error:
            raise LlamaKVError(
                f"{path} has changed since it was attached, and cannot be read again (move it away to go on with the "
                f"saved text): {error}"
            ) from error

    def _note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._note(text)


def _has_changed(document: Document, path: str) -> bool:
    if document.digest is None:
        return os.path.getmtime(path) > document.changed_at
    return file_digest(Path(path)) != document.digest
