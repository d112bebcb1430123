"""Turns as messages, and which of them fit in the context.

Dropping a turn changes every position after the system prompt, so what is kept must be decoded again. Turns are
therefore dropped seldom and many at once, and each turn records its cut so that the next one starts from it.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llamakv.chat.conversation import Turn
from llamakv.chat.prompt import Message, system_messages, user_message
from llamakv.conversation.messages import Messages
from llamakv.conversation.rendering import Chat, render_chat
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llama.model import Model
from llamakv.llama.prompts import Prompt
from llamakv.settings import TemplateSettings

_KEPT_SHARE = 1 / 3
_MOST_REPLY_SHARE = 1 / 4
_USUAL_REPLY_TOKENS = 1024
_UNCOUNTED = sys.maxsize
_SHORTEST_TURN = Turn("?")


class ChatFormat:
    def __init__(self, model: Model, settings: Callable[[], TemplateSettings]) -> None:
        self._model = model
        self._settings = settings

    def messages(self, system: str | None, history: Sequence[Turn], turn: Turn) -> list[Message]:
        """The prompt that asks for the reply to `turn`."""
        messages = system_messages(system)
        for each in (each for each in history if each.is_answered):
            reply = {"role": "assistant", "content": each.assistant, "reasoning_content": each.reasoning}
            messages += [user_message(each.user, each.images), reply]
        return [*messages, user_message(turn.user, turn.images)]

    def count_tokens(self, messages: list[Message]) -> int:
        try:
            return self.render(messages).cells
        except ContextLengthError:
            return _UNCOUNTED

    def render(self, messages: Messages) -> Prompt:
        with self._model.in_use():
            return render_chat(self._model, Chat(messages, self._settings())).prompt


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
