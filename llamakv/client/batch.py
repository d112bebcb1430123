"""`llamakv.batch`: answers many requests on the caller's thread, in the order that shares the most.

Rows are checked, rendered and planned a window at a time, which bounds memory whatever the length of the job.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from llamakv.client.llama_adapter import HandlerChat, ModelLease, ModelSource, needs_own_handler
from llamakv.engine.planning import plan, staged_waves
from llamakv.engine.scheduler import Scheduler, check_parallel
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.llamacpp.adapters import adapter_settings
from llamakv.model import Model
from llamakv.output.schemas import schema_of
from llamakv.output.validation import InvalidAnswerError
from llamakv.protocols.bodies import ChatBody, CompletionBody, parse_body, with_defaults
from llamakv.protocols.completions import Json
from llamakv.protocols.prepare import PreparedRequest, prepare
from llamakv.request import Done, Failed, Request, Started
from llamakv.reuse.misses import MissExplainer, warn_of_miss
from llamakv.settings import BATCH_PARALLEL, WINDOW_ROWS, Storing, TemplateSettings

Rows = Iterable[tuple[int, object]]

_WINDOW_TOKENS = 4 * 2**20
# A rendered image keeps its pixels, which take about 50 KB for each cell.
_WINDOW_MEDIA_CELLS = 8192


def batch(
    llm: ModelSource,
    requests: Iterable[Mapping[str, Any]],
    parallel: int = BATCH_PARALLEL,
    *,
    store: Storing = "shared",
    n_ctx: int | None = None,
    remote: StrPath | None = None,
    **defaults: Any,
) -> Iterator[Json]:
    """Answer many requests together, and yield the results in input order.

    Args:
        llm: A `Llama`, or a model's path or name, as for `Engine`. A model that is loaded here is freed at the end.
        requests: Dicts of `create_completion` or `create_chat_completion` arguments. One that fails yields
            `{"error": {"message": ..., "type": ...}}`, and the rest go on.
        parallel: How many rows decode at once.
        store: What goes into the cache: the prefixes that rows share, "all" rows, or "none".
        n_ctx: The context's size, for a path or a name.
        remote: A remote to fetch prompts from, as for `wrap`.
        defaults: Arguments for every request that does not give its own, such as `max_tokens=32`.
    """
    if isinstance(requests, Mapping | str):
        raise LlamaKVError(f"requests is one {type(requests).__name__}; give a list of dicts")
    check_batch_options(parallel, store)
    rows = enumerate(with_defaults(each, defaults) if isinstance(each, Mapping) else each for each in requests)
    lease = ModelLease(llm, int(parallel) + 1, n_ctx=n_ctx, remote=remote)
    results = run_unordered(lease.model, rows, TemplateSettings(), BatchSettings(int(parallel), store))
    return _in_order(results, lease)


def check_batch_options(parallel: int, store: Storing) -> None:
    check_parallel(parallel)
    if store not in ("shared", "all", "none"):
        raise LlamaKVError(f'store is {store!r}; give "shared", "all" or "none"')


@dataclass(frozen=True)
class BatchSettings:
    """How a batch runs its rows. `parallel` and `store` are as for `batch`."""

    parallel: int = BATCH_PARALLEL
    store: Storing = "shared"
    questions: int = 1
    """How many consecutive indexes ask about one text. What only they share does not count as shared for `store`."""
    scores_every_label: bool = False
    """See `Request.scores_every_label`."""


def run_unordered(
    model: Model,
    rows: Rows,
    template: TemplateSettings,
    settings: BatchSettings,
    *,
    on_miss: Callable[[str], None] = warn_of_miss,
) -> Generator[tuple[int, Json], None, None]:
    """Yield each row's index and result as it finishes. A window's rows all finish before the next is read.

    `on_miss` hears the reason for the first row that loses a long stored prefix.
    """
    return _BatchRun(model, settings, MissExplainer(model, template, on_miss)).run(rows, template)


def _in_order(results: Generator[tuple[int, Json], None, None], lease: ModelLease) -> Iterator[Json]:
    """Yield the results by their indexes, and then give the model back."""
    early: dict[int, Json] = {}
    due = 0
    with closing(lease), closing(results):
        for index, result in results:
            early[index] = result
            while due in early:
                yield early.pop(due)
                due += 1


@dataclass(eq=False)
class PreparedRow:
    """One row of a batch, checked and rendered."""

    index: int
    body: ChatBody | CompletionBody
    prepared: PreparedRequest | None
    """The row's requests and their response. None means a chat that needs the model's own handler."""
    has_failed: bool = False

    @property
    def requests(self) -> list[Request]:
        return self.prepared.requests if self.prepared else []


@dataclass
class Window:
    """The rows that are planned and run together, and the results of those that could not be prepared."""

    rows: list[PreparedRow] = field(default_factory=list)
    errors: list[tuple[int, Json]] = field(default_factory=list)
    _tokens: int = 0
    _media_cells: dict[int, int] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        is_heavy = self._tokens >= _WINDOW_TOKENS or sum(self._media_cells.values()) >= _WINDOW_MEDIA_CELLS
        return is_heavy or len(self.rows) + len(self.errors) >= WINDOW_ROWS

    def add(self, row: PreparedRow) -> None:
        self.rows.append(row)
        for request in row.requests:
            self._tokens += len(request.prompt.tokens)
            self._media_cells |= {id(chunk): chunk.cells for chunk in request.prompt.media.values()}

    def by_adapters(self) -> list[list[tuple[PreparedRow, int, Request]]]:
        """Group the requests by their adapters. Each comes with its row and the number of its choice."""
        groups = defaultdict(list)
        for row in self.rows:
            for choice, request in enumerate(row.requests):
                groups[repr(adapter_settings(request.adapters))].append((row, choice, request))
        return list(groups.values())


def error_result(error: Exception) -> Json:
    """Return the result that stands in for the answer of a row that failed."""
    kind = "invalid_request_error" if isinstance(error, LlamaKVError) else "server_error"
    if isinstance(error, InvalidAnswerError):
        kind = "invalid_answer"
    message = str(error) if isinstance(error, LlamaKVError) else f"{type(error).__name__}: {error}"
    return {"error": {"message": message, "type": kind}}


def read_windows(model: Model, rows: Rows, template: TemplateSettings) -> Iterator[Window]:
    """Prepare the rows, and yield them in windows. The template's date stays that of the first row."""
    window, template = Window(), template.dated()
    for index, fields in rows:
        model.check_open()
        try:
            window.add(_prepared(model, index, fields, template))
        except Exception as error:
            window.errors.append((index, error_result(error)))
        if window.is_full:
            yield window
            window = Window()
    if window.rows or window.errors:
        yield window


def _prepared(model: Model, index: int, fields: object, template: TemplateSettings) -> PreparedRow:
    body = parse_body(fields)
    if body.stream:
        raise LlamaKVError("`stream` is not supported in a batch; leave it out")
    prepared = None if needs_own_handler(model, body, template) else prepare(model, body, template)
    return PreparedRow(index, body, prepared)


_Choices = dict[Request, tuple[PreparedRow, int]]
"""Each request's row, and the number of its choice there."""


class _BatchRun:
    """One run of a batch. It makes its scheduler when the first window needs one, and keeps it for the rest."""

    def __init__(self, model: Model, settings: BatchSettings, misses: MissExplainer) -> None:
        self._model = model
        self._misses = misses
        self._settings = settings
        self._parallel = settings.parallel
        self._storing = settings.store
        # Once any part of a job has run inside `private()`, the rest of it stores nothing either.
        self._is_private = self._model.watch_privacy()
        self._scheduler: Scheduler | None = None

    def run(self, rows: Rows, template: TemplateSettings) -> Generator[tuple[int, Json], None, None]:
        try:
            for window in read_windows(self._model, rows, template):
                yield from window.errors
                for row in window.rows:
                    if row.prepared is None:
                        yield row.index, self._run_alone(row)
                yield from self._run_together(window)
        finally:
            # A batch that was left unfinished may be closed while Python exits, when nothing can be written any more.
            if self._scheduler and not sys.is_finalizing():
                self._scheduler.close()

    def _run_together(self, window: Window) -> Iterator[tuple[int, Json]]:
        choices = self._planned(window)
        if not choices:
            return
        # A recurrent model's state is allocated for every sequence, so a small job asks for few.
        parallel = self._parallel if window.is_full else min(self._parallel, len(choices))
        self._scheduler = scheduler = self._scheduler or Scheduler(self._model, parallel)
        for wave in self._waves(choices):
            yield from self._run_wave(scheduler, wave)

    def _waves(self, choices: _Choices) -> Iterator[_Choices]:
        """Split a window into runs of requests that start together. Only a seeded window needs more than one."""
        stores = self._storing != "none" and not self._is_private() and self._model.store.accepts_entries
        # Where nothing is stored, every run meets the same cache, and so repeats without any staging.
        if not (stores and all(request.is_repeatable for request in choices)):
            yield choices
            return
        for wave in staged_waves(list(choices), self._model.context_tokens):
            yield {replace(request, staging=staging): choices[request] for request, staging in wave}

    def _run_wave(self, scheduler: Scheduler, choices: _Choices) -> Iterator[tuple[int, Json]]:
        """Step the scheduler until these requests have ended, and yield each row's result when it is complete."""
        for request in choices:
            scheduler.add(request)
        while scheduler.has_work:
            for request, event in scheduler.step():
                row, choice = choices[request]
                if row.has_failed or row.prepared is None:
                    continue
                if isinstance(event, Failed):
                    row.has_failed = True
                    for other in (each for each, (owner, _) in choices.items() if owner is row and each is not request):
                        scheduler.cancel(other)
                    yield row.index, error_result(event.error)
                    continue
                if isinstance(event, Started):
                    self._misses.tell_of_request(request, event)
                row.prepared.response.take(choice, event)
                if isinstance(event, Done) and row.prepared.response.is_complete:
                    yield row.index, _checked(row, row.prepared.response.whole())

    def _planned(self, window: Window) -> _Choices:
        """Return a window's requests in the order to run them, each told which prefixes it shares with others."""
        planned = {}
        questions = self._settings.questions
        for group in window.by_adapters():
            shared_by_texts = _shared_by_texts(group, questions) if questions > 1 else None
            for placed in plan([request.prompt.tokens for _, _, request in group]):
                row, choice, request = group[placed.prompt]
                if request.scores_prompt:  # The first token that differs is scored by the logits of the one before.
                    placed = placed._replace(branches=tuple(branch - 1 for branch in placed.branches))
                shared_tokens = placed.shared_tokens
                # A seeded request reuses only what it has stored.
                if shared_by_texts and not request.is_repeatable:
                    shared_tokens = min(shared_tokens, shared_by_texts[row.index // questions])
                request = replace(
                    request,
                    storing=self._storing,
                    is_private=self._is_private(),
                    branches=placed.branches,
                    shared_tokens=shared_tokens,
                    scores_every_label=self._settings.scores_every_label,
                    staging=None,
                )
                planned[request] = row, choice
        return planned

    def _run_alone(self, row: PreparedRow) -> Json:
        """Answer a row through the model's own chat handler."""
        results: list[Json] = []
        try:
            stores = self._storing != "none" and not self._is_private()
            HandlerChat(self._model, row.body, stores=stores).run(results.append)
            return _checked(row, results[0])
        except Exception as error:
            self._model.check_open()
            return error_result(error)


def _shared_by_texts(group: list[tuple[PreparedRow, int, Request]], questions: int) -> dict[int, int]:
    """Return how many tokens each text shares with the others, by its number. One question stands for each."""
    prompts = {row.index // questions: request.prompt.tokens for row, _, request in group}
    numbers = list(prompts)
    return {numbers[placed.prompt]: placed.shared_tokens for placed in plan(list(prompts.values()))}


def _checked(row: PreparedRow, result: Json) -> Json:
    """Return the result, or an error if its JSON was cut off, since nobody reads each row's finish reason."""
    if schema_of(row.body.response_format) is None or all(map(_is_whole_json, result["choices"])):
        return result
    message = (
        f"the JSON was cut off after {result['usage']['completion_tokens']} tokens by the token limit; raise max_tokens"
    )
    return {"error": {"message": message, "type": "incomplete_json"}}


def _is_whole_json(choice: Json) -> bool:
    if choice["finish_reason"] == "tool_calls":
        return True
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    try:
        value = json.loads(text or "", strict=False)
    except (ValueError, RecursionError):
        return False
    # A number that was cut off still parses.
    return choice["finish_reason"] != "length" or not isinstance(value, int | float) or isinstance(value, bool)
