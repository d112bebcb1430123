"""`Chat`: what a user can do with a conversation, such as ask, retry, undo, or change the model.

Other terminals may add to the same conversation, delete it, or have `forget` take a text out of it. So an action first
catches up with the saved file, and must not put back in the cache what has been removed from there.
"""

import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from llamakv.cache.manage.delete_conversations import remove_traces, remove_turn_traces, remove_unsent_traces
from llamakv.cache.prefix.stats import Counters
from llamakv.cache.store.layout import read_removals
from llamakv.chat.context_window import previous_cut, shortest_turn
from llamakv.chat.display import Display
from llamakv.chat.files import EditFinder, without_name_tags
from llamakv.chat.inquiry import Inquiry, without_documents
from llamakv.chat.runner import StreamedReply, TurnPlan, TurnRunner
from llamakv.conversations.conversation import Conversation, Document, Turn, current_documents, latest_versions, now
from llamakv.conversations.folder import DeletedError, Transcript
from llamakv.documents.text import AS_TEXT, ReadSettings
from llamakv.engine.loop import Submission
from llamakv.errors import LlamaKVError
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.request import Progress, Started
from llamakv.reuse.misses import MissExplainer
from llamakv.settings import CacheSettings, ModelSettings, PromptSource


class Chat:
    """A conversation on a loaded model. Each change is saved, and each reply goes to the display as it streams.

    `sampling` holds fields of a chat request, with `max_tokens` positive or absent. `encoding` is that of text files,
    and `reading` says how documents are read.
    """

    def __init__(
        self,
        model: Model,
        transcript: Transcript,
        sampling: dict[str, Any],
        display: Display,
        encoding: str | None = None,
        reading: ReadSettings = AS_TEXT,
    ) -> None:
        self.transcript = transcript
        transcript.cache_dir = model.store.layout.root
        self.sampling = sampling
        self.display = display
        self.counters = Counters()
        """The totals of this chat's replies."""
        self.prepared_tokens = 0
        """How many tokens `preparing` has prefilled."""
        self._runner = TurnRunner(model, transcript.conversation.model)
        self.reading = reading
        self._edits = EditFinder(encoding, reading, display.note)
        self.does_idle_work = True
        turns = transcript.conversation.turns
        self.in_parts = bool(turns and turns[-1].parts)
        """Whether documents that the context does not hold are asked in parts."""
        self._miss_of_opening: str | None = None
        """Why `preparing` has lost a long stored prefix. The turn that follows finds it stored, and cannot tell."""
        self._retries = 0
        self._has_told_of_cut = False

    @property
    def model(self) -> Model:
        return self._runner.model

    @property
    def conversation(self) -> Conversation:
        """The conversation as last read or saved. Each read or save replaces this object."""
        return self.transcript.conversation

    # Turns

    def ask(self, text: str, images: Sequence[str] = (), documents: Sequence[Document] = ()) -> StreamedReply:
        """Send a message, with images as data URLs, and return the reply once it has ended or been stopped."""
        turn = self.compose(text, images, documents)
        if documents and not (turn.text or images):
            raise LlamaKVError("the conversation has these files already; give a PROMPT")
        return self.send(turn)

    def compose(self, text: str, images: Sequence[str] = (), documents: Sequence[Document] = ()) -> Turn:
        """Return the next turn for `send`, with the files as they are on disk now."""
        self.catch_up()
        return Turn(text, images=list(images), documents=self.with_edits(documents, self.conversation.turns))

    def send(self, turn: Turn) -> StreamedReply:
        """Save a new turn, and answer it."""
        self._retries = 0
        return self._answer(turn, self.sampling)

    def retry(self) -> StreamedReply:
        """Answer the last turn again, in place of its reply. If there is a seed, each retry takes the next one."""
        turn = self._last_turn("retry")
        turn = replace(turn, documents=self.with_edits(turn.documents, self.conversation.turns_before(turn)))
        self._retries += 1
        seed = {"seed": self.sampling["seed"] + self._retries} if "seed" in self.sampling else {}
        return self._answer(turn, self.sampling | seed)

    def undo(self, waiting: Sequence[Document] | None = None) -> Turn:
        """Take back the last turn and return it. What only that turn had stored is removed from the cache.

        `waiting` holds the files for the next message. If it is given, the caller will send the turn's files again
        before those, and so their KV is kept.
        """
        turn = self._last_turn("undo")
        conversation = self.conversation
        if self.transcript.saves:
            rest = replace(conversation, turns=[each for each in conversation.turns if each.id != turn.id])
            saved = self.transcript.folder.readable() | {self.transcript.name: rest}
            documents = [] if waiting is None else latest_versions([*turn.documents, *waiting])
            before = replace(conversation, turns=conversation.turns_before(turn))
            kept = self._runner.keys_of_opening(*self._opening(before, documents), self.sampling)
            try:
                remove_turn_traces(conversation, turn, list(saved.values()), self.model.store, kept)
            except OSError as error:
                raise LlamaKVError(f"the turn cannot be removed from the cache ({error}); try again") from error
        with self._cleaning_up_if_deleted():
            self.transcript.remove(turn)
        return turn

    @contextmanager
    def preparing(self, images: Sequence[str] = (), documents: Sequence[Document] = ()) -> Iterator[threading.Thread]:
        """Prefill what will come before the user's next words, in the background, until the block ends.

        The thread that is yielded ends when the prefill does. What was prefilled by then stays cached.
        """
        self.catch_up()  # The history must not be stored again with a text that has been forgotten since.
        submitted: Future[Submission | None] = Future()

        def prefill() -> None:
            submission = None
            try:
                if self.does_idle_work:
                    submission = self._runner.prefill_opening(
                        *self._opening(self.conversation, documents, images), self.sampling
                    )
            finally:
                submitted.set_result(submission)
            counted = 0
            for _, event in submission or ():
                if isinstance(event, Started) and submission:
                    explainer = MissExplainer(self.model, self.conversation.template)
                    self._miss_of_opening = explainer.of_request(submission.requests[0], event) or self._miss_of_opening
                elif isinstance(event, Progress) and not event.is_fetching:
                    self.prepared_tokens += event.done - counted
                    counted = event.done

        thread = threading.Thread(target=prefill, name="llamakv-prepare", daemon=True)
        thread.start()
        try:
            yield thread
        finally:
            if submission := submitted.result():
                submission.cancel()

    # Files

    def with_edits(self, documents: Sequence[Document], history: Sequence[Turn]) -> list[Document]:
        """Return what the turn after `history` should attach: `documents`, and the new version of each edited file.

        This also brings the system prompt up to date with its files, and tells the user what has changed.
        """
        self._edits.update_system(self.transcript)
        return self._edits.documents_to_attach(documents, current_documents(history))

    def unseen(self, documents: Sequence[Document]) -> list[Document]:
        """Return the documents that the conversation does not have already."""
        seen = set(current_documents(self.conversation.turns))
        return [document for document in documents if document not in seen]

    def make_room(self, documents: Sequence[Document] = ()) -> None:
        """Get a context for the conversation and these further documents, or raise and change nothing."""
        self._make_room(self._runner, self.conversation, documents)

    def remove_unsent(self) -> None:
        """Remove from the cache what `preparing` stored of files that will not be sent after all."""
        if self.transcript.saves:
            kept = self._runner.keys_of_opening(*self._opening(self.conversation, []), self.sampling)
            try:
                remove_unsent_traces(self.conversation, self.model.store, kept)
            except OSError as error:
                raise LlamaKVError(f"the files cannot be removed from the cache ({error})") from error

    # The conversation as a whole

    def set_system(self, system: str | None) -> None:
        """Replace the system prompt, or raise and change nothing if the new one cannot fit."""
        self._make_room(self._runner, replace(self.conversation, system=system), [])
        self.transcript.use_system(system)
        if self.conversation.turns:
            self.transcript.save()

    def set_model(self, settings: ModelSettings, documents: Sequence[Document] = ()) -> None:
        """Go on with another model.

        The present model stays unless the other one loads, and has room for the conversation and these documents.
        """
        with ExitStack() as unwanted:
            runner = TurnRunner(load_model(settings, self.model.settings), settings)
            unwanted.callback(lambda: runner.model.close())  # Making room may load it again.
            if runner.model.llm.chat_handler is None and self.conversation.has_images:
                raise LlamaKVError("this conversation has images, and that model has no projector; type /new first")
            self._make_room(runner, replace(self.conversation, model=settings), documents)
            unwanted.pop_all()
            unwanted.callback(self.model.close)
            self._runner = runner
            self.conversation.model = settings
        if self.conversation.turns:
            self.transcript.save()

    def start_new(self, name: str | None) -> None:
        """Start another conversation, with the same model and system prompt. Without a name, it gets a new one."""
        self.catch_up()
        old = self.transcript
        if name is not None and old.folder.file_of(name).exists():
            raise LlamaKVError(f"a conversation named {name!r} exists; choose another name")
        new = Transcript(old.folder, name, saves=old.saves)
        new.cache_dir = old.cache_dir
        new.conversation.model = old.conversation.model
        new.use_system(old.conversation.system, old.conversation.system_files)
        self.transcript = new
        self._has_told_of_cut = False

    def catch_up(self) -> None:
        """Take in what other terminals have added, undone or forgotten. Raise `DeletedError` if the file is gone."""
        with self._cleaning_up_if_deleted():
            if added := self.transcript.refresh():
                self.display.note(f"Turns added in another terminal: {added}.")

    def forgets_so_far(self) -> int:
        """Return how often `forget` has been run on this chat's cache directory."""
        removals = read_removals(self.model.store.layout)
        return removals.forgets if removals else 0

    def _last_turn(self, verb: str) -> Turn:
        """Catch up, and return the last turn that this terminal had seen, as it is saved now.

        A turn that another terminal has added since is not ours to change. Part of ours may have been forgotten.
        """
        if not self.conversation.turns:
            raise LlamaKVError(f"there is no turn to {verb} yet; send a message first")
        last = self.conversation.turns[-1]
        self.catch_up()
        for turn in self.conversation.turns:
            if turn.id == last.id:
                return turn
        raise LlamaKVError("another terminal has taken that turn back")

    def _opening(
        self, conversation: Conversation, documents: Sequence[Document], images: Sequence[str] = ()
    ) -> tuple[Conversation, Turn]:
        """Return the history and a stand-in for the next turn, as its prompt will show them."""
        if self.in_parts:
            return without_documents(conversation), shortest_turn([], images)
        return conversation, shortest_turn(documents, images)

    def _make_room(self, runner: TurnRunner, conversation: Conversation, documents: Sequence[Document]) -> None:
        shown, draft = self._opening(conversation, documents)
        runner.make_room(shown, draft.documents)

    def _answer(self, asked: Turn, sampling: dict[str, Any]) -> StreamedReply:
        """Save the message, stream its reply, and save as much of that as came, however the stream ends."""
        inquiry = Inquiry(self._runner, self.conversation, asked) if self.in_parts else None
        if inquiry and len(inquiry.parts) > 1:
            return self._answer_in_parts(replace(asked, parts=len(inquiry.parts)), inquiry, sampling)
        plan = self._runner.plan(self.conversation, replace(asked, parts=None), sampling)
        self._save_question(plan.turn)
        as_asked, reply = self.conversation, StreamedReply(plan.response)
        self._stream(plan, reply, as_asked, sampling)
        if reply.started:
            reply.miss = MissExplainer(self.model, as_asked.template).of_request(plan.request, reply.started)
        reply.miss = reply.miss or self._miss_of_opening
        self._miss_of_opening = None
        self.display.finished(reply, plan.turn.context_tokens)
        return reply

    def _answer_in_parts(self, asked: Turn, inquiry: Inquiry, sampling: dict[str, Any]) -> StreamedReply:
        """Answer as `_answer` does, but from what each part of the documents says."""
        if not asked.user.strip():
            raise LlamaKVError("--in-parts puts a question to each part; give a PROMPT")
        self._save_question(asked)
        as_asked, forgets = self.conversation, self.forgets_so_far()
        removals = read_removals(self.model.store.layout)

        def check() -> None:
            """Stop if a text was forgotten or the conversation deleted, since the next part would store that again."""
            if self.transcript.saves and read_removals(self.model.store.layout) != removals:
                self.catch_up()
                if self.forgets_so_far() > forgets:
                    raise LlamaKVError("`llamakv forget` has run while the parts were asked; ask again")

        def planned(message: str) -> TurnPlan:
            shown = replace(asked, user=message, documents=[])
            plan = self._runner.plan(without_documents(as_asked), shown, sampling)
            return plan._replace(turn=replace(plan.turn, user=asked.user, documents=asked.documents))

        try:
            with self.display.progress("Asking the parts") as show:

                def report(done: int) -> None:
                    check()
                    show(done, len(inquiry.parts), False)

                message = inquiry.prompt_for_answer(report)
        except KeyboardInterrupt:
            plan = planned(asked.user)
            reply = StreamedReply(plan.response)
            self._record(plan.turn, reply, as_asked)
        else:
            check()
            self.display.asked_parts(len(inquiry.parts), inquiry.findings, inquiry.cut_off, inquiry.is_doubtful)
            plan = planned(message)
            reply = StreamedReply(plan.response, part_calls=inquiry.calls, findings=inquiry.findings)
            self._stream(plan, reply, as_asked, sampling)
        self.display.finished(reply, plan.turn.context_tokens)
        return reply

    def _save_question(self, turn: Turn) -> None:
        if not turn.is_answered:
            with self._cleaning_up_if_deleted():
                self.transcript.put(turn)
        if texts := self.reading.cache:
            texts.keep({without_name_tags(each).strip() for each in current_documents(self.conversation.turns)})

    def _stream(self, plan: TurnPlan, reply: StreamedReply, as_asked: Conversation, sampling: dict[str, Any]) -> None:
        """Run a turn's request, show its reply as that fills in, and save it."""
        turn = plan.turn
        request = replace(plan.request, source=PromptSource("conversation", as_asked.id, turn.id))
        self._tell_of_cut(turn, as_asked.turns_before(turn))
        try:
            with self.display.replying(is_prose=not is_constrained(sampling)), self.display.progress() as report:
                reply.read(self._runner.engine(turn.context_tokens).submit([request]), self.display.piece, report)
        except KeyboardInterrupt:
            pass  # The reply already says that it was interrupted.
        finally:
            self._record(turn, reply, as_asked)

    def _tell_of_cut(self, turn: Turn, history: Sequence[Turn]) -> None:
        """Tell the user of each new cut, and once of the cut that a resumed conversation already had."""
        known_cut = previous_cut(history, turn.context_tokens) if self._has_told_of_cut else 0
        if turn.dropped_turns > known_cut:
            self._has_told_of_cut = True
            self.display.dropped(history[: turn.dropped_turns], len(history), turn.context_tokens)

    def _record(self, turn: Turn, reply: StreamedReply, as_asked: Conversation) -> None:
        if reply.stats:
            total = reply.total
            self.counters.add(Counters.of_call(total, total.prompt_tokens - total.cached_tokens))
        answered = replace(turn, assistant=reply.text, reasoning=reply.reasoning, ending=reply.ending, time=now())
        # A retry that is stopped before its first word leaves the earlier reply, with the files that it was about.
        if answered.is_answered or not turn.is_answered:
            with self._cleaning_up_if_deleted():
                self.transcript.put_reply(answered, as_asked)

    @contextmanager
    def _cleaning_up_if_deleted(self) -> Iterator[None]:
        """Remove the conversation from the cache if the block finds that it was deleted. The error is raised again.

        This chat may have stored more of the conversation after another terminal deleted it.
        """
        try:
            yield
        except DeletedError as error:
            self._runner.stop()
            store = self.model.store
            store.flush()
            remove_traces([error.conversation], list(self.transcript.folder.readable().values()), [store.layout.root])
            raise


@contextmanager
def open_chat(
    transcript: Transcript,
    cache: CacheSettings,
    sampling: dict[str, Any],
    display: Display,
    encoding: str | None,
    reading: ReadSettings = AS_TEXT,
) -> Iterator[Chat]:
    """Load the conversation's model, yield a `Chat` on it, and close the model afterwards.

    Inside the block, `kill` and a closed terminal unwind the stack, which saves the reply so far and the cache.
    """
    if not transcript.saves:
        cache = replace(cache, read_only=True)
    chat = Chat(load_model(transcript.conversation.model, cache), transcript, sampling, display, encoding, reading)
    with ExitStack() as stack:
        stack.callback(lambda: chat.model.close())  # By then, `/model` may have replaced the first model.
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            # A signal that is ignored, as under nohup, stays ignored.
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda received, frame: sys.exit(128 + received))
        yield chat


def is_constrained(sampling: dict[str, Any]) -> bool:
    """Return whether replies must follow a JSON schema or a grammar."""
    return "response_format" in sampling or "grammar" in sampling
