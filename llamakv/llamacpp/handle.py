"""Reads and writes the private state of a `Llama`, which the cache must keep in step with the context."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import llama_cpp
import numpy as np
import numpy.typing as npt
from llama_cpp import Llama

from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, as_tokens
from llamakv.errors import UnavailableError

Logits = npt.NDArray[np.single]
CLOSED = "this Llama is closed; load the model again"


class SamplingState(NamedTuple):
    """The sampler and the seed of a running `generate`, which a suspended stream needs back."""

    sampler: object
    seed: int


class LlamaHandle:
    """A weak reference to a `Llama`, with access to its own record of what its context holds.

    A strong reference would make a cycle, which keeps a dropped model in memory until the next collection.
    """

    def __init__(self, llm: Llama) -> None:
        self._llm = weakref.ref(llm)

    @property
    def llm(self) -> Llama:
        llm = self._llm()
        if llm is None:
            raise UnavailableError(CLOSED)
        return llm

    @property
    def is_alive(self) -> bool:
        """Whether the `Llama` still exists. It does not while the collector closes one that was part of a cycle."""
        return self._llm() is not None

    @property
    def has_fresh_logits(self) -> bool:
        """Whether the context has the logits that follow its last token, so that it can be sampled from."""
        return not self.llm._requires_eval

    def listed_tokens(self) -> Tokens:
        """Return the tokens that the `Llama` believes its context holds."""
        llm = self._llm()
        return as_tokens(llm.input_ids[: llm.n_tokens]) if llm else NO_TOKENS

    def list_tokens(self, tokens: Tokens) -> None:
        """Tell the `Llama` that its context holds `tokens`, with no logits. Media positions get token 0."""
        if llm := self._llm():
            llm._requires_eval = True
            llm.input_ids[: len(tokens)] = np.maximum(tokens, 0)
            llm.n_tokens = len(tokens)

    def list_decoded(self, tokens: Tokens, logits: Logits) -> None:
        """Tell the `Llama` of tokens that its context holds already, as if it had just decoded them."""
        llm = self.llm
        llm.input_ids[llm.n_tokens : llm.n_tokens + len(tokens)] = tokens
        llm.n_tokens += len(tokens)
        # The step may have had several outputs. A sampler reads the last of them, and other code the first.
        logits_at(llm.ctx, -1, len(logits))[:] = logits
        _floats_at(ctypes.addressof(llama_cpp.llama_get_logits(llm.ctx).contents), len(logits))[:] = logits
        llm._requires_eval = False

    def sampling_state(self) -> SamplingState:
        return SamplingState(self.llm._sampler, self.llm._seed)

    def set_sampling_state(self, state: SamplingState) -> None:
        self.llm._sampler, self.llm._seed = state  # type: ignore[assignment]


def on_close(llm: Llama, callback: Callable[[], None]) -> None:
    """Run `callback` when `llm` closes, while its context still exists."""
    llm._stack.callback(callback)


def can_close(llm: Llama) -> bool:
    """Return whether the stock `close` would work. It does not on a `Llama` whose stock `__init__` never ran."""
    return hasattr(llm, "_stack")


def is_closed(llm: Llama) -> bool:
    return llm._ctx.ctx is None


def has_lora(llm: Llama) -> bool:
    """Return whether `lora_path` was loaded. `Llama` compares a null pointer with None, and so misses a failure."""
    return bool(llm._lora_adapter)


def current_seed(llm: Llama) -> int:
    return llm._seed


def overrides_eval(llm: Llama) -> bool:
    """Return whether the program has replaced `eval`. The wrapper's own `eval` bears the stock method's name."""
    return getattr(llm.eval, "__qualname__", None) != Llama.eval.__qualname__


def keeps_all_logits(llm: Llama) -> bool:
    """Return whether `llm.scores` gets a row for every token, as with `logits_all=True`."""
    return llm._logits_all


@contextmanager
def timings_if_verbose(llm: Llama) -> Iterator[None]:
    """Print llama.cpp's timings for the block if the `Llama` is verbose, as a stock completion does."""
    if llm.verbose:
        llm._ctx.reset_timings()
    yield
    if llm.verbose:
        llm._ctx.print_timings()


def logits_at(context: llama_cpp.llama_context_p, output: int, vocabulary_size: int) -> Logits:
    """Return the logits after one token of the last batch, as a view that the next decode overwrites.

    `output` is the token's index in the batch, or -1 for the last token that has logits.
    """
    return _floats_at(ctypes.addressof(llama_cpp.llama_get_logits_ith(context, output).contents), vocabulary_size)


@functools.lru_cache(maxsize=256)
def _floats_at(address: int, count: int) -> Logits:
    return np.frombuffer(memoryview((ctypes.c_float * count).from_address(address)), np.single)
