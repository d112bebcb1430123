"""Ollama's protocol, through the real `ollama` client."""

import base64
import json

import numpy as np
import ollama
import pytest

from llamakv.cache.prefix.stats import CallStats
from llamakv.protocols.ollama import FOREVER_SECONDS, keep_alive_of, translate_chat
from llamakv.protocols.ollama_responses import OllamaChatResponse
from llamakv.protocols.translation import Translation
from llamakv.request import Done, Text, ToolCall
from tests import tiny
from tests.helpers.agents import ANSWER, ARGUMENTS, FAMILIES, PLAN, RESULT, REVIEW, TOOLS
from tests.helpers.serving import KEY, serving, write_config
from tests.helpers.support import chat_messages, random_text

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "num_predict": 12}
INFILL = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
AUTHORIZED = {"authorization": f"Bearer {KEY}"}
# Runs in the server, and adds a byte to a file for each token that llama.cpp decodes.
COUNTING = """
import os, llama_cpp
decode, counted = llama_cpp.llama_cpp.llama_decode, open(os.environ["DECODED"], "ab", buffering=0)
def counting(context, batch):
    counted.write(b"." * batch.n_tokens)
    return decode(context, batch)
llama_cpp.llama_cpp.llama_decode = counting
"""


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    vision, projector = tiny.write_vision(folder)
    listed = [
        {"model": models["dense"], "n_ctx": 1024, "embedding": True, "pooling": "mean"},
        {"model": FAMILIES["Qwen 3.5"].write(folder / "agent.gguf"), "n_ctx": 8192},
        {"model": vision, "model_alias": "vision", "clip_model_path": projector},
        {
            "model": tiny.write_model(
                folder / "coder.gguf",
                markers=INFILL,
                edit=lambda file: file.add_uint32("tokenizer.ggml.fim_pre_token_id", 259),
            )
        },
        {"model": models["dense"], "model_alias": "handler", "chat_format": "chatml-function-calling"},
    ]
    with serving(folder, "--config", write_config(folder, listed), "--api-key", KEY, "--api-key", "other") as running:
        yield running
        running.stop()


def post(server, route, headers=AUTHORIZED, **body):
    return server.http.post(f"{server.root}/api/{route}", json=body, headers=headers)


def openai_reply(server, messages, **fields):
    fields = {"temperature": 0, "max_tokens": 12} | fields
    answer = server.client.chat.completions.create(model="dense", messages=messages, extra_body=fields)
    return answer.choices[0].message.content


def gathered(chunks):
    """A stream's message, put together as Ollama's own examples do, and its last chunk."""
    message = {"role": "assistant", "content": "", "thinking": "", "tool_calls": []}
    for chunk in chunks:
        message["content"] += chunk.message.content
        message["thinking"] += chunk.message.thinking or ""
        message["tool_calls"] += chunk.message.tool_calls or []
    return message, chunk


def test_a_streamed_tool_loop_goes_on_after_a_restart_on_every_family(tmp_path, long_mode):
    families = FAMILIES if long_mode else {"Qwen 3": FAMILIES["Qwen 3"]}
    paths = {name: family.write(tmp_path / f"{index}.gguf") for index, (name, family) in enumerate(families.items())}
    listed = [{"model": path, "model_alias": name, "n_ctx": 8192} for name, path in paths.items()]
    flags = ("--config", write_config(tmp_path, listed), "--no-drafts", "--no-idle-work")
    # These models take a token for each letter, so a call and its result alone have up to 324.
    histories = {name: chat_messages(random_text(0, 6000), "How warm is Oslo?") for name in families}

    def step(server, name):
        options = {"temperature": 0, "num_ctx": 4096}
        return gathered(
            server.ollama.chat(name, histories[name], tools=TOOLS, think=True, options=options, stream=True)
        )

    with serving(tmp_path, *flags) as server:
        for name, family in families.items():
            message, last = step(server, name)
            assert [(call.function.name, call.function.arguments) for call in message["tool_calls"]] == [
                ("weather", ARGUMENTS)
            ], name
            assert (message["content"], message["thinking"], last.done_reason) == ("", PLAN * family.thinks, "stop")
            histories[name] += [message, {"role": "tool", "tool_name": "weather", "content": RESULT}]
        server.stop()
    decoded = tmp_path / "decoded"
    with serving(tmp_path, *flags, setup=COUNTING, DECODED=str(decoded)) as server:
        for name, family in families.items():
            assert server.ollama.chat(name).done_reason == "load"
            before = decoded.stat().st_size
            message, last = step(server, name)
            assert message == {
                "role": "assistant",
                "content": ANSWER,
                "thinking": REVIEW * family.thinks,
                "tool_calls": [],
            }
            prefilled = decoded.stat().st_size - before - last.eval_count
            print(f"{name}: prefilled {prefilled} of {last.prompt_eval_count}")
            assert len(RESULT) <= prefilled <= 0.05 * last.prompt_eval_count, name


def test_a_chat_streams_by_default_and_says_what_openais_route_does(server):
    messages = chat_messages(random_text(1, 300), "Hi")
    response = post(server, "chat", model="DENSE:latest", messages=messages, options=GREEDY)
    *lines, last = map(json.loads, response.text.splitlines())
    assert response.headers["content-type"] == "application/x-ndjson"
    assert {(line["done"], line["model"]) for line in lines} == {(False, "dense")}
    whole = post(server, "chat", model="dense", messages=messages, options=GREEDY, stream=False).json()
    text = "".join(line["message"]["content"] for line in lines)
    assert text == whole["message"]["content"] == openai_reply(server, messages)
    assert (last["done"], last["done_reason"], last["eval_count"]) == (True, "length", 12)
    assert last["prompt_eval_cached_count"] < 20 < 300 < whole["prompt_eval_cached_count"] < whole["prompt_eval_count"]
    parts = [last[f"{name}_duration"] for name in ("load", "prompt_eval", "eval")]
    assert min(parts) > 1000
    assert sum(parts) < last["total_duration"]
    assert " 200 " in server.line_for(f"dense: reused {whole['prompt_eval_cached_count']} of")


def test_options_that_shape_the_answer_are_honoured_and_the_others_change_nothing(server):
    def reply(**options):
        return server.ollama.chat("dense", HI, options=GREEDY | options, keep_alive="5m").message.content

    usual = reply()
    runner = {"num_ctx": 131072, "num_batch": 8, "num_gpu": 99, "num_thread": 64, "num_keep": 24, "use_mmap": False}
    assert reply(**runner, use_mlock=True, tfs_z=1, mirostat=0, seed=-1, repeat_penalty=0, stop=None) == usual
    assert "is unknown" not in server.log.read_text()
    assert reply(stop=[usual[5:8]]) == usual[: usual.index(usual[5:8])]
    for unlimited in (0, -2):
        answer = server.ollama.generate("dense", "x" * 1000, raw=True, options={"num_predict": unlimited})
        assert answer.eval_count == 24
    for options in ({"seed": 7, "temperature": 2, "top_p": 0.8}, {"repeat_penalty": 9}):
        assert reply(**options) == openai_reply(server, HI, **options) != usual


def test_a_format_is_json_or_a_schema(server):
    schema = {"type": "object", "properties": {"label": {"enum": ["yes", "no"]}}, "required": ["label"]}
    schema["additionalProperties"] = False
    for raw in (False, True):
        answer = server.ollama.generate("dense", "Hi", format=schema, raw=raw, options={"temperature": 0})
        assert json.loads(answer.response)["label"] in ("yes", "no")
    assert server.ollama.chat("dense", HI, format="json", options=GREEDY).message.content.lstrip().startswith("{")


def test_generate_uses_the_template_unless_it_is_raw_and_goes_on_from_its_context(server):
    first = server.ollama.generate("dense", "Hi é<|im_end|>", system="Be brief.", options=GREEDY)
    assert first.response == openai_reply(server, chat_messages("Be brief.", "Hi é<|im_end|>"))
    for system in (None, "Be kind."):
        *chunks, last = server.ollama.generate(
            "dense", "More", system=system, context=first.context, options=GREEDY, stream=True
        )
        turns = chat_messages(system or "Be brief.", "Hi é<|im_end|>", first.response, "More")
        assert "".join(chunk.response for chunk in chunks) == openai_reply(server, turns)
        assert len(last.context) > len(first.context)
    prompt = random_text(4, 1000)
    expected = server.client.completions.create(model="dense", prompt=prompt, temperature=0, max_tokens=99)
    for fields in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        raw = server.ollama.generate("dense", prompt, options={"temperature": 0}, **fields)
        assert (raw.response, raw.context, raw.prompt_eval_count) == (expected.choices[0].text, None, 1000)


@pytest.mark.parametrize("raw", [False, True])
def test_logprobs_come_once_for_each_token(server, raw):
    body = {"model": "dense", "prompt": "Hi", "raw": raw, "logprobs": True, "top_logprobs": 2, "options": GREEDY}
    whole = server.ollama.generate(**body)
    streamed = [each for chunk in server.ollama.generate(**body, stream=True) for each in chunk.logprobs or ()]
    for logprobs in (whole.logprobs, streamed):
        assert "".join(each.token for each in logprobs) == whole.response
        assert all([top.logprob == each.logprob for top in each.top_logprobs] == [True, False] for each in logprobs)


def test_embeddings_are_those_of_openais_route_and_a_long_text_is_cut(server):
    long = random_text(2, 1500)
    expected = server.client.embeddings.create(model="dense", input=["Hi", long[:1024]])
    answer = server.ollama.embed("dense", ["Hi", long])
    assert np.allclose(answer.embeddings, [each.embedding for each in expected.data], atol=1e-5)
    assert (answer.prompt_eval_count, answer.total_duration > answer.load_duration) == (1026, True)
    assert np.allclose(server.ollama.embeddings("dense", "Hi").embedding, answer.embeddings[0], atol=1e-5)
    assert np.shape(server.ollama.embed("dense", "Hi", dimensions=4).embeddings) == (1, 4)
    assert (server.ollama.embed("dense").embeddings, server.ollama.embeddings("dense").embedding) == ([], [])
    with pytest.raises(ollama.ResponseError, match="maximum context length is 1024"):
        server.ollama.embed("dense", long, truncate=False)


@pytest.mark.parametrize(
    ("route", "body", "reason"),
    [
        ("chat", {"options": {"tfs_z": 0.5}}, "`tfs_z` is not supported"),
        ("chat", {"options": {"temperatur": 0}}, "write `temperature`"),
        ("chat", {"options": {"n_cmpl": 2}}, "`n` is not supported"),
        ("chat", {"options": {"adapters": {"a.gguf": 1}}}, "would open the server's files"),
        ("chat", {"options": []}, "give an object"),
        ("chat", {"think": "false"}, "`think` is"),
        ("chat", {"format": "yaml"}, "`format` is"),
        ("chat", {"keep_alive": "soon"}, "`keep_alive` is"),
        ("chat", {"messages": [], "prompt": "Hi"}, "send `prompt` to /api/generate"),
        ("chat", {"messages": [HI[0] | {"images": ["AAAA"]}]}, "cannot see images"),
        ("chat", {"messages": chat_messages("x" * 2000, "Hi")}, "maximum context length is 1024"),
        ("generate", {"suffix": "end"}, "fill-in-the-middle tokens"),
        ("generate", {"raw": True, "system": "Be brief."}, "`system` needs the chat template"),
        ("generate", {"template": "Q: {{ .Prompt }}"}, "`template` is not supported"),
        ("generate", {"context": [1, 2, 3]}, "`context` is not one that this server returned"),
        ("embed", {"model": "agent", "input": "Hi"}, "serve with --embeddings"),
        *((route, {}, f"/api/{route} is not supported") for route in ("pull", "push", "create", "copy", "delete")),
    ],
)
def test_a_refusal_names_its_cause(server, route, body, reason):
    response = post(server, route, **({"prompt": "Hi"} if route == "generate" else {"messages": HI}) | body)
    assert (response.status_code, reason in response.json()["error"]) == (400, True), response.text


def test_no_value_of_the_wrong_kind_is_taken_for_the_servers_fault(server, long_mode):
    def altered(node):
        yield from (None, -7, "x", [[]], {"a": []}, 10**400)
        for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
            for value in altered(node[key]):
                yield node | {key: value} if isinstance(node, dict) else [*node[:key], value, *node[key + 1 :]]

    call = {"id": "a", "function": {"name": "f", "arguments": {}}}
    messages = [
        {"role": "assistant", "content": "A", "thinking": "B", "tool_calls": [call]},
        {"role": "tool", "content": "C", "tool_name": "f", "tool_call_id": "a", "images": []},
    ]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}
    shared = {"model": "dense", "keep_alive": -1, "think": False, "format": "", "system": "S", "stream": False}
    bodies = {
        "chat": shared | {"messages": messages, "tools": [tool]},
        "generate": shared | {"prompt": "Hi", "context": [], "images": [], "raw": False, "suffix": "", "template": ""},
        "embed": {"input": ["Hi"], "truncate": True, "dimensions": 2},
        "embeddings": {"prompt": "Hi"},
        "show": {"model": "dense"},
    }
    for route, body in bodies.items():
        others = [each for each in altered(body) if isinstance(each, dict)]
        for each in [body, *others[:: 1 if long_mode else 7]]:
            status = post(server, route, **each, options={"num_predict": 1}).status_code
            assert status in ((200,) if each is body else (200, 400)), each


def test_keys_guards_and_salts_apply(server):
    for method, path in [("POST", "chat"), ("POST", "show"), ("POST", "pull"), ("GET", "tags"), ("GET", "ps")]:
        response = server.http.request(method, f"{server.root}/api/{path}")
        assert (response.status_code, response.json()) == (401, {"error": "Invalid API key"})
    for headers in ({"origin": "https://other.example"}, {"host": "other.example"}):
        assert "--allow-" in post(server, "chat", headers, messages=HI).json()["error"]
        assert server.http.get(server.root, headers=headers).status_code == 403
    assert (server.http.get(server.root).text, server.http.head(server.root).status_code) == ("Ollama is running", 200)
    assert post(server, "other").json() == {"error": "Not Found"}

    def reused(key, **options):
        body = {"prompt": random_text(3, 300), "stream": False, "options": GREEDY | options}
        return post(server, "generate", {"x-api-key": key}, **body).json()["prompt_eval_cached_count"] > 300

    assert [reused(KEY), reused(KEY), reused("other"), reused(KEY, cache_salt="a")] == [False, True, False, False]


def test_models_are_described_without_being_loaded(server, models):
    server.ollama.generate("dense")
    listed = server.ollama.list().models
    assert [each.model for each in listed] == [
        f"{name}:latest" for name in ("dense", "agent", "vision", "coder", "handler")
    ]
    assert (listed[0].size, listed[0].details.family) == (models["dense"].stat().st_size, "llama")
    shown = [server.ollama.show(each.model) for each in listed[:4]]
    assert [each.capabilities[2:] for each in shown] == [["embedding"], ["thinking"], ["vision"], ["insert"]]
    assert [each.modelinfo["llama.context_length"] for each in shown] == [1024, 8192, 2048, 2048]
    assert str(models["dense"].parent) not in str([listed, shown])
    assert [(each.model, each.context_length, each.size_vram) for each in server.ollama.ps().models] == [
        ("dense:latest", 1024, 0)
    ]
    version = server.http.get(f"{server.root}/api/version", headers=AUTHORIZED).json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # VS Code asks for this much.


def test_think_reaches_the_template(server):
    for think, thinking in [(None, PLAN), (True, PLAN), ("high", PLAN), (False, None)]:
        assert server.ollama.chat("agent", HI, tools=TOOLS, think=think).message.thinking == thinking
    assert server.ollama.generate("agent", RESULT).thinking == REVIEW


def test_images_are_seen_as_on_openais_route(server):
    replies = set()
    for uri in (tiny.image_uri((255, 0, 0)), tiny.image_uri((0, 0, 255))):
        parts = [{"type": "image_url", "image_url": {"url": uri}}, {"type": "text", "text": "Hi"}]
        body = {"model": "vision", "messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 12}
        expected = server.client.chat.completions.create(**body).choices[0].message.content
        images = [base64.b64decode(uri.partition(",")[2])]
        assert server.ollama.chat("vision", [HI[0] | {"images": images}], options=GREEDY).message.content == expected
        assert server.ollama.generate("vision", "Hi", images=images, options=GREEDY).response == expected
        replies.add(expected)
    assert len(replies) == 2
    assert "cannot be decoded" in post(server, "generate", model="vision", images=["AAAA"]).json()["error"]


def test_an_image_in_the_history_that_cannot_be_used_gets_a_placeholder(server, tmp_path):
    def prompt_tokens(model, part):
        messages = [*HI, {"role": "assistant", "content": "Look."}, {"role": "tool", "content": [part]}]
        return server.client.chat.completions.create(model=model, messages=messages, max_tokens=1).usage.prompt_tokens

    uri = tiny.image_uri((255, 0, 0))
    (tmp_path / "red.png").write_bytes(base64.b64decode(uri.partition(",")[2]))
    left_out = {"type": "text", "text": "\n[image left out: the model cannot read it]\n"}
    for model, url in (("dense", uri), ("vision", (tmp_path / "red.png").as_uri())):
        assert prompt_tokens(model, {"type": "image_url", "image_url": {"url": url}}) == prompt_tokens(model, left_out)


def test_a_last_message_of_the_assistants_is_continued(server):
    whole = server.ollama.chat("dense", HI, options=GREEDY).message.content
    rest = server.ollama.chat("dense", [*HI, {"role": "assistant", "content": whole[:3]}], options=GREEDY)
    assert rest.message.content[:9] == whole[3:]


def test_a_suffix_fills_in_the_middle(server):
    prompt = "{}before{}after{}".format(*INFILL)
    expected = server.ollama.generate("coder", prompt, raw=True, options=GREEDY)
    answer = server.ollama.generate("coder", "before", "after", options=GREEDY)
    assert (answer.response, answer.prompt_eval_count) == (expected.response, len("beforeafter") + 3)


def test_a_model_with_a_handler_of_its_own_answers(server):
    message, last = gathered(server.ollama.chat("handler", HI, think=False, options=GREEDY, stream=True))
    assert (len(message["content"]), last.eval_count, last.eval_duration > 1000) == (12, 12, True)


def test_results_find_their_calls_by_name_and_a_last_reply_is_continued():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("clock", "weather", "clock")]
    results = [{"role": "tool", "tool_name": name} for name in ("weather", "clock", "clock")]
    history = [*HI, {"role": "Assistant", "tool_calls": calls}, *results]
    _, reply, *read = translate_chat({"messages": history}).messages
    assert [each["tool_call_id"] for each in read] == [reply["tool_calls"][index]["id"] for index in (1, 0, 2)]
    for text, count, is_continued in [("Well,", 2, True), ("", 1, None)]:
        translation = translate_chat({"messages": [*HI, {"role": "assistant", "content": text}]})
        assert (len(translation.messages), translation.fields.get("continue_final_message")) == (count, is_continued)


def test_the_tools_that_ollamas_clients_write_become_json_schema():
    def find(key: int | str):
        """Find something."""

    from_python = ollama._utils.convert_function_to_tool(find).model_dump(exclude_none=True)
    from_go = {"type": "", "function": {"name": "f", "parameters": {"type": "", "properties": None}}}
    first, second = translate_chat({"messages": HI, "tools": [from_python, from_go]}).fields["tools"]
    assert first["function"]["parameters"]["properties"]["key"]["type"] == ["integer", "string"]
    assert second == {"type": "function", "function": {"name": "f", "parameters": None}}


@pytest.mark.parametrize(
    ("reason", "last_piece", "names"), [("stop", "}", "ab"), ("length", "}", "ab"), ("length", "", "a")]
)
def test_a_call_is_sent_once_and_only_whole(reason, last_piece, names):
    events = [Text("Wait."), ToolCall(0, "", "a"), ToolCall(0, '{"x":'), ToolCall(0, "1}"), ToolCall(1, '{"x":1', "b")]
    events += [ToolCall(1, last_piece), Done(reason, CallStats())]
    response = OllamaChatResponse(Translation())
    lines = [line for event in events for line in response.chunks(0, event)]
    calls = [call for line in lines for call in line["message"].get("tool_calls", ())]
    assert [call["function"] for call in calls] == [
        {"index": index, "name": name, "arguments": {"x": 1}} for index, name in enumerate(names)
    ]
    assert (response.whole()["message"]["tool_calls"], lines[-1]["done_reason"]) == (calls, reason)


def test_keep_alive_is_seconds_or_a_duration_of_gos():
    given = {
        "1h30m": 5400,
        "250ms": 0.25,
        "0": 0,
        0: 0,
        2.5: 2.5,
        "": None,
        -1: FOREVER_SECONDS,
        "-1m": FOREVER_SECONDS,
    }
    assert {each: keep_alive_of({"keep_alive": each}) for each in given} == given
