"""Turns what `llamakv chat` was given into a conversation, its model and the first message.

All of this runs before llama.cpp is imported, so that bad input is refused at once.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from llamakv.chat.files import image_url, piped_text, read_file, read_files, stripped
from llamakv.conversations.conversation import (
    Document,
    Turn,
    can_be_read_again,
    current_documents,
    latest_versions,
    message_text,
)
from llamakv.conversations.folder import ConversationFolder, Transcript
from llamakv.documents.text import AS_TEXT, ReadSettings
from llamakv.errors import LlamaKVError
from llamakv.hub.resolve import find_model_file, with_ollama_name
from llamakv.settings import ModelSettings

# These fields of `ModelSettings` say which model it is.
NAMING_FIELDS = ("path", "hf_repo", "hf_file", "ollama_name")


def open_transcript(name: str | None, *, resume: bool, saves: bool) -> Transcript:
    """Open the most recent conversation if `resume` is set, else the one of this name, or else start a new one."""
    if resume and name is not None:
        raise LlamaKVError("--continue and --conversation both choose a conversation; give one of them")
    folder = ConversationFolder()
    return Transcript(folder, folder.latest() if resume else name, saves=saves)


def use_system_flags(transcript: Transcript, system: str, paths: Sequence[Path], encoding: str | None) -> None:
    """Set a system prompt that opens with the text of these files, and record them so that edits are followed."""
    _check_encodable(system, "--system")
    files = [stripped(read_file(path, encoding)) for path in takewhile(can_be_read_again, paths)]
    if not system.startswith(message_text(files, "")):
        raise LlamaKVError("a --system-file changed while it was read; run the command again")
    transcript.use_system(system, files)


def read_turn(
    question: str,
    patterns: Sequence[str],
    images: Sequence[Path],
    encoding: str | None,
    history: Sequence[Turn] = (),
    pinned: Sequence[Document] = (),
    reading: ReadSettings = AS_TEXT,
) -> Turn:
    """Read the images, the files that `patterns` name and standard input, and return them as a turn.

    Piped text is a document. It is the question instead if there is none, unless it is all that the conversation holds.
    A pin's documents come first, but for any that `patterns` name again.
    """
    _check_encodable(question, "the prompt")
    files = read_files(patterns, encoding, [*current_documents(history), *pinned], reading=reading)
    documents = latest_versions([*pinned, *files])
    turn = Turn(question, images=[image_url(path) for path in images], documents=documents)
    if piped := piped_text(encoding, reading):
        if not question and (turn.documents or history):
            turn.user = piped
        else:
            turn.documents.append(Document(None, piped))
    return turn


def choose_model(
    remembered: ModelSettings, flags: ModelSettings, given: Collection[str], *, is_new: bool = True
) -> ModelSettings:
    """Return the model that a conversation runs on: what it remembers, with the flags that were given laid over that.

    `given` names the fields of `flags` and of its template that the user set. A model that `flags` has only by default
    counts for a new conversation alone. Paths come back absolute, so that they hold in any directory.
    """
    if not is_new and not set(given).intersection(NAMING_FIELDS):
        flags = replace(flags, path=None, hf_repo=None, ollama_name=None)
    flags = with_absolute_paths(flags)
    if flags.is_chosen and fields_of(flags, NAMING_FIELDS) != fields_of(remembered, NAMING_FIELDS):
        # One model's adapters, projector and context size mean nothing to another.
        return flags
    template = replace(remembered.template, **fields_of(flags.template, given))
    chosen = replace(remembered, template=template, **fields_of(flags, given))
    _check_remembered_files(chosen, given)
    return chosen


def with_absolute_paths(model: ModelSettings) -> ModelSettings:
    """Return the settings with paths that hold in any directory. Raise if the model's file is not there."""
    model = with_ollama_name(model)
    return replace(
        model,
        path=find_model_file(model.path) if model.path else None,
        projector=_absolute(model.projector) if model.projector else None,
        adapters={str(_absolute(Path(path))): scale for path, scale in model.adapters.items()},
    )


def fields_of(settings: object, names: Collection[str]) -> dict[str, Any]:
    """Return those fields of some settings that have these names."""
    return {name: value for name, value in vars(settings).items() if name in names}


def _check_remembered_files(model: ModelSettings, given: Collection[str]) -> None:
    files = [("path", "-m", model.path), ("projector", "--mmproj", model.projector)]
    files += [("adapters", "--lora", Path(path)) for path in model.adapters]
    for name, flag, path in files:
        if path and name not in given and not path.exists():
            raise LlamaKVError(f"this conversation used {path}, which is gone; give {flag} FILE")


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


def _check_encodable(argument: str, subject: str) -> None:
    """Raise for an argument that was not valid UTF-8, which Python passes on with lone surrogates."""
    try:
        argument.encode()
    except UnicodeEncodeError as error:
        raise LlamaKVError(f"{subject} is not valid UTF-8; convert it, or pass it in a file or a pipe") from error
