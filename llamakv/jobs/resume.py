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
from llamakv.jobs.columns import json_value
from llamakv.jobs.journal import Journal, Outcome
from llamakv.jobs.output import OutputFormat
from llamakv.jobs.recipe import Recipe, full_path
from llamakv.jobs.rows import Input
from llamakv.llama.fingerprint import Fingerprint, fingerprint_model
from llamakv.llama.model import open_store
from llamakv.loading import DEFAULT_CONTEXT_TOKENS
from llamakv.settings import CacheSettings, ModelSettings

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
            "exact mode (--exact)": model.exact or None,
            "reasoning (--reasoning)": None if model.template.reasoning == "auto" else model.template.reasoning,
            "chat template's variables": model.template.variables or None,
            "chat template": model.template.source and _digest(model.template.source),
        }


def identify_model(
    model: ModelSettings, row_adapters: Iterable[str] = (), cache: CacheSettings | None = None
) -> ModelFingerprints:
    """The cache remembers the hashes of the large files, which take long."""
    files, cache = locate(model), cache or CacheSettings(ram_bytes=0, disk_bytes=0)
    weights = remembered_hash(files.weights, cache)
    extras = {full_path(path): fingerprint_model(check_gguf(Path(path), "adapter")) for path in model.adapters}
    if model.projector:
        extras[full_path(model.projector)] = fingerprint_model(check_gguf(model.projector, "projector"))
    for adapter in row_adapters:
        # The engine fails just the rows that name a bad one.
        with suppress(OSError, ValueError):
            extras[full_path(adapter)] = fingerprint_model(check_gguf(Path(adapter)))
    own_projector = remembered_hash(files.projector, cache) if files.projector else None
    return ModelFingerprints(weights, extras, model, tuple(map(fingerprint_model, files.adapters)), own_projector)


def remembered_hash(path: Path, cache: CacheSettings) -> str:
    store = open_store(cache)
    fingerprint = Fingerprint(path, store)
    for entry in fingerprint.entries():
        if not store.first(entry.record.key):
            store.put(entry)
    store.flush()
    return fingerprint.value()


def recipe_parts(recipe: Recipe) -> dict[str, Any]:
    return {
        "template": _digest(recipe.template.text if recipe.template else None),
        "system prompt": _digest(recipe.system or None),
        "examples": _digest(recipe.examples),
        "schema": _digest(recipe.schema),
        "temperature": recipe.temperature,
        "seed": recipe.seed,
        "labels": list(recipe.labels) or None,
        "sampling": _digest(recipe.sampling) if recipe.sampling else None,
    }


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, default=json_value).encode())


@dataclass(frozen=True)
class Start:
    """Rows before `drop_before` that ended as `drop_from` or worse run again. The output keeps its first bytes."""

    drop_from: Outcome = Outcome.ANSWERED
    drop_before: int | None = None
    kept_rows: int = 0
    kept_bytes: int = 0


def describe(source: Input, output_format: OutputFormat, model: ModelFingerprints) -> dict[str, Any]:
    settings, context = output_format.settings, model.settings.context_tokens
    chosen = {"--output-format": settings.format, "--no-formula-guard": not settings.guards_formulas or None}
    return {
        "fixed": model.parts()
        | recipe_parts(source.recipe)
        | {f"flag {name}": value for name, value in chosen.items()},
        **({} if source.recipe.is_first_edition else {"edition": 2}),
        "context": DEFAULT_CONTEXT_TOKENS if context is None else context,
        "is_assembled": output_format.is_assembled,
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
    input_changes, has_new_cut_rows = _input_changes(journal, source, before, now)
    changes = _changes(before, now) + input_changes
    # An assembled output is not there until its job ends, so its absence does not mean that the job was given up.
    if (
        changes
        and (path.exists() or (now["is_assembled"] and not before.get("written")))
        and journal.count(better_than=Outcome.FAILED)
    ):
        raise LlamaKVError(
            f"cannot resume {path}: {' and '.join(changes)} changed since it was begun; "
            "undo that, choose another output, or start again with --overwrite"
        )
    drop_from = Outcome.FAILED
    has_more_context = (now["context"] or math.inf) > (before.get("context", DEFAULT_CONTEXT_TOKENS) or math.inf)
    if token_limit(now) > token_limit(before) or has_more_context or has_new_cut_rows:
        drop_from, limit = Outcome.CUT_OFF, None
    kept = (0, 0)
    if has_output and not before.get("is_assembled"):
        kept = _intact_part(path, journal, before["header"].encode(), drop_from, limit)
    elif has_output and fingerprint_model(path) not in before.get("written", ()):
        raise _edited(path)
    if changes:
        return Start()
    if before["input"] != now["input"]:
        _log.warning("the input %s changed since the last run, but not in any finished row", source.name)
    return Start(drop_from, limit, *kept)


def token_limit(description: dict[str, Any]) -> float:
    return float(description.get("max_tokens") or math.inf)


def changed_parts(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name, value in now.items() if before.get(name) != value]


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = [f"the {name}" for name in changed_parts(before["fixed"], now["fixed"])]
    changes += ["the date (--date)"] * (before.get("date", now["date"]) != now["date"])
    changes += [f"the file {path}" for path, value in before["files"].items() if now["files"].get(path, value) != value]
    return changes + ["the token limit (-n)"] * (token_limit(now) < token_limit(before))


def _input_changes(
    journal: Journal, source: Input, before: dict[str, Any], now: dict[str, Any]
) -> tuple[list[str], bool]:
    """Rows may be added at the end, and any but an answered one corrected. The flag: one that was cut off was."""
    if (before["header"], before["fields"]) != (now["header"], now["fields"]):
        return ["the input's columns or the new ones"], False
    has_new_cut_rows = False
    for row in () if before["input"] == now["input"] else source:
        entry = journal.get(row.index)
        if entry and entry.outcome != Outcome.FAILED and (entry.digest != row.digest or row.problem):
            if entry.outcome == Outcome.ANSWERED:
                return [f"the input ({source.name}, line {row.line})"], False
            has_new_cut_rows = True
    has_fewer = journal.count(better_than=Outcome.FAILED, start=source.count)
    return [f"the input ({source.name} has fewer rows)"] * bool(has_fewer), has_new_cut_rows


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
    raise _edited(path)


def _edited(path: Path) -> LlamaKVError:
    return LlamaKVError(
        f"{path} was edited or replaced since the job wrote it; move it away and the finished rows are written "
        "again, or start again with --overwrite"
    )
