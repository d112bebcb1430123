"""What the word after `-m`, or in `LLAMAKV_MODEL`, stands for."""

import os
from dataclasses import replace
from pathlib import Path

from llamakv.errors import LlamaKVError
from llamakv.hub import ollama
from llamakv.hub.local import find_model, model_file
from llamakv.settings import ModelSettings

_DEFAULT_VARIABLE = "LLAMAKV_MODEL"
_REPO_PREFIX = "hf:"


def with_default(model: ModelSettings) -> ModelSettings:
    chosen = os.environ.get(_DEFAULT_VARIABLE)
    if model.is_chosen or not chosen:
        return model
    if chosen.startswith(_REPO_PREFIX):
        return replace(model, hf_repo=chosen.removeprefix(_REPO_PREFIX))
    return replace(model, path=Path(chosen))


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
