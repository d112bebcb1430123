"""Which message a token of a rendered prompt belongs to. Templates reword and escape, so this goes by landmarks."""

import re
from collections.abc import Sequence

from llamakv.conversation.marks import MEDIA, unbroken
from llamakv.conversation.messages import Message
from llamakv.conversation.tools import Toolset

# No template escapes these characters.
_PLAIN_RUN = re.compile(r"[A-Za-z0-9][A-Za-z0-9 ,.:_-]{0,60}[A-Za-z0-9]|\w+")
_SEARCHED_CHARACTERS = 300


def locate(before: str, after: str, messages: Sequence[Message], tools: Toolset) -> int | str:
    """The index of the message in which the prompt's text `before` meets `after`, or else words for the place."""
    text, position, previous_end = before + after, len(before), 0
    for index, message in enumerate(messages):
        calls = "".join(call.name + call.arguments_json for call in message.calls)
        own = unbroken(MEDIA.sub("", message.content)).strip() or unbroken(calls)
        landmark = max(_PLAIN_RUN.finditer(own[:_SEARCHED_CHARACTERS]), key=lambda run: len(run[0]), default=None)
        if landmark is None or (found := text.find(landmark[0], previous_end)) < 0:
            continue
        start = max(previous_end, found - landmark.start())
        if position < start:
            is_among_tools = not calls and bool(tools) and all(name in text[previous_end:start] for name in tools.names)
            return "the tools" if is_among_tools else index if previous_end else "the template's own text"
        previous_end = min(start + len(own), len(text))
        if position <= previous_end:
            return index
    return "the end of the prompt"
