"""The loop that answers a job's rows, with its totals and its progress display.

`llamakv batch` and `map_table` both run on it. Requests go to a runner in input order, and come back in any order.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import chain

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from llamakv.jobs.answers import Result, RowResults, first_error, token_counts
from llamakv.jobs.journal import Journal, Outcome, SavedRow
from llamakv.jobs.label_report import LabelReport
from llamakv.jobs.repeats import Repeats, repeated
from llamakv.jobs.rows import Row
from llamakv.jobs.spec import RequestFields
from llamakv.settings import TemplateSettings

ERRORS_SHOWN = 5
SECONDS_BETWEEN_LOG_LINES = 30.0
MISS = "miss"
"""A key that a runner may add to a result. It says why a prompt of the job has lost a long stored prefix."""
# A runner bounds the prompts that it reads ahead, but knows neither a row's other columns nor the equal rows that wait.
_MOST_OPEN_BYTES = 256 * 2**20
_BYTES_PER_REQUEST = 2048

IndexedRequest = tuple[int, RequestFields]
Runner = Callable[[Iterable[IndexedRequest]], Iterator[tuple[int, Result]]]
"""A function that takes requests with an index for each, and yields each index with its result as that finishes."""
Render = Callable[[Row, RowResults], bytes]
"""A function that returns the bytes to save for a finished row."""


@dataclass
class JobTotals:
    """A job's counts. `rows` is its size, and `kept` rows came from earlier runs. The rest count this run alone."""

    rows: int
    kept: int = 0
    answered: int = 0
    cut_off: int = 0
    """How many of the answered rows reached the token limit or the context's end."""
    repeated: int = 0
    """How many of the answered rows took all their answers from equal rows."""
    empty: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    guarded_cells: int = 0
    """How many cells got a leading `'`, so that no spreadsheet runs them as formulas."""
    cut_cells: int = 0
    """How many answers were too long for a workbook's cell."""
    miss: str | None = None
    """Why a prompt has lost a long stored prefix, if that is known."""
    first_errors: list[tuple[int, str]] = field(default_factory=list)
    """The line and the message of the failed rows that come first in the input."""
    label_reports: list[LabelReport] = field(default_factory=list)
    """The labels of the whole job, the kept rows included."""

    @property
    def done(self) -> int:
        return self.kept + self.answered + self.empty + self.failed

    def add(self, row: Row, results: RowResults, computed: Collection[str]) -> Outcome:
        """Count a finished row, and return how it ended. `computed` names the questions that reached the engine."""
        if not results:
            self.empty += 1
            return Outcome.EMPTY
        if error := first_error(results):
            self.failed += 1
            self.first_errors = sorted([*self.first_errors, (row.line, error["message"])])[:ERRORS_SHOWN]
            return Outcome.FAILED
        counts = token_counts(results.values())
        self.answered += 1
        self.repeated += not computed
        self.prompt_tokens += counts["prompt_tokens"]
        self.cached_tokens += counts["cached_tokens"]
        self.completion_tokens += token_counts(results[question] for question in computed)["completion_tokens"]
        if any(choice["finish_reason"] == "length" for result in results.values() for choice in result["choices"]):
            self.cut_off += 1
            return Outcome.CUT_OFF
        return Outcome.ANSWERED


ProgressReport = Callable[[JobTotals], None]


@dataclass(eq=False)
class _OpenRow:
    """A row that waits for results."""

    row: Row
    digest: bytes
    results: dict[str, Result] = field(default_factory=dict)
    computed: list[str] = field(default_factory=list)
    """The questions that went to the runner, as opposed to taking an equal request's result."""

    @property
    def size(self) -> int:
        return (self.row.size + _BYTES_PER_REQUEST) * max(1, len(self.row.requests))


class RowLoop:
    """Runs rows. As each finishes, it saves what `render` makes of it in the journal, counts it, and calls `report`.

    A request reaches the runner only if no equal one with a deterministic answer did before. A row's requests have
    consecutive indexes, which in a job without questions are those of the rows.
    """

    def __init__(self, journal: Journal, totals: JobTotals, render: Render, report: ProgressReport) -> None:
        self._journal = journal
        self._totals = totals
        self._render = render
        self._report = report
        self._running: dict[int, tuple[_OpenRow, str, bytes | None]] = {}
        """The row, the question and the key of each request that the runner has."""
        self._waiting: dict[bytes, list[tuple[_OpenRow, str]]] = {}
        """For the key of each such request, the equal ones that wait for its result."""
        self._open_bytes = 0

    def run(self, rows: Iterable[Row], runner: Runner, template: TemplateSettings) -> None:
        """Answer all the rows. The runner is called again whenever the open rows took too much memory to read on."""
        left = iter(rows)
        with closing(Repeats(template)) as repeats:
            for first in left:
                for index, result in runner(self._requests(chain([first], left), repeats)):
                    self._take(index, result, repeats)

    def _requests(self, rows: Iterator[Row], repeats: Repeats) -> Iterator[IndexedRequest]:
        for row in rows:
            # The row's images are hashed before the engine reads them, so no later edit can pass for them.
            opened = _OpenRow(row, row.digest)
            self._open_bytes += opened.size
            if not row.requests:
                error = {"error": {"message": row.problem, "type": "invalid_request_error"}}
                self._save(opened, {"": error} if row.problem else {})
            for index, (question, request) in enumerate(row.requests.items(), start=row.index * len(row.requests)):
                key = repeats.key_of(request)
                if key and key in self._waiting:
                    self._waiting[key].append((opened, question))
                elif key and (known := repeats.get(key)):
                    self._give(opened, question, repeated(known, row.index))
                else:
                    if key:
                        self._waiting[key] = []
                    self._running[index] = (opened, question, key)
                    opened.computed.append(question)
                    yield index, request
            if self._open_bytes > _MOST_OPEN_BYTES:
                return

    def _take(self, index: int, result: Result, repeats: Repeats) -> None:
        """Give a result to its row, and to the equal ones."""
        self._totals.miss = result.pop(MISS, self._totals.miss)
        opened, question, key = self._running.pop(index)
        self._give(opened, question, result)
        if key:
            if "error" not in result:
                repeats.put(key, result)
            for other, its_question in self._waiting.pop(key):
                self._give(other, its_question, repeated(result, other.row.index))

    def _give(self, opened: _OpenRow, question: str, result: Result) -> None:
        opened.results[question] = result
        if len(opened.results) == len(opened.row.requests):
            self._save(opened, {name: opened.results[name] for name in opened.row.requests})

    def _save(self, opened: _OpenRow, results: RowResults) -> None:
        outcome = self._totals.add(opened.row, results, opened.computed)
        self._journal.put(opened.row.index, SavedRow(outcome, opened.digest, self._render(opened.row, results)))
        self._open_bytes -= opened.size
        self._report(self._totals)


@contextmanager
def progress_display(*, shown: bool) -> Iterator[ProgressReport]:
    """Yield a function that shows progress on standard error: a bar on a terminal, or else an occasional line.

    The clock and the bar start with the first report, which comes after any download and the model's load.
    """
    console = Console(stderr=True, quiet=not shown)
    columns = (BarColumn(), MofNCompleteColumn(separator=" of "), TimeElapsedColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4)
    started = logged = 0.0

    def report(totals: JobTotals) -> None:
        nonlocal started, logged
        now = time.monotonic()
        if not bar.task_ids:
            started = logged = now
            bar.add_task("", total=totals.rows)
            if console.is_interactive:
                stack.enter_context(bar)
        status = _status_text(totals, now - started)
        if console.is_interactive:
            bar.update(bar.task_ids[0], completed=totals.done, description=status)
        elif now - logged >= SECONDS_BETWEEN_LOG_LINES:
            logged = now
            console.out(f"{totals.done:,} of {totals.rows:,} rows, {status}", highlight=False)

    with ExitStack() as stack:
        yield report


def _status_text(totals: JobTotals, seconds: float) -> str:
    failed = f"{totals.failed:,} failed, " if totals.failed else ""
    if not totals.answered:
        return f"{failed}ETA unknown"
    # Rows finish in bursts, so only the mean over the whole run gives a steady estimate.
    return f"{failed}ETA {timedelta(seconds=round(seconds / totals.answered * (totals.rows - totals.done)))}"
