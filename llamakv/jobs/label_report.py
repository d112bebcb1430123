"""Counts the labels that a job gave, and compares them with a column of right ones."""

import decimal
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from llamakv.errors import LlamaKVError
from llamakv.jobs.answers import field_of
from llamakv.jobs.columns import absent_names, cell_text, fold, listed, none_if_nan, value_at
from llamakv.jobs.rows import JobInput

# Confidences differ by orders of magnitude between prompts, so the thresholds are the job's own quartiles.
_QUANTILES = (0.25, 0.5, 0.75)
_TWO_DIGITS = decimal.Context(2, decimal.ROUND_DOWN)


class LabelReport:
    """The labels that one question got. `truth_column` has the right ones, or is None."""

    def __init__(self, question: str, labels: Sequence[str], truth_column: str | None) -> None:
        self.question = question
        self.truth_column = truth_column
        self.counts = Counter(dict.fromkeys(labels, 0))
        self.pairs: Counter[tuple[str, str]] = Counter()
        """How many rows have each pair of a truth and an answer."""
        self.unknown_truths = 0
        """How many rows have a truth that is no label. Those whose truth is empty do not count."""
        self.first_unknown = ""
        self.calibration_caveat: str | None = None
        self._spellings = {fold(label): label for label in labels} | {label: label for label in labels}
        self._confidences = array("d")
        self._are_right = array("B")

    def add(self, columns: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """Count a row, given its input's columns and its new values by field. One without a single label is skipped."""
        answer, confidence = (values.get(field_of(self.question, field)) for field in ("answer", "confidence"))
        try:
            confidence = float("" if confidence is None else confidence)
        except (ValueError, TypeError):
            return
        self.counts[str(answer)] += 1
        given = self._truth_in(columns)
        # pandas stores a column of integers as floats once a cell is missing, and then writes them as 1.0.
        spellings = (given, fold(given), fold(given).removesuffix("."), given.removesuffix(".0"))
        truth = next(filter(None, map(self._spellings.get, spellings)), None)
        if truth:
            self.pairs[truth, str(answer)] += 1
            self._confidences.append(confidence)
            self._are_right.append(truth == answer)
        elif given:
            self.unknown_truths += 1
            self.first_unknown = self.first_unknown or given

    @property
    def right(self) -> int:
        return sum(self._are_right)

    def commonest_truth(self) -> tuple[str, int]:
        """Return the label that is right most often, and in how many rows."""
        truths: Counter[str] = Counter()
        for (truth, _), count in self.pairs.items():
            truths[truth] += count
        return truths.most_common(1)[0]

    def confusions(self) -> list[tuple[tuple[str, str], int]]:
        """Return each pair of a truth and a wrong answer with its count, the commonest first."""
        return [(pair, count) for pair, count in self.pairs.most_common() if pair[0] != pair[1]]

    def by_confidence(self) -> Iterator[tuple[float, int, int]]:
        """Yield some confidences, each with the number of right rows and of all rows that have at least that."""
        confidences, are_right = np.array(self._confidences), np.array(self._are_right)
        quartiles = np.quantile(confidences, _QUANTILES).tolist()
        for least in sorted({float(_TWO_DIGITS.create_decimal(repr(each))) for each in quartiles}):
            chosen = are_right[confidences >= least]
            yield least, int(chosen.sum()), len(chosen)

    def _truth_in(self, columns: Mapping[str, Any]) -> str:
        value = None
        if self.truth_column is not None:
            with suppress(LookupError):  # A JSON row may lack the key.
                value = value_at(self.truth_column, columns)
        return cell_text(none_if_nan(value)).strip()


def label_reports(source: JobInput, truth: Mapping[str, str]) -> list[LabelReport]:
    """Return an empty report for each question that has labels. Raise if a column of `truth` cannot be used."""
    label_sets = source.spec.label_sets
    for question, column in truth.items():
        if question not in label_sets:
            raise LlamaKVError(f"--truth {column} has no labels to be compared with; give --labels")
        if absent_names([column], source.columns):
            raise LlamaKVError(f"{source.name} has no column {column!r}; give --truth one of {listed(source.columns)}")
        with suppress(LookupError):  # This raises now, and not after the job, for a name that fits several columns.
            value_at(column, source.columns)
    if source.has_labels:
        label_sets = {"": ()} | label_sets
    return [LabelReport(question, labels, truth.get(question)) for question, labels in label_sets.items()]
