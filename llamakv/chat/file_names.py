"""Gives attached files the names that the model reads.

A name is part of the prompt, so it must not depend on the working directory, or on how a path was typed. In a git
repository, it is the path from the repository's root. Elsewhere, a folder's files are named from that folder's own name
on, and a file that is named outright or by a glob has no more of its path than it needs.
"""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llamakv.conversations.conversation import PINNED, Document
from llamakv.documents.folders import repository_of


class FileNamer:
    """Names the files below one folder. With `shows_folder`, the user has named that folder itself."""

    def __init__(self, folder: Path, *, shows_folder: bool = False) -> None:
        self._typed = folder
        self._folder = folder.resolve()
        self._root = repository_of(self._folder) or (self._folder.parent if shows_folder else self._folder)

    def named(self, content: Document, file: Path) -> Document:
        """Return a file's content under its name. A pipe has no place, and keeps the name that was typed."""
        if content.path is None:
            return content
        path = Path(os.path.normpath(self._folder / file.relative_to(self._typed)))
        name = path.relative_to(self._root) if path.is_relative_to(self._root) else Path(path.name)
        return replace(content, name=as_name(name))


def as_name(path: Path) -> str:
    return path.as_posix().encode(errors="backslashreplace").decode()


def with_distinct_names(contents: Sequence[Document], known: Sequence[Document]) -> list[Document]:
    """Lengthen the names that several files have, by as many of their folders as it takes.

    A file among the `known` documents keeps the name and the path that it has there, so that it counts as the same.
    """
    by_path = {os.path.realpath(each.path.removeprefix(PINNED)): each for each in known if each.path}
    named, movable = list(contents), []
    for index, content in enumerate(contents):
        if content.path and (same := by_path.pop(os.path.realpath(content.path), None)):
            named[index] = replace(content, name=same.name, path=str(same.path).removeprefix(PINNED))
        elif content.path:
            movable.append(index)
    while movable:
        counts = Counter(each.name for each in (*named, *by_path.values()))
        longer = {index: _with_one_more_folder(named[index]) for index in movable if counts[named[index].name] > 1}
        movable = [index for index in movable if longer.get(index) != named[index]]
        if not longer:
            break
        for index, content in longer.items():
            named[index] = content
    return named


def _with_one_more_folder(content: Document) -> Document:
    count = str(content.name).count("/") + 2
    path = Path(str(content.path))
    return replace(content, name=as_name(Path(*(path.parent.resolve() / path.name).parts[-count:])))
