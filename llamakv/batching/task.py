"""A planned step while it has a sequence: restoring it from the store, and saving it there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from llamakv.batching.planning import Step
from llamakv.batching.reply import Reply
from llamakv.llama.handle import Vocabulary
from llamakv.llama.memory import SharedMemory
from llamakv.prefix.checkpoints import CheckpointSchedule
from llamakv.prefix.identity import Identity
from llamakv.prefix.matching import PrefixKeys, matched_length
from llamakv.prefix.recording import Recorder
from llamakv.prefix.restoring import restore
from llamakv.prefix.stats import Counters
from llamakv.prefix.tokens import Tokens, as_tokens
from llamakv.store.store import Store

Storing = Literal["shared", "all", "none"]

# Rows that happen to begin a question alike share too little to be worth a file.
_MIN_STORED_TOKENS = 16
# Room is set aside for this much of an answer. A row that outgrows it can be set back, but never fails.
_RESERVED_REPLY_TOKENS = 256


@dataclass(frozen=True)
class CacheLink:
    store: Store
    identity: Identity | None
    vocabulary: Vocabulary
    storing: Callable[[], Storing]
    """Asked each time, since `private()` can begin in the middle of a job."""
    counters: Counters


class Task:
    def __init__(self, step: Step, parent: "Task | None") -> None:
        self.step = step
        self.parent = parent
        self.reply: Reply | None = None
        self.memory: SharedMemory | None = None
        self.position = 0
        self.shares_with: Task | None = None
        """The task whose cells this one's sequence begins with."""
        self.unborn_children = step.children
        self.is_done = False
        self.was_set_back = False
        self.unclaimed_tokens = 0
        """Prompt tokens that were decoded here, and that no finished row has reported yet."""
        self._recorder: Recorder | None = None
        self._schedule: CheckpointSchedule | None = None

    @property
    def length(self) -> int:
        return len(self.step.tokens) + (len(self.reply.tokens) if self.reply else 0)

    def tokens(self) -> Tokens:
        return np.concatenate([self.step.tokens, as_tokens(self.reply.tokens)]) if self.reply else self.step.tokens

    def own_cells(self, shared_with: "Task | None") -> int:
        row = self.step.row
        reserved = len(self.step.tokens) + min(row.max_tokens, _RESERVED_REPLY_TOKENS) if row else 0
        return max(self.length, reserved) - (shared_with.length if shared_with else 0)

    def next_tokens(self, at_most: int) -> list[int]:
        prompt = self.step.tokens
        if self.reply and self.position >= len(prompt):
            return self.reply.tokens[self.position - len(prompt) :][:at_most]
        end = min(self.position + at_most, self._schedule.next_stop(self.position) if self._schedule else len(prompt))
        tokens: list[int] = prompt[self.position : end].tolist()
        return tokens

    def start(self, memory: SharedMemory, source: "Task | None", link: CacheLink) -> None:
        """Take over the cells of `source`, then whatever more the store has."""
        self.memory, self.shares_with = memory, source
        self.position, self._recorder, self._schedule = 0, None, None
        if source and source.memory:
            memory.fork_from(source.memory)
            self.position = source.length
        if link.identity is None:
            return
        try:
            self._restore(memory, link, link.identity)
        except Exception as error:
            link.store.faults.warn("restore", f"could not restore a prefix ({error!r}); decoding it instead")
            memory.clear()
            self.position, self.shares_with = 0, None

    def advance(self, count: int, link: CacheLink) -> None:
        self.unclaimed_tokens += max(0, min(count, len(self.step.tokens) - self.position))
        self.position += count
        if self._recorder:
            is_in_prompt = self.position < len(self.step.tokens)
            checkpoint = is_in_prompt and self._schedule is not None and self._schedule.is_due(self.position)
            if checkpoint or self._recorder.has_full_block(self.position):
                self.save(link, tail=False, checkpoint=checkpoint)

    def save(self, link: CacheLink, *, tail: bool, checkpoint: bool) -> None:
        """An export touches only the spare sequence, so a failed one costs the row nothing."""
        if self._recorder is None or link.storing() == "none":
            return
        try:
            self._recorder.save(self.tokens()[: self.position], tail=tail, checkpoint=checkpoint)
        except Exception as error:
            self._recorder = None
            link.store.faults.warn("save", f"could not save a prefix ({error!r})")

    def claim_decoded_tokens(self) -> int:
        """What was decoded for this row. A shared prefix counts for the first row that finishes on it."""
        claimed = 0
        task: Task | None = self
        while task:
            claimed, task.unclaimed_tokens = claimed + task.unclaimed_tokens, 0
            task = task.parent
        return min(claimed, len(self.step.tokens))

    def _restore(self, memory: SharedMemory, link: CacheLink, identity: Identity) -> None:
        tokens, is_row = self.tokens(), self.step.row is not None
        keys = PrefixKeys(identity.key, tokens)
        plan = restore(memory, tokens[: self.position], link.store, keys, len(tokens) - is_row)
        if plan.kept < self.position:
            self.shares_with = None
        self.position = plan.length
        link.counters.ram_tokens += plan.tokens_from("ram")
        link.counters.disk_tokens += plan.tokens_from("disk")
        is_shared = not is_row and len(tokens) - self.step.start >= _MIN_STORED_TOKENS
        storing = link.storing()
        saves = link.store.accepts_entries and (storing == "all" or (storing == "shared" and is_shared))
        if not saves and (storing == "none" or plan.length == plan.kept):
            return
        recorder = Recorder(memory, link.store, identity, link.vocabulary.describe)
        recorder.start_from(plan, tokens)
        self._recorder = recorder if saves else None
        if saves and not memory.family.rewinds:
            prompt, starts = self.step.tokens, link.vocabulary.message_starts(self.step.tokens)
            self._schedule = CheckpointSchedule(
                memory, prompt, plan.length, matched_length(plan.pieces), starts, repeats=is_row
            )
