"""Writes Lark grammars for constrained decoding of a chat's reply.

`reply_grammar` covers a whole reply that must be JSON or tool calls, with the markers of its `ReplyFormat`, and leaves
the reasoning free. `call_grammar` covers one call that the model has opened by itself. A grammar's text is part of the
result cache's keys, so even a change in the order of its rules makes stored results miss.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.output.outline import outline
from llamakv.output.parser import ReplyFormat
from llamakv.output.schemas import (
    ANNOTATIONS,
    Schema,
    branches,
    choices_in,
    json_rule,
    pattern_repeats_format,
    subschemas,
    types_in,
)
from llamakv.output.tool_formats import ANYTHING, ID, NAME, NUMBER, PYTHON_QUOTES, CallFormat, units

_Options = list[tuple[str, str]]
"""Alternatives, each as its head and the rule for the rest. The caller joins a head to the text before it."""

_SPACE = r"/[ \n]{0,2}/"
_QUOTE = '/"/'
# Splits a gap into the terminals of JSON that it begins with, if any, and the rest.
_JSON_OPENING = re.compile(r'(\[)?(?:(\{)("\w+")(: ?))?(.*)', re.DOTALL)
_ANY_TEXT = "/(?s:.*)/"
_WILDCARDS = {ID: "/[a-zA-Z0-9]{9}/", NUMBER: "/[0-9]{1,4}/", ANYTHING: "/([ <][^{]{0,58})?/"}
# A longer limit never binds, and it would cost the lexer a state for each character.
_NO_BOUND = 2**20
_BARE_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_JSON_KEY = r'/([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})+/'
# A rule of llguidance's has one parameter, of this many bits.
_MOST_TRACKED_KEYS = 64
# Each level of a recursive schema would multiply the rules.
_DEEPEST_REFERENCE = 3
_PLAIN_KEYWORDS = {"type", "$defs", "definitions", *ANNOTATIONS}
_EVERY_TYPE = ["string", "number", "boolean", "object", "array"]
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_JSON_WORD = r"/true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_ANY_ARGUMENTS: Schema = {"type": "object", "additionalProperties": True}
_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|\d\d(0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,30}[a-zA-Z0-9])?"
_HEX = r"[\da-fA-F]{1,4}"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# The formats of strings that are not written as JSON. llguidance has the same formats for those that are.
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
    answer: Mapping[str, Any] | None,
    callable_tools: Sequence[str],
    before_ending: Callable[[str], str],
    *,
    may_reason: bool,
) -> str:
    """Return the grammar of a reply that is an answer or calls.

    Args:
        answer: The answer's schema. Without one, the reply must call a tool, or be any text if there is none to call.
        callable_tools: The names of the tools that the reply may call.
        before_ending: Cuts a text off at a token that ends replies, since the grammar must end before that.
        may_reason: Whether the reply may open a reasoning by itself.
    """
    writer = _GrammarWriter(reply_format)
    tags = reply_format.reasoning_format
    joiner = f"({_literal(tags.joiner)})?" if tags.joiner else ""
    is_answering = tags.is_answering_after(reply_format.opening)
    bodies = []
    if answer is not None or not callable_tools:
        start = tags.answer_starts[0] if tags.answer_starts and not is_answering else ""
        if answer is None:
            text = writer.text_without(units(start.strip())[:1])
        else:
            text = writer.rule(json_rule(answer, may_indent=True))
        bodies.append(f"{writer.spaced(start)} {text}")
    if callable_tools:
        bodies.append(writer.calls(callable_tools, tags.answer_end if is_answering else "", before_ending))
    reasoning = ""
    if tags.reasoning_start:
        thought = writer.thought()
        if tags.is_reasoning_after(reply_format.opening):
            reasoning = thought
        elif may_reason and not reply_format.opening:
            reasoning = f"({joiner} {writer.spaced(tags.reasoning_start)} {thought})?"
    return "\n".join([f"start: {reasoning} {joiner} ({' | '.join(bodies)})", *writer.lines])


def name_grammar(names: Sequence[str]) -> str:
    """Return the grammar of a text that begins with one of these tools' names."""
    return f"start: NAME /(?s:.+)/?\nNAME: {_SPACE} ({' | '.join(map(_literal, names))}) /[^A-Za-z0-9_.-]/"


def call_grammar(reply_format: ReplyFormat, call_format: CallFormat, name: str) -> str:
    """Return the grammar of one call of a tool, from its name to its end, and of any text after that.

    A strict tool's call is held to its whole schema if a grammar can follow that, and any other to the `outline`.
    """
    parameters = reply_format.tools.parameters_of(name)
    schemas = [parameters] if reply_format.tools.is_strict(name) else []
    for schema in [*schemas, outline(parameters), _ANY_ARGUMENTS]:
        writer = _GrammarWriter(reply_format, is_lenient=True, orders_keys=schema is parameters)
        with suppress(LlamaKVError):
            options = writer.arguments(call_format, name, schema)
            break
    calls = [f"{writer.terminal(f'{_SPACE} {_literal(name)} {head}')} {rest}" for head, rest in options]
    return "\n".join([f"start: ({' | '.join(calls)}) /(?s:.+)/?", *writer.lines])


def reasoning_grammar(reply_format: ReplyFormat, before_answer: str) -> str:
    """Return the grammar of a reasoning, and of all that follows it up to the answer's first character."""
    writer = _GrammarWriter(reply_format)
    tags = reply_format.reasoning_format
    start = "" if tags.is_reasoning_after(reply_format.opening) else writer.spaced(tags.reasoning_start)
    return "\n".join([f"start: {start} {writer.thought()} {_literal(before_answer)}", *writer.lines])


class _GrammarWriter:
    """Collects a grammar's definitions in `lines`. Each method returns a Lark expression that uses them.

    `is_lenient` is for calls that the model has chosen to make. One that quotes with a marker then writes arrays and
    objects in its own way, which is not held to their schemas. With `orders_keys`, an object that has only required
    keys has them in its schema's order.
    """

    def __init__(self, reply_format: ReplyFormat, *, is_lenient: bool = False, orders_keys: bool = True) -> None:
        self.lines: list[str] = []
        self._is_lenient = is_lenient
        self._orders_keys = orders_keys
        self._format = reply_format

    def rule(self, body: str, options: str = "") -> str:
        """Define a rule, and return its name."""
        self.lines.append(f"rule{len(self.lines)}{options}: {body}")
        return f"rule{len(self.lines) - 1}"

    def terminal(self, body: str) -> str:
        """Define a terminal, and return its name. An empty body defines nothing.

        llguidance's lexer cannot back up, so the terminals that it must choose between should be as long as possible.
        """
        if not body.strip():
            return ""
        self.lines.append(f"TEXT{len(self.lines)}: {body}")
        return f"TEXT{len(self.lines) - 1}"

    def spaced(self, gap: str, tail: str = "") -> str:
        """Return an expression for a gap, which a little white space may come before, and the terminal `tail` after.

        A gap that begins as JSON does is split as JSON is, or the lexer would take an answer's start for the gap.
        """
        *opening, rest = map(_literal, _JSON_OPENING.findall(gap)[0])
        if gap and not any(opening):
            return self.terminal(" ".join(filter(None, [_SPACE, rest, tail])))
        return " ".join(filter(None, [r"/[ \n]{1,2}/?", *opening, self.terminal(f"{rest} {tail}")]))

    def thought(self) -> str:
        """Return a rule for any text up to and including the end of the reasoning."""
        return self.rule(f"{_ANY_TEXT} {_literal(self._format.reasoning_format.reasoning_end)}", "[lazy]")

    def text_without(self, markers: Sequence[str]) -> str:
        """Return a terminal for any text that has none of the markers."""
        return self.terminal(" & ".join([_ANY_TEXT, *map(_without, markers)]))

    def calls(self, names: Sequence[str], lead: str, before_ending: Callable[[str], str]) -> str:
        """Return an expression for the text `lead`, and then one or more calls of these tools."""
        call_format = self._format.call_formats[0]
        first, later = [], []
        for name in names:
            try:
                options = self.arguments(call_format, name, self._format.tools.parameters_of(name))
            except LlamaKVError as error:
                raise LlamaKVError(f"the tool {name!r:.80}: {error}") from None
            for head, rest in options:
                first.append(f"{self.spaced(lead + call_format.start + name, head)} {rest}")
                later.append(f"{self.terminal(_literal((call_format.next_call or '') + name) + f' {head}')} {rest}")
        more = "" if call_format.next_call is None or self._format.has_one_call else f"({' | '.join(later)})*"
        return f"({' | '.join(first)}) {more} {self._gap(before_ending(call_format.end))}"

    def _gap(self, gap: str, name: str = "") -> str:
        return self.terminal(_literal(gap, name))

    def arguments(self, call_format: CallFormat, name: str, parameters: Schema) -> _Options:
        """Return what follows a tool's name, up to the end of its call."""
        json_rule(parameters)  # This refuses a schema that is invalid or cannot be served.
        if call_format.arguments == "keys":
            return [
                option
                for branch in branches(parameters, parameters)
                for option in self._keyed_arguments(call_format, name, branch, parameters)
            ]
        if parameters.get("properties") == {} and not parameters.get("required"):
            parameters = {"additionalProperties": False} | parameters
        arguments = self._json_value(parameters, parameters)
        return [(_literal(call_format.after_name, name), f"{arguments} {self._gap(call_format.call_end, name)}")]

    def _json_value(self, schema: Any, root: Schema, depth: int = 0) -> str:
        """Return an expression for JSON that fits a part of `root`.

        llguidance keeps keys in the schema's order. A model that wrote a later key first would then lose an optional
        earlier one, so objects that have optional keys are written here. So are the alternatives to such an object,
        or the key that the model writes first would choose among them.
        """
        is_too_deep = depth >= _DEEPEST_REFERENCE and '"$ref"' in json.dumps(schema)
        options = [] if is_too_deep else branches(schema, root)
        has_free_order = _has_optional_keys if self._orders_keys else _is_plain_object
        if any(has_free_order(branch) or _is_plain_array(branch) for branch in options):
            return f"({' | '.join(self._json_branch(branch, root, depth) for branch in options)})"
        return self._ordered_json(schema, root)

    def _ordered_json(self, schema: Any, root: Schema) -> str:
        if not isinstance(schema, dict) or not schema:
            schema = {"type": [*_EVERY_TYPE, "null"]}
        return self.rule(json_rule(schema if schema is root else _standing_alone(schema, root)))

    def _json_branch(self, branch: Schema, root: Schema, depth: int) -> str:
        if _is_plain_array(branch):
            item = self._json_value(branch["items"], root, depth + 1)
            return self.rule(f'"[" ({item} (/, ?/ {item})*)? "]"')
        if not _is_plain_object(branch):
            return self._ordered_json(branch, root)
        properties, required = branch.get("properties", {}), branch.get("required", [])

        # A key is a terminal by itself, as in llguidance's JSON. With its comma or colon it would be the longer match,
        # and the lexer would drop every alternative that llguidance writes.
        def pair(key: str, schema: Any) -> _Options:
            return [("", f"{key} /: ?/ {self._json_value(schema, root, depth + 1)}")]

        pairs = {key: pair(_literal(json.dumps(key, ensure_ascii=False)), each) for key, each in properties.items()}
        others = []
        if (other_values := branch.get("additionalProperties", not properties)) is not False:
            others = pair(self.terminal(f"{_QUOTE} {_other_key(_JSON_KEY, properties)} {_QUOTE}"), other_values)
        first = self._keys_in_any_order(pairs, others, required, "/, ?/", '"}"')
        options = [rest for _, rest in first] + ([] if required else ['"}"'])
        return self.rule(f'"{{" ({" | ".join(options)})')

    def _keyed_arguments(self, call_format: CallFormat, name: str, branch: Schema, root: Schema) -> _Options:
        """Return what follows a tool's name, where keys have gaps around them: an option for each first key."""

        def pairs_for(key: str, schema: Any) -> _Options:
            return [(f"{key} {_literal(start)}", value) for start, value in self._values(call_format, schema, root)]

        required = branch.get("required", [])
        named = branch.get("properties", {})
        properties = named | {key: {} for key in required if key not in named}
        others = []
        if (other_values := branch.get("additionalProperties")) not in (None, False):
            others = pairs_for(_other_key(_BARE_KEY, properties), other_values)
        pairs = {key: pairs_for(_literal(key), schema) for key, schema in properties.items()}
        end = self._gap(call_format.call_end, name)
        first = self._keys_in_any_order(pairs, others, required, _literal(call_format.next_key), end)
        options = [(f"{_literal(call_format.after_name, name)} {head}", rest) for head, rest in first]
        return options if required else [*options, (_literal(call_format.without_arguments, name), "")]

    def _keys_in_any_order(
        self, pairs: Mapping[str, _Options], others: _Options, required: Sequence[str], separator: str, end: str
    ) -> _Options:
        """Return the options for a first key and all that follows it, up to and including `end`.

        `pairs` has the ways to write each key and its value, and `others` those for keys of the model's own choice.
        The rule for the later keys has a parameter with a bit for each key that has come. Required keys have the first.
        """
        keys = sorted(pairs, key=lambda key: key not in required)
        options = [(bit, pair) for bit, key in enumerate(keys) for pair in pairs[key]]
        options += [(_MOST_TRACKED_KEYS, pair) for pair in others]
        later = [(bit, f"{self.terminal(f'{separator} {head}')} {value}") for bit, (head, value) in options]
        name = f"rule{len(self.lines)}"
        needed = min(len(set(required)), _MOST_TRACKED_KEYS)
        alternatives = [(end or '""') + (f" %if is_ones([0:{needed}])" if needed else "")]
        for bit, pair in later:
            is_tracked = bit < _MOST_TRACKED_KEYS
            alternatives.append(f"{pair} {name}::" + (f"set_bit({bit}) %if bit_clear({bit})" if is_tracked else "_"))
        # llguidance refuses a parameter that no condition uses.
        if not keys:
            self.rule(f"({' | '.join(pair for _, pair in later)})* {end}" if later else end or '""')
            return [(head, f"{value} {name}") for _, (head, value) in options]
        self.rule(" | ".join(alternatives), "::_")
        return [(head, f"{value} {name}::{2**bit % 2**_MOST_TRACKED_KEYS:#x}") for bit, (head, value) in options]

    def _values(self, call_format: CallFormat, schema: Any, root: Schema) -> list[tuple[str, str]]:
        """For each style that a value may have, return the gap before it, and an expression for it and its end."""
        options: dict[str, list[str]] = {}
        for branch in branches(schema, root) or [{}]:
            for kind in sorted(types_in(branch)) or _EVERY_TYPE:
                is_raw = kind == "string" and call_format.quote not in PYTHON_QUOTES
                fitting = (each for each in call_format.values if kind in each.types and (is_raw or kind != "string"))
                style = next(fitting, call_format.values[-1])
                if is_raw:
                    value = self._raw_string(branch, style.end)
                elif self._is_lenient and len(call_format.quote) > 1 and kind in ("object", "array"):
                    value = f"{self._quoted_literal(kind, call_format.quote)} {self._gap(style.end)}"
                else:
                    value = f"{self._json_value({'type': kind} | branch, root, 1)} {self._gap(style.end)}"
                options.setdefault(style.start, []).append(value)
                if spelling := _python_spelling(call_format, kind, branch):
                    options[style.start].append(f"{self.terminal(spelling)} {self._gap(style.end)}")
        return [(start, f"({' | '.join(values)})") for start, values in options.items()]

    def _quoted_literal(self, kind: str, quote: str) -> str:
        """Return an expression for any object or array whose keys are bare, and whose strings are between `quote`s."""
        string = f"{_literal(quote)} {self._raw_string({}, quote)}"
        value = f"rule{len(self.lines)}"
        pair = rf'(/[\w.$@-]+/ | {string}) ":" {value}'
        nested = {"array": f'"[" ({value} ("," {value})*)? "]"', "object": f'"{{" ({pair} ("," {pair})*)? "}}"'}
        self.rule(" | ".join([_JSON_WORD, string, *nested.values()]))
        return nested[kind]

    def _raw_string(self, schema: Schema, end: str) -> str:
        """Return an expression for a string that has no quotes or escapes, and for the gap that ends it."""
        if (choices := choices_in(schema)) is not None:
            return self.terminal(" | ".join(_literal(each + end) for each in choices if isinstance(each, str)))
        trailing_space = self._gap(end[len(end.rstrip()) :])
        if limits := _string_limits(schema):
            text = " & ".join([*limits, _without(end.strip())])
            return f"{self.terminal(f'({text}) {_literal(end.rstrip())}')} {trailing_space}"
        return f"{self.rule(f'{_ANY_TEXT} {_literal(end.strip())}', '[lazy]')} {trailing_space}"


def _is_plain_object(branch: Schema) -> bool:
    """Return whether a branch is an object with no keyword that needs llguidance."""
    properties = branch.get("properties", {})
    is_plain = branch.get("type") == "object" and branch.keys() <= _PLAIN_KEYWORDS | _OBJECT_KEYWORDS
    return is_plain and set(branch.get("required", ())) <= properties.keys() and False not in properties.values()


def _has_optional_keys(branch: Schema) -> bool:
    """Return whether a branch is a plain object with optional keys at some depth."""
    if not _is_plain_object(branch):
        return False
    parts = (part for part in subschemas(branch) if isinstance(part.get("required", []), list))
    return any(part.get("properties", {}).keys() - set(part.get("required", ())) for part in parts)


def _is_plain_array(branch: Schema) -> bool:
    is_plain = branch.get("type") == "array" and branch.keys() - _PLAIN_KEYWORDS == {"items"}
    return is_plain and isinstance(branch["items"], dict)


def _other_key(any_key: str, known: Iterable[str]) -> str:
    """Return an expression for the keys that fit `any_key`, without the known ones."""
    named = " | ".join(map(_literal, known))
    return f"({any_key} & ~({named}))" if named else any_key


def _python_spelling(call_format: CallFormat, kind: str, schema: Schema) -> str:
    """Return an expression for a value as Python writes it, if that differs from JSON. Many templates print that.

    A model that means `False` must not be left to choose between `true` and `false` by two tiny probabilities.
    """
    choices = choices_in(schema)
    if kind in ("boolean", "null"):
        every = [True, False] if kind == "boolean" else [None]
        return " | ".join(f'"{each}"' for each in every if choices is None or any(each is one for one in choices))
    if kind == "string" and call_format.quote in PYTHON_QUOTES and choices is None and not _string_limits(schema):
        return r"/'([^'\\]|\\.)*'/"
    return ""


def _string_limits(schema: Schema) -> list[str]:
    """Return the regular expressions that a string must match for its `format`, its length and its `pattern`."""
    from llguidance import regex_to_lark

    limits = []
    if format_pattern := _FORMAT_PATTERNS.get(str(schema.get("format"))):
        limits.append(f"/{regex_to_lark(format_pattern, 'dw')}/")
    most = schema.get("maxLength", _NO_BOUND)
    if schema.get("minLength") or most < _NO_BOUND:
        limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{most if most < _NO_BOUND else ''}}})/")
    if (wanted := schema.get("pattern")) and not pattern_repeats_format(schema):
        before = "" if wanted.startswith("^") else _ANY_TEXT
        after = "" if wanted.endswith("$") else _ANY_TEXT
        limits.append(f"({before} /{regex_to_lark(wanted.removeprefix('^').removesuffix('$'), 'dw')}/ {after})")
    return limits


def _literal(gap: str, name: str = "") -> str:
    """Return a Lark expression for the text of a gap, in a call of the tool `name`."""
    pieces = re.split(f"([{ID}{NUMBER}{ANYTHING}])", gap.replace(NAME, name))
    return " ".join(_WILDCARDS.get(piece, json.dumps(piece, ensure_ascii=False)) for piece in pieces if piece)


def _without(marker: str) -> str:
    return f"~({_ANY_TEXT} {_literal(marker)} {_ANY_TEXT})"


def _standing_alone(part: Schema, root: Schema) -> Schema:
    """Return a part of `root` as a schema of its own, with all that its references need."""
    if '"$ref"' not in json.dumps(part):
        return part
    whole: Schema = json.loads(json.dumps(part | {"$defs": {"root": root}}))
    for each in subschemas(whole):
        if isinstance(each.get("$ref"), str):
            each["$ref"] = each["$ref"].replace("#", "#/$defs/root", 1)
    return whole
