"""What later prompts will begin with, for warming and explaining them."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from llamakv.conversation.messages import Messages
from llamakv.errors import LlamaKVError
from llamakv.llama.model import Model
from llamakv.llama.prompts import Prompt, prompt_of
from llamakv.prefix.tokens import common_length, edge_before

Promptable = str | Sequence[int] | Messages
ChatRenderer = Callable[[Messages], Prompt]

# Endings that tokenize differently from their first character on.
_PROBES = ("What", "7", '"')


def render_opening(model: Model, prompt: Promptable, render_chat: ChatRenderer, *, continued: bool) -> Prompt:
    """Text and tokens are as `create_completion` takes them.

    Messages that await a reply are such a prompt themselves. Any others await a user's message. With `continued`,
    more text will follow in the last message or the plain prompt.
    """
    if isinstance(prompt, str):
        texts = [prompt + probe for probe in _PROBES] if continued else [prompt]
        return reduce(_common_part, (prompt_of(model.llm, text, model.context_tokens) for text in texts))
    items: list[Any] = list(prompt)
    if not items or not all(isinstance(item, Mapping) for item in items):
        if not all(hasattr(item, "__index__") and model.vocabulary.contains(item) for item in items):
            raise LlamaKVError("a prompt is text, a list of the model's token ids, or a list of chat messages")
        return prompt_of(model.llm, items, model.context_tokens)
    variants = [items]
    if continued:
        variants = [[*items[:-1], with_more_text(items[-1], probe)] for probe in _PROBES]
    elif items[-1].get("role") in ("system", "developer", "assistant"):
        variants = [[*items, {"role": "user", "content": probe}] for probe in _PROBES]
    return reduce(_common_part, map(render_chat, variants))


def with_more_text(message: Mapping[str, Any], text: str) -> dict[str, Any]:
    content = message.get("content") or ""
    longer = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return {**message, "content": longer}


def _common_part(first: Prompt, second: Prompt) -> Prompt:
    length = edge_before(first.tokens, common_length(first.tokens, second.tokens))
    return Prompt(first.tokens[:length], {start: chunk for start, chunk in first.media.items() if start < length})
