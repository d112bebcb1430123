"""The prompt that `warm` and `explain` are asked about."""

import binascii
import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jinja2

from llamakv.conversation.choosing import has_template
from llamakv.conversation.messages import Messages
from llamakv.conversation.openings import Promptable, render_opening
from llamakv.conversation.rendering import ChatInput, render_chat
from llamakv.conversation.tools import Toolset
from llamakv.errors import LlamaKVError
from llamakv.llama.model import Model
from llamakv.llama.prompts import (
    Prompt,
    chat_formatter_of,
    chat_handler_of,
    check_length,
    first_call,
    prompt_of,
    stand_in_for,
)
from llamakv.prefix.tokens import as_tokens, common_length
from llamakv.settings import TemplateSettings

# In any spelling, every day of our time differs from one of these in its first character.
_OTHER_DAYS = (datetime.date(1987, 1, 5), datetime.date(1999, 12, 28))
_MOST_DATE_TOKENS = 24


@dataclass(frozen=True)
class Preview:
    model: Model
    prompt: Promptable
    settings: TemplateSettings | None
    """None: messages are rendered as the `Llama`'s own chat handler does."""
    tools: Sequence[Any] | None = None
    continued: bool = False

    def render(self) -> Prompt:
        return render_opening(self.model, self.prompt, self._render_chat, continued=self.continued)

    def date_positions(self) -> range:
        """Where the template first writes the date. Empty if it writes none."""
        settings = self.settings or TemplateSettings()
        today = settings.date or datetime.date.today()
        if not has_template(self.model, settings) or not isinstance(self.prompt, list | tuple):
            return range(0)
        own, *others = (
            replace(self, settings=replace(settings, date=day)).render().tokens for day in (today, *_OTHER_DAYS)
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


def _stock_prompt(model: Model, arguments: dict[str, Any]) -> Prompt:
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
