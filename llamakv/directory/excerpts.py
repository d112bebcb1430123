"""The words that tell a stored prefix from the others."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

from llamakv.prefix.segment_note import BOILERPLATE, PREVIEW_TOKENS, SegmentHeader

_PREVIEW_CHARACTERS = 80
_GAP, _BAR = " ... ", " | "
# Without a spelling, control tokens can only be told by their looks.
_MARKER = re.compile(r"(?:<\|[^|<>\s]+\|>|<\w+_of_turn>|<bos>|</?s>)(?:(?:system|user|assistant|model)(?=[\n<]))?")


def preview_of(
    run: Sequence[SegmentHeader], start: int, end: int, branches: Sequence[int], parent: SegmentHeader | None
) -> str:
    """The run's first words, and those with which it goes on where the first and the last of its branches leave."""
    if not run[0].spelling:
        # Its first message may be the template's own, and must leave room for the next.
        first, bar, rest = _tidy(_text_of_previews(run, start, parent)).partition(_BAR)
        if rest and branches and len(first) > _PREVIEW_CHARACTERS // 2:
            first, bar = first[: _PREVIEW_CHARACTERS // 2 - len(_GAP)].rstrip(), _GAP
        return (first + bar + rest)[:_PREVIEW_CHARACTERS]
    preview = ""
    later = [
        position for position in sorted(set(branches)) if _text(run, start, position) and _text(run, position, end)
    ]
    cuts = sorted({*later[:1], *later[-1:]})
    for number, cut in enumerate(cuts, 1):
        room = _PREVIEW_CHARACTERS * number // (len(cuts) + 1) - len(preview)
        if len(text := _text(run, start, cut)) > room:
            preview, start = preview + text[: room - len(_GAP)].rstrip() + _GAP, cut
    return (preview + _text(run, start, end))[:_PREVIEW_CHARACTERS]


def _text(run: Sequence[SegmentHeader], start: int, end: int) -> str:
    """Of the tokens [start, end), or of enough of them to fill a preview."""
    spelled, text = b"", ""
    for segment in (segment for segment in run if segment.end > start):
        if start >= end or not segment.spelling or len(text) > _PREVIEW_CHARACTERS:
            break
        pieces = segment.pieces_from(start)[: end - start]
        spelled += b"".join(BOILERPLATE if piece.startswith(BOILERPLATE) else piece for piece in pieces)
        text, start = _tidy(spelled.decode(errors="ignore")), segment.end
    return text


def _tidy(text: str) -> str:
    """One line, with a bar wherever the template had written something."""
    parts = (" ".join(part.split()) for part in text.split(BOILERPLATE.decode()))
    return _BAR.join(filter(None, parts))


def _text_of_previews(run: Sequence[SegmentHeader], start: int, parent: SegmentHeader | None) -> str:
    """A segment's preview covers all of it only if it is short, and then the next one's follows on."""
    first, shared_tokens = run[0], start - run[0].start
    # An imported segment's preview starts where it did in the other directory, which can be before its range here.
    if shared_tokens >= PREVIEW_TOKENS:
        return _text_of_previews(run[1:], first.end, None) if run[1:] else ""
    text = first.preview
    pairs = zip(text, _raw_text(parent) if parent and shared_tokens else "", strict=False)
    shared = "".join(own for own, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    if len(shared.encode()) >= shared_tokens:
        text, start = text.removeprefix(shared), first.start
    for previous, segment in pairwise(run):
        if previous.end - start >= PREVIEW_TOKENS:
            break
        text += segment.preview
    return _MARKER.sub(BOILERPLATE.decode(), text)


def _raw_text(segment: SegmentHeader) -> str:
    if not segment.spelling:
        return segment.preview
    return b"".join(segment.pieces_from(segment.start)).translate(None, BOILERPLATE).decode(errors="ignore")
