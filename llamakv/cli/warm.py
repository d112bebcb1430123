"""`llamakv warm`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llamakv.chat.prompt import DOCUMENT_SEPARATOR, document_text, opening_messages
from llamakv.cli.options import (
    FILE,
    cache_options,
    json_option,
    model_options,
    print_json,
    system_options,
    tools_option,
)
from llamakv.errors import LlamaKVError
from llamakv.settings import CacheSettings, ModelSettings
from llamakv.text import printable, read_text

if TYPE_CHECKING:
    from llamakv.prefix.stats import CallStats
    from llamakv.wrapper.llama import CachedLlama


@click.command("warm")
@click.argument("files", nargs=-1, type=FILE)
@system_options
@tools_option
@click.option("--pin", metavar="NAME", help="Add the prefixes to this pin, which is never evicted.")
@json_option
@model_options
@cache_options
def warm_command(
    files: tuple[Path, ...],
    system: str | None,
    encoding: str | None,
    tools: list[Any] | None,
    pin: str | None,
    as_json: bool,
    model: ModelSettings,
    cache: CacheSettings,
) -> None:
    """Compute a system prompt, or each of FILES after it, ahead of time.

    A file is placed as chat places piped text: at the start of the user's message, then a blank line.
    Later commands must use the same model flags and system prompt.

    \b
    llamakv warm --system-file handbook.txt --pin handbook
    llamakv warm report.txt && cat report.txt | llamakv chat "Who wrote this?"
    """
    from llamakv.loading import load_model

    texts = _texts(files, encoding) if files or system or tools else []
    if not texts:
        raise LlamaKVError("there is nothing to warm; give FILES, --system, --system-file or --tools")
    with closing(load_model(model, cache, for_engine=False)) as llm:
        reports = _warm(llm, system, tools, texts, pin)
    if as_json:
        print_json([{"source": label, "pin": pin} | asdict(stats) for label, stats in reports])
        return
    for label, stats in reports:
        pinned = f", pinned as {pin}" if pin else ""
        click.echo(
            printable(f"{label}: {stats.prompt_tokens:,} tokens, {stats.cached_tokens:,} already stored{pinned}")
        )


def _warm(
    llm: "CachedLlama", system: str | None, tools: list[Any] | None, texts: list[tuple[str, str]], pin: str | None
) -> list[tuple[str, "CallStats"]]:
    """Elsewhere a disk that refuses is only a warning, but here storing is the whole job."""
    from llamakv.wrapper.llama import model_of, runner_of
    from llamakv.wrapper.previewing import Preview
    from llamakv.wrapper.warming import check_on_disk, warm

    runner, model, prompts, reports = runner_of(llm), model_of(llm), [], []
    model.store.transact(lambda transaction: None)
    for label, text in texts:
        messages = opening_messages(system, text)
        preview = Preview(model, messages, model.template, tools, continued=messages[-1]["role"] == "user")
        with _progress_bar(label) as report, llm.kv.progress(report):
            prompt, stats = warm(runner, preview, pin, should_stop=None)
        prompts.append(prompt)
        reports.append((label, stats))
    for prompt in prompts:
        check_on_disk(runner, prompt)
    return reports


@contextmanager
def _progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    with click.progressbar(length=100, label=printable(label), file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        yield lambda done, total: bar.update(100 * done // total - bar.pos)


def _texts(files: tuple[Path, ...], encoding: str | None) -> list[tuple[str, str]]:
    """All files are read before the model loads, so that a bad one costs no time."""
    texts = []
    for path in files:
        if not (document := document_text(read_text(path, encoding))):
            raise LlamaKVError(f"{path} is empty; there is nothing in it to warm")
        texts.append((str(path), document + DOCUMENT_SEPARATOR))
    return texts or [("system prompt", "")]
