"""Parses and formats sizes and ages as people write them."""

import re
from decimal import Decimal

from llamakv.errors import LlamaKVError

_QUANTITY = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", re.ASCII)
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _scaled(value: object, units: dict[str, int]) -> Decimal | None:
    found = _QUANTITY.fullmatch(value.lower()) if isinstance(value, str) else None
    return Decimal(found[1]) * units[found[2]] if found and found[2] in units else None


def parse_size(size: int | float | str) -> int:
    """Return the bytes in `size`, which is a number, or text such as "500MB" or "1.5 GiB"."""
    if isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < float("inf"):
        return int(size)
    scaled = _scaled(size, _BYTES_PER_UNIT)
    if scaled is None:
        raise LlamaKVError(f"{size!r} is not a size; give bytes or a number with a unit, such as 500MB or 2GiB")
    return int(scaled)


def parse_age(age: float | str) -> float:
    """Return the seconds in `age`, which is a number, or text such as "12h" or "30d"."""
    if isinstance(age, int | float) and age >= 0:
        return float(age)
    scaled = _scaled(age, _SECONDS_PER_UNIT)
    if scaled is None:
        raise LlamaKVError(f"{age!r} is not an age; give a number with s, m, h, d or w, such as 30d")
    return float(scaled)


def format_size(num_bytes: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if num_bytes >= scale:
            return f"{num_bytes / scale:.1f} {unit}"
    return f"{num_bytes} B"
