"""The scheduler, which runs many requests in one llama.cpp context by continuous batching.

Each `step` has three parts:

1. Schedule: admit waiting requests, restore their prefixes, and choose the tokens of one batch.
2. Execute: decode that batch.
3. Postprocess: sample from its logits, store new KV, and finish the requests that are done.

The scheduler has no thread of its own. `EngineLoop` steps it on one, and `llamakv.batch` on its caller's.

While callers wait for other requests, a request that needs something slow waits alone. Its files are read on another
thread before it starts, and it is left out of batches while the weights are hashed or the write queue is full. It
also waits in the queue while its prefix is fetched from a remote.

A request that is `IdleWork` runs only while it is the only one. On a CPU, even its step is aborted when another comes.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, MutableSequence, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from numbers import Integral

from llamakv.cache.namespaces import memos_of
from llamakv.cache.prefix.stats import CallStats, Counters
from llamakv.cache.prefix.tokens import Tokens, common_length, edge_before
from llamakv.cache.store.disk import without_waiting
from llamakv.engine.batching import BatchPlanner, ScheduledBatch
from llamakv.engine.generation import Generation, Status
from llamakv.engine.labels import Bias, Calibrator, LabelScoring
from llamakv.engine.slots import SlotMatch, Slots
from llamakv.engine.tuning import tuning_for
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.batch import AbortedStepError
from llamakv.llamacpp.context import SlotRequest
from llamakv.llamacpp.log import FailedStepError
from llamakv.model import Model
from llamakv.request import Done, Event, Failed, FinishReason, Request

# A step waits this share of its time for new fetches. Most are that quick, and their requests then lose no step.
_FETCH_WAIT_SHARE = 0.02
_REMOTE_POLL_SECONDS = 0.01
_MOST_FETCHES = 8
# Waiting for a prefix costs a step, and keeping a branch costs a slot, so either must save this many tokens.
MIN_SHARED_TOKENS = 8
# How many waiting requests beyond the free places have their branches noted.
_LOOKAHEAD = 32
_USUAL_IDLE_SLOTS = 6
# A request starts only if there is room for this much of every reply. Longer ones can cause a preemption.
_RESERVED_REPLY_TOKENS = 256


class Scheduler:
    """Takes requests, and gives their events. Only one thread at a time may use it.

    Args:
        parallel: How many requests may run at once.
        step_seconds: How long a step should take at most, which sizes the chunks of a prefill. None means that nobody
            is waiting for a stream, so that every batch is as large as it can be.
    """

    def __init__(self, model: Model, parallel: int, *, step_seconds: float | None = None) -> None:
        self._model = model
        self._step_seconds = step_seconds
        idle_slots = min(parallel, _USUAL_IDLE_SLOTS) if step_seconds else _USUAL_IDLE_SLOTS
        # A batch may store nothing, so it always needs an idle slot in which to keep what its rows share.
        least_idle = 0 if step_seconds else 1
        self._slot_request = SlotRequest(parallel, max(parallel // 2, idle_slots), least_idle)
        with model.in_use():
            self._open_context()
        self._parallel = max(1, min(parallel, len(self._slots) - least_idle))
        self._reserved_tokens = min(_RESERVED_REPLY_TOKENS, self._context.cells // (2 * self._parallel))
        self._generations: dict[Request, Generation] = {}
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._staged: list[Generation] = []
        self._groups: Counter[object] = Counter()
        """How many open requests each staging group has. Requests without a group count under None."""
        self._events: list[tuple[Request, Event]] = []
        self._calibrator = Calibrator()
        self._counts: dict[str, Counters] = {}
        self._is_crowded = False
        """Whether a request was preempted, and none has ended since. No new request is admitted then."""
        self._stuck_at: tuple[Generation, int] | None = None
        self._is_mid_step = False
        self._idle_work: Request | None = None
        self._is_interrupted = False

    @property
    def has_work(self) -> bool:
        return bool(self._generations or self._events)

    def add(self, request: Request) -> None:
        """Queue a request. One with labels first waits until the model's bias among them has been measured."""
        if request.idle and self._generations:
            self._events.append((request, Done("cancelled", CallStats())))
            return
        if self._idle_work:
            self.cancel(self._idle_work)
        if request.idle:
            self._is_interrupted = False
            self._idle_work = request
        self._calibrator.add(request)
        self._enqueue_ready()

    def interrupt_idle_work(self, coming: Sequence[Request]) -> None:
        """Abort a step of idle work, unless the requests that are coming need its tokens. Any thread may call this."""
        if idle := self._idle_work:
            tokens = idle.prompt.tokens
            for request in coming:
                is_same_scope = (request.namespace, request.adapters) == (idle.namespace, idle.adapters)
                if not (
                    request.idle or (is_same_scope and common_length(request.prompt.tokens, tokens) == len(tokens))
                ):
                    self._is_interrupted = True

    def cancel(self, request: Request) -> None:
        """End a request as "cancelled". What it has computed stays cached."""
        self._calibrator.release(request)
        self._enqueue_ready()
        if generation := self._generations.get(request):
            with self._model.in_use(), self._writing(), self._failing_alone(generation):
                if generation.status is Status.RUNNING:
                    generation.is_cancelled = True
                    self._finish_or_save(generation)
                else:
                    self._finish(generation, "cancelled")

    def step(self) -> list[tuple[Request, Event]]:
        """Decode one batch, and return the events since the last step."""
        with self._model.in_use(), self._writing():
            self._is_mid_step = True
            batch = self._schedule()
            if batch and self._execute(batch):
                self._postprocess(batch)
            self._is_mid_step = False
            if self._step_seconds or not self._generations:
                self._hand_in_counts()
        if not self._generations:
            self._model.store.start_writing()
        events = self._calibrator.take(self._events)
        self._events = []
        self._enqueue_ready()
        return events

    def close(self) -> None:
        """Store what the open requests have computed, and free the context."""
        self._step_seconds = None  # Nobody waits for a stream any more, so no request is paused.
        # After an interrupt, the slots may hold other tokens than they say.
        if not (self._is_mid_step or self._model.is_closing):
            for request in list(self._generations):
                self.cancel(request)
        self._context.close()
        self._hand_in_counts()
        self._model.store.start_writing()

    # Schedule

    def _schedule(self) -> ScheduledBatch | None:
        """Start the requests that can start, and choose the next batch. None means that nothing can be decoded now."""
        for generation in [each for each in self._running if each.is_paused]:
            with self._failing_alone(generation):
                self._finish_or_save(generation)
        if self._waiting:
            self._admit()
        if self._staged and (self._has_mixed_groups or len(self._staged) == len(self._generations)):
            self._start_staged()
        ready = [each for each in self._running if not each.is_paused]
        if self._model.store.is_backlogged and self._has_stream():
            ready = [each for each in ready if not each.is_storing_prompt]
        return self._planner.next_batch(ready, has_mixed_groups=self._has_mixed_groups)

    def _admit(self) -> None:
        """Start waiting requests in order of arrival, while there are places and cells for them.

        A request that shares a prefix with a prefill under way waits for that, and then forks it. It keeps its place
        meanwhile, so that later requests cannot starve it.
        """
        places = 0 if self._is_crowded and self._running else self._parallel - len(self._running)
        lookahead = 0 if self._context.family.forks_anywhere else _LOOKAHEAD
        deadline = time.monotonic() + _FETCH_WAIT_SHARE * (self._step_seconds or 0)
        # One that waits for a remote may do so for long, so a few of those keep no place.
        set_aside = _MOST_FETCHES if self._model.cache.remote else 0
        for generation in list(islice(self._waiting, places + lookahead + set_aside)):
            prefilling = [each for each in self._running if each.remaining > MIN_SHARED_TOKENS]
            # Adapters belong to the context, so a request that wants others waits until the context is free.
            if self._running and generation.request.adapters != self._running[0].request.adapters:
                places = 0
            if not (places or prefilling):
                return
            if self._has_mixed_groups:
                generation.is_staging = False
            if places and generation.is_scoring:
                generation.find_scores(self._slots.scores_in(generation.scope))
            if places and generation.is_staging and generation.is_prefix_stored():
                self._move(generation, Status.STAGED)
                continue
            match = self._slots.best_match(generation.tokens, generation.reuse_limit, generation.scope)
            awaits_prefix = self._note_branches(generation, match, prefilling)
            is_ready = places and not awaits_prefix and self._fetch(generation, match, deadline)
            if is_ready and not self._start(generation, match):
                places = 0
            if places and not is_ready and generation.awaits_remote and set_aside and self._may_go_by_clock:
                set_aside -= 1
            else:
                places = max(0, places - 1)

    def _note_branches(self, generation: Generation, match: SlotMatch | None, prefilling: list[Generation]) -> bool:
        """Tell the running prefills where this prompt leaves theirs. Return whether one has yet to get there."""
        is_ahead = False
        for other in prefilling:
            branch = edge_before(generation.tokens, generation.reusable_from(other))
            reached = max(other.position, match.length if match else 0)
            if other.scope == generation.scope and branch - reached >= MIN_SHARED_TOKENS:
                other.branches.add(branch)
                is_ahead = True
        return is_ahead

    def _fetch(self, generation: Generation, match: SlotMatch | None, deadline: float) -> bool:
        """Have a request's files read on another thread, if others would wait for that. Return whether it can start."""
        kept = match.length if match else 0
        if match and self._context.family.is_hybrid:
            kept = common_length(match.slot.tokens, generation.tokens)
        # Of the requests that need the same files, the first reads them and the others fork its slot.
        for other in self._waiting:
            if other is generation:
                break
            is_alike = (other.fetching or other.transfer) and other.scope == generation.scope
            if is_alike and common_length(other.tokens, generation.tokens) >= kept + self._context.family.grid:
                generation.awaits_remote = other.awaits_remote
                return False
        generation.awaits_remote = self._waits_for_remote(generation, match.length if match else 0)
        if generation.awaits_remote:
            return False
        is_needed = self._running and self._may_go_by_clock and self._model.store.reads_disk
        is_new = is_needed and (generation.fetching is None or kept < generation.fetched_from)
        if is_new:
            generation.start_fetching(kept)
        if generation.fetching is None:
            return True
        if is_new or not self._running:
            wait([generation.fetching], max(0, deadline - time.monotonic()))
        return generation.fetching.done()

    def _waits_for_remote(self, generation: Generation, kept: int) -> bool:
        """Return whether a request is left waiting for a remote. Where timing must not shape batches, this waits."""
        is_holding_up_others = self._running and self._may_go_by_clock
        while generation.waits_for_remote(kept, 0 if is_holding_up_others else _REMOTE_POLL_SECONDS):
            # A lone request hands the thread back too, so that it can be cancelled, and others can come.
            if self._may_go_by_clock or len(self._generations) == 1:
                return True
        return False

    def _start(self, generation: Generation, match: SlotMatch | None) -> bool:
        """Give a request a slot, and restore its prefix there. Return False if the running requests leave no room."""
        shared = generation.sequence.cells_before(match.length) if match else 0

        def needed_cells(reply_tokens: int) -> int:
            others = sum(each.cells_to_come(each.slot.cells, reply_tokens) for each in self._running)
            return others + generation.cells_to_come(shared, reply_tokens)

        if self._running and not self._slots.has_room(needed_cells(self._reserved_tokens), match, shared):
            return False
        if idle := generation.request.idle:
            is_current = idle.removals_seen in (None, self._model.store.removals_seen)
            has_slot = self._slots.protect_all_but(idle.follows, generation.scope)
            if not (is_current and has_slot and self._slots.has_room(needed_cells(0), match, shared)):
                with self._failing_alone(generation):
                    self._finish(generation, "stop")
                return True
        # A stored block is loaded whole before the part that matches is kept.
        cells = needed_cells(0) + self._context.family.grid
        with self._failing_alone(generation):
            if not self._running:
                self._context.use_adapters(generation.request.adapters)
            generation.slot = self._slots.acquire(generation.tokens, generation.scope, match, shared)
            self._move(generation, Status.RUNNING)
            prompts = [generation.tokens, *self._next_prompts()]
            self._slots.make_room(cells, prompts)
            if not self._context.attends_to_own_cells:
                # Attention then computes over every cell in use, masked or not.
                self._slots.evict_unrelated([*prompts, *self._planned_sources()])
            generation.start(generation.slot)
            self._finish_or_save(generation)
        return True

    def _start_staged(self) -> None:
        """Start a group of seeded requests, in a context that earlier work has left no mark on.

        If all their prefixes are stored, the context is emptied and they restore those. If a lone request's prefix
        could not be stored, it keeps just that in its slot. If requests of another group are open, nothing can repeat,
        and they simply start.
        """
        group = [each for each in self._generations.values() if each.status is Status.STAGED]
        first, is_alone = group[0], len(self._generations) == 1
        is_stored = not self._has_mixed_groups and all(each.is_prefix_stored() for each in group)
        if is_stored:
            match = self._slots.best_match(first.tokens, first.reuse_limit, first.scope) if is_alone else None
            if match:
                kept = self._context.family.keepable_for_repeat(match.slot.restored, match.length)
                self._slots.clear_all_but(match.slot, kept)
            else:
                self._slots.clear_all_but(None, 0)
        elif is_alone and first.has_started:
            # The prompt is private, or too large for the cache, so its slot has the only copy.
            self._slots.clear_all_but(first.slot, first.position)
        for generation in reversed(group):
            generation.is_staging = False
            generation.branches = set(generation.request.branches)
            self._move(generation, Status.WAITING)
        self._is_crowded = False
        self._admit()
        if is_stored and is_alone and first.status is Status.RUNNING and not first.sequence.media:
            first.slot.restored = first.position

    # Execute

    def _execute(self, batch: ScheduledBatch) -> bool:
        """Decode a batch, and note in it how long that took. Return False if it could not be decoded."""
        if batch.media:
            return self._execute_media(batch)
        # `Slots` ignores sliding windows when it counts cells, so a lone request is tried even if it seems not to fit.
        has_room = self._slots.reserve(batch.token_count, self._next_prompts) or len(self._running) == 1
        started = time.perf_counter()
        try:
            with self._abortable():
                has_room = has_room and self._context.batch.decode(list(batch.spans.values()))
        except AbortedStepError:
            self._drop_aborted(*batch.spans)
            return False
        except RuntimeError as error:
            self._fail_step(list(batch.spans), error)
            return False
        batch.seconds = time.perf_counter() - started
        if not has_room:
            self._evict_or_preempt()
        return has_room

    def _abortable(self) -> AbstractContextManager[None]:
        """Return the context for a decode, in which one of idle work ends as soon as that is interrupted."""
        if self._idle_work is None or not tuning_for(is_offloaded=self._model.is_offloaded).can_abort_steps:
            return nullcontext()
        return self._context.aborting_when(lambda: self._is_interrupted)

    def _drop_aborted(self, generation: Generation) -> None:
        """End idle work whose step was aborted. llama.cpp has removed that step's cells, but cannot undo more."""
        if not self._context.family.rewinds or self._model.is_exact:
            generation.slot.clear()
        self.cancel(generation.request)

    def _execute_media(self, batch: ScheduledBatch) -> bool:
        (generation,), chunk, started = batch.spans, batch.media, time.perf_counter()
        assert chunk
        with self._failing_alone(generation):
            encoding = generation.take_encoding()
            self._slots.make_room(chunk.cells, self._next_prompts())
            try:
                chunk.decode(encoding, self._context.pointer, generation.slot.memory.sequence, generation.position)
            except FailedStepError as error:
                self._fail_step([generation], error)
            except LlamaKVError:  # The cells ran out.
                if len(self._running) == 1 and not self._slots.evict(()):
                    raise
                self._requeue(generation)  # Part of the chunk may be in the slot, so nothing of that can be saved.
        batch.seconds = time.perf_counter() - started
        return generation.status is Status.RUNNING

    def _evict_or_preempt(self) -> None:
        """Free some cells: those of an idle slot, or else those of the youngest request.

        A preempted request is stored first. It goes back to the queue, and later resumes from the cache.
        """
        if self._slots.evict(self._next_prompts()):
            return
        generation = self._running[-1]
        with self._failing_alone(generation):
            if len(self._running) == 1:
                # A fresh start frees the cells that a sliding window has left behind. A second would do no more.
                if self._stuck_at == (generation, len(generation.tokens)):
                    raise RuntimeError("llama.cpp found no room for one request in an empty context")
                self._stuck_at = (generation, len(generation.tokens))
            generation.save(everything=True)
            self._requeue(generation)

    def _fail_step(self, generations: list[Generation], error: Exception) -> None:
        """Fail the requests of a batch that could not be computed. The others go on in a new context.

        After one failed step, Metal refuses every later one in that context.
        """
        for generation in generations:
            self._fail(generation, error)
        for generation in reversed(self._running.copy()):
            self._requeue(generation)
        self._context.close()
        self._open_context()
        self._is_crowded = False

    # Postprocess

    def _postprocess(self, batch: ScheduledBatch) -> None:
        """Give each request of a decoded batch its logits, and then finish it or store what is due."""
        cost = self._planner.record(batch)
        first_output = 0
        for generation, span in batch.spans.items():
            with self._failing_alone(generation):
                if batch.may_have_drafts and len(span.tokens) > 1:
                    generation.verify_draft(self._context.batch, span, first_output, cost)
                else:
                    generation.advance(len(span.tokens), batch.seconds * len(span.tokens) / batch.token_count)
                    if not batch.media:
                        generation.read_logits(self._context.batch, span, first_output)
                self._finish_or_save(generation)
            first_output += len(span.tokens)

    def _finish_or_save(self, generation: Generation) -> None:
        """Move a request on after its slot has changed: finish it, set it aside as staged, or store what is due."""
        generation.is_paused = self._is_hashing and generation.needs_identity and self._has_stream(besides=generation)
        if generation.is_paused:
            return
        if reason := generation.finish_reason:
            self._finish(generation, reason)
            return
        if generation.has_staged_prefix:
            if not self._has_mixed_groups:
                generation.save(everything=True)
                self._slots.release(generation.slot, keep=True)
                self._move(generation, Status.STAGED)
                self._is_crowded = False
                return
            generation.is_staging = False
        generation.save(at_branch=self._keep_branch(generation))

    def _keep_branch(self, generation: Generation) -> bool:
        """If other prompts go on from here and could not fork later, keep the state in a slot, and return True."""
        is_needed = generation.position in generation.branches and not self._context.family.forks_anywhere
        if is_needed:
            self._slots.keep_branch(generation.slot)
        return is_needed

    def _hand_in_counts(self) -> None:
        """Add the finished requests to the cache's statistics. A batch does this once a window, to spare the writes."""
        while self._counts:
            self._model.cache.count(*self._counts.popitem())

    # A request's status

    def _enqueue_ready(self) -> None:
        while self._calibrator.ready:
            self._enqueue(*self._calibrator.ready.popleft())

    def _enqueue(self, request: Request, bias: Bias | None) -> None:
        def emit(event: Event) -> None:
            self._events.append((request, event))

        with memos_of(request.namespace):
            if request.labels:
                generation: Generation = LabelScoring(self._model, request, emit, self._counts, bias)
            else:
                generation = Generation(self._model, request, emit, self._counts)
        self._generations[request] = generation
        self._groups[_group_of(request)] += 1
        self._waiting.append(generation)
        # Weights that are still being hashed have no stored results.
        if self._is_hashing and self._has_stream():
            return
        with self._writing(), self._failing_alone(generation):
            if generation.replay():
                self._remove(generation, keep=False)

    def _move(self, generation: Generation, status: Status) -> None:
        """Change a request's status, and the list that it is in. One that waits again goes to the front."""
        lists: dict[Status, MutableSequence[Generation]] = {
            Status.WAITING: self._waiting,
            Status.RUNNING: self._running,
            Status.STAGED: self._staged,
        }
        lists[generation.status].remove(generation)
        generation.status = status
        if status is Status.WAITING:
            self._waiting.appendleft(generation)
        elif status is not Status.FINISHED:
            lists[status].append(generation)

    def _requeue(self, generation: Generation) -> None:
        self._slots.release(generation.slot, keep=False)
        self._move(generation, Status.WAITING)
        generation.encoding = None
        self._is_crowded = True

    def _finish(self, generation: Generation, reason: FinishReason) -> None:
        if generation.status is Status.RUNNING:
            self._keep_branch(generation)
            generation.save(everything=True)
        generation.finish(reason)
        self._remove(generation, keep=True)

    def _fail(self, generation: Generation, error: Exception) -> None:
        self._events.append((generation.request, Failed(error)))
        self._remove(generation, keep=False)

    def _remove(self, generation: Generation, *, keep: bool) -> None:
        """Forget a request that has ended. With `keep`, its slot keeps its tokens for later prompts."""
        del self._generations[generation.request]
        if generation.transfer:
            generation.transfer.stop()
        if generation.request.idle:
            self._idle_work = None
            self._slots.unprotect()
        self._groups -= Counter([_group_of(generation.request)])
        if generation.status is Status.RUNNING:
            self._slots.release(generation.slot, keep=keep)
            self._is_crowded = False
            self._stuck_at = None
        self._move(generation, Status.FINISHED)

    @contextmanager
    def _failing_alone(self, generation: Generation) -> Iterator[None]:
        """Run work for one request, with its namespace's memos. An error fails that request, and no other."""
        try:
            with memos_of(generation.request.namespace):
                yield
        except Exception as error:
            self._fail(generation, error)
        except BaseException as error:
            if threading.current_thread() is threading.main_thread():
                raise
            # No signal comes to this thread, so it is a callback's `sys.exit`.
            self._fail(generation, RuntimeError(f"a callback raised {error!r}"))

    @property
    def _has_mixed_groups(self) -> bool:
        """Whether requests of several groups are open. Their batches then depend on timing, so none can repeat."""
        return len(self._groups) > 1

    @property
    def _may_go_by_clock(self) -> bool:
        """Whether callers are waiting, and timing may decide which requests a batch has."""
        is_repeatable = any(each.request.is_repeatable for each in islice(self._generations.values(), 1))
        return self._step_seconds is not None and (self._has_mixed_groups or not is_repeatable)

    @property
    def _is_hashing(self) -> bool:
        return not self._model.identities.hash_is_worth_waiting_for

    def _has_stream(self, besides: Generation | None = None) -> bool:
        """Return whether a caller is getting a reply, which any wait on this thread would stall."""
        replies = (each for each in self._running if each.remaining == 1 and not each.is_paused)
        return self._may_go_by_clock and any(each is not besides for each in replies)

    def _writing(self) -> AbstractContextManager[None]:
        """Return the context for work that stores entries. It waits for a full write queue only if no stream would."""
        return without_waiting() if self._has_stream() else nullcontext()

    def _next_prompts(self) -> list[Tokens]:
        return [generation.tokens for generation in islice(self._waiting, self._parallel)]

    def _planned_sources(self) -> Iterator[Tokens]:
        """Yield what the slots hold that a batch's next prompts will fork, since the cache may not have those."""
        for each in islice(self._waiting, self._parallel):
            if each.branches and (match := self._slots.best_match(each.tokens, each.reuse_limit, each.scope)):
                yield match.slot.tokens

    def _open_context(self) -> None:
        self._context = self._model.new_context(self._slot_request)
        self._slots = Slots(self._context)
        self._planner = BatchPlanner(self._context, self._slots, self._step_seconds, self._model.is_offloaded)


def check_parallel(parallel: object) -> int:
    if not isinstance(parallel, Integral) or int(parallel) < 1:
        raise LlamaKVError(f"parallel is {parallel!r}; give a whole number of at least 1")
    return int(parallel)


def _group_of(request: Request) -> object:
    return request.staging.group if request.staging else None
