"""`Prompt`: the tokens that a request decodes, with any images and audio among them, and the checks of its length."""

from dataclasses import dataclass, field
from typing import Protocol

import llama_cpp
from llama_cpp import Llama

from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.tokens import Tokens, as_tokens
from llamakv.cache.store.entry import Payload
from llamakv.errors import ContextLengthError
from llamakv.llamacpp.stock import generate_arguments

# A long text is counted in parts of this size. Cutting it adds tokens, which are taken off again generously.
_COUNTED_BYTES = 16 * 1024
_USUAL_TOKEN_BYTES = 4
_TOKENS_ADDED_BY_A_CUT = 64
_TOKENS_ADDED_AT_AN_EDGE = 4


@dataclass
class Prompt:
    """A sequence of tokens, in which each image or audio clip stands as a run of negative numbers."""

    tokens: Tokens
    media: "dict[int, MediaChunk]" = field(default_factory=dict)
    """The images and audio clips, by the position at which each starts."""

    @property
    def cells(self) -> int:
        """The number of KV cells that the prompt fills. Only under M-RoPE is this more than its length."""
        return self.cells_before(len(self.tokens))

    def cells_before(self, position: int) -> int:
        """Return the number of KV cells that the tokens before `position` fill."""
        if not self.media:
            return position
        return position + sum(each.cells - len(each.tokens) for start, each in self.media.items() if start < position)

    def text_end(self, position: int, end: int) -> int:
        """Return where the text that starts at `position` meets media, or `end` if that comes first."""
        return min([end, *(start for start in self.media if start > position)])

    def check_fits(self, context_tokens: int) -> None:
        """Raise `ContextLengthError` unless a context of this size holds the prompt and one token more."""
        if self.cells >= context_tokens:
            raise ContextLengthError(self.cells, context_tokens)


class MediaChunk(Protocol):
    """One image or audio clip of a prompt. `media.py` implements this."""

    tokens: Tokens
    """The negative numbers that stand for the chunk, one for each of its positions."""
    cells: int
    """The number of KV cells that the chunk fills. Under M-RoPE, that is more than it has positions."""

    def encode(self, namespace: str, origin: WriteOrigin | None) -> Payload:
        """Return the projector's output for the chunk, from the cache if possible. With a `origin`, store it there."""

    def decode(self, encoding: Payload, context: llama_cpp.llama_context_p, sequence: int, position: int) -> None:
        """Decode the result of `encode` into a sequence, starting at `position`."""


class MediaPrompt(list[int]):
    """A `Prompt` that passes for a list of tokens in `create_completion`. The list has 0 wherever there is media."""

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(prompt.tokens.clip(0).tolist())
        self.prompt = prompt


def prompt_of(llm: Llama, text_or_tokens: str | list[int], context_tokens: int) -> Prompt:
    """Return the `Prompt` for a completion's `prompt` argument. Text is tokenized as a `Llama`'s completion does."""
    if isinstance(text_or_tokens, MediaPrompt):
        return text_or_tokens.prompt
    if isinstance(text_or_tokens, str):
        check_length(llm, text_or_tokens.encode(), context_tokens)
        return Prompt(as_tokens(generate_arguments(llm, {"prompt": text_or_tokens})["tokens"]))
    return Prompt(as_tokens(text_or_tokens))


def check_length(llm: Llama, text: bytes, context_tokens: int) -> None:
    """Refuse text that is far too long, for about the cost of tokenizing one context's worth.

    Tokenizing it whole would take hundreds of bytes for each token, and time that is quadratic in its special tokens.
    """
    if len(text) <= max(_COUNTED_BYTES, _USUAL_TOKEN_BYTES * context_tokens):
        return
    if type(llm).tokenize is not Llama.tokenize:  # An override may shorten it.
        return
    tokens = start = 0
    while start < len(text):
        end = start + _COUNTED_BYTES
        # Before a word or a tag, a cut hardly changes the tokens.
        edge = max(text.rfind(opening, end - _COUNTED_BYTES // 16, end) for opening in (b" ", b"<", b"["))
        end, added = (edge, _TOKENS_ADDED_AT_AN_EDGE) if edge > 0 else (end, _TOKENS_ADDED_BY_A_CUT)
        part = text[start:end].decode(errors="ignore").encode()
        tokens += len(llm.tokenize(part, add_bos=False, special=True)) - added
        start = end
        if tokens >= context_tokens:
            raise ContextLengthError(tokens, context_tokens, is_exact=False)
