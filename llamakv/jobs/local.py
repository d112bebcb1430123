"""Running rows on a model in this process."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from llamakv.engine.batch import run_unordered
from llamakv.engine.estimating import Estimate, estimate
from llamakv.jobs.job import ERRORS_SHOWN, Runner
from llamakv.jobs.output import Result
from llamakv.jobs.recipe import Arguments
from llamakv.jobs.rows import Input
from llamakv.loading import load_model
from llamakv.settings import BATCH_PARALLEL, CacheSettings, ModelSettings, Storing


@dataclass(frozen=True)
class RunSettings:
    model: ModelSettings
    cache: CacheSettings
    parallel: int = BATCH_PARALLEL
    store: Storing = "shared"


@contextmanager
def local_runner(settings: RunSettings) -> Iterator[Runner]:
    with closing(load_model(settings.model, settings.cache)) as llm, ExitStack() as latest:

        def run(requests: Iterable[tuple[int, Arguments]]) -> Iterator[tuple[int, Result]]:
            # An interrupted run must free its context before the model goes.
            latest.close()
            results = run_unordered(llm, requests, parallel=settings.parallel, store=settings.store)
            return latest.enter_context(closing(results))

        yield run


def dry_run(source: Input, settings: RunSettings, limit: int | None) -> Estimate:
    """What the job would decode, bad rows included. Errors are listed by line."""
    errors: list[tuple[int, str]] = []
    rows = unreadable = 0

    def requests() -> Iterator[tuple[int, Arguments]]:
        nonlocal rows, unreadable
        for row in islice(source, limit):
            rows += 1
            if row.problem is None:
                yield row.line, row.request
                continue
            unreadable += 1
            if len(errors) < ERRORS_SHOWN:
                errors.append((row.line, row.problem))

    with closing(load_model(settings.model, settings.cache)) as llm:
        found = estimate(llm, requests())
    errors = sorted(errors + found.errors)[:ERRORS_SHOWN]
    return replace(found, rows=rows, errors=errors, error_count=found.error_count + unreadable)
