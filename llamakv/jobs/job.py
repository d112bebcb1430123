"""Running a job: rows go to a runner in order, come back in any order, and reach the output in order.

A job's progress on standard error: a bar on a terminal, an occasional line in a log.
"""

import datetime
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from llamakv.cache.fingerprint import hash_files
from llamakv.errors import LlamaKVError
from llamakv.files import atomic_writer
from llamakv.jobs.answers import Result
from llamakv.jobs.journal import Journal, SavedRow, open_journal
from llamakv.jobs.loop import JobTotals, Runner
from llamakv.jobs.output import TYPED_FORMATS, OutputFormat, OutputSettings, assemble, check_assembly
from llamakv.jobs.resume import (
    ModelFingerprints,
    Start,
    changed_parts,
    describe,
    edited_output,
    is_whole_output,
    plan_start,
    recipe_parts,
)
from llamakv.jobs.rows import JobInput, Row
from llamakv.jobs.spec import JobSpec, RequestFields
from llamakv.settings import ModelSettings

JOURNAL_SUFFIX = ".resume"


@dataclass(frozen=True)
class Job:
    """`output` None is standard output. Only a regular file can be resumed."""

    source: JobInput
    output: Path | None
    model: ModelFingerprints
    limit: int | None = None
    overwrite: bool = False
    settings: OutputSettings = field(default_factory=OutputSettings)

    @property
    def is_resumable(self) -> bool:
        return self.output is not None and (self.output.is_file() or not self.output.exists())

    def run(
        self, engine: AbstractContextManager[Runner], report: Callable[[JobTotals], None] = lambda _: None
    ) -> JobTotals:
        """`engine` is entered only if rows remain, and before the output changes, so a failed load costs nothing."""
        path, (output_format, description, totals, limit) = self._path, self._plan()
        if output_format.format in TYPED_FORMATS and self.output is None:
            raise LlamaKVError(f"{output_format.format} is not text; give -o FILE")
        check_assembly(output_format, self.source, totals.rows)
        stdout = sys.stdout  # An engine may redirect it.
        with ExitStack() as stack:
            journal = stack.enter_context(open_journal(journal_path(path) if path else None))
            start = self._start(journal, output_format, limit)
            totals.kept = journal.count(better_than=start.drop_from, stop=limit)
            totals.kept -= sum(index < totals.rows for index in start.outdated)
            runner = stack.enter_context(engine) if totals.kept < totals.rows else None
            file = None
            if not output_format.is_assembled:
                file = stack.enter_context(self.output.open("ab")) if self.output else stdout.buffer
                # The output is cut first: it must never hold a row that the journal lacks.
                if path and path.stat().st_size != start.kept_bytes:
                    file.truncate(start.kept_bytes)
            elif path and path.exists():
                description["written"] = [hash_files(path)]
            journal.begin(description, drop_from=start.drop_from, limit=start.drop_before, outdated=start.outdated)
            if file and not start.kept_bytes:
                file.write(output_format.header)
            run = _JobRun(journal, output_format, file, start.kept_rows, totals, report)
            run.publish()
            if runner:
                run.answer(islice(self.source, totals.rows), runner)
            if file is None and totals.done == totals.rows:
                self._assemble(journal, output_format, description, stdout.buffer)
            elif file and path and not is_whole_output(path, journal, output_format.header):
                raise edited_output(path)
        totals.guarded_cells = output_format.guarded_cells
        if totals.done != totals.rows:
            raise LlamaKVError(f"only {totals.done:,} of {totals.rows:,} rows ran; run the same command again")
        return totals

    def rows_left(self) -> Iterator[Row]:
        """Those that `run` would answer. Nothing is written."""
        output_format, _, totals, limit = self._plan()
        is_begun = self._path and journal_path(self._path).is_file()
        with open_journal(journal_path(self._path) if self._path and is_begun else None) as journal:
            start = self._start(journal, output_format, limit) if is_begun else Start()
            for row in islice(self.source, totals.rows):
                entry = journal.get(row.index) if is_begun else None
                if entry is None or entry.outcome >= start.drop_from or row.index in start.outdated:
                    yield row

    @property
    def _path(self) -> Path | None:
        return self.output if self.is_resumable else None

    def _plan(self) -> tuple[OutputFormat, dict[str, Any], JobTotals, int | None]:
        source = self.source
        output_format = OutputFormat(source, self.output, self.settings)
        totals = JobTotals(rows=min(source.count, self.limit or source.count))
        limit = totals.rows if totals.rows < source.count else None
        return output_format, describe(source, output_format, self.model), totals, limit

    def _start(self, journal: Journal, output_format: OutputFormat, limit: int | None) -> Start:
        if self.overwrite or not self._path:
            return Start()
        return plan_start(self._path, journal, self.source, output_format, self.model, limit)

    def _assemble(self, journal: Journal, output: OutputFormat, description: dict[str, Any], stdout: IO[bytes]) -> None:
        texts, path = (entry.text for entry in journal.run_from(0)), self._path
        if path is None:
            with self.output.open("ab") if self.output else nullcontext(stdout) as stream:
                assemble(stream, output, self.source, texts)
            return
        # Someone may have saved their own work under this name while the job ran.
        if path.exists() and hash_files(path) not in description.get("written", ()):
            raise edited_output(path)
        with atomic_writer(path.resolve()) as file:
            assemble(file, output, self.source, texts)
            file.flush()
            if os.chmod in os.supports_fd:
                os.chmod(file.fileno(), path.stat().st_mode if path.exists() else 0o666 & ~_umask())
            # Whichever of the two a kill leaves in place is known to be ours.
            written = [*description.get("written", ()), hash_files(file.fileno())]
            journal.describe(description | {"written": written})


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def journal_path(output: Path) -> Path:
    return Path(f"{output.resolve()}{JOURNAL_SUFFIX}")


def earlier_description(output: Path | None) -> dict[str, Any] | None:
    if not (output and journal_path(output).is_file()):
        return None
    with open_journal(journal_path(output)) as journal:
        return journal.description()


def continues_first_edition(output: Path | None, earlier: dict[str, Any] | None, recipe: JobSpec) -> bool:
    """Another job under the name of an output that is gone starts again, and owes that one nothing."""
    if output is None or earlier is None or "edition" in earlier:
        return False
    return output.exists() or not changed_parts(earlier["fixed"], recipe_parts(recipe))


def with_first_date(model: ModelSettings, earlier: dict[str, Any] | None) -> ModelSettings:
    """A job keeps the day on which it began, so that all its rows have the same prompt."""
    template = model.template
    if earlier and "date" in earlier and not template.date:
        template = replace(template, date=datetime.date.fromisoformat(earlier["date"]))
    return replace(model, template=template.dated())


def check_output(output: Path | None, inputs: Sequence[Path | str | None], *, reads_stdin: bool) -> None:
    """Refuse an output that cannot be written, or that is one of the job's own `inputs`. None is standard output."""
    read = [_status(path) for path in inputs if path]
    if reads_stdin:
        read.append(_status(sys.stdin))
    written = _status(output or sys.stdout)
    if written and stat.S_ISREG(written.st_mode) and any(each and os.path.samestat(each, written) for each in read):
        raise LlamaKVError(f"{output or 'standard output'} is also read by this job; choose another output")
    if output is None:
        return
    if output.is_dir() or not output.resolve().parent.is_dir():
        raise LlamaKVError(f"cannot write {output}; give -o a file in a folder that exists")
    if any(path and Path(path).is_dir() and output.resolve().is_relative_to(Path(path).resolve()) for path in inputs):
        raise LlamaKVError(f"{output} is in a folder that this job reads; choose an output outside it")


def _status(file: Path | str | IO[str] | None) -> os.stat_result | None:
    """Return the status of a path or of an open stream's file, or None if there is no such file."""
    try:
        return None if file is None else os.stat(file if isinstance(file, Path | str) else file.fileno())
    except (OSError, ValueError):
        return None


@dataclass
class _JobRun:
    journal: Journal
    output_format: OutputFormat
    file: IO[bytes] | None
    written: int
    totals: JobTotals
    report: Callable[[JobTotals], None]

    def answer(self, rows: Iterable[Row], runner: Runner) -> None:
        running: dict[int, tuple[Row, bytes]] = {}

        def requests() -> Iterator[tuple[int, RequestFields]]:
            for row in rows:
                if self.journal.get(row.index):
                    continue
                if row.problem:
                    self._finish(row, row.digest, {"error": {"message": row.problem, "type": "invalid_request_error"}})
                else:
                    # Its images are hashed before the engine reads them, so no later edit can pass for them.
                    running[row.index] = row, row.digest
                    yield row.index, row.request

        for index, result in runner(requests()):
            self._finish(*running.pop(index), result)

    def _finish(self, row: Row, digest: bytes, result: Result) -> None:
        self.journal.put(
            row.index, SavedRow(self.totals.add(row, result), digest, self.output_format.render(row, result))
        )
        self.publish()

    def publish(self) -> None:
        if self.file:
            for entry in self.journal.run_from(self.written):
                self.file.write(entry.text)
                self.written += 1
            self.file.flush()
        self.report(self.totals)
