"""The cache's state inside one `Llama`, and the life of each call."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from llama_cpp import Llama

from llamakv.errors import LlamaKVError
from llamakv.files import StrPath, default_cache_dir
from llamakv.llama.adapters import Adapter, AdapterLibrary, apply_adapters
from llamakv.llama.family import family_of
from llamakv.llama.handle import LlamaHandle, on_close
from llamakv.llama.identity import ModelIdentity
from llamakv.llama.media import Projector, has_stock_media_handler
from llamakv.llama.memory import main_memory
from llamakv.llama.prompts import Prompt
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.prefix.stats import Counters
from llamakv.prefix.tokens import as_tokens
from llamakv.settings import CacheSettings
from llamakv.store.store import Store
from llamakv.wrapper.call import Call, Suspension
from llamakv.wrapper.gate import Gate
from llamakv.wrapper.live import LiveContext
from llamakv.wrapper.prefill import Prefiller, Progress

_EXIT_WAIT_SECONDS = 1.0
_TAKEN_OVER = "another call took over this Llama and the stream cannot go on; read streams in turn"
_Result = TypeVar("_Result")
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def open_store(settings: CacheSettings) -> Store:
    return Store(
        settings.cache_dir or default_cache_dir(),
        ram_bytes=settings.ram_bytes,
        disk_bytes=settings.disk_bytes,
        read_only=settings.read_only,
        rules=kinds.RULES,
    )


class Session:
    def __init__(self, llm: Llama, settings: CacheSettings) -> None:
        self.handle = LlamaHandle(llm)
        self.gate = Gate()
        self.family = family_of(llm)
        self.live = LiveContext(self.handle, main_memory(llm.ctx, self.family)) if self.family else None
        self.settings = settings
        self.store = open_store(settings)
        self.model = ModelIdentity(llm, self.store, settings.namespace)
        self.adapters = self.model.initial_adapters
        self.adapter_library = AdapterLibrary(llm.model)
        self.counters_by_model: dict[str, Counters] = {}
        self.private_blocks: list[object] = []
        self.progress: Progress | None = None
        self.last: Call | None = None
        self.is_closed = False
        self._active: Call | None = None
        self._stepping: Call | None = None
        self._projector: Projector | None = None
        self.this_thread = threading.local()
        on_close(llm, self.close)
        _sessions.add(self)

    @property
    def is_private(self) -> bool:
        return bool(self.private_blocks)

    @property
    def stepping(self) -> Call | None:
        """The call that this thread is in the middle of."""
        return self._stepping if self.gate.is_inside else None

    def check_open(self) -> None:
        if self.is_closed:
            raise LlamaKVError("this Llama is closed; load the model again")

    def identity(self, wait: bool = True) -> Identity | None:
        return self.model.under(self.adapters) if wait or self.model.is_worth_waiting_for else None

    def prefiller(self) -> Prefiller | None:
        """None for a model that has no prefixes to reuse."""
        return Prefiller(self.handle, self.live, self.store, self.identity, self.progress) if self.live else None

    def projector(self) -> Projector | None:
        """None unless the chat handler is a multimodal one that the cache can follow."""
        llm = self.handle.llm
        if not self.live or not has_stock_media_handler(llm):
            return None
        if self._projector is None or not self._projector.serves(llm, self.store):
            self._projector = Projector(llm, self.store, lambda: not (self._active and self._active.private))
        return self._projector

    def locked(self, action: Callable[[], _Result], call: Call | None = None, *, queue: bool = True) -> _Result:
        """Run `action` with the `Llama` to itself."""
        is_nested = self.gate.is_inside

        def enter() -> _Result:
            self.check_open()
            if not is_nested:  # An interrupt can leave these behind.
                self._stepping = None
                if self.live:
                    self.live.is_decoding = False
            return action()

        return self.gate.run(enter, call, queue=queue)

    def between_calls(self, action: Callable[[], _Result]) -> _Result:
        """Run something that changes the context, after saving what the last call left in it."""

        def take_over() -> _Result:
            if self._stepping is None:
                self._take_over(None)
            return action()

        return self.locked(take_over)

    def run(self, call: Call, action: Callable[[], _Result]) -> _Result:
        return self.locked(lambda: self._step(call, action, is_last=lambda result: True), call)

    def stream(self, call: Call, items: Generator[_Result, Any, None]) -> Generator[_Result, Any, None]:
        def advance() -> list[_Result]:
            try:
                return [items.send(sent)]
            except StopIteration:
                return []

        sent = None
        try:
            while batch := self.locked(lambda: self._step(call, advance, is_last=lambda batch: not batch), call):
                sent = yield batch[0]
        finally:
            # The collector can close a stream on any thread. Then the next call, flush or exit saves it.
            if call.is_open and self.gate.was_read_here(call):
                self.gate.run_if_idle(lambda: self._finish(call))
            call.is_open = False

    def begin(self, call: Call, tokens: Sequence[int], *, reset: bool) -> bool:
        """Make the context hold the prompt, with its logits. False leaves all that to the `Llama`."""
        live, prefiller = self.live, self.prefiller()
        if live is None or prefiller is None or not (len(tokens) or (live.tokens.size and not reset)):
            call.stats.prompt_tokens = len(tokens)
            return False
        call.continues = not reset
        call.private |= call.continues and live.holds_private_tokens
        prompt = call.prompt_for(
            np.concatenate([live.tokens, as_tokens(tokens)]) if call.continues else as_tokens(tokens)
        )
        has_logits = self.handle.has_fresh_logits and np.array_equal(live.tokens, prompt.tokens)
        has_logits &= not call.needs_prompt_logits or live.scored == len(prompt.tokens)
        plan = prefiller.prepare(call, prompt, len(prompt.tokens) - (not has_logits))
        if call.needs_reply_logits and plan.length > live.scored:
            # `Llama` takes the log-softmax of every row, and rows that were never written can hold anything.
            self.handle.llm.scores[live.scored : plan.length - has_logits] = 0
        return True

    def evaluate(self, tokens: Sequence[int], evaluate: Callable[[Sequence[int]], None]) -> None:
        """Every `eval` comes through here: the cache's own, those of generation, and the user's."""
        live, call = self.live, self.stepping
        if live is None:
            if call and not call.has_begun:
                call.has_begun = True
                call.stats.cached_tokens = call.stats.live_tokens = max(0, call.stats.prompt_tokens - len(tokens))
            self.between_calls(lambda: evaluate(tokens))
        elif self.gate.is_inside and live.is_decoding:
            evaluate(tokens)
        elif call and call.has_begun and (prefiller := self.prefiller()):
            if len(tokens):
                prefiller.extend(call, tokens, evaluate)
        else:
            self.between_calls(lambda: self._evaluate_for_user(live, tokens, evaluate))

    def ensure_logits(self) -> None:
        """A restored prefix has no logits, and llama.cpp aborts when asked to sample without any."""
        live, prefiller = self.live, self.prefiller()
        if live and prefiller and not self.handle.has_fresh_logits:
            live.sync()
            if live.origin == "ours" and len(tokens := live.tokens):
                call = Call(private=True, has_begun=True)
                self.between_calls(lambda: prefiller.prepare(call, Prompt(tokens), len(tokens) - 1))

    def set_adapters(self, scales: Mapping[StrPath, float]) -> None:
        self.locked(lambda: self.use_adapters(self.adapter_library.load(scales, self.store)))

    def use_adapters(self, adapters: list[Adapter]) -> None:
        def swap() -> None:
            if adapters == self.adapters:
                return
            self.forget_context()
            try:
                apply_adapters(self.handle.llm.ctx, adapters)
                self.adapters = adapters
            except BaseException:
                apply_adapters(self.handle.llm.ctx, self.adapters)
                raise

        self.between_calls(swap)

    def reconfigure(self, settings: CacheSettings) -> None:
        def switch() -> None:
            self.store.flush()
            if settings.namespace != self.settings.namespace:
                self.forget_context()
            self.store, self.settings = open_store(settings), settings
            self.model.settings["namespace"] = settings.namespace

        if settings != self.settings:
            self.between_calls(switch)

    def forget_context(self) -> None:
        if self.live:
            self.live.clear()
        else:
            self.handle.llm.reset()

    def flush(self) -> None:
        self.gate.run(self._save_so_far, queue=False)
        self.store.flush()

    def close(self) -> None:
        def release() -> None:
            try:
                self._save_so_far()
            finally:
                self.is_closed = True
                self._active = self._projector = None
                self.adapter_library.close()

        self.gate.run(release, queue=False)
        self.store.flush()
        self.store.remove_from_ram(list(self.store.ram.entries))

    def _step(self, call: Call, action: Callable[[], _Result], is_last: Callable[[_Result], bool]) -> _Result:
        outer = self._stepping
        try:
            call.started_at = call.started_at or time.perf_counter()
            call.private |= self.is_private
            self._stepping = self.last = self.this_thread.call = call
            if self._active is not call:
                self._take_over(call)
            result = action()
        except BaseException:
            self._finish(call)
            raise
        finally:
            self._stepping = outer
        if is_last(result):
            self._finish(call)
        return result

    def _take_over(self, call: Call | None) -> None:
        previous, live = self._active, self.live
        if live:
            live.sync()
        if previous is not None:
            if previous.is_open and self.handle.is_alive:
                previous.suspension = Suspension(
                    live.tokens if live else self.handle.listed_tokens(),
                    self.handle.sampling_state(),
                    self.adapters,
                    # A draft is checked against the logits of its whole batch, and those are gone.
                    can_be_rebuilt=live is not None and live.can_be_saved and self.handle.llm.draft_model is None,
                    may_save=previous.may_save,
                )
            self._conclude(previous, wait=True)
        self._active = call
        if call is None:
            return
        if call.has_begun and call.suspension:
            self._resume(call, call.suspension)
        elif live and not call.has_begun and call.handler_tokens is not None and call.handler_tokens is not live.tokens:
            raise LlamaKVError(_TAKEN_OVER)

    def _resume(self, call: Call, suspension: Suspension) -> None:
        prefiller, call.suspension = self.prefiller(), None
        if self.live and self.live.tokens is suspension.tokens:
            call.may_save = suspension.may_save
        elif prefiller and suspension.can_be_rebuilt and suspension.adapters == self.adapters:
            limit = call.stats.prompt_tokens - 1 if call.needs_reply_logits else len(suspension.tokens)
            call.continues = False
            prefiller.prepare(call, call.prompt_for(suspension.tokens), limit)
        else:
            raise LlamaKVError(_TAKEN_OVER)
        self.handle.set_sampling_state(suspension.sampling)

    def _finish(self, call: Call) -> None:
        call.is_open = False
        if self._active is call:
            self._conclude(call, wait=call.is_warming)
        call.stats.total_seconds = call.elapsed()

    def _conclude(self, call: Call, *, wait: bool) -> None:
        """Save what the active call left in the context, and count it."""
        if call.may_save and self.live and (prefiller := self.prefiller()):
            self.live.sync()
            prefiller.save_rest(call, wait=wait)
        if not call.is_open and not call.is_counted and (wait or self.model.is_worth_waiting_for):
            call.is_counted = True
            if call.stats.prompt_tokens and not call.private and (identity := self.identity()):
                self.count(identity, call.counters())
        self.store.start_writing()

    def count(self, identity: Identity, counters: Counters) -> None:
        self.counters_by_model.setdefault(identity.key, Counters()).add(counters)
        self.store.count(identity.key, vars(counters))

    def _save_so_far(self) -> None:
        if self.live and self._active and not self.is_closed and self._stepping is None:
            self._take_over(None)

    def _evaluate_for_user(
        self, live: LiveContext, tokens: Sequence[int], evaluate: Callable[[Sequence[int]], None]
    ) -> None:
        live.holds_private_tokens |= self.is_private
        live.decode(tokens, evaluate)


@atexit.register
def _flush_at_exit() -> None:
    for session in list(_sessions):
        session.gate.run_if_idle(session.flush, wait_seconds=_EXIT_WAIT_SECONDS)
