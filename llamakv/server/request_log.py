"""Each request from its arrival to its end: its place in the queue, its line in the log, and the metrics."""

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
# As nginx has it.
CLIENT_LEFT = 499
_FIRST_TOKEN_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


@dataclass(eq=False)
class RequestLog:
    namespace: str = ""
    status: int = CLIENT_LEFT
    model_name: str = ""
    stats: dict[int, CallStats] = field(default_factory=dict)
    """By choice, from when it starts."""
    choices_per_prompt: int = 1
    ended_choices: int = 0
    divergence: str = ""
    is_running: bool = False

    def observe(self, index: int, event: Event) -> None:
        if isinstance(event, Started | Done):
            self.stats[index], self.is_running = event.stats, True
            self.ended_choices += isinstance(event, Done)

    @property
    def prompts(self) -> list[CallStats]:
        return [stats for index, stats in self.stats.items() if index % self.choices_per_prompt == 0]

    @property
    def completion_tokens(self) -> int:
        return sum(stats.completion_tokens for stats in self.stats.values())

    def prompt_tokens_by_source(self) -> dict[str, int]:
        def sources(stats: CallStats) -> dict[str, int]:
            stored = stats.ram_tokens + stats.disk_tokens
            reused = {"replay" if stats.replayed else "context": stats.cached_tokens - stored}
            return reused | {
                "RAM": stats.ram_tokens,
                "disk": stats.disk_tokens,
                "decoded": stats.prompt_tokens - stats.cached_tokens,
            }

        each = list(map(sources, self.prompts))
        return {name: sum(one.get(name, 0) for one in each) for name in ("context", "RAM", "disk", "replay", "decoded")}

    def summary(self) -> str:
        if not self.prompts:
            return ""
        counts = self.prompt_tokens_by_source()
        total, decoded = sum(counts.values()), counts.pop("decoded")
        sources = ", ".join(f"{count:,} from {name}" for name, count in counts.items() if count)
        clauses = [f"reused {total - decoded:,} of {total:,} prompt tokens" + f" ({sources})" * bool(sources)]
        clauses += [self.divergence] * bool(self.divergence)
        if first_token := self.prompts[0].first_token_seconds:
            clauses.append(f"first token in {first_token:.2f} s")
        is_whole = self.ended_choices == len(self.stats)
        clauses.append(f"generated {self.completion_tokens:,}" if is_whole else "ended early")
        return f", {self.model_name}: {'; '.join(clauses)}"


def request_log_of(scope: Scope) -> RequestLog:
    visit: RequestLog = scope["state"]["visit"]
    return visit


class _Metrics:
    """The metrics of some requests: those of one key, or all."""

    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        named: dict[str, Any] = {"namespace": "llamakv", "registry": self.registry}
        self._requests = prometheus.Counter("requests", "Requests that have ended", ["route", "status"], **named)
        self._open = prometheus.Gauge("open_requests", "Requests that are running or waiting", ["state"], **named)
        self._prompt_tokens = prometheus.Counter("prompt_tokens", "Prompt tokens, by source", ["source"], **named)
        self._completion_tokens = prometheus.Counter("completion_tokens", "Generated tokens", **named)
        self._first_token = prometheus.Histogram(
            "time_to_first_token_seconds", "From entering the queue", buckets=_FIRST_TOKEN_BUCKETS, **named
        )

    def count(self, visit: RequestLog, route: str) -> None:
        self._requests.labels(route, visit.status).inc()
        for source, count in visit.prompt_tokens_by_source().items():
            self._prompt_tokens.labels(source.lower()).inc(count)
        self._completion_tokens.inc(visit.completion_tokens)
        for stats in (stats for stats in visit.prompts if stats.first_token_seconds):
            self._first_token.observe(stats.first_token_seconds)

    def report(self, open_visits: list[RequestLog]) -> bytes:
        running = sum(visit.is_running for visit in open_visits)
        self._open.labels("running").set(running)
        self._open.labels("waiting").set(len(open_visits) - running)
        return prometheus.generate_latest(self.registry)


class RequestTracker:
    def __init__(self, most_at_once: int, current_store: Callable[[], Store | None], namespaces: Iterable[str]) -> None:
        """`namespaces` are those of the API keys, each of which gets metrics of its own besides the totals."""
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

    def admit(self, visit: RequestLog) -> None:
        if len(self._admitted) >= self._most_at_once:
            message = (
                f"{self._most_at_once} requests are running or waiting; try again, or serve with a larger --max-queue"
            )
            raise RefusalError(429, message, "rate_limit_exceeded")
        self._admitted.add(visit)

    def end(self, visit: RequestLog, route: str) -> None:
        self._admitted.discard(visit)
        self._totals.count(visit, route)
        if own := self._by_namespace.get(visit.namespace):
            own.count(visit, route)

    def metrics(self, namespace: str | None) -> bytes:
        """Report the metrics of one key's namespace, or with None the totals.

        This lists the cache's files, so it belongs on a thread. It takes none of the cache's locks.
        """
        admitted = list(self._admitted)
        if namespace is not None:
            return self._by_namespace[namespace].report([each for each in admitted if each.namespace == namespace])
        if store := self._current_store():
            self._cache_bytes.labels("ram").set(store.ram.accounts.bytes_used())
            self._cache_bytes.labels("disk").set(store.layout.bytes_by_kind().total() if store.reads_disk else 0)
        return self._totals.report(admitted)


class RequestLogMiddleware:
    """It also gives each response the request's id, and the time until its status line."""

    def __init__(self, app: ASGIApp, visits: RequestTracker) -> None:
        self._app = app
        self._visits = visits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, visit = time.perf_counter(), RequestLog()
        scope.setdefault("state", {})["visit"] = visit

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status, headers = message["status"], MutableHeaders(scope=message)
                headers["x-request-id"] = headers["request-id"] = (
                    Headers(scope=scope).get("x-request-id") or uuid.uuid4().hex
                )
                headers["openai-processing-ms"] = str(int(1000 * (time.perf_counter() - started)))
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            # Clients choose paths, and each label takes memory for good.
            self._visits.end(visit, getattr(scope.get("route"), "path", "other"))
            line = f"{scope['method']} {scope['path']!s:.100} {visit.status} in {time.perf_counter() - started:.2f} s"
            LOG.info("%s", printable(line + visit.summary()).replace("\n", " "))
