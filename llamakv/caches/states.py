"""Caches of whole `LlamaState`s for `Llama.set_cache`, in place of llama-cpp-python's classes of the same names."""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from llama_cpp import Llama, LlamaState, llama_cache

from llamakv.caches import values
from llamakv.caches.shelf import MISSING, OwnShelf
from llamakv.caches.sorted_keys import SortedKeys
from llamakv.caches.state_binding import Bound, Unbound
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.prefix import kinds
from llamakv.prefix.tokens import TOKEN_TYPE, as_tokens
from llamakv.store.record import Record, make_key
from llamakv.units import parse_size

_SCOPE_BYTES = 16
_COUNT_BYTES = 8
Adapters = Mapping[StrPath, float] | Iterable[tuple[StrPath, float]] | None


@dataclass(frozen=True, init=False)
class LlamaCacheKey:
    """Tokens, and the adapters with their scales that they were decoded under. The adapters' order does not count."""

    active_lora_adapters: tuple[tuple[str, float], ...]
    tokens: tuple[int, ...]

    def __init__(self, active_lora_adapters: Adapters, tokens: Iterable[int]) -> None:
        pairs = active_lora_adapters.items() if isinstance(active_lora_adapters, Mapping) else active_lora_adapters
        try:
            adapters = sorted((os.fspath(path), float(scale)) for path, scale in pairs or ())
        except (TypeError, ValueError) as error:
            raise LlamaKVError(
                "active_lora_adapters must be pairs of adapter and scale, or a mapping of them"
            ) from error
        object.__setattr__(self, "active_lora_adapters", tuple(adapters))
        object.__setattr__(self, "tokens", tuple(map(int, tokens)))


Key = Sequence[int] | LlamaCacheKey
BaseLlamaCache = llama_cache.BaseLlamaCache


class _StateCache(llama_cache.BaseLlamaCache):
    def __init__(self, cache_dir: StrPath | None, capacity_bytes: int | str, model: Llama | None) -> None:
        self._shelf = OwnShelf(kinds.STATE, parse_size(capacity_bytes), cache_dir)
        self._binding = Unbound() if model is None else Bound(model, self._shelf.store)
        self._index = SortedKeys(self._shelf.store, kinds.STATE, lambda note: note[:-_COUNT_BYTES])
        self._lock = threading.RLock()

    @property
    def capacity_bytes(self) -> int:
        return self._shelf.capacity_bytes

    @capacity_bytes.setter
    def capacity_bytes(self, capacity_bytes: int | str) -> None:
        self._shelf.resize(parse_size(capacity_bytes))

    @property
    def cache_size(self) -> int:
        return self._shelf.totals()[0]

    def __getitem__(self, key: Key) -> LlamaState:
        with self._lock:
            for stored_key in self._matches(key):
                if (fields := self._shelf.get(stored_key)) is not MISSING:
                    return self._binding.to_state(fields)
        raise KeyError("Key not found")

    def __contains__(self, key: Key) -> bool:
        with self._lock:
            return any(self._matches(key))

    def __setitem__(self, key: Key, value: LlamaState) -> None:
        if (name := self._name(key)) is None:
            return
        identity = self._binding.identity()
        note = name + int(value.n_tokens).to_bytes(_COUNT_BYTES, "little")
        record = Record(make_key(kinds.STATE, name), owner=identity.key if identity else "", note=note)
        with self._lock:
            if identity and self._shelf.store.writes_disk:
                self._shelf.store.touch(identity.register(self._shelf.store))
            self._shelf.put(record, self._binding.to_fields(value))
            self._index.add(record.key, name)
            self._index.refresh()

    def _name(self, key: Key) -> bytes | None:
        """A hash of the model and the adapters, then the tokens: names with a common prefix have both in common."""
        if (scope := self._binding.scope()) is None:
            return None
        if isinstance(key, str):
            raise LlamaKVError("a key is a sequence of token ids or a LlamaCacheKey; tokenize the text first")
        adapters, tokens = (key.active_lora_adapters, key.tokens) if isinstance(key, LlamaCacheKey) else ((), key)
        scope_hash = hashlib.blake2b(values.encode([scope, adapters]), digest_size=_SCOPE_BYTES).digest()
        return scope_hash + as_tokens(tokens).tobytes()

    def _matches(self, key: Key) -> Iterator[str]:
        if (name := self._name(key)) is None:
            return
        gone = []
        try:
            for stored_key in self._index.closest(name, _SCOPE_BYTES + TOKEN_TYPE.itemsize):
                found = self._shelf.store.first(stored_key)
                if found is None:
                    gone.append(stored_key)
                    continue
                tokens = int.from_bytes(found.record.note[-_COUNT_BYTES:], "little")
                if self._binding.serves(tokens):
                    yield stored_key
        finally:
            for stored_key in gone:
                self._index.discard(stored_key)


class LlamaRAMCache(_StateCache):
    """Whole states in RAM. Give `model` to keep models apart, and to leave seeds and unused scores out."""

    def __init__(self, capacity_bytes: int | str = 2 << 30, *, model: Llama | None = None) -> None:
        super().__init__(None, capacity_bytes, model)


class LlamaDiskCache(_StateCache):
    """Whole states on disk. Give `model` to keep models apart, and to leave seeds and unused scores out."""

    def __init__(
        self,
        cache_dir: StrPath = ".cache/llama_cache",
        capacity_bytes: int | str = 2 << 30,
        *,
        model: Llama | None = None,
    ) -> None:
        super().__init__(cache_dir, capacity_bytes, model)


LlamaCache = LlamaRAMCache
