"""Scoring fixed labels in place of sampling a reply."""

from collections.abc import Callable

import numpy as np

from llamakv.conversation.reply import log_softmax
from llamakv.engine.generation import Generation
from llamakv.llama.batch import Batch
from llamakv.llama.model import Model
from llamakv.prefix.stats import Counters
from llamakv.request import Event, Request, Scores, Text
from llamakv.store.record import Payload

Path = tuple[int, ...]


class Labelling(Generation):
    """Walks the tree of the labels' tokens, a token for each step, in the one sequence that holds the prompt."""

    def __init__(
        self, model: Model, request: Request, emit: Callable[[Event], None], counts: dict[str, Counters]
    ) -> None:
        super().__init__(model, request, emit, counts)
        assert request.labels
        self._labels = request.labels
        self._scores = dict.fromkeys(self._labels.tokens, 0.0)
        self._unvisited = sorted({each[:end] for each in self._labels.tokens.values() for end in range(len(each) + 1)})
        self._path: Path = ()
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
            self._root = len(self.tokens)
            self._checkpoint = None if self.slot.memory.family.rewinds else self.slot.memory.export_checkpoint()
        if self._path == self._unvisited[0]:
            self._score(self._unvisited.pop(0), log_softmax(batch.logits(output)))
        if not self._unvisited:
            self._answer()
            return
        target = self._unvisited[0]
        if target[: len(self._path)] != self._path:
            self._go_back(self._root, target[:-1])
        self._path = target[: len(self._path) + 1]
        self._append(self._path[-1])

    def _score(self, path: Path, logprobs: np.ndarray) -> None:
        for label, tokens in self._labels.tokens.items():
            if tokens[: len(path)] == path:
                following = tokens[len(path) : len(path) + 1] or self._labels.endings
                self._scores[label] += float(np.logaddexp.reduce(logprobs[list(following)]))

    def _go_back(self, root: int, path: Path) -> None:
        """To `path`, or for a model that cannot rewind, to the root."""
        self.save()
        slot, memory = self.slot, self.slot.memory
        self._path = path if memory.family.rewinds else ()
        length = root + len(self._path)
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
        scores = np.array(list(self._scores.values()))
        probabilities = dict(zip(self._scores, np.exp(scores - np.logaddexp.reduce(scores)).tolist(), strict=True))
        self.stats.first_token_seconds = self.stats.first_token_seconds or self._elapsed()
        reasoning = (output for output in self.reply.end("stop") if not isinstance(output, Text))
        scored = Scores(probabilities, float(np.exp(scores.max())))
        for event in (*reasoning, Text(max(probabilities, key=probabilities.__getitem__)), scored):
            self._emit(event)
