"""The path of one prompt: restore what is stored, decode the rest, and save it on the way."""

import time
from collections.abc import Callable, Sequence

from llamakv.llama.handle import LlamaHandle
from llamakv.llama.prompts import Prompt
from llamakv.prefix.checkpoints import CheckpointSchedule
from llamakv.prefix.identity import Identity
from llamakv.prefix.matching import PrefixKeys, matched_length
from llamakv.prefix.recording import Recorder
from llamakv.prefix.restoring import RestorePlan, restore, reusable_length, rewind
from llamakv.prefix.tokens import Tokens
from llamakv.store.store import Store
from llamakv.wrapper.call import Call
from llamakv.wrapper.live import LiveContext

# A prefill that is watched, or can be stopped, starts with small steps and doubles them while they are this quick.
_WATCHED_STEP = (64, 0.5)
_STOPPABLE_STEP = (8, 0.05)

Progress = Callable[[int, int], None]


class Prefiller:
    def __init__(
        self,
        handle: LlamaHandle,
        live: LiveContext,
        store: Store,
        identity: Callable[[bool], Identity | None],
        report_progress: Progress | None,
    ) -> None:
        """`identity(wait)` gives None when there is none, or without `wait`, while it is still being hashed."""
        self._handle = handle
        self._live = live
        self._store = store
        self._identity = identity
        self._is_watched = report_progress is not None
        self._report_progress = report_progress or (lambda done, total: None)
        self._family = live.memory.family

    def prepare(self, call: Call, prompt: Prompt, limit: int) -> RestorePlan:
        """Make the context hold `prompt`, reusing at most `limit` tokens of it."""
        live, started = self._live, time.perf_counter()
        call.may_save = not call.private and self._store.accepts_entries
        call.recorder = None
        limit = min(limit, self._handle.llm.n_ctx())
        if call.needs_prompt_logits:
            limit = min(limit, live.scored)
        if live.keeps_foreign_state(prompt.tokens, limit, continues=call.continues):
            call.may_save = False
            # What a chat handler decoded itself, just now, was not cached.
            reused = 0 if live.origin == "unknown" and not call.continues else len(live.tokens)
            plan = RestorePlan(reused, reused)
        else:
            plan = self._restore(call, prompt.tokens, limit)
        live.holds_private_tokens = call.private
        if not call.has_begun:
            stats = call.stats
            stats.prompt_tokens, stats.cached_tokens, stats.live_tokens = len(prompt.tokens), plan.length, plan.kept
            stats.ram_tokens, stats.disk_tokens = plan.tokens_from("ram"), plan.tokens_from("disk")
            stats.restore_seconds = time.perf_counter() - started
            call.has_begun = True
        self.decode_to(call, prompt, self._schedule(call, prompt.tokens, plan))
        return plan

    def decode_to(self, call: Call, prompt: Prompt, schedule: CheckpointSchedule | None = None) -> None:
        """Saves come before decodes: a sliding window recycles cells, and a failed save empties the context."""
        live, llm = self._live, self._handle.llm
        batch = llm.context_params.n_ubatch if self._family.window else llm.n_batch
        step, quick_seconds = _STOPPABLE_STEP if call.should_stop else _WATCHED_STEP if self._is_watched else (batch, 0)
        step = min(step, batch)
        first = len(live.tokens)
        while len(live.tokens) < len(prompt.tokens) and not (call.should_stop and call.should_stop()):
            self.save_due(call, checkpoint=schedule is not None and schedule.is_due(len(live.tokens)))
            start, started = len(live.tokens), time.perf_counter()
            self._report_progress(max(0, start - first), len(prompt.tokens) - first)
            if start in prompt.media:
                live.decode_media(prompt)
            else:
                stops = [start + step, len(prompt.tokens), *(position for position in prompt.media if position > start)]
                end = min(*stops, schedule.next_stop(start)) if schedule else min(stops)
                live.decode(prompt.tokens[start:end].tolist())
            seconds = time.perf_counter() - started
            call.stats.prefill_seconds += seconds
            call.decoded_tokens += len(live.tokens) - start
            step = min(batch, step * 2) if seconds < quick_seconds else step
        if len(live.tokens) > first:
            self._report_progress(len(live.tokens) - first, len(prompt.tokens) - first)

    def extend(self, call: Call, tokens: Sequence[int], evaluate: Callable[[Sequence[int]], None]) -> None:
        """Decode generated tokens. They stay in one batch, because a draft needs the logits of each."""
        live = self._live
        if self._handle.llm.n_tokens != len(live.tokens):
            live.follow_rewind()
        before = live.tokens
        self.save_due(call)
        if len(live.tokens) < len(before):
            self.decode_to(call, call.prompt_for(before))
        live.decode(tokens, evaluate)

    def save_due(self, call: Call, *, checkpoint: bool = False) -> None:
        length = len(self._live.tokens)
        if not call.may_save or not (checkpoint or length >= self._family.grid):
            return
        # A dense context keeps all its cells, so its saves can wait until the weights are hashed.
        recorder = self._recorder(call, wait=self._family.name != "dense")
        if recorder and (checkpoint or recorder.has_full_block(length)):
            self._save(call, recorder, tail=False, checkpoint=checkpoint)

    def save_rest(self, call: Call, *, wait: bool) -> None:
        if call.may_save and (recorder := self._recorder(call, wait=wait)):
            # The end of a prompt has a checkpoint just before it, which serves a repeat as well.
            checkpoint = call.is_warming or len(self._live.tokens) != call.stats.prompt_tokens
            self._save(call, recorder, tail=True, checkpoint=checkpoint)
            call.may_save = False

    def _restore(self, call: Call, prompt: Tokens, limit: int) -> RestorePlan:
        live, memory = self._live, self._live.memory
        identity = self._identity(call.is_pinning)
        recorder = self._new_recorder(call, identity) if identity and call.may_save else None
        try:
            if identity and not call.needs_prompt_logits:
                keys = PrefixKeys(identity.key, prompt)
                plan = live.move_to(prompt, lambda: restore(memory, live.tokens, self._store, keys, limit))
                if recorder:
                    recorder.start_from(plan, prompt)
                return plan
        except Exception as error:
            self._warn("restore", error)
        length = reusable_length(memory, live.tokens, prompt, limit)
        plan = live.move_to(prompt, lambda: rewind(memory, live.tokens, length))
        if recorder:
            recorder.start_from(plan, prompt)
        return plan

    def _schedule(self, call: Call, prompt: Tokens, plan: RestorePlan) -> CheckpointSchedule | None:
        if self._family.rewinds or not call.may_save:
            return None
        message_starts = self._handle.vocabulary.message_starts(prompt)
        return CheckpointSchedule(self._live.memory, prompt, plan.length, matched_length(plan.pieces), message_starts)

    def _new_recorder(self, call: Call, identity: Identity) -> Recorder:
        describe = self._handle.vocabulary.describe
        call.recorder = Recorder(self._live.memory, self._store, identity, describe, exact=call.is_pinning)
        return call.recorder

    def _recorder(self, call: Call, *, wait: bool) -> Recorder | None:
        if call.recorder is None and (identity := self._identity(wait)):
            self._new_recorder(call, identity).start_from(RestorePlan(0, 0), self._live.tokens)
        return call.recorder

    def _save(self, call: Call, recorder: Recorder, *, tail: bool, checkpoint: bool) -> None:
        live, started = self._live, time.perf_counter()
        if call.private or not live.can_be_saved:
            call.may_save = False
            return
        try:
            live.guarded(lambda: recorder.save(live.tokens, tail=tail, checkpoint=checkpoint))
        except Exception as error:
            call.may_save = False
            self._warn("save", error)
        if call.is_pinning:
            self._store.flush()
        call.stats.save_seconds += time.perf_counter() - started

    def _warn(self, step: str, error: Exception) -> None:
        self._store.faults.warn(step, f"could not {step} a prefix ({error!r}); decoding it instead")
