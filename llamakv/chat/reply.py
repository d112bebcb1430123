"""One streamed reply."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from llamakv.chat.conversation import Ending
from llamakv.chat.prompt import Message
from llamakv.errors import LlamaKVError
from llamakv.wrapper.call import CallStats
from llamakv.wrapper.completions import usage_of
from llamakv.wrapper.llama import CachedLlama


@dataclass
class Reply:
    """Filled in as it streams, so that whatever ends the stream leaves the part that came."""

    text: str = ""
    ending: Ending = "interrupted"
    stats: CallStats | None = None
    """None if it was stopped before its first token."""
    _head: dict[str, Any] = field(default_factory=dict)

    def stream(
        self, llm: CachedLlama, messages: list[Message], sampling: dict[str, Any], show: Callable[[str], None]
    ) -> None:
        create: Callable[..., Any] = llm.create_chat_completion
        try:
            with closing(create(messages, stream=True, **sampling)) as chunks:
                for chunk in chunks:
                    self._head, choice = chunk, chunk["choices"][0]
                    self.ending = choice["finish_reason"] or self.ending
                    if piece := choice["delta"].get("content"):
                        self.text += piece
                        show(piece)
        except RuntimeError as error:
            raise LlamaKVError(f"llama.cpp could not go on ({error}); raise -c, or lower -ngl") from error
        finally:
            self.stats = llm.kv.last if self._head else None

    def as_completion(self) -> dict[str, Any]:
        """What the call would have returned unstreamed."""
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": self.text},
            "logprobs": None,
            "finish_reason": None if self.ending == "interrupted" else self.ending,
        }
        usage = self.stats and usage_of(self.stats)
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": usage}
