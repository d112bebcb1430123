"""`llamakv verify`."""

from dataclasses import asdict
from pathlib import Path

import click

from llamakv.cli.options import cache_dir_option, json_option, print_json
from llamakv.directory.cache_directory import CacheDirectory
from llamakv.text import printable
from llamakv.units import format_size


@click.command("verify")
@click.option("--repair", is_flag=True, help="Remove damaged entries and leftovers, and rebuild the index.")
@json_option
@cache_dir_option
def command(repair: bool, as_json: bool, cache_dir: Path | None) -> None:
    """Check every entry and the accounting. The exit code is 1 if a problem remains.

    \b
    llamakv verify
    llamakv verify --repair --json
    """
    report = CacheDirectory(cache_dir).verify(repair=repair)
    if as_json:
        print_json({"ok": not report.problems} | asdict(report))
    else:
        for label, lines in (
            ("repaired", report.repaired),
            ("problem", report.problems),
            ("not checked", report.unchecked),
        ):
            for line in lines:
                click.echo(printable(f"{label}: {line}"))
        verdict = "no problems" if not report.problems else "problems remain" if repair else "run again with --repair"
        click.echo(f"{report.entries:,} sound entries ({format_size(report.size_bytes)}); {verdict}")
    if report.problems:
        raise SystemExit(1)
