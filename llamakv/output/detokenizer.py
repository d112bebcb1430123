"""Sampled tokens as text: whole characters, stop strings, the token limit and log probabilities."""

import codecs
import sys
from collections.abc import Callable, Iterable

import numpy as np

from llamakv.llamacpp.handle import Logits
from llamakv.request import FinishReason, Text, TokenLogprob

# JSON has no infinity, and this is what OpenAI gives for an impossible token.
_LOWEST_LOGPROB = -9999.0
NO_LIMIT = sys.maxsize


class Detokenizer:
    """A streamed reply and a whole one are the same events, so they cannot differ."""

    def __init__(self, stop: Iterable[str], max_tokens: int) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.token_count = 0
        self._stops = [each for each in stop if each]
        self._max_tokens = max_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._held: list[Text] = []

    def add(self, piece: bytes, logprob: TokenLogprob | None = None) -> list[Text]:
        """Take the next token, and return the text that is now settled."""
        self.token_count += 1
        self._hold(piece, (logprob,) if logprob else ())
        if self.token_count >= self._max_tokens:
            return self.end("length")
        return self._release()

    def add_text(self, text: Text) -> list[Text]:
        self._hold(text.text.encode(), text.logprobs)
        return self._release()

    def end(self, reason: FinishReason, rest: bytes = b"") -> list[Text]:
        """All that was held back, except the bytes of an unfinished character."""
        self._hold(rest, ())
        self.finish_reason = reason
        return self._release()

    def _hold(self, piece: bytes, logprobs: tuple[TokenLogprob, ...]) -> None:
        # Tokens that have no text of their own go with the one that completes their character.
        if self._held and not self._held[-1].text:
            logprobs = self._held.pop().logprobs + logprobs
        self._held.append(Text(self._decoder.decode(piece), logprobs))

    def _release(self) -> list[Text]:
        text = "".join(held.text for held in self._held)
        if stop_positions := {position: stop for stop in self._stops if (position := text.find(stop)) >= 0}:
            self.finish_reason, self.stop_string = "stop", stop_positions[min(stop_positions)]
        settled = min(stop_positions, default=len(text) if self.finish_reason else self._undecided_from(text))
        released = []
        while self._held and 0 < len(self._held[0].text) <= settled:
            released.append(self._held.pop(0))
            settled -= len(released[-1].text)
        if self.finish_reason and self._held:
            rest = Text(self._held[0].text[:settled], tuple(each for held in self._held for each in held.logprobs))
            released += [rest] if rest.text or rest.logprobs else []
            self._held = []
        return released

    def _undecided_from(self, text: str) -> int:
        """Where the text's end may be the start of a stop string."""
        starts = range(len(text)) if self._stops else ()
        return next((start for start in starts if any(s.startswith(text[start:]) for s in self._stops)), len(text))


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return np.maximum(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)  # type: ignore[no-any-return]


def token_logprob(logprobs: Logits, token: int, alternatives: int, piece: Callable[[int], bytes]) -> TokenLogprob:
    count = min(max(alternatives, 0), len(logprobs))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    listed = tuple((piece(each), float(logprobs[each])) for each in sorted(best, key=lambda each: -logprobs[each]))
    return TokenLogprob(piece(token), float(logprobs[token]), listed)
