"""Turns as messages that the model's chat template accepts, and their length in tokens."""

from collections.abc import Sequence
from functools import cached_property

from llamakv.chat.conversation import Turn
from llamakv.chat.prompt import DOCUMENT_SEPARATOR, Message, system_messages, user_message
from llamakv.engine.prompts import Prompt
from llamakv.errors import LlamaKVError
from llamakv.wrapper.llama import CachedLlama, session_of
from llamakv.wrapper.rendering import render


class Template:
    def __init__(self, llm: CachedLlama) -> None:
        self._session = session_of(llm)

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
        return self._render(messages).cells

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
        return self._session.locked(lambda: render(self._session, messages))
