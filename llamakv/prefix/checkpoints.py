"""Where a model that cannot rewind should stop to save its state: where later prompts are likely to branch."""

from collections.abc import Iterable

import numpy as np

from llamakv.prefix.memory import MAX_GRID, SequenceMemory
from llamakv.prefix.tokens import Tokens

# Decoding this many tokens again costs less than another checkpoint.
_MIN_GAP = 8
# In long text, checkpoints cost at most this much for each token: about what a dense model's KV does.
_BYTES_PER_TOKEN = 64 * 1024


class CheckpointSchedule:
    def __init__(
        self,
        memory: SequenceMemory,
        prompt: Tokens,
        start: int,
        diverged_at: int,
        message_starts: Iterable[int],
        *,
        branches: Iterable[int] = (),
        repeats: bool = True,
    ) -> None:
        """`repeats`: the prompt may come again just as it is, and must then resume before its last token."""
        self._memory = memory
        self.saved_at = start
        messages = list(message_starts)
        media_ends = (np.flatnonzero(prompt < 0)[-1:] + 1).tolist()
        # The first message is the system prompt. The last two are the newest turn and the reply's header.
        wanted = {*messages[:1], *messages[-2:], *media_ends, *branches, diverged_at, len(prompt) - repeats}
        self._stops: list[int] = []
        for position in sorted(wanted):
            if position - (self._stops[-1] if self._stops else start) >= _MIN_GAP or start < position in messages[:1]:
                self._stops.append(position)

    def next_stop(self, position: int) -> int:
        interval = self._interval()
        return min([(position // interval + 1) * interval, *(stop for stop in self._stops if stop > position)])

    def is_due(self, position: int) -> bool:
        interval = self._interval()
        is_stop = position in self._stops or position // interval > self.saved_at // interval
        return is_stop and position > self.saved_at

    def _interval(self) -> int:
        # A snapshot grows with the sequence, so this spaces snapshots further and further apart.
        size, interval = self._memory.checkpoint_bytes(), MAX_GRID
        while interval * _BYTES_PER_TOKEN < size:
            interval *= 2
        return interval
