"""What must stay the same for a job's finished rows to remain its answers."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from llamakv.engine.fingerprint import fingerprint_model
from llamakv.hub import check_gguf, resolve_model
from llamakv.jobs.recipe import Recipe, full_path
from llamakv.settings import ModelSettings


@dataclass(frozen=True)
class ModelIdentity:
    """Content hashes of the weights, and by absolute path of the projector and adapters that go with them."""

    weights: str
    extras: dict[str, str]
    settings: ModelSettings

    def parts(self) -> dict[str, Any]:
        model = self.settings
        return {
            "model": self.weights,
            "adapters": sorted([self.extras[full_path(path)], scale] for path, scale in model.adapters.items()),
            "projector": self.extras[full_path(model.projector)] if model.projector else None,
            "KV cache types": [model.key_type, model.value_type],
        }


def identify_model(model: ModelSettings, row_adapters: Iterable[str] = ()) -> ModelIdentity:
    weights = fingerprint_model(resolve_model(model.path, model.hf_repo))
    extras = {full_path(path): fingerprint_model(check_gguf(Path(path), "adapter")) for path in model.adapters}
    if model.projector:
        extras[full_path(model.projector)] = fingerprint_model(check_gguf(model.projector, "projector"))
    for path in row_adapters:
        # The engine fails just the rows that name a bad one.
        with suppress(OSError, ValueError):
            extras[full_path(path)] = fingerprint_model(check_gguf(Path(path)))
    return ModelIdentity(weights, extras, model)


def recipe_parts(recipe: Recipe) -> dict[str, Any]:
    return {
        "template": _digest(recipe.template.text if recipe.template else None),
        "system prompt": _digest(recipe.system or None),
        "examples": _digest(recipe.examples),
        "schema": _digest(recipe.schema),
        "temperature": recipe.temperature,
        "seed": recipe.seed,
    }


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
