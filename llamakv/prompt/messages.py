"""OpenAI's messages, in all their spellings, as one plain type."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.output.tools import MessageCall
from llamakv.prompt.tokenizer import media_mark

Messages = Sequence[Mapping[str, Any]]
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_BAD_PART = 'a part of a message\'s `content` must be like {"type": "text", "text": "Hi"}'
_ROLES = {"developer": "system", "function": "tool"}
_READ_FIELDS = {"role", "content", "refusal", "tool_calls", "function_call", "tool_call_id", *REASONING_FIELDS}


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    """With a mark for each image."""
    reasoning: str | None = None
    """None if the client did not say."""
    calls: tuple[MessageCall, ...] = ()
    call_id: str = ""
    """Of the call that a tool's message answers."""
    others: dict[str, Any] = field(default_factory=dict)
    """Fields that only some templates read, such as `name`."""


def check_message(message: Mapping[str, Any]) -> None:
    """Raise `LlamaKVError` unless the message has a role, and content that is text or a list of typed parts."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role != role.strip().lower() or not role:
        raise LlamaKVError(f"{role!r:.80} is not a role; give a lower-case one such as system, user or assistant")
    if isinstance(content, list):
        for part in content:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
                raise LlamaKVError(_BAD_PART)
    elif not isinstance(content, str) and (content is not None or role not in ("assistant", "tool", "function")):
        raise LlamaKVError(f"a {role:.80} message needs a `content` of text or a list of parts")


class MessageReader:
    def __init__(self, protect: Callable[[Any], Any], split_reasoning: Callable[[str], tuple[str | None, str]]) -> None:
        self.media_urls: list[str] = []
        self._protect = protect
        self._split_reasoning = split_reasoning
        self._unanswered: list[tuple[str, MessageCall]] = []
        """Each with the id that the client gave it."""
        self._ids: set[str] = set()

    def read(self, given: Mapping[str, Any]) -> Message:
        check_message(given)
        role, content = _ROLES.get(given["role"], given["role"]), given.get("content")
        parts = (
            content if isinstance(content, list) else [{"type": "text", "text": content or given.get("refusal") or ""}]
        )
        runs, thoughts = self._runs_of_text(parts)
        others = self._protect({name: value for name, value in given.items() if name not in _READ_FIELDS and value})
        if role != "assistant":
            if thoughts:
                raise LlamaKVError(f"a {role:.80} message has a part of type 'thinking'; give it as text")
            call = self._answered_call(given) if role == "tool" else None
            others = ({"name": call.name} if call and call.name else {}) | others
            return Message(self._protect(role), self._joined(runs), call_id=call.id if call else "", others=others)
        sent = [given[name] for name in REASONING_FIELDS if isinstance(given.get(name), str)] or thoughts
        reasoning = max(sent, key=len, default=None)
        if reasoning is None:
            reasoning, runs[0] = self._split_reasoning(runs[0])
        self._unanswered = self._calls(given)
        return Message(
            role,
            self._joined(runs),
            self._protect(reasoning),
            tuple(call for _, call in self._unanswered),
            others=others,
        )

    def _runs_of_text(self, parts: list[Any]) -> tuple[list[str], list[str]]:
        """The text before, between and after the images, and any reasoning."""
        runs: list[list[str]] = [[]]
        thoughts: list[str] = []
        for part in parts:
            kind = part["type"]
            value = part.get(kind)
            if kind == "image_url" and isinstance(
                url := value.get("url") if isinstance(value, Mapping) else value, str
            ):
                self.media_urls.append(url)
                runs.append([])
            elif kind in ("text", "refusal", "thinking") and isinstance(value, str):
                (thoughts if kind == "thinking" else runs[-1]).append(value)
            elif kind == "image_url":
                raise LlamaKVError(_BAD_PART)
            else:
                raise LlamaKVError(
                    f"a message has a part of type {kind!r:.80}; give images and audio as image_url parts"
                )
        return ["".join(run) for run in runs], ["".join(thoughts)] * bool(thoughts)

    def _joined(self, runs: list[str]) -> str:
        first = len(self.media_urls) - len(runs)
        return "".join(media_mark(first + index) * bool(index) + self._protect(run) for index, run in enumerate(runs))

    def _calls(self, given: Mapping[str, Any]) -> list[tuple[str, MessageCall]]:
        listed = given.get("tool_calls") or [{"function": old} for old in [given.get("function_call")] if old]
        calls = []
        for each in listed if isinstance(listed, list) else [None]:
            each = each if isinstance(each, Mapping) else {}
            function = each.get("function")
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise LlamaKVError('each of `tool_calls` must be like {"function": {"name": "f", "arguments": "{}"}}')
            # Some templates show only one of the results that have the same id.
            given_id = call_id = str(each.get("id") or "")
            number = len(self._ids)
            while not call_id or call_id in self._ids:
                call_id, number = f"call{number:05}", number + 1
            self._ids.add(call_id)
            fields = self._protect([call_id, function["name"], arguments_of(function.get("arguments"))])
            calls.append((given_id, MessageCall(*fields)))
        return calls

    def _answered_call(self, given: Mapping[str, Any]) -> MessageCall:
        """A result with no id is that of the next call."""
        call_id = str(given.get("tool_call_id") or "")
        index = next((at for at, (each, _) in enumerate(self._unanswered) if call_id in (each, "")), None)
        return MessageCall(self._protect(call_id), "", {}) if index is None else self._unanswered.pop(index)[1]


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Clients pair results with calls by id, and most templates by position."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        places = {call.id: place for place, call in enumerate(ordered[-1].calls)} if is_result and ordered else {}
        ordered += sorted(run, key=lambda message: places.get(message.call_id, len(places)))
    return ordered


def arguments_of(given: Any) -> dict[str, Any]:
    """Templates need an object, and clients send back whatever the model wrote, even if that was cut off."""
    try:
        value = json.loads(given.strip() or "{}", strict=False) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = given
    return dict(value) if isinstance(value, Mapping) else {} if value is None else {"arguments": value}
