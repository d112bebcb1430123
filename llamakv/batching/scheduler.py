"""The decode loop: which tasks hold a sequence, and which of their tokens go into each batch."""

import time
from collections import deque
from itertools import islice

from llama_cpp import Llama

from llamakv.batching.planning import Step
from llamakv.batching.reply import Reply
from llamakv.batching.row import Result, Row, error_result
from llamakv.batching.task import CacheLink, Task
from llamakv.llama.shared_context import SharedContext, Span

Finished = tuple[Row, Result]


class Scheduler:
    def __init__(self, llm: Llama, context: SharedContext, link: CacheLink, steps: list[Step], parallel: int) -> None:
        self._llm = llm
        self._context = context
        self._link = link
        self._parallel = parallel
        tasks: dict[Step, Task] = {}
        for step in steps:
            tasks[step] = Task(step, tasks[step.parent] if step.parent else None)
        self._queue = deque(tasks.values())
        self._running: list[Task] = []
        self._held: list[Task] = []
        """Finished prefixes whose children have not all started."""
        self._free = list(context.memories)
        self._is_crowded = False
        self._finished: list[Finished] = []

    @property
    def has_work(self) -> bool:
        return bool(self._queue or self._running)

    def advance(self) -> list[Finished]:
        """Fill the free places, decode one batch, and return the rows that finished."""
        self._admit()
        if self._running:
            self._decode()
        finished, self._finished = self._finished, []
        return finished

    def _admit(self) -> None:
        """Rows that wait for their prefix keep a place, so that later prefixes do not crowd them out."""
        places = self._parallel - sum(task.step.row is not None for task in self._running)
        for task in list(islice(self._queue, 0 if self._is_crowded and self._running else 2 * self._parallel)):
            if places <= 0:
                break
            places -= task.step.row is not None
            if task.parent and not task.parent.is_done:
                continue
            if not self._has_room_for(task):
                if self._running:
                    break
                self._release_prefixes_for(task)
            self._queue.remove(task)
            self._start(task)

    def _source_of(self, task: Task) -> Task | None:
        source = task.parent
        while source and source not in self._held:
            source = source.parent
        return source

    def _has_room_for(self, task: Task) -> bool:
        if not self._free or not self._context.memories[0].family.has_ranges:
            return bool(self._free)
        holders: set[Task] = set()
        for each in (*self._running, *self._held):
            holder: Task | None = each
            while holder and holder not in holders:
                holders.add(holder)
                holder = holder.shares_with
        used = sum(holder.own_cells(holder.shares_with) for holder in holders)
        return used + task.own_cells(self._source_of(task)) <= self._context.cells

    def _release_prefixes_for(self, task: Task) -> None:
        """Nothing runs, so held prefixes are all that is in the way. Their rows will restore or decode them."""
        for held in [held for held in reversed(self._held) if held is not self._source_of(task)]:
            if not self._has_room_for(task):
                self._release(held)

    def _start(self, task: Task) -> None:
        row, source, started = task.step.row, self._source_of(task), time.perf_counter()
        try:
            if row and row.completion is not None and task.reply is None:
                task.reply = Reply(self._llm, self._link.vocabulary, row, row.completion)
        except Exception as error:
            if row:
                self._finished.append((row, error_result(error)))
        else:
            self._running.append(task)
            task.start(self._free.pop(), source, self._link)
            self._link.counters.restore_seconds += time.perf_counter() - started
        if task.parent and not task.was_set_back:
            task.parent.unborn_children -= 1
            if source is task.parent and not source.unborn_children:
                self._release(source)
        if row is None and task.position == task.length:
            self._hold(task)

    def _decode(self) -> None:
        # Rows that generate come first, so that a long prefill never stalls them.
        tasks, spans, room = [], [], self._context.step_tokens
        for task in sorted(self._running, key=lambda task: task.length - task.position > 1):
            if room and task.memory:
                tokens = task.next_tokens(room)
                wants_logits = task.reply is not None and task.position + len(tokens) == task.length
                tasks.append(task)
                spans.append(Span(task.memory.sequence, task.position, tokens, wants_logits))
                room -= len(tokens)
        started = time.perf_counter()
        outputs = self._context.decode(spans)
        if outputs is None:
            self._make_room()
            return
        prompt_tokens = sum(len(s.tokens) for t, s in zip(tasks, spans, strict=True) if s.position < len(t.step.tokens))
        share = prompt_tokens / (self._context.step_tokens - room)
        self._link.counters.prefill_tokens += prompt_tokens
        self._link.counters.prefill_seconds += share * (time.perf_counter() - started)
        for task, span, output in zip(tasks, spans, outputs, strict=True):
            task.advance(len(span.tokens), self._link)
            if span.wants_logits:
                self._sample(task, output)
            elif task.position == task.length:
                self._hold(task)

    def _sample(self, task: Task, output: int) -> None:
        row, reply = task.step.row, task.reply
        if row is None or reply is None:
            return
        try:
            reply.sample(self._context, output)
            if reply.finish_reason is None:
                return
            task.save(self._link, tail=True, checkpoint=True)
            result = reply.result(len(row.tokens) - task.claim_decoded_tokens())
        except Exception as error:
            result = error_result(error)
        self._finished.append((row, result))
        self._release(task)
        task.reply, self._is_crowded = None, False

    def _hold(self, task: Task) -> None:
        task.save(self._link, tail=True, checkpoint=True)
        task.is_done = True
        self._running.remove(task)
        self._held.append(task)

    def _make_room(self) -> None:
        """The cells ran out. The youngest task goes back to the queue, and keeps its answer so far."""
        if len(self._running) > 1:
            task = self._running[-1]
            self._release(task)
            task.was_set_back, self._is_crowded = True, True
            self._queue.appendleft(task)
        elif self._held:
            self._release(self._held[-1])
        else:
            raise RuntimeError("llama.cpp found no room for one row in an empty context")

    def _release(self, task: Task) -> None:
        (self._held if task in self._held else self._running).remove(task)
        if task.memory:
            task.memory.clear()
            self._free.append(task.memory)
            task.memory = None
