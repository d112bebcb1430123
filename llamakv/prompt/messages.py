"""Reads OpenAI's chat messages, in all their spellings, into one plain `Message` type."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.output.tools import MessageCall
from llamakv.prompt.tokenizer import media_mark

Messages = Sequence[Mapping[str, Any]]
"""Messages as a client gives them."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "refusal", "thinking")
"""The types of content parts that hold text, each under a field that is named as the type."""
_ROLES = {"developer": "system", "function": "tool"}
_READ_FIELDS = {"role", "content", "refusal", "tool_calls", "function_call", "tool_call_id", *REASONING_FIELDS}
_BAD_CALL = 'each of `tool_calls` must be like {"function": {"name": "f", "arguments": "{}"}}'
_BAD_PART = 'a part of a message\'s `content` must be like {"type": "text", "text": "Hi"}'


@dataclass(frozen=True)
class Message:
    """One message of a conversation. Its texts have been escaped against special-token injection."""

    role: str
    content: str = ""
    """The text, with a `media_mark` in place of each image or audio clip."""
    reasoning: str | None = None
    """A reply's reasoning. None means that the client did not say."""
    calls: tuple[MessageCall, ...] = ()
    call_id: str = ""
    """The id of the call that a tool's message answers."""
    others: dict[str, Any] = field(default_factory=dict)
    """Fields that only some templates read, such as `name`."""


class MessageReader:
    """Reads the messages of one conversation in order, pairing results with calls and collecting media URLs.

    Args:
        escape: Escapes the special tokens in any JSON data.
        split_reasoning: Splits a reply's text into the reasoning that it holds, or None, and the rest.
    """

    def __init__(self, escape: Callable[[Any], Any], split_reasoning: Callable[[str], tuple[str | None, str]]) -> None:
        self.media_urls: list[str] = []
        self._escape = escape
        self._split_reasoning = split_reasoning
        self._unanswered: list[tuple[str, MessageCall]] = []
        """The last reply's calls that have no result yet, each with the id that the client gave it."""
        self._ids: set[str] = set()

    def read(self, given: Mapping[str, Any]) -> Message:
        """Read the next message. Raise `LlamaKVError` if it is malformed."""
        check_message(given)
        role = _ROLES.get(given["role"], given["role"])
        content = given.get("content")
        if not isinstance(content, list):
            content = [text_part(content or given.get("refusal") or "")]
        runs, thought = self._read_parts(content)
        others = self._escape({name: value for name, value in given.items() if name not in _READ_FIELDS and value})
        if role == "assistant":
            sent = [given[name] for name in REASONING_FIELDS if isinstance(given.get(name), str)]
            reasoning = max(sent, key=len, default=thought)
            if reasoning is None:
                reasoning, runs[0] = self._split_reasoning(runs[0])
            self._unanswered = self._read_calls(given)
            calls = tuple(call for _, call in self._unanswered)
            return Message(role, self._joined(runs), self._escape(reasoning), calls, others=others)
        if thought is not None:
            raise LlamaKVError(f"a {role:.80} message has a part of type 'thinking'; give it as text")
        call = self._answered_call(given) if role == "tool" else None
        if call and call.name:
            others = {"name": call.name} | others
        return Message(self._escape(role), self._joined(runs), call_id=call.id if call else "", others=others)

    def _read_parts(self, parts: list[Any]) -> tuple[list[str], str | None]:
        """Return the runs of text before, between and after the media, and the text of any thinking parts."""
        runs: list[list[str]] = [[]]
        thoughts: list[str] = []
        for part in parts:
            kind, value = part["type"], part.get(part["type"])
            if kind == "image_url":
                url = value.get("url") if isinstance(value, Mapping) else value
                if not isinstance(url, str):
                    raise LlamaKVError(_BAD_PART)
                self.media_urls.append(url)
                runs.append([])
            elif kind not in TEXT_PARTS or not isinstance(value, str):
                fix = "give text, or images and audio as image_url parts"
                raise LlamaKVError(f"a message has a part of type {kind!r:.80}; {fix}")
            elif kind == "thinking":
                thoughts.append(value)
            else:
                runs[-1].append(value)
        return ["".join(run) for run in runs], "".join(thoughts) if thoughts else None

    def _joined(self, runs: list[str]) -> str:
        """Escape the runs of the message that was just read, and join them with the marks of its media."""
        first, *later = map(self._escape, runs)
        first_media = len(self.media_urls) - len(later)
        return "".join([first, *(media_mark(index) + run for index, run in enumerate(later, first_media))])

    def _read_calls(self, given: Mapping[str, Any]) -> list[tuple[str, MessageCall]]:
        """Return a reply's calls, each with the id that the client gave it."""
        listed = given.get("tool_calls") or []
        if not listed and given.get("function_call"):
            listed = [{"function": given["function_call"]}]
        if not isinstance(listed, list) or not all(isinstance(each, Mapping) for each in listed):
            raise LlamaKVError(_BAD_CALL)
        calls = []
        for each in listed:
            function = each.get("function")
            if (kind := str(each.get("type", "function"))) != "function" and function is None:
                own = each[kind] if isinstance(each.get(kind), Mapping) else {}
                arguments = {name: value for name, value in own.items() if name != "name"}
                function = {"name": own.get("name", kind), "arguments": arguments}
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise LlamaKVError(_BAD_CALL)
            given_id = str(each.get("id") or "")
            fields = [self._unique_id(given_id), function["name"], arguments_of(function.get("arguments"))]
            calls.append((given_id, MessageCall(*self._escape(fields))))
        return calls

    def _unique_id(self, call_id: str) -> str:
        """Replace an id that is empty or used. Some templates show only one of the results that have the same id."""
        number = len(self._ids)
        while not call_id or call_id in self._ids:
            call_id = f"call{number:05}"
            number += 1
        self._ids.add(call_id)
        return call_id

    def _answered_call(self, given: Mapping[str, Any]) -> MessageCall:
        """Take the call that a result answers. With no id that is the next call, and an unknown id gets no name."""
        call_id = str(given.get("tool_call_id") or "")
        index = next((at for at, (each, _) in enumerate(self._unanswered) if call_id in (each, "")), None)
        return MessageCall(self._escape(call_id), "", {}) if index is None else self._unanswered.pop(index)[1]


def check_message(message: Mapping[str, Any]) -> None:
    """Raise `LlamaKVError` unless the message has a role, and content that is text or a list of typed parts."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role != role.strip().lower() or not role:
        raise LlamaKVError(f"{role!r:.80} is not a role; give a lower-case one such as system, user or assistant")
    if content is None and not isinstance(message.get("refusal"), str | None):
        raise LlamaKVError("a message's `refusal` must be text")
    if role in ("tool", "function"):
        return  # A tool may return any data.
    if isinstance(content, list):
        for part in content:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
                raise LlamaKVError(_BAD_PART)
    elif not isinstance(content, str) and (content is not None or role != "assistant"):
        raise LlamaKVError(f"a {role:.80} message needs a `content` of text or a list of parts")


def text_part(text: str) -> dict[str, Any]:
    """Return text as a part of a message's `content`."""
    return {"type": "text", "text": text}


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Sort tool results into the order of their calls. Clients pair the two by id, and most templates by position."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        places = {call.id: place for place, call in enumerate(ordered[-1].calls)} if is_result and ordered else {}
        ordered += sorted(run, key=lambda message: places.get(message.call_id, len(places)))
    return ordered


def arguments_of(given: Any) -> dict[str, Any]:
    """Return a call's arguments as an object, which templates need. Any other value goes under the key `arguments`.

    Clients send back whatever the model wrote, even if that was cut off.
    """
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given.strip() or "{}", strict=False)
            # An escape in the JSON may spell half of a surrogate pair, which is not text.
            given = json.loads(json.dumps(given, ensure_ascii=False).encode(errors="replace"))
    if isinstance(given, Mapping):
        return dict(given)
    return {} if given is None else {"arguments": given}
