"""Which message a token of a rendered prompt belongs to. Templates reword and escape, so this goes by landmarks."""

import re
from collections.abc import Iterator, Sequence

from llamakv.conversation.marks import MEDIA, unbroken
from llamakv.conversation.messages import Message
from llamakv.conversation.tools import Toolset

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
