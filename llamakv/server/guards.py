"""Who may use the server. All of this is decided from the headers, before a body is read."""

import hashlib
import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from llamakv.server.errors import RefusalError
from llamakv.server.wire import wire_for

_ANY = "*"


def host_in(address: str) -> str:
    """The name in an origin or a Host header. Empty if there is none."""
    try:
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host == "localhost" or host.endswith(".localhost")


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    hosts: Sequence[str] | None = None
    """Besides loopback. None for a server that listens beyond it, and may go by any name."""

    def namespace_of(self, headers: Headers) -> str:
        """That of the request's key. Raises unless it has a valid one, or needs none."""
        index = self._key_index(headers)
        if index is None and self.keys:
            raise RefusalError(401, "Invalid API key", "invalid_api_key")
        # A namespace is written into the cache directory, and a key must not be.
        return f"key {hashlib.sha256(b'llamakv ' + self.keys[index].encode()).hexdigest()[:32]}" if index else ""

    def check_caller(self, method: str, headers: Headers) -> None:
        """A web page can reach a local server directly, or under a name that its owner has pointed at loopback."""
        # A browser asks before it sends a key, and that question carries none.
        is_asking = method == "OPTIONS" and "access-control-request-method" in headers and self.keys
        if is_asking or self._key_index(headers) is not None:
            return
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._is_own_host(host_in(host)):
            raise RefusalError(403, f"the host {host!r:.100} is not this server's; serve with --allow-host NAME")
        if origin is not None and not self._is_welcome(origin, host):
            raise RefusalError(
                403, f"pages from {origin!r:.100} may not use this server; serve with --allow-origin URL"
            )

    def _is_own_host(self, host: str) -> bool:
        return self.hosts is None or _ANY in self.hosts or is_loopback(host) or host in map(host_in, self.hosts)

    def _is_welcome(self, origin: str, host: str | None) -> bool:
        # The server's own pages, such as /docs. Only an address proves that, since a name can be repointed.
        is_own_page = origin.partition("://")[2] == host and _ip_address(host_in(origin)) is not None
        listed = {each.lower().rstrip("/") for each in self.origins}
        return is_own_page or is_loopback(host_in(origin)) or bool(listed & {_ANY, origin.lower()})

    def _key_index(self, headers: Headers) -> int | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token.strip()] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")
        pairs = ((index, key.encode(), each.encode()) for each in given for index, key in enumerate(self.keys))
        return next((index for index, key, each in pairs if secrets.compare_digest(key, each)), None)


class CallerGuard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp = self._app
        try:
            if scope["type"] == "http":
                self._access.check_caller(scope["method"], Headers(scope=scope))
        except RefusalError as error:
            answer = wire_for(scope).error_response(error)
        await answer(scope, receive, send)
