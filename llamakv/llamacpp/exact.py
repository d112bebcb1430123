"""Exact mode: makes each token's logits the same to the bit, however it was batched with others.

llama.cpp picks a kernel by the number of rows in a batch, and sums attention in the order of the cells. So `ExactBatch`
pads every batch to a size that picks the same kernels, and a context holds one sequence, whose cells then lie in the
order of their positions. `proven_padding` finds, by a self-test, which padding does that on this build and device.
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
    """The batch sizes that are allowed: at least `least_rows`, and a multiple of `multiple`."""

    least_rows: int
    multiple: int

    def rows_for(self, count: int) -> int:
        """Return the smallest allowed size that holds `count` tokens."""
        return max(self.least_rows, count + -count % self.multiple)


ONE_BY_ONE = ExactPadding(1, 1)
"""The padding in which every batch is one token. It needs no rewind, but prefills no faster than it generates."""

# Kernels change at 2 rows; at each 4 for weights that are repacked; and at 8 for K-quants.
_PADDINGS = (ExactPadding(2, 1), ExactPadding(4, 4), ExactPadding(8, 4), ONE_BY_ONE)
# Quantizing can swallow a last-bit difference for a while, so no smaller padding is tried than a file's type calls for.
# This maps `general.file_type` to an index into `_PADDINGS`. Other types start at index 2.
_FIRST_PADDING_BY_FILE_TYPE = {None: 0, "0": 0, "1": 0, "7": 0, "32": 0, "2": 1, "3": 1, "8": 1, "9": 1}
# The sizes of the self-test's small batches.
_CUTS = (1, 1, 2, 3, 5, 1, 9, 7, 1)
# A GPU also picks kernels for long batches and long contexts.
_CPU_TOKENS, _GPU_TOKENS, _ONE_BY_ONE_TOKENS = 48, 600, 12
_COMPARED_TOKENS = 32
_log = logging.getLogger("llamakv")


class ExactBatch(Batch):
    """A batch of one span, padded to an allowed size.

    The padding is the tokens before the span, which are removed and decoded again to the same KV. Near the start of a
    sequence there are too few of those, so filler tokens go after the span, and are removed afterwards.
    """

    def __init__(
        self, context: llama_cpp.llama_context_p, size: int, vocabulary_size: int, padding: ExactPadding
    ) -> None:
        if size < padding.least_rows:
            least = padding.least_rows
            raise LlamaKVError(f"exact mode cannot be had with n_batch or n_ubatch below {least}; raise it")
        super().__init__(context, 1 if padding == ONE_BY_ONE else size - size % padding.multiple, vocabulary_size)
        self._padding = padding
        self._repeated = 0

    def decode(self, spans: Sequence[TokenSpan]) -> bool:
        (span,) = spans
        extra = self._padding.rows_for(len(span.tokens)) - len(span.tokens)
        self._repeated = repeated = min(extra, len(span.before))
        fillers = span.tokens[-1:].repeat(extra - repeated)
        tokens = np.concatenate([span.before[len(span.before) - repeated :], span.tokens, fillers])
        # The last layer runs only on the rows that want logits, so their number picks a kernel too.
        outputs = self._padding.rows_for(span.outputs + len(fillers)) if span.outputs else 0
        if repeated:
            self._cut(span.sequence, span.position - repeated)
        if not super().decode([TokenSpan(span.sequence, span.position - repeated, tokens, outputs)]):
            raise RuntimeError("llama_decode found no room")
        if len(fillers):
            self._cut(span.sequence, span.position + len(span.tokens))
        return True

    def row(self, output: int) -> int:
        return output + self._repeated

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
    """Append `tokens` to a `Llama`'s own context as `Llama.eval` does, but through `batch`."""
    llm = handle.llm
    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(llm.ctx), 0, llm.n_tokens, -1)
    for offset in range(0, len(tokens), batch.size):
        start = llm.n_tokens
        part = as_tokens(tokens[offset : offset + batch.size])
        batch.decode([TokenSpan(0, start, part, len(part) if keeps_all_logits(llm) else 1, llm.input_ids[:start])])
        if keeps_all_logits(llm):
            for output in range(len(part)):
                llm.scores[start + output] = batch.logits(output)
        handle.list_decoded(part, batch.logits(len(part) - 1).copy())


def proven_padding(llm: Llama, family: MemoryFamily | None, identity: Identity | None, store: Store) -> ExactPadding:
    """Return the smallest padding that passes the self-test, or raise if exact mode is not possible.

    The store remembers the verdict. Each padding gives other logits, so the choice must not depend on the sizes of this
    `Llama`'s context.
    """
    if obstacle := _obstacle(llm, family):
        raise LlamaKVError(f"exact mode cannot be had {obstacle}")
    assert family
    candidates = _candidates(llm, family)
    key = make_key(kinds.FILE, f"exact {identity.key} {device_of(llm)} {candidates}".encode()) if identity else None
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
    """Return why this `Llama` cannot be exact, as the end of a sentence, or None if it may be."""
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
    """Return the paddings to try, smallest first.

    Padding needs a rewind. And in a mixture of experts, each expert has a batch of its own, whose size nobody can
    choose.
    """
    if not family.rewinds or model_setting(llm, "expert_count") not in (None, "0"):
        return [ONE_BY_ONE]
    return list(_PADDINGS[_FIRST_PADDING_BY_FILE_TYPE.get(llm.metadata.get("general.file_type"), 2) :])


def _gives_equal_logits(llm: Llama, padding: ExactPadding) -> bool:
    """Return whether full batches give the same logits as small ones do on another number of threads."""
    usual_length = _GPU_TOKENS if llama_cpp.llama_supports_gpu_offload() else _CPU_TOKENS
    length = _ONE_BY_ONE_TOKENS if padding == ONE_BY_ONE else usual_length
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
    """Decode `tokens` afresh, in batches whose sizes cycle through `cuts`, and return the last tokens' logits."""
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(batch.context), True)
    rows: list[Logits] = []
    sizes = cycle(cuts)
    position = 0
    while position < len(tokens):
        part = tokens[position : position + min(next(sizes), batch.size)]
        outputs = min(len(part), max(0, position + len(part) - len(tokens) + _COMPARED_TOKENS))
        batch.decode([TokenSpan(0, position, part, outputs, tokens[:position])])
        rows += [batch.logits(output).copy() for output in range(len(part) - outputs, len(part))]
        position += len(part)
    return rows


def device_of(llm: Llama) -> str:
    """Return a hash of all that decides which kernels run, apart from the model and its context's size."""
    weights, context = llm.model_params, llm.context_params
    described = [llama_cpp.llama_print_system_info(), platform.machine(), weights.use_extra_bufts]
    if llama_cpp.llama_supports_gpu_offload():
        described += [weights.n_gpu_layers, weights.split_mode, weights.main_gpu, llm.tensor_split]
        described += [context.offload_kqv, context.op_offload, _device_names()]
    return make_key("", repr(described).encode())[1:]


def _device_names() -> list[bytes]:
    """Return the name of each of ggml's devices.

    The system info tells only how llama.cpp was built, and one build picks other kernels on another card.
    """
    count = ggml_function("ggml_backend_dev_count", ctypes.c_size_t)
    get = ggml_function("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    describe = ggml_function("ggml_backend_dev_description", ctypes.c_char_p, ctypes.c_void_p)
    return [describe(get(index)) for index in range(count())]
