"""The grammar of a reply that must be JSON or a tool call. Its reasoning stays free."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from llamakv.conversation.call_formats import ANYTHING, ID, NAME, NUMBER, PYTHON_QUOTES, CallFormat
from llamakv.conversation.parsing import ReplyFormat
from llamakv.conversation.schemas import json_rule
from llamakv.conversation.tools import Schema, branches, choices_in, types_in
from llamakv.errors import LlamaKVError

_SPACE = r"/[ \n]{0,2}/"
_ANY_TEXT = "/(?s:.*)/"
_WILDCARDS = {ID: "/[a-zA-Z0-9]{9}/", NUMBER: "/[0-9]{1,4}/", ANYTHING: ""}
_TEXT_LIMITS = ("minLength", "maxLength", "pattern")


def reply_grammar(
    reply_format: ReplyFormat,
    *,
    answer: Mapping[str, Any] | None,
    callable_tools: Sequence[str],
    may_reason: bool,
    before_ending: Callable[[str], str],
) -> str:
    """Lark for an `answer` that fits this schema, or calls. `before_ending` cuts text at a token that ends replies."""
    writer, layout, opening = _Writer(reply_format, before_ending), reply_format.layout, reply_format.opening
    joiner = f"({writer.literal(layout.joiner)})?" if layout.joiner else ""
    is_answering = layout.is_answering_after(opening)
    bodies = []
    if answer is not None:
        start = layout.answer_starts[0] if layout.answer_starts and not is_answering else ""
        bodies.append(f"{writer.spaced(start)} {writer.rule(json_rule(answer))}")
    if callable_tools:
        bodies.append(writer.calls(callable_tools, after=layout.answer_end * is_answering))
    reasoning = ""
    if layout.reasoning_start:
        thought = writer.rule(f"{_ANY_TEXT} {writer.literal(layout.reasoning_end)}", "[lazy]")
        if layout.is_reasoning_after(opening):
            reasoning = thought
        elif may_reason and not opening:
            reasoning = f"({joiner} {writer.spaced(layout.reasoning_start)} {thought})?"
    return "\n".join([f"start: {reasoning} {joiner} ({' | '.join(bodies)})", *writer.lines])


class _Writer:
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
                first.append(
                    f"{self.terminal(f'{_SPACE} ' + self.literal(after + calls.start + name + head, name))} {rest}"
                )
                others.append(f"{self.terminal(self.literal((calls.next_call or '') + name + head, name))} {rest}")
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
        return [(calls.after_name, f"{arguments} {self.terminal(self.literal(calls.call_end, name))}")]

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
            heads = [(calls.without_arguments, "")]
            for key in reversed(sorted(properties, key=str.lower) if calls.sorts_keys else list(properties)):
                values = [
                    (key + start, self.rule(f"{value} {rest}"))
                    for start, value in self._values(calls, properties[key], root)
                ]
                following = [f"{self.terminal(self.literal(calls.next_key + gap))} {value}" for gap, value in values]
                rest = self.rule(" | ".join(following + [rest] * (key not in required)))
                heads = [(calls.after_name + gap, value) for gap, value in values] + heads * (key not in required)
            options += heads
        return options

    def _values(self, calls: CallFormat, schema: Any, root: Schema) -> list[tuple[str, str]]:
        """For each style that the value may have, the gap before it, and the value with the gap after it."""
        definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
        options: dict[str, list[str]] = {}
        for branch in list(branches(schema, root)) or [{}]:
            for kind in sorted(types_in(branch)) or ["string", "number", "boolean", "object", "array"]:
                is_raw = kind == "string" and calls.quote not in PYTHON_QUOTES
                fitting = (each for each in calls.values if kind in each.types and (is_raw or kind != "string"))
                style = next(fitting, calls.values[-1])
                typed = definitions | {"type": kind} | branch
                value = (
                    self._raw_string(branch, style.end)
                    if is_raw
                    else f"{self.rule(json_rule(typed))} {self.terminal(self.literal(style.end))}"
                )
                options.setdefault(style.start, []).append(value)
        return [(start, f"({' | '.join(values)})") for start, values in options.items()]

    def _raw_string(self, schema: Schema, end: str) -> str:
        if (choices := choices_in(schema)) is not None:
            return self.terminal(" | ".join(self.literal(each + end) for each in choices if isinstance(each, str)))
        ending = self.literal(end.rstrip())
        rest = self.terminal(self.literal(end[len(end.rstrip()) :]))
        if not schema.keys() & set(_TEXT_LIMITS):
            return f"{self.rule(f'{_ANY_TEXT} {self.literal(end.strip())}', '[lazy]')} {rest}"
        limits = [f"/(?s:.{{{schema.get('minLength', 0)},{min(schema.get('maxLength', 2**31), 2**31 - 1)}}})/"]
        if wanted := schema.get("pattern"):
            before, after = _ANY_TEXT * (not wanted.startswith("^")), _ANY_TEXT * (not wanted.endswith("$"))
            limits.append(f"({before} /{regex_to_lark(wanted.removeprefix('^').removesuffix('$'), 'dw')}/ {after})")
        without_ending = f"~({_ANY_TEXT} {self.literal(end.strip())} {_ANY_TEXT})"
        return f"{self.terminal('(' + ' & '.join([*limits, without_ending]) + ') ' + ending)} {rest}"
