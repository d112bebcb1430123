"""`llamakv stats`."""

from dataclasses import asdict
from pathlib import Path

import click

from llamakv.cli.options import cache_dir_option, json_option, print_json
from llamakv.directory.cache_directory import CacheDirectory
from llamakv.directory.stats import Stats
from llamakv.text import printable
from llamakv.units import format_size


@click.command("stats")
@json_option
@cache_dir_option
def command(as_json: bool, cache_dir: Path | None) -> None:
    """Show sizes against budgets, and how much the cache has saved.

    \b
    llamakv stats
    """
    stats = CacheDirectory(cache_dir).stats()
    if as_json:
        print_json(asdict(stats))
    else:
        click.echo(printable("\n".join(_lines(stats))))


def _lines(stats: Stats) -> list[str]:
    disk, ram = stats.disk, stats.ram
    lines = [
        f"Directory  {stats.directory}",
        f"Disk       {format_size(disk.used_bytes)} of {format_size(disk.budget_bytes)} in {disk.entries:,} entries; "
        f"served {disk.tokens_served:,} tokens",
        f"RAM        up to {format_size(ram.budget_bytes)} in each process; served {ram.tokens_served:,} tokens",
        f"Hit rate   {stats.hit_rate:.0%}: {stats.cached_tokens:,} of {stats.prompt_tokens:,} prompt tokens "
        f"in {stats.calls:,} calls",
        f"Saved      about {stats.estimated_seconds_saved:,.1f} s",
    ]
    lines += [
        f"Model      {model.name} [{model.id}]: {format_size(model.disk_bytes)}, "
        f"{model.hit_rate:.0%} hit rate in {model.calls:,} calls"
        for model in stats.models
    ]
    return lines + [f"Pin        {name}: {format_size(size)}" for name, size in stats.pins.items()]
