"""Turns the model flags into files, which are downloaded or converted if need be.

`-m` names a GGUF file or a model of Ollama's, and `-hf` a repository. With neither, the model is `$LLAMAKV_MODEL`, or
else `DEFAULT_REPO`, which is downloaded as safetensors and converted once.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

from llamakv.errors import LlamaKVError
from llamakv.hub import ollama
from llamakv.hub.local import ModelFiles, check_gguf, check_repo, model_file, models_dir
from llamakv.settings import ModelSettings

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DEFAULT_VARIABLE = "LLAMAKV_MODEL"
_REPO_PREFIX = "hf:"


def resolve_model(path: Path | None, hf_repo: str | None, hf_file: str | None = None) -> Path:
    """Return the GGUF file to load (a split model's first shard), downloaded or converted first if need be.

    The arguments are the values of `-m`, `-hf` and `-hff`. With none of them, the result is the default model.
    """
    return locate(ModelSettings(path, hf_repo, hf_file=hf_file, finds_projector=False)).weights


def locate(model: ModelSettings) -> ModelFiles:
    """Return the files of the model that the settings name, downloaded or converted first if need be.

    The projector and adapters are those that come with the model, and not those of `--mmproj` and `--lora`.
    """
    if model.path is not None and model.hf_repo is not None:
        raise LlamaKVError("-m and -hf both name a model; give one of them")
    model = with_ollama_name(model)
    wants_projector = model.finds_projector and model.projector is None
    if model.path is not None:
        return ModelFiles(find_model_file(model.path))
    if model.ollama_name is not None:
        files = ollama.read_model(model.ollama_name)
    elif model.hf_repo is not None:
        from llamakv.hub.huggingface import download_gguf

        files = download_gguf(model.hf_repo, model.hf_file, with_projector=wants_projector)
    else:
        return ModelFiles(converted_model(DEFAULT_REPO))
    return replace(files, weights=check_gguf(files.weights), projector=files.projector if wants_projector else None)


def with_default_model(model: ModelSettings) -> ModelSettings:
    """Return the settings with the model of `$LLAMAKV_MODEL`, if they name none themselves."""
    name = os.environ.get(_DEFAULT_VARIABLE)
    return with_model_named(model, name) if name and not model.is_chosen else model


def with_model_named(model: ModelSettings, name: str) -> ModelSettings:
    """Return the settings with the model that `name` stands for: `hf:REPO[:QUANT]`, or else what `-m` takes."""
    if name.startswith(_REPO_PREFIX):
        return replace(model, hf_repo=name.removeprefix(_REPO_PREFIX))
    return replace(model, path=Path(name))


def with_ollama_name(model: ModelSettings) -> ModelSettings:
    """Return the settings with `ollama_name` in place of `path`, if that is no file and Ollama has such a model."""
    if model.path and not os.path.isfile(model_file(model.path)) and (name := ollama.known_name(model.path.as_posix())):
        return replace(model, path=None, ollama_name=name)
    return model


def find_model_file(path: Path) -> Path:
    """Return the checked GGUF file that `-m` names. If there is none, raise with a guess at what was meant.

    The default model's file name always works, since that model is downloaded if need be.
    """
    file = model_file(path)
    if os.path.lexists(file):
        return check_gguf(file)
    if path == Path(converted_name(DEFAULT_REPO)):
        return converted_model(DEFAULT_REPO)
    is_default = path == Path(os.environ.get(_DEFAULT_VARIABLE, ""))
    shown = f"{path} (from {_DEFAULT_VARIABLE})" if is_default else path
    if tags := ollama.other_tags(path.as_posix()):
        raise LlamaKVError(f"Ollama has no {shown}; choose one of {', '.join(tags)}")
    fix = "give a .gguf file, or one that `llamakv models` lists"
    if path.suffix == ".gguf" or file.is_absolute():
        raise LlamaKVError(f"model {shown} does not exist; {fix}")
    if len(path.parts) == 2 and not os.path.isdir(path.parent):
        repo = path.as_posix().removeprefix(_REPO_PREFIX)
        fix += f"; a Hugging Face repository is {_REPO_PREFIX if is_default else '-hf '}{repo}"
    problem = ", and ".join(["is no file or Ollama model", *ollama.store_problems()])
    raise LlamaKVError(f"model {shown} {problem}; {fix}")


def converted_name(repo: str) -> str:
    return f"{check_repo(repo).replace('/', '_')}-Q8_0.gguf"


def converted_model(repo: str) -> Path:
    """Return the path of `repo` as a Q8_0 GGUF file in the models folder. Only the first call needs the network."""
    target = models_dir() / converted_name(repo)
    if not os.path.exists(target):
        try:
            _convert_once(repo, target)
        except OSError as error:
            raise LlamaKVError(
                f"cannot write {target}: {error.strerror or error}; set LLAMAKV_MODELS_DIR to another folder"
            ) from error
    return check_gguf(target)


def _convert_once(repo: str, target: Path) -> None:
    """Convert `repo` under a file lock, unless another process has done so while this one waited."""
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
            from llamakv.hub.convert import download_and_convert

            download_and_convert(repo, target)
    finally:
        lock.release()


def model_named(name: str) -> ModelSettings | None:
    """Return the settings that choose the default model or one on this machine, if that has this name."""
    from llamakv.hub.inventory import models_on_this_machine  # This is slow to import.

    for found in models_on_this_machine():
        if name == found.files.weights.name:
            return ModelSettings(found.files.weights)
        if name == found.files.name:
            return ModelSettings(ollama_name=name)
    return ModelSettings() if name == converted_name(DEFAULT_REPO) else None
