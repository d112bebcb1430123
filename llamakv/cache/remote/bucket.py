"""Reads and writes the encrypted objects of a remote, which is not trusted.

An object is a random nonce followed by its content under AES-256-GCM. Its name is the associated data, so one object
cannot stand in for another. Names are HMACs, so they cannot confirm a guess at a prompt.
"""

import functools
import hashlib
import hmac
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

from llamakv.cache.store.entry import Payload
from llamakv.errors import LlamaKVError
from llamakv.process import future_of
from llamakv.settings import CacheSettings

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_RequestParameters = ParamSpec("_RequestParameters")

URL_VARIABLE = "LLAMAKV_REMOTE"
SECRET_VARIABLE = "LLAMAKV_REMOTE_SECRET"
_METADATA_VARIABLE = "LLAMAKV_REMOTE_METADATA"
_LEAST_SECRET_CHARACTERS = 16
# The version of the format is the first part of every name, so another version's objects are simply not found.
_VERSION = "v1"
_NONCE_BYTES = 12
_MOST_OBJECT_BYTES = 2**31 - 1  # `cryptography` takes no more in one call.
_CHUNK_BYTES = 256 * 1024
_MOST_INDEXED_NAMES = 4096
_INDEX_ATTEMPTS = 5
_SILENCE_SECONDS = 15.0
_RETRY_SECONDS = 10.0
_LEAST_UPLOAD_BYTES_PER_SECOND = 125_000
# Any one of these sets of variables is a cloud's credentials. With none, its client would ask a metadata service.
_CREDENTIALS = {
    "s3": (("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")),
    "gs": (
        ("GOOGLE_APPLICATION_CREDENTIALS",),
        ("GOOGLE_SERVICE_ACCOUNT",),
        ("GOOGLE_SERVICE_ACCOUNT_PATH",),
        ("GOOGLE_SERVICE_ACCOUNT_KEY",),
    ),
    "az": (
        ("AZURE_STORAGE_ACCOUNT_KEY",),
        ("AZURE_STORAGE_ACCESS_KEY",),
        ("AZURE_STORAGE_SAS_KEY",),
        ("AZURE_STORAGE_SAS_TOKEN",),
        ("AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TENANT_ID"),
    ),
}
_READ_ONLY_SCHEMES = ("http", "https")


class RemoteError(LlamaKVError):
    """The remote cannot be reached, or has refused."""


class DamagedObjectError(RemoteError):
    """An object is not what a holder of the secret wrote under its name."""


class _Address(NamedTuple):
    """Where a remote is."""

    scheme: str
    """This is empty for a folder."""
    url: str
    label: str
    """The URL for messages, without any password in it."""


def chosen_url(url: str | None) -> str:
    """Return `url`, or if that is None, the one in the environment. An empty one means that there is no remote."""
    return os.environ.get(URL_VARIABLE, "") if url is None else url


def checked_remote(settings: CacheSettings) -> CacheSettings:
    """Return the settings with their remote filled in from the environment. Raise if it cannot be used as it is set."""
    url = chosen_url(settings.remote)
    if url:
        url = _checked_address(url, writes=settings.remote_write).url
    elif settings.remote_write:
        raise LlamaKVError(f"--remote-write (remote_write=) needs a remote; give --remote URL, or set ${URL_VARIABLE}")
    return replace(settings, remote=url)


def _checked_address(url: str, *, writes: bool) -> _Address:
    """Parse a remote's URL. Raise if that, the environment or a missing package keeps the remote from being used."""
    scheme, is_url, rest = url.partition("://")
    if is_url:
        scheme, label = scheme.lower(), re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
        url = f"{scheme}://{rest}"
    else:
        scheme, label = "", url
        url = os.path.abspath(os.path.expanduser(url))
    if scheme not in ("", *_CREDENTIALS, *_READ_ONLY_SCHEMES):
        raise LlamaKVError(f"the remote {label} is of no known kind; give a folder, s3://, gs://, az:// or https://")
    if writes and scheme in _READ_ONLY_SCHEMES:
        raise LlamaKVError(f"{label} can only be read; write to the folder or the bucket that it serves")
    if len(os.environ.get(SECRET_VARIABLE, "")) < _LEAST_SECRET_CHARACTERS:
        raise LlamaKVError(
            f"a remote needs ${SECRET_VARIABLE}, of at least {_LEAST_SECRET_CHARACTERS} characters; "
            "use your team's, or make one with `openssl rand -hex 32`"
        )
    choices = _CREDENTIALS.get(scheme, ())
    has_credentials = any(all(map(os.environ.get, names)) for names in choices)
    if choices and not has_credentials and os.environ.get(_METADATA_VARIABLE) != "1":
        raise LlamaKVError(
            f"there are no credentials for {label}; set {' and '.join(choices[0])}, "
            f"or {_METADATA_VARIABLE}=1 to ask this machine's metadata service"
        )
    try:
        import cryptography  # noqa: F401
        import obstore  # noqa: F401
    except ImportError as error:
        raise LlamaKVError(f"a remote needs {error.name}; run pip install 'llamakv[remote]'") from error
    return _Address(scheme, url, label)


def _interruptible(request: Callable[_RequestParameters, _Result]) -> Callable[_RequestParameters, _Result]:
    """Make a request off the main thread, where Ctrl-C would have to wait until obstore returns."""

    @functools.wraps(request)
    def run(*arguments: _RequestParameters.args, **keywords: _RequestParameters.kwargs) -> _Result:
        work = functools.partial(request, *arguments, **keywords)
        return in_background(work).result() if threading.current_thread() is threading.main_thread() else work()

    return run


class Bucket:
    """The objects at one URL, under the secret in the environment. Any thread may use it.

    Making one checks the settings, and sends nothing. Each method raises `RemoteError` if the remote fails.
    """

    def __init__(self, url: str, *, writes: bool = False) -> None:
        self._scheme, self.url, self.label = _checked_address(url, writes=writes)
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._writes = writes
        self._is_marked = False
        self._clients: dict[int, Any] = {}
        self._naming_key, encryption_key = _keys_from(os.environ[SECRET_VARIABLE])
        self._cipher = AESGCM(encryption_key)

    def digest(self, text: str) -> str:
        """Return a keyed hash of `text`, as a part of a name."""
        return hmac.digest(self._naming_key, text.encode(errors="surrogatepass"), "sha256")[:16].hex()

    def has(self, name: str) -> bool:
        return self.size_of(name) is not None

    @_interruptible
    def size_of(self, name: str) -> int | None:
        """Return an object's size, or None if there is no such object."""
        with self._asking(), suppress(FileNotFoundError):
            return int(self._client().head(_path(name))["size"])
        return None

    @_interruptible
    def tag_of(self, name: str) -> str | None:
        """Return an object's ETag, which changes when its content does, or None if there is no such object.

        The tag is empty where nothing can be told from it. A folder's follows from a file's size and time, which a
        crash or a failing disk leaves as they are.
        """
        with self._asking(), suppress(FileNotFoundError):
            tag = self._client().head(_path(name))["e_tag"]
            return str(tag) if tag and self._scheme else ""
        return None

    @_interruptible
    def get(self, name: str, report: Callable[[float], None] = lambda share: None) -> bytes | None:
        """Return an object's content once it is authenticated, or None if there is no such object.

        `report` hears what share of it has arrived, and may raise to stop.
        """
        from cryptography.exceptions import InvalidTag

        sealed = None
        with self._asking(), suppress(FileNotFoundError):
            result = self._client().get(_path(name))
            size, sealed = result.meta["size"], bytearray()
            for chunk in result.stream(_CHUNK_BYTES) if size <= _MOST_OBJECT_BYTES else ():
                sealed += chunk
                if len(sealed) > size:
                    break
                report(len(sealed) / size)
        if sealed is None:
            return None
        view = memoryview(sealed)
        try:
            return self._cipher.decrypt(bytes(view[:_NONCE_BYTES]), view[_NONCE_BYTES:], _path(name).encode())
        except (InvalidTag, ValueError, OverflowError):
            raise DamagedObjectError(
                f"{_path(name)} on the remote {self.label} is damaged or was changed; push its pin again, or delete it"
            ) from None

    @_interruptible
    def put(self, name: str, content: Payload) -> None:
        """Write an object, which others see either whole or not at all."""
        if len(content) > _MOST_OBJECT_BYTES - 64:
            raise RemoteError("one entry has over 2 GiB, which is more than a remote's object holds")
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + self._cipher.encrypt(nonce, content, _path(name).encode())
        with self._asking():
            # The parts of a multipart upload that is killed stay in a bucket, unseen and paid for.
            self._client(upload_bytes=2 ** len(sealed).bit_length()).put(_path(name), sealed, use_multipart=False)

    @_interruptible
    def delete(self, name: str) -> None:
        with self._asking(), suppress(FileNotFoundError):
            self._client().delete(_path(name))

    def mark_as_used(self) -> None:
        """Leave an empty object by which readers know that they have the right place and the right secret."""
        if not self._is_marked:
            self.put(self.digest("used"), b"")
            self._is_marked = True

    def why_unused(self) -> str | None:
        """Return a message if nothing was ever written here under this secret, or else None."""
        if self.has(self.digest("used")):
            return None
        return f"the remote {self.label} has nothing under this ${SECRET_VARIABLE}; check both, or push a pin"

    @_interruptible
    def list_folder(self, folder: str) -> list[str]:
        """Return the last parts of the names in a folder, newest first. A web server cannot do this."""
        with self._asking():
            found = [each for batch in self._client().list(_path(folder)) for each in batch]
        found.sort(key=lambda each: (each["last_modified"], each["path"]), reverse=True)
        return [each["path"].rpartition("/")[2] for each in found]

    def read_index(self, folder: str) -> list[str]:
        """Return what `write_index` last found in a folder. This is one request, which a web server can answer."""
        return list(json.loads(self.get(f"{folder}.index") or b"[]"))

    def write_index(self, folder: str) -> None:
        """Write a folder's listing into an object beside it.

        Another writer may have added a name meanwhile, and this write may have replaced theirs. So the folder is listed
        again afterwards. Whoever writes last thus sees every name, and no lock is needed.
        """
        written = None
        for _ in range(_INDEX_ATTEMPTS):
            names = self.list_folder(folder)[:_MOST_INDEXED_NAMES]
            if names == written:
                return
            if names:
                self.put(f"{folder}.index", json.dumps(names).encode())
            else:
                self.delete(f"{folder}.index")
            written = names

    def _client(self, upload_bytes: int = 0) -> Any:
        """Return obstore's client for an upload of up to this size, or by default, for any other request."""
        if upload_bytes not in self._clients:
            self._clients[upload_bytes] = self._new_client(upload_bytes)
        return self._clients[upload_bytes]

    def _new_client(self, upload_bytes: int) -> Any:
        from obstore import store

        if not self._scheme:
            if not (upload_bytes or os.path.isdir(self.url)):
                raise (FileNotFoundError if self._writes else NotADirectoryError)("there is no such folder")
            return store.LocalStore(Path(self.url), mkdir=bool(upload_bytes))
        # A download may take any time while it moves. An upload hears nothing until it ends, so its size counts.
        silence = timedelta(seconds=_SILENCE_SECONDS + upload_bytes / _LEAST_UPLOAD_BYTES_PER_SECOND)
        # The objects are encrypted, so plain HTTP gives nothing away.
        client: Any = {"allow_http": True, "connect_timeout": "5s", "timeout": "6h", "read_timeout": silence}
        # The time for retries counts from the first try, so a request that has stalled needs its silence added.
        retries: Any = {"max_retries": 2, "retry_timeout": silence + timedelta(seconds=_RETRY_SECONDS)}
        if self._scheme in _READ_ONLY_SCHEMES:
            return store.HTTPStore(self.url, client_options=client, retry_config=retries)
        return store.from_url(self.url, client_options=client, retry_config=retries)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Turn the faults of the remote and of its client into `RemoteError`."""
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            reason = re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", str(error).partition("\n")[0])
            raise RemoteError(f"cannot use the remote {self.label} ({reason:.300})") from error


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """Run `work` on a new thread that does not keep the process alive, since a dead link can hold it for long."""
    return future_of(work, on_thread="llamakv-remote", daemon=True)


def all_at_once(ask: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Return what `ask` gives for each of a few items, in the time of one round trip."""
    futures = [in_background(functools.partial(ask, item)) for item in items]
    return [future.result() for future in futures]


def _path(name: str) -> str:
    return f"{_VERSION}/{name}"


@functools.lru_cache(maxsize=1)
def _keys_from(secret: str) -> tuple[bytes, bytes]:
    """Return the keys for names and for contents. scrypt makes each guess at the secret costly."""
    keys = hashlib.scrypt(os.fsencode(secret), salt=b"llamakv remote", n=2**15, r=8, p=1, maxmem=2**26, dklen=64)
    return keys[:32], keys[32:]
