"""Which chat template a model's conversations go through."""

import functools
from collections.abc import Mapping
from typing import Any, cast

from llama_cpp.llama_chat_format import Jinja2ChatFormatter, MTMDChatHandler

from llamakv.conversation.template import ChatTemplate
from llamakv.errors import LlamaKVError
from llamakv.llama.model import Model
from llamakv.llama.prompts import chat_formatter_of
from llamakv.settings import TemplateSettings

# A template is compiled once for each object.
_template = functools.lru_cache(maxsize=16)(ChatTemplate)
_TOOL_USE_TEMPLATE = "tokenizer.chat_template.tool_use"
# What the template is called with, which variables must not replace.
_RESERVED_VARIABLES = frozenset(
    "llama self messages tools add_generation_prompt bos_token eos_token raise_exception strftime_now".split()  # noqa: SIM905
)


def check_variables(variables: Mapping[str, Any]) -> None:
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        raise LlamaKVError(f"`chat_template_kwargs` cannot set {min(reserved)}; leave that out")


def checked(settings: TemplateSettings) -> TemplateSettings:
    """So that a mistake in them is reported once, and not for every request."""
    check_variables(settings.variables)
    if settings.source is not None:
        ChatTemplate(settings.source).check()
    return settings


def has_template(model: Model, settings: TemplateSettings) -> bool:
    """Whether a chat is just its rendered prompt. Other handlers make several completions, or decode by themselves."""
    return settings.source is not None or chat_formatter_of(model.llm) is not None or model.projector() is not None


def template_of(model: Model, settings: TemplateSettings, *, has_tools: bool) -> ChatTemplate:
    llm, projector = model.llm, model.projector()
    first, last = (model.vocabulary.text_of(token) for token in (llm.token_bos(), llm.token_eos()))
    if projector:
        # As under the stock handlers, the tokenizer begins the text, and not the template.
        adds_first = bool(llm.tokenize(b"", add_bos=True))
        source, is_llava = (
            settings.source or projector.template_source(llm),
            not isinstance(projector.handler, MTMDChatHandler),
        )
        is_own_format = is_llava and not settings.source
        system = projector.handler.DEFAULT_SYSTEM_MESSAGE if is_own_format else None
        return _template(source, "" if adds_first else first, last, None, adds_first, True, is_own_format, system)
    if settings.source is not None:
        return _template(settings.source, first, last)
    formatter = cast(Any, chat_formatter_of(llm))
    if type(formatter) is not Jinja2ChatFormatter or formatter.stop_token_ids not in (None, {llm.token_eos()}):
        return ChatTemplate(formatter=formatter)
    source = formatter.template
    if has_tools and llm.chat_format == "chat_template.default":
        source = llm.metadata.get(_TOOL_USE_TEMPLATE, source)
    return _template(source, formatter.bos_token, formatter.eos_token, None, False, formatter.add_generation_prompt)
