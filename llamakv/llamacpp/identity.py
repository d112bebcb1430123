"""Works out a loaded model's `Identity`: all that decides which KV it computes, and so which entries it may use.

The parts are the hash of the weights, the context's settings, and its adapters and control vector. llama.cpp has no
call that reads the last two back, so `watch.py` notes them as they are set. A context that is older than the watch is
probed once: a few tokens are decoded both in it and in a new context, and the outputs are compared.
"""

import ctypes
import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import Llama, _internals

from llamakv.cache.fingerprint import Fingerprint
from llamakv.cache.prefix.identity import FLASH_ATTENTION, REVISION, Identity
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.store.store import Store
from llamakv.llamacpp.adapters import Adapter, AdapterLibrary, adapter_settings, apply_adapters
from llamakv.llamacpp.handle import Logits, logits_at
from llamakv.llamacpp.log import checked_step
from llamakv.llamacpp.metadata import architecture, ggml_function, ggml_type_name, model_setting
from llamakv.llamacpp.revision import llama_cpp_revision
from llamakv.llamacpp.watch import AdapterFile, WatchedAdapter, address_of, file_of, watch_of

_ROPE_FIELDS = (
    "rope_scaling_type",
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_orig_ctx",
)

# A single token attends only to itself, which hides an adapter of the queries and keys.
_PROBE_TOKENS = 4
_PROBE_CELLS = 256
# The two contexts use the same kernels, so their outputs hardly differ even by rounding.
_TOLERANCE = 1e-3
_UNCACHED = "%s runs uncached until it is loaded again: %s"


class IdentityFactory:
    """The source of one `Llama`'s identities, one for each set of adapters and each namespace.

    If the model's files no longer tell what was loaded, there is no identity, and the model runs uncached.
    """

    def __init__(self, llm: Llama, family: MemoryFamily | None, store: Store, context_tokens: int) -> None:
        self.name = Path(llm.model_path).name
        self.settings = context_settings(llm, family, context_tokens)
        self.initial_adapters: list[Adapter] = []
        """The adapter that the `Llama` loaded from its `lora_path`, if any."""
        self._weights: Fingerprint | None = None
        self._known: Identity | None = None
        self.watch = watch_of(llm.ctx)
        self.has_unseen_changes = False
        """Whether the probe has found an adapter or a control vector of which nothing is known."""
        self._is_causal = family is not None
        self._store = store
        self._adapter_hashes: dict[AdapterFile, str] = {}
        try:
            files = [Fingerprint(Path(path), store) for path in (llm.model_path, llm.lora_path) if path]
            if llm.lora_path and (handle := llm._lora_adapter):
                loaded = file_of(handle)
                # The program may have freed that adapter, and loaded another in its place.
                if loaded is None or loaded.path == files[1].path:
                    self.initial_adapters = [Adapter(files[1].path, files[1].value(), llm.lora_scale, handle, loaded)]
            for file in files:
                if not llm.model_params.vocab_only and _loaded_at(llm) < file.changed_at <= time.time():
                    raise OSError(f"{file.path} may have changed after it was loaded")
            self._weights = files[0]
        except OSError as error:
            self._give_up(error)

    @property
    def hash_is_worth_waiting_for(self) -> bool:
        """Whether a lookup should wait for the identity.

        It should not while new weights are hashed, as it would miss.
        """
        return self._weights is None or self._weights.is_worth_waiting_for

    def mark_exact(self, how: object) -> None:
        """Add exact mode's padding and device to the identity. None removes the setting, so that it is in no key."""
        self.settings.pop("exact", None)
        if how:
            self.settings["exact"] = how

    def under(self, adapters: list[Adapter], namespace: str = "") -> Identity | None:
        """Return the identity under these adapters and this namespace, or None if the model runs uncached.

        This waits for the hash of the weights, if that is still being computed.
        """
        weights, known = self._weights, self._known
        if weights is None:
            return None
        try:
            if weights.was_overwritten():
                raise OSError(f"{weights.path} was overwritten while it was in use")
            chosen = {"namespace": namespace, "weights": weights.value(), "adapters": adapter_settings(adapters)}
        except OSError as error:
            self._give_up(error)
            return None
        # Several threads may be here with other adapters, so each keeps to its own reading of `_known`.
        if known is None or known.settings != self.settings | chosen:
            known = self._known = Identity(self.name, self.settings | chosen, weights.entries())
        return known

    def of_own_context(self, applied: list[Adapter], namespace: str = "") -> Identity | None:
        """Return the identity of the `Llama`'s context, with whatever was set on it through the C API.

        `applied` are the adapters that llamakv last gave it. None means that the context must not use the cache now.
        """
        watch = self.watch
        if watch.has_known_past is False or watch.is_causal not in (None, self._is_causal):
            return None
        try:
            if watch.adapters is not None:
                applied = [self.adapter_of(each, applied) for each in watch.adapters]
        except OSError as error:
            self._store.faults.warn("adapter", f"{self.name} runs uncached under its present adapters: {error}")
            return None
        identity = self.under(applied, namespace)
        if identity and watch.control_vector:
            return replace(identity, settings=identity.settings | {"control vector": watch.control_vector})
        return identity

    def probe_once(self, llm: Llama) -> None:
        """Check a context that is older than the watch on it for adapters and control vectors that went unseen.

        This decodes, so it waits for the first call: a process that has decoded on several threads cannot fork.
        """
        watch = self.watch
        if watch.has_known_past is not None or llm.model_params.vocab_only:
            return
        problem = "an adapter or a control vector was set on it before llamakv could see that; set it after wrap()"
        try:
            with watch.own_calls(), closing(AdapterLibrary(llm.model)) as library:
                if watch.adapters is None:
                    # The adapter of `lora_path` is loaded anew, since the program may have freed the first.
                    adapters = library.load({each.path: each.scale for each in self.initial_adapters}, self._store)
                else:
                    adapters = [Adapter(Path(), "", each.scale, each.handle) for each in watch.adapters]
                watch.has_known_past = _computes_like_new_context(llm, adapters, self.settings["long context"])
            self.has_unseen_changes = not watch.has_known_past
        except (ValueError, RuntimeError) as error:
            watch.has_known_past = False
            problem = f"it could not be checked for adapters ({error})"
        if not watch.has_known_past:
            logging.getLogger("llamakv").warning(_UNCACHED, self.name, problem)

    def adapter_of(self, watched: WatchedAdapter, applied: list[Adapter]) -> Adapter:
        """Return an adapter that the watch has seen, with its file and hash. Raise OSError if those are unknown."""
        for adapter in (*applied, *self.initial_adapters):
            if (address_of(adapter.handle), adapter.file) == (watched.handle, watched.file):
                return adapter._replace(scale=watched.scale)
        file = watched.file
        if file is None or file.path is None:
            raise OSError("the file of one is unknown; load it after wrap(), or use llm.kv.set_adapters")
        if file not in self._adapter_hashes:
            fingerprint = Fingerprint(file.path, self._store)
            if fingerprint.changed_at > file.loaded_at:
                raise OSError(f"{file.path} changed after it was loaded")
            self._adapter_hashes[file] = fingerprint.value()
        return Adapter(file.path, self._adapter_hashes[file], watched.scale, watched.handle, file)

    def _give_up(self, error: OSError) -> None:
        self._weights = None
        logging.getLogger("llamakv").warning(_UNCACHED, self.name, error)


def context_settings(llm: Llama, family: MemoryFamily | None, context_tokens: int) -> dict[str, Any]:
    """Return the settings of a context that change its KV. Their names and values go into stored keys."""
    params = llm.context_params
    return {
        REVISION: llama_cpp_revision(),
        "memory": family.name if family else None,
        "grid": family.grid if family else None,
        "key type": ggml_type_name(params.type_k),
        "value type": ggml_type_name(params.type_v),
        FLASH_ATTENTION: params.flash_attn_type == llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
        "attention type": params.attention_type,
        "RoPE settings": [getattr(params, name) for name in _ROPE_FIELDS],
        "long context": _uses_long_rope(llm, context_tokens),
        "kv_overrides": dict(llm.kv_overrides or {}),
        "LLAMA_ATTN_ROT_DISABLE": os.environ.get("LLAMA_ATTN_ROT_DISABLE", "0"),
    }


def with_rope_of(params: llama_cpp.llama_context_params, identity: Identity | None) -> Identity | None:
    """Return `identity` for a context that is made with `params`, whose YaRN settings may not be the `Llama`'s."""
    rope = [getattr(params, name) for name in _ROPE_FIELDS]
    if identity is None or identity.settings["RoPE settings"] == rope:
        return identity
    return replace(identity, settings=identity.settings | {"RoPE settings": rope})


def _uses_long_rope(llm: Llama, context_tokens: int) -> bool:
    """Return whether a context of this size gets a LongRoPE model's frequencies for long contexts.

    Not every header names the method, so the architecture and the other settings count too.
    """
    scaling = model_setting(llm, "rope.scaling.type")
    original = model_setting(llm, "rope.scaling.original_context_length")
    is_named = scaling == "longrope" or architecture(llm) in ("minicpm", "minicpm3", "phi3", "phimoe")
    if not is_named and (original is None or scaling in ("yarn", "linear")):
        return False
    return context_tokens > int(str(original or model_setting(llm, "context_length")))


def _loaded_at(llm: Llama) -> float:
    """Return a time that is no later than when llama.cpp began to load the model."""
    if llm.verbose and (llm._sampler is not None or llm.context_params.embeddings):
        # A verbose `Llama` resets llama.cpp's clock for each completion and embedding.
        import psutil

        return float(psutil.Process().create_time())
    age_us = ggml_function("ggml_time_us", ctypes.c_int64)() - llama_cpp.llama_perf_context(llm.ctx).t_start_ms * 1000
    return float(time.time() - age_us / 1e6)


def _computes_like_new_context(llm: Llama, adapters: list[Adapter], uses_long_rope: bool) -> bool:
    """Return whether the `Llama`'s context computes what a new one with `adapters` does. It keeps its contents.

    Raises ValueError if there is no room for another context, and RuntimeError if a decode fails.
    """
    params = llama_cpp.llama_context_params.from_buffer_copy(llm.context_params)
    params.n_ctx, params.n_seq_max = _PROBE_CELLS, 1
    params.n_batch = params.n_ubatch = min(_PROBE_TOKENS, params.n_ubatch)
    # A small context has other RoPE frequencies than a long one, and only the first position is free of them.
    tokens = probe_tokens(llm, 1 if uses_long_rope else params.n_ubatch)
    with closing(_internals.LlamaContext(model=llm._model, params=params, verbose=False)) as new:
        apply_adapters(new.ctx, adapters)
        expected = _output(llm, new.ctx, tokens)
    with _emptied(llm):
        return bool(np.allclose(_output(llm, llm.ctx, tokens), expected, rtol=0, atol=_TOLERANCE))


def probe_tokens(llm: Llama, count: int) -> list[int]:
    """Return tokens from all over the vocabulary, for a test of the model."""
    return [llm.n_vocab() * (index + 1) // (count + 1) for index in range(count)]


def decode_probe(context: llama_cpp.llama_context_p, tokens: list[int]) -> None:
    """Decode a test's tokens in an empty context. Raise RuntimeError if that fails."""
    array = (llama_cpp.llama_token * len(tokens))(*tokens)
    with checked_step(context):
        if code := llama_cpp.llama_cpp._lib.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(array))):
            raise RuntimeError(f"llama_decode returned {code}")


def _output(llm: Llama, context: llama_cpp.llama_context_p, tokens: list[int]) -> Logits:
    """Decode `tokens` in an empty context, and return the last logits, or the embedding if it makes those."""
    decode_probe(context, tokens)
    if not llm.context_params.embeddings:
        return logits_at(context, -1, llm.n_vocab()).copy()
    embedding = llama_cpp.llama_get_embeddings_seq(context, 0) or llama_cpp.llama_get_embeddings_ith(context, -1)
    is_ranking = llama_cpp.llama_pooling_type(context) == llama_cpp.LLAMA_POOLING_TYPE_RANK
    return np.ctypeslib.as_array(embedding, (1 if is_ranking else llm.n_embd(),)).copy()


@contextmanager
def _emptied(llm: Llama) -> Iterator[None]:
    """Empty the `Llama`'s context for the block, and then give it its state and its last logits back."""
    context, memory = llm.ctx, llama_cpp.llama_get_memory(llm.ctx)
    if memory is None:
        yield
        return
    state = (ctypes.c_uint8 * llama_cpp.llama_state_get_size(context))()
    size = llama_cpp.llama_state_get_data(context, state, len(state))
    has_logits = llm.n_tokens > 0 and not llm._requires_eval
    logits = logits_at(context, -1, llm.n_vocab()).copy() if has_logits else None
    llama_cpp.llama_memory_clear(memory, True)
    try:
        yield
    finally:
        llama_cpp.llama_memory_clear(memory, True)
        if llama_cpp.llama_state_set_data(context, state, size) != size:
            llm.reset()
        elif logits is not None:
            logits_at(context, -1, len(logits))[:] = logits
