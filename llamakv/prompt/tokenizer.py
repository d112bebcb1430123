"""Marks that pass through a chat template within a string, and keep users' text from becoming control tokens.

A rendered chat as tokens. The template's markers are control tokens, and users' text is only text.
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


_MOST_EXCESS_TOKENS = 2**15


class Specials:
    """A vocabulary's special tokens, by their text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.controls, self._added = vocabulary.special_texts()
        endings = [text for text, token in self.controls.items() if text and vocabulary.ends_turn(token)]
        self.ending = re.compile("|".join(map(re.escape, endings)) or "(?!)")
        self.protector = functools.lru_cache(maxsize=8)(self._protector)
        self.controls_in = memoized(32)(self._controls_in)

    def before_ending(self, text: str) -> str:
        return self.ending.split(text, maxsplit=1)[0]

    def in_text(self, text: str) -> set[int]:
        return {token for each, token in (self.controls | self._added).items() if each in text}

    def first_in(self, text: str) -> int | None:
        """The token that `text` starts with, if that is a special one."""
        starts = [(len(each), token) for each, token in (self.controls | self._added).items() if text.startswith(each)]
        return max(starts)[1] if starts else None

    def _protector(self, markers: str) -> SpecialTokenEscaper:
        """A token that was merely added, such as an HTML tag, is special only if the template uses it."""
        added = (text for text in self._added if text in markers and not text.isalnum())
        # Templates cut a reply at the tag that ends reasoning, whether or not that is a token.
        return SpecialTokenEscaper([*self.controls, *added, *(tag[0] for tag in THINKING_TAG.finditer(markers))])

    def _controls_in(self, markers: str) -> frozenset[int]:
        return frozenset(token for text, token in self.controls.items() if text in markers)


_specials: weakref.WeakKeyDictionary[Vocabulary, Specials] = weakref.WeakKeyDictionary()


def specials_of(model: Model) -> Specials:
    if model.vocabulary not in _specials:
        _specials[model.vocabulary] = Specials(model.vocabulary)
    return _specials[model.vocabulary]


def continuation_tokenizer(model: Model) -> Callable[[str], list[int]]:
    """Without the space that some tokenizers put before the start of a text.

    Text full of markers comes in many small and equal pieces, and each `Llama.tokenize` clears a large buffer.
    """

    @functools.lru_cache(maxsize=256)
    def tokenize(text: str) -> list[int]:
        return model.llm.tokenize(text.encode(), add_bos=False, special=True)

    def tokens_of(text: str) -> list[int]:
        anchor, anchored = tokenize("\n"), tokenize("\n" + text)
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else tokenize(text)

    return tokens_of


class PromptBuilder:
    def __init__(self, model: Model, media_urls: Sequence[str], most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._model = model
        self._continuation_tokens = continuation_tokenizer(model)
        self._media_urls = media_urls
        self._unplaced_media = set(range(len(media_urls)))
        self._runs: list[Tokens] = [NO_TOKENS]
        self._media: dict[int, MediaChunk] = {}
        self._length = 0

    def add_text(self, text: str) -> None:
        for index, part in enumerate(MEDIA.split(text)):
            if index % 2:
                self._add_media(int(part))
                continue
            first, *others = part.split(BREAK)
            self._check(first)
            tokens = self._model.llm.tokenize(first.encode(), add_bos=False, special=True)
            self.add_tokens(tokens if self._length else self._model.vocabulary.with_bos(tokens))
            for other in others:
                self._check(other)
                self.add_tokens(self._continuation_tokens(other))

    def add_tokens(self, tokens: Sequence[int] | Tokens) -> None:
        self._runs.append(as_tokens(tokens))
        self._length += len(tokens)

    def prompt(self) -> Prompt:
        prompt = Prompt(np.concatenate(self._runs), self._media)
        if self._unplaced_media:
            raise LlamaKVError("the model's chat template would leave out an image; put it in a user's message")
        if self._media and prompt.tokens[-1] < 0:
            raise LlamaKVError("the prompt ends with an image or audio clip, which gives no logits; add text after it")
        return prompt

    def _check(self, text: str) -> None:
        """A prompt that is somewhat too long is still counted to its end, for the sake of the error."""
        if self._length - self._most_tokens > min(self._most_tokens, _MOST_EXCESS_TOKENS):
            raise ContextLengthError(self._length, self._most_tokens, is_exact=False)
        check_length(self._model.llm, text.encode(), self._most_tokens)

    def _add_media(self, index: int) -> None:
        projector = self._model.projector()
        if projector is None:
            raise LlamaKVError("the messages hold an image or audio, and the model has no projector; give --mmproj")
        part = projector.read_media(self._model.llm, self._media_urls[index])
        self._media |= {self._length + start: chunk for start, chunk in part.media.items()}
        self._unplaced_media.discard(index)
        self.add_tokens(part.tokens)
