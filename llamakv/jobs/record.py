"""One entry of an input file."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    line: int
    columns: dict[str, Any]
    problem: str | None = None
