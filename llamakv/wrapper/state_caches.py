"""`LlamaRAMCache` and `LlamaDiskCache`: caches of whole `LlamaState`s, which replace llama-cpp-python's own.

A state is stored under a *name*: a hash of its scope (its model and adapters), followed by its tokens. `SortedNames`
finds the name that shares the longest prefix with another. A *binding* gives the scope: `LlamaBinding` ties states to
the `Llama` that made them, so that no other model is given one, and `MappingBinding` serves a program's own reads and
writes.
"""

import hashlib
import os
import threading
import time
import weakref
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from heapq import merge
from typing import Any, cast

import numpy as np
from llama_cpp import Llama, LlamaState, llama_cache

from llamakv.cache import kinds, values
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.tokens import TOKEN_TYPE, as_tokens, common_length
from llamakv.cache.store.entry import Record, make_key
from llamakv.cache.store.store import Store
from llamakv.cache.values import MISSING, BoundedValueStore
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.llamacpp.handle import current_seed, keeps_all_logits
from llamakv.llamacpp.identity import IdentityFactory
from llamakv.llamacpp.log import failed_steps
from llamakv.llamacpp.memory import family_of, rewinds_into_window
from llamakv.llamacpp.stock import llama_using
from llamakv.units import parse_size

# A loaded state that shares less than this with the next prompt is dropped, so that caching can go on.
WORTH_KEEPING_TOKENS = 32
_SCOPE_BYTES = 16
# A record's note is the state's name, and then its number of tokens in this many bytes.
_COUNT_BYTES = 8
# This starts the names of the states that a `Llama` put in a cache without `model=`. Direct lookups see them too.
_FROM_A_LLAMA = b"used"
# File times are coarse, so a folder changed this recently could change again without showing it.
_SETTLED_AFTER_NS = 20_000_000
Fields = dict[str, Any]
Adapters = Mapping[StrPath, float] | Iterable[tuple[StrPath, float]] | None
BaseLlamaCache = llama_cache.BaseLlamaCache
_announced_user: ContextVar[Llama | None] = ContextVar("llamakv state cache user", default=None)


@dataclass(frozen=True, init=False)
class LlamaCacheKey:
    """The key of a state that was computed under LoRA adapters.

    A lookup matches the longest prefix of the tokens, among the states that have just these adapters and scales.

    Args:
        active_lora_adapters: Each adapter's path with its scale, as a mapping or as pairs in any order. None means
            none.
        tokens: The token ids.
    """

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


class _StateCache(llama_cache.BaseLlamaCache):
    """What `LlamaRAMCache` and `LlamaDiskCache` share. Without a `cache_dir`, the states are kept in RAM."""

    def __init__(self, cache_dir: StrPath | None, capacity_bytes: int | str, model: Llama | None) -> None:
        self._values = BoundedValueStore(kinds.STATE, parse_size(capacity_bytes), cache_dir)
        self._index = SortedNames(self._values.store)
        self._lock = threading.RLock()
        self._bindings: weakref.WeakKeyDictionary[Llama, LlamaBinding] = weakref.WeakKeyDictionary()
        self._has_model = model is not None
        if not isinstance(model, Llama | None):
            raise LlamaKVError(f"model is a {type(model).__name__}; give the Llama that this cache is set on")
        self._direct_binding = MappingBinding() if model is None else self._binding_of(model)

    @property
    def capacity_bytes(self) -> int:
        """The most bytes that the states may take. A new value takes effect with the next state that is stored."""
        return self._values.capacity_bytes

    @capacity_bytes.setter
    def capacity_bytes(self, capacity_bytes: int | str) -> None:
        self._values.resize(parse_size(capacity_bytes))

    @property
    def cache_size(self) -> int:
        """The bytes that the states take now."""
        return self._values.totals()[0]

    def __getitem__(self, key: Key) -> LlamaState:
        """Return the state whose key shares the longest prefix with `key`. Raise `KeyError` if none shares a token."""
        with self._lock:
            user = self._user()
            if user:
                user.begin_call(key.tokens if isinstance(key, LlamaCacheKey) else key)
            binding = user or self._direct_binding
            for stored_key in self._matches(key, binding):
                if (fields := self._values.get(stored_key)) is not MISSING:
                    if user:
                        user.note_hit()
                    return binding.to_state(fields)
        raise KeyError("Key not found")

    def __contains__(self, key: Key) -> bool:
        """Return whether the key of any stored state shares a prefix with `key`."""
        with self._lock:
            return any(self._matches(key, self._user() or self._direct_binding))

    def __setitem__(self, key: Key, value: LlamaState) -> None:
        """Store a state, and evict the least recently used if need be. A state that is unsafe to reuse is skipped."""
        with self._lock:
            user = self._user()
            binding = user or self._direct_binding
            if (user and not user.is_sound()) or (name := self._name(key, binding)) is None:
                return
            identity = binding.identity()
            note = name + int(value.n_tokens).to_bytes(_COUNT_BYTES, "little")
            record = Record(make_key(kinds.STATE, name), owner=identity.key if identity else "", note=note)
            if identity and self._values.store.writes_disk:
                self._values.store.touch(identity.register(self._values.store))
            self._values.put(record, binding.to_fields(value))
            self._index.add(record.key, name)
            self._index.refresh()

    def _user(self) -> "LlamaBinding | None":
        """Return the binding of the `Llama` that makes this call, or None if a program uses the cache as a mapping."""
        llm = _announced_user.get() or llama_using(self)
        return self._binding_of(llm) if llm else None

    def _binding_of(self, llm: Llama) -> "LlamaBinding":
        if llm not in self._bindings:
            self._bindings[llm] = LlamaBinding(llm, self._values.store)
        return self._bindings[llm]

    def _name(self, key: Key, binding: "MappingBinding") -> bytes | None:
        """Return the name for `key`, or None if this binding stores nothing.

        The scope's hash comes first, so names that share more than that have the same model and adapters.
        """
        if (scope := binding.scope()) is None:
            return None
        if isinstance(key, str):
            raise LlamaKVError("a key is a sequence of token ids or a LlamaCacheKey; tokenize the text first")
        adapters, tokens = (key.active_lora_adapters, key.tokens) if isinstance(key, LlamaCacheKey) else ((), key)
        scope_hash = hashlib.blake2b(values.encode([scope, adapters]), digest_size=_SCOPE_BYTES).digest()
        if isinstance(binding, LlamaBinding) and not self._has_model:
            scope_hash = _FROM_A_LLAMA + scope_hash[len(_FROM_A_LLAMA) :]
        return scope_hash + as_tokens(tokens).tobytes()

    def _matches(self, key: Key, binding: "MappingBinding") -> Iterator[str]:
        """Yield the store's keys of the states that share a prefix with `key`, the longest prefix first."""
        if (name := self._name(key, binding)) is None:
            return
        self._index.refresh()
        names = [name]
        has_adapters = isinstance(key, LlamaCacheKey) and key.active_lora_adapters
        if not isinstance(binding, LlamaBinding) and not has_adapters:
            names += [scope + name[_SCOPE_BYTES:] for scope in self._index.beginnings(_FROM_A_LLAMA, _SCOPE_BYTES)]
        gone = []
        try:
            for stored_key in self._index.closest(names, _SCOPE_BYTES + TOKEN_TYPE.itemsize):
                found = self._values.store.first(stored_key)
                if found is None:
                    gone.append(stored_key)
                elif binding.serves(int.from_bytes(found.record.note[-_COUNT_BYTES:], "little")):
                    yield stored_key
        finally:
            for stored_key in gone:
                self._index.discard(stored_key)


class LlamaRAMCache(_StateCache):
    """A cache of whole `LlamaState`s in RAM, for `llm.set_cache`. It replaces `llama_cpp.LlamaRAMCache`.

    Prefer `wrap` unless you need `LlamaState` objects: a whole state for each call is slower and far larger.

    Any number of models can share one cache, and each `Llama` gets only its own model's states. Your own code can use
    the cache as a mapping from token ids, or a `LlamaCacheKey`, to states. A lookup returns the state whose key shares
    the longest prefix, or raises `KeyError`.

    Args:
        capacity_bytes: The most that the states may take, in bytes or as text such as "2GiB". The least recently used
            go first.
        model: The `Llama` that your own reads and writes count as. Without it, your lookups see every model's states,
            and no `Llama` is given a state that you wrote.
    """

    def __init__(self, capacity_bytes: int | str = 2 << 30, *, model: Llama | None = None) -> None:
        super().__init__(None, capacity_bytes, model)


class LlamaDiskCache(_StateCache):
    """A cache of whole `LlamaState`s on disk, for `llm.set_cache`. It replaces `llama_cpp.LlamaDiskCache`.

    Prefer `wrap` unless you need `LlamaState` objects: a whole state for each call is slower and far larger.

    Any number of models and processes can share one directory, and each `Llama` gets only its own model's states. Your
    own code can use the cache as a mapping from token ids, or a `LlamaCacheKey`, to states. A lookup returns the state
    whose key shares the longest prefix, or raises `KeyError`.

    Args:
        cache_dir: The directory. Any entries of the stock class in it are pickles, and are neither read nor removed.
        capacity_bytes: The most that the states may take, in bytes or as text such as "2GiB". The least recently used
            go first.
        model: The `Llama` that your own reads and writes count as. Without it, your lookups see every model's states,
            and no `Llama` is given a state that you wrote.
    """

    def __init__(
        self,
        cache_dir: StrPath = ".cache/llama_cache",
        capacity_bytes: int | str = 2 << 30,
        *,
        model: Llama | None = None,
    ) -> None:
        super().__init__(cache_dir, capacity_bytes, model)


LlamaCache = LlamaRAMCache


@contextmanager
def used_by(llm: Llama) -> Iterator[None]:
    """Tell any state cache that is used inside the block that it is used on behalf of `llm`."""
    token = _announced_user.set(llm)
    try:
        yield
    finally:
        _announced_user.reset(token)


class MappingBinding:
    """The binding of a cache that a program uses as a plain mapping. States come back as they went in."""

    def identity(self) -> Identity | None:
        return None

    def scope(self) -> object | None:
        """Return what keeps these states apart from others, or None if nothing may be stored or served."""
        return "unbound"

    def serves(self, tokens: int) -> bool:
        """Return whether a state with this many tokens can be handed out."""
        return True

    def to_fields(self, state: LlamaState) -> Fields:
        """Return the plain data that is stored for a state."""
        names = ("input_ids", "scores", "n_tokens", "llama_state", "llama_state_size", "seed")
        return {name: getattr(state, name) for name in names}

    def to_state(self, fields: Fields) -> LlamaState:
        return LlamaState(**fields)


class LlamaBinding(MappingBinding):
    """The binding of one `Llama`. Its states are kept under its identity, without the scores that it never reads.

    The context is *sound* while it holds only KV that this identity has computed. Only a sound context's state is
    stored.
    """

    def __init__(self, llm: Llama, store: Store) -> None:
        # The Llama refers to its cache, and a cycle would keep a dropped model in memory.
        self._llm: Callable[[], Llama | None] = weakref.ref(llm)
        self._identities = IdentityFactory(llm, family_of(llm), store, llm.n_ctx())
        self._context_tokens = llm.n_ctx()
        self._keeps_scores = keeps_all_logits(llm) and len(llm.scores) >= llm.n_ctx()
        self._shape = [self._keeps_scores, llm.context_params.n_seq_max]
        self._sound_at: tuple[int, int, int] | None = None
        """The result of `_outside_changes` when the context was last known to be sound."""
        if self._identities.watch.is_watched_from_start:
            self._sound_at = (0, 0, failed_steps())
        self._sound_if_loaded: tuple[int, int, int] | None = None
        """The result that `_outside_changes` will have if the `Llama` loads the state that it was last given."""
        # After `load_state`, decoding recycles cells outside the window even with `swa_full`.
        self._is_unsafe = rewinds_into_window(llm)
        if self._is_unsafe:
            store.faults.warn(
                "window", "a Llama cannot rewind the states of a sliding-window model, so none are kept; use wrap()"
            )

    def identity(self) -> Identity | None:
        # A wrapped `Llama` can change its adapters and has a namespace, and its runner knows both.
        if runner := getattr(self._llm(), "_llamakv", None):
            return cast(Identity | None, runner.scope.identity())
        return self._identities.of_own_context(self._identities.initial_adapters)

    def scope(self) -> object | None:
        identity = self.identity()
        return [identity.key, self._shape] if identity and not self._is_unsafe else None

    def serves(self, tokens: int) -> bool:
        return tokens <= self._context_tokens

    def begin_call(self, prompt: Sequence[int]) -> None:
        """Check the context at the start of a completion, which is when the `Llama` looks its prompt up.

        A context that is not sound is reset, unless the program means to go on from it.
        """
        llm = self._llm()
        if llm is None or self._is_unsafe:
            return
        self._identities.probe_once(llm)
        if llm.n_tokens and not self.is_sound():
            shared = Llama.longest_token_prefix(llm.input_ids[: llm.n_tokens].tolist(), prompt)
            was_loaded = self._identities.watch.counts.loaded_states != (self._sound_at[1] if self._sound_at else 0)
            # A vision handler decodes its whole prompt by itself, before the lookup.
            is_prepared = shared == len(prompt) == llm.n_tokens and llm.chat_handler is not None
            if not (is_prepared or (was_loaded and shared >= min(llm.n_tokens - 1, WORTH_KEEPING_TOKENS))):
                llm.reset()
        if not llm.n_tokens:
            self._sound_at = self._outside_changes()

    def note_hit(self) -> None:
        """Expect the `Llama` to load the state that it was just given, which leaves its context sound."""
        changes, loaded_states, failures = self._outside_changes()
        self._sound_if_loaded = (changes, loaded_states + 1, failures)

    def is_sound(self) -> bool:
        """Return whether the context's state may be stored.

        It may not if part of it was computed under other adapters, came from elsewhere, or is from a failed step.
        """
        now = self._outside_changes()
        if now == self._sound_if_loaded:
            self._sound_at = now
        self._sound_if_loaded = None
        return now == self._sound_at

    def to_fields(self, state: LlamaState) -> Fields:
        # `Llama` matches prompts against all of `input_ids`, so what lies beyond its tokens must match none.
        input_ids = state.input_ids.copy()
        input_ids[state.n_tokens :] = -1
        scores = state.scores if self._keeps_scores else np.zeros((1, 1), np.single)
        return super().to_fields(state) | {"input_ids": input_ids, "scores": scores}

    def to_state(self, fields: Fields) -> LlamaState:
        # `Llama` adopts this array whole, and the state may be from a context of another size.
        input_ids = np.full(self._context_tokens, -1, np.intc)
        input_ids[: fields["n_tokens"]] = fields["input_ids"][: fields["n_tokens"]]
        llm = self._llm()
        return super().to_state(fields | {"input_ids": input_ids, "seed": current_seed(llm) if llm else fields["seed"]})

    def _outside_changes(self) -> tuple[int, int, int]:
        """Return the counts of changes to the context, of states loaded into it, and of failed steps."""
        return self._identities.watch.counts.changes, self._identities.watch.counts.loaded_states, failed_steps()


class SortedNames:
    """The names of the stored states, sorted, so that a name's closest match is always next to its place."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ordered: list[tuple[bytes, str]] = []
        self._names: dict[str, bytes] = {}
        self._listed_at: int | None = None

    def add(self, key: str, name: bytes) -> None:
        if key not in self._names:
            self._names[key] = name
            insort(self._ordered, (name, key))

    def discard(self, key: str) -> None:
        if (name := self._names.pop(key, None)) is not None:
            del self._ordered[bisect_left(self._ordered, (name, key))]

    def beginnings(self, start: bytes, length: int) -> Iterator[bytes]:
        """Yield the distinct first `length` bytes of the names that begin with `start`."""
        index = bisect_left(self._ordered, (start, ""))
        while index < len(self._ordered) and self._ordered[index][0].startswith(start):
            beginning = self._ordered[index][0][:length]
            yield beginning
            index = bisect_right(self._ordered, beginning, key=lambda item: item[0][:length])

    def closest(self, names: list[bytes], min_common: int) -> Iterator[str]:
        """Yield the keys whose names share at least `min_common` bytes with one of `names`, those with most first."""
        walks = []
        for name in names:
            place = bisect_left(self._ordered, (name, ""))
            for indices in (range(place, len(self._ordered)), range(place - 1, -1, -1)):
                walks.append(self._walk(name, indices, min_common))
        return (key for _, key in merge(*walks, key=lambda match: -match[0]))

    def _walk(self, name: bytes, indices: range, min_common: int) -> Iterator[tuple[int, str]]:
        """Walk away from the place of `name`, and yield each key after the number of bytes that its name shares."""
        for index in indices:
            other, key = self._ordered[index]
            common = common_length(np.frombuffer(name, np.uint8), np.frombuffer(other, np.uint8))
            if common < min_common:
                return
            yield common, key

    def refresh(self) -> None:
        """Catch up with evictions and with other processes. Only the headers of new entries are read."""
        if not self._may_be_stale():
            return
        stored = self._store.stored_keys(kinds.STATE)
        for key in self._names.keys() - stored:
            self.discard(key)
        for key in stored - self._names.keys():
            if found := self._store.first(key):
                self.add(key, found.record.note[:-_COUNT_BYTES])

    def _may_be_stale(self) -> bool:
        """Return whether the store may have gained or lost enough entries since the last listing to need another."""
        if not self._store.reads_disk:
            return len(self._names) > 2 * len(self._store.ram.entries)
        try:
            changed_at = os.stat(self._store.layout.entries / kinds.STATE).st_mtime_ns
        except OSError:
            return bool(self._names)
        was_listed_at = self._listed_at
        # A time in whole seconds comes from a file system that keeps no finer ones.
        settled_after = _SETTLED_AFTER_NS if changed_at % 10**9 else 2 * 10**9
        self._listed_at = changed_at if abs(time.time_ns() - changed_at) > settled_after else None
        return changed_at != was_listed_at
