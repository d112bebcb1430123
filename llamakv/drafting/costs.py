"""What a step costs for each number of rows, as measured on the steps that are taken anyway."""

import statistics
from collections import deque
from collections.abc import Sequence

# Kernels work on four rows at a time, so most sizes between these cost as much as the next.
STEP_ROWS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SAMPLES, _TRUSTED_FROM = 7, 2
# How much of a step's surprise is put down to the machine or the context's length, and not to its size.
_DRIFT = 0.3
# A draft must promise this much more, since its chances and its cost are both estimates.
_MARGIN = 1.03
# What a further row adds, as a share of a step without drafts.
_USUAL_ROW_COST, _LEAST_ROW_COST, _HOPE = 0.35, 0.01, 0.85


class StepCosts:
    """For steps that have one number of replies."""

    def __init__(self, replies: int, *, is_measured: bool = True) -> None:
        """Costs that are not measured stay at their first estimates, and so choose alike in every run."""
        self._replies = replies
        self._is_measured = is_measured
        self._unit_seconds = 1.0
        self._samples: dict[int, deque[float]] = {}
        self._costs = self._estimates()

    @property
    def plain_seconds(self) -> float:
        """Of a step without drafts."""
        return self._costs[self._replies] * self._unit_seconds

    def record(self, rows: int, seconds: float) -> None:
        if rows not in self._costs:
            return
        samples = self._samples.setdefault(rows, deque(maxlen=_SAMPLES))
        if len(samples) > _TRUSTED_FROM:
            surprise = seconds / (self._costs[rows] * self._unit_seconds)
            self._unit_seconds *= min(max(surprise, 0.5), 2) ** _DRIFT
        samples.append(max(seconds, 1e-6) / self._unit_seconds)
        self._costs = self._estimates()

    def best_count(self, chances: Sequence[float]) -> int:
        """How many draft tokens give the most tokens a second. `chances` are those of each being kept, falling."""
        replies = self._replies
        if self._is_measured and len(self._samples.get(replies, ())) < _TRUSTED_FROM:
            return 0
        rates = {0: _MARGIN * replies / self._costs[replies]}
        for rows, cost in self._costs.items():
            if 0 < (count := rows - replies) <= len(chances):
                rates[count] = (replies + sum(chances[:count])) / cost
        return max(rates, key=rates.__getitem__)

    def _estimates(self) -> dict[int, float]:
        """A size that has hardly been tried gets a hopeful cost, so that it is tried where it could pay."""
        replies = self._replies
        known = {
            rows: statistics.median_low(each) for rows, each in self._samples.items() if len(each) >= _TRUSTED_FROM
        }
        plain = known.pop(replies, 1.0)
        row_costs = [(cost - plain) / (rows - replies) for rows, cost in known.items()]
        hope = max(_HOPE * min(row_costs, default=_USUAL_ROW_COST * plain), _LEAST_ROW_COST * plain)
        sizes = (replies, *(rows for rows in STEP_ROWS if rows > replies))
        return {rows: max(plain, known.get(rows, plain + hope * (rows - replies))) for rows in sizes}
