"""Where llamakv keeps files, and how it writes them: privately and atomically."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

StrPath = str | os.PathLike[str]
TEMPORARY_SUFFIX = ".tmp"


def absolute_path(path: StrPath) -> Path:
    """Return `path` as an absolute one, with `~` expanded. An unknown `~user` stays as it is, as in a shell."""
    return Path(os.path.expanduser(path)).absolute()


def default_cache_dir() -> Path:
    return absolute_path(os.environ.get("LLAMAKV_CACHE_DIR") or platformdirs.user_cache_dir("llamakv"))


def default_data_dir() -> Path:
    return absolute_path(os.environ.get("LLAMAKV_DATA_DIR") or platformdirs.user_data_dir("llamakv"))


def make_private_dir(path: Path) -> None:
    """Create `path` and its missing parents for the owner alone."""
    if not path.is_dir():
        if path.parent != path:
            make_private_dir(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)


@contextmanager
def atomic_writer(path: Path, *, durable: bool = True, folder: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that only its owner can read, and that replaces `path` if the block succeeds.

    With `durable`, the file also survives a power cut. While it is written, it is in `folder`, or else beside `path`.
    """
    descriptor, temporary = tempfile.mkstemp(
        prefix=f".{path.name[:40]}.", suffix=TEMPORARY_SUFFIX, dir=folder or path.parent
    )
    try:
        with open(descriptor, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
