"""Holding a reply's answer and tool calls to the schemas that its request gave."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from llamakv.conversation.literals import MalformedError, loads
from llamakv.conversation.tools import Toolset
from llamakv.conversation.validating import InputValidator, Validator, input_validator_for, validator_for
from llamakv.errors import LlamaKVError
from llamakv.request import Check, Done, Event, Failed, Text, ToolCall


class InvalidAnswerError(LlamaKVError):
    """The model's answer, or one of its tool calls, breaks the schema that the request gave."""


@dataclass(frozen=True)
class ReplySchemas:
    """The schemas that a reply must fit."""

    answer: Validator | None = None
    calls: Mapping[str, Validator | InputValidator] = field(default_factory=dict)
    """By the tool's name. Calls of other tools are passed on as the model wrote them."""
    tools: Toolset = field(default_factory=Toolset)

    def new_check(self) -> "ReplyCheck":
        return ReplyCheck(self)


def reply_schemas(
    answer: Mapping[str, Any] | None, tools: Toolset | None = None, required_tools: Collection[str] = ()
) -> ReplySchemas | None:
    """Return what the answer and the calls must fit, or None if they are free.

    Calls are checked for strict tools, tools that have a grammar, and `required_tools`.
    """
    tools = tools or Toolset()
    calls: dict[str, Validator | InputValidator] = {}
    for name in tools.names:
        try:
            if (grammar := tools.input_grammar_of(name)) is not None:
                calls[name] = input_validator_for(grammar)
            elif tools.is_strict(name) or name in required_tools:
                calls[name] = validator_for(tools.parameters_of(name))
        except LlamaKVError as error:
            raise LlamaKVError(f"the tool {name!r:.80}: {error}") from None
    if answer is None and not calls:
        return None
    return ReplySchemas(None if answer is None else validator_for(answer), calls, tools)


@dataclass
class _PendingCall:
    name: str = ""
    arguments: str = ""
    is_checked: bool = False


class ReplyCheck:
    """Follows one reply as it grows. Both methods raise `InvalidAnswerError`."""

    def __init__(self, schemas: ReplySchemas) -> None:
        self._schemas = schemas
        self._texts: list[str] = []
        self._calls: dict[int, _PendingCall] = {}

    def take(self, event: Event) -> None:
        """Note an event before it is sent.

        Clients run a call as soon as its arguments are whole, so the event that completes them is checked at once.
        """
        if isinstance(event, Text):
            self._texts.append(event.text)
        if not isinstance(event, ToolCall):
            return
        call = self._calls.setdefault(event.number, _PendingCall())
        call.name = call.name or event.name or ""
        call.arguments += event.arguments
        if event.name:
            self._check_name(call.name)
        if event.arguments.strip() and call.name in self._schemas.calls:
            call.is_checked = call.arguments.rstrip().endswith("}") and _is_whole(call.arguments)
            if call.is_checked:
                self._check_call(call)

    def finish(self, *, is_cut_off: bool, stop_string: str | None = None) -> None:
        """Check the ended reply. JSON that the token limit cut off passes, since its finish reason says so."""
        for call in self._calls.values():
            if call.name in self._schemas.calls and not call.is_checked and not is_cut_off:
                self._check_call(call)
        text = "".join(self._texts)
        if self._schemas.answer is None or self._calls or (is_cut_off and not _is_whole(text)):
            return
        if stop_string is not None and not _is_whole(text):
            raise InvalidAnswerError(f"the JSON was cut off by the stop string {stop_string!r:.80}; leave that out")
        _check("the model's answer", text, self._schemas.answer)

    def _check_name(self, name: str) -> None:
        tools = self._schemas.tools
        if tools and name not in tools.names and all(map(tools.is_strict, tools.names)):
            raise InvalidAnswerError(f"the model called {name!r:.80}, which is not among the request's strict `tools`")

    def _check_call(self, call: _PendingCall) -> None:
        _check(f"the model's call of the tool {call.name!r:.80}", call.arguments, self._schemas.calls[call.name])


def checking(check: Check, send: Callable[[Event], None]) -> Callable[[Event], None]:
    """Return a function that passes events on to `send` for as long as the reply is valid.

    An invalid reply ends with `Failed` in place of `Done`. Its request still ends as usual, so its prompt stays cached.
    """
    failure: InvalidAnswerError | None = None

    def check_and_send(event: Event) -> None:
        nonlocal failure
        try:
            if failure is None and isinstance(event, Done) and event.finish_reason != "cancelled":
                check.finish(is_cut_off=event.finish_reason == "length", stop_string=event.stop_string)
            elif failure is None:
                check.take(event)
        except InvalidAnswerError as error:
            failure = error
        if failure is None:
            send(event)
        elif isinstance(event, Done):
            send(Failed(failure))

    return check_and_send


def _check(subject: str, text: str, validator: Validator | InputValidator) -> None:
    try:
        value = loads(text)
    except MalformedError:
        raise InvalidAnswerError(f"{subject} is cut off or is not valid JSON: {text!r:.200}") from None
    if problem := validator.problem_with(value):
        raise InvalidAnswerError(f"{subject} {problem}")


def _is_whole(text: str) -> bool:
    """Return whether `text` is JSON that cannot go on. A number may always have had more digits."""
    try:
        return type(loads(text)) not in (int, float)
    except MalformedError:
        return False
