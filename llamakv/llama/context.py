"""A context of the engine's own on a loaded model, in which many sequences decode together."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp
from llama_cpp import _internals

from llamakv.errors import LlamaKVError
from llamakv.llama.adapters import Adapter, apply_adapters
from llamakv.llama.handle import Logits, logits_at
from llamakv.llama.log import logged_errors
from llamakv.llama.memory import SharedMemory, SoleMemory
from llamakv.llama.model import Model
from llamakv.prefix.memory import Family
from llamakv.prefix.tokens import Tokens

# A row of logits is up to a megabyte, so prompt tokens that want theirs go a few at a time.
MAX_SCORED_TOKENS = 64
_MIN_STEP_TOKENS = 64
_NO_FREE_CELLS = 1


class Span(NamedTuple):
    """Tokens to append to one sequence. The last `outputs` of them get logits."""

    sequence: int
    position: int
    tokens: Tokens
    outputs: int


class BatchContext:
    def __init__(self, model: Model, sequences: int) -> None:
        """It may have fewer sequences than asked for. Unfamiliar memory gets one, since copying there can abort."""
        llm = model.llm
        if llama_cpp.llama_model_has_encoder(llm.model) or not llama_cpp.llama_get_memory(llm.ctx):
            raise LlamaKVError("this model is no text generator that llamakv can run; use it for embeddings")
        self.family = family = model.family or Family("snapshot")
        params = llama_cpp.llama_context_params.from_buffer_copy(model.context_params)
        params.embeddings, params.n_ctx = False, model.context_tokens
        # With one micro-batch to a step, no cell leaves a sliding window before it can be saved.
        params.n_ubatch = self.step_tokens = max(int(params.n_ubatch), _MIN_STEP_TOKENS)
        params.n_batch = max(params.n_batch, params.n_ubatch)
        if family.name == "snapshot":
            params.n_seq_max = 1
        else:
            # llama.cpp reserves its graph for one token of every sequence in a micro-batch.
            most = min(llama_cpp.llama_max_parallel_sequences(), self.step_tokens // 2)
            params.n_seq_max, params.kv_unified = min(sequences + SharedMemory.SPARE_SEQUENCES, most), True
            params.n_outputs_max = min(params.n_batch, params.n_seq_max + MAX_SCORED_TOKENS)
        try:
            with logged_errors() as reason:
                self._context = _internals.LlamaContext(model=llm._model, params=params, verbose=llm.verbose)
        except ValueError as error:
            raise LlamaKVError(
                f"llama.cpp cannot make a context of {model.context_tokens:,} tokens{reason}; "
                "try a smaller -c (n_ctx), -ngl or --parallel, or other -ctk and -ctv"
            ) from error
        self.pointer = self._context.ctx
        self.cells = self._context.n_ctx()
        self.has_flash_attention = params.flash_attn_type == llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        window_cells = family.window * params.n_seq_max + params.n_ubatch
        self.has_small_window = bool(family.window) and not params.swa_full and window_cells < self.cells
        """Whether the sliding-window layers have room for only a window for each sequence."""
        self.memories: list[SoleMemory | SharedMemory] = [
            SharedMemory(self.pointer, family, sequence)
            for sequence in range(params.n_seq_max - SharedMemory.SPARE_SEQUENCES)
        ] or [SoleMemory(self.pointer, family)]
        self._vocabulary_size = model.vocabulary.size
        self._make_batch()
        model.contexts.add(self)

    def use_adapters(self, adapters: list[Adapter]) -> None:
        apply_adapters(self.pointer, adapters)

    def decode(self, spans: Sequence[Span]) -> bool:
        """False, with nothing changed, if the cells have run out. Outputs are numbered by token, across the spans."""
        row = 0
        for sequence, position, tokens, outputs in spans:
            for index, token in enumerate(tokens.tolist()):
                self._tokens[row], self._positions[row], self._sequences[row] = token, position + index, sequence
                self._wants_logits[row] = index >= len(tokens) - outputs
                row += 1
        self._batch.n_tokens = row
        code = llama_cpp.llama_cpp.llama_decode(self.pointer, self._batch)
        if code not in (0, _NO_FREE_CELLS):
            raise RuntimeError(f"llama_decode returned {code}")
        # A GPU is still at work when that returns, and the caller times its steps.
        llama_cpp.llama_synchronize(self.pointer)
        return not code

    def logits(self, output: int) -> Logits:
        return logits_at(self.pointer, output, self._vocabulary_size)

    def close(self) -> None:
        self._context.close()

    def _make_batch(self) -> None:
        size = self.step_tokens
        integers, pointers = ctypes.c_int32 * size, ctypes.POINTER(ctypes.c_int32) * size
        self._tokens, self._positions, self._sequences = integers(), integers(), integers()
        self._wants_logits = (ctypes.c_int8 * size)()
        # Each token is in one sequence, so its list of sequences is one element of `_sequences`.
        offsets = range(0, ctypes.sizeof(integers), ctypes.sizeof(ctypes.c_int32))
        self._batch = llama_cpp.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=integers(*[1] * size),
            seq_id=pointers(*(ctypes.pointer(ctypes.c_int32.from_buffer(self._sequences, at)) for at in offsets)),
            logits=self._wants_logits,
        )
