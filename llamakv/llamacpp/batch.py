"""Runs one forward pass with `llama_decode`, with logits for just the tokens that need them.

The CPU's fast kernel for flash attention needs a step of 64 tokens. A shorter step is not padded to that, since it
would pay only from about half that length.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
import numpy.typing as npt

from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens
from llamakv.llamacpp.handle import Logits, logits_at
from llamakv.llamacpp.log import checked_step

_NO_FREE_CELLS, _ABORTED = 1, 2


class AbortedStepError(RuntimeError):
    """The context's abort callback has ended a decode early."""


class TokenSpan(NamedTuple):
    """Tokens to append to one sequence. The last `outputs` of them get logits."""

    sequence: int
    position: int
    tokens: Tokens
    outputs: int
    before: npt.NDArray[np.signedinteger[Any]] = NO_TOKENS
    """The tokens that the sequence holds already. Exact mode pads a batch with the last of them."""


class Batch:
    """A reusable buffer for decoding up to `size` tokens, of any number of sequences, in one context."""

    def __init__(self, context: llama_cpp.llama_context_p, size: int, vocabulary_size: int) -> None:
        self.context = context
        self.size = size
        self._vocabulary_size = vocabulary_size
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

    def decode(self, spans: Sequence[TokenSpan]) -> bool:
        """Decode the spans in one forward pass. Return False, with nothing changed, if the KV cache has no room.

        The tokens are numbered from 0 across the spans, and `logits` takes such a number.
        """
        row = 0
        for span in spans:
            for index, token in enumerate(span.tokens.tolist()):
                self._tokens[row] = token
                self._positions[row] = span.position + index
                self._sequences[row] = span.sequence
                self._wants_logits[row] = index >= len(span.tokens) - span.outputs
                row += 1
        self._batch.n_tokens = row
        with checked_step(self.context):
            code = llama_cpp.llama_cpp.llama_decode(self.context, self._batch)
        if code == _ABORTED:
            raise AbortedStepError("llama_decode was aborted")
        if code not in (0, _NO_FREE_CELLS):
            raise RuntimeError(f"llama_decode returned {code}")
        return bool(code == 0)

    def row(self, output: int) -> int:
        """Return llama.cpp's index for a token of the last decode. It differs from `output` only after padding."""
        return output

    def logits(self, output: int) -> Logits:
        """Return the logits after a token of the last decode, as a view that the next decode overwrites."""
        return logits_at(self.context, self.row(output), self._vocabulary_size)
