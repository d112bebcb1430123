"""Follows each request from its arrival to its end: its place in the queue, its line in the log, and the metrics.

`RequestLogMiddleware` gives each request a `RequestLog`, which the later steps fill in. `RequestTracker` holds those
of the open requests, and adds each to the Prometheus metrics when it ends.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import prometheus_client as prometheus
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.store.store import Store
from llamakv.documents.text import printable
from llamakv.request import Done, Event, Started
from llamakv.server.errors import RefusalError

LOG = logging.getLogger("llamakv.requests")
CLIENT_LEFT = 499
"""nginx's status for a client that disconnects before any answer."""
_FIRST_TOKEN_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


@dataclass(eq=False)
class RequestLog:
    """What is known so far about one HTTP request."""

    namespace: str = ""
    """The cache namespace of the request's API key."""
    status: int = CLIENT_LEFT
    model_name: str = ""
    stats: dict[int, CallStats] = field(default_factory=dict)
    """The stats of each choice that has started, by its index."""
    choices_per_prompt: int = 1
    ended_choices: int = 0
    divergence: str = ""
    """A clause that says where the prompt left a stored one, if it did."""
    miss: str | None = None
    """Why the prompt has lost a long stored prefix, and the remedy, if that is known."""
    is_running: bool = False

    def observe(self, index: int, event: Event) -> None:
        """Take note of an event from the engine, for the choice with this index."""
        if isinstance(event, Started | Done):
            self.stats[index] = event.stats
            self.is_running = True
        if isinstance(event, Done):
            self.ended_choices += 1

    @property
    def prompts(self) -> list[CallStats]:
        """The stats of each prompt's first choice, so that a prompt with several choices counts once."""
        return [stats for index, stats in self.stats.items() if index % self.choices_per_prompt == 0]

    @property
    def completion_tokens(self) -> int:
        return sum(stats.completion_tokens for stats in self.stats.values())

    def prompt_tokens_by_source(self) -> dict[str, int]:
        """Return how many prompt tokens were reused from each place, and how many were prefilled ("decoded")."""
        counts = dict.fromkeys(("context", "RAM", "disk", "remote", "replay", "decoded"), 0)
        for stats in self.prompts:
            restored = stats.ram_tokens + stats.disk_tokens + stats.remote_tokens
            counts["replay" if stats.replayed else "context"] += stats.cached_tokens - restored
            counts["RAM"] += stats.ram_tokens
            counts["disk"] += stats.disk_tokens
            counts["remote"] += stats.remote_tokens
            counts["decoded"] += stats.prompt_tokens - stats.cached_tokens
        return counts

    def summary(self) -> str:
        """Return the end of the request's line in the log, which is empty if no prompt reached the engine."""
        if not self.prompts:
            return ""
        counts = self.prompt_tokens_by_source()
        total = sum(counts.values())
        text = f", {self.model_name}: reused {total - counts.pop('decoded'):,} of {total:,} prompt tokens"
        if sources := ", ".join(f"{count:,} from {name}" for name, count in counts.items() if count):
            text += f" ({sources})"
        if self.divergence:
            text += f"; {self.divergence}"
        if first_token := self.prompts[0].first_token_seconds:
            text += f"; first token in {first_token:.2f} s"
        is_whole = self.ended_choices == len(self.stats)
        text += f"; generated {self.completion_tokens:,}" if is_whole else "; ended early"
        return f"{text}; {self.miss}" if self.miss else text


def request_log_of(scope: Scope) -> RequestLog:
    log: RequestLog = scope["state"]["request_log"]
    return log


@dataclass
class RequestLogMiddleware:
    """ASGI middleware that starts each request's `RequestLog`, and logs and counts the request when it ends.

    It also adds headers with the request's id and the time until the status line.
    """

    app: ASGIApp
    tracker: "RequestTracker"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        started = time.perf_counter()
        log = scope.setdefault("state", {})["request_log"] = RequestLog()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                log.status = message["status"]
                request_id = Headers(scope=scope).get("x-request-id") or uuid.uuid4().hex
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = headers["request-id"] = request_id
                headers["openai-processing-ms"] = str(int(1000 * (time.perf_counter() - started)))
            await send(message)

        try:
            await self.app(scope, receive, send_with_headers)
        finally:
            # The label is the route and not the path: clients choose paths, and each label takes memory for good.
            self.tracker.end(log, getattr(scope.get("route"), "path", "other"))
            line = f"{scope['method']} {scope['path']!s:.100} {log.status} in {time.perf_counter() - started:.2f} s"
            LOG.info("%s", printable(line + log.summary()).replace("\n", " "))


class RequestTracker:
    """The requests that are running or waiting, of which there may be `most_at_once`, and the server's metrics.

    `namespaces` are those of the API keys. Each gets metrics of its own, besides the totals.
    """

    def __init__(self, most_at_once: int, current_store: Callable[[], Store | None], namespaces: Iterable[str]) -> None:
        self._most_at_once = most_at_once
        self._admitted: set[RequestLog] = set()
        self._current_store = current_store
        self._by_namespace = {namespace: _Metrics() for namespace in namespaces}
        self._totals = _Metrics()
        registry = self._totals.registry
        prometheus.ProcessCollector(registry=registry)
        self._cache_bytes = prometheus.Gauge(
            "cache_bytes", "The size of the cache's entries", ["tier"], namespace="llamakv", registry=registry
        )

    def admit(self, log: RequestLog) -> None:
        """Give a request a place in the queue. Raise a 429 if the queue is full."""
        if len(self._admitted) >= self._most_at_once:
            message = (
                f"{self._most_at_once} requests are running or waiting; try again, or serve with a larger --max-queue"
            )
            raise RefusalError(429, message, "rate_limit_exceeded")
        self._admitted.add(log)

    def end(self, log: RequestLog, route: str) -> None:
        """Free the request's place in the queue, if it had one, and add it to the metrics."""
        self._admitted.discard(log)
        self._totals.count(log, route)
        if own := self._by_namespace.get(log.namespace):
            own.count(log, route)

    def metrics(self, namespace: str | None) -> bytes:
        """Return the metrics of one key's namespace, or with None the totals, in Prometheus's text format.

        This lists the cache's files, so it belongs on a thread. It takes none of the cache's locks.
        """
        admitted = list(self._admitted)
        if namespace is not None:
            return self._by_namespace[namespace].report([log for log in admitted if log.namespace == namespace])
        if store := self._current_store():
            self._cache_bytes.labels("ram").set(store.ram.index.bytes_used())
            self._cache_bytes.labels("disk").set(store.layout.bytes_by_kind().total() if store.reads_disk else 0)
        return self._totals.report(admitted)


class _Metrics:
    """The Prometheus metrics of one key's requests, or of all requests."""

    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        common: dict[str, Any] = {"namespace": "llamakv", "registry": self.registry}
        self._requests = prometheus.Counter("requests", "Requests that have ended", ["route", "status"], **common)
        self._open = prometheus.Gauge("open_requests", "Requests that are running or waiting", ["state"], **common)
        self._prompt_tokens = prometheus.Counter("prompt_tokens", "Prompt tokens, by source", ["source"], **common)
        self._completion_tokens = prometheus.Counter("completion_tokens", "Generated tokens", **common)
        self._first_token = prometheus.Histogram(
            "time_to_first_token_seconds", "From entering the queue", buckets=_FIRST_TOKEN_BUCKETS, **common
        )

    def count(self, log: RequestLog, route: str) -> None:
        self._requests.labels(route, log.status).inc()
        for source, count in log.prompt_tokens_by_source().items():
            self._prompt_tokens.labels(source.lower()).inc(count)
        self._completion_tokens.inc(log.completion_tokens)
        for stats in log.prompts:
            if stats.first_token_seconds:
                self._first_token.observe(stats.first_token_seconds)

    def report(self, open_requests: list[RequestLog]) -> bytes:
        running = sum(1 for log in open_requests if log.is_running)
        self._open.labels("running").set(running)
        self._open.labels("waiting").set(len(open_requests) - running)
        return prometheus.generate_latest(self.registry)
