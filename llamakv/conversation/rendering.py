"""Prompts as the model would see them, without decoding anything."""

import binascii
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jinja2

from llamakv.errors import LlamaKVError
from llamakv.llama.model import Model
from llamakv.llama.prompts import (
    Arguments,
    Prompt,
    chat_formatter_of,
    chat_handler_of,
    check_length,
    first_call,
    is_users_criteria,
    prompt_of,
    stand_in_for,
)
from llamakv.prefix.tokens import as_tokens, common_length, edge_before

Messages = Sequence[Mapping[str, Any]]
Promptable = str | Sequence[int] | Messages

# Endings that tokenize differently from their first character on.
_PROBES = ("What", "7", '"')


class RenderedChat(NamedTuple):
    prompt: Prompt
    stop: Sequence[str] = ()
    """What ends a reply in this chat format, besides the model's end tokens."""
    stopping_criteria: Sequence[Callable[..., bool]] = ()


def answers_with_one_completion(model: Model) -> bool:
    """Whether a chat is just its rendered prompt. Other handlers make several completions, or decode by themselves."""
    return chat_formatter_of(model.llm) is not None or model.projector() is not None


def render_chat(model: Model, arguments: Arguments) -> RenderedChat:
    """`arguments` are `messages`, and whatever else the chat template takes."""
    no_tools = dict.fromkeys(("functions", "function_call", "tools", "tool_choice"))
    try:
        return _render_chat(model, no_tools | model.template_arguments | arguments)
    except (LlamaKVError, UnicodeEncodeError):
        raise
    except (OSError, binascii.Error) as error:
        raise LlamaKVError(f"cannot read an image: {getattr(error, 'reason', error)}; check its URL") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, jinja2.TemplateError) as error:
        raise LlamaKVError(f"the model's chat template cannot render these messages: {error}") from error


def _render_chat(model: Model, arguments: Arguments) -> RenderedChat:
    llm = model.llm
    if formatter := chat_formatter_of(llm):
        chat = formatter(**arguments)
        check_length(llm, chat.prompt.encode(), model.context_tokens)
        tokens = llm.tokenize(chat.prompt.encode(), add_bos=not chat.added_special, special=True)
        stop = [chat.stop] if isinstance(chat.stop, str) else chat.stop or []
        criteria = chat.stopping_criteria if is_users_criteria(chat.stopping_criteria) else None
        return RenderedChat(Prompt(as_tokens(tokens)), stop, criteria or ())

    def run_handler(create_completion: Callable[..., Any]) -> object:
        return chat_handler_of(llm)(llama=stand_in_for(llm, create_completion=create_completion), **arguments)

    projector = model.projector()
    run = partial(projector.run_handler, llm, arguments, model.context_tokens) if projector else run_handler
    completion = first_call(run, "prompt")
    return RenderedChat(prompt_of(llm, completion["prompt"], model.context_tokens))


def render_infill(model: Model, prefix: str, suffix: str) -> Prompt:
    """A prompt for the text between `prefix` and `suffix`."""
    llm, markers = model.llm, model.vocabulary.infill_tokens()
    if markers is None:
        raise LlamaKVError("`suffix` needs a model with fill-in-the-middle tokens, and this has none; leave it out")
    check_length(llm, (prefix + suffix).encode(), model.context_tokens)
    texts = zip(markers, (prefix, suffix), strict=False)
    parts = [[marker, *llm.tokenize(text.encode(), add_bos=False)] for marker, text in texts]
    first, second = reversed(parts) if llm.spm_infill else parts
    return Prompt(as_tokens([*llm.tokenize(b"", add_bos=True)[:1], *first, *second, markers[2]]))


def render(model: Model, prompt: Promptable) -> Prompt:
    """Text and tokens as `create_completion` takes them, or messages as `create_chat_completion` does."""
    if isinstance(prompt, str):
        return prompt_of(model.llm, prompt, model.context_tokens)
    items: list[Any] = list(prompt)
    if items and all(isinstance(item, Mapping) for item in items):
        return render_chat(model, {"messages": items}).prompt
    if not all(hasattr(item, "__index__") and model.vocabulary.contains(item) for item in items):
        raise LlamaKVError("a prompt is text, a list of the model's token ids, or a list of chat messages")
    return prompt_of(model.llm, items, model.context_tokens)


def render_opening(model: Model, prompt: Promptable, *, continued: bool) -> Prompt:
    """What later prompts will begin with.

    Messages that await a reply are such a prompt themselves. Any others await a user's message. With `continued`,
    more text will follow in the last message or the plain prompt.
    """
    items: list[Any] = [] if isinstance(prompt, str) else list(prompt)
    variants: list[Promptable]
    if isinstance(prompt, str):
        variants = [prompt + probe for probe in _PROBES] if continued else [prompt]
    elif not items or not isinstance(items[-1], Mapping):
        variants = [items]
    elif continued:
        variants = [[*items[:-1], _with_more_text(items[-1], probe)] for probe in _PROBES]
    elif items[-1].get("role") in ("system", "developer", "assistant"):
        variants = [[*items, {"role": "user", "content": probe}] for probe in _PROBES]
    else:
        variants = [items]
    return reduce(_common_part, (render(model, variant) for variant in variants))


def _with_more_text(message: Mapping[str, Any], text: str) -> dict[str, Any]:
    content = message.get("content") or ""
    longer = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return {**message, "content": longer}


def _common_part(first: Prompt, second: Prompt) -> Prompt:
    length = edge_before(first.tokens, common_length(first.tokens, second.tokens))
    return Prompt(first.tokens[:length], {start: chunk for start, chunk in first.media.items() if start < length})
