"""Splits documents into parts that each fit in the context, at boundaries that outlast an edit.

Filling one part after another would move every boundary behind an edit, and with it the KV of every later part. So each
possible boundary has a rank, which is a hash of what follows it, and whatever is too large is cut at its highest rank.
An edit then splits or joins only the parts that it touches. The price is that parts are half full on average.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

import numpy as np
import xxhash

from llamakv.chat.captions import Captions
from llamakv.chat.files import name_tags, without_name_tags
from llamakv.conversations.conversation import Document
from llamakv.errors import LlamaKVError

DocumentPart = list[Document]
"""Some whole documents, or one piece of a large one."""

# Where a text may be cut, from the best place to the worst: before a heading or a slide, and after a paragraph, a line,
# a sentence, a word, or a few characters.
_CUTS = (
    re.compile(r"(?<=\n\n)(?=#+ |\[Slide \d)"),
    re.compile(r"(?<=\n\n)(?!\n)"),
    re.compile(r"(?<=\n)"),
    re.compile(r"(?<=[.!?] )|(?<=。)"),
    re.compile(r"(?<= )(?! )"),
    re.compile(r"(.{16})", re.DOTALL),
)
# Headings and a table's header are repeated only if they would fit in a part this many times.
_CAPTIONS_IN_A_PART = 4


def split_into_parts(documents: Sequence[Document], fits: Callable[[DocumentPart], bool]) -> list[DocumentPart]:
    """Return the documents in parts that `fits` accepts. Their order and their times make no difference."""
    by_name = sorted(documents, key=lambda document: (document.name is None, document.name or ""))
    parts: list[DocumentPart] = []
    for run, is_fitting in _runs([each.name or "" for each in by_name], lambda run: fits(by_name[run])):
        if is_fitting:
            parts.append(by_name[run])
        else:
            parts += _pieces_of(by_name[run.start], fits)
    return parts


def _pieces_of(document: Document, fits: Callable[[DocumentPart], bool]) -> Iterator[DocumentPart]:
    """Yield a document in pieces, each under its name. No piece has a number, since an edit would change those."""
    opening, ending = name_tags(document.name)
    text = without_name_tags(document)
    captions = Captions(text, document.name or "")

    def as_part(content: str) -> DocumentPart:
        return [replace(document, text=opening + content.rstrip() + ending)]

    @cache
    def if_small(caption: str) -> str:
        return caption if fits(as_part(caption * _CAPTIONS_IN_A_PART)) else ""

    def piece(start: int, end: int) -> DocumentPart:
        return as_part(if_small(captions.at(start)) + text[start:end])

    def pieces(start: int, end: int, cuts: Sequence[re.Pattern[str]]) -> Iterator[DocumentPart]:
        if not cuts:
            raise LlamaKVError(f"the context has no room for any of {document.name or 'the piped text'}; raise -c")
        units = list(filter(None, cuts[0].split(text[start:end])))
        edges = list(accumulate(map(len, units), initial=start))
        for run, is_fitting in _runs(units, lambda run: fits(piece(edges[run.start], edges[run.stop]))):
            first, last = edges[run.start], edges[run.stop]
            if not is_fitting:
                yield from pieces(first, last, cuts[1:])
                continue
            # A piece that has only what the next one repeats would be asked for nothing.
            repeated = if_small(captions.at(last)).splitlines() if last < len(text) else []
            if any(line.strip() and line not in repeated for line in text[first:last].splitlines()):
                yield piece(first, last)

    return pieces(0, len(text), _CUTS)


def _runs(units: Sequence[str], fits: Callable[[slice], bool]) -> Iterator[tuple[slice, bool]]:
    """Cut the units into runs that fit, or that are one unit. Yield them in order, each with whether it fits."""
    ranks = np.fromiter(_ranks(units), np.int64, len(units))
    waiting = [slice(0, len(units))] if units else []
    while waiting:
        run = waiting.pop()
        is_fitting = fits(run)
        if is_fitting or run.stop - run.start == 1:
            yield run, is_fitting
        else:
            cut = run.start + 1 + int(ranks[run.start + 1 : run.stop].argmax())
            waiting += [slice(cut, run.stop), slice(run.start, cut)]


def _ranks(units: Sequence[str]) -> Iterator[int]:
    """Yield the rank of the boundary before each unit.

    Equal units are told apart by their count. An edit can change that, so repeats rank below all other units.
    """
    counts = Counter[str]()
    for unit in units:
        rank = xxhash.xxh32_intdigest(unit.encode(errors="replace"), seed=counts[unit])
        yield -rank if counts[unit] else rank
        counts[unit] += 1
