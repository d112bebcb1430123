"""What must stay the same for a job's finished rows to remain its answers, and what an earlier run left to keep."""

import json
import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from llamakv.errors import LlamaKVError
from llamakv.hub import check_gguf, locate
from llamakv.jobs.journal import Journal, Outcome
from llamakv.jobs.output import OutputFormat
from llamakv.jobs.recipe import Recipe, full_path
from llamakv.jobs.rows import Input
from llamakv.llama.fingerprint import fingerprint_model
from llamakv.settings import ModelSettings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFingerprints:
    """Content hashes of the weights, and by absolute path of the projector and adapters that go with them."""

    weights: str
    extras: dict[str, str]
    settings: ModelSettings
    own_adapters: tuple[str, ...] = ()
    own_projector: str | None = None
    """Of the one that came with the model. It is no fixed part, because older jobs began without it."""

    def parts(self) -> dict[str, Any]:
        model = self.settings
        return {
            "model": self.weights,
            "adapters": sorted([self.extras[full_path(path)], scale] for path, scale in model.adapters.items()),
            "projector": self.extras[full_path(model.projector)] if model.projector else None,
            "model's own adapters": list(self.own_adapters) or None,
            "KV cache types": [model.key_type, model.value_type],
            "reasoning (--reasoning)": None if model.template.reasoning == "auto" else model.template.reasoning,
            "chat template's variables": model.template.variables or None,
            "chat template": model.template.source and _digest(model.template.source),
        }


def identify_model(model: ModelSettings, row_adapters: Iterable[str] = ()) -> ModelFingerprints:
    files = locate(model)
    weights = fingerprint_model(files.weights)
    extras = {full_path(path): fingerprint_model(check_gguf(Path(path), "adapter")) for path in model.adapters}
    if model.projector:
        extras[full_path(model.projector)] = fingerprint_model(check_gguf(model.projector, "projector"))
    for path in row_adapters:
        # The engine fails just the rows that name a bad one.
        with suppress(OSError, ValueError):
            extras[full_path(path)] = fingerprint_model(check_gguf(Path(path)))
    own_projector = fingerprint_model(files.projector) if files.projector else None
    return ModelFingerprints(weights, extras, model, tuple(map(fingerprint_model, files.adapters)), own_projector)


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


@dataclass(frozen=True)
class Start:
    """Rows before `drop_before` that ended as `drop_from` or worse run again. The output keeps its first bytes."""

    drop_from: Outcome = Outcome.ANSWERED
    drop_before: int | None = None
    kept_rows: int = 0
    kept_bytes: int = 0


def describe(source: Input, output_format: OutputFormat, model: ModelFingerprints) -> dict[str, Any]:
    return {
        "fixed": model.parts() | recipe_parts(source.recipe),
        "files": model.extras | ({"of the model's projector": model.own_projector} if model.own_projector else {}),
        "date": str(model.settings.template.dated().date),
        "max_tokens": source.recipe.max_tokens,
        "input": source.digest,
        "header": output_format.header.decode(),
        "fields": output_format.names,
    }


def plan_start(path: Path, journal: Journal, source: Input, now: dict[str, Any], limit: int | None) -> Start:
    before = journal.description()
    has_output = path.exists() and path.stat().st_size > 0
    if before is None:
        if has_output:
            raise LlamaKVError(f"{path} exists and is not from this job; choose another output, or add --overwrite")
        return Start()
    changes = _changes(before, now) + _input_changes(journal, source, before, now)
    if changes and path.exists() and journal.count(better_than=Outcome.FAILED):
        raise LlamaKVError(
            f"cannot resume {path}: {' and '.join(changes)} changed since it was begun; "
            "undo that, choose another output, or start again with --overwrite"
        )
    drop_from = Outcome.FAILED
    if _token_limit(now) > _token_limit(before):
        drop_from, limit = Outcome.CUT_OFF, None
    kept = _intact_part(path, journal, before["header"].encode(), drop_from, limit) if has_output else (0, 0)
    if changes:
        return Start()
    if before["input"] != now["input"]:
        _log.warning("the input %s changed since the last run, but not in any finished row", source.name)
    return Start(drop_from, limit, *kept)


def _token_limit(description: dict[str, Any]) -> float:
    return float(description["max_tokens"] or math.inf)


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = [f"the {name}" for name, value in now["fixed"].items() if before["fixed"].get(name) != value]
    changes += ["the date (--date)"] * (before.get("date", now["date"]) != now["date"])
    changes += [f"the file {path}" for path, value in before["files"].items() if now["files"].get(path, value) != value]
    return changes + ["the token limit (-n)"] * (_token_limit(now) < _token_limit(before))


def _input_changes(journal: Journal, source: Input, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Rows that failed or never ran may be corrected, and rows may be added at the end."""
    if (before["header"], before["fields"]) != (now["header"], now["fields"]):
        return ["the input's columns"]
    if before["input"] == now["input"]:
        return []
    for row in source:
        entry = journal.get(row.index)
        if entry and entry.outcome != Outcome.FAILED and (entry.digest != row.digest or row.problem):
            return [f"the input ({source.name}, line {row.line})"]
    if journal.count(better_than=Outcome.FAILED, start=source.count):
        return [f"the input ({source.name} has fewer rows)"]
    return []


def _intact_part(path: Path, journal: Journal, header: bytes, drop_from: Outcome, limit: int | None) -> tuple[int, int]:
    """The rows and bytes before the first row that is torn or must run again. Raises if the file is not our copy."""
    entries = ((entry.text, entry.outcome >= drop_from) for entry in journal.run_from(0))
    kept, keeping, matched_bytes = (0, 0), True, 0
    with path.open("rb") as file:
        for index, (text, is_redone) in enumerate(chain([(header, False)], entries), start=-1):
            found = file.read(len(text))
            if found != text:
                if text.startswith(found):
                    return kept
                break
            matched_bytes += len(text)
            keeping = keeping and not (is_redone and (limit is None or index < limit))
            if keeping:
                kept = index + 1, matched_bytes
        file.seek(matched_bytes)
        # Whatever follows our rows without ever ending its line is a torn write.
        if matched_bytes and not any(b"\n" in block for block in iter(lambda: file.read(1 << 20), b"")):
            return kept
    raise LlamaKVError(
        f"{path} was edited or replaced since the job wrote it; move it away and the finished rows are written "
        "again, or start again with --overwrite"
    )
