"""Every chat template in llama.cpp's source: conversations render whole, and replies parse back."""

import datetime
import functools
import json
import random
import re
from itertools import product

import jsonschema
import llguidance
import pytest

from llamakv.output.grammar import reply_grammar
from llamakv.output.parser import ReplyFormat, ReplyParser
from llamakv.output.tools import Toolset
from llamakv.prompt.capabilities import capabilities_of
from llamakv.prompt.messages import MessageReader
from llamakv.prompt.normalize import render_messages
from llamakv.prompt.template import ChatTemplate, TemplateError
from llamakv.request import Reasoning, Text, ToolCall
from tests.helpers.schemas import holding
from tests.helpers.templates import template_names, template_source

# They take a text to speak or to translate, and no conversation.
NOT_FOR_CHAT = {name for name in template_names() if name.endswith("-tts")} | {"google-translategemma-4b-it"}
CHAT_TEMPLATES = [name for name in template_names() if name not in NOT_FOR_CHAT]
UNREADABLE_CALLS = {"MiniMax-M3"}
ROLES = ("system", "user", "assistant")
THINKING = {"enable_thinking": True, "thinking": True}
ENDING = re.compile(
    r"<\|(im_end|eot_id|eom_id|call|calls|return|end_of_text|eot|end_of_msg|role_end|(END|START)_OF_TURN_TOKEN|ifm\|im_end"
    r"|content_model_end_sampling)\|>|<\|tool_response>|<turn\|>|</s>|<\uff5c(end\u2581of\u2581sentence|hy_eos:\w+)\uff5c>"
    r"|<seed:eos>|\[e~\[|<SPECIAL_12>|</assistant>|<end_of_sentence>|\n\n<sep>|<\|message_sep\|>\s*$|\n<\|end\|>"
)

PROPERTIES = {
    "code": {"type": "string", "description": "Text"},
    "count": {"type": "integer"},
    "digits": {"type": "string"},
    "flag": {"type": "boolean"},
    "items": {"type": "array", "items": {"type": "object", "properties": {"k": {"type": "string"}}}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "edit",
            "description": "Edits",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["code"]},
        },
    },
    {"type": "function", "function": {"name": "get_time"}},
]
ARGUMENTS = {
    "code": '    if a < b:\n\t\tprint("é, 猫")  \n',
    "count": -3,
    "digits": "007",
    "flag": False,
    "items": [{"k": "v w"}],
}
CALLS = [("edit", ARGUMENTS), ("get_time", {})]
THOUGHT = "First this.\n\nThen that."


def user(text):
    return {"role": "user", "content": text}


def calling(calls=CALLS, content=None, **fields):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    listed = [{"id": f"call_{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": listed, **fields}


def result(number):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": f"Result{number}"}


@functools.cache
def capabilities_for(name):
    return capabilities_of(ChatTemplate(template_source(name), "<s>", "</s>"), THINKING)


def read(messages):
    reader = MessageReader(lambda value: value, lambda text: (None, text))
    return [reader.read(message) for message in messages]


def render(name, messages, tools=None):
    return render_messages(
        capabilities_for(name), read(messages), Toolset.of(tools), THINKING, datetime.date(2030, 1, 2)
    ).text


def outcome(name, messages):
    try:
        return render(name, messages)
    except TemplateError as error:
        return str(error)


def in_order(text, *words):
    return re.search(".*".join(words), text, re.DOTALL) is not None


def test_the_source_has_the_templates():
    assert (len(template_names()), len(CHAT_TEMPLATES)) == (82, 77)


@pytest.mark.parametrize("name", template_names())
def test_developer_equals_system_and_parts_equal_a_string(name):
    texts = [("system", "Be brief."), ("user", "Hi there."), ("assistant", "Hello you."), ("user", "And now?")]
    plain = [{"role": role, "content": text} for role, text in texts]
    parts = [{"role": r, "content": [{"type": "text", "text": part} for part in (t[:4], t[4:])]} for r, t in texts]
    expected = outcome(name, plain)
    assert outcome(name, [plain[0] | {"role": "developer"}, *plain[1:]]) == expected == outcome(name, parts)
    assert name in NOT_FOR_CHAT or all(text in expected for _, text in texts)


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_no_message_is_dropped_in_any_order_of_roles(name, long_mode):
    short = [roles for count in (1, 2, 3) for roles in product(ROLES, repeat=count)]
    longest = list(product(ROLES, repeat=4))
    for roles in short + (longest if long_mode else random.Random(name).sample(longest, 10)):
        words = [f"Word{index}" for index in range(len(roles))]
        text = render(name, [{"role": role, "content": word} for role, word in zip(roles, words, strict=True)])
        assert all(word in text for word in words), roles
        # Some templates put the first system message into the last turn.
        assert in_order(text, *words[roles[0] == "system" :]) or roles[:2] == ("system", "system"), roles


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_an_agents_history_is_shown_whole(name):
    history = [
        {"role": "developer", "content": "Rules"},
        user("Question"),
        calling(content="Aside", reasoning_content="Thought"),
        result(0),
        result(1),
        {"role": "system", "content": "Reminder"},
        {"role": "assistant", "content": "Answer"},
        user("Another"),
        {"role": "assistant", "content": "Plan"},
        calling([("edit", {"code": "Again"})]),
        result(0) | {"content": [{"type": "text", "text": "Last"}]},
    ]
    text = render(name, history, TOOLS)
    assert in_order(
        text,
        "Question",
        "Aside",
        "print",
        "Result0",
        "Result1",
        "Reminder",
        "Answer",
        "Another",
        "Plan",
        "Again",
        "Last",
    )
    assert all(word in text for word in ("Rules", "Edits", "get_time"))
    assert not re.search(r"""\\"code\\"|'type': 'text'|None\b(?<!-> None)|9182736""", text.partition("Question")[2])


def as_generated(name, message):
    """What the model would have written for the template to render this, and the format to read it by."""
    capabilities, tools = capabilities_for(name), Toolset.of(TOOLS)
    spelled = [capabilities.full_spelling.spell(each) for each in read([user("Question"), message])]
    prompt, whole = (
        capabilities.template.render(
            spelled[:count], tools.as_list(), THINKING, awaits_reply=count == 1
        ).text.partition("Question")[2]
        for count in (1, 2)
    )
    opening = capabilities.reasoning_format.opening_in(prompt)
    if not whole.startswith(prompt):
        prompt = prompt.removesuffix(opening)
        opening *= whole.startswith(prompt + THOUGHT)
    start = len(prompt) if whole.startswith(prompt) else whole.index(prompt[-15:]) + 15
    return ENDING.split(whole[start:])[0], ReplyFormat(
        capabilities.reasoning_format, opening, capabilities.call_formats, tools
    )


def parsed(reply_format, chunks):
    parser, texts, calls = ReplyParser(reply_format), {Reasoning: "", Text: ""}, []
    for part in [*(part for chunk in chunks for part in parser.feed(chunk)), *parser.finish(is_cut_off=False)]:
        event = part.event
        if not isinstance(event, ToolCall):
            texts[type(event)] += event.text
        elif event.name:
            calls.append([event.name, event.arguments])
        else:
            calls[event.number][1] += event.arguments
    return texts[Reasoning], texts[Text].strip(), [(name, json.loads(arguments)) for name, arguments in calls]


RENDER_CALLS = [name for name in CHAT_TEMPLATES if capabilities_for(name).shows_calls]


def test_nearly_all_that_render_calls_can_be_read():
    assert (len(RENDER_CALLS), {name for name in RENDER_CALLS if not capabilities_for(name).own_call_format}) == (
        69,
        UNREADABLE_CALLS,
    )


@pytest.mark.parametrize("name", sorted(set(RENDER_CALLS) - UNREADABLE_CALLS))
@pytest.mark.one_in(3)
def test_a_reply_with_reasoning_and_calls_parses_back_wherever_it_is_cut(name, long_mode):
    for calls in [CALLS, CALLS[::-1]] if capabilities_for(name).shows_several_calls else [CALLS[:1], CALLS[1:]]:
        text, reply_format = as_generated(name, calling(calls, reasoning_content=THOUGHT))
        expected = (THOUGHT * (THOUGHT in text), "", calls)
        for each in (reply_format, ReplyFormat(**vars(reply_format) | {"is_constrained": True})):
            assert parsed(each, text) == expected
        positions = range(len(text) + 1)
        for position in positions if long_mode else random.Random(name).sample(positions, 15):
            assert parsed(reply_format, [text[:position], text[position:]]) == expected, position


@pytest.mark.parametrize("name", RENDER_CALLS)
def test_an_answer_with_reasoning_parses_back(name):
    answer = 'Use {"name": "x"} or <b>[1]</b>.\n\n    Indented.'
    text, reply_format = as_generated(name, {"role": "assistant", "content": answer, "reasoning_content": THOUGHT})
    if THOUGHT not in text:
        reply_format = ReplyFormat(**vars(reply_format) | {"opening": ""})
    assert parsed(reply_format, text) == parsed(reply_format, [text]) == (THOUGHT * (THOUGHT in text), answer, [])


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
@pytest.mark.one_in(3)
def test_whatever_the_grammar_of_a_required_call_allows_parses(name, long_mode):
    check_required_calls(name, TOOLS, long_mode)


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM-4.6", "google-gemma-4-31B-it", "LFM2.5-8B-A1B", "Kimi-K3"])
@pytest.mark.parametrize(
    "parameters",
    [
        holding({"type": ["string", "null"], "enum": ["C", "F"]}),
        holding({"allOf": [{"type": "string"}, {"enum": ["x"]}]}),
        holding({"type": "string", "pattern": "^/"}),
        *(holding({"type": "string", "format": name}) for name in ("date", "email", "ipv4", "ipv6", "uuid")),
        {"properties": {"a": {"enum": [1, 2]}, "b": {"type": "array", "items": {"$ref": "#/properties/a"}}}},
        {"allOf": [holding({"type": "boolean"}), {"properties": {"b": {"const": "x"}}, "required": ["b"]}]},
        {"properties": {key: {"type": "boolean"} for key in "ab"}, "required": ["a"], "anyOf": [{"required": ["b"]}]},
        {"additionalProperties": {"type": "boolean"}},
    ],
)
@pytest.mark.one_in(3)
def test_required_calls_fit_harder_schemas_in_formats_without_json(name, parameters, long_mode):
    assert any(check_required_calls(name, [{"name": "f", "parameters": parameters}], long_mode))


def check_required_calls(name, tools, long_mode):
    """Walk through the grammar at random, a byte at a time, and return the arguments of the calls that result."""
    capabilities, rng, tokenizer = capabilities_for(name), random.Random(0), llguidance.LLTokenizer("byte")
    opening = capabilities.reasoning_format.opening_in(render(name, [user("Hi")], tools))
    reply_format = ReplyFormat(
        capabilities.reasoning_format, opening, capabilities.call_formats, Toolset.of(tools), is_constrained=True
    )
    lark = reply_grammar(
        reply_format,
        answer=None,
        callable_tools=reply_format.tools.names,
        may_reason=True,
        before_ending=lambda text: ENDING.split(text)[0],
    )
    closers = [
        gap.encode()
        for gap in (
            capabilities.reasoning_format.reasoning_end,
            *(style.end for style in capabilities.call_formats[0].values),
        )
        if gap
    ]
    seen = []
    for _ in range(8 if long_mode else 3):
        matcher, text = llguidance.LLMatcher(tokenizer, '%llguidance {"no_forcing": true}\n' + lark), b""
        while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.6)):
            assert not matcher.is_error(), matcher.get_error()
            allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
            choices = [bytes([byte]) for byte in allowed if len(allowed) < 80 or byte in b'ab "\n@.']
            choices += [
                each for each in closers if len(allowed) >= 80 and matcher.validate_tokens(list(each)) == len(each)
            ]
            text += (chosen := rng.choice(choices))
            matcher.consume_tokens(list(chosen))
        _, content, calls = parsed(reply_format, text.decode())
        assert (content, bool(calls)) == ("", True), text
        for tool, arguments in calls:
            jsonschema.validate(
                arguments, reply_format.tools.parameters_of(tool), format_checker=jsonschema.FormatChecker()
            )
            seen.append(arguments)
    return seen
