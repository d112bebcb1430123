"""Namespaces, which keep clients apart: the namespace of an API key, and memoization for each namespace.

A shared memo answers sooner when someone else has sent the same schema, labels or template variables, and so confirms a
guess at them by timing. So whatever is keyed by a part of a request uses `memoized` in place of `functools.lru_cache`,
and `compiled` in place of `regex.compile`.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import regex

from llamakv.cache.store.entry import make_key
from llamakv.errors import LlamaKVError

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Only the owner of the process makes these: one for each API key, or for each `namespace` that a program uses.
_MOST_OWNERS = 1024


def salted(namespace: str, salt: str | None) -> str:
    """Return the narrower namespace that a request's salt selects.

    A namespace is written into the cache directory, so it holds only a hash of the salt.
    """
    return f"{namespace} salt {make_key('', salt.encode(errors='surrogatepass'))[1:]}" if salt else namespace


def unsalted(namespace: str) -> str:
    """Return the namespace that `salted` narrowed, or `namespace` itself if it has no salt."""
    return re.sub(r" salt [0-9a-f]{32}\Z", "", namespace)


class _Client(NamedTuple):
    """The namespace whose memos are in use."""

    owner: str
    """The namespace without its salt."""
    digest: str
    """A hash of the whole namespace."""


def _client_in(namespace: str) -> _Client:
    return _Client(unsalted(namespace), hashlib.sha256(namespace.encode(errors="surrogatepass")).hexdigest())


_NO_NAMESPACE = _client_in("")
_client: ContextVar[_Client] = ContextVar("client", default=_NO_NAMESPACE)


@contextmanager
def memos_of(namespace: str) -> Iterator[None]:
    """Use this namespace's memos within the block, on this thread or task."""
    token = _client.set(_client_in(namespace))
    try:
        yield
    finally:
        _client.reset(token)


def use_memos_of(namespace: str) -> None:
    """Use this namespace's memos for the rest of this asyncio task, and in the tasks and threads that it awaits."""
    _client.set(_client_in(namespace))


def namespace_digest() -> str:
    """Return a hash of the current namespace, for the keys of a cache that cannot be `memoized`."""
    return _client.get().digest


def memoized(size: int) -> Callable[[_Function], _Function]:
    """Return a decorator that remembers a function's latest `size` results for each API key.

    No namespace gets another's result, and no key evicts another's. The salts of one key share its `size`, so memory
    stays bounded however many salts a client makes.
    """

    def decorate(function: _Function) -> _Function:
        @functools.lru_cache(_MOST_OWNERS)
        def memo_of(owner: str) -> Callable[..., Any]:
            return functools.lru_cache(size)(lambda digest, /, *arguments, **named: function(*arguments, **named))

        @functools.wraps(function, updated=())
        def remembered(*arguments: Any, **named: Any) -> Any:
            owner, digest = _client.get()
            return memo_of(owner)(digest, *arguments, **named)

        return cast(_Function, remembered)

    return decorate


@memoized(1024)
def compiled(source: str, flags: int = regex.DOTALL) -> regex.Pattern[str]:
    """Compile a regular expression that holds a part of a request, and remember it for the current namespace."""
    # `regex` has a cache for the whole process, in which this comment keeps namespaces apart. That cache is not turned
    # off, since `regex` then keeps the text of every pattern for good.
    return regex.compile(f"(?#{namespace_digest()}){source}", flags)


def checked_keys(keys: Iterable[str]) -> list[str]:
    """Return the distinct API keys without white space around them, as a header carries them. Raise if one is empty."""
    stripped = [key.strip() for key in keys]
    if "" in stripped:
        raise LlamaKVError("the API key is empty; give a key, or leave it out")
    return list(dict.fromkeys(stripped))


def key_namespace(key: str) -> str:
    """Return the namespace of a key. It depends on that key alone, so no change of other keys hands it to anyone else.

    A namespace is written into the cache directory, so it holds only a hash of the key.
    """
    return "key " + hashlib.sha256(b"llamakv " + key.encode(errors="surrogateescape")).hexdigest()[:32]
