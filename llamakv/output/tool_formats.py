"""How a model writes tool calls, and how that is inferred from its chat template.

A `CallFormat` describes calls by their gaps: the fixed text between one name, key or value and the next. One format
serves the parser, the grammar, and the history for templates that cannot write calls. `infer_tool_format` learns it by
rendering sample calls, so a new model needs no code. `declared_formats` has only what templates do not show.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

import regex

from llamakv.cache.namespaces import memoized
from llamakv.output.tools import MessageCall

# Private-use characters stand for what varies within a gap: a call's id, its name again, its index, or any short text.
ID, NAME, NUMBER, ANYTHING = "\ue000", "\ue001", "\ue002", "\ue003"
PYTHON_QUOTES = ("'", '"')
_WILDCARDS = {
    ID: r"(?P<id>[\w\-]++)",
    NAME: r"[^\s<>\"]+?",
    NUMBER: r"\d++",
    ANYTHING: r".{0,60}?",
}
_UNIT = regex.compile(r"<[^<>\s]*>|\[/?[A-Z_]+]|\s+|\w+|.", regex.DOTALL)

# The words in sample calls, which are easy to find again in what a template makes of them.
SAMPLE_TOOLS = _FIRST, _SECOND = ("alphatool", "bravotool")
SAMPLE_KEYS = _FIRST_KEY, _SECOND_KEY = ("keyone", "keytwo")
_IDS = ("idforcall", "idofother")
_TEXT = "valuetext"
# For each sample value: its JSON type, the value, and a pattern that finds it in any spelling.
_SAMPLE_VALUES: list[tuple[str, Any, str]] = [
    ("string", _TEXT, _TEXT),
    ("string", f"{_TEXT}\n<{_TEXT}", f"{_TEXT}.*<{_TEXT}"),
    ("number", 7351, "7351"),
    ("boolean", False, "[fF]alse(?!.*[fF]alse)"),
    ("null", None, "(null|None)(?!.*(null|None))"),
    ("object", {"z": 7351}, r"\{[^{}]*7351\s*}"),
    ("array", [7351], r"\[\s*7351\s*]"),
]
_VARYING = re.compile(
    rf"(?P<id>{'|'.join(_IDS)})|(?P<name>{'|'.join(SAMPLE_TOOLS + SAMPLE_KEYS)})|(?<=[\":])\d(?![\w.])"
)


@dataclass(frozen=True)
class ValueStyle:
    """The gaps around an argument's value, in a format that does not write the arguments as one JSON object."""

    start: str
    """The gap from the key to the value."""
    end: str
    """The gap that closes the value."""
    kind: Literal["string", "other", "either"]
    """Which values have this style. Under "either", only the tool's schema tells a string from other JSON."""
    types: tuple[str, ...] = ()
    """The JSON types that the template writes in this style."""


@dataclass(frozen=True)
class CallFormat:
    """The gaps of a model's tool calls.

    Two calls read: `start`, name, `after_name`, arguments, `call_end`, `next_call`, name, ..., `call_end`, `end`.
    The `repr` is part of the result cache's keys, so the fields here and in `ValueStyle` keep their names and order.
    """

    start: str
    """The gap up to the first call's name."""
    after_name: str
    """The gap up to the arguments' JSON, or to their first key."""
    call_end: str = ""
    next_call: str | None = None
    """The gap from `call_end` to the next name. None means that the template shows only one call."""
    end: str = ""
    arguments: Literal["json", "keys", "object"] = "json"
    """How arguments are written: as a JSON object, with gaps around each key, or in an object that has the name too."""
    next_key: str = ""
    """The gap from the end of a value to the next key."""
    without_arguments: str = ""
    """The gap from the name to the end of a call that has no keys."""
    values: tuple[ValueStyle, ...] = ()
    quote: str = ""
    """What encloses strings, where values are literals of some language."""

    @property
    def is_bare(self) -> bool:
        """Whether calls have no marker, so that one is known only by a tool's name at the start of a reply."""
        return not regex.search(r"<|\[[A-Z]|\w\[", self.start)

    @property
    def gaps(self) -> list[str]:
        """The fixed texts that calls are made of."""
        own = [self.start, self.after_name, self.call_end, self.next_call or "", self.end, self.next_key, self.quote]
        return own + [gap for style in self.values for gap in (style.start, style.end)]

    def write(self, calls: Sequence[MessageCall]) -> str:
        """Return the calls as the model would write them, for templates that cannot show calls."""
        text = ""
        opening = self.start
        for index, call in enumerate(calls):
            text += _filled(opening, call, index) + call.name + self._after_name(call, index)
            opening = self.end + self.start if self.next_call is None else self.next_call
        return text + self.end

    def _after_name(self, call: MessageCall, index: int) -> str:
        arguments = call.arguments_json
        if self.arguments == "keys":
            if not call.arguments:
                return _filled(self.without_arguments, call, index)
            arguments = self.next_key.join(key + self._after_key(value) for key, value in call.arguments.items())
        return _filled(self.after_name, call, index) + arguments + _filled(self.call_end, call, index)

    def _after_key(self, value: Any) -> str:
        is_raw = isinstance(value, str) and self.quote not in PYTHON_QUOTES
        style = next(each for each in self.values if each.kind != ("other" if is_raw else "string"))
        return f"{style.start}{value if is_raw else json.dumps(value, ensure_ascii=False)}{style.end}"


def _filled(gap: str, call: MessageCall, index: int) -> str:
    return gap.translate(str.maketrans({ID: call.id, NAME: call.name, NUMBER: str(index), ANYTHING: ""}))


def units(text: str) -> list[str]:
    """Split text into tags, words, runs of white space and single signs. Gaps are never cut within such a unit."""
    return _UNIT.findall(text)


@memoized(1024)
def gap_pattern(gap: str) -> str:
    """Return a regular expression for a gap. Models stray in white space, so any amount may come between two units."""
    return r"\s*".join(_WILDCARDS.get(unit, regex.escape(unit)) for unit in units(gap) if not unit.isspace())


def common_start(first: str, second: str) -> str:
    """Return the whole units that both texts start with."""
    pairs = zip(units(first), units(second), strict=False)
    return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def common_end(first: str, second: str) -> str:
    """Return the whole units that both texts end with."""
    pairs = zip(units(first)[::-1], units(second)[::-1], strict=False)
    return "".join([unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1])


# Formats that templates do not show

HERMES = CallFormat('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", '\n<tool_call>\n{"name": "')
"""The format for models whose templates know no tools."""

_PYTHON_STYLES = (*(ValueStyle(f"={quote}", quote, "string") for quote in PYTHON_QUOTES), ValueStyle("=", "", "other"))
_LFM = CallFormat("<|tool_call_start|>[", "(", ")", ", ", "]<|tool_call_end|>", "keys", ", ", "()", _PYTHON_STYLES, '"')
_GRANITE = CallFormat('<|tool_call|>[{"name": "', HERMES.after_name, "}", ', {"name": "', "]")
_HARMONY = CallFormat("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>")
_HARMONY_STARTS = (_HARMONY.start, "<|channel|>analysis to=functions.", "to=functions.")
# Each key is a text by which the templates of those models are known.
_DECLARED = {
    "<|channel|>": (_HARMONY, *(CallFormat(start, f"{ANYTHING}<|message|>") for start in _HARMONY_STARTS)),
    "List of tools: ": (_LFM,),
    "with <|tool_call|> followed by a JSON list": (_GRANITE,),
}


def declared_formats(source: str) -> tuple[CallFormat, ...]:
    """Return the formats that the model of a template with this source writes, and that it does not show."""
    return next((formats for sign, formats in _DECLARED.items() if sign in source), ())


def variants_of(call_format: CallFormat) -> list[CallFormat]:
    """Return the formats that models write when they stray from this one."""
    variants = _as_objects(call_format)
    wrapper, function, _ = call_format.start.partition("<function=")
    if wrapper and function:  # Models leave out the tag around the function.
        variants.append(replace(call_format, start=function))
    return variants


def _as_objects(call_format: CallFormat) -> list[CallFormat]:
    """Return the variants of a format whose name is within a JSON object: keys in any order, and a list of objects."""
    before, brace, _ = call_format.start.rpartition("{")
    if call_format.arguments != "json" or not brace or "}" not in call_format.call_end + call_format.end:
        return []
    call_end, end = (gap.rpartition("}")[2] for gap in (call_format.call_end, call_format.end))
    next_call = None if call_format.next_call is None else call_format.next_call.rpartition("{")[0]
    single = CallFormat(before, "", call_end, next_call, end, "object")
    listed = CallFormat(before + "[", "", "", ",", "]" + call_end + end, "object")
    return [single] if "[" in before else [single, listed]


# Inferring a format from a template


def infer_tool_format(render: Callable[[list[MessageCall]], str]) -> CallFormat | None:
    """Return a template's format, or None if it shows no calls, or shows them as no `CallFormat` can describe.

    `render` gives the text of a reply that has only these calls, without the end of its turn. If the template fails,
    that text is empty.
    """
    inference = _FormatInference(render)
    for attempt in (inference.json_format, inference.keys_format):
        with suppress(_LandmarkMissingError):
            return attempt()
    return None


class _LandmarkMissingError(Exception):
    """A rendered sample lacks a name, key or value, so the template does not have the kind of format that was tried."""


class _FormatInference:
    """Finds a format's gaps as the text between the landmarks of rendered samples: their names, keys and values."""

    def __init__(self, render: Callable[[list[MessageCall]], str]) -> None:
        self._render = render

    def json_format(self) -> CallFormat:
        """Infer a format that writes the arguments as one JSON object."""
        arguments = {_FIRST_KEY: _TEXT}
        landmark = rf'\{{\s*"{_FIRST_KEY}":\s*"{_TEXT}"\s*}}'
        start, after_name, rest = _gaps(self._text(arguments), _FIRST, landmark)
        return _with_endings(CallFormat(start, after_name), rest, self._text(arguments, arguments), landmark)

    def keys_format(self) -> CallFormat:
        """Infer a format that has gaps around each key and value."""
        arguments = {_FIRST_KEY: 7351}
        start, after_name, _, rest = _gaps(self._text(arguments), _FIRST, _FIRST_KEY, "7351")
        to_next_key = self._around_value(7351, "7351")[1]
        value_end = common_start(to_next_key, rest)
        found = CallFormat(start, after_name, arguments="keys", next_key=to_next_key[len(value_end) :])
        found = _with_endings(found, rest, self._text(arguments, arguments), "7351", len(value_end))
        return replace(
            self._with_values(found),
            without_arguments=_gaps(self._text({}), _FIRST)[1].removesuffix(found.end),
        )

    def _text(self, *arguments: dict[str, Any]) -> str:
        """Render a reply with one call for each of the `arguments`."""
        return self._render([MessageCall(*each) for each in zip(_IDS, SAMPLE_TOOLS, arguments, strict=False)])

    def _around_value(self, value: Any, landmark: str) -> list[str]:
        """Return the gap from a key to this value, and the gap from the value to the next key."""
        text = self._text({_FIRST_KEY: value, _SECOND_KEY: 1})
        return _gaps(text[: text.find(_SECOND_KEY)], _FIRST_KEY, landmark)[1:]

    def _with_values(self, found: CallFormat) -> CallFormat:
        """Add the styles of values, by rendering one of each JSON type."""
        types_by_gaps: dict[tuple[str, str], list[str]] = {}
        for json_type, value, landmark in _SAMPLE_VALUES:
            try:
                start, to_next_key = self._around_value(value, landmark)
                types_by_gaps.setdefault((start, to_next_key.removesuffix(found.next_key)), []).append(json_type)
            except _LandmarkMissingError:
                if json_type != "null":
                    raise
        values = tuple(ValueStyle(*gaps, _kind_of(types), tuple(types)) for gaps, types in types_by_gaps.items())
        string, other = values[0], values[-1]
        quote = string.end if string.start == other.start + string.end and not other.end else ""
        return replace(found, values=_PYTHON_STYLES if quote in PYTHON_QUOTES else values, quote=quote)


def _kind_of(types: list[str]) -> Literal["string", "other", "either"]:
    if "string" not in types:
        return "other"
    return "string" if set(types) == {"string"} else "either"


def _with_endings(found: CallFormat, rest: str, two_calls: str, landmark: str, skip: int = 0) -> CallFormat:
    """Add `call_end`, `next_call` and `end`. What follows the last value of both of two calls is `call_end`.

    `rest` follows the `landmark` of a single call. After a landmark, `skip` characters still belong to the value.
    """
    if _SECOND not in two_calls:
        call_end = "".join(takewhile(lambda unit: unit.strip() in ("}", ")", ""), units(rest[skip:])))
        return replace(found, call_end=call_end, end=rest[skip + len(call_end) :])
    _, _, between, _, rest = _gaps(two_calls, _FIRST, landmark, _SECOND, landmark)
    call_end = common_start(between[skip:], rest[skip:])
    skip += len(call_end)
    return replace(found, call_end=call_end, next_call=between[skip:], end=rest[skip:])


def _gaps(text: str, *landmarks: str) -> list[str]:
    """Return the text before, between and after the first matches of these patterns, with wildcards for what varies."""
    gaps = []
    position = 0
    for landmark in landmarks:
        if not (found := re.compile(landmark, re.DOTALL).search(text, position)):
            raise _LandmarkMissingError
        gaps.append(text[position : found.start()])
        position = found.end()
    wildcards = {"id": ID, "name": NAME, None: NUMBER}
    return [_VARYING.sub(lambda varying: wildcards[varying.lastgroup], gap) for gap in [*gaps, text[position:]]]
