"""Hashes of model files: computed once, in the background when the files are large, and remembered in the store."""

import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from llamakv.cache import kinds
from llamakv.cache.store.entry import Entry, Record, make_key
from llamakv.cache.store.store import Store

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_BLOCK_BYTES = 2**20
_SAMPLE_BYTES = 4096
_BACKGROUND_FROM_BYTES = 256 * 2**20
# File times are coarse, so a file this young could change again without showing it.
_SETTLED_AFTER_SECONDS = 2.0
# Windows gives the time of creation in its place, so there a remembered hash could be that of other content.
_HAS_CHANGE_TIME = os.name != "nt"


class Fingerprint:
    """The hash of a model's files, which is part of its identity.

    A hash that the store remembers is used while the files' stamps are the same. Otherwise small files are hashed at
    once, and large ones on a thread, so that the first prefill need not wait.

    The constructor and `value` raise OSError if the files cannot be read, or change while they are hashed.
    """

    def __init__(self, path: Path, store: Store) -> None:
        self.path = path.absolute()
        self._shards = shard_paths(self.path)
        self._stamps = [_stamp(shard) for shard in self._shards]
        self._is_settled = _HAS_CHANGE_TIME and abs(time.time() - self.changed_at) > _SETTLED_AFTER_SECONDS
        self._memo_key = make_key(kinds.FILE, repr((str(self.path), self._stamps)).encode())
        self._sample_key = make_key(kinds.FILE, b"".join(map(_sample, self._shards)))
        memo = store.first(self._memo_key) if _HAS_CHANGE_TIME else None
        self._value = memo.record.note.decode(errors="replace") if memo else None
        self._seen_before = store.first(self._sample_key) is not None
        self._thread = threading.Thread(target=self._hash_quietly, name="llamakv-hasher", daemon=True)
        if self._value is None and sum(stamp[2] for stamp in self._stamps) >= _BACKGROUND_FROM_BYTES:
            self._thread.start()
        else:
            self.value()

    @property
    def changed_at(self) -> float:
        """The time when the files, or the links that name them, last changed."""
        stats = [stat(shard) for shard in self._shards for stat in (os.lstat, os.stat)]
        return max(each.st_ctime if _HAS_CHANGE_TIME else max(each.st_ctime, each.st_mtime) for each in stats)

    @property
    def is_worth_waiting_for(self) -> bool:
        """Whether a lookup should wait for the hash.

        It should not while hashing is under way and the store has never met these files, since it would miss.
        """
        return self._seen_before or not self._thread.is_alive()

    def value(self) -> str:
        """Return the hash, and wait for it if need be."""
        if self._thread.is_alive():
            self._thread.join()
        if self._value is None:
            self._value = self._hash()
        return self._value

    def entries(self) -> tuple[Entry, ...]:
        """Return the entries by which a store knows these files again. The hash is left out if they are too young."""
        sample = Entry(Record(self._sample_key), b"")
        memo = Entry(Record(self._memo_key, note=self.value().encode()), b"")
        return (sample, memo) if self._is_settled else (sample,)

    def was_overwritten(self) -> bool:
        """Return whether a file was written in place. A model that is mapped from it then has other weights."""
        for shard, before in zip(self._shards, self._stamps, strict=True):
            with suppress(OSError):
                now = _stamp(shard)
                # The same device and inode, but another size or modification time.
                if now[:2] == before[:2] and now[2:4] != before[2:4]:
                    return True
        return False

    def _hash(self) -> str:
        value = fingerprint_model(self.path)
        if [_stamp(shard) for shard in self._shards] != self._stamps:
            raise OSError(f"{self.path} changed while it was in use")
        return value

    def _hash_quietly(self) -> None:
        with suppress(OSError):  # `value` tries again, and raises on the caller's thread.
            self._value = self._hash()


def fingerprint_model(path: Path) -> str:
    """Return a hash of the content of a GGUF file and its shards."""
    return hash_files(*shard_paths(path))


def hash_files(*files: Path | int) -> str:
    """Return one hash of the whole content of these files. A file descriptor is read from its start, and stays open."""
    hasher = xxhash.xxh3_128()
    block = memoryview(bytearray(_BLOCK_BYTES))
    for each in files:
        with open(each, "rb", buffering=0, closefd=not isinstance(each, int)) as file:
            file.seek(0)
            while size := file.readinto(block):
                hasher.update(block[:size])
    return hasher.hexdigest()


def shard_paths(path: Path) -> list[Path]:
    """Return all the files of a split GGUF model if `path` is one of a complete set, or else `path` alone."""
    found = _SHARD_NAME.fullmatch(path.name)
    if found:
        shards = [path.with_name(f"{found[1]}-{n:05}-of-{found[2]}.gguf") for n in range(1, int(found[2]) + 1)]
        if shards and all(shard.exists() for shard in shards):
            return shards
    return [path]


def _stamp(path: Path) -> tuple[int, ...]:
    """Return a file's device, inode, size, modification time and change time."""
    stat = os.stat(path)
    # The change time is there because copying over a file can keep its size, inode and modification time.
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _sample(path: Path) -> bytes:
    """Return a file's size and last bytes, which tell quickly whether the store may have met it before."""
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _SAMPLE_BYTES))
        return b"%d " % size + file.read()
