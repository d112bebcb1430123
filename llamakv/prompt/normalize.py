"""Reshaping a conversation into one that its template shows whole."""

import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import regex

from llamakv.cache.namespaces import compiled
from llamakv.output.tool_formats import pattern
from llamakv.output.tools import MessageCall, Toolset
from llamakv.prompt.capabilities import TemplateCapabilities
from llamakv.prompt.messages import Message
from llamakv.prompt.template import Rendered, TemplateError
from llamakv.prompt.tokenizer import ASIDE, aside_mark

SEPARATOR = "\n\n"
# For templates that insist on a turn where the conversation has none.
_FILLER = "..."
_TOOLS_NOTE = """\
When you lack some information, or need to act, you may call one of these functions:
{tools}

To do so, write:
{example}
The user then sends its result. Once you have that, do not repeat the call: answer in plain words."""


def render_messages(
    dialect: TemplateCapabilities,
    messages: Sequence[Message],
    tools: Toolset,
    variables: Mapping[str, Any],
    date: datetime.date | None,
) -> Rendered:
    asides: list[str] = []
    is_simple = not any(each.calls or each.reasoning or each.role == "tool" for each in messages)
    if dialect.is_understood:
        if not is_simple:
            messages = list(_with_calls_shown(dialect, messages, asides))
        if tools and not dialect.shows_tools:
            messages, tools = _with_tools_described(dialect, messages, tools), Toolset()
        messages = _all_shown(dialect, messages)
    spelling = dialect.spelling if is_simple else dialect.full_spelling
    rendered = dialect.template.render(list(map(spelling.spell, messages)), tools.as_list() or None, variables, date)
    return rendered._replace(text=_with_asides(dialect, rendered.text, asides)) if asides else rendered


def _all_shown(dialect: TemplateCapabilities, messages: Sequence[Message]) -> list[Message]:
    """Some templates show a system message only in some conversations, such as those that end with a user's."""
    has_system = any(each.role == "system" for each in messages)
    for keeps_system in (True, False) if has_system and dialect.takes_system else (False,):
        shown = _in_accepted_order(dialect, _with_systems_shown(dialect, messages, keeps_first=keeps_system))
        role = dialect.left_out(tuple("calls" if each.calls else each.role for each in shown))
        if role is None:
            return shown
    raise TemplateError(f"the model's chat template would leave out a message of the role {role!r:.80}; use another")


def _joined(first: Message, second: Message) -> Message:
    content = SEPARATOR.join(filter(None, (first.content, second.content)))
    return replace(second, content=content, others=first.others | second.others)


def _with_calls_shown(
    dialect: TemplateCapabilities, messages: Sequence[Message], asides: list[str]
) -> Iterator[Message]:
    if not dialect.takes_any_order:
        messages = _with_replies_joined(messages)
    if dialect.shows_calls and not dialect.shows_several_calls:
        messages = list(_one_call_each(messages))
    results: list[str] = []
    for index, message in enumerate(messages):
        if message.role == "tool" and not dialect.shows_results:
            results.append(f"<tool_response>\n{message.content}\n</tool_response>")
            if index + 1 == len(messages) or messages[index + 1].role != "tool":
                yield Message("user", "\n".join(results))
                results = []
        elif message.calls and not dialect.shows_calls:
            written = dialect.call_formats[0].write(message.calls)
            yield replace(message, content="\n".join(filter(None, (message.content, written))), calls=())
        elif message.calls and message.content and not dialect.shows_text_before_calls:
            first, *others = message.calls
            yield replace(
                message, content="", calls=(first._replace(name=aside_mark(len(asides)) + first.name), *others)
            )
            asides.append(message.content)
        else:
            yield message


def _with_replies_joined(messages: Sequence[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        follows_text = joined and joined[-1].role == message.role == "assistant" and not joined[-1].calls
        joined.append(_joined(joined.pop(), message) if follows_text else message)
    return joined


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call becomes a message, followed by its own result."""
    placed: set[int] = set()
    for index, message in enumerate(messages):
        if len(message.calls) < 2:
            yield from [message] * (index not in placed)
            continue
        results = list(takewhile(lambda at: messages[at].role == "tool", range(index + 1, len(messages))))
        for call in message.calls:
            yield replace(message, calls=(call,)) if call is message.calls[0] else Message("assistant", calls=(call,))
            own = next((at for at in results if messages[at].call_id == call.id and at not in placed), None)
            if own is not None:
                placed.add(own)
                yield messages[own]


def _with_asides(dialect: TemplateCapabilities, text: str, asides: list[str]) -> str:
    """Put the text that came before a call, which this template has no place for, where the model wrote it."""
    layout, calls = dialect.layout, dialect.own_call_format or dialect.call_formats[0]
    # Under a joiner, a space before the call belongs to its header.
    start = compiled(" ?" * bool(layout.joiner) + rf"{pattern(calls.start)}\s*", regex.REVERSE)
    before, after = "", "\n" * calls.is_bare
    if layout.answer_starts:
        before, after = layout.answer_starts[-1], layout.answer_end + layout.joiner
    text, *rest = ASIDE.split(text)
    waiting = dict(enumerate(asides))
    for index, following in zip(rest[::2], rest[1::2], strict=True):
        if aside := waiting.pop(int(index), None):
            opening = start.match(text)
            position = opening.start() if opening and calls.start else len(text)
            text = text[:position] + before + aside + after + text[position:]
        text += following
    return text


def _with_tools_described(dialect: TemplateCapabilities, messages: Sequence[Message], tools: Toolset) -> list[Message]:
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions.values())
    example = dialect.call_formats[0].write([MessageCall("a1b2c3d4e", "function_name", {"argument_name": "value"})])
    note = Message("system", _TOOLS_NOTE.format(tools=listed, example=example))
    return [_joined(messages[0], note), *messages[1:]] if messages[0].role == "system" else [note, *messages]


def _with_systems_shown(
    dialect: TemplateCapabilities, messages: Sequence[Message], *, keeps_first: bool
) -> list[Message]:
    """One that the template refuses becomes the user's text in its place. Moving it would change the whole prefix."""
    shown: list[Message] = []
    is_open = False
    """The last of `shown` was a system message, and takes in the user's next."""
    for message in messages:
        last = shown[-1] if shown else None
        is_system = message.role == "system"
        if is_system and not (dialect.takes_late_system if shown else keeps_first):
            message = replace(message, role="system" if last and len(shown) == 1 and last.role == "system" else "user")
            shown.append(_joined(shown.pop(), message) if last and last.role == message.role else message)
            is_open = message.role == "user"
        else:
            shown.append(_joined(shown.pop(), message) if is_open and message.role == "user" else message)
            is_open = False
    if all(each.role != "user" for each in shown) and dialect.needs_a_question:
        first = shown[0]
        shown[:1] = [replace(first, role="user")] if first.role == "system" else [Message("user", _FILLER), first]
    return shown


def _in_accepted_order(dialect: TemplateCapabilities, messages: Sequence[Message]) -> list[Message]:
    ordered: list[Message] = []
    for message in messages:
        role, last = message.role, ordered[-1].role if ordered else "system"
        if role == "assistant" and not (message.content or message.calls) and not dialect.takes_empty_reply:
            message = replace(message, content=_FILLER)
        if role == last in ("user", "assistant") and not ordered[-1].calls and not dialect.takes_any_order:
            message = _joined(ordered.pop(), message)
        elif (last, role) == ("system", "assistant") and len(ordered) < 2 and not dialect.takes_any_order:
            ordered.append(Message("user", _FILLER))
        elif (last, role) == ("tool", "user") and dialect.shows_calls and not dialect.takes_question_after_result:
            ordered.append(Message("assistant", _FILLER))
        ordered.append(message)
    return ordered
