"""Reads models from Ollama's store, which is never written.

The store has a JSON manifest for each name. A manifest lists layers, each of which is a blob that is named by its hash:
the GGUF weights, a projector, adapters, and the parts of the Modelfile.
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

SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
"""The store of Ollama's Linux service, which runs as a user of its own."""
OTHER_COPY_ADVICE = (
    "Ollama keeps some models in a form of its own, so get a GGUF of the same model from Hugging Face with -hf REPO"
)
"""What to do about a model of Ollama's that llama.cpp cannot load. Neither an upgrade nor another pull changes that."""
# Ollama looks in the newer folder first.
_MANIFEST_FOLDERS = ("manifests-v2", "manifests")
_USUAL_PREFIX = re.compile(r"^(registry\.ollama\.ai/|ollama\.com/)?(library/)?", re.IGNORECASE)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."
# The kinds of layer that `ollama create` makes of a Modelfile's lines.
_MODELFILE_LAYERS = ("system", "params", "messages", "template", "prompt")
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


def read_model(name: str, manifest: Path | None = None) -> ModelFiles:
    """Return the files and the Modelfile of a model, or raise if llama.cpp cannot run it.

    `name` is in the store's own spelling. A caller that has the path of its `manifest` saves a search by giving it.
    """
    manifest = manifest or manifests().get(name)
    if manifest is None:
        raise LlamaKVError(f"{name} is not in Ollama's store; run `ollama pull {name}`, or give -m another model")
    blobs = manifest.parents[4] / "blobs"
    missing = f"a file of {name} is missing from {blobs}; run `ollama pull {name}`"
    try:
        variant = _gguf_variant(json.loads(manifest.read_bytes()), blobs)
        layers = variant.get("layers") or []
        weights, projectors, adapters = (
            [_blob(blobs, layer) for layer in layers if layer["mediaType"] == _LAYER_TYPE + kind]
            for kind in ("model", "projector", "adapter")
        )
        modelfile = _read_modelfile(variant, blobs)
    except FileNotFoundError as error:
        raise LlamaKVError(missing) from error
    except OSError as error:
        raise LlamaKVError(f"cannot read Ollama's manifest of {name}: {error.strerror}; check {manifest}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LlamaKVError(f"Ollama's manifest of {name} is damaged; run `ollama pull {name}`") from error
    if len(weights) != 1:
        problem = "is split into blobs, which llama.cpp cannot join" if weights else "has no GGUF file on this machine"
        raise LlamaKVError(f"Ollama's {name} {problem}; choose one that `llamakv models` lists, or use -hf")
    if not all(map(os.path.exists, [*weights, *projectors, *adapters])):
        raise LlamaKVError(missing)
    return ModelFiles(check_gguf(weights[0]), next(iter(projectors), None), tuple(adapters), name, modelfile)


def manifests() -> dict[str, Path]:
    """Return the path of each model's manifest, by the name that `ollama list` shows."""
    found: dict[str, Path] = {}
    for folder in (store / name for store in _stores() for name in _MANIFEST_FOLDERS):
        for model in subfolders(folder, depth=3):
            for manifest in sorted(model.glob("[!.]*")):
                found.setdefault(short_name(f"{model.relative_to(folder).as_posix()}:{manifest.name}"), manifest)
    return found


def known_name(name: str) -> str | None:
    """Return the store's own spelling of `name`, or None if it has no such model. Ollama ignores case."""
    wanted = short_name(name).lower()
    return next((known for known in manifests() if known.lower() == wanted), None)


def other_tags(name: str) -> list[str]:
    """Return the names in the store that differ from `name` only in their tag."""
    model = short_name(name).lower().rpartition(":")[0]
    return [known for known in manifests() if known.lower().rpartition(":")[0] == model]


def store_problems() -> list[str]:
    """Return a message for each store that the user may not read, which explains why its models are not found."""
    problems = []
    for store in _stores():
        try:
            os.listdir(store)
        except PermissionError:
            problems.append(f"you may not read Ollama's store {store}")
        except OSError:
            continue
    return problems


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [absolute_path(chosen)] if chosen else [absolute_path("~/.ollama/models"), SERVICE_STORE]


def short_name(name: str) -> str:
    """Return a name as `ollama list` shows it: without the usual registry and library, and with a tag."""
    name = _USUAL_PREFIX.sub("", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _gguf_variant(manifest: Any, blobs: Path) -> Any:
    """Return the manifest with the GGUF layers. One may list a variant for each runner, of which some were pulled."""
    for variant in sorted(manifest.get("manifests") or [], key=lambda each: each.get("runner") != "llamacpp"):
        if variant.get("format", "gguf") == "gguf":
            if variant.get("layers"):
                return variant
            if _blob(blobs, variant).exists():
                return _gguf_variant(json.loads(_blob(blobs, variant).read_bytes()), blobs)
    return manifest


def _blob(blobs: Path, reference: Any) -> Path:
    """Return the path of the blob that a layer, a config or a variant refers to."""
    found = _DIGEST.fullmatch(reference["digest"])
    if not found:
        raise ValueError("not a digest")
    return blobs / f"sha256-{found[1]}"


def _read_modelfile(manifest: Any, blobs: Path) -> Modelfile:
    """Read a model's Modelfile back from its manifest's layers and config.

    Raise ValueError, TypeError, LookupError or AttributeError if one of those is not as Ollama writes it.
    """
    by_kind = {layer["mediaType"].removeprefix(_LAYER_TYPE): layer for layer in manifest.get("layers") or []}
    layers = {kind: _blob(blobs, by_kind[kind]).read_bytes() for kind in _MODELFILE_LAYERS if kind in by_kind}
    reference = manifest.get("config") or {}
    config = json.loads(_blob(blobs, reference).read_bytes()) if reference.get("digest") else {}
    parameters = json.loads(layers.get("params", b"{}")) or {}
    examples = json.loads(layers.get("messages", b"[]")) or []
    template = layers.get("template", layers.get("prompt", b"")).decode()
    context_tokens, gpu_layers, threads = (_integer(parameters, name) for name in ("num_ctx", "num_gpu", "num_thread"))
    return Modelfile(
        system=layers.get("system", b"").decode() or None,
        messages=tuple((_text(example["role"]), _text(example.get("content", ""))) for example in examples),
        sampling=_sampling(parameters),
        penalty_tokens=_integer(parameters, "repeat_last_n"),
        context_tokens=min(context_tokens, MOST_CONTEXT_TOKENS) if context_tokens and context_tokens > 0 else None,
        gpu_layers=gpu_layers if gpu_layers is not None and gpu_layers >= 0 else None,
        threads=threads if threads and threads > 0 else None,
        has_template=bool(config.get("renderer")) or "".join(template.split()) not in _PLAIN_TEMPLATES,
    )


def _sampling(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a Modelfile's parameters into the sampling fields of a request."""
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


def _integer(parameters: Mapping[str, Any], name: str) -> int | None:
    """Return a parameter as an integer that is capped at llama.cpp's largest, or None if it is not set."""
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
