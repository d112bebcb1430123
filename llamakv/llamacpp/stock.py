"""Learns what llama-cpp-python's own ("stock") code would do, mostly by running it on stand-ins.

A wrapped `Llama` must decode just the prompt that a plain one would. So llamakv does not copy the code that builds
prompts. It runs that code on a stand-in for the `Llama` (`stand_in_for`), and stops it where it would begin to decode
(`first_call`).
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import jinja2
from llama_cpp import Llama, llama_chat_format

Arguments = dict[str, Any]


# Every handler that only formats has the code of this one. A decorator copies a function's name, but not its code.
_FORMATTER_HANDLER: Any = llama_chat_format.chat_formatter_to_chat_completion_handler(llama_chat_format.format_chatml)


_formatter_lock = threading.Lock()


def stand_in_for(real: object, **replacements: Any) -> Any:
    """Return an object that answers as `real` does, except for the attributes that are given here."""
    return _StandIn(real, replacements)


class _StandIn:
    def __init__(self, real: object, replacements: dict[str, Any]) -> None:
        self.__dict__.update(replacements, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def first_call(run: Callable[[Callable[..., Any]], object], first_parameter: str) -> Arguments:
    """Return the arguments with which `run` first calls the function that it is given. That call ends `run`.

    A positional argument is returned under the name `first_parameter`.
    """

    def stop(*positional: Any, **arguments: Any) -> None:
        raise _Reached(arguments | dict(zip([first_parameter], positional, strict=False)))

    try:
        run(stop)
    except _Reached as reached:
        return dict(reached.args[0])
    raise ValueError("the chat handler answered without asking the model for a completion")


class _Reached(BaseException):
    """The signal that ends a run of `first_call`. It is no `Exception`, so that no handler's fallback catches it."""


def generate_arguments(llm: Llama, arguments: Arguments) -> Arguments:
    """Return what a stock completion with these arguments passes to `generate`: `tokens`, and sampling settings."""

    def run(generate: Callable[..., Any]) -> object:
        unchecked = {"_logits_all": True, "_n_ctx": 2**31}  # The callers check the length and `logprobs` themselves.
        # `Llama` would end a text prompt with the separator token of any model that has one. llama.cpp does not.
        model = stand_in_for(llm._model, token_sep=lambda: -1)
        stand_in = stand_in_for(
            llm, generate=generate, set_seed=int, cache=None, verbose=False, _model=model, **unchecked
        )
        return next(Llama._create_completion(stand_in, **arguments))

    return first_call(run, "tokens")


def chat_handler_of(llm: Llama) -> Any:
    """Return the handler that `create_chat_completion` would use."""
    chat_format = llm.chat_format or ""
    registered = llama_chat_format.get_chat_completion_handler
    return llm.chat_handler or llm._chat_handlers.get(chat_format) or registered(chat_format)


def chat_formatter_of(llm: Llama) -> llama_chat_format.ChatFormatter | None:
    """Return the chat handler's function from messages to text, or None if the handler does more than that."""
    handler = chat_handler_of(llm)
    if getattr(handler, "__code__", None) is not _FORMATTER_HANDLER.__code__:
        return None
    formatter: llama_chat_format.ChatFormatter = inspect.getclosurevars(handler).nonlocals["chat_formatter"]
    return formatter


def is_users_criteria(criteria: object) -> bool:
    """Return whether there are stopping criteria other than a chat template's own.

    A template's criteria only repeat that the end token ends a reply.
    """
    if not isinstance(criteria, list) or len(criteria) != 1:
        return bool(criteria)
    return not getattr(criteria[0], "__qualname__", "").startswith("Jinja2ChatFormatter.__call__.")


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


def llama_using(cache: object) -> Llama | None:
    """Return the `Llama` that is using `cache` further up this call stack, or None if there is none.

    A `Llama` passes its cache nothing but tokens, and several can share one cache, so only the call stack tells.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and isinstance(caller := frame.f_locals.get("self"), Llama):
            # The program's own cache class may stand between the two. A callback may use another cache for itself.
            return caller if code.co_name == "_create_completion" or caller.cache is cache else None
        frame = frame.f_back
    return None
