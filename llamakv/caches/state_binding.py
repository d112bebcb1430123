"""What a `LlamaState` cache gains from knowing its model."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from llama_cpp import Llama, LlamaState

from llamakv.engine.family import rewinds_into_window
from llamakv.engine.handle import current_seed, keeps_all_logits
from llamakv.engine.identity import ModelIdentity
from llamakv.errors import LlamaKVError
from llamakv.prefix.identity import Identity
from llamakv.store.store import Store

Fields = dict[str, Any]


class Unbound:
    """No model: states come back as they went in."""

    def identity(self) -> Identity | None:
        return None

    def scope(self) -> object | None:
        """What keeps these states apart from others. None: nothing may be stored or served."""
        return "unbound"

    def serves(self, tokens: int) -> bool:
        return True

    def to_fields(self, state: LlamaState) -> Fields:
        names = ("input_ids", "scores", "n_tokens", "llama_state", "llama_state_size", "seed")
        return {name: getattr(state, name) for name in names}

    def to_state(self, fields: Fields) -> LlamaState:
        return LlamaState(**fields)


class Bound(Unbound):
    def __init__(self, llm: Llama, store: Store) -> None:
        if not isinstance(llm, Llama):
            raise LlamaKVError(f"model is a {type(llm).__name__}; give the Llama that this cache is set on")
        # The Llama refers to its cache, and a cycle would keep a dropped model in memory.
        self._llm: Callable[[], Llama | None] = weakref.ref(llm)
        self._model = ModelIdentity(llm, store)
        self._context_tokens = llm.n_ctx()
        self._keeps_scores = keeps_all_logits(llm) and len(llm.scores) >= llm.n_ctx()
        self._shape = [self._keeps_scores, llm.context_params.n_seq_max]
        # After `load_state`, decoding recycles cells outside the window even with `swa_full`.
        self._is_unsafe = rewinds_into_window(llm)
        if self._is_unsafe:
            store.faults.warn(
                "window", "states give wrong answers on a sliding-window model, so none are kept; use wrap()"
            )

    def identity(self) -> Identity | None:
        # A wrapped Llama can change its adapters and has a namespace, and its own cache knows both.
        if session := getattr(self._llm(), "_llamakv", None):
            identity: Identity | None = session.identity()
            return identity
        return self._model.under(self._model.initial_adapters)

    def scope(self) -> object | None:
        identity = self.identity()
        return [identity.key, self._shape] if identity and not self._is_unsafe else None

    def serves(self, tokens: int) -> bool:
        return tokens <= self._context_tokens

    def to_fields(self, state: LlamaState) -> Fields:
        scores = state.scores if self._keeps_scores else np.zeros((1, 1), np.single)
        return super().to_fields(state) | {"input_ids": state.input_ids[: state.n_tokens], "scores": scores}

    def to_state(self, fields: Fields) -> LlamaState:
        # `Llama` adopts this array whole and matches prompts against all of it, so the padding matches no token.
        input_ids = np.full(self._context_tokens, -1, np.intc)
        input_ids[: fields["n_tokens"]] = fields["input_ids"]
        llm = self._llm()
        return super().to_state(fields | {"input_ids": input_ids, "seed": current_seed(llm) if llm else fields["seed"]})
