"""Classification: scores a request's fixed labels in place of sampling a reply, and corrects for the model's bias.

A small model favours some labels whatever the text, often by more than the text can outweigh. The bias is its mean
answer to the labels' probes. They hold nothing of any row, so a row's answer does not depend on the other rows.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from llamakv.cache.namespaces import salted
from llamakv.cache.prefix.stats import Counters
from llamakv.engine.generation import Generation
from llamakv.engine.slots import Slot
from llamakv.llamacpp.adapters import adapter_settings
from llamakv.llamacpp.batch import Batch, TokenSpan
from llamakv.llamacpp.handle import Logits
from llamakv.llamacpp.memory import Bookmark
from llamakv.model import Model
from llamakv.output.detokenizer import log_softmax
from llamakv.request import Done, Event, Failed, Labels, Request, Scores, Staging, Text

Bias = npt.NDArray[np.float64]
"""For each label, the number that its probability is divided by."""

TOLERANCE = 0.001
"""The most that skipping improbable labels may change a probability or the confidence."""

_REMEMBERED_BIASES = 64
# This share of an even probability is added to each bias, to bound the correction for a label that no probe brings out.
_LEAST_BIAS = 0.1


class _Branch(NamedTuple):
    """The spellings from `start` to `end`, in sorted order, which have their first `depth` tokens in common."""

    logprob: float
    """The log probability of those tokens, which no spelling of the branch can exceed."""
    start: int
    end: int
    depth: int


class _LabelTree:
    """The search through one prompt's spellings, which form a tree of tokens. It goes depth first, likeliest first.

    In sorted order a branch is a range of spellings, so the tree is never built. Branches that together can change no
    probability by more than `tolerance` are not decoded. Their spellings share the probability of their common start.
    """

    def __init__(self, labels: Labels, bias: Bias | None, tolerance: float) -> None:
        self._labels = labels
        self._spellings = sorted(labels.spellings)
        numbers = {name: number for number, name in enumerate(labels.names)}
        self._owners = np.array([numbers[labels.spellings[spelling]] for spelling in self._spellings])
        self._corrections = np.zeros(len(numbers)) if bias is None else -np.log(bias)
        self._scores = np.zeros(len(self._spellings))
        self._branch = _Branch(0.0, 0, len(self._spellings), 0)
        self._waiting: list[_Branch] = []
        self._log_tolerance = math.log(tolerance) if tolerance else -math.inf
        # Each of these sums is kept as it is, for the confidence, and with the bias out, for the probabilities.
        self._scored = np.full(2, -np.inf)
        self._skipped = np.full(2, -np.inf)

    def next_path(self, logprobs: Logits) -> tuple[int, ...] | None:
        """Take the log probabilities after the last path, or at first after the prompt, and return the next path.

        All but its last token begin the last path too. None means that the search has ended.
        """
        self._split(self._branch, logprobs)
        while self._waiting:
            self._branch = self._waiting.pop()
            if not self._skip(self._branch):
                return self._spellings[self._branch.start][: self._branch.depth]
        return None

    def scores(self) -> Scores:
        """Add up each label's spellings, and divide the bias out."""
        scores = np.full(len(self._labels.names), -np.inf)
        np.logaddexp.at(scores, self._owners, self._scores)
        any_label = min(1.0, float(np.exp(np.logaddexp.reduce(scores))))
        scores += self._corrections
        shares = np.exp(scores - np.logaddexp.reduce(scores)).tolist()
        return Scores(dict(zip(self._labels.names, shares, strict=True)), max(shares) * any_label)

    def _split(self, branch: _Branch, logprobs: Logits) -> None:
        """Score the spelling that ends at `branch`, if one does, and queue a branch for each token that goes on."""
        logprob, start, end, depth = branch
        is_complete = len(self._spellings[start]) == depth
        following = Counter(spelling[depth] for spelling in self._spellings[start + is_complete : end])
        if is_complete:
            # A full stop does not close the label "3" where another is "3.5".
            closers = self._labels.closers
            closers = closers[~np.isin(closers, list(following))] if following else closers
            self._scores[start] = score = logprob + np.logaddexp.reduce(logprobs[closers], dtype=np.float64)
            self._scored = np.logaddexp(self._scored, [score, score + self._corrections[self._owners[start]]])
        edges = pairwise(accumulate(following.values(), initial=start + is_complete))
        self._waiting += sorted(
            _Branch(logprob + float(logprobs[token]), low, high, depth + 1)
            for token, (low, high) in zip(following, edges, strict=True)
        )

    def _skip(self, branch: _Branch) -> bool:
        """Estimate a branch and return True, if it and those skipped so far are negligible beside what was scored."""
        logprob, start, end, _ = branch
        skipped = np.logaddexp(self._skipped, [logprob, logprob + self._corrections[self._owners[start:end]].max()])
        if (skipped > self._scored + self._log_tolerance).any():
            return False
        self._skipped = skipped
        self._scores[start:end] = logprob - math.log(end - start)
        return True


class LabelScoring(Generation):
    """A generation that decodes the spellings of its labels, and answers with the likeliest label.

    It follows the paths of a `_LabelTree` in the one slot that holds the prompt, and rewinds between branches.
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
        self._has_opened = not self._labels.opener
        self._root: int | None = None
        """The position at which the labels start. It is None while the model may still be reasoning."""
        self._tree: _LabelTree | None = None
        """The search. It is made only at the root, since thousands of a batch's requests may be waiting."""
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
            self._tree = _LabelTree(self._labels, self._bias, 0 if self.request.scores_every_label else TOLERANCE)
        assert self._tree
        path = self._tree.next_path(log_softmax(batch.logits(output)))
        if path is None:
            self._answer(self._tree.scores())
            return
        if len(self.tokens) >= self._root + len(path):
            self._go_back(self._root + len(path) - 1 if self.slot.memory.family.rewinds else self._root)
        for token in path[len(self.tokens) - self._root :]:
            self._append(token)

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

    def _answer(self, scores: Scores) -> None:
        """Emit the best label, with all the scores."""
        best = max(scores.probabilities, key=scores.probabilities.__getitem__)
        self._note_first_token()
        reasoning = (output for output in self.reply.end("stop") if not isinstance(output, Text))
        for event in (*reasoning, Text(best), scores):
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
        self._planned: dict[Request, Bias | None] = {}
        """The requests that share prefixes by a batch's plan, and came while probes were running, each with its bias.

        They all wait for the last probe. Released by their labels, a row's questions would no longer be neighbours.
        """

    def add(self, request: Request) -> None:
        """Make `request` ready, or else the probes that it must wait for."""
        key = _key_of(request) if request.labels and request.labels.probes else None
        if key in self._biases:
            self._biases.move_to_end(key)
        elif key and key not in self._running:
            self._start(key, request)
        if request.branches and self._running:
            self._planned[request] = None
        if key in self._running:
            self._running[key].held[request] = None
        else:
            self._pass_on(request, self._biases.get(key))

    def release(self, request: Request) -> None:
        """Make `request` ready now if it is being held back, so that the scheduler can cancel it."""
        measurement = self._running.get(_key_of(request))
        held = measurement.held if measurement else {}
        if request in held or request in self._planned:
            held.pop(request, None)
            self._planned.pop(request, None)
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
        if not self._running:
            self.ready += self._planned.items()
            self._planned.clear()
        return others

    def _pass_on(self, request: Request, bias: Bias | None) -> None:
        if request in self._planned:
            self._planned[request] = bias
        else:
            self.ready.append((request, bias))

    def _start(self, key: Hashable, request: Request) -> None:
        """Make the probes ready for a request whose bias is not known yet."""
        assert request.labels
        labels = replace(request.labels, probes=())
        # They are private, so that they are neither stored nor counted as the user's requests.
        probe = Request(request.prompt, 1, request.adapters, request.namespace, labels=labels, is_private=True)
        # Dividing by a small bias would magnify the error of a skipped label.
        probes = [replace(probe, prompt=prompt, scores_every_label=True) for prompt in request.labels.probes]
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
            for request in measurement.held:
                self._planned.pop(request, None)
            return [(request, Failed(measurement.error)) for request in measurement.held]
        mean = np.mean(list(measurement.answers.values()), axis=0)
        self._biases[measurement.key] = bias = mean + _LEAST_BIAS / len(mean)
        if len(self._biases) > _REMEMBERED_BIASES:
            self._biases.popitem(last=False)
        for request in measurement.held:
            self._pass_on(request, bias)
        return []


def _key_of(request: Request) -> Hashable:
    """Return all that a bias depends on."""
    return request.labels, repr(adapter_settings(request.adapters)), request.namespace, request.staging is None
