"""`llamakv explain`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llamakv.chat.files import read_files
from llamakv.chat.prompt import image_url, opening_messages, piped_text
from llamakv.cli.keys import key_namespace_options
from llamakv.cli.options import (
    FILE,
    cache_dir_option,
    files_option,
    json_option,
    model_options,
    print_json,
    system_options,
    tools_option,
)
from llamakv.errors import LlamaKVError
from llamakv.saved.conversation import Turn, new_turn
from llamakv.settings import CacheSettings, ModelSettings
from llamakv.text import printable

if TYPE_CHECKING:
    from llamakv.wrapper.explaining import Explanation
    from llamakv.wrapper.llama import CachedLlama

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
    from llamakv.loading import load_model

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
    from llamakv.chat.arranging import FileOrder
    from llamakv.chat.history import ContextWindow
    from llamakv.chat.sizing import trained_context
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
