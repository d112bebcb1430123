"""`llamakv chat`."""

import atexit
import gc
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import click

from llamakv.chat.files import listed, mentioned_files, name_of, read_file, read_files
from llamakv.chat.messages import image_url, piped_text
from llamakv.chat.model_choice import choose_model
from llamakv.cli.options import FILE, cache_options, files_option, model_options, system_options
from llamakv.cli.sampling import ChatFlags, chat_sampling, given_fields, sampling_options, schema_option
from llamakv.conversations.conversation import Document, can_be_read_again, current_documents, message_text, new_turn
from llamakv.conversations.folder import ConversationFolder, Transcript
from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.settings import CacheSettings, ModelSettings

_INTERRUPTED = 130


@click.command("chat", short_help="Talk to a model, or ask it one question.")
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@files_option
@system_options
@click.option("--image", "images", type=FILE, multiple=True, metavar="FILE", help="Attach an image; may be repeated.")
@click.option("--continue", "resume", is_flag=True, help="Resume the most recent conversation.")
@click.option("--conversation", "name", metavar="NAME", help="Resume the conversation of this name, or start it.")
@click.option("--no-save", is_flag=True, help="Write nothing: no conversation, no input history and no cache entry.")
@click.option("--json", "as_json", is_flag=True, help="Print the completion object, with its usage.")
@click.option("-q", "--quiet", is_flag=True, help="Leave out the reuse line, the progress bar and reasoning.")
@schema_option
@sampling_options
@model_options
@cache_options
def chat_command(
    *,
    words: tuple[str, ...],
    patterns: tuple[str, ...],
    system: str | None,
    encoding: str | None,
    images: tuple[Path, ...],
    resume: bool,
    name: str | None,
    no_save: bool,
    as_json: bool,
    quiet: bool,
    schema: str | None,
    sampling: dict[str, Any],
    model: ModelSettings,
    cache: CacheSettings,
) -> None:
    """Talk to a model. With PROMPT or piped text, print one answer and leave.

    Files and piped text go before PROMPT, so another question about them reuses them. Without -c, the context grows
    to hold them. Every turn is saved, and a resumed conversation keeps its files, its system prompt and its model
    unless flags replace them. A file that was edited since is read again.

    \b
    Examples:
      llamakv chat
      llamakv chat -m model.gguf --system-file handbook.txt "How many days of leave do I get?"
      llamakv chat -f report.pdf -f notes/ "What is still open?"
      cat report.txt | llamakv chat "What are the risks?"
      llamakv chat --continue "And the costs?"
      llamakv chat -m model.gguf --mmproj projector.gguf --image cat.jpg "What is this?"
    """
    sampling = chat_sampling(sampling, schema)
    transcript = _open_transcript(name, resume=resume, saves=not no_save)
    if system is not None:
        transcript.use_system(_checked_argument(system, "--system"), _system_files(system, encoding))
    conversation = transcript.conversation
    conversation.model = choose_model(conversation.model, model, given_fields(), is_new=not conversation.turns)
    if not conversation.model.may_have_projector and (images or any(turn.images for turn in conversation.turns)):
        raise LlamaKVError("this conversation has images, which need the model's projector; add --mmproj FILE")
    urls = [image_url(path) for path in images]
    is_interactive = not words and sys.stdin is not None and sys.stdin.isatty()
    question, files = _checked_argument(" ".join(words), "the prompt"), read_files(patterns, encoding)
    turn = new_turn(question, files, piped_text(encoding), is_first=not conversation.turns)
    if not (is_interactive or turn.text.strip() or urls):
        raise LlamaKVError("there is nothing to ask; give a PROMPT, pipe text in, or run the chat in a terminal")
    if names := mentioned_files(words, current_documents([*conversation.turns, turn])):
        hint = f"The model gets only the name of {listed(names)}; -f {shlex.quote(names[0])} attaches its text."
        if files:
            hint += " Put a glob after -f in quotes."
        click.secho(printable(hint), err=True, dim=True)

    with _importing_quickly():
        from llamakv.chat.chat import open_chat
        from llamakv.chat.display import Display

    with open_chat(transcript, cache, sampling, Display(as_json=as_json, is_quiet=quiet), encoding) as chat:
        if is_interactive:
            from llamakv.chat.terminal import Terminal

            Terminal(chat, ChatFlags(), encoding, urls, files).run()
            return
        ending = chat.ask(turn.user, urls, turn.documents).ending
    if ending == "interrupted":
        sys.exit(_INTERRUPTED)
    if ending == "length" and sampling.keys() & {"response_format", "grammar"}:
        raise LlamaKVError("the reply was cut off before its schema or grammar was complete; raise -n or -c")


@contextmanager
def _importing_quickly() -> Iterator[None]:
    """On a hit, imports are most of the wait. They leave no garbage worth collecting, then or at exit."""
    # pydantic would otherwise read every installed package's metadata.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    atexit.register(gc.freeze)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _system_files(system: str, encoding: str | None) -> list[Document]:
    """Return the files of --system-file that open `system`, so that the conversation can follow their edits."""
    paths = takewhile(can_be_read_again, click.get_current_context().params["system_files"])
    contents = [read_file(path, name_of(path), encoding) for path in paths]
    files = [replace(content, text=content.text.strip()) for content in contents]
    if not system.startswith(message_text(files, "")):
        raise LlamaKVError("a --system-file changed while it was read; run the command again")
    return files


def _open_transcript(name: str | None, *, resume: bool, saves: bool) -> Transcript:
    if resume and name is not None:
        raise LlamaKVError("--continue and --conversation both choose a conversation; give one of them")
    folder = ConversationFolder()
    return Transcript(folder, folder.latest() if resume else name, saves=saves)


def _checked_argument(text: str, subject: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise LlamaKVError(f"{subject} is not valid UTF-8; convert it, or pass it in a file or a pipe") from error
    return text
