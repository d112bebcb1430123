"""An Ollama model's Modelfile, read from the layers that `ollama create` makes of its lines."""

import json
from collections.abc import Mapping
from typing import Any

from llamakv.settings import MOST_CONTEXT_TOKENS, Modelfile

LAYER_KINDS = ("system", "params", "messages", "template", "prompt")
# Each parameter that affects sampling, with its field in a request and its type.
_SAMPLING: dict[str, tuple[str, type]] = {
    "temperature": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "typical_p": ("typical_p", float),
    "repeat_penalty": ("repeat_penalty", float),
    "presence_penalty": ("presence_penalty", float),
    "frequency_penalty": ("frequency_penalty", float),
    "mirostat": ("mirostat_mode", int),
    "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
    "seed": ("seed", int),
    "num_predict": ("max_tokens", int),
}
_MOST_INT32 = 2**31 - 1
# Ollama's default template, which adds no format to a prompt.
_PLAIN_TEMPLATES = ("", "{{.Prompt}}")


def read_modelfile(layers: Mapping[str, bytes], config: Mapping[str, Any]) -> Modelfile:
    """Build a Modelfile from the content of its layers, by kind, and from the manifest's config.

    Raises ValueError, TypeError, LookupError or AttributeError if a layer is not as Ollama writes it.
    """
    parameters = json.loads(layers.get("params", b"{}")) or {}
    examples = json.loads(layers.get("messages", b"[]")) or []
    template = layers.get("template", layers.get("prompt", b"")).decode()
    context_tokens, gpu_layers, threads = (_whole(parameters, name) for name in ("num_ctx", "num_gpu", "num_thread"))
    return Modelfile(
        system=layers.get("system", b"").decode() or None,
        messages=tuple((_text(example["role"]), _text(example.get("content", ""))) for example in examples),
        sampling=_sampling(parameters),
        penalty_tokens=_whole(parameters, "repeat_last_n"),
        context_tokens=min(context_tokens, MOST_CONTEXT_TOKENS) if context_tokens and context_tokens > 0 else None,
        gpu_layers=gpu_layers if gpu_layers is not None and gpu_layers >= 0 else None,
        threads=threads if threads and threads > 0 else None,
        has_template=bool(config.get("renderer")) or "".join(template.split()) not in _PLAIN_TEMPLATES,
    )


def _sampling(parameters: Mapping[str, Any]) -> dict[str, Any]:
    sampling: dict[str, Any] = {}
    for name, (field, kind) in _SAMPLING.items():
        if parameters.get(name) is not None:
            sampling[field] = kind(_number(parameters[name]))
    # These values mean no limit, no penalty and a random seed, which are the defaults.
    for field in ("max_tokens", "repeat_penalty"):
        if sampling.get(field, 1) <= 0:
            del sampling[field]
    if sampling.get("seed", 0) < 0:
        del sampling["seed"]
    if stop := parameters.get("stop"):
        sampling["stop"] = [stop] if isinstance(stop, str) else [_text(each) for each in stop]
    if "top_k" in sampling:
        sampling["top_k"] = min(sampling["top_k"], _MOST_INT32)
    return sampling


def _whole(parameters: Mapping[str, Any], name: str) -> int | None:
    if parameters.get(name) is None:
        return None
    return int(min(_number(parameters[name]), _MOST_INT32))


def _number(value: object) -> float:
    if not isinstance(value, int | float) or not abs(value) < 2**63:
        raise ValueError(f"{value!r} is no finite number")
    return value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is no text")
    return value
