"""From the `-m` and `-hf` flags to a file. Some models are downloaded as safetensors, and converted once."""

import os
import sys
from pathlib import Path

from llamakv.errors import LlamaKVError
from llamakv.files import TEMPORARY_SUFFIX
from llamakv.hub.local import check_gguf, find_model, models_dir
from llamakv.hub.names import check_repo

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


def resolve_model(path: Path | None, hf_repo: str | None) -> Path:
    """The GGUF file to load (a split model's first shard), downloaded or converted first if need be."""
    if path is not None and hf_repo is not None:
        raise LlamaKVError("-m and -hf both name a model; give one of them")
    if path is not None:
        return find_model(path)
    if hf_repo is None:
        return converted_model(DEFAULT_REPO)
    from llamakv.hub.repository import download_gguf

    return check_gguf(download_gguf(hf_repo))
