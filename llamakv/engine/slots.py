"""The slots of an engine's context: what each holds, which to reuse for a prompt, and which to give up.

A slot is one llama.cpp sequence. A cell is llama.cpp's room for one token's KV. All slots take their cells from one
pool, and a slot that is forked from another shares its cells without copying them. llama.cpp does not say how many
cells are free, so this module counts them.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

from llamakv.cache.prefix.restore import reusable_length
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, common_length
from llamakv.engine.scores import PromptScores
from llamakv.llamacpp.context import EngineContext
from llamakv.llamacpp.memory import SharedMemory, SoleMemory

# These serve both as a clock for LRU order and as the ids of runs of cells.
_numbers = count()


class _CellRun(NamedTuple):
    """A run of cells that one sequence wrote. Its forks hold the start of the same run."""

    id: int
    start: int
    end: int


class Slot:
    """One sequence. A request runs in it, or it is idle and keeps what it holds for later prompts."""

    def __init__(self, memory: SoleMemory | SharedMemory) -> None:
        self.memory = memory
        self.tokens = NO_TOKENS
        self.cells = 0
        """How many cells its tokens take. Under M-RoPE, an image takes more cells than it has positions."""
        self.scope: Hashable = None
        """All besides the tokens that decides whether another request may reuse them."""
        self.scores: PromptScores | None = None
        """The scores of its latest request's prompt, if that asked for any."""
        self.is_busy = False
        self.is_branch = False
        """Whether it holds a prefix that several requests go on from, which none of them may extend in place."""
        self.used_at = 0
        self.restored = 0
        """How many of its first cells were loaded from the store into an empty context."""
        self.inherited: list[_CellRun] = []
        """The cells that it may share with other slots."""
        self.run_id = next(_numbers)
        """The id of the run that it is writing, after the inherited ones."""

    @property
    def own_cells(self) -> int:
        return self.cells - (self.inherited[-1].end if self.inherited else 0)

    def runs(self, cells: int) -> list[_CellRun]:
        """Return the runs that its first `cells` belong to."""
        every = (*self.inherited, (self.run_id, self.cells - self.own_cells, self.cells))
        return [_CellRun(run_id, start, min(end, cells)) for run_id, start, end in every if start < cells]

    def keep_first(self, cells: int) -> None:
        """Note that its sequence has been cut back to its first `cells`."""
        self.inherit(self, cells)

    def inherit(self, source: "Slot", cells: int) -> None:
        """Note that it now holds the first `cells` of `source`."""
        self.inherited = source.runs(cells)
        self.run_id = next(_numbers)
        self.cells = cells
        self.restored = min(source.restored, cells)

    def clear(self) -> None:
        self.memory.clear()
        self.keep_first(0)
        self.tokens = NO_TOKENS
        self.scores = None
        self.is_branch = False

    def is_prefix_of(self, tokens: Tokens) -> bool:
        length = len(self.tokens)
        return 0 < length <= len(tokens) and self.tokens.tobytes() == tokens[:length].tobytes()


class SlotMatch(NamedTuple):
    """A slot that holds the start of a prompt."""

    slot: Slot
    length: int
    """How many tokens of the prompt it gives with no help from the store."""


class Slots:
    """All slots of one context. Where a method takes `prompts`, idle slots that begin one of them are evicted last."""

    def __init__(self, context: EngineContext) -> None:
        self._context = context
        self._family = context.family
        self._slots = [Slot(memory) for memory in context.memories]
        self._protected: list[Slot] = []
        self._known_free = 0.0
        """At least this many cells are free. Counting them anew at every step would show in the speed of a stream."""

    def __len__(self) -> int:
        return len(self._slots)

    def best_match(self, tokens: Tokens, limit: int, scope: Hashable) -> SlotMatch | None:
        """Return the slot that gives the most of a prompt, up to `limit` tokens, or None if none gives any."""
        best, best_rank = None, (0, 0, True)
        for slot in self._slots:
            if slot.scope == scope and (common := min(common_length(slot.tokens, tokens), limit)) >= best_rank[0]:
                length = reusable_length(slot.memory, slot.tokens, tokens, limit)
                # A hybrid's cells are worth sharing even where its recurrent state must come from the store.
                rank = (length, common if self._family.is_hybrid else 0, not slot.is_busy)
                if rank > best_rank:
                    best, best_rank = SlotMatch(slot, length), rank
        return best

    def scores_in(self, scope: Hashable) -> list[PromptScores]:
        """Return the prompts' scores that the slots of this scope hold."""
        return [slot.scores for slot in self._slots if slot.scores and slot.scope == scope]

    def protect_all_but(self, prefix: Tokens, scope: Hashable) -> bool:
        """Keep what the slots hold as if it were in use, unless it begins with `prefix`. Return whether a slot is left.

        `unprotect` ends this.
        """
        for slot in self._idle():
            is_own = slot.scope == scope and common_length(slot.tokens, prefix) == len(prefix)
            if len(prefix) and len(slot.tokens) and not is_own:
                slot.is_busy = True
                self._protected.append(slot)
        return bool(self._idle())

    def unprotect(self) -> None:
        while self._protected:
            self._protected.pop().is_busy = False

    def acquire(self, tokens: Tokens, scope: Hashable, match: SlotMatch | None, shared_cells: int) -> Slot:
        """Return a busy slot that holds what `match` gives: its own slot if that is free to grow, or else a fork."""
        origin = match.slot if match else None
        if origin and not (origin.is_busy or origin.is_branch) and origin.is_prefix_of(tokens):
            slot = origin
        else:
            slot = min(self._idle(), key=lambda each: (each is origin, self._worth(each, [tokens])))
        if match is None:
            slot.clear()
        elif slot is not match.slot:
            match.slot.used_at = next(_numbers)
            if self._family.rewinds:
                self._fork(slot, match.slot, match.length, shared_cells)
            else:
                self._fork(slot, match.slot, len(match.slot.tokens), match.slot.cells)
        slot.scope = scope
        slot.is_busy = True
        slot.is_branch = False
        return slot

    def release(self, slot: Slot, *, keep: bool) -> None:
        """Make a slot idle. Without `keep`, it is emptied too."""
        slot.is_busy = False
        slot.used_at = next(_numbers)
        if not keep:
            slot.clear()

    def keep_branch(self, source: Slot) -> None:
        """Fork what `source` holds now into an idle slot, since it could not be rewound to here later."""
        tokens, idle = source.tokens, self._idle()
        alike = (slot for slot in idle if slot.scope == source.scope and len(slot.tokens) == len(tokens))
        slot = next((slot for slot in alike if slot.is_prefix_of(tokens)), None)
        if slot is None and idle:
            slot = min(idle, key=lambda each: self._worth(each, [tokens]))
            self._fork(slot, source, len(tokens), source.cells)
        if slot:
            slot.scope = source.scope
            slot.is_branch = True
            slot.used_at = next(_numbers)

    def has_room(self, cells: int, match: SlotMatch | None, shared_cells: int) -> bool:
        """Return whether `cells` would be free with only the busy slots left, and the shared part of `match`."""
        busy = [slot for slot in self._slots if slot.is_busy]
        return self._count_free(busy, match.slot.runs(shared_cells) if match else ()) >= cells

    def reserve(self, cells: int, prompts: Callable[[], Sequence[Tokens]]) -> bool:
        """Take cells for one batch, evicting idle slots if need be. Return False if too few are left even so."""
        if self._known_free < cells:
            self._known_free = self._evict_until(cells, prompts())
        self._known_free -= cells
        return self._known_free >= 0

    def make_room(self, cells: int, prompts: Sequence[Tokens]) -> None:
        """Evict idle slots until `cells` are free, or none is left, before a restore or an image fills some."""
        self._evict_until(cells, prompts)
        self._known_free = 0

    def free_cells(self, *, at_most: int) -> int:
        if self._known_free < at_most:
            self._known_free = self._count_free(self._slots)
        return int(min(at_most, self._known_free))

    def evict(self, prompts: Sequence[Tokens]) -> bool:
        """Empty the idle slot that is worth least. Return False if all idle slots are empty already."""
        holders = [slot for slot in self._idle() if len(slot.tokens)]
        if holders:
            min(holders, key=lambda slot: self._worth(slot, prompts)).clear()
        return bool(holders)

    def evict_unrelated(self, prompts: Sequence[Tokens]) -> None:
        """Empty every idle slot that begins none of these prompts."""
        for slot in self._idle():
            if len(slot.tokens) and not any(map(slot.is_prefix_of, prompts)):
                slot.clear()

    def clear_all_but(self, kept: Slot | None, length: int) -> None:
        """Empty the context, except for the first `length` tokens of `kept`, and forget which slot was used when."""
        for slot in self._slots:
            slot.used_at = 0
            if slot is not kept or not length:
                slot.clear()
            elif length < len(slot.tokens):
                slot.memory.cut(length)
                slot.keep_first(length)
                slot.tokens = slot.tokens[:length]
            slot.is_branch = False

    def _fork(self, slot: Slot, source: Slot, length: int, cells: int) -> None:
        memory = slot.memory
        assert isinstance(memory, SharedMemory)  # A context with a `SoleMemory` has no second slot.
        memory.fork_from(source.memory, length)
        slot.tokens = source.tokens[:length]
        slot.scores = source.scores
        slot.inherit(source, cells)
        # llama.cpp never recycles a shared cell, so where windows have little room, a fork needs its own.
        if self._context.has_small_window and not memory.copy_window():
            slot.clear()

    def _worth(self, slot: Slot, prompts: Sequence[Tokens]) -> tuple[bool, bool, int]:
        """Return a key that sorts empty slots first, then those that no prompt needs, each in LRU order."""
        return bool(len(slot.tokens)), any(map(slot.is_prefix_of, prompts)), slot.used_at

    def _evict_until(self, cells: int, prompts: Sequence[Tokens]) -> float:
        while (free := self._count_free(self._slots)) < cells and self.evict(prompts):
            pass
        return free

    def _count_free(self, slots: Sequence[Slot], more: Iterable[_CellRun] = ()) -> float:
        """Count the cells that these slots and runs leave. A run that several of them share counts once."""
        if not self._family.has_ranges:
            return float("inf")
        sizes = {slot.run_id: slot.own_cells for slot in slots}
        for run_id, start, end in {*more}.union(*(slot.inherited for slot in slots)):
            sizes[run_id] = max(sizes.get(run_id, 0), end - start)
        return self._context.cells - sum(sizes.values())

    def _idle(self) -> list[Slot]:
        return [slot for slot in self._slots if not slot.is_busy]
