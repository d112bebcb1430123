"""How a model writes tool calls: the fixed text, or gap, between one name, key or value and the next.

Learning a template's call format from the way it renders sample calls, so that a new model needs no code.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

import regex

from llamakv.cache.namespaces import memoized
from llamakv.output.tools import MessageCall

# Private-use characters stand for what varies within a gap.
ID, NAME, NUMBER, ANYTHING = "\ue000", "\ue001", "\ue002", "\ue003"
_WILDCARDS = {
    ID: r"(?P<label>(?P<id>[\w\-]++))",
    NAME: r"[^\s<>\"]+?",
    NUMBER: r"(?P<label>\d++)",
    ANYTHING: r".{0,60}?",
}
_UNIT = regex.compile(r"<[^<>\s]*>|\[/?[A-Z_]+]|\s+|\w+|.", regex.DOTALL)


@dataclass(frozen=True)
class ValueStyle:
    start: str
    """From the key to the value."""
    end: str
    kind: Literal["string", "other", "either"]
    """Under "either", only the tool's schema tells a string from other JSON."""
    types: tuple[str, ...] = ()
    """The JSON types that the template writes in this style."""


@dataclass(frozen=True)
class CallFormat:
    start: str
    """Up to the first call's name."""
    after_name: str
    """Up to the arguments' JSON, or to their first key."""
    call_end: str = ""
    next_call: str | None = None
    """From `call_end` to the next name. None if the template shows only one call."""
    end: str = ""
    arguments: Literal["json", "keys", "object"] = "json"
    """One JSON object, a gap around each key and value, or a JSON object that holds the name as well."""
    next_key: str = ""
    without_arguments: str = ""
    """From the name to the end of a call that has no keys."""
    values: tuple[ValueStyle, ...] = ()
    quote: str = ""
    """What encloses strings where values are literals of some language."""
    sorts_keys: bool = False

    @property
    def is_bare(self) -> bool:
        """With no marker, a call is known only by a tool's name at the start of a reply."""
        return not regex.search(r"<|\[[A-Z]|\w\[", self.start)

    @property
    def gaps(self) -> list[str]:
        own = [self.start, self.after_name, self.call_end, self.next_call or "", self.end, self.next_key, self.quote]
        return own + [gap for style in self.values for gap in (style.start, style.end)]

    def write(self, calls: Sequence[MessageCall]) -> str:
        """For templates that cannot."""
        text = ""
        for index, call in enumerate(calls):
            opening = self.next_call if index and self.next_call is not None else self.end * bool(index) + self.start
            text += _filled(opening, call, index) + call.name + self._after_name(call, index)
        return text + self.end

    def _after_name(self, call: MessageCall, index: int) -> str:
        if self.arguments != "keys":
            return _filled(self.after_name, call, index) + call.arguments_json + _filled(self.call_end, call, index)
        pairs = []
        for key, value in call.arguments.items():
            is_raw = isinstance(value, str) and self.quote not in PYTHON_QUOTES
            style = next(each for each in self.values if each.kind != ("other" if is_raw else "string"))
            pairs.append(key + style.start + (value if is_raw else json.dumps(value, ensure_ascii=False)) + style.end)
        if not pairs:
            return _filled(self.without_arguments, call, index)
        return _filled(self.after_name, call, index) + self.next_key.join(pairs) + _filled(self.call_end, call, index)


PYTHON_QUOTES = ("'", '"')


def _filled(gap: str, call: MessageCall, index: int) -> str:
    return gap.translate(str.maketrans({ID: call.id, NAME: call.name, NUMBER: str(index), ANYTHING: ""}))


def units(text: str) -> list[str]:
    """Tags, words, runs of white space and single signs."""
    return _UNIT.findall(text)


@memoized(1024)
def pattern(gap: str) -> str:
    """Models stray from their templates in white space, so any amount of it may come between two units."""
    return r"\s*".join(_WILDCARDS.get(unit) or regex.escape(unit) for unit in units(gap) if not unit.isspace())


def variants_of(calls: CallFormat) -> list[CallFormat]:
    """Ways in which models stray from a format."""
    wrapper, function, _ = calls.start.partition("<function=")
    return _as_objects(calls) + [replace(calls, start=function)] * bool(wrapper and function)


def _as_objects(calls: CallFormat) -> list[CallFormat]:
    """Where the name is within a JSON object, models also write its keys in other orders, and a list of such."""
    before, brace, _ = calls.start.rpartition("{")
    if calls.arguments != "json" or not brace or "}" not in calls.call_end + calls.end:
        return []
    call_end, end = calls.call_end.rpartition("}")[2], calls.end.rpartition("}")[2]
    next_call = calls.next_call and calls.next_call.rpartition("{")[0]
    single = CallFormat(before, "", call_end, next_call, end, "object")
    return (
        [single] if "[" in before else [single, CallFormat(before + "[", "", "", ",", "]" + call_end + end, "object")]
    )


HERMES = CallFormat('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", '\n<tool_call>\n{"name": "')
"""For models whose templates know no tools."""

PYTHON_VALUES = (*(ValueStyle(f"={quote}", quote, "string") for quote in PYTHON_QUOTES), ValueStyle("=", "", "other"))
_LFM = CallFormat("<|tool_call_start|>[", "(", ")", ", ", "]<|tool_call_end|>", "keys", ", ", "()", PYTHON_VALUES, '"')
_HARMONY = CallFormat("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>")
_HARMONY_STARTS = (_HARMONY.start, "<|channel|>analysis to=functions.", "to=functions.")
# What models write that their templates do not show, under the text by which those are known.
_DECLARED = {
    "<|channel|>": (_HARMONY, *(CallFormat(start, f"{ANYTHING}<|message|>") for start in _HARMONY_STARTS)),
    "List of tools: ": (_LFM,),
    "with <|tool_call|> followed by a JSON list": (
        replace(HERMES, start='<|tool_call|>[{"name": "', call_end="}", next_call=', {"name": "', end="]"),
    ),
}


def declared_formats(source: str) -> tuple[CallFormat, ...]:
    return next((formats for sign, formats in _DECLARED.items() if sign in source), ())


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
