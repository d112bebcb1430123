"""An answer or a strict call that breaks its schema is an error, on every path."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import openai
import pytest
from click.testing import CliRunner

import llamakv
from llamakv.cli.main import main
from llamakv.output import validation
from llamakv.output.schemas import guide_for, property_types
from llamakv.output.validation import validator_for
from llamakv.protocols.bodies import parse_body
from tests import tiny
from tests.helpers.agents import FAMILIES, PARAMETERS, QUESTION
from tests.helpers.schemas import holding
from tests.helpers.serving import serving
from tests.helpers.support import cached

HI = [{"role": "user", "content": "Hi"}]
PIECES = [b'{"a":', b"[1,", b"1]}"]
ANSWER = b"".join(PIECES).decode()
LIST = holding({"type": "array", "items": {"type": "integer"}})
SET = holding({"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
NOT_UNIQUE = r"breaks `uniqueItems` at \$\.a: \[1, 1\] has non-unique"
# The agents of every family ask for two days. No grammar can follow `not`, so only the validation stops them.
LONG_FORECAST = PARAMETERS | {
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "not": {"const": 2}}}
}


def shape(schema, kind="json_schema"):
    return {"type": kind, "schema": schema}


def tool(parameters, name="weather", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def ask(create, **body):
    """Return the whole result, or all the chunks of a stream."""
    result = create(**{"temperature": 0, "max_tokens": 200} | body)
    return list(result) if body.get("stream") else result


@pytest.fixture(scope="module")
def repeater(tmp_path_factory):
    return tiny.write_scripted(tmp_path_factory.mktemp("repeater") / "repeater.gguf", PIECES)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword"),
    [
        ({"uniqueItems": True}, [1, 2], [1, 1], "uniqueItems"),
        ({"propertyNames": {"pattern": "^[a-z]+$"}}, {"ok": 1}, {"BAD": 1}, "pattern"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 12, "oneOf"),
        ({"multipleOf": 0.1}, 0.3, 0.35, "multipleOf"),
        ({"pattern": r"^\p{Lu}\u{e9}$"}, "Éé", "éé", "pattern"),
        ({"patternProperties": {r"^\p{Lu}": {"type": "null"}}}, {"É": None, "e": 1}, {"É": 1}, "type"),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False}, {"a": 1}, {"b": 1}, "additionalProperties"),
        ({"properties": {"a": {}}, "additionalProperties": {"const": 2}}, {"a": 1, "b": 2}, {"b": 1}, "const"),
        ({"format": "date"}, "2024-02-29", "2023-02-29", "format"),
        ({"format": "date-time"}, "2024-01-31T10:00:00Z", "2024-01-31 at ten", "format"),
        ({"format": "email"}, "a@example.com", "a.example.com", "format"),
        ({"format": "color", "type": "string"}, "anything", 1, "type"),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}, "dependencies"),
        ({"items": [{"type": "null"}]}, [None, 1], [1], "type"),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1, "minimum"),
        (holding({"type": "object", "required": True}), {"a": {}}, {}, "required"),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"$ref": "#"}, "multipleOf": 0.1},
            [[0.3]],
            [[0.35]],
            "multipleOf",
        ),
    ],
)
def test_the_whole_schema_counts(schema, valid, invalid, keyword):
    assert validator_for(schema).problem_with(valid) is None
    assert f"breaks `{keyword}`" in validator_for(schema).problem_with(invalid)


def test_a_schema_that_takes_for_ever_to_check_is_given_up(monkeypatch):
    monkeypatch.setattr(validation, "_MOST_SECONDS", 0.05)
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}
    for schema in ({"$ref": "#/$defs/d0", "$defs": doubling}, {"pattern": "^(a|a)+$"}, {"$ref": "#"}):
        assert "cannot be checked" in validator_for(schema).problem_with("a" * 60 + "!")


def test_a_remote_reference_is_never_fetched(repeater):
    requested = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Recorder) as server, closing(cached(repeater)) as llm:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        for schema in (holding({"$ref": address + "a"}), holding({"$ref": "a"}) | {"$id": address}):
            with pytest.raises(llamakv.LlamaKVError, match=r"`\$ref`"):
                ask(llm.create_chat_completion, messages=HI, response_format=shape(schema, "json_object"))
            (result,) = llamakv.batch(llm, [{"prompt": "Hi", "response_format": shape(schema)}])
            assert "`$ref`" in result["error"]["message"]
        server.shutdown()
    assert requested == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["chat", "completion", "own handler", "wrapped", "wrapped, stock grammar"])
def test_an_answer_that_breaks_its_schema_is_an_error_also_when_it_is_stored(repeater, decoded, path, stream):
    llama = {"chat_format": "chatml-function-calling"} if path == "own handler" else {}
    body = ({"prompt": "Hi"} if path == "completion" else {"messages": HI}) | {"stream": stream}
    kind = "json_object" if path.endswith("stock grammar") else "json_schema"
    with closing(cached(repeater, llama, results=True)) as llm, llamakv.Engine(llm) as engine:
        create = llm.create_chat_completion if path.startswith("wrapped") else engine.create
        with pytest.raises(llamakv.LlamaKVError, match=NOT_UNIQUE):
            ask(create, **body, response_format=shape(SET, kind))
        decoded.take()
        with pytest.raises(llamakv.LlamaKVError, match=NOT_UNIQUE):
            ask(create, **body, response_format=shape(SET, kind))
        assert "1]}" in json.dumps(ask(create, **body, response_format=shape(LIST, kind)))
        assert decoded.take() == 0


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_only_the_token_limit_excuses_unfinished_json(repeater, is_wrapped):
    with closing(cached(repeater)) as llm, llamakv.Engine(llm) as engine:
        create, body = llm.create_chat_completion if is_wrapped else engine.create, {"messages": HI}
        assert ask(create, **body, response_format=shape(SET), max_tokens=2)["choices"][0]["finish_reason"] == "length"
        with pytest.raises(llamakv.LlamaKVError, match=NOT_UNIQUE):
            ask(create, **body, response_format=shape(SET), max_tokens=len(PIECES))
        with pytest.raises(llamakv.LlamaKVError, match="cut off"):
            ask(create, **body, response_format={"type": "json_object"}, stop="]")


def test_a_failed_answer_leaves_its_prompt_cached(repeater):
    with closing(cached(repeater)) as llm, llamakv.Engine(llm) as engine:
        with pytest.raises(llamakv.LlamaKVError, match=NOT_UNIQUE):
            ask(engine.create, prompt="x" * 100, response_format=shape(SET))
        assert ask(engine.create, prompt="x" * 100)["usage"]["prompt_tokens_details"]["cached_tokens"] == 99


def test_in_a_job_only_that_row_fails(repeater, tmp_path):
    rows = [{"prompt": "Hi", "response_format": shape(schema), "temperature": 0} for schema in (LIST, SET, LIST)]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, rows)))
    result = CliRunner().invoke(main, ["batch", "-m", str(repeater), "-t", "1", "-i", str(source), "-o", str(target)])
    first, second, third = map(json.loads, target.read_text().splitlines())
    assert (first["answer"], second.get("answer"), third["answer"]) == (ANSWER, None, ANSWER)
    assert "`uniqueItems`" in second["error"]["message"]
    assert result.exit_code != 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_handler_of_the_users_own_is_held_to_the_schema(repeater, stream):
    def handler(stream, **arguments):
        choice = {"index": 0, "delta" if stream else "message": {"content": "Sure!"}, "finish_reason": None}
        return iter([{"choices": [choice]}]) if stream else {"choices": [choice]}

    with closing(cached(repeater, {"chat_handler": handler})) as llm, llamakv.Engine(llm) as engine:
        for create in (llm.create_chat_completion, engine.create):
            with pytest.raises(llamakv.LlamaKVError, match="not valid JSON: 'Sure!'"):
                ask(create, messages=HI, response_format={"type": "json_object"}, stream=stream)


def test_the_stock_grammar_lets_no_control_character_into_a_string(tmp_path):
    model = tiny.write_scripted(tmp_path / "model.gguf", [b'"one', b"\t", b'two"'])
    body = {"messages": HI, "response_format": shape({"type": "string"}, "json_object"), "logit_bias": {ord('"'): 1}}
    with closing(cached(model)) as llm:
        assert ask(llm.create_chat_completion, **body)["choices"][0]["message"]["content"].strip() == '"one"'


@pytest.mark.parametrize("name", ["Qwen 3", "Qwen 3.5", "Llama 3", "Gemma 4", "gpt-oss"])
def test_a_strict_call_is_checked_before_a_client_can_run_it(tmp_path, name):
    model = FAMILIES[name].write(tmp_path / "agent.gguf")
    with closing(cached(model, {"n_ctx": 4096})) as llm, llamakv.Engine(llm, reasoning="on") as engine:
        for fitting in (tool(PARAMETERS, strict=True), tool(LONG_FORECAST)):
            assert ask(engine.create, messages=QUESTION, tools=[fitting])["choices"][0]["finish_reason"] == "tool_calls"
        chunks = []
        stream = engine.create(messages=QUESTION, tools=[tool(LONG_FORECAST, strict=True)], temperature=0, stream=True)
        with pytest.raises(llamakv.LlamaKVError, match=r"call of the tool 'weather' breaks `not` at \$\.days"):
            chunks.extend(stream)
        calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
        assert not "".join(call["function"]["arguments"] for call in calls).endswith("}")


def test_strict_tools_allow_no_other_and_their_schemas_must_be_valid(tmp_path):
    model = FAMILIES["Qwen 2.5"].write(tmp_path / "agent.gguf")
    with closing(cached(model, {"n_ctx": 4096})) as llm, llamakv.Engine(llm) as engine:
        with pytest.raises(llamakv.LlamaKVError, match="called 'weather', which is not among"):
            ask(engine.create, messages=QUESTION, tools=[tool({}, "clock", strict=True)])
        with pytest.raises(llamakv.LlamaKVError, match="the tool 'weather': the JSON schema is invalid"):
            engine.create(messages=QUESTION, tools=[tool(holding({"type": "nope"}), strict=True)], stream=True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chosen_tool_is_checked_on_a_wrapped_llama(repeater, stream):
    with closing(cached(repeater)) as llm:
        body = {"messages": HI, "tool_choice": tool(None), "stream": stream}
        assert "1]}" in json.dumps(ask(llm.create_chat_completion, **body, tools=[tool(LIST)]))
        with pytest.raises(llamakv.LlamaKVError, match=NOT_UNIQUE):
            ask(llm.create_chat_completion, **body, tools=[tool(SET)])
        # The stock handler would call this a finished call.
        with pytest.raises(llamakv.LlamaKVError, match="cut off"):
            ask(llm.create_chat_completion, **body, tools=[tool(LIST)], max_tokens=2)


@pytest.fixture(scope="module")
def server(repeater, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    paths = [repeater, FAMILIES["Qwen 2.5"].write(folder / "agent.gguf")]
    listed = [{"model": str(path), "model_alias": path.stem, "n_ctx": 4096, "n_threads": 1} for path in paths]
    (folder / "config.json").write_text(json.dumps({"models": listed}))
    with serving(folder, "--config", folder / "config.json") as running:
        yield running
        running.stop()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("model", "keyword"), [("repeater", "uniqueItems"), ("agent", "`not`")])
def test_each_protocol_of_the_server_reports_the_cause(server, model, keyword, stream):
    function = {"name": "weather", "strict": True}
    if model == "repeater":
        chat = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SET}}}
        messages, responses = {"output_config": {"format": shape(SET)}}, {"text": {"format": shape(SET)}}
    else:
        chat = {"tools": [tool(LONG_FORECAST, strict=True)]}
        messages = {"tools": [function | {"input_schema": LONG_FORECAST}]}
        responses = {"tools": [function | {"type": "function", "parameters": LONG_FORECAST}]}

    def send(create, **body):
        result = create(model=model, stream=stream, extra_body={"temperature": 0}, **body)
        return list(result) if stream else result

    with pytest.raises(openai.APIError, match=keyword):
        send(server.client.chat.completions.create, messages=HI, **chat)
    with pytest.raises(anthropic.APIError, match=keyword):
        send(server.anthropic.messages.create, messages=HI, max_tokens=200, **messages)
    if stream:
        last = send(server.client.responses.create, input="Hi", **responses)[-1]
        assert (last.type, keyword in last.response.error.message) == ("response.failed", True)
    else:
        with pytest.raises(openai.BadRequestError, match=keyword):
            send(server.client.responses.create, input="Hi", **responses)


@pytest.mark.parametrize(
    ("name", "neutral", "demanding"),
    [
        ("format", "", SET),
        ("guided_whitespace_pattern", "", " "),
        ("bad_words", [], ["no"]),
        ("system", "", "Be brief."),
        ("images", [], ["aGk="]),
        ("add_generation_prompt", True, False),
        ("functions", [], [{"name": "clock"}]),
        ("dry_multiplier", 0, 0.8),
        ("top_n_sigma", -1, 1),
        ("num_beams", 1, 4),
        ("do_sample", True, False),
        ("options", {}, {"num_predict": 5}),
        ("samplers", "edkypmxt", "tkpm"),
        ("samplers", ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"], ["temperature"]),
        ("sampler_order", [6, 0, 1, 3, 4, 2, 5], [5, 6, 0, 1, 3, 4, 2]),
    ],
)
def test_a_field_that_would_change_the_answer_is_never_ignored(name, neutral, demanding):
    body = {"messages": HI, "tools": [tool(PARAMETERS)]}
    assert parse_body(body | {name: neutral}).messages == HI
    with pytest.raises(llamakv.LlamaKVError, match=f"`{name}`"):
        parse_body(body | {name: demanding})


def test_two_names_for_a_field_conflict_only_if_both_ask_for_something():
    fields = {"n_predict": -1, "max_tokens": 9, "seed": -1, "sampler_seed": 5, "stop": "a", "stopping_strings": ["b"]}
    body = parse_body({"messages": HI} | fields)
    assert (body.max_tokens, body.seed, body.stop) == (9, 5, ["a", "b"])


def test_other_servers_names_are_honoured_and_win_over_defaults(models, tmp_path):
    body = {"prompt": "abc" * 9, "temperature": 0, "ignore_eos": True}
    with closing(cached(models["dense"])) as llm:

        def text(**more):
            (result,) = llamakv.batch(llm, [body | more], max_tokens=40, repeat_penalty=1.0)
            return result["choices"][0]["text"] if "choices" in result else result["error"]["message"]

        assert text(n_predict=3) == text(max_new_tokens=3, max_tokens=3) == text(max_tokens=3) != text()
        assert (
            text(repetition_penalty=9) == text(repeat_penalty=9) == text(repeat_penalty=9, repeat_last_n=-1) != text()
        )
        assert text(repeat_penalty=9, repeat_last_n=0) == text()
        assert "`n_predict` means `max_tokens`" in text(n_predict=3, max_tokens=4)
    rows = [body | {"max_new_tokens": 2}, {"custom_id": "a", "body": body | {"n_predict": 2}}]
    stdin = "".join(json.dumps(row) + "\n" for row in rows)
    result = CliRunner().invoke(main, ["batch", "-m", str(models["dense"]), "-t", "1"], input=stdin)
    assert result.stdout.count('"completion_tokens": 2,') == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_chosen_tool_is_guided_on_a_wrapped_llama(models, stream):
    bounded = tool(holding({"type": "integer", "minimum": 1000, "maximum": 1000}))
    with closing(cached(models["dense"])) as llm:
        result = ask(llm.create_chat_completion, messages=HI, tools=[bounded], tool_choice=tool(None), stream=stream)
    messages = [chunk["choices"][0]["delta"] for chunk in result] if stream else [result["choices"][0]["message"]]
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    assert json.loads("".join(call["function"]["arguments"] for call in calls)) == {"a": 1000}


@pytest.mark.parametrize("lax", [holding({"type": "int"}), {"type": "dict", "properties": ["a"]}])
def test_on_a_wrapped_llama_only_a_strict_tool_needs_a_valid_schema(repeater, lax):
    body = {"messages": HI, "tool_choice": tool(None)}
    with closing(cached(repeater)) as llm:
        for tools in ([tool(lax)], [tool(LIST), tool(lax, "other")]):
            (choice,) = ask(llm.create_chat_completion, **body, tools=tools)["choices"]
            assert choice["message"]["tool_calls"][0]["function"]["arguments"] == ANSWER
        with pytest.raises(llamakv.LlamaKVError, match="the tool 'weather'"):
            ask(llm.create_chat_completion, **body, tools=[tool(lax, strict=True)])


def test_the_plain_type_of_each_property_follows_references_and_combinations():
    properties = {
        "optional": ({"anyOf": [{"$ref": "#/$defs/level"}, {"type": "null"}]}, "integer"),
        "bounded": ({"allOf": [{"type": "integer"}, {"minimum": 1}]}, "string"),  # As stored jobs have it.
        "unresolved": ({"anyOf": [{"$ref": "#/$defs/level/enum/0"}, {"type": "integer"}]}, "string"),
        "late": ({"anyOf": [*({"const": number} for number in range(70)), {"type": "string"}]}, "string"),
        "mixed": ({"enum": [1, 2.5]}, "number"),
        "flag": ({"type": ["boolean", "null"]}, "boolean"),
        "open": ({"anyOf": [{"type": "integer"}, True]}, "string"),
        "nested": ({"$ref": "#"}, "string"),
    }
    schema = {"properties": {name: own for name, (own, _) in properties.items()}, "$defs": {"level": {"enum": [1, 2]}}}
    assert list(property_types(schema).items()) == [(name, kind) for name, (_, kind) in properties.items()]


def test_properties_of_all_alternatives_keep_the_order_that_stored_jobs_have():
    options = [{"properties": {f"p{number}": {}}} for number in range(72)]
    assert list(property_types({"anyOf": options[:70], "oneOf": options[70:]})) == [f"p{each}" for each in range(72)]


@pytest.mark.parametrize("route", ["chat", "prompt"])
def test_an_answer_may_be_indented_but_cannot_run_on_in_white_space(tmp_path, route):
    pieces = [b"{", b'\n  "a": [', b"\n    1\n  ]", b"\n}"]
    body = {"messages": HI} if route == "chat" else {"prompt": "Hi"}
    with llamakv.Engine(cached(tiny.write_scripted(tmp_path / "indenting.gguf", pieces))) as engine:
        (choice,) = ask(engine.create, **body, response_format=shape(LIST))["choices"]
    assert choice.get("text", choice.get("message", {}).get("content")) == b"".join(pieces).decode()
    assert not guide_for({}).accepts("{" + " " * 30 + "}")
    assert not guide_for({}).accepts("{" + "\n" * 30 + "}")
