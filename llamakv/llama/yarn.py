"""A model's own YaRN settings, which the defaults of `Llama` would override."""

import logging
from collections.abc import Callable
from functools import partial

from llama_cpp import Llama, llama_context_params

from llamakv.llama.family import architecture, model_setting

# `Llama` always passes these. They are also what llama.cpp uses for a model that has no settings of its own.
_LLAMA_DEFAULTS = {"yarn_attn_factor": 1.0, "yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0}
_FROM_THE_MODEL = -1.0


def yarn_arguments(model_architecture: str, header_value: Callable[[str], object]) -> dict[str, float]:
    """Return the arguments that make `Llama` use the model's own YaRN settings.

    A setting that equals `Llama`'s default is left out. These arguments are part of the cache's identity, so most
    models then share their entries with a `Llama` that was given none.
    """
    arguments = {}
    for name, default in _LLAMA_DEFAULTS.items():
        own = header_value(f"rope.scaling.{name}")
        if own is None and (model_architecture, name) == ("grok", "yarn_beta_fast"):
            own = 8.0  # llama.cpp has this value in its code.
        if own is not None and not _equals(own, default):
            arguments[name] = _FROM_THE_MODEL
    return arguments


def _equals(value: object, number: float) -> bool:
    """Return whether a value of the header is this number.

    A loaded model gives its header's values as text.
    """
    try:
        return float(str(value)) == number
    except ValueError:
        return False


def overridden_yarn(llm: Llama) -> dict[str, float]:
    """Return those of `yarn_arguments` for which `llm` has `Llama`'s default instead."""
    needed = yarn_arguments(architecture(llm), partial(model_setting, llm))
    return {name: value for name, value in needed.items() if getattr(llm.context_params, name) == _LLAMA_DEFAULTS[name]}


def restore_yarn(llm: Llama, params: llama_context_params) -> None:
    """Give `params`, which new contexts are made with, the model's YaRN settings where `llm` has only defaults.

    The `Llama`'s own context cannot be changed, and its user may hold a pointer to it, so they are told instead.
    """
    arguments = overridden_yarn(llm)
    for name, value in arguments.items():
        setattr(params, name, value)
    if arguments:
        fix = ", ".join(f"{name}={value:g}" for name, value in arguments.items())
        logging.getLogger("llamakv").warning(
            "this Llama's own calls override the model's YaRN settings, which an Engine or a batch follows; "
            "load it with %s, as llama.cpp's tools do",
            fix,
        )
