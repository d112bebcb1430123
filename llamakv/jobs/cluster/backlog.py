"""The rows that no worker has yet, read a window at a time."""

from collections.abc import Iterable
from itertools import islice

from llamakv.batching.limits import WINDOW_ROWS
from llamakv.jobs.cluster.partition import Numbered, partition

# A worker's share comes in pieces, so that another can take over its tail, but each must keep a batch full for long.
_MOST_PIECES = 4
_BATCHES_PER_PIECE = 8


class Backlog:
    """Share `k` of every window goes first to worker `k`, so a prefix that recurs tends to find its cache again."""

    def __init__(self, rows: Iterable[Numbered], workers: int, parallel: int) -> None:
        self._rows = iter(rows)
        self._workers = workers
        self._piece_rows = _BATCHES_PER_PIECE * parallel
        self._pieces: list[tuple[int, list[Numbered]]] = []

    def take(self, worker: int, *, steal: bool) -> list[Numbered]:
        """The next piece meant for `worker`, or with `steal` the oldest of anyone's. Empty if there is none."""
        window_rows = WINDOW_ROWS * self._workers
        if self._own(worker) is None and sum(len(piece) for _, piece in self._pieces) < window_rows:
            self._add(list(islice(self._rows, window_rows)))
        position = self._own(worker)
        if position is None and not (steal and self._pieces):
            return []
        return self._pieces.pop(position or 0)[1]

    def give_back(self, worker: int, rows: list[Numbered]) -> None:
        if rows:
            self._pieces.insert(0, (worker, rows))

    def __bool__(self) -> bool:
        if not self._pieces:
            self._add(list(islice(self._rows, WINDOW_ROWS * self._workers)))
        return bool(self._pieces)

    def _own(self, worker: int) -> int | None:
        return next((position for position, (home, _) in enumerate(self._pieces) if home == worker), None)

    def _add(self, window: list[Numbered]) -> None:
        for worker, share in enumerate(partition(window, self._workers)):
            count = max(1, min(_MOST_PIECES, len(share) // self._piece_rows))
            self._pieces += [(worker, piece) for piece in partition(share, count) if piece]
