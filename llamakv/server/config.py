"""What to serve and where, from llama-cpp-python's config file or from flags."""

import json
import logging
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped,unused-ignore]
from llama_cpp.server import settings as stock
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource

from llamakv.documents.text import read_text
from llamakv.errors import LlamaKVError
from llamakv.hub import check_gguf, locate
from llamakv.hub.local import ModelFiles
from llamakv.loader import llama_arguments
from llamakv.settings import MOST_CONTEXT_TOKENS, ModelSettings, Pooling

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


class ServedModel(_WithoutEnvironment, stock.ModelSettings):
    n_ctx: int = Field(default=stock.ModelSettings.model_fields["n_ctx"].default, ge=0, le=MOST_CONTEXT_TOKENS)
    logits_all: bool = False
    use_mlock: bool = False
    verbose: bool = False
    pooling: Pooling | None = None
    _given_path: str | None = None
    _files: ModelFiles | None = None

    def answers_to(self, name: str | None) -> bool:
        return name is not None and name in (self.model_alias, self._given_path)

    @property
    def name(self) -> str:
        """Never a path, which would tell clients about the machine."""
        return self.model_alias or Path(self.model).stem


class Config(_WithoutEnvironment, stock.ServerSettings):
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    interrupt_requests: bool = False
    models: list[ServedModel] = Field(default_factory=list)


def model_from_flags(
    model: ModelSettings, *, embeds: bool, pooling: Pooling | None, has_token_cap: bool
) -> ServedModel:
    """The adapters are only checked: the stock settings hold one, without a scale."""
    for adapter in model.adapters:
        check_gguf(Path(adapter), "adapter")
    given_projector = model.projector and check_gguf(model.projector, "projector")
    files = locate(model)
    if has_token_cap:  # The flag -n wins over the Modelfile's limit.
        sampling = {name: value for name, value in files.modelfile.sampling.items() if name != "max_tokens"}
        files = replace(files, modelfile=replace(files.modelfile, sampling=sampling))
    projector = str(given_projector or files.projector or "") or None
    arguments = llama_arguments(model, files)
    arguments["model"] = arguments.pop("model_path")
    arguments["n_gpu_layers"] = max(arguments["n_gpu_layers"], -1)
    chat_format = "mtmd" if projector else None
    arguments |= {"embedding": embeds, "pooling": pooling}
    alias = files.name or files.weights.stem
    served = ServedModel(**arguments, model_alias=alias, clip_model_path=projector, chat_format=chat_format)
    served._files = files
    return served


def read_config(path: Path) -> Config:
    """Every model is checked now, so that a bad one does not wait for its first request to fail."""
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
    for model in config.models:
        _name(model, config.models)
        _check_files(model)
        _adjust(model)
    return config


def _name(model: ServedModel, models: list[ServedModel]) -> None:
    """A model with no alias goes by its file's name, and still answers to the path as the config file gives it."""
    if not model.model_alias:
        taken = {other.model_alias for other in models}
        names = (model.name + f"-{number}" * (number > 1) for number in count(1))
        model.model_alias, model._given_path = next(name for name in names if name not in taken), model.model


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


def _check_files(model: ServedModel) -> None:
    if model.lora_path:
        model.lora_path = str(check_gguf(Path(model.lora_path), "adapter"))
    if model.hf_model_repo_id is None:
        model.model = str(check_gguf(Path(model.model)))
        if model.clip_model_path:
            model.clip_model_path = str(check_gguf(Path(model.clip_model_path), "projector"))


def _adjust(model: ServedModel) -> None:
    if model.cache:
        model.cache = False
        _log.warning("%s: `cache` is ignored; --ram and --disk size the cache", model.model_alias)
    if model.clip_model_path:
        # Without a format, the stock loader drops the projector and the model answers without seeing the image.
        model.chat_format = model.chat_format or "mtmd"
    if model.draft_model is not None:
        _log.warning("%s: `draft_model` is ignored; the answers are the same without it", model.model_alias)
