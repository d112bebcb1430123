"""`llamakv.map_table`."""

import datetime
import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from llamakv.client.batch import check_batch_options, run_unordered
from llamakv.client.llama_adapter import ModelLease, ModelSource
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.jobs.answers import AnswerColumns, Shape
from llamakv.jobs.columns import RowTemplate, column_of, json_value, missing_column
from llamakv.jobs.journal import Journal, Outcome, SavedRow, open_journal
from llamakv.jobs.loop import JobTotals, progress_display
from llamakv.jobs.migration import changes_of_model, reason_to_run_again
from llamakv.jobs.resume import ANSWER_RULES, changed_parts, note_outdated, recipe_parts, template_parts, token_limit
from llamakv.jobs.rows import Row
from llamakv.jobs.sources import table_library
from llamakv.jobs.spec import DEFAULT_MAX_TOKENS, JobSpec, RequestFields
from llamakv.model import Model
from llamakv.output.schemas import json_rule
from llamakv.protocols.bodies import parse_body, with_our_names
from llamakv.settings import BATCH_PARALLEL, Storing, TemplateSettings

Table = TypeVar("Table")


def map_table(
    llm: ModelSource,
    table: Table,
    *,
    template: str,
    labels: Sequence[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    system: str | None = None,
    examples: Sequence[Mapping[str, Any]] = (),
    answer_column: str | None = None,
    resume: StrPath | None = None,
    progress: bool = True,
    parallel: int = BATCH_PARALLEL,
    store: Storing = "shared",
    n_ctx: int | None = None,
    **defaults: Any,
) -> Table:
    """Answer every row of a pandas, polars or Arrow table, and return a table of that kind with the new columns.

    Args:
        llm: A `Llama`, or a model's path or name, as for `Engine`.
        template: The user's message, with `{column}` for each row's value.
        labels: The only answers. Each row gets its best, with a `confidence`.
        schema: A JSON schema for the answers. Each of its properties becomes a column.
        examples: Messages that go between the system prompt and each row.
        resume: A file that keeps finished rows, so that a later call does only the rest.
        n_ctx: The context's size, for a path or a name.
        defaults: Request fields for every row, such as `temperature=0`.
    """
    narwhals = table_library("narwhals", "map_table")
    try:
        frame = narwhals.from_native(table, eager_only=True, pass_through=True)
    except narwhals.exceptions.DuplicateError as error:
        raise LlamaKVError("the table has several columns of one name; rename all but one") from error
    if not isinstance(frame, narwhals.DataFrame):
        raise LlamaKVError(f"cannot map a {type(table).__name__}; give a pandas, polars or Arrow table")
    if isinstance(labels, str):
        raise LlamaKVError(f"labels is the text {labels!r:.80}; give a list of them")
    if schema is not None and not isinstance(schema, Mapping):
        raise LlamaKVError(f"schema is {schema!r:.80}; give a dict, such as a pydantic model's model_json_schema()")
    if resume is not None and (Path(resume).is_dir() or not Path(resume).parent.is_dir()):
        raise LlamaKVError(f"cannot write {resume}; give resume a file in a folder that exists")
    examples = list(examples)
    if not all(isinstance(example, Mapping) for example in examples):
        raise LlamaKVError('examples must be messages; write each as {"role": "user" or "assistant", "content": "..."}')
    defaults = with_our_names(defaults)
    # Given both names, the request's own check says whether they agree.
    limit = defaults.pop("max_tokens" if "max_tokens" in defaults else "max_completion_tokens", DEFAULT_MAX_TOKENS)
    row_template = RowTemplate(template)
    shapes: RequestFields = {
        "schema": None if schema is None else dict(schema),
        "labels": () if labels is None else tuple(labels),
    }
    recipe = JobSpec(row_template, system, list(map(dict, examples)), max_tokens=limit, sampling=defaults, **shapes)
    if labels is not None and not recipe.labels:
        raise LlamaKVError("labels is empty; give two or more, or leave it out")
    if parse_body(recipe.from_text("?")).n > 1:
        raise LlamaKVError("a table has room for one answer in each row; leave out `n`, or use llamakv.batch")
    json_rule(schema or {})
    names = {str(name): name for name in frame.columns}
    used = [column_of(name, names) or _refuse(name, names) for name in row_template.names]
    answers = AnswerColumns(names, recipe, Shape(is_table=True, is_flat=False), answer_column)
    check_batch_options(parallel, store)

    def rows() -> Iterator[Row]:
        columns = [frame.get_column(names[name]) for name in used]
        # Each library has its own values for what is missing.
        cells = zip(*(zip(each.to_list(), each.is_null().to_list(), strict=True) for each in columns), strict=True)
        for index, row in enumerate(cells):
            record = {name: None if is_null else value for name, (value, is_null) in zip(used, row, strict=True)}
            try:
                yield Row(index, index, record, False, recipe.from_text(row_template.render(record)), None)
            except LlamaKVError as error:
                yield Row(index, index, record, False, {}, str(error))

    with (
        open_journal(None if resume is None else Path(resume)) as journal,
        closing(ModelLease(llm, n_ctx=n_ctx)) as lease,
    ):
        date = _begin(journal, lease.model, recipe, answers, resume)
        with progress_display(shown=progress) as report:
            totals = JobTotals(len(frame))
            with closing(
                _run(lease.model, TemplateSettings(date=date), journal, rows(), totals, parallel, store)
            ) as results:
                for row, digest, result in results:
                    text = json.dumps(answers.typed(answers.values(result, row.line))).encode()
                    journal.put(row.index, SavedRow(totals.add(row, result), digest, text))
                    report(totals)
        saved = [json.loads(entry.text) for entry, _ in zip(journal.run_from(0), range(len(frame)), strict=False)]
    new = (
        _column(narwhals, frame, name, [row[name] for row in saved], answers.type_of(field), recipe.labels)
        for field, name in answers.names.items()
    )
    native: Table = frame.with_columns(*new).to_native()
    return native


def _refuse(name: str, columns: Mapping[str, Any]) -> str:
    raise missing_column(name, columns, "the table")


def _begin(
    journal: Journal, model: Model, recipe: JobSpec, answers: AnswerColumns, path: StrPath | None
) -> datetime.date:
    """Refuse a job that has changed, forget the rows that must run again, and return the day that the job is dated."""
    identity, template = model.identity(), TemplateSettings()
    settings = identity.settings if identity else {}
    weights = identity and [settings["weights"], settings["adapters"]]
    limit = recipe.max_tokens if (recipe.max_tokens or 0) > 0 else None
    earlier = journal.description()
    has_answers = journal.count(better_than=Outcome.FAILED)
    first_date = earlier.get("model", {}).get("date") if earlier and has_answers else None
    description = {
        "fixed": recipe_parts(recipe) | {"model": weights, "columns": answers.names},
        "model": {
            "date": str(template.date or first_date or template.dated().date),
            "KV cache types": [settings.get("key type"), settings.get("value type")],
            "exact mode": "exact" in settings,
            **template_parts(template),
        },
        "max_tokens": limit,
        "rules": ANSWER_RULES,
    }
    now = json.loads(json.dumps(description, default=json_value))
    before = earlier or now
    changes = changed_parts(before["fixed"], now["fixed"])
    if "model" in before:
        changes += changed_parts(before["model"], now["model"])
    if token_limit(now) < token_limit(before):
        changes.append("token limit")
    if changes and has_answers:
        raise LlamaKVError(
            f"cannot resume {path}: the {changes[0]} changed since it was begun; undo that, or delete it"
        )
    drop_from = Outcome.CUT_OFF if token_limit(now) > token_limit(before) else Outcome.FAILED
    outdated = {}
    if "rules" not in before:
        model_changes, request = changes_of_model(model), recipe.from_text("?")
        for index, entry in journal.rows(better_than=drop_from):
            answer = json.loads(entry.text)[answers.names["answer"]]
            if reason := reason_to_run_again(request, answer, model_changes):
                outdated[index] = reason
        note_outdated(outdated.values())
    journal.begin(now, drop_from=drop_from, limit=None, outdated=outdated)
    return datetime.date.fromisoformat(now["model"]["date"])


def _run(
    model: Model,
    template: TemplateSettings,
    journal: Journal,
    rows: Iterator[Row],
    totals: JobTotals,
    parallel: int,
    store: Storing,
) -> Generator[tuple[Row, bytes, RequestFields], None, None]:
    """The results of the rows that the journal lacks, or has for other values."""
    running: dict[int, tuple[Row, bytes]] = {}

    def requests() -> Iterator[tuple[int, object]]:
        for row in rows:
            if (entry := journal.get(row.index)) and row.has_digest(entry.digest):
                totals.kept += 1
            else:
                running[row.index] = row, row.digest
                yield row.index, row.request

    with closing(run_unordered(model, requests(), template, parallel=parallel, store=store)) as results:
        for index, result in results:
            row, digest = running.pop(index)
            if row.problem:
                result = {"error": {"message": row.problem, "type": "invalid_request_error"}}
            yield row, digest, result


def _column(narwhals: Any, frame: Any, name: str, values: list[Any], kind: str, labels: Sequence[str]) -> Any:
    types = {
        "integer": narwhals.Int64,
        "number": narwhals.Float64,
        "boolean": narwhals.Boolean,
        "string": narwhals.String,
        "object": narwhals.Struct(dict.fromkeys(map(str, labels), narwhals.Float64())),
    }
    if frame.implementation.is_pandas_like():
        # Its usual types have no missing value.
        own = {"integer": "Int64", "number": "float64", "boolean": "boolean", "string": "string"}.get(kind, "object")
        series = frame.implementation.to_native_namespace().Series(values, frame.to_native().index, own, name)
        return narwhals.from_native(series, series_only=True)
    return narwhals.new_series(name, values, types[kind], backend=frame.implementation)
