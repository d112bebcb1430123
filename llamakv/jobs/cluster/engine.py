"""A Ray cluster as a job's engine."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from llamakv.errors import LlamaKVError
from llamakv.jobs.cluster.connection import LOCAL, connected
from llamakv.jobs.cluster.pool import Pool
from llamakv.jobs.cluster.sizing import cluster_size, fits, local_size
from llamakv.jobs.identity import ModelIdentity
from llamakv.jobs.job import Runner
from llamakv.jobs.local import EngineSettings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RaySettings:
    """None leaves a choice to the size of the cluster."""

    address: str
    workers: int | None = None
    cpus: int | None = None
    gpus: float = 0


@contextmanager
def ray_engine(settings: EngineSettings, model: ModelIdentity, ray: RaySettings) -> Iterator[Runner]:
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
