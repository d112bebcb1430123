"""Decides who may use the server, from a request's headers and before its body is read.

There are two checks. `CallerGuard` keeps the pages of other sites from using a local server through a browser.
`AccessPolicy.namespace_of` checks the API key, which also chooses the part of the cache that the request may use.
"""

import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from llamakv.cache.namespaces import key_namespace
from llamakv.server.errors import RefusalError, error_format_for, error_response

_ANY = "*"


@dataclass(frozen=True)
class AccessPolicy:
    """The API keys, origins and host names that the server accepts."""

    keys: Sequence[str]
    origins: Sequence[str]
    """The sites whose pages may call without a key, besides those on loopback."""
    hosts: Sequence[str] | None
    """The server's names besides loopback. None means any name, for a server that listens beyond loopback."""
    metrics_key: str | None

    def namespace_of(self, headers: Headers) -> str:
        """Return the cache namespace of the request's API key. Raise a 401 if it needs a key and has no valid one."""
        if not self.keys:
            return ""
        if (key := _key_in(headers, self.keys)) is None:
            raise _invalid_key()
        return key_namespace(key)

    def metrics_namespace(self, headers: Headers) -> str | None:
        """Return the namespace whose metrics the caller may see, or None for the totals. Raise a 401 for neither.

        The totals tell the lengths and hits of everyone's prompts. They are for the metrics key, or without one, for
        the clients of a server that has at most one API key.
        """
        if self._has_metrics_key(headers):
            return None
        if self.metrics_key and not self.keys:
            raise _invalid_key()
        namespace = self.namespace_of(headers)
        return namespace if self.metrics_key or len(self.keys) > 1 else None

    def check_caller(self, method: str, path: str, headers: Headers) -> None:
        """Raise a 403 for a request without a valid key that may come from another site's page.

        Such a page can reach a local server directly, or under a name that its owner has pointed at loopback (DNS
        rebinding).
        """
        # A CORS preflight carries no key, even if the request that follows it will.
        is_preflight = method == "OPTIONS" and "access-control-request-method" in headers
        if (is_preflight and self.keys) or _key_in(headers, self.keys):
            return
        if path.endswith("/metrics") and self._has_metrics_key(headers):
            return
        host = headers.get("host")
        if host is not None and not self._allows_host(host_in(host)):
            raise RefusalError(403, f"the host {host!r:.100} is not this server's; serve with --allow-host NAME")
        origin = _calling_origin(method, headers)
        if origin is not None and not self._allows_origin(origin, host):
            raise RefusalError(
                403, f"pages from {origin!r:.100} may not use this server; serve with --allow-origin URL"
            )

    def _has_metrics_key(self, headers: Headers) -> bool:
        return self.metrics_key is not None and _key_in(headers, [self.metrics_key]) is not None

    def _allows_host(self, host: str) -> bool:
        return self.hosts is None or _ANY in self.hosts or _is_loopback(host) or host in map(host_in, self.hosts)

    def _allows_origin(self, origin: str, host: str | None) -> bool:
        # The server's own pages, such as /docs, pass. Only an IP address proves that, since a name can be repointed.
        is_own_page = origin.partition("://")[2] == host and _ip_address(host_in(origin)) is not None
        listed = {each.lower().rstrip("/") for each in self.origins}
        return is_own_page or _is_loopback(host_in(origin)) or _ANY in listed or origin.lower() in listed


@dataclass
class CallerGuard:
    """ASGI middleware that applies `AccessPolicy.check_caller` to every request, whatever its path."""

    app: ASGIApp
    access: AccessPolicy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        try:
            if scope["type"] == "http":
                self.access.check_caller(scope["method"], scope["path"], Headers(scope=scope))
        except RefusalError as error:
            answer = error_response(error, error_format_for(scope))
        await answer(scope, receive, send)


def _invalid_key() -> RefusalError:
    return RefusalError(401, "Invalid API key", "invalid_api_key")


def _key_in(headers: Headers, keys: Sequence[str]) -> str | None:
    """Return the one of `keys` that the request carries as a bearer token or as `x-api-key`, if any."""
    given = headers.getlist("x-api-key")
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        given.insert(0, token.strip())
    for each in given:
        for key in keys:
            if secrets.compare_digest(key.encode(errors="surrogateescape"), each.encode()):
                return key
    return None


def _calling_origin(method: str, headers: Headers) -> str | None:
    """Return the origin of the page that makes this request: "null" if the page hides it, and None if no page does.

    Browsers send no `Origin` for an image, a script, a frame or a `no-cors` GET, but they do send `Sec-Fetch-Site`.
    """
    if "origin" in headers:
        return headers["origin"]
    site = headers.get("sec-fetch-site")
    if site in (None, "none", "same-origin"):
        return None
    if site == "same-site" and _is_loopback(host_in(headers.get("host", ""))):
        return None
    # Following a link shows the answer to the user, and never to the page that had the link.
    if method == "GET" and (headers.get("sec-fetch-mode"), headers.get("sec-fetch-dest")) == ("navigate", "document"):
        return None
    # A page can leave out its `Referer`, but it cannot give that of another site.
    scheme, _, rest = headers.get("referer", "").partition("://")
    return f"{scheme}://{rest.partition('/')[0]}" if rest else "null"


def host_in(address: str) -> str:
    """Return the host name in an origin or a `Host` header, or "" if it has none."""
    try:
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    if address := _ip_address(host):
        return address.is_loopback
    return host == "localhost" or host.endswith(".localhost")


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
