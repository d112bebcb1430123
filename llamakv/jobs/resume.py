"""What must stay the same for a job's finished rows to remain its answers, and what an earlier run left to keep."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from llamakv.cache.fingerprint import Fingerprint, fingerprint_model
from llamakv.errors import LlamaKVError
from llamakv.hub import check_gguf, locate
from llamakv.hub.local import ModelFiles
from llamakv.jobs.columns import json_value
from llamakv.jobs.journal import DIGEST_BYTES, Journal, Outcome
from llamakv.jobs.migration import ModelChanges, changes_of_files, reason_to_run_again
from llamakv.jobs.output import OutputFormat
from llamakv.jobs.rows import JobInput
from llamakv.jobs.spec import JobSpec, full_path
from llamakv.loader import DEFAULT_CONTEXT_TOKENS
from llamakv.model import open_store
from llamakv.settings import CacheSettings, ModelSettings, TemplateSettings

# Raised when a release finds that earlier ones answered some kind of row wrongly, so that such rows run again.
ANSWER_RULES = 2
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
    modelfile: str | None = None
    """A digest of the messages and sampling of an Ollama model's Modelfile. Older jobs began without it too."""
    files: ModelFiles | None = field(default=None, compare=False)

    def parts(self) -> dict[str, Any]:
        model = self.settings
        return {
            "model": self.weights,
            "adapters": sorted([self.extras[full_path(path)], scale] for path, scale in model.adapters.items()),
            "projector": self.extras[full_path(model.projector)] if model.projector else None,
            "model's own adapters": list(self.own_adapters) or None,
            "KV cache types": [model.key_type, model.value_type],
            "exact mode (--exact)": model.exact or None,
            **template_parts(model.template),
        }


def template_parts(template: TemplateSettings) -> dict[str, Any]:
    return {
        "reasoning (--reasoning)": None if template.reasoning == "auto" else template.reasoning,
        "chat template's variables": template.variables or None,
        "chat template": template.source and _digest(template.source),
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
    own_adapters, lines = tuple(map(fingerprint_model, files.adapters)), files.modelfile
    modelfile = _digest([lines.system, lines.messages, lines.sampling, lines.penalty_tokens]) if files.name else None
    return ModelFingerprints(weights, extras, model, own_adapters, own_projector, modelfile, files)


def remembered_hash(path: Path, cache: CacheSettings) -> str:
    store = open_store(cache)
    fingerprint = Fingerprint(path, store)
    for entry in fingerprint.entries():
        if not store.first(entry.record.key):
            store.put(entry)
    store.flush()
    return fingerprint.value()


def recipe_parts(recipe: JobSpec) -> dict[str, Any]:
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
    """What a run keeps of an earlier one.

    Rows before `drop_before` that ended as `drop_from` or worse run again, and so do the `outdated` ones. The output
    keeps its first `kept_rows`, which end at `kept_bytes`.
    """

    drop_from: Outcome = Outcome.ANSWERED
    drop_before: int | None = None
    kept_rows: int = 0
    kept_bytes: int = 0
    outdated: frozenset[int] = frozenset()


def describe(source: JobInput, output_format: OutputFormat, model: ModelFingerprints) -> dict[str, Any]:
    settings, context = output_format.settings, model.settings.context_tokens
    return {
        "fixed": model.parts()
        | recipe_parts(source.recipe)
        | {"flag --no-formula-guard": not settings.guards_formulas or None},
        "rules": ANSWER_RULES,
        **({} if source.recipe.is_first_edition else {"edition": 2}),
        "context": DEFAULT_CONTEXT_TOKENS if context is None else context,
        "is_assembled": output_format.is_assembled,
        "files": model.extras | ({"of the model's projector": model.own_projector} if model.own_projector else {}),
        "modelfile": model.modelfile,
        "date": str(model.settings.template.dated().date),
        "max_tokens": source.recipe.max_tokens,
        "input": source.digest,
        "header": output_format.header.decode(),
        "fields": output_format.names,
    }


def plan_start(
    path: Path, journal: Journal, source: JobInput, output: OutputFormat, model: ModelFingerprints, limit: int | None
) -> Start:
    before, now = journal.description(), describe(source, output, model)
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
    outdated = {} if changes or "rules" in before else _outdated_rows(journal, source, output, model, drop_from)
    start = Start(drop_from, limit, outdated=frozenset(outdated))
    if has_output and not before.get("is_assembled"):
        kept_rows, kept_bytes = _intact_part(path, journal, before["header"].encode(), start)
        start = replace(start, kept_rows=kept_rows, kept_bytes=kept_bytes)
    elif has_output and fingerprint_model(path) not in before.get("written", ()):
        raise edited_output(path)
    if changes:
        return Start()
    if before["input"] != now["input"]:
        _log.warning("the input %s changed since the last run, but not in any finished row", source.name)
    note_outdated(outdated.values())
    return start


def _outdated_rows(
    journal: Journal, source: JobInput, output: OutputFormat, model: ModelFingerprints, drop_from: Outcome
) -> dict[int, str]:
    """Return the rows that would be kept but for the way in which an earlier release answered them, with the reason."""
    changes = changes_of_files(model.files, model.settings.template.source) if model.files else ModelChanges()
    outdated = {}
    for row in source:
        entry = journal.get(row.index)
        if entry is None or entry.outcome >= drop_from:
            continue
        if source.has_newly_applied_fields(row):
            outdated[row.index] = "did not apply all of their request fields"
        elif reason := reason_to_run_again(row.request, output.answer_in(row, entry.text), changes):
            outdated[row.index] = reason
    return outdated


def note_outdated(reasons: Iterable[str]) -> None:
    """Tell the user how many rows run again, for each reason."""
    for reason, count in Counter(reasons).items():
        _log.warning("finished rows that run again: %s; the llamakv that answered them %s", f"{count:,}", reason)


def token_limit(description: dict[str, Any]) -> float:
    return float(description.get("max_tokens") or math.inf)


def changed_parts(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name, value in now.items() if before.get(name) != value]


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = [f"the {name}" for name in changed_parts(before["fixed"], now["fixed"])]
    if before.get("modelfile") not in (None, now.get("modelfile")):
        changes.append("the model's Modelfile")
    if before.get("date", now["date"]) != now["date"]:
        changes.append("the date (--date)")
    changes += [f"the file {path}" for path, value in before["files"].items() if now["files"].get(path, value) != value]
    if token_limit(now) < token_limit(before):
        changes.append("the token limit (-n)")
    return changes


def _input_changes(
    journal: Journal, source: JobInput, before: dict[str, Any], now: dict[str, Any]
) -> tuple[list[str], bool]:
    """Rows may be added at the end, and any but an answered one corrected. The flag: one that was cut off was."""
    if (before["header"], before["fields"]) != (now["header"], now["fields"]):
        return ["the input's columns, the new ones or the output's format"], False
    has_new_cut_rows = False
    for row in source if before["input"] != now["input"] or journal.has_media() else ():
        entry = journal.get(row.index)
        if entry and entry.outcome != Outcome.FAILED and (not row.has_digest(entry.digest) or row.problem):
            if entry.outcome == Outcome.ANSWERED:
                has_same_columns = row.has_digest(entry.digest[:DIGEST_BYTES]) and not row.problem
                subject = "an image of the input" if has_same_columns else "the input"
                return [f"{subject} ({source.name}, line {row.line})"], False
            has_new_cut_rows = True
    if journal.count(better_than=Outcome.FAILED, start=source.count):
        return [f"the input ({source.name} has fewer rows)"], has_new_cut_rows
    return [], has_new_cut_rows


def _intact_part(path: Path, journal: Journal, header: bytes, start: Start) -> tuple[int, int]:
    """The rows and bytes before the first row that is torn or must run again. Raises if the file is not our copy."""
    entries = ((entry.text, entry.outcome >= start.drop_from) for entry in journal.run_from(0))
    kept, keeping, matched_bytes = (0, 0), True, 0
    with path.open("rb") as file:
        for index, (text, is_redone) in enumerate(chain([(header, False)], entries), start=-1):
            found = file.read(len(text))
            if found != text:
                if text.startswith(found):
                    return kept
                break
            matched_bytes += len(text)
            if index in start.outdated or (is_redone and (start.drop_before is None or index < start.drop_before)):
                keeping = False
            if keeping:
                kept = index + 1, matched_bytes
        file.seek(matched_bytes)
        # Whatever follows our rows without ever ending its line is a torn write.
        if matched_bytes and not any(b"\n" in block for block in iter(lambda: file.read(1 << 20), b"")):
            return kept
    raise edited_output(path)


def is_whole_output(path: Path, journal: Journal, header: bytes) -> bool:
    """Say whether the file holds the saved rows and nothing else. An editor may have saved it while the job ran."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        texts = chain([header], (entry.text for entry in journal.run_from(0)))
        return all(file.read(len(text)) == text for text in texts) and not file.read(1)


def edited_output(path: Path) -> LlamaKVError:
    return LlamaKVError(
        f"{path} was edited or replaced since the job wrote it; move it away and the finished rows are written "
        "again, or start again with --overwrite"
    )
