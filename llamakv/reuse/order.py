"""`order`: puts documents in the order that reuses the most, and finds where each ends in its prompt.

Tokenizing every order would cost more than it saves. Tokenizers split before a space between two words, so the inside
of each document is tokenized once, and only the words around a separator depend on the order. Where that is wrong, the
cost is a miss: no prompt is built from these tokens.
"""

import functools
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np

from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys, Segment, matched_length
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, blocks, common_length
from llamakv.errors import LlamaKVError
from llamakv.model import Model
from llamakv.reuse.preview import Preview, with_more_text

_Document = TypeVar("_Document")
DocumentRenderer = Callable[[str], Tokens]
"""Gives the tokens of a whole prompt that has some text in the documents' place."""

_FIRST_WORD_INSIDE_AND_LAST_WORD = re.compile(r"(.*?\S)(?= \S)(.*\S|)( \S.*)", re.DOTALL)
# The search follows one stored run to its end, and then spends this many lookups on finding a longer one.
_MOST_FURTHER_TRIES = 1000


def order(
    preview: Preview,
    identity: Identity | None,
    documents: Iterable[_Document],
    separator: str,
    key: Callable[[_Document], str] | None,
) -> list[_Document]:
    """Return the documents with the longest cached run first. `preview` is the prompt that comes before them."""
    if isinstance(documents, str):
        raise LlamaKVError("`documents` is one text; give a list of them")
    given = list(documents)
    texts: list[Any] = list(map(key, given)) if key else given
    if not all(isinstance(text, str) for text in (*texts, separator)):
        raise LlamaKVError("documents and their separator are text; for other objects, give `key` to get their text")
    before: Any = preview.prompt
    if not isinstance(before, str):
        if not isinstance(before, Sequence) or not all(isinstance(message, Mapping) for message in before):
            raise LlamaKVError("`after` is the text or the list of chat messages that comes before the documents")
        if not (before and (preview.continued or before[-1].get("role") == "user")):
            before = [*before, {"role": "user", "content": ""}]

    def renderer(start: Any) -> DocumentRenderer:
        return lambda text: replace(preview, prompt=_followed_by(start, text), continued=False).rendered.tokens

    if len(given) < 2:
        return given
    alone = "" if isinstance(before, str) else [{"role": "user", "content": ""}]
    prompts = DocumentPrompts(renderer(before), renderer(alone), separator)
    return [given[index] for index in prompts.cached_first(preview.model, identity, texts)]


class _DocumentPrefix(NamedTuple):
    """A prompt up to the end of some documents."""

    settled: tuple[Tokens, ...] = ()
    """Runs of tokens that no later text can change."""
    rest: str = ""

    @property
    def settled_length(self) -> int:
        return sum(map(len, self.settled))


class _CachedRun(NamedTuple):
    """Some documents that the store has in this order."""

    indexes: tuple[int, ...] = ()
    opening: _DocumentPrefix = _DocumentPrefix()
    length: int = 0
    last_block: int = 0


def _without_ending(render: DocumentRenderer) -> DocumentRenderer:
    """Return a renderer that leaves out what the template writes after the text.

    A further word is rendered after the text, and then cut off, so that the template cannot trim or merge its end.
    """
    longer = render("A A")
    ending = len(longer) - common_length(render("A"), longer)
    return functools.cache(lambda text: render(f"{text} A")[:-ending])


class DocumentPrompts:
    """The prompts that differ only in their documents, each of which is followed by `separator`.

    `render` gives the whole prompt. `render_alone` leaves out all that comes before the documents, which may be long.
    """

    def __init__(self, render: DocumentRenderer, render_alone: DocumentRenderer, separator: str) -> None:
        self._from_start = _without_ending(render)
        self._alone = _without_ending(render_alone)
        self._parts = functools.cache(_parts)
        self._separator = separator

    def cached_first(self, model: Model, identity: Identity | None, texts: Sequence[str]) -> list[int]:
        """Return the indexes of the longest run of texts that is stored, and then the others in their order."""
        family = model.family
        if identity is None or family is None:
            return list(range(len(texts)))
        best = self._longest_run(model, identity, family.grid, texts)
        if identity.twin and len(best.indexes) < len(texts):
            other = self._longest_run(model, identity.twin, family.grid, texts)
            if other.length > best.length and model.can_share(identity):
                best = other
        return list(dict.fromkeys([*best.indexes, *range(len(texts))]))

    def _longest_run(self, model: Model, owner: Identity, grid: int, texts: Sequence[str]) -> _CachedRun:
        """Return the longest run of texts that is stored under `owner`."""
        store = model.store
        if store.first(owner.key) is None:
            return _CachedRun()

        def longer_runs(run: _CachedRun) -> Iterator[_CachedRun | None]:
            """Try each document as the next one. Yield the longer run, or None if the store does not go on with it."""
            taken = set(run.indexes)
            untried = {text: index for index, text in reversed(list(enumerate(texts))) if index not in taken}
            by_text, stored_text = sorted(untried), None
            while by_text:
                # Trying them in turn would take time for every pair of documents. A try that fails shows how the
                # stored prompt goes on, and the document that is most like that is tried next.
                text = min(by_text, key=untried.__getitem__) if stored_text is None else _nearest(by_text, stored_text)
                del by_text[bisect_left(by_text, text)]
                opening = self._with(run.opening, text)
                # The very last token can merge with whatever follows the documents.
                tokens = np.concatenate([*opening.settled, self._next(opening, opening.rest.rstrip())[:-1]])
                matcher, last_block = Matcher(store, PrefixKeys(owner.key, tokens)), run.last_block
                for start, end in blocks(tokens, grid, run.last_block):
                    pieces = matcher.match_block(start, end)
                    if matched_length(pieces) < min(end, len(tokens)):
                        reached = pieces[-1].segment if pieces else Segment(start, NO_TOKENS)
                        stored = np.concatenate([tokens[: reached.start], reached.tokens])
                        after_settled = model.vocabulary.describe(stored[run.opening.settled_length :])
                        stored_text = after_settled.partition(run.opening.rest)[2] if run.opening.rest else ""
                        yield None
                        break
                    last_block = end if end < opening.settled_length else last_block
                else:
                    yield _CachedRun((*run.indexes, untried[text]), opening, len(tokens), last_block)

        # This is a depth-first search. `further_tries` starts to count at the first dead end.
        best, searches, further_tries = _CachedRun(), [longer_runs(_CachedRun())], 0
        while searches and len(best.indexes) < len(texts) and further_tries < _MOST_FURTHER_TRIES:
            if further_tries:
                further_tries += 1
            try:
                found = next(searches[-1])
            except StopIteration:
                searches.pop()
                further_tries = max(further_tries, 1)
                continue
            if found:
                best = max(best, found, key=lambda run: run.length)
                searches.append(longer_runs(found))
        return best

    def ends(self, texts: Sequence[str]) -> list[int]:
        """Return, for each document, how many tokens stay the same whatever comes after it and its separator."""
        opening, ends = _DocumentPrefix(), []
        for text in texts:
            opening = self._with(opening, text)
            first, *others = (self._next(opening, opening.rest + word) for word in ("What", "7", "<"))
            ends.append(opening.settled_length + min(common_length(first, other) for other in others))
        return ends

    def _with(self, opening: _DocumentPrefix, text: str) -> _DocumentPrefix:
        """Return the prefix with one more document."""
        if (words := self._parts(text)) is None:
            return _DocumentPrefix(opening.settled, opening.rest + text + self._separator)
        first, inside, last = words
        joint = self._next(opening, opening.rest + first)
        return _DocumentPrefix((*opening.settled, joint, self._later(inside)), last + self._separator)

    def _next(self, opening: _DocumentPrefix, text: str) -> Tokens:
        """Return the tokens of `text` where it follows the prefix's settled tokens."""
        return self._later(text) if opening.settled else self._from_start(text)

    def _later(self, text: str) -> Tokens:
        """Return the tokens of a text in the middle of a prompt. It begins with the space after a word."""
        return self._alone(f"A{text}")[len(self._alone("A")) :] if text else NO_TOKENS


def _nearest(by_text: Sequence[str], wanted: str) -> str:
    """Return the one of some sorted texts that has the longest beginning in common with `wanted`."""
    place = bisect_left(by_text, wanted)
    neighbours = by_text[max(0, place - 1) : place + 1]
    return max(neighbours, key=lambda text: sum(takewhile(bool, map(str.__eq__, text, wanted))))


def _parts(text: str) -> tuple[str, ...] | None:
    """Split a text at its first and its last space between two words. Return None if it has no such space."""
    found = _FIRST_WORD_INSIDE_AND_LAST_WORD.match(text)
    return found.groups() if found else None


def _followed_by(prompt: Any, text: str) -> Any:
    return prompt + text if isinstance(prompt, str) else [*prompt[:-1], with_more_text(prompt[-1], text)]
