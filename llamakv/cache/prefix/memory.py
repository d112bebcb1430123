"""What the cache needs from a model's memory: which kind it is, and how to move KV in and out of one sequence."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from llamakv.cache.store.entry import Payload

MAX_GRID = 256
"""The tokens in a block, unless a sliding window is smaller."""


@dataclass(frozen=True)
class MemoryFamily:
    """The kind of memory that a model has, which decides what can be saved and where a sequence can resume.

    - `dense`: a KV cache that keeps every token.
    - `window`: a KV cache in which some layers have sliding-window attention.
    - `hybrid`: a KV cache in some layers, and a recurrent state in others.
    - `recurrent`: only a recurrent state.
    - `snapshot`: memory of an unfamiliar kind, which is saved whole.

    Ask the properties below what a family can do. The name is part of a model's identity.
    """

    name: Literal["dense", "window", "hybrid", "recurrent", "snapshot"]
    window: int = 0
    """The size of the sliding window in tokens, or 0 if there is none."""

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
        """The tokens in a block: `MAX_GRID`, or the largest power of two that fits in a smaller sliding window.

        llama.cpp saves a range without the cells that lie outside its last token's window.
        """
        return min(MAX_GRID, 2 ** (self.window.bit_length() - 1)) if self.window else MAX_GRID

    def keepable_for_repeat(self, restored: int, wanted: int) -> int:
        """Return how many tokens of a sequence can stay, and still equal a fresh restore of `wanted` to the bit.

        Its first `restored` tokens came from the store into an empty context. Only a dense model leaves their cells as
        they were loaded, and only whole blocks are the same entries for every prompt that begins with them.
        """
        return min(restored, wanted) // self.grid * self.grid if self.forks_anywhere else 0


class SequenceMemory(Protocol):
    """One sequence of a context, which holds the positions [0, n). `llamacpp/memory.py` implements this.

    A *cell* is llama.cpp's room for one token's KV. If a method raises, the sequence is in no known state: clear it.
    """

    family: MemoryFamily
    shares_cells: bool
    """Whether other sequences may hold the same cells, so that reloading a range would cost room."""

    def length(self) -> int:
        """Return one past the last position in use. Under M-RoPE, a media chunk uses only its first."""

    def clear(self) -> None: ...

    def can_rewind(self, position: int) -> bool:
        """Return whether all the attention cells that decoding at `position` <= n reads still exist."""

    def cut(self, position: int) -> None:
        """Keep only the attention cells before `position`. Any recurrent state goes."""

    def drop_window(self) -> None:
        """Remove all cells of the sliding-window layers, and keep those of the other layers.

        The sequence is of no use until `import_range` has appended a whole window. Meanwhile `length` is 0.
        """

    def import_range(self, payload: Payload, start: int, end: int) -> bool:
        """Append the cells [start, end) from a saved range that covers them, to cells that end at `start`.

        Return False if llama.cpp refuses, and then nothing has changed.
        """

    def import_checkpoint(self, payload: Payload) -> bool:
        """Load the state that ranges do not carry. If this returns False, clear the sequence."""

    def can_export(self, start: int, end: int) -> bool:
        """Return whether the sequence still has all the cells of [start, end)."""

    def exporting(self) -> AbstractContextManager[None]:
        """Return the context in which the two exports below must run. The sequence is as before afterwards."""

    def export_range(self, start: int, end: int) -> Payload:
        """Return the KV of the tokens [start, end)."""

    def export_checkpoint(self) -> Payload:
        """Return the state that ranges do not carry, at the end of the sequence."""

    def checkpoint_bytes(self) -> int:
        """Return the size that a checkpoint would have now."""
