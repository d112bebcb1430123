"""What this layer needs from one sequence of a llama.cpp context."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from llamakv.cache.store.entry import Payload

MAX_GRID = 256


@dataclass(frozen=True)
class MemoryFamily:
    name: Literal["dense", "window", "hybrid", "recurrent", "snapshot"]
    window: int = 0

    @property
    def forks_anywhere(self) -> bool:
        """Whether a copy of a sequence can go on from any of its positions. Only dense attention keeps every cell."""
        return self.name == "dense"

    @property
    def is_hybrid(self) -> bool:
        """Whether the model has both KV ranges and a recurrent state."""
        return self.name == "hybrid"

    @property
    def is_opaque(self) -> bool:
        """Whether the memory is of an unfamiliar kind, so that a sequence can only be saved and loaded whole."""
        return self.name == "snapshot"

    @property
    def has_ranges(self) -> bool:
        """Whether token ranges have KV of their own. Otherwise segments hold tokens alone, to guide lookups."""
        return self.name in ("dense", "window", "hybrid")

    @property
    def rewinds(self) -> bool:
        """Whether a sequence can go on from an earlier position. Otherwise it resumes from checkpoints."""
        return self.name in ("dense", "window")

    @property
    def grid(self) -> int:
        """A saved range loses whatever lies outside its last token's window, so the grid fits in the window."""
        return min(MAX_GRID, 1 << self.window.bit_length() - 1) if self.window else MAX_GRID

    def reloaded_from(self, restored: int, wanted: int) -> int:
        """Returns how much of a sequence can stay when it is to be just what a restore of `wanted` tokens gives.

        Its first `restored` tokens came from the store into an empty context. Only a dense model leaves their cells
        as they were loaded, and only whole blocks are the same entries for every prompt that begins with them.
        """
        return min(restored, wanted) // self.grid * self.grid if self.forks_anywhere else 0


class SequenceMemory(Protocol):
    """A sequence that holds positions [0, n). If a method raises, the sequence is in no known state: clear it."""

    family: MemoryFamily
    shares_cells: bool
    """Whether other sequences may hold the same cells, so that reloading a range would cost room."""

    def length(self) -> int:
        """One past the last position in use. Under M-RoPE, a media chunk uses only its first."""

    def clear(self) -> None: ...

    def can_rewind(self, position: int) -> bool:
        """Whether all the attention cells that decoding at `position` <= n reads still exist."""

    def cut(self, position: int) -> None:
        """Keep the attention cells before `position`. Any recurrent state goes."""

    def import_range(self, payload: Payload, start: int, end: int) -> bool:
        """Append [start, end) out of a range that covers it. The cells must end at `start`. False changes nothing."""

    def import_checkpoint(self, payload: Payload) -> bool:
        """Load the state that ranges do not carry. After False, clear the sequence."""

    def can_export(self, start: int, end: int) -> bool:
        """Whether an export of [start, end) would be complete."""

    def exporting(self) -> AbstractContextManager[None]:
        """Must surround the two exports below. The sequence is as before afterwards."""

    def export_range(self, start: int, end: int) -> Payload: ...

    def export_checkpoint(self) -> Payload: ...

    def checkpoint_bytes(self) -> int: ...
