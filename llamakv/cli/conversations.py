"""The command `llamakv conversations`, and how it prints saved conversations."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path

import click

from llamakv.cache.manage.delete_conversations import delete_conversations
from llamakv.cli.options import cache_dir_option, json_option, print_json
from llamakv.conversations.conversation import Conversation, as_document
from llamakv.conversations.folder import ConversationFolder, preview
from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.settings import model_name

_ENDINGS = {"stop": "", "length": " (cut off)", "interrupted": " (stopped)", "pending": " (no reply)"}


@dataclass(frozen=True)
class _Summary:
    """A row of the list, with the fields of `--json`. A file that cannot be opened has `name`, `file` and `error`."""

    name: str
    file: str
    updated: str | None = None
    turns: int | None = None
    model: str | None = None
    preview: str | None = None
    error: str | None = None


@click.group("conversations", invoke_without_command=True, short_help="List, show and delete saved conversations.")
@json_option
@click.pass_context
def conversations_command(context: click.Context, as_json: bool) -> None:
    """List, show and delete saved conversations. Alone, it lists them.

    They live in $LLAMAKV_DATA_DIR, else in the user's data directory, and clearing the cache never touches them.

    \b
    Examples:
      llamakv conversations
      llamakv conversations show taxes
      llamakv conversations delete taxes
    """
    if context.invoked_subcommand is None:
        context.invoke(list_conversations, as_json=as_json)
    elif as_json:  # The flag may also come before the subcommand.
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


@conversations_command.command("list")
@json_option
def list_conversations(as_json: bool) -> None:
    """List the conversations, the most recent first.

    \b
    Example:
      llamakv conversations list --json
    """
    found = list(_summaries(ConversationFolder()))
    if as_json:
        print_json([asdict(summary) for summary in found])
    elif not found:
        click.echo("No conversations yet; `llamakv chat` starts one.", err=True)
    else:
        _print_table(found)


@conversations_command.command("show")
@click.argument("name", required=False)
@json_option
def show(name: str | None, as_json: bool) -> None:
    """Print a whole conversation, by default the most recent.

    \b
    Example:
      llamakv conversations show taxes > taxes.md
    """
    folder = ConversationFolder()
    name = folder.latest() if name is None else name
    conversation = folder.read(name)
    if as_json:
        print_json({"name": name} | as_document(conversation))
    else:
        click.echo(printable(_as_markdown(name, conversation)))


@conversations_command.command("delete")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--force", is_flag=True, help="Also delete a file that is damaged or from a newer llamakv.")
@json_option
@cache_dir_option
def delete(names: tuple[str, ...], force: bool, as_json: bool, cache_dir: Path | None) -> None:
    """Delete conversations, with what only they have put in the cache and the input history.

    \b
    Example:
      llamakv conversations delete taxes recipes
    """
    delete_conversations(ConversationFolder(), names, cache_dir, force=force)
    if as_json:
        print_json({"deleted": list(names)})
    else:
        click.echo(f"Deleted {', '.join(names)}.")


def _summaries(folder: ConversationFolder) -> Iterator[_Summary]:
    for name in folder.names():
        file = str(folder.file_of(name))
        try:
            if found := folder.find(name):
                opening = preview(found.turns[0].user or found.turns[0].text) if found.turns else ""
                yield _Summary(name, file, found.updated, len(found.turns), model_name(found.model), opening)
        except LlamaKVError as error:
            yield _Summary(name, file, error=str(error))


def _print_table(summaries: list[_Summary]) -> None:
    """Print the conversations in aligned columns, and the error of each file that cannot be opened on stderr."""
    rows = [("NAME", "UPDATED", "TURNS", "MODEL", "FIRST MESSAGE")]
    for each in summaries:
        if each.updated:
            opening = preview(each.preview or "", 40)
            rows.append((each.name, _local_time(each.updated), str(each.turns), each.model or "", opening))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
    for each in summaries:
        if each.error:
            click.echo(printable(each.error), err=True)


def _as_markdown(name: str, conversation: Conversation) -> str:
    blocks = [f"# {name}", f"Model: {model_name(conversation.model)}"]
    if conversation.system:
        blocks += ["## System", conversation.system]
    for turn in conversation.turns:
        blocks += [f"## You, {_local_time(turn.time)}", " ".join("[image]" for _ in turn.images), turn.text]
        reasoning = textwrap.indent(turn.reasoning or "", "> ", lambda line: True)
        blocks += [f"## Assistant{_ENDINGS[turn.ending]}", reasoning, turn.assistant]
    return "\n\n".join(filter(None, blocks))


def _local_time(time: str) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%Y-%m-%d %H:%M")
