"""Other servers' names for the fields of a request."""

from collections.abc import Mapping
from typing import Any

from llamakv.errors import LlamaKVError

SYNONYMS = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"), "max_tokens"),
    **dict.fromkeys(("rep_pen", "repetition_penalty"), "repeat_penalty"),
    **dict.fromkeys(("penalty_last_n", "repetition_context_size"), "repeat_last_n"),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range"), "repeat_last_n"),
    **dict.fromkeys(("stop_sequence", "stop_sequences", "stopping_strings"), "stop"),
    **dict.fromkeys(("n_cmpl", "num_return_sequences"), "n"),
    **dict.fromkeys(("random_seed", "sampler_seed"), "seed"),
    **dict.fromkeys(("typ_p", "typical"), "typical_p"),
    "ban_eos_token": "ignore_eos",
    "min_new_tokens": "min_tokens",
    "mirostat": "mirostat_mode",
    "temp": "temperature",
}


def with_our_names(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with each of the `SYNONYMS` under our own name."""
    renamed = {name: value for name, value in fields.items() if name not in SYNONYMS}
    for other, ours in SYNONYMS.items():
        value, known = fields.get(other), renamed.get(ours)
        if value is None or value == known:
            continue
        if known is None or _asks_for_nothing(ours, known):
            renamed[ours] = value
        elif ours == "stop":
            renamed[ours] = _as_list(known) + _as_list(value)
        elif not _asks_for_nothing(ours, value):
            raise LlamaKVError(f"`{other}` means `{ours}`, and the request has two values for that; give one")
    return renamed


def _asks_for_nothing(name: str, value: object) -> bool:
    """Return whether a value only stands for "not set".

    Clients send -1 for a limit or a seed that the user has not set.
    """
    return name in ("max_tokens", "seed") and value == -1


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def with_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields, and each of the defaults that they do not give under any of its names."""
    given = {SYNONYMS.get(name, name) for name in fields}
    return {name: value for name, value in defaults.items() if SYNONYMS.get(name, name) not in given} | dict(fields)
