"""The one policy for restoring a prompt and storing what is new, under both the engine and the wrapper."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys, matched_length
from llamakv.cache.prefix.memory import MAX_GRID, MemoryFamily, SequenceMemory
from llamakv.cache.prefix.record import CheckpointSchedule, Recorder, WriteOrigin
from llamakv.cache.prefix.restore import RestorePlan, restore, reusable_length, rewind
from llamakv.cache.prefix.segment_header import TokenReader
from llamakv.cache.prefix.stats import CallStats, Counters
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, edge_before
from llamakv.cache.store.store import Store

EVERYTHING = sys.maxsize


@dataclass(frozen=True)
class CachePolicy:
    identity: Callable[[bool], Identity | None]
    """None if the model has none, or, unless the argument says to wait, while its weights are still being hashed."""
    reuse_limit: int
    """The most tokens that may go undecoded. KV has no logits, so this is usually all but the last."""
    writer: WriteOrigin
    reads: bool = True
    """Without this, only what the sequence holds is reused."""
    is_private: bool = False
    """Leave no trace in the store."""
    store_limit: int = EVERYTHING
    is_warming: bool = False
    """No reply follows, so later prompts will go on from this one's very end."""
    is_pinning: bool = False
    branches: tuple[int, ...] = ()
    """Positions that get a checkpoint, beside the usual ones."""


class PrefixCache:
    def __init__(self, store: Store, reader: TokenReader) -> None:
        self.store = store
        self.reader = reader
        self.counters_by_identity: dict[str, Counters] = {}

    def open(self, memory: SequenceMemory, held: Tokens, prompt: Tokens, policy: CachePolicy) -> "OpenPrefix":
        """Bring a sequence that holds `held` to the longest prefix of `prompt` that needs no decoding."""
        return OpenPrefix(self, memory, held, prompt, policy)

    def stored_length(self, identity: Identity | None, family: MemoryFamily, prompt: Tokens, at_most: int) -> int:
        """Returns how many tokens of `prompt` could be restored into an empty sequence. Nothing is read but headers."""
        if identity is None:
            return 0
        return Matcher(self.store, PrefixKeys(identity.key, prompt)).resumable_length(family, at_most)

    def count(self, identity_key: str, counters: Counters) -> None:
        self.counters_by_identity.setdefault(identity_key, Counters()).add(counters)
        self.store.count(identity_key, vars(counters))


class OpenPrefix:
    """Follows one sequence as it grows. No fault of the cache is raised: it costs a miss.

    Whoever decodes ends each batch by `next_stop`, and calls `advance` before any other decode or restore in the
    context, because a sliding window recycles cells.
    """

    def __init__(self, cache: PrefixCache, memory: SequenceMemory, held: Tokens, prompt: Tokens, policy: CachePolicy):
        started = time.perf_counter()
        self._store, self._reader = cache.store, cache.reader
        self._memory = memory
        self._policy = policy
        self._prompt = prompt[: policy.store_limit]
        self._recorder: Recorder | None = None
        self._schedule: CheckpointSchedule | None = None
        self.is_storing = not policy.is_private and self._store.accepts_entries
        self.plan = self._restore(held, prompt)
        self.is_storing &= self._has_news(self.plan) and self.plan.length <= policy.store_limit
        if self.is_storing and not memory.family.rewinds:
            self._schedule = CheckpointSchedule(
                memory,
                self._prompt,
                start=self.plan.length,
                diverged_at=matched_length(self.plan.pieces),
                message_starts=self._reader.message_starts(self._prompt),
                branches=policy.branches,
                repeats=policy.store_limit == EVERYTHING,
            )
        self._restore_seconds = time.perf_counter() - started

    def report(self, stats: CallStats) -> None:
        """Fill in what was reused, and from where."""
        plan = self.plan
        stats.cached_tokens, stats.live_tokens, stats.restore_seconds = plan.length, plan.kept, self._restore_seconds
        stats.ram_tokens, stats.disk_tokens = plan.tokens_from("ram"), plan.tokens_from("disk")

    def divergence(self) -> int | None:
        """Where the prompt leaves a stored one, if both go on for long. Lookups tell no more than a block's worth."""
        last, grid = self.plan.pieces[-1] if self.plan.pieces else None, self._memory.family.grid
        if last is None or last.end == last.segment.end or len(self._prompt) - last.end < MAX_GRID:
            return None
        goes_on = last.segment.end % grid == 0 or last.segment.end - last.end >= MAX_GRID // 2
        return last.end if goes_on and last.end >= self.plan.length else None

    def next_stop(self, position: int) -> int:
        """Where the next checkpoint is wanted."""
        has_stops = self.is_storing and position < len(self._prompt)
        return self._schedule.next_stop(position) if self._schedule and has_stops else EVERYTHING

    def is_due(self, length: int) -> bool:
        """Whether `advance` has anything to do for a sequence of this length."""
        if not self.is_storing:
            return False
        if length >= self._policy.store_limit or self._wants_checkpoint(length) or self._is_before_image(length):
            return True
        family = self._memory.family
        # A dense context keeps all its cells, so its saves can wait until the weights are hashed.
        recorder = self._recorder_now(wait=not family.forks_anywhere) if length >= family.grid else None
        return recorder is not None and recorder.has_full_block(length)

    def advance(self, tokens: Tokens, *, checkpoint: bool = False) -> bool:
        """Store what is due of `tokens`, which the sequence holds. False: a fault emptied the sequence."""
        if len(tokens) >= self._policy.store_limit:
            return self.close(tokens)
        if not (checkpoint or self.is_due(len(tokens))):
            return True
        checkpoint = checkpoint or self._wants_checkpoint(len(tokens))
        return self._save(tokens, tail=self._is_before_image(len(tokens)), checkpoint=checkpoint)

    def close(self, tokens: Tokens) -> bool:
        """Store all of `tokens`, and answer as `advance` does. The sequence may still grow afterwards."""
        limit = self._policy.store_limit
        # The end of a prompt has a checkpoint just before it, which serves a repeat as well.
        is_served = len(tokens) == len(self._prompt) < limit and not self._policy.is_warming
        is_intact = self._save(tokens[:limit], tail=True, checkpoint=len(tokens) <= limit and not is_served)
        self.is_storing &= len(tokens) < limit
        return is_intact

    def _restore(self, held: Tokens, prompt: Tokens) -> RestorePlan:
        memory, policy = self._memory, self._policy
        identity = policy.identity(policy.is_pinning)
        # It is made first, so that it notices the damage that the restore finds.
        recorder = self._new_recorder(identity) if identity and self.is_storing else None
        try:
            if identity and policy.reads:
                plan = restore(memory, held, self._store, PrefixKeys(identity.key, prompt), policy.reuse_limit)
            else:
                plan = rewind(memory, held, reusable_length(memory, held, prompt, policy.reuse_limit))
        except Exception as error:
            self._warn("restore", error)
            plan = rewind(memory, held, 0)
        if recorder and self._has_news(plan):
            recorder.start_from(plan, prompt)
        return plan

    def _has_news(self, plan: RestorePlan) -> bool:
        """Under a limit, whoever computed the shared part has stored it, so those who fork it leave the store alone."""
        return plan.kept < max(plan.length, self._policy.store_limit)

    def _wants_checkpoint(self, length: int) -> bool:
        return self._schedule is not None and length < len(self._prompt) and self._schedule.is_due(length)

    def _is_before_image(self, length: int) -> bool:
        """One that ends the block here, and whose decoding may recycle the block's sliding-window cells."""
        family = self._memory.family
        line = (length // family.grid + 1) * family.grid
        return bool(family.window) and length < len(self._prompt) and edge_before(self._prompt, line) == length

    def _new_recorder(self, identity: Identity) -> Recorder:
        writer, exact = self._policy.writer, self._policy.is_pinning
        self._recorder = Recorder(self._memory, self._store, identity, self._reader, writer, exact=exact)
        return self._recorder

    def _recorder_now(self, *, wait: bool) -> Recorder | None:
        if self._recorder is None and (identity := self._policy.identity(wait)):
            self._new_recorder(identity).start_from(RestorePlan(0, 0), NO_TOKENS)
        return self._recorder

    def _save(self, tokens: Tokens, *, tail: bool, checkpoint: bool) -> bool:
        recorder = self._recorder_now(wait=True) if self.is_storing else None
        if recorder is None:
            self.is_storing = False
            return True
        try:
            recorder.save(tokens, tail=tail, checkpoint=checkpoint)
        except Exception as error:
            self._warn("save", error)
            self.is_storing = False
            self._memory.clear()
            return False
        if checkpoint and self._schedule:
            self._schedule.saved_at = len(tokens)
        if self._policy.is_pinning:
            self._store.flush()
        return True

    def _warn(self, step: str, error: Exception) -> None:
        self._store.faults.warn(step, f"could not {step} a prefix ({error!r}); decoding it instead")
