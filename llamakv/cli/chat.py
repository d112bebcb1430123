"""The command `llamakv chat`."""

import atexit
import gc
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from llamakv.cache.texts import TextCache
from llamakv.chat.files import listed, mentioned_files
from llamakv.chat.start import choose_model, open_transcript, read_turn, use_system_flags
from llamakv.cli.documents import reading_options
from llamakv.cli.help import SectionedCommand
from llamakv.cli.options import (
    FILE,
    cache_options,
    files_option,
    idle_work_option,
    model_options,
    pin_option,
    system_options,
)
from llamakv.cli.sampling import ChatFlags, chat_sampling, given_fields, sampling_options, schema_option
from llamakv.conversations.conversation import Document, current_documents
from llamakv.documents.text import ReadSettings, printable
from llamakv.errors import LlamaKVError
from llamakv.settings import CacheSettings, ModelSettings

_INTERRUPTED = 130  # A shell gives this exit status to a program that Ctrl-C has ended.


@click.command("chat", cls=SectionedCommand, short_help="Talk to a model, or ask it one question.")
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@files_option
@reading_options
@click.option(
    "--in-parts/--no-in-parts",
    default=None,
    help="Split files that do not fit in the context into parts, ask each part, and combine the findings "
    "[default: off, or as in the conversation's last turn].",
)
@pin_option
@system_options
@click.option("--image", "images", type=FILE, multiple=True, metavar="FILE", help="Attach an image. May be repeated.")
@click.option("--continue", "resume", is_flag=True, help="Resume the most recent conversation.")
@click.option("--conversation", "name", metavar="NAME", help="Resume the conversation of this name, or start it.")
@click.option("--no-save", is_flag=True, help="Save no conversation, no input history and no cache entry.")
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print the reply as OpenAI's completion object, which includes the token counts.",
)
@click.option(
    "-q",
    "--quiet",
    is_flag=True,
    help="Print only the reply, without the reasoning, the progress bar and the line on reuse.",
)
@idle_work_option
@schema_option
@sampling_options
@model_options
@cache_options
def chat_command(
    *,
    words: tuple[str, ...],
    patterns: tuple[str, ...],
    reading: ReadSettings,
    in_parts: bool | None,
    pin: str | None,
    system: str | None,
    encoding: str | None,
    images: tuple[Path, ...],
    resume: bool,
    name: str | None,
    no_save: bool,
    as_json: bool,
    quiet: bool,
    idle_work: bool,
    schema: str | None,
    sampling: dict[str, Any],
    model: ModelSettings,
    cache: CacheSettings,
) -> None:
    """Talk to a model. With PROMPT or piped text, print one answer and leave.

    Files and piped text go before PROMPT, so another question about them needs no new prefill of them. Without -c, the
    context grows to hold them. Every turn is saved. A resumed conversation keeps its files, its system prompt and its
    model unless flags replace them, and it reads a file again if that was edited since.

    \b
    Examples:
      llamakv chat
      llamakv chat -m model.gguf --system-file handbook.txt "How many days of leave do I get?"
      llamakv chat -f report.pdf -f notes/ "What is still open?"
      llamakv chat -f src/ --exclude '*.lock' --in-parts "Where are retries handled?"
      llamakv chat --pin handbook "How many days of leave do I get?"
      cat report.txt | llamakv chat "What are the risks?"
      llamakv chat --continue "And the costs?"
      llamakv chat -m model.gguf --mmproj projector.gguf --image cat.jpg "What is this?"
    """
    sampling = chat_sampling(sampling, schema)
    transcript = open_transcript(name, resume=resume, saves=not no_save)
    context, given, pinned = click.get_current_context(), given_fields(), list[Document]()
    system_files = context.params["system_files"]
    if pin is not None:
        from llamakv.warming.pinned import start_from_pin

        typed_system = system
        system, pinned, model = start_from_pin(pin, cache, system, model, given)
        given = {*vars(model), *vars(model.template)} - {"template"}
        if system != typed_system:  # Only files that open the system prompt are followed.
            system_files = ()
    if system is not None:
        use_system_flags(transcript, system, system_files, encoding)
    conversation = transcript.conversation
    conversation.model = choose_model(conversation.model, model, given, is_new=not conversation.turns)
    if (images or conversation.has_images) and not conversation.model.may_have_projector:
        raise LlamaKVError("this conversation has images, which need the model's projector; add --mmproj FILE")
    texts = TextCache(replace(cache, read_only=no_save), lambda: transcript.conversation.id)
    reading = replace(reading, cache=texts)
    turn = read_turn(" ".join(words), patterns, images, encoding, conversation.turns, pinned, reading)
    is_interactive = not words and sys.stdin is not None and sys.stdin.isatty()
    if not (is_interactive or turn.text.strip() or images):
        raise LlamaKVError("there is nothing to ask; give a PROMPT, pipe text in, or run the chat in a terminal")
    if names := mentioned_files(words, current_documents([*conversation.turns, turn])):
        hint = f"The model gets only the name of {listed(names)}; -f {shlex.quote(names[0])} attaches its text."
        if patterns:
            hint += " Put a glob after -f in quotes."
        click.secho(printable(hint), err=True, dim=True)

    with _importing_quickly():
        from llamakv.chat.chat import is_constrained, open_chat
        from llamakv.chat.display import Display

    if quiet:
        logging.getLogger("llamakv.devices").setLevel(logging.WARNING)
    display = Display(as_json=as_json, is_quiet=quiet)
    with open_chat(transcript, cache, sampling, display, encoding, reading) as chat:
        if in_parts is not None:
            chat.in_parts = in_parts
        if is_interactive:
            from llamakv.chat.terminal import Terminal

            chat.does_idle_work = idle_work
            Terminal(chat, ChatFlags(), encoding, turn.images, turn.documents).run()
            return
        ending = chat.ask(turn.user, turn.images, turn.documents).ending
    if ending == "interrupted":
        sys.exit(_INTERRUPTED)
    if ending == "length" and is_constrained(sampling):
        raise LlamaKVError("the reply was cut off before its schema or grammar was complete; raise -n or -c")


@contextmanager
def _importing_quickly() -> Iterator[None]:
    """Speed up the imports in the block, which on a cache hit are most of the wait for an answer.

    They leave no garbage worth collecting, so the collector skips them, both now and at exit.
    """
    # pydantic would otherwise read every installed package's metadata.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    atexit.register(gc.freeze)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
