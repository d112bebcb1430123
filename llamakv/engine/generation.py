"""`Generation`: the state of one request inside the scheduler, from its restored prefix to its last event."""

import enum
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from llamakv.cache.namespaces import unsalted
from llamakv.cache.prefix.cache import EVERYTHING, CachePolicy, OpenPrefix
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.restore import Fetched, LoadOptions, fetch
from llamakv.cache.prefix.stats import CallStats, Counters
from llamakv.cache.prefix.tokens import Tokens, as_tokens, common_length
from llamakv.cache.remote.fetch import Transfer
from llamakv.cache.store.entry import Payload
from llamakv.engine.replay import StoredResult
from llamakv.engine.reply import ReplyWriter
from llamakv.engine.scores import PromptScores
from llamakv.engine.slots import Slot
from llamakv.llamacpp.adapters import adapter_settings
from llamakv.llamacpp.batch import Batch, TokenSpan
from llamakv.llamacpp.prompts import MediaChunk
from llamakv.llamacpp.sampling import Sampler
from llamakv.model import Model
from llamakv.output.validation import checking
from llamakv.process import future_of
from llamakv.request import (
    Event,
    FinishReason,
    Progress,
    PromptLogprobs,
    Request,
    Started,
)
from llamakv.speculative import Drafter

_GROWTH_TOKENS = 256


class Status(enum.Enum):
    """Where a request is in the scheduler."""

    WAITING = enum.auto()
    """The request is in the queue, because it is new or was preempted."""
    RUNNING = enum.auto()
    """The request has a slot, and is prefilling or generating."""
    STAGED = enum.auto()
    """The request is seeded, its prefix is stored, and it waits for the rest of its group. See `Staging`."""
    FINISHED = enum.auto()


class DraftCost(NamedTuple):
    """What speculative decoding cost and saved in one step."""

    seconds_per_drafted_token: float
    seconds_saved_per_accepted_token: float


def load_options(model: Model, *, is_repeatable: bool, is_pinning: bool) -> LoadOptions:
    """Return how one call or request restores its prefix."""
    # Exact mode depends on where each cell lies, and a pin may have to store any block again.
    needs_every_cell = model.is_exact or is_pinning
    return LoadOptions(
        is_offloaded=model.is_offloaded,
        skips_old_windows=not (needs_every_cell or model.context_params.swa_full),
        prefill_speed=None if needs_every_cell or is_repeatable else model.cache.prefill_speed,
    )


class Generation:
    """One request while the scheduler has it.

    The scheduler asks for `next_span`, decodes that, and calls `advance` and `read_logits`. Once the whole prompt is
    decoded, each such round samples one token, which becomes the next span. `save` hands new KV to the cache.

    Args:
        emit: Takes the request's events.
        counts: When the request ends, its statistics are added here, under its identity's key.
    """

    slot: Slot
    """The slot that it runs in. This is set by `start`."""
    _prefix: OpenPrefix

    def __init__(
        self, model: Model, request: Request, emit: Callable[[Event], None], counts: dict[str, Counters]
    ) -> None:
        self.request = request
        self.status = Status.WAITING
        self.has_started = False
        self.sequence = replace(request.prompt)
        """The prompt and the reply so far."""
        # This also catches up with removals, so it must come before the scope.
        self._origin = WriteOrigin.beginning_now(model.store, request.source or model.settings.source)
        self.scope = (repr(adapter_settings(request.adapters)), request.namespace, model.store.removals_seen)
        """What another request must have in common with this one, besides tokens, to share its cells."""
        self.branches = set(request.branches)
        """The positions at which other requests' prompts leave this one."""
        self.is_staging = request.staging is not None
        """Whether it has yet to see that its prefix is stored, and to wait for the rest of its group."""
        self._writer = ReplyWriter(request, model.vocabulary)
        self.reply = self._writer.reply
        self.drafter: Drafter | None = None
        self.encoding: Future[Payload] | None = None
        self.fetching: Future[Fetched | None] | None = None
        """The reading of its prefix from disk, from `start_fetching` until `start`."""
        self.fetched_from = 0
        """The position from which that reads."""
        self.transfer: Transfer | None = None
        """The fetch of its prefix from a remote, if there is or was one."""
        self.awaits_remote = False
        self._has_asked_remote = False
        self._reported_fetched = 0
        self.is_paused = False
        """Whether it is left out of batches, because it cannot save or finish until the weights are hashed."""
        self.is_cancelled = False
        self.stats = CallStats(prompt_tokens=len(request.prompt.tokens))
        self._model = model
        self._counts = counts
        self._send = checking(request.new_check(), emit) if request.new_check else emit
        self._has_met_private_block = model.watch_privacy()
        self._buffer = request.prompt.tokens
        self._identity = partial(model.identity, adapters=request.adapters, namespace=request.namespace)
        self._loading = load_options(model, is_repeatable=request.is_repeatable, is_pinning=request.is_pinning)
        self._added_at = time.perf_counter()
        self._prefilled_tokens = 0
        self._stored: StoredResult | None = None
        self._recorded: list[Event] = []
        self.scores: PromptScores | None = None
        if request.scores_prompt:
            self.scores = PromptScores(request.prompt.tokens, request.logprobs or 0, model.vocabulary.size)
        self._has_sent_scores = False

    @property
    def tokens(self) -> Tokens:
        return self.sequence.tokens

    @property
    def _sampler(self) -> Sampler:
        return self._writer.sampler

    @property
    def position(self) -> int:
        """How many of its tokens have KV in its slot."""
        return len(self.slot.tokens)

    @property
    def remaining(self) -> int:
        """How many tokens must be decoded before the next can be sampled. While it generates, this is 1."""
        return len(self.sequence.tokens) - len(self.slot.tokens)

    @property
    def tokens_left(self) -> int:
        """How many more tokens the reply may have."""
        return self.request.max_tokens - self.reply.token_count

    @property
    def is_scoring(self) -> bool:
        """Whether it still needs the logits of prompt tokens, as `echo` with `logprobs` does."""
        return self.scores is not None and self.scores.known < self.stats.prompt_tokens

    @property
    def scores_next_span(self) -> bool:
        """Whether its next tokens need their logits. Those whose scores are known may still need their KV."""
        return self.scores is not None and self.is_scoring and self.position >= self.scores.known - 1

    @property
    def reuse_limit(self) -> int:
        """The most tokens that may be reused. KV has no logits, so a token whose logits are needed is decoded."""
        if self.scores and self.is_scoring:
            return min(self._most_reused, self.scores.known - 1)
        return self._most_reused

    @property
    def _most_reused(self) -> int:
        staging = self.request.staging
        # A rerun would find more stored than the staged prefix, split the prompt elsewhere, and get other logits.
        if staging and (self.is_staging or self.request.storing == "shared"):
            return staging.tokens
        return len(self.tokens) - 1 if self.request.max_tokens else len(self.tokens)

    @property
    def has_staged_prefix(self) -> bool:
        """Whether it is staging, and its slot holds all of the prefix that it is to start from."""
        return self.is_staging and self.position >= self._most_reused

    def reusable_from(self, other: "Generation") -> int:
        """Return how many tokens it can take from another request, once that has prefilled them."""
        common = common_length(other.tokens, self.tokens)
        limit = self.reuse_limit
        if self.scores and other.scores and self.scores.can_copy(other.scores):
            limit = max(limit, min(self._most_reused, common - 1))
        return min(common, limit)

    def find_scores(self, held: Iterable[PromptScores]) -> None:
        """Take the scores of as much of the prompt as other requests' scores and the cache have."""
        if self.scores is None or not self.is_scoring:
            return
        limit = self._most_reused + 1
        for other in held:
            self.scores.copy_from(other, limit)
        if self.scores.known < limit:
            self.scores.restore(self._model.cache, CachePolicy(self._identity, limit, self._origin))

    @property
    def store_limit(self) -> int:
        """How many of its tokens go into the cache."""
        return self.request.shared_tokens if self.request.storing == "shared" else EVERYTHING

    @property
    def next_media(self) -> MediaChunk | None:
        """The image or audio that is to be decoded next, if that is not text."""
        return self.sequence.media.get(self.position)

    @property
    def is_private(self) -> bool:
        return self.request.is_private or self._has_met_private_block()

    @property
    def stores_nothing(self) -> bool:
        return self.is_private or self.request.storing == "none"

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why this running request is to end now, or None if it goes on."""
        if self.reply.finish_reason:
            return self.reply.finish_reason
        if self.is_cancelled:
            return "cancelled"
        return None if self.remaining else "length"

    @property
    def is_storing_prompt(self) -> bool:
        """Whether it is prefilling, and stores what it computes."""
        return self.remaining > 1 and self._prefix.is_storing

    @property
    def needs_identity(self) -> bool:
        """Whether going on would wait for the weights' hash. Only a dense model can put its saves off until the end."""
        if self.finish_reason:
            return not self.is_private
        family = self.slot.memory.family
        saves_soon = not family.forks_anywhere and (self.remaining > 1 or self.position >= family.grid)
        return self._prefix.is_storing and (saves_soon or self.position >= self.store_limit)

    def cells_to_come(self, held_cells: int, reply_tokens: int) -> int:
        """Return how many more cells it needs for the tokens that it has, and for up to `reply_tokens` of reply."""
        return self.sequence.cells - held_cells + min(reply_tokens, self.tokens_left)

    def is_prefix_stored(self) -> bool:
        """Return whether the store holds all of the prefix that this seeded request is to start from."""
        staging, family = self.request.staging, self._model.family
        assert staging
        if family is None or (self.scores and self.scores.known <= staging.tokens):
            return False
        stored = self._model.cache.stored_length(self._identity(wait=False), family, self.tokens, staging.tokens)
        return stored == staging.tokens

    def replay(self) -> bool:
        """Answer from the result cache and return True, if that has this very request."""
        self._stored = StoredResult.of_request(self._model, self.request, self._identity)
        events = self._stored.replay(self.stats, is_private=self.stores_nothing) if self._stored else []
        if not events:
            return False
        self.stats.first_token_seconds = self.stats.total_seconds = self._elapsed()
        self._count()
        for event in (Started(self.stats), *events):
            self._send(event)
        return True

    def waits_for_remote(self, kept: int, wait_seconds: float) -> bool:
        """Fetch what a remote has of the prompt beyond `kept` tokens, and return whether that is still under way."""
        if not self._has_asked_remote and self._model.family:
            self._has_asked_remote = True
            self.transfer = self._model.cache.fetch_from_remote(self._model.family, kept, self.tokens, self._policy())
        if self.transfer is None or self.transfer.is_over(wait_seconds):
            return False
        if (done := self.transfer.done) > self._reported_fetched:
            self._reported_fetched = done
            self._send(Progress(done, self.transfer.total, is_fetching=True))
        return True

    def start_fetching(self, kept: int) -> None:
        """Look the prompt up on another thread, and read what the disk has of it beyond `kept` tokens."""
        model, tokens, limit = self._model, self.tokens, self.reuse_limit

        def read() -> Fetched | None:
            identity = self._identity(wait=self.request.is_pinning)
            if identity is None or model.family is None:
                return None
            keys = model.cache.keys_of(identity, model.family, tokens)
            return fetch(model.store, keys, model.family, kept, limit, self._loading.prefill_speed)

        self.fetching, self.fetched_from = future_of(read, on_thread="llamakv-fetcher"), kept

    def start(self, slot: Slot) -> None:
        """Restore the longest prefix that `slot` or the cache has. After a preemption, this is called again."""
        request = self.request
        self.slot = slot
        slot.memory.keeps_spare_labels = True
        fetching, self.fetching = self.fetching, None
        # After a fault there, the restore reads for itself.
        fetched = fetching.result() if fetching and fetching.done() and not fetching.exception() else None
        policy = self._policy(fetched)
        self._prefix = self._model.cache.open(slot.memory, slot.tokens, self.tokens, policy)
        if fetched:
            fetched.payloads.clear()  # Files that were not needed would stay mapped.
        slot.keep_first(self.sequence.cells_before(self._prefix.plan.kept))
        self._set_position(self._prefix.plan.length)
        slot.scores = self.scores
        if self.has_started:
            return
        self.has_started = True
        self._prefix.report(self.stats)
        if self._model.settings.drafts is not False and request.max_tokens > 2 and not request.labels:
            self.drafter = self._model.new_drafter(
                self.stats,
                self._identity(wait=False),
                is_private=self.stores_nothing,
                is_repeatable=request.is_repeatable,
            )
            self.drafter.expect(self.tokens, request.prediction)
        self._send(Started(self.stats, self._prefix.divergence()))
        self._report_progress()

    def _policy(self, fetched: Fetched | None = None) -> CachePolicy:
        request = self.request
        return CachePolicy(
            self._identity,
            self.reuse_limit,
            self._origin,
            is_private=self.stores_nothing,
            store_limit=self.store_limit,
            is_warming=not request.max_tokens,
            is_pinning=request.is_pinning,
            is_scoring=request.scores_prompt,
            counts_uses=request.idle is None,
            loading=self._loading._replace(fetched=fetched),
            from_remote=self.transfer.fetched if self.transfer else range(0),
        )

    def next_span(self, room: int) -> TokenSpan:
        """Return up to `room` of its next tokens. They end early at media, and wherever its state is to be saved."""
        start, length = self.position, len(self.tokens)
        end = min(start + room, length)
        if end - start > 1:
            end = min(end, self._prefix.next_stop(start))
            if not self.slot.memory.family.forks_anywhere:
                end = min([end, *(branch for branch in self.branches if branch > start)])
            end = self.sequence.text_end(start, end)
        if self.is_staging:
            end = min(end, self._most_reused)
        outputs = 0
        if self.scores_next_span:
            outputs = end - start
        elif self.scores and self.is_scoring:
            end = min(end, self.scores.known - 1)
        elif end == length and self.request.max_tokens:
            outputs = 1
        return TokenSpan(self.slot.memory.sequence, start, self.tokens[start:end], outputs, self.slot.tokens)

    def drafted_span(self, draft: list[int]) -> TokenSpan:
        """Return the reply's last token and a draft after it, with logits wanted for each."""
        tokens = as_tokens([self.tokens[-1], *draft])
        return TokenSpan(self.slot.memory.sequence, self.position, tokens, len(tokens), self.slot.tokens)

    def encode_next_media(self, *, in_background: bool) -> Future[Payload]:
        """Start to encode the next image or audio, unless that is under way already."""
        if self.encoding:
            return self.encoding
        chunk, origin = self.next_media, None if self.stores_nothing else self._origin
        assert chunk

        def encode() -> Payload:
            with self._model.in_use():
                return chunk.encode(self.request.namespace, origin)

        self.encoding = future_of(encode, on_thread="llamakv-encoder" if in_background else None)
        return self.encoding

    def take_encoding(self) -> Payload:
        """Return the finished encoding of the next image or audio, or raise what the encoder raised."""
        assert self.encoding
        encoding, self.encoding = self.encoding, None
        return encoding.result()

    def advance(self, count: int, seconds: float) -> None:
        """Note that `count` more of its tokens have been decoded, in this much time."""
        self._set_position(self.position + count)
        if not self.reply.token_count:
            self._prefilled_tokens += count
            self.stats.prefill_seconds += seconds
            self._model.cache.prefill_speed.record(self.position - count, self.position, seconds)
            self._report_progress()

    def read_logits(self, batch: Batch, span: TokenSpan, first_output: int) -> None:
        """Score the prompt tokens of a decoded span, and sample the next token if one is due."""
        while self.scores and self.is_scoring and (row := self.scores.known - 1 - span.position) < len(span.tokens):
            self.scores.add(batch.logits(first_output + row))
        if not self.remaining and self.request.max_tokens:
            self._emit_prompt_logprobs()
            self._sample(batch, first_output + len(span.tokens) - 1)

    def verify_draft(self, batch: Batch, span: TokenSpan, first_output: int, cost: DraftCost) -> None:
        """Sample on for as long as the draft foresaw each token, and take the rest of it out of the slot.

        Every token is sampled from the model's own logits, so a draft never changes the reply.
        """
        assert self.drafter
        draft = span.tokens[1:].tolist()
        self.drafter.count_draft(len(draft), len(draft) * cost.seconds_per_drafted_token)
        for output, guess in enumerate([*draft, None], first_output):
            self._set_position(self.position + 1)
            self._sample(batch, output)
            if self.reply.finish_reason or guess != self.tokens[-1]:
                break
            self.drafter.count_accepted(cost.seconds_saved_per_accepted_token)
        if self.position < span.position + len(span.tokens):
            try:
                self.slot.memory.take_back(self.position)
            except RuntimeError as error:
                self._model.store.faults.warn("draft", f"could not take a draft back ({error}); decoding again")
                self.slot.clear()

    def save(self, *, at_branch: bool = False, everything: bool = False) -> None:
        """Store the full blocks that are new, or `everything`. A fault empties the slot, to be decoded again."""
        prefix, started = self._prefix, time.perf_counter()
        if self.is_private:
            prefix.is_storing = False
        held = self.slot.tokens
        is_intact = prefix.save_all(held) if everything else prefix.save_due(held, checkpoint=at_branch)
        if not is_intact:
            self.slot.clear()
        self.stats.save_seconds += time.perf_counter() - started

    def finish(self, reason: FinishReason) -> None:
        """Emit the text that was held back, and then `Done`."""
        if reason != "cancelled":
            self._emit_prompt_logprobs()
        for output in self._writer.end(reason):
            self._emit(output)
        self.stats.total_seconds = self._elapsed()
        done = self._writer.done(reason, self.stats)
        if self._stored and reason != "cancelled" and not self.stores_nothing:
            self._stored.record(self._recorded, done, self.request.prompt.tokens, self._origin)
        if self.has_started:
            self._count()
        if self.scores and not self.stores_nothing:
            # A prompt that goes on from the stored KV needs the score of one more token.
            self.scores.save(self._model.cache, CachePolicy(self._identity, self.store_limit + 1, self._origin))
        if self.drafter and not self.stores_nothing:
            self.drafter.remember(self.tokens, self._origin.segment_keys)
        self._send(done)

    def _sample(self, batch: Batch, output: int) -> None:
        """Sample one token from a row of logits, and emit the text that it completes."""
        sampled = self._writer.sample(batch.logits(output), self.tokens)
        if self.drafter:
            self.drafter.learn(sampled.token)
        self._note_first_token()
        if sampled.is_written:
            self._append(sampled.token)
        for each in sampled.outputs:
            self._emit(each)

    def _append(self, token: int) -> None:
        length = len(self.sequence.tokens)
        if length == len(self._buffer):
            self._buffer = np.concatenate([self._buffer, np.empty(_GROWTH_TOKENS, self._buffer.dtype)])
        self._buffer[length] = token
        self.sequence.tokens = self._buffer[: length + 1]

    def _set_position(self, length: int) -> None:
        self.slot.tokens = self.tokens[:length]
        self.slot.cells = self.sequence.cells_before(length)

    def _emit_prompt_logprobs(self) -> None:
        if self.scores and not self._has_sent_scores:
            self._has_sent_scores = True
            self._emit(PromptLogprobs(tuple(self.scores.logprobs(self._model.vocabulary.piece))))

    def _emit(self, event: Event) -> None:
        """Send a part of the answer, and keep it for the result cache."""
        if self._stored:
            self._recorded.append(event)
        self._send(event)

    def _report_progress(self) -> None:
        cached = self.stats.cached_tokens
        self._send(Progress(max(0, self.position - cached), self.stats.prompt_tokens - cached))

    def _count(self) -> None:
        # Clients can make any number of salts, and counts are kept for good, so they go under the plain namespace.
        namespace = unsalted(self.request.namespace)
        if not self.is_private and (identity := self._identity(True, namespace=namespace)):
            if namespace != self.request.namespace:
                identity.register(self._model.store)
            counters = Counters.of_call(self.stats, self._prefilled_tokens, is_warming=not self.request.max_tokens)
            self._counts.setdefault(identity.key, Counters()).add(counters)

    def _note_first_token(self) -> None:
        if not self.stats.first_token_seconds:
            self.stats.first_token_seconds = self._elapsed()

    def _elapsed(self) -> float:
        return time.perf_counter() - self._added_at
