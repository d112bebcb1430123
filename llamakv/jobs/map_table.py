"""`llamakv.map_table`: a job whose input and output are data frames.

It shares the loop and the resume rules of `llamakv batch`, with one difference. It has no output file to keep in step,
so a finished row whose values have changed runs again, where the command refuses.
"""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

from llama_cpp import Llama

from llamakv.client.batch import check_batch_options
from llamakv.client.llama_adapter import ModelLease, ModelSource
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.jobs import migration
from llamakv.jobs.answers import AnswerColumns, RowResults
from llamakv.jobs.calibration import CalibratedRows, save_results
from llamakv.jobs.columns import column_of, json_value, missing_column
from llamakv.jobs.journal import JobDescription, Journal, open_journal
from llamakv.jobs.libraries import table_library
from llamakv.jobs.local import batch_settings, model_runner
from llamakv.jobs.loop import JobTotals, RowLoop, progress_display
from llamakv.jobs.questions import by_question, make_questions
from llamakv.jobs.resume import (
    Reruns,
    cannot_resume,
    changed_settings,
    default_token_limit,
    fixed_settings_of,
    modelfile_hash,
    plan_reruns,
    with_first_date,
)
from llamakv.jobs.rows import Row, make_row
from llamakv.jobs.spec import DEFAULT_MAX_TOKENS, SCHEMA_KEYWORDS, JobSpec, job_template
from llamakv.model import Model
from llamakv.output.schemas import json_rule
from llamakv.protocols.bodies import parse_body, with_our_names
from llamakv.reuse.misses import warn_of_miss
from llamakv.settings import BATCH_PARALLEL, Storing, TemplateSettings

Table = TypeVar("Table")

# The usual types of pandas have no missing value, and these have.
_PANDAS_TYPES = {"integer": "Int64", "number": "float64", "boolean": "boolean", "string": "string", "object": "object"}


def map_table(
    llm: ModelSource,
    table: Table,
    *,
    template: str | None = None,
    ask: Mapping[str, str] | None = None,
    labels: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    schema: Mapping[str, Any] | None = None,
    calibrate: bool = False,
    probabilities: bool = False,
    system: str | None = None,
    examples: Sequence[Mapping[str, Any]] = (),
    answer_column: str | None = None,
    resume: StrPath | None = None,
    progress: bool = True,
    parallel: int = BATCH_PARALLEL,
    store: Storing = "shared",
    n_ctx: int | None = None,
    remote: StrPath | None = None,
    **defaults: Any,
) -> Table:
    """Answer every row of a pandas, polars or Arrow table, and return a table of that kind with the new columns.

    Args:
        llm: A `Llama`, or a model's path or name, as for `Engine`. A model that this call loads is freed as it ends.
        template: The user's message, with `{column}` for each row's value. Questions that name columns need none.
        ask: Questions by name. Each follows the template, which is computed once, and gets a column of that name.
        labels: The only answers. Each row gets its best, with a `confidence`. With `ask`, a dict of them by question.
        schema: A JSON schema for the answers. Each of its properties becomes a column. With `ask`, as for `labels`.
        calibrate: Whether to estimate the model's bias among the labels from all the rows, and take it out.
        probabilities: Whether each label's probability gets a column.
        examples: Messages that go between the system prompt and each row.
        resume: A file that keeps finished rows, so that a later call does only the rest.
        n_ctx: The context's size, for a path or a name.
        remote: A remote to fetch prompts from, as for `wrap`.
        defaults: Request fields for every row, such as `temperature=0`.
    """
    frame = _as_frame(table)
    if resume is not None and (Path(resume).is_dir() or not Path(resume).parent.is_dir()):
        raise LlamaKVError(f"cannot write {resume}; give resume a file in a folder that exists")
    messages = list(examples)
    _check_arguments(template, ask, messages)
    names = list(ask or ())
    label_sets = {name: _labels(each) for name, each in _for_each_question("labels", labels, names).items()}
    schemas = {name: _schema(each) for name, each in _for_each_question("schema", schema, names).items()}
    sampling = with_our_names(defaults)
    # Given both names, the request's own check says whether they agree.
    limit_name = "max_tokens" if "max_tokens" in sampling else "max_completion_tokens"
    has_limit = limit_name in sampling
    questions = make_questions(list((ask or {}).items()), label_sets, schemas)
    spec = JobSpec(
        job_template(template, questions),
        system,
        list(map(dict, messages)),
        schema=schemas.get(""),
        max_tokens=sampling.pop(limit_name, DEFAULT_MAX_TOKENS),
        labels=label_sets.get("", ()),
        sampling=sampling,
        questions=questions,
        is_calibrated=bool(calibrate),
    )
    if any(parse_body(each.from_text("?")).n > 1 for each in spec.by_question.values()):
        raise LlamaKVError("a table has room for one answer in each row; leave out `n`, or use llamakv.batch")
    used_columns = _used_columns(frame, spec)
    columns = list(map(str, frame.columns))
    answers = AnswerColumns(columns, spec, answer_column, is_table=True, is_flat=False, has_probabilities=probabilities)
    check_batch_options(parallel, store)

    path = None if resume is None else Path(resume)
    with (
        open_journal(path) as journal,
        closing(ModelLease(llm, int(parallel) + 1, n_ctx=n_ctx, remote=remote)) as lease,
    ):
        # Decide which of the saved rows are still this job's answers, and forget the others.
        model = lease.model
        earlier = migration.read_description(journal)
        if not has_limit:
            spec = replace(spec, max_tokens=default_token_limit(model.modelfile, earlier))
        chat = with_first_date(TemplateSettings(), earlier)
        now = _describe(model, spec, answers, chat)
        reruns = Reruns()
        if path and earlier and journal.has_answers():
            if changes := changed_settings(earlier, now):
                raise cannot_resume(path, changes[0].removesuffix(" (-n)"), "or delete it")
            outdated = migration.outdated_table_rows(journal, spec.from_text("?"), model, isinstance(llm, Llama))
            reruns = plan_reruns(earlier, now, outdated)
            reruns.note_outdated()
        journal.describe(now, forget=reruns.indexes(journal))

        totals = JobTotals(len(frame))
        rows = _unsaved(_rows(used_columns, spec), journal, totals)
        render = save_results if spec.is_calibrated else partial(_render, answers)
        batch = batch_settings(spec, parallel, store)
        with progress_display(shown=progress) as report, model_runner(model, chat, batch) as runner:
            RowLoop(journal, totals, render, report).run(rows, runner, chat)
        if totals.miss:
            warn_of_miss(totals.miss)
        new_columns = _new_columns(frame, _saved_values(journal, len(frame), spec, answers), answers)
    return cast(Table, frame.with_columns(*new_columns).to_native())


def _as_frame(table: object) -> Any:
    """Return the table as a frame of narwhals, which gives all three libraries one interface."""
    narwhals = table_library("narwhals", "map_table")
    try:
        frame = narwhals.from_native(table, eager_only=True, pass_through=True)
    except narwhals.exceptions.DuplicateError as error:
        raise LlamaKVError("the table has several columns of one name; rename all but one") from error
    if not isinstance(frame, narwhals.DataFrame):
        raise LlamaKVError(f"cannot map a {type(table).__name__}; give a pandas, polars or Arrow table")
    return frame


def _check_arguments(template: str | None, ask: object, examples: list[Any]) -> None:
    """Raise now, before a model is loaded, for arguments that would fail every row."""
    if template is None and ask is None:
        raise LlamaKVError("there is nothing to ask of the rows; give a template, or questions in ask")
    is_by_name = isinstance(ask, Mapping) and ask and all(isinstance(text, str) for text in (*ask, *ask.values()))
    if ask is not None and not is_by_name:
        raise LlamaKVError(f"ask is {ask!r:.80}; give a dict of questions by name, such as {{'topic': 'What is it?'}}")
    if not all(isinstance(example, Mapping) for example in examples):
        raise LlamaKVError('examples must be messages; write each as {"role": "user" or "assistant", "content": "..."}')


def _for_each_question(argument: str, given: Any, names: Sequence[str]) -> dict[str, Any]:
    """Return an argument's values by question. It is one value, or with questions, it may be a dict of them."""
    if given is None:
        return {}
    # A schema is a dict itself, but one with keywords, which in a dict by question could only be a question's name.
    is_one_schema = isinstance(given, Mapping) and argument == "schema" and SCHEMA_KEYWORDS & (given.keys() - names)
    is_by_name = names and isinstance(given, Mapping) and not is_one_schema
    return by_question(argument, list(given.items()) if is_by_name else [(None, given)], names)


def _labels(given: Any) -> tuple[str, ...]:
    if isinstance(given, str):
        raise LlamaKVError(f"labels is the text {given!r:.80}; give a list of them")
    if not (labels := tuple(given)):
        raise LlamaKVError("labels is empty; give two or more, or leave it out")
    return labels


def _schema(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise LlamaKVError(f"schema is {given!r:.80}; give a dict, such as a pydantic model's model_json_schema()")
    json_rule(given)
    return dict(given)


def _used_columns(frame: Any, spec: JobSpec) -> dict[str, Any]:
    """Return the series that the template reads, by name. The names of a pandas frame's columns need not be text."""
    names = {str(name): name for name in frame.columns}
    used = {}
    for placeholder in spec.column_names:
        name = column_of(placeholder, names)
        if name is None:
            raise missing_column(placeholder, names, "the table")
        used[name] = frame.get_column(names[name])
    return used


def _describe(model: Model, spec: JobSpec, answers: AnswerColumns, chat: TemplateSettings) -> JobDescription:
    """Return the description that a later call is compared with, to tell whether it may keep this call's rows."""
    identity = model.identity()
    settings = identity.settings if identity else {}
    fixed = fixed_settings_of(spec) | {
        "model": [settings["weights"], settings["adapters"]] if identity else None,
        "columns": answers.names,
        "KV cache types": [settings.get("key type"), settings.get("value type")],
        "exact mode": model.is_exact,
    }
    return JobDescription(
        # Tuples and numpy's values must compare equal to what the journal gives back.
        fixed=json.loads(json.dumps(fixed, default=json_value)),
        max_tokens=int(spec.max_tokens) if spec.max_tokens and spec.max_tokens > 0 else None,
        context=int(model.context_tokens),
        date=str(chat.date),
        modelfile=modelfile_hash(model.modelfile),
    )


def _rows(columns: Mapping[str, Any], spec: JobSpec) -> Iterator[Row]:
    """Yield each row with only the columns that the template reads, so that the others may change."""
    # Each library has its own values for what is missing, so the library is asked.
    cells = (zip(series.to_list(), series.is_null().to_list(), strict=True) for series in columns.values())
    for index, row in enumerate(zip(*cells, strict=True)):
        record = {name: None if is_null else value for name, (value, is_null) in zip(columns, row, strict=True)}
        yield make_row(index, index, record, spec.from_template)


def _unsaved(rows: Iterator[Row], journal: Journal, totals: JobTotals) -> Iterator[Row]:
    """Yield the rows that the journal lacks, or has for other values. Count the others as kept."""
    for row in rows:
        saved = journal.get(row.index)
        if saved and row.has_digest(saved.digest):
            totals.kept += 1
        else:
            yield row


def _render(answers: AnswerColumns, row: Row, results: RowResults) -> bytes:
    return json.dumps(answers.typed_values(results, row.line)).encode()


def _saved_values(journal: Journal, count: int, spec: JobSpec, answers: AnswerColumns) -> list[dict[str, Any]]:
    """Return the new values of the first `count` rows, each by its column's name."""
    if spec.is_calibrated:
        rows = CalibratedRows(journal, count, spec.label_sets)
        for question, bias in rows.biases.items():
            if bias.caveat:
                logging.getLogger(__name__).warning("calibration of %s: %s", question or "the labels", bias.caveat)
        return [answers.typed_values(results, index) for index, results in enumerate(rows)]
    return [json.loads(saved.text) for saved in islice(journal.consecutive_rows(), count)]


def _new_columns(frame: Any, rows: list[dict[str, Any]], answers: AnswerColumns) -> list[Any]:
    """Return the saved answers as typed series, of the same library as `frame`."""
    narwhals = table_library("narwhals", "map_table")
    types = {
        "integer": narwhals.Int64,
        "number": narwhals.Float64,
        "boolean": narwhals.Boolean,
        "string": narwhals.String,
    }
    library = frame.implementation
    columns = []
    for name, kind, labels in answers.columns.values():
        values = [row[name] for row in rows]
        if library.is_pandas_like():
            series = library.to_native_namespace().Series(values, frame.to_native().index, _PANDAS_TYPES[kind], name)
            columns.append(narwhals.from_native(series, series_only=True))
        else:
            dtype = types.get(kind) or narwhals.Struct(dict.fromkeys(map(str, labels), narwhals.Float64()))
            columns.append(narwhals.new_series(name, values, dtype, backend=library))
    return columns
