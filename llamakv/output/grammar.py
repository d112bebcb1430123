"""The grammar of a reply that must be JSON or a tool call. Its reasoning stays free."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.output.parser import ReplyFormat
from llamakv.output.schemas import Schema, branches, choices_in, is_spelled_out, json_rule, subschemas, types_in
from llamakv.output.tool_formats import ANYTHING, ID, NAME, NUMBER, PYTHON_QUOTES, CallFormat, units

_SPACE = r"/[ \n]{0,2}/"
_ANY_TEXT = "/(?s:.*)/"
_WILDCARDS = {ID: "/[a-zA-Z0-9]{9}/", NUMBER: "/[0-9]{1,4}/", ANYTHING: ""}
# A longer limit never binds, and it would cost the lexer a state for each character.
_NO_BOUND = 2**20
_OTHER_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|\d\d(0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,30}[a-zA-Z0-9])?"
_HEX = r"[\da-fA-F]{1,4}"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# For strings that are not written as JSON. llguidance has the same formats for those that are.
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P(\d+W|\d+[YMD]|(\d+D)?T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}(\.{_HOST})+",
    "hostname": rf"{_HOST}(\.{_HOST}){{0,6}}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": rf"{_HEX}(:{_HEX}){{7}}|({_HEX}(:{_HEX}){{0,3}})?::({_HEX}(:{_HEX}){{0,2}})?",
    "uri": r"[a-z][a-z0-9+.-]*:([\w.~:/?@!$&'()*+,;=-]|%[\da-fA-F]{2})+(#[\w.~/?=&-]*)?",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}


def reply_grammar(
    reply_format: ReplyFormat,
    *,
    answer: Mapping[str, Any] | None,
    callable_tools: Sequence[str],
    may_reason: bool,
    before_ending: Callable[[str], str],
) -> str:
    """Lark for an `answer` that fits this schema, or calls. With neither, the answer is any text.

    `before_ending` cuts text at a token that ends replies.
    """
    writer, layout, opening = _GrammarWriter(reply_format, before_ending), reply_format.layout, reply_format.opening
    joiner = f"({writer.literal(layout.joiner)})?" if layout.joiner else ""
    is_answering = layout.is_answering_after(opening)
    bodies = []
    if answer is not None or not callable_tools:
        start = layout.answer_starts[0] if layout.answer_starts and not is_answering else ""
        text = writer.text_without(units(start.strip())[:1]) if answer is None else writer.rule(json_rule(answer))
        bodies.append(f"{writer.spaced(start)} {text}")
    if callable_tools:
        bodies.append(writer.calls(callable_tools, after=layout.answer_end * is_answering))
    reasoning = ""
    if layout.reasoning_start:
        thought = writer.thought()
        if layout.is_reasoning_after(opening):
            reasoning = thought
        elif may_reason and not opening:
            reasoning = f"({joiner} {writer.spaced(layout.reasoning_start)} {thought})?"
    return "\n".join([f"start: {reasoning} {joiner} ({' | '.join(bodies)})", *writer.lines])


def reasoning_grammar(reply_format: ReplyFormat, before_answer: str) -> str:
    """Lark for a reasoning and all that follows it up to the answer's first character."""
    writer, layout = _GrammarWriter(reply_format, str), reply_format.layout
    start = "" if layout.is_reasoning_after(reply_format.opening) else writer.spaced(layout.reasoning_start)
    return "\n".join([f"start: {start} {writer.thought()} {writer.literal(before_answer)}", *writer.lines])


class _GrammarWriter:
    def __init__(self, reply_format: ReplyFormat, before_ending: Callable[[str], str]) -> None:
        self.lines: list[str] = []
        self._format = reply_format
        self._before_ending = before_ending

    def rule(self, body: str, options: str = "") -> str:
        self.lines.append(f"rule{len(self.lines)}{options}: {body}")
        return f"rule{len(self.lines) - 1}"

    def terminal(self, body: str) -> str:
        """llguidance's lexer cannot back up, so what it must choose between should be as long as possible."""
        if not body.strip():
            return ""
        self.lines.append(f"TEXT{len(self.lines)}: {body}")
        return f"TEXT{len(self.lines) - 1}"

    def literal(self, gap: str, name: str = "") -> str:
        pieces = re.split(f"([{ID}{NUMBER}{ANYTHING}])", gap.replace(NAME, name))
        return " ".join(_WILDCARDS.get(piece, json.dumps(piece, ensure_ascii=False)) for piece in pieces if piece)

    def spaced(self, gap: str) -> str:
        return self.terminal(f"{_SPACE} {self.literal(gap)}") if gap else r"/[ \n]{1,2}/?"

    def thought(self) -> str:
        return self.rule(f"{_ANY_TEXT} {self.literal(self._format.layout.reasoning_end)}", "[lazy]")

    def text_without(self, markers: Sequence[str]) -> str:
        return self.terminal(" & ".join([_ANY_TEXT, *map(self._without, markers)]))

    def _without(self, marker: str) -> str:
        return f"~({_ANY_TEXT} {self.literal(marker)} {_ANY_TEXT})"

    def calls(self, names: Sequence[str], after: str) -> str:
        calls = self._format.call_formats[0]
        end = self._before_ending(calls.end)
        first, others = [], []
        for name in names:
            try:
                heads_and_rests = self._json(calls, name) if calls.arguments == "json" else self._keys(calls, name)
            except LlamaKVError as error:
                raise LlamaKVError(f"the tool {name!r:.80}: {error}") from None
            for head, rest in heads_and_rests:
                first.append(f"{self.terminal(f'{_SPACE} {self.literal(after + calls.start + name)} {head}')} {rest}")
                others.append(f"{self.terminal(self.literal((calls.next_call or '') + name) + f' {head}')} {rest}")
        has_more = calls.next_call is not None and not self._format.has_one_call
        more = f"({' | '.join(others)})*" if has_more else ""
        return f"({' | '.join(first)}) {more} {self.terminal(self.literal(end))}"

    def _json(self, calls: CallFormat, name: str) -> list[tuple[str, str]]:
        parameters = self._format.tools.parameters_of(name)
        closed = (
            {"additionalProperties": False}
            if parameters.get("properties") == {} and not parameters.get("required")
            else {}
        )
        arguments = self.rule(json_rule(closed | parameters))
        return [
            (self.literal(calls.after_name, name), f"{arguments} {self.terminal(self.literal(calls.call_end, name))}")
        ]

    def _keys(self, calls: CallFormat, name: str) -> list[tuple[str, str]]:
        """For each key that can come first, the gap up to its value and a rule for all that follows."""
        root, options = self._format.tools.parameters_of(name), []
        json_rule(root)
        for branch in branches(root, root):
            required = branch.get("required", [])
            properties = branch.get("properties", {}) | {
                key: {} for key in required if key not in branch.get("properties", {})
            }
            rest = self.terminal(self.literal(calls.call_end, name))
            heads = [(self.literal(calls.without_arguments, name), "")]
            if branch.get("additionalProperties") not in (None, False):
                heads, rest = self._other_keys(calls, name, branch, rest, heads)
            for key in reversed(sorted(properties, key=str.lower) if calls.sorts_keys else list(properties)):
                values = [
                    (key + start, self.rule(f"{value} {rest}"))
                    for start, value in self._values(calls, properties[key], root)
                ]
                following = [f"{self.terminal(self.literal(calls.next_key + gap))} {value}" for gap, value in values]
                rest = self.rule(" | ".join(following + [rest] * (key not in required)))
                heads = [(self.literal(calls.after_name + gap, name), value) for gap, value in values] + heads * (
                    key not in required
                )
            options += heads
        return options

    def _other_keys(
        self, calls: CallFormat, name: str, branch: Schema, end: str, heads: list[tuple[str, str]]
    ) -> tuple[list[tuple[str, str]], str]:
        """Add keys of the model's own choice, which come after the named ones."""
        named = " | ".join(map(self.literal, branch.get("properties", ())))
        key = f"({_OTHER_KEY} & ~({named}))" if named else _OTHER_KEY
        values = self._values(calls, branch["additionalProperties"], self._format.tools.parameters_of(name))
        pairs = [(f"{key} {self.literal(start)}", value) for start, value in values]
        more = " | ".join(f"{self.terminal(f'{self.literal(calls.next_key)} {gap}')} {value}" for gap, value in pairs)
        rest = self.rule(f"({more})* {end}")
        return [
            (f"{self.literal(calls.after_name, name)} {gap}", f"{value} {rest}") for gap, value in pairs
        ] + heads, rest

    def _values(self, calls: CallFormat, schema: Any, root: Schema) -> list[tuple[str, str]]:
        """For each style that the value may have, the gap before it, and the value with the gap after it."""
        options: dict[str, list[str]] = {}
        for branch in branches(schema, root) or [{}]:
            for kind in sorted(types_in(branch)) or ["string", "number", "boolean", "object", "array"]:
                is_raw = kind == "string" and calls.quote not in PYTHON_QUOTES
                fitting = (each for each in calls.values if kind in each.types and (is_raw or kind != "string"))
                style = next(fitting, calls.values[-1])
                typed = _standing_alone({"type": kind} | branch, root)
                value = (
                    self._raw_string(branch, style.end)
                    if is_raw
                    else f"{self.rule(json_rule(typed))} {self.terminal(self.literal(style.end))}"
                )
                options.setdefault(style.start, []).append(value)
        return [(start, f"({' | '.join(values)})") for start, values in options.items()]

    def _raw_string(self, schema: Schema, end: str) -> str:
        from llguidance import regex_to_lark

        if (choices := choices_in(schema)) is not None:
            return self.terminal(" | ".join(self.literal(each + end) for each in choices if isinstance(each, str)))
        ending = self.literal(end.rstrip())
        rest = self.terminal(self.literal(end[len(end.rstrip()) :]))
        limits = [
            f"/{regex_to_lark(each, 'dw')}/" for each in [_FORMAT_PATTERNS.get(str(schema.get("format")))] if each
        ]
        most = schema.get("maxLength", _NO_BOUND)
        if schema.get("minLength") or most < _NO_BOUND:
            limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{most if most < _NO_BOUND else ''}}})/")
        if (wanted := schema.get("pattern")) and not is_spelled_out(schema):
            before, after = _ANY_TEXT * (not wanted.startswith("^")), _ANY_TEXT * (not wanted.endswith("$"))
            limits.append(f"({before} /{regex_to_lark(wanted.removeprefix('^').removesuffix('$'), 'dw')}/ {after})")
        if not limits:
            return f"{self.rule(f'{_ANY_TEXT} {self.literal(end.strip())}', '[lazy]')} {rest}"
        return f"{self.terminal('(' + ' & '.join([*limits, self._without(end.strip())]) + ') ' + ending)} {rest}"


def _standing_alone(part: Schema, root: Schema) -> Schema:
    """A part of a schema, with all that its references need."""
    if '"$ref"' not in json.dumps(part):
        return part
    whole: Schema = json.loads(json.dumps(part | {"$defs": {"root": root}}))
    for each in (each for each in subschemas(whole) if isinstance(each.get("$ref"), str)):
        each["$ref"] = each["$ref"].replace("#", "#/$defs/root", 1)
    return whole
