"""Chooses the chat template for a model's conversations, and renders it.

A `ChatTemplate` is Jinja source, or one of llama-cpp-python's formatting functions. `template_of` chooses one from the
settings, the `Llama`'s chat format and the GGUF.
"""

import datetime
import functools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, cast

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from llama_cpp.llama_chat_format import ChatFormatter, Jinja2ChatFormatter, MTMDChatHandler

from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.stock import chat_formatter_of, chat_handler_of, is_users_criteria
from llamakv.model import Model
from llamakv.settings import TemplateSettings

TemplateValue = dict[str, Any]
"""A message or a tool as a template is given it."""

_TOOL_USE_TEMPLATE = "tokenizer.chat_template.tool_use"
_CHATML_END = "<|im_end|>"
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{{ (message.content or []) | map(attribute='text') | join }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_GIVE_ONE = "give a Jinja template with --chat-template-file (chat_template=)"
# What the template is called with, which variables must not replace.
_RESERVED_VARIABLES = frozenset(
    "llama self messages tools add_generation_prompt bos_token eos_token raise_exception strftime_now".split()  # noqa: SIM905
)


class TemplateError(LlamaKVError):
    """A chat template cannot be used, or cannot render a conversation."""


class Rendered(NamedTuple):
    """A conversation as a prompt's text, with the template's own ways to end a reply."""

    text: str
    stop: Sequence[str] = ()
    """Strings that end a reply, besides the model's end tokens."""
    stopping_criteria: Sequence[Callable[..., bool]] = ()


class _Blank(jinja2.ChainableUndefined):
    """An undefined value that acts as empty text, as in llama.cpp's Jinja, which many templates are written for."""

    def __add__(self, other: Any) -> Any:
        return other if isinstance(other, str) else self._fail_with_undefined_error()

    __radd__ = __add__


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Act as the `tojson` filter that templates expect, which neither sorts keys nor escapes HTML."""

    def plain(other: Any) -> Any:
        return None if isinstance(other, jinja2.Undefined) else list(other)

    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=plain, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


# Not the immutable sandbox: some templates append to their own lists, and all that they get is a copy.
_ENVIRONMENT = SandboxedEnvironment(
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=_Blank,
    extensions=[Jinja2ChatFormatter.IgnoreGenerationTags, "jinja2.ext.loopcontrols"],
)
_ENVIRONMENT.filters["tojson"] = _to_json


@dataclass(frozen=True)
class ChatTemplate:
    """A chat template, with the texts of the tokens that it is rendered with. It is compiled on first use."""

    source: str = ""
    bos_token: str = ""
    eos_token: str = ""
    formatter: ChatFormatter | None = None
    """A function that renders in place of `source`, and needs neither token."""
    opens_reply: bool = True
    """Whether a prompt ends with the header of the reply (`add_generation_prompt`)."""
    shows_image_urls: bool = False
    """Whether the template prints an image's URL where the image goes, as those of LLaVA's handlers do."""
    usual_system: str | None = None
    """The system message for conversations that have none."""
    stop: tuple[str, ...] = ()
    """Text that ends a reply, besides the model's end tokens."""

    def render(
        self,
        messages: list[TemplateValue],
        tools: list[TemplateValue] | None,
        variables: Mapping[str, Any],
        date: datetime.date | None = None,
        *,
        awaits_reply: bool = True,
    ) -> Rendered:
        """Render messages that are spelled as this template needs them. Raise `TemplateError` if it fails.

        `date` is the day that the template takes for today. With `awaits_reply`, the text ends by opening the reply.
        """
        arguments = {"functions": None, "function_call": None, "tool_choice": None, **variables}
        try:
            if self.formatter:
                return self._formatted(self.formatter, arguments | {"messages": messages, "tools": tools})
            now = datetime.datetime.combine(date, datetime.time()) if date else datetime.datetime.now()
            if "+ datetime" in self.source:
                # Firefunction takes these two, as text.
                arguments |= {"functions": _to_json(tools or [], indent=2), "datetime": now.strftime("%b %d %Y")}
            text = self._compiled.render(
                arguments,
                messages=messages,
                tools=tools,
                add_generation_prompt=awaits_reply and self.opens_reply,
                bos_token=self.bos_token,
                eos_token=self.eos_token,
                raise_exception=_raise,
                strftime_now=now.strftime,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            if tools is None and isinstance(error, TypeError):  # Those made for tools expect a list.
                return self.render(messages, [], variables, date, awaits_reply=awaits_reply)
            raise TemplateError(f"the model's chat template cannot render these messages: {error}") from error
        return Rendered(text, self.stop)

    @cached_property
    def syntax_problem(self) -> str | None:
        """The reason that Jinja cannot compile the source, or None if it can."""
        try:
            self._compiled  # noqa: B018
        except jinja2.TemplateSyntaxError as error:
            return f"line {error.lineno}: {error.message}"
        except (SyntaxError, RecursionError):  # Jinja compiles to Python, which has limits of its own.
            return "it is nested too deeply"
        return None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return _ENVIRONMENT.from_string(self.source)

    @staticmethod
    def _formatted(formatter: ChatFormatter, arguments: TemplateValue) -> Rendered:
        chat = formatter(**arguments)
        stop = [chat.stop] if isinstance(chat.stop, str) else chat.stop or []
        criteria = chat.stopping_criteria if is_users_criteria(chat.stopping_criteria) else None
        return Rendered(chat.prompt, stop, criteria or ())


# A template is compiled once for each object. No request can give one, so all namespaces share them.
_template = functools.lru_cache(maxsize=16)(ChatTemplate)


def check_variables(variables: Mapping[str, Any]) -> None:
    """Raise `LlamaKVError` if a variable would replace one that every template is called with."""
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        raise LlamaKVError(f"`chat_template_kwargs` cannot set {min(reserved)}; leave that out")


def checked_template_settings(settings: TemplateSettings) -> TemplateSettings:
    """Return the settings, or raise `LlamaKVError`, so that a mistake is reported once and not for every request."""
    check_variables(settings.variables)
    if settings.source is not None and (problem := ChatTemplate(settings.source).syntax_problem):
        raise TemplateError(f"the chat template is not valid Jinja: {problem}")
    return settings


def has_template(model: Model, settings: TemplateSettings) -> bool:
    """Return whether a chat is just its rendered prompt.

    Otherwise the model has a chat handler of its own, which may make several completions, or decode by itself.
    """
    if settings.source is not None or follows_gguf(model):
        return True
    return chat_formatter_of(model.llm) is not None or model.projector() is not None


def check_template(model: Model, settings: TemplateSettings) -> None:
    """Raise now if every chat with this model would fail for want of a usable template."""
    if has_template(model, settings):
        template_of(model, settings, has_tools=False)


def template_of(model: Model, settings: TemplateSettings, *, has_tools: bool) -> ChatTemplate:
    """Choose the template: that of the settings, else that of the `Llama`'s chat format, else the GGUF's own."""
    llm = model.llm
    projector = model.projector()
    bos, eos = (model.vocabulary.text_of(token) for token in (llm.token_bos(), llm.token_eos()))
    if settings.source is not None:
        return _template(settings.source, bos, eos)
    if projector and not isinstance(projector.handler, MTMDChatHandler):
        system = projector.handler.DEFAULT_SYSTEM_MESSAGE
        return _template(str(projector.handler.CHAT_FORMAT), bos, eos, shows_image_urls=True, usual_system=system)
    if projector or follows_gguf(model):
        return _gguf_template(model, bos, eos, has_tools=has_tools)
    _warn_if_llama_2(model)
    formatter = cast(Any, chat_formatter_of(llm))
    # The source of a plain Jinja formatter is taken over, since more can be learned from that than from a function.
    if type(formatter) is not Jinja2ChatFormatter or formatter.stop_token_ids not in (None, {llm.token_eos()}):
        return ChatTemplate(formatter=formatter)
    opens_reply = formatter.add_generation_prompt
    return _template(formatter.template, formatter.bos_token, formatter.eos_token, opens_reply=opens_reply)


def handler_of(model: Model, *, has_tools: bool) -> Any:
    """Return the handler for a wrapped `Llama`'s own chats. Without a template, they are prompted as an engine's."""
    if not follows_gguf(model) or is_jinja_source(model.vocabulary.chat_template):
        _warn_if_llama_2(model)
        return chat_handler_of(model.llm)
    template = template_of(model, TemplateSettings(), has_tools=has_tools)
    end = template.stop[0] if template.stop else template.eos_token
    return _handler(str(template.source), template.bos_token, end)


@functools.lru_cache(maxsize=16)
def _handler(source: str, bos: str, end: str) -> Any:
    return Jinja2ChatFormatter(source, end, bos).to_chat_handler()


def follows_gguf(model: Model) -> bool:
    """Return whether nobody has chosen a chat format or a handler, so that the GGUF decides."""
    llm, vocabulary = model.llm, model.vocabulary
    if llm.chat_handler is not None:
        return False
    if llm.chat_format == "llama-2" and not vocabulary.chat_template:
        # `Llama` falls back on this format without a trace, so a user may have chosen it or not. It ends turns with
        # this token, and nobody would choose it for a model that ends them otherwise.
        return vocabulary.text_of(llm.token_eos()) != "</s>"
    return llm.chat_format in (None, "chat_template.default")


def is_jinja_source(template: str) -> bool:
    """Return whether a GGUF's template is one to render. It may be missing, or just name llama.cpp's ChatML."""
    return template.strip() not in ("", "chatml")


def _gguf_template(model: Model, bos: str, eos: str, *, has_tools: bool) -> ChatTemplate:
    """Choose among the GGUF's templates as llama.cpp does, which uses ChatML where there is none."""
    usual, for_tools = model.vocabulary.chat_template, model.llm.metadata.get(_TOOL_USE_TEMPLATE)
    has_usual = is_jinja_source(usual)
    if has_usual or for_tools:
        template = _template(for_tools if for_tools and (has_tools or not has_usual) else usual, bos, eos)
        if problem := template.syntax_problem:
            raise TemplateError(f"the model's chat template is not valid Jinja ({problem}); {_GIVE_ONE}")
        return template
    if usual.strip() != "chatml":
        if model.modelfile.has_template:
            raise TemplateError(
                f"the only chat template of {model.name} is in Ollama's own format, which llamakv cannot read; "
                f"{_GIVE_ONE}, or get the model with -hf"
            )
        _warn_of_chatml(model.name)
    # A model that has no token for the end of a turn writes it as text.
    return _template(_CHATML, bos, eos, stop=(_CHATML_END,))


@functools.cache
def _warn_of_chatml(name: str) -> None:
    message = "%s has no chat template, so chats use ChatML, as in llama.cpp; if it was trained on another format, %s"
    logging.getLogger("llamakv").warning(message, printable(name), f"{_GIVE_ONE}, or give a Llama its chat_format")


def _warn_if_llama_2(model: Model) -> None:
    llm = model.llm
    if llm.chat_format == "llama-2" and llm.chat_handler is None and not model.vocabulary.chat_template:
        _warn_of_llama_2(model.name)


@functools.cache
def _warn_of_llama_2(name: str) -> None:
    message = (
        "%s has no chat template and ends its turns as Llama 2 does, so chats use Llama 2's format; "
        "if it was trained on another, give the Llama a chat_format"
    )
    logging.getLogger("llamakv").warning(message, printable(name))
