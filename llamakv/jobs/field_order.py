"""Finds the order of a template's fields in which rows begin alike for longest. Only a common start is reused."""

from collections.abc import Mapping, Sequence

# The search takes time with the square of this.
_MOST_FIELDS = 32


def best_order(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the names of the rows' fields, with those first whose texts repeat the most.

    Each place goes to the field that saves the most characters among rows that agree in all the fields before it.
    """
    left = list(rows[0])
    order: list[str] = []
    groups = [0] * len(rows)
    """For each row, a number that it shares with the rows that agree with it so far."""

    def saved_by(name: str) -> int:
        texts = [row[name] for row in rows]
        return sum(map(len, texts)) - sum(len(text) for _, text in set(zip(groups, texts, strict=True)))

    while left and len(order) < _MOST_FIELDS and saved_by(name := max(left, key=saved_by)):
        order.append(name)
        left.remove(name)
        numbers: dict[tuple[int, str], int] = {}
        groups = [numbers.setdefault((group, row[name]), len(numbers)) for group, row in zip(groups, rows, strict=True)]
    return order + left
