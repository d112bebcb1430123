"""Exact mode: every token goes through the same kernels, however its neighbours were batched.

llama.cpp picks a kernel by the number of rows in a batch, and sums attention in the order of the cells. So batches are
padded to sizes of one class, and a context holds one sequence, whose cells then lie in the order of their positions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp
import numpy as np

from llamakv.errors import LlamaKVError
from llamakv.llama.batch import Batch, TokenSpan
from llamakv.llama.handle import LlamaHandle, keeps_all_logits
from llamakv.prefix.tokens import as_tokens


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
