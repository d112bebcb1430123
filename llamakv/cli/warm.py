"""`llamakv warm`.

`llamakv explain`.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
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
    from llamakv.reuse.explain import Explanation
    from llamakv.wrapper.llama import CachedLlama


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
    if not (files or patterns or system or tools):
        raise LlamaKVError("there is nothing to warm; give FILES, -f, --system, --system-file or --tools")
    if add and not pin:
        raise LlamaKVError("--add adds to a pin; name one with --pin")
    cache = replace(cache, namespace=namespace)
    turns = _turns(files, patterns, encoding)
    with closing(_load(model, cache, system, tools, turns)) as llm:
        reports = _warm(llm, system, tools, turns, pin, add=add)
    if as_json:
        print_json([{"source": label, "pin": pin} | asdict(stats) for label, stats in reports])
        return
    for label, stats in reports:
        pinned = f", pinned as {pin}" if pin else ""
        click.echo(
            printable(f"{label}: {stats.prompt_tokens:,} tokens, {stats.cached_tokens:,} already stored{pinned}")
        )


def _load(
    settings: ModelSettings,
    cache: CacheSettings,
    system: str | None,
    tools: list[Any] | None,
    turns: list[tuple[str, Turn]],
) -> "CachedLlama":
    """With the context that chat would take. Only a loaded model counts tokens, so a larger one takes a second load."""
    from llamakv.chat.context_window import ContextWindow
    from llamakv.loader import load_model

    llm = load_model(settings, cache, for_engine=False)
    if settings.context_tokens is not None:
        return llm
    with ExitStack() as unused:
        unused.callback(llm.close)
        window = ContextWindow(llm, lambda: settings.template, may_grow=True, tools=tools)
        size = max(window.size_for(system, documents=turn.documents) for _, turn in turns)
        if size == llm.n_ctx():
            unused.pop_all()
            return llm
    return load_model(replace(settings, context_tokens=size), cache, for_engine=False)


def _warm(
    llm: "CachedLlama",
    system: str | None,
    tools: list[Any] | None,
    turns: list[tuple[str, Turn]],
    pin: str | None,
    *,
    add: bool,
) -> list[tuple[str, "CallStats"]]:
    """Elsewhere a disk that refuses is only a warning, but here storing is the whole job."""
    from llamakv.chat.context_window import ContextWindow
    from llamakv.chat.file_order import FileOrder
    from llamakv.reuse.preview import Preview
    from llamakv.reuse.warm import check_on_disk, warm
    from llamakv.wrapper.llama import model_of, runner_of

    runner, model, prompts, reports = runner_of(llm), model_of(llm), [], []
    model.store.transact(lambda transaction: None)
    window = ContextWindow(llm, lambda: model.template, may_grow=False, tools=tools)
    for number, (label, given) in enumerate(turns):
        if any(document.name for document in given.documents):
            window.size_for(system, documents=given.documents)
        arranger = FileOrder(window.template, system)
        turn = arranger.ordered(given)
        messages = opening_messages(system, turn.text and turn.text + DOCUMENT_SEPARATOR)
        preview = Preview(model, messages, model.template, tools, continued=messages[-1]["role"] == "user")
        source = PromptSource("files", label if given.documents else "")
        with _progress_bar(label) as report, llm.kv.progress(report):
            prompt, stats = warm(
                runner, preview, pin, None, add=add or number > 0, branches=arranger.branches(turn), source=source
            )
        prompts.append(prompt)
        reports.append((label, stats))
    for prompt in prompts:
        check_on_disk(runner, prompt)
    return reports


@contextmanager
def _progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    with click.progressbar(length=100, label=printable(label), file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        yield lambda done, total: bar.update(100 * done // total - bar.pos)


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
    llm = load_model(model, CacheSettings(cache_dir, read_only=True, namespace=namespace), for_engine=False)
    try:
        text = _as_chat_sends(llm, model, system, tools, turn)
        explanation = llm.kv.explain(opening_messages(system, text, turn.images), tools=tools)
    finally:
        llm.close()
    if as_json:
        print_json(asdict(explanation))
    else:
        click.echo(printable("\n".join(_lines(explanation))))


def _as_chat_sends(
    llm: "CachedLlama", settings: ModelSettings, system: str | None, tools: list[Any] | None, turn: Turn
) -> str:
    from llamakv.chat.context_window import ContextWindow, trained_context
    from llamakv.chat.file_order import FileOrder
    from llamakv.wrapper.llama import model_of

    if settings.context_tokens is None:
        # Chat's context may grow this far. Nothing is decoded here, so it need not exist.
        model_of(llm).context_tokens = max(llm.n_ctx(), trained_context(llm))
    window = ContextWindow(llm, lambda: settings.template, may_grow=False, tools=tools)
    if turn.documents:
        window.size_for(system, documents=turn.documents)
    return FileOrder(window.template, system).ordered(turn).text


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
