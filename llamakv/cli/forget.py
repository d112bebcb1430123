"""`llamakv forget`."""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from llamakv.cli.options import cache_dir_option, json_option, print_json
from llamakv.directory.cache_directory import CacheDirectory
from llamakv.directory.forgetting import Forgotten
from llamakv.errors import LlamaKVError
from llamakv.text import printable, read_stream
from llamakv.units import format_size

_NAMED_UNSEARCHABLE = 10


@click.command("forget", short_help="Remove a text from everything that llamakv keeps.")
@click.argument("words", metavar="[TEXT]", nargs=-1)
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@json_option
@cache_dir_option
def forget_command(words: tuple[str, ...], dry_run: bool, yes: bool, as_json: bool, cache_dir: Path | None) -> None:
    """Remove a text from the cache, the saved conversations and the input history.

    All that was computed after the text goes with it, and what came before it stays cached. Without TEXT, this asks for
    it without showing it, or reads it from a pipe, so that it stays out of the shell's history.

    \b
    llamakv forget
    llamakv forget "the safe code is 7391" --yes
    """
    is_terminal = sys.stdin is not None and sys.stdin.isatty()
    if words:
        text = " ".join(words)
    elif is_terminal:
        text = _ask_unseen()
    else:
        text = read_stream(sys.stdin.buffer, "standard input") if sys.stdin else ""
    directory = CacheDirectory(cache_dir)
    if not (yes or dry_run):
        planned = directory.forget(text, dry_run=True)
        if _lines_of_changes(planned):
            click.echo(_report_of_forget(planned, dry_run=True), err=True)
            if not is_terminal:
                raise LlamaKVError("nothing was removed, since there is no terminal to ask on; add --yes")
            click.confirm("Remove it?", abort=True, err=True)
    # Even where nothing is found, running processes must let go of what they have not stored yet.
    forgotten = directory.forget(text, dry_run=dry_run)
    if as_json:
        print_json(asdict(forgotten))
    else:
        click.echo(_report_of_forget(forgotten, dry_run=dry_run))


def _ask_unseen() -> str:
    """Asks for the text, and shows asterisks in its place.

    Unlike `getpass`, the line editor takes a paste of several lines whole.
    """
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession("Text to forget: ", is_password=True, output=create_output(sys.stderr))
    return session.prompt()


def _lines_of_changes(forgotten: Forgotten) -> list[str]:
    lines = []
    if forgotten.entries:
        lines.append(f"  cache entries: {forgotten.entries:,} ({format_size(forgotten.size_bytes)})")
    lines += [f"  the pin {name}, which is cut before the text" for name in forgotten.pins]
    lines += [f"  the conversation {name} (places: {count:,})" for name, count in forgotten.conversations.items()]
    if forgotten.input_lines:
        lines.append(f"  lines of the input history: {forgotten.input_lines:,}")
    return lines


def _report_of_forget(forgotten: Forgotten, *, dry_run: bool) -> str:
    heading = "The text would be removed from:" if dry_run else "The text was removed from:"
    changes, doubts = _lines_of_changes(forgotten), forgotten.unsearchable
    lines = [heading, *changes] if changes else ["The text was not found."]
    if doubts:
        lines += ["These may still hold it:", *(f"  {doubt}" for doubt in doubts[:_NAMED_UNSEARCHABLE])]
        if len(doubts) > _NAMED_UNSEARCHABLE:
            lines.append(f"  and {len(doubts) - _NAMED_UNSEARCHABLE:,} more, which --json lists")
        if any(doubt.startswith("the entry") for doubt in doubts):
            lines.append("`llamakv clear` removes every entry that is not pinned.")
    return printable("\n".join(lines))
