"""The saved conversations, one file each, and one terminal's view of a file that others may be adding to.

Saved conversations as people read them.
"""

import os
import re
import secrets
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from llamakv.conversations.conversation import Conversation, Document, Turn, count_placeholders, decode, encode, now
from llamakv.errors import LlamaKVError
from llamakv.files import TEMPORARY_SUFFIX, atomic_writer, default_data_dir, make_private_dir
from llamakv.settings import model_name

_NAME = re.compile(r'[^\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|.\s-][^\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|]*')
_MOST_NAME_BYTES = 200
_LOCK_WAIT_SECONDS = 30


def new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and len(name.encode()) <= _MOST_NAME_BYTES


class ConversationFolder:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path or default_data_dir() / "conversations"

    def file_of(self, name: str) -> Path:
        if not _is_name(name):
            raise LlamaKVError(f"{name!r} cannot name a conversation; use a short name of letters, digits and dashes")
        return self.path / f"{name}.json"

    def names(self) -> list[str]:
        """The most recently used first."""
        written = {}
        for file in self.path.glob("*.json"):
            with suppress(FileNotFoundError):
                written[file.stem] = file.stat().st_mtime_ns
        return sorted(filter(_is_name, written), key=lambda name: (written[name], name), reverse=True)

    def latest(self) -> str:
        if names := self.names():
            return names[0]
        raise LlamaKVError(f"there is no conversation in {self.path} yet; start one with `llamakv chat`")

    def find(self, name: str) -> Conversation | None:
        file = self.file_of(name)
        try:
            return decode(file.read_bytes(), file)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise LlamaKVError(f"cannot read {file}: {error.strerror}; check its permissions") from error

    def read(self, name: str) -> Conversation:
        if conversation := self.find(name):
            return conversation
        raise _missing(name)

    def readable(self) -> dict[str, Conversation]:
        """Returns every conversation that can be opened, by its name."""
        found = {}
        for name in self.names():
            with suppress(LlamaKVError):
                found[name] = self.read(name)
        return found

    def write(self, name: str, conversation: Conversation, *, keeps_place: bool = False) -> None:
        """Call this inside `locked`, on what was read inside it. `keeps_place` does not make it the most recent."""
        path = self.file_of(name)
        before = path.stat() if keeps_place else None
        with atomic_writer(path) as file:
            file.write(encode(conversation))
        if before:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def read_for_deletion(self, names: Sequence[str], *, force: bool) -> list[Conversation]:
        """Returns those that can be opened. Raises if one is missing, or without `force` if one cannot be opened."""
        conversations = []
        for name in names:
            if not self.file_of(name).exists():
                raise _missing(name)
            try:
                conversations.append(self.read(name))
            except LlamaKVError as error:
                if not force:
                    raise LlamaKVError(f"{error}, or delete it with --force") from error
        return conversations

    def delete(self, names: Sequence[str]) -> None:
        with self.locked():
            self.remove_leftovers()
            for name in names:
                self.file_of(name).unlink(missing_ok=True)

    def remove_leftovers(self) -> None:
        """Call this inside `locked`. Nobody is writing then, so any temporary file is a killed writer's copy."""
        for file in self.path.glob(f".*{TEMPORARY_SUFFIX}"):
            file.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        make_private_dir(self.path)
        try:
            with FileLock(self.path / ".lock", timeout=_LOCK_WAIT_SECONDS, mode=0o600):
                yield
        except Timeout as error:
            raise LlamaKVError(f"another llamakv is stuck writing to {self.path}; resume or end it") from error


def _missing(name: str) -> LlamaKVError:
    return LlamaKVError(f"there is no conversation named {name!r}; `llamakv conversations list` shows the names")


class DeletedError(LlamaKVError):
    """The conversation was deleted while it was open."""

    def __init__(self, conversation: Conversation) -> None:
        super().__init__("this conversation was deleted in another terminal; the next message starts a new one")
        self.conversation = conversation


class Transcript:
    def __init__(self, folder: ConversationFolder, name: str | None = None, *, saves: bool = True) -> None:
        self.folder = folder
        self.name = new_name() if name is None else name
        self.saves = saves
        stored = folder.find(self.name)
        self.conversation = stored or Conversation()
        self.cache_dir: Path | None = None
        """It is recorded with the next change."""
        self._has_file = stored is not None
        self._has_unsaved_system = False

    def refresh(self) -> int:
        """Take in what other terminals have saved, and return how many turns are new.

        If the file has been deleted, this view starts anew and raises `DeletedError`.
        """
        stored = self.folder.find(self.name) if self.saves else None
        if stored is None and self._has_file and self.saves:
            deleted, self.conversation = self.conversation, Conversation(model=self.conversation.model)
            self._has_file = self._has_unsaved_system = False
            raise DeletedError(deleted)
        if stored is None:
            return 0
        self._has_file = True
        known = {turn.id for turn in self.conversation.turns}
        if self._has_unsaved_system:
            stored = replace(stored, system=self.conversation.system, system_files=self.conversation.system_files)
        self.conversation = replace(stored, model=self.conversation.model)
        return sum(turn.id not in known for turn in stored.turns)

    def use_system(self, system: str | None, files: Sequence[Document] = ()) -> None:
        """Set the system prompt, which opens with the text of `files`.

        It is saved with the next change, so a command that fails before its turn alters nothing.
        """
        self.conversation.system_files = list(files)
        self.conversation.system, self._has_unsaved_system = system or None, True

    def put(self, turn: Turn) -> None:
        self._change(lambda conversation: conversation.put(turn))

    def put_reply(self, answered: Turn, asked: Conversation) -> None:
        """Saves a turn with its reply, unless the turn has gone from `asked` or a text was forgotten meanwhile.

        The reply could repeat that text, which must not come back.
        """

        def change(conversation: Conversation) -> None:
            has_forgotten = count_placeholders(conversation) > count_placeholders(asked)
            if not has_forgotten and any(turn.id == answered.id for turn in conversation.turns):
                conversation.put(answered)

        self._change(change)

    def drop_unsaved_system(self) -> bool:
        """Goes back to the saved system prompt, if there is one, and returns whether that changed anything."""
        if not (self._has_unsaved_system and self.saves):
            return False
        unsaved, stored = self.conversation.system, self.folder.find(self.name) or Conversation()
        self.conversation.system, self.conversation.system_files = stored.system, stored.system_files
        self._has_unsaved_system = False
        return unsaved != stored.system

    def remove(self, turn: Turn) -> None:
        self._change(lambda conversation: conversation.remove(turn))

    def save(self) -> None:
        self._change(lambda conversation: None)

    def _change(self, change: Callable[[Conversation], None]) -> None:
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
        self.conversation, self._has_unsaved_system, self._has_file = changed, False, True


_ENDINGS = {"stop": "", "length": " (cut off)", "interrupted": " (stopped)", "pending": " (no reply)"}


@dataclass(frozen=True)
class Summary:
    """A file that cannot be opened has only its name, its path and the `error`."""

    name: str
    file: str
    updated: str | None = None
    turns: int | None = None
    model: str | None = None
    preview: str | None = None
    error: str | None = None


def preview(text: str, width: int = 70) -> str:
    line = " ".join(text.split(maxsplit=width)[:width])
    return line if len(line) <= width else line[: width - 3] + "..."


def local_time(time: str) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%Y-%m-%d %H:%M")


def summaries(folder: ConversationFolder) -> Iterator[Summary]:
    for name in folder.names():
        file = str(folder.file_of(name))
        try:
            if found := folder.find(name):
                opening = preview(found.turns[0].user or found.turns[0].text) if found.turns else ""
                yield Summary(name, file, found.updated, len(found.turns), model_name(found.model), opening)
        except LlamaKVError as error:
            yield Summary(name, file, error=str(error))


def as_markdown(name: str, conversation: Conversation) -> str:
    blocks = [f"# {name}", f"Model: {model_name(conversation.model)}"]
    if conversation.system:
        blocks += ["## System", conversation.system]
    for turn in conversation.turns:
        blocks += [f"## You, {local_time(turn.time)}", " ".join("[image]" for _ in turn.images), turn.text]
        reasoning = textwrap.indent(turn.reasoning or "", "> ", lambda line: True)
        blocks += [f"## Assistant{_ENDINGS[turn.ending]}", reasoning, turn.assistant]
    return "\n\n".join(filter(None, blocks))
