"""From the `-m` and `-hf` flags to files. Some models are downloaded as safetensors, and converted once."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from llamakv.errors import LlamaKVError
from llamakv.files import TEMPORARY_SUFFIX
from llamakv.hub import ollama
from llamakv.hub.choice import chosen_file, interpreted
from llamakv.hub.local import ModelFiles, check_gguf, models_dir
from llamakv.hub.names import check_repo
from llamakv.settings import ModelSettings

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"


def converted_model(repo: str) -> Path:
    """`repo` as a Q8_0 GGUF file in the models folder. Only the first call needs the network."""
    target = models_dir() / f"{check_repo(repo).replace('/', '_')}-Q8_0.gguf"
    if not os.path.exists(target):
        try:
            _convert_once(repo, target)
        except OSError as error:
            raise LlamaKVError(
                f"cannot write {target}: {error.strerror or error}; set LLAMAKV_MODELS_DIR to another folder"
            ) from error
    return check_gguf(target)


def _convert_once(repo: str, target: Path) -> None:
    from filelock import FileLock, Timeout

    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process to finish preparing {repo}", file=sys.stderr)
        lock.acquire()
    try:
        if not target.exists():
            _download_and_convert(repo, target)
    finally:
        lock.release()


def _download_and_convert(repo: str, target: Path) -> None:
    from llamakv.hub.checkpoint import ModelDescription
    from llamakv.hub.convert import write_q8_0
    from llamakv.hub.repository import Repository

    repository = Repository.look_up(repo)
    checkpoint = ModelDescription.download(repository)
    print(f"Downloading {repo} and converting it to {target} (first use only)", file=sys.stderr)
    weights = [repository.download(name) for name in checkpoint.weight_files]
    # The lock allows a fixed name, so what a killed process left behind is overwritten rather than piled up.
    partial = target.with_name(f".{target.name}{TEMPORARY_SUFFIX}")
    try:
        write_q8_0(checkpoint, weights, partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def locate(model: ModelSettings) -> ModelFiles:
    """The files to load, downloaded or converted first if need be. They omit `--mmproj` and `--lora`."""
    if model.path is not None and model.hf_repo is not None:
        raise LlamaKVError("-m and -hf both name a model; give one of them")
    model = interpreted(model)
    wants_projector = model.finds_projector and model.projector is None
    if model.path is not None:
        return ModelFiles(chosen_file(model.path))
    if model.ollama_name is not None:
        files = ollama.read_model(model.ollama_name)
    elif model.hf_repo is not None:
        from llamakv.hub.repository import download_gguf

        files = download_gguf(model.hf_repo, model.hf_file, with_projector=wants_projector)
    else:
        return ModelFiles(converted_model(DEFAULT_REPO))
    return replace(files, weights=check_gguf(files.weights), projector=files.projector if wants_projector else None)


def resolve_model(path: Path | None, hf_repo: str | None, hf_file: str | None = None) -> Path:
    """The GGUF file to load (a split model's first shard), downloaded or converted first if need be."""
    return locate(ModelSettings(path, hf_repo, hf_file=hf_file, finds_projector=False)).weights
