"""A Ray cluster as a job's runner: feeding rows to replicas, and carrying on when one is lost."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from llamakv.errors import LlamaKVError
from llamakv.jobs.answers import Result
from llamakv.jobs.cluster.backlog import Backlog, Numbered
from llamakv.jobs.cluster.connection import LOCAL, connected, last_line
from llamakv.jobs.cluster.replica import Replica, portable
from llamakv.jobs.cluster.sizing import Size, cluster_size, fits, local_size
from llamakv.jobs.job import Runner
from llamakv.jobs.local import RunSettings
from llamakv.jobs.recipe import RequestFields
from llamakv.jobs.resume import ModelFingerprints

PLACEMENT_SECONDS = 300.0
_CLOSE_SECONDS = 60
# Lost this often in a row without finishing a row, a worker is not replaced: something would kill the next one too.
_MOST_LOSSES = 3

_log = logging.getLogger(__name__)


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


@dataclass(frozen=True)
class RaySettings:
    """None leaves a choice to the size of the cluster."""

    address: str
    workers: int | None = None
    cpus: int | None = None
    gpus: float = 0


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
