"""Prefills the opening of a conversation's next turn while nobody waits.

Most chat templates write an earlier reply otherwise than the model did: they drop its reasoning, or respell its calls.
The next request would then prefill that reply again. `opening_request` makes the request that does so ahead of time.
`llamakv chat` submits one while the user types, and `NextTurns` submits one after each reply of an engine.
"""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llamakv.cache.namespaces import memos_of
from llamakv.engine.loop import EngineLoop
from llamakv.model import Model
from llamakv.prompt.messages import REASONING_FIELDS, Messages
from llamakv.prompt.render import ChatInput, render_chat
from llamakv.request import Done, Event, IdleWork, Output, Reasoning, Request, Text, ToolCall
from llamakv.reuse.preview import ChatRenderer, render_opening

# Fewer tokens than these ride in the next request's own batch, and are not worth an entry or a checkpoint.
_LEAST_TOKENS = 16
# A server that is never idle would collect conversations without end.
_MOST_WAITING = 16


def opening_request(model: Model, messages: Messages, render: ChatRenderer, idle: IdleWork) -> Request:
    """Return a request that prefills `messages` up to the words that will end the last one, as idle work."""
    with model.in_use():
        prompt = render_opening(model, messages, render, continued=True)
    return Request(prompt, 0, model.adapters, model.settings.namespace, idle=idle)


class AnsweredTurn:
    """A chat request and its reply, from which the next turn's messages follow."""

    def __init__(self, model: Model, chat: ChatInput, request: Request) -> None:
        # A program may go on to change its own list of messages.
        self.chat = replace(chat, messages=[dict(message) for message in chat.messages])
        self.request = request
        self.is_private = model.watch_privacy()
        self.idle = IdleWork(request.prompt.tokens, model.store.removals_seen)
        self.is_followed = False
        """Whether the next turn has come already."""
        self.call_ids: Sequence[str] = ()
        self._outputs: list[Output] = []

    def take(self, event: Event) -> None:
        if isinstance(event, Output):
            self._outputs.append(event)

    def next_messages(self) -> list[Messages]:
        """Return the ways in which the client may go on, each up to the start of a question or of a tool's result.

        Some clients send reasoning back, and others do not. Before their second request, nothing tells which.
        """
        reply: dict[str, Any] = {"role": "assistant", "content": self._joined(Text)}
        following = {"role": "user", "content": ""}
        if calls := self._calls():
            reply["tool_calls"] = calls
            following = {"role": "tool", "tool_call_id": calls[0]["id"], "content": ""}
        replies = [reply]
        if reasoning := self._joined(Reasoning):
            earlier = [message for message in self.chat.messages if message.get("role") == "assistant"]
            if any(map(_has_reasoning, earlier)):
                replies = [reply | {"reasoning_content": reasoning}]
            elif not earlier:
                replies.append(reply | {"reasoning_content": reasoning})
        return [[*self.chat.messages, each, following] for each in replies]

    def _joined(self, kind: type[Text] | type[Reasoning]) -> str:
        return "".join(output.text for output in self._outputs if isinstance(output, kind))

    def _calls(self) -> list[dict[str, Any]]:
        functions: dict[int, dict[str, Any]] = {}
        for part in self._outputs:
            if isinstance(part, ToolCall):
                functions.setdefault(part.number, {"name": part.name, "arguments": ""})["arguments"] += part.arguments
        pairs = zip(self.call_ids, functions.values(), strict=False)
        return [{"id": call_id, "type": "function", "function": function} for call_id, function in pairs]


def _has_reasoning(message: Any) -> bool:
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    return any(map(message.get, REASONING_FIELDS)) or any(part.get("type") == "thinking" for part in parts)


class NextTurns:
    """The replies of one engine whose next turn is yet to be prefilled. A thread works on them, the latest first."""

    def __init__(self, model: Model, loop: EngineLoop) -> None:
        self._model = model
        self._llm = model.llm  # A user's `Llama` must outlive the thread.
        self._loop = loop
        self._waiting: deque[AnsweredTurn] = deque(maxlen=_MOST_WAITING)
        self._lock = threading.Lock()
        self.thread: threading.Thread | None = None
        """The thread, for as long as it has work."""

    def note_request(self, new: AnsweredTurn) -> None:
        """Drop the work for any turn that a new request follows."""
        messages = new.chat.messages
        with self._lock:
            for turn in self._waiting:
                before = turn.chat.messages
                is_longer = turn.request.namespace == new.request.namespace and len(messages) > len(before)
                if is_longer and messages[: len(before)] == before:
                    turn.is_followed = True

    def add(self, turn: AnsweredTurn, done: Done) -> None:
        """Queue the work for a reply that has ended."""
        if done.finish_reason == "cancelled" or done.stats.replayed:
            return
        with self._lock:
            self._waiting.append(turn)
            if self.thread is None:
                self.thread = threading.Thread(target=self._work, name="llamakv-next-turn", daemon=True)
                self.thread.start()

    def _work(self) -> None:
        while True:
            is_open = self._loop.wait_for_pause()
            with self._lock:
                if not (is_open and self._waiting):
                    self.thread = None
                    return
                turn = self._waiting[-1]
            try:
                with memos_of(turn.request.namespace):
                    is_finished = all(self._prefill(turn, messages) for messages in turn.next_messages())
            except Exception as error:  # If the fault matters, the next request meets it.
                logging.getLogger("llamakv").debug("could not prepare the next turn: %s", error)
                is_finished = True
            if is_finished:
                with self._lock, suppress(ValueError):  # Newer turns may have pushed it out.
                    self._waiting.remove(turn)

    def _prefill(self, turn: AnsweredTurn, messages: Messages) -> bool:
        """Prefill one opening, unless that is of no use. Return False if a request came, and the work had to stop."""
        model, answered = self._model, turn.request
        if turn.is_followed or turn.is_private() or answered.is_private or model.family is None:
            return True
        request = opening_request(
            model, messages, lambda each: render_chat(model, replace(turn.chat, messages=each)).prompt, turn.idle
        )
        request = replace(request, adapters=answered.adapters, namespace=answered.namespace)
        request.prompt.check_fits(model.context_tokens)
        identity, tokens = (
            model.identity(adapters=answered.adapters, namespace=answered.namespace),
            request.prompt.tokens,
        )
        if len(tokens) - model.cache.stored_length(identity, model.family, tokens, len(tokens)) < _LEAST_TOKENS:
            return True
        return self._loop.run_idle_work(request) is not None
