"""Reasoning, answers and calls as models really write them, well and badly."""

import json

import jsonschema
import pytest

import llamakv
from llamakv.output import parser as parser_module
from llamakv.output.parser import ReplyFormat, ReplyParser
from llamakv.output.reader import ChatReplyReader
from llamakv.output.reasoning_formats import ReasoningFormat
from llamakv.output.tools import Toolset
from tests import tiny
from tests.helpers.agents import ANSWER, FAMILIES, HERMES, PARAMETERS, PLAN, QUESTION, TOOLS
from tests.helpers.support import cached
from tests.helpers.templates import template_source
from tests.prompt.test_templates import TOOLS as EDIT_TOOLS
from tests.prompt.test_templates import capabilities_for, parsed
from tests.tiny.agent import write_agent

QWEN, CODER, LLAMA, OSS = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"
CALL = '<tool_call>\n{"name": "edit", "arguments": {"code": "a"}}\n</tool_call>'
EDIT = [("edit", {"code": "a"})]


def tags(key, value):
    return f"<tool_call>\n<function=edit>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


def read(name, text):
    capabilities = capabilities_for(name)
    reply_format = ReplyFormat(capabilities.reasoning_format, "", capabilities.call_formats, Toolset.of(EDIT_TOOLS))
    whole = parsed(reply_format, [text])
    assert parsed(reply_format, text) == whole
    return whole


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        (QWEN, f"Sure.\n{CALL}\nDone.", "Sure.\n\nDone.", EDIT),
        (QWEN, '<tool_call>{"arguments":{"code":"a"},"name":"edit"}</tool_call>', "", EDIT),
        (
            QWEN,
            '<tool_call>[{"name": "edit", "arguments": {"code": "a"}}, {"name": "get_time"}]</tool_call>',
            "",
            [*EDIT, ("get_time", {})],
        ),
        (QWEN, '<tool_call>{"name": "edit", "arguments": "{\\"code\\": \\"a\\"}"}</tool_call>', "", EDIT),
        (QWEN, CALL.removesuffix("\n</tool_call>"), "", EDIT),
        (QWEN, CALL.replace('"a"', '"</tool_call>"'), "", [("edit", {"code": "</tool_call>"})]),
        (QWEN, f"{CALL}\n<tool_call>oops", "<tool_call>oops", EDIT),
        (CODER, tags("code", "\n  x </parameter> y\n"), "", [("edit", {"code": "\n  x </parameter> y\n"})]),
        (CODER, tags("code", "a").removeprefix("<tool_call>"), "", EDIT),
        (CODER, tags("items", "[1 2]"), "", [("edit", {"items": "[1 2]"})]),
        (CODER, tags("code", ""), "", [("edit", {"code": ""})]),
        (CODER, tags("digits", "[1]"), "", [("edit", {"digits": "[1]"})]),
        (CODER, tags("flag", "True"), "", [("edit", {"flag": True})]),
        (CODER, tags("count", "3 or 4"), "", [("edit", {"count": "3 or 4"})]),
        (LLAMA, '{"type": "function", "name": "edit", "parameters": {"code": "a"}}', "", EDIT),
        (
            OSS,
            "<|channel|>commentary<|message|>Hm.<|end|><|start|>assistant"
            '<|channel|>analysis to=functions.edit code<|message|>{"code":"a"}',
            "Hm.",
            EDIT,
        ),
        (
            "LFM2-8B-A1B",
            "<|tool_call_start|>[edit(code='print(\\'a\\')\\n', items=[{'k': None}])]<|tool_call_end|>Checking.",
            "Checking.",
            [("edit", {"code": "print('a')\n", "items": [{"k": None}]})],
        ),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            '<|tool_call|>[{"arguments": {"code": "a"}, "name": "edit"}]',
            "",
            EDIT,
        ),
    ],
)
def test_calls_that_stray_from_the_template_are_read(name, text, content, calls):
    assert read(name, text) == ("", content, calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (QWEN, "Wrap calls in <tool_call> tags, and end thoughts with </think>."),
        (QWEN, '<tool_call>\n{"name": "edit", "arguments": {"code": }}\n</tool_call>'),
        (QWEN, '<tool_call>\n{"name": "edit", "arguments": {"code": "a'),
        (QWEN, '<tool_call>\n{"name": "edit", "arguments": {"count": NaN}}\n</tool_call>'),
        (QWEN, '<tool_call>{"name": "edit", "code": "a"}</tool_call>'),
        (QWEN, '<tool_call>{"name": "edit", "arguments": {"count": 1 2}}</tool_call>'),
        (QWEN, "<thin"),
        (CODER, "<tool_call>\n<function=edit>\n<parameter=code>\nnever closed"),
        (LLAMA, '{"name": "Ada", "parameters": {"age": 36}}'),
        (LLAMA, 'Send {"name": "edit", "parameters": {}} to it.'),
    ],
)
def test_what_does_not_parse_is_content(name, text):
    assert read(name, text) == ("", text, [])


def test_calls_within_reasoning_count_only_if_the_reply_ends_on_them():
    assert read(QWEN, f"<think>Like <tool_call> this.\n{CALL}") == ("Like <tool_call> this.", "", EDIT)
    assert read(QWEN, f"<think>Like {CALL}</think>No.") == (f"Like {CALL}", "No.", [])
    assert read(QWEN, f"<think>Like {CALL} or so") == (f"Like {CALL} or so", "", [])


def test_a_long_call_is_not_read_again_for_every_token(monkeypatch):
    reads, read_call = [], parser_module.read_call
    monkeypatch.setattr(parser_module, "read_call", lambda *given: (reads.append(len(given[3])), read_call(*given))[1])
    text = CALL.replace('"a"', json.dumps([{"k": "v"}] * 500))
    assert read(QWEN, text)[2] == [("edit", {"code": [{"k": "v"}] * 500})]
    assert sum(reads) < 50 * len(text)


def test_an_answer_keeps_its_indent_after_reasoning():
    parser = ReplyParser(ReplyFormat(capabilities_for(QWEN).reasoning_format))
    parser.feed("<think>\nHm.\n</think>\n\n    x = 1\n")
    parser.finish(is_cut_off=False)
    assert (parser.reasoning, parser.content) == ("Hm.", "    x = 1\n")


def test_stored_results_keep_their_key():
    reader = ChatReplyReader(ReplyFormat(ReasoningFormat("<a>", "</a>")), frozenset(), [])
    assert reader.key == [
        "ReplyFormat(layout=Layout(reasoning_start='<a>', reasoning_end='</a>', answer_starts=(), answer_end='', "
        "joiner=''), opening='', call_formats=(), tools=Toolset(functions={}), is_constrained=False, "
        "has_one_call=False, allowed=None)",
        [],
    ]


@pytest.fixture
def saying(tmp_path):
    def engine(template, text, **options):
        path = write_agent(tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf", template_source(template), text)
        return llamakv.Engine(cached(path, {"n_ctx": 4096}, results=options.pop("results", None)), **options)

    return engine


def ask(engine, **body):
    """The choice, which a stream must add up to."""
    body = {"messages": QUESTION, "temperature": 0} | body
    choice = engine.create(**body)["choices"][0]
    parts = [chunk["choices"][0] for chunk in engine.create(**body, stream=True)]
    for field in ("content", "reasoning_content"):
        assert "".join(part["delta"].get(field, "") for part in parts) == (choice["message"].get(field) or "")
    streamed = [call["function"]["arguments"] for part in parts for call in part["delta"].get("tool_calls", ())]
    assert "".join(streamed) == "".join(
        call["function"]["arguments"] for call in choice["message"].get("tool_calls", ())
    )
    assert parts[-1]["finish_reason"] == choice["finish_reason"]
    return choice


@pytest.mark.parametrize("name", ["Qwen 3", "Qwen 3.5", "Gemma 4", "gpt-oss"])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_reply_that_is_cut_off_anywhere_ends_with_length(saying, name, tool_choice):
    engine = saying(FAMILIES[name].template, FAMILIES[name].calling, reasoning="on")
    body = {"tools": TOOLS, "tool_choice": tool_choice}
    length = engine.create(messages=QUESTION, temperature=0, **body)["usage"]["completion_tokens"]
    choices = [ask(engine, **body, max_tokens=limit) for limit in range(1, length + 1)]
    assert {choice["finish_reason"] for choice in choices} == {"length"}
    assert any(choice["message"].get("tool_calls") for choice in choices[:-1])


def test_several_calls_and_the_ways_to_limit_them(saying):
    second = '\n<tool_call>\n{"name":"clock","arguments":{}}\n</tool_call><|im_end|>'
    engine = saying(QWEN, HERMES.removesuffix("<|im_end|>") + second)

    def names(**body):
        return [call["function"]["name"] for call in ask(engine, **body)["message"].get("tool_calls", ())]

    assert names(tools=TOOLS) == ["weather", "clock"]
    assert names(tools=TOOLS, parallel_tool_calls=False) == ["weather"]
    assert names(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "clock"}}) == ["clock"]
    assert names(tools=TOOLS, tool_choice="none", max_tokens=20) == names() == []
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert names(tools=TOOLS, tool_choice=only_clock) == ["clock"]
    old = ask(engine, functions=[tool["function"] for tool in TOOLS])["message"]
    assert old["function_call"]["name"] == "weather"


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.one_in(3)
def test_a_model_of_random_weights_makes_valid_required_calls(tmp_path, name):
    model = tiny.write_model(tmp_path / "model.gguf", chat_template=template_source(FAMILIES[name].template))
    city = {"city": {"type": "string", "maxLength": 6, "pattern": "^[A-Z]"}, "unit": {"$ref": "#/$defs/unit"}}
    parameters = {"properties": city | {"days": {"type": ["integer", "null"], "minimum": 1, "maximum": 9}}}
    parameters |= {"required": ["city", "unit"], "$defs": {"unit": {"enum": ["C", "F"]}}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    with llamakv.Engine(cached(model, {"n_ctx": 4096}), reasoning="off") as engine:
        body = {"tools": [tool], "tool_choice": tool, "temperature": 2, "seed": 1, "max_tokens": 600}
        for choice in engine.create(messages=QUESTION, n=4, **body)["choices"]:
            (call,) = choice["message"]["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"]), parameters)


@pytest.mark.parametrize("name", ["Qwen 3", "Qwen 3.5", "Gemma 4", "gpt-oss"])
def test_a_schema_constrains_the_answer_and_not_the_reasoning(saying, name):
    family = FAMILIES[name]
    engine = saying(family.template, family.answering.replace(ANSWER, '{"city":"Oslo"}'), reasoning="on")
    shape = {"type": "json_object", "schema": PARAMETERS}
    message = ask(engine, response_format=shape)["message"]
    assert (message["reasoning_content"], message["content"]) == ("That settles it.", '{"city":"Oslo"}')
    other = ask(engine, response_format={"type": "json_object", "schema": {"const": 7}})["message"]
    assert other["content"] == "7"


def test_a_model_with_channels_answers_when_it_may_not_call(saying):
    engine = saying(OSS, FAMILIES["gpt-oss"].calling)
    message = ask(engine, tools=TOOLS, tool_choice="none", max_tokens=60)["message"]
    assert (message["reasoning_content"], "<|channel|>" in message["content"]) == (PLAN, False)


def test_stop_strings_logprobs_and_a_grammar_concern_the_answer(saying):
    engine = saying("Qwen3.5-4B", f"{PLAN}\n</think>\n\n{ANSWER}<|im_end|>")
    choice = ask(engine, stop=["\n", " degrees"], logprobs=True)
    assert choice["message"] == {"role": "assistant", "content": "Mild: twenty-one", "reasoning_content": PLAN}
    assert "".join(each["token"] for each in choice["logprobs"]["content"]).strip().startswith("Mild")
    assert ask(engine, grammar='root ::= "yes"')["message"] == {"role": "assistant", "content": "yes"}


def test_a_replayed_result_keeps_its_reasoning_and_calls(saying, decoded):
    engine = saying(QWEN, FAMILIES["Qwen 3"].calling, results=True)
    first = ask(engine, tools=TOOLS)["message"]
    decoded.take()
    again = ask(engine, tools=TOOLS)["message"]
    assert (again["reasoning_content"], again["tool_calls"][0]["function"]) == (
        PLAN,
        first["tool_calls"][0]["function"],
    )
    assert decoded.take() == 0
    assert "tool_calls" not in ask(engine, tools=TOOLS, tool_choice="none", max_tokens=9)["message"]
