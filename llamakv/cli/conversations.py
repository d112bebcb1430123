"""`llamakv conversations`."""

from dataclasses import asdict
from pathlib import Path

import click

from llamakv.cache.manage.delete_conversations import delete_conversations
from llamakv.cli.options import cache_dir_option, json_option, print_json
from llamakv.conversations.conversation import as_document
from llamakv.conversations.folder import ConversationFolder, Summary, as_markdown, local_time, preview, summaries
from llamakv.documents.text import printable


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
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


@conversations_command.command("list")
@json_option
def list_conversations(as_json: bool) -> None:
    """List the conversations, the most recent first.

    \b
    Example:
      llamakv conversations list --json
    """
    found = list(summaries(ConversationFolder()))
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
        _print(as_markdown(name, conversation))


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
        _print(f"Deleted {', '.join(names)}.")


def _print_table(found: list[Summary]) -> None:
    rows = [("NAME", "UPDATED", "TURNS", "MODEL", "FIRST MESSAGE")] + [
        (each.name, local_time(each.updated), str(each.turns), each.model or "", preview(each.preview or "", 40))
        for each in found
        if each.updated
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for each in found:
        if each.error:
            click.echo(printable(each.error), err=True)


def _print(text: str) -> None:
    click.echo(printable(text).encode(errors="backslashreplace"))
