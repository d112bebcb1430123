"""`create_chat_completion` with llamakv's own templates and parser, on `llamakv.Llama` and under `native_chat=True`.

The call is prepared as an engine's request is, so it has the same prompt and the same reply. But it runs in the
`Llama`'s own context, so that the KV is held only once. Only `labels` need an engine's scheduler.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import fields
from typing import Any

from pydantic import BaseModel

from llamakv.cache.prefix.tokens import as_tokens
from llamakv.engine.replay import StoredResult
from llamakv.engine.reply import ReplyWriter, Sampled
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.handle import logits_at, timings_if_verbose
from llamakv.llamacpp.stock import Arguments
from llamakv.output.validation import checking
from llamakv.protocols.bodies import ChatBody, parse_body
from llamakv.protocols.completions import Json
from llamakv.protocols.prepare import PreparedRequest, prepare
from llamakv.request import Done, Event, Request
from llamakv.settings import TemplateSettings
from llamakv.wrapper.call import LlamaCall
from llamakv.wrapper.completion import replayed_or_recorded, too_long
from llamakv.wrapper.runner import CallRunner

# The fields of a request that a call on a `Llama` cannot honour, each with what to use in its place.
_REFUSED = {"adapters": "llm.kv.set_adapters", "cache_salt": "a namespace", "return_progress": "llm.kv.progress"}


def answer_chat(runner: CallRunner, arguments: Arguments) -> Json | Iterator[Json]:
    """Answer a chat with a completion, or an iterator of chunks. `arguments` has only those that were given."""
    if arguments.get("max_tokens") == 0:  # To a `Llama`, that means no limit.
        arguments = arguments | {"max_tokens": None}
    if isinstance(messages := arguments.get("messages"), list):
        # `create_chat_completion_openai_v1` replies with pydantic objects, which programs put back into their chats.
        plain = [each.model_dump(exclude_none=True) if isinstance(each, BaseModel) else each for each in messages]
        arguments = arguments | {"messages": plain}
    with runner.own_memos():
        body = parse_body(arguments)
    for name, instead in _REFUSED.items():
        if name in body.model_fields_set:
            raise LlamaKVError(f"a Llama's own chat does not take `{name}`; use {instead}")
    assert isinstance(body, ChatBody)
    try:
        prepared = prepare(runner.model, body, TemplateSettings(), for_engine=bool(body.labels))
    except ContextLengthError as error:
        raise too_long(error.prompt_tokens, runner.model.llm) from None
    prepared.response.model_name = body.model or runner.model.name
    replies = [_run(runner, request, is_streamed=body.stream) for request in prepared.requests]
    results = _results(runner.model.llm, prepared, body, replies)
    return results if body.stream else list(results).pop()


def _results(
    llm: object, prepared: PreparedRequest, body: ChatBody, replies: Iterable[Generator[Event, Any, None]]
) -> Iterator[Json]:
    """Yield the chunks of a stream, or the one completion. Holding `llm` keeps the model alive meanwhile."""
    for index, events in enumerate(replies):
        with closing(events):
            for event in events:
                yield from prepared.response.results(
                    index, event, stream=body.stream, includes_usage=body.includes_usage
                )


def _run(runner: CallRunner, request: Request, *, is_streamed: bool) -> Generator[Event, Any, None]:
    """Return the events of one request, which becomes one call on the `Llama` when the first is read."""
    call = LlamaCall(
        private=request.is_private,
        is_repeatable=request.is_repeatable,
        media_prompt=request.prompt if request.prompt.media else None,
        max_tokens=request.max_tokens,
    )
    call.may_run_ahead = not (request.stopping_criteria or request.sampling.logits_processors or request.is_repeatable)
    events = _scored(runner, call, request) if request.labels else _checked(request, _replied(runner, call, request))
    if is_streamed:
        return runner.stream(call, events)
    return (event for event in runner.run(call, lambda: list(events)))


def _checked(request: Request, events: Iterable[Event]) -> Generator[Event, None, None]:
    """Yield the events, of which the last is `Failed` if the reply breaks a schema."""
    passed: list[Event] = []
    send = checking(request.new_check(), passed.append) if request.new_check else passed.append
    for event in events:
        send(event)
        yield from passed
        passed.clear()


def _replied(runner: CallRunner, call: LlamaCall, request: Request) -> Iterator[Event]:
    """Yield a reply's events: from the result cache if that has them, and otherwise by generating."""
    stored = StoredResult.of_request(runner.model, request, runner.scope.identity) if runner.may_replay else None
    yield from replayed_or_recorded(runner, call, stored, request.prompt.tokens, _generated(runner, call, request))


def _generated(runner: CallRunner, call: LlamaCall, request: Request) -> Iterator[Event]:
    llm, handle = runner.model.llm, runner.model.handle
    writer = ReplyWriter(request, runner.model.vocabulary)
    call.sampler = sampler = _WriterAsSampler(runner, writer)
    with timings_if_verbose(llm):
        for _ in llm.generate(request.prompt.tokens.clip(0).tolist()):
            yield from sampler.latest.outputs
            if writer.reply.finish_reason:
                break
    # `Llama.sample` would go on using a sampler that it finds.
    handle.set_sampling_state(handle.sampling_state()._replace(sampler=None))
    reason = writer.reply.finish_reason or "stop"
    yield from writer.end(reason)
    yield writer.done(reason, call.stats)


class _WriterAsSampler:
    """What the stock `generate` uses in place of its own sampler, so that a `ReplyWriter` chooses each token."""

    latest: Sampled

    def __init__(self, runner: CallRunner, writer: ReplyWriter) -> None:
        self._model = runner.model
        self._writer = writer

    def sample(self, context: object, output: int = -1) -> int:
        """Return the next token. `output` counts back from the end of the last batch."""
        llm = self._model.llm
        # A later call with the same prompt may sample from these logits again.
        logits = logits_at(llm.ctx, output, self._model.vocabulary.size).copy()
        self.latest = self._writer.sample(logits, as_tokens(llm.input_ids[: llm.n_tokens + output + 1]))
        return self.latest.token


def _scored(runner: CallRunner, call: LlamaCall, request: Request) -> Generator[Event, None, None]:
    """Yield the events of a request that has labels, from a scheduler that the runner keeps for them."""
    scheduler = runner.label_scheduler()
    events = []
    try:
        scheduler.add(request)
        while scheduler.has_work:
            events += [event for _, event in scheduler.step()]
    except BaseException:
        runner.close_label_scheduler()
        raise
    call.is_counted = True  # The scheduler has counted it.
    if isinstance(done := events[-1], Done):
        for field in fields(done.stats):
            setattr(call.stats, field.name, getattr(done.stats, field.name))
    yield from events
