"""Continuous batching: which requests run, and which of their tokens go into each step."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from itertools import islice
from numbers import Integral

from llamakv.cache.namespaces import memos_of
from llamakv.cache.prefix.stats import Counters
from llamakv.cache.prefix.tokens import Tokens, common_length, edge_before
from llamakv.cache.store.entry import Payload
from llamakv.engine.generation import Generation
from llamakv.engine.labels import Bias, Calibrator, LabelScoring
from llamakv.engine.slots import SlotMatch, Slots
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.batch import TokenSpan
from llamakv.llamacpp.context import MAX_SCORED_TOKENS
from llamakv.llamacpp.log import FailedStepError
from llamakv.llamacpp.prompts import MediaChunk
from llamakv.model import Model
from llamakv.request import Event, Failed, FinishReason, Request
from llamakv.speculative import MOST_ROWS, DraftPolicy

# A step this long prefills at full speed, and is short enough for streams, arrivals and cancellations.
STEP_SECONDS = 0.5
# Waiting for a prefix costs a step, and keeping a branch costs a slot, so either must save this many tokens.
MIN_SHARED_TOKENS = 8
# How many waiting requests beyond the free places have their branches noted.
_LOOKAHEAD = 32
_USUAL_IDLE_SLOTS = 6
# A request starts only if there is room for this much of every reply. Longer ones can cause a preemption.
_RESERVED_REPLY_TOKENS = 256
# The kernels work in tiles of this many tokens, so a smaller slice of prefill is only for the sake of a stream.
_TILE_TOKENS = 64
_MIN_SLICE_TOKENS = 16
# Replies wait for a prefill that ends within this many slices, so that their steps are fuller afterwards.
_MOST_SLICES_IN_A_ROW = 4
_ENCODER_WAIT_SECONDS = 0.02


def check_parallel(parallel: object) -> int:
    if not isinstance(parallel, Integral) or int(parallel) < 1:
        raise LlamaKVError(f"parallel is {parallel!r}; give a whole number of at least 1")
    return int(parallel)


def _group_of(request: Request) -> object:
    return request.staging.group if request.staging else None


class Scheduler:
    """Requests in, events out. One thread at a time may use it."""

    def __init__(self, model: Model, parallel: int, *, step_seconds: float | None = None) -> None:
        """`step_seconds` is how long a step should take at most. Without it nobody is waiting, so steps are full."""
        idle_slots = max(parallel // 2, min(parallel, _USUAL_IDLE_SLOTS) if step_seconds else _USUAL_IDLE_SLOTS)
        self._sequences = parallel + idle_slots
        with model.in_use():
            self._context = model.new_context(self._sequences)
        self._model = model
        self._slots = Slots(self._context)
        self._parallel = max(1, min(parallel, len(self._slots) - 1))
        self._step_seconds = step_seconds
        self._reserved_tokens = min(_RESERVED_REPLY_TOKENS, self._context.cells // (2 * self._parallel))
        self._generations: dict[Request, Generation] = {}
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._staged: list[Generation] = []
        """Requests whose prefix is ready, and which wait for the rest of their group. See `Staging`."""
        self._groups: Counter[object] = Counter()
        self._events: list[tuple[Request, Event]] = []
        self._calibrator = Calibrator(self._enqueue)
        self._counts: dict[str, Counters] = {}
        self._is_crowded = False
        """A request was preempted, and none has ended since."""
        self._stuck_at: tuple[Generation, int] | None = None
        self._is_mid_step = False
        self._free_cells = 0.0
        """At least this many are free. Counting them anew at every step would show in the speed of a stream."""
        self._slices = self._slices_in_a_row = 0
        self._tokens_per_second = 0.0
        # Unequal spans take several micro-batches on a hybrid. A later one can move an earlier one's recurrent state,
        # which leaves its copies for rolling back behind, and llama.cpp then rolls back to another sequence's.
        self._drafts = DraftPolicy(needs_equal_drafts=not self._context.family.rewinds)

    @property
    def has_work(self) -> bool:
        return bool(self._generations or self._events)

    @property
    def _has_overlap(self) -> bool:
        """Whether requests of several groups are open. Their batches then depend on timing, so none can repeat."""
        return len(self._groups) > 1

    def add(self, request: Request) -> None:
        self._calibrator.add(request)

    def _enqueue(self, request: Request, bias: Bias | None) -> None:
        kind = partial(LabelScoring, bias=bias) if request.labels else Generation
        with memos_of(request.namespace):
            generation = kind(self._model, request, lambda event: self._events.append((request, event)), self._counts)
        self._generations[request] = generation
        self._groups[_group_of(request)] += 1
        self._waiting.append(generation)
        with self._failing_alone(generation):
            if generation.replay():
                self._remove(generation, keep=False)

    def cancel(self, request: Request) -> None:
        """What it has computed stays cached."""
        self._calibrator.release(request)
        if generation := self._generations.get(request):
            with self._model.in_use(), self._failing_alone(generation):
                self._finish(generation, "cancelled")

    def step(self) -> list[tuple[Request, Event]]:
        """Start what can start, decode a little, and return the events since the last step."""
        with self._model.in_use():
            self._is_mid_step = True
            if self._waiting:
                self._admit()
            if self._staged and (self._has_overlap or len(self._staged) == len(self._generations)):
                self._start_staged()
            if any(generation.sequence.media for generation in self._running):
                self._decode_media()
            self._decode_text()
            self._is_mid_step = False
        if self._step_seconds or not self._generations:
            self._hand_in_counts()
        if not self._generations:
            self._model.store.start_writing()
        events, self._events = self._events, []
        return self._calibrator.take(events)

    def close(self) -> None:
        """Store what the requests have computed, and free the context."""
        # After an interrupt, the slots may hold other tokens than they say.
        for request in [] if self._is_mid_step or self._model.is_closing else list(self._generations):
            self.cancel(request)
        self._context.close()
        self._hand_in_counts()
        self._model.store.start_writing()

    def _hand_in_counts(self) -> None:
        """A batch does this once for each window, since a write for every row would slow short rows down."""
        while self._counts:
            self._model.cache.count(*self._counts.popitem())

    def _admit(self) -> None:
        """In order of arrival. A request that waits for a prefix keeps a place, so later ones cannot starve it."""
        places = 0 if self._is_crowded and self._running else self._parallel - len(self._running)
        lookahead = 0 if self._context.family.name == "dense" else _LOOKAHEAD
        for generation in list(islice(self._waiting, places + lookahead)):
            prefilling = [each for each in self._running if each.remaining > MIN_SHARED_TOKENS]
            # Adapters belong to the context, so those who want others wait until it is free.
            if self._running and generation.request.adapters != self._running[0].request.adapters:
                places = 0
            if not (places or prefilling):
                return
            if self._has_overlap:
                generation.is_staging = False
            elif places and generation.is_staging and generation.is_staged():
                self._waiting.remove(generation)
                self._staged.append(generation)
                continue
            source = self._slots.best_source(generation.tokens, generation.reuse_limit, generation.scope)
            awaits_prefix = self._note_branches(generation, source, prefilling)
            if places and not awaits_prefix and not self._start(generation, source):
                places = 0
            places = max(0, places - 1)

    def _start_staged(self) -> None:
        """Starts a group from the store, in a context that earlier work has left no mark on."""
        waiting_for_group, self._staged = set(self._staged), []
        group = [each for each in self._generations.values() if each in waiting_for_group]
        first, is_alone = group[0], len(self._generations) == 1
        is_stored = not self._has_overlap and all(each.is_staged() for each in group)
        if is_stored:
            source = self._slots.best_source(first.tokens, first.reuse_limit, first.scope) if is_alone else None
            kept = self._context.family.reloaded_from(source.slot.restored, source.length) if source else 0
            self._slots.clear_all_but(source and source.slot, kept)
        elif is_alone and first.has_started:
            # The prompt is private, or too large for the cache, so its slot has the only copy.
            self._slots.clear_all_but(first.slot, first.position)
        for generation in reversed(group):
            generation.is_staging, generation.branches = False, set(generation.request.branches)
            self._waiting.appendleft(generation)
        self._is_crowded = False
        self._admit()
        if is_stored and is_alone and first in self._running and not first.sequence.media:
            first.slot.restored = first.position

    def _note_branches(self, generation: Generation, source: SlotMatch | None, prefilling: list[Generation]) -> bool:
        """Tell running requests where this one leaves their prompts. True if one has yet to get there."""
        is_ahead = False
        for other in prefilling:
            common = min(common_length(other.tokens, generation.tokens), generation.reuse_limit)
            branch = edge_before(generation.tokens, common)
            reached = max(other.position, source.length if source else 0)
            if other.scope == generation.scope and branch - reached >= MIN_SHARED_TOKENS:
                other.branches.add(branch)
                is_ahead = True
        return is_ahead

    def _start(self, generation: Generation, source: SlotMatch | None) -> bool:
        """False if the running requests leave no room."""
        shared = generation.sequence.cells_before(source.length) if source else 0

        def needed_cells(reply_tokens: int) -> int:
            others = sum(each.cells_to_come(each.slot.cells, reply_tokens) for each in self._running)
            return others + generation.cells_to_come(shared, reply_tokens)

        origin = source and source.slot
        if self._running and not self._slots.has_room(needed_cells(self._reserved_tokens), origin, shared):
            return False
        # A stored block is loaded whole before the part that matches is kept.
        cells = needed_cells(0) + self._context.family.grid
        with self._failing_alone(generation):
            if not self._running:
                self._context.use_adapters(generation.request.adapters)
            generation.slot = self._slots.acquire(generation.tokens, generation.scope, source, shared)
            self._waiting.remove(generation)
            self._running.append(generation)
            prompts = [generation.tokens, *self._next_prompts()]
            self._slots.make_room(cells, prompts)
            if not self._context.has_flash_attention:
                # Plain attention computes over every cell in use, masked or not.
                self._slots.evict_unrelated(prompts)
            self._free_cells = 0
            generation.start(generation.slot)
            self._settle(generation)
        return True

    def _decode_media(self) -> None:
        """A chunk takes a batch of its own, so each step has at most one."""
        encoding: list[Future[Payload]] = []
        for generation in self._running:
            if chunk := generation.next_media:
                generation.encoding = generation.encoding or self._encode(chunk, generation)
                if generation.encoding.done():
                    with self._failing_alone(generation):
                        self._decode_chunk(generation, chunk, generation.encoding.result())
                    return
                encoding.append(generation.encoding)
        if encoding and len(encoding) == len(self._running):
            wait(encoding[:1], _ENCODER_WAIT_SECONDS)

    def _encode(self, chunk: MediaChunk, generation: Generation) -> Future[Payload]:
        """It can take seconds, so streams go on beside it."""
        future: Future[Payload] = Future()

        def encode() -> None:
            try:
                with self._model.in_use():
                    future.set_result(
                        chunk.encode(
                            generation.request.namespace, None if generation.leaves_no_trace else generation.writer
                        )
                    )
            except Exception as error:
                future.set_exception(error)

        if self._step_seconds:
            threading.Thread(target=encode, name="llamakv-encoder").start()
        else:
            encode()
        return future

    def _decode_chunk(self, generation: Generation, chunk: MediaChunk, encoding: Payload) -> None:
        slot, started = generation.slot, time.perf_counter()
        self._slots.make_room(chunk.cells, self._next_prompts())
        generation.encoding, self._free_cells = None, 0
        try:
            chunk.decode(encoding, self._context.pointer, slot.memory.sequence, generation.position)
        except FailedStepError as error:
            self._fail_step([generation], error)
            return
        except LlamaKVError:
            if len(self._running) == 1 and not self._slots.evict(()):
                raise
            self._requeue(generation)  # Part of the chunk may be in the slot, so nothing of that can be saved.
            return
        generation.advance(len(chunk.tokens), time.perf_counter() - started)
        self._settle(generation)

    def _decode_text(self) -> None:
        """A token of every reply, and a slice of prefill."""
        replies = {each: each.next_span(1) for each in self._running if each.remaining == 1 and not each.next_media}
        prompt_tokens = sum(each.remaining for each in self._prefilling())
        if not prompt_tokens:
            self._slices_in_a_row = 0
            self._decode(replies | self._drafted(list(replies)), has_only_replies=True)
            return
        room = self._slice_tokens(has_replies=bool(replies))
        if prompt_tokens < _TILE_TOKENS // 2 or not self._context.has_flash_attention:
            self._slices_in_a_row = 0
            self._decode(replies | self._next_slice(min(room, self._context.step_tokens - len(replies))))
            return
        # Flash attention keeps to each sequence's own cells only in a batch of equal spans, so mixing is slow.
        if self._step_seconds and prompt_tokens > (_MOST_SLICES_IN_A_ROW - self._slices_in_a_row) * room:
            self._slices_in_a_row = 0
            self._decode(replies)
        self._slices_in_a_row += 1
        self._decode(self._next_slice(room))

    def _drafted(self, replies: list[Generation]) -> dict[Generation, TokenSpan]:
        """Drafts take only cells that are free, and never the room of a prefix that is kept for later."""
        most = self._context.rollback_tokens
        drafters = {each: each.drafter for each in replies if each.drafter and most and each.reply.token_count}
        wanted = [(drafter, each.tokens, min(most, each.tokens_left - 1)) for each, drafter in drafters.items()]
        if drafters and self._free_cells < MOST_ROWS:
            self._free_cells = self._slots.make_room(0, ())
        drafts = self._drafts.choose(wanted, int(min(MOST_ROWS, self._free_cells)), len(replies))
        return {each: each.drafted_span(draft) for each, draft in zip(drafters, drafts, strict=True) if draft}

    def _decode(self, batch: dict[Generation, TokenSpan], *, has_only_replies: bool = False) -> None:
        if not batch:
            return
        count = sum(len(span.tokens) for span in batch.values())
        if self._free_cells < count:
            self._free_cells = self._slots.make_room(count, self._next_prompts())
        # That count leaves out sliding windows, so llama.cpp has the last word.
        has_room = self._free_cells >= count or len(self._running) == 1
        self._free_cells -= count
        started = time.perf_counter()
        try:
            has_room = has_room and self._context.batch.decode(list(batch.values()))
        except RuntimeError as error:
            self._fail_step(list(batch), error)
            return
        if not has_room:
            self._make_room()
            return
        seconds = time.perf_counter() - started
        plain_seconds = self._drafts.record(len(batch), count, seconds) if has_only_replies else seconds
        if count - len(batch) >= _MIN_SLICE_TOKENS // 2 and not has_only_replies:
            self._tokens_per_second = count / seconds
        output = 0
        for generation, span in batch.items():
            with self._failing_alone(generation):
                if has_only_replies and len(span.tokens) > 1:
                    extra_seconds = (seconds - plain_seconds) * (len(span.tokens) - 1) / (count - len(batch))
                    generation.check_draft(self._context.batch, span, output, extra_seconds, plain_seconds / len(batch))
                else:
                    generation.advance(len(span.tokens), seconds * len(span.tokens) / count)
                    generation.read_logits(self._context.batch, span, output)
                self._settle(generation)
            output += len(span.tokens)

    def _prefilling(self) -> list[Generation]:
        return [generation for generation in self._running if generation.remaining > 1 and not generation.next_media]

    def _slice_tokens(self, *, has_replies: bool) -> int:
        if self._step_seconds is None:
            return self._context.step_tokens
        if not self._has_overlap and self._running[0].request.is_repeatable:
            # The clock must not decide where its prompt is split. A GPU needs large batches, and is quick with them.
            return (
                self._context.step_tokens if self._model.is_offloaded else min(self._context.step_tokens, _TILE_TOKENS)
            )
        tokens = int(self._tokens_per_second * self._step_seconds)
        if has_replies and 0 < tokens < _TILE_TOKENS:
            return max(tokens, _MIN_SLICE_TOKENS)
        return min(self._context.step_tokens, max(1, tokens // _TILE_TOKENS) * _TILE_TOKENS)

    def _next_slice(self, room: int) -> dict[Generation, TokenSpan]:
        if not room:
            return {}
        prefilling, batch = self._prefilling(), {}
        self._slices += 1
        if self._step_seconds and self._slices % 2:
            # Short prompts need not wait for long ones, nor long ones for an endless run of short ones.
            prefilling.sort(key=lambda generation: generation.remaining)
        if any(generation.is_scoring for generation in prefilling):
            room = min(room, MAX_SCORED_TOKENS)
        for generation in prefilling:
            if room:
                batch[generation] = generation.next_span(room)
                room -= len(batch[generation].tokens)
        return batch

    def _settle(self, generation: Generation) -> None:
        """After its slot has changed: end the request, or store what is due."""
        if generation.reply.finish_reason or not generation.remaining:
            self._finish(generation, generation.reply.finish_reason or "length")
            return
        if generation.is_staging and generation.position >= generation.reuse_limit:
            if not self._has_overlap:
                generation.save(everything=True)
                self._running.remove(generation)
                self._slots.release(generation.slot, keep=True)
                self._staged.append(generation)
                self._is_crowded = False
                return
            generation.is_staging = False
        generation.save(at_branch=self._keep_branch(generation))

    def _keep_branch(self, generation: Generation) -> bool:
        """Set its state aside if others go on from here. A dense model can fork anywhere, so it needs none."""
        at_branch = generation.position in generation.branches and self._context.family.name != "dense"
        if at_branch:
            self._slots.keep_branch(generation.slot)
        return at_branch

    def _make_room(self) -> None:
        """The cells ran out. Idle slots go first, and then the youngest request is preempted into the cache."""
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

    def _requeue(self, generation: Generation) -> None:
        self._running.remove(generation)
        self._slots.release(generation.slot, keep=False)
        self._waiting.appendleft(generation)
        generation.encoding, self._is_crowded = None, True

    def _finish(self, generation: Generation, reason: FinishReason) -> None:
        if generation in self._running:
            self._keep_branch(generation)
            generation.save(everything=True)
        generation.finish(reason)
        self._remove(generation, keep=True)

    def _fail(self, generation: Generation, error: Exception) -> None:
        self._events.append((generation.request, Failed(error)))
        self._remove(generation, keep=False)

    def _fail_step(self, generations: list[Generation], error: Exception) -> None:
        """Fails the requests of a step that could not be computed. The others go on in a new context.

        After one failed step, Metal refuses every later one in that context.
        """
        for generation in generations:
            self._fail(generation, error)
        for generation in reversed(self._running.copy()):
            self._requeue(generation)
        self._context.close()
        self._context = self._model.new_context(self._sequences)
        self._slots, self._free_cells, self._is_crowded = Slots(self._context), 0, False

    def _remove(self, generation: Generation, *, keep: bool) -> None:
        del self._generations[generation.request]
        self._groups -= Counter([_group_of(generation.request)])
        if generation in self._running:
            self._running.remove(generation)
            self._slots.release(generation.slot, keep=keep)
            self._is_crowded, self._stuck_at = False, None
        elif generation in self._staged:
            self._staged.remove(generation)
        else:
            self._waiting.remove(generation)

    def _next_prompts(self) -> list[Tokens]:
        return [generation.tokens for generation in islice(self._waiting, self._parallel)]

    @contextmanager
    def _failing_alone(self, generation: Generation) -> Iterator[None]:
        """Work for one request, with its namespace's memos. An error fails that request alone."""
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
