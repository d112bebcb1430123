"""Measures what packing does to a model's predictions, as the mean KL divergence of the tokens after a prompt."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from llamakv.cache.prefix.packing import pack, unpack
from llamakv.cache.prefix.state_bytes import Array
from llamakv.cache.prefix.tokens import Tokens
from llamakv.cache.store.entry import Payload
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.batch import TokenSpan
from llamakv.llamacpp.context import MAX_SCORED_TOKENS, EngineContext

# llama.cpp has other kernels for batches of this size than for a whole block.
_SMALL_BATCH_TOKENS = 13


class SavedRange(NamedTuple):
    start: int
    end: int
    payload: Payload


class PackingTrial(NamedTuple):
    """The outcome of packing a prompt with one pair of steps."""

    ratio: float
    loss: float


class LossProbe:
    """Prefills a prompt once, and then predicts the `following` tokens from its KV in various forms.

    Attributes:
        ranges: The prompt's KV, block by block, as the cache would store it.
    """

    def __init__(self, context: EngineContext, prompt: Tokens, following: Tokens) -> None:
        self._context = context
        self._memory = context.memories[0]
        self._prompt = prompt
        self._following = following
        self.ranges: list[SavedRange] = []
        self._memory.clear()
        for start in range(0, len(prompt), context.family.grid):
            end = min(len(prompt), start + context.family.grid)
            self._prefill(start, end, context.step_tokens)
            with self._memory.exporting():
                self.ranges.append(SavedRange(start, end, self._memory.export_range(start, end)))
        self._checkpoint = None if context.family.rewinds else self._memory.export_checkpoint()
        self._expected = list(self._predict(MAX_SCORED_TOKENS))

    def batching_loss(self) -> float:
        """Return the loss from only computing the same tokens in smaller batches, which is llama.cpp's own noise."""
        self._memory.clear()
        self._prefill(0, len(self._prompt), _SMALL_BATCH_TOKENS)
        return self._loss(self._predict(_SMALL_BATCH_TOKENS))

    def try_steps(self, key_step: float, value_step: float) -> PackingTrial:
        """Pack the prompt's KV with these steps, restore it, and return how much smaller it was and the loss."""
        self._memory.clear()
        packed_bytes = 0
        for start, end, payload in self.ranges:
            packed = pack(payload, self._context.family.name, start, key_step, value_step)
            packed_bytes += len(packed)
            if not self._memory.import_range(unpack(packed), start, end):
                raise LlamaKVError("llama.cpp refused this model's KV after packing; do without packing")
        if self._checkpoint is not None and not self._memory.import_checkpoint(self._checkpoint):
            raise LlamaKVError("llama.cpp refused this model's recurrent state; do without packing")
        ratio = sum(len(each.payload) for each in self.ranges) / packed_bytes
        return PackingTrial(ratio, self._loss(self._predict(MAX_SCORED_TOKENS)))

    def _prefill(self, start: int, end: int, batch_tokens: int) -> None:
        for position in range(start, end, batch_tokens):
            self._decode(position, self._prompt[position : min(end, position + batch_tokens)], outputs=0)

    def _predict(self, batch_tokens: int) -> Iterator[Array]:
        """Decode the following tokens, and yield the log probabilities after each."""
        for start in range(0, len(self._following), batch_tokens):
            tokens = self._following[start : start + batch_tokens]
            self._decode(len(self._prompt) + start, tokens, outputs=len(tokens))
            for logits in map(self._context.batch.logits, range(len(tokens))):
                shifted = logits - logits.max()
                yield shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))

    def _decode(self, position: int, tokens: Tokens, *, outputs: int) -> None:
        if not self._context.batch.decode([TokenSpan(self._memory.sequence, position, tokens, outputs)]):
            raise LlamaKVError("the context is too small to measure the loss of packing")

    def _loss(self, predictions: Iterable[Array]) -> float:
        divergences = []
        for expected, actual in zip(self._expected, predictions, strict=True):
            is_possible = np.isfinite(expected)  # Some models rule tokens out.
            expected, actual = expected[is_possible], actual[is_possible]
            divergences.append((np.exp(expected) * (expected - actual)).sum(dtype=np.float64))
        return max(float(np.mean(divergences)), 0.0)
