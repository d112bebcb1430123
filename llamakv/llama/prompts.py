"""What llama-cpp-python would decode for a request, learned by running its own code on a stand-in `Llama`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from llama_cpp import Llama, llama_chat_format

from llamakv.errors import LlamaKVError
from llamakv.prefix.tokens import Tokens, as_tokens

Arguments = dict[str, Any]


class MediaChunk(Protocol):
    extra_cells: int
    """Under M-RoPE a chunk fills more of the context than it has positions."""

    def decode(self, llm: Llama, position: int) -> None:
        """Append the chunk to sequence 0."""


@dataclass
class Prompt:
    tokens: Tokens
    media: dict[int, MediaChunk] = field(default_factory=dict)

    @property
    def cells(self) -> int:
        return len(self.tokens) + sum(chunk.extra_cells for chunk in self.media.values())

    def check_fits(self, context_tokens: int) -> None:
        if self.cells >= context_tokens:
            raise LlamaKVError(
                f"the prompt has {self.cells:,} tokens and the context holds {context_tokens:,}; "
                "shorten it or raise the context size (-c, n_ctx)"
            )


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


def _stop_at(first_parameter: str) -> Callable[..., None]:
    def stop(*positional: Any, **arguments: Any) -> None:
        raise _Reached(arguments | dict(zip([first_parameter], positional, strict=False)))

    return stop


def _arguments_reaching(run: Callable[[], object]) -> Arguments:
    try:
        run()
    except _Reached as reached:
        return reached.arguments
    raise ValueError("the chat handler answered without asking the model for a completion")


def chat_handler_of(llm: Llama) -> Any:
    chat_format = llm.chat_format or ""
    registered = llama_chat_format.get_chat_completion_handler
    return llm.chat_handler or llm._chat_handlers.get(chat_format) or registered(chat_format)


def has_plain_chat_handler(llm: Llama) -> bool:
    """Whether a chat call is one rendered prompt and one completion."""
    name = getattr(chat_handler_of(llm), "__qualname__", "")
    return name.startswith(llama_chat_format.chat_formatter_to_chat_completion_handler.__name__)


def completion_arguments(run_chat: Callable[[Callable[..., Any]], object]) -> Arguments:
    """The arguments of the first completion that a chat call makes, given the function to make it with."""
    return _arguments_reaching(lambda: run_chat(_stop_at("prompt")))


def run_chat_with(llm: Llama, arguments: Arguments, create_completion: Callable[..., Any]) -> Any:
    stand_in = stand_in_for(llm, create_completion=create_completion)
    return Llama.create_chat_completion(stand_in, **arguments)


def generate_arguments(llm: Llama, arguments: Arguments) -> Arguments:
    """The arguments that a completion passes to `generate`: its `tokens` and its sampling settings."""
    stand_in = stand_in_for(
        llm,
        generate=_stop_at("tokens"),
        set_seed=lambda seed: None,
        cache=None,
        verbose=False,
        _logits_all=True,
        _n_ctx=2**31,
    )
    return _arguments_reaching(lambda: next(Llama._create_completion(stand_in, **arguments)))


def prompt_of(llm: Llama, text_or_tokens: str | list[int]) -> Prompt:
    if isinstance(text_or_tokens, MediaPrompt):
        return text_or_tokens.prompt
    return Prompt(as_tokens(generate_arguments(llm, {"prompt": text_or_tokens})["tokens"]))


def template_stop_tokens(criteria: object) -> list[int] | None:
    """The tokens that `criteria` stop on, if they are none or just a chat template's. None: they are the user's."""
    if not criteria:
        return []
    if not isinstance(criteria, list) or len(criteria) != 1:
        return None
    if not getattr(criteria[0], "__qualname__", "").startswith("Jinja2ChatFormatter.__call__."):
        return None
    return sorted(inspect.getclosurevars(criteria[0]).nonlocals["self"].stop_token_ids)


def grammar_source(grammar: Any) -> list[str]:
    return [grammar._grammar, grammar._root]


def as_chat_completion(completion: Any, chat_arguments: Arguments) -> Any:
    """What a plain chat handler makes of its finished completion."""
    chosen, tools = chat_arguments.get("tool_choice"), chat_arguments.get("tools") or chat_arguments.get("functions")
    if isinstance(legacy := chat_arguments.get("function_call"), dict):
        chosen = {"function": legacy}
    if isinstance(chosen, dict) and tools:
        return llama_chat_format._convert_completion_to_chat_function(chosen["function"]["name"], completion, False)
    return llama_chat_format._convert_completion_to_chat(completion)
