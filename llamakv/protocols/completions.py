"""Builds responses from the engine's events: the interface for every protocol, and OpenAI's completion objects."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llamakv.cache.prefix.stats import CallStats
from llamakv.request import (
    Done,
    Event,
    Failed,
    Output,
    Progress,
    PromptLogprobs,
    Reasoning,
    Scores,
    Started,
    Text,
    TokenLogprob,
    ToolCall,
)

Json = dict[str, Any]


class ResponseBuilder(ABC):
    """Turns the events of a body's requests into one protocol's response, whole or as the chunks of a stream.

    Give every event to `results`, or else to just one of `take` and `chunks`. `index` is the request's place among
    those of the body. All three raise the error of a `Failed` event.
    """

    _CALL_PREFIX = "call_"

    def __init__(self, model_name: str, messages: Sequence[Json]) -> None:
        """Begin a response. Its calls get no id that the conversation's `messages` have used."""
        self.model_name = model_name
        self.shows_progress = False
        """Whether a stream reports its prefill, if its protocol has a way to."""
        self.is_limited_by_context = False
        """Whether the context would be full before the reply reaches its token limit."""
        self.call_ids: list[str] = []
        """The ids that the reply's calls have been given."""
        self._used_ids = {str(message.get("tool_call_id")) for message in messages}

    def results(self, index: int, event: Event, *, stream: bool, includes_usage: bool = False) -> list[Json]:
        """Take an event, and return what to send for it: a stream's chunks, or the response once it is whole."""
        if not stream:
            self.take(index, event)
            return [self.whole()] if self.is_complete else []
        chunks = self.chunks(index, event)
        if includes_usage and self.is_complete and (usage := self.usage_chunk()):
            chunks.append(usage)
        return chunks

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether every request has ended."""

    def take(self, index: int, event: Event) -> None:
        """Take an event, for a later `whole`."""
        self.chunks(index, event)

    @abstractmethod
    def chunks(self, index: int, event: Event) -> list[Json]:
        """Take an event, and return the chunks that a stream sends for it."""

    @abstractmethod
    def whole(self) -> Json:
        """Return the response as one object."""

    def usage_chunk(self) -> Json:
        """Return the chunk that `include_usage` adds to a stream. It is empty if the other chunks have the usage."""
        return {}

    def _id_for(self, call: ToolCall) -> str:
        """Return a call's id. A model that writes ids expects to see its own again, but may write the same twice."""
        call_id = call.id if call.id and call.id not in self._used_ids else self._CALL_PREFIX + uuid.uuid4().hex[:24]
        self._used_ids.add(call_id)
        self.call_ids.append(call_id)
        return call_id


@dataclass
class Choice:
    """The state of one choice of a completion, while its events come."""

    prompt_length: int = 0
    """The length of the prompt in characters, at which the offsets of logprobs start."""
    echo: str = ""
    """The prompt, if the text must start with it."""
    hides_first_token: bool = False
    """Whether the prompt's first token is one that the tokenizer put before the user's text."""
    unsent: list[Output] = field(default_factory=list)
    has_calls: bool = False
    has_begun: bool = False
    done: Done | None = None
    scores: Json = field(default_factory=dict)
    cached_tokens: int = 0
    started_at: float = 0.0
    text_offset: int = 0
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("ignore"))


class _ChoicesResponse(ResponseBuilder):
    """What OpenAI's text and chat completions share: a choice for each request, and one usage for all of them."""

    _ID_PREFIX: str
    _WHOLE_KIND: str
    _CHUNK_KIND: str

    def __init__(
        self,
        model_name: str,
        choices: list[Choice],
        per_prompt: int = 1,
        messages: Sequence[Json] = (),
        *,
        has_logprobs: bool,
    ) -> None:
        """Begin a completion in which each run of `per_prompt` choices has the same prompt."""
        super().__init__(model_name, messages)
        self._choices = choices
        self._per_prompt = per_prompt
        self._has_logprobs = has_logprobs
        self._id = f"{self._ID_PREFIX}-{uuid.uuid4()}"
        self._created = int(time.time())

    @property
    def is_complete(self) -> bool:
        return all(choice.done for choice in self._choices)

    def take(self, index: int, event: Event) -> None:
        choice = self._choices[index]
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Output):
            choice.unsent.append(event)
            if isinstance(event, ToolCall):
                choice.has_calls = True
        elif isinstance(event, PromptLogprobs):
            first, *others = event.logprobs[1:] if choice.hides_first_token and event.logprobs[1:] else event.logprobs
            choice.unsent.append(Text("", (TokenLogprob(first.piece, None), *others)))
        elif isinstance(event, Scores):
            choice.scores = {"confidence": event.confidence, "probabilities": event.probabilities}
        elif isinstance(event, Started):
            choice.cached_tokens, choice.started_at = event.stats.cached_tokens, time.perf_counter()
        elif isinstance(event, Done):
            choice.done = event

    def chunks(self, index: int, event: Event) -> list[Json]:
        self.take(index, event)
        choice = self._choices[index]
        if self.shows_progress and isinstance(event, Progress) and not event.is_fetching:
            return [self._progress_chunk(index, event)]
        if not isinstance(event, Output | Done):
            return []
        parts = [] if choice.has_begun else self._opening()
        if choice.unsent or (choice.echo and not choice.has_begun):
            parts.append(self._content(choice, is_whole=False) | {"finish_reason": None})
        if choice.done:
            parts.append(self._closing() | {"logprobs": None} | self._ending(choice))
        choice.has_begun = True
        return [self._head(self._CHUNK_KIND) | {"choices": [{"index": index} | part]} for part in parts]

    def whole(self) -> Json:
        choices = [
            {"index": index} | self._content(choice, is_whole=True) | self._ending(choice)
            for index, choice in enumerate(self._choices)
        ]
        return self._head(self._WHOLE_KIND) | {"choices": choices, "usage": self._usage()}

    def usage_chunk(self) -> Json:
        return usage_chunk(self._head(self._CHUNK_KIND), self._usage())

    def _progress_chunk(self, index: int, event: Progress) -> Json:
        """Return a chunk with no text that says how far the prefill is, in llama-server's form."""
        choice = self._choices[index]
        progress = {
            "total": choice.cached_tokens + event.total,
            "cache": choice.cached_tokens,
            "processed": choice.cached_tokens + event.done,
            "time_ms": round(1000 * (time.perf_counter() - choice.started_at)),
        }
        empty = {"index": index, "logprobs": None, "finish_reason": None} | self._closing()
        return self._head(self._CHUNK_KIND) | {"choices": [empty], "prompt_progress": progress}

    def _head(self, kind: str) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self.model_name}

    def _usage(self) -> Json:
        """Add up the choices' usage. A prompt counts once, however many choices it has."""
        total = CallStats()
        stats = [choice.done.stats for choice in self._choices if choice.done]
        for start in range(0, len(stats), self._per_prompt):
            total.prompt_tokens += stats[start].prompt_tokens
            total.remote_tokens += stats[start].remote_tokens
            total.cached_tokens += min(each.cached_tokens for each in stats[start : start + self._per_prompt])
        total.completion_tokens = sum(each.completion_tokens for each in stats)
        total.accepted_draft_tokens = sum(each.accepted_draft_tokens for each in stats)
        total.rejected_draft_tokens = sum(each.rejected_draft_tokens for each in stats)
        return usage_of(total, sum(choice.done.reasoning_tokens for choice in self._choices if choice.done))

    def _ending(self, choice: Choice) -> Json:
        reason = choice.done.finish_reason if choice.done and choice.done.finish_reason != "cancelled" else None
        return {"finish_reason": "tool_calls" if reason == "stop" and choice.has_calls else reason} | choice.scores

    def _content(self, choice: Choice, *, is_whole: bool) -> Json:
        """Take the choice's unsent events, and return their fields."""
        outputs, choice.unsent = choice.unsent, []
        logprobs = [each for output in outputs if not isinstance(output, Reasoning) for each in output.logprobs]
        content = self._text(choice, outputs, is_whole=is_whole)
        return content | {"logprobs": self._logprobs(choice, logprobs) if self._has_logprobs else None}

    def _opening(self) -> list[Json]:
        """Return the fields of the chunks that a choice's stream starts with."""
        return []

    @abstractmethod
    def _text(self, choice: Choice, outputs: Sequence[Output], *, is_whole: bool) -> Json:
        """Return the fields that hold these events, in a whole choice or in a chunk."""

    @abstractmethod
    def _logprobs(self, choice: Choice, logprobs: Sequence[TokenLogprob]) -> Json:
        """Return the value of the field `logprobs`."""

    @abstractmethod
    def _closing(self) -> Json:
        """Return the content of a chunk that has no text, such as the one with the finish reason."""


class CompletionResponse(_ChoicesResponse):
    """Builds a `text_completion`."""

    _ID_PREFIX = "cmpl"
    _WHOLE_KIND = _CHUNK_KIND = "text_completion"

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
            "top_logprobs": [{_token_text(piece): logprob for piece, logprob in top} if top else None for top in tops],
        }

    def _closing(self) -> Json:
        return {"text": ""}


class ChatResponse(_ChoicesResponse):
    """Builds a `chat.completion`."""

    _ID_PREFIX = "chatcmpl"
    _WHOLE_KIND, _CHUNK_KIND = "chat.completion", "chat.completion.chunk"
    repeats_call = False
    """Whether the first call is also given as `function_call`, for older clients."""

    def _opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}]

    def _text(self, choice: Choice, outputs: Sequence[Output], *, is_whole: bool) -> Json:
        content, reasoning = _joined(outputs, Text), _joined(outputs, Reasoning)
        fields: Json = {"reasoning_content": reasoning} if reasoning else {}
        if calls := self._calls([each for each in outputs if isinstance(each, ToolCall)]):
            fields["tool_calls"] = [call if is_whole else {"index": number} | call for number, call in calls.items()]
        if self.repeats_call and 0 in calls:
            fields["function_call"] = dict(calls[0]["function"])
        if is_whole:
            return {"message": {"role": "assistant", "content": None if calls and not content else content} | fields}
        return {"delta": {"content": content} | fields if content or not fields else fields}

    def _calls(self, events: Sequence[ToolCall]) -> dict[int, Json]:
        """Join the events of each call, by its number. Only one whose first event is among them has a name and id."""
        calls: dict[int, Json] = {}
        for event in events:
            if event.name is not None:
                function = {"name": event.name, "arguments": ""}
                calls[event.number] = {"id": self._id_for(event), "type": "function", "function": function}
            calls.setdefault(event.number, {"function": {"arguments": ""}})["function"]["arguments"] += event.arguments
        return calls

    def _logprobs(self, choice: Choice, logprobs: Sequence[TokenLogprob]) -> Json:
        def entry(piece: bytes, logprob: float | None) -> Json:
            return {"token": _token_text(piece), "bytes": list(piece), "logprob": logprob}

        content = [entry(*each[:2]) | {"top_logprobs": [entry(*top) for top in each.alternatives]} for each in logprobs]
        return {"content": content, "refusal": None}

    def _closing(self) -> Json:
        return {"delta": {}}


def usage_of(stats: CallStats, reasoning_tokens: int = 0) -> Json:
    """Return a call's counts as OpenAI's `usage`. Speculative decoding's draft tokens count as predicted ones."""
    details = {"reasoning_tokens": reasoning_tokens} if reasoning_tokens else {}
    if stats.accepted_draft_tokens or stats.rejected_draft_tokens:
        details["accepted_prediction_tokens"] = stats.accepted_draft_tokens
        details["rejected_prediction_tokens"] = stats.rejected_draft_tokens
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.completion_tokens,
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens}
        | ({"remote_tokens": stats.remote_tokens} if stats.remote_tokens else {}),
    } | ({"completion_tokens_details": details} if details else {})


def usage_chunk(chunk: Json, usage: Json) -> Json:
    """Return a last chunk, which has only the usage, for the stream that `chunk` is from."""
    return {name: chunk[name] for name in ("id", "object", "created", "model")} | {"choices": [], "usage": usage}


def _joined(outputs: Sequence[Output], kind: type[Text] | type[Reasoning]) -> str:
    return "".join(output.text for output in outputs if isinstance(output, kind))


def _token_text(piece: bytes) -> str:
    """Return a token's bytes as text. Part of a character is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
