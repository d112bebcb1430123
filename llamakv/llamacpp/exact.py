"""Exact mode: every token goes through the same kernels, however its neighbours were batched.

llama.cpp picks a kernel by the number of rows in a batch, and sums attention in the order of the cells. So batches are
padded to sizes of one class, and a context holds one sequence, whose cells then lie in the order of their positions.

Whether a model can be exact on this build and device, and with which padding.
"""

import ctypes
import json
import logging
import platform
from collections.abc import Sequence
from contextlib import closing
from itertools import cycle
from typing import NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import Llama, _internals

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.tokens import Tokens, as_tokens
from llamakv.cache.store.entry import Entry, Record, make_key
from llamakv.cache.store.store import Store
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.batch import Batch, TokenSpan
from llamakv.llamacpp.handle import LlamaHandle, Logits, keeps_all_logits
from llamakv.llamacpp.metadata import architecture, ggml_function, model_setting


class ExactPadding(NamedTuple):
    least_rows: int
    multiple: int

    def rows_for(self, count: int) -> int:
        return max(self.least_rows, count + -count % self.multiple)


ONE_BY_ONE = ExactPadding(1, 1)
"""Every batch is one token. It needs no rewind, but decodes a prompt no faster than a reply."""


class ExactBatch(Batch):
    """It pads with the tokens before a span, which come out the same again. At the start, fillers go after it."""

    def __init__(
        self, context: llama_cpp.llama_context_p, size: int, vocabulary_size: int, padding: ExactPadding
    ) -> None:
        if size < padding.least_rows:
            raise LlamaKVError(
                f"exact mode cannot be had with n_batch or n_ubatch below {padding.least_rows}; raise it"
            )
        super().__init__(context, 1 if padding == ONE_BY_ONE else size - size % padding.multiple, vocabulary_size)
        self._padding = padding
        self._lead = 0

    def decode(self, spans: Sequence[TokenSpan]) -> bool:
        (span,) = spans
        extra = self._padding.rows_for(len(span.tokens)) - len(span.tokens)
        self._lead = lead = min(extra, len(span.before))
        fillers = span.tokens[-1:].repeat(extra - lead)
        tokens = np.concatenate([span.before[len(span.before) - lead :], span.tokens, fillers])
        # The last layer runs only on the rows that want logits, so their number picks a kernel too.
        outputs = span.outputs and self._padding.rows_for(span.outputs + len(fillers))
        if lead:
            self._cut(span.sequence, span.position - lead)
        if not super().decode([TokenSpan(span.sequence, span.position - lead, tokens, outputs)]):
            raise RuntimeError("llama_decode found no room")
        if len(fillers):
            self._cut(span.sequence, span.position + len(span.tokens))
        return True

    def row(self, output: int) -> int:
        return output + self._lead

    def _cut(self, sequence: int, position: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), sequence, position, -1):
            raise RuntimeError("llama.cpp refused to remove a range of tokens")


def new_batch(
    context: llama_cpp.llama_context_p, size: int, vocabulary_size: int, padding: ExactPadding | None
) -> Batch:
    """Make the batch for a context: an exact one if there is a `padding`, and otherwise a plain one."""
    if padding:
        return ExactBatch(context, size, vocabulary_size, padding)
    return Batch(context, size, vocabulary_size)


def evaluate_exactly(handle: LlamaHandle, batch: Batch, tokens: Sequence[int]) -> None:
    """As `Llama.eval`."""
    llm, tokens_left = handle.llm, as_tokens(tokens)
    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(llm.ctx), 0, llm.n_tokens, -1)
    for offset in range(0, len(tokens_left), batch.size):
        part, start = tokens_left[offset : offset + batch.size], llm.n_tokens
        outputs = len(part) if keeps_all_logits(llm) else 1
        batch.decode([TokenSpan(0, start, part, outputs, llm.input_ids[:start])])
        for output in range(len(part)) if keeps_all_logits(llm) else ():
            llm.scores[start + output] = batch.logits(output)
        handle.list_decoded(part, batch.logits(len(part) - 1).copy())


# Kernels change at 2 rows; at each 4 for weights that are repacked; and at 8 for K-quants.
_PADDINGS = (ExactPadding(2, 1), ExactPadding(4, 4), ExactPadding(8, 4), ONE_BY_ONE)
# Quantizing can swallow a last-bit difference for a while, so no smaller padding is tried than a file's type calls for.
_FIRST_PADDING_BY_FILE_TYPE = {None: 0, "0": 0, "1": 0, "7": 0, "32": 0, "2": 1, "3": 1, "8": 1, "9": 1}
_CUTS = (1, 1, 2, 3, 5, 1, 9, 7, 1)
# A GPU also picks kernels for long batches and long contexts.
_CPU_TOKENS, _GPU_TOKENS, _ONE_BY_ONE_TOKENS = 48, 600, 12
_COMPARED_TOKENS = 32
_log = logging.getLogger("llamakv")


def device_of(llm: Llama) -> str:
    """All besides the model and its context that decides which kernels run."""
    weights, context = llm.model_params, llm.context_params
    described = [llama_cpp.llama_print_system_info(), platform.machine(), weights.use_extra_bufts]
    if llama_cpp.llama_supports_gpu_offload():
        described += [weights.n_gpu_layers, weights.split_mode, weights.main_gpu, llm.tensor_split]
        described += [context.offload_kqv, context.op_offload, _device_names()]
    return make_key("", repr(described).encode())[1:]


def _device_names() -> list[bytes]:
    """The system info tells only how llama.cpp was built, and one build picks other kernels on another card."""
    count = ggml_function("ggml_backend_dev_count", ctypes.c_size_t)
    get = ggml_function("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    describe = ggml_function("ggml_backend_dev_description", ctypes.c_char_p, ctypes.c_void_p)
    return [describe(get(index)) for index in range(count())]


def proven_padding(llm: Llama, family: MemoryFamily | None, identity: Identity | None, store: Store) -> ExactPadding:
    """Raises if there is none. The store remembers the verdict.

    Each padding gives other logits, so the choice must not depend on the sizes of this `Llama`'s context.
    """
    if obstacle := _obstacle(llm, family):
        raise LlamaKVError(f"exact mode cannot be had {obstacle}")
    assert family
    candidates = _candidates(llm, family)
    key = identity and make_key(kinds.FILE, f"exact {identity.key} {device_of(llm)} {candidates}".encode())
    if key and (remembered := store.first(key)):
        store.touch([key])
        verdict = json.loads(remembered.record.note)
    else:
        verdict = next((each for each in candidates if _gives_equal_logits(llm, each)), None)
        if key:
            store.put(Entry(Record(key, note=json.dumps(verdict).encode()), b""))
        if verdict == ONE_BY_ONE:
            _log.warning("in exact mode, %s reads a prompt one token at a time, which is slow", architecture(llm))
    if verdict is None:
        raise LlamaKVError("exact mode cannot be had with this model on this device: its self-test failed; try -ngl 0")
    return ExactPadding(*verdict)


def _obstacle(llm: Llama, family: MemoryFamily | None) -> str | None:
    params = llm.context_params
    if family is None or family.is_opaque:
        return f"with {architecture(llm)}, whose memory does not keep its cells in order"
    if params.flash_attn_type != llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED:
        return "with flash attention, whose sums depend on the batch; turn that off (flash_attn=False, or -fa off)"
    if family.window and not params.swa_full:
        return "with swa_full=False, which reuses a window's cells out of order; leave that out"
    if params.embeddings or llm.draft_model is not None:
        return "with embedding=True or a draft_model; leave that out"
    return None


def _candidates(llm: Llama, family: MemoryFamily) -> list[ExactPadding]:
    """Padding needs a rewind. And each expert has a batch of its own, whose size nobody can choose."""
    if not family.rewinds or model_setting(llm, "expert_count") not in (None, "0"):
        return [ONE_BY_ONE]
    return list(_PADDINGS[_FIRST_PADDING_BY_FILE_TYPE.get(llm.metadata.get("general.file_type"), 2) :])


def _gives_equal_logits(llm: Llama, padding: ExactPadding) -> bool:
    """The same tokens in full batches, and in small ones on another number of threads."""
    on_gpu = llama_cpp.llama_supports_gpu_offload()
    length = _ONE_BY_ONE_TOKENS if padding == ONE_BY_ONE else _GPU_TOKENS if on_gpu else _CPU_TOKENS
    tokens = as_tokens([(100 + 37 * position) % llm.n_vocab() for position in range(length)])
    params = llama_cpp.llama_context_params.from_buffer_copy(llm.context_params)
    params.n_ctx, params.n_batch, params.n_ubatch = length, 512, 512
    with closing(_internals.LlamaContext(model=llm._model, params=params, verbose=False)) as context:
        batch = ExactBatch(context.ctx, llama_cpp.llama_n_ubatch(context.ctx), llm.n_vocab(), padding)
        whole = _last_logits(batch, tokens, (batch.size,))
        threads = max(1, params.n_threads_batch // 2)
        llama_cpp.llama_set_n_threads(context.ctx, threads, threads)
        return bool(np.array_equal(whole, _last_logits(batch, tokens, _CUTS)))


def _last_logits(batch: ExactBatch, tokens: Tokens, cuts: tuple[int, ...]) -> list[Logits]:
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(batch.context), True)
    rows: list[Logits] = []
    position, sizes = 0, cycle(cuts)
    while position < len(tokens):
        part = tokens[position : position + min(next(sizes), batch.size)]
        outputs = min(len(part), max(0, position + len(part) - len(tokens) + _COMPARED_TOKENS))
        batch.decode([TokenSpan(0, position, part, outputs, tokens[:position])])
        rows += [batch.logits(output).copy() for output in range(len(part) - outputs, len(part))]
        position += len(part)
    return rows
