"""The rows that no worker has yet: read a window at a time, and cut into parts of like cost between prefixes.

The driver has no tokenizer, so costs are in characters of the prompt.

The actor that holds one copy of the model.

A Ray cluster as a job's runner: feeding rows to replicas, and carrying on when one is lost.
"""

import json
import logging
import math
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from llamakv.errors import LlamaKVError
from llamakv.hub import locate
from llamakv.hub.local import model_file
from llamakv.jobs.answers import Result
from llamakv.jobs.local import RunSettings, local_runner
from llamakv.jobs.loop import Runner
from llamakv.jobs.ray_cluster import LOCAL, RaySettings, connected, last_line
from llamakv.jobs.resume import ModelFingerprints, remembered_hash
from llamakv.jobs.spec import RequestFields, full_path
from llamakv.settings import WINDOW_ROWS, usable_cores

Numbered = tuple[int, RequestFields]

# A generated token costs several prompt tokens of about four characters, and most answers end well before their limit.
_CHARS_PER_GENERATED_TOKEN = 12
_EXPECTED_ANSWER_TOKENS = 64

# A worker's share comes in pieces, so that another can take over its tail, but each must keep a batch full for long.
_MOST_PIECES = 4
_BATCHES_PER_PIECE = 8


def partition(rows: list[Numbered], count: int) -> list[list[Numbered]]:
    """Exactly `count` parts, in the order of their prompts. Some are empty if splitting further would not pay."""
    keyed = sorted(((_prefix_key(row[1]), row) for row in rows), key=lambda pair: pair[0])
    shared = [0, *(_common_length(before[0], after[0]) for before, after in pairwise(keyed))]
    costs = (len(key) - common + _answer_cost(row[1]) for (key, row), common in zip(keyed, shared, strict=False))
    totals = [0, *accumulate(costs)]

    def cost(start: int, stop: int) -> int:
        return totals[stop] - totals[start] + shared[start] if start < stop else 0

    def bounds(start: int, stop: int, parts: int) -> list[int]:
        if parts == 1 or stop - start < 2:
            return [stop] * parts
        left = parts // 2

        # The slower side's time, plus the prefix that the cut repeats: waste must buy more time than it takes.
        def finish(cut: int) -> float:
            return max(cost(start, cut) / left, cost(cut, stop) / (parts - left)) + shared[cut] / parts

        cut = min(range(start + 1, stop), key=finish)
        if finish(cut) >= cost(start, stop):
            return [stop] * parts
        return bounds(start, cut, left) + bounds(cut, stop, parts - left)

    return [[row for _, row in keyed[start:stop]] for start, stop in pairwise([0, *bounds(0, len(keyed), count)])]


def _prefix_key(request: RequestFields) -> str:
    prompt: Any = request.get("messages", request.get("prompt"))
    if isinstance(prompt, list):
        prompt = [[item.get("role"), item.get("content")] if isinstance(item, dict) else item for item in prompt]
    return json.dumps([request.get("adapters"), request.get("tools"), prompt], ensure_ascii=False, sort_keys=True)


def _answer_cost(request: RequestFields) -> int:
    limit = request.get("max_completion_tokens", request.get("max_tokens"))
    is_short = isinstance(limit, int) and 0 < limit < _EXPECTED_ANSWER_TOKENS
    return _CHARS_PER_GENERATED_TOKEN * (limit if is_short and limit else _EXPECTED_ANSWER_TOKENS)


def _common_length(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if second.startswith(first[low:middle], low) else (low, middle - 1)
    return low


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


def portable(settings: RunSettings) -> RunSettings:
    """`settings` with paths that hold in any working directory."""

    def absolute(path: Path | None) -> Path | None:
        return Path(full_path(path)) if path else None

    model, cache = settings.model, settings.cache
    adapters = {full_path(path): scale for path, scale in model.adapters.items()}
    path = model.path and model_file(model.path).absolute()
    model = replace(model, path=path, projector=absolute(model.projector), adapters=adapters)
    return replace(settings, model=model, cache=replace(cache, cache_dir=absolute(cache.cache_dir)))


class Replica:
    _runner: Runner

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._results: Iterator[tuple[int, Result]] = iter(())

    def locate(self) -> str:
        return f"{socket.gethostname()}, pid {os.getpid()}"

    def load(self, settings: RunSettings, expected: ModelFingerprints) -> str | None:
        """Load the model, or say why this worker must not run the job."""
        try:
            weights = locate(settings.model).weights
            for path, fingerprint in {str(weights): expected.weights, **expected.extras}.items():
                if remembered_hash(Path(path), settings.cache) != fingerprint:
                    return f"its {path} differs in content from the one that the job began with"
            self._runner = self._stack.enter_context(local_runner(settings))
        except (LlamaKVError, OSError) as error:
            return str(error)
        return None

    def advance(self, rows: list[Numbered] | None = None) -> tuple[int, Result] | None:
        """The next finished row of `rows`, or else of the rows given last. None once they are all done."""
        if rows is not None:
            self._results = self._runner(rows)
        return next(self._results, None)

    def close(self) -> None:
        self._stack.close()


PLACEMENT_SECONDS = 300.0
_CLOSE_SECONDS = 60
# Lost this often in a row without finishing a row, a worker is not replaced: something would kill the next one too.
_MOST_LOSSES = 3

_log = logging.getLogger(__name__)

_LOCAL_WORKERS = 2


@dataclass(frozen=True)
class Size:
    workers: int
    cpus: int
    gpus: float


def local_size(workers: int | None, cpus: int | None, gpus: float) -> Size:
    workers = workers or _LOCAL_WORKERS
    return Size(workers, cpus or max(1, usable_cores() // workers), gpus)


def cluster_size(workers: int | None, cpus: int | None, gpus: float) -> Size:
    """By default one worker on each node that can hold one, with as many CPUs as the smallest of those nodes has."""
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    nodes = [node for node in alive if node.get("CPU", 0) >= (cpus or 1) and node.get("GPU", 0) >= gpus]
    if not nodes and not (workers and cpus):
        raise LlamaKVError(
            f"no Ray node has {cpus or 1} CPUs and {gpus:g} GPUs; ask for less, "
            "or give both --workers and --cpus-per-worker to wait for an autoscaler"
        )
    workers = workers or len(nodes)
    cpus = cpus or max(1, int(min(node["CPU"] for node in nodes)) // math.ceil(workers / len(nodes)))
    return Size(workers, cpus, gpus)


def fits(size: Size) -> bool:
    free = ray.cluster_resources()
    return bool(free.get("CPU", 0) >= size.workers * size.cpus and free.get("GPU", 0) >= size.workers * size.gpus)


class _State(Enum):
    PLACING = auto()
    LOADING = auto()
    IDLE = auto()
    BUSY = auto()


@dataclass(eq=False)
class _Worker:
    slot: int
    actor: Any
    call: Any
    losses: int
    state: _State = _State.PLACING
    place: str = "not placed"
    rows: dict[int, RequestFields] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"Ray worker {self.slot + 1} ({self.place})"


class Pool:
    """Each worker has at most one call under way, and each row is with one worker or in the backlog."""

    def __init__(self, settings: RunSettings, model: ModelFingerprints, size: Size) -> None:
        threads = settings.model.threads or size.cpus
        self._settings = portable(replace(settings, model=replace(settings.model, threads=threads)))
        self._model = model
        self._size = size
        self._workers = [self._spawn(slot, losses=0) for slot in range(size.workers)]

    def start(self) -> None:
        """Wait until every worker has the job's model. Raises for the first that cannot."""
        while any(worker.state != _State.IDLE for worker in self._workers):
            worker = self._next_to_answer()
            try:
                self._prepare(worker, ray.get(worker.call))
            except RayError as error:
                cause = last_line(error)
                raise LlamaKVError(f"{worker} did not start ({cause}); check its node's llamakv and memory") from error

    def run(self, requests: Iterable[Numbered]) -> Iterator[tuple[int, Result]]:
        backlog = Backlog(requests, self._size.workers, self._settings.parallel)
        while self._hand_out(backlog) or backlog:
            worker = self._next_to_answer()
            try:
                finished = self._receive(worker, ray.get(worker.call))
            except (RayError, LlamaKVError) as error:
                backlog.give_back(worker.slot, list(worker.rows.items()))
                self._replace(worker, error)
                continue
            if finished:
                yield finished

    def close(self) -> None:
        """Let idle workers write out their caches, and end them all."""
        closing = [worker.actor.close.remote() for worker in self._workers if worker.state == _State.IDLE]
        if closing:
            with suppress(RayError):
                ray.get(closing, timeout=_CLOSE_SECONDS)
        for worker in self._workers:
            ray.kill(worker.actor)

    def _spawn(self, slot: int, losses: int) -> _Worker:
        remote: Any = ray.remote(Replica)
        actor = remote.options(
            num_cpus=self._size.cpus, num_gpus=self._size.gpus, scheduling_strategy="SPREAD"
        ).remote()
        return _Worker(slot, actor, actor.locate.remote(), losses)

    def _hand_out(self, backlog: Backlog) -> bool:
        """Give rows to idle workers, their own before anyone else's. True if any worker is then busy."""
        for steal in (False, True):
            for worker in self._workers:
                if worker.state == _State.IDLE and (rows := backlog.take(worker.slot, steal=steal)):
                    worker.state, worker.rows, worker.call = _State.BUSY, dict(rows), worker.actor.advance.remote(rows)
        return any(worker.state == _State.BUSY for worker in self._workers)

    def _next_to_answer(self) -> _Worker:
        waiting = {worker.call: worker for worker in self._workers if worker.state != _State.IDLE}
        deadline = time.monotonic() + PLACEMENT_SECONDS
        while not (ready := ray.wait(list(waiting), timeout=min(5.0, PLACEMENT_SECONDS))[0]):
            if time.monotonic() >= deadline and all(worker.state == _State.PLACING for worker in waiting.values()):
                size = self._size
                raise LlamaKVError(
                    f"Ray found no room for {len(waiting)} of {size.workers} workers with {size.cpus} CPUs and "
                    f"{size.gpus:g} GPUs each; lower --workers, --cpus-per-worker or --gpus-per-worker"
                )
        worker = waiting[ready[0]]
        # Ray names the first ready call in the list, so going to the back keeps a quick worker from starving the rest.
        self._workers.remove(worker)
        self._workers.append(worker)
        return worker

    def _prepare(self, worker: _Worker, answer: str | None) -> None:
        if worker.state == _State.PLACING:
            worker.state, worker.place = _State.LOADING, str(answer)
            worker.call = worker.actor.load.remote(self._settings, self._model)
        elif answer is None:
            worker.state = _State.IDLE
        else:
            raise LlamaKVError(f"{worker} was refused: {answer}; every node needs the same files at the same paths")

    def _receive(self, worker: _Worker, answer: Any) -> tuple[int, Result] | None:
        if worker.state != _State.BUSY:
            self._prepare(worker, answer)
            return None
        if answer is None:
            if worker.rows:
                raise LlamaKVError(f"{worker} left {len(worker.rows)} rows unanswered")
            worker.state = _State.IDLE
            return None
        index, result = answer
        del worker.rows[index]
        worker.losses, worker.call = 0, worker.actor.advance.remote()
        return index, result

    def _replace(self, worker: _Worker, error: Exception) -> None:
        ray.kill(worker.actor)
        self._workers.remove(worker)
        cause = "its process ended" if isinstance(error, RayActorError) else last_line(error)
        news = f"lost {worker}: {cause}" if isinstance(error, RayError) else str(error)
        if isinstance(error, RayError) and worker.losses + 1 < _MOST_LOSSES:
            self._workers.append(self._spawn(worker.slot, worker.losses + 1))
        if not self._workers:
            raise LlamaKVError(f"no worker is left: {news}")
        _log.warning("%s; %d unfinished rows will run again", news, len(worker.rows))


@contextmanager
def ray_runner(settings: RunSettings, model: ModelFingerprints, ray: RaySettings) -> Iterator[Runner]:
    cpus = ray.cpus or settings.model.threads
    local = local_size(ray.workers, cpus, ray.gpus) if ray.address == LOCAL else None
    with connected(ray.address, local.workers * local.cpus if local else None):
        size = local or cluster_size(ray.workers, cpus, ray.gpus)
        if not fits(size):
            if local:
                raise LlamaKVError(f"Ray finds fewer than {size.workers * size.gpus:g} GPUs; lower --gpus-per-worker")
            _log.warning("the cluster is too small for %d such workers; waiting for it to grow", size.workers)
        with closing(Pool(settings, model, size)) as pool:
            pool.start()
            yield pool.run
