"""A sampler of its own for each row of a batch, built as `Llama` builds its one."""

import ctypes
import inspect
import math
from collections.abc import Callable
from typing import Any

import llama_cpp
import numpy as np
import numpy.typing as npt
from llama_cpp import Llama, LogitsProcessorList

from llamakv.errors import LlamaKVError
from llamakv.llama.prompts import Arguments, grammar_source, stand_in_for
from llamakv.llama.shared_context import SharedContext

_SAMPLER_PARAMETERS = frozenset(inspect.signature(Llama._init_sampler).parameters)
_CANDIDATE = np.dtype([("id", np.intc), ("logit", np.single), ("p", np.single)])
TokenIds = npt.NDArray[np.intc]
Logits = npt.NDArray[np.single]


class RowSampler:
    def __init__(self, llm: Llama, arguments: Arguments, seed: int) -> None:
        settings = {name: value for name, value in arguments.items() if name in _SAMPLER_PARAMETERS}
        self._failures: list[BaseException] = []
        if settings.get("logits_processor") is not None:
            settings["logits_processor"] = [
                _reporting(LogitsProcessorList(settings["logits_processor"]), self._failures)
            ]
        check_grammar(llm, settings.get("grammar"))
        self._has_grammar = settings.get("grammar") is not None
        self._stand_in = stand_in_for(llm, _seed=seed, _input_ids=None)
        self._sampler = Llama._init_sampler(self._stand_in, **settings)

    def sample(self, context: SharedContext, output: int, input_ids: TokenIds) -> int:
        self._stand_in._input_ids = input_ids
        token = (
            self._sample_legal(context, output) if self._has_grammar else self._sampler.sample(context.internal, output)
        )
        if self._failures:
            raise self._failures.pop()
        return int(token)

    def _sample_legal(self, context: SharedContext, output: int) -> int:
        """llama.cpp's own sampling takes some token even when the grammar allows none, and then aborts."""
        logits = context.logits(output)
        candidates = np.zeros(len(logits), _CANDIDATE)
        candidates["id"], candidates["logit"] = np.arange(len(logits)), logits
        array = llama_cpp.llama_token_data_array(
            candidates.ctypes.data_as(llama_cpp.llama_token_data_p), len(logits), -1, False
        )
        llama_cpp.llama_sampler_apply(self._sampler.sampler, ctypes.byref(array))
        if not 0 <= array.selected < array.size or not math.isfinite(array.data[array.selected].logit):
            raise LlamaKVError("the grammar or schema allows no token that the model may give here")
        token = int(array.data[array.selected].id)
        self._sampler.accept(token)
        return token


def _reporting(processor: LogitsProcessorList, failures: list[BaseException]) -> Callable[[TokenIds, Logits], Logits]:
    """llama.cpp calls processors through ctypes, which prints their exceptions and goes on."""

    def process(input_ids: TokenIds, logits: Logits) -> Logits:
        try:
            return processor(input_ids, logits)
        except BaseException as failure:
            failures.append(failure)
            return logits

    return process


def check_grammar(llm: Llama, grammar: Any) -> None:
    """`Llama` would put the null sampler of a bad grammar into its chain, and crash on it."""
    if grammar is None:
        return
    text, root = grammar_source(grammar)
    sampler = llama_cpp.llama_sampler_init_grammar(llm._model.vocab, text.encode(), root.encode())
    if not sampler:
        raise LlamaKVError("llama.cpp cannot parse the grammar; it needs valid GBNF with a rule named root")
    llama_cpp.llama_sampler_free(sampler)
