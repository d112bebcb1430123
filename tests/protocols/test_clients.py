"""Chat completions, Anthropic's Messages and OpenAI's Responses, through the official clients."""

import json
import random

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from click.testing import CliRunner
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from llamakv.cli.main import main
from tests import tiny
from tests.helpers.agents import ANSWER, ARGUMENTS, FAMILIES, HERMES, PARAMETERS, PLAN, RESULT, REVIEW, TOOLS
from tests.helpers.serving import serving
from tests.helpers.support import random_text
from tests.helpers.templates import template_source
from tests.tiny.agent import write_agent

RULES = random_text(0, 3000)
QUESTION = {"role": "user", "content": "How warm is Oslo?"}
ANTHROPIC_TOOLS = [{"name": "weather", "description": "A forecast", "input_schema": PARAMETERS}]
RESPONSE_TOOLS = [{"type": "function", "name": "weather", "parameters": PARAMETERS, "strict": False}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
BODIES = {
    "chat/completions": {"messages": [QUESTION], "tools": TOOLS, "stream_options": {"include_usage": True}},
    "messages": {"messages": [QUESTION], "tools": ANTHROPIC_TOOLS, "thinking": THINKING, "max_tokens": 99},
    "responses": {"input": [QUESTION], "tools": RESPONSE_TOOLS},
}
TYPES = {
    "chat/completions": (ChatCompletion, ChatCompletionChunk),
    "messages": (Message, RawMessageStreamEvent),
    "responses": (Response, ResponseStreamEvent),
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return FAMILIES["Qwen 3.5"].write(tmp_path_factory.mktemp("agent") / "agent.gguf")


@pytest.fixture(scope="module")
def server(agent, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (vision, projector), qwen = tiny.write_vision(folder), template_source("Qwen-Qwen2.5-7B-Instruct")
    calls = '<tool_call>\n{"name": "team__ask", "arguments": {}}\n</tool_call>\n<tool_call>{"name":"patch","arguments":'
    listed = {
        "agent": {"model": agent},
        "codex": {"model": write_agent(folder / "codex.gguf", qwen, f'Looking.\n{calls}{{"input":"+ a"}}}}<|im_end|>')},
        "steps": {"model": write_agent(folder / "steps.gguf", qwen, f"Step 1{HERMES[:-10]}2 files left<|im_end|>")},
        "vision": {"model": vision, "clip_model_path": projector},
        "handler": {"model": models["dense"], "chat_format": "chatml-function-calling"},
    }
    entries = [{"model_alias": name, "n_ctx": 8192, "n_threads": 1} | entry for name, entry in listed.items()]
    (folder / "config.json").write_text(json.dumps({"models": entries}, default=str))
    with serving(folder, "--config", folder / "config.json") as running:
        yield running
        running.stop()


def events_of(response):
    frames = [dict(line.split(": ", 1) for line in frame.splitlines()) for frame in response.text.split("\n\n")[:-1]]
    events = [json.loads(frame["data"]) for frame in frames if frame.get("data", "[DONE]") != "[DONE]"]
    assert [frame["event"] for frame in frames if "event" in frame] == [
        each["type"] for each in events if "type" in each
    ]
    return events


def chat_step(server, history):
    state, messages = ChatCompletionStreamState(), [{"role": "system", "content": RULES}, *history]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in server.client.chat.completions.create(model="m", messages=messages, tools=TOOLS, **options):
        state.handle_chunk(chunk)
    completion = state.get_final_completion()
    message, usage = completion.choices[0].message, completion.usage
    calls = message.tool_calls or []
    history += [message, *({"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls)]
    said = [message.reasoning_content, *(json.loads(call.function.arguments) for call in calls), message.content]
    return list(filter(None, said)), usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def message_step(server, history):
    body = {"system": RULES, "messages": history, "tools": ANTHROPIC_TOOLS, "thinking": THINKING}
    with server.anthropic.messages.stream(model="m", max_tokens=2000, **body) as stream:
        message = stream.get_final_message()
    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": RESULT} for b in message.content if b.type == "tool_use"
    ]
    assert message.stop_reason == ("tool_use" if results else "end_turn")
    history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    said = [getattr(block, {"tool_use": "input"}.get(block.type, block.type)) for block in message.content]
    cached = message.usage.cache_read_input_tokens
    return said, message.usage.input_tokens + cached, cached


def response_step(server, history):
    with server.client.responses.stream(model="m", instructions=RULES, input=history, tools=RESPONSE_TOOLS) as stream:
        response = stream.get_final_response()
    calls = [item for item in response.output if item.type == "function_call"]
    history += response.output + [
        {"type": "function_call_output", "call_id": c.call_id, "output": RESULT} for c in calls
    ]
    said = [json.loads(item.arguments) if item in calls else item.content[0].text for item in response.output]
    assert response.usage.output_tokens_details.reasoning_tokens > 0
    return said, response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens


@pytest.mark.parametrize("step", [chat_step, message_step, response_step])
def test_a_streamed_tool_loop_goes_on_after_a_restart(agent, tmp_path, step):
    history = [QUESTION]
    with serving(tmp_path, "-m", agent, "-t", 1) as server:
        said, sent, cached = step(server, history)
        assert (said, cached) == ([PLAN, ARGUMENTS], 0)
        server.stop()
    with serving(tmp_path, "-m", agent, "-t", 1) as server:
        said, total, cached = step(server, history)
        assert said == [REVIEW, ANSWER]
        print(f"{step.__name__}: {sent} sent before, {cached} of {total} reused")
        assert cached >= sent
        assert f"({cached:,} from disk)" in server.line_for("POST")


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("model", ["agent", "codex", "handler"])
@pytest.mark.parametrize("limit", [3, 12, 40])
@pytest.mark.one_in(2)
def test_every_response_and_event_has_the_clients_own_type(server, route, model, limit):
    body = BODIES[route] | {"model": model, "max_output_tokens" if route == "responses" else "max_tokens": limit}
    body |= {"tools": None} if model == "handler" else {}
    whole, event = map(pydantic.TypeAdapter, TYPES[route])
    whole.validate_json(server.http.post(f"{server.url}/{route}", json=body).raise_for_status().text, strict=True)
    events = events_of(server.http.post(f"{server.url}/{route}", json=body | {"stream": True}))
    assert len(events) > 2
    for each in events:
        event.validate_json(json.dumps(each), strict=True)
    if route == "responses":
        assert [each["sequence_number"] for each in events] == list(range(len(events)))
        assert events[-1]["response"]["output"] == [
            each["item"] for each in events if each["type"].endswith("item.done")
        ]


def test_a_request_shaped_as_claude_codes_reuses_its_prefix(server):
    def body(number, question):
        system = [f"x-anthropic-billing-header: cc_version=2.{number}; cch={number};", "You are an agent.", RULES]
        return {
            "model": "agent",
            "max_tokens": 32000,
            "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": text} for text in ("<note>Hi</note>", question)]},
                {"role": "system", "content": [{"type": "text", "text": "The folder is /project."}]},
            ],
            "tools": [
                *ANTHROPIC_TOOLS,
                {"name": "later", "input_schema": {}, "defer_loading": True},
                {"type": "web_search_1", "name": "w"},
            ],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_1", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": f"session {number}"},
        }

    def post(route, body):
        return server.http.post(f"{server.url}/{route}?beta=true", json=body).raise_for_status().json()

    first, second = post("messages", body(1, "One?")), post("messages", body(2, "Two?"))
    assert [block["type"] for block in second["content"]] == ["thinking", "tool_use"]
    assert second["usage"]["input_tokens"] < 80 < len(RULES) < second["usage"]["cache_read_input_tokens"]
    total = first["usage"]["input_tokens"] + first["usage"]["cache_read_input_tokens"]
    assert post("messages/count_tokens", body(3, "One?")) == {"input_tokens": total}
    assert "unknown" not in server.log.read_text()


def test_a_request_shaped_as_codexs_gets_namespaced_and_custom_calls(server):
    tools = [
        *RESPONSE_TOOLS,
        {"type": "namespace", "name": "team", "description": "", "tools": [{"type": "function", "name": "ask"}]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search", "external_web_access": False},
    ]
    turns = [("developer", "Rules."), ("developer", "Skills."), ("user", "<environment/>"), ("user", "Go.")]
    items = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]} for role, text in turns
    ]
    body = {"model": "codex", "tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}
    body |= {
        "reasoning": {"summary": "auto"},
        "prompt_cache_key": "k",
        "extra_body": {"client_metadata": {"turn": "1"}},
    }
    first = server.client.responses.create(input=items, **body)
    text, ask, patch = first.output
    assert (first.output_text, ask.namespace, ask.name, patch.type, patch.input) == (
        "Looking.",
        "team",
        "ask",
        "custom_tool_call",
        "+ a",
    )
    items += [text, ask, patch, {"type": "function_call_output", "call_id": ask.call_id, "output": "Yes"}]
    items += [
        {
            "type": "custom_tool_call_output",
            "call_id": patch.call_id,
            "output": [{"type": "input_text", "text": "Done"}],
        }
    ]
    usage = server.client.responses.create(input=items, **body).usage
    assert usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def prompt_tokens_of(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_function_of_a_namespace_can_be_chosen(server):
    def called(choice, *namespaces):
        tools = [{"type": "namespace", "name": name, "tools": RESPONSE_TOOLS} for name in namespaces]
        body = {"model": "codex", "input": "Go.", "max_output_tokens": 90, "tools": tools, "tool_choice": choice}
        call = next(item for item in server.client.responses.create(**body).output if item.type == "function_call")
        return call.namespace, call.name

    named = {"type": "function", "name": "weather"}
    assert called(named, "sky") == ("sky", "weather")
    assert called({"type": "allowed_tools", "mode": "required", "tools": [named]}, "sky") == ("sky", "weather")
    assert called(named | {"namespace": "sea"}, "sky", "sea") == ("sea", "weather")
    with pytest.raises(openai.BadRequestError, match="add its `namespace`"):
        called(named, "sky", "sea")


@pytest.mark.parametrize("tidied", [str, str.strip])
def test_text_on_both_sides_of_a_call_stays_apart(server, tidied):
    body = {"model": "steps", "max_tokens": 99, "tools": ANTHROPIC_TOOLS}
    first = server.anthropic.messages.create(messages=[QUESTION], **body)
    before, call, after = first.content
    assert (before.text, after.text.strip()) == ("Step 1", "2 files left")
    reply = {"role": "assistant", "content": [before, call, {"type": "text", "text": tidied(after.text)}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Dry"}]}
    usage = server.anthropic.messages.create(messages=[QUESTION, reply, result], **body).usage
    assert usage.cache_read_input_tokens >= prompt_tokens_of(first)

    body = {"model": "steps", "tools": RESPONSE_TOOLS}
    first = server.client.responses.create(input=[QUESTION], **body)
    before, call, after = first.output
    items = [QUESTION, before, call, {"role": "assistant", "content": tidied(after.content[0].text)}]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": "Wet"})
    usage = server.client.responses.create(input=items, **body).usage
    assert usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_conversation_that_ends_with_a_reply_is_counted(server):
    def count(*texts):
        reply = [{"role": "assistant", "content": [{"type": "text", "text": text} for text in texts]}] * bool(texts)
        return server.anthropic.messages.count_tokens(model="steps", messages=[QUESTION, *reply]).input_tokens

    assert count() < count("One", "Two") == count("One\n\nTwo") == count("OneTwo") + 2


def test_a_chat_handler_gets_the_same_prompt_in_each_protocol(server):
    turns = [QUESTION, {"role": "assistant", "content": "Where?"}, {"role": "user", "content": "In\nNorway."}]
    function = {"name": "weather", "arguments": json.dumps({"city": "Oslo", "days": None})}
    messages = [{"role": "system", "content": "Be brief."}, *turns]
    messages += [{"role": "assistant", "content": "", "tool_calls": [{"id": "a", "function": function}]}]
    messages += [{"role": "tool", "tool_call_id": "a", "content": "Dry"}]
    chat = server.client.chat.completions.create(model="handler", messages=messages, max_tokens=1)

    use = {"type": "tool_use", "id": "a", "name": "weather", "input": json.loads(function["arguments"])}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Dry"}
    blocks = [*turns, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    message = server.anthropic.messages.create(model="handler", system="Be brief.", messages=blocks, max_tokens=1)
    items = [
        {"role": "developer", "content": "Be brief."},
        *turns,
        {"type": "function_call", "call_id": "a"} | function,
    ]
    items.append({"type": "function_call_output", "call_id": "a", "output": "Dry"})
    usage = server.client.responses.create(model="handler", input=items, max_output_tokens=1).usage
    assert chat.usage.prompt_tokens == prompt_tokens_of(message) == usage.input_tokens
    assert message.usage.input_tokens == usage.input_tokens - usage.input_tokens_details.cached_tokens <= 1


@pytest.mark.parametrize("route", BODIES)
def test_a_chat_handler_calls_the_one_required_tool_and_refuses_several(server, route):
    def post(tools, limit=40):
        choice = {"type": "any"} if route == "messages" else "required"
        body = BODIES[route] | {"model": "handler", "tools": tools, "tool_choice": choice, "max_tokens": limit}
        return server.http.post(f"{server.url}/{route}", json=body)

    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    function = {"name": "weather", "parameters": schema}
    tool = {
        "chat/completions": {"type": "function", "function": function},
        "messages": {"name": "weather", "input_schema": schema},
        "responses": {"type": "function"} | function,
    }[route]
    # This handler does not say that the limit cut a call off, so the call fails its validation.
    assert post([tool], limit=4).status_code == 400
    answer = post([tool]).raise_for_status().json()
    assert "weather" in str(answer.get("choices") or answer.get("content") or answer["output"])
    refusal = post([tool, json.loads(json.dumps(tool).replace("weather", "other"))])
    assert (refusal.status_code, "`tool_choice`" in refusal.json()["error"]["message"]) == (400, True)


def test_messages_without_thinking_with_a_stop_sequence_and_with_a_schema(server):
    def ask(**body):
        return server.anthropic.messages.create(
            model="agent", max_tokens=99, messages=[{"role": "user", "content": RESULT}], **body
        )

    assert [block.type for block in ask().content] == ["text"]
    stopped = ask(stop_sequences=["never", "twenty"], thinking=THINKING)
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Mild: ",
        "stop_sequence",
        "twenty",
    )
    shape = {"type": "json_schema", "schema": {"const": 7}}
    assert json.loads(ask(output_config={"format": shape}).content[0].text) == 7
    response = server.client.responses.create(model="agent", input=RESULT, text={"format": shape | {"name": "n"}})
    assert json.loads(response.output_text) == 7
    assert ask(tools=ANTHROPIC_TOOLS[:1], tool_choice={"type": "none"}).stop_reason == "end_turn"


def test_an_image_gives_the_same_prompt_in_each_protocol(server):
    url = tiny.image_uri((255, 0, 0))
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    first = server.anthropic.messages.create(
        model="vision", max_tokens=1, messages=[{"role": "user", "content": [picture]}]
    )
    given = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    usage = server.client.responses.create(model="vision", max_output_tokens=1, input=given).usage
    assert usage.input_tokens_details.cached_tokens == first.usage.input_tokens - 1 > 50
    linked = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "picture.png"}}]}]
    with pytest.raises(anthropic.BadRequestError, match="--fetch-images"):
        server.anthropic.messages.create(model="vision", max_tokens=1, messages=linked)


@pytest.mark.parametrize(
    ("route", "change", "reason"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ("responses", {"input": None}, "`input` is missing"),
        ("responses", {"input": "x" * 9000}, "maximum context length"),
        ("messages", {"messages": [{"role": "assistant", "content": "{"}]}, "put a question before it"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "document", "source": {}}]}]}, "document"),
        ("messages", {"messages": [{"role": "user", "content": "x" * 9000}]}, "prompt is too long: "),
        ("messages", {"tool_choice": {"type": "tool", "name": "other"}}, "not among"),
        ("messages", {"thinking": "yes"}, "`thinking`"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_has_its_protocols_shape(server, route, change, reason, stream):
    response = server.http.post(f"{server.url}/{route}", json=BODIES[route] | change | {"stream": stream})
    assert (response.status_code, reason in response.json()["error"]["message"]) == (400, True)
    if route == "messages":
        ErrorResponse.model_validate_json(response.text, strict=True)


@pytest.mark.parametrize("route", BODIES)
def test_no_value_in_any_place_gives_a_500(server, route, long_mode):
    call = {"name": "weather", "id": "a", "call_id": "a", "input": {}, "arguments": "{}"}
    body = (
        BODIES[route]
        | {"max_tokens": 1, "tool_choice": "auto"}
        | {
            "chat/completions": {
                "messages": [
                    QUESTION,
                    {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
                    {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "b"}]},
                ],
                "tools": TOOLS[:1],
            },
            "messages": {
                "system": [{"type": "text", "text": "s"}],
                "tool_choice": {"type": "any"},
                "output_config": {"effort": "low"},
                "messages": [
                    {"role": "assistant", "content": [{"type": "tool_use", **call}]},
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]},
                ],
            },
            "responses": {
                "tool_choice": {"type": "function", "name": "weather"},
                "reasoning": {"effort": "low"},
                "input": [
                    QUESTION,
                    {"type": "reasoning", "summary": [{"text": "t"}]},
                    {"type": "function_call", **call},
                    {"type": "function_call_output", "call_id": "a", "output": "b"},
                ],
            },
        }[route]
    )

    odd_values, rng = (None, True, 1.5, "\ud800", [[]], {"type": {}}), random.Random(0)

    def altered(node):
        yield from odd_values if long_mode else rng.sample(odd_values, 2)
        for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            for value in altered(node[key]):
                yield node | {key: value} if isinstance(node, dict) else [*node[:key], value, *node[key + 1 :]]

    for each in [body, *altered(body)]:
        each = each | {"max_completion_tokens": 1} if isinstance(each, dict) and each is not body else each
        response = server.http.post(f"{server.url}/{route}", content=json.dumps(each))
        assert response.status_code in ((200,) if each is body else (200, 400)), (each, response.text)


def test_the_models_are_listed_for_both_clients(server):
    listed = server.http.get(f"{server.url}/models").json()["data"]
    for each in listed:
        Model.model_validate(each), ModelInfo.model_validate(each)
    assert [model.id for model in server.anthropic.models.list()] == ["agent", "codex", "steps", "vision", "handler"]
    assert server.client.models.retrieve("codex").created == listed[1]["created"] > 0
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.models.retrieve("other")


def test_a_long_prefill_is_kept_alive_and_a_stop_is_an_error_event(models, tmp_path):
    setup = "from llamakv.server import streaming; streaming._PING_SECONDS = 0.01"
    messages = [{"role": "user", "content": random_text(1, 6000)}]
    with serving(tmp_path, "-m", models["dense"], "-t", 1, setup=setup) as server:
        body = {"stream": True, "max_tokens": 2}
        kinds = [
            e["type"] for e in events_of(server.http.post(f"{server.url}/messages", json=body | {"messages": messages}))
        ]
        assert "ping" in kinds[kinds.index("message_start") : kinds.index("content_block_start")]
        answered = server.http.post(f"{server.url}/responses", json=body | {"input": random_text(2, 6000)})
        assert [each["type"] for each in events_of(answered)].count("response.in_progress") > 1
        short = [{"role": "user", "content": "Hi"}]
        message = server.anthropic.messages.create(model="m", max_tokens=4000, messages=short, stream=True)
        response = server.client.responses.create(model="m", input="Hi", stream=True)
        next(message), next(response)
        server.stop()
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(message)
        assert list(response)[-1].response.status == "failed"


def test_a_batch_takes_rows_for_responses(agent):
    bodies = [BODIES["responses"], {"input": RESULT}, {"input": "Hi", "previous_response_id": "a"}]
    rows = [
        {"custom_id": str(n), "method": "POST", "url": "/v1/responses", "body": body} for n, body in enumerate(bodies)
    ]
    result = CliRunner().invoke(main, ["batch", "-m", str(agent), "-t", "1"], input="\n".join(map(json.dumps, rows)))
    calling, answering, refused = map(json.loads, result.stdout.splitlines())
    calling, answering = (Response.model_validate(row["response"]["body"], strict=True) for row in (calling, answering))
    assert (json.loads(calling.output[1].arguments), answering.output_text) == (ARGUMENTS, ANSWER)
    assert "`previous_response_id`" in refused["error"]["message"]
