"""Ties the states in a state cache to the `Llama` that made them, so that no other model is given one."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np
from llama_cpp import Llama, LlamaState

from llamakv.llama.family import family_of, rewinds_into_window
from llamakv.llama.handle import current_seed, keeps_all_logits
from llamakv.llama.identity import ModelIdentity
from llamakv.llama.log import failed_steps
from llamakv.prefix.identity import Identity
from llamakv.store.store import Store

Fields = dict[str, Any]
# A loaded state that shares less than this with the next prompt is dropped, so that caching can go on.
WORTH_KEEPING_TOKENS = 32

_announced_user: ContextVar[Llama | None] = ContextVar("llamakv state cache user", default=None)


@contextmanager
def used_by(llm: Llama) -> Iterator[None]:
    """Tells a state cache that it is used on behalf of `llm` inside the block."""
    token = _announced_user.set(llm)
    try:
        yield
    finally:
        _announced_user.reset(token)


def calling_llama(cache: object) -> Llama | None:
    """Returns the `Llama` that is using `cache` in this very call, or None if a program is using it as a mapping.

    A `Llama` passes its cache nothing but tokens, and several can share one cache, so only the call stack tells.
    """
    if announced := _announced_user.get():
        return announced
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and isinstance(caller := frame.f_locals.get("self"), Llama):
            # The program's own cache class may stand between the two. A callback may use another cache for itself.
            return caller if code.co_name == "_create_completion" or caller.cache is cache else None
        frame = frame.f_back
    return None


class Unbound:
    """For a cache that is used as a plain mapping: states come back as they went in."""

    def identity(self) -> Identity | None:
        return None

    def scope(self) -> object | None:
        """Returns what keeps these states apart from others, or None if nothing may be stored or served."""
        return "unbound"

    def serves(self, tokens: int) -> bool:
        return True

    def to_fields(self, state: LlamaState) -> Fields:
        names = ("input_ids", "scores", "n_tokens", "llama_state", "llama_state_size", "seed")
        return {name: getattr(state, name) for name in names}

    def to_state(self, fields: Fields) -> LlamaState:
        return LlamaState(**fields)


class Bound(Unbound):
    """For the states of one `Llama`. They are kept under its identity, without the scores that it never reads."""

    def __init__(self, llm: Llama, store: Store) -> None:
        # The Llama refers to its cache, and a cycle would keep a dropped model in memory.
        self._llm: Callable[[], Llama | None] = weakref.ref(llm)
        self._model = ModelIdentity(llm, family_of(llm), store, llm.n_ctx())
        self._context_tokens = llm.n_ctx()
        self._keeps_scores = keeps_all_logits(llm) and len(llm.scores) >= llm.n_ctx()
        self._shape = [self._keeps_scores, llm.context_params.n_seq_max]
        self._sound_at: tuple[int, int, int] | None = None
        """The counts of `_interference` when the context was last known to hold only what its identity says."""
        if self._model.watch.is_watched_from_start:
            self._sound_at = (0, 0, failed_steps())
        self._sound_if_loaded: tuple[int, int, int] | None = None
        """The counts that there will be if the `Llama` loads the state that it was last given."""
        # After `load_state`, decoding recycles cells outside the window even with `swa_full`.
        self._is_unsafe = rewinds_into_window(llm)
        if self._is_unsafe:
            store.faults.warn(
                "window", "a Llama cannot rewind the states of a sliding-window model, so none are kept; use wrap()"
            )

    def identity(self) -> Identity | None:
        # A wrapped Llama can change its adapters and has a namespace, and its own cache knows both.
        if runner := getattr(self._llm(), "_llamakv", None):
            identity: Identity | None = runner.model.identity()
            return identity
        return self._model.of_own_context(self._model.initial_adapters)

    def scope(self) -> object | None:
        identity = self.identity()
        return [identity.key, self._shape] if identity and not self._is_unsafe else None

    def serves(self, tokens: int) -> bool:
        return tokens <= self._context_tokens

    def begin_call(self, llm: Llama, prompt: Sequence[int]) -> None:
        """Takes note of the context at the start of a completion, when the `Llama` looks its prompt up.

        If the context's KV cannot be vouched for, the prompt starts afresh, unless the program means to go on from it.
        """
        if self._is_unsafe:
            return
        self._model.probe_once(llm)
        if llm.n_tokens and not self.is_sound():
            shared = Llama.longest_token_prefix(llm.input_ids[: llm.n_tokens].tolist(), prompt)
            was_loaded = self._model.watch.counts.loaded_states != (self._sound_at[1] if self._sound_at else 0)
            # A vision handler decodes its whole prompt by itself, before the lookup.
            is_prepared = shared == len(prompt) == llm.n_tokens and llm.chat_handler is not None
            if not (is_prepared or (was_loaded and shared >= min(llm.n_tokens - 1, WORTH_KEEPING_TOKENS))):
                llm.reset()
        if not llm.n_tokens:
            self._sound_at = self._interference()

    def note_hit(self) -> None:
        changes, loaded_states, failures = self._interference()
        self._sound_if_loaded = (changes, loaded_states + 1, failures)

    def is_sound(self) -> bool:
        """Returns whether the context's state may be stored.

        It may not if part of it was computed under other adapters, came from elsewhere, or is from a failed step.
        """
        now = self._interference()
        if now == self._sound_if_loaded:
            self._sound_at = now
        self._sound_if_loaded = None
        return now == self._sound_at

    def to_fields(self, state: LlamaState) -> Fields:
        # `Llama` matches prompts against all of `input_ids`, so what lies beyond its tokens must match none.
        input_ids = state.input_ids.copy()
        input_ids[state.n_tokens :] = -1
        scores = state.scores if self._keeps_scores else np.zeros((1, 1), np.single)
        return super().to_fields(state) | {"input_ids": input_ids, "scores": scores}

    def to_state(self, fields: Fields) -> LlamaState:
        # `Llama` adopts this array whole, and the state may be from a context of another size.
        input_ids = np.full(self._context_tokens, -1, np.intc)
        input_ids[: fields["n_tokens"]] = fields["input_ids"][: fields["n_tokens"]]
        llm = self._llm()
        return super().to_state(fields | {"input_ids": input_ids, "seed": current_seed(llm) if llm else fields["seed"]})

    def _interference(self) -> tuple[int, int, int]:
        return self._model.watch.counts.changes, self._model.watch.counts.loaded_states, failed_steps()
