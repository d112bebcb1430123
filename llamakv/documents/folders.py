"""Finds the files in a folder, and applies `.gitignore` rules to them."""

import functools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from llamakv.documents.text import codec_for, printable
from llamakv.errors import LlamaKVError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


def walk_files(top: Path, rules: "IgnoreRules | None" = None) -> Iterator[Path]:
    """Yield the regular files below `top`: a folder's own files by name, and then those of each subfolder by name.

    Hidden files and folders are left out, and so is whatever `rules` exclude. A link to a file counts as a file, but a
    link to a folder is not followed. A folder that cannot be read is skipped with a warning.
    """

    def is_wanted(path: Path) -> bool:
        return not path.name.startswith(".") and (rules is None or not rules.excludes(path))

    for folder, subfolders, names in os.walk(top, onerror=_warn_of_skipped_folder):
        subfolders[:] = sorted(name for name in subfolders if is_wanted(Path(folder, name)))
        for name in sorted(names):
            path = Path(folder, name)
            if is_wanted(path) and os.path.isfile(path):  # Opening a pipe would wait for its writer.
                yield path


def _warn_of_skipped_folder(error: OSError) -> None:
    note = f"skipped a folder: cannot read {error.filename}: {error.strerror}"
    logging.getLogger("llamakv").warning("%s", printable(note))


def repository_of(folder: Path) -> Path | None:
    """Return the root of the git repository that an absolute path lies in, or None."""
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


class IgnoreRules:
    """The `.gitignore` rules that apply below the folder `top`, with those above it in its repository."""

    def __init__(self, top: Path) -> None:
        self._top = top = Path(os.path.abspath(top))
        self._rules_in = functools.cache(_read_rules)
        self._root = repository_of(top) or top
        # Whoever names an ignored folder wants what is in it, so the rules above it are dropped.
        if self._is_ignored_below(self._root, top):
            self._root = top

    def excludes(self, path: Path) -> bool:
        """Return whether git would ignore `path`, which lies below `top`."""
        return self._is_ignored_below(self._top, Path(os.path.abspath(path)))

    def _is_ignored_below(self, top: Path, path: Path) -> bool:
        """Return whether `path`, or a folder between `top` and it, is ignored. No rule undoes an ignored folder."""
        return any(self._is_ignored(each) for each in (path, *path.parents) if top in each.parents)

    def _is_ignored(self, path: Path) -> bool:
        """Return whether a rule ignores `path` itself. The nearest folder that has a matching rule decides."""
        ending = "/" if os.path.isdir(path) else ""
        for folder in path.parents[: len(path.parts) - len(self._root.parts)]:
            verdict = self._rules_in(folder).check_file(path.relative_to(folder).as_posix() + ending).include
            if verdict is not None:
                return verdict
        return False


def _read_rules(folder: Path) -> "GitIgnoreSpec":
    """Return the rules in a folder's own ignore files. As in git, a line that is no valid pattern is skipped."""
    from pathspec import GitIgnoreSpec

    patterns = []
    for file in filter(os.path.isfile, (folder / ".git/info/exclude", folder / ".gitignore")):
        try:
            data = file.read_bytes()
        except OSError as error:
            raise LlamaKVError(f"cannot read {file}: {error.strerror}; check its permissions") from error
        # git compares bytes, so a comment or a name in another encoding does not spoil the other rules.
        for line in data.decode(codec_for(data, None), "replace").splitlines():
            with suppress(ValueError, re.error):
                GitIgnoreSpec.from_lines([line])
                patterns.append(line)
    return GitIgnoreSpec.from_lines(patterns)
