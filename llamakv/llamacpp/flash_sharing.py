"""Tests whether a model's KV can be shared between flash attention on and off.

The two compute the same KV, within rounding, but llama.cpp saves V in another layout for each. So a few tokens are
decoded under both settings, and `state_bytes` must turn each saved state into the other. The store keeps the verdict.
"""

import logging
from contextlib import closing

import llama_cpp
from llama_cpp import Llama, _internals

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import REVISION, Identity
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.state_bytes import converts_rightly
from llamakv.cache.store.entry import Entry, Payload, Record, make_key
from llamakv.cache.store.store import Store
from llamakv.llamacpp.identity import decode_probe, probe_tokens
from llamakv.llamacpp.log import logged_errors
from llamakv.llamacpp.memory import SoleMemory

_PASSED, _FAILED = b"passed", b"failed"
_SAMPLE_TOKENS = 5
_SAMPLE_CELLS = 256
# Only these settings can change how llama.cpp lays a state out.
_DECIDING_SETTINGS = ("weights", REVISION, "key type", "value type", "kv_overrides")
_FLASH_ON_AND_OFF = (llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED, llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED)


def can_share(llm: Llama, family: MemoryFamily, identity: Identity, store: Store, *, remembers: bool) -> bool:
    """Return whether this model can use the KV of the other setting. With `remembers`, a new verdict is stored."""
    if not family.has_ranges:
        return not family.is_opaque  # A recurrent model has no V.
    key = make_key(kinds.FILE, f"flash sharing {[identity.settings[name] for name in _DECIDING_SETTINGS]}".encode())
    if remembered := store.first(key):
        if remembers:
            store.touch([key])
        return remembered.record.note == _PASSED
    try:
        with logged_errors(is_quiet=True):
            with_flash, without_flash = (_sample_state(llm, family, each) for each in _FLASH_ON_AND_OFF)
    except (ValueError, RuntimeError) as error:  # Memory may be short just now, so this is no verdict to keep.
        logging.getLogger("llamakv").debug("could not compare flash attention on and off: %s", error)
        return False
    passed = converts_rightly(with_flash, without_flash, family.name)
    if remembers:
        store.put(Entry(Record(key, note=_PASSED if passed else _FAILED), b""))
    return passed


def _sample_state(llm: Llama, family: MemoryFamily, flash_attention: int) -> Payload:
    """Decode a few tokens in a new, small context, and return their KV as a segment would hold it."""
    params = llama_cpp.llama_context_params.from_buffer_copy(llm.context_params)
    params.n_ctx, params.n_seq_max = _SAMPLE_CELLS, 1
    params.n_batch = params.n_ubatch = _SAMPLE_TOKENS
    params.flash_attn_type = flash_attention
    params.embeddings = params.offload_kqv = False
    with closing(_internals.LlamaContext(model=llm._model, params=params, verbose=False)) as context:
        decode_probe(context.ctx, probe_tokens(llm, _SAMPLE_TOKENS))
        return SoleMemory(context.ctx, family).export_range(0, _SAMPLE_TOKENS)
