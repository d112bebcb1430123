"""Runs a job's rows on a Ray cluster, and carries on when a worker is lost.

Each worker is a `Replica` actor with its own copy of the model. `Pool` runs in the driver, and hands the workers pieces
of the `Backlog`. `partition` cuts those pieces so that rows which share a prefix stay together.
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
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayError

from llamakv.errors import LlamaKVError
from llamakv.hub import locate
from llamakv.hub.local import model_file
from llamakv.jobs.answers import Result
from llamakv.jobs.local import RunSettings, local_runner
from llamakv.jobs.loop import IndexedRequest, Runner
from llamakv.jobs.ray_cluster import LOCAL, RaySettings, connected, last_line
from llamakv.jobs.resume import ModelFingerprints, remembered_hash
from llamakv.jobs.spec import RequestFields, full_path
from llamakv.llamacpp.fit import gpus as local_gpus
from llamakv.llamacpp.fit import limit_gpu_memory
from llamakv.process import usable_cores
from llamakv.settings import WINDOW_ROWS

# A generated token costs several prompt tokens of about four characters, and most answers end well before their limit.
_CHARS_PER_GENERATED_TOKEN = 12
_EXPECTED_ANSWER_TOKENS = 64

# A worker's share comes in pieces, so that another can take over its tail, but each must keep a batch full for long.
_MOST_PIECES = 4
_BATCHES_PER_PIECE = 8

PLACEMENT_SECONDS = 300.0
_CLOSE_SECONDS = 60
# A worker that is lost this often without finishing a row is not replaced: something would kill the next one too.
_MOST_LOSSES = 3

_log = logging.getLogger(__name__)

_LOCAL_WORKERS = 2


@contextmanager
def ray_runner(settings: RunSettings, model: ModelFingerprints, wanted: RaySettings) -> Iterator[Runner]:
    """Connect to a cluster, load the model on every worker, and yield a runner that deals rows out to them."""
    cpus = wanted.cpus or settings.model.threads
    gpus = 0 if wanted.gpus is None and settings.model.gpu_layers == 0 else wanted.gpus
    local = None
    if wanted.address == LOCAL:
        # Ray may see a card that this build of llama.cpp cannot use.
        usable_gpus = 0 if gpus == 0 else len(local_gpus())
        if gpus is None and not usable_gpus:
            gpus = 0
        workers = wanted.workers or (usable_gpus if gpus is None else _LOCAL_WORKERS)
        local = PoolSize(workers, cpus or max(1, usable_cores() // workers), gpus or 0)
    with connected(wanted.address, local.workers * local.cpus if local else None):
        size = cluster_size(local.workers, local.cpus, gpus) if local else cluster_size(wanted.workers, cpus, gpus)
        resources = ray.cluster_resources()
        if resources.get("CPU", 0) < size.workers * size.cpus or resources.get("GPU", 0) < size.workers * size.gpus:
            if local:
                raise LlamaKVError(f"Ray finds fewer than {size.workers * size.gpus:g} GPUs; lower --gpus-per-worker")
            _log.warning("the cluster is too small for %d such workers; waiting for it to grow", size.workers)
        with closing(Pool(settings, model, size)) as pool:
            pool.start()
            yield pool.run


@dataclass(frozen=True)
class PoolSize:
    """The number of workers, and the CPUs and GPUs of each."""

    workers: int
    cpus: int
    gpus: float


def cluster_size(workers: int | None, cpus: int | None, gpus: float | None) -> PoolSize:
    """Fill in a pool's size from the cluster's nodes.

    The default is one worker for each GPU, or in a cluster with none, for each node that can hold one. Each gets an
    even share of the smallest such node's CPUs. If more workers are asked for than there are GPUs, they share those.
    """
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    if gpus is None:
        count = int(sum(node.get("GPU", 0) for node in alive))
        workers = workers or count
        # Ray counts in steps of 1/10,000.
        gpus = math.floor(10_000 / math.ceil(workers / count)) / 10_000 if count else 0
    nodes = [node for node in alive if node.get("CPU", 0) >= (cpus or 1) and node.get("GPU", 0) >= gpus]
    if not nodes and not (workers and cpus):
        raise LlamaKVError(
            f"no Ray node has {cpus or 1} CPUs and {gpus:g} GPUs; ask for less, "
            "or give both --workers and --cpus-per-worker to wait for an autoscaler"
        )
    workers = workers or len(nodes)
    cpus = cpus or max(1, int(min(node["CPU"] for node in nodes)) // math.ceil(workers / len(nodes)))
    return PoolSize(workers, cpus, gpus)


class WorkerSite(NamedTuple):
    """Where Ray has put a worker, and what is free there before the worker loads its model."""

    host: str
    pid: int
    ray_gpus: list[str]
    """The GPUs that Ray has given it. llama.cpp may use one that Ray does not know, such as a Mac's."""
    free_bytes: dict[str, int]
    """The free memory of each GPU that llama.cpp sees, by name."""


def gpu_allowances(site: WorkerSite, sites: Iterable[WorkerSite], gpus: float) -> dict[str, int]:
    """Return a worker's part of each GPU that it shares, given the `sites` of all workers and the `gpus` of each."""
    # Ray hides the other cards only from some backends. Under Vulkan, every worker of a host sees them all.
    sees_all = len(site.free_bytes) > len(site.ray_gpus)
    sharers = sum(each.host == site.host and (sees_all or each.ray_gpus == site.ray_gpus) for each in sites)
    # Ray may give the rest of a card to another job.
    share = min(1 / sharers, gpus or 1)
    return {name: int(free * share) for name, free in site.free_bytes.items() if share < 1}


class _State(Enum):
    """Where a worker is in its life: waiting for a node and for the others, loading, and then idle and busy in turn."""

    PLACING = auto()
    PLACED = auto()
    LOADING = auto()
    IDLE = auto()
    BUSY = auto()


@dataclass(eq=False)
class _Worker:
    """The driver's record of one `Replica`. A replacement takes over the `slot`, and so its share of the backlog."""

    slot: int
    actor: Any
    call: Any
    """The actor's latest call, as a Ray future."""
    losses: int
    """How many workers in a row this slot has lost without finishing a row."""
    state: _State = _State.PLACING
    place: str = "not placed"
    rows: dict[int, RequestFields] = field(default_factory=dict)
    """The rows that the worker was given and has not answered yet."""

    def __str__(self) -> str:
        return f"Ray worker {self.slot + 1} ({self.place})"


class Pool:
    """The workers of one job.

    Each worker has at most one call under way, and each row is either with one worker or in the backlog.
    """

    def __init__(self, settings: RunSettings, model: ModelFingerprints, size: PoolSize) -> None:
        threads = settings.model.threads or size.cpus
        self._settings = _with_absolute_paths(replace(settings, model=replace(settings.model, threads=threads)))
        self._model = model
        self._size = size
        self._allowances: dict[int, dict[str, int]] = {}
        """By slot, the bytes of each shared GPU that its worker may use."""
        self._workers = [self._spawn(slot, losses=0) for slot in range(size.workers)]

    def start(self) -> None:
        """Wait until every worker has loaded the job's model. Raise for the first that cannot."""
        # No worker loads until all have seen what is free. A replacement gets the share of the worker that it replaces.
        sites: dict[_Worker, WorkerSite] = {}
        while len(sites) < len(self._workers):
            worker, site = self._next_at_start()
            worker.state, sites[worker] = _State.PLACED, site
        for worker, site in sites.items():
            self._allowances[worker.slot] = gpu_allowances(site, sites.values(), self._size.gpus)
            self._prepare(worker, site)
        while any(worker.state != _State.IDLE for worker in self._workers):
            self._prepare(*self._next_at_start())

    def run(self, requests: Iterable[IndexedRequest]) -> Iterator[tuple[int, Result]]:
        """Yield each row's index and result as it finishes. A lost worker's rows go back to the backlog."""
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
        calls = [worker.actor.close.remote() for worker in self._workers if worker.state == _State.IDLE]
        with suppress(RayError):
            ray.get(calls, timeout=_CLOSE_SECONDS)
        for worker in self._workers:
            ray.kill(worker.actor)

    def _spawn(self, slot: int, losses: int) -> _Worker:
        as_actor: Any = ray.remote(num_cpus=self._size.cpus, num_gpus=self._size.gpus, scheduling_strategy="SPREAD")
        actor = as_actor(Replica).remote()
        return _Worker(slot, actor, actor.locate.remote(), losses)

    def _hand_out(self, backlog: "Backlog") -> bool:
        """Give rows to idle workers, their own before anyone else's. Return whether any worker is then busy."""
        for steal in (False, True):
            for worker in self._workers:
                if worker.state == _State.IDLE and (rows := backlog.take(worker.slot, steal=steal)):
                    worker.state = _State.BUSY
                    worker.rows = dict(rows)
                    worker.call = worker.actor.advance.remote(rows)
        return any(worker.state == _State.BUSY for worker in self._workers)

    def _next_to_answer(self) -> _Worker:
        """Wait for a worker whose call has ended, and return it. Raise if Ray finds no room for any in time."""
        waiting = {worker.call: worker for worker in self._workers if worker.state not in (_State.IDLE, _State.PLACED)}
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

    def _next_at_start(self) -> tuple[_Worker, Any]:
        """Return the next worker that answers, with its answer. Raise if it has failed."""
        worker = self._next_to_answer()
        try:
            return worker, ray.get(worker.call)
        except RayError as error:
            cause = last_line(error)
            raise LlamaKVError(f"{worker} did not start ({cause}); check its node's llamakv and memory") from error

    def _prepare(self, worker: _Worker, answer: WorkerSite | str | None) -> None:
        """Take a new worker's answer to `locate` or `load`, and move it to its next state."""
        if isinstance(answer, WorkerSite):
            worker.state = _State.LOADING
            worker.place = f"{answer.host}, pid {answer.pid}"
            worker.call = worker.actor.load.remote(self._settings, self._model, self._allowances[worker.slot])
        elif answer is None:
            worker.state = _State.IDLE
        else:
            raise LlamaKVError(f"{worker} was refused: {answer}; every node needs the same files at the same paths")

    def _receive(self, worker: _Worker, answer: Any) -> tuple[int, Result] | None:
        """Take a worker's answer to its call, and return the row that it has finished, if any."""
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
        worker.losses = 0
        worker.call = worker.actor.advance.remote()
        return index, result

    def _replace(self, worker: _Worker, error: Exception) -> None:
        """Drop a worker that was lost or refused, and start another if that may help. Raise if none is left."""
        ray.kill(worker.actor)
        self._workers.remove(worker)
        cause = "its process ended" if isinstance(error, RayActorError) else last_line(error)
        news = f"lost {worker}: {cause}" if isinstance(error, RayError) else str(error)
        if isinstance(error, RayError) and worker.losses + 1 < _MOST_LOSSES:
            self._workers.append(self._spawn(worker.slot, worker.losses + 1))
        if not self._workers:
            raise LlamaKVError(f"no worker is left: {news}")
        _log.warning("%s; %d unfinished rows will run again", news, len(worker.rows))


class Replica:
    """The Ray actor that holds one copy of the model."""

    _runner: Runner

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._results: Iterator[tuple[int, Result]] = iter(())

    def locate(self) -> WorkerSite:
        free_bytes = {gpu.name: gpu.free_bytes() for gpu in local_gpus()}
        return WorkerSite(socket.gethostname(), os.getpid(), sorted(map(str, ray.get_gpu_ids())), free_bytes)

    def load(self, settings: RunSettings, expected: ModelFingerprints, allowances: dict[str, int]) -> str | None:
        """Load the model and return None, or else return why this worker must not run the job."""
        limit_gpu_memory(allowances)
        try:
            weights = locate(settings.model).weights
            for path, fingerprint in {str(weights): expected.weights, **expected.extras}.items():
                if remembered_hash(Path(path), settings.cache) != fingerprint:
                    return f"its {path} differs in content from the one that the job began with"
            self._runner = self._stack.enter_context(local_runner(settings))
        except (LlamaKVError, OSError) as error:
            return str(error)
        return None

    def advance(self, rows: list[IndexedRequest] | None = None) -> tuple[int, Result] | None:
        """Return the next finished row of `rows`, or else of the rows given last. None means that all are done."""
        if rows is not None:
            self._results = self._runner(rows)
        return next(self._results, None)

    def close(self) -> None:
        self._stack.close()


def _with_absolute_paths(settings: RunSettings) -> RunSettings:
    """Return the settings with paths that hold in any working directory."""
    model, cache = settings.model, settings.cache
    path = model_file(model.path).absolute() if model.path else None
    projector = Path(full_path(model.projector)) if model.projector else None
    adapters = {full_path(adapter): scale for adapter, scale in model.adapters.items()}
    cache = replace(cache, cache_dir=Path(full_path(cache.cache_dir)) if cache.cache_dir else None)
    return replace(settings, model=replace(model, path=path, projector=projector, adapters=adapters), cache=cache)


# Dealing out rows


class Backlog:
    """The rows that no worker has yet. They are read a window at a time, and it is true while any remain.

    Share `k` of every window goes first to worker `k`, so a prefix that recurs tends to find its cache again.
    """

    def __init__(self, rows: Iterable[IndexedRequest], workers: int, parallel: int) -> None:
        self._rows = iter(rows)
        self._workers = workers
        self._piece_rows = _BATCHES_PER_PIECE * parallel
        self._pieces: list[tuple[int, list[IndexedRequest]]] = []
        """The waiting pieces, oldest first, each with the worker that it is meant for."""

    def take(self, worker: int, *, steal: bool) -> list[IndexedRequest]:
        """Remove and return the next piece for `worker`, or with `steal` the oldest of anyone's. It may be empty."""
        if self._own(worker) is None and sum(len(piece) for _, piece in self._pieces) < WINDOW_ROWS * self._workers:
            self._read_window()
        position = self._own(worker)
        if position is None and not (steal and self._pieces):
            return []
        return self._pieces.pop(0 if position is None else position)[1]

    def give_back(self, worker: int, rows: list[IndexedRequest]) -> None:
        """Put a lost worker's unfinished rows at the front."""
        if rows:
            self._pieces.insert(0, (worker, rows))

    def __bool__(self) -> bool:
        if not self._pieces:
            self._read_window()
        return bool(self._pieces)

    def _own(self, worker: int) -> int | None:
        """Return the position of the first piece that is meant for `worker`, or None."""
        return next((position for position, (home, _) in enumerate(self._pieces) if home == worker), None)

    def _read_window(self) -> None:
        window = list(islice(self._rows, WINDOW_ROWS * self._workers))
        for worker, share in enumerate(partition(window, self._workers)):
            count = max(1, min(_MOST_PIECES, len(share) // self._piece_rows))
            self._pieces += [(worker, piece) for piece in partition(share, count) if piece]


def partition(rows: list[IndexedRequest], count: int) -> list[list[IndexedRequest]]:
    """Sort rows by their prompts, and cut them into `count` parts of like cost, where they share the least.

    Some parts are empty if splitting further would not pay. The driver has no tokenizer, so costs are in characters.
    """
    keyed = sorted(((_prefix_key(row[1]), row) for row in rows), key=lambda pair: pair[0])
    # `shared[i]` is what row i has in common with the row before it, and `totals[i]` the cost of the rows before i.
    shared = [0, *(_common_length(before[0], after[0]) for before, after in pairwise(keyed))]
    costs = (len(key) - common + _answer_cost(row[1]) for (key, row), common in zip(keyed, shared, strict=False))
    totals = [0, *accumulate(costs)]

    def cost(start: int, stop: int) -> int:
        """Return the cost of these rows on one worker, which must prefill all of the first."""
        return totals[stop] - totals[start] + shared[start] if start < stop else 0

    def bounds(start: int, stop: int, parts: int) -> list[int]:
        """Cut these rows in two, again and again, and return where each of the parts ends."""
        if parts == 1 or stop - start < 2:
            return [stop] * parts
        left = parts // 2

        def finish_time(cut: int) -> float:
            """Return the slower side's time, plus a charge for the prefix that both sides must then prefill."""
            return max(cost(start, cut) / left, cost(cut, stop) / (parts - left)) + shared[cut] / parts

        cut = min(range(start + 1, stop), key=finish_time)
        if finish_time(cut) >= cost(start, stop):
            return [stop] * parts
        return bounds(start, cut, left) + bounds(cut, stop, parts - left)

    return [[row for _, row in keyed[start:stop]] for start, stop in pairwise([0, *bounds(0, len(keyed), count)])]


def _prefix_key(request: RequestFields) -> str:
    """Return a text that starts alike for requests that can share KV."""
    prompt: Any = request.get("messages", request.get("prompt"))
    if isinstance(prompt, list):
        prompt = [[item.get("role"), item.get("content")] if isinstance(item, dict) else item for item in prompt]
    return json.dumps([request.get("adapters"), request.get("tools"), prompt], ensure_ascii=False, sort_keys=True)


def _answer_cost(request: RequestFields) -> int:
    """Return the expected cost of generating an answer, in characters of a prompt."""
    limit = request.get("max_completion_tokens", request.get("max_tokens"))
    tokens = limit if isinstance(limit, int) and 0 < limit < _EXPECTED_ANSWER_TOKENS else _EXPECTED_ANSWER_TOKENS
    return tokens * _CHARS_PER_GENERATED_TOKEN


def _common_length(first: str, second: str) -> int:
    """Return the length of the common prefix. Bisection leaves the comparing to C, which long prompts need."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if second.startswith(first[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
