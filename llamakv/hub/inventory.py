"""Lists the models on this machine, whichever program fetched them."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from huggingface_hub import constants

from llamakv.errors import LlamaKVError
from llamakv.files import absolute_path
from llamakv.hub import ollama
from llamakv.hub.huggingface import downloaded_models
from llamakv.hub.local import (
    ModelFiles,
    check_gguf,
    choose_projector,
    complete_models,
    gguf_names,
    models_dir,
    models_in,
    shard_names,
    subfolders,
)

_log = logging.getLogger(__name__)
# What scanning one program's folders yields: the flags that choose each model, and its files.
_Scan = Iterator[tuple[list[str], ModelFiles]]


@dataclass(frozen=True)
class FoundModel:
    """One line of `llamakv models`."""

    source: str
    """The program that fetched the model."""
    arguments: list[str]
    """The command-line flags that choose the model."""
    files: ModelFiles
    size_bytes: int
    """The size of the weights, with all their shards."""


def models_on_this_machine() -> list[FoundModel]:
    """Return every usable model. Damaged or incomplete ones are left out, and nothing is written or downloaded."""
    sources = {
        "llamakv": _scan_llamakv,
        "Hugging Face": _scan_hugging_face,
        "llama.cpp": _scan_llama_cpp,
        "Ollama": _scan_ollama,
        "LM Studio": _scan_lm_studio,
    }
    found = []
    for source, scan in sources.items():
        try:
            for arguments, files in scan():
                with suppress(LlamaKVError):
                    shards = map(check_gguf(files.weights).with_name, shard_names(files.weights.name))
                    found.append(FoundModel(source, arguments, files, sum(map(os.path.getsize, shards))))
        except OSError as error:
            _log.warning("cannot list the models of %s: %s", source, error)
    return found


def _scan_llamakv() -> _Scan:
    folder = models_dir().absolute()
    for name in complete_models(gguf_names(folder)):
        is_found_by_name = "/" not in name and (not os.path.isfile(name) or os.path.samefile(name, folder / name))
        yield ["-m", name if is_found_by_name else str(folder / name)], ModelFiles(folder / name)


def _scan_hugging_face() -> _Scan:
    # The file is named, since a quantization could match another of the repository's and start a download.
    for repo, name, files in _repositories(absolute_path(constants.HF_HUB_CACHE)):
        yield ["-hf", repo, "-hff", name], files


def _scan_llama_cpp() -> _Scan:
    """Yield the models in llama.cpp's cache, which has Hugging Face's layout and may be the same folder."""
    usual = platformdirs.user_cache_dir("llama.cpp", appauthor=False, opinion=False)
    cache = absolute_path(os.environ.get("LLAMA_CACHE") or usual)
    if cache.resolve() != absolute_path(constants.HF_HUB_CACHE).resolve():
        yield from (_by_path(files) for _, _, files in _repositories(cache))
    # Older releases put OWNER_REPO_FILE straight into the folder, so a projector's name starts as its model's does.
    names = sorted(file.name for file in cache.glob("*.gguf"))
    for name in complete_models(names):
        of_its_repo = [each for each in names if (repo := each.partition("mmproj")[0]) and name.startswith(repo)]
        projector = choose_projector(of_its_repo, name)
        yield _by_path(ModelFiles(cache / name, cache / projector if projector else None))


def _scan_ollama() -> _Scan:
    for problem in ollama.store_problems():
        _log.warning("%s", problem)
    for name, manifest in sorted(ollama.manifests().items()):
        with suppress(LlamaKVError):  # Ollama also names models that run in its cloud, or on other engines.
            yield ["-m", name], ollama.read_model(name, manifest)


def _scan_lm_studio() -> _Scan:
    for repository in subfolders(_lm_studio_folder(), depth=2):
        yield from map(_by_path, models_in(repository).values())


def _lm_studio_folder() -> Path:
    """Return the download folder that LM Studio's settings name, or else its default one."""
    home = absolute_path("~/.cache/lm-studio")
    if not home.is_dir():
        home = absolute_path("~/.lmstudio")
    with suppress(OSError, ValueError):
        home = Path(absolute_path("~/.lmstudio-home-pointer").read_text("utf-8").strip() or home)
    for folder in (home, platformdirs.user_config_path("LM Studio", appauthor=False, roaming=True)):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if chosen := json.loads((folder / "settings.json").read_bytes())["downloadsFolder"]:
                return absolute_path(chosen)
    return home / "models"


def _by_path(files: ModelFiles) -> tuple[list[str], ModelFiles]:
    """Pair a model's files with the flags that choose them by their paths."""
    projector_flags = ["--mmproj", str(files.projector)] if files.projector else []
    return ["-m", str(files.weights), *projector_flags], files


def _repositories(cache: Path) -> Iterator[tuple[str, str, ModelFiles]]:
    """Yield the repository, the name and the files of each model in a cache with Hugging Face's layout."""
    for folder in sorted(cache.glob("models--*--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/")
        for name, files in downloaded_models(repo, cache).items():
            yield repo, name, files
