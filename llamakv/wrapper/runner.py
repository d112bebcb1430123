"""The life of each call on a wrapped `Llama`: taking its turn, being suspended and resumed, and ending."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from llamakv.cache.namespaces import memos_of
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.stats import Counters
from llamakv.cache.prefix.tokens import NO_TOKENS, as_tokens
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.forking import restart_after_fork
from llamakv.llamacpp.adapters import Adapter, apply_adapters, as_watched
from llamakv.llamacpp.exact import evaluate_exactly
from llamakv.llamacpp.handle import on_close
from llamakv.llamacpp.log import checked_step
from llamakv.llamacpp.memory import main_memory
from llamakv.llamacpp.prompts import Prompt
from llamakv.model import Model
from llamakv.settings import CacheSettings, TemplateSettings
from llamakv.wrapper.call import LastCalls, LlamaCall, Suspension
from llamakv.wrapper.live_context import ContextScope, Evaluate, LiveContext
from llamakv.wrapper.prefill import Prefiller

# Other threads wait for a stream while it is being read, and take over once it has been idle for this long.
_STREAM_PATIENCE_SECONDS = 1.0
_EXIT_WAIT_SECONDS = 1.0
_TAKEN_OVER = "another call took over this Llama and the stream cannot go on; read streams in turn"
_NOT_EXACT = "this context was loaded or edited, so what follows it is not exact; give the whole prompt again"
_Result = TypeVar("_Result")
_runners: "weakref.WeakSet[CallRunner]" = weakref.WeakSet()


class CallRunner:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.lock = CallLock()
        self.scope = ContextScope(model)
        self.live = LiveContext(model.handle, main_memory(model.llm.ctx, model.family)) if model.family else None
        """None, like `prefiller`, for a model that has no prefixes to reuse."""
        self.prefiller = Prefiller(model, self.live, self.scope) if self.live else None
        self.last_calls = LastCalls()
        self.before_eval: Callable[[], None] | None = None
        """Whoever has the turn can set this, and end the call by raising from it."""
        self.is_turn_private = False
        """Likewise, for what `private()` does, without touching the engine's other requests."""
        self.engine_templates: weakref.WeakKeyDictionary[object, TemplateSettings] = weakref.WeakKeyDictionary()
        """The template settings of each open `Engine` on this `Llama`, oldest first. `warm` follows the latest."""
        self.this_thread = threading.local()
        self._removals_seen = 0
        self._active: LlamaCall | None = None
        self._stepping: LlamaCall | None = None
        if model.is_exact:
            self.forget_context()
        on_close(model.llm, self.close)
        _runners.add(self)
        restart_after_fork(self)

    @property
    def is_private(self) -> bool:
        """Only for whoever has the turn."""
        return self.model.is_private or self.is_turn_private

    @property
    def stepping(self) -> LlamaCall | None:
        """The call that this thread is in the middle of."""
        return self._stepping if self.lock.is_inside else None

    def new_writer(self) -> WriteOrigin:
        return WriteOrigin.beginning_now(self.model.store, self.model.settings.source)

    def locked(self, action: Callable[[], _Result], call: LlamaCall | None = None, *, queue: bool = True) -> _Result:
        """Run `action` with the `Llama` to itself."""
        is_nested = self.lock.is_inside

        def enter() -> _Result:
            self.model.check_open()
            if not is_nested:  # An interrupt can leave these behind.
                self._stepping = None
                if self.live:
                    self.live.is_decoding = False
            with self.own_memos():
                return action()

        return self.lock.run(enter, call, queue=queue)

    def own_memos(self) -> AbstractContextManager[None]:
        """Return a context that uses the memos of the running call's namespace."""
        return memos_of(self.scope.namespace)

    def between_calls(self, action: Callable[[], _Result]) -> _Result:
        """Run something that changes the context, after saving what the last call left in it."""

        def take_over() -> _Result:
            if self._stepping is None:
                self._take_over(None)
            return action()

        return self.locked(take_over)

    def run(self, call: LlamaCall, action: Callable[[], _Result]) -> _Result:
        return self.locked(lambda: self._step(call, action, is_last=lambda result: True), call)

    def stream(self, call: LlamaCall, items: Generator[_Result, Any, None]) -> Generator[_Result, Any, None]:
        call.origin = self.last_calls.origin()
        return self._stream(call, items)

    def _stream(self, call: LlamaCall, items: Generator[_Result, Any, None]) -> Generator[_Result, Any, None]:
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
            if call.is_open and self.lock.was_read_here(call):
                self.lock.run_if_idle(lambda: self._finish(call))
            call.is_open = False

    def begin(self, call: LlamaCall, tokens: Sequence[int], *, reset: bool) -> bool:
        """Make the context hold the prompt, with its logits. False leaves all that to the `Llama`."""
        live, prefiller = self.live, self.prefiller
        if live is None or prefiller is None or not (len(tokens) or (live.tokens.size and not reset)):
            call.stats.prompt_tokens = len(tokens)
            return False
        live.sync()  # A subclass's `generate` has run since the call began.
        self.honour_removals(continues=not reset)
        call.continues = not reset
        call.private |= call.continues and live.holds_private_tokens
        prompt = call.prompt_for(
            np.concatenate([live.tokens, as_tokens(tokens)]) if call.continues else as_tokens(tokens)
        )
        has_logits = self.model.handle.has_fresh_logits and np.array_equal(live.tokens, prompt.tokens)
        has_logits &= not call.needs_prompt_logits or live.scored == len(prompt.tokens)
        is_foreign = live.keeps_foreign_state(prompt.tokens, len(prompt.tokens) - (not has_logits), continues=not reset)
        if call.is_repeatable and reset and not is_foreign:
            prefiller.prepare_repeatably(call, prompt)
        else:
            has_logits &= self.model.handle.has_fresh_logits  # They go with a foreign state that is dropped.
            prefiller.prepare(call, prompt, len(prompt.tokens) - (not has_logits))
        return True

    def honour_removals(self, *, continues: bool = False) -> None:
        """Stops using the context's tokens if anything has been removed from the cache since they went in."""
        store, live = self.model.store, self.live
        store.notice_removals()
        if live and self._removals_seen != store.removals_seen:
            self._removals_seen = store.removals_seen
            if continues:  # The caller needs them, but they must not be stored again.
                live.holds_private_tokens |= len(live.tokens) > 0
            elif live.origin == "ours":
                live.clear()

    def evaluate(self, tokens: Sequence[int], stock: Evaluate) -> None:
        """Every `eval` comes through here: the cache's own, those of generation, and the user's."""
        if self.before_eval and self.lock.is_inside:
            self.before_eval()
        live, call = self.live, self.stepping
        decode = partial(self._decode, stock)
        if live is None:
            if call and not call.has_begun:
                call.has_begun = True
                call.stats.cached_tokens = call.stats.live_tokens = max(0, call.stats.prompt_tokens - len(tokens))
            self.between_calls(lambda: decode(tokens))
            return
        decode = partial(live.evaluate, decode)
        if self.lock.is_inside and live.is_decoding:  # The cache itself has called `eval`, to prefill.
            decode(tokens)
        elif call and call.has_begun and self.prefiller:  # The stock `generate` adds the tokens that it has sampled.
            if len(tokens):
                self.prefiller.extend(call, tokens, decode)
        else:
            self.between_calls(lambda: self._evaluate_for_user(live, tokens, decode))

    def without_draft(self, action: Callable[[], _Result]) -> _Result:
        """Run something that reads the whole context."""

        def run() -> _Result:
            if self.live:
                self.live.drop_unchecked()
            return action()

        return self.locked(run)

    def ensure_logits(self) -> None:
        """A restored prefix has no logits, and llama.cpp aborts when asked to sample without any."""
        live, prefiller = self.live, self.prefiller
        if live and prefiller and not self.model.handle.has_fresh_logits:
            live.sync()
            if live.origin == "ours" and len(tokens := live.tokens):
                call = LlamaCall(private=True, has_begun=True)
                call.writer = self.new_writer()
                self.between_calls(lambda: prefiller.prepare(call, Prompt(tokens), len(tokens) - 1))

    def set_adapters(self, scales: Mapping[StrPath, float]) -> None:
        def choose() -> None:
            self.use_adapters(self.model.adapter_library.load(scales, self.model.store))
            self.model.set_adapters(scales)

        self.locked(choose)

    def use_adapters(self, adapters: list[Adapter]) -> None:
        def swap() -> None:
            watch = self.model.identities.watch
            # The program may have set others through the C API since.
            if adapters == self.scope.adapters and watch.adapters in (None, as_watched(adapters)):
                return
            self.forget_context()
            with watch.own_calls():
                try:
                    apply_adapters(self.model.llm.ctx, adapters)
                    self.scope.adapters = adapters
                except BaseException:
                    apply_adapters(self.model.llm.ctx, self.scope.adapters)
                    raise

        self.between_calls(swap)

    def probe_once(self) -> None:
        """Looks for what was set on the context before it was watched. The `Llama`'s own calls do this too."""
        if self.model.identities.watch.has_known_past is None:
            self.between_calls(lambda: self.model.identities.probe_once(self.model.llm))

    def use_namespace(self, namespace: str | None) -> None:
        """Only for whoever has the turn. None is that of the settings."""

        def swap() -> None:
            self.forget_context()
            self.scope.request_namespace = namespace

        if namespace != self.scope.request_namespace:
            self.between_calls(swap)

    def reconfigure(self, settings: CacheSettings) -> None:
        def switch() -> None:
            if (settings.namespace, settings.exact) != (self.model.settings.namespace, self.model.settings.exact):
                self.forget_context()
            self.model.reconfigure(settings)

        if settings != self.model.settings:
            self.between_calls(switch)

    def forget_context(self) -> None:
        if self.live:
            self.live.clear()
        else:
            self.model.llm.reset()

    def flush(self) -> None:
        self.lock.run(self._save_so_far, queue=False)
        self.model.store.flush()

    def close(self) -> None:
        def release() -> None:
            try:
                self._save_so_far()
            finally:
                self._active = None
                self.model.release()

        self.model.stop_users()
        self.lock.run(release, queue=False)

    def restart_in_child(self) -> None:
        if self.lock.is_held_elsewhere():
            self._active = self._stepping = self.before_eval = None
            self.is_turn_private = False
            if self.live:
                self.live.abandon()
            else:
                self.model.handle.list_tokens(NO_TOKENS)
        if not self.lock.is_inside:
            self.lock = CallLock()

    def _step(self, call: LlamaCall, action: Callable[[], _Result], is_last: Callable[[_Result], bool]) -> _Result:
        outer = self._stepping
        try:
            if not call.started_at:
                call.writer, call.started_at = self.new_writer(), time.perf_counter()
            call.private |= self.is_private
            self._stepping = self.this_thread.call = call
            self.last_calls.record_start(call.stats)
            if self._active is not call:
                self._take_over(call)
                self.model.identities.probe_once(self.model.llm)
            result = action()
        except BaseException:
            self._finish(call)
            raise
        finally:
            self._stepping = outer
            self.last_calls.record_end(call.stats, call.origin)
        if is_last(result):
            self._finish(call)
        return result

    def _take_over(self, call: LlamaCall | None) -> None:
        previous, live = self._active, self.live
        if live:
            before = live.tokens
            live.sync()
            if previous is not None:
                previous.is_edited |= live.tokens is not before
        if previous is not None:
            if previous.is_open and self.model.handle.is_alive:
                previous.suspension = Suspension(
                    live.tokens if live else self.model.handle.listed_tokens(),
                    self.model.handle.sampling_state(),
                    self.scope.adapters,
                    # A draft is checked against the logits of its whole batch, and those are gone.
                    can_be_rebuilt=live is not None and live.can_be_saved and self.model.llm.draft_model is None,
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

    def _resume(self, call: LlamaCall, suspension: Suspension) -> None:
        prefiller = self.prefiller
        if self.live and self.live.tokens is suspension.tokens:
            call.may_save = suspension.may_save
        elif prefiller and suspension.can_be_rebuilt and suspension.adapters == self.scope.adapters:
            call.continues = False
            prefiller.prepare(call, call.prompt_for(suspension.tokens), len(suspension.tokens))
        else:
            raise LlamaKVError(_TAKEN_OVER)
        self.model.handle.set_sampling_state(suspension.sampling)
        call.suspension = None

    def _finish(self, call: LlamaCall) -> None:
        call.is_open = False
        if self._active is call:
            self._conclude(call, wait=call.is_warming)
        call.stats.total_seconds = call.elapsed()

    def _conclude(self, call: LlamaCall, *, wait: bool) -> None:
        """Save what the active call left in the context, and count it."""
        if self.live and (call.may_save or not call.is_counted or self.live.unchecked):
            self.live.sync()
        if self.prefiller:
            self.prefiller.save_rest(call, wait=wait)
        if not call.is_open and not call.is_counted and (wait or self.model.identities.is_worth_waiting_for):
            call.is_counted = True
            # After a stream has failed to resume, the context holds another call's text.
            if call.drafter and self.live and self.live.can_be_saved and not (call.private or call.suspension):
                call.drafter.remember(self.live.tokens, call.writer.segment_keys)
            if call.stats.prompt_tokens and not call.private and (identity := self.scope.identity()):
                counters = Counters.of_call(call.stats, call.decoded_tokens, is_warming=call.is_warming)
                self.model.cache.count(identity.key, counters)
        self.model.store.start_writing()

    def _save_so_far(self) -> None:
        if self.live and self._active and not self.model.is_closed and self._stepping is None:
            self._take_over(None)

    def _decode(self, stock: Evaluate, tokens: Sequence[int]) -> None:
        """Run the model on `tokens`: with padded batches in exact mode, and otherwise with the stock `eval`."""
        if self.live and self.model.is_exact:
            # Padding decodes earlier tokens again, which would change a context that someone else has made.
            if self.live.origin == "ours":
                evaluate_exactly(self.model.handle, self.live.batch(self.model.exact_padding), tokens)
                return
            self.model.store.faults.warn("exact", _NOT_EXACT)
        with checked_step(self.model.llm.ctx):
            stock(tokens)

    def _evaluate_for_user(self, live: LiveContext, tokens: Sequence[int], decode: Evaluate) -> None:
        if self.is_private:
            live.holds_private_tokens = True
        live.decode(tokens, decode)
        live.check_cells()


class CallLock:
    """The lock is never held between two steps of a stream, so an abandoned stream cannot block anyone."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        self._stream: LlamaCall | None = None
        self._stream_thread = 0
        self._stream_read_at = 0.0

    @property
    def is_inside(self) -> bool:
        # Asking the lock itself stays right whatever line an interrupt lands on.
        return bool(self._lock._is_owned())

    def run(self, action: Callable[[], _Result], call: LlamaCall | None = None, *, queue: bool = True) -> _Result:
        """Run `action` alone. With `queue`, first wait for any other thread's stream."""
        queue = queue and not self.is_inside
        while True:
            with self._lock:
                if not queue or self._is_free_for(call):
                    try:
                        return action()
                    finally:
                        if call is not None:
                            self._stream, self._stream_thread = call, threading.get_ident()
                            self._stream_read_at = time.monotonic()
            time.sleep(0.005)

    def run_if_idle(self, action: Callable[[], None], *, wait_seconds: float = 0.0) -> None:
        """For finalizers, which can run on any thread, also in the middle of a call."""
        if not self.is_inside and self._lock.acquire(timeout=wait_seconds):
            try:
                action()
            finally:
                self._lock.release()

    def is_held_elsewhere(self) -> bool:
        if is_free := self._lock.acquire(blocking=False):
            self._lock.release()
        return not is_free

    def was_read_here(self, call: LlamaCall) -> bool:
        return self._stream is call and self._stream_thread == threading.get_ident()

    def _is_free_for(self, call: LlamaCall | None) -> bool:
        stream = self._stream
        return (
            stream is None
            or stream is call
            or not stream.is_open
            or self.was_read_here(stream)
            or time.monotonic() - self._stream_read_at > _STREAM_PATIENCE_SECONDS
        )


@atexit.register
def _flush_at_exit() -> None:
    for runner in list(_runners):
        runner.model.stop_engines()
        runner.lock.run_if_idle(runner.flush, wait_seconds=_EXIT_WAIT_SECONDS)
