"""Runs a conversation's turns on one model: makes a request of each, and streams its reply from the engine.

`TurnRunner` owns the engine, and never changes a conversation. `Chat` does the saving. Throughout, `sampling` holds
fields of a chat request.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from llamakv.cache.prefix.match import Matcher
from llamakv.cache.prefix.stats import CallStats
from llamakv.chat.context_window import ContextWindow, Fit, GpuFullError, previous_cut, previous_size
from llamakv.chat.prompts import UNCOUNTED, FileOrder, PromptWriter
from llamakv.conversations.conversation import Conversation, Document, Ending, Turn
from llamakv.engine.loop import EngineLoop, Submission
from llamakv.errors import ContextCreationError, ContextLengthError, LlamaKVError
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.completions import Json, ResponseBuilder
from llamakv.protocols.prepare import prepare
from llamakv.request import Done, Event, IdleWork, Progress, Reasoning, Request, Started, Text
from llamakv.reuse.next_turn import opening_request
from llamakv.settings import ModelSettings, PromptSource

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class TurnPlan(NamedTuple):
    """A turn that is ready to be answered."""

    turn: Turn
    """The turn as it is to be saved: with its files in order, its cut, and the size of its context."""
    request: Request
    response: ResponseBuilder


class _GrewTooFarError(LlamaKVError):
    """The context could not grow to the size that was chosen. The next choice will be smaller."""


def _until_it_fits(
    method: "Callable[Concatenate[TurnRunner, _Parameters], _Result]",
) -> "Callable[Concatenate[TurnRunner, _Parameters], _Result]":
    """Repeat a method that chooses a context, if that turns out too large to be made or needs fewer GPU layers."""

    @functools.wraps(method)
    def repeated(runner: "TurnRunner", /, *given: _Parameters.args, **named: _Parameters.kwargs) -> _Result:
        while True:
            try:
                with suppress(_GrewTooFarError):
                    return method(runner, *given, **named)
            except GpuFullError as error:
                runner.load_for(error.context_tokens)

    return repeated


class TurnRunner:
    """The engine of one chat, whose context grows as the conversation needs."""

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self.model = model
        self.first_context_tokens = model.context_tokens
        """The size of the context before it has grown for anything."""
        self._settings = settings
        self._window = ContextWindow(model, settings, may_reload=True)
        self._engine: EngineLoop | None = None

    def load_for(self, context_tokens: int) -> None:
        """Load the model again, with only as many layers on the GPUs as leave room for a context of this size.

        The present one must go first, to free their memory. If the load fails, it comes back, and the error is raised.
        """
        cache = self.model.settings
        self.stop()
        self.model.close()
        try:
            self.model = load_model(replace(self._settings, context_tokens=context_tokens), cache)
        except LlamaKVError:
            self.model = load_model(self._settings, cache)
            raise
        finally:
            self._window = ContextWindow(self.model, self._settings, may_reload=True)

    def engine(self, context_tokens: int) -> EngineLoop:
        """Return a running engine whose context has this size.

        A llama.cpp context cannot grow, so a new engine takes the old one's place, and restores from the cache.
        """
        before = self.model.context_tokens
        if context_tokens != before:
            self.stop()
        if self._engine is None:
            self.model.resize_context(context_tokens)
            try:
                self._engine = EngineLoop(self.model, parallel=1)
            except LlamaKVError as error:
                self.model.resize_context(before)
                if isinstance(error, ContextCreationError) and context_tokens > before:
                    self._window.note_failure(context_tokens)
                    raise _GrewTooFarError(str(error)) from error
                raise
        return self._engine

    def stop(self) -> None:
        """Close the engine, which stores what it was still prefilling. The next turn starts another."""
        if self._engine:
            self._engine.close()
            self._engine = None

    @_until_it_fits
    def make_room(self, conversation: Conversation, documents: Sequence[Document] = ()) -> None:
        """Get a context for the conversation and these further documents, or raise and change nothing."""
        self.engine(self._window.size_before_question(self.writer(conversation), documents))

    @_until_it_fits
    def plan(self, conversation: Conversation, turn: Turn, sampling: Json) -> TurnPlan:
        """Make the request that answers a new or a saved turn, and get the context for it. Nothing is prefilled.

        Most turns fit with the context and the cut of the turn before. So the request is made for those first, and
        its own length says whether they hold. Such a turn renders its prompt only once.
        """
        writer = self.writer(replace(conversation, turns=conversation.turns_before(turn)))
        if turn.documents or previous_size(writer.history) > self.model.context_tokens:
            # The context may well grow now, and files that cannot fit are refused before the work of ordering them.
            self.engine(self._window.size_for(writer, turn))
        size = self.model.context_tokens
        usual = Fit(size, previous_cut(writer.history, size))
        plan = None
        with suppress(ContextLengthError):
            plan = self._plan_for(writer, turn, usual, sampling)
        length = plan.request.prompt.cells if plan else UNCOUNTED
        fit = self._window.fit(writer, turn, sampling.get("max_tokens"), length)
        self.engine(fit.context_tokens)
        return plan if plan and fit == usual else self._plan_for(writer, turn, fit, sampling)

    def plan_alone(self, writer: PromptWriter, turn: Turn, sampling: Json) -> TurnPlan:
        """Make the request for a turn that has no history, and is known to fit in the context as it is."""
        return self._plan_for(writer, turn, Fit(self.model.context_tokens, 0), sampling)

    def prefill_opening(self, conversation: Conversation, draft: Turn, sampling: Json) -> Submission | None:
        """Start to prefill the next prompt, up to where the user's words will begin. `draft` is a `shortest_turn`.

        None means that there is nothing to prefill, or that it failed. If a fault matters, the turn itself meets it.
        """
        # The opening holds the last turn's text, and so must leave the cache when that turn is undone.
        last_turn = conversation.turns[-1].id if conversation.turns else ""
        try:
            size, request = self._opening(conversation, draft, sampling)
            if not len(request.prompt.tokens):
                return None
            source = PromptSource("conversation", conversation.id, last_turn)
            return self.engine(size).submit([replace(request, source=source)])
        except LlamaKVError as error:
            logging.getLogger("llamakv").debug("could not prepare the next turn: %s", error)
            return None

    def keys_of_opening(self, conversation: Conversation, draft: Turn, sampling: Json) -> dict[str, int]:
        """Return the stored segments that hold what `prefill_opening` would prefill, for a removal to keep.

        Each key comes with the position up to which its segment matches. The engine stops first, since what it is
        still prefilling must be stored before that can be removed.
        """
        model = self.model
        self.stop()
        model.store.flush()
        identity = model.identity()
        if identity is None or model.family is None:
            return {}
        try:
            _, request = self._opening(conversation, draft, sampling)
        except LlamaKVError:
            return {}
        keys = model.cache.keys_of(identity, model.family, request.prompt.tokens)
        return {piece.key: piece.end for piece in Matcher(model.store.disk_view(), keys).match(model.family.grid)}

    def writer(self, conversation: Conversation) -> PromptWriter:
        """Return the writer of the prompt that follows a conversation."""
        return PromptWriter(self.model, conversation.template, conversation.system, conversation.turns)

    def _plan_for(self, writer: PromptWriter, turn: Turn, fit: Fit, sampling: Json) -> TurnPlan:
        order = FileOrder(writer, turn, fit.cut)
        if not turn.is_answered:  # A retry keeps the order that its KV is stored in.
            turn = order.ordered()
        turn = replace(turn, dropped_turns=fit.cut, context_tokens=fit.context_tokens)
        body = parse_body({"messages": writer.messages(turn, fit.cut), **sampling})
        prepared = prepare(self.model, body, writer.template)
        request = replace(prepared.requests[0], branches=order.branches(turn.documents))
        return TurnPlan(turn, request, prepared.response)

    def _opening(self, conversation: Conversation, draft: Turn, sampling: Json) -> tuple[int, Request]:
        """Return the size of context for `draft`, and a request that prefills all that comes before its question."""
        model = self.model
        writer = self.writer(conversation)
        size, cut = self._window.fit(writer, draft, sampling.get("max_tokens"))
        order = FileOrder(writer, draft, cut)
        draft = order.ordered()
        messages = writer.messages(draft, cut, text=draft.text.removesuffix(draft.user))
        request = opening_request(model, messages, writer.render, IdleWork())
        return size, replace(request, branches=order.branches(draft.documents))


class Finding(NamedTuple):
    """What one part of the documents says about a question, and the names of the files in that part."""

    files: list[str]
    text: str


@dataclass
class StreamedReply:
    """A reply that is filled in as it streams, so that whatever ends the stream leaves the part that came."""

    response: ResponseBuilder
    """The builder of the completion object that `--json` prints."""
    text: str = ""
    reasoning: str = ""
    ending: Ending = "interrupted"
    stats: CallStats | None = None
    """The request's statistics. None means that the reply was stopped before its first token."""
    started: Started | None = None
    miss: str | None = None
    """Why the prompt has lost a long stored prefix, if that is known."""
    part_calls: Sequence[CallStats] = ()
    """For an answer in parts, the statistics of the requests that came before this one."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def total(self) -> CallStats:
        """The statistics of this request and of its parts together. The wait for the first token includes theirs."""
        own = self.stats or CallStats()
        calls = [*self.part_calls, own]
        sums: Json = {each.name: sum(getattr(call, each.name) for call in calls) for each in fields(CallStats)}
        total = CallStats(**sums)
        total.first_token_seconds = total.total_seconds - own.total_seconds + own.first_token_seconds
        total.replayed = all(call.replayed for call in calls)
        return total

    def read(
        self, submission: Submission, show: Callable[[Text | Reasoning], None], report: Callable[[int, int, bool], None]
    ) -> None:
        """Read a request's events to their end, and cancel it if anything interrupts that.

        `show` gets each piece of the reply. `report` gets the fields of each `Progress`.
        """
        try:
            for _, event in submission:
                self._take(event)
                if isinstance(event, Progress):
                    report(*event)
                elif isinstance(event, Text | Reasoning):
                    show(event)
        except RuntimeError as error:
            raise LlamaKVError(f"llama.cpp could not go on ({error}); raise -c, or lower -ngl") from error
        finally:
            submission.cancel()
            if (self.text or self.reasoning) and not self.stats:
                # The request still ends with its figures. It counts as stopped even if the engine was a step ahead.
                for _, event in submission:
                    if isinstance(event, Done):
                        self._take(event._replace(finish_reason="cancelled"))

    def _take(self, event: Event) -> None:
        if isinstance(event, Started):
            self.started = event
        elif isinstance(event, Text):
            self.text += event.text
        elif isinstance(event, Reasoning):
            self.reasoning += event.text
        elif isinstance(event, Done):
            self.stats = event.stats
            self.ending = "interrupted" if event.finish_reason == "cancelled" else event.finish_reason
            event = event._replace(stats=self.total)
        self.response.take(0, event)  # This raises the error of a `Failed` event.
