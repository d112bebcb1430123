"""Measures how fast a model prefills, for a process that must decide about a remote before it has prefilled."""

import time
from contextlib import closing

import llama_cpp
from llama_cpp import Llama, _internals

from llamakv.llamacpp.identity import decode_probe, probe_tokens
from llamakv.llamacpp.log import logged_errors

# A step that is too short says more about the device's latency than about its speed.
_STEP_TOKENS = (16, 64, 256)
_LONG_ENOUGH_SECONDS = 0.15


def measure_prefill(llm: Llama, base_params: llama_cpp.llama_context_params) -> float:
    """Return the seconds that prefill takes for a token, from a few steps in a small context of their own."""
    params = llama_cpp.llama_context_params.from_buffer_copy(base_params)
    params.n_ctx = params.n_batch = params.n_ubatch = _STEP_TOKENS[-1]
    params.n_seq_max = 1
    params.embeddings = False
    with (
        logged_errors(is_quiet=True),
        closing(_internals.LlamaContext(model=llm._model, params=params, verbose=False)) as context,
    ):
        for count in _STEP_TOKENS:
            context.kv_cache_clear()
            started = time.perf_counter()
            decode_probe(context.ctx, probe_tokens(llm, count))
            llama_cpp.llama_synchronize(context.ctx)
            seconds = time.perf_counter() - started
            if seconds >= _LONG_ENOUGH_SECONDS:
                break
    return seconds / count
