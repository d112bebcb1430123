"""What llamakv raises for bad input."""


class LlamaKVError(ValueError):
    """A request that cannot be met. The message is one line that names the cause and the fix."""


class ContextLengthError(LlamaKVError):
    def __init__(self, prompt_tokens: int, context_tokens: int) -> None:
        super().__init__(prompt_tokens, context_tokens)
        self.prompt_tokens, self.context_tokens = prompt_tokens, context_tokens

    def __str__(self) -> str:
        return (
            f"the prompt has {self.prompt_tokens:,} tokens and the context holds {self.context_tokens:,}; "
            "shorten it or raise the context size (-c, n_ctx)"
        )


class UnavailableError(LlamaKVError):
    """The request is sound, but its model is closed or cannot be loaded."""
