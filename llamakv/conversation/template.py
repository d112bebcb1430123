"""A chat template: the model's Jinja, or one of llama-cpp-python's formatting functions."""

import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from llama_cpp.llama_chat_format import ChatFormatter, Jinja2ChatFormatter

from llamakv.errors import LlamaKVError
from llamakv.llama.prompts import is_users_criteria

TemplateValue = dict[str, Any]


class TemplateError(LlamaKVError):
    pass


class Rendered(NamedTuple):
    text: str
    stop: Sequence[str] = ()
    """What ends a reply, besides the model's end tokens."""
    stopping_criteria: Sequence[Callable[..., bool]] = ()


class _Blank(jinja2.ChainableUndefined):
    """Many templates are written for llama.cpp's engine, where a field that a tool lacks is just empty."""

    def __add__(self, other: Any) -> Any:
        return other if isinstance(other, str) else self._fail_with_undefined_error()

    __radd__ = __add__


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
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
    source: str = ""
    bos_token: str = ""
    eos_token: str = ""
    formatter: ChatFormatter | None = None
    """In place of the three above."""
    opens_reply: bool = True
    shows_image_urls: bool = False
    """As LLaVA's handlers do, which put each image where its URL is."""
    usual_system: str | None = None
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
        arguments = dict.fromkeys(("functions", "function_call", "tool_choice")) | {**variables}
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
        """Why Jinja cannot compile the source, or None if it can."""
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
