"""An Ollama model's Modelfile, read from the layers that `ollama create` makes of its lines.

Ollama's store, which is only ever read: a manifest for each name, and the blobs that manifests refer to.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.files import absolute_path
from llamakv.hub.local import ModelFiles, check_gguf, subfolders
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


SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
"""That of the Linux service, which runs as a user of its own."""
# Ollama looks in the newer folder first.
_MANIFEST_FOLDERS = ("manifests-v2", "manifests")
_USUAL_PREFIX = re.compile(r"^(registry\.ollama\.ai/|ollama\.com/)?(library/)?", re.IGNORECASE)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."


def stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [absolute_path(chosen)] if chosen else [absolute_path("~/.ollama/models"), SERVICE_STORE]


def store_problems() -> list[str]:
    """Why a store that may have models shows none."""
    problems = []
    for store in stores():
        try:
            os.listdir(store)
        except PermissionError:
            problems.append(f"you may not read Ollama's store {store}")
        except OSError:
            continue
    return problems


def manifests() -> dict[str, Path]:
    """By the name that `ollama list` shows."""
    found: dict[str, Path] = {}
    for folder in (store / name for store in stores() for name in _MANIFEST_FOLDERS):
        for model in subfolders(folder, depth=3):
            for manifest in sorted(model.glob("[!.]*")):
                found.setdefault(_shortest(f"{model.relative_to(folder).as_posix()}:{manifest.name}"), manifest)
    return found


def _shortest(name: str) -> str:
    name = _USUAL_PREFIX.sub("", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def known_name(name: str) -> str | None:
    """The store's own spelling of `name`. Ollama ignores case."""
    wanted = _shortest(name).lower()
    return next((known for known in manifests() if known.lower() == wanted), None)


def other_tags(name: str) -> list[str]:
    model = _shortest(name).lower().rpartition(":")[0]
    return [known for known in manifests() if known.lower().rpartition(":")[0] == model]


def read_model(name: str, manifest: Path | None = None) -> ModelFiles:
    """`name` is in the store's own spelling."""
    manifest = manifest or manifests().get(name)
    if manifest is None:
        raise LlamaKVError(f"{name} is not in Ollama's store; run `ollama pull {name}`, or give -m another model")
    blobs = manifest.parents[4] / "blobs"
    try:
        variant = _variant(json.loads(manifest.read_bytes()), blobs)
        layers = variant.get("layers") or []
        weights, projectors, adapters = (
            [_blob(blobs, layer) for layer in layers if layer["mediaType"] == _LAYER_TYPE + kind]
            for kind in ("model", "projector", "adapter")
        )
        modelfile = _modelfile(variant, blobs)
    except FileNotFoundError as error:
        raise LlamaKVError(f"a file of {name} is missing from {blobs}; run `ollama pull {name}`") from error
    except OSError as error:
        raise LlamaKVError(f"cannot read Ollama's manifest of {name}: {error.strerror}; check {manifest}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LlamaKVError(f"Ollama's manifest of {name} is damaged; run `ollama pull {name}`") from error
    if len(weights) != 1:
        problem = "is split into blobs, which llama.cpp cannot join" if weights else "has no GGUF file on this machine"
        raise LlamaKVError(f"Ollama's {name} {problem}; choose one that `llamakv models` lists, or use -hf")
    if not all(map(os.path.exists, [*weights, *projectors, *adapters])):
        raise LlamaKVError(f"a file of {name} is missing from {blobs}; run `ollama pull {name}`")
    return ModelFiles(check_gguf(weights[0]), next(iter(projectors), None), tuple(adapters), name, modelfile)


def _variant(manifest: Any, blobs: Path) -> Any:
    """Return the manifest that has the layers. One may list a variant for each runner, of which some were pulled."""
    for variant in sorted(manifest.get("manifests") or [], key=lambda each: each.get("runner") != "llamacpp"):
        if variant.get("format", "gguf") == "gguf":
            if variant.get("layers"):
                return variant
            if _blob(blobs, variant).exists():
                return _variant(json.loads(_blob(blobs, variant).read_bytes()), blobs)
    return manifest


def _modelfile(manifest: Any, blobs: Path) -> Modelfile:
    layers = {layer["mediaType"].removeprefix(_LAYER_TYPE): layer for layer in manifest.get("layers") or []}
    contents = {kind: _blob(blobs, layer).read_bytes() for kind, layer in layers.items() if kind in LAYER_KINDS}
    config = manifest.get("config") or {}
    return read_modelfile(contents, json.loads(_blob(blobs, config).read_bytes()) if config.get("digest") else {})


def _blob(blobs: Path, reference: Any) -> Path:
    found = _DIGEST.fullmatch(reference["digest"])
    if not found:
        raise ValueError("not a digest")
    return blobs / f"sha256-{found[1]}"
