"""Describes served models as Ollama's /api/tags, /api/ps and /api/show do, without loading them."""

import hashlib
import json
import math
from datetime import datetime, timedelta, timezone

import llama_cpp
from gguf import LlamaFileType

from llamakv.hub.ollama import short_name
from llamakv.prompt.capabilities import capabilities_of
from llamakv.prompt.template import ChatTemplate
from llamakv.protocols.completions import Json
from llamakv.protocols.ollama import FOREVER_SECONDS
from llamakv.server.catalog import ServedModel, is_embedder
from llamakv.server.model_pool import LoadedModel

_QUANTIZATIONS = {each.value: each.name.removeprefix("MOSTLY_").removeprefix("ALL_") for each in LlamaFileType}
_INFILL_KEYS = ("tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id")
_OLLAMAS_NAMES = {"max_tokens": "num_predict", "mirostat_mode": "mirostat"}


def listed(served: ServedModel) -> Json:
    """Return a model's entry in /api/tags."""
    name, summary = short_name(served.name), served.summary
    # Clients use the digest only to tell models apart, and hashing the weights would take long.
    digest = hashlib.sha256(json.dumps([name, summary.size_bytes, summary.modified]).encode()).hexdigest()
    return {"name": name, "model": name, "size": summary.size_bytes, "digest": digest} | _facts(served)


def running(loaded: LoadedModel, seconds_left: float) -> Json:
    """Return the loaded model's entry in /api/ps. Its sizes are those of the weights alone."""
    served = loaded.served
    layers = served.summary.count("block_count") + 1  # The output counts as a layer.
    on_gpu = loaded.model.llm.model_params.n_gpu_layers if llama_cpp.llama_supports_gpu_offload() else 0
    share = 1 if on_gpu < 0 else min(1, on_gpu / layers)
    expiry = datetime.now(timezone.utc) + timedelta(seconds=min(seconds_left, FOREVER_SECONDS))
    return listed(served) | {
        "size_vram": round(share * served.summary.size_bytes),
        "context_length": served.context_tokens,
        "expires_at": expiry.isoformat(),
    }


def shown(served: ServedModel) -> Json:
    """Return the answer of /api/show. This renders the chat template, so it belongs on a thread."""
    modelfile = served.files.modelfile
    template = served.settings.template.source or str(served.summary.values.get("tokenizer.chat_template", ""))
    return _facts(served) | {
        "template": template,
        "system": modelfile.system or "",
        "parameters": _parameters(served),
        "model_info": _model_info(served),
        "capabilities": _capabilities(served, template),
    }


def _facts(served: ServedModel) -> Json:
    summary = served.summary
    scale, unit = (10**9, "B") if summary.parameters >= 10**9 else (10**6, "M")
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": summary.architecture,
        "families": [summary.architecture],
        "parameter_size": f"{summary.parameters / scale:.1f}{unit}",
        "quantization_level": _QUANTIZATIONS.get(summary.values.get("general.file_type", -1), "unknown"),
        "context_length": served.context_tokens,
    }
    return {"modified_at": datetime.fromtimestamp(summary.modified, timezone.utc).isoformat(), "details": details}


def _parameters(served: ServedModel) -> str:
    """Return the context's size and the Modelfile's sampling, as a Modelfile's lines."""
    lines = []
    for name, given in {"num_ctx": served.context_tokens, **served.files.modelfile.sampling}.items():
        values = given if isinstance(given, list) else [given]
        lines += [f"{_OLLAMAS_NAMES.get(name, name):30} {json.dumps(each)}" for each in values if each is not None]
    return "\n".join(lines)


def _model_info(served: ServedModel) -> Json:
    """Return the header's values that give the model's shape. The others may name files of the machine that made it."""
    summary, prefix = served.summary, f"{served.summary.architecture}."
    values = {key: value for key, value in summary.values.items() if key.startswith(prefix)}
    # JSON has no infinite numbers.
    shape = {key: value for key, value in values.items() if not isinstance(value, float) or math.isfinite(value)}
    return shape | {
        "general.architecture": summary.architecture,
        "general.basename": served.name,
        "general.parameter_count": summary.parameters,
        # Clients fill the context up to this, so it is the size that is served, and not the trained one.
        f"{prefix}context_length": served.context_tokens,
    }


def _capabilities(served: ServedModel, template: str) -> list[str]:
    if is_embedder(served.summary):
        return ["embedding"]
    has = {
        "completion": True,
        "tools": True,  # Where a template shows no tools, they are described in the system message.
        "thinking": bool(capabilities_of(ChatTemplate(template), {}).reasoning_format.reasoning_start),
        "vision": served.takes_images,
        "insert": any(key in served.summary.values for key in _INFILL_KEYS),
        "embedding": served.embeds,
    }
    return [name for name, is_there in has.items() if is_there]
