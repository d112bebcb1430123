"""A call that the model opens is held to its schema, and its reasoning is closed at the budget."""

import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

import llamakv
from llamakv.llamacpp.guidance import Guide
from llamakv.output.grammar import reply_grammar
from llamakv.output.reader import ChatReplyReader
from llamakv.output.tools import Toolset
from llamakv.request import Text, ToolCall
from tests.helpers.agents import ARGUMENTS, FAMILIES, PARAMETERS, PLAN, QUESTION, TOOLS
from tests.helpers.support import cached
from tests.prompt import test_templates as templates

READABLE = sorted(set(templates.RENDER_CALLS) - templates.UNREADABLE_CALLS)
ONE_OF_EACH_KIND = ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it", "LFM2.5-8B-A1B", "openai-gpt-oss-120b"]


class ByteVocabulary:
    size = 257
    ending_tokens = control_tokens = np.array([256])

    def piece(self, token, special=False):
        return bytes([token]) if token < 256 else b"<end>"


BYTES = ByteVocabulary()


def write(reply_format, text):
    """Offer the text a byte at a time. Return the events, and the text from the first byte that was not allowed."""
    reply, steering = ChatReplyReader(reply_format, frozenset(), [], holds_calls=True).new_reply((), 10**6, BYTES)
    events, encoded = [], text.encode()
    for position, byte in enumerate(encoded):
        logits = np.zeros(BYTES.size, np.single)
        steering.mask(logits)
        if logits[byte] < 0:
            return events, encoded[position:].decode(errors="replace")
        steering.accept(byte)
        events += reply.add(bytes([byte]))
    return events + reply.end("stop"), ""


def calls_in(events):
    calls = {}
    for event in (event for event in events if isinstance(event, ToolCall)):
        calls.setdefault(event.number, [event.name, ""])[1] += event.arguments
    return [(name, json.loads(arguments)) for name, arguments in calls.values()]


def as_written(name, calls):
    return templates.as_generated(name, templates.calling(calls, reasoning_content=templates.THOUGHT))


@pytest.mark.parametrize("name", READABLE)
@pytest.mark.one_in(2)
def test_a_call_as_its_template_writes_it_is_allowed_with_its_keys_in_any_order(name):
    arguments = dict(reversed(templates.ARGUMENTS.items()))
    if "'k'" in as_written(name, [("edit", arguments)])[0]:  # Such a model is made to write objects as JSON.
        del arguments["items"]
    if name.startswith("LFM"):  # Its templates do not escape strings.
        arguments["code"] = "a < b"
    calls = [("edit", arguments), ("get_time", {})]
    calls = calls if templates.capabilities_for(name).shows_several_calls else calls[:1]
    text, reply_format = as_written(name, calls)
    events, refused = write(reply_format, text)
    assert refused == ""
    assert calls_in(events) == calls
    # A call that is not held comes as its name and one piece. Command R+ renders only the end of its own opening.
    pieces = sum(isinstance(event, ToolCall) and event.number == 0 for event in events)
    assert pieces > 3 or "command-r-plus" in name


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize(
    "call",
    [("erase", {}), ("edit", {"count": 1}), ("edit", {"code": "a", "count": "x"})],
    ids=["unknown tool", "missing key", "wrong type"],
)
def test_a_call_cannot_break_its_schema(name, call):
    text, reply_format = as_written(name, [call])
    events, refused = write(reply_format, text)
    # Where calls have no marker, one of an unknown tool is just text.
    assert refused or not calls_in(events)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize(
    "parameters", [{"type": "object"}, {"properties": {"code": {"not": {"const": 1}}}}, {"type": "dict"}]
)
def test_a_tool_whose_schema_gives_no_grammar_takes_any_arguments(name, parameters):
    calls = [("edit", {"code": "a", "count": 2})]
    text, reply_format = as_written(name, calls)
    events, refused = write(replace(reply_format, tools=Toolset.of([{"name": "edit", "parameters": parameters}])), text)
    assert (refused, calls_in(events)) == ("", calls)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_key_that_the_schema_does_not_name_is_kept_unless_that_forbids_it(name):
    calls = [("edit", {"code": "a", "zz": 1, "count": 2})]
    text, reply_format = as_written(name, calls)
    assert calls_in(write(reply_format, text)[0]) == calls
    closed = reply_format.tools.parameters_of("edit") | {"additionalProperties": False}
    tools = Toolset.of([{"name": "edit", "parameters": closed}])
    assert write(replace(reply_format, tools=tools), text)[1].startswith("zz")


OPTIONS = {"type": "object", "properties": {"a": {"type": "boolean"}, "b": {"type": "boolean"}}}


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "number", "minimum": 0}, 3e-05),
        ({"type": "integer"}, None),
        ({"type": "string", "format": "uri", "maxLength": 3}, "https://example.com/Köln"),
        ({}, 7),
        ({"anyOf": [OPTIONS, {"type": "null"}]}, {"b": True, "a": False}),
        ({"type": "array", "items": OPTIONS, "minItems": 1}, [{"b": True, "a": False}]),
        ({"$ref": "#"}, {"z": "y", "v": {"z": "x", "v": {"z": "w"}}}),
        ({"oneOf": [{"const": str(number)} for number in range(100)]}, "90"),
        ({"anyOf": [{"$ref": "#/properties/v/anyOf/1/items"}, {"type": "array", "items": {"type": "integer"}}]}, 7),
        ({"$ref": "#count", "$defs": {"count": {"$anchor": "count", "type": "integer"}}}, 7),
    ],
)
def test_a_value_is_never_bent_to_fit(name, schema, value):
    parameters = {"properties": {"v": schema, "z": {"type": "string"}}, "required": ["z"], "additionalProperties": True}
    calls = [("edit", {"z": "a", "v": value})]
    text, reply_format = as_written(name, calls)
    events, refused = write(replace(reply_format, tools=Toolset.of([{"name": "edit", "parameters": parameters}])), text)
    assert (refused, calls_in(events)) == ("", calls)
    assert sum(isinstance(event, ToolCall) for event in events) > 2


@pytest.mark.parametrize(
    ("more", "arguments"),
    [
        ({"properties": {"z": {"type": "string", "nullable": True}}}, {"z": None}),
        ({"if": {"properties": {"z": {"const": "a"}}}, "then": {"required": ["v"]}}, {"z": "a", "v": 1}),
        ({"dependentRequired": {"z": ["v"]}}, {"z": "a", "v": 1}),
    ],
)
def test_a_call_may_use_what_other_keywords_allow(more, arguments):
    text, reply_format = as_written("Qwen-Qwen3-0.6B", [("edit", arguments)])
    tool = {"name": "edit", "parameters": {"properties": {"z": {"type": "string"}}, "required": ["z"]} | more}
    events, refused = write(replace(reply_format, tools=Toolset.of([tool])), text)
    assert (refused, calls_in(events)) == ("", [("edit", arguments)])


def test_optional_keys_below_a_required_one_come_in_any_order():
    calls = [("edit", {"v": [{"b": True, "a": False}]})]
    text, reply_format = as_written("Qwen-Qwen3-0.6B", calls)
    tool = {"name": "edit", "parameters": {"properties": {"v": {"type": "array", "items": OPTIONS}}, "required": ["v"]}}
    assert calls_in(write(replace(reply_format, tools=Toolset.of([tool])), text)[0]) == calls


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3-Coder"])
@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("named", [{}, {"properties": {"usual": OPTIONS}}])
def test_a_mapping_takes_any_text_as_a_key(name, is_strict, named):
    calls = [("edit", {"v": {key: {"b": True, "a": False} for key in ("src/a b.py", "$gt", "Köln", '1"')}})]
    text, reply_format = as_written(name, calls)
    parameters = {"properties": {"v": {"type": "object", "additionalProperties": OPTIONS} | named}}
    tools = Toolset.of([{"name": "edit", "strict": is_strict, "parameters": parameters}])
    events, refused = write(replace(reply_format, tools=tools), text)
    assert (refused, calls_in(events)) == ("", calls)


def action(name, required, **more):
    properties = {"path": {"type": "string"}, "op": {"const": name}, "note": {"type": "string"}}
    return {"type": "object", "properties": properties, "required": ["path", "op", *required]} | more


@pytest.mark.parametrize(
    ("other", "keys", "is_strict"),
    [
        (action("update", []), ("path", "op", "note"), False),
        (action("update", []), ("op", "note", "path"), True),
        (action("update", ["note"]), ("op", "note", "path"), False),
    ],
)
def test_each_variant_of_a_union_can_be_written(other, keys, is_strict):
    bounded = action("move", ["note"], minProperties=1)  # Under strict, llguidance writes this one.
    deleting = {key: {"path": "a", "op": "delete", "note": "b"}[key] for key in keys}
    calls = [("edit", {"v": [deleting, {"path": "a", "op": "move", "note": "b"}]})]
    text, reply_format = as_written("Qwen-Qwen3-0.6B", calls)
    steps = {"type": "array", "items": {"anyOf": [other, action("delete", ["note"]), bounded]}}
    tools = Toolset.of([{"name": "edit", "strict": is_strict, "parameters": {"properties": {"v": steps}}}])
    events, refused = write(replace(reply_format, tools=tools), text)
    assert refused == ""
    assert calls_in(events) == calls


def test_a_strict_tool_is_held_to_its_bounds_too():
    text, reply_format = as_written("Qwen-Qwen3-0.6B", [("edit", {"count": 1})])
    tool = {"name": "edit", "strict": True, "parameters": {"properties": {"count": {"type": "integer", "maximum": 0}}}}
    assert write(replace(reply_format, tools=Toolset.of([tool])), text)[1].startswith("1}")


def test_optional_keys_come_in_any_order_at_any_depth_and_only_once():
    point = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}}
    many = {f"k{number}": {"type": "integer"} for number in range(70)}
    parameters = {"properties": many | {"at": {"type": "array", "items": {"$ref": "#/$defs/p"}}}, "$defs": {"p": point}}
    calls = [("edit", {"at": [{"y": 1, "x": 2}], "k69": 1, "k3": 2})]
    text, reply_format = as_written("Qwen-Qwen3-0.6B", calls)
    reply_format = replace(reply_format, tools=Toolset.of([{"name": "edit", "parameters": parameters}]))
    assert calls_in(write(reply_format, text)[0]) == calls
    assert write(reply_format, text.replace('"x"', '"y"'))[1].startswith('": 2')


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Qwen-Qwen3-0.6B", "Wrap calls in <tool_call> tags."),
        ("Qwen-Qwen3-0.6B", '<think>Like <tool_call>\n{"name": "nothing"}</think>No.'),
        ("meta-llama-Llama-3.1-8B-Instruct", '{"name": "Ada", "age": 36}'),
    ],
)
def test_text_that_only_resembles_a_call_stays_free(name, text):
    reply_format = replace(as_written(name, templates.CALLS[:1])[1], opening="")
    events, refused = write(reply_format, text)
    answer = "".join(event.text for event in events if isinstance(event, Text))
    assert (refused, calls_in(events), answer) == ("", [], text.rpartition("</think>")[2])


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("meta-llama-Llama-3.1-8B-Instruct", '{"city": "Oslo"}'),
        ("meta-llama-Llama-3.1-8B-Instruct", '{"name": "Ada"}'),
        ("mistralai-Ministral-3-14B-Reasoning-2512", ' ["Oslo"]'),
    ],
)
def test_an_answer_in_json_may_begin_as_a_call_does(name, answer):
    call, reply_format = as_written(name, [("get_time", {})])
    schema = {"type": ["object", "array"]}
    guide = Guide(reply_grammar(reply_format, schema, reply_format.tools.names, str, may_reason=True))
    assert (guide.accepts(answer), guide.accepts(call)) == (True, True)


@pytest.fixture
def engine_for(tmp_path):
    def engine(name):
        return llamakv.Engine(cached(FAMILIES[name].write(tmp_path / "agent.gguf"), {"n_ctx": 4096}), reasoning="on")

    return engine


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_under_auto_streams_as_it_is_written(engine_for, name):
    with engine_for(name) as engine:
        chunks = list(engine.create(messages=QUESTION, tools=TOOLS, temperature=0, stream=True))
    opening, *parts = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert (opening["function"]["name"], len(parts) > 1) == ("weather", True)
    assert json.loads("".join(part["function"]["arguments"] for part in parts)) == ARGUMENTS


def test_a_model_that_would_break_the_schema_is_stopped(engine_for):
    parameters = PARAMETERS | {"properties": {"city": {"enum": ["Rome"]}}}
    with engine_for("Qwen 2.5") as engine:
        tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
        result = engine.create(messages=QUESTION, tools=tools, temperature=0, parallel_tool_calls=False, max_tokens=80)
    jsonschema.validate(
        json.loads(result["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]), parameters
    )


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thinks])
@pytest.mark.parametrize("constraint", [{}, {"response_format": {"type": "json_object", "schema": {"const": 7}}}])
def test_reasoning_is_closed_at_its_budget(engine_for, name, constraint):
    with engine_for(name) as engine:
        body = {"messages": QUESTION, "temperature": 0, "max_tokens": 60} | constraint
        free = engine.create(**body)["choices"][0]["message"]["reasoning_content"]
        limited = engine.create(**body, reasoning_budget=0)
        short = engine.create(**body, reasoning_budget=1)["choices"][0]["message"]["reasoning_content"]
        ample = engine.create(**body, reasoning_budget=25)["choices"][0]["message"]["reasoning_content"]
    message = limited["choices"][0]["message"]
    assert free == ample == PLAN
    assert PLAN[-8:] not in message.get("reasoning_content", "")
    assert "thought enough" in short
    assert not constraint or message["content"] == "7"
