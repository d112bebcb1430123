"""Runs a job on files, as `llamakv batch` does: from its options to its output.

`run_job` and `estimate_job` open the input, identify the model and choose a runner. `Job` then resumes from the
journal, answers the rows that are left, and writes them to the output in input order.
"""

import os
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO

from llamakv.cache.fingerprint import hash_files
from llamakv.errors import LlamaKVError
from llamakv.files import atomic_writer
from llamakv.hub import locate
from llamakv.jobs import resume
from llamakv.jobs.assembly import assemble, check_assembly
from llamakv.jobs.calibration import CalibratedRows, save_results
from llamakv.jobs.estimate import Estimate, dry_run
from llamakv.jobs.journal import JobDescription, Journal, open_journal
from llamakv.jobs.label_report import LabelReport, label_reports
from llamakv.jobs.local import RunSettings, local_runner
from llamakv.jobs.loop import JobTotals, ProgressReport, RowLoop, Runner
from llamakv.jobs.migration import read_description
from llamakv.jobs.output import TYPED_FORMATS, OutputFormat, OutputSettings
from llamakv.jobs.ray_cluster import RaySettings
from llamakv.jobs.rows import JobInput, Row
from llamakv.jobs.sources import InputSettings, open_source
from llamakv.jobs.spec import JobSpec
from llamakv.settings import Modelfile

JOURNAL_SUFFIX = ".resume"


@dataclass(frozen=True)
class JobOptions:
    """A job's files and rows, as the user gave them. No `inputs` is stdin, and no `output` is stdout."""

    inputs: Sequence[Path]
    output: Path | None
    spec: JobSpec
    has_token_limit: bool = True
    """Whether the user chose `spec.max_tokens`. If not, it gives way to the model's default."""
    reading: InputSettings = field(default_factory=InputSettings)
    writing: OutputSettings = field(default_factory=OutputSettings)
    limit: int | None = None
    overwrite: bool = False
    truth: Mapping[str, str] = field(default_factory=dict)
    """The column with the right labels, for each question that has one."""


def run_job(options: JobOptions, settings: RunSettings, ray: RaySettings | None, report: ProgressReport) -> JobTotals:
    """Answer the rows that are left, on a Ray cluster or else in this process."""
    options, settings = _with_earlier_settings(options, settings)
    with _open_job(options, settings) as job:
        if ray is None:
            return job.run(local_runner(settings), report)
        from llamakv.jobs.ray_pool import ray_runner  # This imports Ray, which is an extra.

        return job.run(ray_runner(settings, job.model, ray), report)


def estimate_job(options: JobOptions, settings: RunSettings) -> Estimate:
    """Work out what `run_job` would do, without writing an output."""
    options, settings = _with_earlier_settings(options, settings)
    with _open_job(options, settings, is_dry_run=True) as job:
        estimate = dry_run(job.rows_left(), options.spec, settings)
        return replace(estimate, rows_done=job.row_count - estimate.rows)


def _with_earlier_settings(options: JobOptions, settings: RunSettings) -> tuple[JobOptions, RunSettings]:
    """Fill in what the user left open: as the job began if it is resumed, and with the defaults if not."""
    output, spec, writing, model = options.output, options.spec, options.writing, settings.model
    earlier = None
    if output and not options.overwrite and journal_path(output).is_file():
        with open_journal(journal_path(output)) as journal:
            earlier = read_description(journal)
    if not options.has_token_limit:
        modelfile = locate(model).modelfile if model.ollama_name else Modelfile()
        spec = replace(spec, max_tokens=resume.default_token_limit(modelfile, earlier))
    # Another job, under the name of an output that is gone, starts again and owes the earlier one nothing.
    if output and earlier and (output.exists() or not resume.changed_names(earlier, resume.fixed_settings_of(spec))):
        spec = replace(spec, data_keys=tuple(earlier.data_keys))
        reading = replace(
            options.reading,
            detects_by_first_line=earlier.detects_by_first_line,
            began_with_markup=earlier.keeps_markup,
            reads_markup_as_lines=earlier.reads_markup_as_lines,
        )
        options = replace(options, reading=reading)
        writing = replace(writing, parses_json=earlier.parses_json, earlier_format=earlier.format)
    model = replace(model, template=resume.with_first_date(model.template, earlier))
    return replace(options, spec=spec, writing=writing), replace(settings, model=model, spec=spec)


@contextmanager
def _open_job(options: JobOptions, settings: RunSettings, *, is_dry_run: bool = False) -> Iterator["Job"]:
    with open_source(options.inputs, options.spec.column_names, options.reading, options.output) as records:
        source = JobInput(records, options.spec)
        model = resume.identify_model(settings.model, source.adapters, replace(settings.cache, read_only=is_dry_run))
        yield Job(options, source, model)


class Job:
    """The rows of an opened input, on their way to the output. Only `run` changes a file."""

    def __init__(self, options: JobOptions, source: JobInput, model: resume.ModelFingerprints) -> None:
        self.model = model
        self.row_count = min(source.count, options.limit or source.count)
        self._source = source
        self._output = options.output
        self._resumable_output = options.output if is_resumable(options.output) else None
        self._format = OutputFormat(source, options.output, options.writing)
        self._options = options
        self._reports = label_reports(source, options.truth)

    def run(self, engine: AbstractContextManager[Runner], report: ProgressReport = lambda _: None) -> JobTotals:
        """Answer the rows that the journal lacks, and bring the output up to date.

        `engine` is entered only if rows remain, and before any file changes, so a failed load costs nothing.
        """
        path, output = self._resumable_output, self._format
        if output.format in TYPED_FORMATS and self._output is None:
            raise LlamaKVError(f"{output.format} is not text; give -o FILE")
        check_assembly(output, self._source, self.row_count)
        description = replace(
            resume.describe_job(self._source, output, self.model),
            detects_by_first_line=self._options.reading.detects_by_first_line,
            reads_markup_as_lines=self._options.reading.reads_markup_as_lines,
        )
        stdout = sys.stdout  # An engine may redirect it.
        with ExitStack() as stack:
            journal = stack.enter_context(open_journal(journal_path(path) if path else None))
            start = self._plan_start(journal)
            kept = (index for index, outcome in journal.outcomes() if not start.reruns.includes(index, outcome))
            totals = JobTotals(self.row_count, kept=sum(1 for index in kept if index < self.row_count))
            runner = stack.enter_context(engine) if totals.kept < totals.rows else None

            # Forget the rows that run again. An assembled output has no open `file`, and stays as it is until the end.
            file = None
            if not output.is_assembled:
                file = stack.enter_context(self._output.open("ab")) if self._output else stdout.buffer
                # The output is cut before the journal: it must never hold a row that the journal lacks.
                if path and path.stat().st_size != start.output_bytes:
                    file.truncate(start.output_bytes)
            elif path and path.exists():
                description = replace(description, written=[hash_files(path)])
            journal.describe(description, forget=start.reruns.indexes(journal))
            if file and not start.output_bytes:
                file.write(output.header)

            # Write out the saved rows that the output lacks, and then each new one when its turn comes.
            publish = _publisher(journal, file, start.output_rows, report)
            publish(totals)
            if runner:
                rows = (row for row in islice(self._source, self.row_count) if not journal.get(row.index))
                render = save_results if self._source.spec.is_calibrated else output.render
                RowLoop(journal, totals, render, publish).run(rows, runner, self.model.settings.template)

            finished = stack.enter_context(self._calibrated(journal)) if self._source.spec.is_calibrated else journal
            if file is None and totals.done == totals.rows:
                self._assemble((each.text for each in finished.consecutive_rows()), journal, description, stdout.buffer)
            elif file and path and not resume.is_whole_output(path, journal, output.header):
                raise resume.edited_output(path)
            totals.guarded_cells, totals.cut_cells = output.guarded_cells, output.cut_cells
            totals.label_reports = self._count_labels(finished)
        if totals.done != totals.rows:
            raise LlamaKVError(f"only {totals.done:,} of {totals.rows:,} rows ran; run the same command again")
        return totals

    def rows_left(self) -> Iterator[Row]:
        """Yield the rows that `run` would answer. Nothing is written."""
        rows = islice(self._source, self.row_count)
        path = self._resumable_output
        if path is None or not journal_path(path).is_file():
            yield from rows
            return
        with open_journal(journal_path(path)) as journal:
            reruns = self._plan_start(journal).reruns
            for row in rows:
                saved = journal.get(row.index)
                if saved is None or reruns.includes(row.index, saved.outcome):
                    yield row

    def _plan_start(self, journal: Journal) -> resume.Start:
        if self._options.overwrite or self._resumable_output is None:
            return resume.Start()
        limit = self.row_count if self.row_count < self._source.count else None
        return resume.plan_start(self._resumable_output, journal, self._source, self._format, self.model, limit)

    @contextmanager
    def _calibrated(self, journal: Journal) -> Iterator[Journal]:
        """Yield a temporary journal that has the calibrated rows as the output has them."""
        calibrated = CalibratedRows(journal, self._source.count, self._source.spec.label_sets)
        for report in self._reports:
            report.calibration_caveat = calibrated.biases[report.question].caveat
        with open_journal(None) as rendered:
            for saved, results, row in zip(journal.consecutive_rows(), calibrated, self._source, strict=False):
                rendered.put(row.index, saved._replace(text=self._format.render(row, results)))
            yield rendered

    def _count_labels(self, journal: Journal) -> list[LabelReport]:
        """Count the labels in the output, so that the rows of earlier runs count too."""
        if self._reports:
            for saved, row in zip(journal.consecutive_rows(), self._source, strict=False):
                values = self._format.read_back(row, saved.text)
                for report in self._reports:
                    report.add(row.columns, values)
        return self._reports

    def _assemble(
        self, texts: Iterator[bytes], journal: Journal, description: JobDescription, stdout: IO[bytes]
    ) -> None:
        """Write the whole output from the saved rows. A regular file is replaced in one step."""
        path = self._resumable_output
        if path is None:
            with self._output.open("ab") if self._output else nullcontext(stdout) as stream:
                assemble(stream, self._format, self._source, texts)
            return
        # Someone may have saved their own work under this name while the job ran.
        if path.exists() and hash_files(path) not in description.written:
            raise resume.edited_output(path)
        try:
            with atomic_writer(path.resolve()) as file:
                assemble(file, self._format, self._source, texts)
                file.flush()
                if os.chmod in os.supports_fd:
                    os.chmod(file.fileno(), path.stat().st_mode if path.exists() else 0o666 & ~_umask())
                # A kill may leave either the old file or the new one, so the journal knows both as the job's own.
                journal.describe(replace(description, written=[*description.written, hash_files(file.fileno())]))
        except OSError as error:
            raise LlamaKVError(
                f"cannot write {path}: {error.strerror or error}; the rows are saved, so make room, "
                "and run the same command again"
            ) from error


def _publisher(journal: Journal, file: IO[bytes] | None, next_row: int, report: ProgressReport) -> ProgressReport:
    """Return a function that appends to `file` the saved rows that are next in input order, and then calls `report`."""

    def publish(totals: JobTotals) -> None:
        nonlocal next_row
        if file:
            for saved in journal.consecutive_rows(next_row):
                file.write(saved.text)
                next_row += 1
            file.flush()
        report(totals)

    return publish


def _umask() -> int:
    """Return the process's umask, which can be read only by setting it."""
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def is_resumable(output: Path | None) -> bool:
    """Return whether a job with this output keeps a journal. Only one that writes a regular file does."""
    return output is not None and (output.is_file() or not output.exists())


def journal_path(output: Path) -> Path:
    return Path(f"{output.resolve()}{JOURNAL_SUFFIX}")


def check_output(output: Path | None, inputs: Sequence[Path | str | None], *, reads_stdin: bool) -> None:
    """Refuse an output that cannot be written, or that the job also reads. None is standard output."""
    read = [_stat(path) for path in inputs if path]
    if reads_stdin:
        read.append(_stat(sys.stdin))
    written = _stat(output or sys.stdout)
    if written and stat.S_ISREG(written.st_mode) and any(each and os.path.samestat(each, written) for each in read):
        raise LlamaKVError(f"{output or 'standard output'} is also read by this job; choose another output")
    if output is None:
        return
    if output.is_dir() or not output.resolve().parent.is_dir():
        raise LlamaKVError(f"cannot write {output}; give -o a file in a folder that exists")
    if any(path and Path(path).is_dir() and output.resolve().is_relative_to(Path(path).resolve()) for path in inputs):
        raise LlamaKVError(f"{output} is in a folder that this job reads; choose an output outside it")


def _stat(file: Path | str | IO[str] | None) -> os.stat_result | None:
    """Return the status of a path or of an open stream's file, or None if there is no such file."""
    try:
        return None if file is None else os.stat(file if isinstance(file, Path | str) else file.fileno())
    except (OSError, ValueError):
        return None
