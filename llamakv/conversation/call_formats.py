"""How a model writes tool calls: the fixed text, or gap, between one name, key or value and the next."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import regex

from llamakv.conversation.messages import MessageCall
from llamakv.llama.memos import memoized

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
