"""What the names of repositories and GGUF files say, read as llama.cpp's `-hf` reads them."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from llamakv.errors import LlamaKVError

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf", re.ASCII)
# Projectors, importance matrices and draft heads are GGUF files too, but none runs on its own.
_COMPANION = re.compile(r"mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")


def check_repo(repo: str) -> str:
    if not _REPO.fullmatch(repo) or "--" in repo or ".." in repo:
        raise LlamaKVError(f"{repo!r} is not a Hugging Face repository; give OWNER/NAME or OWNER/NAME:QUANT")
    return repo


def shard_names(name: str) -> list[str]:
    """Every file of the model that `name` belongs to, in order."""
    found = _SHARD.fullmatch(name)
    if not found or not 1 <= int(found[2]) <= int(found[3]):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[3]}.gguf" for number in range(1, int(found[3]) + 1)]


def complete_models(names: Iterable[str]) -> list[str]:
    """The first file of each model whose files are all among `names`."""
    present = set(names)
    return [
        name
        for name in sorted(present)
        if name.endswith(".gguf")
        and not _COMPANION.search(name.rpartition("/")[2])
        and shard_names(name)[0] == name
        and present.issuperset(shard_names(name))
    ]


def quant_of(name: str) -> str:
    found = _SHARD.fullmatch(name)
    return re.split(r"[-./]", found[1] if found else name.removesuffix(".gguf"))[-1].upper()


def choose_model(models: list[str], quant: str) -> str | None:
    """The model in `quant`; with no `quant`, the one in a default quantization, or else the first."""
    for wanted in [quant] if quant else _DEFAULT_QUANTS:
        # A whole word, so that F16 does not find BF16.
        word = re.compile(rf"(^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)
        if matches := [name for name in models if word.search(name)]:
            return matches[0]
    return models[0] if models and not quant else None


def choose_projector(names: Iterable[str], model: str) -> str | None:
    """Of those in the model's folder or above it, the nearest, and then the one closest to it in bits a weight."""
    folders = list(PurePosixPath(model).parents)
    ranked = [
        (folders.index(path.parent), abs(_bits(name) - _bits(model)), name)
        for name in names
        if (path := PurePosixPath(name)).suffix == ".gguf" and "mmproj" in path.name and path.parent in folders
    ]
    return min(ranked)[-1] if ranked else None


def _bits(name: str) -> int:
    found = re.search(r"\d+", quant_of(name), re.ASCII)
    return int(found[0]) if found else 0
