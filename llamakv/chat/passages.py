"""Finds the sentence of each part that is worded most like a question, so that a model can be pointed to it."""

import math
import re
from collections import Counter
from collections.abc import Sequence

# Runs of characters match other forms of a word, and work in scripts that have no spaces.
_RUN_CHARACTERS = 4
# A sentence must have this share of the question's runs, each weighed by how rare it is.
_LEAST_SHARE = 1 / 3
_MOST_CHARACTERS = 400
_SENTENCE_END = re.compile(r"\n|(?<=[.!?]) |(?<=。)")


def closest_passages(texts: Sequence[str], question: str) -> list[str | None]:
    """Return the sentence or line of each text that shares the most with a question, or None if none shares much."""
    asked = _folded(question)
    runs = sorted({asked[start : start + _RUN_CHARACTERS] for start in range(len(asked) - _RUN_CHARACTERS + 1)})
    candidates = [_candidates(text) for text in texts]
    counts = Counter(run for each in candidates for folded in each.values() for run in runs if run in folded)
    weights = {run: math.log(1 + sum(map(len, candidates)) / max(1, counts[run])) for run in runs}

    def closest(passages: dict[str, str]) -> str | None:
        best, best_weight = None, _LEAST_SHARE * sum(weights.values())
        for passage, folded in passages.items():
            weight = sum(weights[run] for run in runs if run in folded)
            if weight > best_weight:
                best, best_weight = passage, weight
        return best

    return [closest(each) for each in candidates]


def _candidates(text: str) -> dict[str, str]:
    """Return a text's sentences and lines that are short enough to repeat, each with its folded form."""
    passages = (passage.strip() for passage in _SENTENCE_END.split(text))
    # Another question would match by its "What is the", and answers nothing.
    statements = (passage for passage in passages if not passage.endswith("?"))
    return {passage: _folded(passage) for passage in statements if 0 < len(passage) <= _MOST_CHARACTERS}


def _folded(text: str) -> str:
    """Return a text's words in one letter case, with a space on each side of each."""
    return re.sub(r"\W+", " ", f" {text} ").casefold()
