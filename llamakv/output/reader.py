"""Connects a chat's parser to the tokens of its reply.

`ChatReplyReader` is what a request carries. It makes a `ParsedReply` for each reply, which is given the tokens.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.output.detokenizer import NO_LIMIT, Detokenizer
from llamakv.output.parser import ReplyFormat, ReplyParser, ReplyPart
from llamakv.output.steering import ReasoningBudget, ReplySteering
from llamakv.request import FinishReason, Output, Reasoning, Text, TokenLogprob


@dataclass(frozen=True)
class ChatReplyReader:
    """How the engine reads the reply to a chat request. It implements `request.Reading`."""

    reply_format: ReplyFormat
    markers: frozenset[int]
    """The control tokens whose text the parser must see."""
    format_stops: Sequence[str]
    """The template's own stop strings, which end the reply wherever they appear."""
    holds_calls: bool = False
    """Whether a call that the model opens is held to its tool's schema from there on."""
    budget: ReasoningBudget | None = None

    @property
    def key(self) -> object:
        """This reader's part of a key in the result cache."""
        if self.reply_format.is_plain and not self.format_stops:
            return []
        # Stored keys have their own spelling of the first field.
        spelled = repr(self.reply_format).replace("reasoning_format=ReasoningFormat(", "layout=Layout(", 1)
        return [spelled, self.format_stops, *filter(None, (self.holds_calls, self.budget))]

    def new_reply(
        self, stop: Iterable[str], max_tokens: int, vocabulary: Vocabulary
    ) -> "tuple[Detokenizer | ParsedReply, ReplySteering | None]":
        """Return what takes the tokens of one reply, and what steers their sampling, if anything must."""
        if self.reply_format.is_plain:
            return Detokenizer([*stop, *self.format_stops], max_tokens), None
        parser, whole = ReplyParser(self.reply_format), Detokenizer(self.format_stops, max_tokens)
        steering = None
        if self.holds_calls or self.budget:
            held = self.reply_format if self.holds_calls else None
            steering = ReplySteering(parser, whole, vocabulary, self.markers, held, self.budget)
        return ParsedReply(parser, whole, stop), steering


class ParsedReply:
    """A `Detokenizer` that sets reasoning and calls apart. The user's stop strings apply to the answer alone.

    Tokens go through the detokenizer `whole` and then the parser. The answer's text then passes a second detokenizer.
    """

    def __init__(self, parser: ReplyParser, whole: Detokenizer, stop: Iterable[str]) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self._whole = whole
        self._parser = parser
        self._answer = Detokenizer(stop, NO_LIMIT)
        self._length = 0
        self._logprobs: deque[tuple[int, Text]] = deque()
        """The tokens whose logprobs no event has taken yet, each with where its text starts."""

    @property
    def token_count(self) -> int:
        return self._whole.token_count

    def add(self, piece: bytes, logprob: TokenLogprob | None = None) -> list[Output]:
        """Take the bytes of the next token, and return the events that are now safe to send."""
        return self._parse(self._whole.add(piece, logprob))

    def end(self, reason: FinishReason) -> list[Output]:
        """End the reply, and return the events that were held back."""
        return self._parse(self._whole.end(reason))

    def _parse(self, texts: Sequence[Text]) -> list[Output]:
        for text in texts:
            if text.logprobs:
                self._logprobs.append((self._length, text))
            self._length += len(text.text)
        parts = self._parser.feed("".join(text.text for text in texts))
        if self._whole.finish_reason:
            parts += self._parser.finish(is_cut_off=self._whole.finish_reason != "stop")
        # A stop string may end the answer at any part, and the parts after that are dropped.
        outputs = [output for part in parts if not self._answer.finish_reason for output in self._outputs(part)]
        reason = "stop" if self._parser.is_done else self._whole.finish_reason
        if reason and not self._answer.finish_reason:
            outputs += self._answer.end(reason)
        self.finish_reason, self.stop_string = self._answer.finish_reason, self._answer.stop_string
        return outputs

    def _outputs(self, part: ReplyPart) -> Sequence[Output]:
        """Return a part's events, with the logprobs of the tokens that overlap it. Reasoning gets no logprobs."""
        logprobs: tuple[TokenLogprob, ...] = ()
        while self._logprobs and self._logprobs[0][0] < part.end:
            start, token = self._logprobs.popleft()
            if start + len(token.text) > part.start:
                logprobs += token.logprobs
        if isinstance(part.event, Text):
            return self._answer.add_text(Text(part.event.text, logprobs))
        return [part.event if isinstance(part.event, Reasoning) else part.event._replace(logprobs=logprobs)]
