"""The path of one prompt: restore what is stored, decode the rest, and save it on the way.

Drafts under the stock `generate`, which sees one token at a time and never learns that more were decoded.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from llamakv.cache.prefix.cache import CachePolicy, OpenPrefix
from llamakv.cache.prefix.restore import RestorePlan, rewind
from llamakv.cache.prefix.tokens import Tokens, as_tokens, common_length
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.batch import TokenSpan
from llamakv.llamacpp.handle import Logits, keeps_all_logits, overrides_eval
from llamakv.llamacpp.prompts import Prompt
from llamakv.model import Model
from llamakv.speculative import Drafter, DraftPolicy
from llamakv.wrapper.call import LlamaCall
from llamakv.wrapper.live_context import ContextScope, Evaluate, LiveContext

# A prefill that is watched, or can be stopped, starts with small steps and doubles them while they are this quick.
_WATCHED_STEP = (64, 0.5)
_STOPPABLE_STEP = (8, 0.05)


class Prefiller:
    def __init__(self, model: Model, live: LiveContext, scope: ContextScope) -> None:
        self._scope = scope
        self.report_progress: Callable[[int, int], None] | None = None
        self._model = model
        self._live = live
        self._lookahead = Lookahead(model, live)

    def prepare(self, call: LlamaCall, prompt: Prompt, limit: int, *, end: int | None = None) -> RestorePlan:
        """Make the context hold `prompt`, or its tokens up to `end`, reusing at most `limit` of them."""
        live, stats = self._live, call.stats
        self._model.check_takes(prompt)
        if self._model.is_exact and call.handler_tokens is not None:
            live.clear()
            raise LlamaKVError("exact mode cannot be had with a chat handler that decodes its prompt itself")
        if self._model.is_exact and live.origin == "loaded":  # Nothing says how that state was computed.
            live.clear()
        call.prefix, call.may_save = None, False
        limit = min(limit, live.scored if call.needs_prompt_logits else self._model.llm.n_ctx())
        if live.keeps_foreign_state(prompt.tokens, limit, continues=call.continues):
            # What a chat handler decoded itself, just now, was not cached.
            reused = 0 if live.origin == "unknown" and not call.continues else len(live.tokens)
            plan = RestorePlan(reused, reused)
        else:
            plan = live.move_to(prompt.tokens, lambda: self._open(call, prompt.tokens, limit).plan)
        live.holds_private_tokens = call.private
        if not call.has_begun:
            stats.prompt_tokens, stats.cached_tokens, stats.live_tokens = len(prompt.tokens), plan.length, plan.kept
            if call.prefix:
                call.prefix.report(stats)
            call.has_begun = True
            if self._can_draft() and not call.is_warming:
                call.drafter = self._model.new_drafter(
                    stats, self._scope.identity(False), is_private=call.private, is_repeatable=call.is_repeatable
                )
        self._decode_to(call, prompt, end=end)
        return plan

    def prepare_repeatably(self, call: LlamaCall, prompt: Prompt) -> None:
        """Makes the context hold `prompt` with the same logits as the next call with it will get.

        Rounding depends on how a prompt is split into batches, and on where its cells lie. So a miss first stores all
        but the last token, and then goes on just as a hit does: it loads them, and decodes the last token alone.
        """
        live, last = self._live, len(prompt.tokens) - 1
        is_stored = self._make_way_for_restore(call, prompt.tokens)
        plan = self.prepare(call, prompt, last, end=last)
        reused = plan.length
        if plan.length < last:
            self.save_rest(call, wait=True)
            scored, is_stored = live.scored, False
            if live.can_be_saved and len(live.tokens) == last:
                is_stored = self._make_way_for_restore(call, prompt.tokens)
                plan = live.move_to(prompt.tokens, lambda: self._open(call, prompt.tokens, last).plan)
                live.scored = min(scored, plan.length)  # The rows of `Llama.scores` are still there.
        if is_stored and not prompt.media:
            live.restored = plan.length
        self._decode_to(call, prompt, reused=reused)

    def _make_way_for_restore(self, call: LlamaCall, prompt: Tokens) -> bool:
        """If the store has all but the last token, drops whatever a restore might give otherwise, and returns True."""
        live, model, last = self._live, self._model, len(prompt) - 1
        family = live.memory.family
        if (
            call.needs_prompt_logits
            or model.cache.stored_length(self._scope.identity(False), family, prompt, last) < last
        ):
            return False
        kept = family.reloaded_from(live.restored, min(common_length(live.tokens, prompt), last))
        live.move_to(prompt, lambda: rewind(live.memory, live.tokens, kept))
        return True

    def extend(self, call: LlamaCall, tokens: Sequence[int], evaluate: Evaluate) -> None:
        """Decode generated tokens. They stay in one batch, because a draft needs the logits of each."""
        live = self._live
        llm = self._model.llm
        if llm.n_tokens == call.accepted_length < len(live.tokens):
            live.follow_rewind()
        if not llm.n_tokens == live.memory.length() - len(live.unchecked) == len(live.tokens):
            call.is_edited = True
            live.sync()
        before = live.tokens
        self.save_due(call)
        if len(live.tokens) < len(before):
            self._decode_to(call, call.prompt_for(before))
        if call.drafter and len(tokens) == 1 and live.origin == "ours" and not call.is_edited:
            most = call.max_tokens - call.stats.completion_tokens - 1
            self._lookahead.append(call.drafter, tokens[0], most, lambda: live.decode(tokens, evaluate))
        else:
            live.drop_unchecked()
            live.decode(tokens, evaluate)

    def save_due(self, call: LlamaCall, *, may_be_edited: bool = True) -> None:
        if call.may_save and call.prefix and call.prefix.is_due(len(self._live.tokens)):
            if may_be_edited:
                self._live.check_cells()
            self._save(call, call.prefix.advance)

    def save_rest(self, call: LlamaCall, *, wait: bool) -> None:
        """Without `wait`, this is left for later while the weights are being hashed."""
        if call.may_save and call.prefix and (wait or self._model.identities.is_worth_waiting_for):
            self._save(call, call.prefix.close)
            call.may_save = False

    def _can_draft(self) -> bool:
        """A `Llama` that keeps every token's logits or embedding needs its own `eval` for each."""
        llm = self._model.llm
        needs_own_eval = keeps_all_logits(llm) or llm.context_params.embeddings
        return bool(self._model.settings.drafts) and self._live.memory.family.rewinds and not needs_own_eval

    def _open(self, call: LlamaCall, prompt: Tokens, limit: int) -> OpenPrefix:
        policy = CachePolicy(
            self._scope.identity,
            limit,
            call.writer,
            reads=not call.needs_prompt_logits,
            is_private=call.private,
            is_warming=call.is_warming,
            is_pinning=call.is_pinning,
        )
        call.prefix = self._model.cache.open(self._live.memory, self._live.tokens, prompt, policy)
        call.may_save = call.prefix.is_storing
        return call.prefix

    def _decode_to(self, call: LlamaCall, prompt: Prompt, *, end: int | None = None, reused: int | None = None) -> None:
        """Decodes the rest of `prompt`, or up to `end`. Progress counts from `reused`, by default what is held now.

        Saves come before decodes: a sliding window recycles cells, and a failed save empties the context.
        """
        live, llm, report = self._live, self._model.llm, self.report_progress
        batch = llm.context_params.n_ubatch if live.memory.family.window else llm.n_batch
        step, quick_seconds = _STOPPABLE_STEP if call.should_stop else _WATCHED_STEP if report else (batch, 0)
        step = min(step, batch)
        runs_users_code = bool(report or call.should_stop) or overrides_eval(llm)
        if call.is_repeatable:
            quick_seconds = 0  # The clock must not decide where the prompt is split.
        first, length = len(live.tokens) if reused is None else reused, len(prompt.tokens)
        end = length if end is None else end
        while len(live.tokens) < end and not (call.should_stop and call.should_stop()):
            self.save_due(call, may_be_edited=runs_users_code)
            start, started = len(live.tokens), time.perf_counter()
            if report:
                report(max(0, start - first), length - first)
            if start in prompt.media:
                live.decode_media(prompt, self._scope.namespace, None if call.private else call.writer)
            else:
                stop = min(start + step, end, call.prefix.next_stop(start) if call.prefix else end)
                live.decode(prompt.tokens[start : prompt.text_end(start, stop)].tolist())
            seconds = time.perf_counter() - started
            call.stats.prefill_seconds += seconds
            call.decoded_tokens += len(live.tokens) - start
            step = min(batch, step * 2) if seconds < quick_seconds else step
        if report and len(live.tokens) > first and end == length:
            report(len(live.tokens) - first, length - first)

    def _save(self, call: LlamaCall, save: Callable[[Tokens], bool]) -> None:
        live, started = self._live, time.perf_counter()
        if call.private or not live.can_be_saved:
            call.may_save = False
        elif not live.guarded(lambda: save(live.tokens)):
            call.may_save = False
            live.clear()
        call.stats.save_seconds += time.perf_counter() - started


class Lookahead:
    def __init__(self, model: Model, live: LiveContext) -> None:
        self._model = model
        self._live = live
        self._policy = DraftPolicy()
        self._logits: deque[Logits] = deque()
        """Those after each of the context's unchecked tokens."""
        self._plain_seconds = 0.0

    def append(self, drafter: Drafter, token: int, most_tokens: int, decode_plainly: Callable[[], None]) -> None:
        """Make the context end in `token`, with its logits. At most `most_tokens` will be decoded after it."""
        live, llm = self._live, self._model.llm
        drafter.learn(token)
        if live.unchecked and live.unchecked[0] == token:
            drafter.count_accepted(self._plain_seconds)
            live.guarded(lambda: live.accept(live.unchecked.popleft(), self._logits.popleft()))
            return
        live.drop_unchecked()
        tokens, batch = np.append(live.tokens, token), self._live.batch(self._model.exact_padding)
        (draft,) = self._policy.choose([(drafter, tokens, min(most_tokens, llm.n_ctx() - len(tokens)))], batch.size, 1)
        started = time.perf_counter()
        if draft:
            live.guarded(lambda: self._decode(token, draft))
        else:
            decode_plainly()
        seconds = time.perf_counter() - started
        self._plain_seconds = self._policy.record(1, 1 + len(draft), seconds)
        if draft:
            drafter.count_draft(len(draft), seconds - self._plain_seconds)

    def _decode(self, token: int, draft: list[int]) -> None:
        """Until this ends, the context has cells and logits of which the `Llama` knows nothing."""
        live, batch, tokens = self._live, self._live.batch(self._model.exact_padding), as_tokens([token, *draft])
        if not batch.decode([TokenSpan(0, len(live.tokens), tokens, len(tokens), live.tokens)]):
            raise RuntimeError(f"llama_decode found no room for {len(tokens)} tokens")
        self._logits = deque(batch.logits(output).copy() for output in range(len(tokens)))
        live.unchecked = deque(draft)
        live.accept(token, self._logits.popleft())
