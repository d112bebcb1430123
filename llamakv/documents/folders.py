"""Finds the files in a folder or of a glob, and applies `.gitignore` rules and `--exclude` to them."""

import functools
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from llamakv.documents.text import codec_for, printable
from llamakv.errors import LlamaKVError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


def walk_files(top: Path, *rules: "IgnoreRules | Exclusions") -> Iterator[Path]:
    """Yield the regular files below `top`: a folder's own files by name, and then those of each subfolder by name.

    Hidden files and folders are left out, and so is whatever `rules` exclude. A link to a file counts as a file, but a
    link to a folder is not followed. A folder that cannot be read is skipped with a warning.
    """
    for _, files in _walk(top, rules):
        yield from filter(os.path.isfile, files)  # Opening a pipe would wait for its writer.


def glob_files(top: Path, pattern: Path, *rules: "IgnoreRules | Exclusions") -> Iterator[Path] | None:
    """Return the files below `top` that a relative glob matches or has in its folders, or None if it has no match.

    `**` goes where `walk_files` does. Python's own follows links to folders, and never ends where those form loops.
    """

    def is_wanted(path: Path) -> bool:
        return not any(each.excludes(path) for each in rules)

    matches = {top}
    for part in pattern.parts:
        folders = sorted(match for match in matches if os.path.isdir(match) and is_wanted(match))
        if part == "**":
            matches = {below for folder in folders for below, _ in _walk(folder, rules)}
        else:
            matches = {folder / name for folder in folders for name in glob.glob(part, root_dir=folder)}

    def files() -> Iterator[Path]:
        walked: set[Path] = set()
        for match in filter(is_wanted, sorted(matches, key=str)):
            if os.path.isfile(match):
                yield match
            elif os.path.isdir(match) and walked.isdisjoint(match.parents):
                walked.add(match)
                yield from walk_files(match, *rules)

    return files() if matches else None


def _walk(top: Path, rules: "Sequence[IgnoreRules | Exclusions]") -> Iterator[tuple[Path, Iterator[Path]]]:
    """Yield each folder that `walk_files` enters, with what it wants of the rest that is there."""

    def wanted(folder: str, names: list[str]) -> Iterator[Path]:
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        return (path for path in paths if not any(each.excludes(path) for each in rules))

    for folder, subfolders, names in os.walk(top, onerror=_warn_of_skipped_folder):
        subfolders[:] = [path.name for path in wanted(folder, subfolders)]
        yield Path(folder), wanted(folder, names)


def _warn_of_skipped_folder(error: OSError) -> None:
    note = f"skipped a folder: cannot read {error.filename}: {error.strerror}"
    logging.getLogger("llamakv").warning("%s", printable(note))


def repository_of(folder: Path) -> Path | None:
    """Return the root of the git repository that an absolute path lies in, or None."""
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


class Exclusions:
    """The globs of `--exclude`, for the files below the folder `top`.

    Each is read as a line of a `.gitignore` in that folder. One with a slash is also tried as the path that a shell
    would take it for, from `working_folder` if that is not the present one.
    """

    def __init__(self, globs: Sequence[str], top: Path, working_folder: Path | None = None) -> None:
        self._top = top
        self._below_top = self._from_root = None
        if globs:
            start = glob.escape(os.path.abspath(working_folder or ""))
            typed = [each.replace(os.sep, "/") for each in globs]
            paths = (os.path.normpath(Path(start, os.path.expanduser(each))) for each in typed if "/" in each)
            self._below_top = _exclusion_rules(typed)
            self._from_root = _exclusion_rules([f"/{_without_root(path)}" for path in paths])

    def excludes(self, path: Path) -> bool:
        """Return whether a glob matches `path`, which lies below `top`, or one of its folders."""
        if self._below_top is None or self._from_root is None or path == self._top:
            return False
        ending = "/" if os.path.isdir(path) else ""
        if self._below_top.match_file(path.relative_to(self._top).as_posix() + ending):
            return True
        return self._from_root.match_file(_without_root(os.path.abspath(path)) + ending)


def _without_root(path: str) -> str:
    return "/".join(Path(path).parts[1:])


def _exclusion_rules(globs: Sequence[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    # In a file, these would open a comment and an exception. Here they can only begin a name.
    lines = [f"\\{each}" if each.startswith(("#", "!")) else each for each in globs]
    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error) as error:
        raise LlamaKVError(f"--exclude has a glob that is not valid ({error}); correct it") from None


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
