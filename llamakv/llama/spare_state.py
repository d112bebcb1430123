"""Making the saved state of a spare sequence loadable.

Beyond `n_seq_max`, llama.cpp saves a sequence's cells as belonging to no sequence, and refuses to load such cells.
`SoleMemory` uses this only once it has reproduced llama.cpp's own bytes.
"""

from collections.abc import Sequence

import numpy as np

WORD_BYTES = 4
HEADER_BYTES = 2 * WORD_BYTES
"""A magic number and the sequence's id. Each cache's part then opens with its numbers of streams and of cells."""
CELL_WIDTHS = (2, 5)
"""In words: a position and a count of sequences, and on some models a place in an image and a token."""


def assign_cells(buffer: memoryview, room: int, part_starts: Sequence[int], cell_width: int) -> memoryview | None:
    """The state in `buffer[room:]` with its cells in sequence 0, made in place. None if it needs more `room`."""
    saved = buffer[room:]
    counts = [int(np.frombuffer(saved, np.uint32, 2, start)[1]) for start in part_starts]
    growth = WORD_BYTES * sum(counts)
    if growth > room:
        return None
    state = buffer[room - growth :]
    state[:HEADER_BYTES] = bytes(saved[:WORD_BYTES]) + bytes(WORD_BYTES)
    position = HEADER_BYTES
    for start, end, count in zip(part_starts, [*part_starts[1:], len(saved)], counts, strict=True):
        cells_start = start + 2 * WORD_BYTES
        data_start = cells_start + count * cell_width * WORD_BYTES
        if data_start > end:
            return None
        cells = np.zeros((count, cell_width + 1), np.int32)
        cells[:, :-1] = np.frombuffer(saved[cells_start:data_start], np.int32).reshape(count, cell_width)
        cells[:, 1] = 1
        opening = bytes(saved[start:cells_start]) + cells.tobytes()
        state[position : position + len(opening)] = opening
        position += len(opening)
        if position != growth + data_start:  # The last part's KV is in its place already.
            state[position : position + end - data_start] = saved[data_start:end]
        position += end - data_start
    return state
