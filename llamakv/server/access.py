"""Who may use the server. All of this is decided from the headers, before a body is read."""

import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from llamakv.cache.namespaces import key_namespace
from llamakv.server.errors import RefusalError, encoder_for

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
    metrics_key: str | None = None

    def namespace_of(self, headers: Headers) -> str:
        """Return the namespace of the request's key. Raises unless it has a valid one, or needs none."""
        if not self.keys:
            return ""
        if (key := _key_in(headers, self.keys)) is None:
            raise _invalid_key()
        return key_namespace(key)

    def sees_all_metrics(self, headers: Headers) -> bool:
        """Return whether the caller may see everyone's metrics, which tell the lengths and hits of their prompts."""
        if self.metrics_key is None:
            self.namespace_of(headers)
            return len(self.keys) <= 1
        if _key_in(headers, [self.metrics_key]):
            return True
        if not _key_in(headers, self.keys):
            raise _invalid_key()
        return False

    def check_caller(self, method: str, path: str, headers: Headers) -> None:
        """A web page can reach a local server directly, or under a name that its owner has pointed at loopback."""
        # A browser asks before it sends a key, and that question carries none.
        is_asking = method == "OPTIONS" and "access-control-request-method" in headers and self.keys
        if is_asking or _key_in(headers, self.keys):
            return
        if path.endswith("/metrics") and self.metrics_key and _key_in(headers, [self.metrics_key]):
            return
        host = headers.get("host")
        if host is not None and not self._is_own_host(host_in(host)):
            raise RefusalError(403, f"the host {host!r:.100} is not this server's; serve with --allow-host NAME")
        origin = _calling_origin(method, headers)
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


def _invalid_key() -> RefusalError:
    return RefusalError(401, "Invalid API key", "invalid_api_key")


def _key_in(headers: Headers, keys: Sequence[str]) -> str | None:
    """Return the one of `keys` that the request carries, if any."""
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
    if site == "same-site" and is_loopback(host_in(headers.get("host", ""))):
        return None
    # Following a link shows the answer to the user, and never to the page that had the link.
    if method == "GET" and (headers.get("sec-fetch-mode"), headers.get("sec-fetch-dest")) == ("navigate", "document"):
        return None
    # A page can leave out its `Referer`, but it cannot give that of another site.
    scheme, _, rest = headers.get("referer", "").partition("://")
    return f"{scheme}://{rest.partition('/')[0]}" if rest else "null"


class CallerGuard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp = self._app
        try:
            if scope["type"] == "http":
                self._access.check_caller(scope["method"], scope["path"], Headers(scope=scope))
        except RefusalError as error:
            answer = encoder_for(scope).error_response(error)
        await answer(scope, receive, send)
