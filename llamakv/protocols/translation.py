"""What the Anthropic and Responses protocols share: each is a chat body going in, and a list of blocks coming out."""

import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from llamakv.cache.namespaces import memoized
from llamakv.cache.prefix.stats import CallStats
from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.protocols.completions import Json
from llamakv.request import Done, Event, Failed, Output, Reasoning, Started, Text, ToolCall

_BLANK_LINE = "\n\n"


@dataclass
class Translation:
    fields: Json = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """Where in the client's own body each message is from."""

    def add(self, place: str, **message: Any) -> None:
        self.messages.append(message)
        self.places.append(place)

    def chat_fields(self) -> Json:
        return self.fields | {"messages": self.messages}


def objects_in(value: object, name: str) -> list[Json]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise LlamaKVError(f"`{name}` is {'missing' if value is None else f'{value!r:.80}'}; give a list of objects")
    return value


def object_in(fields: Mapping[str, Any], name: str) -> Json:
    value = fields.get(name)
    if not isinstance(value, dict | None):
        raise LlamaKVError(f"`{name}` is {value!r:.80}; give an object")
    return value or {}


def text_in(holder: Mapping[str, Any], name: str, place: str) -> str:
    if not isinstance(value := holder.get(name), str):
        raise LlamaKVError(f"{place} has an entry with no text under `{name}`; give it some")
    return value


def paragraphs(parts: list[Json]) -> list[Json]:
    """Agents send unrelated texts as neighbouring blocks.

    The text that follows a call in our own reply already starts with a blank line, so it gets no second one.
    """
    spaced: list[Json] = []
    for part in (part for part in parts if part.get("text") != ""):
        follows_text = spaced and spaced[-1]["type"] == part["type"] == "text"
        if follows_text and not part["text"].startswith(_BLANK_LINE):
            part = part | {"text": _BLANK_LINE + part["text"]}
        spaced.append(part)
    return spaced


def joined_paragraphs(texts: list[str]) -> str:
    return "".join(part["text"] for part in paragraphs([{"type": "text", "text": text} for text in texts]))


@memoized(64)
def warn_of_hosted_tool(kind: str) -> None:
    logging.getLogger("llamakv").warning("tools of type %s run on a provider's side, and are left out", printable(kind))


def events_in(result: Json) -> Iterator[Event]:
    """Those of a chat completion's first choice, or of a chunk of one, without its end."""
    for choice in result["choices"][:1]:
        message = choice.get("message") or choice.get("delta") or {}
        yield from [Reasoning(message["reasoning_content"])] if message.get("reasoning_content") else ()
        yield from [Text(message["content"])] if message.get("content") else ()
        for number, call in enumerate(message.get("tool_calls") or ()):
            function = call["function"]
            yield ToolCall(
                call.get("index", number), function.get("arguments") or "", function.get("name"), call.get("id")
            )


def ending_of(usage: Json, finish_reason: str | None) -> Done:
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    stats = CallStats(usage["prompt_tokens"], cached, completion_tokens=usage["completion_tokens"])
    reasoning_tokens = usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0)
    return Done("length" if finish_reason == "length" else "stop", stats, reasoning_tokens=reasoning_tokens)


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    pieces: list[str] = field(default_factory=list)
    name: str = ""
    call_id: str = ""
    call_number: int | None = None
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockResponse(ABC):
    """Takes the events of one request. A block is a run of reasoning, a run of text, or a call."""

    _CALL_PREFIX: str

    def __init__(self, translation: Translation) -> None:
        self.model_name = ""
        self.blocks: list[Block] = []
        self.done: Done | None = None
        self.stats = CallStats()
        self.has_begun = False
        self.unique = uuid.uuid4().hex
        self._used_ids = {str(message.get("tool_call_id")) for message in translation.messages}

    @property
    def is_complete(self) -> bool:
        return self.done is not None

    def take(self, index: int, event: Event) -> None:
        self.chunks(index, event)

    def chunks(self, index: int, event: Event) -> list[Json]:
        if isinstance(event, Failed):
            raise event.error
        if not isinstance(event, Started | Output | Done):
            return []
        self.stats = self.stats if isinstance(event, Output) else event.stats
        chunks, self.has_begun = [] if self.has_begun else self._opening(), True
        if isinstance(event, Output):
            chunks += self._add(event)
        elif isinstance(event, Done):
            self.done = event
            for block in self.blocks[-1:]:
                block.is_cut_off = event.finish_reason != "stop"
                chunks += self._block_end(block)
            chunks += self._closing(event)
        return chunks

    def _add(self, event: Output) -> list[Json]:
        call = event if isinstance(event, ToolCall) else None
        text = event.arguments if isinstance(event, ToolCall) else event.text
        block = Block("call" if call else "text" if isinstance(event, Text) else "reasoning", len(self.blocks))
        if not (text or call) or not self._shows(block):
            return []
        chunks, last = [], self.blocks[-1] if self.blocks else None
        if last is None or (last.kind, last.call_number) != (block.kind, call and call.number):
            if call:
                is_usable = call.id and call.id not in self._used_ids
                block.call_id = call.id if call.id and is_usable else self._CALL_PREFIX + uuid.uuid4().hex[:24]
                block.name, block.call_number = call.name or "", call.number
                self._used_ids.add(block.call_id)
            chunks += (self._block_end(last) if last else []) + self._block_start(block)
            self.blocks.append(block)
        self.blocks[-1].pieces.append(text)
        return chunks + (self._delta(self.blocks[-1], text) if text else [])

    def _shows(self, block: Block) -> bool:
        return True

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def _opening(self) -> list[Json]: ...

    @abstractmethod
    def _block_start(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _block_end(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _closing(self, done: Done) -> list[Json]: ...
