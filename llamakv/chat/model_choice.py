"""Which model a conversation runs on: the flags that were given, then what it remembers."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.hub.resolve import chosen_file, interpreted
from llamakv.settings import ModelSettings

_NAMING_FIELDS = ("path", "hf_repo", "hf_file", "ollama_name")


def choose_model(
    remembered: ModelSettings, flags: ModelSettings, given: Collection[str], *, is_new: bool = True
) -> ModelSettings:
    """`given` names the fields of `flags` and of its template that the user set.

    A model that `flags` has only by default counts for a new conversation alone. Paths come back absolute, to hold in
    any directory.
    """
    if not is_new and not set(given).intersection(_NAMING_FIELDS):
        flags = replace(flags, path=None, hf_repo=None, ollama_name=None)
    flags = interpreted(flags)
    flags = replace(
        flags,
        path=flags.path and chosen_file(flags.path),
        projector=flags.projector and _absolute(flags.projector),
        adapters={str(_absolute(Path(path))): scale for path, scale in flags.adapters.items()},
    )
    if flags.is_chosen and _given_in(flags, _NAMING_FIELDS) != _given_in(remembered, _NAMING_FIELDS):
        # One model's adapters, projector and context size mean nothing to another.
        return flags
    template = replace(remembered.template, **_given_in(flags.template, given))
    chosen = replace(remembered, template=template, **_given_in(flags, given))
    _check_remembered_files(chosen, given)
    return chosen


def _given_in(settings: object, given: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(settings).items() if name in given}


def _check_remembered_files(model: ModelSettings, given: Collection[str]) -> None:
    files = [("path", "-m", model.path), ("projector", "--mmproj", model.projector)]
    files += [("adapters", "--lora", Path(path)) for path in model.adapters]
    for name, flag, path in files:
        if path and name not in given and not path.exists():
            raise LlamaKVError(f"this conversation used {path}, which is gone; give {flag} FILE")


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()
