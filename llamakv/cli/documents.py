"""The flags that say how the files of `chat`, `batch`, `warm` and `explain` are read."""

import functools
from typing import Any

import click

from llamakv.cli.options import Callback, with_options
from llamakv.documents.text import ReadSettings


def reading_options(callback: Callback) -> Callback:
    """Add --raw and --exclude, and pass them on as `reading: ReadSettings`. The command gives that its cache."""

    @functools.wraps(callback)
    def gather(*, raw: bool, exclude: tuple[str, ...], **flags: Any) -> Any:
        return callback(reading=ReadSettings(raw, exclude), **flags)

    return with_options(
        gather,
        click.option(
            "--raw", is_flag=True, help="Keep the markup of HTML files and notebooks, instead of extracting their text."
        ),
        click.option(
            "--exclude",
            multiple=True,
            metavar="GLOB",
            help="Leave out the files and folders that match, as a line of .gitignore would. May be repeated.",
        ),
    )
