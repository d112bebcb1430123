"""The saved conversations, one file each, which several terminals may write at once.

`ConversationFolder` reads and writes whole files. A `Transcript` is one terminal's view of one of them: under the
folder's lock, it reads the file again before each change, so that no other terminal's turn is lost.
"""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from llamakv.conversations.conversation import Conversation, Document, Turn, count_placeholders, decode, encode, now
from llamakv.errors import LlamaKVError
from llamakv.files import TEMPORARY_SUFFIX, atomic_writer, default_data_dir, make_private_dir

# A name must be a file name on every system. It does not start with a dot, a space or a dash.
_NAME = re.compile(r'[^\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|.\s-][^\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|]*')
_MOST_NAME_BYTES = 200
_LOCK_WAIT_SECONDS = 30


class ConversationFolder:
    """The folder of conversation files. By default, it is in the user's data directory."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or default_data_dir() / "conversations"

    def file_of(self, name: str) -> Path:
        """Return the path of a conversation's file, which need not exist. Raise if the name is not allowed."""
        if not _is_name(name):
            raise LlamaKVError(f"{name!r} cannot name a conversation; use a short name of letters, digits and dashes")
        return self.path / f"{name}.json"

    def names(self) -> list[str]:
        """Return the names of the conversations, the most recently saved first."""
        written = {}
        for file in self.path.glob("*.json"):
            with suppress(FileNotFoundError):
                written[file.stem] = file.stat().st_mtime_ns
        return sorted(filter(_is_name, written), key=lambda name: (written[name], name), reverse=True)

    def latest(self) -> str:
        """Return the name of the most recently saved conversation, or raise if there is none."""
        if names := self.names():
            return names[0]
        raise LlamaKVError(f"there is no conversation in {self.path} yet; start one with `llamakv chat`")

    def find(self, name: str) -> Conversation | None:
        """Return a conversation, or None if it has no file. Raise if the file cannot be opened."""
        file = self.file_of(name)
        try:
            return decode(file.read_bytes(), file)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise LlamaKVError(f"cannot read {file}: {error.strerror}; check its permissions") from error

    def read(self, name: str) -> Conversation:
        """Return a conversation, or raise if it is missing or cannot be opened."""
        if conversation := self.find(name):
            return conversation
        raise LlamaKVError(f"there is no conversation named {name!r}; `llamakv conversations list` shows the names")

    def readable(self) -> dict[str, Conversation]:
        """Return every conversation that can be opened, by its name."""
        found = {}
        for name in self.names():
            with suppress(LlamaKVError):
                found[name] = self.read(name)
        return found

    def write(self, name: str, conversation: Conversation, *, keeps_place: bool = False) -> None:
        """Replace a conversation's file atomically. Call this inside `locked`, on what was read inside it.

        `keeps_place` keeps the file's modification time, so that the conversation does not become the most recent.
        """
        path = self.file_of(name)
        before = path.stat() if keeps_place else None
        with atomic_writer(path) as file:
            file.write(encode(conversation))
        if before:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def read_for_deletion(self, names: Sequence[str], *, force: bool) -> list[Conversation]:
        """Return those of the named conversations that can be opened.

        Raise if one is missing. Without `force`, also raise if one cannot be opened.
        """
        conversations = []
        for name in names:
            try:
                conversations.append(self.read(name))
            except LlamaKVError as error:
                if not self.file_of(name).exists():
                    raise
                if not force:
                    raise LlamaKVError(f"{error}, or delete it with --force") from error
        return conversations

    def delete(self, names: Sequence[str]) -> None:
        """Delete these conversations' files, and any copies that killed writers left. The cache is not touched."""
        with self.locked():
            self.remove_leftovers()
            for name in names:
                self.file_of(name).unlink(missing_ok=True)

    def remove_leftovers(self) -> None:
        """Delete the temporary files of killed writers. Call this inside `locked`, where nobody else is writing."""
        for file in self.path.glob(f".*{TEMPORARY_SUFFIX}"):
            file.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock against other writers. This makes the folder if need be."""
        make_private_dir(self.path)
        try:
            with FileLock(self.path / ".lock", timeout=_LOCK_WAIT_SECONDS, mode=0o600):
                yield
        except Timeout as error:
            raise LlamaKVError(f"another llamakv is stuck writing to {self.path}; resume or end it") from error


class Transcript:
    """One terminal's view of a conversation, which saves each change at once.

    Without a `name`, the conversation is new and is named by the time. Without `saves`, the file is read once and never
    written. The model's settings belong to this view, and are not taken from the file again.
    """

    def __init__(self, folder: ConversationFolder, name: str | None = None, *, saves: bool = True) -> None:
        self.folder = folder
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}" if name is None else name
        self.saves = saves
        stored = folder.find(self.name)
        self.conversation = stored or Conversation()
        self.cache_dir: Path | None = None
        """The cache directory in use, which the next change records in the file."""
        self._has_file = stored is not None
        self._has_unsaved_system = False

    def refresh(self) -> int:
        """Take in what other terminals have saved, and return how many turns are new.

        If the file has been deleted, this view starts anew and raises `DeletedError`.
        """
        stored = self.folder.find(self.name) if self.saves else None
        if stored is None and self._has_file and self.saves:
            deleted = self.conversation
            self.conversation = Conversation(model=deleted.model)
            self._has_file = self._has_unsaved_system = False
            raise DeletedError(deleted)
        if stored is None:
            return 0
        self._has_file = True
        known = {turn.id for turn in self.conversation.turns}
        if self._has_unsaved_system:
            stored = replace(stored, system=self.conversation.system, system_files=self.conversation.system_files)
        self.conversation = replace(stored, model=self.conversation.model)
        return len({turn.id for turn in stored.turns} - known)

    def use_system(self, system: str | None, files: Sequence[Document] = ()) -> None:
        """Set the system prompt, which opens with the text of `files`.

        It is saved with the next change, so a command that fails before its turn alters nothing.
        """
        self.conversation.system_files = list(files)
        self.conversation.system = system or None
        self._has_unsaved_system = True

    def put(self, turn: Turn) -> None:
        """Save a turn, in place of the one with its id or else at the end."""
        self._change(lambda conversation: conversation.put(turn))

    def put_reply(self, answered: Turn, asked: Conversation) -> None:
        """Save a turn with its reply, unless that turn has been removed or a text has been forgotten meanwhile.

        `asked` is the conversation as it was when the reply began. The reply could repeat a forgotten text, which
        must not come back.
        """

        def change(conversation: Conversation) -> None:
            has_forgotten = count_placeholders(conversation) > count_placeholders(asked)
            if not has_forgotten and any(turn.id == answered.id for turn in conversation.turns):
                conversation.put(answered)

        self._change(change)

    def drop_unsaved_system(self) -> bool:
        """Go back to the saved system prompt, or to none. Return whether that changed anything."""
        if not (self._has_unsaved_system and self.saves):
            return False
        unsaved = self.conversation.system
        stored = self.folder.find(self.name) or Conversation()
        self.conversation.system, self.conversation.system_files = stored.system, stored.system_files
        self._has_unsaved_system = False
        return unsaved != stored.system

    def remove(self, turn: Turn) -> None:
        self._change(lambda conversation: conversation.remove(turn))

    def save(self) -> None:
        """Save the system prompt and the model's settings as they are now."""
        self._change(lambda conversation: None)

    def _change(self, change: Callable[[Conversation], None]) -> None:
        """Read the file again, apply `change` to a copy, and write that. If that fails, the change is dropped."""
        if not self.saves:
            change(self.conversation)
            return
        try:
            with self.folder.locked():
                self.refresh()
                changed = replace(self.conversation, updated=now(), turns=list(self.conversation.turns))
                change(changed)
                if self.cache_dir and str(self.cache_dir) not in changed.cache_dirs:
                    changed.cache_dirs = [*changed.cache_dirs, str(self.cache_dir)]
                self.folder.write(self.name, changed)
        except OSError as error:
            raise LlamaKVError(
                f"cannot save the conversation in {self.folder.path}: {error.strerror}; "
                "set LLAMAKV_DATA_DIR to another place, or add --no-save"
            ) from error
        self.conversation = changed
        self._has_unsaved_system = False
        self._has_file = True


class DeletedError(LlamaKVError):
    """An open conversation was deleted elsewhere. `conversation` is what this terminal last had of it."""

    def __init__(self, conversation: Conversation) -> None:
        super().__init__("this conversation was deleted in another terminal; the next message starts a new one")
        self.conversation = conversation


def preview(text: str, width: int = 70) -> str:
    """Return the start of a text as one line of at most `width` characters."""
    line = " ".join(text.split(maxsplit=width)[:width])
    return line if len(line) <= width else line[: width - 3] + "..."


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and len(name.encode()) <= _MOST_NAME_BYTES
