"""A model and a conversation, and what a user can do with the two."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

from llamakv.cache.manage.delete_conversations import remove_traces, remove_turn_traces, remove_unsent_traces
from llamakv.cache.manage.pins import disk_view
from llamakv.cache.prefix.match import Matcher, PrefixKeys
from llamakv.cache.prefix.stats import Counters
from llamakv.cache.store.layout import read_removals
from llamakv.chat.context_window import ContextWindow, last_cut
from llamakv.chat.display import Display
from llamakv.chat.file_order import FileOrder
from llamakv.chat.files import EditFinder, listed
from llamakv.chat.messages import MessageDict
from llamakv.chat.reply import StreamedReply
from llamakv.conversations.conversation import (
    DOCUMENT_SEPARATOR,
    Conversation,
    Document,
    Turn,
    current_documents,
    latest_versions,
    message_text,
    now,
)
from llamakv.conversations.folder import DeletedError, Transcript
from llamakv.engine.loop import EngineLoop, Submission
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.prompts import Prompt
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.prepare import prepare
from llamakv.request import Progress, Request
from llamakv.reuse.preview import render_opening
from llamakv.settings import CacheSettings, ModelSettings, PromptSource


class _TurnPlan(NamedTuple):
    turn: Turn
    """With its files in order, and its cut."""
    messages: list[MessageDict]
    branches: tuple[int, ...]


class Chat:
    def __init__(
        self,
        model: Model,
        transcript: Transcript,
        sampling: dict[str, Any],
        display: Display,
        encoding: str | None = None,
    ) -> None:
        """`sampling` holds completion arguments, with `max_tokens` positive or absent. `encoding` is that of files."""
        self.model = model
        self.transcript = transcript
        transcript.cache_dir = model.store.layout.root
        self.sampling = sampling
        self.display = display
        self.counters = Counters()
        self.prepared_tokens = 0
        self._window = self._window_on(model, transcript.conversation.model)
        self._engine: EngineLoop | None = None
        self._edits = EditFinder(encoding, display.note)
        self._retries = 0
        self._has_told_of_cut = False

    @property
    def context_tokens(self) -> int:
        return self.model.context_tokens

    def catch_up(self) -> None:
        """Takes in what other terminals have added, undone or forgotten. Raises if one has deleted the conversation."""
        with self._cleaning_up_if_deleted():
            if added := self.transcript.refresh():
                self.display.note(f"Turns added in another terminal: {added}.")

    def ask(self, text: str, images: Sequence[str] = (), documents: Sequence[Document] = ()) -> StreamedReply:
        self.catch_up()
        self._retries = 0
        turn = Turn(text, images=list(images), documents=self.with_edits(documents))
        if documents and not (turn.text or images):
            raise LlamaKVError("the conversation has these files already; give a PROMPT")
        return self._answer(turn, self.sampling)

    def with_edits(self, documents: Sequence[Document], history: Sequence[Turn] | None = None) -> list[Document]:
        """Return the documents for the turn after `history`: these, and the new version of each file that was edited.

        It also brings the system prompt up to date with its files, and tells the user what has changed.
        """
        self._update_system()
        seen = current_documents(self.transcript.conversation.turns if history is None else history)
        known = latest_versions([*seen, *documents])
        edited = [new for old in known if (new := self._edits.attachment(old)) is not old]
        if edited:
            self.display.note(f"Changed on disk, so the new version is attached: {_names_of(edited)}.")
        # Piped text has no name, and stays last.
        attached = sorted(latest_versions([*documents, *edited]), key=lambda document: document.name is None)
        return [document for document in attached if document not in seen]

    def _update_system(self) -> None:
        conversation = self.transcript.conversation
        before = conversation.system_files
        files = [self._edits.system_file(file) for file in before]
        if edited := [new for old, new in zip(before, files, strict=True) if new is not old]:
            typed = (conversation.system or "").removeprefix(message_text(before, "")).removeprefix(DOCUMENT_SEPARATOR)
            self.transcript.use_system(message_text(files, typed), files)
            self.display.note(f"Changed on disk, so the system prompt has the new version: {_names_of(edited)}.")

    def unseen(self, documents: Sequence[Document]) -> list[Document]:
        """Those that the conversation does not have already."""
        seen = set(current_documents(self.transcript.conversation.turns))
        return [document for document in documents if document not in seen]

    def make_room(self, documents: Sequence[Document] = ()) -> None:
        """Get a context for the conversation and these documents, or raise and change nothing."""
        conversation = self.transcript.conversation
        self._engine_of(self._window.size_for(conversation.system, conversation.turns, documents=documents))

    def retry(self) -> StreamedReply:
        turn = self._last_turn("retry")
        self.catch_up()
        conversation = self.transcript.conversation
        turn = self._as_saved(turn)
        documents = self.with_edits(turn.documents, conversation.turns[: conversation.index_of(turn)])
        turn = replace(turn, documents=documents)
        self._retries += 1
        seed = {"seed": self.sampling["seed"] + self._retries} if "seed" in self.sampling else {}
        return self._answer(turn, self.sampling | seed)

    def undo(self, waiting: Sequence[Document] | None = None) -> Turn:
        """Takes back the last turn, with what only it had stored.

        With `waiting`, its files go with the next message, before those, and so they stay in the cache.
        """
        turn = self._last_turn("undo")
        self.catch_up()
        turn, transcript, store = self._as_saved(turn), self.transcript, self.model.store
        if transcript.saves:
            conversation = transcript.conversation
            rest = replace(conversation, turns=[each for each in conversation.turns if each.id != turn.id])
            others = [each for name, each in transcript.folder.readable().items() if name != transcript.name]
            documents = [] if waiting is None else latest_versions([*turn.documents, *waiting])
            kept = self._keys_of_opening(conversation.turns[: conversation.index_of(turn)], documents)
            try:
                remove_turn_traces(conversation, turn, [rest, *others], store, kept)
            except OSError as error:
                raise LlamaKVError(f"the turn cannot be removed from the cache ({error}); try again") from error
        with self._cleaning_up_if_deleted():
            transcript.remove(turn)
        return turn

    def remove_unsent(self) -> None:
        """Removes from the cache what was prepared for files that will not be sent after all."""
        if self.transcript.saves:
            conversation = self.transcript.conversation
            kept = self._keys_of_opening(conversation.turns, [])
            try:
                remove_unsent_traces(conversation, self.model.store, kept)
            except OSError as error:
                raise LlamaKVError(f"the files cannot be removed from the cache ({error})") from error

    def forgets_so_far(self) -> int:
        """Returns how often `forget` has been run on this chat's cache directory."""
        removals = read_removals(self.model.store.layout)
        return removals.forgets if removals else 0

    def set_system(self, system: str | None) -> None:
        self._window.size_for(system, self.transcript.conversation.turns)
        self.transcript.use_system(system)
        if self.transcript.conversation.turns:
            self.transcript.save()

    def set_model(self, settings: ModelSettings, documents: Sequence[Document] = ()) -> None:
        """The present model stays unless the other loads, and can take the conversation and these documents."""
        conversation = self.transcript.conversation
        model = load_model(settings, self.model.settings)
        before = (self.model, self._window, self._engine, conversation.model)
        try:
            if model.llm.chat_handler is None and any(turn.images for turn in conversation.turns):
                raise LlamaKVError("this conversation has images, and that model has no projector; type /new first")
            self.model, self._window, self._engine = model, self._window_on(model, settings), None
            conversation.model = settings
            self.make_room(documents)
        except BaseException:
            self.model, self._window, self._engine, conversation.model = before
            model.close()
            raise
        before[0].close()
        if conversation.turns:
            self.transcript.save()

    def start_new(self, name: str | None) -> None:
        """Another conversation, with the same model and system prompt."""
        self.catch_up()
        old = self.transcript
        if name is not None and old.folder.file_of(name).exists():
            raise LlamaKVError(f"a conversation named {name!r} exists; choose another name")
        new = Transcript(old.folder, name, saves=old.saves)
        new.conversation.model, new.cache_dir = old.conversation.model, old.cache_dir
        new.use_system(old.conversation.system, old.conversation.system_files)
        self.transcript, self._has_told_of_cut = new, False

    @contextmanager
    def preparing(self, images: Sequence[str] = (), documents: Sequence[Document] = ()) -> Iterator[threading.Thread]:
        """Inside, the engine decodes the history as the next prompt will have it. The thread ends when that does."""
        self.catch_up()  # The history must not be stored again with a text that has been forgotten since.
        submitted: Future[Submission | None] = Future()

        def follow() -> None:
            submission, counted = None, 0
            try:
                submission = self._submit_opening(images, documents)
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

    def _window_on(self, model: Model, settings: ModelSettings) -> ContextWindow:
        may_grow = settings.context_tokens is None
        return ContextWindow(model, lambda: self.transcript.conversation.template, may_grow=may_grow)

    def _close_engine(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def _engine_of(self, context_tokens: int) -> EngineLoop:
        """A context cannot grow, so another takes its place and restores from the cache."""
        model = self.model
        if context_tokens != model.context_tokens:
            self._close_engine()
        if self._engine is None:
            before = model.context_tokens
            model.resize_context(context_tokens)
            try:
                self._engine = EngineLoop(model, parallel=1)
            except LlamaKVError:
                model.resize_context(before)
                raise
        return self._engine

    def _plan(self, turn: Turn, history: Sequence[Turn]) -> _TurnPlan:
        system, template = self.transcript.conversation.system, self._window.template
        size, cut = self._window.fit(system, history, turn, self.sampling.get("max_tokens"))
        arranger = FileOrder(template, system, history, cut)
        turn = replace(turn if turn.is_answered else arranger.ordered(turn), dropped_turns=cut, context_tokens=size)
        return _TurnPlan(turn, template.messages(system, history, turn, cut), arranger.branches(turn))

    def _opening(
        self, history: Sequence[Turn], images: Sequence[str], documents: Sequence[Document]
    ) -> tuple[_TurnPlan, Prompt]:
        """Returns the prompt of the turn after `history`, up to where the user's words will start."""
        system, template, model = self.transcript.conversation.system, self._window.template, self.model
        # Some templates refuse an empty message.
        plan = self._plan(Turn("?", images=list(images), documents=list(documents)), history)
        turn = plan.turn
        messages = template.messages(system, history, turn, turn.dropped_turns, text=turn.text.removesuffix("?"))
        with model.in_use():
            return plan, render_opening(model, messages, template.render, continued=True)

    def _submit_opening(self, images: Sequence[str], documents: Sequence[Document]) -> Submission | None:
        conversation, model = self.transcript.conversation, self.model
        try:
            (turn, _, branches), opening = self._opening(conversation.turns, images, documents)
            # The opening holds the last turn's text, and so must go when that is undone.
            source = PromptSource(
                "conversation", conversation.id, conversation.turns[-1].id if conversation.turns else ""
            )
            request = Request(opening, 0, model.adapters, model.settings.namespace, source=source, branches=branches)
            return self._engine_of(turn.context_tokens).submit([request]) if len(opening.tokens) else None
        except LlamaKVError as error:
            # If it matters, the turn itself meets the same fault and reports it.
            logging.getLogger("llamakv").debug("could not prepare the next turn: %s", error)
            return None

    def _keys_of_opening(self, history: Sequence[Turn], documents: Sequence[Document]) -> dict[str, int]:
        """Returns the segments that hold the next turn's opening, each with the position up to which it does."""
        model = self.model
        self._close_engine()  # What it is still preparing must be stored before it can be removed.
        model.store.flush()
        identity = model.identity()
        if identity is None or model.family is None:
            return {}
        try:
            tokens = self._opening(history, (), documents)[1].tokens
        except LlamaKVError:
            return {}
        pieces = Matcher(disk_view(model.store), PrefixKeys(identity.key, tokens)).match(model.family.grid)
        return {piece.key: piece.end for piece in pieces}

    @contextmanager
    def _cleaning_up_if_deleted(self) -> Iterator[None]:
        """Removes the conversation from the cache if the block finds that it was deleted.

        This chat may have stored more of a conversation after another terminal deleted it.
        """
        try:
            yield
        except DeletedError as error:
            self._close_engine()
            store = self.model.store
            store.flush()
            remove_traces([error.conversation], list(self.transcript.folder.readable().values()), [store.layout.root])
            raise

    def _as_saved(self, turn: Turn) -> Turn:
        """Returns the turn as the conversation has it now, since part of it may have been forgotten."""
        for saved in self.transcript.conversation.turns:
            if saved.id == turn.id:
                return saved
        raise LlamaKVError("another terminal has taken that turn back")

    def _last_turn(self, verb: str) -> Turn:
        """The last that this terminal has seen: one that another terminal added since is not ours to change."""
        if turns := self.transcript.conversation.turns:
            return turns[-1]
        raise LlamaKVError(f"there is no turn to {verb} yet; send a message first")

    def _answer(self, asked: Turn, sampling: dict[str, Any]) -> StreamedReply:
        conversation = self.transcript.conversation
        history = conversation.turns[: conversation.index_of(asked)]
        turn, messages, branches = self._plan(asked, history)
        engine = self._engine_of(turn.context_tokens)
        if not turn.is_answered:
            with self._cleaning_up_if_deleted():
                self.transcript.put(turn)
        as_asked = self.transcript.conversation
        source = PromptSource("conversation", self.transcript.conversation.id, turn.id)
        if turn.dropped_turns > (last_cut(history, turn.context_tokens) if self._has_told_of_cut else 0):
            self._has_told_of_cut = True
            has_documents = any(each.documents for each in history[: turn.dropped_turns])
            self.display.dropped(turn.dropped_turns, len(history), turn.context_tokens, has_documents=has_documents)
        reply = StreamedReply()
        try:
            with (
                self.display.replying(is_prose=not sampling.keys() & {"grammar", "response_format"}),
                self.display.prefill_progress() as report,
            ):
                exchange = prepare(self.model, parse_body({"messages": messages, **sampling}), conversation.template)
                requests = [replace(request, source=source, branches=branches) for request in exchange.requests]
                reply.stream(engine, exchange._replace(requests=requests), self.display.piece, report)
        except KeyboardInterrupt:
            pass  # The reply already says that it was interrupted.
        finally:
            self._record(turn, reply, as_asked)
        self.display.finished(reply, turn.context_tokens)
        return reply

    def _record(self, turn: Turn, reply: StreamedReply, as_asked: Conversation) -> None:
        if reply.stats:
            self.counters.add(Counters.of_call(reply.stats, reply.stats.prompt_tokens - reply.stats.cached_tokens))
        answered = replace(turn, assistant=reply.text, reasoning=reply.reasoning, ending=reply.ending, time=now())
        # A retry that is stopped before its first word leaves the earlier reply, with the files that it was about.
        if answered.is_answered or not turn.is_answered:
            with self._cleaning_up_if_deleted():
                self.transcript.put_reply(answered, as_asked)


@contextmanager
def open_chat(
    transcript: Transcript, cache: CacheSettings, sampling: dict[str, Any], display: Display, encoding: str | None
) -> Iterator[Chat]:
    """Inside, `kill` and a closed terminal unwind the stack, which saves the reply so far and the cache."""
    if not transcript.saves:
        cache = replace(cache, read_only=True)
    with ExitStack() as stack:
        model = stack.enter_context(closing(load_model(transcript.conversation.model, cache)))
        chat = Chat(model, transcript, sampling, display, encoding)
        stack.callback(lambda: chat.model.close())  # `/model` may have replaced the first.
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            # One that is ignored, as under nohup, stays ignored.
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, _exit)
        yield chat


def _names_of(documents: Sequence[Document]) -> str:
    return listed([document.name for document in documents if document.name])


def _exit(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
