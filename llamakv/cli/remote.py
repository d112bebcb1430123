"""The commands that move pins between a cache directory and a remote: push and pull."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from llamakv.cache.remote.pins import Moved, Report
from llamakv.cli.cache import describe_pinned, pack_options
from llamakv.cli.options import cache_dir_option, remote_option
from llamakv.directory import CacheDirectory
from llamakv.documents.text import printable
from llamakv.remote import Remote
from llamakv.units import format_size


@click.command("push", short_help="Upload a pin to a remote that a team shares.")
@click.argument("name")
@remote_option
@pack_options
@cache_dir_option
def push_command(name: str, pack: bool, model: Path | None, remote: str | None, cache_dir: Path | None) -> None:
    """Upload the pin NAME to a remote, where it replaces a pin of that name. Only missing or damaged blocks are sent.

    Every machine that has the remote and its secret then fetches the pin's prompts in place of prefilling them.

    \b
    Example:
      llamakv push handbook --remote s3://team-bucket/llamakv
    """
    with _progress_bar(f"Pushing {name}") as report:
        moved = Remote(remote, cache_dir).push(name, pack=pack, model=model, progress=report)
    click.echo(printable("\n".join([*moved.packing, f"pushed {name}: {_describe(moved)}"])))


@click.command("pull", short_help="Fetch a pin from a remote.")
@click.argument("name")
@remote_option
@cache_dir_option
def pull_command(name: str, remote: str | None, cache_dir: Path | None) -> None:
    """Fetch the pin NAME from a remote. It replaces a pin of that name, and `chat --pin NAME` then needs no files.

    \b
    Example:
      llamakv pull handbook --remote s3://team-bucket/llamakv
    """
    with _progress_bar(f"Pulling {name}") as report:
        moved = Remote(remote, cache_dir).pull(name, progress=report)
    lines = [
        f"pulled {name}: {_describe(moved)}",
        *map(describe_pinned, CacheDirectory(cache_dir).pinned_prompts(name)),
    ]
    click.echo(printable("\n".join(lines)))


@contextmanager
def _progress_bar(label: str) -> Iterator[Report]:
    """Show a bar on a terminal, and yield a function that takes the tokens that are done and their total."""
    with click.progressbar(length=100, label=printable(label), file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        yield lambda done, total: bar.update(100 * done // max(1, total) - bar.pos)
        bar.update(100 - bar.pos)


def _describe(moved: Moved) -> str:
    rest = "; the rest were there already" if moved.moved_blocks < moved.blocks else ""
    return f"{moved.moved_blocks:,} of {moved.blocks:,} blocks ({format_size(moved.moved_bytes)}){rest}"
