"""Runs the calls on a wrapped `Llama` one at a time: each waits its turn, may be suspended and resumed, and ends."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from llamakv.cache.namespaces import memos_of
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.stats import Counters
from llamakv.cache.prefix.tokens import NO_TOKENS, as_tokens
from llamakv.engine.scheduler import Scheduler
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.llamacpp.adapters import Adapter, apply_adapters, as_watched
from llamakv.llamacpp.exact import evaluate_exactly
from llamakv.llamacpp.handle import on_close
from llamakv.llamacpp.log import checked_step
from llamakv.llamacpp.memory import main_memory
from llamakv.llamacpp.prompts import Prompt
from llamakv.model import Model
from llamakv.process import restart_after_fork
from llamakv.settings import CacheSettings, TemplateSettings
from llamakv.wrapper.call import LastCalls, LlamaCall, Suspension
from llamakv.wrapper.live_context import ContextScope, Evaluate, LiveContext
from llamakv.wrapper.prefill import Prefiller

# Other threads wait for a stream while it is being read, and take over once it has been idle for this long.
_STREAM_PATIENCE_SECONDS = 1.0
_EXIT_WAIT_SECONDS = 1.0
# A stream that has got the context back keeps it this many times as long as that took, within a limit.
_RUN_AHEAD_FACTOR = 15
_MOST_RUN_AHEAD_SECONDS = 0.5
_TAKEN_OVER = "another call took over this Llama and the stream cannot go on; read streams in turn"
_NOT_EXACT = "this context was loaded or edited, so what follows it is not exact; give the whole prompt again"
_Result = TypeVar("_Result")
_runners: "weakref.WeakSet[CallRunner]" = weakref.WeakSet()


class CallRunner:
    """The owner of a wrapped `Llama`'s one context, which it lends to one call at a time.

    A call runs in *steps*, each under `lock`. A whole completion is one step, and a stream takes one for each item. The
    thread that holds the lock *has the turn*. Between a stream's steps nobody has it, so other calls can come in. A
    `LlamaCall` passes through these states:

    - New: it has taken no step.
    - Active (`_active`): the context holds its tokens. While it is inside a step, it is also `stepping`, and the
      `Llama`'s methods that are called on its thread count as part of it.
    - Suspended (`call.suspension`): it is an open stream, and something else has taken the context over. Its next step
      makes it active again, and restores its tokens and its sampler. If they cannot be restored, that step raises.
      Streams that are read in turns keep a copy of their context meanwhile, and run ahead so that they switch seldom.
    - Finished (`is_open` is False): it has ended, raised or been dropped. It stays the active call until the next
      takeover, which stores whatever could not be stored at its end.

    Invariants:

    - At most one call is active. Whatever uses the context for anything else first goes through `_take_over`, which
      stores the active call's KV, and suspends the call if it is open. `between_calls` does that.
    - The context, `live`, `scope` and the fields of the calls change only under the lock. The exception is that any
      thread can mark a dropped stream as finished.
    - The lock is never held between two steps, so an abandoned stream blocks nobody for good.
    - Ctrl-C can land on any line. So work is passed to `locked` as a function, the outermost `locked` resets the flags
      that an interrupt may have left set, and each takeover begins with `live.sync()`.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.lock = CallLock()
        self.scope = ContextScope(model)
        self.live = LiveContext(model.handle, main_memory(model.llm.ctx, model.family)) if model.family else None
        """What the context holds. This and `prefiller` are None for a model that has no prefixes to reuse."""
        self.prefiller = Prefiller(model, self.live, self.scope) if self.live else None
        self.last_calls = LastCalls()
        self.has_native_chat = False
        """Whether chats use llamakv's templates and parser, in place of llama-cpp-python's handlers."""
        self._label_scheduler: Scheduler | None = None
        self.before_eval: Callable[[], None] | None = None
        """A check that runs before each `eval`. Whoever has the turn can set one, and end the call by raising."""
        self.is_turn_private = False
        """Whether the calls of this turn store nothing. Unlike `private()`, this leaves an engine's requests alone."""
        self.engine_templates: weakref.WeakKeyDictionary[object, TemplateSettings] = weakref.WeakKeyDictionary()
        """The template settings of each open `Engine` on this `Llama`, oldest first. `warm` follows the latest."""
        self.this_thread = threading.local()
        """Thread-local storage, whose `call` is the call that took the latest step on that thread."""
        self._removals_seen = 0
        self._active: LlamaCall | None = None
        self._stepping: LlamaCall | None = None
        self._set_aside: weakref.WeakSet[LlamaCall] = weakref.WeakSet()
        """The suspended streams that keep a copy of their context."""
        if model.is_exact:
            self.forget_context()
        on_close(model.llm, self.close)
        _runners.add(self)
        restart_after_fork(self)

    @property
    def is_private(self) -> bool:
        """Whether calls must store nothing just now. Only whoever has the turn may ask."""
        return self.model.is_private or self.is_turn_private

    @property
    def stepping(self) -> LlamaCall | None:
        """The call that this thread is in a step of, or None."""
        return self._stepping if self.lock.is_inside else None

    @property
    def may_replay(self) -> bool:
        """Whether a reply would follow from its arguments, so that the result cache may answer.

        They do not tell what a loaded state holds, nor the images that a custom handler has decoded.
        """
        is_ours = self.live is not None and self.live.origin == "ours"
        return self.model.settings.results and is_ours and self.model.llm.draft_model is None

    def note_replay(self, call: LlamaCall) -> None:
        """Empty the context, which holds some other prompt that nothing should go on from."""
        call.stats.first_token_seconds = call.elapsed()
        self.forget_context()

    def may_record(self, call: LlamaCall) -> bool:
        """Return whether a finished reply has followed from its arguments, and may be stored as their result."""
        if self.live:
            self.live.check_cells()
        return self.may_replay and not (call.private or call.is_edited)

    def label_scheduler(self) -> Scheduler:
        """Return the scheduler that scores a native chat's labels. It takes a second context, so is made on demand."""
        self._label_scheduler = self._label_scheduler or Scheduler(self.model, 1)
        return self._label_scheduler

    def close_label_scheduler(self) -> None:
        scheduler, self._label_scheduler = self._label_scheduler, None
        if scheduler:
            scheduler.close()

    def new_write_origin(self) -> WriteOrigin:
        """Return the `WriteOrigin` of a call that begins now."""
        return WriteOrigin.beginning_now(self.model.store, self.model.settings.source)

    def locked(self, action: Callable[[], _Result], call: LlamaCall | None = None, *, queue: bool = True) -> _Result:
        """Run `action` with the turn, and raise if the model is closed.

        `call` and `queue` are as for `CallLock.run`.
        """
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
        """Return a context manager inside which memoized functions use the running call's namespace."""
        return memos_of(self.scope.namespace)

    def between_calls(self, action: Callable[[], _Result]) -> _Result:
        """Run an action that changes the context, after storing what the active call has left there.

        Inside a step, the action is part of that call, and simply runs.
        """

        def take_over() -> _Result:
            if self._stepping is None:
                self._take_over(None)
            return action()

        return self.locked(take_over)

    def run(self, call: LlamaCall, action: Callable[[], _Result]) -> _Result:
        """Run a call that is not streamed, as one step."""
        return self.locked(lambda: self._step(call, action, is_last=lambda result: True), call)

    def stream(self, call: LlamaCall, items: Generator[_Result, Any, None]) -> Generator[_Result, Any, None]:
        """Return a generator that runs one step of `call` for each item of `items`, and passes on what it is sent."""
        call.origin = self.last_calls.origin()
        return self._stream(call, items)

    def _stream(self, call: LlamaCall, items: Generator[_Result, Any, None]) -> Generator[_Result, Any, None]:
        def advance() -> list[_Result]:
            """Return a list of the next item, or an empty list at the end."""
            try:
                return [items.send(sent)]
            except StopIteration:
                return []

        def step() -> list[_Result]:
            return self._step(call, advance, is_last=lambda found: not found)

        def next_item() -> list[_Result]:
            if ahead:
                self.last_calls.record_start(call.stats)
                self.last_calls.record_end(call.stats, call.origin)
                if isinstance(made := ahead.popleft(), Exception):
                    raise made
                return made
            found = step()
            seconds = min(_RUN_AHEAD_FACTOR * call.switch_seconds, _MOST_RUN_AHEAD_SECONDS)
            until = time.perf_counter() + seconds if call.may_run_ahead else 0
            while call.is_open and time.perf_counter() < until:
                try:
                    ahead.append(step())
                except Exception as error:  # The reader gets the items before it first.
                    ahead.append(error)
            return found

        sent = None
        ahead: deque[list[_Result] | Exception] = deque()
        try:
            while found := self.locked(next_item, call):
                sent = yield found[0]
        finally:
            # The collector can close a stream on any thread. Then the next call, flush or exit saves it.
            if call.is_open and self.lock.was_read_here(call):
                self.lock.run_if_idle(lambda: self._finish(call))
            call.is_open = False

    def begin(self, call: LlamaCall, tokens: Sequence[int], *, reset: bool) -> bool:
        """Make the context hold the prompt of a `generate`, with the logits of its last token, and return True.

        False means that the stock `generate` must decode the prompt: the model has no prefixes, or the prompt is empty.
        """
        live, prefiller = self.live, self.prefiller
        if live is None or prefiller is None or not (len(tokens) or (live.tokens.size and not reset)):
            call.stats.prompt_tokens = len(tokens)
            return False
        live.sync()  # A subclass's `generate` has run since the call began.
        call.continues = not reset
        self.honour_removals(continues=call.continues)
        if call.continues and live.holds_private_tokens:
            call.private = True
        prompt = call.prompt_for(np.concatenate([NO_TOKENS if reset else live.tokens, as_tokens(tokens)]))

        def reuse_limit() -> int:
            """KV has no logits, so the last token is decoded again unless the context still has them."""
            length = len(prompt.tokens)
            has_logits = self.model.handle.has_fresh_logits and np.array_equal(live.tokens, prompt.tokens)
            lacks_scores = call.needs_prompt_logits and live.scored_tokens != length
            return length if has_logits and not lacks_scores else length - 1

        is_foreign = live.reuse_foreign_state(prompt.tokens, reuse_limit(), continues=call.continues)
        if call.is_repeatable and reset and not is_foreign:
            prefiller.prepare_repeatably(call, prompt)
        else:
            # The limit is asked for again, since the logits are gone if a foreign state was dropped.
            prefiller.prepare(call, prompt, reuse_limit())
        return True

    def honour_removals(self, *, continues: bool = False) -> None:
        """Stop using the context's tokens if a user has removed anything from the cache since they went in."""
        store, live = self.model.store, self.live
        store.notice_removals()
        if live and self._removals_seen != store.removals_seen:
            self._removals_seen = store.removals_seen
            if continues and len(live.tokens):  # The caller needs them, but they must not be stored again.
                live.holds_private_tokens = True
            elif not continues and live.origin == "ours":
                live.clear()

    def evaluate(self, tokens: Sequence[int], stock: Evaluate) -> None:
        """Run a `Llama.eval`, which may be the cache's own, one of generation, or one that the program calls."""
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
        """Run an action that reads the whole context, after dropping any speculated tokens from it."""

        def run() -> _Result:
            if self.live:
                self.live.drop_draft()
            return action()

        return self.locked(run)

    def ensure_logits(self) -> None:
        """Decode the context's last token again if its logits are missing.

        A restored prefix has no logits, and llama.cpp aborts when it is asked to sample without any.
        """
        live, prefiller = self.live, self.prefiller
        if live and prefiller and not self.model.handle.has_fresh_logits:
            live.sync()
            if live.origin == "ours" and len(tokens := live.tokens):
                call = LlamaCall(private=True, has_begun=True)
                call.write_origin = self.new_write_origin()
                self.between_calls(lambda: prefiller.prepare(call, Prompt(tokens), len(tokens) - 1))

    def set_adapters(self, scales: Mapping[StrPath, float]) -> None:
        """Make these LoRA files the model's adapters, for the `Llama`'s own context and for engines."""

        def choose() -> None:
            self.use_adapters(self.model.adapter_library.load(scales, self.model.store))
            self.model.set_adapters(scales)

        self.locked(choose)

    def use_adapters(self, adapters: list[Adapter]) -> None:
        """Apply `adapters` to the `Llama`'s own context, and empty it, unless it has just those already."""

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
        """Look for adapters that were set on the context before it was watched. The first call does this too."""
        if self.model.identities.watch.has_known_past is None:
            self.between_calls(lambda: self.model.identities.probe_once(self.model.llm))

    def use_namespace(self, namespace: str | None) -> None:
        """Run the rest of this turn under `namespace`, emptying the context if that is a change.

        None means the namespace of the settings.
        """

        def swap() -> None:
            self.forget_context()
            self.scope.request_namespace = namespace

        if namespace != self.scope.request_namespace:
            self.between_calls(swap)

    def reconfigure(self, settings: CacheSettings) -> None:
        """Change the cache's settings. A change of the namespace or of exact mode empties the context."""

        def switch() -> None:
            if (settings.namespace, settings.exact) != (self.model.settings.namespace, self.model.settings.exact):
                self.forget_context()
            self.close_label_scheduler()
            self.model.reconfigure(settings)

        if settings != self.model.settings:
            self.between_calls(switch)

    def forget_context(self) -> None:
        """Empty the context, without storing anything."""
        if self.live:
            self.live.clear()
        else:
            self.model.llm.reset()

    def flush(self) -> None:
        """Store what the active call has computed so far, and wait until everything is on disk."""
        self.lock.run(self._save_so_far, queue=False)
        self.model.flush()

    def flush_at_exit(self) -> None:
        self._save_open_streams()
        self.model.flush()

    def close(self) -> None:
        """Stop the engines, store what is left, and release the model. This runs when the `Llama` closes."""

        def release() -> None:
            try:
                self._save_open_streams()
                self.close_label_scheduler()
            finally:
                self._active = None
                self.model.release()

        self.model.stop_users()
        self.lock.run(release, queue=False)

    def restart_in_child(self) -> None:
        """After a fork, give up any turn that another thread had, since that thread does not exist here."""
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
        """Run `action` as one step of `call`, and finish the call if it raises or `is_last` says so of its result."""
        outer = self._stepping
        try:
            if not call.started_at:
                call.write_origin = self.new_write_origin()
                call.started_at = time.perf_counter()
            if self.is_private:
                call.private = True
            self._stepping = self.this_thread.call = call
            self.last_calls.record_start(call.stats)
            call.switch_seconds = 0.0
            if self._active is not call:
                started_at, takes_turns = time.perf_counter(), call.was_resumed
                self._take_over(call)
                if takes_turns:
                    call.switch_seconds = time.perf_counter() - started_at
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
        """Make `call` the active call, or none. The previous one's KV is stored, and it is suspended if it is open."""
        previous, live = self._active, self.live
        if live:
            before = live.tokens
            live.sync()
            if previous is not None and live.tokens is not before:
                previous.is_edited = True
        if previous is not None:
            if previous.is_open and self.model.handle.is_alive:
                previous.suspension = Suspension(
                    live.tokens if live else self.model.handle.listed_tokens(),
                    self.model.handle.sampling_state(),
                    self.scope.adapters,
                    # A `draft_model`'s draft is checked against the logits of its whole batch, which a restore lacks.
                    can_be_rebuilt=live is not None and live.can_be_saved and self.model.llm.draft_model is None,
                    may_save=previous.may_save,
                )
            # Storing at every turn would cut the reply into tiny segments, each with a checkpoint on a hybrid.
            is_set_aside = self._set_aside_for(previous, call)
            is_first_tail = not previous.was_resumed and live is not None and live.memory.family.rewinds
            if call is None or is_first_tail or not is_set_aside:
                self._save_and_count(previous, wait=True)
        self._active = call
        if call is None:
            return
        if call.has_begun and call.suspension:
            self._resume(call, call.suspension)
        elif live and not call.has_begun and call.handler_tokens is not None and call.handler_tokens is not live.tokens:
            raise LlamaKVError(_TAKEN_OVER)

    def _set_aside_for(self, stream: LlamaCall, taker: LlamaCall | None) -> bool:
        """Give a stream that has just been suspended a copy of the context, if it is likely to need one.

        The copies of several streams must fit in the RAM budget. Return whether it got one.
        """
        live, suspension = self.live, stream.suspension
        if (
            live is None
            or suspension is None
            or not (stream.is_open and stream.has_begun and suspension.can_be_rebuilt)
        ):
            return False
        takes_turns = stream.was_resumed or (taker is not None and taker.origin is not None)
        # Exact mode needs even those cells of a sliding window that a copy leaves out.
        if not (takes_turns or stream.private) or (self.model.is_exact and live.memory.family.window):
            return False
        others = (each.suspension for each in self._set_aside if each.is_open and each not in (stream, taker))
        held = sum(len(each.state or b"") for each in others if each)
        if held and held + live.memory.sequence_bytes() > self.model.store.ram.budget:
            return False
        with suppress(RuntimeError):
            suspension.state = live.memory.export_whole()
            suspension.computed_under = self._computed_under()
            self._set_aside.add(stream)
        return suspension.state is not None

    def _computed_under(self) -> object:
        """Return all that may change between a stream's steps, and would make its KV or its open prefix outdated."""
        model = self.model
        return self.scope.adapters, self.scope.namespace, model.identities.watch.counts, model.is_exact, model.store

    def _resume(self, call: LlamaCall, suspension: Suspension) -> None:
        """Give a suspended stream its tokens and its sampler back, or raise if its tokens cannot be rebuilt."""
        prefiller = self.prefiller
        self._set_aside.discard(call)
        call.was_resumed = True
        live = self.live
        state = suspension.state if suspension.computed_under == self._computed_under() else None
        if live and live.tokens is suspension.tokens:
            call.may_save = suspension.may_save
        elif live and state and live.put_back(state, suspension.tokens):
            live.holds_private_tokens = call.private
            call.may_save = suspension.may_save
        elif prefiller and suspension.can_be_rebuilt and suspension.adapters == self.scope.adapters:
            call.continues = False
            prefiller.prepare(call, call.prompt_for(suspension.tokens), len(suspension.tokens))
        else:
            raise LlamaKVError(_TAKEN_OVER)
        if live and call.write_origin.since != self.model.store.purges_seen:
            live.holds_private_tokens = True  # A user may have had this very text forgotten meanwhile.
        self.model.handle.set_sampling_state(suspension.sampling)
        call.suspension = None

    def _finish(self, call: LlamaCall) -> None:
        call.is_open = False
        if self._active is call:
            self._save_and_count(call, wait=call.is_warming)
        call.stats.total_seconds = call.elapsed()

    def _save_and_count(self, call: LlamaCall, *, wait: bool) -> None:
        """Store what the active call has left in the context, and add it to the counters if it has finished.

        Both need the hash of the weights. Without `wait`, they are left for the next takeover while that is being
        computed.
        """
        if self.live and (call.may_save or not call.is_counted or self.live.draft):
            self.live.sync()
        if self.prefiller:
            self.prefiller.save_rest(call, wait=wait)
        if not call.is_open and not call.is_counted and (wait or self.model.identities.hash_is_worth_waiting_for):
            call.is_counted = True
            # After a stream has failed to resume, the context holds another call's text.
            if call.drafter and self.live and self.live.can_be_saved and not (call.private or call.suspension):
                call.drafter.remember(self.live.tokens, call.write_origin.segment_keys)
            if call.stats.prompt_tokens and not call.private and (identity := self.scope.identity()):
                counters = Counters.of_call(call.stats, call.decoded_tokens, is_warming=call.is_warming)
                self.model.cache.count(identity.key, counters)
        self.model.store.start_writing()

    def _save_so_far(self) -> None:
        if self.live and self._active and not self.model.is_closed and self._stepping is None:
            self._take_over(None)

    def _save_open_streams(self) -> None:
        """Store what each open stream has computed. This overwrites the context, so it is only for the very end."""
        self._save_so_far()
        if not self.model.handle.is_alive or self.model.is_closed or self._stepping is not None:
            return
        for stream in list(self._set_aside):
            # Otherwise its text would be prefilled again, and stored under a namespace that it was not given to.
            is_current = stream.suspension and stream.suspension.computed_under == self._computed_under()
            if stream.is_open and stream.may_save and is_current:
                with suppress(LlamaKVError):
                    self._take_over(stream)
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
    """The lock that lets calls and streams on any number of threads take turns on one `Llama`.

    It is held during a step, and not between the steps of a stream. So that streams do not keep taking the context from
    each other, other threads still wait for as long as a stream is being read.
    """

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        self._stream: LlamaCall | None = None
        self._stream_thread = 0
        self._stream_read_at = 0.0

    @property
    def is_inside(self) -> bool:
        """Whether this thread holds the lock."""
        # Asking the lock itself stays right whatever line an interrupt lands on.
        return bool(self._lock._is_owned())

    def run(self, action: Callable[[], _Result], call: LlamaCall | None = None, *, queue: bool = True) -> _Result:
        """Run `action` under the lock. `call` is the call that it is a step of, if any.

        With `queue`, first wait until no other thread is reading a stream.
        """
        must_queue = queue and not self.is_inside
        while True:
            with self._lock:
                if not must_queue or self._is_free_for(call):
                    try:
                        return action()
                    finally:
                        if call is not None:
                            self._stream, self._stream_thread = call, threading.get_ident()
                            self._stream_read_at = time.monotonic()
            time.sleep(0.005)

    def run_if_idle(self, action: Callable[[], None], *, wait_seconds: float = 0.0) -> None:
        """Run `action` under the lock, or skip it if this thread has the lock or another keeps it too long.

        This is for finalizers, which can run on any thread, even in the middle of a call.
        """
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
        """Return whether the latest step was one of `call`, and ran on this thread."""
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
        runner.lock.run_if_idle(runner.flush_at_exit, wait_seconds=_EXIT_WAIT_SECONDS)
