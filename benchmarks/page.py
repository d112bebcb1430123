"""Writes results into the blocks of a Markdown page, and leaves the prose around them as it is."""

import re
from collections.abc import Sequence
from pathlib import Path


def table(header: Sequence[object], *rows: Sequence[object]) -> str:
    """Return a Markdown table."""
    head, *body = ("| " + " | ".join(map(str, cells)) + " |" for cells in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def read_block(page: Path, name: str) -> str:
    return _find(page, name)[1].strip()


def write_block(page: Path, name: str, text: str) -> None:
    """Put `text` between the lines `<!-- begin NAME -->` and `<!-- end NAME -->`, in place of what is there."""
    found = _find(page, name)
    page.write_text(f"{found.string[: found.start(1)]}\n\n{text}\n\n{found.string[found.end(1) :]}", "utf-8")


def _find(page: Path, name: str) -> re.Match[str]:
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    found = re.search(f"{re.escape(begin)}(.*?){re.escape(end)}", page.read_text("utf-8"), re.DOTALL)
    if not found:
        raise ValueError(f"{page} lacks the lines {begin} and {end}")
    return found
