"""Reshapes a conversation into one that its chat template shows whole, and renders it.

Many templates refuse, or silently drop, what they were not written for: tools, a late system message, or two messages
of one role. Each step here works around one such lack, and only if `TemplateCapabilities` has found it.
"""

import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

import regex

from llamakv.cache.namespaces import compiled
from llamakv.output.tool_formats import gap_pattern
from llamakv.output.tools import MessageCall, Toolset
from llamakv.prompt.capabilities import TemplateCapabilities
from llamakv.prompt.messages import Message
from llamakv.prompt.template import Rendered, TemplateError
from llamakv.prompt.tokenizer import ASIDE, aside_mark

# For templates that insist on a turn where the conversation has none.
_FILLER = "..."
_TOOLS_NOTE = """\
When you lack some information, or need to act, you may call one of these functions:
{tools}

To do so, write:
{example}
The user then sends its result. Once you have that, do not repeat the call: answer in plain words."""
_EXAMPLE_CALL = MessageCall("a1b2c3d4e", "function_name", {"argument_name": "value"})


def render_messages(
    capabilities: TemplateCapabilities,
    messages: Sequence[Message],
    tools: Toolset,
    variables: Mapping[str, Any],
    date: datetime.date | None,
) -> Rendered:
    """Render a conversation as a prompt's text. Raise `TemplateError` if the template fails or would drop a message."""
    asides: list[str] = []
    is_simple = not any(each.calls or each.reasoning or each.role == "tool" for each in messages)
    if capabilities.is_understood:
        if not is_simple:
            messages = _with_reasoning_shown(capabilities, messages)
            messages = _with_calls_shown(capabilities, messages, asides)
        if tools and not capabilities.shows_tools:
            messages = _with_tools_described(capabilities, messages, tools)
            tools = Toolset()
        messages = _with_every_role_shown(capabilities, messages)
    spelling = capabilities.spelling if is_simple else capabilities.full_spelling
    spelled = [spelling.spell(message) for message in messages]
    rendered = capabilities.template.render(spelled, tools.as_list() or None, variables, date)
    return rendered._replace(text=_with_asides(capabilities, rendered.text, asides)) if asides else rendered


def _joined(first: Message, second: Message) -> Message:
    """Return the second message, with the text of the first as a paragraph before its own."""
    content = "\n\n".join(filter(None, (first.content, second.content)))
    return replace(second, content=content, others=first.others | second.others)


def _with_reasoning_shown(capabilities: TemplateCapabilities, messages: Sequence[Message]) -> list[Message]:
    """Put the reasoning of the current tool loop into its replies' text, for a template that shows only that.

    The model needs its plan to finish the task, and the cache has the reply as the model wrote it. As in templates that
    have a field for reasoning, that of earlier questions is dropped.
    """
    shown = list(messages)
    for index in range(len(shown) - 1, -1, -1):
        message = shown[index]
        if message.role == "user" and (index == 0 or shown[index - 1].role != "tool"):
            break
        if message.calls and message.reasoning and (around := capabilities.around_reasoning_in_content):
            shown[index] = replace(message, content=around[0] + message.reasoning + around[1] + message.content)
    return shown


# Tools, calls and results


def _with_calls_shown(
    capabilities: TemplateCapabilities, messages: Sequence[Message], asides: list[str]
) -> list[Message]:
    """Rewrite the calls and results that the template cannot show. Results become a user's message, and calls text.

    An aside is text before a call, where the template has no place for that. It is moved to the list `asides`, and a
    mark on the call's name tells `_with_asides` where it belongs.
    """
    if not capabilities.takes_any_order:
        messages = _with_replies_joined(messages)
    if capabilities.shows_calls and not capabilities.shows_several_calls:
        messages = list(_one_call_each(messages))
    shown: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result and not capabilities.shows_results:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            shown.append(Message("user", "\n".join(results)))
            continue
        for message in run:
            if message.calls and not capabilities.shows_calls:
                written = capabilities.call_formats[0].write(message.calls)
                gap = "" if not message.content or (message.reasoning and message.content.endswith("\n")) else "\n"
                message = replace(message, content=message.content + gap + written, calls=())
            elif message.calls and message.content and not capabilities.shows_text_before_calls:
                marked = message.calls[0]._replace(name=aside_mark(len(asides)) + message.calls[0].name)
                asides.append(message.content)
                message = replace(message, content="", calls=(marked, *message.calls[1:]))
            shown.append(message)
    return shown


def _with_replies_joined(messages: Sequence[Message]) -> list[Message]:
    """Join each reply without calls to a reply that follows it at once."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role == "assistant" and not joined[-1].calls:
            message = _joined(joined.pop(), message)
        joined.append(message)
    return joined


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield the messages, with each call as a message of its own that its result follows."""
    placed: set[int] = set()
    for index, message in enumerate(messages):
        if len(message.calls) < 2:
            if index not in placed:
                yield message
            continue
        results = list(takewhile(lambda at: messages[at].role == "tool", range(index + 1, len(messages))))
        for call in message.calls:
            yield replace(message, calls=(call,)) if call is message.calls[0] else Message("assistant", calls=(call,))
            own = next((at for at in results if messages[at].call_id == call.id and at not in placed), None)
            if own is not None:
                placed.add(own)
                yield messages[own]


def _with_asides(capabilities: TemplateCapabilities, text: str, asides: list[str]) -> str:
    """Put each aside into the rendered text where the model wrote it, which is before the start of its call."""
    tags = capabilities.reasoning_format
    call_format = capabilities.own_call_format or capabilities.call_formats[0]
    # Under a joiner, a space before the call belongs to its header.
    space = " ?" if tags.joiner else ""
    start_at_end = compiled(rf"{space}{gap_pattern(call_format.start)}\s*", regex.REVERSE)
    before = ""
    after = "\n" if call_format.is_bare else ""
    if tags.answer_starts:
        before, after = tags.answer_starts[-1], tags.answer_end + tags.joiner
    text, *rest = ASIDE.split(text)
    unplaced = dict(enumerate(asides))  # A template may write a call's name more than once.
    for index, following in zip(rest[::2], rest[1::2], strict=True):
        if aside := unplaced.pop(int(index), None):
            opening = start_at_end.match(text)
            position = opening.start() if opening and call_format.start else len(text)
            text = text[:position] + before + aside + after + text[position:]
        text += following
    return text


def _with_tools_described(
    capabilities: TemplateCapabilities, messages: Sequence[Message], tools: Toolset
) -> list[Message]:
    """Describe the tools, and how to call them, in the system message."""
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions.values())
    example = capabilities.call_formats[0].write([_EXAMPLE_CALL])
    note = Message("system", _TOOLS_NOTE.format(tools=listed, example=example))
    return [_joined(messages[0], note), *messages[1:]] if messages[0].role == "system" else [note, *messages]


# Roles and their order


def _with_every_role_shown(capabilities: TemplateCapabilities, messages: Sequence[Message]) -> list[Message]:
    """Fit the roles and their order to the template, and check that it then drops no message.

    Some templates show a system message only in some conversations, such as those that end with a user's. So if the
    first attempt loses a message, the second has no first system message.
    """
    tries_system = any(each.role == "system" for each in messages) and capabilities.takes_system
    attempts = (True, False) if tries_system else (False,)
    for keeps_system in attempts:
        shown = _in_accepted_order(capabilities, _with_systems_shown(capabilities, messages, keeps_first=keeps_system))
        role = capabilities.dropped_role(["calls" if each.calls else each.role for each in shown])
        if role is None:
            return shown
    raise TemplateError(f"the model's chat template would leave out a message of the role {role!r:.80}; use another")


def _with_systems_shown(
    capabilities: TemplateCapabilities, messages: Sequence[Message], *, keeps_first: bool
) -> list[Message]:
    """Turn each system message that the template refuses into the user's text, in the same place.

    Moving it to the start would change the whole prefix. One that follows the first system message joins that.
    """
    shown: list[Message] = []
    follows_converted = False  # A system message that became the user's takes in the user's next message.
    for message in messages:
        is_refused = message.role == "system" and not (capabilities.takes_late_system if shown else keeps_first)
        if is_refused and not (len(shown) == 1 and shown[0].role == "system"):
            message = replace(message, role="user")
        if (is_refused or follows_converted) and shown and shown[-1].role == message.role:
            message = _joined(shown.pop(), message)
        shown.append(message)
        follows_converted = is_refused and message.role == "user"
    if all(each.role != "user" for each in shown) and capabilities.needs_a_question:
        first = shown[0]
        shown[:1] = [replace(first, role="user")] if first.role == "system" else [Message("user", _FILLER), first]
    return shown


def _in_accepted_order(capabilities: TemplateCapabilities, messages: Sequence[Message]) -> list[Message]:
    """Join neighbours of one role, and add filler turns, where the template demands that roles take turns."""
    ordered: list[Message] = []
    for message in messages:
        last = ordered[-1].role if ordered else "system"
        role = message.role
        if role == "assistant" and not (message.content or message.calls) and not capabilities.takes_empty_reply:
            message = replace(message, content=_FILLER)
        is_repeated = role == last and role in ("user", "assistant") and not ordered[-1].calls
        is_reply_first = (last, role) == ("system", "assistant") and len(ordered) < 2
        follows_result = (last, role) == ("tool", "user")
        if is_repeated and not capabilities.takes_any_order:
            message = _joined(ordered.pop(), message)
        elif is_reply_first and not capabilities.takes_any_order:
            ordered.append(Message("user", _FILLER))
        elif follows_result and capabilities.shows_calls and not capabilities.takes_question_after_result:
            ordered.append(Message("assistant", _FILLER))
        ordered.append(message)
    return ordered
