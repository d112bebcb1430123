"""`llamakv warm`.

`llamakv explain`.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llamakv.chat.files import listed, read_files
from llamakv.chat.messages import document_text, image_url, opening_messages, piped_text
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
from llamakv.conversations.conversation import DOCUMENT_SEPARATOR, Document, Turn, new_turn
from llamakv.documents.text import printable, read_text
from llamakv.errors import LlamaKVError
from llamakv.settings import CacheSettings, ModelSettings, PromptSource

if TYPE_CHECKING:
    from llamakv.cache.prefix.stats import CallStats
    from llamakv.model import Model
    from llamakv.reuse.explain import Explanation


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
    from llamakv.loader import load_model

    if not (files or patterns or system or tools):
        raise LlamaKVError("there is nothing to warm; give FILES, -f, --system, --system-file or --tools")
    if add and not pin:
        raise LlamaKVError("--add adds to a pin; name one with --pin")
    cache = replace(cache, namespace=namespace)
    turns = _turns(files, patterns, encoding)
    # No reply follows, and a hybrid would keep copies of its state for drafts.
    with closing(load_model(model, replace(cache, drafts=False))) as loaded:
        reports = _warm(loaded, model, system, tools, turns, pin, add=add)
    if as_json:
        print_json([{"source": label, "pin": pin} | asdict(stats) for label, stats in reports])
        return
    for label, stats in reports:
        pinned = f", pinned as {pin}" if pin else ""
        click.echo(
            printable(f"{label}: {stats.prompt_tokens:,} tokens, {stats.cached_tokens:,} already stored{pinned}")
        )


def _warm(
    model: "Model",
    settings: ModelSettings,
    system: str | None,
    tools: list[Any] | None,
    turns: list[tuple[str, Turn]],
    pin: str | None,
    *,
    add: bool,
) -> list[tuple[str, "CallStats"]]:
    """Warm the prompt that chat would send for each turn, in the context that chat would take."""
    from llamakv.chat.context_window import ContextWindow
    from llamakv.chat.file_order import FileOrder
    from llamakv.engine.scheduler import STEP_SECONDS, Scheduler
    from llamakv.reuse.preview import Preview
    from llamakv.reuse.warm import EngineWarmContext, check_on_disk, warm

    # Elsewhere a disk that refuses is only a warning, but here storing is the whole job.
    model.store.transact(lambda transaction: None)
    may_grow = settings.context_tokens is None
    window = ContextWindow(model, lambda: settings.template, may_grow=may_grow, tools=tools)
    for _, turn in turns:
        if may_grow or any(document.name for document in turn.documents):
            model.resize_context(window.size_for(system, documents=turn.documents))
    prompts, reports = [], []
    with closing(Scheduler(model, 1, step_seconds=STEP_SECONDS)) as scheduler:
        for number, (label, given) in enumerate(turns):
            order = FileOrder(window.template, system)
            turn = order.ordered(given)
            messages = opening_messages(system, turn.text and turn.text + DOCUMENT_SEPARATOR)
            preview = Preview(model, messages, settings.template, tools, continued=messages[-1]["role"] == "user")
            source = PromptSource("files", label if given.documents else "")
            with _progress_bar(label, len(preview.rendered.tokens)) as report:
                context = EngineWarmContext(model, scheduler, source, order.branches(turn), report)
                reports.append((label, warm(preview, context, pin, add=add or number > 0)))
            prompts.append(preview.rendered)
    for prompt in prompts:
        check_on_disk(model, prompt)
    return reports


@contextmanager
def _progress_bar(label: str, tokens: int) -> Iterator[Callable[[int], None]]:
    is_hidden = not sys.stderr.isatty()
    with click.progressbar(length=tokens, label=printable(label), file=sys.stderr, hidden=is_hidden) as bar:
        yield lambda held: bar.update(held - bar.pos)


def _turns(files: tuple[Path, ...], patterns: tuple[str, ...], encoding: str | None) -> list[tuple[str, Turn]]:
    """All files are read before the model loads, so that a bad one costs no time."""
    attached = read_files(patterns, encoding)
    if attached and files:
        raise LlamaKVError(f"{files[0]} has no -f before it; put a glob after -f in quotes, or warm FILES apart")
    turns = [(listed(patterns), Turn("", documents=attached))] if attached else []
    for path in files:
        if os.path.isdir(path):
            raise LlamaKVError(f"{path} is a folder; put -f before it to warm its files as one prompt")
        if not (text := document_text(read_text(path, encoding))):
            raise LlamaKVError(f"{path} is empty; there is nothing in it to warm")
        turns.append((str(path), Turn("", documents=[Document(None, text)])))
    return turns or [("system prompt", Turn(""))]


_LISTED_IDENTITIES = 3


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
    from llamakv.loader import load_model

    turn = new_turn(prompt or "", read_files(patterns, encoding), piped_text(encoding))
    turn.images = [image_url(path) for path in images]
    if not (system or turn.text or images or tools):
        raise LlamaKVError("there is nothing to explain; give a PROMPT, -f, piped text or a system prompt")
    if images and not model.may_have_projector:
        raise LlamaKVError("--image needs the model's projector; give --mmproj FILE")
    with closing(load_model(model, CacheSettings(cache_dir, read_only=True, namespace=namespace))) as loaded:
        explanation = _explain(loaded, model, system, tools, turn)
    if as_json:
        print_json(asdict(explanation))
    else:
        click.echo(printable("\n".join(_lines(explanation))))


def _explain(
    model: "Model", settings: ModelSettings, system: str | None, tools: list[Any] | None, turn: Turn
) -> "Explanation":
    """Explain the prompt that chat would send for this turn."""
    from llamakv.chat.context_window import ContextWindow
    from llamakv.chat.file_order import FileOrder
    from llamakv.reuse.explain import explain
    from llamakv.reuse.preview import Preview

    # Chat's context may grow this far. Nothing is decoded here, so it need not exist.
    largest = max(model.context_tokens, model.trained_context)
    if settings.context_tokens is None and model.can_resize_context(largest):
        model.resize_context(largest)
    window = ContextWindow(model, lambda: settings.template, may_grow=False, tools=tools)
    if turn.documents:
        window.size_for(system, documents=turn.documents)
    text = FileOrder(window.template, system).ordered(turn).text
    preview = Preview(model, opening_messages(system, text, turn.images), settings.template, tools)
    return explain(preview, model.identity())


def _lines(found: "Explanation") -> list[str]:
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
        lines.append(
            f"{other.matched_tokens:,} tokens are stored for {other.model} [{other.model_id}], which differs in:"
        )
        lines += [
            f"  {name}: {json.dumps(here)} here, {json.dumps(stored)} there"
            for name, (here, stored) in other.settings.items()
        ]
        if any(str(each).startswith("key ") for each in other.settings.get("namespace", ())):
            lines.append("  Each API key has a cache of its own; --api-key or $LLAMAKV_API_KEY chooses one.")
    return lines
