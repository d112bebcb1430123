"""Which entries leave a tier: tails before the prefixes they extend, and the least promising first."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Iterator, Set
from dataclasses import dataclass

from llamakv.store.history import History
from llamakv.store.ledger import Ledger, Usage
from llamakv.store.record import Record, Rules, kind_of

# A scan reads every row, so it lines up this share of the entries for the evictions that follow.
_PLANNED_SHARE = 0.1
# Entries used this often are safe from one-off traffic, up to this share of the budget.
_HOT_USES = 3
_HOT_SHARE = 1 / 3

_Plan = deque[tuple[str, Usage]]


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
    """Chooses victims from a ledger. The caller removes them."""

    def __init__(self) -> None:
        self._plans: dict[str | None, _Plan] = {}

    def make_room(
        self, ledger: Ledger, record: Record, size: int, budget: int, rules: Rules, pinned: Set[str] = frozenset()
    ) -> list[str] | None:
        """The keys that must go for `record` to fit, or None if it cannot fit and nothing should go."""
        kind = kind_of(record.key)
        limit = rules.byte_limit(budget)
        if size > limit or rules.max_entries == 0:
            return None
        parent = ledger.rows.get(record.parent) if record.parent else None
        spare_hot = parent is not None and parent.uses == 1
        over_count = 0 if rules.max_entries is None else ledger.count(kind) + 1 - rules.max_entries
        over_quota = _Shortfall(ledger.bytes_used(kind) + size - limit if limit < budget else 0, over_count)
        over_budget = _Shortfall(ledger.bytes_used() + size - budget)
        victims: dict[str, Usage] = {}
        for scope, shortfall in ((kind, over_quota), (None, over_budget)):
            for usage in victims.values():
                shortfall.subtract(usage)
            if shortfall:
                self._choose(ledger, scope, shortfall, budget, {*pinned, record.parent}, victims, spare_hot)
            if shortfall:
                return None
        return list(victims)

    def shrink(self, ledger: Ledger, budget: int, pinned: Set[str]) -> list[str]:
        """The keys that must go for the rest to fit in `budget`, as far as pins allow."""
        victims: dict[str, Usage] = {}
        if shortfall := _Shortfall(ledger.bytes_used() - budget):
            self._choose(ledger, None, shortfall, max(budget, 0), set(pinned), victims, spare_hot=False)
        return list(victims)

    def _choose(
        self,
        ledger: Ledger,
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
            current = ledger.rows.get(key)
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
            self._plans[kind] = _scan(ledger, kind, shortfall, budget, kept, victims, spare_hot)


def _without_ancestors(plan: _Plan, outdated: set[str]) -> _Plan:
    """Children stand before their parents in a plan, so one pass finds every ancestor."""
    remaining: _Plan = deque()
    for key, usage in plan:
        if key in outdated:
            outdated.add(usage.parent)
        else:
            remaining.append((key, usage))
    return remaining


def _scan(
    ledger: Ledger,
    kind: str | None,
    shortfall: _Shortfall,
    budget: int,
    kept: set[str],
    victims: dict[str, Usage],
    spare_hot: bool,
) -> _Plan:
    """Rank all entries, move the first into `victims`, and return those next in line."""
    rows = ledger.snapshot()
    ledger.recount(rows)
    history = History.unpack(ledger.read_history())
    history.learn(ledger, rows, budget)
    clock = ledger.totals.clock
    for key in victims:
        history.remember(key, rows.pop(key), clock)
    worth = {key: usage.tick + history.bonus * budget * math.log2(usage.uses or 1) for key, usage in rows.items()}
    hot = _hot_keys(rows, worth, int(budget * _HOT_SHARE * min(1.0, history.bonus)))
    candidates = {key for key in rows if key not in kept and (kind is None or kind_of(key) == kind)}
    plan: _Plan = deque()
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
    ledger.write_history(history.pack(len(rows)))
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
