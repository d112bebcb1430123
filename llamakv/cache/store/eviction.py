"""Chooses which entries leave a tier when it is full.

Entries form a tree, in which each extends its parent's prefix. Only leaves are evicted, so a prompt loses its tail
before its beginning, and whatever stays can still be reached.

Among the leaves, the one with the least *worth* goes first. Time is counted in bytes stored, and an entry's worth is
the time of its last use plus a bonus for each doubling of its use count. With a small bonus this is LRU, and with a
large one it is close to LFU. `EvictionHistory` adapts the bonus to the traffic.

The most valuable of the entries that were used three times or more are *hot*. They go last, so that a scan of one-off
prompts cannot push out a system prompt. Entries that nothing can use any more are *obsolete*, and go first.
"""

import heapq
import math
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field

from llamakv.cache.store.entry import KindRules, Record, kind_of
from llamakv.cache.store.usage import Usage, UsageIndex

# The stored history: the bonus, the clock when it last moved and four counts, then a hash, uses and clock per ghost.
_HEAD = struct.Struct("<dQ4d")
_GHOST = struct.Struct("<QIQ")
_GHOSTS_PER_ENTRY = 8
# What a doubling of uses adds to an entry's worth, in budgets.
_MIN_BONUS, _MAX_BONUS = 1 / 64, 3.0
# Both in budgets of traffic: how soon a return counts as a near miss, and how often the bonus moves.
_NEAR_MISS = 0.25
_ADAPT_EVERY = 0.25
_ADAPT_RATE = 0.4
# The share of the counts that is kept each time the bonus moves.
_DECAY = 0.6
# Keeps a handful of evictions from moving the bonus far.
_PRIOR_EVICTIONS = 50

# A scan reads every row, so it lines up this share of the entries for the evictions that follow.
_PLANNED_SHARE = 0.1
# Entries used this often are safe from one-off traffic, up to this share of the budget.
_HOT_USES = 3
_HOT_SHARE = 1 / 3

_EvictionPlan = deque[tuple[str, Usage]]
"""The entries that are next in line, children before parents, each with its row as it was when the plan was made."""


@dataclass
class _Shortfall:
    """The bytes and entries that must still go. It is false once there is room."""

    num_bytes: int
    entries: int = 0

    def __bool__(self) -> bool:
        return self.num_bytes > 0 or self.entries > 0

    def subtract(self, usage: Usage) -> None:
        self.num_bytes -= usage.size
        self.entries -= 1


class Evictor:
    """Chooses victims from a tier's usage index. The caller removes them.

    Ranking reads every row, so one scan also lines up the next victims in a plan. An entry that has been used or
    extended since then drops out of the plan, and so do its ancestors.

    `obsolete_owners` returns the keys of the identities whose entries are obsolete. Each scan asks it.
    """

    def __init__(self, obsolete_owners: Callable[[], Set[str]] = frozenset) -> None:
        self.obsolete_owners = obsolete_owners
        self._plans: dict[str | None, _EvictionPlan] = {}

    def make_room(
        self,
        index: UsageIndex,
        record: Record,
        size: int,
        budget: int,
        rules: KindRules,
        pinned: Set[str] = frozenset(),
    ) -> list[str] | None:
        """Return the keys that must go for `record` to fit both its kind's limits and the budget.

        None means that it cannot fit, and that nothing should go.
        """
        kind = kind_of(record.key)
        limit = rules.byte_limit(budget)
        if size > limit or rules.max_entries == 0:
            return None
        parent = index.rows.get(record.parent) if record.parent else None
        # The tail of a prompt that was used only once must not push out hot entries.
        spares_hot = parent is not None and parent.uses == 1
        over_count = 0 if rules.max_entries is None else index.count(kind) + 1 - rules.max_entries
        over_quota = _Shortfall(index.bytes_used(kind) + size - limit if limit < budget else 0, over_count)
        over_budget = _Shortfall(index.bytes_used() + size - budget)
        victims: dict[str, Usage] = {}
        for scope, shortfall in ((kind, over_quota), (None, over_budget)):
            for usage in victims.values():
                shortfall.subtract(usage)
            if shortfall:
                self._choose(index, scope, shortfall, budget, {*pinned, record.parent}, victims, spares_hot)
            if shortfall:
                return None
        return list(victims)

    def shrink(self, index: UsageIndex, budget: int, pinned: Set[str]) -> list[str]:
        """Return the keys that must go for the rest to fit in `budget`, as far as pins allow."""
        victims: dict[str, Usage] = {}
        if shortfall := _Shortfall(index.bytes_used() - budget):
            self._choose(index, None, shortfall, max(budget, 0), set(pinned), victims, spares_hot=False)
        return list(victims)

    def _choose(
        self,
        index: UsageIndex,
        kind: str | None,
        shortfall: _Shortfall,
        budget: int,
        kept: set[str],
        victims: dict[str, Usage],
        spares_hot: bool,
    ) -> None:
        """Add entries of `kind`, or of any if it is None, to `victims` until `shortfall` is met or no more may go."""
        plan = self._plans.setdefault(kind, deque())
        outdated: set[str] = set()
        while shortfall and plan:
            key, planned = plan.popleft()
            current = index.rows.get(key)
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
            self._plans[kind] = _scan(index, kind, shortfall, budget, kept, victims, spares_hot, self.obsolete_owners())


def _without_ancestors(plan: _EvictionPlan, outdated: set[str]) -> _EvictionPlan:
    """Return a plan without the `outdated` keys and their ancestors. Children come first, so one pass finds all."""
    remaining: _EvictionPlan = deque()
    for key, usage in plan:
        if key in outdated:
            outdated.add(usage.parent)
        else:
            remaining.append((key, usage))
    return remaining


def _scan(
    index: UsageIndex,
    kind: str | None,
    shortfall: _Shortfall,
    budget: int,
    kept: set[str],
    victims: dict[str, Usage],
    spares_hot: bool,
    obsolete_owners: Set[str],
) -> _EvictionPlan:
    """Rank all entries, move the first into `victims` until `shortfall` is met, and return those next in line."""
    rows = index.snapshot()
    index.recount(rows)
    history = EvictionHistory.unpack(index.read_history())
    history.learn(index, rows, budget)
    clock = index.totals.clock
    for key in victims:
        history.remember(key, rows.pop(key), clock)
    worth = {key: usage.tick + history.bonus * budget * math.log2(usage.uses or 1) for key, usage in rows.items()}
    obsolete = {key for key, usage in rows.items() if usage.owner in obsolete_owners}
    worth |= dict.fromkeys(obsolete, -math.inf)
    hot = _hot_keys(rows, worth, int(budget * _HOT_SHARE * min(1.0, history.bonus))) - obsolete
    candidates = {key for key in rows if key not in kept and (kind is None or kind_of(key) == kind)}
    plan: _EvictionPlan = deque()
    for key in _leaves_first(rows, candidates, worth, hot):
        if shortfall and not (spares_hot and key in hot):
            victims[key] = rows[key]
            shortfall.subtract(rows[key])
        else:
            # An entry worth more than a new one should not wait in line: by its turn, newer ones should go instead.
            share = _PLANNED_SHARE if worth[key] <= clock else _PLANNED_SHARE / 10
            if key in hot or len(plan) >= share * len(candidates):
                break
            plan.append((key, rows[key]))
        history.remember(key, rows[key], clock)
    index.write_history(history.pack(len(rows)))
    return plan


def cold_keys(rows: dict[str, Usage], budget: int) -> list[str]:
    """Return the keys of all entries but the hot ones, the least recently used first."""
    hot = _hot_keys(rows, {key: usage.tick for key, usage in rows.items()}, int(budget * _HOT_SHARE))
    return sorted(rows.keys() - hot, key=lambda key: (rows[key].tick, -rows[key].born))


def _hot_keys(rows: dict[str, Usage], worth: dict[str, float], room: int) -> set[str]:
    """Return the keys of the often used entries, the most valuable first, for as long as they fit in `room` bytes."""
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
    """Yield `candidates` in the order of eviction. A parent becomes a leaf once all its children have been yielded."""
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


@dataclass
class EvictionHistory:
    """The use counts of evicted entries ("ghosts"), and the bonus that a doubling of uses earns.

    The bonus is right when entries used once and entries used often, at the point of being evicted, are equally likely
    to be wanted again soon. It moves towards whichever of the two groups comes back more.
    """

    bonus: float = 1.0
    adapted_at: int = 0
    evicted: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """For each group, a decaying count of the entries that were evicted."""
    returned: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """For each group, a decaying count of the evicted entries that were soon stored again."""
    ghosts: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By a hash of its key, each evicted entry's use count and the clock when it was lined up."""

    @classmethod
    def unpack(cls, data: bytes) -> "EvictionHistory":
        if len(data) < _HEAD.size:
            return cls()
        bonus, adapted_at, *counts = _HEAD.unpack_from(data)
        ghosts = {ghost: (uses, clock) for ghost, uses, clock in _GHOST.iter_unpack(data[_HEAD.size :])}
        return cls(bonus, adapted_at, counts[:2], counts[2:], ghosts)

    def pack(self, live_entries: int) -> bytes:
        """Return the history as bytes, with only as many of the newest ghosts as a tier of this size needs."""
        newest = list(self.ghosts.items())[-_GHOSTS_PER_ENTRY * max(live_entries, 1) :]
        head = _HEAD.pack(self.bonus, self.adapted_at, *self.evicted, *self.returned)
        return head + b"".join(_GHOST.pack(ghost, min(uses, 2**32 - 1), clock) for ghost, (uses, clock) in newest)

    def remember(self, key: str, usage: Usage, clock: int) -> None:
        """Make a ghost of an entry that is evicted or next in line."""
        if usage.uses:
            self.ghosts[_ghost_id(key)] = (usage.uses, clock)
            self.evicted[_group_of(usage.uses)] += 1

    def learn(self, index: UsageIndex, rows: dict[str, Usage], budget: int) -> None:
        """Give returned entries their old use counts back, in `index` and its snapshot `rows`. Then adapt the bonus."""
        for key, usage in rows.items():
            ghost = self.ghosts.pop(_ghost_id(key), None)
            if ghost is None:
                continue
            uses, clock = ghost
            group = _group_of(uses)
            if usage.born <= clock:  # It was in line, but its turn never came.
                self.evicted[group] = max(0.0, self.evicted[group] - 1)
                continue
            index.rows[key] = rows[key] = usage._replace(uses=usage.uses + uses)
            if usage.born - clock < _NEAR_MISS * budget:
                self.returned[group] += 1
        if index.totals.clock - self.adapted_at >= _ADAPT_EVERY * budget:
            self.adapted_at = index.totals.clock
            self._adapt()

    def _adapt(self) -> None:
        once, often = ((self.returned[group] + 1) / (self.evicted[group] + _PRIOR_EVICTIONS) for group in (0, 1))
        self.bonus = min(_MAX_BONUS, max(_MIN_BONUS, self.bonus * (often / once) ** _ADAPT_RATE))
        self.evicted = [count * _DECAY for count in self.evicted]
        self.returned = [count * _DECAY for count in self.returned]


def _ghost_id(key: str) -> int:
    return int(key[-16:], 16)


def _group_of(uses: int) -> int:
    """Return 0 for an entry that was used once, and 1 for one that was used often."""
    return 1 if uses > 1 else 0
