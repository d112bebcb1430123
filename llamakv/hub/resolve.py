"""What the word after `-m`, or in `LLAMAKV_MODEL`, stands for.

From the `-m` and `-hf` flags to files. Some models are downloaded as safetensors, and converted once.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

from llamakv.errors import LlamaKVError
from llamakv.files import TEMPORARY_SUFFIX
from llamakv.hub import ollama
from llamakv.hub.local import ModelFiles, check_gguf, check_repo, find_model, model_file, models_dir
from llamakv.settings import ModelSettings

_DEFAULT_VARIABLE = "LLAMAKV_MODEL"
_REPO_PREFIX = "hf:"


def with_default(model: ModelSettings) -> ModelSettings:
    """Return the settings with the model of `$LLAMAKV_MODEL`, if they name none themselves."""
    name = os.environ.get(_DEFAULT_VARIABLE)
    return with_model_named(model, name) if name and not model.is_chosen else model


def with_model_named(model: ModelSettings, name: str) -> ModelSettings:
    """Return the settings with the model that `name` stands for: `hf:REPO[:QUANT]`, or else what `-m` takes."""
    if name.startswith(_REPO_PREFIX):
        return replace(model, hf_repo=name.removeprefix(_REPO_PREFIX))
    return replace(model, path=Path(name))


def interpreted(model: ModelSettings) -> ModelSettings:
    """With an `ollama_name` in place of a `path` that is no file, if Ollama has a model of that name."""
    if model.path and not os.path.isfile(model_file(model.path)) and (name := ollama.known_name(model.path.as_posix())):
        return replace(model, path=None, ollama_name=name)
    return model


def chosen_file(path: Path) -> Path:
    """As `find_model`, for a word that may have been meant as a name."""
    is_default = path == Path(os.environ.get(_DEFAULT_VARIABLE, ""))
    origin = f" (from {_DEFAULT_VARIABLE})" * is_default
    if os.path.lexists(model_file(path)):
        return find_model(path)
    if tags := ollama.other_tags(path.as_posix()):
        raise LlamaKVError(f"Ollama has no {path}{origin}; choose one of {', '.join(tags)}")
    is_path = path.suffix == ".gguf" or model_file(path).is_absolute()
    problem = "does not exist" if is_path else ", and ".join(["is no file or Ollama model", *ollama.store_problems()])
    fix = "give a .gguf file, or one that `llamakv models` lists"
    if not is_path and len(path.parts) == 2 and not os.path.isdir(path.parent):
        repo = path.as_posix().removeprefix(_REPO_PREFIX)
        fix += f"; a Hugging Face repository is {_REPO_PREFIX if is_default else '-hf '}{repo}"
    raise LlamaKVError(f"model {path}{origin} {problem}; {fix}")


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
    from llamakv.hub.convert import ModelDescription, write_q8_0
    from llamakv.hub.huggingface import Repository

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
        from llamakv.hub.huggingface import download_gguf

        files = download_gguf(model.hf_repo, model.hf_file, with_projector=wants_projector)
    else:
        return ModelFiles(converted_model(DEFAULT_REPO))
    return replace(files, weights=check_gguf(files.weights), projector=files.projector if wants_projector else None)


def resolve_model(path: Path | None, hf_repo: str | None, hf_file: str | None = None) -> Path:
    """The GGUF file to load (a split model's first shard), downloaded or converted first if need be."""
    return locate(ModelSettings(path, hf_repo, hf_file=hf_file, finds_projector=False)).weights
