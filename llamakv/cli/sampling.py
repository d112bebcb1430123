"""llama.cpp's sampling flags."""

import functools
import math
from pathlib import Path
from typing import Any

import click

from llamakv.cli.options import FILE, Callback, with_options
from llamakv.errors import LlamaKVError
from llamakv.text import read_text

_FIELDS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed", "stop", "grammar")


def _finite(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise LlamaKVError(f"{parameter.opts[0]} {value} is no finite number; give one such as 0.7")
    return value


def _token_limit(context: click.Context, parameter: click.Parameter, value: int | None) -> int | None:
    if value == 0:
        raise LlamaKVError("-n 0 leaves no room for an answer; give a number of tokens, or -1 for no limit")
    return value


def _stop_strings(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    """A line break is hard to type in a shell, so llama.cpp takes it spelled out."""
    return [value.replace("\\n", "\n").replace("\\t", "\t") for value in values] or None


def _grammar(context: click.Context, parameter: click.Parameter, path: Path | None) -> str | None:
    text = read_text(path) if path else None
    if text is not None and not text.strip():
        raise LlamaKVError(f"{path} is empty; write a GBNF grammar in it, or leave out --grammar-file")
    return text


def sampling_options(callback: Callback) -> Callback:
    """Add the flags, and pass those given on as `sampling`, a dict of a request's fields."""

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
            help="Most tokens in a reply.",
        ),
        number("--temp", "temperature", type=click.FloatRange(0), help="Sampling temperature."),
        click.option(
            "--top-k",
            type=click.IntRange(0, 2**31 - 1),
            metavar="N",
            help="Sample from the N likeliest tokens; 0 is all.",
        ),
        number("--top-p", type=share, help="Sample from the likeliest tokens that add up to N."),
        number("--min-p", type=share, help="Drop tokens less likely than N times the likeliest."),
        number("--repeat-penalty", type=click.FloatRange(0, min_open=True), help="Above 1, tokens repeat less."),
        click.option("--seed", type=int, metavar="N", help="Sampling seed."),
        click.option(
            "--stop",
            multiple=True,
            callback=_stop_strings,
            metavar="TEXT",
            help=r"End a reply here; \n is a line break. May be repeated.",
        ),
        click.option(
            "--grammar-file",
            "grammar",
            type=FILE,
            callback=_grammar,
            metavar="FILE",
            help="GBNF that replies must follow.",
        ),
    )
