"""`--dry-run`: estimates what a job's rows would decode, and whether another order of its fields would decode less."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from llamakv.cache import kinds
from llamakv.cache.prefix.match import PrefixKeys
from llamakv.client.batch import Window, read_windows
from llamakv.engine.planning import plan
from llamakv.jobs.answers import first_error
from llamakv.jobs.field_order import best_order
from llamakv.jobs.local import RunSettings
from llamakv.jobs.loop import ERRORS_SHOWN, IndexedRequest
from llamakv.jobs.repeats import Repeats
from llamakv.jobs.rows import Row, make_row
from llamakv.jobs.spec import JobSpec
from llamakv.llamacpp.batch import TokenSpan
from llamakv.llamacpp.context import SlotRequest
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.request import Request
from llamakv.settings import WINDOW_ROWS, TemplateSettings

# An estimate's memory must not grow with the rows. A job, too, has only the latest shared prefixes at hand.
_REMEMBERED_PREFIXES = 20_000
_PROBE_TOKENS = 128
_MOST_SAMPLED_CHARS = 2**22
# Another order is worth a mention if it leaves at most this share of the tokens to prefill.
_WORTHWHILE_SHARE = 0.8


class OrderAdvice(NamedTuple):
    """A better order for a template's fields, with the shares of tokens that it and the present order reuse."""

    names: list[str]
    reuse: float
    present_reuse: float
    rows: int
    """How many of the first rows were tried."""


@dataclass
class Estimate:
    """What a job would decode, and how fast."""

    rows: int = 0
    """The rows that are left, the bad and the empty ones included."""
    rows_done: int = 0
    empty_rows: int = 0
    repeated_rows: int = 0
    """The rows that would take the answers of equal ones."""
    prompt_tokens: int = 0
    reused_tokens: int = 0
    """The prompt tokens that would come from the cache or from another row."""
    label_tokens: int = 0
    """The most tokens that would be decoded to score labels."""
    sampled_rows: int = 0
    """The answers that would be generated, whose lengths nobody knows yet."""
    prefill_speed: float = 0
    """The measured prompt tokens a second."""
    generation_speed: float = 0
    """The measured generated tokens a second, of all parallel rows together."""
    first_prompts: list[str] = field(default_factory=list)
    """The first good row's prompt for each question."""
    first_errors: list[tuple[int, str]] = field(default_factory=list)
    """The line and the message of the first few rows that would fail."""
    error_count: int = 0
    advice: OrderAdvice | None = None

    @property
    def reuse(self) -> float:
        return self.reused_tokens / max(1, self.prompt_tokens)

    def add_error(self, line: int, message: str) -> None:
        self.error_count += 1
        self.first_errors = sorted([*self.first_errors, (line, message)])[:ERRORS_SHOWN]


def dry_run(rows: Iterable[Row], spec: JobSpec, settings: RunSettings) -> Estimate:
    """Load the model, estimate what these rows would decode, and time a few steps."""
    sample: list[Row] = []

    def sampled() -> Iterator[Row]:
        chars = 0
        for row in rows:
            if row.requests and len(sample) < WINDOW_ROWS and chars < _MOST_SAMPLED_CHARS:
                sample.append(row)
                chars += row.size
            yield row

    with closing(load_model(settings.model, settings.cache, parallel=settings.parallel + 1)) as model:
        total = estimate(model, sampled(), settings.model.template)
        if total.prompt_tokens:
            total.advice = _order_advice(model, sample, spec, settings.model.template)
            total.prefill_speed, total.generation_speed = _measure_speeds(model, settings.parallel)
    return total


class _Origin(NamedTuple):
    """Where a request of the present window comes from."""

    row: int
    line: int
    question: str
    is_repeat: bool


def estimate(model: Model, rows: Iterable[Row], template: TemplateSettings, *, uses_cache: bool = True) -> Estimate:
    """Render and plan the rows without decoding them, and return their counts."""
    total = Estimate()
    origins: list[_Origin] = []

    def requests(repeats: Repeats) -> Iterator[IndexedRequest]:
        for row in rows:
            total.rows += 1
            if row.problem:
                total.add_error(row.line, row.problem)
                continue
            total.empty_rows += not row.requests
            keys = list(map(repeats.key_of, row.requests.values()))
            are_repeats = [key is not None and repeats.get(key) is not None for key in keys]
            total.repeated_rows += bool(keys) and all(are_repeats)
            for (question, request), key, is_repeat in zip(row.requests.items(), keys, are_repeats, strict=True):
                if key:
                    repeats.put(key, {})
                origins.append(_Origin(row.index, row.line, question, is_repeat))
                yield len(origins) - 1, request

    earlier_prefixes: dict[str, int] = {}
    last_failed = None
    with closing(Repeats(template)) as repeats:
        for window in read_windows(model, requests(repeats), template):
            for number, result in window.errors:
                row, line, question, _ = origins[number]
                if row != last_failed and (error := first_error({question: result})):
                    total.add_error(line, error["message"])
                last_failed = row
            total.first_prompts = total.first_prompts or _first_prompts(model, window, origins)
            for alike in _count_tokens(window, origins, total):
                total.reused_tokens += _reused_tokens(model, alike, earlier_prefixes, uses_cache)
            earlier_prefixes = dict(list(earlier_prefixes.items())[-_REMEMBERED_PREFIXES:])
            origins.clear()
    return total


def _first_prompts(model: Model, window: Window, origins: Sequence[_Origin]) -> list[str]:
    prepared = [each for each in window.rows if each.requests]
    first = (each for each in prepared if origins[each.index].row == origins[prepared[0].index].row)
    return [model.vocabulary.describe(each.requests[0].prompt.tokens) for each in first]


def _count_tokens(window: Window, origins: Sequence[_Origin], total: Estimate) -> Iterator[list[Request]]:
    """Add a window's tokens to `total`, and yield the requests to prefill, in groups that can share prefixes."""
    for group in window.by_adapters():
        by_namespace: dict[str, list[Request]] = {}
        for row, choice, request in group:
            # A prompt counts once, however many choices it has.
            tokens = len(request.prompt.tokens) if choice % row.body.n == 0 else 0
            total.prompt_tokens += tokens
            if origins[row.index].is_repeat:
                total.reused_tokens += tokens
                continue
            if tokens:
                by_namespace.setdefault(request.namespace, []).append(request)
            total.label_tokens += request.labels.decoded_tokens if request.labels else 0
            # Labels have a grammar only if the model reasons before they are scored.
            if not request.labels or request.sampling.grammar is not None:
                total.sampled_rows += 1
        yield from by_namespace.values()


def _order_advice(model: Model, rows: Sequence[Row], spec: JobSpec, chat: TemplateSettings) -> OrderAdvice | None:
    """Return an order of the template's fields in which these rows would share much more, if there is one."""
    if spec.template is None:
        return None
    order = best_order([spec.template.values(row.columns) for row in rows])
    if order == spec.template.names:
        return None
    other = replace(spec, template=spec.template.reordered(order))
    reordered = (make_row(row.index, row.line, row.columns, other.from_template) for row in rows)
    # What is stored would count for the present order alone.
    present, better = (estimate(model, each, chat, uses_cache=False).reuse for each in (rows, reordered))
    is_worthwhile = 1 - better <= _WORTHWHILE_SHARE * (1 - present)
    return OrderAdvice(order, better, present, len(rows)) if is_worthwhile else None


def _reused_tokens(model: Model, requests: list[Request], earlier_prefixes: dict[str, int], uses_cache: bool) -> int:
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
        limit = len(keys.tokens) - 1
        stored = model.cache.stored_length(identity, model.family, keys.tokens, limit) if uses_cache else 0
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
