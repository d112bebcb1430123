"""Caches of whole `LlamaState`s, which take the place of llama-cpp-python's own."""

import hashlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import merge

from llama_cpp import Llama, LlamaState, llama_cache

from llamakv.caches import values
from llamakv.caches.bindings import Bound, Unbound, calling_llama
from llamakv.caches.sorted_keys import SortedKeys
from llamakv.caches.value_store import MISSING, BoundedValueStore
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.prefix import kinds
from llamakv.prefix.tokens import TOKEN_TYPE, as_tokens
from llamakv.store.record import Record, make_key
from llamakv.units import parse_size

_SCOPE_BYTES = 16
_COUNT_BYTES = 8
# This starts the names of the states that a `Llama` put in a cache without `model=`. Direct lookups see them too.
_FROM_A_LLAMA = b"used"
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
        self._values = BoundedValueStore(kinds.STATE, parse_size(capacity_bytes), cache_dir)
        self._index = SortedKeys(self._values.store, kinds.STATE, lambda note: note[:-_COUNT_BYTES])
        self._lock = threading.RLock()
        self._bindings: weakref.WeakKeyDictionary[Llama, Bound] = weakref.WeakKeyDictionary()
        self._has_model = model is not None
        if not isinstance(model, Llama | None):
            raise LlamaKVError(f"model is a {type(model).__name__}; give the Llama that this cache is set on")
        self._direct_binding = Unbound() if model is None else self._binding_of(model)

    @property
    def capacity_bytes(self) -> int:
        return self._values.capacity_bytes

    @capacity_bytes.setter
    def capacity_bytes(self, capacity_bytes: int | str) -> None:
        self._values.resize(parse_size(capacity_bytes))

    @property
    def cache_size(self) -> int:
        return self._values.totals()[0]

    def __getitem__(self, key: Key) -> LlamaState:
        llm = calling_llama(self)
        with self._lock:
            if llm:
                self._binding_of(llm).begin_call(llm, key.tokens if isinstance(key, LlamaCacheKey) else key)
            binding = self._binding_of(llm) if llm else self._direct_binding
            for stored_key in self._matches(key, binding):
                if (fields := self._values.get(stored_key)) is not MISSING:
                    if llm:
                        self._binding_of(llm).note_hit()
                    return binding.to_state(fields)
        raise KeyError("Key not found")

    def __contains__(self, key: Key) -> bool:
        llm = calling_llama(self)
        with self._lock:
            return any(self._matches(key, self._binding_of(llm) if llm else self._direct_binding))

    def __setitem__(self, key: Key, value: LlamaState) -> None:
        llm = calling_llama(self)
        with self._lock:
            if llm and not self._binding_of(llm).is_sound():
                return
            binding = self._binding_of(llm) if llm else self._direct_binding
            if (name := self._name(key, binding)) is None:
                return
            identity = binding.identity()
            note = name + int(value.n_tokens).to_bytes(_COUNT_BYTES, "little")
            record = Record(make_key(kinds.STATE, name), owner=identity.key if identity else "", note=note)
            if identity and self._values.store.writes_disk:
                self._values.store.touch(identity.register(self._values.store))
            self._values.put(record, binding.to_fields(value))
            self._index.add(record.key, name)
            self._index.refresh()

    def _binding_of(self, llm: Llama) -> Bound:
        if llm not in self._bindings:
            self._bindings[llm] = Bound(llm, self._values.store)
        return self._bindings[llm]

    def _name(self, key: Key, binding: Unbound) -> bytes | None:
        """A hash of the model and the adapters, then the tokens: names with a common prefix have both in common."""
        if (scope := binding.scope()) is None:
            return None
        if isinstance(key, str):
            raise LlamaKVError("a key is a sequence of token ids or a LlamaCacheKey; tokenize the text first")
        adapters, tokens = (key.active_lora_adapters, key.tokens) if isinstance(key, LlamaCacheKey) else ((), key)
        scope_hash = hashlib.blake2b(values.encode([scope, adapters]), digest_size=_SCOPE_BYTES).digest()
        if isinstance(binding, Bound) and not self._has_model:
            scope_hash = _FROM_A_LLAMA + scope_hash[len(_FROM_A_LLAMA) :]
        return scope_hash + as_tokens(tokens).tobytes()

    def _matches(self, key: Key, binding: Unbound) -> Iterator[str]:
        """Yields the keys of the stored states that share a prefix with `key`, the longest first."""
        if (name := self._name(key, binding)) is None:
            return
        self._index.refresh()
        names = [name]
        has_adapters = isinstance(key, LlamaCacheKey) and key.active_lora_adapters
        if not isinstance(binding, Bound) and not has_adapters:
            names += [scope + name[_SCOPE_BYTES:] for scope in self._index.beginnings(_FROM_A_LLAMA, _SCOPE_BYTES)]
        searches = (self._index.closest(each, _SCOPE_BYTES + TOKEN_TYPE.itemsize) for each in names)
        gone = []
        try:
            for _, stored_key in merge(*searches, key=lambda match: -match[0]):
                found = self._values.store.first(stored_key)
                if found is None:
                    gone.append(stored_key)
                    continue
                tokens = int.from_bytes(found.record.note[-_COUNT_BYTES:], "little")
                if binding.serves(tokens):
                    yield stored_key
        finally:
            for stored_key in gone:
                self._index.discard(stored_key)


class LlamaRAMCache(_StateCache):
    """Keeps whole states in RAM, apart for each model. `model` says whose states direct lookups and writes are."""

    def __init__(self, capacity_bytes: int | str = 2 << 30, *, model: Llama | None = None) -> None:
        super().__init__(None, capacity_bytes, model)


class LlamaDiskCache(_StateCache):
    """Keeps whole states on disk, apart for each model. `model` says whose states direct lookups and writes are."""

    def __init__(
        self,
        cache_dir: StrPath = ".cache/llama_cache",
        capacity_bytes: int | str = 2 << 30,
        *,
        model: Llama | None = None,
    ) -> None:
        super().__init__(cache_dir, capacity_bytes, model)


LlamaCache = LlamaRAMCache
