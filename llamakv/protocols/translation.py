"""What Anthropic's Messages and OpenAI's Responses share.

Each is translated to a chat body on the way in (`Translation`), and is a list of blocks on the way out
(`BlockResponse`). The functions read the fields of such a body, and raise `LlamaKVError` for one of the wrong shape.
"""

import logging
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from llamakv.cache.namespaces import memoized
from llamakv.cache.prefix.stats import CallStats
from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.prompt.messages import text_part
from llamakv.protocols.completions import Json, ResponseBuilder
from llamakv.request import Done, Event, Failed, Output, Reasoning, Started, Text, ToolCall

_BLANK_LINE = "\n\n"


@dataclass
class Translation:
    """Another protocol's body as a chat body."""

    fields: Json = field(default_factory=dict)
    """All the chat body's fields but `messages`."""
    messages: list[Json] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """Where in the client's own body each message is from, such as `input[3]`."""

    def add(self, place: str, **message: Any) -> None:
        """Append a message that has these fields."""
        self.messages.append(message)
        self.places.append(place)

    def chat_fields(self) -> Json:
        """Return the chat body, for `parse_body`."""
        return self.fields | {"messages": self.messages}


def objects_in(value: object, name: str) -> list[Json]:
    """Return `value`, which must be a list of objects. `name` is for the error."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise LlamaKVError(f"`{name}` is {'missing' if value is None else f'{value!r:.80}'}; give a list of objects")
    return value


def blocks_in(content: object, name: str) -> list[Json]:
    """Return content, which must be text or a list of objects, as a list of objects. `name` is for the error."""
    return [text_part(content)] if isinstance(content, str) else objects_in(content, name)


def object_in(fields: Mapping[str, Any], name: str) -> Json:
    """Return a field that must be an object. One that is missing or null is empty."""
    value = fields.get(name)
    if not isinstance(value, dict | None):
        raise LlamaKVError(f"`{name}` is {value!r:.80}; give an object")
    return value or {}


def text_in(holder: Mapping[str, Any], name: str, place: str) -> str:
    """Return a field that must be text. `place` names the holder, for the error."""
    if not isinstance(value := holder.get(name), str):
        raise LlamaKVError(f"{place} has an entry with no text under `{name}`; give it some")
    return value


def paragraphs(parts: list[Json]) -> list[Json]:
    """Drop empty texts, and put a blank line between neighbouring ones, since agents send unrelated texts as such.

    The text that follows a call in our own reply already starts with a blank line, so it gets no second one.
    """
    spaced: list[Json] = []
    for part in (part for part in parts if part.get("text") != ""):
        if spaced and spaced[-1].get("type") == part.get("type") == "text" and not part["text"].startswith(_BLANK_LINE):
            part = text_part(_BLANK_LINE + part["text"])
        spaced.append(part)
    return spaced


def joined_paragraphs(texts: list[str]) -> str:
    """Join texts by the rule of `paragraphs`."""
    return "".join(part["text"] for part in paragraphs(list(map(text_part, texts))))


@memoized(64)
def warn_of_hosted_tool(kind: str) -> None:
    """Log that tools of this type are left out. The memo makes that happen only once."""
    logging.getLogger("llamakv").warning("tools of type %s run on a provider's side, and are left out", printable(kind))


def events_in(result: Json, finish_reason: str | None = None) -> Iterator[Event]:
    """Turn the first choice of a chat completion, or of a chunk, back into events, where no engine gave any.

    A result that has the usage ends with `Done`, for the `finish_reason` that it or an earlier chunk gave.
    """
    for choice in result["choices"][:1]:
        message = choice.get("message") or choice.get("delta") or {}
        if message.get("reasoning_content"):
            yield Reasoning(message["reasoning_content"])
        if message.get("content"):
            yield Text(message["content"])
        for place, call in enumerate(message.get("tool_calls") or ()):
            name, arguments = call["function"].get("name"), call["function"].get("arguments")
            yield ToolCall(call.get("index", place), arguments or "", name, call.get("id"))
    if usage := result.get("usage"):
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        stats = CallStats(usage["prompt_tokens"], cached, completion_tokens=usage["completion_tokens"])
        reasoning_tokens = usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0)
        yield Done("length" if finish_reason == "length" else "stop", stats, reasoning_tokens=reasoning_tokens)


@dataclass
class Block:
    """A run of reasoning, a run of text, or a call, as far as it has come."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""
    """The tool's name, in a call."""
    call_number: int | None = None
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        """The block's text, or the JSON of a call's arguments."""
        return "".join(self.pieces)


class BlockResponse(ResponseBuilder):
    """A response to one request that is a list of blocks. A stream opens each block, extends it, and closes it."""

    _shows_reasoning = True

    def __init__(self, translation: Translation) -> None:
        """Begin a response. Whoever knows the model sets `model_name`, before the first event."""
        super().__init__("", translation.messages)
        self.has_begun = False
        """Whether the chunks that open a stream have been given out."""
        self._blocks: list[Block] = []
        self._done: Done | None = None
        self._stats = CallStats()
        self._unique = uuid.uuid4().hex

    @property
    def is_complete(self) -> bool:
        return self._done is not None

    def chunks(self, index: int, event: Event) -> list[Json]:
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Started | Done):
            self._stats = event.stats
        elif not isinstance(event, Output):
            return []
        chunks = [] if self.has_begun else self._opening()
        self.has_begun = True
        if isinstance(event, Output):
            chunks += self._add(event)
        elif isinstance(event, Done):
            self._done = event
            if self._blocks:
                self._blocks[-1].is_cut_off = event.finish_reason != "stop"
                chunks += self._block_end(self._blocks[-1])
            chunks += self._closing()
        return chunks

    def _add(self, event: Output) -> list[Json]:
        """Add an event to the last block, or to a new one if it is of another kind or another call."""
        if isinstance(event, ToolCall):
            block = Block("call", len(self._blocks), event.name or "", event.number)
            text = event.arguments
        elif event.text and (isinstance(event, Text) or self._shows_reasoning):
            block = Block("text" if isinstance(event, Text) else "reasoning", len(self._blocks))
            text = event.text
        else:
            return []
        chunks = []
        last = self._blocks[-1] if self._blocks else None
        if last is None or (last.kind, last.call_number) != (block.kind, block.call_number):
            block.call_id = self._id_for(event) if isinstance(event, ToolCall) else ""
            chunks = (self._block_end(last) if last else []) + self._block_start(block)
            self._blocks.append(block)
        self._blocks[-1].pieces.append(text)
        return chunks + self._delta(self._blocks[-1], text) if text else chunks

    @abstractmethod
    def _opening(self) -> list[Json]:
        """Return the chunks that start a stream."""

    @abstractmethod
    def _block_start(self, block: Block) -> list[Json]:
        """Return the chunks that open a block, which is still empty."""

    @abstractmethod
    def _delta(self, block: Block, text: str) -> list[Json]:
        """Return the chunks that add `text` to a block."""

    @abstractmethod
    def _block_end(self, block: Block) -> list[Json]:
        """Return the chunks that close a block."""

    @abstractmethod
    def _closing(self) -> list[Json]:
        """Return the chunks that end a stream."""
