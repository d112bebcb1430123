"""`--calibrate`: estimates the model's bias among the labels from all of a job's rows, and takes it out of each.

Where the true labels are about equally common, the bias is each label's mean log probability over the rows. But the
mean is also high for a label that really is common, and taking it out would then spread that label's rows among the
others. So `estimate_bias` first asks which of the two the rows look like.

A row's answer then depends on all the others. The journal therefore keeps the engine's results, and not the output.
"""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from llamakv.jobs.answers import Result, RowResults
from llamakv.jobs.journal import Journal
from llamakv.jobs.rows import Row

Numbers = npt.NDArray[np.float64]

_FEWEST_ROWS_PER_LABEL = 5
# More rows than this would hardly change the estimate, so a larger job is sampled.
_MOST_ROWS = 10_000
_LEAST_PROBABILITY = 1e-300
# In doubt, no label moves by more than this share of the scores' standard deviation.
_DOUBTFUL_SHIFT = 0.5
_LEAST_VARIANCE = 1e-3
_CLEARLY_BETTER = 4.0
"""A difference in log likelihood."""


class LabelBias(NamedTuple):
    """What to take off each label's log probability."""

    offsets: Numbers
    caveat: str | None = None
    """Why that is less than the rows' mean, in words for the user."""


def estimate_bias(probabilities: Numbers, labels: Sequence[str]) -> LabelBias:
    """Return the bias that these rows show. Each row has a probability for each of the labels."""
    fewest = _FEWEST_ROWS_PER_LABEL * len(labels)
    scores = np.log(np.unique(probabilities, axis=0).clip(_LEAST_PROBABILITY))
    if len(scores) < fewest:
        return LabelBias(np.zeros(len(labels)), f"it takes {fewest:,} different rows, so nothing was changed")
    scores -= scores.mean(axis=1, keepdims=True)
    mean, given = scores.mean(axis=0), scores.argmax(axis=1)

    # The mean is bias if the labels that result from taking it out follow real clusters of rows. They must fit clearly
    # better than the present labels do, and than one label for all. Chance alone gains more with more labels.
    as_even = _log_likelihood(scores, (scores - mean).argmax(axis=1), is_even=True)
    as_given = _log_likelihood(scores, given, is_even=False)
    as_one = _log_likelihood(scores, np.zeros(len(scores), np.intp), is_even=False)
    if as_even > max(as_given, as_one) + _CLEARLY_BETTER + len(labels) * (len(labels) - 1) / 2:
        return LabelBias(mean)

    # Otherwise only close calls may change, and the fewer of them the further the rarest label is from an even share.
    distance = float(np.abs(mean).max() / np.sqrt(scores.var(axis=0).mean() + _LEAST_VARIANCE))
    evenness = float(np.bincount(given, minlength=len(labels)).min() * len(labels) / len(scores))
    share = evenness * _DOUBTFUL_SHIFT / max(_DOUBTFUL_SHIFT, distance)
    leader = labels[mean.argmax()]
    caveat = f"the rows do not show whether {leader!r:.60} is favoured or common, so only close calls could change"
    return LabelBias(share * mean, caveat if share < 0.5 else None)


def _log_likelihood(scores: Numbers, clusters: npt.NDArray[np.intp], *, is_even: bool) -> float:
    """Return the log likelihood of the rows, less a constant, under a mixture of Gaussians with one covariance.

    Each Gaussian is fitted to a cluster of rows. With `is_even`, every label is equally likely, whatever its size.
    """
    rows, labels = scores.shape
    _, members, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    centres = np.zeros((len(sizes), labels))
    np.add.at(centres, members, scores / sizes[members, None])
    residuals = scores - centres[members]
    variances, axes = np.linalg.eigh(residuals.T @ residuals / rows + _LEAST_VARIANCE * np.eye(labels))
    points, centres = (each @ axes / np.sqrt(variances) for each in (scores, centres))
    distances = (points**2).sum(axis=1, keepdims=True) - 2 * points @ centres.T + (centres**2).sum(axis=1)
    weights = np.full(len(sizes), 1 / labels) if is_even else sizes / rows
    by_row = np.logaddexp.reduce(np.log(weights) - distances / 2, axis=1)
    return float(by_row.sum() - rows * np.log(variances).sum() / 2)


def save_results(row: Row, results: RowResults) -> bytes:
    """Return what the journal of a calibrated job keeps of a row."""
    return json.dumps(results).encode()


class CalibratedRows:
    """The results of a journal's first `count` rows, with each question's bias taken out. They can be iterated again.

    Args:
        label_sets: The labels of each question that has any.
    """

    def __init__(self, journal: Journal, count: int, label_sets: Mapping[str, Sequence[str]]) -> None:
        self._journal = journal
        self._count = count
        self.biases = {question: self._estimate(question, labels) for question, labels in label_sets.items()}

    def __iter__(self) -> Iterator[RowResults]:
        for results in self._saved():
            for question, bias in self.biases.items():
                for choice in _scored_choices(results, question):
                    _take_out(bias, choice)
            yield results

    def _saved(self) -> Iterator[RowResults]:
        return (json.loads(saved.text) for saved in islice(self._journal.consecutive_rows(), self._count))

    def _estimate(self, question: str, labels: Sequence[str]) -> LabelBias:
        sample: list[Numbers] = []
        chance = random.Random(0)  # The same rows must give the same output.
        choices = (choice for results in self._saved() for choice in _scored_choices(results, question))
        for seen, choice in enumerate(choices, start=1):
            probabilities = np.array(list(choice["probabilities"].values()))
            if seen <= _MOST_ROWS:
                sample.append(probabilities)
            elif (place := chance.randrange(seen)) < _MOST_ROWS:
                sample[place] = probabilities
        return estimate_bias(np.reshape(sample, (-1, len(labels))), labels)


def _scored_choices(results: RowResults, question: str) -> list[Result]:
    """Return the choices that have a label. A row may have failed, or have had a grammar of its own."""
    return [choice for choice in results.get(question, {}).get("choices", ()) if choice.get("probabilities")]


def _take_out(bias: LabelBias, choice: Result) -> None:
    """Change a choice's probabilities, and with them its label and its confidence."""
    before = np.array(list(choice["probabilities"].values()))
    scores = np.log(before.clip(_LEAST_PROBABILITY)) - bias.offsets
    after = np.exp(scores - np.logaddexp.reduce(scores))
    choice["probabilities"] = dict(zip(choice["probabilities"], after.tolist(), strict=True))
    choice["confidence"] *= float(after.max() / before.max())
    label = list(choice["probabilities"])[after.argmax()]
    if "message" in choice:
        choice["message"]["content"] = label
    else:
        choice["text"] = label
