"""What `.gitignore` files leave out of a folder."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from llamakv.documents.text import codec_for
from llamakv.errors import LlamaKVError


class IgnoreRules:
    """The rules in and below `top`, and those above it in its repository."""

    def __init__(self, top: Path) -> None:
        self._top = top = Path(os.path.abspath(top))
        self._rules_in = functools.cache(_read_rules)
        self._root = next((folder for folder in (top, *top.parents) if os.path.exists(folder / ".git")), top)
        # Whoever names an ignored folder wants what is in it.
        if self._is_ignored_below(self._root, top):
            self._root = top

    def excludes(self, path: Path) -> bool:
        return self._is_ignored_below(self._top, Path(os.path.abspath(path)))

    def _is_ignored_below(self, top: Path, path: Path) -> bool:
        """As in git, nothing comes back from an ignored folder."""
        return any(self._is_ignored(each) for each in (path, *path.parents) if top in each.parents)

    def _is_ignored(self, path: Path) -> bool:
        """The nearest file that has a matching rule decides."""
        ending = "/" if os.path.isdir(path) else ""
        for folder in path.parents[: len(path.parts) - len(self._root.parts)]:
            verdict = self._rules_in(folder).check_file(path.relative_to(folder).as_posix() + ending).include
            if verdict is not None:
                return verdict
        return False


def _read_rules(folder: Path) -> GitIgnoreSpec:
    lines: list[str] = []
    for file in filter(os.path.isfile, (folder / ".git/info/exclude", folder / ".gitignore")):
        try:
            data = file.read_bytes()
        except OSError as error:
            raise LlamaKVError(f"cannot read {file}: {error.strerror}; check its permissions") from error
        # git compares bytes, so a comment or a name in another encoding does not spoil the other rules.
        lines += data.decode(codec_for(data, None), "replace").splitlines()
    return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))


def _is_pattern(line: str) -> bool:
    """git passes over a line that makes no sense."""
    with suppress(ValueError, re.error):
        GitIgnoreSpec.from_lines([line])
        return True
    return False
