"""`llamakv batch`."""

import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from llamakv.chat.files import listed
from llamakv.cli.options import FILE, cache_options, model_options, system_options, typed_paths
from llamakv.cli.sampling import sampling_options
from llamakv.documents.text import printable, read_text
from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import RowTemplate
from llamakv.jobs.output import OUTPUT_FORMATS, OutputSettings
from llamakv.jobs.sources import InputSettings
from llamakv.jobs.spec import DEFAULT_MAX_TOKENS, JobSpec, read_examples, read_labels, read_schema
from llamakv.jobs.text_input import FORMATS
from llamakv.settings import BATCH_PARALLEL, CacheSettings, ModelSettings, PromptSource

if TYPE_CHECKING:
    from llamakv.jobs.local import Estimate
    from llamakv.jobs.loop import JobTotals

_COUNT = click.IntRange(1)


@click.command(
    "batch",
    short_help="Answer every row of a file, and resume after a kill.",
    help=f"""Answer every row of a file, decoding rows together and each shared prefix once.

    The input is a table with a template (CSV, Excel, Parquet, JSON or JSONL), OpenAI Batch JSONL, JSONL with "prompt"
    or "messages", lines of text, or a folder or several FILES with a row for each. The output is in input order, in the
    format that its name says. Run the same command again to resume a job and to retry its failed rows. An answer has at
    most {DEFAULT_MAX_TOKENS} tokens unless its row, -n or the model's Modelfile says otherwise; -n -1 lifts the
    limit.

    \b
    Examples:
      llamakv batch -m model.gguf -i requests.jsonl -o answers.jsonl
      llamakv batch -i reviews.csv -o labels.csv --template 'Good or bad? {{review}}' --labels good,bad
      llamakv batch --system-file handbook.txt < questions.txt
      llamakv batch -i requests.jsonl -o answers.jsonl --ray local --workers 2
    """,
)
@click.argument("files", nargs=-1, type=FILE)
@click.option(
    "-i", "--input", "inputs", type=FILE, multiple=True, metavar="PATH", help="Rows [default: standard input]."
)
@click.option("-o", "--output", type=FILE, metavar="FILE", help="Answers [default: standard output].")
@click.option("--format", "file_format", type=click.Choice(FORMATS), help="Input format [default: detected].")
@click.option("--sheet", metavar="NAME", help="Of a workbook [default: the first with the template's columns].")
@click.option(
    "--quoting",
    type=click.Choice(["csv", "none"]),
    help="Whether quotes enclose a table's cells, or are text [default: csv, but stop at a quote that hides rows].",
)
@click.option("--output-format", type=click.Choice(OUTPUT_FORMATS), help="[default: by the output's name, else jsonl]")
@click.option("--answer-column", metavar="NAME", help="[default: answer]")
@click.option("--no-formula-guard", is_flag=True, help="In CSV, put no ' before a cell that looks like a formula.")
@click.option("--template", metavar="TEXT", help="User message, with {column} for each row's value.")
@click.option("--template-file", type=FILE, metavar="FILE", help="Read the template from a file.")
@system_options
@click.option("--examples", type=FILE, metavar="FILE", help="Few-shot messages, as JSON or JSONL.")
@click.option("--labels", metavar="A,B,C", help="The only answers. Each row gets the likeliest, with a confidence.")
@click.option("--labels-file", type=FILE, metavar="FILE", help="Read the labels from a file, one on each line.")
@click.option("--schema", metavar="FILE|JSON", help="JSON schema that answers must follow.")
@sampling_options
@click.option("--limit", type=_COUNT, metavar="N", help="Run only the first N rows.")
@click.option("--dry-run", is_flag=True, help="Show the first prompt, and the rows, tokens and time left.")
@click.option("--overwrite", is_flag=True, help="Start again, replacing the output.")
@click.option(
    "-np", "--parallel", type=_COUNT, default=BATCH_PARALLEL, metavar="N", show_default=True, help="Rows at once."
)
@click.option(
    "--store",
    type=click.Choice(["shared", "all", "none"]),
    default="shared",
    help="What to add to the cache [default: prefixes that rows share].",
)
@model_options
@cache_options
@click.option("--ray", "ray_address", metavar="ADDRESS|local", help="Run on a Ray cluster, or start one here.")
@click.option("--workers", type=_COUNT, metavar="N", help="Copies of the model [default: one a node; 2 if local].")
@click.option("--cpus-per-worker", type=_COUNT, metavar="N", help="[default: -t, else an even share of a node]")
@click.option("--gpus-per-worker", type=click.FloatRange(0), metavar="N", help="May be a fraction [default: 0].")
def batch_command(
    *,
    files: tuple[Path, ...],
    inputs: tuple[Path, ...],
    output: Path | None,
    file_format: str | None,
    sheet: str | None,
    quoting: Literal["csv", "none"] | None,
    output_format: str | None,
    answer_column: str | None,
    no_formula_guard: bool,
    template: str | None,
    template_file: Path | None,
    system: str | None,
    encoding: str | None,
    examples: Path | None,
    labels: str | None,
    labels_file: Path | None,
    schema: str | None,
    sampling: dict[str, Any],
    limit: int | None,
    dry_run: bool,
    overwrite: bool,
    parallel: int,
    store: Literal["shared", "all", "none"],
    model: ModelSettings,
    cache: CacheSettings,
    ray_address: str | None,
    workers: int | None,
    cpus_per_worker: int | None,
    gpus_per_worker: float | None,
) -> None:
    from llamakv.jobs import job
    from llamakv.jobs.local import RunSettings
    from llamakv.jobs.loop import progress_display
    from llamakv.jobs.ray_cluster import RaySettings, require_ray

    paths = [path for path in (*inputs, *files) if str(path) != "-"]
    output = None if str(output) == "-" else output
    if not paths and sys.stdin.isatty():
        raise click.UsageError("there are no rows to read; give -i FILE, or pipe them in")
    ray = None
    if ray_address is not None:
        require_ray()
        ray = RaySettings(ray_address, workers, cpus_per_worker, gpus_per_worker or 0)
    elif (workers, cpus_per_worker, gpus_per_worker) != (None, None, None):
        raise LlamaKVError("--workers, --cpus-per-worker and --gpus-per-worker are for Ray; add --ray local")
    files_read = [*typed_paths(but=("output", "cache_dir")), model.path, *model.adapters, schema]
    job.check_output(output, files_read, reads_stdin=not paths)
    max_tokens = sampling.get("max_tokens", DEFAULT_MAX_TOKENS)
    spec = JobSpec(
        template=_template(template, template_file, encoding),
        system=system,
        examples=read_examples(examples) if examples else [],
        schema=_schema(schema),
        max_tokens=max_tokens if max_tokens > 0 else None,
        temperature=sampling.get("temperature"),
        seed=sampling.get("seed"),
        labels=read_labels(labels, labels_file, encoding),
        sampling={name: value for name, value in sampling.items() if name not in ("max_tokens", "temperature", "seed")},
    )
    cache = replace(cache, source=PromptSource("job", listed([path.name for path in paths]) or "(standard input)"))
    reading = InputSettings(file_format, encoding, sheet, quoting)
    writing = OutputSettings(output_format, answer_column, guards_formulas=not no_formula_guard)
    run = RunSettings(model, cache, parallel, store)
    options = job.JobOptions(paths, reading, output, writing, spec, "max_tokens" in sampling, run, limit, overwrite)
    if dry_run:
        sys.exit(_print_estimate(job.estimate_job(options)))
    try:
        with progress_display(shown=output is not None or not sys.stdout.isatty()) as report:
            totals = job.run_job(options, ray, report)
    except KeyboardInterrupt:
        _note("Stopped. Run the same command to resume." if job.is_resumable(output) else "Stopped.")
        sys.exit(130)
    sys.exit(_print_summary(totals, resumable=job.is_resumable(output)))


def _template(text: str | None, path: Path | None, encoding: str | None) -> RowTemplate | None:
    if text is not None and path is not None:
        raise LlamaKVError("--template and --template-file both give a template; give one of them")
    text = read_text(path, encoding).strip() if path else text
    return None if text is None else RowTemplate(text)


def _schema(value: str | None) -> dict[str, Any] | None:
    """Read the value of --schema, which is either the JSON itself or a file's path."""
    if value is None:
        return None
    return read_schema(value if value.lstrip().startswith("{") else Path(value))


def _note(text: str) -> None:
    click.echo(printable(text), err=True)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _share(part: int, whole: int) -> str:
    return f"{part:,} ({part / max(1, whole):.0%})"


def _print_errors(errors: list[tuple[int, str]], count: int) -> int:
    for line, message in errors:
        _note(f"  line {line}: {message[:400]}")
    if count > len(errors):
        _note(f"  and {count - len(errors):,} more")
    return 1 if count else 0


def _print_estimate(estimate: "Estimate") -> int:
    if estimate.first_prompt is not None:
        click.echo(f"First prompt:\n{printable(estimate.first_prompt)}\n")
    done = f"; {estimate.rows_done:,} more are done already" if estimate.rows_done else ""
    click.echo(f"Rows: {estimate.rows:,}, of which {estimate.error_count:,} would fail{done}")
    click.echo(f"Prompt tokens: {estimate.prompt_tokens:,}")
    click.echo(f"Expected reuse: {_share(estimate.reused_tokens, estimate.prompt_tokens)}")
    if speed := estimate.speed:
        seconds = (
            estimate.prompt_tokens - estimate.reused_tokens
        ) / speed.prompts + estimate.label_tokens / speed.replies
        more = f", and {_duration(10 * estimate.sampled_rows / speed.replies)} for every 10 tokens that answers average"
        click.echo(f"Time on one worker: about {_duration(seconds)}{more * bool(estimate.sampled_rows)}")
    return _print_errors(estimate.errors, estimate.error_count)


def _print_summary(totals: "JobTotals", *, resumable: bool) -> int:
    kept = f", {totals.kept:,} kept from an earlier run" if totals.kept else ""
    _note(f"Rows: {totals.answered:,} answered{kept}, {totals.failed:,} failed")
    if totals.answered:
        reused = _share(totals.cached_tokens, totals.prompt_tokens)
        _note(f"Tokens: {totals.prompt_tokens:,} in prompts, {reused} reused; {totals.completion_tokens:,} generated")
    if totals.cut_off:
        _note(f"Answers cut off: {totals.cut_off:,}; raise -n or the row's max_tokens, or -c if the context was full")
    if totals.guarded_cells:
        _note(
            f"Cells given a leading ', so that no spreadsheet runs them: {totals.guarded_cells:,}; "
            "--no-formula-guard turns that off"
        )
    if totals.kept == totals.rows:
        _note("Nothing was left to do; --overwrite starts again.")
    if totals.failed:
        _note("Failed rows (run the same command to retry them):" if resumable else "Failed rows:")
    return _print_errors(totals.first_errors, totals.failed)
