"""`llamakv export`."""

from pathlib import Path

import click

from llamakv.cli.options import FILE, cache_dir_option
from llamakv.directory.cache_directory import CacheDirectory
from llamakv.text import printable
from llamakv.units import format_size


@click.command("export")
@click.argument("name")
@click.argument("file", type=FILE)
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@cache_dir_option
def command(name: str, file: Path, overwrite: bool, cache_dir: Path | None) -> None:
    """Write the pin NAME to FILE, for `llamakv import`. The file reveals the pinned text.

    \b
    llamakv export handbook handbook.llamakv
    """
    CacheDirectory(cache_dir).export_pin(name, file, overwrite=overwrite)
    click.echo(printable(f"exported {name} to {file} ({format_size(file.stat().st_size)})"))
