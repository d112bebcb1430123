"""Reads what a user attaches to a message, and notices when an attached file is edited later.

Attachments are the files, folders and globs of `-f` and `/file`, piped text, and images. Nothing here loads llama.cpp.
"""

import base64
import functools
import json
import logging
import mimetypes
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import xxhash

from llamakv.cache.store.layout import CacheLayout
from llamakv.chat.file_names import FileNamer, as_name, with_distinct_names
from llamakv.conversations.conversation import (
    DOCUMENT_SEPARATOR,
    PINNED,
    Document,
    can_be_read_again,
    latest_versions,
    message_text,
)
from llamakv.conversations.folder import Transcript
from llamakv.documents.extraction import MAX_TEXT_BYTES
from llamakv.documents.folders import Exclusions, IgnoreRules, glob_files, walk_files
from llamakv.documents.formats import MARKUP_FORMATS, format_of
from llamakv.documents.text import (
    AS_TEXT,
    AS_WRITTEN,
    MAX_DOCUMENT_BYTES,
    EncodingError,
    ReadSettings,
    codec_for,
    printable,
    read_stream,
    read_text,
)
from llamakv.errors import LlamaKVError

_WILDCARD = re.compile(r"[*?[]")
_LISTED_NAMES = 5
_HASHED_BYTES = 2**20
_AROUND_A_NAME = "\"'`()[]<>,;:?!"


def read_files(
    patterns: Iterable[str],
    encoding: str | None,
    known: Sequence[Document] = (),
    *,
    reading: ReadSettings = AS_TEXT,
    folder: Path | None = None,
    is_quiet: bool = False,
) -> list[Document]:
    """Read the files, folders and globs that `patterns` name, and return each file once, inside its name tags.

    A file that is named outright must be readable. One in a folder or a glob is skipped with a note if it is not.

    Args:
        known: The documents that the conversation has. Their files keep their names, and no other file gets one.
        folder: Where relative patterns start, if not in the working directory.
        is_quiet: Whether to leave out the notes.
    """
    contents: dict[str, Document] = {}
    characters = 0
    note = (lambda text: None) if is_quiet else _note
    for pattern in patterns:
        for path, content in _read_all(pattern, encoding, reading, folder, note):
            real_path = os.path.realpath(path)
            if real_path not in contents:
                contents[real_path] = content
                characters += len(content.text)
            if characters > MAX_TEXT_BYTES:
                raise LlamaKVError(
                    f"with {pattern}, the files have over {MAX_TEXT_BYTES >> 20} MiB of text, which no context holds; "
                    f"attach fewer, or --exclude some. The largest so far: {_largest(contents.values())}"
                )
    return list(map(_with_name_tags, with_distinct_names(list(contents.values()), known)))


def _largest(contents: Iterable[Document]) -> str:
    by_size = sorted(contents, key=lambda content: -len(content.text))[:_LISTED_NAMES]
    return ", ".join(f"{content.name} ({len(content.text):,} characters)" for content in by_size)


def _read_all(
    pattern: str, encoding: str | None, reading: ReadSettings, folder: Path | None, note: Callable[[str], None]
) -> Iterator[tuple[Path, Document]]:
    """Yield the path and the content of each file that one pattern names."""
    if not pattern:
        raise LlamaKVError("the path to attach is empty; give a file, a folder or a glob")
    if pattern.startswith(("http://", "https://")):
        raise LlamaKVError(f"{pattern} is a URL, and only local files are read; download it first")
    typed = Path(os.path.expanduser(pattern))
    path, base = (folder or Path()) / typed, base_of(typed, folder)
    if base == path and not os.path.isdir(path):
        if Exclusions(reading.exclude, path.parent, folder).excludes(path):
            note(f"left out {pattern}, which --exclude matches")
            return
        content = read_file(path, encoding, reading=reading)
        if not content.text.strip():
            raise LlamaKVError(f"{content.name} is empty; there is nothing in it to attach")
        yield path, FileNamer(path.parent).named(content, path)
        return
    binaries, pages = [], []
    has_text = False
    namer = FileNamer(base, shows_folder=base == path)
    rules = IgnoreRules(base), Exclusions(reading.exclude, base, folder)
    files = walk_files(path, *rules) if base == path else glob_files(base, path.relative_to(base), *rules)
    if files is None:
        raise LlamaKVError(f"no file has or matches the name {path}; check the path")
    for file in _without_our_own(files):
        try:
            content = read_file(file, encoding, reading=reading)
        except _BinaryFileError:
            binaries.append(str(file))
        except EncodingError:
            raise  # It is text, and an answer without it could be wrong.
        except LlamaKVError as error:
            note(f"skipped a file: {error}")
        else:
            has_text = True
            if content.is_without_markup and format_of(b"", file.name) == "html":
                pages.append(str(file))
            yield file, namer.named(content, file)
    if not has_text:
        found = "only binary files" if binaries else "no text files"
        if reading.exclude:
            raise LlamaKVError(f"{pattern} has {found}, hidden, ignored and excluded ones aside; check --exclude")
        raise LlamaKVError(f"{pattern} has {found}, hidden and ignored ones aside; name a file outright to attach it")
    if pages:  # In a folder of source code, it may be the markup that the question is about.
        note(f"read without the markup, which --raw keeps: {listed(pages)}")
    if binaries:
        note(f"skipped as binary: {listed(binaries)}")


def _without_our_own(files: Iterable[Path]) -> Iterator[Path]:
    """Leave out any cache directory, and the files that this process's output goes to. Reading changes them."""
    outputs = []
    for descriptor in (1, 2):
        with suppress(OSError):
            outputs.append(os.fstat(descriptor))
    is_cache = functools.cache(lambda folder: CacheLayout(folder).format_file.exists())
    for file in files:
        with suppress(OSError):
            if any(map(is_cache, file.parents)) or any(os.path.samestat(file.stat(), each) for each in outputs):
                continue
        yield file


def base_of(pattern: Path, folder: Path | None) -> Path:
    """Return the file or the folder that a pattern names, or for a glob, the folder in which its matches lie."""
    pattern, folder = Path(os.path.expanduser(pattern)), folder or Path()
    if os.path.lexists(folder / pattern):
        return folder / pattern
    return folder.joinpath(*takewhile(lambda part: not _WILDCARD.search(part), pattern.parts))


def read_file(
    path: Path, encoding: str | None, name: str | None = None, reading: ReadSettings = AS_WRITTEN
) -> Document:
    """Return a file's plain text, with what is needed to tell later whether the file has changed.

    `name` is what the model and the user see. By default it is the path as given, tidied up.
    """
    name = name or as_name(Path(os.path.normpath(path)))
    try:
        with path.open("rb") as file:
            start = file.peek()
            if _is_binary(start, name, encoding):
                raise _BinaryFileError(
                    f"{name} is binary, with NUL bytes; attach text or a document, or give an image with --image, "
                    "or if it is UTF-16 text, add --encoding utf-16-le"
                )
            # The hash comes first, so that a save between the two reads counts as a later edit.
            digest = _file_digest(path) if can_be_read_again(path) else None
            text = read_stream(file, name, encoding, reading)
            changed_at = os.fstat(file.fileno()).st_mtime
    except OSError as error:
        raise LlamaKVError(f"cannot read {name}: {error.strerror}") from error
    is_without_markup = reading.format_to_extract(start, name) in MARKUP_FORMATS
    return Document(name, text, changed_at, str(path.absolute()) if digest else None, digest, is_without_markup)


def read_tools(path: Path) -> list[Any]:
    """Return the tools in a JSON file that holds a list of them, one tool, or a request."""
    try:
        document = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise LlamaKVError(f"{path} is not valid JSON ({error}); correct it") from None
    tools = document.get("tools", [document]) if isinstance(document, dict) else document
    if not (isinstance(tools, list) and tools):
        raise LlamaKVError(f"{path} has no tools; write a JSON list of them, as in a request's `tools`")
    return tools


def _file_digest(path: Path) -> str:
    """Hash a file's bytes. One that is too long to attach is not read to its end."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        most_bytes = MAX_DOCUMENT_BYTES if format_of(file.peek(), path.name) else MAX_TEXT_BYTES
        while file.tell() <= most_bytes and (chunk := file.read(_HASHED_BYTES)):
            digest.update(chunk)
    return digest.hexdigest()


def _is_binary(start: bytes, name: str, encoding: str | None) -> bool:
    """Return whether a file is binary: as for git, its first bytes hold a NUL. Documents and wide text do not count."""
    is_wide = b"\0" in "a".encode(codec_for(start, encoding))
    return b"\0" in start and not (is_wide or format_of(start, name) in ("pdf", "office"))


class _BinaryFileError(LlamaKVError):
    """A file is neither text nor a document. In a folder, such files are skipped with one note for all."""


def _with_name_tags(content: Document) -> Document:
    """Return a file's plain content as the model reads it in a message: inside tags that give its name."""
    opening, ending = name_tags(content.name)
    return replace(content, text=opening + document_text(content.text) + ending)


def name_tags(name: str | None) -> tuple[str, str]:
    """Return what stands before and after the text of the file with this name. Piped text has no tags."""
    if name is None:
        return "", ""
    return f"<file name={json.dumps(name, ensure_ascii=False)}>\n", "\n</file>"


def without_name_tags(document: Document) -> str:
    opening, ending = name_tags(document.name)
    return document.text.removeprefix(opening).removesuffix(ending)


def stripped(content: Document) -> Document:
    """Return a file's plain content as the model reads it in the system prompt."""
    return replace(content, text=content.text.strip())


def document_text(text: str) -> str:
    """Strip the blank edges that editors and shells disagree about. The first line keeps its indent."""
    text = text.rstrip()
    first_visible = len(text) - len(text.lstrip())
    return text[text.rfind("\n", 0, first_visible) + 1 :]


def piped_text(encoding: str | None, reading: ReadSettings) -> str | None:
    """Read standard input to its end. Return None if it is a terminal, closed or blank."""
    if sys.stdin is None or sys.stdin.isatty():
        return None
    return document_text(read_stream(sys.stdin.buffer, "standard input", encoding, reading)) or None


def image_url(path: Path) -> str:
    """Return an image file's content as a data URL, which outlives the file."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise LlamaKVError(f"cannot read the image {path}: {error.strerror}; check the path") from error
    if not content:
        raise LlamaKVError(f"the image {path} is empty; give a PNG, JPEG, BMP or GIF file")
    media_type = mimetypes.guess_type(path.name)[0] or "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


class EditFinder:
    """Compares a conversation's documents with their files on disk, and reads those again that were edited.

    `note` tells the user of each edit, and once of each file that cannot be compared.
    """

    def __init__(self, encoding: str | None, reading: ReadSettings, note: Callable[[str], None]) -> None:
        self._encoding = encoding
        self._reading = reading
        self._note = note
        self._note_once = functools.cache(note)

    def documents_to_attach(self, given: Sequence[Document], seen: Sequence[Document]) -> list[Document]:
        """Return the `given` documents and the new version of each edited file, except what is `seen` already.

        Both lists are checked for edits.
        """
        known = latest_versions([*seen, *given])
        edited = [new for old in known if (new := self._new_version(old, _with_name_tags))]
        if edited:
            self._note(f"Changed on disk, so the new version is attached: {listed(names_of(edited))}.")
        # Piped text has no name, and stays last.
        attached = sorted(latest_versions([*given, *edited]), key=lambda document: document.name is None)
        return [document for document in attached if document not in seen]

    def update_system(self, transcript: Transcript) -> None:
        """Give the system prompt the new version of each of its files that was edited."""
        before = transcript.conversation.system_files
        files = [self._new_version(file, stripped) or file for file in before]
        if edited := [new for old, new in zip(before, files, strict=True) if new is not old]:
            system = transcript.conversation.system or ""
            typed = system.removeprefix(message_text(before, "")).removeprefix(DOCUMENT_SEPARATOR)
            transcript.use_system(message_text(files, typed), files)
            self._note(f"Changed on disk, so the system prompt has the new version: {listed(names_of(edited))}.")

    def _new_version(self, document: Document, formatted: Callable[[Document], Document]) -> Document | None:
        """Return the document's file as it is now, `formatted` for the prompt.

        None means that the text is the same, or that there is no file to compare. An edit that cannot be read raises.
        """
        name, path = document.name, document.path
        if name is None or (path and path.startswith(PINNED)):
            return None
        if path is None:
            # Here the name may well be another project's file, so the user must decide.
            if os.path.isfile(name) and os.path.getmtime(name) > document.changed_at and not os.path.isabs(name):
                self._note_once(
                    f"{name} here is newer than the one attached, whose folder the conversation does not record. "
                    f"If it is the same file, attach it again with -f or /file."
                )
            return None
        if not os.path.isfile(path):
            self._note_once(f"{name} is no longer at {path}; the conversation keeps the text that it had.")
            return None
        try:
            if document.digest is None and os.path.getmtime(path) <= document.changed_at:
                return None
            if document.digest is not None and document.digest == _file_digest(Path(path)):
                return None
            # A file is read as it was when it was attached, whatever this run's --raw says.
            reading = replace(self._reading, is_raw=not document.is_without_markup)
            present = formatted(read_file(Path(path), self._encoding, name, reading))
        except (LlamaKVError, OSError) as error:
            raise LlamaKVError(
                f"{path} has changed since it was attached, and cannot be read again (move it away to go on with the "
                f"saved text): {error}"
            ) from error
        return None if present.text == document.text else present


def mentioned_files(words: Sequence[str], attached: Iterable[Document]) -> list[str]:
    """Return the files and folders that a prompt names, but whose text is not attached.

    `words` are the prompt's arguments. Any but the first may be a file that the shell put there for a glob. Other names
    must look like paths: "docs" is a word, and "docs/" a folder.
    """
    known = {part for document in attached if document.name for part in Path(document.name).parts}
    within = (word.strip(_AROUND_A_NAME).rstrip(".") for text in words for word in text.split())
    names = [*words[1:], *(word for word in (*words[:1], *within) if re.search(r"\w\.\w|\w[/\\]", word))]
    return [name for name in dict.fromkeys(names) if _is_attachable(name) and Path(name).name not in known]


def _is_attachable(name: str) -> bool:
    path = os.path.expanduser(name)
    return os.path.isfile(path) or (bool(re.search(r"\w[/\\]", name)) and os.path.isdir(path))


def names_of(documents: Iterable[Document]) -> list[str]:
    return [document.name or "piped text" for document in documents]


def listed(names: Sequence[str]) -> str:
    """Join names with commas for a message, and give only a count of those past the first few."""
    more = len(names) - _LISTED_NAMES
    first = ", ".join(names[:_LISTED_NAMES])
    return f"{first} and {more:,} more" if more > 0 else first


def _note(text: str) -> None:
    logging.getLogger("llamakv").warning("%s", printable(text))
