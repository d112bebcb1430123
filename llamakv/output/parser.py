"""Splits a chat's reply into reasoning, an answer and tool calls while it is generated.

`ReplyFormat` says which markers to expect. `ReplyParser` is the streaming parser, whose result never depends on where
the text is cut.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple

from llamakv.cache.namespaces import compiled
from llamakv.output.reasoning_formats import ReasoningFormat
from llamakv.output.tool_calls import ReadCall, name_start, read_call
from llamakv.output.tool_formats import CallFormat, gap_pattern, units
from llamakv.output.tools import Toolset
from llamakv.request import Reasoning, Text, ToolCall

_BETWEEN_PARTS = "\n\n"
# An unfinished call is read again from its start, so that happens only each time it has grown by one part in this many.
_REREAD_GROWTH = 32
_MOST_TRIED_STARTS = 16


@dataclass(frozen=True)
class ReplyFormat:
    """All that decides how the text of one reply is parsed.

    The `repr` is part of the result cache's keys (see `ChatReplyReader.key`), so the fields keep their names and order.
    """

    reasoning_format: ReasoningFormat = field(default_factory=ReasoningFormat)
    opening: str = ""
    """What the prompt already holds of the reply, such as `<think>`."""
    call_formats: tuple[CallFormat, ...] = ()
    """The formats that a call may have. It is empty unless the reply may call tools."""
    tools: Toolset = field(default_factory=Toolset)
    is_constrained: bool = False
    """Whether constrained decoding makes every call parse, so that its arguments can be streamed as they come."""
    has_one_call: bool = False
    """Whether the reply ends where a second call would begin."""
    allowed: tuple[str, ...] | None = None
    """The only tools that may be called. None means any."""
    continues: Literal["reasoning", "answer"] | None = field(default=None, repr=False)
    """The part that the reply goes on with, where the client has written the start of it."""

    @property
    def is_plain(self) -> bool:
        """Whether the reply can have no markers, so that all of it is the answer."""
        return not self.reasoning_format.markers and not self.call_formats

    @cached_property
    def markers(self) -> str:
        """All the fixed text that shapes the reply, joined into one string in which to look for special tokens."""
        return " ".join([*self.reasoning_format.markers, *(gap for each in self.call_formats for gap in each.gaps)])


class ReplyPart(NamedTuple):
    """An event, and the range of the reply's text that it was read from."""

    event: Reasoning | Text | ToolCall
    start: int
    end: int


class OpenCall(NamedTuple):
    """A call that the model has opened and not yet ended."""

    call_format: CallFormat
    name_start: int
    """Where in the reply's text the tool's name begins, or will."""


class ReplyParser:
    """A streaming parser for one reply. `reasoning`, `content` and `calls` hold all that it has read so far.

    It is a state machine with a method for each state: between parts, in reasoning, and in the answer. Each returns
    whether it got anywhere, so False means that it needs more text. Whatever does not parse as a call is content.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.reasoning = ""
        self.content = ""
        self.calls: list[ReadCall] = []
        self.is_done = False
        """Whether the reply must end, because it has begun a second call where it may have only one."""
        self.open_call: OpenCall | None = None
        self.held_call: OpenCall | None = None
        """The call that a grammar holds to its format. It is sure to parse, so its arguments are streamed."""
        self._format = reply_format
        self._text = ""
        self._position = 0
        self._parts: list[ReplyPart] = []
        self._is_final = self._is_cut_off = False
        self._follows_marker = bool(reply_format.opening) and not reply_format.continues
        self._is_part_new = True
        self._last_call_format: CallFormat | None = None
        self._reread_at = 0
        """The length that the text must reach before an unfinished call is read again."""
        self._sent_arguments: int | None = None
        """How much of the unfinished call's arguments has been emitted. None means that not even its name has."""
        self._state: Callable[[], bool] = self._between_parts
        tags = reply_format.reasoning_format
        if reply_format.continues:
            self._state = self._in_reasoning if reply_format.continues == "reasoning" else self._in_answer
        elif tags.is_reasoning_after(reply_format.opening):
            self._state = self._in_reasoning
        elif tags.is_answering_after(reply_format.opening):
            self._state = self._in_answer
        call_starts = _any_of(*(each.start for each in reply_format.call_formats if not each.is_bare))
        self._call_starts = compiled(call_starts)
        self._answer_stops = compiled(f"(?P<end>{_any_of(tags.answer_end)})|{call_starts}")
        self._reasoning_stops = compiled(_any_of(tags.reasoning_end, tags.joiner))

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._in_reasoning

    def text_of(self, call: OpenCall) -> str:
        """Return what has been written of a call, from its name on."""
        return self._text[call.name_start :]

    def read_promptly(self) -> None:
        """Make the next `feed` read on, however little it brings. This is for when a long call has just ended."""
        self._reread_at = 0

    def feed(self, text: str) -> list[ReplyPart]:
        """Take more of the reply, and return the parts that no later text can change."""
        self._text += text
        if len(self._text) < self._reread_at and not self._is_final:
            return []
        self.open_call = None
        while not self.is_done and self._position < len(self._text) and self._state():
            pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, is_cut_off: bool) -> list[ReplyPart]:
        """End the reply, and return what was held back. Only a reply that is cut off may end in an unfinished call."""
        self._is_final = True
        self._is_cut_off = is_cut_off
        return self.feed("")

    def _enter(self, state: Callable[[], bool], position: int) -> None:
        self._state, self._position = state, position
        self._follows_marker = self._is_part_new = True

    def _between_parts(self) -> bool:
        tags = self._format.reasoning_format
        last = self._last_call_format
        skipped = _any_of(tags.reasoning_end, tags.answer_end, tags.joiner, last.end if last else "")
        starts = f"(?P<reasoning>{_any_of(tags.reasoning_start)})|(?P<answer>{_any_of(*tags.answer_starts)})"
        marker = compiled(rf"\s*(?:{starts}|{skipped})").match(self._text, self._position, partial=True)
        if marker and not marker.partial and (marker["reasoning"] or marker["answer"]):
            self._enter(self._in_reasoning if marker["reasoning"] else self._in_answer, marker.end())
        elif (has_read := self._try_call(self._position, is_first_in_part=True)) is not None:
            return has_read
        elif marker and not marker.partial:
            self._enter(self._between_parts, marker.end())
        elif marker and (not self._is_final or last):
            return False  # What a template puts after its calls may end with a token that the reply never holds.
        else:
            self._state = self._in_answer
        return True

    def _in_reasoning(self) -> bool:
        stop = self._reasoning_stops.search(self._text, self._position, partial=not self._is_final)
        if stop and not stop.partial:
            self._emit_text(Reasoning, stop.start())
            self._enter(self._between_parts, stop.end())
            return True
        calls_start = self._start_of_last_calls()
        self._emit_text(Reasoning, min(stop.start(), calls_start) if stop else calls_start)
        if not self._is_final or calls_start == len(self._text):
            return False
        self._enter(self._between_parts, calls_start)
        return True

    def _start_of_last_calls(self) -> int:
        """Return where calls begin that end the reply within its reasoning, or else the length of the text.

        Models sometimes end on calls without closing their reasoning. Until the end, any call's start may be that.
        """
        starts = self._call_starts.finditer(self._text, self._position, partial=not self._is_final)
        for found in islice(starts, _MOST_TRIED_STARTS):
            if not self._is_final:
                return found.start()
            rest = parse(replace(self._format, opening="", continues=None), self._text[found.start() :])
            if not self._is_cut_off and rest.calls and not rest.content.strip():
                return found.start()
        return len(self._text)

    def _in_answer(self) -> bool:
        searched = self._position
        while stop := self._answer_stops.search(self._text, searched, partial=not self._is_final):
            self._emit_text(Text, stop.start())
            if stop.partial:
                return False
            if stop["end"]:
                self._enter(self._between_parts, stop.end())
                return True
            if (has_read := self._try_call(stop.start(), is_first_in_part=False)) is not None:
                return has_read
            searched = stop.start() + 1
        self._emit_text(Text, len(self._text), keeps_space=self._is_final)
        return False

    def _emit_text(self, kind: type[Reasoning | Text], end: int, *, keeps_space: bool = False) -> None:
        """Emit the text up to `end` as reasoning or as the answer.

        White space next to a marker is the template's. So it is dropped after one, and waits until more text comes.
        """
        text = self._text[self._position : end] if keeps_space else self._text[self._position : end].rstrip()
        if not text:
            return
        self._position += len(text)
        if self._is_part_new and self._follows_marker:
            space = text[: len(text) - len(text.lstrip())]
            keeps_indent = kind is Text and "\n" in space and space != text
            text = text[space.rfind("\n") + 1 :] if keeps_indent else text.lstrip()
        start = self._position - len(text)
        if self._is_part_new and text and (self.content if kind is Text else self.reasoning):
            text = _BETWEEN_PARTS + text
        self._is_part_new = False
        if kind is Text:
            self.content += text
        else:
            self.reasoning += text
        if text:
            self._parts.append(ReplyPart(kind(text), start, self._position))

    def _try_call(self, start: int, *, is_first_in_part: bool) -> bool | None:
        """Read a call at `start`. Return True if one was read, None if there is none, and False to wait for more."""
        options = [(each, each.start) for each in self._format.call_formats if is_first_in_part or not each.is_bare]
        last = self._last_call_format
        allowed = self._format.allowed
        if last and last.next_call is not None and is_first_in_part:
            options.insert(0, (last, last.next_call))
        for call_format, opening in options:
            call = self._read_call(call_format, opening, start)
            if call is None or (call.name and allowed is not None and call.name not in allowed):
                continue
            if call.end is None and call_format.arguments != "object":
                # An opening that has no marker may as well be that of an answer, until a tool's name has come.
                position = name_start(opening, self._text, start)
                if position is not None and (call.name or (opening.strip() and not call_format.is_bare)):
                    self.open_call = OpenCall(call_format, position)
            if call.end is not None or not self._is_final or (self._is_cut_off and call.name):
                return self._accept_call(call, call_format, start)
        return None

    def _read_call(self, call_format: CallFormat, opening: str, start: int) -> ReadCall | None:
        call = read_call(call_format, opening, self._format.tools, self._text, start)
        if call and call.end is None and call.name and self._is_final and not self._is_cut_off:
            # Models often stop before a call's last tags, so try it with each tail of those added.
            closing = units(call_format.call_end + call_format.end)
            for index in range(len(closing)):
                text = self._text + "".join(closing[index:])
                closed = read_call(call_format, opening, self._format.tools, text, start)
                # A closing brace of the format must not pass for the end of unfinished arguments.
                if closed and closed.end and (call_format.arguments == "keys" or closed.arguments == call.arguments):
                    return closed
        return call

    def _accept_call(self, call: ReadCall, call_format: CallFormat, start: int) -> bool:
        """Emit what is certain of a call, and move past it if it has ended. Return whether it has."""
        if call.name and self._format.has_one_call and self.calls:
            self.is_done = True
            return False
        has_ended = call.end is not None or self._is_final
        is_held = self._format.is_constrained or (self.open_call and self.open_call == self.held_call)
        if has_ended or (call.name and is_held):
            self._emit_call(call, start)
        if not has_ended:
            self._reread_at = len(self._text) + (len(self._text) - start) // _REREAD_GROWTH
            return False
        self.calls.append(call)
        self._last_call_format = call_format
        self._sent_arguments = None
        self._enter(self._between_parts, min(call.end or len(self._text), len(self._text)))
        return True

    def _emit_call(self, call: ReadCall, start: int) -> None:
        if self._sent_arguments is None:
            self._parts.append(ReplyPart(ToolCall(len(self.calls), "", call.name, call.id), start, start))
            self._sent_arguments = 0
        if arguments := call.arguments[self._sent_arguments :]:
            self._parts.append(ReplyPart(ToolCall(len(self.calls), arguments), start, call.end or len(self._text)))
            self._sent_arguments += len(arguments)


def _any_of(*gaps: str) -> str:
    """Return a pattern that matches any of the gaps that are not empty. With no such gap, it never matches."""
    return "|".join(filter(None, map(gap_pattern, gaps))) or "(?!)"


def parse(reply_format: ReplyFormat, text: str) -> ReplyParser:
    """Parse a whole reply, and return the finished parser."""
    parser = ReplyParser(reply_format)
    parser.feed(text)
    parser.finish(is_cut_off=False)
    return parser
