"""Validation of JSON values against a whole schema, including the keywords that no grammar enforces."""

import contextvars
import datetime
import functools
import json
import time
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import regex

from llamakv.conversation.patterns import compiled
from llamakv.conversation.schemas import FORMATS, MAX_SCHEMA_BYTES, checked_schema, json_rule, schema_text, subschemas
from llamakv.errors import LlamaKVError
from llamakv.llama.guides import Guide
from llamakv.llama.memos import memoized

# Patterns can backtrack and references can multiply without end, and validation runs on the engine's thread.
_MOST_SECONDS = 5.0
_BRACED_CODE_POINT = regex.compile(r"\\[ux]\{([0-9a-fA-F]{1,6})\}|\\.", regex.DOTALL)
_deadline: contextvars.ContextVar[float] = contextvars.ContextVar("deadline")


class Validator:
    """Checks values against one schema. It never fetches a `$ref`."""

    def __init__(self, text: str) -> None:
        """`text` is the schema as JSON. One that is invalid or refers to another document raises `LlamaKVError`."""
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
        """A grammar that cannot be used raises `LlamaKVError`."""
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


input_validator_for = memoized(64)(InputValidator)


def validator_for(schema: Mapping[str, Any]) -> Validator:
    """Return the validator of `schema`. As in a `response_format`, an empty schema stands for any object."""
    return _validator_of(schema_text(schema))


_validator_of = memoized(256)(Validator)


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
    """Divide the numbers as they are written, since as floats 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield _error(f"{value} is not a multiple of {step}")


def _format(validator: Any, name: str, value: Any, schema: Any) -> Iterator[Exception]:
    """Check a format with its grammar. jsonschema's own checks vary with the packages that happen to be installed."""
    if not isinstance(value, str) or name not in FORMATS:
        return
    guide = Guide(f"start: {json_rule({'type': 'string', 'format': name})}")
    if not guide.accepts(json.dumps(value)) or (name in ("date", "date-time") and not _is_a_day(value[:10])):
        yield _error(f"{value!r} is not a valid {name}")


def _is_a_day(text: str) -> bool:
    try:
        datetime.date.fromisoformat(text)
    except ValueError:
        return False
    return True
