"""The chat's flags that can change as it runs, on the command line and after `/set` and `/model`."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from llamakv.cli.options import model_options
from llamakv.cli.sampling import sampling_options
from llamakv.errors import LlamaKVError
from llamakv.settings import ModelSettings

SamplingFields = dict[str, Any]

schema_option = click.option("--schema", metavar="FILE|JSON", help="JSON schema that replies must follow.")
_DOCUMENTS = {"response_format": "schema", "grammar": "grammar"}
_FIELD_OF_FLAG = {"flash_attn": "flash_attention", "lora": "adapters", "lora_scaled": "adapters"}


def given_fields() -> set[str]:
    context = click.get_current_context()
    given = (flag for flag in context.params if context.get_parameter_source(flag) is ParameterSource.COMMANDLINE)
    return {_FIELD_OF_FLAG.get(flag, flag) for flag in given}


def chat_sampling(sampling: SamplingFields, schema: str | None) -> SamplingFields:
    # As in llama.cpp, a negative -n is no limit and a negative seed is a random one.
    sampling = {name: value for name, value in sampling.items() if not (isinstance(value, int) and value < 0)}
    if schema is not None:
        from llamakv.jobs.attachments import read_schema

        given = schema if not schema or schema.lstrip().startswith("{") else Path(schema)
        sampling["response_format"] = {"type": "json_object", "schema": read_schema(given)}
    return _checked(sampling)


def _checked(sampling: SamplingFields) -> SamplingFields:
    if sampling.keys() >= _DOCUMENTS.keys():
        raise LlamaKVError("--schema and --grammar-file cannot both shape the answer; give one")
    return sampling


@click.command(add_help_option=False)
@sampling_options
@schema_option
def _flags(sampling: SamplingFields, schema: str | None) -> SamplingFields:
    return chat_sampling(sampling, schema)


@click.command(add_help_option=False)
@model_options
def _model_flags(model: ModelSettings) -> tuple[ModelSettings, set[str]]:
    return model, given_fields()


def _parsed(command: click.Command, arguments: list[str]) -> Any:
    with command.make_context(None, arguments) as context:
        return command.invoke(context)


class ChatFlags:
    """The same flags as on the command line, checked by the same code."""

    def __init__(self) -> None:
        self._options = {option.opts[-1].lstrip("-"): option for option in _flags.params}
        self.names = list(self._options)

    def changed(self, sampling: SamplingFields, name: str, value: str) -> SamplingFields:
        option = self._option(name)
        if not value:
            raise LlamaKVError(f'/set {name} needs a value; give one, or "" for the default')
        others = {field: each for field, each in sampling.items() if field != _field_of(option)}
        if value in ('""', "''"):
            return others
        values = _values(option, value)
        if _field_of(option) in _DOCUMENTS:
            values = list(map(os.path.expanduser, values))
        arguments = [f"{option.opts[-1]}={each}" for each in values]
        try:
            return _checked(others | _parsed(_flags, arguments))
        except click.UsageError as error:
            raise LlamaKVError(f"/set {name}: {error.message}") from None

    def model(self, flags: str) -> tuple[ModelSettings, set[str]]:
        try:
            model, given = _parsed(_model_flags, list(map(os.path.expanduser, _words(flags))))
        except click.UsageError as error:
            raise LlamaKVError(f"/model: {error.format_message()}") from None
        return model, given

    def describe(self, sampling: SamplingFields) -> str:
        lines = []
        for name, option in self._options.items():
            field = _field_of(option)
            shown = json.dumps(sampling[field], ensure_ascii=False) if field in sampling else "default"
            lines.append(f"{name:<16}{'given' if field in sampling and field in _DOCUMENTS else shown}")
        return "\n".join(lines)

    def _option(self, name: str) -> click.Parameter:
        wanted = name.lower().lstrip("-").replace("_", "-")
        for option in self._options.values():
            if wanted in (each.lstrip("-").replace("_", "-") for each in (*option.opts, option.name or "")):
                return option
        raise LlamaKVError(f"{name} is no setting; choose from {', '.join(self.names)}, or see /system and /model")


def _field_of(option: click.Parameter) -> str:
    return "response_format" if option.name == "schema" else option.name or ""


def _values(option: click.Parameter, text: str) -> list[str]:
    return _words(text) if option.multiple else [text[1:-1] if text[0] == text[-1] in "'\"" else text]


def _words(text: str) -> list[str]:
    """Quotes group words as in a shell. Backslashes stay, for `\\n` and for Windows."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    try:
        return list(words)
    except ValueError:
        raise LlamaKVError(f"{text} has a quote that is not closed; close it") from None
