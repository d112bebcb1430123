"""`llamakv unpin`."""

from pathlib import Path

import click

from llamakv.cli.options import cache_dir_option
from llamakv.directory.cache_directory import CacheDirectory


@click.command("unpin")
@click.argument("name")
@cache_dir_option
def command(name: str, cache_dir: Path | None) -> None:
    """Remove a pin. Its entries stay until they are evicted or cleared.

    \b
    llamakv unpin handbook
    """
    CacheDirectory(cache_dir).unpin(name)
