"""Prompts as the model would see them, without decoding anything."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jinja2

from llamakv.errors import LlamaKVError
from llamakv.llama.prompts import Arguments, Prompt, completion_arguments, prompt_of, run_chat_with
from llamakv.prefix.tokens import common_length, edge_before
from llamakv.wrapper.session import Session

Messages = Sequence[Mapping[str, Any]]
Promptable = str | Sequence[int] | Messages

# Endings that tokenize differently from their first character on.
_PROBES = ("What", "7", '"')


def chat_to_completion(session: Session, arguments: Arguments) -> Arguments:
    """The `create_completion` arguments that the chat handler makes of `create_chat_completion` arguments."""
    projector = session.projector()
    run = projector.run_chat if projector else run_chat_with
    try:
        return completion_arguments(partial(run, session.handle.llm, arguments))
    except LlamaKVError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, jinja2.TemplateError) as error:
        raise LlamaKVError(f"the model's chat template cannot render these messages: {error}") from error


def render(session: Session, prompt: Promptable) -> Prompt:
    """Text and tokens as `create_completion` takes them, or messages as `create_chat_completion` does."""
    llm = session.handle.llm
    if isinstance(prompt, str):
        return prompt_of(llm, prompt)
    items: list[Any] = list(prompt)
    if items and all(isinstance(item, Mapping) for item in items):
        return prompt_of(llm, chat_to_completion(session, {"messages": items})["prompt"])
    if not all(hasattr(item, "__index__") and session.handle.vocabulary.contains(item) for item in items):
        raise LlamaKVError("a prompt is text, a list of the model's token ids, or a list of chat messages")
    return prompt_of(llm, items)


def render_opening(session: Session, prompt: Promptable, *, continued: bool) -> Prompt:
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
    return reduce(_common_part, (render(session, variant) for variant in variants))


def _with_more_text(message: Mapping[str, Any], text: str) -> dict[str, Any]:
    content = message.get("content") or ""
    longer = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return {**message, "content": longer}


def _common_part(first: Prompt, second: Prompt) -> Prompt:
    length = edge_before(first.tokens, common_length(first.tokens, second.tokens))
    return Prompt(first.tokens[:length], {start: chunk for start, chunk in first.media.items() if start < length})
