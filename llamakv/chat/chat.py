"""A model and a conversation, and what a user can do with the two."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from llamakv.api.bodies import parse_body
from llamakv.api.requests import prepare
from llamakv.chat.conversation import Turn, now
from llamakv.chat.display import Display
from llamakv.chat.folder import Transcript
from llamakv.chat.history import ChatFormat, ContextWindow, last_cut
from llamakv.chat.reply import StreamedReply
from llamakv.conversation.openings import render_opening
from llamakv.engine.loop import EngineLoop, Submission
from llamakv.errors import LlamaKVError
from llamakv.loading import load_model
from llamakv.prefix.stats import Counters
from llamakv.request import Progress, Request
from llamakv.settings import CacheSettings
from llamakv.wrapper.llama import CachedLlama, model_of


class Chat:
    def __init__(self, llm: CachedLlama, transcript: Transcript, sampling: dict[str, Any], display: Display) -> None:
        """`sampling` holds completion arguments, with `max_tokens` positive or absent."""
        self.llm = llm
        self.transcript = transcript
        self.display = display
        self._model = model_of(llm)
        self._engine = EngineLoop(self._model, parallel=1)
        self._template = ChatFormat(self._model, lambda: self.transcript.conversation.template)
        self.window = ContextWindow(self._template, self._model.context_tokens, sampling.get("max_tokens"))
        self.counters = Counters()
        self.prepared_tokens = 0
        self._sampling = sampling
        self._retries = 0
        self._has_told_of_cut = False

    def ask(self, text: str, images: Sequence[str] = ()) -> StreamedReply:
        if added := self.transcript.refresh():
            self.display.note(f"Turns added in another terminal: {added}.")
        self._retries = 0
        return self._answer(Turn(text, images=list(images)), self._sampling)

    def retry(self) -> StreamedReply:
        turn = self._last_turn("retry")
        self.transcript.refresh()
        self._retries += 1
        seed = {"seed": self._sampling["seed"] + self._retries} if "seed" in self._sampling else {}
        return self._answer(turn, self._sampling | seed)

    def undo(self) -> Turn:
        turn = self._last_turn("undo")
        self.transcript.remove(turn)
        return turn

    def set_system(self, system: str | None) -> None:
        self.window.check_system(system)
        self.transcript.use_system(system)
        if self.transcript.conversation.turns:
            self.transcript.save()

    def start_new(self, name: str | None) -> None:
        """Another conversation, with the same model and system prompt."""
        old = self.transcript
        if name is not None and old.folder.file_of(name).exists():
            raise LlamaKVError(f"a conversation named {name!r} exists; choose another name")
        new = Transcript(old.folder, name, saves=old.saves)
        new.conversation.model = old.conversation.model
        new.use_system(old.conversation.system)
        self.transcript, self._has_told_of_cut = new, False

    @contextmanager
    def preparing(self, images: Sequence[str] = ()) -> Iterator[threading.Thread]:
        """Inside, the engine decodes the history as the next prompt will have it. The thread ends when that does."""
        submitted: Future[Submission | None] = Future()

        def follow() -> None:
            submission, counted = None, 0
            try:
                submission = self._submit_opening(Turn("", images=list(images)))
            finally:
                submitted.set_result(submission)
            for _, event in submission or ():
                if isinstance(event, Progress):
                    self.prepared_tokens, counted = self.prepared_tokens + event.done - counted, event.done

        thread = threading.Thread(target=follow, name="llamakv-prepare", daemon=True)
        thread.start()
        try:
            yield thread
        finally:
            if submission := submitted.result():
                submission.cancel()

    def _submit_opening(self, turn: Turn) -> Submission | None:
        conversation, model = self.transcript.conversation, self._model
        try:
            # Some templates refuse an empty message, so the coming one is measured with a character in it.
            cut = self.window.fit(conversation.system, conversation.turns, replace(turn, user="?")).dropped_turns
            messages = self._template.messages(conversation.system, conversation.turns[cut:], turn)
            with model.in_use():
                opening = render_opening(model, messages, self._template.render, continued=True)
            request = Request(opening, 0, model.adapters, model.settings.namespace)
            return self._engine.submit([request]) if len(opening.tokens) else None
        except LlamaKVError as error:
            # If it matters, the turn itself meets the same fault and reports it.
            logging.getLogger("llamakv").debug("could not prepare the next turn: %s", error)
            return None

    def _last_turn(self, verb: str) -> Turn:
        """The last that this terminal has seen: one that another terminal added since is not ours to change."""
        if turns := self.transcript.conversation.turns:
            return turns[-1]
        raise LlamaKVError(f"there is no turn to {verb} yet; send a message first")

    def _answer(self, turn: Turn, sampling: dict[str, Any]) -> StreamedReply:
        conversation, context_tokens = self.transcript.conversation, self.window.context_tokens
        history = conversation.turns[: conversation.index_of(turn)]
        fitted = self.window.fit(conversation.system, history, turn)
        if not turn.is_answered:
            self.transcript.put(turn)
        if fitted.dropped_turns > (last_cut(history, context_tokens) if self._has_told_of_cut else 0):
            self._has_told_of_cut = True
            self.display.dropped(fitted.dropped_turns, len(history), context_tokens)
        reply = StreamedReply()
        try:
            with self.display.prefill_progress() as report:
                body = parse_body({"messages": fitted.messages, **sampling})
                exchange = prepare(self._model, body, conversation.template)
                reply.stream(self._engine, exchange, self.display.piece, report)
        except KeyboardInterrupt:
            pass  # The reply already says that it was interrupted.
        finally:
            self._record(replace(turn, dropped_turns=fitted.dropped_turns, context_tokens=context_tokens), reply)
        self.display.finished(reply, context_tokens)
        return reply

    def _record(self, turn: Turn, reply: StreamedReply) -> None:
        if reply.stats:
            self.counters.add(Counters.of_call(reply.stats, reply.stats.prompt_tokens - reply.stats.cached_tokens))
        answered = replace(turn, assistant=reply.text, reasoning=reply.reasoning, ending=reply.ending, time=now())
        # A retry that is stopped before its first word leaves the earlier reply.
        if answered.is_answered or not turn.is_answered:
            self.transcript.put(answered)


@contextmanager
def open_chat(
    transcript: Transcript, cache: CacheSettings, sampling: dict[str, Any], display: Display
) -> Iterator[Chat]:
    """Inside, `kill` and a closed terminal unwind the stack, which saves the reply so far and the cache."""
    with closing(load_model(transcript.conversation.model, cache)) as llm:
        endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
        # One that is ignored, as under nohup, stays ignored.
        caught = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
        try:
            for number in caught:
                signal.signal(number, _exit)
            yield Chat(llm, transcript, sampling, display)
        finally:
            for number in caught:
                signal.signal(number, signal.SIG_DFL)


def _exit(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
