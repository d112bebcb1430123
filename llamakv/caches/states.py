"""Caches of whole `LlamaState`s, which take the place of llama-cpp-python's own."""

import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llama_cpp import Llama, LlamaState, llama_cache

from llamakv.caches import values
from llamakv.caches.sorted_keys import SortedKeys
from llamakv.caches.value_store import MISSING, BoundedValueStore
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.llama.family import family_of, rewinds_into_window
from llamakv.llama.handle import current_seed, keeps_all_logits
from llamakv.llama.identity import ModelIdentity
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.prefix.tokens import TOKEN_TYPE, as_tokens
from llamakv.store.record import Record, make_key
from llamakv.store.store import Store
from llamakv.units import parse_size

Fields = dict[str, Any]

_SCOPE_BYTES = 16
_COUNT_BYTES = 8
Adapters = Mapping[StrPath, float] | Iterable[tuple[StrPath, float]] | None


class Unbound:
    """No model: states come back as they went in."""

    def identity(self) -> Identity | None:
        return None

    def scope(self) -> object | None:
        """What keeps these states apart from others. None: nothing may be stored or served."""
        return "unbound"

    def serves(self, tokens: int) -> bool:
        return True

    def to_fields(self, state: LlamaState) -> Fields:
        names = ("input_ids", "scores", "n_tokens", "llama_state", "llama_state_size", "seed")
        return {name: getattr(state, name) for name in names}

    def to_state(self, fields: Fields) -> LlamaState:
        return LlamaState(**fields)


class Bound(Unbound):
    def __init__(self, llm: Llama, store: Store) -> None:
        if not isinstance(llm, Llama):
            raise LlamaKVError(f"model is a {type(llm).__name__}; give the Llama that this cache is set on")
        # The Llama refers to its cache, and a cycle would keep a dropped model in memory.
        self._llm: Callable[[], Llama | None] = weakref.ref(llm)
        self._model = ModelIdentity(llm, family_of(llm), store, llm.n_ctx())
        self._context_tokens = llm.n_ctx()
        self._keeps_scores = keeps_all_logits(llm) and len(llm.scores) >= llm.n_ctx()
        self._shape = [self._keeps_scores, llm.context_params.n_seq_max]
        # After `load_state`, decoding recycles cells outside the window even with `swa_full`.
        self._is_unsafe = rewinds_into_window(llm)
        if self._is_unsafe:
            store.faults.warn(
                "window", "states give wrong answers on a sliding-window model, so none are kept; use wrap()"
            )

    def identity(self) -> Identity | None:
        # A wrapped Llama can change its adapters and has a namespace, and its own cache knows both.
        if runner := getattr(self._llm(), "_llamakv", None):
            identity: Identity | None = runner.model.identity()
            return identity
        return self._model.under(self._model.initial_adapters)

    def scope(self) -> object | None:
        identity = self.identity()
        return [identity.key, self._shape] if identity and not self._is_unsafe else None

    def serves(self, tokens: int) -> bool:
        return tokens <= self._context_tokens

    def to_fields(self, state: LlamaState) -> Fields:
        scores = state.scores if self._keeps_scores else np.zeros((1, 1), np.single)
        return super().to_fields(state) | {"input_ids": state.input_ids[: state.n_tokens], "scores": scores}

    def to_state(self, fields: Fields) -> LlamaState:
        # `Llama` adopts this array whole and matches prompts against all of it, so the padding matches no token.
        input_ids = np.full(self._context_tokens, -1, np.intc)
        input_ids[: fields["n_tokens"]] = fields["input_ids"]
        llm = self._llm()
        return super().to_state(fields | {"input_ids": input_ids, "seed": current_seed(llm) if llm else fields["seed"]})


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
        self._binding = Unbound() if model is None else Bound(model, self._values.store)
        self._index = SortedKeys(self._values.store, kinds.STATE, lambda note: note[:-_COUNT_BYTES])
        self._lock = threading.RLock()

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
        with self._lock:
            for stored_key in self._matches(key):
                if (fields := self._values.get(stored_key)) is not MISSING:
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
            if identity and self._values.store.writes_disk:
                self._values.store.touch(identity.register(self._values.store))
            self._values.put(record, self._binding.to_fields(value))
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
                found = self._values.store.first(stored_key)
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
