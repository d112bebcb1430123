"""Renders the start of a prompt that has not been sent yet, for `warm`, `explain` and `order`.

The tokens at the end of an unfinished prompt depend on what follows. So it is rendered with several different endings,
and only the tokens that they all share are kept.
"""

import binascii
import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import jinja2

from llamakv.cache.prefix.tokens import as_tokens, common_length, edge_before
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.prompts import Prompt, check_length, prompt_of
from llamakv.llamacpp.stock import chat_formatter_of, chat_handler_of, first_call, stand_in_for
from llamakv.model import Model
from llamakv.output.tools import Toolset
from llamakv.prompt.messages import Messages
from llamakv.prompt.render import ChatInput, render_chat
from llamakv.prompt.template import has_template
from llamakv.settings import TemplateSettings

Promptable = str | Sequence[int] | Messages
ChatRenderer = Callable[[Messages], Prompt]

# Endings that tokenize differently from their first character on.
_PROBES = ("What", "7", '"')
# In any spelling, every day of our time differs from one of these in its first character.
_OTHER_DAYS = (datetime.date(1987, 1, 5), datetime.date(1999, 12, 28))
_MOST_DATE_TOKENS = 24


@dataclass(frozen=True)
class Preview:
    """A prompt that `warm`, `explain` or `order` is asked about, and how to render it."""

    model: Model
    prompt: Promptable
    settings: TemplateSettings | None
    """An engine's template settings. With None, messages are rendered as the `Llama`'s own chat handler does it."""
    tools: Sequence[Any] | None = None
    continued: bool = False

    @cached_property
    def rendered(self) -> Prompt:
        return render_opening(self.model, self.prompt, self._render_chat, continued=self.continued)

    def date_positions(self) -> range:
        """Return the positions at which the template first writes today's date, if it writes one."""
        settings = self.settings or TemplateSettings()
        today = settings.date or datetime.date.today()
        if not has_template(self.model, settings) or not isinstance(self.prompt, list | tuple):
            return range(0)
        own, *others = (
            replace(self, settings=replace(settings, date=day)).rendered.tokens for day in (today, *_OTHER_DAYS)
        )
        start = min(common_length(own, other) for other in others)
        end = len(own) - min(common_length(own[::-1], other[::-1]) for other in others)
        return range(start, min(end, start + _MOST_DATE_TOKENS))

    def _render_chat(self, messages: Messages) -> Prompt:
        if self.settings and has_template(self.model, self.settings):
            return render_chat(self.model, ChatInput(messages, self.settings, Toolset.of(self.tools))).prompt
        arguments = dict.fromkeys(("functions", "function_call", "tool_choice")) | {
            "messages": messages,
            "tools": self.tools,
        }
        try:
            return _stock_prompt(self.model, arguments)
        except (LlamaKVError, UnicodeEncodeError):
            raise
        except (OSError, binascii.Error) as error:
            raise LlamaKVError(f"cannot read an image: {getattr(error, 'reason', error)}; check its URL") from error
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, jinja2.TemplateError) as error:
            raise LlamaKVError(f"the model's chat template cannot render these messages: {error}") from error


def render_opening(model: Model, prompt: Promptable, render_chat: ChatRenderer, *, continued: bool) -> Prompt:
    """Return the tokens with which every later prompt that begins with `prompt` will begin.

    Text and tokens are taken as `create_completion` takes them. Messages that await a reply are a whole prompt already,
    and any others await a user's message. With `continued`, more will follow in the last message or the plain text.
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
    """Return a copy of a message, with `text` at the end of its content."""
    content = message.get("content") or ""
    longer = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return {**message, "content": longer}


def _common_part(first: Prompt, second: Prompt) -> Prompt:
    length = edge_before(first.tokens, common_length(first.tokens, second.tokens))
    return Prompt(first.tokens[:length], {start: chunk for start, chunk in first.media.items() if start < length})


def _stock_prompt(model: Model, arguments: dict[str, Any]) -> Prompt:
    """Return the prompt that the `Llama`'s own chat handler would complete, by running it until it asks for that."""
    llm = model.llm
    if formatter := chat_formatter_of(llm):
        chat = formatter(**arguments)
        check_length(llm, chat.prompt.encode(), model.context_tokens)
        tokens = llm.tokenize(chat.prompt.encode(), add_bos=False, special=True)
        return Prompt(as_tokens(model.vocabulary.with_bos(tokens)))

    def run_handler(create_completion: Callable[..., Any]) -> object:
        return chat_handler_of(llm)(llama=stand_in_for(llm, create_completion=create_completion), **arguments)

    projector = model.projector()
    run = partial(projector.run_handler, llm, arguments, model.context_tokens) if projector else run_handler
    return prompt_of(llm, first_call(run, "prompt")["prompt"], model.context_tokens)
