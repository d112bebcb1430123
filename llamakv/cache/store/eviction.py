"""Which entries leave a tier: tails before the prefixes they extend, and the least promising first."""

import heapq
import math
import struct
from collections import Counter, deque
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from llamakv.cache.store.entry import KindRules, Record, kind_of
from llamakv.cache.store.usage import Usage, UsageIndex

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

# A scan reads every row, so it lines up this share of the entries for the evictions that follow.
_PLANNED_SHARE = 0.1
# Entries used this often are safe from one-off traffic, up to this share of the budget.
_HOT_USES = 3
_HOT_SHARE = 1 / 3

_EvictionPlan = deque[tuple[str, Usage]]


def _ghost_id(key: str) -> int:
    return int(key[-16:], 16)


@dataclass
class EvictionHistory:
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
    def unpack(cls, data: bytes) -> "EvictionHistory":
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

    def learn(self, accounts: UsageIndex, rows: dict[str, Usage], budget: int) -> None:
        """Give returned entries their old counts back, in `accounts` and in its snapshot `rows`, and adapt."""
        for key, usage in rows.items():
            ghost = self.ghosts.pop(_ghost_id(key), None)
            if ghost is None:
                continue
            uses, clock = ghost
            if usage.born <= clock:  # It was in line, but its turn never came.
                self.evicted[uses > 1] = max(0.0, self.evicted[uses > 1] - 1)
                continue
            accounts.rows[key] = rows[key] = usage._replace(uses=usage.uses + uses)
            self.returned[uses > 1] += usage.born - clock < _NEAR_MISS * budget
        if accounts.totals.clock - self.adapted_at >= _ADAPT_EVERY * budget:
            self.adapted_at = accounts.totals.clock
            self._adapt()

    def _adapt(self) -> None:
        once, often = ((self.returned[group] + 1) / (self.evicted[group] + _PRIOR_EVICTIONS) for group in (0, 1))
        self.bonus = min(_MAX_BONUS, max(_MIN_BONUS, self.bonus * (often / once) ** _ADAPT_RATE))
        self.evicted = [count * _DECAY for count in self.evicted]
        self.returned = [count * _DECAY for count in self.returned]


@dataclass
class _Shortfall:
    num_bytes: int
    entries: int = 0

    def __bool__(self) -> bool:
        return self.num_bytes > 0 or self.entries > 0

    def subtract(self, usage: Usage) -> None:
        self.num_bytes -= usage.size
        self.entries -= 1


class Evictor:
    """Chooses victims from a tier's accounts. The caller removes them."""

    def __init__(self) -> None:
        self._plans: dict[str | None, _EvictionPlan] = {}

    def make_room(
        self,
        accounts: UsageIndex,
        record: Record,
        size: int,
        budget: int,
        rules: KindRules,
        pinned: Set[str] = frozenset(),
    ) -> list[str] | None:
        """The keys that must go for `record` to fit, or None if it cannot fit and nothing should go."""
        kind = kind_of(record.key)
        limit = rules.byte_limit(budget)
        if size > limit or rules.max_entries == 0:
            return None
        parent = accounts.rows.get(record.parent) if record.parent else None
        spare_hot = parent is not None and parent.uses == 1
        over_count = 0 if rules.max_entries is None else accounts.count(kind) + 1 - rules.max_entries
        over_quota = _Shortfall(accounts.bytes_used(kind) + size - limit if limit < budget else 0, over_count)
        over_budget = _Shortfall(accounts.bytes_used() + size - budget)
        victims: dict[str, Usage] = {}
        for scope, shortfall in ((kind, over_quota), (None, over_budget)):
            for usage in victims.values():
                shortfall.subtract(usage)
            if shortfall:
                self._choose(accounts, scope, shortfall, budget, {*pinned, record.parent}, victims, spare_hot)
            if shortfall:
                return None
        return list(victims)

    def shrink(self, accounts: UsageIndex, budget: int, pinned: Set[str]) -> list[str]:
        """The keys that must go for the rest to fit in `budget`, as far as pins allow."""
        victims: dict[str, Usage] = {}
        if shortfall := _Shortfall(accounts.bytes_used() - budget):
            self._choose(accounts, None, shortfall, max(budget, 0), set(pinned), victims, spare_hot=False)
        return list(victims)

    def _choose(
        self,
        accounts: UsageIndex,
        kind: str | None,
        shortfall: _Shortfall,
        budget: int,
        kept: set[str],
        victims: dict[str, Usage],
        spare_hot: bool,
    ) -> None:
        """Add to `victims` until `shortfall` is met or nothing more may go."""
        plan = self._plans.setdefault(kind, deque())
        outdated: set[str] = set()
        while shortfall and plan:
            key, planned = plan.popleft()
            current = accounts.rows.get(key)
            if current is None or key in victims:
                continue
            if key in kept or key in outdated or current != planned:
                outdated.add(current.parent)
            else:
                victims[key] = current
                shortfall.subtract(current)
        if outdated:
            self._plans[kind] = _without_ancestors(plan, outdated)
        if shortfall:
            self._plans[kind] = _scan(accounts, kind, shortfall, budget, kept, victims, spare_hot)


def _without_ancestors(plan: _EvictionPlan, outdated: set[str]) -> _EvictionPlan:
    """Children stand before their parents in a plan, so one pass finds every ancestor."""
    remaining: _EvictionPlan = deque()
    for key, usage in plan:
        if key in outdated:
            outdated.add(usage.parent)
        else:
            remaining.append((key, usage))
    return remaining


def _scan(
    accounts: UsageIndex,
    kind: str | None,
    shortfall: _Shortfall,
    budget: int,
    kept: set[str],
    victims: dict[str, Usage],
    spare_hot: bool,
) -> _EvictionPlan:
    """Rank all entries, move the first into `victims`, and return those next in line."""
    rows = accounts.snapshot()
    accounts.recount(rows)
    history = EvictionHistory.unpack(accounts.read_history())
    history.learn(accounts, rows, budget)
    clock = accounts.totals.clock
    for key in victims:
        history.remember(key, rows.pop(key), clock)
    worth = {key: usage.tick + history.bonus * budget * math.log2(usage.uses or 1) for key, usage in rows.items()}
    hot = _hot_keys(rows, worth, int(budget * _HOT_SHARE * min(1.0, history.bonus)))
    candidates = {key for key in rows if key not in kept and (kind is None or kind_of(key) == kind)}
    plan: _EvictionPlan = deque()
    for key in _leaves_first(rows, candidates, worth, hot):
        if shortfall and not (spare_hot and key in hot):
            victims[key] = rows[key]
            shortfall.subtract(rows[key])
        else:
            # An entry worth more than a new one should not wait in line: by its turn, newer ones should go instead.
            share = _PLANNED_SHARE if worth[key] <= clock else _PLANNED_SHARE / 10
            if key in hot or len(plan) >= share * len(candidates):
                break
            plan.append((key, rows[key]))
        history.remember(key, rows[key], clock)
    accounts.write_history(history.pack(len(rows)))
    return plan


def _hot_keys(rows: dict[str, Usage], worth: dict[str, float], room: int) -> set[str]:
    hot = set()
    often_used = (key for key, usage in rows.items() if usage.uses >= _HOT_USES)
    for key in sorted(often_used, key=lambda key: (-worth[key], rows[key].born)):
        room -= rows[key].size
        if room < 0:
            break
        hot.add(key)
    return hot


def _leaves_first(
    rows: dict[str, Usage], candidates: set[str], worth: dict[str, float], hot: set[str]
) -> Iterator[str]:
    children = Counter(usage.parent for usage in rows.values())
    leaves = [(key in hot, worth[key], key) for key in candidates if not children[key]]
    heapq.heapify(leaves)
    while leaves:
        key = heapq.heappop(leaves)[-1]
        yield key
        parent = rows[key].parent
        children[parent] -= 1
        if not children[parent] and parent in candidates:
            heapq.heappush(leaves, (parent in hot, worth[parent], parent))
