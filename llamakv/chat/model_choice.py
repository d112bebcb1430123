"""Which model a conversation runs on: the flags that were given, then what it remembers."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.hub.local import find_model
from llamakv.settings import ModelSettings


def choose_model(remembered: ModelSettings, flags: ModelSettings, given: Collection[str]) -> ModelSettings:
    """`given` names the fields of `flags` and of its template that the user set.

    Paths come back absolute, to hold in any directory.
    """
    flags = replace(
        flags,
        path=flags.path and find_model(flags.path),
        projector=flags.projector and _absolute(flags.projector),
        adapters={str(_absolute(Path(path))): scale for path, scale in flags.adapters.items()},
    )
    if (flags.path or flags.hf_repo) and (flags.path, flags.hf_repo) != (remembered.path, remembered.hf_repo):
        # One model's adapters, projector and context size mean nothing to another.
        return flags
    template = replace(remembered.template, **_given_in(flags.template, given))
    chosen = replace(remembered, template=template, **_given_in(flags, given))
    _check_remembered_files(chosen, given)
    return chosen


def _given_in(settings: object, given: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(settings).items() if name in given}


def model_name(model: ModelSettings) -> str:
    return model.path.name if model.path else model.hf_repo or "default"


def _check_remembered_files(model: ModelSettings, given: Collection[str]) -> None:
    files = [("path", "-m", model.path), ("projector", "--mmproj", model.projector)]
    files += [("adapters", "--lora", Path(path)) for path in model.adapters]
    for name, flag, path in files:
        if path and name not in given and not path.exists():
            raise LlamaKVError(f"this conversation used {path}, which is gone; give {flag} FILE")


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()
