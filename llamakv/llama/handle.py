"""The parts of a `Llama` that the cache must keep in step with its context."""

import ctypes
import weakref
from collections.abc import Callable
from typing import NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import Llama

from llamakv.errors import LlamaKVError
from llamakv.prefix.tokens import NO_TOKENS, Tokens, as_tokens

# How far after the end of one message the next one's opening token may come: a newline or two.
_MESSAGE_GAP = 3


class SamplingState(NamedTuple):
    sampler: object
    seed: int


def on_close(llm: Llama, callback: Callable[[], None]) -> None:
    """Run `callback` when `llm` closes, while its context still exists."""
    llm._stack.callback(callback)


def is_closed(llm: Llama) -> bool:
    return llm._ctx.ctx is None


def current_seed(llm: Llama) -> int:
    return llm._seed


def keeps_all_logits(llm: Llama) -> bool:
    return llm._logits_all


class Vocabulary:
    def __init__(self, llm: Llama) -> None:
        self._model = llm._model
        self._vocab = llm._model.vocab
        self._size = llm.n_vocab()

    def contains(self, token: int) -> bool:
        return 0 <= token < self._size

    def ends_generation(self, token: int) -> bool:
        return self.contains(token) and llama_cpp.llama_vocab_is_eog(self._vocab, token)

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """Unlike `Llama.detokenize`, this takes pieces of any length."""
        size = 64
        while True:
            buffer = (ctypes.c_char * size)()
            length = llama_cpp.llama_token_to_piece(self._vocab, llama_cpp.llama_token(token), buffer, size, 0, special)
            if length >= 0:
                return buffer.raw[:length]
            size = -length

    def describe(self, tokens: Tokens) -> str:
        """Text for people, with special tokens spelled out and each media chunk named once."""
        pieces = (
            self.piece(token, special=True) if self.contains(token) else b"" if token & 1 else b"[media]"
            for token in tokens.tolist()
        )
        return b"".join(pieces).decode(errors="replace")

    def message_starts(self, tokens: Tokens) -> list[int]:
        """Where chat messages after the first begin. Templates close each message with an end-of-turn token."""
        closers = [token for token in np.unique(tokens).tolist() if self.ends_generation(token)]
        starts = []
        for end in np.flatnonzero(np.isin(tokens, closers)).tolist():
            following = enumerate(tokens[end + 1 : end + 1 + _MESSAGE_GAP].tolist(), end + 1)
            starts.append(next((position for position, token in following if self._is_control(token)), end + 1))
        return [start for start in starts if start < len(tokens)]

    def _is_control(self, token: int) -> bool:
        return self.contains(token) and llama_cpp.llama_vocab_is_control(self._vocab, token)


class LlamaHandle:
    """Refers to the `Llama` weakly: a cycle would keep a dropped model in memory until the next collection."""

    def __init__(self, llm: Llama) -> None:
        self._llm = weakref.ref(llm)
        self.vocabulary = Vocabulary(llm)

    @property
    def llm(self) -> Llama:
        llm = self._llm()
        if llm is None:
            raise LlamaKVError("this Llama is closed; load the model again")
        return llm

    @property
    def is_alive(self) -> bool:
        """False while the collector closes a `Llama` that was part of a cycle."""
        return self._llm() is not None

    @property
    def has_fresh_logits(self) -> bool:
        return not self.llm._requires_eval

    def listed_tokens(self) -> Tokens:
        """What the `Llama` believes its context holds."""
        llm = self._llm()
        return as_tokens(llm.input_ids[: llm.n_tokens]) if llm else NO_TOKENS

    def list_tokens(self, tokens: Tokens) -> None:
        """Tell the `Llama` that its context holds `tokens`, with no logits. Media positions get token 0."""
        if llm := self._llm():
            llm._requires_eval = True
            llm.input_ids[: len(tokens)] = np.maximum(tokens, 0)
            llm.n_tokens = len(tokens)

    def sampling_state(self) -> SamplingState:
        return SamplingState(self.llm._sampler, self.llm._seed)

    def set_sampling_state(self, state: SamplingState) -> None:
        self.llm._sampler, self.llm._seed = state  # type: ignore[assignment]
