"""Decides which of a job's saved rows are still its answers. Nothing here changes a file.

`changed_settings` and `plan_reruns` are the rules for every job, `map_table`'s included. `plan_start` adds those for a
job on files: its finished input rows must be unchanged, and its output must be what it wrote.
"""

import datetime
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from llamakv.cache.fingerprint import Fingerprint, fingerprint_model, hash_files
from llamakv.errors import LlamaKVError
from llamakv.hub import check_gguf, locate
from llamakv.hub.local import ModelFiles
from llamakv.jobs import migration
from llamakv.jobs.columns import json_digest
from llamakv.jobs.journal import DIGEST_BYTES, JobDescription, Journal, Outcome
from llamakv.jobs.output import OutputFormat
from llamakv.jobs.rows import JobInput
from llamakv.jobs.sources import FilesSource
from llamakv.jobs.spec import DEFAULT_MAX_TOKENS, JobSpec, full_path
from llamakv.loader import DEFAULT_CONTEXT_TOKENS
from llamakv.model import open_store
from llamakv.settings import CacheSettings, Modelfile, ModelSettings, TemplateSettings

_log = logging.getLogger(__name__)


# Describing a job


@dataclass(frozen=True)
class ModelFingerprints:
    """The hashes of a model's files, and the settings that it runs under."""

    weights: str
    extras: dict[str, str]
    """The hashes of the adapters and the projector that flags or rows name, by absolute path."""
    settings: ModelSettings
    own_adapters: tuple[str, ...] = ()
    """The hashes of the adapters that came with the model."""
    own_projector: str | None = None
    """The hash of the projector that came with the model. A job that began without one may go on with it."""
    files: ModelFiles | None = field(default=None, compare=False)

    def fixed_settings(self) -> dict[str, Any]:
        """Return the model's part of `JobDescription.fixed`."""
        model, template = self.settings, self.settings.template
        return {
            "model": self.weights,
            "adapters": sorted([self.extras[full_path(path)], scale] for path, scale in model.adapters.items()),
            "projector": self.extras[full_path(model.projector)] if model.projector else None,
            "model's own adapters": list(self.own_adapters) or None,
            "KV cache types": [model.key_type, model.value_type],
            "exact mode (--exact)": model.exact or None,
            "reasoning (--reasoning)": None if template.reasoning == "auto" else template.reasoning,
            "chat template's variables": template.variables or None,
            "chat template": _hash(template.source) if template.source else template.source,
        }


def identify_model(
    model: ModelSettings, row_adapters: Iterable[str] = (), cache: CacheSettings | None = None
) -> ModelFingerprints:
    """Find a model's files and hash them, without loading it. The cache remembers the hashes of the large ones."""
    cache = cache or CacheSettings(ram_bytes=0, disk_bytes=0)
    files = locate(model)
    weights = remembered_hash(files.weights, cache)
    extras = {full_path(path): fingerprint_model(check_gguf(Path(path), "adapter")) for path in model.adapters}
    if model.projector:
        extras[full_path(model.projector)] = fingerprint_model(check_gguf(model.projector, "projector"))
    for adapter in row_adapters:
        # The engine fails just the rows that name a bad one.
        with suppress(OSError, ValueError):
            extras[full_path(adapter)] = fingerprint_model(check_gguf(Path(adapter)))
    own_adapters = tuple(map(fingerprint_model, files.adapters))
    own_projector = remembered_hash(files.projector, cache) if files.projector else None
    return ModelFingerprints(weights, extras, model, own_adapters, own_projector, files)


def remembered_hash(path: Path, cache: CacheSettings) -> str:
    """Return the hash of a GGUF file. It is read from the cache if it is there, and stored there if not."""
    store = open_store(cache)
    fingerprint = Fingerprint(path, store)
    for entry in fingerprint.entries():
        if not store.first(entry.record.key):
            store.put(entry)
    store.flush()
    return fingerprint.value()


def describe_job(source: JobInput, output: OutputFormat, model: ModelFingerprints) -> JobDescription:
    """Return the description of a job on files."""
    fixed = model.fixed_settings() | fixed_settings_of(source.spec)
    fixed["flag --no-formula-guard"] = None if output.settings.guards_formulas else True
    files = dict(model.extras)
    if model.own_projector:
        files["of the model's projector"] = model.own_projector
    context = model.settings.context_tokens
    return JobDescription(
        fixed=fixed,
        max_tokens=source.spec.max_tokens,
        context=DEFAULT_CONTEXT_TOKENS if context is None else context,
        date=str(model.settings.template.dated().date),
        modelfile=modelfile_hash(model.files.modelfile) if model.files and model.files.name else None,
        files=files,
        input=source.digest,
        data_keys=list(source.spec.data_keys),
        keeps_markup=isinstance(source.source, FilesSource) and source.source.keeps_markup,
        format=output.format,
        header=output.header.decode(),
        fields=output.names,
        parses_json=output.settings.parses_json,
        is_assembled=output.is_assembled,
    )


def fixed_settings_of(spec: JobSpec) -> dict[str, Any]:
    """Return the spec's part of `JobDescription.fixed`. Texts are stored as hashes."""
    questions = [[each.name, each.template.text, each.labels, each.schema] for each in spec.questions]
    return {
        "template": _hash(spec.template.text if spec.template else None),
        "system prompt": _hash(spec.system or None),
        "examples": _hash(spec.examples),
        "pin's files": _hash(spec.documents) if spec.documents else None,
        "schema": _hash(spec.schema),
        "temperature": spec.temperature,
        "seed": spec.seed,
        "labels": list(spec.labels) or None,
        "sampling": _hash(spec.sampling) if spec.sampling else None,
        "questions": _hash(questions) if questions else None,
        "calibration": spec.is_calibrated or None,
    }


def modelfile_hash(modelfile: Modelfile) -> str:
    """Return a hash of the parts of a Modelfile that change answers."""
    return _hash([modelfile.system, modelfile.messages, modelfile.sampling, modelfile.penalty_tokens])


def _hash(value: Any) -> str:
    return json_digest(value).hex()


# The rules for every job


def default_token_limit(modelfile: Modelfile, earlier: JobDescription | None) -> int | None:
    """Return the token limit of a job that gives none. None means that there is no limit.

    That is the Modelfile's `num_predict`, unless there is none or the job began with `DEFAULT_MAX_TOKENS`.
    """
    if earlier and earlier.max_tokens == DEFAULT_MAX_TOKENS:
        return DEFAULT_MAX_TOKENS
    limit = int(modelfile.sampling.get("max_tokens", DEFAULT_MAX_TOKENS))
    return limit if limit > 0 else None


def with_first_date(template: TemplateSettings, earlier: JobDescription | None) -> TemplateSettings:
    """Date the template, if it is not yet, with the day on which the job began. All rows then have the same prompt."""
    if earlier and earlier.date and not template.date:
        return replace(template, date=datetime.date.fromisoformat(earlier.date))
    return template.dated()


def changed_settings(earlier: JobDescription, now: JobDescription) -> list[str]:
    """Return the name of each change after which the saved rows are no longer this job's answers."""
    changes = [f"the {name}" for name in changed_names(earlier, now.fixed)]
    if earlier.modelfile not in (None, now.modelfile):
        changes.append("the model's Modelfile")
    if earlier.date not in (None, now.date):
        changes.append("the date (--date)")
    changes += [f"the file {path}" for path, value in earlier.files.items() if now.files.get(path, value) != value]
    if _is_higher(earlier.max_tokens, now.max_tokens):
        changes.append("the token limit (-n)")
    return changes


def changed_names(earlier: JobDescription, fixed: Mapping[str, Any]) -> list[str]:
    """Return the names in `fixed` whose values were different in the earlier run."""
    return [name for name in fixed if name not in earlier.unrecorded and earlier.fixed.get(name) != fixed[name]]


@dataclass(frozen=True)
class Reruns:
    """The saved rows that must run again. The default is all of them."""

    from_outcome: Outcome = Outcome.EMPTY
    """Rows that ended like this, or worse, run again."""
    before_index: int | None = None
    """Under `--limit`, `from_outcome` holds only before this row, since the later ones would not be replaced."""
    outdated: Mapping[int, str] = field(default_factory=dict)
    """Rows that an earlier release answered in another way, each with the reason. They run again wherever they are."""
    filled: Collection[int] = ()
    """Rows that were passed through as empty, and have since changed or gone."""

    def includes(self, index: int, outcome: int) -> bool:
        if index in self.outdated or index in self.filled:
            return True
        return outcome >= self.from_outcome and (self.before_index is None or index < self.before_index)

    def indexes(self, journal: Journal) -> Iterator[int]:
        """Yield the index of each saved row that runs again."""
        return (index for index, outcome in journal.outcomes() if self.includes(index, outcome))

    def note_outdated(self) -> None:
        """Tell the user how many rows are outdated, for each reason."""
        for reason, count in Counter(self.outdated.values()).items():
            _log.warning("finished rows that run again: %s; the llamakv that answered them %s", f"{count:,}", reason)


def plan_reruns(
    earlier: JobDescription, now: JobDescription, outdated: Mapping[int, str], limit: int | None = None
) -> Reruns:
    """Choose the rows that run again: the failed, the outdated, and if answers have more room now, the cut-off ones."""
    if _is_higher(now.max_tokens, earlier.max_tokens) or _is_higher(now.context, earlier.context):
        # The new limit is stored now, so a cut-off row that was spared would never run again.
        return Reruns(Outcome.CUT_OFF, None, outdated)
    return Reruns(Outcome.FAILED, limit, outdated)


def cannot_resume(path: Path, changes: str, remedy: str) -> LlamaKVError:
    return LlamaKVError(f"cannot resume {path}: {changes} changed since it was begun; undo that, {remedy}")


def _is_higher(limit: int | None, other: int | None) -> bool:
    """Compare two limits, of which None and 0 are the highest."""
    return (limit or math.inf) > (other or math.inf)


# The further rules for a job on files


class Start(NamedTuple):
    """What a run keeps of an earlier one. The default is nothing."""

    reruns: Reruns = Reruns()
    output_rows: int = 0
    """How many rows at the start of the output stay as they are."""
    output_bytes: int = 0
    """Where those rows end, with the header."""


def plan_start(
    path: Path, journal: Journal, source: JobInput, output: OutputFormat, model: ModelFingerprints, limit: int | None
) -> Start:
    """Return what the job keeps of the journal and of the output at `path`.

    Raises:
        LlamaKVError: The job has changed since its rows were saved, or the file at `path` is not what the job wrote.
    """
    earlier = migration.read_description(journal)
    has_output = path.exists() and path.stat().st_size > 0
    if earlier is None:
        if has_output:
            raise LlamaKVError(f"{path} exists and is not from this job; choose another output, or add --overwrite")
        return Start()

    now = describe_job(source, output, model)
    changes = changed_settings(earlier, now)
    has_same_columns = (earlier.header, earlier.fields) == (now.header, now.fields)
    if not has_same_columns:
        changes.append("the input's columns, the new ones or the output's format")
    outdated = {} if changes else migration.outdated_file_rows(journal, source, output, model.files, model.settings)
    reruns = plan_reruns(earlier, now, outdated, limit)
    if has_same_columns and (earlier.input != now.input or journal.has_media()):
        input_changes, corrected = _compare_input(journal, source, reruns)
        has_changed_rows = input_changes or corrected.from_outcome != reruns.from_outcome
        changes += ["the flag --raw"] if has_changed_rows and now.keeps_markup > earlier.keeps_markup else input_changes
        reruns = corrected

    # Deleting the output gives a job up. But an assembled output is not there until its job has ended.
    is_given_up = not path.exists() and (not now.is_assembled or earlier.written)
    if changes and journal.has_answers() and not is_given_up:
        raise cannot_resume(path, " and ".join(changes), "choose another output, or start again with --overwrite")
    start = Start(reruns)
    if has_output and not earlier.is_assembled:
        start = _with_intact_output(path, journal, earlier.header.encode(), reruns)
    elif has_output and hash_files(path) not in earlier.written:
        raise edited_output(path)
    if changes:
        return Start()
    # The first release read some cells in another way, so its hash can differ for the same file.
    if earlier.input != now.input and earlier.rules:
        _log.warning("the input %s changed since the last run, but not in any finished row", source.name)
    reruns.note_outdated()
    return start


def _compare_input(journal: Journal, source: JobInput, reruns: Reruns) -> tuple[list[str], Reruns]:
    """Return the input's first forbidden change, if any, and `reruns` with the rows that were corrected.

    Rows may be added at the end, and any row may be corrected unless it has a whole answer.
    """
    filled = {index for index, outcome in journal.outcomes() if outcome == Outcome.EMPTY and index >= source.count}
    for row in source:
        saved = journal.get(row.index)
        if saved is None or saved.outcome == Outcome.FAILED or row.index in reruns.outdated:
            continue
        if row.has_digest(saved.digest) and not row.problem:
            continue
        if saved.outcome == Outcome.ANSWERED:
            has_same_columns = row.has_digest(saved.digest[:DIGEST_BYTES]) and not row.problem
            subject = "an image of the input" if has_same_columns else "the input"
            return [f"{subject} ({source.name}, line {row.line})"], reruns
        if saved.outcome == Outcome.EMPTY:
            filled.add(row.index)
        else:
            reruns = Reruns(Outcome.CUT_OFF, None, reruns.outdated)
    if journal.has_answers(start=source.count):
        return [f"the input ({source.name} has fewer rows)"], reruns
    return [], replace(reruns, filled=filled)


def _with_intact_output(path: Path, journal: Journal, header: bytes, reruns: Reruns) -> Start:
    """Return a start that keeps the output up to its first row that is torn or must run again.

    Raise if the file is anything but a copy of the journal's first rows, with or without a torn end.
    """
    start = Start(reruns)
    matched_bytes = 0
    is_keeping = True
    rows = ((saved.text, reruns.includes(i, saved.outcome)) for i, saved in enumerate(journal.consecutive_rows()))
    with path.open("rb") as file:
        for row_count, (text, runs_again) in enumerate(chain([(header, False)], rows)):
            found = file.read(len(text))
            if found != text:
                if text.startswith(found):
                    return start
                break
            matched_bytes += len(text)
            if runs_again:
                is_keeping = False
            if is_keeping:
                start = Start(reruns, row_count, matched_bytes)
        file.seek(matched_bytes)
        # Whatever follows our rows without ever ending its line is a torn write.
        if matched_bytes and not any(b"\n" in block for block in iter(lambda: file.read(2**20), b"")):
            return start
    raise edited_output(path)


def is_whole_output(path: Path, journal: Journal, header: bytes) -> bool:
    """Return whether the file holds the saved rows and nothing else. An editor may have saved it while the job ran."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        texts = chain([header], (saved.text for saved in journal.consecutive_rows()))
        return all(file.read(len(text)) == text for text in texts) and not file.read(1)


def edited_output(path: Path) -> LlamaKVError:
    return LlamaKVError(
        f"{path} was edited or replaced since the job wrote it; move it away and the finished rows are written "
        "again, or start again with --overwrite"
    )
