"""Turns sampled tokens into text as they come, applying stop strings and the token limit, and computes logprobs."""

import codecs
import sys
from collections.abc import Callable, Iterable

import numpy as np

from llamakv.llamacpp.handle import Logits
from llamakv.request import FinishReason, Text, TokenLogprob

NO_LIMIT = sys.maxsize
# JSON has no infinity, and this is what OpenAI gives for an impossible token.
_LOWEST_LOGPROB = -9999.0


class Detokenizer:
    """An incremental detokenizer for one reply.

    Text is held back while it is part of a character, or may be the start of a stop string. `finish_reason` is None
    until the reply has ended. A streamed reply and a whole one are made of the same events, so they cannot differ.
    """

    def __init__(self, stop: Iterable[str], max_tokens: int) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.token_count = 0
        self._stops = [each for each in stop if each]
        self._max_tokens = max_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._held: list[Text] = []

    @property
    def holds_text(self) -> bool:
        """Whether some of the bytes that it has taken have not come out yet."""
        return any(held.text for held in self._held) or bool(self._decoder.getstate()[0])

    def add(self, piece: bytes, logprob: TokenLogprob | None = None) -> list[Text]:
        """Take the bytes of the next token, and return the text that is now safe to send."""
        self.token_count += 1
        self._hold(piece, (logprob,) if logprob else ())
        if self.token_count >= self._max_tokens:
            return self.end("length")
        return self._release()

    def add_text(self, text: Text) -> list[Text]:
        """Take text that is already decoded, and return what is now safe to send. It counts as no token."""
        self._hold(text.text.encode(), text.logprobs)
        return self._release()

    def end(self, reason: FinishReason, rest: bytes = b"") -> list[Text]:
        """End the reply after `rest`, and return all that was held back, but for an unfinished character."""
        self._hold(rest, ())
        self.finish_reason = reason
        return self._release()

    def _hold(self, piece: bytes, logprobs: tuple[TokenLogprob, ...]) -> None:
        # Tokens that have no text of their own go with the one that completes their character.
        if self._held and not self._held[-1].text:
            logprobs = self._held.pop().logprobs + logprobs
        self._held.append(Text(self._decoder.decode(piece), logprobs))

    def _release(self) -> list[Text]:
        """Take out the held text that no stop string can take back, and end the reply if one has appeared."""
        text = "".join(held.text for held in self._held)
        if stop_positions := {position: stop for stop in self._stops if (position := text.find(stop)) >= 0}:
            safe_length = min(stop_positions)
            self.finish_reason, self.stop_string = "stop", stop_positions[safe_length]
        else:
            safe_length = self._partial_stop_start(text) if self._stops and not self.finish_reason else len(text)
        released = []
        while self._held and 0 < len(self._held[0].text) <= safe_length:
            released.append(self._held.pop(0))
            safe_length -= len(released[-1].text)
        if self.finish_reason and self._held:
            rest = Text(self._held[0].text[:safe_length], tuple(each for held in self._held for each in held.logprobs))
            if rest.text or rest.logprobs:
                released.append(rest)
            self._held = []
        return released

    def _partial_stop_start(self, text: str) -> int:
        """Return where the text begins to look like the start of a stop string, or else its length."""
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        return next(starts, len(text))


def log_softmax(logits: Logits) -> Logits:
    """Return the log probabilities of one position's logits. All of them are finite."""
    shifted = logits - logits.max()
    return np.maximum(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)  # type: ignore[no-any-return]


def token_logprob(logprobs: Logits, token: int, alternatives: int, piece: Callable[[int], bytes]) -> TokenLogprob:
    """Return the logprob of `token`, with those of the `alternatives` likeliest tokens. `piece` gives their bytes."""
    listed = tuple((piece(each), float(logprobs[each])) for each in likeliest_tokens(logprobs, alternatives))
    return TokenLogprob(piece(token), float(logprobs[token]), listed)


def likeliest_tokens(logprobs: Logits, count: int) -> list[int]:
    """Return the `count` likeliest tokens, the best first."""
    count = min(max(count, 0), len(logprobs))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    return sorted(best, key=lambda each: -logprobs[each])
