"""The files and piped text that a conversation holds.

A conversation, and its file format. docs/chat.md describes the format, and later releases must keep reading it.

Takes a text out of a saved conversation, and leaves the rest of it usable.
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
    return _without_none(vars(turn) | {"user": turn.text, "documents": _document_records(turn.documents) or None})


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

    The schema is written for pydantic's core, because importing `BaseModel` as well would make `llamakv conversations`
    take half as long again.
    """
    from pydantic_core import SchemaValidator, core_schema

    def record(required: dict[str, Any], **optional: Any) -> Any:
        fields = {name: core_schema.typed_dict_field(schema) for name, schema in required.items()}
        for name, schema in optional.items():
            fields[name] = core_schema.typed_dict_field(core_schema.nullable_schema(schema), required=False)
        return then(_without_none, core_schema.typed_dict_schema(fields))

    then = core_schema.no_info_after_validator_function
    text = core_schema.str_schema()
    flag = core_schema.bool_schema()
    count = core_schema.int_schema(ge=0)
    time = then(_checked_time, text)
    path = then(lambda name: Path(name) if name else None, text)
    kv_type = core_schema.literal_schema(list(KV_TYPES))
    scales = core_schema.dict_schema(
        text, core_schema.union_schema([core_schema.float_schema(), core_schema.int_schema()])
    )
    documents = core_schema.list_schema(record({"length": count}, name=text, path=text, digest=text))
    model = record(
        {"adapters": scales, "key_type": kv_type, "value_type": kv_type},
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
        "turns": core_schema.list_schema(record(turn, reasoning=text, documents=documents)),
    }
    cache_dirs = core_schema.list_schema(text)
    return SchemaValidator(record(conversation, id=text, system=text, system_files=documents, cache_dirs=cache_dirs))


def _without_none(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value is not None}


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
    """A message that was edited by hand, so that the lengths no longer fit, is kept whole."""
    documents, start = [], 0
    for record in records:
        end = start + record["length"]
        name, path = record.get("name"), record.get("path")
        if path is None and name and Path(name).is_absolute() and can_be_read_again(Path(name)):
            path = name
        documents.append(Document(name, message[start:end], path=path, digest=record.get("digest")))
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


def count_placeholders(conversation: Conversation) -> int:
    """Count the places in a conversation's file from which `forget` has taken a text."""
    return encode(conversation).count(PLACEHOLDER.encode())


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
