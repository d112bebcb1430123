"""One request's way through the engine: its prefix, the tokens to decode next, and the events that it gives."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import astuple, replace
from functools import partial

import numpy as np

from llamakv.cache.prefix.cache import EVERYTHING, CachePolicy, OpenPrefix
from llamakv.cache.prefix.identity import unsalted
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.stats import CallStats, Counters
from llamakv.cache.prefix.tokens import Tokens, as_tokens
from llamakv.cache.store.entry import Payload
from llamakv.engine.replay import StoredResult
from llamakv.engine.slots import Slot
from llamakv.llamacpp.adapters import adapter_settings
from llamakv.llamacpp.batch import Batch, TokenSpan
from llamakv.llamacpp.handle import Logits
from llamakv.llamacpp.prompts import MediaChunk
from llamakv.llamacpp.sampling import Sampler
from llamakv.model import Model
from llamakv.output.detokenizer import Detokenizer, log_softmax, token_logprob
from llamakv.output.validation import checking
from llamakv.request import (
    Done,
    Event,
    FinishReason,
    GrowingReply,
    Progress,
    PromptLogprobs,
    Reasoning,
    Request,
    Started,
    TokenLogprob,
)
from llamakv.speculative import Drafter

_GROWTH_TOKENS = 256
_NO_IDS = np.zeros(0, np.intc)


class Generation:
    slot: Slot
    """Only while it runs."""
    _prefix: OpenPrefix
    _sampler: Sampler

    def __init__(
        self, model: Model, request: Request, emit: Callable[[Event], None], counts: dict[str, Counters]
    ) -> None:
        """When it ends, it adds to `counts` under its identity."""
        self._counts = counts
        self.request = request
        self.sequence = replace(request.prompt)
        """The prompt and the reply so far."""
        self.writer = WriteOrigin.beginning_now(model.store, request.source or model.settings.source)
        self.scope = (repr(adapter_settings(request.adapters)), request.namespace, model.store.removals_seen)
        self.branches = set(request.branches)
        self.is_staging = request.staging is not None
        """It has yet to see that its prefix is stored, and to wait for the rest of its group."""
        reading = request.reading
        self.reply: GrowingReply = (reading.new_reply if reading else Detokenizer)(request.stop, request.max_tokens)
        self._markers = reading.markers if reading else frozenset()
        self.drafter: Drafter | None = None
        self.encoding: Future[Payload] | None = None
        self.stats = CallStats(prompt_tokens=len(request.prompt.tokens))
        self._model = model
        self._send = checking(request.new_check(), emit) if request.new_check else emit
        self._has_met_private_block = model.watch_privacy()
        self._buffer = request.prompt.tokens
        self._identity = partial(model.identity, adapters=request.adapters, namespace=request.namespace)
        self._added_at = time.perf_counter()
        self.has_started = False
        self._decoded_tokens = self._reasoning_tokens = 0
        self._stored: StoredResult | None = None
        self._recorded: list[Event] = []
        self._scored: list[TokenLogprob] = []
        if request.scores_prompt:
            self._scored.append(TokenLogprob(model.vocabulary.piece(int(request.prompt.tokens[0])), None))

    @property
    def tokens(self) -> Tokens:
        return self.sequence.tokens

    @property
    def position(self) -> int:
        return len(self.slot.tokens)

    @property
    def remaining(self) -> int:
        """The tokens to decode before the next can be sampled."""
        return len(self.sequence.tokens) - len(self.slot.tokens)

    @property
    def is_scoring(self) -> bool:
        return 0 < len(self._scored) < self.stats.prompt_tokens

    @property
    def reuse_limit(self) -> int:
        """KV has no logits, so decoding starts at the first token whose logits are needed."""
        staging = self.request.staging
        # By the next run, later rows of a batch will have stored more of this prompt.
        if staging and (self.is_staging or self.request.storing == "shared"):
            return staging.tokens
        return len(self._scored) - 1 if self.is_scoring else len(self.tokens) - bool(self.request.max_tokens)

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - self.reply.token_count

    @property
    def store_limit(self) -> int:
        return self.request.shared_tokens if self.request.storing == "shared" else EVERYTHING

    @property
    def next_media(self) -> MediaChunk | None:
        return self.sequence.media.get(self.position)

    @property
    def is_private(self) -> bool:
        return self.request.is_private or self._has_met_private_block()

    @property
    def leaves_no_trace(self) -> bool:
        return self.is_private or self.request.storing == "none"

    def cells_to_come(self, held_cells: int, reply_tokens: int) -> int:
        """For the tokens that it has, and for at most `reply_tokens` more."""
        return self.sequence.cells - held_cells + min(reply_tokens, self.tokens_left)

    def is_staged(self) -> bool:
        """Returns whether the store holds all of the prefix that it is to start from."""
        staging, family = self.request.staging, self._model.family
        assert staging
        if family is None:
            return False
        return (
            self._model.cache.stored_length(self._identity(False), family, self.tokens, staging.tokens)
            == staging.tokens
        )

    def replay(self) -> bool:
        """Answer from the result cache, if that has this very request."""
        request, sampling = self.request, self.request.sampling
        is_repeatable = sampling.temperature == 0 or request.is_seeded
        if not (self._model.settings.results and is_repeatable and request.max_tokens):
            return False
        if request.stopping_criteria or sampling.logits_processors:
            return False
        sampling = replace(sampling, seed=sampling.seed if sampling.temperature else 0)
        shape = [request.max_tokens, request.stop, request.logprobs, request.scores_prompt]
        shape += [request.reading.key] if request.reading and request.reading.key else []
        key = {"tokens": self.tokens, "sampling": repr(astuple(sampling)), "reply": repr(shape)}
        self._stored = StoredResult.of(self._model, key, self._identity)
        events = self._stored.replay(self.stats, is_private=self.leaves_no_trace) if self._stored else []
        if events:
            self.stats.first_token_seconds = self.stats.total_seconds = self._elapsed()
            self._count()
            self._send(Started(self.stats))
        for event in events:
            self._send(event)
        return bool(events)

    def start(self, slot: Slot) -> None:
        """Go on from what `slot` holds, or from more in the store. After a preemption this happens again."""
        request, self.slot = self.request, slot
        policy = CachePolicy(
            self._identity,
            self.reuse_limit,
            self.writer,
            is_private=self.leaves_no_trace,
            store_limit=self.store_limit,
            is_warming=not request.max_tokens,
            is_pinning=request.is_pinning,
        )
        self._prefix = self._model.cache.open(slot.memory, slot.tokens, self.tokens, policy)
        slot.inherit(slot, self.sequence.cells_before(self._prefix.plan.kept))
        self._hold(self._prefix.plan.length)
        if not self.has_started:
            self.has_started = True
            self._sampler = Sampler(request.sampling, self._model.vocabulary)
            self._prefix.report(self.stats)
            if self._model.settings.drafts is not False and request.max_tokens > 2 and not request.labels:
                self.drafter = self._model.new_drafter(
                    self.stats,
                    self._identity(False),
                    is_private=self.leaves_no_trace,
                    is_repeatable=request.is_repeatable,
                )
                self.drafter.expect(self.tokens, request.prediction)
            self._send(Started(self.stats, self._prefix.divergence()))
            self._report_progress()

    def next_span(self, room: int) -> TokenSpan:
        start, length = self.position, len(self.tokens)
        end = min(start + room, length)
        if end - start > 1:
            ahead = () if self.slot.memory.family.name == "dense" else (b for b in self.branches if b > start)
            end = self.sequence.text_end(start, min(end, self._prefix.next_stop(start), *ahead))
        if self.is_staging:
            end = min(end, self.reuse_limit)
        outputs = end - start if self.is_scoring else int(end == length and self.request.max_tokens > 0)
        return TokenSpan(self.slot.memory.sequence, start, self.tokens[start:end], outputs, self.slot.tokens)

    def drafted_span(self, draft: list[int]) -> TokenSpan:
        tokens = as_tokens([self.tokens[-1], *draft])
        return TokenSpan(self.slot.memory.sequence, self.position, tokens, len(tokens), self.slot.tokens)

    def check_draft(
        self, batch: Batch, span: TokenSpan, first_output: int, extra_seconds: float, token_seconds: float
    ) -> None:
        """Sample on for as long as the draft foresaw each token, and take the rest of it out of the sequence.

        The draft cost `extra_seconds`, and each token of it that is kept saves `token_seconds`.
        """
        assert self.drafter
        draft = span.tokens[1:].tolist()
        self.drafter.count_draft(len(draft), extra_seconds)
        for output, guess in enumerate([*draft, None], first_output):
            self._hold(self.position + 1)
            self._sample(batch, output)
            if self.reply.finish_reason or guess != self.tokens[-1]:
                break
            self.drafter.count_accepted(token_seconds)
        if self.position < span.position + len(span.tokens):
            try:
                self.slot.memory.take_back(self.position)
            except RuntimeError as error:
                self._model.store.faults.warn("draft", f"could not take a draft back ({error}); decoding again")
                self.slot.clear()

    def advance(self, count: int, seconds: float) -> None:
        """Note that `count` more of its tokens have been decoded."""
        self._hold(self.position + count)
        if not self.reply.token_count:
            self._decoded_tokens += count
            self.stats.prefill_seconds += seconds
            self._report_progress()

    def read_logits(self, batch: Batch, span: TokenSpan, first_output: int) -> None:
        """Score the prompt tokens of a decoded span, and sample the next token if one is due."""
        while self.is_scoring and (row := len(self._scored) - 1 - span.position) < len(span.tokens):
            logprobs = log_softmax(batch.logits(first_output + row))
            self._scored.append(self._logprob(logprobs, int(self.tokens[len(self._scored)])))
        if not self.remaining and self.request.max_tokens:
            self._emit_scores()
            self._sample(batch, first_output + len(span.tokens) - 1)

    def save(self, *, at_branch: bool = False, everything: bool = False) -> None:
        """Store what is due, or `everything`. A fault empties the slot, and the tokens are decoded again."""
        prefix, started = self._prefix, time.perf_counter()
        prefix.is_storing &= not self.is_private
        held = self.slot.tokens
        if not (prefix.close(held) if everything else prefix.advance(held, checkpoint=at_branch)):
            self.slot.clear()
        self.stats.save_seconds += time.perf_counter() - started

    def finish(self, reason: FinishReason) -> None:
        if reason != "cancelled":
            self._emit_scores()
        if not self.reply.finish_reason:
            for text in self.reply.end(reason):
                self._emit(text)
        self.stats.completion_tokens, self.stats.total_seconds = self.reply.token_count, self._elapsed()
        done = Done(reason, self.stats, self.reply.stop_string, self._reasoning_tokens)
        if self._stored and reason != "cancelled" and not self.leaves_no_trace:
            self._stored.record(self._recorded, done, self.request.prompt.tokens, self.writer)
        if self.has_started:
            self._count()
        if self.drafter and not self.leaves_no_trace:
            self.drafter.remember(self.tokens, self.writer.segment_keys)
        self._send(done)

    def _sample(self, batch: Batch, output: int) -> None:
        request, vocabulary, logits = self.request, self._model.vocabulary, batch.logits(output)
        # The sampler changes the logits, and log probabilities are the model's own.
        logprobs = None if request.logprobs is None else log_softmax(logits)
        has_callbacks = request.stopping_criteria or request.sampling.logits_processors
        input_ids = self.tokens.clip(0).astype(np.intc) if has_callbacks else _NO_IDS
        token = self._sampler.sample(batch.context, batch.row(output), logits, input_ids)
        if self.drafter:
            self.drafter.learn(token)
        self.stats.first_token_seconds = self.stats.first_token_seconds or self._elapsed()
        if vocabulary.ends_generation(token) or any(stops(input_ids, logits) for stops in request.stopping_criteria):
            texts = self.reply.end("stop")
        else:
            self._append(token)
            texts = self.reply.add(
                vocabulary.piece(token, special=token in self._markers),
                None if logprobs is None else self._logprob(logprobs, token),
            )
        for text in texts:
            self._emit(text)

    def _append(self, token: int) -> None:
        length = len(self.sequence.tokens)
        if length == len(self._buffer):
            self._buffer = np.concatenate([self._buffer, np.empty(_GROWTH_TOKENS, self._buffer.dtype)])
        self._buffer[length] = token
        self.sequence.tokens = self._buffer[: length + 1]

    def _logprob(self, logprobs: Logits, token: int) -> TokenLogprob:
        return token_logprob(logprobs, token, self.request.logprobs or 0, self._model.vocabulary.piece)

    def _hold(self, length: int) -> None:
        self.slot.tokens, self.slot.cells = self.tokens[:length], self.sequence.cells_before(length)

    def _emit_scores(self) -> None:
        if self._scored:
            self._emit(PromptLogprobs(tuple(self._scored)))
            self._scored = []

    def _emit(self, event: Event) -> None:
        if self._stored:
            self._recorded.append(event)
        if isinstance(event, Reasoning):
            self._reasoning_tokens = self.reply.token_count
        self._send(event)

    def _report_progress(self) -> None:
        cached = self.stats.cached_tokens
        self._send(Progress(max(0, self.position - cached), self.stats.prompt_tokens - cached))

    def _count(self) -> None:
        # Clients can make any number of salts, and counts are kept for good.
        namespace = unsalted(self.request.namespace)
        if not self.is_private and (identity := self._identity(True, namespace=namespace)):
            if namespace != self.request.namespace:
                identity.register(self._model.store)
            counters = Counters.of_call(self.stats, self._decoded_tokens, is_warming=not self.request.max_tokens)
            self._counts.setdefault(identity.key, Counters()).add(counters)

    def _elapsed(self) -> float:
        return time.perf_counter() - self._added_at
