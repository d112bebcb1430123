"""The totals and the progress display of a job."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from llamakv.jobs.answers import Result, token_counts
from llamakv.jobs.journal import Outcome
from llamakv.jobs.rows import Row
from llamakv.jobs.spec import RequestFields

Runner = Callable[[Iterable[tuple[int, RequestFields]]], Iterator[tuple[int, Result]]]


ERRORS_SHOWN = 5


@dataclass
class JobTotals:
    """`rows` is the job's size and `kept` came from earlier runs. The rest count this run alone."""

    rows: int
    kept: int = 0
    answered: int = 0
    cut_off: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    guarded_cells: int = 0
    first_errors: list[tuple[int, str]] = field(default_factory=list)

    @property
    def done(self) -> int:
        return self.kept + self.answered + self.failed

    def add(self, row: Row, result: Result) -> Outcome:
        if "error" in result:
            self.failed += 1
            self.first_errors = sorted([*self.first_errors, (row.line, result["error"]["message"])])[:ERRORS_SHOWN]
            return Outcome.FAILED
        counts = token_counts(result)
        self.answered += 1
        self.prompt_tokens += counts["prompt_tokens"]
        self.cached_tokens += counts["cached_tokens"]
        self.completion_tokens += counts["completion_tokens"]
        is_cut_off = any(choice["finish_reason"] == "length" for choice in result["choices"])
        self.cut_off += is_cut_off
        return Outcome.CUT_OFF if is_cut_off else Outcome.ANSWERED


SECONDS_BETWEEN_LOG_LINES = 30.0


def _progress_line(totals: JobTotals, seconds: float) -> str:
    failed = f"{totals.failed:,} failed, " if totals.failed else ""
    if not totals.answered:
        return f"{failed}ETA unknown"
    # Rows finish in bursts, so only the mean over the whole run gives a steady estimate.
    return f"{failed}ETA {timedelta(seconds=round(seconds / totals.answered * (totals.rows - totals.done)))}"


@contextmanager
def progress_display(*, shown: bool) -> Iterator[Callable[[JobTotals], None]]:
    """The clock and the bar start with the first report, after any download and the model's load."""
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
        if console.is_interactive:
            bar.update(bar.task_ids[0], completed=totals.done, description=_progress_line(totals, now - started))
        elif now - logged >= SECONDS_BETWEEN_LOG_LINES:
            logged = now
            console.out(
                f"{totals.done:,} of {totals.rows:,} rows, {_progress_line(totals, now - started)}", highlight=False
            )

    with ExitStack() as stack:
        yield report
