"""Matching column names as people type them."""

import unicodedata
from collections.abc import Collection

from llamakv.errors import LlamaKVError

_MOST_LISTED = 30


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column called `name`: exactly, or else but for case and spacing."""
    if name in columns:
        return name
    folded = fold(name)
    matches = [column for column in columns if fold(column) == folded]
    if len(matches) > 1:
        raise LlamaKVError(f"{name!r} could be any of the columns {listed(matches)}; spell it exactly")
    return matches[0] if matches else None


def listed(columns: Collection[str]) -> str:
    names = [repr(column[:60]) for column in list(columns)[:_MOST_LISTED]]
    return ", ".join(names + ["..."] * (len(columns) > _MOST_LISTED))


def missing_column(name: str, columns: Collection[str], source: str) -> LlamaKVError:
    return LlamaKVError(f"{source} has no column {name!r}; in --template, use its columns: {listed(columns)}")
