"""`Remote`, the Python twin of `push`, `pull`, `ls --remote` and `unpin --remote`."""

from pathlib import Path

from llamakv.cache.manage.stats import current_pins
from llamakv.cache.remote import pins
from llamakv.cache.remote.bucket import URL_VARIABLE, Bucket, chosen_url
from llamakv.cache.remote.pins import Moved, RemotePin, Report
from llamakv.cache.store.pins import pin_named
from llamakv.directory import open_cache_directory, packers_for
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath, default_cache_dir


class Remote:
    """The pins on a remote. It needs `$LLAMAKV_REMOTE_SECRET`, and no model. Every fault raises `LlamaKVError`.

    Args:
        url: A folder, `s3://`, `gs://`, `az://` or, to read, `https://`. The default is `$LLAMAKV_REMOTE`.
        cache_dir: The cache directory that pins are pushed from and pulled into.
    """

    def __init__(self, url: StrPath | None = None, cache_dir: StrPath | None = None) -> None:
        self._url = chosen_url(None if url is None else str(url))
        self._root = default_cache_dir() if cache_dir is None else Path(cache_dir)
        if not self._url:
            raise LlamaKVError(f"there is no remote; give --remote URL, or set ${URL_VARIABLE}")

    def push(
        self,
        name: str,
        *,
        pack: bool = False,
        model: StrPath | None = None,
        progress: Report = lambda done, total: None,
    ) -> Moved:
        """Upload a pin, in place of any of its name. Only the blocks that the remote lacks are sent.

        `progress` hears how many tokens have been sent, and how many there are to send. `pack` and `model` are as for
        `CacheDirectory.export_pin`.
        """
        bucket, store = Bucket(self._url, writes=True), open_cache_directory(self._root)
        pin = pin_named(current_pins(store), name)
        return pins.push(store, bucket, pin, packers_for(store, pin, model) if pack else [], progress)

    def pull(self, name: str, *, progress: Report = lambda done, total: None) -> Moved:
        """Fetch a pin into the cache directory, in place of any of its name."""
        return pins.pull(open_cache_directory(self._root), Bucket(self._url), name, progress)

    def pins(self) -> list[RemotePin]:
        """Return the pins that the remote has under this secret."""
        return pins.list_pins(Bucket(self._url))

    def unpin(self, name: str) -> int:
        """Remove a pin from the remote, with the blocks that only it used, and return how many those were."""
        return pins.unpin(Bucket(self._url, writes=True), name)
