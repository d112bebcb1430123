"""A loaded model with its cache: all that the wrapper's calls and the engine's requests share."""

import random
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import llama_cpp
from llama_cpp import Llama

from llamakv.cache import kinds
from llamakv.cache.prefix.cache import PrefixCache
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.store.store import Store
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.files import StrPath, default_cache_dir
from llamakv.forking import restart_after_fork
from llamakv.llamacpp.adapters import Adapter, AdapterLibrary, as_watched
from llamakv.llamacpp.batch import Batch
from llamakv.llamacpp.exact import ExactBatch, ExactPadding, device_of, proven_padding
from llamakv.llamacpp.handle import CLOSED, LlamaHandle, current_seed
from llamakv.llamacpp.identity import ModelIdentity, with_rope_of
from llamakv.llamacpp.media import Projector, has_stock_media_handler
from llamakv.llamacpp.metadata import restore_yarn
from llamakv.llamacpp.prompts import Prompt
from llamakv.llamacpp.revision import trusted_family
from llamakv.llamacpp.sampling import SEEDS, fixed_seed, sampling_in
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.llamacpp.watch import WatchedAdapter
from llamakv.settings import CacheSettings, Modelfile, TemplateSettings
from llamakv.speculative import Drafter, DraftHistories

_CONTEXT_PADDING = 256
_NOT_OF_THE_STORE = ("namespace", "results", "drafts", "exact", "source")


class Closable(Protocol):
    def close(self) -> None: ...


class ContextSize(NamedTuple):
    """The context that engines get, where the `Llama` has only a token one so as not to hold the KV twice."""

    tokens: int
    batch_tokens: int = 512
    micro_batch_tokens: int = 512
    full_window: bool = False


class Model:
    def __init__(self, llm: Llama, settings: CacheSettings, size: ContextSize | None = None) -> None:
        self.handle = LlamaHandle(llm)
        self.vocabulary = Vocabulary(llm)
        self.context_params = params = llama_cpp.llama_context_params.from_buffer_copy(llm.context_params)
        if size:
            params.n_ctx = size.tokens or llama_cpp.llama_model_n_ctx_train(llm.model)
            params.swa_full = size.full_window or settings.exact
            params.n_batch = min(size.batch_tokens, params.n_ctx)
            params.n_ubatch = min(size.micro_batch_tokens, params.n_batch)
        else:  # The user made this `Llama`. A loader has already chosen for its own.
            restore_yarn(llm, params)
        self.context_tokens = int(params.n_ctx + -params.n_ctx % _CONTEXT_PADDING) if size else llm.n_ctx()
        self.settings = settings
        self.cache = PrefixCache(open_store(settings), self.vocabulary)
        self.family = trusted_family(llm, self.store)
        self.identities = ModelIdentity(llm, self.family, self.store, self.context_tokens)
        self._adapters = self.identities.initial_adapters
        self._adapters_follow: frozenset[WatchedAdapter] | None = None
        self.applied_adapters = self._adapters
        """Those of the `Llama`'s own context just now. A chat that names others swaps them while it runs."""
        self.applied_namespace: str | None = None
        """Likewise, in place of that of the settings."""
        self.adapter_library = AdapterLibrary(llm.model)
        self.usual_sampling: dict[str, Any] = sampling_in(llm.metadata)
        """The fields that a request gets unless it gives its own."""
        self.modelfile = Modelfile()
        self.template = TemplateSettings()
        """Those of the command line."""
        self.engine_template: TemplateSettings | None = None
        """Those of the latest `Engine`, which `warm` and `explain` follow."""
        self.alias: str | None = None
        """What responses call it, in place of its path."""
        self.private_blocks: list[object] = []
        self.times_private = 0
        self._histories = DraftHistories()
        self.engines: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.contexts: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.is_closing = self.is_closed = False
        self.reseed(current_seed(llm))
        self._users: Counter[int] = Counter()
        self._lock = threading.RLock()
        self._projector: Projector | None = None
        self.padding: ExactPadding | None = None
        """Only in exact mode."""
        self._set_exact(settings.exact)
        restart_after_fork(self)

    @property
    def llm(self) -> Llama:
        return self.handle.llm

    @property
    def store(self) -> Store:
        return self.cache.store

    @property
    def name(self) -> str:
        """The name that responses give, whichever model their request asked for."""
        return self.alias or self.llm.model_path

    @property
    def adapters(self) -> list[Adapter]:
        """Those of requests that name none. They follow the ones that the program sets through the C API."""
        watched = self.identities.watch.program_adapters
        if watched is not None and watched != self._adapters_follow:
            try:
                found = [self.identities.adapter_of(each, []) for each in watched]
            except OSError as error:
                raise LlamaKVError(f"an Engine or a batch cannot use this Llama's adapters: {error}") from error
            # They are loaded again, since the program may free its own while a request is still waiting.
            scales: dict[StrPath, float] = {adapter.path: adapter.scale for adapter in found}
            is_initial = watched == as_watched(self.identities.initial_adapters)
            self._adapters = (
                self.identities.initial_adapters if is_initial else self.adapter_library.load(scales, self.store)
            )
            self._adapters_follow = watched
        return self._adapters

    @adapters.setter
    def adapters(self, adapters: list[Adapter]) -> None:
        self._adapters, self._adapters_follow, self.identities.watch.program_adapters = adapters, None, None

    def check_can_be_copied(self) -> None:
        """Raises if another context could not compute what the `Llama`'s own does."""
        if self.identities.watch.control_vector or self.identities.has_unseen_changes:
            raise LlamaKVError(
                "this Llama has a control vector, or an adapter that was set before llamakv could see that, which an "
                "Engine or a batch would lack; call the Llama itself, or give adapters with llm.kv.set_adapters"
            )

    @property
    def namespace(self) -> str:
        """That of the `Llama`'s own context just now."""
        return self.applied_namespace or self.settings.namespace

    @property
    def is_private(self) -> bool:
        return bool(self.private_blocks)

    @cached_property
    def is_offloaded(self) -> bool:
        """Whether any of its layers run on a GPU."""
        return bool(self.llm.model_params.n_gpu_layers and llama_cpp.llama_supports_gpu_offload())

    def rename(self, alias: str) -> None:
        """Before its first use, which writes its name into the cache."""
        self.alias = self.identities.name = alias

    def use_modelfile(self, modelfile: Modelfile) -> None:
        """Make a Modelfile's messages and sampling the model's defaults, above those of its GGUF."""
        self.modelfile = modelfile
        self.usual_sampling |= modelfile.sampling
        if "stop" in modelfile.sampling:
            self.vocabulary.stop_at_control_tokens(modelfile.sampling["stop"])

    def watch_privacy(self) -> Callable[[], bool]:
        """The function says whether a `private()` block has been open at any time since now."""
        was_private, times = self.is_private, self.times_private
        return lambda: was_private or self.times_private != times

    def check_open(self) -> None:
        if self.is_closed:
            raise UnavailableError(CLOSED)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the model from being freed by another thread. Any number of threads may be inside."""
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

    def identity(
        self, wait: bool = True, *, adapters: list[Adapter] | None = None, namespace: str | None = None
    ) -> Identity | None:
        """Returns that of an engine's context under `adapters`, or by default of the `Llama`'s own as it is now.

        It is None if the model runs uncached, and without `wait` also while new weights are being hashed.
        """
        if not (wait or self.identities.is_worth_waiting_for):
            return None
        if namespace is None:
            namespace = self.namespace
        if adapters is None:
            return self.identities.of_own_context(self.applied_adapters, namespace)
        return with_rope_of(self.context_params, self.identities.under(adapters, namespace))

    @cached_property
    def own_batch(self) -> Batch:
        """For the `Llama`'s own context."""
        context = self.llm.ctx
        return self.new_batch(context, min(llama_cpp.llama_n_ubatch(context), self.llm.n_batch))

    def new_batch(self, context: llama_cpp.llama_context_p, size: int) -> Batch:
        tokens = self.vocabulary.size
        return ExactBatch(context, size, tokens, self.padding) if self.padding else Batch(context, size, tokens)

    def check_takes(self, prompt: Prompt) -> None:
        if self.padding and prompt.media:
            raise LlamaKVError("exact mode cannot be had with images or audio; leave out one or the other")

    def new_drafter(
        self, stats: CallStats, identity: Identity | None, *, is_private: bool, is_repeatable: bool
    ) -> Drafter:
        history = self._histories.of(self.store, identity) if identity else None
        return Drafter(stats, history, self.vocabulary.size, is_private=is_private, is_repeatable=is_repeatable)

    def next_seed(self) -> int:
        return self._seeds.randrange(SEEDS)

    def reseed(self, seed: int) -> None:
        """A `Llama` that was given a seed repeats its run of unseeded requests. Any other does not."""
        self._seeds, self._is_unseeded = random.Random(fixed_seed(seed)), fixed_seed(seed) is None

    def must_repeat(self, seed: object) -> bool:
        """Returns whether a call with this seed needs care to give the same text again. Exact mode needs none."""
        return not self.padding and (fixed_seed(seed) is not None or not self._is_unseeded)

    def projector(self) -> Projector | None:
        """None unless the chat handler is a multimodal one that the cache can follow."""
        llm, params = self.llm, self.context_params
        if not self.family or not has_stock_media_handler(llm):
            return None
        with self._lock:
            if self._projector is None or not self._projector.serves(llm, self.store):
                self._projector = Projector(llm, self.store, params)
            return self._projector

    def reconfigure(self, settings: CacheSettings) -> None:
        """Settings that do not concern the store leave its RAM tier as it is."""
        self._set_exact(settings.exact)
        if replace(settings, **{name: getattr(self.settings, name) for name in _NOT_OF_THE_STORE}) != self.settings:
            self.store.flush()
            self.cache.store = open_store(settings)
        self.settings = settings

    def _set_exact(self, is_exact: bool) -> None:
        if is_exact == bool(self.padding):
            return
        if self.contexts:
            raise LlamaKVError("exact mode cannot change while an Engine or a batch is open on this Llama; close that")
        identity = self.identities.under([]) if is_exact else None
        self.padding = proven_padding(self.llm, self.family, identity, self.store) if is_exact else None
        self.identities.mark_exact(self.padding and [*self.padding, device_of(self.llm)])
        vars(self).pop("own_batch", None)

    def restart_in_child(self) -> None:
        self._users = Counter(thread for thread in self._users.elements() if thread == threading.get_ident())
        if self._is_unseeded:
            self._seeds = random.Random()
        self._lock, self._projector = threading.RLock(), None
        self.adapter_library.restart_in_child()
        self._histories = DraftHistories()

    def stop_engines(self) -> None:
        for engine in list(self.engines):
            engine.close()

    def stop_users(self) -> None:
        """End the engines, and wait until no thread is inside `in_use`."""
        if threading.get_ident() in self._users:
            raise LlamaKVError("a request's own callback cannot close its model; close it afterwards")
        self.stop_engines()
        self.is_closing = True
        while self._users:
            time.sleep(0.005)

    def close(self) -> None:
        self.is_closed = True
        for context in list(self.contexts):
            context.close()
        self._projector = None
        self.adapter_library.close()
        self.store.flush()
        self.store.remove_from_ram(list(self.store.ram.entries))


def open_store(settings: CacheSettings) -> Store:
    return Store(
        settings.cache_dir or default_cache_dir(),
        ram_bytes=settings.ram_bytes,
        disk_bytes=settings.disk_bytes,
        read_only=settings.read_only,
        rules=kinds.RULES,
    )
