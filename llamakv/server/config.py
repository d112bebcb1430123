"""Works out what to serve and where, from the flags and from a config file of llama-cpp-python's own (stock) server.

`configure` returns the server's own settings. `catalog` then lists its models.
"""

import json
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped,unused-ignore]
from llama_cpp.server import settings as stock
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings

from llamakv.documents.text import read_text
from llamakv.errors import LlamaKVError
from llamakv.server.access import host_in
from llamakv.settings import MOST_CONTEXT_TOKENS, ModelSettings, Pooling


@dataclass(frozen=True)
class ServerFlags:
    """The flags that only `llamakv serve` has. A host or port of None leaves the choice to the config file."""

    config_file: Path | None
    host: str | None
    port: int | None
    api_keys: Sequence[str]
    metrics_key: str | None
    origins: Sequence[str]
    hosts: Sequence[str]
    parallel: int | None
    max_queue: int
    max_tokens: int | None
    """The cap on every reply's length, if there is one."""
    sampling: Mapping[str, Any]
    """The sampling fields of requests that do not give their own."""
    embeds: bool
    pooling: Pooling | None
    fetch_images: bool
    idle_work: bool
    serves_all: bool
    """Whether to offer every model on this machine."""
    idle_seconds: int | None
    """How long a model stays loaded without a request. None means for ever."""


class _WithoutEnvironment(BaseSettings):
    """A base for settings that ignore environment variables.

    The stock classes read variables as common as HOST, MODEL and CACHE, and a shell may set HOST by itself.
    """

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        return (sources["init_settings"],)


class ConfigEntry(_WithoutEnvironment, stock.ModelSettings):
    """One model of a config file, with our defaults where they differ from the stock server's."""

    n_ctx: int = Field(default=stock.ModelSettings.model_fields["n_ctx"].default, ge=0, le=MOST_CONTEXT_TOKENS)
    logits_all: bool = False
    use_mlock: bool = False
    verbose: bool = False
    pooling: Pooling | None = None


class ServerConfig(_WithoutEnvironment, stock.ServerSettings):
    """A whole config file. A server without one has these defaults, and no entry in `models`."""

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    interrupt_requests: bool = False
    models: list[ConfigEntry] = Field(default_factory=list)


def configure(flags: ServerFlags, model: ModelSettings) -> ServerConfig:
    """Return the config file's settings, with --host and --port applied. Raise if the flags do not go with the file."""
    config = ServerConfig()
    if flags.config_file:
        if flags.serves_all:
            raise LlamaKVError("--config and --all both choose the models; give one of them")
        if model != ModelSettings(full_window=model.full_window, template=model.template, exact=model.exact):
            raise LlamaKVError("--config and the model flags both describe models; move those settings into the file")
        config = read_config(flags.config_file)
        if flags.embeds:
            raise LlamaKVError("--config describes the models; set `embedding: true` and `pooling` in the file")
    for origin in flags.origins:
        if origin not in ("*", "null") and not ("://" in origin and host_in(origin)):
            raise LlamaKVError(f"--allow-origin {origin} is no origin; give one such as https://example.com, or *")
    if config.ssl_certfile or config.ssl_keyfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.ssl_certfile or "", config.ssl_keyfile)
        except OSError as error:
            fix = "give a PEM certificate and its key"
            raise LlamaKVError(f"cannot load ssl_certfile and ssl_keyfile ({error.strerror}); {fix}") from error
    given = {"host": flags.host, "port": flags.port}
    return config.model_copy(update={name: value for name, value in given.items() if value is not None})


def read_config(path: Path) -> ServerConfig:
    """Read and validate a JSON or YAML config file. No error quotes a value, which may be the API key."""
    document = _parse(path)
    models = document.get("models") if isinstance(document, dict) else None
    if not models or not isinstance(models, list) or not all(isinstance(model, dict) for model in models):
        raise LlamaKVError(f'{path} lists no models; it should look like {{"models": [{{"model": "model.gguf"}}]}}')
    try:
        config = ServerConfig.model_validate(document)
    except ValidationError as error:
        raise LlamaKVError(f"{path}: {_first_problem(error)}; correct that setting") from error
    except TypeError as error:
        raise LlamaKVError(f"{path} has a key that names no setting; remove it") from error
    aliases = [model.model_alias or model.model for model in config.models]
    for alias in aliases:
        if aliases.count(alias) > 1:
            raise LlamaKVError(f"{path} has two models named {alias}; give each its own model_alias")
    return config


def _parse(path: Path) -> Any:
    text = read_text(path)
    try:
        return yaml.safe_load(text) if path.suffix.lower() in (".yaml", ".yml") else json.loads(text)
    except json.JSONDecodeError as error:
        raise LlamaKVError(f"{path} is not valid JSON ({error.msg}); correct line {error.lineno}") from error
    except RecursionError:
        raise LlamaKVError(f"{path} is nested too deeply to be read; flatten it") from None
    except yaml.YAMLError as error:
        # The parser's own message quotes the line.
        mark = getattr(error, "problem_mark", None)
        raise LlamaKVError(f"{path} is not valid YAML; correct {f'line {mark.line + 1}' if mark else 'it'}") from error


def _first_problem(error: ValidationError) -> str:
    """Return the name of the first invalid setting, and what is wrong with it."""
    problem = error.errors()[0]
    reason = "no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{'.'.join(map(str, problem['loc']))}: {reason.removeprefix('Value error, ')}"
