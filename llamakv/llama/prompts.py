"""Prompts, and what llama-cpp-python would decode for a request, learned by running its own code on a stand-in."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import llama_cpp
from llama_cpp import Llama, llama_chat_format

from llamakv.errors import ContextLengthError
from llamakv.prefix.tokens import Tokens, as_tokens
from llamakv.store.record import Payload

Arguments = dict[str, Any]


class MediaChunk(Protocol):
    tokens: Tokens
    """One for each position."""
    cells: int
    """Under M-RoPE a chunk fills more of the context than it has positions."""

    def encode(self, *, is_private: bool) -> Payload: ...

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


def chat_handler_of(llm: Llama) -> Any:
    chat_format = llm.chat_format or ""
    registered = llama_chat_format.get_chat_completion_handler
    return llm.chat_handler or llm._chat_handlers.get(chat_format) or registered(chat_format)


def chat_formatter_of(llm: Llama) -> llama_chat_format.ChatFormatter | None:
    """The function from messages to text, if that is all there is to the chat handler."""
    handler = chat_handler_of(llm)
    maker = llama_chat_format.chat_formatter_to_chat_completion_handler.__name__
    if not getattr(handler, "__qualname__", "").startswith(maker):
        return None
    formatter: llama_chat_format.ChatFormatter = _captured(handler, "chat_formatter")
    return formatter


def _captured(function: Any, name: str) -> Any:
    return inspect.unwrap(function).__closure__[inspect.unwrap(function).__code__.co_freevars.index(name)].cell_contents


def generate_arguments(llm: Llama, arguments: Arguments) -> Arguments:
    """The arguments that a completion passes to `generate`: its `tokens` and its sampling settings."""

    def run(generate: Callable[..., Any]) -> object:
        unchecked = {"_logits_all": True, "_n_ctx": 2**31}
        stand_in = stand_in_for(llm, generate=generate, set_seed=int, cache=None, verbose=False, **unchecked)
        return next(Llama._create_completion(stand_in, **arguments))

    return first_call(run, "tokens")


def prompt_of(llm: Llama, text_or_tokens: str | list[int]) -> Prompt:
    if isinstance(text_or_tokens, MediaPrompt):
        return text_or_tokens.prompt
    if isinstance(text_or_tokens, str):
        return Prompt(as_tokens(generate_arguments(llm, {"prompt": text_or_tokens})["tokens"]))
    return Prompt(as_tokens(text_or_tokens))


def is_users_criteria(criteria: object) -> bool:
    """A chat template's own stopping criteria only repeat that the end token ends a reply."""
    if not isinstance(criteria, list) or len(criteria) != 1:
        return bool(criteria)
    return not getattr(criteria[0], "__qualname__", "").startswith("Jinja2ChatFormatter.__call__.")
