"""GGUF files on this machine."""

import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from llamakv.errors import LlamaKVError
from llamakv.files import default_data_dir
from llamakv.hub.names import shard_names
from llamakv.settings import Modelfile

_CHECKOUT = Path(__file__).resolve().parents[2]
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFiles:
    """A model's weights, and what its repository or manifest brings with them."""

    weights: Path
    projector: Path | None = None
    adapters: tuple[Path, ...] = ()
    name: str | None = None
    """What to call a model whose file's name is only a hash."""
    modelfile: Modelfile = field(default_factory=Modelfile)


def models_dir() -> Path:
    """Where converted models go. Not the cache directory, which users expect to be able to delete."""
    if chosen := os.environ.get("LLAMAKV_MODELS_DIR"):
        return Path(os.path.expanduser(chosen))
    if (_CHECKOUT / "pyproject.toml").is_file() and (_CHECKOUT / "models" / "README.md").is_file():
        return _CHECKOUT / "models"
    return default_data_dir() / "models"


def subfolders(folder: Path, depth: int) -> list[Path]:
    """Those exactly `depth` levels down, through links too. Ones that cannot be read count as empty."""
    if depth == 0:
        return [folder]
    _, children, _ = next(os.walk(folder), ("", [], []))
    return [found for child in sorted(children) for found in subfolders(folder / child, depth - 1)]


def gguf_names(folder: Path) -> list[str]:
    """At any depth, spelled as a repository spells its files."""
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf") if os.path.isfile(file))


def model_file(path: Path) -> Path:
    """`path`, or for a bare name that is not in the working directory, that file in the models folder."""
    if len(path.parts) == 1 and not os.path.isfile(path) and os.path.isfile(models_dir() / path):
        return models_dir() / path
    return Path(os.path.expanduser(path))


def find_model(path: Path) -> Path:
    return check_gguf(model_file(path))


def check_gguf(path: Path, role: str = "model") -> Path:
    """`path` made absolute, once it and any further shards look like GGUF files. `role` names it in errors."""
    # Links stay unresolved: llama.cpp finds a model's other shards by this name.
    path = Path(os.path.expanduser(path))
    _check_header(path, role)
    first, *others = shard_names(path.name)
    if path.name != first:
        raise LlamaKVError(f"{role} {path} is a later part of a split file; give the first part, {first}")
    for name in others:
        if not os.path.exists(path.with_name(name)):
            raise LlamaKVError(f"{role} {path} is split and {name} is missing; put every part in the same folder")
        _check_header(path.with_name(name), role)
    return path.absolute()


def _check_header(path: Path, role: str) -> None:
    try:
        mode = path.stat().st_mode
        # Checked before opening, which would block on a pipe.
        if not stat.S_ISREG(mode):
            kind = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            raise LlamaKVError(f"{role} {path} is {kind}; give the path of a .gguf file")
        with path.open("rb") as file:
            header = file.read(len(_LFS_POINTER))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise LlamaKVError(f"{role} {path} does not exist; give the path of a .gguf file") from error
    except OSError as error:
        raise LlamaKVError(f"cannot read {role} {path}: {error.strerror}; check its path and permissions") from error
    if header == _LFS_POINTER:
        raise LlamaKVError(f"{role} {path} is a Git LFS pointer; fetch the real file with `git lfs pull`")
    if not header.startswith(b"GGUF"):
        raise LlamaKVError(f"{role} {path} is not a GGUF file; download a GGUF version of it, or convert it")
