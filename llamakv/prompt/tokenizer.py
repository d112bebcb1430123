"""Tokenizes a rendered chat so that the template's markers become special tokens, and users' text stays plain text.

A template gives one string, which no longer tells whose text is whose. So before rendering, `SpecialTokenEscaper` puts
a `BREAK` mark into each special token that users' text spells, and `ChatTokenizer` then tokenizes the two sides of each
break apart. That prevents special-token injection. Other marks carry the places of media through the template.
"""

import functools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from llamakv.cache.namespaces import memoized
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, as_tokens
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.prompts import MediaChunk, Prompt, check_length
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.model import Model
from llamakv.output.reasoning_formats import THINKING_TAG

# Marks are digits, which survive whatever a template does to text: trimming, changing case, and escaping as JSON.
_MARK = "9182736450172635"
BREAK = f"{_MARK}0"
"""The mark whose two sides are tokenized apart."""
MEDIA = re.compile(rf"{_MARK}1(\d{{6}})")
"""Finds a `media_mark`, and captures its index."""
ASIDE = re.compile(rf"{_MARK}2(\d{{6}})")
"""Finds an `aside_mark`, and captures its index."""
# Tokenizers mostly split where signs meet letters, so a break there changes nothing else.
_WORD_EDGE = re.compile(r"\b")
_MOST_EXCESS_TOKENS = 2**15

_special_tokens: "weakref.WeakKeyDictionary[Vocabulary, SpecialTokens]" = weakref.WeakKeyDictionary()


def media_mark(index: int) -> str:
    """Return the mark that stands in a message's text for the conversation's image or audio clip of this index."""
    return f"{_MARK}1{index:06}"


def aside_mark(index: int) -> str:
    """Return the mark for the name of a call whose message has text that the template cannot show. See `normalize`."""
    return f"{_MARK}2{index:06}"


class SpecialTokenEscaper:
    """Prevents special-token injection: splits such strings in users' text, so that they tokenize as plain text.

    It splits this module's own marks too, so that users' text cannot forge one.
    """

    def __init__(self, specials: Iterable[str]) -> None:
        self._specials = {text for text in (*specials, _MARK) if len(text) > 1 and not text.isspace()}
        # Some vocabularies have thousands, which differ only late, so one pattern for them all would be slow. The
        # pattern finds their first two characters, and each length that those can have is then tried.
        self._lengths: dict[str, set[int]] = {}
        for text in self._specials:
            self._lengths.setdefault(text[:2], set()).add(len(text))
        self._starts = re.compile(f"(?=({'|'.join(map(re.escape, self._lengths))}))")

    def __call__(self, value: Any) -> Any:
        """Return a copy of JSON data in which every string, and every key, is escaped."""
        if isinstance(value, str):
            cuts = [0, *sorted(set(self._cuts(value))), len(value)]
            return BREAK.join(value[start:end] for start, end in pairwise(cuts))
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value

    def _cuts(self, text: str) -> Iterator[int]:
        """Yield a position inside each special token that `text` spells."""
        for found in self._starts.finditer(text):
            start = found.start()
            for special in {text[start : start + length] for length in self._lengths[found[1]]} & self._specials:
                edge = _WORD_EDGE.search(special, 1)
                yield start + (edge.start() if edge and edge.start() < len(special) else 1)


class SpecialTokens:
    """A vocabulary's special tokens, by their text: its control tokens, and those that were merely added to it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._controls, self._added = vocabulary.special_texts()
        self._all = self._controls | self._added
        endings = [text for text, token in self._controls.items() if text and vocabulary.ends_turn(token)]
        self._ending = re.compile("|".join(map(re.escape, endings)) or "(?!)")
        self.escaper_for = functools.lru_cache(maxsize=8)(self._new_escaper)
        self.controls_in = memoized(32)(self._controls_in)

    def before_ending(self, text: str) -> str:
        """Return `text` up to the first token that ends a turn."""
        return self._ending.split(text, maxsplit=1)[0]

    def in_text(self, text: str) -> set[int]:
        """Return the special tokens that `text` spells."""
        return {token for each, token in self._all.items() if each in text}

    def first_in(self, text: str) -> int | None:
        """Return the longest special token that `text` starts with, or None."""
        starts = [(len(each), token) for each, token in self._all.items() if text.startswith(each)]
        return max(starts)[1] if starts else None

    def _new_escaper(self, source: str) -> SpecialTokenEscaper:
        """Return the escaper for users' text under the template with this source."""
        # A token that was merely added, such as an HTML tag, is special only if the template uses it.
        added = (text for text in self._added if text in source and not text.isalnum())
        # Templates cut a reply at the tag that ends reasoning, whether or not that is a token.
        return SpecialTokenEscaper([*self._controls, *added, *(tag[0] for tag in THINKING_TAG.finditer(source))])

    def _controls_in(self, text: str) -> frozenset[int]:
        """Return the control tokens that `text` spells."""
        return frozenset(token for each, token in self._controls.items() if each in text)


def special_tokens_of(model: Model) -> SpecialTokens:
    """Return a model's special tokens, which are collected once."""
    if model.vocabulary not in _special_tokens:
        _special_tokens[model.vocabulary] = SpecialTokens(model.vocabulary)
    return _special_tokens[model.vocabulary]


class ChatTokenizer:
    """Tokenizes the text of one rendered chat: apart at each break, and with media in place of their marks."""

    def __init__(
        self, model: Model, media_urls: Sequence[str], most_tokens: int, stand_ins: Callable[[str], str | None]
    ) -> None:
        """Begin a prompt. `stand_ins` gives the text for a URL that cannot be read, or None if that is an error."""
        self._stand_ins = stand_ins
        self._model = model
        self._most_tokens = most_tokens
        self._continuation_tokens = continuation_tokenizer(model)
        self._media_urls = media_urls
        self._unplaced_media = set(range(len(media_urls)))
        self._runs: list[Tokens] = [NO_TOKENS]
        self._media: dict[int, MediaChunk] = {}
        self._length = 0

    def tokenize(self, text: str) -> Prompt:
        """Return the prompt. Raise `ContextLengthError` without finishing if it is far over `most_tokens`."""
        first, *rest = MEDIA.split(text)
        self._add_text(first)
        for index, following in zip(rest[::2], rest[1::2], strict=True):
            self._add_media(int(index))
            self._add_text(following)
        prompt = Prompt(np.concatenate(self._runs), self._media)
        if any(self._stand_ins(self._media_urls[index]) is None for index in self._unplaced_media):
            raise LlamaKVError("the model's chat template would leave out an image; put it in a user's message")
        if self._media and prompt.tokens[-1] < 0:
            raise LlamaKVError("the prompt ends with an image or audio clip, which gives no logits; add text after it")
        return prompt

    def _add_text(self, text: str) -> None:
        first, *others = text.split(BREAK)
        self._check_room_for(first)
        tokens = self._model.llm.tokenize(first.encode(), add_bos=False, special=True)
        self._add_tokens(tokens if self._length else self._model.vocabulary.with_bos(tokens))
        for other in others:
            self._check_room_for(other)
            self._add_tokens(self._continuation_tokens(other))

    def _add_media(self, index: int) -> None:
        projector = self._model.projector()
        if projector is None:
            raise LlamaKVError("the messages hold an image or audio, and the model has no projector; give --mmproj")
        self._unplaced_media.discard(index)
        try:
            part = projector.read_media(self._model.llm, self._media_urls[index])
        except (ValueError, OSError):
            if (text := self._stand_ins(self._media_urls[index])) is None:
                raise
            self._add_tokens(self._continuation_tokens(text))
            return
        self._media |= {self._length + start: chunk for start, chunk in part.media.items()}
        self._add_tokens(part.tokens)

    def _add_tokens(self, tokens: Sequence[int] | Tokens) -> None:
        self._runs.append(as_tokens(tokens))
        self._length += len(tokens)

    def _check_room_for(self, text: str) -> None:
        """Refuse a prompt that is far too long. One that is a little too long is counted on, for an exact error."""
        if self._length - self._most_tokens > min(self._most_tokens, _MOST_EXCESS_TOKENS):
            raise ContextLengthError(self._length, self._most_tokens, is_exact=False)
        check_length(self._model.llm, text.encode(), self._most_tokens)


def continuation_tokenizer(model: Model) -> Callable[[str], list[int]]:
    """Return a function that tokenizes text from the middle of a prompt, without the space that some put at a start."""

    # Text full of markers comes in many small and equal pieces, and each `Llama.tokenize` clears a large buffer.
    @functools.lru_cache(maxsize=256)
    def tokenize(text: str) -> list[int]:
        return model.llm.tokenize(text.encode(), add_bos=False, special=True)

    def tokens_of(text: str) -> list[int]:
        anchor, anchored = tokenize("\n"), tokenize("\n" + text)
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else tokenize(text)

    return tokens_of
