"""A job's progress on standard error: a bar on a terminal, an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from llamakv.jobs.job import JobTotals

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
