"""`llamakv.batch`: a scheduler on the caller's thread, given each window in the order that shares the most."""

import json
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from llama_cpp import Llama

from llamakv.api.completions import Json
from llamakv.api.synonyms import with_defaults
from llamakv.conversation.schemas import schema_of
from llamakv.engine.own_handler import HandlerChat
from llamakv.engine.planning import plan
from llamakv.engine.scheduler import Scheduler, check_parallel
from llamakv.engine.waves import staged_waves
from llamakv.engine.windows import PreparedRow, Rows, Window, error_result, read_windows
from llamakv.errors import LlamaKVError
from llamakv.request import Done, Failed, Request
from llamakv.settings import BATCH_PARALLEL, Storing
from llamakv.wrapper.llama import CachedLlama, model_of, runner_of, wrap

_Choices = dict[Request, tuple[PreparedRow, int]]
"""Each request's row, and the number of its choice there."""


def batch(
    llm: Llama,
    requests: Iterable[Mapping[str, Any]],
    parallel: int = BATCH_PARALLEL,
    *,
    store: Storing = "shared",
    **defaults: Any,
) -> Iterator[Json]:
    """Answer many requests together, and yield the results in input order.

    Args:
        llm: It is wrapped with the default settings if it is not wrapped yet.
        requests: Dicts of `create_completion` or `create_chat_completion` arguments. One that fails yields
            `{"error": {"message": ..., "type": ...}}`, and the rest go on.
        parallel: How many rows decode at once.
        store: What goes into the cache: the prefixes that rows share, "all" rows, or "none".
        defaults: Arguments for every request that does not give its own, such as `max_tokens=32`.
    """
    if isinstance(requests, Mapping | str):
        raise LlamaKVError(f"requests is one {type(requests).__name__}; give a list of dicts")
    wrapped = llm if isinstance(llm, CachedLlama) else wrap(llm)
    rows = enumerate(with_defaults(each, defaults) if isinstance(each, Mapping) else each for each in requests)
    return _in_order(run_unordered(wrapped, rows, parallel=parallel, store=store))


def run_unordered(
    llm: CachedLlama, rows: Rows, *, parallel: int = BATCH_PARALLEL, store: Storing = "shared"
) -> Generator[tuple[int, Json], None, None]:
    """Yields each row's index and result. A window's rows all finish before the next is read."""
    parallel = check_parallel(parallel)
    if store not in ("shared", "all", "none"):
        raise LlamaKVError(f'store is {store!r}; give "shared", "all" or "none"')
    return _BatchRun(llm, parallel, store).run(rows)


def _in_order(results: Iterator[tuple[int, Json]]) -> Iterator[Json]:
    early: dict[int, Json] = {}
    due = 0
    for index, result in results:
        early[index] = result
        while due in early:
            yield early.pop(due)
            due += 1


class _BatchRun:
    def __init__(self, llm: CachedLlama, parallel: int, storing: Storing) -> None:
        self._llm = llm
        self._model = model_of(llm)
        self._parallel = parallel
        self._storing = storing
        # Once any part of a job has run inside `private()`, the rest of it stores nothing either.
        self._is_private = self._model.watch_privacy()
        self._scheduler: Scheduler | None = None

    def run(self, rows: Rows) -> Generator[tuple[int, Json], None, None]:
        runner_of(self._llm).probe_once()
        try:
            for window in read_windows(self._llm, rows):
                yield from window.errors
                for row in window.rows:
                    if row.exchange is None:
                        yield row.index, self._run_alone(row)
                yield from self._run_together(window)
        finally:
            if self._scheduler:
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
        """Splits a window into runs of requests that start together. Only a seeded window needs more than one."""
        stores = self._storing != "none" and not self._is_private() and self._model.store.accepts_entries
        # Where nothing is stored, every run meets the same cache, and so repeats without any staging.
        if not (stores and all(request.is_repeatable for request in choices)):
            yield choices
            return
        for wave in staged_waves(list(choices), self._model.context_tokens):
            yield {replace(request, staging=staging): choices[request] for request, staging in wave}

    def _run_wave(self, scheduler: Scheduler, choices: _Choices) -> Iterator[tuple[int, Json]]:
        for request in choices:
            scheduler.add(request)
        while scheduler.has_work:
            for request, event in scheduler.step():
                row, choice = choices[request]
                if row.has_failed or row.exchange is None:
                    continue
                if isinstance(event, Failed):
                    row.has_failed = True
                    for other in (each for each, (owner, _) in choices.items() if owner is row and each is not request):
                        scheduler.cancel(other)
                    yield row.index, error_result(event.error)
                    continue
                row.exchange.response.take(choice, event)
                if isinstance(event, Done) and row.exchange.response.is_complete:
                    yield row.index, _checked(row, row.exchange.response.whole())

    def _planned(self, window: Window) -> _Choices:
        planned = {}
        for group in window.by_adapters():
            for placed in plan([request.prompt.tokens for _, _, request in group]):
                row, choice, request = group[placed.prompt]
                hints: dict[str, Any] = {
                    "branches": placed.branches,
                    "shared_tokens": placed.shared_tokens,
                    "staging": None,
                }
                planned[replace(request, storing=self._storing, is_private=self._is_private(), **hints)] = row, choice
        return planned

    def _run_alone(self, row: PreparedRow) -> Json:
        results: list[Json] = []
        try:
            stores = self._storing != "none" and not self._is_private()
            HandlerChat(self._llm, row.body, stores=stores).run(results.append)
            return _checked(row, results[0])
        except Exception as error:
            self._model.check_open()
            return error_result(error)


def _checked(row: PreparedRow, result: Json) -> Json:
    """Nobody reads each row's finish reason, so JSON that was cut off is an error."""
    wants_json = schema_of(row.body.response_format) is not None
    cut_off = next((choice for choice in result["choices"] if wants_json and not _is_whole_json(choice)), None)
    if cut_off is None:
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
