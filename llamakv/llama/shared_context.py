"""A second context on a loaded model, in which many sequences decode together."""

from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp
import numpy as np
import numpy.typing as npt
from llama_cpp import Llama, _internals

from llamakv.errors import LlamaKVError
from llamakv.llama.adapters import Adapter, apply_adapters
from llamakv.llama.memory import SharedMemory
from llamakv.prefix.memory import Family

_NO_FREE_CELLS = 1


class Span(NamedTuple):
    """Tokens to append to one sequence."""

    sequence: int
    position: int
    tokens: list[int]
    wants_logits: bool


def max_sequences(llm: Llama) -> int:
    # llama.cpp reserves its graph for one token of every sequence in a micro-batch.
    return int(min(llama_cpp.llama_max_parallel_sequences(), _step_tokens(llm))) - SharedMemory.SPARE_SEQUENCES


def _step_tokens(llm: Llama) -> int:
    return max(int(llm.context_params.n_ubatch), 64)


class SharedContext:
    def __init__(self, llm: Llama, family: Family, sequences: int) -> None:
        params = llama_cpp.llama_context_params.from_buffer_copy(llm.context_params)
        params.n_seq_max = sequences + SharedMemory.SPARE_SEQUENCES
        params.kv_unified = True
        # Cells that rows share are never recycled, so the window's cache needs as many as the other.
        params.swa_full = True
        params.embeddings = False
        # With one micro-batch to a step, no cell leaves the window before it can be saved.
        params.n_batch = params.n_ubatch = self.step_tokens = _step_tokens(llm)
        # `Llama` gives generation half the cores, which suits one row. Several rows are bound by compute.
        params.n_threads = params.n_threads_batch
        try:
            self.internal = _internals.LlamaContext(model=llm._model, params=params, verbose=llm.verbose)
        except ValueError as error:
            raise LlamaKVError("no memory for the batch's own context; lower n_ctx or `parallel`") from error
        self._batch = _internals.LlamaBatch(n_tokens=self.step_tokens, embd=0, n_seq_max=1, verbose=llm.verbose)
        self._vocabulary_size = llm.n_vocab()
        self.cells = self.internal.n_ctx()
        self.memories = [SharedMemory(self.internal.ctx, family, sequence) for sequence in range(sequences)]

    def use_adapters(self, adapters: list[Adapter]) -> None:
        apply_adapters(self.internal.ctx, adapters)

    def decode(self, spans: Sequence[Span]) -> list[int] | None:
        """The output index of each span's last token, or None, with nothing changed, if the cells have run out."""
        batch, index, outputs = self._batch.batch, 0, []
        for span in spans:
            for position, token in enumerate(span.tokens, span.position):
                batch.token[index] = token
                batch.pos[index] = position
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = span.sequence
                batch.logits[index] = False
                index += 1
            batch.logits[index - 1] = span.wants_logits
            outputs.append(index - 1)
        batch.n_tokens = index
        code = llama_cpp.llama_cpp.llama_decode(self.internal.ctx, batch)
        if code not in (0, _NO_FREE_CELLS):
            raise RuntimeError(f"llama_decode returned {code}")
        return None if code else outputs

    def logits(self, output: int) -> npt.NDArray[np.single]:
        """A view that the next decode overwrites."""
        return np.ctypeslib.as_array(self.internal.get_logits_ith(output), (self._vocabulary_size,))

    def close(self) -> None:
        self._batch.close()
        self.internal.close()
