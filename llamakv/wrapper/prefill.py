"""Decodes a call's tokens in the `Llama`'s own context: restores a cached prefix, prefills the rest, and stores the KV.

`Prefiller` handles the prompt and then each generated token. `Speculator` adds speculative decoding to the latter.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from llamakv.cache.prefix.cache import CachePolicy, OpenPrefix
from llamakv.cache.prefix.restore import RestorePlan, reusable_length, rewind
from llamakv.cache.prefix.tokens import Tokens, as_tokens, common_length
from llamakv.engine.generation import load_options
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.batch import Batch, TokenSpan
from llamakv.llamacpp.handle import Logits, keeps_all_logits, overrides_eval
from llamakv.llamacpp.memory import SoleMemory
from llamakv.llamacpp.prompts import Prompt
from llamakv.model import Model
from llamakv.request import Started
from llamakv.reuse.misses import MissExplainer, has_long_miss
from llamakv.settings import TemplateSettings
from llamakv.speculative import Drafter, DraftPolicy
from llamakv.wrapper.call import LlamaCall
from llamakv.wrapper.live_context import ContextScope, Evaluate, LiveContext

# A prefill that reports progress, or can be stopped, runs in chunks. Each pair is the tokens of the first chunk, and
# the seconds that a chunk must stay under for the next to be twice as long.
_WATCHED_CHUNK = (64, 0.5)
_STOPPABLE_CHUNK = (8, 0.05)
_POLL_SECONDS = 0.01


class Prefiller:
    """The part of a call that decodes: its prompt, and then its generated tokens. New KV goes to the prefix cache."""

    def __init__(self, model: Model, live: LiveContext, scope: ContextScope) -> None:
        self._scope = scope
        self.report_progress: Callable[[int, int], None] | None = None
        """The callback of `llm.kv.progress`, while that block is open."""
        self._model = model
        self._live = live
        self._speculator = Speculator(model, live)
        self._misses = MissExplainer(model, TemplateSettings())

    def prepare(self, call: LlamaCall, prompt: Prompt, limit: int, *, end: int | None = None) -> RestorePlan:
        """Make the context hold `prompt`, or its tokens up to `end`, and return the plan of what was reused.

        At most `limit` tokens skip prefill. The first time for a call, this also fills in its statistics.
        """
        live = self._live
        self._model.check_media_allowed(prompt)
        if self._model.is_exact and call.handler_tokens is not None:
            live.clear()
            raise LlamaKVError("exact mode cannot be had with a chat handler that decodes its prompt itself")
        if self._model.is_exact and live.origin == "loaded":  # Nothing says how that state was computed.
            live.clear()
        call.prefix, call.may_save = None, False
        limit = min(limit, live.scored_tokens if call.needs_prompt_logits else self._model.llm.n_ctx())
        if live.reuse_foreign_state(prompt.tokens, limit, continues=call.continues):
            # What a chat handler has just decoded by itself does not count as cached.
            reused = 0 if live.origin == "unknown" and not call.continues else len(live.tokens)
            plan = RestorePlan(reused, reused)
        else:
            fetched = range(0) if call.has_begun else self._fetch_from_remote(call, prompt.tokens, limit)
            plan = live.move_to(prompt.tokens, lambda: self._open(call, prompt.tokens, limit, fetched).plan)
        live.holds_private_tokens = call.private
        if not call.has_begun:
            stats = call.stats
            stats.prompt_tokens, stats.cached_tokens, stats.live_tokens = len(prompt.tokens), plan.length, plan.kept
            if call.prefix:
                call.prefix.report(stats)
                started = Started(stats, call.prefix.divergence())
                if has_long_miss(started) and not (call.needs_prompt_logits or call.is_warming):
                    self._misses.tell_of(self._scope.identity(wait=False), prompt.tokens, started)
            call.has_begun = True
            if self._can_draft() and not call.is_warming:
                call.drafter = self._model.new_drafter(
                    stats, self._scope.identity(wait=False), is_private=call.private, is_repeatable=call.is_repeatable
                )
        self._decode_to(call, prompt, end=end)
        return plan

    def prepare_repeatably(self, call: LlamaCall, prompt: Prompt) -> None:
        """Make the context hold `prompt` with the same logits as the next call with it will get.

        An engine does the same through `Staging`.

        Rounding depends on how a prompt is split into batches, and on where its cells lie. So a miss first stores all
        but the last token, and then goes on just as a hit does: it loads them, and decodes the last token alone.
        """
        live = self._live
        last = len(prompt.tokens) - 1
        is_stored = self._make_way_for_restore(call, prompt.tokens)
        plan = self.prepare(call, prompt, last, end=last)
        reused = plan.length
        if plan.length < last:
            self.save_rest(call, wait=True)
            is_stored = False
            if live.can_be_saved and len(live.tokens) == last:
                scored_tokens = live.scored_tokens
                is_stored = self._make_way_for_restore(call, prompt.tokens)
                plan = live.move_to(prompt.tokens, lambda: self._open(call, prompt.tokens, last).plan)
                live.scored_tokens = min(scored_tokens, plan.length)  # The rows of `Llama.scores` are still there.
        if is_stored and not prompt.media:
            live.restored_tokens = plan.length
        self._decode_to(call, prompt, reused=reused)

    def _make_way_for_restore(self, call: LlamaCall, prompt: Tokens) -> bool:
        """Return whether the store has all of `prompt` but its last token.

        If it has, drop from the context whatever a restore would not give in just the same cells.
        """
        live, family = self._live, self._live.memory.family
        last = len(prompt) - 1
        if call.needs_prompt_logits:
            return False
        if self._model.cache.stored_length(self._scope.identity(wait=False), family, prompt, last) < last:
            return False
        kept = family.keepable_for_repeat(live.restored_tokens, min(common_length(live.tokens, prompt), last))
        live.move_to(prompt, lambda: rewind(live.memory, live.tokens, kept))
        return True

    def extend(self, call: LlamaCall, tokens: Sequence[int], evaluate: Evaluate) -> None:
        """Append the tokens that the stock `generate` gives to `eval`, after storing any block that is due.

        They stay in one batch, because a `draft_model`'s draft needs the logits of each.
        """
        live = self._live
        llm = self._model.llm
        if llm.n_tokens == call.accepted_length < len(live.tokens):  # `generate` has rejected a draft.
            live.follow_rewind()
        if not llm.n_tokens == live.memory.length() - len(live.draft) == len(live.tokens):
            call.is_edited = True
            live.sync()
        before = live.tokens
        self.save_due(call)
        if len(live.tokens) < len(before):  # A failed save has emptied the context.
            self._decode_to(call, call.prompt_for(before))
        if call.drafter and len(tokens) == 1 and live.origin == "ours" and not call.is_edited:
            most = call.max_tokens - call.stats.completion_tokens - 1
            self._speculator.append(call.drafter, tokens[0], most, lambda: live.decode(tokens, evaluate))
        else:
            live.drop_draft()
            live.decode(tokens, evaluate)

    def save_due(self, call: LlamaCall, *, may_be_edited: bool = True) -> None:
        """Store the blocks or the checkpoint that are due. With `may_be_edited`, first check the context's cells."""
        if call.may_save and call.prefix and call.prefix.is_due(len(self._live.tokens)):
            if may_be_edited:
                self._live.check_cells()
            self._save(call, call.prefix.save_due)

    def save_rest(self, call: LlamaCall, *, wait: bool) -> None:
        """Store all that the call has not stored yet. Without `wait`, do nothing while the weights are being hashed."""
        if call.may_save and call.prefix and (wait or self._model.identities.hash_is_worth_waiting_for):
            self._save(call, call.prefix.save_all)
            call.may_save = False

    def _can_draft(self) -> bool:
        """Return whether speculative decoding is on, and possible.

        A `Llama` that keeps every token's logits or embedding needs its own `eval` for each token.
        """
        llm = self._model.llm
        needs_own_eval = keeps_all_logits(llm) or llm.context_params.embeddings
        return bool(self._model.settings.drafts) and self._live.memory.family.rewinds and not needs_own_eval

    def _fetch_from_remote(self, call: LlamaCall, prompt: Tokens, limit: int) -> range:
        """Wait for a remote's prefix of `prompt` while that beats prefill, and return the positions gained."""
        live, cache = self._live, self._model.cache
        if cache.remote is None:
            return range(0)
        held = reusable_length(live.memory, live.tokens, prompt, limit)
        transfer = cache.fetch_from_remote(live.memory.family, held, prompt, self._policy(call, limit))
        if transfer is None:
            return range(0)
        try:
            while not (transfer.is_over(_POLL_SECONDS) or (call.should_stop and call.should_stop())):
                pass
        finally:
            transfer.stop()
        return transfer.fetched

    def _open(self, call: LlamaCall, prompt: Tokens, limit: int, from_remote: range = range(0)) -> OpenPrefix:
        """Restore up to `limit` tokens of `prompt`, and give `call` the open prefix that its KV is stored through."""
        policy = replace(self._policy(call, limit), from_remote=from_remote)
        call.prefix = self._model.cache.open(self._live.memory, self._live.tokens, prompt, policy)
        call.may_save = call.prefix.is_storing
        return call.prefix

    def _policy(self, call: LlamaCall, limit: int) -> CachePolicy:
        return CachePolicy(
            self._scope.identity,
            limit,
            call.write_origin,
            reads=not call.needs_prompt_logits,
            is_private=call.private,
            is_warming=call.is_warming,
            is_pinning=call.is_pinning,
            loading=load_options(self._model, is_repeatable=call.is_repeatable, is_pinning=call.is_pinning),
        )

    def _decode_to(self, call: LlamaCall, prompt: Prompt, *, end: int | None = None, reused: int | None = None) -> None:
        """Prefill the rest of `prompt`, or up to `end`. Progress counts from `reused`, or else from here."""
        memory = self._live.memory
        # The program cannot remove cells that have spare labels, so those must be gone before its code runs.
        memory.keeps_spare_labels = not self._runs_users_code(call)
        try:
            self._decode_chunks(call, prompt, end, reused)
        finally:
            memory.keeps_spare_labels = False
            if isinstance(memory, SoleMemory) and self._live.can_be_saved:
                started_at = time.perf_counter()
                self._live.guarded(memory.drop_spare_labels)
                call.stats.save_seconds += time.perf_counter() - started_at

    def _runs_users_code(self, call: LlamaCall) -> bool:
        """Return whether the program's own code runs between the chunks of a prefill."""
        return bool(self.report_progress or call.should_stop) or overrides_eval(self._model.llm)

    def _decode_chunks(self, call: LlamaCall, prompt: Prompt, end: int | None, reused: int | None) -> None:
        """Do the work of `_decode_to`.

        Each save comes before the next decode: a sliding window recycles cells, and a failed save empties the context.
        """
        live, llm, report = self._live, self._model.llm, self.report_progress
        most_tokens = llm.context_params.n_ubatch if live.memory.family.window else llm.n_batch
        chunk_tokens, quick_seconds = most_tokens, 0.0
        if call.should_stop or report:
            chunk_tokens, quick_seconds = _STOPPABLE_CHUNK if call.should_stop else _WATCHED_CHUNK
        runs_users_code = self._runs_users_code(call)
        first = len(live.tokens) if reused is None else reused
        total = len(prompt.tokens) - first
        end = len(prompt.tokens) if end is None else end
        while len(live.tokens) < end and not (call.should_stop and call.should_stop()):
            self.save_due(call, may_be_edited=runs_users_code)
            start = len(live.tokens)
            started_at = time.perf_counter()
            if report:
                report(max(0, start - first), total)
            chunk_tokens = min(chunk_tokens, most_tokens)
            if start in prompt.media:
                live.decode_media(prompt, self._scope.namespace, None if call.private else call.write_origin)
            else:
                stop = min(start + chunk_tokens, end, call.prefix.next_stop(start) if call.prefix else end)
                live.decode(prompt.tokens[start : prompt.text_end(start, stop)].tolist())
            seconds = time.perf_counter() - started_at
            call.stats.prefill_seconds += seconds
            call.decoded_tokens += len(live.tokens) - start
            self._model.cache.prefill_speed.record(start, len(live.tokens), seconds)
            # With a seed, the clock must not decide where the prompt is split.
            if seconds < quick_seconds and not call.is_repeatable:
                chunk_tokens *= 2
        if report and len(live.tokens) > first and end == len(prompt.tokens):
            report(len(live.tokens) - first, total)

    def _save(self, call: LlamaCall, save: Callable[[Tokens], bool]) -> None:
        """Run `save` if the KV may be stored. It returns False if it has damaged the context, which is then cleared."""
        started_at = time.perf_counter()
        if call.private or not self._live.can_be_saved:
            call.may_save = False
        elif not self._live.guarded(lambda: save(self._live.tokens)):
            call.may_save = False
            self._live.clear()
        call.stats.save_seconds += time.perf_counter() - started_at


class Speculator:
    """Speculative decoding under the stock `generate`, which sees one token at a time.

    A draft is decoded in one batch with the sampled token, and its logits are kept. When `generate` then samples the
    draft's next token, its `eval` only hands over those logits. Any other token drops the rest of the draft.
    """

    def __init__(self, model: Model, live: LiveContext) -> None:
        self._model = model
        self._live = live
        self._policy = DraftPolicy()
        self._logits: deque[Logits] = deque()
        """The logits that follow each token of `LiveContext.draft`."""
        self._plain_seconds = 0.0
        """The estimated time of a step without a draft."""

    def append(self, drafter: Drafter, token: int, most_tokens: int, decode_plainly: Callable[[], None]) -> None:
        """Make the context end in `token`, with its logits. At most `most_tokens` will be decoded after it."""
        live, llm = self._live, self._model.llm
        drafter.learn(token)
        if live.draft and live.draft[0] == token:
            drafter.count_accepted(self._plain_seconds)
            live.guarded(lambda: live.accept(live.draft.popleft(), self._logits.popleft()))
            return
        live.drop_draft()
        tokens = np.append(live.tokens, token)
        batch = live.batch(self._model.exact_padding)
        (draft,) = self._policy.choose([(drafter, tokens, min(most_tokens, llm.n_ctx() - len(tokens)))], batch.size, 1)
        started = time.perf_counter()
        if draft:
            live.guarded(lambda: self._decode(batch, token, draft))
        else:
            decode_plainly()
        seconds = time.perf_counter() - started
        self._plain_seconds = self._policy.record(1, 1 + len(draft), seconds)
        if draft:
            drafter.count_draft(len(draft), seconds - self._plain_seconds)

    def _decode(self, batch: Batch, token: int, draft: list[int]) -> None:
        """Decode `token` and its draft in one batch. Until this ends, the `Llama` knows nothing of the new cells."""
        live = self._live
        tokens = as_tokens([token, *draft])
        if not batch.decode([TokenSpan(0, len(live.tokens), tokens, len(tokens), live.tokens)]):
            raise RuntimeError(f"llama_decode found no room for {len(tokens)} tokens")
        self._logits = deque(batch.logits(output).copy() for output in range(len(tokens)))
        live.draft = deque(draft)
        live.accept(token, self._logits.popleft())
