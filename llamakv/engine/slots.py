"""The sequences of an engine's context: what each holds, which to reuse for a prompt, and which to give up."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

from llamakv.cache.prefix.restore import reusable_length
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, common_length
from llamakv.llamacpp.context import EngineContext
from llamakv.llamacpp.memory import SharedMemory, SoleMemory

_numbers = count()


class _Extent(NamedTuple):
    """A run of cells that one sequence wrote. Its forks hold the start of the same run."""

    writer: int
    start: int
    end: int


class Slot:
    """One sequence. A request runs in it, or it is idle and keeps what it holds for later prompts."""

    def __init__(self, memory: SoleMemory | SharedMemory) -> None:
        self.memory = memory
        self.tokens = NO_TOKENS
        self.cells = 0
        self.scope: Hashable = None
        """All besides the tokens that decides whether another request may reuse them."""
        self.is_busy = False
        self.is_branch = False
        """It holds a prefix that several requests go on from."""
        self.used_at = 0
        self.restored = 0
        """How many of its first cells were loaded from the store into an empty context."""
        self.inherited: list[_Extent] = []
        self.writer = next(_numbers)

    @property
    def own_cells(self) -> int:
        return self.cells - (self.inherited[-1].end if self.inherited else 0)

    def extents(self, cells: int) -> list[_Extent]:
        """Those of its first `cells`."""
        every = (*self.inherited, (self.writer, self.cells - self.own_cells, self.cells))
        return [_Extent(writer, start, min(end, cells)) for writer, start, end in every if start < cells]

    def inherit(self, source: "Slot", cells: int) -> None:
        """Note that it now holds the first `cells` of `source`, which may be itself."""
        self.inherited, self.writer, self.cells = source.extents(cells), next(_numbers), cells
        self.restored = min(source.restored, cells)

    def clear(self) -> None:
        self.memory.clear()
        self.inherit(self, 0)
        self.tokens, self.is_branch = NO_TOKENS, False

    def begins(self, tokens: Tokens) -> bool:
        length = len(self.tokens)
        return 0 < length <= len(tokens) and self.tokens.tobytes() == tokens[:length].tobytes()


class SlotMatch(NamedTuple):
    slot: Slot
    length: int
    """How many tokens of the prompt it gives with no help from the store."""


class Slots:
    def __init__(self, context: EngineContext) -> None:
        self._context = context
        self._family = context.family
        self._slots = [Slot(memory) for memory in context.memories]

    def __len__(self) -> int:
        return len(self._slots)

    def best_source(self, tokens: Tokens, limit: int, scope: Hashable) -> SlotMatch | None:
        """A hybrid's cells are worth sharing even where its recurrent state must come from the store."""
        best, best_rank = None, (0, 0, True)
        for slot in self._slots:
            if slot.scope == scope and (common := min(common_length(slot.tokens, tokens), limit)) >= best_rank[0]:
                length = reusable_length(slot.memory, slot.tokens, tokens, limit)
                rank = (length, common if self._family.name == "hybrid" else 0, not slot.is_busy)
                if rank > best_rank:
                    best, best_rank = SlotMatch(slot, length), rank
        return best

    def has_room(self, cells: int, source: Slot | None, shared_cells: int) -> bool:
        """Whether `cells` would be free with only the busy slots left, and the shared part of `source`."""
        return self._free_cells(self._busy(), source.extents(shared_cells) if source else ()) >= cells

    def acquire(self, tokens: Tokens, scope: Hashable, source: SlotMatch | None, shared_cells: int) -> Slot:
        """A busy slot that holds what `source` can give."""
        origin = source and source.slot
        if origin and not (origin.is_busy or origin.is_branch) and origin.begins(tokens):
            slot = origin
        else:
            slot = min(self._idle(), key=lambda each: (each is origin, self._worth(each, [tokens])))
        if source is None:
            slot.clear()
        elif slot is not source.slot:
            source.slot.used_at = next(_numbers)
            if self._family.rewinds:
                self._fork(slot, source.slot, source.length, shared_cells)
            else:
                self._fork(slot, source.slot, len(source.slot.tokens), source.slot.cells)
        slot.scope, slot.is_busy, slot.is_branch = scope, True, False
        return slot

    def release(self, slot: Slot, *, keep: bool) -> None:
        slot.is_busy, slot.used_at = False, next(_numbers)
        if not keep:
            slot.clear()

    def keep_branch(self, source: Slot) -> None:
        """Set aside what `source` holds now, since it could not be rewound to here later."""
        tokens, idle = source.tokens, self._idle()
        twins = (slot for slot in idle if slot.scope == source.scope and len(slot.tokens) == len(tokens))
        slot = next((slot for slot in twins if slot.begins(tokens)), None)
        if slot is None and idle:
            slot = min(idle, key=lambda each: self._worth(each, [tokens]))
            self._fork(slot, source, len(tokens), source.cells)
        if slot:
            slot.scope, slot.is_branch, slot.used_at = source.scope, True, next(_numbers)

    def evict(self, prompts: Sequence[Tokens]) -> bool:
        """Clear the idle slot that is worth least to these prompts. False: none holds anything."""
        holders = [slot for slot in self._idle() if len(slot.tokens)]
        if holders:
            min(holders, key=lambda slot: self._worth(slot, prompts)).clear()
        return bool(holders)

    def make_room(self, cells: int, prompts: Sequence[Tokens]) -> float:
        """Evict until `cells` are free or only busy slots are left, and return how many are free."""
        while (free := self._free_cells(self._slots)) < cells and self.evict(prompts):
            pass
        return free

    def clear_all_but(self, kept: Slot | None, length: int) -> None:
        """Empties the context, except for the first `length` tokens of `kept`, and forgets which slot was used when."""
        for slot in self._slots:
            slot.used_at = 0
            if slot is not kept or not length:
                slot.clear()
            elif length < len(slot.tokens):
                slot.memory.cut(length)
                slot.inherit(slot, length)
                slot.tokens = slot.tokens[:length]
            slot.is_branch = False

    def evict_unrelated(self, prompts: Sequence[Tokens]) -> None:
        for slot in self._idle():
            if len(slot.tokens) and not any(map(slot.begins, prompts)):
                slot.clear()

    def _fork(self, slot: Slot, source: Slot, length: int, cells: int) -> None:
        memory = slot.memory
        assert isinstance(memory, SharedMemory)  # A context with a `SoleMemory` has no second slot.
        memory.fork_from(source.memory, length)
        slot.tokens = source.tokens[:length]
        slot.inherit(source, cells)
        if self._context.has_small_window and not memory.copy_window():
            slot.clear()

    def _worth(self, slot: Slot, prompts: Sequence[Tokens]) -> tuple[bool, bool, int]:
        return bool(len(slot.tokens)), any(map(slot.begins, prompts)), slot.used_at

    def _free_cells(self, slots: Sequence[Slot], more: Iterable[_Extent] = ()) -> float:
        if not self._family.has_ranges:
            return float("inf")
        sizes = {slot.writer: slot.own_cells for slot in slots}
        for writer, start, end in {*more}.union(*(slot.inherited for slot in slots)):
            sizes[writer] = max(sizes.get(writer, 0), end - start)
        return self._context.cells - sum(sizes.values())

    def _idle(self) -> list[Slot]:
        return [slot for slot in self._slots if not slot.is_busy]

    def _busy(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.is_busy]
