"""Keeps a conversation usable, whatever a tool or a newer client has put into its history.

Agents send their whole history with every request, so refusing one part of it would end every later turn. A part that
the model cannot take is therefore replaced: media by a short placeholder, and anything else by its JSON. Only the
system prompt and the question itself are left as they are, so that their faults are reported.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

from llamakv.cache.namespaces import memoized
from llamakv.documents.text import printable
from llamakv.prompt.messages import TEXT_PARTS, Messages, text_part

_RESULT_ROLES = ("tool", "function")
_SYSTEM_ROLES = ("system", "developer")
_KINDS = {"image_url": "image", "input_image": "image", "input_file": "file", "input_audio": "audio"}
_MEDIA_TYPES = {*_KINDS, "audio", "document", "file", "image", "video", "video_url"}
# The fields in which the protocols' media parts have their content. A tool's own rows may have such a type too.
_MEDIA_FIELDS = {*_MEDIA_TYPES, "data", "file_data", "file_id", "file_url", "source"}
_TEXT_TYPES = ("text", "input_text", "output_text")
# Base64 has digits, unlike a long run of letters such as a gene.
_ENCODED = re.compile(r'"(data:[^",]{0,99},)?(?=[A-Za-z+/=_-]*\d)[A-Za-z0-9+/=_-]{500,}"')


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


def result_parts(content: object) -> list[Any]:
    """Return what a tool returned as a list of parts. Data of the tool's own, in any shape, becomes its JSON."""
    if content is None or isinstance(content, str):
        return [text_part(content)] if content else []
    if isinstance(content, list) and (not content or any(map(_is_known_part, content))):
        return [part if _is_known_part(part) else text_part(stand_in_for_part(part)) for part in content]
    return [text_part(stand_in_for_part(content))]


def stand_in_for_part(part: object) -> str:
    """Return the text for something that the model cannot take: a placeholder for media, and else its JSON."""
    if isinstance(part, Mapping) and _is_media(part):
        return placeholder(part["type"])
    return _ENCODED.sub('"[left out]"', json.dumps(part, ensure_ascii=False, default=str))


def _is_media(part: Mapping[str, Any]) -> bool:
    return str(part.get("type")) in _MEDIA_TYPES and not _MEDIA_FIELDS.isdisjoint(part)


def _is_known_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    is_text = part.get("type") in _TEXT_TYPES and isinstance(part.get("text"), str)
    return is_text or _is_media(part) or part.get("type") in ("search_result", "tool_reference")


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

    Clients pass a tool's images on in users' messages after its result, so until the next reply there is no question.
    """
    roles = [message.get("role") for message in messages]
    places = set(takewhile(lambda index: roles[index] in _SYSTEM_ROLES, range(len(roles))))
    others = [index for index, role in enumerate(roles) if role not in (*_SYSTEM_ROLES, "assistant")]
    since_reply = takewhile(lambda role: role != "assistant", reversed(roles[: others[-1]] if others else []))
    if others and roles[others[-1]] == "user" and not any(role in _RESULT_ROLES for role in since_reply):
        places.add(others[-1])
    return places


def _usable(message: Mapping[str, Any], takes_media: Callable[[str], bool]) -> Mapping[str, Any]:
    content = message.get("content")
    if message.get("role") in _RESULT_ROLES and not isinstance(content, str | None):
        content = result_parts(content)
    if isinstance(content, list):
        content = [_usable_part(part, message, takes_media) for part in content]
    usable: Mapping[str, Any] = _with_whole_characters({**message, "content": content})
    return usable


def _usable_part(part: Any, message: Mapping[str, Any], takes_media: Callable[[str], bool]) -> Any:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in TEXT_PARTS and isinstance(part.get(kind), str):
        return text_part(part[kind]) if kind == "thinking" and message.get("role") != "assistant" else part
    if (url := media_url_of(part)) and takes_media(url):
        return part
    if kind in _TEXT_TYPES and isinstance(part.get("text"), str):
        return text_part(part["text"])
    return text_part(f"\n{stand_in_for_part(part)}\n")


def _with_whole_characters(value: Any) -> Any:
    """Return JSON data in which each half of a surrogate pair is a question mark.

    JavaScript clients shorten a tool's output by its UTF-16 length, and so cut emoji in two.
    """
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, Mapping):
        return {_with_whole_characters(key): _with_whole_characters(item) for key, item in value.items()}
    return [_with_whole_characters(item) for item in value] if isinstance(value, list) else value
