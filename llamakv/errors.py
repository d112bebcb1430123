"""The exceptions that llamakv raises. A fault of the cache raises none: it costs a miss."""


class LlamaKVError(ValueError):
    """A request that cannot be met. The message is one line that names the cause and the fix."""


class ContextLengthError(LlamaKVError):
    """The prompt does not fit in the context. Without `is_exact`, counting stopped at `prompt_tokens`."""

    def __init__(self, prompt_tokens: int, context_tokens: int, is_exact: bool = True) -> None:
        super().__init__(prompt_tokens, context_tokens, is_exact)
        self.prompt_tokens = prompt_tokens
        self.context_tokens = context_tokens
        self.is_exact = is_exact

    def __str__(self) -> str:
        return (
            f"the prompt has {'' if self.is_exact else 'at least '}{self.prompt_tokens:,} tokens and the context holds "
            f"{self.context_tokens:,}; shorten it or raise the context size (-c, n_ctx)"
        )


class ContextCreationError(LlamaKVError):
    """llama.cpp could not make a context, most often for lack of memory."""


class ProjectorError(LlamaKVError):
    """A multimodal projector does not load with its model."""


class UnavailableError(LlamaKVError):
    """The request is sound, but its model is closed or cannot be loaded."""
