"""Learning a template's call format from the way it renders sample calls, so that a new model needs no code."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from llamakv.conversation.call_formats import (
    ID,
    NAME,
    NUMBER,
    PYTHON_QUOTES,
    PYTHON_VALUES,
    CallFormat,
    ValueStyle,
    units,
)
from llamakv.conversation.messages import MessageCall

FIRST, SECOND = "alphatool", "bravotool"
KEYS = ("keyone", "keytwo")
_IDS = ("idforcall", "idofother")
_TEXT = "valuetext"
_SAMPLES: list[tuple[str, Any, str]] = [
    ("string", _TEXT, _TEXT),
    ("string", f"{_TEXT}\n<{_TEXT}", f"{_TEXT}.*<{_TEXT}"),
    ("number", 7351, "7351"),
    ("boolean", False, "[fF]alse(?!.*[fF]alse)"),
    ("null", None, "(null|None)(?!.*(null|None))"),
    ("object", {"z": 7351}, r"\{[^{}]*7351\s*}"),
    ("array", [7351], r"\[\s*7351\s*]"),
]
_VARYING = re.compile(rf"(?P<id>{'|'.join(_IDS)})|(?P<name>{FIRST}|{SECOND}|{'|'.join(KEYS)})|(?<=[\":])\d(?![\w.])")

SampleRenderer = Callable[[list[MessageCall]], str]
"""The text of a reply that holds only these calls, without the end of its turn. Empty if the template fails."""


def infer_tool_format(render: SampleRenderer) -> CallFormat | None:
    """None if the template shows no calls, or shows them in a way that `CallFormat` cannot describe."""
    try:
        return _Derivation(render).format()
    except _UnfamiliarError:
        return None


def common_start(first: str, second: str) -> str:
    pairs = zip(units(first), units(second), strict=False)
    return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def common_end(first: str, second: str) -> str:
    pairs = zip(units(first)[::-1], units(second)[::-1], strict=False)
    return "".join([unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1])


class _UnfamiliarError(Exception):
    pass


def _gaps(text: str, *landmarks: str) -> list[str]:
    """The text before, between and after the first matches of these patterns."""
    gaps, position = [], 0
    for landmark in landmarks:
        if not (found := re.compile(landmark, re.DOTALL).search(text, position)):
            raise _UnfamiliarError
        gaps.append(text[position : found.start()])
        position = found.end()
    every = [*gaps, text[position:]]
    return [_VARYING.sub(lambda found: ID if found["id"] else NAME if found["name"] else NUMBER, gap) for gap in every]


class _Derivation:
    def __init__(self, render: SampleRenderer) -> None:
        self._render = render

    def format(self) -> CallFormat:
        try:
            return self._json()
        except _UnfamiliarError:
            return self._keys()

    def _text(self, *arguments: dict[str, Any]) -> str:
        return self._render([MessageCall(*each) for each in zip(_IDS, (FIRST, SECOND), arguments, strict=False)])

    def _json(self) -> CallFormat:
        arguments, landmark = {KEYS[0]: _TEXT}, rf'\{{\s*"{KEYS[0]}":\s*"{_TEXT}"\s*}}'
        start, after_name, rest = _gaps(self._text(arguments), FIRST, landmark)
        return self._with_endings(CallFormat(start, after_name), rest, self._text(arguments, arguments), landmark)

    def _with_endings(self, calls: CallFormat, rest: str, two_calls: str, landmark: str, skip: int = 0) -> CallFormat:
        """What follows a call's last value both before another call and at the end belongs to the call."""
        if SECOND not in two_calls:
            call_end = "".join(takewhile(lambda unit: unit.strip() in ("}", ")", ""), units(rest[skip:])))
            return replace(calls, call_end=call_end, end=rest[skip + len(call_end) :])
        _, _, between, _, rest = _gaps(two_calls, FIRST, landmark, SECOND, landmark)
        between = between[skip:]
        call_end = common_start(between, rest[skip:])
        return replace(calls, call_end=call_end, next_call=between[len(call_end) :], end=rest[skip + len(call_end) :])

    def _keys(self) -> CallFormat:
        arguments = {KEYS[0]: 7351}
        start, after_name, _, rest = _gaps(self._text(arguments), FIRST, KEYS[0], "7351")
        to_next_key = self._around_value(7351, "7351")[1]
        value_end = common_start(to_next_key, rest)
        calls = CallFormat(start, after_name, arguments="keys", next_key=to_next_key[len(value_end) :])
        calls = self._with_endings(calls, rest, self._text(arguments, arguments), "7351", len(value_end))
        reversed_keys = self._text(dict.fromkeys(KEYS[::-1], 1))
        return replace(
            self._with_values(calls),
            without_arguments=_gaps(self._text({}), FIRST)[1].removesuffix(calls.end),
            sorts_keys=reversed_keys.find(KEYS[0]) < reversed_keys.find(KEYS[1]),
        )

    def _around_value(self, value: Any, landmark: str) -> tuple[str, str]:
        text = self._text({KEYS[0]: value, KEYS[1]: 1})
        before, after = _gaps(
            text[: text.rfind(KEYS[1]) if text.count(KEYS[1]) == 1 else text.find(KEYS[1])], KEYS[0], landmark
        )[1:]
        return before, after

    def _with_values(self, calls: CallFormat) -> CallFormat:
        types_by_style: dict[tuple[str, str], list[str]] = {}
        for json_type, value, landmark in _SAMPLES:
            try:
                start, to_next_key = self._around_value(value, landmark)
            except _UnfamiliarError:
                if json_type != "null":
                    raise
                continue
            types_by_style.setdefault((start, to_next_key.removesuffix(calls.next_key)), []).append(json_type)
        values = tuple(
            ValueStyle(
                *gaps,
                "other" if "string" not in types else "string" if {*types} == {"string"} else "either",
                tuple(types),
            )
            for gaps, types in types_by_style.items()
        )
        quote = values[0].end if values[0].start == values[-1].start + values[0].end and not values[-1].end else ""
        return replace(calls, values=PYTHON_VALUES if quote in PYTHON_QUOTES else values, quote=quote)
