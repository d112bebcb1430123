"""What the eviction policy learns from entries that came back after it evicted them."""

import struct
from dataclasses import dataclass, field

from llamakv.store.ledger import Ledger, Usage

_HEAD = struct.Struct("<dQ4d")
_GHOST = struct.Struct("<QIQ")
_GHOSTS_PER_ENTRY = 8
_MIN_BONUS, _MAX_BONUS = 1 / 64, 3.0
# Both in budgets of traffic: how soon a return counts as a near miss, and how often the bonus moves.
_NEAR_MISS = 0.25
_ADAPT_EVERY = 0.25
_ADAPT_RATE = 0.4
_DECAY = 0.6
# Keeps a handful of evictions from moving the bonus far.
_PRIOR_EVICTIONS = 50


def _ghost_id(key: str) -> int:
    return int(key[-16:], 16)


@dataclass
class History:
    """Use counts of evicted entries ("ghosts"), and the bonus that a doubling of uses earns.

    The bonus is right when entries used once and entries used often, at the point of being evicted, are equally
    likely to be wanted again soon. It moves towards whichever of the two comes back more.
    """

    bonus: float = 1.0
    adapted_at: int = 0
    evicted: list[float] = field(default_factory=lambda: [0.0, 0.0])
    returned: list[float] = field(default_factory=lambda: [0.0, 0.0])
    ghosts: dict[int, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def unpack(cls, data: bytes) -> "History":
        if len(data) < _HEAD.size:
            return cls()
        bonus, adapted_at, *counts = _HEAD.unpack_from(data)
        ghosts = {ghost: (uses, clock) for ghost, uses, clock in _GHOST.iter_unpack(data[_HEAD.size :])}
        return cls(bonus, adapted_at, counts[:2], counts[2:], ghosts)

    def pack(self, live_entries: int) -> bytes:
        newest = list(self.ghosts.items())[-_GHOSTS_PER_ENTRY * max(live_entries, 1) :]
        head = _HEAD.pack(self.bonus, self.adapted_at, *self.evicted, *self.returned)
        return head + b"".join(_GHOST.pack(ghost, min(uses, 2**32 - 1), clock) for ghost, (uses, clock) in newest)

    def remember(self, key: str, usage: Usage, clock: int) -> None:
        """Note that `key` is next in line for eviction."""
        if usage.uses:
            self.ghosts[_ghost_id(key)] = (usage.uses, clock)
            self.evicted[usage.uses > 1] += 1

    def learn(self, ledger: Ledger, rows: dict[str, Usage], budget: int) -> None:
        """Give returned entries their old counts back, in `ledger` and in its snapshot `rows`, and adapt."""
        for key, usage in rows.items():
            ghost = self.ghosts.pop(_ghost_id(key), None)
            if ghost is None:
                continue
            uses, clock = ghost
            if usage.born <= clock:  # It was in line, but its turn never came.
                self.evicted[uses > 1] = max(0.0, self.evicted[uses > 1] - 1)
                continue
            ledger.rows[key] = rows[key] = usage._replace(uses=usage.uses + uses)
            self.returned[uses > 1] += usage.born - clock < _NEAR_MISS * budget
        if ledger.totals.clock - self.adapted_at >= _ADAPT_EVERY * budget:
            self.adapted_at = ledger.totals.clock
            self._adapt()

    def _adapt(self) -> None:
        once, often = ((self.returned[group] + 1) / (self.evicted[group] + _PRIOR_EVICTIONS) for group in (0, 1))
        self.bonus = min(_MAX_BONUS, max(_MIN_BONUS, self.bonus * (often / once) ** _ADAPT_RATE))
        self.evicted = [count * _DECAY for count in self.evicted]
        self.returned = [count * _DECAY for count in self.returned]
