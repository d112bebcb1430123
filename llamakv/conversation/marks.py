"""Marks that pass through a chat template within a string, and keep users' text from becoming control tokens."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

# Digits survive whatever a template does to text: trimming, changing case, and escaping as JSON.
_MARK = "9182736450172635"
BREAK = f"{_MARK}0"
"""The text on its two sides is tokenized apart."""
_MEDIA, _ASIDE = "1", "2"
_INDEX_DIGITS = 6
MEDIA = re.compile(rf"{_MARK}{_MEDIA}(\d{{{_INDEX_DIGITS}}})")
ASIDE = re.compile(rf"{_MARK}{_ASIDE}(\d{{{_INDEX_DIGITS}}})")
"""Before the name of a call that has text ahead of it."""
# Tokenizers mostly split where signs meet letters, so a break there changes nothing else.
_FIRST_WORD = re.compile(r"\b")


def media_mark(index: int) -> str:
    return f"{_MARK}{_MEDIA}{index:0{_INDEX_DIGITS}}"


def aside_mark(index: int) -> str:
    return f"{_MARK}{_ASIDE}{index:0{_INDEX_DIGITS}}"


def unbroken(text: str) -> str:
    return "".join(text.split(BREAK))


class SpecialTokenEscaper:
    """Puts a break into each occurrence of some special texts."""

    def __init__(self, specials: Iterable[str]) -> None:
        self._specials = {text for text in (*specials, _MARK) if len(text) > 1 and not text.isspace()}
        self._lengths: dict[str, set[int]] = {}
        for text in self._specials:
            self._lengths.setdefault(text[:2], set()).add(len(text))
        # Some vocabularies have thousands, which differ only late, so one pattern for them all would be slow.
        self._starts = re.compile(f"(?=({'|'.join(map(re.escape, self._lengths))}))")

    def __call__(self, value: Any) -> Any:
        """A copy of JSON data, with every string in it protected."""
        if isinstance(value, str):
            cuts = [0, *sorted(set(self._cuts(value))), len(value)]
            return BREAK.join(value[start:end] for start, end in pairwise(cuts))
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value

    def _cuts(self, text: str) -> Iterator[int]:
        for found in self._starts.finditer(text):
            start = found.start()
            for special in {text[start : start + length] for length in self._lengths[found[1]]} & self._specials:
                edge = _FIRST_WORD.search(special, 1)
                yield start + (edge.start() if edge and edge.start() < len(special) else 1)
