"""The files and piped text that a conversation holds.

A conversation, and its file format. docs/chat.md describes the format, and later releases must keep reading it.

Takes a text out of a saved conversation, and leaves the rest of it usable.
"""

import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timezone
from pathlib import Path
from typing import Any, Literal, get_args

from llamakv.documents.text import decode_text
from llamakv.errors import LlamaKVError
from llamakv.settings import KV_TYPES, ModelSettings, TemplateSettings

DOCUMENT_SEPARATOR = "\n\n"
# A name such as /dev/stdin means something else in the next process.
_DESCRIPTOR = re.compile(r"/dev/stdin|/dev/fd/\d+|/proc/\w+/fd/\d+")


@dataclass(frozen=True)
class Document:
    """A file or piped text, which goes before a question and outlasts it in the context."""

    name: str | None
    text: str
    """As the model reads it, with a file's name around it."""
    changed_at: float = field(default=0.0, compare=False)
    """The file's modification time. In a conversation that was opened again, the time of its turn."""
    path: str | None = field(default=None, compare=False)
    """The absolute path at which the file can be read again, if there is one."""
    digest: str | None = field(default=None, compare=False)
    """A hash of the file's bytes when it was read."""


def message_text(documents: Sequence[Document], question: str) -> str:
    return DOCUMENT_SEPARATOR.join(filter(None, [*(document.text for document in documents), question]))


def can_be_read_again(path: Path) -> bool:
    return os.path.isfile(path) and not is_descriptor(str(path))


def is_descriptor(name: str) -> bool:
    return bool(_DESCRIPTOR.fullmatch(name))


FORMAT = "llamakv-conversation"
VERSION = 1

Ending = Literal["stop", "length", "interrupted", "pending"]


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass
class Turn:
    user: str
    assistant: str = ""
    ending: Ending = "pending"
    dropped_turns: int = 0
    """How many of the oldest turns its prompt left out, in a context of `context_tokens`."""
    context_tokens: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    time: str = field(default_factory=now)
    images: list[str] = field(default_factory=list)
    reasoning: str | None = None
    """None: it is within `assistant`, if there is any."""
    documents: list[Document] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The whole message: the documents, and then what the user typed."""
        return message_text(self.documents, self.user)

    @property
    def is_answered(self) -> bool:
        return bool(self.assistant) or self.ending in ("stop", "length")


def current_documents(turns: Iterable[Turn]) -> list[Document]:
    """All that is attached to these turns, but of each file only its latest version."""
    return latest_versions(document for turn in turns for document in turn.documents)


def latest_versions(documents: Iterable[Document]) -> list[Document]:
    """Keep the last version of each file. Files are told apart by their paths, or without those by their names."""
    latest: dict[str | int, Document] = {}
    for index, document in enumerate(documents):
        if document.name and document.path and document.name != document.path:
            latest.pop(document.name, None)
        name = None if is_descriptor(document.name or "") else document.name
        latest[document.path or name or index] = document
    return list(latest.values())


def new_turn(question: str, files: Sequence[Document], piped: str | None, *, is_first: bool = True) -> Turn:
    """Without a question, piped text is the question, unless it is all that the conversation holds."""
    if piped and not question and (files or not is_first):
        return Turn(piped, documents=list(files))
    return Turn(question, documents=[*files, *([Document(None, piped)] if piped else [])])


@dataclass
class Conversation:
    system: str | None = None
    model: ModelSettings = field(default_factory=ModelSettings)
    created: str = field(default_factory=now)
    updated: str = field(default_factory=now)
    turns: list[Turn] = field(default_factory=list)
    system_files: list[Document] = field(default_factory=list)
    """The files whose text opens `system`."""
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    """The cache keeps this with the conversation's entries."""
    cache_dirs: list[str] = field(default_factory=list)
    """The cache directories that it has used, in which deleting it must look."""

    @property
    def template(self) -> TemplateSettings:
        """With the day on which it began, so that its prefix outlasts midnight."""
        chosen = self.model.template
        return replace(
            chosen, has_raw_replies=True, date=chosen.date or datetime.fromisoformat(self.created).astimezone().date()
        )

    def index_of(self, turn: Turn) -> int:
        """Where the turn is, or the end if it is not here."""
        return next((index for index, each in enumerate(self.turns) if each.id == turn.id), len(self.turns))

    def put(self, turn: Turn) -> None:
        index = self.index_of(turn)
        self.turns[index : index + 1] = [turn]

    def remove(self, turn: Turn) -> None:
        self.turns = [each for each in self.turns if each.id != turn.id]


def as_document(conversation: Conversation) -> dict[str, Any]:
    model = conversation.model
    template = {
        "reasoning": model.template.reasoning,
        "chat_template_kwargs": model.template.variables,
        "chat_template": model.template.source,
        "date": model.template.date and model.template.date.isoformat(),
    }
    return {
        "format": FORMAT,
        "version": VERSION,
        "id": conversation.id,
        "created": conversation.created,
        "updated": conversation.updated,
        "model": {
            "path": model.path and str(model.path),
            "hf_repo": model.hf_repo,
            **{name: value for name in ("hf_file", "ollama_name") if (value := getattr(model, name))},
            **({} if model.finds_projector else {"no_mmproj": True}),
            **({"exact": True} if model.exact else {}),
            "projector": model.projector and str(model.projector),
            "adapters": model.adapters,
            "context_tokens": model.context_tokens,
            "flash_attention": model.flash_attention,
            "key_type": model.key_type,
            "value_type": model.value_type,
            **{name: value for name, value in template.items() if value and value != "auto"},
        },
        **({"cache_dirs": conversation.cache_dirs} if conversation.cache_dirs else {}),
        "system": conversation.system,
        **({"system_files": _document_records(conversation.system_files)} if conversation.system_files else {}),
        "turns": [_turn_record(turn) for turn in conversation.turns],
    }


def _turn_record(turn: Turn) -> dict[str, Any]:
    """`user` has the whole message, so a release that knows nothing of documents sends the same and loses no text."""
    record = vars(turn) | {"user": turn.text, "documents": _document_records(turn.documents) or None}
    return {name: value for name, value in record.items() if value is not None}


def _document_records(documents: Sequence[Document]) -> list[dict[str, Any]]:
    records = []
    for document in documents:
        origin = {"path": document.path, "digest": document.digest} if document.digest else {}
        records.append({"name": document.name, "length": len(document.text), **origin})
    return records


def encode(conversation: Conversation) -> bytes:
    text = json.dumps(as_document(conversation), indent=2, ensure_ascii=False) + "\n"
    # A path that is not UTF-8 holds lone surrogates, and this spells them as JSON does.
    return text.encode(errors="backslashreplace")


def decode(content: bytes, source: Path) -> Conversation:
    try:
        document = json.loads(decode_text(content, source.name))
        _field(document, "format", str, allowed=(FORMAT,))
        version = _field(document, "version", int)
        if version <= VERSION:
            return _conversation(document)
    except (ValueError, RecursionError) as error:
        cause = str(error).partition(";")[0]
        raise LlamaKVError(f"{source} is damaged ({cause}) and was left as it is; repair or move it") from error
    raise LlamaKVError(f"{source} has format version {version} and was left as it is; upgrade llamakv to open it")


def _field(record: object, name: str, *types: type | None, allowed: tuple[str, ...] = ()) -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    has_type = (None if value is None else type(value)) in types
    if not has_type or (allowed and value not in allowed) or (isinstance(value, int) and value < 0):
        raise ValueError(f'"{name}" is missing or has a wrong value')
    return value


def _time(record: object, name: str) -> str:
    text: str = _field(record, name, str)
    datetime.fromisoformat(text)
    return text


def _conversation(document: object) -> Conversation:
    system = _field(document, "system", str, None)
    system_files, _ = _split(system or "", _field(document, "system_files", list, None) or [])
    turns, created = [_turn(turn) for turn in _field(document, "turns", list)], _time(document, "created")
    cache_dirs = _field(document, "cache_dirs", list, None) or []
    if not all(isinstance(directory, str) for directory in cache_dirs):
        raise ValueError('"cache_dirs" has a wrong value')
    return Conversation(
        # A file without an id gets the same one each time, until it is saved with it.
        id=_field(document, "id", str, None) or (turns[0].id if turns else created),
        cache_dirs=cache_dirs,
        system=system,
        system_files=system_files,
        model=_model(_field(document, "model", dict)),
        created=created,
        updated=_time(document, "updated"),
        turns=turns,
    )


def _model(record: object) -> ModelSettings:
    path, projector = (_field(record, name, str, None) for name in ("path", "projector"))
    adapters = _field(record, "adapters", dict)
    if not all(type(scale) in (int, float) for scale in adapters.values()):
        raise ValueError("an adapter's scale is not a number")
    return ModelSettings(
        path=Path(path) if path else None,
        hf_repo=_field(record, "hf_repo", str, None),
        hf_file=_field(record, "hf_file", str, None),
        ollama_name=_field(record, "ollama_name", str, None),
        finds_projector=not _field(record, "no_mmproj", bool, None),
        exact=bool(_field(record, "exact", bool, None)),
        projector=Path(projector) if projector else None,
        adapters=adapters,
        context_tokens=_field(record, "context_tokens", int, None),
        flash_attention=_field(record, "flash_attention", bool, None),
        key_type=_field(record, "key_type", str, allowed=KV_TYPES),
        value_type=_field(record, "value_type", str, allowed=KV_TYPES),
        template=TemplateSettings(
            _field(record, "reasoning", str, None) or "auto",
            _field(record, "chat_template_kwargs", dict, None) or {},
            _field(record, "chat_template", str, None),
            date.fromisoformat(day) if (day := _field(record, "date", str, None)) else None,
        ),
    )


def _turn(record: object) -> Turn:
    images = _field(record, "images", list)
    # The chat handler would fetch any other URL.
    if not all(isinstance(url, str) and url.startswith("data:") and ";base64," in url for url in images):
        raise ValueError("an image is not a base64 data URL")
    time = _time(record, "time")
    documents, question = _split(_field(record, "user", str), _field(record, "documents", list, None) or [])
    return Turn(
        user=question,
        documents=[replace(each, changed_at=datetime.fromisoformat(time).timestamp()) for each in documents],
        assistant=_field(record, "assistant", str),
        ending=_field(record, "ending", str, allowed=get_args(Ending)),
        dropped_turns=_field(record, "dropped_turns", int),
        context_tokens=_field(record, "context_tokens", int),
        id=_field(record, "id", str),
        time=time,
        images=images,
        reasoning=_field(record, "reasoning", str, None),
    )


def _split(message: str, records: list[object]) -> tuple[list[Document], str]:
    """A message that was edited by hand, so that the lengths no longer fit, is kept whole."""
    documents, start = [], 0
    for record in records:
        end = start + _field(record, "length", int)
        name, path, digest = (_field(record, key, str, None) for key in ("name", "path", "digest"))
        if path is None and name and Path(name).is_absolute() and can_be_read_again(Path(name)):
            path = name
        documents.append(Document(name, message[start:end], path=path, digest=digest))
        start = end + len(DOCUMENT_SEPARATOR)
    return (documents, message[start:]) if message_text(documents, message[start:]) == message else ([], message)


PLACEHOLDER = "[forgotten]"


def redacted(conversation: Conversation, pattern: re.Pattern[str]) -> Conversation:
    """Returns the conversation with a placeholder for each match, or the very same object if there is none."""
    files = [_document(each, pattern) for each in conversation.system_files]
    system = conversation.system and _text(conversation.system, pattern)
    if not (system or "").startswith(message_text(files, "")):
        files = []  # The text spans two of them, so their edits can no longer be followed.
    turns = [_redacted_turn(turn, pattern) for turn in conversation.turns]
    template = replace(conversation.model.template, variables=_value(conversation.model.template.variables, pattern))
    changed = replace(
        conversation,
        model=replace(conversation.model, template=template),
        system=system,
        system_files=files,
        turns=turns,
    )
    return conversation if as_document(changed) == as_document(conversation) else changed


def texts_of(conversation: Conversation) -> list[str]:
    """Returns the system prompt, and every message, reasoning and reply."""
    texts = (text for turn in conversation.turns for text in (turn.text, turn.reasoning, turn.assistant))
    return list(filter(None, (conversation.system, *texts)))


def _value(value: Any, pattern: re.Pattern[str]) -> Any:
    """Redacts the strings in a template variable, however deeply they lie."""
    if isinstance(value, Mapping):
        return {name: _value(each, pattern) for name, each in value.items()}
    if isinstance(value, list):
        return [_value(each, pattern) for each in value]
    return _text(value, pattern) if isinstance(value, str) else value


def _text(text: str, pattern: re.Pattern[str]) -> str:
    # A placeholder that is there already must not count as a match of "forgot".
    parts = text.split(PLACEHOLDER) if pattern.search(PLACEHOLDER) else [text]
    return PLACEHOLDER.join(pattern.sub(PLACEHOLDER, part) for part in parts)


def _document(document: Document, pattern: re.Pattern[str]) -> Document:
    """Redacts a document's name, text and path.

    The digest stays, so that the file is not attached again for as long as it is unchanged.
    """
    has_secret_path = document.path and pattern.search(document.path)
    return replace(
        document,
        name=document.name and _text(document.name, pattern),
        text=_text(document.text, pattern),
        path=None if has_secret_path else document.path,
    )


def _redacted_turn(turn: Turn, pattern: re.Pattern[str]) -> Turn:
    changed = replace(
        turn,
        user=_text(turn.user, pattern),
        documents=[_document(each, pattern) for each in turn.documents],
        assistant=_text(turn.assistant, pattern),
        reasoning=turn.reasoning and _text(turn.reasoning, pattern),
    )
    whole = _text(changed.text, pattern)
    # The text can span a document's end.
    return changed if whole == changed.text else replace(changed, user=whole, documents=[])
