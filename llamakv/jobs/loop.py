"""The loop that answers a job's rows, with its totals and its progress display.

`llamakv batch` and `map_table` both run on it. Rows go to a runner in input order, and come back in any order.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from llamakv.jobs.answers import Result, token_counts
from llamakv.jobs.journal import Journal, Outcome, SavedRow
from llamakv.jobs.rows import Row
from llamakv.jobs.spec import RequestFields

ERRORS_SHOWN = 5
SECONDS_BETWEEN_LOG_LINES = 30.0
MISS = "miss"
"""A key that a runner may add to a result. It says why a prompt of the job has lost a long stored prefix."""

IndexedRequest = tuple[int, RequestFields]
Runner = Callable[[Iterable[IndexedRequest]], Iterator[tuple[int, Result]]]
"""A function that takes requests with their row's index, and yields each index with its result as that finishes."""
Render = Callable[[Row, Result], bytes]
"""A function that returns the bytes to save for a finished row."""


@dataclass
class JobTotals:
    """A job's counts. `rows` is its size, and `kept` rows came from earlier runs. The rest count this run alone."""

    rows: int
    kept: int = 0
    answered: int = 0
    cut_off: int = 0
    """How many of the answered rows reached the token limit or the context's end."""
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    guarded_cells: int = 0
    """How many cells got a leading `'`, so that no spreadsheet runs them as formulas."""
    miss: str | None = None
    """Why a prompt has lost a long stored prefix, if that is known."""
    first_errors: list[tuple[int, str]] = field(default_factory=list)
    """The line and the message of the failed rows that come first in the input."""

    @property
    def done(self) -> int:
        return self.kept + self.answered + self.failed

    def add(self, row: Row, result: Result) -> Outcome:
        """Count a finished row, and return how it ended."""
        self.miss = result.pop(MISS, self.miss)
        if "error" in result:
            self.failed += 1
            self.first_errors = sorted([*self.first_errors, (row.line, result["error"]["message"])])[:ERRORS_SHOWN]
            return Outcome.FAILED
        counts = token_counts(result)
        self.answered += 1
        self.prompt_tokens += counts["prompt_tokens"]
        self.cached_tokens += counts["cached_tokens"]
        self.completion_tokens += counts["completion_tokens"]
        if any(choice["finish_reason"] == "length" for choice in result["choices"]):
            self.cut_off += 1
            return Outcome.CUT_OFF
        return Outcome.ANSWERED


ProgressReport = Callable[[JobTotals], None]


def answer_rows(
    rows: Iterable[Row], runner: Runner, journal: Journal, totals: JobTotals, render: Render, report: ProgressReport
) -> None:
    """Run the rows. As each finishes, save what `render` makes of it in the journal, count it, and call `report`.

    A row that has a `problem` fails without reaching the runner.
    """
    running: dict[int, tuple[Row, bytes]] = {}

    def save(row: Row, digest: bytes, result: Result) -> None:
        outcome = totals.add(row, result)
        journal.put(row.index, SavedRow(outcome, digest, render(row, result)))
        report(totals)

    def requests() -> Iterator[IndexedRequest]:
        for row in rows:
            if row.problem:
                save(row, row.digest, {"error": {"message": row.problem, "type": "invalid_request_error"}})
            else:
                # The row's images are hashed before the engine reads them, so no later edit can pass for them.
                running[row.index] = (row, row.digest)
                yield row.index, row.request

    for index, result in runner(requests()):
        row, digest = running.pop(index)
        save(row, digest, result)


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
