"""Saved conversations as people read them."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from llamakv.chat.model_choice import model_name
from llamakv.errors import LlamaKVError
from llamakv.saved.conversation import Conversation
from llamakv.saved.folder import ConversationFolder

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
