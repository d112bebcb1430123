"""`llamakv clear`."""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from llamakv.cli.options import cache_dir_option, json_option, optional_size, print_json
from llamakv.directory.cache_directory import CacheDirectory
from llamakv.files import default_cache_dir
from llamakv.text import printable
from llamakv.units import format_size, parse_age


@click.command("clear")
@click.option("-m", "--model", metavar="NAME", help="Only this model, by file name or by its id in `llamakv stats`.")
@click.option("--older-than", metavar="AGE", help="Only entries unused for this long, such as 12h or 30d.")
@click.option("--to-size", metavar="SIZE", help="Evict until the directory takes at most this much.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@json_option
@cache_dir_option
def command(
    model: str | None, older_than: str | None, to_size: str | None, yes: bool, as_json: bool, cache_dir: Path | None
) -> None:
    """Remove cache entries. Pins, budgets and conversations stay. On a terminal it asks first.

    \b
    llamakv clear
    llamakv clear --model old-model.gguf
    llamakv clear --older-than 30d --to-size 5GB
    """
    max_idle, target = None if older_than is None else parse_age(older_than), optional_size(to_size)
    if not yes and sys.stdin is not None and sys.stdin.isatty():
        limits = {"of {}": model, "unused for {}": older_than, "down to {}": to_size}
        which = " ".join(phrase.format(value) for phrase, value in limits.items() if value is not None)
        question = (
            f"Remove {f'entries {which}' if which else 'all unpinned entries'} from {cache_dir or default_cache_dir()}?"
        )
        click.confirm(printable(question), abort=True, err=True)
    cleared = CacheDirectory(cache_dir).clear(model=model, older_than=max_idle, to_size=target)
    if as_json:
        print_json(asdict(cleared))
    else:
        click.echo(f"removed {cleared.entries:,} entries ({format_size(cleared.size_bytes)})")
