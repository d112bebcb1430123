"""`llamakv budget`."""

from pathlib import Path

import click

from llamakv.cli.options import cache_dir_option, json_option, print_json
from llamakv.directory.cache_directory import CacheDirectory
from llamakv.units import format_size


@click.command("budget")
@click.option("--ram", metavar="SIZE", help="RAM for each process that uses the directory.")
@click.option("--disk", metavar="SIZE", help="Disk for the directory. Lowering it evicts at once.")
@json_option
@cache_dir_option
def command(ram: str | None, disk: str | None, as_json: bool, cache_dir: Path | None) -> None:
    """Show or set the budgets of a cache directory. Programs that name no budget get these.

    \b
    llamakv budget --disk 100GB --ram 4GiB
    """
    budgets = CacheDirectory(cache_dir).budget(ram_bytes=ram, disk_bytes=disk)
    if as_json:
        print_json(budgets._asdict())
    else:
        click.echo(f"RAM {format_size(budgets.ram_bytes)}, disk {format_size(budgets.disk_bytes)}")
