"""Scoring fixed labels in place of sampling a reply."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from llamakv.conversation.reply import log_softmax
from llamakv.engine.calibrating import Bias
from llamakv.engine.generation import Generation
from llamakv.llama.batch import Batch
from llamakv.llama.model import Model
from llamakv.prefix.stats import Counters
from llamakv.prefix.tokens import as_tokens, common_length
from llamakv.request import Event, Request, Scores, Text
from llamakv.store.record import Payload


class LabelScoring(Generation):
    """Walks the tree of the labels' tokens, a token for each step, in the one sequence that holds the prompt.

    In sorted order, the spellings that begin with the same tokens are neighbours, so the tree is never built.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        emit: Callable[[Event], None],
        counts: dict[str, Counters],
        bias: Bias | None = None,
    ) -> None:
        super().__init__(model, request, emit, counts)
        assert request.labels
        self._labels = request.labels
        self._bias = bias
        self._spellings = sorted(self._labels.spellings)
        self._shared = [-1, *(common_length(*map(as_tokens, pair)) for pair in pairwise(self._spellings)), -1]
        """How many tokens each spelling has in common with the one before."""
        self._scores = np.zeros(len(self._spellings))
        self._current = 0
        """The spelling that is being decoded."""
        self._has_opened = not self._labels.opener
        self._root: int | None = None
        """Where the labels start. None while the model may still be reasoning."""
        self._checkpoint: Payload | None = None

    @property
    def store_limit(self) -> int:
        return min(super().store_limit, self.stats.prompt_tokens)

    def cells_to_come(self, held_cells: int, reply_tokens: int) -> int:
        if self.request.sampling.grammar:
            return super().cells_to_come(held_cells, reply_tokens)
        return self.sequence.cells - held_cells + self._labels.longest

    def replay(self) -> bool:
        return False

    def _sample(self, batch: Batch, output: int) -> None:
        if self._root is None:
            if self.request.sampling.grammar and not self._sampler.is_finished:
                super()._sample(batch, output)
                return
            if not self._has_opened:
                self._has_opened = True
                for token in self._labels.opener:
                    self._append(token)
                return
            self._root = len(self.tokens)
            self._checkpoint = None if self.slot.memory.family.rewinds else self.slot.memory.export_checkpoint()
        depth = len(self.tokens) - self._root
        # An earlier spelling has passed through the tokens that they share, and scored them for both.
        if depth > self._shared[self._current]:
            self._score(depth, log_softmax(batch.logits(output)))
        if depth == len(self._spellings[self._current]):
            self._current += 1
            if self._current == len(self._spellings):
                self._answer()
                return
            if self._shared[self._current] < depth:
                depth = self._shared[self._current] if self.slot.memory.family.rewinds else 0
                self._go_back(self._root + depth)
        self._append(self._spellings[self._current][depth])

    def _score(self, depth: int, logprobs: np.ndarray) -> None:
        """Add the next token's log probability to each spelling that begins with the `depth` tokens decoded so far."""
        end = self._current + 1
        while self._shared[end] >= depth:
            end += 1
        is_complete = depth == len(self._spellings[self._current])
        going_on = range(self._current + 1 if is_complete else self._current, end)
        following = [self._spellings[index][depth] for index in going_on]
        self._scores[going_on.start : end] += logprobs[following]
        if is_complete:
            # A full stop does not close the label "3" where another is "3.5".
            closers = self._labels.closers[~np.isin(self._labels.closers, following)]
            self._scores[self._current] += np.logaddexp.reduce(logprobs[closers].astype(np.float64))

    def _go_back(self, length: int) -> None:
        """Cut the sequence back to `length` tokens."""
        self.save()
        slot = self.slot
        # Others hold views of the old tokens.
        self._buffer = self._buffer.copy()
        self.sequence.tokens = self._buffer[:length]
        if len(slot.tokens) >= length and self._rewind(length):
            slot.inherit(slot, self.sequence.cells_before(length))
            self._hold(length)
        else:
            slot.clear()
            self.start(slot)

    def _rewind(self, length: int) -> bool:
        memory = self.slot.memory
        if memory.family.rewinds and not memory.can_rewind(length):
            return False
        memory.cut(length) if memory.family.has_ranges else memory.clear()
        return self._checkpoint is None or memory.import_checkpoint(self._checkpoint)

    def _answer(self) -> None:
        by_label = dict.fromkeys(self._labels.names, -np.inf)
        for spelling, score in zip(self._spellings, self._scores, strict=True):
            label = self._labels.spellings[spelling]
            by_label[label] = np.logaddexp(by_label[label], score)
        scores = np.array(list(by_label.values()))
        any_label = min(1.0, float(np.exp(np.logaddexp.reduce(scores))))
        if self._bias is not None:
            scores -= np.log(self._bias)
        probabilities = dict(zip(by_label, np.exp(scores - np.logaddexp.reduce(scores)).tolist(), strict=True))
        best = max(probabilities, key=probabilities.__getitem__)
        self.stats.first_token_seconds = self.stats.first_token_seconds or self._elapsed()
        reasoning = (output for output in self.reply.end("stop") if not isinstance(output, Text))
        for event in (*reasoning, Text(best), Scores(probabilities, probabilities[best] * any_label)):
            self._emit(event)
