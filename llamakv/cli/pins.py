"""The commands that remove and move pins."""

from pathlib import Path

import click

from llamakv.cli.options import FILE, cache_dir_option
from llamakv.directory.cache_directory import CacheDirectory
from llamakv.text import printable
from llamakv.units import format_size


@click.command("unpin")
@click.argument("name")
@cache_dir_option
def unpin_command(name: str, cache_dir: Path | None) -> None:
    """Remove a pin. Its entries stay until they are evicted or cleared.

    \b
    llamakv unpin handbook
    """
    CacheDirectory(cache_dir).unpin(name)


@click.command("export")
@click.argument("name")
@click.argument("file", type=FILE)
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@cache_dir_option
def export_command(name: str, file: Path, overwrite: bool, cache_dir: Path | None) -> None:
    """Write the pin NAME to FILE, for `llamakv import`. The file reveals the pinned text.

    \b
    llamakv export handbook handbook.llamakv
    """
    CacheDirectory(cache_dir).export_pin(name, file, overwrite=overwrite)
    click.echo(printable(f"exported {name} to {file} ({format_size(file.stat().st_size)})"))


@click.command("import")
@click.argument("file", type=FILE)
@cache_dir_option
def import_command(file: Path, cache_dir: Path | None) -> None:
    """Add a pin from a file that `llamakv export` wrote, in place of any of its name. A damaged file changes nothing.

    It serves the same weights, model flags and llama.cpp revision as those it was made with.

    \b
    llamakv import handbook.llamakv
    """
    click.echo(f"imported {CacheDirectory(cache_dir).import_pin(file)}")
