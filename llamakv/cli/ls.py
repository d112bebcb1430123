"""`llamakv ls`."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click

from llamakv.cli.options import cache_dir_option, json_option, print_json
from llamakv.directory.cache_directory import CacheDirectory
from llamakv.directory.listing import StoredPrefix
from llamakv.text import printable
from llamakv.units import format_size

_PREVIEW_CHARACTERS = 72


@click.command("ls")
@json_option
@cache_dir_option
def command(as_json: bool, cache_dir: Path | None) -> None:
    """List the stored prefixes as a tree: token range, size, the first words, and pins.

    An indented line leaves the line above it at the first token of its range.

    \b
    llamakv ls
    """
    prefixes = CacheDirectory(cache_dir).ls()
    if as_json:
        print_json([asdict(prefix) for prefix in prefixes])
        return
    lines = []
    for (model, model_id), group in groupby(prefixes, key=lambda prefix: (prefix.model, prefix.model_id)):
        lines += [f"{printable(model)} [{model_id}]", *map(_line, group)]
    click.echo("\n".join(lines) or "no prefixes are stored")


def _line(prefix: StoredPrefix) -> str:
    preview = repr(prefix.preview[:_PREVIEW_CHARACTERS])
    pins = f"  pinned: {', '.join(prefix.pins)}" if prefix.pins else ""
    return f"{'  ' * prefix.depth}- {prefix.start}-{prefix.end}  {format_size(prefix.size_bytes)}  {preview}{pins}"
