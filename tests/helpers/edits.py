"""Changes to a `Llama`'s context that bypass the cache, as context-shift recipes make them."""

import llama_cpp

_KEPT, _REMOVED = 4, 20


def _shift(llm):
    llm._ctx.kv_cache_seq_rm(0, _KEPT, _KEPT + _REMOVED)
    llm._ctx.kv_cache_seq_shift(0, _KEPT + _REMOVED, llm.n_tokens, -_REMOVED)
    llm.n_tokens -= _REMOVED


def _shift_with_ids(llm):
    _shift(llm)
    llm.input_ids[_KEPT : llm.n_tokens] = llm.input_ids[_KEPT + _REMOVED : llm.n_tokens + _REMOVED].copy()


def _hole(llm):
    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(llm.ctx), 0, llm.n_tokens - 10, llm.n_tokens - 9)


def _move_the_start_up(llm):
    llm._ctx.kv_cache_seq_rm(0, _KEPT, _KEPT + _REMOVED)
    llm._ctx.kv_cache_seq_shift(0, 0, _KEPT, _REMOVED)


EDITS = {"shift": _shift, "shift with ids": _shift_with_ids, "hole": _hole, "start moved up": _move_the_start_up}
for _edit in EDITS.values():
    _edit.keeps_length = _edit in (_hole, _move_the_start_up)
