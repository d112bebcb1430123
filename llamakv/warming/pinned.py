"""Finds the model of a pinned prompt, and gives its text to `chat --pin` and `batch --pin`."""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from llamakv.cache.manage.recipes import PinnedPrompt, PinRecipe
from llamakv.chat.start import NAMING_FIELDS, fields_of
from llamakv.conversations.conversation import DOCUMENT_SEPARATOR, PINNED, Document
from llamakv.directory import CacheDirectory
from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.hub.resolve import model_named
from llamakv.settings import KV_TYPES, CacheSettings, ModelSettings, TemplateSettings, model_name
from llamakv.warming.files import read_again


class PinnedStart(NamedTuple):
    """What a chat or a job takes from a pin."""

    system: str | None
    documents: list[Document]
    model: ModelSettings


def start_from_pin(
    name: str, cache: CacheSettings, system: str | None, flags: ModelSettings, given: Collection[str]
) -> PinnedStart:
    """Return a pin's text, with `system` after its own system prompt, and its model under the `given` flags."""
    prompts = CacheDirectory(cache.cache_dir).pinned_prompts(name)
    # What a pin has for API keys is mostly the same text again.
    prompts = [each for each in prompts if not each.identity.settings.get("namespace")] or prompts
    chats = [(each, chat) for each in prompts if (chat := each.recipe.as_chat())]
    if not chats:
        raise LlamaKVError(
            f"the pin {name!r} does not remember a system prompt or files; make it again with `llamakv warm --pin`"
        )
    prompt, recipe = chats[0]
    if any((other.system, other.documents) != (recipe.system, recipe.documents) for _, other in chats):
        raise LlamaKVError(f"the pin {name!r} holds {len(chats)} prompts; warm the one you mean as a pin of its own")
    _note_differences(name, prompt.recipe)
    # With one time, the files keep the pin's order.
    now = time.time()
    documents = [
        Document(each.name, each.text, now, f"{PINNED}{each.path or f'{name}/{each.name}'}", each.digest or name)
        if each.name
        else each
        for each in recipe.documents
    ]
    whole_system = DOCUMENT_SEPARATOR.join(filter(None, (recipe.system, system))) or system
    is_named = bool(set(given).intersection(NAMING_FIELDS))
    return PinnedStart(whole_system, documents, settings_for(prompt, flags, given, prefers_flags=is_named))


def _note_differences(name: str, recipe: PinRecipe) -> None:
    log = logging.getLogger("llamakv")
    with suppress(LlamaKVError):  # The files need not be there.
        if read_again(recipe) != recipe:
            fix = "`llamakv warm --pins` brings it up to date"
            log.warning("%s", printable(f"the pin {name} has an earlier version of its files, and that is used; {fix}"))
    if recipe.tools:
        log.warning("%s", printable(f"the pin {name} has tools, which are left out here, so less of it is reused"))


def settings_for(
    prompt: PinnedPrompt, flags: ModelSettings, given: Collection[str], *, prefers_flags: bool = False
) -> ModelSettings:
    """Return the settings that a pinned prompt was made with, and the `given` flags over those.

    The model is the remembered one, or else one of that name on this machine, or else one that the `given` flags name.
    With `prefers_flags`, it is always that of `flags`.
    """
    origin, identity = prompt.recipe.origin, prompt.identity
    settings = origin.model if origin else _settings_in(identity.settings)
    if prefers_flags or origin is None or (settings.path and not settings.path.exists()):
        named = flags if prefers_flags else model_named(identity.name)
        if named is None:
            if not set(given).intersection(NAMING_FIELDS) and model_name(flags) != identity.name:
                raise LlamaKVError(
                    f"the model of the pin {prompt.pin}, {identity.name}, was not found; give it with -m"
                )
            named = flags
        if origin and prefers_flags and not _may_be_same_model(settings, flags):
            # One model's adapters, projector and context size mean nothing to another.
            settings = ModelSettings()
        settings = replace(settings, **fields_of(named, NAMING_FIELDS))
    template = replace(prompt.recipe.template or TemplateSettings(), **fields_of(flags.template, given))
    return replace(settings, template=template, **fields_of(flags, set(given).difference(NAMING_FIELDS, ["template"])))


def _may_be_same_model(first: ModelSettings, second: ModelSettings) -> bool:
    if first.path and second.path:
        return first.path.name == second.path.name
    return fields_of(first, NAMING_FIELDS) == fields_of(second, NAMING_FIELDS)


def _settings_in(identity: dict[str, Any]) -> ModelSettings:
    """Return the flags that an identity's settings show. It knows adapters only by their hashes."""
    key_type, value_type = (
        each if each in KV_TYPES else "f16" for each in map(identity.get, ("key type", "value type"))
    )
    return ModelSettings(key_type=str(key_type), value_type=str(value_type), exact="exact" in identity)
