"""A reply's text as reasoning, answer and tool calls, piece by piece. How the text is cut never changes the result.

Reading a chat's reply as reasoning, an answer and tool calls while it is generated.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from llamakv.cache.namespaces import compiled
from llamakv.output.detokenizer import NO_LIMIT, Detokenizer
from llamakv.output.reasoning_formats import ReasoningFormat
from llamakv.output.tool_calls import ReadCall, read_call
from llamakv.output.tool_formats import CallFormat, pattern, units
from llamakv.output.tools import Toolset
from llamakv.request import FinishReason, Output, Reasoning, Text, TokenLogprob, ToolCall

_NEVER = "(?!)"
_BETWEEN_PARTS = "\n\n"
# An unfinished call is read from its start, so that happens only each time it has grown by this part.
_REREAD_GROWTH = 32
_MOST_TRIED_STARTS = 16


def _any_of(*gaps: str) -> str:
    return "|".join(filter(None, map(pattern, gaps))) or _NEVER


@dataclass(frozen=True)
class ReplyFormat:
    layout: ReasoningFormat = field(default_factory=ReasoningFormat)
    opening: str = ""
    """What the prompt holds of the reply already."""
    call_formats: tuple[CallFormat, ...] = ()
    """None unless the reply may call tools."""
    tools: Toolset = field(default_factory=Toolset)
    is_constrained: bool = False
    """Every call will parse, so its arguments can be given out as they come."""
    has_one_call: bool = False
    allowed: tuple[str, ...] | None = None
    """The only tools that may be called."""

    @property
    def is_plain(self) -> bool:
        return not self.layout.markers and not self.call_formats

    @cached_property
    def markers(self) -> str:
        """All the text that shapes such a reply."""
        return " ".join([*self.layout.markers, *(gap for calls in self.call_formats for gap in calls.gaps)])


class ReplyPart(NamedTuple):
    event: Reasoning | Text | ToolCall
    start: int
    end: int


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ReadCall] = field(default_factory=list)


def parse(reply_format: ReplyFormat, text: str) -> Parsed:
    parser = ReplyParser(reply_format)
    parser.feed(text)
    parser.finish(is_cut_off=False)
    return parser.parsed


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self.parsed = Parsed()
        self.is_done = False
        """The reply has begun a call that it may not have."""
        self._format = reply_format
        self._layout = layout = reply_format.layout
        self._text = ""
        self._position = 0
        self._parts: list[ReplyPart] = []
        self._is_final = self._is_cut_off = False
        self._follows_marker = bool(reply_format.opening)
        self._is_part_new = True
        self._last_calls: CallFormat | None = None
        self._resting_until = 0
        self._given_arguments: int | None = None
        """How much of the unfinished call has been given out."""
        self._state: Callable[[], bool] = self._between
        """It returns whether it got anywhere."""
        if layout.is_reasoning_after(reply_format.opening):
            self._state = self._reasoning
        elif layout.is_answering_after(reply_format.opening):
            self._state = self._answer
        starts = [calls.start for calls in reply_format.call_formats if not calls.is_bare]
        self._call_starts = compiled(_any_of(*starts))
        self._answer_stops = compiled(f"(?P<end>{_any_of(layout.answer_end)})|{_any_of(*starts)}")
        self._reasoning_stops = compiled(_any_of(layout.reasoning_end, layout.joiner))

    def feed(self, text: str) -> list[ReplyPart]:
        self._text += text
        if len(self._text) < self._resting_until and not self._is_final:
            return []
        while not self.is_done and self._position < len(self._text) and self._state():
            pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, is_cut_off: bool) -> list[ReplyPart]:
        self._is_final, self._is_cut_off = True, is_cut_off
        return self.feed("")

    def _between(self) -> bool:
        layout, last = self._layout, self._last_calls
        idle = _any_of(layout.reasoning_end, layout.answer_end, layout.joiner, last.end if last else "")
        starts = f"(?P<reasoning>{_any_of(layout.reasoning_start)})|(?P<answer>{_any_of(*layout.answer_starts)})"
        marker = compiled(rf"\s*(?:{starts}|{idle})").match(self._text, self._position, partial=True)
        is_whole = marker is not None and not marker.partial
        starts_text = marker and is_whole and (marker["reasoning"] or marker["answer"])
        if not starts_text and (has_read := self._call(self._position, is_first_in_part=True)) is not None:
            return has_read
        if marker and is_whole:
            self._enter(
                self._reasoning if marker["reasoning"] else self._answer if marker["answer"] else self._between,
                marker.end(),
            )
        elif marker and (not self._is_final or last):
            return False  # What a template puts after its calls may end with a token that the reply never holds.
        else:
            self._state = self._answer
        return True

    def _enter(self, state: Callable[[], bool], position: int) -> None:
        self._state, self._position = state, position
        self._follows_marker = self._is_part_new = True

    def _reasoning(self) -> bool:
        stop = self._reasoning_stops.search(self._text, self._position, partial=not self._is_final)
        if stop and not stop.partial:
            self._give_text(Reasoning, stop.start())
            self._enter(self._between, stop.end())
            return True
        calls_start = self._start_of_last_calls()
        self._give_text(Reasoning, min(stop.start() if stop else calls_start, calls_start))
        if not self._is_final or calls_start == len(self._text):
            return False
        self._enter(self._between, calls_start)
        return True

    def _start_of_last_calls(self) -> int:
        """Models sometimes end on calls without closing their reasoning. Until the end, any opener may be that."""
        starts = self._call_starts.finditer(self._text, self._position, partial=not self._is_final)
        for start in islice((found.start() for found in starts), _MOST_TRIED_STARTS):
            if not self._is_final:
                return start
            rest = parse(replace(self._format, opening=""), self._text[start:])
            if not self._is_cut_off and rest.calls and not rest.content.strip():
                return start
        return len(self._text)

    def _answer(self) -> bool:
        searched = self._position
        while stop := self._answer_stops.search(self._text, searched, partial=not self._is_final):
            self._give_text(Text, stop.start())
            if stop.partial:
                return False
            if stop["end"]:
                self._enter(self._between, stop.end())
                return True
            if (has_read := self._call(stop.start(), is_first_in_part=False)) is not None:
                return has_read
            searched = stop.start() + 1
        self._give_text(Text, len(self._text), keeps_space=self._is_final)
        return False

    def _give_text(self, kind: type[Reasoning | Text], end: int, *, keeps_space: bool = False) -> None:
        """White space next to a marker is the template's, so it waits until more text comes. An indent stays."""
        start, earlier = self._position, self.parsed.content if kind is Text else self.parsed.reasoning
        text = self._text[start:end] if keeps_space else self._text[start:end].rstrip()
        if not text:
            return
        self._position += len(text)
        if self._is_part_new and self._follows_marker:
            space = text[: len(text) - len(text.lstrip())]
            text = text[space.rfind("\n") + 1 if kind is Text and "\n" in space and space != text else len(space) :]
        start = self._position - len(text)
        text = _BETWEEN_PARTS + text if self._is_part_new and earlier and text else text
        self._is_part_new = False
        if kind is Text:
            self.parsed.content += text
        else:
            self.parsed.reasoning += text
        self._parts += [ReplyPart(kind(text), start, self._position)] if text else []

    def _call(self, start: int, *, is_first_in_part: bool) -> bool | None:
        """None if there is no call here, and False if that is not known yet."""
        last = self._last_calls
        options = [(last, last.next_call)] if last and last.next_call is not None and is_first_in_part else []
        options += [(each, each.start) for each in self._format.call_formats if is_first_in_part or not each.is_bare]
        for calls, opening in options:
            call = self._read(calls, opening, start)
            if call and call.name and self._format.allowed is not None and call.name not in self._format.allowed:
                continue
            if call is None or (call.end is None and self._is_final and not (self._is_cut_off and call.name)):
                continue
            if call.name and self._format.has_one_call and self.parsed.calls:
                self.is_done = True
                return False
            if call.end is not None or self._is_final or (call.name and self._format.is_constrained):
                self._give_call(call, start)
            if call.end is None and not self._is_final:
                self._resting_until = len(self._text) + (len(self._text) - start) // _REREAD_GROWTH
                return False
            self.parsed.calls.append(call)
            self._last_calls, self._given_arguments = calls, None
            self._enter(self._between, min(call.end or len(self._text), len(self._text)))
            return True
        return None

    def _read(self, calls: CallFormat, opening: str, start: int) -> ReadCall | None:
        call = read_call(calls, opening, self._format.tools, self._text, start)
        if call and call.end is None and call.name and self._is_final and not self._is_cut_off:
            # Models often stop before a call's last tags.
            closing = units(calls.call_end + calls.end)
            for index in range(len(closing)):
                completed = read_call(calls, opening, self._format.tools, self._text + "".join(closing[index:]), start)
                if completed and completed.end is not None and _is_same_start(call, completed, calls):
                    return completed
        return call

    def _give_call(self, call: ReadCall, start: int) -> None:
        index, given, end = len(self.parsed.calls), self._given_arguments, call.end or len(self._text)
        if given is None:
            self._parts.append(ReplyPart(ToolCall(index, "", call.name, call.id), start, start))
        if arguments := call.arguments[given:]:
            self._parts.append(ReplyPart(ToolCall(index, arguments), start, end))
        self._given_arguments = max(given or 0, len(call.arguments))


def _is_same_start(call: ReadCall, completed: ReadCall, calls: CallFormat) -> bool:
    """A closing brace of the format must not pass for the end of unfinished arguments."""
    return calls.arguments == "keys" or call.arguments == completed.arguments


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
