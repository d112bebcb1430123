"""What `llamakv batch` prints: a dry run's estimate, and a job's summary with its labels."""

from datetime import timedelta
from itertools import dropwhile, zip_longest
from typing import TYPE_CHECKING

import click

from llamakv.documents.text import printable

if TYPE_CHECKING:
    from llamakv.jobs.estimate import Estimate
    from llamakv.jobs.label_report import LabelReport
    from llamakv.jobs.loop import JobTotals

_LABELS_SHOWN = 20
_CONFUSIONS_SHOWN = 5
# Fewer rows than this may well all have one label.
_FEWEST_SUSPICIOUS_ROWS = 10


def print_estimate(estimate: "Estimate") -> int:
    """Print what a dry run found, and return the exit status."""
    if estimate.first_prompts:
        first, *others = estimate.first_prompts
        click.echo(f"First prompt:\n{printable(first)}\n")
        for other in others:
            pairs = zip_longest(first.splitlines(True), other.splitlines(True), fillvalue="")
            ending = "".join(line for _, line in dropwhile(lambda pair: pair[0] == pair[1], pairs))
            click.echo(f"For its next question, it ends:\n{printable(ending)}\n")
    done = f"; {estimate.rows_done:,} more are done already" if estimate.rows_done else ""
    click.echo(f"Rows: {estimate.rows:,}, of which {estimate.error_count:,} would fail{done}")
    if estimate.empty_rows:
        click.echo(f"Empty rows, which are passed through: {estimate.empty_rows:,}")
    if estimate.repeated_rows:
        click.echo(f"Rows that equal an earlier one, and take its answer: {estimate.repeated_rows:,}")
    click.echo(f"Prompt tokens: {estimate.prompt_tokens:,}")
    click.echo(f"Expected reuse: {_share(estimate.reused_tokens, estimate.prompt_tokens)}")
    if advice := estimate.advice:
        fields = printable(", ".join(f"{{{name}}}" for name in advice.names))
        click.echo(
            f"With the template's fields in the order {fields}, the first {advice.rows:,} rows would reuse "
            f"{advice.reuse:.0%} of their tokens from each other, against {advice.present_reuse:.0%} now"
        )
    if estimate.prompt_tokens:
        seconds = (estimate.prompt_tokens - estimate.reused_tokens) / estimate.prefill_speed
        time = _duration(seconds + estimate.label_tokens / estimate.generation_speed)
        if estimate.sampled_rows:
            more = _duration(10 * estimate.sampled_rows / estimate.generation_speed)
            time += f", and {more} for every 10 tokens that answers average"
        click.echo(f"Time on one worker: about {time}")
    return _print_errors(estimate.first_errors, estimate.error_count)


def print_summary(totals: "JobTotals", *, resumable: bool) -> int:
    """Print a job's totals on standard error, and return the exit status."""
    kept = f", {totals.kept:,} kept from an earlier run" if totals.kept else ""
    empty = f", {totals.empty:,} empty and passed through" if totals.empty else ""
    note(f"Rows: {totals.answered:,} answered{kept}{empty}, {totals.failed:,} failed")
    if totals.repeated:
        note(f"Rows that equal an earlier one, and took its answer: {totals.repeated:,}")
    if totals.answered:
        reused = _share(totals.cached_tokens, totals.prompt_tokens)
        note(f"Tokens: {totals.prompt_tokens:,} in prompts, {reused} reused; {totals.completion_tokens:,} generated")
    for report in totals.label_reports:
        _print_labels(report)
    if totals.miss:
        note(f"Missed: {totals.miss}")
    if totals.cut_off:
        note(f"Answers cut off: {totals.cut_off:,}; raise -n or the row's max_tokens, or -c if the context was full")
    if totals.cut_cells:
        note(f"Answers cut to fit a workbook's cell: {totals.cut_cells:,}; .csv, .jsonl and .parquet hold any length")
    if totals.guarded_cells:
        note(
            f"Cells given a leading ', so that no spreadsheet runs them: {totals.guarded_cells:,}; "
            "--no-formula-guard turns that off"
        )
    if totals.kept == totals.rows:
        note("Nothing was left to do; --overwrite starts again.")
    if totals.failed:
        note("Failed rows (run the same command to retry them):" if resumable else "Failed rows:")
    return _print_errors(totals.first_errors, totals.failed)


def _print_labels(report: "LabelReport") -> None:
    """Print how often each label was given, and with a column of right labels, how often it was right."""
    rows = report.counts.total()
    if not rows:
        return
    counts = [f"{label:.60} {_share(count, rows)}" for label, count in report.counts.most_common(_LABELS_SHOWN)]
    if len(report.counts) > _LABELS_SHOWN:
        counts.append(f"and {len(report.counts) - _LABELS_SHOWN:,} more")
    note(f"Labels{f' of {report.question}' if report.question else ''}: {', '.join(counts)}")
    if max(report.counts.values()) == rows >= _FEWEST_SUSPICIOUS_ROWS:
        note("  Every row got the same label. Check a few; other words or a larger model may help.")
    if report.calibration_caveat:
        note(f"  Calibration: {report.calibration_caveat}")
    if report.truth_column is not None:
        _print_accuracy(report)


def _print_accuracy(report: "LabelReport") -> None:
    if unknown := report.unknown_truths:
        note(f"  Rows left out, since their truth is no label: {unknown:,}, such as {report.first_unknown!r:.60}")
    if not report.pairs:
        note(f"  No accuracy: no answered row has one of the labels in {report.truth_column!r}")
        return
    rows, (usual, usual_rows) = report.pairs.total(), report.commonest_truth()
    note(
        f"  Accuracy: {report.right / rows:.0%} ({report.right:,} of {rows:,}); "
        f"always answering {usual:.60} would get {usual_rows / rows:.0%}"
    )
    for confidence, right, count in report.by_confidence():
        note(f"  With a confidence of {confidence:g} or more: {right / count:.0%} ({right:,} of {count:,})")
    for (truth, answer), count in report.confusions()[:_CONFUSIONS_SHOWN]:
        note(f"  {truth:.60} taken for {answer:.60}: {count:,}")


def _print_errors(errors: list[tuple[int, str]], count: int) -> int:
    """Print the first of `count` failed rows, and return the exit status."""
    for line, message in errors:
        note(f"  line {line}: {message[:400]}")
    if count > len(errors):
        note(f"  and {count - len(errors):,} more")
    return 1 if count else 0


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _share(part: int, whole: int) -> str:
    """Return `part` with its percentage of `whole`."""
    return f"{part:,} ({part / max(1, whole):.0%})"
