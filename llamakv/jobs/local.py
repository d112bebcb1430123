"""Runs a job's rows on a model in this process, or for `--dry-run`, estimates what that would decode."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import numpy as np

from llamakv.cache import kinds
from llamakv.cache.prefix.match import PrefixKeys
from llamakv.client.batch import Rows, read_windows, run_unordered
from llamakv.engine.planning import plan
from llamakv.jobs.answers import Result
from llamakv.jobs.loop import ERRORS_SHOWN, MISS, IndexedRequest, Runner
from llamakv.jobs.rows import Row
from llamakv.llamacpp.batch import TokenSpan
from llamakv.llamacpp.context import SlotRequest
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.request import Request
from llamakv.settings import BATCH_PARALLEL, CacheSettings, ModelSettings, Storing, TemplateSettings

# An estimate's memory must not grow with the rows. A job, too, has only the latest shared prefixes at hand.
_REMEMBERED_PREFIXES = 20_000
_PROBE_TOKENS = 128


@dataclass(frozen=True)
class RunSettings:
    """What a runner needs: the model, the cache, how many rows decode at once, and what they add to the cache."""

    model: ModelSettings
    cache: CacheSettings
    parallel: int = BATCH_PARALLEL
    store: Storing = "shared"


@contextmanager
def local_runner(settings: RunSettings) -> Iterator[Runner]:
    """Load the model, and yield a runner on it. The model is freed afterwards."""
    with (
        closing(load_model(settings.model, settings.cache, parallel=settings.parallel + 1)) as model,
        model_runner(model, settings.model.template, settings.parallel, settings.store) as runner,
    ):
        yield runner


@contextmanager
def model_runner(model: Model, template: TemplateSettings, parallel: int, store: Storing) -> Iterator[Runner]:
    """Yield a runner on a loaded model. Each call of the runner ends the one before it."""
    # An interrupted run must free its context before the model is freed.
    with ExitStack() as latest_run:

        def run(requests: Iterable[IndexedRequest]) -> Iterator[tuple[int, Result]]:
            latest_run.close()
            misses: list[str] = []
            results = run_unordered(model, requests, template, parallel=parallel, store=store, on_miss=misses.append)
            latest_run.enter_context(closing(results))
            # The reason travels with a result, since this may be a worker on another machine.
            return ((index, result | {MISS: misses.pop()} if misses else result) for index, result in results)

        yield run


# Dry runs


@dataclass
class Estimate:
    """What a job would decode, and how fast."""

    rows: int = 0
    """The rows that are left, the bad ones included."""
    rows_done: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    """The prompt tokens that would come from the cache or from another row."""
    label_tokens: int = 0
    """The tokens that would be decoded to score labels."""
    sampled_rows: int = 0
    """The answers that would be generated, whose lengths nobody knows yet."""
    prefill_speed: float = 0
    """The measured prompt tokens a second."""
    generation_speed: float = 0
    """The measured generated tokens a second, of all parallel rows together."""
    first_prompt: str | None = None
    first_errors: list[tuple[int, str]] = field(default_factory=list)
    """The line and the message of the first few rows that would fail."""
    error_count: int = 0

    def add_error(self, line: int, message: str) -> None:
        self.rows += 1
        self.error_count += 1
        self.first_errors = sorted([*self.first_errors, (line, message)])[:ERRORS_SHOWN]


def dry_run(rows: Iterable[Row], settings: RunSettings) -> Estimate:
    """Load the model, estimate what these rows would decode, and time a few steps."""
    total = Estimate()

    def requests() -> Iterator[IndexedRequest]:
        for row in rows:
            if row.problem:
                total.add_error(row.line, row.problem)
            else:
                yield row.line, row.request

    with closing(load_model(settings.model, settings.cache, parallel=settings.parallel + 1)) as model:
        estimate(model, requests(), settings.model.template, total)
        if total.prompt_tokens:
            total.prefill_speed, total.generation_speed = _measure_speeds(model, settings.parallel)
    return total


def estimate(model: Model, rows: Rows, template: TemplateSettings, total: Estimate | None = None) -> Estimate:
    """Render and plan the rows without decoding them, and add their counts to `total`, or to a new estimate."""
    total = total or Estimate()
    earlier_prefixes: dict[str, int] = {}
    for window in read_windows(model, rows, template):
        total.rows += len(window.rows)
        for line, result in window.errors:
            total.add_error(line, result["error"]["message"])
        for group in window.by_adapters():
            # A prompt counts once, however many choices it has.
            requests = [request for row, choice, request in group if choice % row.body.n == 0]
            total.first_prompt = total.first_prompt or model.vocabulary.describe(requests[0].prompt.tokens)
            total.prompt_tokens += sum(len(request.prompt.tokens) for request in requests)
            for _, _, request in group:
                total.label_tokens += request.labels.decoded_tokens if request.labels else 0
                # Labels have a grammar only if the model reasons before they are scored.
                if not request.labels or request.sampling.grammar is not None:
                    total.sampled_rows += 1
            for namespace in {request.namespace for request in requests}:
                alike = [request for request in requests if request.namespace == namespace]
                total.reused_tokens += _reused_tokens(model, alike, earlier_prefixes)
        earlier_prefixes = dict(list(earlier_prefixes.items())[-_REMEMBERED_PREFIXES:])
    return total


def _reused_tokens(model: Model, requests: list[Request], earlier_prefixes: dict[str, int]) -> int:
    """Return how many tokens these requests would reuse. They must have the same adapters and namespace.

    `earlier_prefixes` has the length of each prefix that earlier rows leave behind, by key and with the latest last.
    These requests' shared prefixes are added to it.
    """
    if model.family is None:
        return 0
    identity = model.identity(adapters=requests[0].adapters, namespace=requests[0].namespace)
    prompts = [request.prompt.tokens for request in requests]
    reused = 0
    for index, branches in plan(prompts):
        keys = PrefixKeys(identity.key if identity else "", prompts[index])
        stored = model.cache.stored_length(identity, model.family, keys.tokens, len(keys.tokens) - 1)
        prefixes = {keys.key(kinds.BLOCK, length): length for length in branches}
        reused += max([stored, *(earlier_prefixes.pop(key, 0) for key in prefixes)])
        earlier_prefixes.update(prefixes)
    return reused


def _measure_speeds(model: Model, parallel: int) -> tuple[float, float]:
    """Return the tokens a second of a short prefill, and of a step of `parallel` replies. The cache sees neither."""
    with model.in_use(), closing(model.new_context(SlotRequest(parallel))) as context:

        def speed_of(spans: list[TokenSpan]) -> float:
            started = time.perf_counter()
            context.batch.decode(spans)
            return sum(len(span.tokens) for span in spans) / (time.perf_counter() - started)

        tokens = np.arange(min(_PROBE_TOKENS, context.step_tokens, context.cells // 4)) % model.vocabulary.size
        sequences = [memory.sequence for memory in context.memories[:parallel]]
        # There are two steps, because the first pays for reading the weights from disk.
        generation = max(speed_of([TokenSpan(each, step, tokens[:1], 1) for each in sequences]) for step in range(2))
        return speed_of([TokenSpan(sequences[0], 2, tokens, 1)]), generation
