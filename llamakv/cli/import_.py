"""`llamakv import`."""

from pathlib import Path

import click

from llamakv.cli.options import FILE, cache_dir_option
from llamakv.directory.cache_directory import CacheDirectory


@click.command("import")
@click.argument("file", type=FILE)
@cache_dir_option
def command(file: Path, cache_dir: Path | None) -> None:
    """Add a pin from a file that `llamakv export` wrote. A damaged file changes nothing.

    It serves the same weights, model flags and llama.cpp revision as those it was made with.

    \b
    llamakv import handbook.llamakv
    """
    click.echo(f"imported {CacheDirectory(cache_dir).import_pin(file)}")
