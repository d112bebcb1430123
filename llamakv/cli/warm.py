"""The commands `llamakv warm` and `llamakv explain`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llamakv.chat.start import read_turn
from llamakv.cli.options import (
    FILE,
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
from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.settings import CacheSettings, ModelSettings

if TYPE_CHECKING:
    from llamakv.reuse.explain import Explanation

_LISTED_IDENTITIES = 3


@click.command("warm")
@click.argument("files", nargs=-1, type=FILE)
@files_option
@system_options
@tools_option
@click.option("--pin", metavar="NAME", help="Keep the prefixes from eviction under this name, in place of what it had.")
@click.option("--add", is_flag=True, help="Add the prefixes to the pin, and keep what it had.")
@json_option
@model_options
@cache_options
@key_namespace_options
def warm_command(
    files: tuple[Path, ...],
    patterns: tuple[str, ...],
    system: str | None,
    encoding: str | None,
    tools: list[Any] | None,
    pin: str | None,
    add: bool,
    as_json: bool,
    model: ModelSettings,
    cache: CacheSettings,
    namespace: str,
) -> None:
    """Compute a system prompt, or files after it, ahead of time.

    All that -f names makes one prompt, as in chat. Each of FILES makes one of its own, as if it were piped to chat.
    Later commands must use the same model flags and system prompt.

    \b
    llamakv warm --system-file handbook.txt --pin handbook
    llamakv warm -f notes/ && llamakv chat -f notes/ "What is still open?"
    llamakv warm report.txt && cat report.txt | llamakv chat "Who wrote this?"
    """
    from llamakv.chat.warm import ChatSetup, turns_to_warm

    if not (files or patterns or system or tools):
        raise LlamaKVError("there is nothing to warm; give FILES, -f, --system, --system-file or --tools")
    if add and not pin:
        raise LlamaKVError("--add adds to a pin; name one with --pin")
    turns = turns_to_warm(files, patterns, encoding)
    setup = ChatSetup(model, replace(cache, namespace=namespace), system, tools)
    reports = setup.warm(turns, _progress_bar, pin, add=add)
    if as_json:
        print_json([{"source": label, "pin": pin} | asdict(stats) for label, stats in reports])
        return
    pinned = f", pinned as {pin}" if pin else ""
    for label, stats in reports:
        counts = f"{stats.prompt_tokens:,} tokens, {stats.cached_tokens:,} already stored"
        click.echo(printable(f"{label}: {counts}{pinned}"))


@contextmanager
def _progress_bar(label: str, tokens: int) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and yield a function that takes how many of the tokens are done."""
    is_hidden = not sys.stderr.isatty()
    with click.progressbar(length=tokens, label=printable(label), file=sys.stderr, hidden=is_hidden) as bar:
        yield lambda held: bar.update(held - bar.pos)


@click.command("explain")
@click.argument("prompt", required=False)
@files_option
@system_options
@tools_option
@click.option("--image", "images", type=FILE, multiple=True, metavar="FILE", help="Image, as for chat.")
@json_option
@model_options
@cache_dir_option
@key_namespace_options
def explain_command(
    prompt: str | None,
    patterns: tuple[str, ...],
    system: str | None,
    encoding: str | None,
    tools: list[Any] | None,
    images: tuple[Path, ...],
    as_json: bool,
    model: ModelSettings,
    cache_dir: Path | None,
    namespace: str,
) -> None:
    """Say how much of a chat prompt would be reused, and why not more. Nothing is decoded or stored.

    \b
    llamakv explain --system-file handbook.txt "What is the leave policy?"
    llamakv explain -f notes/ "What is still open?"
    cat report.txt | llamakv explain "Who wrote this?"
    """
    from llamakv.chat.warm import ChatSetup

    turn = read_turn(prompt or "", patterns, images, encoding)
    if not (system or turn.text or images or tools):
        raise LlamaKVError("there is nothing to explain; give a PROMPT, -f, piped text or a system prompt")
    if images and not model.may_have_projector:
        raise LlamaKVError("--image needs the model's projector; give --mmproj FILE")
    cache = CacheSettings(cache_dir, read_only=True, namespace=namespace)
    explanation = ChatSetup(model, cache, system, tools).explain(turn)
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
