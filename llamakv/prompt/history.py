"""Keeps a conversation usable, whatever a tool or a newer client has put into its history.

Agents send their whole history with every request, so refusing one part of it would end every later turn. A part that
the model cannot take is therefore replaced by a short placeholder, from which the model learns that it is missing. Only
the system prompt and the question itself are left as they are, so that their faults are reported.
"""

import json
import logging
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

from llamakv.cache.namespaces import memoized
from llamakv.documents.text import printable
from llamakv.prompt.messages import TEXT_PARTS, Messages, text_part

_RESULT_ROLES = ("tool", "function")
_SYSTEM_ROLES = ("system", "developer")
_KINDS = {"image_url": "image", "input_image": "image", "input_file": "file", "input_audio": "audio"}


def usable_messages(messages: Messages, takes_media: Callable[[str], bool]) -> list[Mapping[str, Any]]:
    """Return the messages, with placeholders in their history. `takes_media` says whether a URL can be used."""
    strict = _strict_places(messages)
    return [message if index in strict else _usable(message, takes_media) for index, message in enumerate(messages)]


def stand_in_for_media(messages: Messages, url: str) -> str | None:
    """Return the placeholder for an image that turns out to be unreadable, or None if it is not in the history."""
    contents = (messages[index].get("content") for index in _strict_places(messages))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return None if url in map(media_url_of, parts) else placeholder("image")


def media_url_of(part: Any) -> str | None:
    """Return the URL of a message's part, or None unless it is a well-formed image or audio clip."""
    value = part.get("image_url") if isinstance(part, Mapping) and part.get("type") == "image_url" else None
    url = value.get("url") if isinstance(value, Mapping) else value
    return url if isinstance(url, str) else None


def placeholder(kind: object) -> str:
    """Return the text that stands for something of this kind, and log the first of each kind."""
    name = _KINDS.get(str(kind), f"{kind!s:.40}")
    _warn_of(name)
    return f"[{name} left out: the model cannot read it]"


@memoized(64)
def _warn_of(kind: str) -> None:
    message = "a conversation's history has content of type %s, which this model cannot read; it gets a placeholder"
    logging.getLogger("llamakv").warning(message, printable(kind))


def _strict_places(messages: Messages) -> set[int]:
    """Return the indices of the opening system messages, and of the question that the reply is to answer.

    Clients pass a tool's images on in a user's message after its result, so such a message is no question.
    """
    roles = [message.get("role") for message in messages]
    places = set(takewhile(lambda index: roles[index] in _SYSTEM_ROLES, range(len(roles))))
    others = [index for index, role in enumerate(roles) if role not in (*_SYSTEM_ROLES, "assistant")]
    if others and roles[last := others[-1]] == "user" and (last == 0 or roles[last - 1] not in _RESULT_ROLES):
        places.add(last)
    return places


def _usable(message: Mapping[str, Any], takes_media: Callable[[str], bool]) -> Mapping[str, Any]:
    content = message.get("content")
    if isinstance(content, list) and (message.get("role") not in _RESULT_ROLES or all(map(_is_part, content))):
        content = [_usable_part(part, message, takes_media) if _is_part(part) else part for part in content]
    elif message.get("role") in _RESULT_ROLES and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False, default=str)
    usable: Mapping[str, Any] = _with_whole_characters({**message, "content": content})
    return usable


def _is_part(value: object) -> bool:
    """Return whether a value is a part of a message's content, and not just an item of a tool's own data."""
    if not isinstance(value, Mapping) or not isinstance(kind := value.get("type"), str):
        return False
    return kind != "text" or isinstance(value.get("text"), str)


def _usable_part(
    part: Mapping[str, Any], message: Mapping[str, Any], takes_media: Callable[[str], bool]
) -> Mapping[str, Any]:
    kind = part["type"]
    if kind in TEXT_PARTS and isinstance(part.get(kind), str):
        return text_part(part[kind]) if kind == "thinking" and message.get("role") != "assistant" else part
    if (url := media_url_of(part)) and takes_media(url):
        return part
    if isinstance(part.get("text"), str):
        return text_part(part["text"])
    return text_part(f"\n{placeholder(kind)}\n")


def _with_whole_characters(value: Any) -> Any:
    """Return JSON data in which each half of a surrogate pair is a question mark.

    JavaScript clients shorten a tool's output by its UTF-16 length, and so cut emoji in two.
    """
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, Mapping):
        return {_with_whole_characters(key): _with_whole_characters(item) for key, item in value.items()}
    return [_with_whole_characters(item) for item in value] if isinstance(value, list) else value
