"""Starts a private Ray cluster, or joins one. Importing this module does not need Ray."""

import importlib.util
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from unittest import mock
from urllib.parse import urlsplit

from llamakv.errors import LlamaKVError

LOCAL = "local"

# Rows and results are small, and Ray's default would reserve a third of the memory that the models need.
_OBJECT_STORE_BYTES = 512 * 2**20
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class RaySettings:
    """A cluster's address, the number of workers, and the CPUs and GPUs of each. None leaves a choice to its size."""

    address: str
    workers: int | None = None
    cpus: int | None = None
    gpus: float | None = None


def require_ray() -> None:
    """Raise an error with the install command if Ray is missing."""
    if importlib.util.find_spec("ray") is None:
        raise LlamaKVError("--ray needs Ray, which is not installed; in llamakv's checkout, run: pip install '.[ray]'")


@contextmanager
def connected(address: str, local_cpus: int | None = None) -> Iterator[None]:
    """Join the cluster at `address`, or for "local" start one on loopback that ends with the block."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        if address == LOCAL:
            # Despite its name, this is Ray's switch for binding to loopback on every system.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        import ray

        # Ray prints news, such as a worker's death, on standard output, where the answers may be going.
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.callback(ray.shutdown)
        try:
            if address == LOCAL:
                _start(local_cpus)
            else:
                _check_reachable(address)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except LlamaKVError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            raise LlamaKVError(f"cannot use Ray at {address}: {last_line(error)}") from error
        yield


def _start(cpus: int | None) -> None:
    """Start a cluster that listens only on loopback and contacts nothing. Raise if this Ray cannot be made to."""
    import ray

    with ExitStack() as patches:
        try:
            # Even with the dashboard and usage reporting off, Ray starts an API server whose one act is to probe the
            # clouds' metadata addresses. No setting prevents that, and jobs do not need the server.
            patches.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
            # Ray reads the loopback switch on import, which may have happened already.
            patches.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        except (AttributeError, ImportError) as error:
            raise LlamaKVError(
                f"cannot keep a cluster of Ray {ray.__version__} off the network ({error}); "
                "install an earlier Ray, or start a cluster yourself and give --ray its address"
            ) from error
        ray.init(
            LOCAL,
            num_cpus=cpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


def _check_reachable(address: str) -> None:
    """Raise at once if nothing listens at the address, where Ray itself would retry for minutes."""
    if address == "auto":
        return
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or not parts.port:
        raise LlamaKVError(f"{address!r} is not a Ray address; give local, auto or HOST:PORT")
    try:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise LlamaKVError(f"no Ray cluster answers at {address} ({error}); start it, or use --ray local") from error


def last_line(error: BaseException) -> str:
    """Return the cause of one of Ray's errors, which hold whole tracebacks and end with it."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()[:300]
