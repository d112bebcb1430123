"""Reading a chat's reply as reasoning, an answer and tool calls while it is generated."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llamakv.conversation.parsing import ReplyFormat, ReplyParser, ReplyPart
from llamakv.conversation.reply import NO_LIMIT, Detokenizer
from llamakv.request import FinishReason, Output, Reasoning, Text, TokenLogprob


@dataclass(frozen=True)
class ChatReplyReader:
    reply_format: ReplyFormat
    markers: frozenset[int]
    format_stops: Sequence[str]

    @property
    def key(self) -> object:
        if self.reply_format.is_plain and not self.format_stops:
            return []
        # Stored results are keyed by this text, in which a reasoning format is spelled "Layout".
        return [repr(self.reply_format).replace("=ReasoningFormat(", "=Layout(", 1), self.format_stops]

    def new_reply(self, stop: Iterable[str], max_tokens: int) -> "Detokenizer | ParsedReply":
        if self.reply_format.is_plain:
            return Detokenizer([*stop, *self.format_stops], max_tokens)
        return ParsedReply(self.reply_format, Detokenizer(self.format_stops, max_tokens), stop)


class ParsedReply:
    """As `Detokenizer`, with reasoning and calls set apart. The user's stop strings apply to the answer alone."""

    def __init__(self, reply_format: ReplyFormat, whole: Detokenizer, stop: Iterable[str]) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self._whole = whole
        self._parser = ReplyParser(reply_format)
        self._answer = Detokenizer(stop, NO_LIMIT)
        self._length = 0
        self._logprobs: deque[tuple[int, Text]] = deque()
        """Tokens that no event has taken yet, each with where its text starts."""

    @property
    def token_count(self) -> int:
        return self._whole.token_count

    def add(self, piece: bytes, logprob: TokenLogprob | None = None) -> list[Output]:
        return self._parse(self._whole.add(piece, logprob))

    def end(self, reason: FinishReason) -> list[Output]:
        return self._parse(self._whole.end(reason))

    def _parse(self, texts: Sequence[Text]) -> list[Output]:
        for text in texts:
            self._logprobs += [(self._length, text)] * bool(text.logprobs)
            self._length += len(text.text)
        parts, reason = self._parser.feed("".join(text.text for text in texts)), self._whole.finish_reason
        if reason:
            parts += self._parser.finish(is_cut_off=reason != "stop")
        outputs = [output for part in parts if not self._answer.finish_reason for output in self._outputs(part)]
        if not self._answer.finish_reason and (reason := "stop" if self._parser.is_done else reason):
            outputs += self._answer.end(reason)
        self.finish_reason, self.stop_string = self._answer.finish_reason, self._answer.stop_string
        return outputs

    def _outputs(self, part: ReplyPart) -> Sequence[Output]:
        logprobs: tuple[TokenLogprob, ...] = ()
        while self._logprobs and self._logprobs[0][0] < part.end:
            start, token = self._logprobs.popleft()
            logprobs += token.logprobs if start + len(token.text) > part.start else ()
        if isinstance(part.event, Text):
            return self._answer.add_text(Text(part.event.text, logprobs))
        return [part.event if isinstance(part.event, Reasoning) else part.event._replace(logprobs=logprobs)]
