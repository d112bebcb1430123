"""Finds adapters and control vectors that were set on a context before it was watched.

llama.cpp has no call that reads them back. So a few tokens are decoded both in the context and in a new one, and the
outputs are compared.
"""

import ctypes
from collections.abc import Iterator
from contextlib import closing, contextmanager

import llama_cpp
import numpy as np
from llama_cpp import Llama, _internals

from llamakv.llama.adapters import Adapter, apply_adapters
from llamakv.llama.handle import Logits, logits_at
from llamakv.llama.log import checked_step

# A single token attends only to itself, which hides an adapter of the queries and keys.
_PROBE_TOKENS = 4
_PROBE_CELLS = 256
# The two contexts use the same kernels, so their outputs hardly differ even by rounding.
_TOLERANCE = 1e-3


def computes_like_new_context(llm: Llama, adapters: list[Adapter], *, uses_long_rope: bool) -> bool:
    """Returns whether the `Llama`'s context computes what a new one with `adapters` does. It keeps its contents.

    Raises ValueError if there is no room for another context, and RuntimeError if a decode fails.
    """
    params = llama_cpp.llama_context_params.from_buffer_copy(llm.context_params)
    params.n_ctx, params.n_seq_max = _PROBE_CELLS, 1
    params.n_batch = params.n_ubatch = min(_PROBE_TOKENS, params.n_ubatch)
    # A small context has other RoPE frequencies than a long one, and only the first position is free of them.
    count = 1 if uses_long_rope else params.n_ubatch
    tokens = [llm.n_vocab() * (index + 1) // (_PROBE_TOKENS + 1) for index in range(count)]
    with closing(_internals.LlamaContext(model=llm._model, params=params, verbose=False)) as new:
        apply_adapters(new.ctx, adapters)
        expected = _output(llm, new.ctx, tokens)
    with _emptied(llm):
        return bool(np.allclose(_output(llm, llm.ctx, tokens), expected, rtol=0, atol=_TOLERANCE))


def _output(llm: Llama, context: llama_cpp.llama_context_p, tokens: list[int]) -> Logits:
    """Decodes `tokens` in an empty context, and returns the last logits, or the embedding if it makes those."""
    array = (llama_cpp.llama_token * len(tokens))(*tokens)
    with checked_step(context):
        if code := llama_cpp.llama_cpp._lib.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(array))):
            raise RuntimeError(f"llama_decode returned {code}")
    if not llm.context_params.embeddings:
        return logits_at(context, -1, llm.n_vocab()).copy()
    embedding = llama_cpp.llama_get_embeddings_seq(context, 0) or llama_cpp.llama_get_embeddings_ith(context, -1)
    is_ranking = llama_cpp.llama_pooling_type(context) == llama_cpp.LLAMA_POOLING_TYPE_RANK
    return np.ctypeslib.as_array(embedding, (1 if is_ranking else llm.n_embd(),)).copy()


@contextmanager
def _emptied(llm: Llama) -> Iterator[None]:
    """Empties the context for the block, and then gives it its state and its last logits back."""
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
