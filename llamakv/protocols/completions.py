"""Events as OpenAI's completion objects, whole or in chunks."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from llamakv.cache.prefix.stats import CallStats
from llamakv.request import Done, Event, Failed, Output, PromptLogprobs, Reasoning, Scores, Text, TokenLogprob, ToolCall

Json = dict[str, Any]


def usage_of(stats: CallStats, reasoning_tokens: int = 0) -> Json:
    details = {"reasoning_tokens": reasoning_tokens} if reasoning_tokens else {}
    if stats.accepted_draft_tokens or stats.rejected_draft_tokens:
        details["accepted_prediction_tokens"] = stats.accepted_draft_tokens
        details["rejected_prediction_tokens"] = stats.rejected_draft_tokens
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.completion_tokens,
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    } | ({"completion_tokens_details": details} if details else {})


def usage_chunk(chunk: Json, usage: Json) -> Json:
    """The last chunk of the stream that `chunk` is from."""
    return {name: chunk[name] for name in ("id", "object", "created", "model")} | {"choices": [], "usage": usage}


@dataclass
class Choice:
    prompt_length: int = 0
    """In characters."""
    echo: str = ""
    hides_first_token: bool = False
    """The tokenizer put it before the user's text."""
    unsent: list[Output] = field(default_factory=list)
    has_calls: bool = False
    has_begun: bool = False
    done: Done | None = None
    scores: Json = field(default_factory=dict)
    text_offset: int = 0
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("ignore"))


class ResponseBuilder(ABC):
    """Takes the events of a body's requests, one request for each choice."""

    _ID_PREFIX: str
    _WHOLE_KIND: str
    _CHUNK_KIND: str

    def __init__(self, model_name: str, choices: list[Choice], *, per_prompt: int = 1, has_logprobs: bool) -> None:
        self.choices = choices
        self._per_prompt = per_prompt
        self._has_logprobs = has_logprobs
        self._id, self._created, self._model_name = f"{self._ID_PREFIX}-{uuid.uuid4()}", int(time.time()), model_name

    @property
    def is_complete(self) -> bool:
        return all(choice.done for choice in self.choices)

    def take(self, index: int, event: Event) -> None:
        """Raises the error of a request that failed."""
        choice = self.choices[index]
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Output):
            choice.unsent.append(event)
            choice.has_calls |= isinstance(event, ToolCall)
        elif isinstance(event, PromptLogprobs):
            first, *others = event.logprobs[choice.hides_first_token :] or event.logprobs
            choice.unsent.append(Text("", (TokenLogprob(first.piece, None), *others)))
        elif isinstance(event, Scores):
            choice.scores = {"confidence": event.confidence, "probabilities": event.probabilities}
        elif isinstance(event, Done):
            choice.done = event

    def chunks(self, index: int, event: Event) -> list[Json]:
        """`take` the event, and return what a stream sends for it."""
        self.take(index, event)
        choice, parts = self.choices[index], []
        if not isinstance(event, Output | Done):
            return []
        if not choice.has_begun:
            parts += self._opening(choice)
        if choice.unsent or (choice.echo and not choice.has_begun):
            parts.append(self._content(choice, is_whole=False) | {"finish_reason": None})
        if choice.done:
            parts.append(self._closing() | {"logprobs": None} | self._ending(choice))
        choice.has_begun = True
        return [self._head(self._CHUNK_KIND) | {"choices": [{"index": index} | part]} for part in parts]

    def usage_chunk(self) -> Json:
        return usage_chunk(self._head(self._CHUNK_KIND), self._usage())

    def whole(self) -> Json:
        choices = [
            {"index": index} | self._content(choice, is_whole=True) | self._ending(choice)
            for index, choice in enumerate(self.choices)
        ]
        return self._head(self._WHOLE_KIND) | {"choices": choices, "usage": self._usage()}

    def _head(self, kind: str) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model_name}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        total, stats = CallStats(), [choice.done.stats for choice in self.choices if choice.done]
        for start in range(0, len(stats), self._per_prompt):
            total.prompt_tokens += stats[start].prompt_tokens
            total.cached_tokens += min(each.cached_tokens for each in stats[start : start + self._per_prompt])
        total.completion_tokens = sum(each.completion_tokens for each in stats)
        total.accepted_draft_tokens = sum(each.accepted_draft_tokens for each in stats)
        total.rejected_draft_tokens = sum(each.rejected_draft_tokens for each in stats)
        return usage_of(total, sum(choice.done.reasoning_tokens for choice in self.choices if choice.done))

    def _ending(self, choice: Choice) -> Json:
        return {"finish_reason": self._finish_reason(choice)} | choice.scores

    def _finish_reason(self, choice: Choice) -> str | None:
        return choice.done.finish_reason if choice.done and choice.done.finish_reason != "cancelled" else None

    def _content(self, choice: Choice, *, is_whole: bool) -> Json:
        outputs, choice.unsent = choice.unsent, []
        logprobs = [each for output in outputs if not isinstance(output, Reasoning) for each in output.logprobs]
        content = self._text(choice, outputs, is_whole=is_whole)
        return content | {"logprobs": self._logprobs(choice, logprobs) if self._has_logprobs else None}

    @abstractmethod
    def _opening(self, choice: Choice) -> list[Json]: ...

    @abstractmethod
    def _text(self, choice: Choice, outputs: Sequence[Output], *, is_whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Choice, logprobs: Sequence[TokenLogprob]) -> Json: ...

    @abstractmethod
    def _closing(self) -> Json: ...


class CompletionResponse(ResponseBuilder):
    _ID_PREFIX, _WHOLE_KIND, _CHUNK_KIND = "cmpl", "text_completion", "text_completion"

    def _opening(self, choice: Choice) -> list[Json]:
        return []

    def _text(self, choice: Choice, outputs: Sequence[Output], *, is_whole: bool) -> Json:
        return {"text": ("" if choice.has_begun else choice.echo) + _joined(outputs, Text)}

    def _logprobs(self, choice: Choice, logprobs: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(choice.text_offset + (0 if choice.echo else choice.prompt_length))
            choice.text_offset += len(choice.decoder.decode(each.piece))
        tops = [None if each.logprob is None else (*each.alternatives, (each.piece, each.logprob)) for each in logprobs]
        return {
            "tokens": [_token_text(each.piece) for each in logprobs],
            "text_offset": offsets,
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [top and {_token_text(piece): logprob for piece, logprob in top} for top in tops],
        }

    def _closing(self) -> Json:
        return {"text": ""}


class ChatResponse(ResponseBuilder):
    _ID_PREFIX, _WHOLE_KIND, _CHUNK_KIND = "chatcmpl", "chat.completion", "chat.completion.chunk"
    repeats_call = False
    """As `function_call`, for older clients."""
    used_ids: Set[object] = frozenset()
    """Those of the conversation's earlier calls."""

    def _opening(self, choice: Choice) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}]

    def _text(self, choice: Choice, outputs: Sequence[Output], *, is_whole: bool) -> Json:
        content, reasoning, calls = _joined(outputs, Text), _joined(outputs, Reasoning), self._calls(outputs)
        fields: Json = {"reasoning_content": reasoning} if reasoning else {}
        if calls:
            fields["tool_calls"] = [call if is_whole else {"index": number} | call for number, call in calls.items()]
        if self.repeats_call and 0 in calls:
            fields["function_call"] = dict(calls[0]["function"])
        if is_whole:
            return {"message": {"role": "assistant", "content": content or (None if calls else "")} | fields}
        return {"delta": ({"content": content} if content or not fields else {}) | fields}

    def _calls(self, outputs: Sequence[Output]) -> dict[int, Json]:
        calls: dict[int, Json] = {}
        for event in (each for each in outputs if isinstance(each, ToolCall)):
            calls.setdefault(event.number, {"function": {"arguments": ""}})
            if event.name is not None:
                # A model that writes ids expects to see its own again, but may write the same one twice.
                call_id = event.id if event.id and event.id not in self.used_ids else f"call_{uuid.uuid4().hex[:24]}"
                self.used_ids = self.used_ids | {call_id}
                calls[event.number] = {
                    "id": call_id,
                    "type": "function",
                    "function": {"name": event.name, "arguments": ""},
                }
            calls[event.number]["function"]["arguments"] += event.arguments
        return calls

    def _finish_reason(self, choice: Choice) -> str | None:
        reason = super()._finish_reason(choice)
        return "tool_calls" if reason == "stop" and choice.has_calls else reason

    def _logprobs(self, choice: Choice, logprobs: Sequence[TokenLogprob]) -> Json:
        def entry(piece: bytes, logprob: float | None) -> Json:
            return {"token": _token_text(piece), "bytes": list(piece), "logprob": logprob}

        content = [entry(*each[:2]) | {"top_logprobs": [entry(*top) for top in each.alternatives]} for each in logprobs]
        return {"content": content, "refusal": None}

    def _closing(self) -> Json:
        return {"delta": {}}


def _joined(outputs: Sequence[Output], kind: type[Text] | type[Reasoning]) -> str:
    return "".join(output.text for output in outputs if isinstance(output, kind))


def _token_text(piece: bytes) -> str:
    """Part of a character is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
