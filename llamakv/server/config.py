"""What to serve and where, from llama-cpp-python's config file or from flags."""

import json
import logging
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped,unused-ignore]
from llama_cpp.server import settings as stock
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource

from llamakv.documents.text import read_text
from llamakv.errors import LlamaKVError
from llamakv.hub import check_gguf
from llamakv.hub.local import ModelFiles
from llamakv.loader import find_files
from llamakv.settings import MOST_CONTEXT_TOKENS, ModelSettings, Pooling

# The server has a cache and drafts of its own, and `logprobs` always work.
_IGNORED_KEYS = ("cache", "cache_type", "cache_size", "draft_model", "logits_all")
_log = logging.getLogger("llamakv")


class _WithoutEnvironment(BaseSettings):
    """The stock classes read variables as common as HOST, MODEL and CACHE, and a shell may set HOST by itself."""

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)


class ConfigEntry(_WithoutEnvironment, stock.ModelSettings):
    """One model of a config file, with our defaults where they differ from the stock server's."""

    n_ctx: int = Field(default=stock.ModelSettings.model_fields["n_ctx"].default, ge=0, le=MOST_CONTEXT_TOKENS)
    logits_all: bool = False
    use_mlock: bool = False
    verbose: bool = False
    pooling: Pooling | None = None


class Config(_WithoutEnvironment, stock.ServerSettings):
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    interrupt_requests: bool = False
    models: list[ConfigEntry] = Field(default_factory=list)


@dataclass
class ServedModel:
    """A model that clients can ask for, and all that `load_model` needs to load it."""

    name: str
    """What clients call it. This is never a path, which would tell them about the machine."""
    settings: ModelSettings
    files: ModelFiles
    takes_images: bool
    embeds: bool
    pooling: Pooling | None
    config_entry: ConfigEntry | None = None
    other_name: str | None = None
    """A model with no alias also answers to its path, as the config file gives that."""


def model_from_flags(
    settings: ModelSettings, *, embeds: bool, pooling: Pooling | None, has_token_cap: bool
) -> ServedModel:
    """Return the model that the flags name, downloaded or converted if need be."""
    files = find_files(settings)
    if has_token_cap:  # The flag -n wins over the Modelfile's limit.
        sampling = {name: value for name, value in files.modelfile.sampling.items() if name != "max_tokens"}
        files = replace(files, modelfile=replace(files.modelfile, sampling=sampling))
    return ServedModel(files.name or files.weights.stem, settings, files, bool(files.projector), embeds, pooling)


def models_from_config(config: Config, settings: ModelSettings) -> list[ServedModel]:
    """Return a config file's models. `settings` has the flags that apply to all of them.

    Their files are checked now, so that a bad one does not wait for its first request to fail.
    """
    taken = {entry.model_alias for entry in config.models}
    models = []
    for entry in config.models:
        name = entry.model_alias or _free_name(Path(entry.model).stem, taken)
        taken.add(name)
        other_name = None if entry.model_alias else entry.model
        _check_files(entry)
        if ignored := [key for key in _IGNORED_KEYS if key in entry.model_fields_set and getattr(entry, key)]:
            _log.warning("%s: ignoring `%s`, which llamakv does not need", name, "`, `".join(ignored))
        entry.cache = False
        if entry.clip_model_path:
            # Without a format, the stock loader drops the projector and the model answers without seeing the image.
            entry.chat_format = entry.chat_format or "mtmd"
        variables = {**settings.template.variables, **(entry.chat_template_kwargs or {})}
        own = replace(settings, template=replace(settings.template, variables=variables))
        files, takes_images = ModelFiles(Path(entry.model)), bool(entry.clip_model_path)
        models.append(ServedModel(name, own, files, takes_images, entry.embedding, entry.pooling, entry, other_name))
    return models


def read_config(path: Path) -> Config:
    document = _parse(path)
    models = document.get("models") if isinstance(document, dict) else None
    if not models or not isinstance(models, list) or not all(isinstance(model, dict) for model in models):
        raise LlamaKVError(f'{path} lists no models; it should look like {{"models": [{{"model": "model.gguf"}}]}}')
    try:
        config = Config.model_validate(document)
    except ValidationError as error:
        raise LlamaKVError(f"{path}: {_first_problem(error)}; correct that setting") from error
    except TypeError as error:
        raise LlamaKVError(f"{path} has a key that names no setting; remove it") from error
    aliases = [model.model_alias or model.model for model in config.models]
    for alias in aliases:
        if aliases.count(alias) > 1:
            raise LlamaKVError(f"{path} has two models named {alias}; give each its own model_alias")
    return config


def _free_name(stem: str, taken: set[str | None]) -> str:
    numbered = (f"{stem}-{number}" for number in count(2))
    return next(name for name in chain([stem], numbered) if name not in taken)


def _first_problem(error: ValidationError) -> str:
    """Without the value, which may be a secret."""
    problem = error.errors()[0]
    reason = "no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{'.'.join(map(str, problem['loc']))}: {reason.removeprefix('Value error, ')}"


def _parse(path: Path) -> Any:
    text = read_text(path)
    try:
        return yaml.safe_load(text) if path.suffix.lower() in (".yaml", ".yml") else json.loads(text)
    except json.JSONDecodeError as error:
        raise LlamaKVError(f"{path} is not valid JSON ({error.msg}); correct line {error.lineno}") from error
    except yaml.YAMLError as error:
        # The parser's own message quotes the line, which may hold the API key.
        mark = getattr(error, "problem_mark", None)
        raise LlamaKVError(f"{path} is not valid YAML; correct {f'line {mark.line + 1}' if mark else 'it'}") from error


def _check_files(model: ConfigEntry) -> None:
    if model.lora_path:
        model.lora_path = str(check_gguf(Path(model.lora_path), "adapter"))
    if model.hf_model_repo_id is None:
        model.model = str(check_gguf(Path(model.model)))
        if model.clip_model_path:
            model.clip_model_path = str(check_gguf(Path(model.clip_model_path), "projector"))
