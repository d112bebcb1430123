"""Finds and checks GGUF files on this machine, and reads what their names say.

A name tells a file's quantization, whether it is one shard of a split model, and whether it is a vision projector.
Names are read as llama.cpp's `-hf` reads them.
"""

import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from llamakv.errors import LlamaKVError
from llamakv.files import default_data_dir
from llamakv.settings import Modelfile

_CHECKOUT = Path(__file__).resolve().parents[2]
_LFS_POINTER = b"version https://git-lfs"
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf", re.ASCII)
# Projectors, importance matrices and draft heads are GGUF files too, but none runs on its own.
_COMPANION = re.compile(r"mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")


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
    """Return the folder for converted models. It is apart from the cache directory, which users may delete."""
    if chosen := os.environ.get("LLAMAKV_MODELS_DIR"):
        return Path(os.path.expanduser(chosen))
    if (_CHECKOUT / "pyproject.toml").is_file() and (_CHECKOUT / "models" / "README.md").is_file():
        return _CHECKOUT / "models"
    return default_data_dir() / "models"


def model_file(path: Path) -> Path:
    """Return `path`, or for a bare name that is not in the working directory, that file in the models folder."""
    if len(path.parts) == 1 and not os.path.isfile(path) and os.path.isfile(models_dir() / path):
        return models_dir() / path
    return Path(os.path.expanduser(path))


def check_gguf(path: Path, role: str = "model") -> Path:
    """Return `path` made absolute. Raise unless it and any further shards start as GGUF files do.

    `role` says in errors what the file is for: "model", "adapter" or "projector".
    """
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
        # This comes before opening, which would block on a pipe.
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


def models_in(folder: Path) -> dict[str, ModelFiles]:
    """Return each complete model in a copy of a repository, with its projector, by its name in the repository."""
    names = gguf_names(folder)
    models = {}
    for name in complete_models(names):
        projector = choose_projector(names, name)
        models[name] = ModelFiles(folder / name, folder / projector if projector else None)
    return models


def gguf_names(folder: Path) -> list[str]:
    """Return the sorted paths of the GGUF files at any depth, relative to `folder` and with forward slashes."""
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf") if os.path.isfile(file))


def subfolders(folder: Path, depth: int) -> list[Path]:
    """Return the folders exactly `depth` levels down, through links too. One that cannot be read counts as empty."""
    if depth == 0:
        return [folder]
    _, children, _ = next(os.walk(folder), ("", [], []))
    return [found for child in sorted(children) for found in subfolders(folder / child, depth - 1)]


def check_repo(repo: str) -> str:
    """Return `repo`. Raise unless it has the form OWNER/NAME, and so is safe as part of a file's name."""
    if not _REPO.fullmatch(repo) or "--" in repo or ".." in repo:
        raise LlamaKVError(f"{repo!r} is not a Hugging Face repository; give OWNER/NAME or OWNER/NAME:QUANT")
    return repo


def complete_models(names: Iterable[str]) -> list[str]:
    """Return the first shard of each model whose shards are all among `names`, sorted."""
    present = set(names)
    return [
        name
        for name in sorted(present)
        if name.endswith(".gguf")
        and not _COMPANION.search(name.rpartition("/")[2])
        and shard_names(name)[0] == name
        and present.issuperset(shard_names(name))
    ]


def shard_names(name: str) -> list[str]:
    """Return the names of all shards of the model that `name` belongs to, in order. An unsplit model has one."""
    found = _SHARD.fullmatch(name)
    if not found or not 1 <= int(found[2]) <= int(found[3]):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[3]}.gguf" for number in range(1, int(found[3]) + 1)]


def quant_of(name: str) -> str:
    """Return the quantization that a file's name ends with, such as "Q4_K_M"."""
    found = _SHARD.fullmatch(name)
    return re.split(r"[-./]", found[1] if found else name.removesuffix(".gguf"))[-1].upper()


def choose_model(models: list[str], quant: str) -> str | None:
    """Return the first of `models` in the quantization `quant`, or None if there is none.

    An empty `quant` chooses one in a default quantization, or else the first of all.
    """
    preferred = [quant] if quant else _DEFAULT_QUANTS
    for wanted in preferred:
        # Only a whole word matches, so that F16 does not find BF16.
        word = re.compile(rf"(^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)
        if matches := [name for name in models if word.search(name)]:
            return matches[0]
    return models[0] if models and not quant else None


def choose_projector(names: Iterable[str], model: str) -> str | None:
    """Return the one of `names` that is the best vision projector for `model`, or None if there is none.

    It must be in the model's folder or above it. The nearest wins, and then the one closest in bits per weight.
    """
    folders = list(PurePosixPath(model).parents)
    ranked = []
    for name in names:
        path = PurePosixPath(name)
        if path.suffix == ".gguf" and "mmproj" in path.name and path.parent in folders:
            ranked.append((folders.index(path.parent), abs(_bits(name) - _bits(model)), name))
    return min(ranked)[-1] if ranked else None


def _bits(name: str) -> int:
    """Return the bits per weight that a file's name states, or 0."""
    found = re.search(r"\d+", quant_of(name), re.ASCII)
    return int(found[0]) if found else 0
