"""The numbers that depend on what computes, a CPU or a GPU.

The CPU's were measured. The GPU's follow from llama.cpp's source, since no real one has been run.
"""

from typing import NamedTuple


class Tuning(NamedTuple):
    """How work is cut into steps on one kind of device."""

    sizes_chunks_by_time: bool
    """Whether a chunk of prefill is sized to take one step's time. Otherwise it is a whole micro-batch.

    A GPU takes nearly as long for a small batch as for a full one, above all if weights must be copied to it for each.
    Chunks that were sized by the clock would then shrink, and never grow again.
    """
    can_abort_steps: bool
    """Whether llama.cpp can end a step early."""
    most_idle_tokens: int | None
    """The largest chunk of idle work. Where a step cannot be aborted, a request that comes meanwhile waits for it."""
    step_seconds: float = 0.5
    """How long a step should take at most while callers wait for their streams."""
    tile_tokens: int = 64
    """The kernels work in tiles of this many tokens, so a smaller chunk is only for the sake of a stream."""
    least_chunk_tokens: int = 16
    most_chunks_in_a_row: int = 4
    """Generation pauses for a prefill of up to this many chunks, so that its batches are fuller afterwards."""


_CPU = Tuning(sizes_chunks_by_time=True, can_abort_steps=True, most_idle_tokens=None)
_GPU = Tuning(sizes_chunks_by_time=False, can_abort_steps=False, most_idle_tokens=128)


def tuning_for(*, is_offloaded: bool) -> Tuning:
    """Return the tuning of a model that a GPU computes some of, or else that of the CPU."""
    return _GPU if is_offloaded else _CPU
