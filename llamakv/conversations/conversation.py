"""A conversation, and its JSON file. docs/format.md describes the format, and later releases must keep reading it.

A `Conversation` is a list of `Turn`s, each of which may attach `Document`s. `encode` and `decode` write and read the
file, and `redacted` takes a text out of everything in it, for `llamakv forget`.
"""

import functools
import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timezone
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from llamakv.documents.text import decode_text
from llamakv.errors import LlamaKVError
from llamakv.settings import KV_TYPES, ModelSettings, TemplateSettings

if TYPE_CHECKING:
    from pydantic_core import SchemaValidator

FORMAT = "llamakv-conversation"
VERSION = 1
DOCUMENT_SEPARATOR = "\n\n"
PLACEHOLDER = "[forgotten]"
"""What `forget` leaves in place of a text."""
PINNED = "pin:"
"""What a document's path begins with if its text came from a pin. Such a file is not read again."""
# A name such as /dev/stdin means something else in the next process.
_DESCRIPTOR = re.compile(r"/dev/stdin|/dev/fd/\d+|/proc/\w+/fd/\d+")

Ending = Literal["stop", "length", "interrupted", "pending"]
"""How a reply ended. It is "pending" while it streams, and stays so if the process is killed."""


def now() -> str:
    """Return the time as conversation files spell it."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Document:
    """A file or piped text, which goes before a question and outlasts it in the context."""

    name: str | None
    """The file's path as the user gave it. Piped text has no name."""
    text: str
    """The text as the model reads it. In a message, that is inside tags that give a file's name."""
    changed_at: float = field(default=0.0, compare=False)
    """The file's modification time. In a conversation that was opened again, it is the time of the turn."""
    path: str | None = field(default=None, compare=False)
    """The absolute path at which the file can be read again, if there is one."""
    digest: str | None = field(default=None, compare=False)
    """A hash of the file's bytes when it was read."""
    is_without_markup: bool = field(default=False, compare=False)
    """Whether the text was extracted from HTML or a notebook, as that of an edited version then is too."""


@dataclass
class Turn:
    """A user's message, and the reply to it. The file has these fields under the same names, in this order."""

    user: str
    """What the user typed. In the file, this field holds the whole `text`."""
    assistant: str = ""
    ending: Ending = "pending"
    dropped_turns: int = 0
    """How many of the oldest turns its prompt left out, in a context of `context_tokens`."""
    context_tokens: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    time: str = field(default_factory=now)
    images: list[str] = field(default_factory=list)
    """The message's images, as base64 data URLs."""
    reasoning: str | None = None
    """The model's reasoning. None means that any reasoning is still within `assistant`."""
    documents: list[Document] = field(default_factory=list)
    parts: int | None = None
    """In how many parts the conversation's documents were asked. None means that the prompt had them whole."""

    @property
    def text(self) -> str:
        """The whole message: the documents, and then what the user typed."""
        return message_text(self.documents, self.user)

    @property
    def is_answered(self) -> bool:
        """Whether the reply has some text or came to its end. Later prompts leave out a turn that is not answered."""
        return bool(self.assistant) or self.ending in ("stop", "length")


@dataclass
class Conversation:
    """All that a chat saves: the model, the system prompt and the turns."""

    system: str | None = None
    model: ModelSettings = field(default_factory=ModelSettings)
    created: str = field(default_factory=now)
    updated: str = field(default_factory=now)
    turns: list[Turn] = field(default_factory=list)
    system_files: list[Document] = field(default_factory=list)
    """The files whose text opens `system`."""
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    """The id that the cache keeps with the conversation's entries, so that deleting it finds them."""
    cache_dirs: list[str] = field(default_factory=list)
    """The cache directories that it has used, in which deleting it must look."""

    @property
    def template(self) -> TemplateSettings:
        """The template settings of its prompts. They fix the date to its first day, so its prefix outlasts midnight."""
        first_day = datetime.fromisoformat(self.created).astimezone().date()
        return replace(self.model.template, has_raw_replies=True, date=self.model.template.date or first_day)

    @property
    def has_images(self) -> bool:
        return any(turn.images for turn in self.turns)

    def turns_before(self, turn: Turn) -> list[Turn]:
        """Return the history of a turn, which is found by its id. A new turn comes after all others."""
        return list(takewhile(lambda each: each.id != turn.id, self.turns))

    def put(self, turn: Turn) -> None:
        """Replace the turn that has the same id, or else add this one at the end."""
        index = len(self.turns_before(turn))
        self.turns[index : index + 1] = [turn]

    def remove(self, turn: Turn) -> None:
        self.turns = [each for each in self.turns if each.id != turn.id]


def message_text(documents: Sequence[Document], question: str) -> str:
    """Join documents and a question into the text of one message."""
    return DOCUMENT_SEPARATOR.join(filter(None, [*(document.text for document in documents), question]))


def current_documents(turns: Iterable[Turn]) -> list[Document]:
    """Return all that is attached to these turns, but of each file only its latest version."""
    return latest_versions(document for turn in turns for document in turn.documents)


def latest_versions(documents: Iterable[Document]) -> list[Document]:
    """Keep the last version of each file. Files are told apart by their paths, or without those by their names."""
    latest: dict[str | int, Document] = {}
    for index, document in enumerate(documents):
        name, path = document.name, document.path
        if path:
            if name and name != path:
                latest.pop(name, None)  # This replaces a version of that name for which no path was recorded.
            latest[path.removeprefix(PINNED)] = document
        else:
            # Piped text is never a version of anything.
            latest[name if name and not _DESCRIPTOR.fullmatch(name) else index] = document
    return list(latest.values())


def can_be_read_again(path: Path) -> bool:
    """Return whether a later process would find the same file at this path, which is not so for a pipe."""
    return os.path.isfile(path) and not _DESCRIPTOR.fullmatch(str(path))


def texts_of(conversation: Conversation) -> list[str]:
    """Return the system prompt, and every message, reasoning and reply."""
    texts = (text for turn in conversation.turns for text in (turn.text, turn.reasoning, turn.assistant))
    return list(filter(None, (conversation.system, *texts)))


# Writing the file


def encode(conversation: Conversation) -> bytes:
    """Return the bytes of a conversation's file."""
    text = json.dumps(as_document(conversation), indent=2, ensure_ascii=False) + "\n"
    # A path that is not UTF-8 holds lone surrogates, and this spells them as JSON does.
    return text.encode(errors="backslashreplace")


def as_document(conversation: Conversation) -> dict[str, Any]:
    """Return the JSON object of a conversation's file."""
    record = {
        "format": FORMAT,
        "version": VERSION,
        "id": conversation.id,
        "created": conversation.created,
        "updated": conversation.updated,
        "model": _model_record(conversation.model),
        "cache_dirs": conversation.cache_dirs,
        "system": conversation.system,
        "system_files": list(map(_document_record, conversation.system_files)),
        "turns": list(map(_turn_record, conversation.turns)),
    }
    return _without_empty(record, "cache_dirs", "system_files")


def _model_record(model: ModelSettings) -> dict[str, Any]:
    template = model.template
    record = {
        "path": str(model.path) if model.path else None,
        "hf_repo": model.hf_repo,
        "hf_file": model.hf_file,
        "ollama_name": model.ollama_name,
        "no_mmproj": not model.finds_projector,
        "exact": model.exact,
        "projector": str(model.projector) if model.projector else None,
        "adapters": model.adapters,
        "context_tokens": model.context_tokens,
        "flash_attention": model.flash_attention,
        "key_type": model.key_type,
        "value_type": model.value_type,
        "reasoning": None if template.reasoning == "auto" else template.reasoning,
        "chat_template_kwargs": template.variables,
        "chat_template": template.source,
        "date": template.date.isoformat() if template.date else None,
    }
    template_fields = ("reasoning", "chat_template_kwargs", "chat_template", "date")
    return _without_empty(record, "hf_file", "ollama_name", "no_mmproj", "exact", *template_fields)


def _turn_record(turn: Turn) -> dict[str, Any]:
    # `user` has the whole message, so a release that knows nothing of documents sends the same and loses no text.
    documents = list(map(_document_record, turn.documents))
    return _without_none(vars(turn) | {"user": turn.text, "documents": documents or None})


def _document_record(document: Document) -> dict[str, Any]:
    origin = {"path": document.path, "digest": document.digest} if document.digest else {}
    record = {"name": document.name, "length": len(document.text), **origin}
    return _without_empty(record | {"without_markup": document.is_without_markup}, "without_markup")


def _without_empty(record: dict[str, Any], *optional: str) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value or name not in optional}


def _without_none(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value is not None}


# Reading the file


def decode(content: bytes, source: Path) -> Conversation:
    """Read the bytes of the conversation file `source`. Raise `LlamaKVError` if it is damaged or of a newer version."""
    from pydantic_core import ValidationError

    try:
        record = _file_validator().validate_python(json.loads(decode_text(content, source.name)), strict=True)
        return _read_conversation(record)
    except ValidationError as error:
        # Errors come in the order of the schema's fields, so a newer version is noticed before what it has changed.
        first = error.errors()[0]
        if first["loc"] == ("version",) and first["type"] == "less_than_equal":
            raise LlamaKVError(
                f"{source} has format version {first['input']} and was left as it is; upgrade llamakv to open it"
            ) from None
        cause = f"{'.'.join(map(json.dumps, first['loc'])) or 'the file'}: {first['msg']}"
    except (ValueError, RecursionError) as error:
        cause = str(error).partition(";")[0]
    raise LlamaKVError(f"{source} is damaged ({cause}) and was left as it is; repair or move it")


@functools.cache
def _file_validator() -> "SchemaValidator":
    """Build the validator of a conversation file. Its result leaves out the fields that are unknown or null.

    The schema is written for pydantic's core, because `BaseModel` takes about four times as long to import, which
    `llamakv conversations` would have to wait for.
    """
    from pydantic_core import SchemaValidator, core_schema

    def record(required: dict[str, Any], **optional: Any) -> Any:
        """Return the schema of a JSON object, whose optional fields may be absent or null."""
        fields = {name: core_schema.typed_dict_field(schema) for name, schema in required.items()}
        for name, schema in optional.items():
            fields[name] = core_schema.typed_dict_field(core_schema.nullable_schema(schema), required=False)
        return then(_without_none, core_schema.typed_dict_schema(fields))

    then = core_schema.no_info_after_validator_function  # This calls a function on the value that a schema accepts.
    text = core_schema.str_schema()
    flag = core_schema.bool_schema()
    count = core_schema.int_schema(ge=0)
    time = then(_checked_time, text)
    path = then(lambda name: Path(name) if name else None, text)
    kv_type = core_schema.literal_schema(list(KV_TYPES))
    number = core_schema.union_schema([core_schema.float_schema(), core_schema.int_schema()])
    document = record({"length": count}, name=text, path=text, digest=text, without_markup=flag)
    documents = core_schema.list_schema(document)
    model = record(
        {"adapters": core_schema.dict_schema(text, number), "key_type": kv_type, "value_type": kv_type},
        **dict.fromkeys(("path", "projector"), path),
        **dict.fromkeys(("hf_repo", "hf_file", "ollama_name", "reasoning", "chat_template", "date"), text),
        **dict.fromkeys(("no_mmproj", "exact", "flash_attention"), flag),
        context_tokens=count,
        chat_template_kwargs=core_schema.dict_schema(),
    )
    turn = {
        **dict.fromkeys(("user", "assistant", "id"), text),
        **dict.fromkeys(("dropped_turns", "context_tokens"), count),
        "ending": core_schema.literal_schema(list(get_args(Ending))),
        "time": time,
        "images": core_schema.list_schema(then(_checked_image, text)),
    }
    conversation = {
        "format": core_schema.literal_schema([FORMAT]),
        "version": core_schema.int_schema(ge=0, le=VERSION),
        **dict.fromkeys(("created", "updated"), time),
        "model": model,
        "turns": core_schema.list_schema(record(turn, reasoning=text, documents=documents, parts=count)),
    }
    cache_dirs = core_schema.list_schema(text)
    return SchemaValidator(record(conversation, id=text, system=text, system_files=documents, cache_dirs=cache_dirs))


def _checked_time(text: str) -> str:
    datetime.fromisoformat(text)
    return text


def _checked_image(url: str) -> str:
    # The chat handler would fetch any other URL.
    if not (url.startswith("data:") and ";base64," in url):
        raise ValueError("an image is not a base64 data URL")
    return url


def _read_conversation(record: dict[str, Any]) -> Conversation:
    del record["format"], record["version"]
    record["model"] = _read_model(record["model"])
    record["system_files"], _ = _split(record.get("system", ""), record.get("system_files", []))
    turns = record["turns"] = [_read_turn(turn) for turn in record["turns"]]
    if not record.get("id"):  # Such a file gets the same id each time, until it is saved with that.
        record["id"] = turns[0].id if turns else record["created"]
    return Conversation(**record)


def _read_model(record: dict[str, Any]) -> ModelSettings:
    day = record.pop("date", None)
    template = TemplateSettings(
        reasoning=record.pop("reasoning", None) or "auto",
        variables=record.pop("chat_template_kwargs", {}),
        source=record.pop("chat_template", None),
        date=date.fromisoformat(day) if day else None,
    )
    finds_projector = not record.pop("no_mmproj", False)
    return ModelSettings(template=template, finds_projector=finds_projector, **record)


def _read_turn(record: dict[str, Any]) -> Turn:
    documents, record["user"] = _split(record["user"], record.get("documents", []))
    sent_at = datetime.fromisoformat(record["time"]).timestamp()
    record["documents"] = [replace(document, changed_at=sent_at) for document in documents]
    return Turn(**record)


def _split(message: str, records: list[dict[str, Any]]) -> tuple[list[Document], str]:
    """Split a saved message into its documents and the question, by the lengths in `records`.

    A message that was edited by hand, so that the lengths no longer fit, is all question.
    """
    documents = []
    start = 0
    for record in records:
        end = start + record["length"]
        name, path = record.get("name"), record.get("path")
        if path is None and name and Path(name).is_absolute() and can_be_read_again(Path(name)):
            path = name  # No path was recorded, but an absolute name is one.
        document = Document(name, message[start:end], path=path, digest=record.get("digest"))
        documents.append(replace(document, is_without_markup=record.get("without_markup", False)))
        start = end + len(DOCUMENT_SEPARATOR)
    return (documents, message[start:]) if message_text(documents, message[start:]) == message else ([], message)


# Forgetting a text


def redacted(conversation: Conversation, pattern: re.Pattern[str]) -> Conversation:
    """Return a copy with a placeholder for each match, or the very same object if there is no match."""
    files = [_redacted_document(each, pattern) for each in conversation.system_files]
    system = _redacted_value(conversation.system, pattern)
    if not (system or "").startswith(message_text(files, "")):
        files = []  # The text spans two of them, so their edits can no longer be followed.
    turns = [_redacted_turn(turn, pattern) for turn in conversation.turns]
    variables = _redacted_value(conversation.model.template.variables, pattern)
    model = replace(conversation.model, template=replace(conversation.model.template, variables=variables))
    changed = replace(conversation, model=model, system=system, system_files=files, turns=turns)
    return conversation if as_document(changed) == as_document(conversation) else changed


def count_placeholders(conversation: Conversation) -> int:
    """Count the places in a conversation's file from which `forget` has taken a text."""
    return encode(conversation).count(PLACEHOLDER.encode())


def _redacted_turn(turn: Turn, pattern: re.Pattern[str]) -> Turn:
    changed = replace(
        turn,
        user=_redacted_value(turn.user, pattern),
        documents=[_redacted_document(each, pattern) for each in turn.documents],
        assistant=_redacted_value(turn.assistant, pattern),
        reasoning=_redacted_value(turn.reasoning, pattern),
    )
    whole = _redacted_value(changed.text, pattern)
    # A match can span a document's end. Then the message is no longer split into documents.
    return changed if whole == changed.text else replace(changed, user=whole, documents=[])


def _redacted_document(document: Document, pattern: re.Pattern[str]) -> Document:
    """Redact a document's name and text, and drop its path if that has a match.

    The digest stays, so that the file is not attached again for as long as it is unchanged.
    """
    path = None if document.path and pattern.search(document.path) else document.path
    name, text = _redacted_value([document.name, document.text], pattern)
    return replace(document, name=name, text=text, path=path)


def _redacted_value(value: Any, pattern: re.Pattern[str]) -> Any:
    """Redact a string, or the strings in a JSON value, however deeply they lie. Anything else comes back as it is."""
    if isinstance(value, Mapping):
        return {name: _redacted_value(each, pattern) for name, each in value.items()}
    if isinstance(value, list):
        return [_redacted_value(each, pattern) for each in value]
    if not isinstance(value, str):
        return value
    # A placeholder that is there already must not count as a match of "forgot".
    parts = value.split(PLACEHOLDER) if pattern.search(PLACEHOLDER) else [value]
    return PLACEHOLDER.join(pattern.sub(PLACEHOLDER, part) for part in parts)
