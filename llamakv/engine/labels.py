"""Classification: scores a request's fixed labels in place of sampling a reply, and corrects for the model's bias.

A small model favours some labels whatever the text, often by more than the text can outweigh. The bias is its mean
answer to the labels' probes. They hold nothing of any row, so a row's answer does not depend on the other rows.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from llamakv.cache.namespaces import salted
from llamakv.cache.prefix.stats import Counters
from llamakv.cache.prefix.tokens import as_tokens, common_length
from llamakv.engine.generation import Generation
from llamakv.engine.slots import Slot
from llamakv.llamacpp.adapters import adapter_settings
from llamakv.llamacpp.batch import Batch, TokenSpan
from llamakv.llamacpp.memory import Bookmark
from llamakv.model import Model
from llamakv.output.detokenizer import log_softmax
from llamakv.request import Done, Event, Failed, Request, Scores, Staging, Text

Bias = npt.NDArray[np.float64]
"""For each label, the number that its probability is divided by."""

_REMEMBERED_BIASES = 64
# This share of an even probability is added to each bias, to bound the correction for a label that no probe brings out.
_LEAST_BIAS = 0.1


class LabelScoring(Generation):
    """A generation that decodes every spelling of every label, and answers with the likeliest label.

    The spellings form a tree of tokens. This walks it a token for each step, in the one slot that holds the prompt, and
    rewinds between branches. In sorted order, spellings that begin alike are neighbours, so the tree is never built.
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
        """How many tokens each spelling has in common with the one before. The -1 at each end stops the scans there."""
        self._scores = np.zeros(len(self._spellings))
        self._current = 0
        """The index of the spelling that is being decoded."""
        self._has_opened = not self._labels.opener
        self._root: int | None = None
        """The position at which the labels start. It is None while the model may still be reasoning."""
        self._bookmark: Bookmark | None = None
        """The slot's state at the root, which a model that cannot rewind needs."""

    @property
    def store_limit(self) -> int:
        return min(super().store_limit, self.stats.prompt_tokens)

    def cells_to_come(self, held_cells: int, reply_tokens: int) -> int:
        if self.request.sampling.grammar:
            return super().cells_to_come(held_cells, reply_tokens)
        return self.sequence.cells - held_cells + self._labels.longest

    def replay(self) -> bool:
        return False

    def start(self, slot: Slot) -> None:
        # A bookmark belongs to its slot, which another request may have had since a preemption.
        self._bookmark = None
        super().start(slot)
        self._bookmark_root()

    def next_span(self, room: int) -> TokenSpan:
        if self._root is not None and self.position < self._root and not self.slot.memory.family.rewinds:
            room = min(room, self._root - self.position)
        return super().next_span(room)

    def advance(self, count: int, seconds: float) -> None:
        super().advance(count, seconds)
        self._bookmark_root()

    def _bookmark_root(self) -> None:
        if self.position == self._root and not self.slot.memory.family.rewinds:
            self._bookmark = self.slot.memory.bookmark()

    def _sample(self, batch: Batch, output: int) -> None:
        """Use the logits to score the next tokens of the labels, and choose the token to decode next."""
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
            self._bookmark_root()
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
            slot.keep_first(self.sequence.cells_before(length))
            self._set_position(length)
        else:
            slot.clear()
            self.start(slot)

    def _rewind(self, length: int) -> bool:
        """Take the slot back to `length` tokens, through the bookmark if need be. Return False if that fails."""
        memory = self.slot.memory
        if not (memory.can_rewind(length) if memory.family.rewinds else self._bookmark):
            return False
        if memory.family.has_ranges:
            memory.cut(length)
        else:
            memory.clear()
        return self._bookmark is None or memory.return_to(self._bookmark)

    def _answer(self) -> None:
        """Add up each label's spellings, divide the bias out, and emit the best label with all the scores."""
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
        self._note_first_token()
        reasoning = (output for output in self.reply.end("stop") if not isinstance(output, Text))
        for event in (*reasoning, Text(best), Scores(probabilities, probabilities[best] * any_label)):
            self._emit(event)


@dataclass(eq=False)
class _Measurement:
    """The probes of one set of labels, while they run."""

    key: Hashable
    answers: dict[Request, list[float]]
    """Each probe's probabilities."""
    unfinished: int
    held: dict[Request, None] = field(default_factory=dict)
    """The requests that wait for it, in order of arrival."""
    error: Exception | None = None


class Calibrator:
    """Stands between a scheduler's callers and its queue, and holds a request back until its labels' bias is known."""

    def __init__(self) -> None:
        self.ready: deque[tuple[Request, Bias | None]] = deque()
        """The requests and probes that may run now, each with its bias. The scheduler takes them from here."""
        self._biases: OrderedDict[Hashable, Bias] = OrderedDict()
        self._running: dict[Hashable, _Measurement] = {}
        self._probes: dict[Request, _Measurement] = {}

    def add(self, request: Request) -> None:
        """Make `request` ready, or else the probes that it must wait for."""
        if request.labels is None or not request.labels.probes:
            self.ready.append((request, None))
            return
        key = _key_of(request)
        if key in self._biases:
            self._biases.move_to_end(key)
            self.ready.append((request, self._biases[key]))
            return
        if key not in self._running:
            self._start(key, request)
        self._running[key].held[request] = None

    def release(self, request: Request) -> None:
        """Make `request` ready now if it is being held back, so that the scheduler can cancel it."""
        measurement = self._running.get(_key_of(request))
        if measurement and request in measurement.held:
            del measurement.held[request]
            self.ready.append((request, None))

    def take(self, events: list[tuple[Request, Event]]) -> list[tuple[Request, Event]]:
        """Consume the probes' events, and return the others."""
        others = []
        for request, event in events:
            measurement = self._probes.get(request)
            if measurement is None:
                others.append((request, event))
            elif isinstance(event, Scores):
                measurement.answers[request] = list(event.probabilities.values())
            elif isinstance(event, Done | Failed):
                del self._probes[request]
                measurement.unfinished -= 1
                if isinstance(event, Failed):
                    measurement.error = event.error
                if not measurement.unfinished:
                    others += self._finish(measurement)
        return others

    def _start(self, key: Hashable, request: Request) -> None:
        """Make the probes ready for a request whose bias is not known yet."""
        assert request.labels
        labels = replace(request.labels, probes=())
        # They are private, so that they are neither stored nor counted as the user's requests.
        probes = [
            Request(prompt, 1, request.adapters, request.namespace, labels=labels, is_private=True)
            for prompt in request.labels.probes
        ]
        if request.staging:
            # A seeded request must repeat to the bit. So its probes start in an empty context, and under a namespace
            # in which nothing is ever stored, since a hit would split their prompts in another way.
            namespace, staging = salted(request.namespace, "label probes"), Staging(object(), 0)
            probes = [
                replace(probe, namespace=namespace, staging=staging, storing="none", is_repeatable=True)
                for probe in probes
            ]
        self._running[key] = measurement = _Measurement(key, {probe: [] for probe in probes}, len(probes))
        for probe in probes:
            self._probes[probe] = measurement
            self.ready.append((probe, None))

    def _finish(self, measurement: _Measurement) -> list[tuple[Request, Event]]:
        """Make the requests that waited ready. If a probe failed, return their failures instead."""
        del self._running[measurement.key]
        if measurement.error:
            return [(request, Failed(measurement.error)) for request in measurement.held]
        mean = np.mean(list(measurement.answers.values()), axis=0)
        self._biases[measurement.key] = bias = mean + _LEAST_BIAS / len(mean)
        if len(self._biases) > _REMEMBERED_BIASES:
            self._biases.popitem(last=False)
        for request in measurement.held:
            self.ready.append((request, bias))
        return []


def _key_of(request: Request) -> Hashable:
    """Return all that a bias depends on."""
    return request.labels, repr(adapter_settings(request.adapters)), request.namespace, request.staging is None
