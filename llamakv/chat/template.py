"""Turns as messages that the model's chat template accepts, and their length in tokens."""

import sys
from collections.abc import Sequence
from functools import cached_property

from llamakv.chat.conversation import Turn
from llamakv.chat.prompt import DOCUMENT_SEPARATOR, Message, system_messages, user_message
from llamakv.errors import LlamaKVError
from llamakv.wrapper.llama import CachedLlama, session_of
from llamakv.wrapper.rendering import render

UNCOUNTABLE = sys.maxsize
"""The length of a prompt that a multimodal handler refuses as over the context, without finishing its count."""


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

    def count_tokens(self, messages: list[Message]) -> int:
        try:
            return len(self._tokens(messages))
        except LlamaKVError as error:
            if "Prompt exceeds n_ctx" in str(error):
                return UNCOUNTABLE
            if "Failed to create bitmap" in str(error):
                raise LlamaKVError("an image cannot be decoded; give a PNG, JPEG, BMP or GIF file") from error
            raise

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
        tokens: list[int] = self._session.locked(lambda: render(self._session, messages)).tokens.tolist()
        return tokens
