"""What a pin remembers of how each of its prompts was made, so that it can be computed again, or a chat start from it.

A recipe is an entry of its own in the prompt's chain, since it can be long, and since `forget` must find its text. It
holds these dataclasses as JSON, and later releases must keep reading that.
"""

import functools
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.segment_header import TOKEN_BYTES, SegmentHeader
from llamakv.cache.store.entry import Entry, Payload, Record, kind_of, make_key
from llamakv.cache.store.pins import Pin
from llamakv.cache.store.store import Store
from llamakv.conversations.conversation import Document
from llamakv.settings import ModelSettings, TemplateSettings

if TYPE_CHECKING:
    from pydantic import TypeAdapter


@dataclass(frozen=True)
class PinOrigin:
    """The model and the files that a pinned prompt was made from. These hold on one machine, so no export has them."""

    model: ModelSettings
    has_all_settings: bool = True
    """Whether `model` says all about how the KV was computed. A `Llama` has settings that no flag has."""
    folder: Path | None = None
    """The working directory, from which `patterns` start."""
    patterns: tuple[Path, ...] = ()
    """What -f named."""
    text_file: Path | None = None
    """The file that is the whole prompt, or that stands for piped text."""
    system_files: tuple[Path, ...] = ()
    typed_system: str = ""
    """The part of the system prompt that follows its files."""
    tools_file: Path | None = None
    encoding: str | None = None
    is_raw: bool = True
    """Whether HTML and notebooks keep their markup, as they did in every pin that does not say."""
    exclude: tuple[str, ...] = ()


@dataclass(frozen=True)
class PinRecipe:
    """The text of a pinned prompt: either the opening of a chat, or else a program's own `prompt`.

    With neither, only the pin's tokens say what it is.
    """

    system: str | None = None
    documents: tuple[Document, ...] = ()
    tools: list[Any] | None = None
    template: TemplateSettings | None = None
    """None means that a `Llama`'s own chat handler rendered the messages."""
    prompt: str | list[dict[str, Any]] | None = None
    continued: bool = False
    origin: PinOrigin | None = None
    tokens: tuple[int, ...] = ()
    """A copy of the tokens of a prompt without text, made when it is computed again, in case that is interrupted."""
    text_of_tokens: str = ""
    """What those spell, for `forget` to find."""

    @property
    def is_chat(self) -> bool:
        return self.prompt is None and bool(self.system or self.documents or self.tools)

    @property
    def has_text(self) -> bool:
        return self.is_chat or self.prompt is not None

    def as_chat(self) -> "PinRecipe | None":
        """Return the recipe as the opening of a chat, or None if it is none. A program's lone system message is one."""
        if isinstance(self.prompt, list) and len(self.prompt) == 1:
            role, content = self.prompt[0].get("role"), self.prompt[0].get("content")
            if role == "system" and isinstance(content, str):
                return replace(self, system=content, prompt=None, continued=False)
        return self if self.is_chat else None

    def for_export(self) -> "PinRecipe | None":
        """Return the part that serves on another machine: a chat's text, tools and template settings, and no path."""
        chat = self.as_chat()
        if chat is None:
            return None
        return replace(chat, documents=tuple(Document(each.name, each.text) for each in chat.documents), origin=None)

    def encode(self) -> bytes:
        return json.dumps(asdict(self), default=str).encode()

    @classmethod
    def decode(cls, payload: Payload) -> "PinRecipe":
        """Return the recipe in these bytes, or raise ValueError."""
        return _validator().validate_python(json.loads(bytes(payload)))

    def entry(self, owner: str) -> Entry:
        """Return the recipe as an entry of the identity that has this key."""
        payload = self.encode()
        return Entry(Record(make_key(kinds.RECIPE, owner.encode() + payload), owner, owner), payload)


@functools.cache
def _validator() -> "TypeAdapter[PinRecipe]":
    from pydantic import TypeAdapter

    return TypeAdapter(PinRecipe)


class PinnedPrompt(NamedTuple):
    """One of a pin's prompts, as the directory has it now."""

    pin: str
    chain: list[str]
    identity: Identity
    packed_tokens: bytes
    """Its tokens, up to the first entry that is missing."""
    is_whole: bool
    recipe: PinRecipe

    @property
    def token_count(self) -> int:
        return len(self.packed_tokens) // TOKEN_BYTES


def prompts_of(store: Store, pin: Pin) -> list[PinnedPrompt]:
    """Return a pin's prompts. One whose identity is lost is left out."""
    return list(filter(None, (_prompt_of(store, pin.name, chain) for chain in pin.chains)))


def _prompt_of(store: Store, name: str, chain: list[str]) -> PinnedPrompt | None:
    identity = Identity.stored(store, owner_in(chain))
    if identity is None:
        return None
    recipe, tokens, is_whole = PinRecipe(), bytearray(), True
    for key in chain:
        if kind_of(key) == kinds.RECIPE:
            recipe = _stored_recipe(store, key) or recipe
            continue
        found = store.first(key)
        header = SegmentHeader.unpack(found.record.note) if found and kind_of(key) in kinds.RANGES else None
        is_whole = is_whole and found is not None
        if header and is_whole:
            tokens[header.start * TOKEN_BYTES :] = header.packed_tokens
    return PinnedPrompt(name, chain, identity, bytes(tokens), is_whole and bool(tokens), recipe)


def owner_in(chain: list[str]) -> str:
    """Return the key of the identity that a pinned prompt belongs to."""
    return next((key for key in chain if kind_of(key) == kinds.MODEL), "")


def _stored_recipe(store: Store, key: str) -> PinRecipe | None:
    payload = store.get(key)
    try:
        return None if payload is None else PinRecipe.decode(payload)
    except ValueError as error:
        store.faults.damage(f"the cache entry {key}", error)
        return None


def text_in(payload: Payload) -> bytes:
    """Return every string in a stored recipe, for `forget` to search."""

    def strings(value: object) -> list[str]:
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, list):
            return [text for each in value for text in strings(each)]
        return [value] if isinstance(value, str) else []

    return "\n".join(strings(json.loads(bytes(payload) or b"null"))).encode(errors="replace")
