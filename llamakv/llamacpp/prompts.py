"""Prompts, and what llama-cpp-python would decode for a request, learned by running its own code on a stand-in."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import jinja2
import llama_cpp
from llama_cpp import Llama, llama_chat_format

from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.tokens import Tokens, as_tokens
from llamakv.cache.store.entry import Payload
from llamakv.errors import ContextLengthError

Arguments = dict[str, Any]

# A decorator copies a function's name, but not its code.
_FORMATTER_HANDLER_CODE = cast(
    Any, llama_chat_format.chat_formatter_to_chat_completion_handler(llama_chat_format.format_chatml)
).__code__
_COUNTED_BYTES = 16 * 1024
_USUAL_TOKEN_BYTES = 4
_TOKENS_ADDED_BY_A_CUT = 64
_TOKENS_ADDED_AT_AN_EDGE = 4
_formatter_lock = threading.Lock()


class MediaChunk(Protocol):
    tokens: Tokens
    """One for each position."""
    cells: int
    """Under M-RoPE a chunk fills more of the context than it has positions."""

    def encode(self, namespace: str, writer: WriteOrigin | None) -> Payload: ...

    def decode(self, encoding: Payload, context: llama_cpp.llama_context_p, sequence: int, position: int) -> None: ...


@dataclass
class Prompt:
    tokens: Tokens
    media: dict[int, MediaChunk] = field(default_factory=dict)

    @property
    def cells(self) -> int:
        return self.cells_before(len(self.tokens))

    def cells_before(self, position: int) -> int:
        if not self.media:
            return position
        return position + sum(each.cells - len(each.tokens) for start, each in self.media.items() if start < position)

    def text_end(self, position: int, end: int) -> int:
        """Where text that starts at `position` meets media, or else `end`."""
        return min([end, *(start for start in self.media if start > position)])

    def check_fits(self, context_tokens: int) -> None:
        if self.cells >= context_tokens:
            raise ContextLengthError(self.cells, context_tokens)


class MediaPrompt(list[int]):
    """Passes for a token list in `create_completion`, with token 0 wherever there is media."""

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(prompt.tokens.clip(0).tolist())
        self.prompt = prompt


class _StandIn:
    def __init__(self, real: object, replacements: dict[str, Any]) -> None:
        self.__dict__.update(replacements, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def stand_in_for(real: object, **replacements: Any) -> Any:
    """An object that answers as `real` does, except for the attributes given here."""
    return _StandIn(real, replacements)


class _Reached(BaseException):
    """Not an Exception, so that no handler's fallback catches it."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments


def first_call(run: Callable[[Callable[..., Any]], object], first_parameter: str) -> Arguments:
    """The arguments with which `run` first calls the function that it is given. That call ends it."""

    def stop(*positional: Any, **arguments: Any) -> None:
        raise _Reached(arguments | dict(zip([first_parameter], positional, strict=False)))

    try:
        run(stop)
    except _Reached as reached:
        return reached.arguments
    raise ValueError("the chat handler answered without asking the model for a completion")


@contextmanager
def tolerating_bad_templates() -> Iterator[None]:
    """Let a `Llama` that is made inside load a GGUF whose chat templates Jinja cannot compile.

    `Llama` compiles them all, used or not, and has no argument to skip that. llamakv compiles the one that it uses.
    """
    formatter_class: Any = llama_chat_format.Jinja2ChatFormatter
    with _formatter_lock:
        stock = formatter_class.__init__

        def tolerant(*arguments: Any, **options: Any) -> None:
            with suppress(jinja2.TemplateSyntaxError, SyntaxError, RecursionError):
                stock(*arguments, **options)

        formatter_class.__init__ = tolerant
        try:
            yield
        finally:
            formatter_class.__init__ = stock


def chat_handler_of(llm: Llama) -> Any:
    chat_format = llm.chat_format or ""
    registered = llama_chat_format.get_chat_completion_handler
    return llm.chat_handler or llm._chat_handlers.get(chat_format) or registered(chat_format)


def chat_formatter_of(llm: Llama) -> llama_chat_format.ChatFormatter | None:
    """The function from messages to text, if that is all there is to the chat handler."""
    handler = chat_handler_of(llm)
    if getattr(handler, "__code__", None) is not _FORMATTER_HANDLER_CODE:
        return None
    formatter: llama_chat_format.ChatFormatter = inspect.getclosurevars(handler).nonlocals["chat_formatter"]
    return formatter


def generate_arguments(llm: Llama, arguments: Arguments) -> Arguments:
    """The arguments that a completion passes to `generate`: its `tokens` and its sampling settings."""

    def run(generate: Callable[..., Any]) -> object:
        unchecked = {"_logits_all": True, "_n_ctx": 2**31}
        # `Llama` would end a text prompt with the separator token of any model that has one. llama.cpp does not.
        model = stand_in_for(llm._model, token_sep=lambda: -1)
        stand_in = stand_in_for(
            llm, generate=generate, set_seed=int, cache=None, verbose=False, _model=model, **unchecked
        )
        return next(Llama._create_completion(stand_in, **arguments))

    return first_call(run, "tokens")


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
        tokens += (
            len(llm.tokenize(text[start:end].decode(errors="ignore").encode(), add_bos=False, special=True)) - added
        )
        start = end
        if tokens >= context_tokens:
            raise ContextLengthError(tokens, context_tokens, is_exact=False)


def prompt_of(llm: Llama, text_or_tokens: str | list[int], context_tokens: int) -> Prompt:
    if isinstance(text_or_tokens, MediaPrompt):
        return text_or_tokens.prompt
    if isinstance(text_or_tokens, str):
        check_length(llm, text_or_tokens.encode(), context_tokens)
        return Prompt(as_tokens(generate_arguments(llm, {"prompt": text_or_tokens})["tokens"]))
    return Prompt(as_tokens(text_or_tokens))


def is_users_criteria(criteria: object) -> bool:
    """A chat template's own stopping criteria only repeat that the end token ends a reply."""
    if not isinstance(criteria, list) or len(criteria) != 1:
        return bool(criteria)
    return not getattr(criteria[0], "__qualname__", "").startswith("Jinja2ChatFormatter.__call__.")
