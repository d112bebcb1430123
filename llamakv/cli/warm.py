"""The commands `llamakv warm` and `llamakv explain`."""

import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llamakv.cache.manage.recipes import PinnedPrompt, PinRecipe
from llamakv.cache.store.layout import CacheLayout, Removals, read_removals
from llamakv.cache.texts import TextCache
from llamakv.chat.start import read_turn
from llamakv.cli.documents import reading_options
from llamakv.cli.help import SectionedCommand
from llamakv.cli.options import (
    FILE,
    TOOLS_FILE,
    cache_dir_option,
    cache_options,
    files_option,
    json_option,
    key_namespace_options,
    model_options,
    print_json,
    system_options,
    tools_option,
)
from llamakv.cli.sampling import given_fields
from llamakv.directory import CacheDirectory
from llamakv.documents.text import ReadSettings, printable
from llamakv.errors import LlamaKVError
from llamakv.files import default_cache_dir
from llamakv.settings import CacheSettings, ModelSettings

if TYPE_CHECKING:
    from llamakv.reuse.explain import Explanation
    from llamakv.warming.prompts import WarmTask

_LISTED_IDENTITIES = 3


@click.command("warm", cls=SectionedCommand)
@click.argument("files", nargs=-1, type=FILE)
@files_option
@reading_options
@system_options
@tools_option
@click.option(
    "--pin",
    metavar="NAME",
    help="Pin the prompt under this name, so that it is never evicted. This replaces a pin of that name.",
)
@click.option("--add", is_flag=True, help="Add the prompt to the pin, instead of replacing the pin.")
@click.option("--pins", "refreshes", is_flag=True, help="Bring every pin up to date, or only the one that --pin names.")
@click.option(
    "--watch", is_flag=True, help="Keep running, and prefill again when a file is saved and when the date changes."
)
@json_option
@model_options
@cache_options
@key_namespace_options
def warm_command(
    files: tuple[Path, ...],
    patterns: tuple[str, ...],
    reading: ReadSettings,
    system: str | None,
    encoding: str | None,
    tools: list[Any] | None,
    pin: str | None,
    add: bool,
    refreshes: bool,
    watch: bool,
    as_json: bool,
    model: ModelSettings,
    cache: CacheSettings,
    namespace: str,
) -> None:
    """Prefill a system prompt and files ahead of time.

    The files that you give with -f make one prompt together, as they do in chat. Each of FILES makes a prompt of its
    own, as if it were piped to chat.

    A pin is a prompt that is never evicted. It remembers its model, flags and files, so --pins can bring it up to date
    after an edit, on a new day, or under a new llama.cpp. Only what has changed is prefilled again. With nothing else
    to warm, --watch keeps all pins up to date.

    \b
    Examples:
      llamakv warm --system-file handbook.txt --pin handbook
      llamakv warm -f notes/ && llamakv chat -f notes/ "What is still open?"
      llamakv warm -f notes/ --pin notes --watch
      llamakv warm --pins
      llamakv warm report.txt && cat report.txt | llamakv chat "Who wrote this?"
    """
    from llamakv.cache.manage.pins import PinTarget
    from llamakv.warming.files import origin_of, with_documents
    from llamakv.warming.prompts import WarmTask

    if add and not pin:
        raise LlamaKVError("--add adds to a pin; name one with --pin")
    if not (files or patterns or system or tools):
        if not (refreshes or watch):
            raise LlamaKVError("there is nothing to warm; give FILES, -f, --system, --system-file, --tools or --pins")
        _refresh_pins(pin, model, cache, watch=watch, as_json=as_json)
        return
    if refreshes:
        raise LlamaKVError("--pins warms what the pins remember; leave out FILES, -f, --system and --tools")
    context = click.get_current_context()
    origin = origin_of(model, system, context.params["system_files"], context.meta[TOOLS_FILE], encoding)
    recipe = PinRecipe(system, tools=tools, template=model.template, origin=origin)
    recipes = with_documents(recipe, files, patterns, replace(reading, cache=TextCache(cache)))
    # The later prompts join the first in its pin.
    targets = [None if pin is None else PinTarget(pin, add or index > 0) for index in range(len(recipes))]
    tasks = [WarmTask(recipe, namespace, target) for recipe, target in zip(recipes, targets, strict=True)]
    _warm(tasks, model, cache, as_json=as_json)
    if watch and pin is not None:
        _refresh_pins(pin, model, cache, watch=True, as_json=as_json)
    elif watch:
        _keep_warm(recipes, namespace, model, cache, as_json=as_json)


def _warm(tasks: "list[WarmTask]", settings: ModelSettings, cache: CacheSettings, *, as_json: bool) -> None:
    """Load the model, warm the tasks' prompts, and say what was stored."""
    from llamakv.warming.prompts import loaded_for_warming, warm_tasks

    with loaded_for_warming(settings, cache) as model:
        reports = list(zip(tasks, warm_tasks(model, settings, tasks, _progress_bar), strict=True))
    pin = tasks[0].pin.name if tasks[0].pin else None
    if as_json:
        print_json([{"source": task.label, "pin": pin} | asdict(stats) for task, stats in reports])
        return
    pinned = f", pinned as {pin}" if pin else ""
    for task, stats in reports:
        counts = f"{stats.prompt_tokens:,} tokens, {stats.cached_tokens:,} already stored"
        click.echo(printable(f"{task.label}: {counts}{pinned}"))


def _refresh_pins(name: str | None, flags: ModelSettings, cache: CacheSettings, *, watch: bool, as_json: bool) -> None:
    """Bring all pins up to date, or the one with this name. With `watch`, go on doing that until Ctrl-C."""
    from llamakv.warming.refresh import Refresher, described
    from llamakv.warming.watch import due_pins

    refresher = Refresher(cache, flags, given_fields(), _progress_bar)

    def refresh(prompts: list[PinnedPrompt]) -> bool:
        """Print how each prompt has fared, and return whether all are up to date."""
        reports = []
        for report in refresher.refresh(prompts):
            reports.append(report)
            if not as_json:
                click.echo(printable(described(report)), err=report.problem is not None)
        if as_json:
            heads = ({"source": each.label, "pin": each.pin, "problem": each.problem} for each in reports)
            print_json(
                [head | (asdict(each.stats) if each.stats else {}) for head, each in zip(heads, reports, strict=True)]
            )
        return not any(report.problem for report in reports)

    prompts = CacheDirectory(cache.cache_dir).pinned_prompts(name)
    if not prompts:
        click.echo("There are no pins yet; `llamakv warm --pin NAME` makes one.", err=True)
    if watch:
        with _watching() as stop:
            for due in due_pins(cache, stop, name):
                refresh(due)
    elif not refresh(prompts):
        sys.exit(1)


def _keep_warm(
    recipes: list[PinRecipe], namespace: str, settings: ModelSettings, cache: CacheSettings, *, as_json: bool
) -> None:
    """Warm prompts that are in no pin again whenever they are due, until Ctrl-C."""
    from llamakv.warming.files import read_again
    from llamakv.warming.prompts import WarmTask
    from llamakv.warming.watch import due_prompts

    layout = CacheLayout(cache.cache_dir or default_cache_dir())
    at_start = read_removals(layout) or Removals()
    with _watching() as stop:
        for due in due_prompts(lambda: recipes, stop):
            if (read_removals(layout) or at_start).forgets != at_start.forgets:
                raise LlamaKVError("`forget` has run, and this might store its text again; start it anew to go on")
            for recipe in due:
                try:
                    recipes[recipes.index(recipe)] = now = read_again(recipe)
                    _warm([WarmTask(now, namespace)], settings, cache, as_json=as_json)
                except (LlamaKVError, OSError) as error:
                    click.echo(printable(f"Error: {error}"), err=True)


@contextmanager
def _watching() -> Iterator[threading.Event]:
    """Say that files are being watched, and end the block quietly on Ctrl-C. The event that is yielded is never set."""
    click.echo("Watching for changes; Ctrl-C stops.", err=True)
    with suppress(KeyboardInterrupt):
        yield threading.Event()


@contextmanager
def _progress_bar(label: str, tokens: int) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and yield a function that takes how many of the tokens are done."""
    is_hidden = not sys.stderr.isatty()
    with click.progressbar(length=tokens, label=printable(label), file=sys.stderr, hidden=is_hidden) as bar:
        yield lambda held: bar.update(held - bar.pos)


@click.command("explain", cls=SectionedCommand, short_help="Say how much of a prompt the cache has, and why not more.")
@click.argument("prompt", required=False)
@files_option
@reading_options
@system_options
@tools_option
@click.option(
    "--image",
    "images",
    type=FILE,
    multiple=True,
    metavar="FILE",
    help="Attach an image, as chat does. May be repeated.",
)
@json_option
@model_options
@cache_dir_option
@key_namespace_options
def explain_command(
    prompt: str | None,
    patterns: tuple[str, ...],
    reading: ReadSettings,
    system: str | None,
    encoding: str | None,
    tools: list[Any] | None,
    images: tuple[Path, ...],
    as_json: bool,
    model: ModelSettings,
    cache_dir: Path | None,
    namespace: str,
) -> None:
    """Say how much of a chat prompt would be reused, and why not more. Nothing is prefilled or stored.

    \b
    Examples:
      llamakv explain --system-file handbook.txt "What is the leave policy?"
      llamakv explain -f notes/ "What is still open?"
      cat report.txt | llamakv explain "Who wrote this?"
    """
    from llamakv.warming.prompts import explain_turn

    cache = CacheSettings(cache_dir, read_only=True, namespace=namespace, remote="")
    turn = read_turn(prompt or "", patterns, images, encoding, reading=replace(reading, cache=TextCache(cache)))
    if not (system or turn.text or images or tools):
        raise LlamaKVError("there is nothing to explain; give a PROMPT, -f, piped text or a system prompt")
    if images and not model.may_have_projector:
        raise LlamaKVError("--image needs the model's projector; give --mmproj FILE")
    explanation = explain_turn(model, cache, PinRecipe(system, tools=tools, template=model.template), turn)
    if as_json:
        print_json(asdict(explanation))
    else:
        click.echo(printable("\n".join(_explanation_lines(explanation))))


def _explanation_lines(found: "Explanation") -> list[str]:
    """Say what would be reused, where the prompt leaves a stored one, and which other settings have more of it."""
    source = ", from disk" if found.cached_tokens else ""
    lines = [f"{found.cached_tokens:,} of {found.prompt_tokens:,} prompt tokens would be reused{source}."]
    if found.matched_tokens > found.cached_tokens + 1:
        lines.append(f"{found.matched_tokens:,} match, but this model can resume only from a checkpoint.")
    if difference := found.difference:
        lines += [
            f"The prompt leaves a stored one at token {difference.position:,}:",
            f"  both    {difference.before!r}",
            f"  prompt  {difference.prompt_text!r}",
            f"  stored  {difference.stored_text!r}",
        ]
        if difference.is_in_date:
            lines.append("That is the date, which this chat template writes; give the stored one's with --date.")
    elif found.matched_tokens < found.prompt_tokens:
        lines.append(
            "Nothing stored goes on from there." if found.matched_tokens else "Nothing is stored under these settings."
        )
    for other in found.other_identities[:_LISTED_IDENTITIES]:
        model = f"{other.model} [{other.model_id}]"
        lines.append(f"{other.matched_tokens:,} tokens are stored for {model}, which differs in:")
        for name, (here, stored) in other.settings.items():
            lines.append(f"  {name}: {json.dumps(here)} here, {json.dumps(stored)} there")
        if any(str(each).startswith("key ") for each in other.settings.get("namespace", ())):
            lines.append("  Each API key has a cache of its own; --api-key or $LLAMAKV_API_KEY chooses one.")
    return lines
