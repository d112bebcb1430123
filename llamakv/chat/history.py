"""Turns as messages that the model's chat template accepts, and which of them fit in the context.

Dropping a turn changes every position after the system prompt, so what is kept must be decoded again. Turns are
therefore dropped seldom and many at once, and each turn records its cut so that the next one starts from it.
"""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llamakv.chat.conversation import Turn
from llamakv.chat.prompt import DOCUMENT_SEPARATOR, Message, system_messages, user_message
from llamakv.conversation.rendering import render
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llama.model import Model
from llamakv.llama.prompts import Prompt

_KEPT_SHARE = 1 / 3
_MOST_REPLY_SHARE = 1 / 4
_USUAL_REPLY_TOKENS = 1024
_UNCOUNTED = sys.maxsize
_SHORTEST_TURN = Turn("?")


class ChatFormat:
    def __init__(self, model: Model) -> None:
        self._model = model

    def messages(self, system: str | None, history: Sequence[Turn], turn: Turn) -> list[Message]:
        """The prompt that asks for the reply to `turn`."""
        turns = [*filter(self._can_be_sent, history), turn]
        texts = [each.user for each in turns]
        if system and not self._takes_system_role:
            texts[0] = system + DOCUMENT_SEPARATOR + texts[0]
            system = None
        messages = system_messages(system)
        for each, text in zip(turns, texts, strict=True):
            messages += [user_message(text, each.images), {"role": "assistant", "content": each.assistant}]
        return messages[:-1]

    def opening(self, system: str | None, text: str, image_urls: Sequence[str] = ()) -> list[Message]:
        """A first turn. With no text or image, just what comes before them."""
        messages = self.messages(system, [], Turn(text, images=list(image_urls)))
        return messages if text or image_urls or not self._takes_system_role else messages[:-1]

    def count_tokens(self, messages: list[Message]) -> int:
        try:
            return self._render(messages).cells
        except ContextLengthError:
            return _UNCOUNTED

    def _can_be_sent(self, turn: Turn) -> bool:
        return turn.is_answered and (bool(turn.assistant.strip()) or self._takes_empty_reply)

    @cached_property
    def _takes_system_role(self) -> bool:
        """Some templates raise on a system message, and some drop it silently."""
        try:
            first, second = (self._tokens([*system_messages(text), user_message("Hi")]) for text in ("Yes", "No"))
        except LlamaKVError:
            return False
        return first != second

    @cached_property
    def _takes_empty_reply(self) -> bool:
        try:
            self._tokens([user_message("Hi"), {"role": "assistant", "content": ""}, user_message("Hi")])
        except LlamaKVError:
            return False
        return True

    def _tokens(self, messages: list[Message]) -> list[int]:
        tokens: list[int] = self._render(messages).tokens.tolist()
        return tokens

    def _render(self, messages: list[Message]) -> Prompt:
        with self._model.in_use():
            return render(self._model, messages)


@dataclass(frozen=True)
class Fitted:
    messages: list[Message]
    dropped_turns: int


def last_cut(history: Sequence[Turn], context_tokens: int) -> int:
    last = next((turn for turn in reversed(history) if turn.is_answered), None)
    return min(last.dropped_turns, len(history)) if last and last.context_tokens == context_tokens else 0


class ContextWindow:
    def __init__(self, template: ChatFormat, context_tokens: int, reply_tokens: int | None) -> None:
        self.context_tokens = context_tokens
        self._template = template
        self._reply_tokens = reply_tokens or _USUAL_REPLY_TOKENS

    def fit(self, system: str | None, history: Sequence[Turn], turn: Turn) -> Fitted:
        def length(cut: int, last: Turn = turn) -> int:
            return self._template.count_tokens(self._template.messages(system, history[cut:], last))

        end, cut = len(history), last_cut(history, self.context_tokens)
        self._require_room(length(end), "the prompt")
        if cut < end:
            fixed = length(end, _SHORTEST_TURN)
            room = self.context_tokens - fixed
            limit = self.context_tokens - max(1, min(self._reply_tokens, int(room * _MOST_REPLY_SHARE)))
            if length(cut) > limit:
                # Measured without the new message, so that the cut can be prepared while the user types it.
                kept = fixed + room * _KEPT_SHARE
                cut = bisect_left(range(end - 1), True, lo=cut, key=lambda at: length(at, _SHORTEST_TURN) <= kept)
                cut = bisect_left(range(end), True, lo=cut, key=lambda at: length(at) <= limit)
        return Fitted(self._template.messages(system, history[cut:], turn), cut)

    def check_system(self, system: str | None) -> None:
        length = self._template.count_tokens(self._template.messages(system, [], _SHORTEST_TURN))
        self._require_room(length, "the system prompt")

    def _require_room(self, length: int, subject: str) -> None:
        if length >= self.context_tokens:
            count = "too many" if length == _UNCOUNTED else f"{length:,}"
            raise LlamaKVError(
                f"{subject} has {count} tokens and the context holds {self.context_tokens:,}; shorten it or raise -c"
            )
