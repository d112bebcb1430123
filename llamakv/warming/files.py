"""Reads the files of a prompt to warm into a recipe, and reads them again later."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from llamakv.cache.manage.recipes import PinOrigin, PinRecipe
from llamakv.chat.files import document_text, read_files, read_tools
from llamakv.chat.start import with_absolute_paths
from llamakv.conversations.conversation import DOCUMENT_SEPARATOR, Document, can_be_read_again
from llamakv.documents.text import ReadSettings, read_text
from llamakv.errors import LlamaKVError
from llamakv.settings import ModelSettings


def origin_of(
    model: ModelSettings,
    system: str | None,
    system_files: Sequence[Path],
    tools_file: Path | None,
    encoding: str | None,
) -> PinOrigin:
    """Return where the model, the system prompt and the tools came from. What a pipe gave is kept as typed text."""
    files = tuple(path.absolute() for path in takewhile(can_be_read_again, system_files))
    origin = PinOrigin(with_absolute_paths(model), folder=Path.cwd(), system_files=files, encoding=encoding)
    typed = (system or "").removeprefix(_system_of(origin) or "").removeprefix(DOCUMENT_SEPARATOR if files else "")
    followed_tools = tools_file.absolute() if tools_file and can_be_read_again(tools_file) else None
    return replace(origin, typed_system=typed, tools_file=followed_tools)


def with_documents(
    recipe: PinRecipe, files: Sequence[Path], patterns: Sequence[str], reading: ReadSettings
) -> list[PinRecipe]:
    """Read the files, and return a recipe for each prompt to warm.

    All that `patterns` name makes one prompt, as with -f. Each of `files` makes one of its own, as if it were piped.
    """
    assert recipe.origin
    origin = replace(recipe.origin, is_raw=reading.is_raw, exclude=reading.exclude)
    if attached := read_files(patterns, origin.encoding, reading=reading):
        if files:
            raise LlamaKVError(f"{files[0]} has no -f before it; put a glob after -f in quotes, or warm FILES apart")
        followed = tuple(map(Path, patterns)) if all(document.path for document in attached) else ()
        return [replace(recipe, documents=tuple(attached), origin=replace(origin, patterns=followed))]
    recipes = []
    for path in files:
        followed_file = path.absolute() if can_be_read_again(path) else None
        documents = (_as_piped(path, origin.encoding, reading),)
        recipes.append(replace(recipe, documents=documents, origin=replace(origin, text_file=followed_file)))
    return recipes or [recipe]


def read_again(recipe: PinRecipe) -> PinRecipe:
    """Return a recipe with the text that its files have now. Raise `LlamaKVError` if one cannot be read."""
    origin = recipe.origin
    if origin is None:
        return recipe
    if origin.text_file and not recipe.is_chat:
        return replace(recipe, prompt=read_text(origin.text_file))
    reading = ReadSettings(origin.is_raw, origin.exclude)
    if origin.text_file:
        recipe = replace(recipe, documents=(_as_piped(origin.text_file, origin.encoding, reading),))
    if origin.patterns:
        patterns = map(str, origin.patterns)
        documents = read_files(patterns, origin.encoding, reading=reading, folder=origin.folder, is_quiet=True)
        # Files that are as they were keep their order, so that an unchanged recipe compares as equal.
        places = {document: place for place, document in enumerate(recipe.documents)}
        documents.sort(key=lambda document: places.get(document, len(places)))
        recipe = replace(recipe, documents=tuple(documents))
    if origin.system_files:
        recipe = replace(recipe, system=_system_of(origin))
    return replace(recipe, tools=read_tools(origin.tools_file)) if origin.tools_file else recipe


def _system_of(origin: PinOrigin) -> str | None:
    texts = [read_text(path, origin.encoding).strip() for path in origin.system_files]
    if not all(texts):  # A program may be in the middle of writing it.
        raise LlamaKVError(f"{origin.system_files[texts.index('')]} is empty; write the system prompt in it")
    return DOCUMENT_SEPARATOR.join(filter(None, [*texts, origin.typed_system])) or None


def _as_piped(path: Path, encoding: str | None, reading: ReadSettings) -> Document:
    if os.path.isdir(path):
        raise LlamaKVError(f"{path} is a folder; put -f before it to warm its files as one prompt")
    text = document_text(read_text(path, encoding, reading))
    if not text:
        raise LlamaKVError(f"{path} is empty; there is nothing in it to warm")
    return Document(None, text)
