"""Renders a chat, or a fill-in-the-middle request, to the tokens of its prompt, without running the model.

`RenderedChat.locate` goes the other way, from a token to its message, so that a cache miss can be explained.
"""

import binascii
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from llamakv.cache.prefix.tokens import as_tokens
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.prompts import Prompt, check_length
from llamakv.model import Model
from llamakv.output.parser import ReplyFormat, parse
from llamakv.output.reasoning_formats import ReasoningFormat
from llamakv.output.tools import Toolset
from llamakv.prompt.capabilities import TemplateCapabilities, capabilities_of
from llamakv.prompt.history import stand_in_for_media, usable_messages
from llamakv.prompt.messages import Message, MessageReader, Messages, with_results_in_order
from llamakv.prompt.normalize import render_messages
from llamakv.prompt.template import Rendered, check_variables, template_of
from llamakv.prompt.tokenizer import BREAK, MEDIA, ChatTokenizer, special_tokens_of
from llamakv.settings import Modelfile, TemplateSettings

HALF_SURROGATE = "the request holds half of a surrogate pair, which is not text; remove or complete it"
# A landmark is a run of characters that no template escapes, from near the start or the end of a text.
_LANDMARK = re.compile(r"[A-Za-z0-9][A-Za-z0-9 ,.:_-]{0,60}[A-Za-z0-9]|\w+")
_SEARCHED_CHARACTERS = 300
_LONGEST_ESCAPE = len(r"\u0000")


@dataclass(frozen=True)
class ChatInput:
    """All that a chat's prompt is made from."""

    messages: Messages
    settings: TemplateSettings
    tools: Toolset = field(default_factory=Toolset)
    reasoning_effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """A client's variables for the template. Unlike those of `settings`, they are escaped as users' text."""
    answers_at_once: bool = False
    """Whether the reply must start with its answer, even where the template would open a reasoning."""
    continues_last: bool = False
    """Whether the last message is the start of the reply, which the model is to go on with."""
    most_tokens: int | None = None
    """The length past which rendering may give up with `ContextLengthError`. None means the context's size."""


@dataclass(frozen=True)
class RenderedChat:
    """A chat's prompt, with what is needed to constrain and parse its reply."""

    prompt: Prompt
    rendered: Rendered
    capabilities: TemplateCapabilities
    reply_format: ReplyFormat
    may_reason: bool
    messages: list[Message]
    """One message for each that the client gave, as it was before normalizing."""

    def locate(self, model: Model, position: int) -> int | str:
        """Return the index of the message that holds the token at `position`, or else words for that place."""
        with model.in_use():
            before = model.vocabulary.describe(self.prompt.tokens[:position])
            after = model.vocabulary.describe(self.prompt.tokens[position:])
        return _locate(before + after, len(before), self.messages, self.reply_format.tools)


def render_chat(model: Model, chat: ChatInput) -> RenderedChat:
    """Render and tokenize a chat. Whatever is wrong with the input raises `LlamaKVError`."""
    try:
        return _render_chat(model, chat)
    except (OSError, binascii.Error) as error:
        raise LlamaKVError(f"cannot read an image: {getattr(error, 'reason', error)}; check its URL") from error
    except UnicodeEncodeError:
        raise LlamaKVError(HALF_SURROGATE) from None
    except RecursionError:
        raise LlamaKVError("the messages or tools are nested too deeply; flatten them") from None


def _render_chat(model: Model, chat: ChatInput) -> RenderedChat:
    most_tokens = chat.most_tokens or model.context_tokens
    _check_size(model, chat, most_tokens)
    template = template_of(model, chat.settings, has_tools=bool(chat.tools))
    escape = special_tokens_of(model).escaper_for(template.source)
    variables = _variables(chat, escape(chat.variables))
    capabilities = capabilities_of(template, variables)

    reader = MessageReader(escape, partial(_split_reasoning, capabilities, is_raw=chat.settings.has_raw_replies))
    sees_media = model.projector() is not None and not model.is_exact
    given = [reader.read(message) for message in usable_messages(chat.messages, lambda url: sees_media)]
    messages = _with_modelfile(model.modelfile, reader, given[:-1] if chat.continues_last else given)
    if template.usual_system and all(message.role != "system" for message in messages):
        messages = [Message("system", template.usual_system), *messages]
    if not messages:
        raise LlamaKVError("the assistant's message is the only one; put a question before it")
    tools = Toolset(escape(chat.tools.for_prompt()))
    rendered = render_messages(capabilities, with_results_in_order(messages), tools, variables, chat.settings.date)

    tags = capabilities.reasoning_format
    may_reason = variables.get("enable_thinking") is not False and not chat.answers_at_once
    text = rendered.text if may_reason else _with_reasoning_closed(rendered.text, tags, may_call=bool(tools))
    has_calls = bool(tools) or any(message.calls for message in messages)
    reply_format = ReplyFormat(tags, tags.opening_in(text), capabilities.call_formats if has_calls else (), chat.tools)
    if chat.continues_last:
        begun = _with_open_reasoning_split(given[-1], tags, escape(tags.reasoning_start))
        if part := _part_to_continue(begun, tags, str(chat.messages[-1].get("content"))):
            text = _with_reply_begun(rendered.text, tags, begun, is_answering=part == "answer")
            reply_format = replace(reply_format, continues=part)
    stand_ins = partial(stand_in_for_media, chat.messages)
    prompt = ChatTokenizer(model, reader.media_urls, most_tokens, stand_ins).tokenize(text)
    return RenderedChat(prompt, rendered, capabilities, reply_format, may_reason, given)


def _check_size(model: Model, chat: ChatInput, most_tokens: int) -> None:
    """Refuse a chat that is far too long, before any work for each message or character.

    The text of replies is not counted, since a template may shorten that.
    """
    if len(chat.messages) >= most_tokens:
        raise ContextLengthError(len(chat.messages), most_tokens, is_exact=False)
    contents = (message.get("content") for message in chat.messages if message.get("role") != "assistant")
    parts = (part for content in contents for part in (content if isinstance(content, list) else [content]))
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
    joined = "".join(text for text in texts if isinstance(text, str))
    check_length(model.llm, joined.encode(errors="replace"), most_tokens)


def asks_for_reasoning(chat: ChatInput) -> bool:
    """Return whether the request or the settings turn reasoning on, as opposed to leaving that to the template."""
    variables = _variables(chat, chat.variables)
    return bool(variables.get("enable_thinking", "reasoning_effort" in variables))


def _variables(chat: ChatInput, client_variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the template's variables. A request's win over those of the settings."""
    variables = _with_switch(chat.settings.variables, {"on": True, "off": False}.get(chat.settings.reasoning))
    if not chat.reasoning_effort:
        return variables | _with_switch(client_variables, None)
    if chat.reasoning_effort == "none":
        return variables | _with_switch(client_variables, False)
    return variables | _with_switch({"reasoning_effort": chat.reasoning_effort, **client_variables}, True)


def _with_switch(given: Mapping[str, Any], reasons: bool | None) -> dict[str, Any]:
    """Add the switch for reasoning under both names that templates have for it. A given one wins over `reasons`."""
    check_variables(given)
    switch = given.get("enable_thinking", given.get("thinking", reasons))
    return {"enable_thinking": switch, "thinking": switch, **given} if isinstance(switch, bool) else dict(given)


def _with_modelfile(modelfile: Modelfile, reader: MessageReader, messages: list[Message]) -> list[Message]:
    """Put a Modelfile's system message and examples first. A conversation's own system message replaces the former."""
    examples = [reader.read({"role": role, "content": content}) for role, content in modelfile.messages]
    if messages and messages[0].role == "system":
        return [messages[0], *examples, *messages[1:]]
    if modelfile.system:
        return [reader.read({"role": "system", "content": modelfile.system}), *examples, *messages]
    return [*examples, *messages]


def _split_reasoning(capabilities: TemplateCapabilities, content: str, *, is_raw: bool) -> tuple[str | None, str]:
    """Return the reasoning that an earlier reply holds in its text, or None, and the rest of that text.

    `is_raw` says that replies were kept exactly as the model wrote them, so that a marker is more likely to be one.
    """
    tags = capabilities.reasoning_format
    openers = (tags.reasoning_start, *tags.answer_starts)
    signs = (tags.reasoning_end, *(openers if is_raw else tags.answer_starts))
    if not tags.reasoning_start or not any(sign in content for sign in signs):
        return None, content
    is_marked = content.lstrip().startswith(tuple(each.strip() for each in openers))
    # An answer may well mention the tag, but hardly on a line of its own.
    has_end = (tags.reasoning_end if is_raw else f"\n{tags.reasoning_end}\n") in content
    is_opened_by_prompt = has_end and tags.reasoning_start not in content and capabilities.opens_reasoning
    if not (is_marked or is_opened_by_prompt):
        return None, content
    parsed = parse(ReplyFormat(tags, "" if is_marked else tags.reasoning_start), content)
    return parsed.reasoning, parsed.content


def _with_reasoning_closed(text: str, tags: ReasoningFormat, *, may_call: bool) -> str:
    """Turn reasoning off for a template that has no switch for it, by ending the prompt where the answer begins."""
    opening = tags.opening_in(text)
    if tags.is_reasoning_after(opening):
        text += f"\n{tags.reasoning_end}\n\n" if opening.endswith("\n") else tags.reasoning_end
    if tags.reasoning_start and tags.answer_starts and not (may_call or tags.is_answering_after(opening)):
        if tags.answer_end == tags.reasoning_end and not text.endswith(tags.joiner):
            text += tags.joiner
        text += tags.answer_starts[0]
    return text


def _with_open_reasoning_split(begun: Message, tags: ReasoningFormat, escaped_start: str) -> Message:
    """Return the start of a reply. If its text opens a reasoning and never closes it, that text is the reasoning."""
    if begun.reasoning is not None or not escaped_start or not begun.content.startswith(escaped_start):
        return begun
    return replace(begun, content="", reasoning=begun.content.removeprefix(escaped_start).removeprefix(tags.line_break))


def _part_to_continue(begun: Message, tags: ReasoningFormat, written: str) -> Literal["reasoning", "answer"] | None:
    """Return the part in which the start of a reply ends, or None if it is empty. `written` is the client's text."""
    if begun.content or (tags.reasoning_end and tags.reasoning_end in written):
        return "answer"
    return "reasoning" if tags.reasoning_start and (begun.reasoning or tags.reasoning_start in written) else None


def _with_reply_begun(text: str, tags: ReasoningFormat, begun: Message, *, is_answering: bool) -> str:
    """Return a prompt that ends within a reply: in its answer, or else in its reasoning."""
    if begun.reasoning is not None and tags.reasoning_start:
        opening = tags.opening_in(text)
        if not tags.is_reasoning_after(opening):
            text = text.removesuffix(opening) + tags.reasoning_start + tags.line_break
        text += begun.reasoning
        if not is_answering:
            return text
        text += tags.closing
    return _with_reasoning_closed(text, tags, may_call=False) + begun.content


def render_infill(model: Model, prefix: str, suffix: str) -> Prompt:
    """Return a fill-in-the-middle prompt for the text between `prefix` and `suffix`."""
    llm = model.llm
    markers = model.vocabulary.infill_tokens()
    if markers is None:
        raise LlamaKVError("`suffix` needs a model with fill-in-the-middle tokens, and this has none; leave it out")
    check_length(llm, (prefix + suffix).encode(), model.context_tokens)
    before = [markers[0], *llm.tokenize(prefix.encode(), add_bos=False)]
    after = [markers[1], *llm.tokenize(suffix.encode(), add_bos=False)]
    both = after + before if llm.spm_infill else before + after
    return Prompt(as_tokens([*llm.tokenize(b"", add_bos=True)[:1], *both, markers[2]]))


# Finding the message at a place in a prompt. Templates reword and escape, so messages are found by landmarks.


def _locate(text: str, position: int, messages: Sequence[Message], tools: Toolset) -> int | str:
    """Return the index of the message that holds this character of the prompt, or else words for the place."""
    previous_end = 0
    # Calls end with numbers and markup that make no landmark, so their message reaches up to the next one.
    previous_caller: int | None = None
    for index, message in enumerate(messages):
        if not (spans := list(_spans_of(message, text, previous_end))):
            continue
        start = min(span.start for span in spans)
        if position < start:
            if previous_caller is not None:
                return previous_caller
            if tools and not message.calls and all(name in text[previous_end:start] for name in tools.names):
                return "the tools"
            return index if previous_end else "the template's own text"
        previous_end = max(span.stop for span in spans)
        previous_caller = index if message.calls else None
        if position <= previous_end:
            return index
    return "the end of the prompt" if previous_caller is None else previous_caller


def _spans_of(message: Message, text: str, start: int) -> Iterator[range]:
    """Yield where the message's content, and the names and arguments of its calls, are in the prompt after `start`.

    Templates differ in the order of a call's arguments, and in whether the content comes before the calls.
    """
    if content := _span_of(MEDIA.sub("", message.content), text, start):
        yield content
    for call in message.calls:
        if name := _span_of(call.name, text, start):
            spans = [name, *filter(None, (_span_of(each, text, name.stop) for each in _texts_in(call.arguments)))]
            start = max(span.stop for span in spans)
            yield from spans


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _texts_in(item)


def _span_of(wanted: str, text: str, earliest: int) -> range | None:
    """Return roughly where `wanted` first is in `text` after `earliest`, or None if its first landmark is not there."""
    wanted = wanted.replace(BREAK, "").strip()
    head, tail = _landmark(wanted, 0), _landmark(wanted, max(0, len(wanted) - _SEARCHED_CHARACTERS))
    if head is None or (found := text.find(head[0], earliest)) < 0:
        return None
    start = max(earliest, found - head.start())
    # Escapes push the end further on.
    if tail and (found := text.find(tail[0], start + tail.start(), start + _LONGEST_ESCAPE * len(wanted))) >= 0:
        return range(start, min(found + len(wanted) - tail.start(), len(text)))
    return range(start, min(start + len(wanted), len(text)))


def _landmark(text: str, start: int) -> re.Match[str] | None:
    return max(_LANDMARK.finditer(text, start, start + _SEARCHED_CHARACTERS), key=lambda run: len(run[0]), default=None)
