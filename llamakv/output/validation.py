"""Validates a reply's answer and tool calls against the schemas that its request gave.

Constrained decoding cannot enforce every keyword, and most calls are not constrained at all. `reply_schemas` collects
a request's validators, `ReplyCheck` applies them to the events of one reply, and `Validator` checks one value. The
functions at the end replace jsonschema's checks of some keywords.
"""

import contextvars
import datetime
import functools
import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import regex

from llamakv.cache.namespaces import compiled, memoized
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.guidance import Guide
from llamakv.output.schemas import FORMATS, MAX_SCHEMA_BYTES, checked_schema, guide_for, schema_text, subschemas
from llamakv.output.tool_calls import MalformedError, strict_loads
from llamakv.output.tools import INPUT_GRAMMAR, Toolset
from llamakv.request import Check, Done, Event, Failed, Text, ToolCall

# Patterns can backtrack and references can multiply without end, and validation runs on the engine's thread.
_MOST_SECONDS = 5.0
_BRACED_CODE_POINT = regex.compile(r"\\[ux]\{([0-9a-fA-F]{1,6})\}|\\.", regex.DOTALL)
_deadline: contextvars.ContextVar[float] = contextvars.ContextVar("deadline")


class InvalidAnswerError(LlamaKVError):
    """The model's answer, or one of its tool calls, breaks the schema that the request gave."""


@dataclass(frozen=True)
class ReplySchemas:
    """The schemas that a reply must fit."""

    answer: "Validator | None" = None
    calls: Mapping[str, "Validator | InputValidator"] = field(default_factory=dict)
    """The validators of calls, by the tool's name. Calls of other tools are passed on as the model wrote them."""
    tools: Toolset = field(default_factory=Toolset)

    def new_check(self) -> "ReplyCheck":
        """Return a check for one reply."""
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
            if (grammar := tools.functions[name].get(INPUT_GRAMMAR)) is not None:
                calls[name] = _input_validator_of(str(grammar))
            elif tools.is_strict(name) or name in required_tools:
                calls[name] = validator_for(tools.parameters_of(name))
        except LlamaKVError as error:
            raise LlamaKVError(f"the tool {name!r:.80}: {error}") from None
    if answer is None and not calls:
        return None
    return ReplySchemas(None if answer is None else validator_for(answer), calls, tools)


@dataclass
class _PendingCall:
    """A tool call whose events are still coming."""

    name: str = ""
    arguments: str = ""
    is_checked: bool = False


class ReplyCheck:
    """Validates one reply as it grows. `take` and `finish` raise `InvalidAnswerError` if it breaks a schema."""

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
        call.arguments += event.arguments
        if event.name:
            call.name = call.name or event.name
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
        """Refuse a call of an unknown tool, if all of the request's tools are strict."""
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


def _check(subject: str, text: str, validator: "Validator | InputValidator") -> None:
    """Raise `InvalidAnswerError` unless `text` is JSON that the validator accepts. The error names `subject`."""
    try:
        value = strict_loads(text)
    except MalformedError:
        raise InvalidAnswerError(f"{subject} is cut off or is not valid JSON: {text!r:.200}") from None
    if problem := validator.problem_with(value):
        raise InvalidAnswerError(f"{subject} {problem}")


def _is_whole(text: str) -> bool:
    """Return whether `text` is JSON that cannot go on. A number may always have had more digits."""
    try:
        return type(strict_loads(text)) not in (int, float)
    except MalformedError:
        return False


class Validator:
    """Checks values against one schema. It never fetches a `$ref`."""

    def __init__(self, text: str) -> None:
        """Read a schema from JSON. One that is invalid or refers to another document raises `LlamaKVError`."""
        import referencing  # Like jsonschema, it is slow to import, and most programs send no schema.

        schema, draft = checked_schema(text)
        parts = list(subschemas(schema))
        has_own_addresses = any("$id" in part or "id" in part for part in parts)
        for part in parts:
            reference = part.get("$ref", "#")
            if not has_own_addresses and not str(reference).startswith("#"):
                raise LlamaKVError(f"a `$ref` must point within the JSON schema, and {reference!r:.80} does not")
            if isinstance(part.get("required"), bool):
                del part["required"]
        # Without a registry of its own, jsonschema downloads the references that it does not have.
        self._validator = _extended(draft)(schema, registry=referencing.Registry())

    def problem_with(self, value: Any) -> str | None:
        """Return where and how `value` breaks the schema, or None if it is valid."""
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        _deadline.set(time.monotonic() + _MOST_SECONDS)
        try:
            error = best_match(self._validator.iter_errors(value))
        except Unresolvable as unresolved:
            return f"cannot be checked, since the `$ref` {unresolved.ref!r:.80} points to nothing within the schema"
        except TimeoutError:
            return f"cannot be checked against its schema in {_MOST_SECONDS:g} seconds; simplify the schema"
        except (RecursionError, ValueError, regex.error) as failure:
            return f"cannot be checked against its schema: {failure!s:.200}"
        if error is None:
            return None
        keyword = f"`{error.validator}`" if error.validator else "its schema"
        return f"breaks {keyword} at {error.json_path:.200}: {_shortened(error.message)}"


class InputValidator:
    """Checks the arguments of a custom tool, whose `input` must follow a Lark grammar."""

    def __init__(self, lark: str) -> None:
        """Compile the grammar. One that cannot be used raises `LlamaKVError`."""
        if len(lark) > MAX_SCHEMA_BYTES:
            raise LlamaKVError(f"its grammar is over {MAX_SCHEMA_BYTES >> 20} MiB; shorten it")
        self._guide = Guide(lark)
        if problem := self._guide.problem():
            raise LlamaKVError(f"its grammar cannot be used ({problem}); correct it")

    def problem_with(self, arguments: Any) -> str | None:
        """Return how `arguments` break the grammar, or None if they follow it."""
        text = arguments.get("input") if isinstance(arguments, dict) else None
        if not isinstance(text, str):
            return "has no text under `input`"
        if self._guide.accepts(text):
            return None
        return f"has an input that does not follow the tool's grammar: {_shortened(repr(text))}"


def validator_for(schema: Mapping[str, Any]) -> Validator:
    """Return the validator of `schema`. As in a `response_format`, an empty schema stands for any object."""
    return _validator_of(schema_text(schema))


_validator_of = memoized(256)(Validator)
_input_validator_of = memoized(64)(InputValidator)


def _shortened(message: str) -> str:
    """Cut out the middle of a long message, since jsonschema quotes the value first and gives the reason last."""
    return message if len(message) <= 240 else f"{message[:120]} ... {message[-120:]}"


@functools.cache
def _extended(draft: Any) -> Any:
    """Return a validator class for `draft` that agrees with the grammars and keeps to the deadline."""
    import jsonschema

    def within_deadline(check: Any) -> Any:
        def checked(*arguments: Any) -> Any:
            _seconds_left()
            return check(*arguments)

        return checked

    keywords = draft.VALIDATORS | {
        "additionalProperties": _additional_properties,
        # Few schemas name their draft, so this older keyword must count in the newer draft too.
        "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
        "format": _format,
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
    }
    return jsonschema.validators.extend(draft, {name: within_deadline(check) for name, check in keywords.items()})  # type: ignore[no-untyped-call]


def _seconds_left() -> float:
    """Return the time that the running validation has left, or raise `TimeoutError`."""
    seconds = _deadline.get() - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return seconds


def _error(message: str) -> Exception:
    import jsonschema

    return jsonschema.ValidationError(message)


def _matches(pattern: str, text: str) -> bool:
    r"""Search with `regex`, which unlike `re` has a time limit and the `\p{...}` classes of JSON Schema's patterns."""
    spelled = _BRACED_CODE_POINT.sub(lambda found: rf"\U{found[1]:0>8}" if found[1] else found[0], pattern)
    return compiled(spelled, 0).search(text, timeout=_seconds_left()) is not None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield _error(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, schema: Any) -> Iterator[Exception]:
    if not isinstance(value, dict):
        return
    for pattern, wanted in patterns.items():
        for key in value:
            if _matches(pattern, key):
                yield from validator.descend(value[key], wanted, path=key)


def _additional_properties(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterator[Exception]:
    """Check `additionalProperties`, matching the patterns beside it within the deadline."""
    if not isinstance(value, dict):
        return
    for key in value:
        if key in schema.get("properties", ()):
            continue
        if any(_matches(pattern, key) for pattern in schema.get("patternProperties", ())):
            continue
        if wanted is False:
            yield _error(f"the property {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], wanted, path=key)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Exception]:
    """Check `multipleOf` on the numbers as they are written, since as floats 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield _error(f"{value} is not a multiple of {step}")


def _format(validator: Any, name: str, value: Any, schema: Any) -> Iterator[Exception]:
    """Check a format with its grammar. jsonschema's own checks vary with the packages that happen to be installed."""
    if not isinstance(value, str) or name not in FORMATS:
        return
    guide = guide_for({"type": "string", "format": name})
    if not guide.accepts(json.dumps(value)) or (name in ("date", "date-time") and not _is_a_day(value[:10])):
        yield _error(f"{value!r} is not a valid {name}")


def _is_a_day(text: str) -> bool:
    try:
        datetime.date.fromisoformat(text)
    except ValueError:
        return False
    return True
