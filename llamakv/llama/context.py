"""A context of the engine's own on a loaded model, in which many sequences decode together."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import _internals

from llamakv.errors import LlamaKVError
from llamakv.llama.adapters import Adapter, apply_adapters
from llamakv.llama.handle import Logits, logits_at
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
        params.embeddings = False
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
            self._context = _internals.LlamaContext(model=llm._model, params=params, verbose=llm.verbose)
        except ValueError as error:
            raise LlamaKVError(
                f"llama.cpp cannot make a context of {model.context_tokens:,} tokens; "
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
        start = 0
        for sequence, position, tokens, outputs in spans:
            end = start + len(tokens)
            self._tokens[start:end] = tokens
            self._positions[start:end] = range(position, position + len(tokens))
            self._sequences[start:end] = sequence
            self._wants_logits[start : end - outputs] = False
            self._wants_logits[end - outputs : end] = True
            start = end
        self._batch.n_tokens = start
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
        """Over numpy arrays, which fill far faster than ctypes' own."""
        size, integers = self.step_tokens, ctypes.POINTER(ctypes.c_int32)
        self._tokens, self._positions, self._sequences, self._sequence_counts = np.ones((4, size), np.int32)
        self._sequence_lists = self._sequences.ctypes.data + self._sequences.itemsize * np.arange(size, dtype=np.uintp)
        self._wants_logits = np.zeros(size, np.int8)
        self._batch = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(integers),
            pos=self._positions.ctypes.data_as(integers),
            n_seq_id=self._sequence_counts.ctypes.data_as(integers),
            seq_id=self._sequence_lists.ctypes.data_as(ctypes.POINTER(integers)),
            logits=self._wants_logits.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )
