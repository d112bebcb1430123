"""Running a job: rows go to a runner in order, come back in any order, and reach the output in order."""

import datetime
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO

from llamakv.errors import LlamaKVError
from llamakv.jobs.journal import Journal, Outcome, SavedRow, open_journal
from llamakv.jobs.output import OutputFormat, Result, token_counts
from llamakv.jobs.recipe import Arguments
from llamakv.jobs.resume import ModelFingerprints, Start, describe, plan_start
from llamakv.jobs.rows import Input, Row
from llamakv.settings import ModelSettings

Runner = Callable[[Iterable[tuple[int, Arguments]]], Iterator[tuple[int, Result]]]

JOURNAL_SUFFIX = ".resume"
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


@dataclass(frozen=True)
class Job:
    """`output` None is standard output. Only a regular file can be resumed."""

    source: Input
    output: Path | None
    model: ModelFingerprints
    limit: int | None = None
    overwrite: bool = False

    @property
    def is_resumable(self) -> bool:
        return self.output is not None and (self.output.is_file() or not self.output.exists())

    def run(
        self, engine: AbstractContextManager[Runner], report: Callable[[JobTotals], None] = lambda _: None
    ) -> JobTotals:
        """`engine` is entered only if rows remain, and before the output changes, so a failed load costs nothing."""
        path = self.output if self.is_resumable else None
        output_format = OutputFormat(self.source.columns, self.output)
        description = describe(self.source, output_format, self.model)
        totals = JobTotals(rows=min(self.source.count, self.limit or self.source.count))
        limit = totals.rows if totals.rows < self.source.count else None
        stdout = sys.stdout  # An engine may redirect it.
        with ExitStack() as stack:
            journal = stack.enter_context(open_journal(journal_path(path) if path else None))
            start = (
                plan_start(path, journal, self.source, description, limit) if path and not self.overwrite else Start()
            )
            totals.kept = journal.count(better_than=start.drop_from, stop=limit)
            runner = stack.enter_context(engine) if totals.kept < totals.rows else None
            file = stack.enter_context(self.output.open("ab")) if self.output else stdout.buffer
            # The output is cut first: it must never hold a row that the journal lacks.
            if path and path.stat().st_size != start.kept_bytes:
                file.truncate(start.kept_bytes)
            journal.begin(description, drop_from=start.drop_from, limit=start.drop_before)
            if not start.kept_bytes:
                file.write(output_format.header)
            run = _Run(journal, output_format, file, start.kept_rows, totals, report)
            run.publish()
            if runner:
                run.answer(islice(self.source, totals.rows), runner)
        if totals.done != totals.rows:
            raise LlamaKVError(f"only {totals.done:,} of {totals.rows:,} rows ran; leave the input alone and run again")
        return totals


def journal_path(output: Path) -> Path:
    return Path(f"{output.resolve()}{JOURNAL_SUFFIX}")


def with_first_date(model: ModelSettings, output: Path | None) -> ModelSettings:
    """A job keeps the day on which it began, so that all its rows have the same prompt."""
    template, description = model.template, None
    if output and journal_path(output).is_file():
        with open_journal(journal_path(output)) as journal:
            description = journal.description()
    if description and "date" in description and not template.date:
        template = replace(template, date=datetime.date.fromisoformat(description["date"]))
    return replace(model, template=template.dated())


def check_output(output: Path, inputs: Iterable[Path | str | None]) -> None:
    """Refuse an output that cannot be written, or that is one of the job's own `inputs`."""
    if output.is_dir() or not output.resolve().parent.is_dir():
        raise LlamaKVError(f"cannot write {output}; give -o a file in a folder that exists")
    if output.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".gz"):
        raise LlamaKVError(f"cannot write {output.suffix} files; end the output's name in .jsonl, .csv or .tsv")
    if output.is_file() and any(path and Path(path).exists() and output.samefile(path) for path in inputs):
        raise LlamaKVError(f"{output} is also read by this job; choose another output")


@dataclass
class _Run:
    journal: Journal
    output_format: OutputFormat
    file: IO[bytes]
    written: int
    totals: JobTotals
    report: Callable[[JobTotals], None]

    def answer(self, rows: Iterable[Row], runner: Runner) -> None:
        running: dict[int, Row] = {}

        def requests() -> Iterator[tuple[int, Arguments]]:
            for row in rows:
                if self.journal.get(row.index):
                    continue
                if row.problem:
                    self._finish(row, {"error": {"message": row.problem, "type": "invalid_request_error"}})
                else:
                    running[row.index] = row
                    yield row.index, row.request

        for index, result in runner(requests()):
            self._finish(running.pop(index), result)

    def _finish(self, row: Row, result: Result) -> None:
        self.journal.put(
            row.index, SavedRow(self.totals.add(row, result), row.digest, self.output_format.render(row, result))
        )
        self.publish()

    def publish(self) -> None:
        for entry in self.journal.run_from(self.written):
            self.file.write(entry.text)
            self.written += 1
        self.file.flush()
        self.report(self.totals)
