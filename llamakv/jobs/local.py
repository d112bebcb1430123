"""Runs a job's rows on a model in this process."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from llamakv.client.batch import BatchSettings, run_unordered
from llamakv.jobs.answers import Result
from llamakv.jobs.loop import MISS, IndexedRequest, Runner
from llamakv.jobs.spec import JobSpec
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.settings import BATCH_PARALLEL, CacheSettings, ModelSettings, Storing, TemplateSettings


@dataclass(frozen=True)
class RunSettings:
    """What a runner needs: the model, the cache, how many rows decode at once, and what they add to the cache."""

    model: ModelSettings
    cache: CacheSettings
    parallel: int = BATCH_PARALLEL
    store: Storing = "shared"
    spec: JobSpec = field(default_factory=JobSpec)


def batch_settings(spec: JobSpec, parallel: int, store: Storing) -> BatchSettings:
    """Return how the engine is to run the requests of a job with this spec."""
    # Calibration can raise an improbable label, whose probability must then be more than an estimate.
    return BatchSettings(int(parallel), store, len(spec.by_question), scores_every_label=spec.is_calibrated)


@contextmanager
def local_runner(settings: RunSettings) -> Iterator[Runner]:
    """Load the model, and yield a runner on it. The model is freed afterwards."""
    batch = batch_settings(settings.spec, settings.parallel, settings.store)
    with (
        closing(load_model(settings.model, settings.cache, parallel=settings.parallel + 1)) as model,
        model_runner(model, settings.model.template, batch) as runner,
    ):
        yield runner


@contextmanager
def model_runner(model: Model, template: TemplateSettings, batch: BatchSettings) -> Iterator[Runner]:
    """Yield a runner on a loaded model. Each call of the runner ends the one before it."""
    # An interrupted run must free its context before the model is freed.
    with ExitStack() as latest_run:

        def run(requests: Iterable[IndexedRequest]) -> Iterator[tuple[int, Result]]:
            latest_run.close()
            misses: list[str] = []
            results = run_unordered(model, requests, template, batch, on_miss=misses.append)
            latest_run.enter_context(closing(results))
            # The reason travels with a result, since this may be a worker on another machine.
            return ((index, result | {MISS: misses.pop()} if misses else result) for index, result in results)

        yield run
