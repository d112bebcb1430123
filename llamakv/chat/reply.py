"""One streamed reply."""

from collections.abc import Callable
from dataclasses import dataclass, field

from llamakv.cache.prefix.stats import CallStats
from llamakv.conversations.conversation import Ending
from llamakv.engine.loop import EngineLoop
from llamakv.errors import LlamaKVError
from llamakv.protocols.completions import Json, usage_of
from llamakv.protocols.prepare import PreparedRequest
from llamakv.request import Done, Failed, Progress, Reasoning, Text


@dataclass
class StreamedReply:
    """Filled in as it streams, so that whatever ends the stream leaves the part that came."""

    text: str = ""
    reasoning: str = ""
    ending: Ending = "interrupted"
    stats: CallStats | None = None
    """None if it was stopped before its first token."""
    _completion: Json = field(default_factory=dict)

    def stream(
        self,
        engine: EngineLoop,
        exchange: PreparedRequest,
        show: Callable[[Text | Reasoning], None],
        report: Callable[[int, int], None],
    ) -> None:
        self._completion = exchange.response.whole()
        submission = engine.submit(exchange.requests)
        try:
            for _, event in submission:
                if isinstance(event, Progress):
                    report(*event)
                elif isinstance(event, Text):
                    self.text += event.text
                    show(event)
                elif isinstance(event, Reasoning):
                    self.reasoning += event.text
                    show(event)
                elif isinstance(event, Done) and event.finish_reason != "cancelled":
                    self.ending, self.stats = event.finish_reason, event.stats
                elif isinstance(event, Failed):
                    raise event.error
        except RuntimeError as error:
            raise LlamaKVError(f"llama.cpp could not go on ({error}); raise -c, or lower -ngl") from error
        finally:
            submission.cancel()
            if (self.text or self.reasoning) and not self.stats:
                self.stats = next((event.stats for _, event in submission if isinstance(event, Done)), None)

    def as_completion(self) -> Json:
        """What the request would have returned unstreamed."""
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        choice = self._completion["choices"][0] | {
            "message": {"role": "assistant", "content": self.text} | reasoning,
            "finish_reason": None if self.ending == "interrupted" else self.ending,
        }
        return self._completion | {"choices": [choice], "usage": self.stats and usage_of(self.stats)}
