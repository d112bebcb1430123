"""Running requests window by window, and handing back each result as soon as it is finished."""

import random
import time
import uuid
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import cast

from llama_cpp import Llama

from llamakv.batching.limits import DEFAULT_PARALLEL
from llamakv.batching.planning import plan
from llamakv.batching.row import Result, Row, checked_result, error_result
from llamakv.batching.scheduler import Scheduler
from llamakv.batching.task import CacheLink, Storing
from llamakv.batching.windows import Requests, Window, read_windows
from llamakv.caches.value_store import MISSING
from llamakv.errors import LlamaKVError
from llamakv.llama.handle import current_seed
from llamakv.llama.prompts import Arguments
from llamakv.llama.shared_context import SharedContext, max_sequences
from llamakv.prefix.memory import Family
from llamakv.prefix.stats import Counters
from llamakv.wrapper.llama import CachedLlama, arguments_for, session_of
from llamakv.wrapper.replay import ResultSlot, replayable_request

_MIN_PREFIX_SEQUENCES = 6


def run_unordered(
    llm: CachedLlama, requests: Requests, *, parallel: int = DEFAULT_PARALLEL, store: Storing = "shared"
) -> Iterator[tuple[int, Result]]:
    """Yields each request's index and result. A window's rows all finish before the next is read."""
    if not isinstance(parallel, int) or parallel < 1:
        raise LlamaKVError(f"parallel is {parallel!r}; give a whole number of at least 1")
    if store not in ("shared", "all", "none"):
        raise LlamaKVError(f'store is {store!r}; give "shared", "all" or "none"')
    return _Job(llm, parallel, store).run(requests)


class _Job:
    def __init__(self, llm: CachedLlama, parallel: int, storing: Storing) -> None:
        self._llm = llm
        self._session = session_of(llm)
        self._parallel = parallel
        self._storing = storing
        self._is_private = self._session.is_private
        self._context: SharedContext | None = None

    def run(self, requests: Requests) -> Iterator[tuple[int, Result]]:
        try:
            for window in read_windows(self._llm, self._watched(requests)):
                yield from window.errors
                for rows in window.by_adapters():
                    for row, result in self._run_group(rows, window):
                        yield row.index, result if "error" in result else checked_result(row, result)
            self._llm.set_seed(random.Random(current_seed(self._llm)).randrange(2**32))
        finally:
            if self._context:
                self._context.close()
            self._session.store.start_writing()

    def _run_group(self, rows: list[Row], window: Window) -> Iterator[tuple[Row, Result]]:
        together, family = [], self._session.family
        for row in sorted(rows, key=lambda row: row.tokens.tobytes()):
            if row.completion is None or family is None:
                yield row, self._session.locked(partial(self._run_alone, row))
            elif stored := self._replay(row):
                yield row, stored
            else:
                together.append(row)
        if together and family:
            most_rows = self._parallel if window.is_full else len(window.rows)
            self._context = self._context or self._open_context(family, most_rows)
            yield from self._run_together(together, self._context)

    def _open_context(self, family: Family, most_rows: int) -> SharedContext:
        # A recurrent model's state is allocated for every sequence, so a small job asks for few.
        available = max_sequences(self._llm)
        self._parallel = min(self._parallel, most_rows, available - _MIN_PREFIX_SEQUENCES)
        sequences = min(available, self._parallel + max(_MIN_PREFIX_SEQUENCES, self._parallel // 2))
        return self._session.locked(lambda: SharedContext(self._llm, family, sequences), queue=False)

    def _run_together(self, rows: list[Row], context: SharedContext) -> Iterator[tuple[Row, Result]]:
        session, adapters, counters = self._session, rows[0].adapters, Counters()
        identity = session.model.under(adapters)
        link = CacheLink(session.store, identity, session.handle.vocabulary, self._storing_now, counters)
        scheduler = Scheduler(self._llm, context, link, plan(rows), self._parallel)
        # The job has a context of its own, so it need not wait for streams on the Llama's.
        session.locked(lambda: context.use_adapters(adapters), queue=False)
        try:
            while scheduler.has_work:
                for row, result in session.locked(scheduler.advance, queue=False):
                    if usage := result.get("usage"):
                        counters.add(
                            Counters(1, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])
                        )
                        if slot := self._result_slot(row):
                            slot.put(result, private=self._storing_now() == "none")
                    yield row, result
        finally:
            if identity and not self._is_private:
                session.count(identity, counters)

    def _run_alone(self, row: Row) -> Result:
        llm, session, usual_adapters = self._llm, self._session, self._session.adapters
        arguments: Arguments = row.request.arguments | {"seed": row.seed}
        create = llm.create_chat_completion if row.request.is_chat else llm.create_completion
        try:
            with llm.kv.private() if self._storing_now() == "none" else nullcontext():
                session.use_adapters(row.adapters)
                return cast(Result, create(**arguments))
        except Exception as error:
            return error_result(error)
        finally:
            session.use_adapters(usual_adapters)

    def _storing_now(self) -> Storing:
        """Once any part of a job has run inside `private()`, the rest of it stores nothing either."""
        self._is_private |= self._session.is_private
        return "none" if self._is_private else self._storing

    def _watched(self, requests: Requests) -> Requests:
        for request in requests:
            self._storing_now()
            yield request

    def _result_slot(self, row: Row) -> ResultSlot | None:
        if not self._session.settings.results:
            return None
        request = replayable_request(self._llm, arguments_for(Llama.create_completion, (), row.completion or {}))
        form = [row.request.is_chat, *map(row.request.arguments.get, ("tool_choice", "function_call"))]
        return ResultSlot.of(self._session, request | {"batch": form}, row.adapters) if request else None

    def _replay(self, row: Row) -> Result | None:
        slot = self._result_slot(row)
        stored = slot.get(private=self._storing_now() == "none") if slot else MISSING
        if stored is MISSING:
            return None
        stored["usage"]["prompt_tokens_details"]["cached_tokens"] = stored["usage"]["prompt_tokens"]
        return dict(stored, id=f"{stored['id'].partition('-')[0]}-{uuid.uuid4()}", created=int(time.time()))
