"""The life of a server: take the port, load the model, serve, and write the cache out."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import ssl
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from llamakv.cache.namespaces import checked_keys, key_namespace
from llamakv.errors import LlamaKVError
from llamakv.server.access import Access, host_in
from llamakv.server.app import RequestLimits, Routes, create_app
from llamakv.server.config import Config, model_from_flags, models_from_config, read_config
from llamakv.server.model_pool import ModelPool
from llamakv.server.request_log import LOG, RequestTracker
from llamakv.server.streaming import Deliveries
from llamakv.settings import SERVER_PARALLEL, SERVER_QUEUE, CacheSettings, ModelSettings, Pooling

# At a stop, how long clients get to read the last of their answers.
_GRACE_SECONDS = 2.0
_NOT_WARMED_FOR_KEYS = (
    "each API key has a cache of its own, so what was stored without a key is not used; "
    "to fill a key's cache, give `llamakv warm` that key"
)


@dataclass(frozen=True)
class ServerFlags:
    """None leaves a choice to the config file, then to the default."""

    config_file: Path | None = None
    host: str | None = None
    port: int | None = None
    api_keys: Sequence[str] = ()
    parallel: int = SERVER_PARALLEL
    fetch_images: bool = False
    max_queue: int = SERVER_QUEUE
    max_tokens: int | None = None
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()
    embeds: bool = False
    pooling: Pooling | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    metrics_key: str | None = None


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, deliveries: Deliveries) -> None:
        super().__init__(config)
        self._deliveries = deliveries

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            # A decode or a write can take long and cannot be interrupted. The cache survives any kill.
            os._exit(128 + sig)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._deliveries.stop()
        stopping = asyncio.create_task(super().shutdown(sockets))
        while not stopping.done():
            was_answering = self._deliveries.unstreamed
            await asyncio.wait([stopping], timeout=_GRACE_SECONDS)
            if not (was_answering or self._deliveries.unstreamed):
                for connection in list(self.server_state.connections):
                    connection.transport.abort()


def serve(flags: ServerFlags, model: ModelSettings, cache: CacheSettings, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. `on_ready` hears the base URL once the first model is loaded."""
    config = _configure(flags, model)
    keys = checked_keys(flags.api_keys or ([] if config.api_key is None else [config.api_key]))
    namespaces = [key_namespace(key) for key in keys]
    models = models_from_config(config, model)
    # The port comes first: a download and a load can take minutes.
    with _listen(config.host, config.port) as listener:
        if not models:
            has_cap = flags.max_tokens is not None
            models = [model_from_flags(model, embeds=flags.embeds, pooling=flags.pooling, has_token_cap=has_cap)]
        with closing(ModelPool(models, cache, flags.parallel)) as pool:
            if keys and pool.is_cached("") and not any(map(pool.is_cached, namespaces)):
                logging.getLogger("llamakv").warning(_NOT_WARMED_FOR_KEYS)
            deliveries = Deliveries(pings=not config.disable_ping_events)
            routes = Routes(
                pool,
                deliveries,
                RequestLimits(flags.fetch_images, flags.max_tokens, config.interrupt_requests, flags.sampling),
            )
            visits = RequestTracker(flags.parallel + flags.max_queue, pool.current_store, namespaces)
            app = create_app(routes, _access(flags, keys, config, listener), visits, config.root_path)
            certificate = {"ssl_certfile": config.ssl_certfile, "ssl_keyfile": config.ssl_keyfile}
            server = _Server(uvicorn.Config(app, access_log=False, **certificate), deliveries)  # type: ignore[arg-type]
            LOG.setLevel(logging.INFO)
            # uvicorn has these only while it runs, and they must also hold while the cache is written.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            on_ready(_base_url(config, listener))
            server.run([listener])


def _configure(flags: ServerFlags, model: ModelSettings) -> Config:
    if flags.config_file and model != ModelSettings(
        full_window=model.full_window, template=model.template, exact=model.exact
    ):
        raise LlamaKVError("--config and the model flags both describe models; move those settings into the file")
    config = read_config(flags.config_file) if flags.config_file else Config()
    given = {"host": flags.host, "port": flags.port}
    config = config.model_copy(update={name: value for name, value in given.items() if value is not None})
    if flags.config_file and flags.embeds:
        raise LlamaKVError("--config describes the models; set `embedding: true` and `pooling` in the file")
    if bad := next(
        (each for each in flags.origins if each not in ("*", "null") and not ("://" in each and host_in(each))), None
    ):
        raise LlamaKVError(f"--allow-origin {bad} is no origin; give one such as https://example.com, or *")
    if config.ssl_certfile or config.ssl_keyfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.ssl_certfile or "", config.ssl_keyfile)
        except OSError as error:
            fix = "give a PEM certificate and its key"
            raise LlamaKVError(f"cannot load ssl_certfile and ssl_keyfile ({error.strerror}); {fix}") from error
    return config


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise LlamaKVError(f"cannot find the host {host!r}; give --host an address of this machine") from error
    family, *_, address = min(found, key=lambda candidate: candidate[0] != socket.AF_INET)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise LlamaKVError(f"cannot listen on {host} port {port}: {reason}; choose another --port or --host") from error
    # asyncio sets this only on sockets of its own making, and without it small events wait for the client's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _access(flags: ServerFlags, keys: list[str], config: Config, listener: socket.socket) -> Access:
    is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if not (keys or is_local):
        logging.getLogger("llamakv").warning("anyone who can reach %s can use this server; set --api-key", config.host)
    return Access(keys, flags.origins, [config.host, *flags.hosts] if is_local else None, flags.metrics_key)


def _base_url(config: Config, listener: socket.socket) -> str:
    host = f"[{config.host}]" if ":" in config.host else config.host
    return f"{'https' if config.ssl_certfile else 'http'}://{host}:{listener.getsockname()[1]}/v1"
