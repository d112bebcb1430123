"""`llamakv.Engine`, and the `Responder` under it, which the server uses too.

A `Responder` turns a checked body into requests, submits them to an `EngineLoop`, and returns an `Answer`. That turns
their events into the protocol's objects, for a caller that blocks or for one that awaits.
"""

import asyncio
import datetime
import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing, closing
from functools import partial
from typing import Any

from llamakv.client.llama_adapter import HandlerChat, ModelLease, ModelSource, needs_own_handler
from llamakv.engine.loop import EngineLoop, Submission
from llamakv.engine.scheduler import check_parallel
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.files import StrPath
from llamakv.model import Model
from llamakv.output.tools import Toolset
from llamakv.prompt.history import media_url_of
from llamakv.prompt.template import checked_template_settings
from llamakv.protocols.bodies import Body, ChatBody, CompletionBody, StreamOptions, parse_body
from llamakv.protocols.chat_plan import chat_of
from llamakv.protocols.completions import Json, ResponseBuilder
from llamakv.protocols.prepare import PreparedRequest, count_tokens, prepare
from llamakv.protocols.translation import events_in
from llamakv.request import Done, Event, Progress, Request, Started
from llamakv.reuse.misses import MissExplainer, has_long_miss
from llamakv.reuse.next_turn import AnsweredTurn, NextTurns
from llamakv.settings import DENSE_SERVER_PARALLEL, SERVER_PARALLEL, ReasoningMode, TemplateSettings

Step = tuple[int, Event, list[Json]]
"""A choice's index, one of its events, and the results that this brings."""


class Engine:
    """Answers OpenAI chat and completion bodies, many at once, from any threads and tasks.

    Args:
        llm: A model's path, a name as `-m` takes it, or "hf:REPO[:QUANT]". The engine loads it with the commands'
            defaults, and frees it when it closes. Or else a `Llama`, which is wrapped if it is not wrapped yet. The
            engine then shares its weights and its cache, and has a second context of the same size.
        parallel: How many requests decode at once. The others wait their turn. The default is 8, or 4 on a model
            with sliding windows or recurrent layers, where each takes memory.
        reasoning: "on" or "off" for models that think. "auto" leaves it to the chat template.
        chat_template_kwargs: Variables for the chat template. A request's own win over these.
        chat_template: Jinja text to use in place of the model's own template.
        date: The day that the template takes for today.
        exact: Put the model in exact mode, as `wrap` does. Requests then decode one at a time.
        n_ctx: The context's size, for a path or a name. 0 is the model's own. The default is 8192, or less if the
            model was trained on less.
        idle_work: After a chat's reply, prefill the opening of its next turn, for as long as no request is open.
        remote: A remote to fetch prompts from, as for `wrap`.
    """

    def __init__(
        self,
        llm: ModelSource,
        parallel: int | None = None,
        *,
        reasoning: ReasoningMode = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        date: datetime.date | None = None,
        exact: bool = False,
        n_ctx: int | None = None,
        idle_work: bool = True,
        remote: StrPath | None = None,
    ) -> None:
        parallel = None if parallel is None else check_parallel(parallel)
        template = checked_template_settings(
            TemplateSettings(reasoning, chat_template_kwargs or {}, chat_template, date)
        )
        self._lease = ModelLease(llm, parallel or SERVER_PARALLEL, n_ctx=n_ctx, exact=exact, remote=remote)
        try:
            self._responder = Responder(self._lease.model, parallel, template, idle_work=idle_work)
            self._responder.start()
        except BaseException:
            self._lease.close()
            raise
        self._lease.share_template(template)

    def create(self, /, **body: Any) -> Any:
        """Return the completion as a dict, or with `stream=True`, a generator of chunks.

        Closing the generator cancels the request. A body that cannot be met raises `LlamaKVError` before any chunk.
        """
        parsed = parse_body(body)
        answer = self._responder.answer(parsed)
        return answer.results() if parsed.stream else next(answer.results())

    async def acreate(self, /, **body: Any) -> Any:
        """Do what `create` does, with an async generator for a stream. Cancelling the task cancels the request."""
        parsed = parse_body(body)
        answer = await asyncio.to_thread(self._responder.answer, parsed)
        return results_of(answer) if parsed.stream else [result async for result in results_of(answer)].pop()

    def close(self) -> None:
        """Free the engine's context, and a model that it loaded. A `Llama` that it was given stays open.

        Requests that have not ended raise `LlamaKVError`.
        """
        self._responder.close()
        self._lease.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> "Engine":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)


class Responder:
    """Answers checked bodies on one model: through its engine, or through its own chat handler where that must be."""

    def __init__(
        self, model: Model, parallel: int | None, template: TemplateSettings, *, idle_work: bool = True
    ) -> None:
        self.misses = MissExplainer(model, template)
        self.next_turns: NextTurns | None = None
        self._does_idle_work = idle_work
        self._model = model
        self._llm = model.llm  # A user's `Llama` must outlive the streams that use it.
        self._template = template
        is_dense = model.family is not None and model.family.forks_anywhere
        self._parallel = parallel or (DENSE_SERVER_PARALLEL if is_dense else SERVER_PARALLEL)
        self.loop: EngineLoop | None = None
        self._chats: weakref.WeakSet[HandlerChat] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def has_lost_engine(self) -> bool:
        """Whether the engine has failed, and no new one could be started yet."""
        return self.loop is not None and not self.loop.is_running

    def start(self) -> EngineLoop:
        """Start the engine now, and return it. Otherwise the first request that needs it does that."""
        with self._lock:
            if self.loop is None:
                self.loop = EngineLoop(self._model, self._parallel)
                weakref.finalize(self, self.loop.stop)
                if self._does_idle_work:
                    self.next_turns = NextTurns(self._model, self.loop)
            return self.loop

    def answer(
        self, body: ChatBody | CompletionBody, namespace: str | None = None, response: ResponseBuilder | None = None
    ) -> "Answer | HandlerAnswer":
        """Start answering a body. This renders and tokenizes, so an event loop should call it on another thread.

        `response` is another protocol's builder, which takes the events in place of a completion's.
        """
        if self._is_closed:
            raise UnavailableError("this engine is closed; make a new one")
        if not needs_own_handler(self._model, body, self._template):
            prepared = prepare(self._model, body, self._template, namespace, response)
            loop, request, turn = self.start(), prepared.requests[0], None
            if self.next_turns and isinstance(body, ChatBody) and _may_go_on(body, request):
                turn = AnsweredTurn(self._model, chat_of(body, self._template), request)
                self.next_turns.note_request(turn)
            return Answer(self, loop.submit(prepared.requests), prepared, body, turn)
        if response and isinstance(body, ChatBody):
            response.model_name = self._model.name
            # A translation sets the switch for reasoning by itself, and such a handler takes no variables.
            changes = {"stream_options": StreamOptions(include_usage=True), "chat_template_kwargs": {}}
            # A handler would also write a tool's missing description or parameters as None.
            body = body.model_copy(update=changes | {"tools": Toolset.of(body.tools).as_list() or None})
        self._chats.add(chat := HandlerChat(self._model, body, namespace=namespace))
        return HandlerAnswer(chat, body.stream, response)

    def count_tokens(self, body: ChatBody | CompletionBody) -> int:
        """Return the length of a chat's prompt."""
        if not isinstance(body, ChatBody) or needs_own_handler(self._model, body, self._template):
            raise LlamaKVError("this model's chat handler makes its own prompts, so their tokens cannot be counted")
        return count_tokens(self._model, body, self._template)

    def close(self) -> None:
        self._is_closed = True
        for chat in list(self._chats):
            chat.close()
        if self.loop:
            self.loop.close()


def _may_go_on(body: ChatBody, request: Request) -> bool:
    """Return whether a chat's next turn may be prefilled ahead of time.

    With a seed, the clock must not decide how that is split. And a URL must not be fetched again unasked.
    """
    is_inline = all(url.startswith("data:") for url in filter(None, map(media_url_of, body.media_parts())))
    return body.n == 1 and is_inline and not (body.labels or body.continue_final_message or request.is_repeatable)


class Answer:
    """The answer to a body that the engine has taken. Closing it, or dropping it, cancels what is left."""

    def __init__(
        self, owner: Responder, submission: Submission, prepared: PreparedRequest, body: Body, turn: AnsweredTurn | None
    ) -> None:
        self.locate = prepared.locate
        self._prepared = prepared
        self._turn = turn
        self._owner = owner  # A stream keeps its engine alive.
        self._submission = submission
        self._results_of = partial(prepared.response.results, stream=body.stream, includes_usage=body.includes_usage)

    def results(self) -> Generator[Json, None, None]:
        """Yield the chunks of a stream, or else the one whole completion."""
        with closing(self):
            for index, event in self._submission:
                self.warn_of_miss(index, event)
                yield from self._take(index, event)

    async def steps(self) -> AsyncGenerator[Step, None]:
        """Yield each event with its results, for a server that also logs the events."""
        with closing(self):
            async for index, event in self._submission:
                yield index, event, self._take(index, event)

    def warn_of_miss(self, index: int, event: Event) -> None:
        """Log why a prompt has lost a long stored prefix, the first time that happens to this engine."""
        if isinstance(event, Started):
            self._owner.misses.tell_of_request(self._prepared.requests[index], event)

    def why_missed(self, index: int, started: Started) -> str | None:
        """Return why a choice's prompt has lost a long stored prefix, or None. This reads from the disk."""
        return self._owner.misses.of_request(self._prepared.requests[index], started)

    def _take(self, index: int, event: Event) -> list[Json]:
        results = self._results_of(index, event)
        if self._turn and self._owner.next_turns:
            self._turn.take(event)
            if isinstance(event, Done):
                self._turn.call_ids = self._prepared.response.call_ids
                self._owner.next_turns.add(self._turn, event)
        return results

    def close(self) -> None:
        self._submission.cancel()

    __del__ = close


class HandlerAnswer:
    """The answer to a chat that runs through the model's own handler, which gives finished dicts and not events."""

    def __init__(self, chat: HandlerChat, is_streamed: bool, response: ResponseBuilder | None) -> None:
        self._chat = chat
        self._is_streamed = is_streamed
        self._response = response
        self._results = chat.start()

    def results(self) -> Generator[Json, None, None]:
        with closing(self):
            yield from map(_unless_failed, self._results)

    async def steps(self) -> AsyncGenerator[Step, None]:
        reason = None
        with closing(self):
            async for each in self._results:
                result = _unless_failed(each)
                reason = next((choice["finish_reason"] for choice in result["choices"]), None) or reason
                if self._response:
                    for event in events_in(result, reason):
                        yield 0, event, self._response.results(0, event, stream=self._is_streamed)
                else:
                    # The result goes out as it is, so only its usage is needed as an event.
                    yield 0, next(events_in(result | {"choices": []}, reason), Progress(0, 0)), [result]

    def locate(self, position: int) -> int | str:
        return "the prompt"

    def why_missed(self, index: int, started: Started) -> str | None:
        return None  # The wrapped `Llama` logs that itself.

    def close(self) -> None:
        self._chat.close()

    __del__ = close


async def results_of(answer: Answer | HandlerAnswer) -> AsyncGenerator[Json, None]:
    async with aclosing(answer.steps()) as steps:
        async for index, event, results in steps:
            if isinstance(answer, Answer) and isinstance(event, Started) and has_long_miss(event):
                await asyncio.to_thread(answer.warn_of_miss, index, event)
            for result in results:
                yield result


def _unless_failed(result: Json | Exception) -> Json:
    if isinstance(result, Exception):
        raise result
    return result
