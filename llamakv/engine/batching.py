"""Chooses the tokens of the scheduler's next batch: chunked prefill, a token of every reply, and speculative drafts.

A long prompt is prefilled in chunks, so that other requests' replies go on between them. On a CPU, each is sized to
take about `step_seconds`. On a GPU, each is a whole micro-batch. When no prompt is left to prefill, a batch has room
to spare, and drafts fill that.
"""

from concurrent.futures import wait
from dataclasses import dataclass

from llamakv.engine.generation import DraftCost, Generation
from llamakv.engine.slots import Slots
from llamakv.engine.tuning import tuning_for
from llamakv.llamacpp.batch import TokenSpan
from llamakv.llamacpp.context import MAX_SCORED_TOKENS, EngineContext
from llamakv.llamacpp.prompts import MediaChunk
from llamakv.speculative import MOST_ROWS, DraftPolicy

_ENCODER_WAIT_SECONDS = 0.02

Spans = dict[Generation, TokenSpan]


@dataclass
class ScheduledBatch:
    """The tokens of one call of `llama_decode`."""

    spans: Spans
    may_have_drafts: bool = False
    """Whether the batch has only replies, so that a span of several tokens is a reply's last token and a draft."""
    media: MediaChunk | None = None
    """An image or a piece of audio, which takes a batch of its own."""
    seconds: float = 0.0
    """How long decoding took, once it has."""

    def __post_init__(self) -> None:
        self.token_count = sum(len(span.tokens) for span in self.spans.values())


class BatchPlanner:
    """Chooses each batch of one context, and learns from how long the earlier ones took."""

    def __init__(self, context: EngineContext, slots: Slots, step_seconds: float | None, is_offloaded: bool) -> None:
        self._context = context
        self._slots = slots
        self._step_seconds = step_seconds
        self._tuning = tuning_for(is_offloaded=is_offloaded)
        self._tokens_per_second = 0.0
        self._is_shortests_turn = False
        self._chunks_in_a_row = 0
        self._has_just_paused_prefill = False
        self._has_just_decoded_media = False
        # Unequal spans take several micro-batches on a hybrid. A later one can move an earlier one's recurrent state,
        # which leaves its copies for rolling back behind, and llama.cpp then rolls back to another sequence's.
        self._drafts = DraftPolicy(needs_equal_drafts=not context.family.rewinds)

    def next_batch(self, running: list[Generation], *, has_mixed_groups: bool) -> ScheduledBatch | None:
        """Return the next batch, or None if there is nothing to decode yet. Media and text take turns."""
        at_media = [each for each in running if each.next_media]
        at_text = [each for each in running if not each.next_media] if at_media else running
        if at_media and not (at_text and self._has_just_decoded_media):
            batch = self._media_batch(at_media, may_wait=not at_text)
            if batch:
                self._has_just_decoded_media = True
                return batch
        self._has_just_decoded_media = False
        if not at_text:
            return None
        return self._text_batch(at_text, is_repeatable=running[0].request.is_repeatable and not has_mixed_groups)

    def record(self, batch: ScheduledBatch) -> DraftCost:
        """Learn from the time that a decoded batch took, and return what its drafts cost."""
        replies, extra_tokens = len(batch.spans), batch.token_count - len(batch.spans)
        if batch.may_have_drafts:
            plain_seconds = self._drafts.record(replies, batch.token_count, batch.seconds)
            return DraftCost((batch.seconds - plain_seconds) / max(1, extra_tokens), plain_seconds / replies)
        if extra_tokens >= self._tuning.least_chunk_tokens // 2 and not batch.media:
            self._tokens_per_second = batch.token_count / batch.seconds
        return DraftCost(0.0, 0.0)

    def _media_batch(self, generations: list[Generation], *, may_wait: bool) -> ScheduledBatch | None:
        """Return a batch for the first request whose next image or audio has been encoded."""
        encodings = []
        for generation in generations:
            # Encoding can take seconds, so where streams are waiting, it runs on another thread.
            encodings.append(generation.encode_next_media(in_background=self._step_seconds is not None))
            if encodings[-1].done() and (chunk := generation.next_media):
                span = TokenSpan(generation.slot.memory.sequence, generation.position, chunk.tokens, 0)
                return ScheduledBatch({generation: span}, media=chunk)
        if may_wait:
            wait(encodings[:1], _ENCODER_WAIT_SECONDS)
        return None

    def _text_batch(self, generations: list[Generation], *, is_repeatable: bool) -> ScheduledBatch:
        replies = {each: each.next_span(1) for each in generations if each.remaining == 1}
        prefilling = [each for each in generations if each.remaining > 1]
        was_paused, self._has_just_paused_prefill = self._has_just_paused_prefill, False
        if not prefilling:
            self._chunks_in_a_row = 0
            return ScheduledBatch(replies | self._drafted(list(replies)), may_have_drafts=True)

        prompt_tokens = sum(each.remaining for each in prefilling)
        room = self._chunk_tokens(has_replies=bool(replies), is_repeatable=is_repeatable)
        if self._tuning.most_idle_tokens and prefilling[0].request.idle:
            room = min(room, self._tuning.most_idle_tokens)
        if prompt_tokens < self._tuning.tile_tokens // 2 or not self._context.attends_to_own_cells:
            self._chunks_in_a_row = 0
            room = min(room, self._context.step_tokens - len(replies))
            return ScheduledBatch(replies | self._next_chunk(prefilling, room))

        # Flash attention keeps to each sequence's own cells only in a batch of equal spans, so mixing replies and
        # prefill is slow. They get separate batches, and take turns unless the prefill is about to end.
        ends_soon = prompt_tokens <= (self._tuning.most_chunks_in_a_row - self._chunks_in_a_row) * room
        if self._step_seconds and not ends_soon and not was_paused:
            self._chunks_in_a_row = 0
            if replies:
                self._has_just_paused_prefill = True
                return ScheduledBatch(replies)
        self._chunks_in_a_row += 1
        return ScheduledBatch(self._next_chunk(prefilling, room))

    def _chunk_tokens(self, *, has_replies: bool, is_repeatable: bool) -> int:
        """Return how many prompt tokens the next batch may have."""
        most, tile = self._context.step_tokens, self._tuning.tile_tokens
        if self._step_seconds is None or not self._tuning.sizes_chunks_by_time:
            return most
        if is_repeatable:
            # The clock must not decide where a seeded prompt is split.
            return min(most, tile)
        tokens = int(self._tokens_per_second * self._step_seconds)
        if has_replies and 0 < tokens < tile:
            return max(tokens, self._tuning.least_chunk_tokens)
        return min(most, max(1, tokens // tile) * tile)

    def _next_chunk(self, prefilling: list[Generation], room: int) -> Spans:
        """Share `room` tokens out among the prompts."""
        if not room:
            return {}
        # The shortest prompt and the oldest go first in turn. So short prompts need not wait for long ones, nor long
        # ones for an endless run of short ones.
        self._is_shortests_turn = not self._is_shortests_turn
        if self._step_seconds and self._is_shortests_turn:
            prefilling = sorted(prefilling, key=lambda generation: generation.remaining)
        if any(generation.scores_next_span for generation in prefilling):
            room = min(room, MAX_SCORED_TOKENS)
        spans = {}
        for generation in prefilling:
            if room:
                spans[generation] = generation.next_span(room)
                room -= len(spans[generation].tokens)
        return spans

    def _drafted(self, replies: list[Generation]) -> Spans:
        """Return longer spans for the replies that have a draft worth trying.

        Drafts take only cells that are free, and never those of a prefix that is kept for later.
        """
        most = self._context.rollback_tokens
        drafters = {each: each.drafter for each in replies if each.drafter and most and each.reply.token_count}
        wanted = [(drafter, each.tokens, min(most, each.tokens_left - 1)) for each, drafter in drafters.items()]
        rows = self._slots.free_cells(at_most=MOST_ROWS) if drafters else 0
        drafts = self._drafts.choose(wanted, rows, len(replies))
        return {each: each.drafted_span(draft) for each, draft in zip(drafters, drafts, strict=True) if draft}
