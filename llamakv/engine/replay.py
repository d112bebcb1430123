"""The result cache: stores the answer to a deterministic request, and replays it when the request comes again."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace
from typing import Any

from llama_cpp.llama_tokenizer import LlamaTokenizer

from llamakv.cache import kinds, values
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.segment_header import with_source
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import Tokens
from llamakv.cache.store.entry import Record, make_key
from llamakv.cache.values import MISSING, ValueStore
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.stock import Arguments
from llamakv.llamacpp.vocabulary import WholeTokenizer
from llamakv.model import Model
from llamakv.request import Done, Event, PromptLogprobs, Reasoning, Request, Text, TokenLogprob, ToolCall


class StoredResult:
    """The place of one request's result in the store, whether or not it is there yet."""

    def __init__(self, model: Model, identity: Identity, request: Arguments) -> None:
        self._identity = identity
        self._vocabulary = model.vocabulary
        self._values = ValueStore(model.store, kinds.RESULT)
        if len(suppressed := model.vocabulary.suppressed_tokens):
            request = request | {"suppressed": suppressed}
        key = make_key(kinds.RESULT, values.encode([identity.key, request], canonical=True))
        self._record = Record(key, owner=identity.key)

    @classmethod
    def of(cls, model: Model, request: Arguments, identity: Callable[[], Identity | None]) -> "StoredResult | None":
        """Return the place of a request's result, or None if it is not to be stored.

        `request` is all that decides the result besides the identity. That is only asked for if results are on, since
        it may have to wait for the weights' hash.
        """
        # A tokenizer of the user's is a callback like any other.
        if not model.settings.results or type(model.llm.tokenizer_) not in (LlamaTokenizer, WholeTokenizer):
            return None
        found = identity()
        try:
            return cls(model, found, request) if found else None
        except LlamaKVError:  # An argument that is not plain data.
            return None

    @classmethod
    def of_request(
        cls, model: Model, request: Request, identity: Callable[[], Identity | None]
    ) -> "StoredResult | None":
        """Return the place of a `Request`'s result, or None if chance or a callback has a say in it."""
        sampling = request.sampling
        is_deterministic = sampling.temperature == 0 or request.has_own_seed
        has_callbacks = request.stopping_criteria or sampling.logits_processors
        if has_callbacks or not (model.settings.results and is_deterministic and request.max_tokens):
            return None
        if sampling.temperature == 0:
            sampling = replace(sampling, seed=0)
        shape: list[object] = [request.max_tokens, request.stop, request.logprobs, request.scores_prompt]
        if request.reading and request.reading.key:
            shape.append(request.reading.key)
        key = {"tokens": request.prompt.tokens, "sampling": repr(astuple(sampling)), "reply": repr(shape)}
        return cls.of(model, key, identity)

    def get(self, *, is_private: bool) -> Any:
        """Return the stored value, or `MISSING`."""
        return self._values.get(self._record.key, touch=not is_private)

    def put(self, result: object, texts: Iterable[str], origin: WriteOrigin) -> None:
        """Store a value. `texts` are the prompts and replies in it or behind it, which `forget` searches."""
        self._identity.register(self._values.store)
        note = with_source("\n".join(texts).encode(errors="replace"), origin.source)
        self._values.put(replace(self._record, note=note), result, since=origin.since)

    def replay(self, stats: CallStats, *, is_private: bool) -> list[Event]:
        """Return the stored events, and fill in `stats`. The list is empty on a miss."""
        stored = self.get(is_private=is_private)
        if stored is MISSING:
            return []
        stats.prompt_tokens, stats.completion_tokens = stored["counts"]
        stats.cached_tokens, stats.replayed = stats.prompt_tokens, True
        prompt, text = PromptLogprobs(_unpacked(stored["prompt"])), Text(stored["text"], _unpacked(stored["logprobs"]))
        calls = [ToolCall(*row[:-1], _unpacked(row[-1])) for row in stored.get("calls", ())]  # type: ignore[call-arg]
        texts: list[Event] = [event for event in (prompt, Reasoning(stored.get("reasoning", "")), text) if any(event)]
        return [*texts, *calls, Done(stored["finish_reason"], stats, *stored.get("ending", ()))]

    def record(self, events: Sequence[Event], done: Done, prompt: Tokens, origin: WriteOrigin) -> None:
        """Store the events of a reply that is complete."""
        texts = [event for event in events if isinstance(event, Text)]
        prompts = [event for event in events if isinstance(event, PromptLogprobs)]
        calls = [event for event in events if isinstance(event, ToolCall)]
        answer = "".join(event.text for event in texts)
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        result = {
            "prompt": [tuple(each) for event in prompts for each in event.logprobs],
            "text": answer,
            "logprobs": [tuple(each) for event in texts for each in event.logprobs],
            "reasoning": reasoning,
            "calls": [[*call[:-1], list(map(tuple, call.logprobs))] for call in calls],
            "finish_reason": done.finish_reason,
            "ending": [done.stop_string, done.reasoning_tokens],
            "counts": [done.stats.prompt_tokens, done.stats.completion_tokens],
        }
        arguments = "".join(call.arguments for call in calls)
        self.put(result, [self._vocabulary.describe(prompt) + answer, reasoning, arguments], origin)


def _unpacked(rows: list[Any]) -> tuple[TokenLogprob, ...]:
    return tuple(TokenLogprob(*row) for row in rows)
