"""How many workers a job gets, and what each reserves."""

import math
import os
from dataclasses import dataclass

import ray

from llamakv.errors import LlamaKVError

_LOCAL_WORKERS = 2


@dataclass(frozen=True)
class Size:
    workers: int
    cpus: int
    gpus: float


def local_size(workers: int | None, cpus: int | None, gpus: float) -> Size:
    workers = workers or _LOCAL_WORKERS
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Size(workers, cpus or max(1, cores // workers), gpus)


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
