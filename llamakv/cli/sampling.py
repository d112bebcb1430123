"""llama.cpp's sampling flags, as the fields of a request.

`sampling_options` adds them to a command. `ChatFlags` reads them again after `/set` in a running chat, and the model
flags after `/model`, by running hidden click commands that have the same options.
"""

import functools
import json
import math
import os
import shlex
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from llamakv.cli.options import FILE, Callback, model_options, read_required_text, with_options
from llamakv.errors import LlamaKVError
from llamakv.settings import ModelSettings

_FIELDS = (
    *("max_tokens", "reasoning_budget", "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed", "stop"),
    "grammar",
)
# The flags of these fields may name a file, and their values are too long to show.
_CONSTRAINT_FIELDS = ("response_format", "grammar")
_FIELD_OF_FLAG = {"flash_attn": "flash_attention", "lora": "adapters", "lora_scaled": "adapters"}

SamplingFields = dict[str, Any]

schema_option = click.option("--schema", metavar="FILE|JSON", help="Make each reply follow this JSON schema.")


def sampling_options(callback: Callback) -> Callback:
    """Add the sampling flags, and pass on those that were given as `sampling`, a dict of a request's fields."""

    @functools.wraps(callback)
    def gather(**flags: Any) -> Any:
        chosen = {name: flags.pop(name) for name in _FIELDS}
        return callback(sampling={name: value for name, value in chosen.items() if value is not None}, **flags)

    number = functools.partial(click.option, callback=_finite, metavar="N")
    share = click.FloatRange(0, 1)
    return with_options(
        gather,
        click.option(
            "-n",
            "--n-predict",
            "max_tokens",
            type=int,
            callback=_token_limit,
            metavar="N",
            help="Generate at most N tokens for a reply. -1 means no limit.",
        ),
        click.option(
            "--reasoning-budget",
            type=click.IntRange(-1, 2**31 - 1),
            metavar="N",
            help="Close the model's reasoning after N tokens, and let it answer [default: no limit].",
        ),
        number(
            "--temp",
            "temperature",
            type=click.FloatRange(0),
            help="Sample at this temperature. 0 always takes the likeliest token.",
        ),
        click.option(
            "--top-k",
            type=click.IntRange(0, 2**31 - 1),
            metavar="N",
            help="Sample from the N likeliest tokens. 0 means all of them.",
        ),
        number("--top-p", type=share, help="Sample from the likeliest tokens whose probabilities add up to N."),
        number("--min-p", type=share, help="Leave out tokens that are less than N times as likely as the likeliest."),
        number(
            "--repeat-penalty",
            type=click.FloatRange(0, min_open=True),
            help="Penalize recent tokens by this factor. 1 means no penalty.",
        ),
        click.option("--seed", type=int, metavar="N", help="Sample with this seed, so that a run can be repeated."),
        click.option(
            "--stop",
            multiple=True,
            callback=_stop_strings,
            metavar="TEXT",
            help=r"End a reply before this text, in which \n is a line break. May be repeated.",
        ),
        click.option(
            "--grammar-file",
            "grammar",
            type=FILE,
            callback=_grammar,
            metavar="FILE",
            help="Make each reply follow this GBNF grammar.",
        ),
    )


def _finite(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise LlamaKVError(f"{parameter.opts[0]} {value} is no finite number; give one such as 0.7")
    return value


def _token_limit(context: click.Context, parameter: click.Parameter, value: int | None) -> int | None:
    if value == 0:
        raise LlamaKVError("-n 0 leaves no room for an answer; give a number of tokens, or -1 for no limit")
    return value


def _stop_strings(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    """Turn `\\n` and `\\t` into their characters, as llama.cpp does, since those are hard to type in a shell."""
    return [value.replace("\\n", "\n").replace("\\t", "\t") for value in values] or None


def _grammar(context: click.Context, parameter: click.Parameter, path: Path | None) -> str | None:
    return read_required_text(path, "a GBNF grammar", "--grammar-file") if path else None


def chat_sampling(sampling: SamplingFields, schema: str | None) -> SamplingFields:
    """Return the request fields for a chat's sampling flags and its `--schema`, which is JSON or a file's name."""
    # As in llama.cpp, a negative -n is no limit and a negative seed is a random one.
    sampling = {name: value for name, value in sampling.items() if not (isinstance(value, int) and value < 0)}
    if schema is not None:
        from llamakv.jobs.spec import read_schema

        is_file = schema and not schema.lstrip().startswith("{")
        parsed = read_schema(Path(schema) if is_file else schema)
        sampling["response_format"] = {"type": "json_object", "schema": parsed}
        _check_one_constraint(sampling)
    return sampling


def _check_one_constraint(sampling: SamplingFields) -> None:
    from llamakv.protocols.bodies import check_one_constraint  # This loads llama.cpp.

    check_one_constraint({"--schema": "response_format" in sampling, "--grammar-file": "grammar" in sampling})


def given_fields() -> set[str]:
    """Return the names of the settings that the running command's line gives, as opposed to their defaults."""
    context = click.get_current_context()
    given = (flag for flag in context.params if context.get_parameter_source(flag) is ParameterSource.COMMANDLINE)
    return {_FIELD_OF_FLAG.get(flag, flag) for flag in given}


class ChatFlags:
    """The terminal's `FlagParser`, which checks `/set` and `/model` with the code of the command line's flags."""

    def __init__(self) -> None:
        self._options = {option.opts[-1].lstrip("-"): option for option in _set_command.params}
        self.names = list(self._options)

    def changed(self, sampling: SamplingFields, name: str, value: str) -> SamplingFields:
        """Return `sampling` with one setting changed. A `value` of `""`, with the quotes, restores its default."""
        option = self._option(name)
        if not value:
            raise LlamaKVError(f'/set {name} needs a value; give one, or "" for the default')
        others = {field: each for field, each in sampling.items() if field != _field_of(option)}
        if value in ('""', "''"):
            return others
        values = _values(option, value)
        if _field_of(option) in _CONSTRAINT_FIELDS:
            values = list(map(os.path.expanduser, values))
        arguments = [f"{option.opts[-1]}={each}" for each in values]
        try:
            changed: SamplingFields = others | _run(_set_command, arguments)
        except click.UsageError as error:
            raise LlamaKVError(f"/set {name}: {error.message}") from None
        _check_one_constraint(changed)
        return changed

    def model(self, flags: str) -> tuple[ModelSettings, set[str]]:
        """Parse model flags. Return their settings, and the names of the fields that they set."""
        try:
            model, given = _run(_model_command, list(map(os.path.expanduser, _words(flags))))
        except click.UsageError as error:
            raise LlamaKVError(f"/model: {error.format_message()}") from None
        return model, given

    def describe(self, sampling: SamplingFields) -> str:
        """Return a line for each setting, with its value."""
        shown = {field: json.dumps(value, ensure_ascii=False) for field, value in sampling.items()}
        shown |= {field: "given" for field in _CONSTRAINT_FIELDS if field in sampling}
        return "\n".join(f"{name:<16}{shown.get(_field_of(each), 'default')}" for name, each in self._options.items())

    def _option(self, name: str) -> click.Parameter:
        """Find a setting by any of its flags or by its request field, with dashes or underscores."""
        wanted = name.lower().lstrip("-").replace("_", "-")
        for option in self._options.values():
            if wanted in (each.lstrip("-").replace("_", "-") for each in (*option.opts, option.name or "")):
                return option
        raise LlamaKVError(f"{name} is no setting; choose from {', '.join(self.names)}, or see /system and /model")


@click.command(add_help_option=False)
@sampling_options
@schema_option
def _set_command(sampling: SamplingFields, schema: str | None) -> SamplingFields:
    return chat_sampling(sampling, schema)


@click.command(add_help_option=False)
@model_options
def _model_command(model: ModelSettings) -> tuple[ModelSettings, set[str]]:
    return model, given_fields()


def _run(command: click.Command, arguments: list[str]) -> Any:
    with command.make_context(None, arguments) as context:
        return command.invoke(context)


def _field_of(option: click.Parameter) -> str:
    """Return the request field that an option sets."""
    return "response_format" if option.name == "schema" else str(option.name)


def _values(option: click.Parameter, text: str) -> list[str]:
    """Return the values that `text` gives an option: its words if the option repeats, or else all of it, unquoted."""
    if option.multiple:
        return _words(text)
    return [text[1:-1] if text[0] == text[-1] in "'\"" else text]


def _words(text: str) -> list[str]:
    """Split text into words, which quotes group as in a shell. Backslashes stay, for `\\n` and for Windows."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    try:
        return list(words)
    except ValueError:
        raise LlamaKVError(f"{text} has a quote that is not closed; close it") from None
