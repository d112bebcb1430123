"""Builds the answers of Ollama's /api/chat and /api/generate, whole or as the lines of a stream."""

import json
import time
from abc import abstractmethod
from datetime import datetime, timezone

from llamakv.prompt.messages import arguments_of
from llamakv.protocols.completions import Json
from llamakv.protocols.ollama import context_of
from llamakv.protocols.translation import Block, BlockResponse, Translation
from llamakv.request import Event, Text, TokenLogprob, ToolCall


class Stopwatch:
    """Times a request from its arrival, for the durations that Ollama's answers have."""

    def __init__(self) -> None:
        self._arrived = self._loaded = time.perf_counter()

    def note_loaded(self) -> None:
        """Note that the request has got its model."""
        self._loaded = time.perf_counter()

    @property
    def seconds_with_model(self) -> float:
        return time.perf_counter() - self._loaded

    def durations(self) -> Json:
        total, load = time.perf_counter() - self._arrived, self._loaded - self._arrived
        return {"total_duration": _nanoseconds(total), "load_duration": _nanoseconds(load)}


def _nanoseconds(seconds: float) -> int:
    # Clients divide by a duration to show a speed.
    return max(1, round(seconds * 1e9))


class OllamaResponse(BlockResponse):
    """What the answers of both routes share. Each line of a stream has the shape of the whole answer."""

    def __init__(self, translation: Translation) -> None:
        super().__init__(translation)
        self.stopwatch = Stopwatch()
        self._logprobs: list[TokenLogprob] = []
        self._sent_logprobs = 0

    def chunks(self, index: int, event: Event) -> list[Json]:
        if isinstance(event, Text | ToolCall):
            self._logprobs += event.logprobs
        return super().chunks(index, event)

    def whole(self) -> Json:
        calls = [call for block in self._blocks for call in self._calls_in(block)]
        line = self._line(self._joined("text"), self._joined("reasoning"), calls)
        return line | _logprobs_field(self._logprobs) | self._ending()

    def keep_alive(self) -> Json:
        """Return a line that adds nothing to the answer. The protocol has no other sign of life."""
        return self._line()

    def without_reply(self, done_reason: str) -> Json:
        """Return the answer to a request that only loads or unloads the model."""
        return self._line() | {"done": True, "done_reason": done_reason}

    def _line(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        others: Json = {"thinking": thinking, "tool_calls": calls}
        reply = self._reply(text, {name: value for name, value in others.items() if value})
        return {"model": self.model_name, "created_at": datetime.now(timezone.utc).isoformat(), **reply, "done": False}

    @abstractmethod
    def _reply(self, text: str, others: Json) -> Json:
        """Return the fields that hold this text, and the reasoning and the calls that go with it."""

    def _ending(self) -> Json:
        """Return the fields that only the last line has."""
        stats = self._stats
        # A model's own chat handler gives no times, so all of its work counts as generation.
        generating = (stats.total_seconds or self.stopwatch.seconds_with_model) - stats.first_token_seconds
        return {
            "done": True,
            "done_reason": "stop" if self._done and self._done.finish_reason == "stop" else "length",
            **self.stopwatch.durations(),
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_cached_count": stats.cached_tokens,
            "prompt_eval_duration": _nanoseconds(stats.restore_seconds + stats.prefill_seconds),
            "eval_count": stats.completion_tokens,
            "eval_duration": _nanoseconds(generating),
        }

    def _joined(self, kind: str) -> str:
        return "".join(block.text for block in self._blocks if block.kind == kind)

    def _calls_in(self, block: Block) -> list[Json]:
        """Return a block's call, if it is a whole one. Clients run every call that they get."""
        if block.kind != "call":
            return []
        if block.is_cut_off:
            try:
                json.loads(block.text)
            except ValueError:
                return []
        function = {"index": block.call_number, "name": block.name, "arguments": arguments_of(block.text)}
        return [{"id": block.call_id, "function": function}]

    def _sent(self, line: Json) -> list[Json]:
        """Return a line as the one chunk to send, with the log probabilities that no earlier line has had."""
        unsent = self._logprobs[self._sent_logprobs :]
        self._sent_logprobs = len(self._logprobs)
        return [line | _logprobs_field(unsent)]

    def _opening(self) -> list[Json]:
        return []

    def _block_start(self, block: Block) -> list[Json]:
        return []

    def _delta(self, block: Block, text: str) -> list[Json]:
        if block.kind == "call":  # A call is sent whole, at its end.
            return []
        return self._sent(self._line(text) if block.kind == "text" else self._line(thinking=text))

    def _block_end(self, block: Block) -> list[Json]:
        calls = self._calls_in(block)
        return self._sent(self._line(calls=calls)) if calls else []

    def _closing(self) -> list[Json]:
        return self._sent(self._line() | self._ending())


class OllamaChatResponse(OllamaResponse):
    """Builds the answer of /api/chat."""

    def _reply(self, text: str, others: Json) -> Json:
        return {"message": {"role": "assistant", "content": text} | others}


class OllamaGenerateResponse(OllamaResponse):
    """Builds the answer of /api/generate."""

    def __init__(self, translation: Translation) -> None:
        super().__init__(translation)
        self._conversation = translation.messages

    def _reply(self, text: str, others: Json) -> Json:
        return {"response": text} | others

    def _ending(self) -> Json:
        context = {"context": context_of(self._conversation, self._joined("text"))} if self._conversation else {}
        return super()._ending() | context


def _logprobs_field(logprobs: list[TokenLogprob]) -> Json:
    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    listed = [entry(*each[:2]) | {"top_logprobs": [entry(*top) for top in each.alternatives]} for each in logprobs]
    return {"logprobs": listed} if listed else {}
