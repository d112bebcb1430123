"""A model and a conversation, and what a user can do with the two."""

import logging
import secrets
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from llamakv.chat.conversation import Turn, now
from llamakv.chat.display import Display
from llamakv.chat.folder import Transcript
from llamakv.chat.history import ChatFormat, ContextWindow, last_cut
from llamakv.chat.reply import Reply
from llamakv.errors import LlamaKVError
from llamakv.loading import load_model
from llamakv.prefix.stats import Counters
from llamakv.settings import CacheSettings
from llamakv.wrapper.llama import CachedLlama


class Chat:
    def __init__(self, llm: CachedLlama, transcript: Transcript, sampling: dict[str, Any], display: Display) -> None:
        """`sampling` holds completion arguments, with `max_tokens` positive or absent."""
        self.llm = llm
        self.transcript = transcript
        self.display = display
        self._template = ChatFormat(llm)
        self.window = ContextWindow(self._template, llm.n_ctx(), sampling.get("max_tokens"))
        self.counters = Counters()
        self.prepared_tokens = 0
        self._sampling = sampling
        self._retries = 0
        self._has_told_of_cut = False
        # `Llama` starts every process from one seed, so asking again would give the same sample.
        llm.set_seed(secrets.randbits(31))

    def ask(self, text: str, images: Sequence[str] = ()) -> Reply:
        if added := self.transcript.refresh():
            self.display.note(f"Turns added in another terminal: {added}.")
        self._retries = 0
        return self._answer(Turn(text, images=list(images)), self._sampling)

    def retry(self) -> Reply:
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
        """Inside, a thread decodes the history as the next prompt will have it. Leaving stops the thread."""
        stop, rendered = threading.Event(), threading.Event()

        def should_stop() -> bool:
            rendered.set()
            return stop.is_set()

        def prepare() -> None:
            try:
                self._prepare(Turn("", images=list(images)), should_stop)
            finally:
                rendered.set()

        has_images = images or any(turn.images for turn in self.transcript.conversation.turns)
        thread = threading.Thread(target=prepare, name="llamakv-prepare", daemon=True)
        try:
            thread.start()
            if has_images:
                # While llama-cpp-python reads an image, it points the whole process's output at the null device.
                rendered.wait()
            yield thread
        finally:
            stop.set()
            thread.join()

    def _prepare(self, turn: Turn, should_stop: Callable[[], bool]) -> None:
        conversation, before = self.transcript.conversation, self.prepared_tokens

        def count(done: int, total: int) -> None:
            self.prepared_tokens = before + done

        try:
            # Some templates refuse an empty message, so the coming one is measured with a character in it.
            cut = self.window.fit(conversation.system, conversation.turns, replace(turn, user="?")).dropped_turns
            messages = self._template.messages(conversation.system, conversation.turns[cut:], turn)
            with self.llm.kv.progress(count):
                self.llm.kv.warm(messages, continued=True, should_stop=should_stop)
        except (LlamaKVError, RuntimeError) as error:
            # If it matters, the turn itself meets the same fault and reports it.
            logging.getLogger("llamakv").debug("could not prepare the next turn: %s", error)

    def _last_turn(self, verb: str) -> Turn:
        """The last that this terminal has seen: one that another terminal added since is not ours to change."""
        if turns := self.transcript.conversation.turns:
            return turns[-1]
        raise LlamaKVError(f"there is no turn to {verb} yet; send a message first")

    def _answer(self, turn: Turn, sampling: dict[str, Any]) -> Reply:
        conversation, context_tokens = self.transcript.conversation, self.window.context_tokens
        history = conversation.turns[: conversation.index_of(turn)]
        fitted = self.window.fit(conversation.system, history, turn)
        if not turn.is_answered:
            self.transcript.put(turn)
        if fitted.dropped_turns > (last_cut(history, context_tokens) if self._has_told_of_cut else 0):
            self._has_told_of_cut = True
            self.display.dropped(fitted.dropped_turns, len(history), context_tokens)
        reply = Reply()
        try:
            with self.display.prefill_progress() as report, self.llm.kv.progress(report):
                reply.stream(self.llm, fitted.messages, sampling, self.display.piece)
        except KeyboardInterrupt:
            pass  # The reply already says that it was interrupted.
        finally:
            self._record(replace(turn, dropped_turns=fitted.dropped_turns, context_tokens=context_tokens), reply)
        self.display.finished(reply, context_tokens)
        return reply

    def _record(self, turn: Turn, reply: Reply) -> None:
        if reply.stats:
            self.counters.add(
                Counters.from_mapping(
                    vars(reply.stats)
                    | {"calls": 1, "prefill_tokens": reply.stats.prompt_tokens - reply.stats.cached_tokens}
                )
            )
        answered = replace(turn, assistant=reply.text, ending=reply.ending, time=now())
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
