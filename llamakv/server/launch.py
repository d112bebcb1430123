"""Runs the server's process: takes the port, loads the first model, serves until a signal, and writes the cache out."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from types import FrameType

import uvicorn
from fastapi import FastAPI

from llamakv.cache.namespaces import checked_keys, key_namespace
from llamakv.engine.loop import EngineLoop
from llamakv.errors import LlamaKVError
from llamakv.model import Model
from llamakv.server.access import AccessPolicy
from llamakv.server.app import create_app
from llamakv.server.catalog import models_from_config, models_from_flags
from llamakv.server.config import ServerConfig, ServerFlags, configure
from llamakv.server.dispatch import Dispatcher
from llamakv.server.model_pool import ModelPool
from llamakv.server.request_log import LOG, RequestTracker
from llamakv.server.streaming import OpenAnswers
from llamakv.settings import DENSE_SERVER_PARALLEL, CacheSettings, ModelSettings

# How long clients get, at a shutdown, to read the last of their answers.
_GRACE_SECONDS = 2.0
_NOT_WARMED_FOR_KEYS = (
    "each API key has a cache of its own, so what was stored without a key is not used; "
    "to fill a key's cache, give `llamakv warm` that key"
)
_log = logging.getLogger("llamakv")

Companion = Callable[[Callable[[], tuple[Model, EngineLoop] | None]], AbstractContextManager[None]]
"""Work that goes on beside the server for the length of a block. It is given `ModelPool.current_engine`."""


def serve(
    flags: ServerFlags,
    model: ModelSettings,
    cache: CacheSettings,
    on_ready: Callable[[str], None],
    companion: Companion | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C. `on_ready` is called with the base URL once requests can be answered."""
    config = configure(flags, model)
    config_keys = [] if config.api_key is None else [config.api_key]
    keys = checked_keys(flags.api_keys or config_keys)
    namespaces = [key_namespace(key) for key in keys]
    models = models_from_config(config, model)
    # A busy port should fail at once, and a download and a load can take minutes.
    with _listen(config.host, config.port) as listener:
        if not models:
            models = models_from_flags(model, flags)
        with closing(ModelPool(models, cache, flags, preloads=model.is_chosen or not flags.serves_all)) as pool:
            if keys and pool.is_cached("") and not any(map(pool.is_cached, namespaces)):
                _log.warning(_NOT_WARMED_FOR_KEYS)
            answers = OpenAnswers(sends_pings=not config.disable_ping_events)
            dispatcher = Dispatcher(pool, answers, flags, interrupts=config.interrupt_requests)
            most_open = (flags.parallel or DENSE_SERVER_PARALLEL) + flags.max_queue
            tracker = RequestTracker(most_open, pool.current_store, namespaces)
            app = create_app(dispatcher, _access_policy(flags, keys, config, listener), tracker, config.root_path)
            server = _UvicornServer(app, config, answers, pool)
            LOG.setLevel(logging.INFO)
            _keep_log_during_loads()
            # uvicorn installs these handlers only while it runs, and they must also hold while the cache is written.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            on_ready(_base_url(config, listener))
            with companion(pool.current_engine) if companion else nullcontext():
                server.run([listener])


class _UvicornServer(uvicorn.Server):
    """A uvicorn server that unloads idle models. Its shutdown ends the streams, and waits for no stalled client."""

    def __init__(self, app: FastAPI, config: ServerConfig, answers: OpenAnswers, pool: ModelPool) -> None:
        super().__init__(
            uvicorn.Config(app, access_log=False, ssl_certfile=config.ssl_certfile, ssl_keyfile=config.ssl_keyfile)
        )
        self._answers = answers
        self._pool = pool

    async def main_loop(self) -> None:
        unloading = asyncio.create_task(self._pool.unload_when_idle())
        try:
            await super().main_loop()
        finally:
            unloading.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to shut down, or at a second Ctrl-C quit at once."""
        if self.should_exit and sig == signal.SIGINT:
            # A decode or a write can take long and cannot be interrupted. The cache survives any kill.
            os._exit(128 + sig)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """End the streams, let the unstreamed answers finish, and after a grace period drop every connection."""
        self._answers.stop()
        stopping = asyncio.create_task(super().shutdown(sockets))
        while not stopping.done():
            was_answering = self._answers.unstreamed
            await asyncio.wait([stopping], timeout=_GRACE_SECONDS)
            if not (was_answering or self._answers.unstreamed):
                for connection in list(self.server_state.connections):
                    connection.transport.abort()


def _keep_log_during_loads() -> None:
    """Give the log its own copy of standard error, which llama-cpp-python discards for as long as a model loads."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and sys.stderr and handler.stream is sys.stderr:
            handler.setStream(os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="backslashreplace"))


def _listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, on the host's IPv4 address if it has one."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise LlamaKVError(f"cannot find the host {host!r}; give --host an address of this machine") from error
    family, *_, address = next((each for each in found if each[0] == socket.AF_INET), found[0])
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise LlamaKVError(f"cannot listen on {host} port {port}: {reason}; choose another --port or --host") from error
    # asyncio sets this only on sockets of its own making, and without it small events wait for the client's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _access_policy(flags: ServerFlags, keys: list[str], config: ServerConfig, listener: socket.socket) -> AccessPolicy:
    """Return the policy for this listener, and warn if it leaves the server open to other machines."""
    is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if not (keys or is_local):
        _log.warning("anyone who can reach %s can use this server; set --api-key", config.host)
    return AccessPolicy(keys, flags.origins, [config.host, *flags.hosts] if is_local else None, flags.metrics_key)


def _base_url(config: ServerConfig, listener: socket.socket) -> str:
    host = f"[{config.host}]" if ":" in config.host else config.host
    return f"{'https' if config.ssl_certfile else 'http'}://{host}:{listener.getsockname()[1]}/v1"
