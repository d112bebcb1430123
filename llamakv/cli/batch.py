"""`llamakv batch`: its flags. `llamakv.jobs.job` does the work, and `batch_report` prints what came of it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from llamakv.chat.files import listed
from llamakv.cli.batch_report import note, print_estimate, print_summary
from llamakv.cli.documents import reading_options
from llamakv.cli.help import SectionedCommand
from llamakv.cli.options import FILE, cache_options, model_options, pin_option, system_options, typed_paths
from llamakv.cli.sampling import given_fields, sampling_options
from llamakv.conversations.conversation import message_text
from llamakv.documents.text import read_text
from llamakv.errors import LlamaKVError
from llamakv.jobs.output import OUTPUT_FORMATS, OutputSettings
from llamakv.jobs.questions import by_question, make_questions, split_name, split_question
from llamakv.jobs.sources import InputSettings
from llamakv.jobs.spec import DEFAULT_MAX_TOKENS, JobSpec, job_template, read_examples, read_labels, read_schema
from llamakv.jobs.text_input import FORMATS
from llamakv.settings import BATCH_PARALLEL, CacheSettings, ModelSettings, PromptSource

_COUNT = click.IntRange(1)


@click.command(
    "batch",
    cls=SectionedCommand,
    short_help="Answer every row of a file, and resume after a kill.",
    help=f"""Answer every row of a file. Rows are computed together, and a prefix that they share is prefilled once.

    The input is a table with a template (CSV, Excel, Parquet, JSON or JSONL), OpenAI Batch JSONL, JSONL with "prompt"
    or "messages", lines of text, or a folder, a document or several FILES with a row for each. The output is in input
    order, in the format that its name says. Run the same command again to resume a job and to retry its failed rows. An
    answer has at most {DEFAULT_MAX_TOKENS} tokens unless its row, -n or the model's Modelfile says otherwise; -n -1
    lifts the limit.

    \b
    Examples:
      llamakv batch -m model.gguf -i requests.jsonl -o answers.jsonl
      llamakv batch -i reviews.csv -o labels.csv --template 'Good or bad? {{review}}' --labels good,bad
      llamakv batch -i in.csv -o out.csv --template '{{body}}' --ask 'summary=Sum it up.' --ask 'who=Who wrote it?'
      llamakv batch --system-file handbook.txt < questions.txt
      llamakv batch -i requests.jsonl -o answers.jsonl --ray local --workers 2
    """,
)
@click.argument("files", nargs=-1, type=FILE)
@click.option(
    "-i",
    "--input",
    "inputs",
    type=FILE,
    multiple=True,
    metavar="PATH",
    help="Read the rows from this file or folder [default: standard input].",
)
@click.option(
    "-o", "--output", type=FILE, metavar="FILE", help="Write the answers to this file [default: standard output]."
)
@click.option(
    "--format",
    "file_format",
    type=click.Choice(FORMATS),
    help="Read the input in this format [default: told by its name and content].",
)
@click.option(
    "--sheet",
    metavar="NAME",
    help="Read this sheet of a workbook [default: the first that has the template's columns].",
)
@click.option(
    "--quoting",
    type=click.Choice(["csv", "none"]),
    help="With csv, quotes enclose a table's cells. With none, they are ordinary text [default: csv, but a "
    "stray quote that would swallow rows is an error].",
)
@reading_options
@click.option(
    "--output-format",
    type=click.Choice(OUTPUT_FORMATS),
    help="Write the output in this format [default: told by its name, else jsonl].",
)
@click.option("--answer-column", metavar="NAME", help="Put the answers in a column of this name [default: answer].")
@click.option(
    "--no-formula-guard", is_flag=True, help="Do not put ' before a CSV cell that a spreadsheet would run as a formula."
)
@click.option(
    "--template", metavar="TEXT", help="Send this message for each row, with the row's value in place of each {column}."
)
@click.option("--template-file", type=FILE, metavar="FILE", help="Read the template from a file.")
@pin_option
@system_options
@click.option(
    "--examples",
    type=FILE,
    metavar="FILE",
    help="Show the model the example messages in this JSON or JSONL file before each row.",
)
@click.option(
    "--ask",
    multiple=True,
    metavar="NAME=QUESTION",
    help="Ask this after each row's template, and put the answer in the column NAME. May be repeated. "
    "The values of --labels, --labels-file, --schema and --truth then start with NAME= too. "
    "Questions that all name a {column} need no template.",
)
@click.option(
    "--labels",
    multiple=True,
    metavar="A,B,C",
    help="Allow only these answers. Each row gets the likeliest one, with a confidence.",
)
@click.option("--labels-file", multiple=True, metavar="FILE", help="Read the labels from a file, one on each line.")
@click.option(
    "--truth",
    multiple=True,
    metavar="COLUMN",
    help="Report the accuracy against the right labels, which are in this column.",
)
@click.option(
    "--calibrate",
    is_flag=True,
    help="Estimate from all rows how much the model favours each label, and correct for that.",
)
@click.option("--probabilities", is_flag=True, help="Add a column with each label's probability.")
@click.option("--schema", multiple=True, metavar="FILE|JSON", help="Make each answer follow this JSON schema.")
@sampling_options
@click.option("--limit", type=_COUNT, metavar="N", help="Run only the first N rows.")
@click.option(
    "--dry-run", is_flag=True, help="Show the first prompt and how many rows and tokens are left, and run nothing."
)
@click.option("--overwrite", is_flag=True, help="Start again, replacing the output.")
@click.option(
    "-np",
    "--parallel",
    type=_COUNT,
    default=BATCH_PARALLEL,
    metavar="N",
    help=f"How many rows are computed at once [default: {BATCH_PARALLEL}].",
)
@click.option(
    "--store",
    type=click.Choice(["shared", "all", "none"]),
    default="shared",
    help="Which prompts to add to the cache [default: shared, which is only the prefixes that rows have in common].",
)
@model_options
@cache_options
@click.option("--ray", metavar="ADDRESS|local", help="Run on a Ray cluster, or start one here.")
@click.option(
    "--workers",
    type=_COUNT,
    metavar="N",
    help="Run this many copies of the model on Ray [default: one per GPU, else one per node, or 2 with --ray local].",
)
@click.option(
    "--cpus-per-worker",
    type=_COUNT,
    metavar="N",
    help="Give each Ray worker this many cores [default: -t, else an even share of its node].",
)
@click.option(
    "--gpus-per-worker",
    type=click.FloatRange(0),
    metavar="N",
    help="Give each Ray worker this many GPUs, or a fraction of one [default: 1, if there are any].",
)
def batch_command(*, output: Path | None, model: ModelSettings, cache: CacheSettings, **flags: Any) -> None:
    # These modules are slow to import, and other commands do not need them.
    from llamakv.cache.texts import TextCache
    from llamakv.jobs.job import JobOptions, check_output, estimate_job, is_resumable, run_job
    from llamakv.jobs.local import RunSettings
    from llamakv.jobs.loop import progress_display
    from llamakv.jobs.ray_cluster import RaySettings, require_ray

    paths = [path for path in (*flags["inputs"], *flags["files"]) if str(path) != "-"]
    output = None if str(output) == "-" else output
    if not paths and sys.stdin.isatty():
        raise click.UsageError("there are no rows to read; give -i FILE, or pipe them in")
    ray = None
    if flags["ray"] is not None:
        require_ray()
        ray = RaySettings(flags["ray"], flags["workers"], flags["cpus_per_worker"], flags["gpus_per_worker"])
    elif any(flags[name] is not None for name in ("workers", "cpus_per_worker", "gpus_per_worker")):
        raise LlamaKVError("--workers, --cpus-per-worker and --gpus-per-worker are for Ray; add --ray local")
    documents = ""
    if flags["pin"] is not None:
        from llamakv.warming.pinned import start_from_pin

        flags["system"], pinned, model = start_from_pin(flags["pin"], cache, flags["system"], model, given_fields())
        documents = message_text(pinned, "")
    asked = _Asked(flags)
    files_read = [*typed_paths(but=("output", "cache_dir")), model.path, *model.adapters, *asked.paths]
    check_output(output, files_read, reads_stdin=not paths)
    cache = replace(cache, source=PromptSource("job", listed([path.name for path in paths]) or "(standard input)"))
    stores_texts = not (cache.read_only or flags["dry_run"] or flags["store"] == "none")
    reading = replace(flags["reading"], cache=TextCache(replace(cache, read_only=not stores_texts)))
    options = JobOptions(
        paths,
        output,
        replace(_spec(flags, asked), documents=documents),
        has_token_limit="max_tokens" in flags["sampling"],
        reading=InputSettings(
            flags["file_format"], flags["encoding"], flags["sheet"], flags["quoting"], documents=reading
        ),
        writing=OutputSettings(
            flags["output_format"], flags["answer_column"], not flags["no_formula_guard"], flags["probabilities"]
        ),
        limit=flags["limit"],
        overwrite=flags["overwrite"],
        truth=asked.truth,
    )
    settings = RunSettings(model, cache, flags["parallel"], flags["store"])
    if flags["dry_run"]:
        sys.exit(print_estimate(estimate_job(options, settings)))
    try:
        # A bar would get in the way of answers that go to the same terminal.
        with progress_display(shown=output is not None or not sys.stdout.isatty()) as report:
            totals = run_job(options, settings, ray, report)
    except KeyboardInterrupt:
        note("Stopped. Run the same command to resume." if is_resumable(output) else "Stopped.")
        sys.exit(130)
    sys.exit(print_summary(totals, resumable=is_resumable(output)))


class _Asked:
    """The flags that can be given for each question, with their values by its name. No file is read yet."""

    def __init__(self, flags: dict[str, Any]) -> None:
        self.questions = list(map(split_question, flags["ask"]))
        names = [name for name, _ in self.questions]

        def values(flag: str) -> dict[str, str]:
            return by_question(flag, [split_name(text, names) for text in flags[flag[2:].replace("-", "_")]], names)

        typed, in_files = values("--labels"), values("--labels-file")
        if typed.keys() & in_files.keys():
            raise LlamaKVError("--labels and --labels-file both give labels; give one of them")
        self.labels: dict[str, Path | str] = {**typed, **{name: Path(text) for name, text in in_files.items()}}
        self.schemas: dict[str, Path | str] = {
            name: text if text.lstrip().startswith("{") else Path(text) for name, text in values("--schema").items()
        }
        self.truth = values("--truth")
        self.paths = [given for given in (*self.labels.values(), *self.schemas.values()) if isinstance(given, Path)]


def _spec(flags: dict[str, Any], asked: _Asked) -> JobSpec:
    """Return what the flags add to every row, with the files that they name read."""
    template, sampling = flags["template"], dict(flags["sampling"])
    if flags["template_file"]:
        if template is not None:
            raise LlamaKVError("--template and --template-file both give a template; give one of them")
        template = read_text(flags["template_file"], flags["encoding"]).strip()
    labels = {name: read_labels(given, flags["encoding"]) for name, given in asked.labels.items()}
    schemas = {name: read_schema(given) for name, given in asked.schemas.items()}
    questions = make_questions(asked.questions, labels, schemas)
    max_tokens = sampling.pop("max_tokens", DEFAULT_MAX_TOKENS)
    return JobSpec(
        template=job_template(template, questions),
        system=flags["system"],
        examples=read_examples(flags["examples"]) if flags["examples"] else [],
        schema=schemas.get(""),
        max_tokens=max_tokens if max_tokens > 0 else None,
        temperature=sampling.pop("temperature", None),
        seed=sampling.pop("seed", None),
        labels=labels.get("", ()),
        sampling=sampling,
        questions=questions,
        is_calibrated=flags["calibrate"],
    )
