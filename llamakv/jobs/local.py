"""Running rows on a model in this process."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from llamakv.engine.batch import run_unordered
from llamakv.engine.estimating import Estimate, estimate, measure_speed
from llamakv.jobs.answers import Result
from llamakv.jobs.job import ERRORS_SHOWN, Runner
from llamakv.jobs.recipe import RequestFields
from llamakv.jobs.rows import Row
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

        def run(requests: Iterable[tuple[int, RequestFields]]) -> Iterator[tuple[int, Result]]:
            # An interrupted run must free its context before the model goes.
            latest.close()
            results = run_unordered(llm, requests, parallel=settings.parallel, store=settings.store)
            return latest.enter_context(closing(results))

        yield run


def dry_run(left: Iterable[Row], settings: RunSettings) -> Estimate:
    """What the job would decode, bad rows included. Errors are listed by line."""
    errors: list[tuple[int, str]] = []
    rows = unreadable = 0

    def requests() -> Iterator[tuple[int, RequestFields]]:
        nonlocal rows, unreadable
        for row in left:
            rows += 1
            if row.problem is None:
                yield row.line, row.request
                continue
            unreadable += 1
            if len(errors) < ERRORS_SHOWN:
                errors.append((row.line, row.problem))

    with closing(load_model(settings.model, settings.cache)) as llm:
        found = estimate(llm, requests())
        found.speed = measure_speed(llm, settings.parallel) if found.prompt_tokens else None
    errors = sorted(errors + found.errors)[:ERRORS_SHOWN]
    return replace(found, rows=rows, errors=errors, error_count=found.error_count + unreadable)
