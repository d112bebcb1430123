"""Prompts as the model would see them, without decoding anything.

Which message a token of a rendered prompt belongs to. Templates reword and escape, so this goes by landmarks.
"""

import binascii
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from llamakv.cache.prefix.tokens import as_tokens
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.prompts import Prompt, check_length
from llamakv.model import Model
from llamakv.output.parser import ReplyFormat, parse
from llamakv.output.reasoning_formats import ReasoningFormat
from llamakv.output.tools import Toolset
from llamakv.prompt.capabilities import TemplateCapabilities, capabilities_of
from llamakv.prompt.messages import Message, MessageReader, Messages, with_results_in_order
from llamakv.prompt.normalize import render_messages
from llamakv.prompt.template import Rendered, check_variables, template_of
from llamakv.prompt.tokenizer import MEDIA, PromptBuilder, specials_of, unbroken
from llamakv.settings import Modelfile, TemplateSettings


@dataclass(frozen=True)
class ChatInput:
    """All that a chat's prompt is made from."""

    messages: Messages
    settings: TemplateSettings
    tools: Toolset = field(default_factory=Toolset)
    reasoning_effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """A client's. Unlike those of `settings`, they are users' text."""
    answers_at_once: bool = False
    """The reply starts with its answer, even where the template would open a reasoning."""
    most_tokens: int | None = None
    """Rendering may give up past this many. By default, the context's."""


@dataclass(frozen=True)
class RenderedChat:
    prompt: Prompt
    rendered: Rendered
    dialect: TemplateCapabilities
    reply_format: ReplyFormat
    may_reason: bool
    messages: list[Message]
    """One for each that was given."""

    def locate(self, model: Model, position: int) -> int | str:
        with model.in_use():
            before, after = map(
                model.vocabulary.describe, (self.prompt.tokens[:position], self.prompt.tokens[position:])
            )
        return locate(before, after, self.messages, self.reply_format.tools)


def render_chat(model: Model, chat: ChatInput) -> RenderedChat:
    try:
        return _render_chat(model, chat)
    except (OSError, binascii.Error) as error:
        raise LlamaKVError(f"cannot read an image: {getattr(error, 'reason', error)}; check its URL") from error
    except UnicodeEncodeError:
        raise LlamaKVError(
            "the request holds half of a surrogate pair, which is not text; remove or complete it"
        ) from None
    except RecursionError:
        raise LlamaKVError("the messages or tools are nested too deeply; flatten them") from None


def _render_chat(model: Model, chat: ChatInput) -> RenderedChat:
    most_tokens = chat.most_tokens or model.context_tokens
    _check_size(model, chat, most_tokens)
    template = template_of(model, chat.settings, has_tools=bool(chat.tools))
    protect = specials_of(model).protector(template.source)
    variables = _variables(chat, protect(chat.variables))
    dialect = capabilities_of(template, variables)
    reader = MessageReader(protect, partial(_split_reasoning, dialect, is_raw=chat.settings.has_raw_replies))
    messages = given = [reader.read(message) for message in chat.messages]
    messages = _with_modelfile(model.modelfile, reader, messages)
    if template.usual_system and all(message.role != "system" for message in messages):
        messages = [Message("system", template.usual_system), *messages]
    tools = Toolset(protect(chat.tools.for_prompt()))
    rendered = render_messages(dialect, with_results_in_order(messages), tools, variables, chat.settings.date)

    may_reason = variables.get("enable_thinking") is not False and not chat.answers_at_once
    text = rendered.text if may_reason else _with_reasoning_closed(rendered.text, dialect.layout, may_call=bool(tools))
    has_calls = bool(tools) or any(message.calls for message in messages)
    reply_format = ReplyFormat(
        dialect.layout, dialect.layout.opening_in(text), dialect.call_formats if has_calls else (), chat.tools
    )
    builder = PromptBuilder(model, reader.media_urls, most_tokens)
    builder.add_text(text)
    return RenderedChat(builder.prompt(), rendered, dialect, reply_format, may_reason, given)


def _with_modelfile(modelfile: Modelfile, reader: MessageReader, messages: list[Message]) -> list[Message]:
    """Put a Modelfile's system message and examples first. A conversation's own system message replaces the former."""
    examples = [reader.read({"role": role, "content": content}) for role, content in modelfile.messages]
    if messages and messages[0].role == "system":
        return [messages[0], *examples, *messages[1:]]
    if modelfile.system:
        return [reader.read({"role": "system", "content": modelfile.system}), *examples, *messages]
    return [*examples, *messages]


def asks_for_reasoning(chat: ChatInput) -> bool:
    variables = _variables(chat, chat.variables)
    return bool(variables.get("enable_thinking", "reasoning_effort" in variables))


def _check_size(model: Model, chat: ChatInput, most_tokens: int) -> None:
    """Before any work for each message or character. A reply's text is left out, since a template may shorten that."""
    if len(chat.messages) >= most_tokens:
        raise ContextLengthError(len(chat.messages), most_tokens, is_exact=False)
    contents = (message.get("content") for message in chat.messages if message.get("role") != "assistant")
    parts = (part for content in contents for part in (content if isinstance(content, list) else [content]))
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
    check_length(model.llm, "".join(text for text in texts if isinstance(text, str)).encode(), most_tokens)


def _variables(chat: ChatInput, clients: Mapping[str, Any]) -> dict[str, Any]:
    """A request wins over the settings, and within each, variables win over the switch for reasoning."""
    settings, effort = chat.settings, chat.reasoning_effort
    variables: dict[str, Any] = {}
    switches = ({"on": True, "off": False}.get(settings.reasoning), effort and effort != "none")
    efforts = {"reasoning_effort": effort} if effort and effort != "none" else {}
    for switch, given in zip(switches, (settings.variables, efforts | {**clients}), strict=True):
        check_variables(given)
        switch = given.get("enable_thinking", given.get("thinking", switch))
        # Templates have two names for it.
        variables |= dict.fromkeys(("enable_thinking", "thinking") if isinstance(switch, bool) else (), switch) | {
            **given
        }
    return variables


def _split_reasoning(dialect: TemplateCapabilities, content: str, *, is_raw: bool) -> tuple[str | None, str]:
    """For replies that were kept with their reasoning in their text."""
    layout = dialect.layout
    closers = (layout.reasoning_end, *layout.answer_starts, *[layout.reasoning_start] * is_raw)
    if not layout.reasoning_start or not any(closer in content for closer in closers):
        return None, content
    is_marked = content.lstrip().startswith(
        tuple(each.strip() for each in (layout.reasoning_start, *layout.answer_starts))
    )
    # An answer may well mention the tag, but hardly on a line of its own.
    has_end = (layout.reasoning_end if is_raw else f"\n{layout.reasoning_end}\n") in content
    is_opened = has_end and layout.reasoning_start not in content and dialect.opens_reasoning
    if not (is_marked or is_opened):
        return None, content
    parsed = parse(ReplyFormat(layout, "" if is_marked else layout.reasoning_start), content)
    return parsed.reasoning, parsed.content


def _with_reasoning_closed(text: str, layout: ReasoningFormat, *, may_call: bool) -> str:
    """For templates that have no switch for it."""
    opening = layout.opening_in(text)
    if layout.is_reasoning_after(opening):
        line_break = "\n" * opening.endswith("\n")
        text += line_break + layout.reasoning_end + 2 * line_break
    if layout.reasoning_start and layout.answer_starts and not (may_call or layout.is_answering_after(opening)):
        needs_joiner = layout.answer_end == layout.reasoning_end and not text.endswith(layout.joiner)
        text += layout.joiner * needs_joiner + layout.answer_starts[0]
    return text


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


# No template escapes these characters.
_PLAIN_RUN = re.compile(r"[A-Za-z0-9][A-Za-z0-9 ,.:_-]{0,60}[A-Za-z0-9]|\w+")
_SEARCHED_CHARACTERS = 300
_LONGEST_ESCAPE = len(r"\u0000")


def locate(before: str, after: str, messages: Sequence[Message], tools: Toolset) -> int | str:
    """The index of the message in which the prompt's text `before` meets `after`, or else words for the place."""
    text, position, previous_end = before + after, len(before), 0
    # Calls end with numbers and markup that make no landmark, so their message reaches up to the next one.
    calling: int | None = None
    for index, message in enumerate(messages):
        if not (spans := list(_spans_of(message, text, previous_end))):
            continue
        start = min(span.start for span in spans)
        if position < start:
            if calling is not None:
                return calling
            is_among_tools = not message.calls and tools and all(n in text[previous_end:start] for n in tools.names)
            return "the tools" if is_among_tools else index if previous_end else "the template's own text"
        previous_end, calling = max(span.stop for span in spans), index if message.calls else None
        if position <= previous_end:
            return index
    return "the end of the prompt" if calling is None else calling


def _spans_of(message: Message, text: str, start: int) -> Iterator[range]:
    """Templates differ in the order of a call's arguments, and in whether the text comes before the calls."""
    yield from filter(None, [_span_of(MEDIA.sub("", message.content), text, start)])
    for call in message.calls:
        if name := _span_of(call.name, text, start):
            spans = [name, *filter(None, (_span_of(each, text, name.stop) for each in _texts_in(call.arguments)))]
            start = max(span.stop for span in spans)
            yield from spans


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _span_of(own: str, text: str, earliest: int) -> range | None:
    own = unbroken(own).strip()
    head, tail = _landmark(own, 0), _landmark(own, max(0, len(own) - _SEARCHED_CHARACTERS))
    if head is None or (found := text.find(head[0], earliest)) < 0:
        return None
    start = max(earliest, found - head.start())
    # Escapes push the end further on.
    if tail and (found := text.find(tail[0], start + tail.start(), start + _LONGEST_ESCAPE * len(own))) >= 0:
        return range(start, min(found + len(own) - tail.start(), len(text)))
    return range(start, min(start + len(own), len(text)))


def _landmark(own: str, start: int) -> re.Match[str] | None:
    runs = _PLAIN_RUN.finditer(own, start, start + _SEARCHED_CHARACTERS)
    return max(runs, key=lambda run: len(run[0]), default=None)
