"""How large a context a prompt gets when nobody has chosen a size, and what to say when it cannot fit."""

from bisect import bisect_left
from functools import cached_property, partial

import llama_cpp

from llamakv.errors import LlamaKVError
from llamakv.llama.identity import context_settings
from llamakv.units import format_size
from llamakv.wrapper.llama import CachedLlama, model_of, runner_of

# Growing costs a new context and a restore, so it goes in large steps, with this much left for the conversation.
_STEP_TOKENS = 4096
_SMALL_STEP_TOKENS = 256
# The rest is for the cache's own copies, llama.cpp's buffers and other programs.
_MEMORY_SHARE = 1 / 2
_LEAST_COUNTED_TOKENS = 2**18


def _rounded_up(tokens: int, step: int) -> int:
    return tokens + -tokens % step


def trained_context(llm: CachedLlama) -> int:
    return int(llama_cpp.llama_model_n_ctx_train(llm.model))


class ContextSizer:
    def __init__(self, llm: CachedLlama, *, may_grow: bool) -> None:
        self._llm = llm
        self._model = model_of(llm)
        self._may_grow = may_grow
        self._trained = trained_context(llm)

    @property
    def most_counted_tokens(self) -> int:
        return max(self._model.context_tokens, self._trained, _LEAST_COUNTED_TOKENS)

    def size_for(self, length: int, at_least: int = 0) -> int:
        """The context for a prompt of this length. It is never smaller than the present one."""
        present = self._model.context_tokens
        wanted = min(max(_rounded_up(length + _STEP_TOKENS, _STEP_TOKENS), at_least), self._trained)
        if not self._may_grow or wanted <= present:
            return present
        sizes = range(present, wanted + 1, _SMALL_STEP_TOKENS)
        return sizes[bisect_left(sizes, True, lo=1, key=lambda size: bool(self._obstacle(size))) - 1]

    def refusal(self, subject: str, length: int) -> LlamaKVError:
        """For a prompt with attachments that is too long even for `size_for` it."""
        if length > self.most_counted_tokens:
            return LlamaKVError(f"{subject} has too many tokens, over {self.most_counted_tokens:,}; attach less")
        size = self.size_for(length)
        problem = f"{subject} has {length:,} tokens, {length - size + 1:,} too many for a context of {size:,}"
        enough = _rounded_up(length + _SMALL_STEP_TOKENS, _SMALL_STEP_TOKENS)
        if length >= self._trained:
            return LlamaKVError(
                f"{problem}; -c {enough} would hold it, but the model was trained for {self._trained:,} at most, "
                "so attach less or choose another model"
            )
        enough = min(enough, self._trained)
        obstacle = self._obstacle(enough) if self._may_grow else None
        return LlamaKVError(f"{problem}; -c {enough} would hold it{f', but {obstacle}' if obstacle else ''}")

    def _obstacle(self, size: int) -> str | None:
        settings_at = partial(context_settings, self._llm, self._model.family)
        if settings_at(size) != settings_at(self._model.context_tokens):
            return "this model computes differently at that size, so nothing cached so far would be reused"
        if (needed := size * self._bytes_per_token) > self._spare_bytes:
            return f"it needs {format_size(needed)} of memory, where {format_size(self._spare_bytes)} can be spared"
        return None

    @cached_property
    def _spare_bytes(self) -> int:
        import psutil

        # Mapped weights count as available, but every token reads them all.
        available = psutil.virtual_memory().available - llama_cpp.llama_model_size(self._llm.model)
        return max(0, int(available * _MEMORY_SHARE))

    @cached_property
    def _bytes_per_token(self) -> int:
        """Measured, since headers do not say which layers keep KV, or in what form."""
        runner, sizes = runner_of(self._llm), []
        if (live := runner.live) is None:
            return 0
        has_full_window = self._model.context_params.swa_full

        def measure() -> None:
            live.clear()
            for _ in range(2):
                live.decode([0])
                sizes.append(live.memory.sequence_bytes() - (0 if has_full_window else live.memory.window_bytes()))
            live.clear()

        runner.between_calls(measure)
        return sizes[1] - sizes[0]
