"""`Model`: a loaded GGUF model and its cache. The engine and the wrapper both work on one."""

import atexit
import random
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import llama_cpp
from llama_cpp import Llama
from llama_cpp.llama_tokenizer import LlamaTokenizer

from llamakv.cache.manage.stats import stored_counters
from llamakv.cache.prefix.cache import PrefixCache
from llamakv.cache.prefix.identity import Identity, rules_under
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.remote.bucket import checked_remote
from llamakv.cache.remote.link import Link
from llamakv.cache.store.store import Store
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.files import StrPath, default_cache_dir
from llamakv.llamacpp.adapters import Adapter, AdapterLibrary, as_watched
from llamakv.llamacpp.context import EngineContext, SlotRequest, StateSize, measure_state
from llamakv.llamacpp.embedding import Embedder
from llamakv.llamacpp.exact import ExactPadding, device_of, proven_padding
from llamakv.llamacpp.fit import spare_memory
from llamakv.llamacpp.flash_sharing import can_share
from llamakv.llamacpp.handle import CLOSED, LlamaHandle, current_seed, on_close
from llamakv.llamacpp.identity import IdentityFactory, context_settings, with_rope_of
from llamakv.llamacpp.media import Projector, has_stock_media_handler
from llamakv.llamacpp.metadata import restore_yarn
from llamakv.llamacpp.prefill_speed import measure_prefill
from llamakv.llamacpp.prompts import Prompt
from llamakv.llamacpp.revision import llama_cpp_revision, trusted_family
from llamakv.llamacpp.sampling import SEEDS, fixed_seed, sampling_in
from llamakv.llamacpp.vocabulary import Vocabulary, WholeTokenizer
from llamakv.llamacpp.watch import WatchedAdapter
from llamakv.process import restart_after_fork
from llamakv.settings import CacheSettings, Modelfile
from llamakv.speculative import Drafter, DraftHistories

# llama.cpp rounds a context's size up to a multiple of this.
_CONTEXT_PADDING = 256
# Fewer prefilled tokens than this say little about the speed of prefill.
_TELLING_TOKENS = 256
# These settings can change without opening the store again.
_NOT_OF_THE_STORE = ("namespace", "results", "drafts", "exact", "source", "remote", "remote_write")

_loaded_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


class Closable(Protocol):
    """Anything that the model can stop by calling `close`."""

    def close(self) -> None: ...


class LoadInfo(NamedTuple):
    """What `load_model` knows about a model that its `Llama` does not say.

    The loader gives the `Llama` the smallest context there is, so that only the engine's context holds KV. The sizes
    here are the real ones.
    """

    context_tokens: int
    batch_tokens: int
    micro_batch_tokens: int
    full_window: bool
    alias: str | None
    """What responses call the model, if not by its name or its path."""


class Model:
    """The weights, the vocabulary and the prefix cache of one GGUF model.

    There are two ways to get one. `load_model` makes a `Model` that owns its `Llama`. `wrap` makes one for a `Llama`
    that the user owns, which lives as long as that does. Engines make contexts of their own with `new_context`, and
    share everything else.
    """

    def __init__(
        self,
        llm: Llama,
        settings: CacheSettings,
        loaded: LoadInfo | None = None,
        *,
        modelfile: Modelfile | None = None,
        name: str | None = None,
    ) -> None:
        """Give a `Llama` a cache. `name` is what to call a model whose file is named by a hash, as Ollama's are."""
        self.handle = LlamaHandle(llm)
        self.settings = settings
        self.vocabulary = Vocabulary(llm)
        if type(llm.tokenizer_) is LlamaTokenizer:
            llm.tokenizer_ = WholeTokenizer(llm)
        self.trained_context = int(llama_cpp.llama_model_n_ctx_train(llm.model))
        self.context_params = _context_params(llm, loaded)
        """llama.cpp's parameters for new contexts."""
        self._context_tokens = llm.n_ctx()
        if loaded:
            self._context_tokens = loaded.context_tokens + -loaded.context_tokens % _CONTEXT_PADDING

        # A strong reference back would be a cycle, which keeps a dropped model in memory until the next collection.
        myself = weakref.proxy(self)
        self.cache = PrefixCache(open_store(settings), self.vocabulary, lambda identity: myself.can_share(identity))
        self.cache.remote = self._open_remote(settings)
        self._can_share: bool | None = None
        self.family = trusted_family(llm, self.store)
        """The kind of memory that it has. This is None for a model with no reusable prefixes, such as an encoder."""
        self.identities = IdentityFactory(llm, self.family, self.store, self._context_tokens)
        if name:
            self.identities.name = name
        self._alias = (loaded.alias if loaded else None) or name

        self.modelfile = modelfile or Modelfile()
        self.usual_sampling: dict[str, Any] = {**sampling_in(llm.metadata), **self.modelfile.sampling}
        """The fields that a request gets unless it gives its own."""
        if "stop" in self.modelfile.sampling:
            self.vocabulary.stop_at_control_tokens(self.modelfile.sampling["stop"])
        self.reseed(current_seed(llm))

        self.adapter_library = AdapterLibrary(llm.model)
        self._adapters = self.identities.initial_adapters
        self._followed_adapters: frozenset[WatchedAdapter] | None = None
        self._draft_histories = DraftHistories()
        self._projector: Projector | None = None
        self._lock = threading.RLock()
        self._private_blocks: list[object] = []
        self._times_private = 0

        self._is_closing = False
        self.is_closed = False
        self._users: Counter[int] = Counter()
        self._engines: weakref.WeakSet[Closable] = weakref.WeakSet()
        self._contexts: weakref.WeakSet[EngineContext | Embedder] = weakref.WeakSet()
        self.exact_padding: ExactPadding | None = None
        self._set_exact(settings.exact)
        restart_after_fork(self)
        if loaded:
            self._take_ownership(llm)

    @property
    def llm(self) -> Llama:
        return self.handle.llm

    @property
    def store(self) -> Store:
        return self.cache.store

    @property
    def name(self) -> str:
        """The name that responses give, whichever model their request asked for."""
        return self._alias or self.llm.model_path

    @property
    def is_exact(self) -> bool:
        """Whether exact mode is on, in which logits are the same to the bit however a prompt is served."""
        return self.exact_padding is not None

    @property
    def is_offloaded(self) -> bool:
        """Whether a GPU does some of the work. By default it computes large batches even if it holds no layer."""
        wants_gpu = self.llm.model_params.n_gpu_layers or self.context_params.op_offload
        return bool(wants_gpu and llama_cpp.llama_supports_gpu_offload())

    def identity(
        self, wait: bool = True, *, adapters: list[Adapter] | None = None, namespace: str | None = None
    ) -> Identity | None:
        """Return the identity under which an engine stores KV. The adapters and the namespace default to the model's.

        The result is None if the model runs uncached. Without `wait`, it is also None while the weights are hashed.
        """
        if not (wait or self.identities.hash_is_worth_waiting_for):
            return None
        if adapters is None:
            adapters = self.adapters
        if namespace is None:
            namespace = self.settings.namespace
        return with_rope_of(self.context_params, self.identities.under(adapters, namespace))

    def can_share(self, identity: Identity) -> bool:
        """Return whether KV from the other setting of flash attention serves this model. The first call tests that."""
        if self._can_share is None and self.family:
            with self.in_use():
                self._can_share = can_share(self.llm, self.family, identity, self.store, remembers=not self.is_private)
        return bool(self._can_share)

    def reconfigure(self, settings: CacheSettings) -> None:
        """Change the cache's settings. The RAM tier is kept, unless a setting of the store itself has changed."""
        self._set_exact(settings.exact)
        if (settings.remote, settings.remote_write) != (self.settings.remote, self.settings.remote_write):
            self.flush()
            self.cache.remote = self._open_remote(settings)
        unrelated = {name: getattr(self.settings, name) for name in _NOT_OF_THE_STORE}
        if replace(settings, **unrelated) != self.settings:
            self.store.flush()
            self.cache.store = open_store(settings)
        self.settings = settings

    def flush(self) -> None:
        """Wait until what has been stored is on disk, and on the remote if this model writes to one."""
        self.store.flush()
        if self.cache.remote:
            self.cache.remote.flush()

    def _open_remote(self, settings: CacheSettings) -> Link | None:
        url, myself = checked_remote(settings).remote, weakref.proxy(self)
        if not url:
            return None
        return Link(url, self.cache.prefill_speed, lambda: myself._seconds_per_token(), writes=settings.remote_write)

    def _seconds_per_token(self) -> float:
        """Return what prefill has taken for a token in earlier runs, or else measure that. After a fault this is 0."""
        identity = self.identity(wait=False)
        earlier = stored_counters(self.store).get(identity.key) if identity else None
        if earlier and earlier.prefill_tokens >= _TELLING_TOKENS:
            return earlier.prefill_seconds / earlier.prefill_tokens
        try:
            with self.in_use():
                return measure_prefill(self.llm, self.context_params)
        except (ValueError, RuntimeError, UnavailableError):
            return 0.0

    def _set_exact(self, is_exact: bool) -> None:
        if is_exact == self.is_exact:
            return
        if self.has_open_context:
            raise LlamaKVError("exact mode cannot change while an Engine or a batch is open on this Llama; close that")
        if is_exact:
            self.exact_padding = proven_padding(self.llm, self.family, self.identities.under([]), self.store)
            self.identities.mark_exact([*self.exact_padding, device_of(self.llm)])
        else:
            self.exact_padding = None
            self.identities.mark_exact(None)

    # Contexts

    @property
    def context_tokens(self) -> int:
        """The size of the contexts that engines get."""
        return self._context_tokens

    @property
    def has_open_context(self) -> bool:
        return not all(context.is_closed for context in self._contexts)

    def can_resize_context(self, tokens: int) -> bool:
        """Return whether a context of this size computes the same KV. On a LongRoPE model, that depends on the size."""
        llm, family = self.llm, self.family
        return context_settings(llm, family, tokens) == context_settings(llm, family, self._context_tokens)

    def resize_context(self, tokens: int) -> None:
        """Choose the size of later contexts. An open engine keeps its context, so close that first."""
        if not self.can_resize_context(tokens):
            raise LlamaKVError(f"this model computes differently in a context of {tokens:,} tokens; load it again")
        self._context_tokens = tokens

    def new_context(self, slots: SlotRequest) -> EngineContext:
        """Make a context for an engine. It is freed with the model at the latest."""
        projector = self.projector()
        context = EngineContext(
            self.llm,
            self.context_params,
            self.family or MemoryFamily("snapshot"),
            tokens=self._context_tokens,
            slots=slots,
            least_step_tokens=projector.whole_image_tokens if projector else 0,
            drafts=self.settings.drafts,
            exact_padding=self.exact_padding,
        )
        self._contexts.add(context)
        return context

    def new_embedder(self, pooling: str) -> Embedder:
        """Make a context for embeddings. It is freed with the model."""
        embedder = Embedder(self.llm, self.context_params, self.family, self._context_tokens, self.adapters, pooling)
        self._contexts.add(embedder)
        return embedder

    def spare_memory(self) -> int:
        """Return how many more bytes contexts may take, on the GPUs or else in RAM, beside those that are open."""
        return spare_memory(self.llm)

    def measure_state(self) -> StateSize:
        """Measure how many bytes a sequence's KV takes. This empties the `Llama`'s own context, and decodes in it."""
        return measure_state(self.llm, self.family) if self.family else StateSize(0, 0, 0)

    def check_engine_can_run(self) -> None:
        """Raise if an engine's context could not compute what the `Llama`'s own context does."""
        if self.identities.watch.control_vector or self.identities.has_unseen_changes:
            raise LlamaKVError(
                "this Llama has a control vector, or an adapter that was set before llamakv could see that, which an "
                "Engine or a batch would lack; call the Llama itself, or give adapters with llm.kv.set_adapters"
            )

    # What requests use

    @property
    def adapters(self) -> list[Adapter]:
        """The LoRA adapters of requests that name none. They follow any that the program sets through the C API."""
        watched = self.identities.watch.program_adapters
        if watched is not None and watched != self._followed_adapters:
            self._adapters = self._copies_of(watched)
            self._followed_adapters = watched
        return self._adapters

    def set_adapters(self, scales: Mapping[StrPath, float]) -> None:
        """Load these LoRA files, and make them the adapters of requests that name none."""
        self._adapters = self.adapter_library.load(scales, self.store)
        self._followed_adapters = None
        self.identities.watch.program_adapters = None

    def _copies_of(self, watched: frozenset[WatchedAdapter]) -> list[Adapter]:
        """Load a program's adapters again, since it may free its own while a request is still waiting."""
        try:
            found = [self.identities.adapter_of(each, []) for each in watched]
        except OSError as error:
            raise LlamaKVError(f"an Engine or a batch cannot use this Llama's adapters: {error}") from error
        if watched == as_watched(self.identities.initial_adapters):
            return self.identities.initial_adapters
        return self.adapter_library.load({adapter.path: adapter.scale for adapter in found}, self.store)

    def projector(self) -> Projector | None:
        """Return the encoder of images and audio, or None unless the chat handler is a stock multimodal one."""
        llm = self.llm
        if not self.family or not has_stock_media_handler(llm):
            return None
        with self._lock:
            if self._projector is None or not self._projector.serves(llm, self.store):
                self._projector = Projector(llm, self.store, self.context_params)
            return self._projector

    def check_media_allowed(self, prompt: Prompt) -> None:
        """Raise if the prompt has images or audio, and the model is in exact mode."""
        if self.is_exact and prompt.media:
            raise LlamaKVError("exact mode cannot be had with images or audio; leave out one or the other")

    def new_drafter(
        self, stats: CallStats, identity: Identity | None, *, is_private: bool, is_repeatable: bool
    ) -> Drafter:
        """Make what guesses one reply's tokens for speculative decoding, from the texts stored under `identity`."""
        history = self._draft_histories.of(self.store, identity) if identity else None
        return Drafter(stats, history, self.vocabulary.size, is_private=is_private, is_repeatable=is_repeatable)

    def next_seed(self) -> int:
        """Return a seed for a request that gives none."""
        return self._seeds.randrange(SEEDS)

    def reseed(self, seed: int) -> None:
        """Restart `next_seed`, so that a `Llama` with a fixed seed repeats its run of unseeded requests."""
        self._seeds = random.Random(fixed_seed(seed))
        self._is_seeded = fixed_seed(seed) is not None

    def must_repeat(self, seed: object) -> bool:
        """Return whether a call with this seed needs care to give the same text again. Exact mode needs none."""
        return not self.is_exact and (fixed_seed(seed) is not None or self._is_seeded)

    # Privacy

    @contextmanager
    def private(self) -> Iterator[None]:
        """Make all calls and requests, on any thread, store nothing while this block is open."""
        block = object()
        self._private_blocks.append(block)
        self._times_private += 1
        try:
            yield
        finally:
            self._private_blocks.remove(block)

    @property
    def is_private(self) -> bool:
        return bool(self._private_blocks)

    def watch_privacy(self) -> Callable[[], bool]:
        """Return a function that says whether a `private()` block has been open at any time since now."""
        was_private, times = self.is_private, self._times_private
        return lambda: was_private or self._times_private != times

    # Lifetime

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep other threads from freeing the model during this block. Any number of threads may be inside."""
        thread = threading.get_ident()
        try:
            self._users[thread] += 1
            if self.is_closing:
                raise UnavailableError(CLOSED)
            yield
        finally:
            self._users[thread] -= 1
            if self._users[thread] <= 0:
                del self._users[thread]

    @property
    def is_closing(self) -> bool:
        """Whether the weights are about to be freed, or have been.

        If the collector takes the model together with something that uses it, it may free the weights first. It
        clears the weak reference to the `Llama` before it frees anything.
        """
        return self._is_closing or not self.handle.is_alive

    def check_open(self) -> None:
        if self.is_closed:
            raise UnavailableError(CLOSED)

    def add_engine(self, engine: Closable) -> None:
        """Register something that decodes on a thread of its own, and so must stop before the model is freed."""
        self._engines.add(engine)

    def stop_engines(self) -> None:
        for engine in list(self._engines):
            engine.close()

    def stop_users(self) -> None:
        """Stop the engines, and wait until no thread is inside `in_use`."""
        if threading.get_ident() in self._users:
            raise LlamaKVError("a request's own callback cannot close its model; close it afterwards")
        self.stop_engines()
        self._is_closing = True
        while self._users:
            time.sleep(0.005)

    def close(self) -> None:
        """Stop the engines, write the cache to disk, and free the weights. This is for what `load_model` returns."""
        self.stop_users()
        self._owned_llama.close()

    def release(self) -> None:
        """Free all that depends on the weights, and write the cache to disk. This runs when the `Llama` closes."""
        self.is_closed = True
        for context in list(self._contexts):
            context.close()
        self._projector = None
        self.adapter_library.close()
        self.flush()
        self.store.remove_from_ram(list(self.store.ram.entries))

    def _take_ownership(self, llm: Llama) -> None:
        self._owned_llama = llm
        _loaded_models.add(self)
        # A strong reference back would be a cycle, which keeps a dropped model in memory until the next collection.
        reference, store = weakref.ref(self), self.store

        def release() -> None:
            if model := reference():
                model.release()
            else:
                store.flush()

        on_close(llm, release)

    def restart_in_child(self) -> None:
        """Forget what the parent's other threads held, after a fork."""
        self._users = Counter(thread for thread in self._users.elements() if thread == threading.get_ident())
        if not self._is_seeded:
            self._seeds = random.Random()
        self._lock = threading.RLock()
        self._projector = None
        self.adapter_library.restart_in_child()
        self._draft_histories = DraftHistories()


def open_store(settings: CacheSettings) -> Store:
    return Store(
        settings.cache_dir or default_cache_dir(),
        ram_bytes=settings.ram_bytes,
        disk_bytes=settings.disk_bytes,
        read_only=settings.read_only,
        rules=rules_under(llama_cpp_revision),
    )


def _context_params(llm: Llama, loaded: LoadInfo | None) -> llama_cpp.llama_context_params:
    params = llama_cpp.llama_context_params.from_buffer_copy(llm.context_params)
    if loaded is None:
        restore_yarn(llm, params)  # The loader has done this for its own `Llama`.
        return params
    params.n_ctx = loaded.context_tokens
    params.swa_full = loaded.full_window
    params.n_batch = min(loaded.batch_tokens, params.n_ctx)
    params.n_ubatch = min(loaded.micro_batch_tokens, params.n_batch)
    return params


@atexit.register
def _flush_at_exit() -> None:
    for model in list(_loaded_models):
        model.stop_engines()
        model.flush()
