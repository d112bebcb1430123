"""What a batch would decode, worked out without decoding it, and how fast the model decodes.

Running rows on a model in this process.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from llamakv.cache import kinds
from llamakv.cache.prefix.match import Matcher, PrefixKeys
from llamakv.client.batch import Rows, read_windows, run_unordered
from llamakv.engine.planning import plan
from llamakv.jobs.answers import Result
from llamakv.jobs.loop import ERRORS_SHOWN, IndexedRequest, Runner
from llamakv.jobs.rows import Row
from llamakv.jobs.spec import RequestFields
from llamakv.llamacpp.batch import TokenSpan
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.request import Request
from llamakv.settings import BATCH_PARALLEL, CacheSettings, ModelSettings, Storing, TemplateSettings

_LISTED_ERRORS = 5
# Memory must not grow with the rows. The prefixes that were last shared are the ones that a job still has at hand.
_REMEMBERED_PREFIXES = 20_000
_PROBE_TOKENS = 128


class Speed(NamedTuple):
    """In tokens a second."""

    prompts: float
    replies: float


@dataclass
class Estimate:
    rows: int = 0
    rows_done: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    label_tokens: int = 0
    sampled_rows: int = 0
    """Those whose answers have a length that nobody knows yet."""
    speed: Speed | None = None
    first_prompt: str | None = None
    errors: list[tuple[int, str]] = field(default_factory=list)
    """The first few."""
    error_count: int = 0


def estimate(model: Model, rows: Rows, template: TemplateSettings) -> Estimate:
    total = Estimate()
    earlier_prefixes: dict[str, int] = {}
    for window in read_windows(model, rows, template):
        total.rows += len(window.rows) + len(window.errors)
        total.error_count += len(window.errors)
        total.errors = sorted(total.errors + [(i, r["error"]["message"]) for i, r in window.errors])[:_LISTED_ERRORS]
        for group in window.by_adapters():
            # A prompt counts once, however many choices it has.
            requests = [request for row, choice, request in group if choice % row.body.n == 0]
            total.first_prompt = total.first_prompt or model.vocabulary.describe(requests[0].prompt.tokens)
            total.prompt_tokens += sum(len(request.prompt.tokens) for request in requests)
            for _, _, request in group:
                total.label_tokens += request.labels.decoded_tokens if request.labels else 0
                total.sampled_rows += not request.labels or request.sampling.grammar is not None
            for namespace in {request.namespace for request in requests}:
                alike = [request for request in requests if request.namespace == namespace]
                total.reused_tokens += _reused_tokens(model, alike, earlier_prefixes)
        earlier_prefixes = dict(
            islice(earlier_prefixes.items(), max(0, len(earlier_prefixes) - _REMEMBERED_PREFIXES), None)
        )
    return total


def measure_speed(model: Model, parallel: int) -> Speed:
    """Times a short prompt, and a step of `parallel` replies, in a context that the cache never sees."""
    with model.in_use(), closing(model.new_context(parallel)) as context:

        def tokens_a_second(spans: list[TokenSpan]) -> float:
            started = time.perf_counter()
            context.batch.decode(spans)
            return sum(len(span.tokens) for span in spans) / (time.perf_counter() - started)

        tokens = np.arange(min(_PROBE_TOKENS, context.step_tokens, context.cells // 4)) % model.vocabulary.size
        sequences = [memory.sequence for memory in context.memories[:parallel]]
        # The first step pays for reading the weights from disk.
        replies = max(
            tokens_a_second([TokenSpan(each, step, tokens[:1], 1) for each in sequences]) for step in range(2)
        )
        return Speed(tokens_a_second([TokenSpan(sequences[0], 2, tokens, 1)]), replies)


def _reused_tokens(model: Model, requests: list[Request], earlier_prefixes: dict[str, int]) -> int:
    family, identity = model.family, model.identity(adapters=requests[0].adapters, namespace=requests[0].namespace)
    if family is None:
        return 0
    reused, prompts = 0, [request.prompt.tokens for request in requests]
    for index, branches in plan(prompts):
        keys = PrefixKeys(identity.key if identity else "", prompts[index])
        stored = Matcher(model.store, keys).resumable_length(family, len(keys.tokens) - 1)
        prefixes = {keys.key(kinds.BLOCK, length): length for length in branches}
        reused += max([stored, *(earlier_prefixes.pop(key, 0) for key in prefixes)])
        earlier_prefixes.update(prefixes)
    return reused


@dataclass(frozen=True)
class RunSettings:
    model: ModelSettings
    cache: CacheSettings
    parallel: int = BATCH_PARALLEL
    store: Storing = "shared"


@contextmanager
def local_runner(settings: RunSettings) -> Iterator[Runner]:
    """Load the model, and yield a runner on it. The model is freed afterwards."""
    with (
        closing(load_model(settings.model, settings.cache)) as model,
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
            results = run_unordered(model, requests, template, parallel=parallel, store=store)
            return latest_run.enter_context(closing(results))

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

    with closing(load_model(settings.model, settings.cache)) as model:
        found = estimate(model, requests(), settings.model.template)
        found.speed = measure_speed(model, settings.parallel) if found.prompt_tokens else None
    errors = sorted(errors + found.errors)[:ERRORS_SHOWN]
    return replace(found, rows=rows, errors=errors, error_count=found.error_count + unreadable)
