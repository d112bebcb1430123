"""Ordinary things do not end an agent's session: odd results, newer clients, typed tools and a begun reply."""

import json
from contextlib import closing

import anthropic
import pytest
from llama_cpp.llama_chat_format import MTMDChatHandler

import llamakv
from llamakv.protocols.anthropic import translate_messages
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.prepare import prepare
from llamakv.protocols.responses import translate_response
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.agents import ANSWER, FAMILIES, PLAN, QUESTION, TOOLS
from tests.helpers.serving import serving, write_config
from tests.helpers.support import cached, random_text
from tests.helpers.templates import template_source
from tests.tiny.agent import write_agent

IMAGE = {"type": "image_url", "image_url": {"url": tiny.image_uri((255, 0, 0))}}
ASKING = {"role": "user", "content": "Look."}
CALL = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
TYPED_CALLS = {
    "local_shell": {"command": ["ls"]},
    "shell": {"commands": ["ls"]},
    "apply_patch": {"type": "delete_file", "path": "a"},
    "bash": {"command": "ls"},
}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    with closing(cached(FAMILIES["Qwen 3"].write(folder / "m.gguf"), {"n_ctx": 4096}, cache_dir=folder)) as model:
        yield model


def prompt_for(llm, fields, template=None):
    settings = TemplateSettings(source=template and template_source(template))
    tokens = prepare(model_of(llm), parse_body(fields), settings).requests[0].prompt.tokens
    return llm.detokenize(tokens.clip(0).tolist(), special=True).decode()


def result(content):
    return {"role": "tool", "tool_call_id": "c", "content": content}


@pytest.mark.parametrize(
    ("history", "shown"),
    [
        ([result([IMAGE])], "[image left out"),
        ([result("Attached."), {"role": "user", "content": [IMAGE]}], "[image left out"),
        (
            [result("Done."), {"role": "assistant", "content": "Yes."}, {"role": "user", "content": [IMAGE]}, ASKING],
            "[image",
        ),
        ([result([{"type": "file", "file": {"file_data": "JVBERi0="}}])], "[file left out"),
        ([result([{"type": "hologram", "text": "Words"}])], "Words"),
        ([result([{"type": "file", "name": "a"}])], '[{"type": "file", "name": "a"}]'),
        ([result([{"type": "text", "text": None}, IMAGE])], '"text": null'),
        ([result({"picture": "QUJ9" * 200})], '{"picture": "[left out]"}'),
        ([result("A"), {"role": "system", "content": "B"}, *[ASKING | {"content": [IMAGE]}] * 2], "[image left out"),
        ([result({"temperature": 21})], '{"temperature": 21}'),
        ([result([1, {"a": "é"}])], '[1, {"a": "é"}]'),
        ([result(0)], "\n0\n"),
        ([result("Cut in two: \ud83d")], "Cut in two: ?"),
    ],
)
def test_whatever_is_in_a_chats_history_is_shown_or_named(llm, history, shown):
    assert shown in prompt_for(llm, {"messages": [ASKING, CALLING, *history]})


@pytest.mark.parametrize("part", [IMAGE, {"type": "file", "file": {}}, {"type": "text", "text": "\ud83d"}])
def test_the_question_itself_is_never_replaced(llm, part):
    with pytest.raises(llamakv.LlamaKVError, match=r"projector|'file'|surrogate"):
        prompt_for(llm, {"messages": [ASKING, {"role": "assistant", "content": "Yes."}, ASKING | {"content": [part]}]})


def test_a_model_that_sees_gets_a_tools_image_unless_it_is_broken(tmp_path):
    path, projector = tiny.write_vision(tmp_path)
    broken = {"type": "image_url", "image_url": {"url": "data:image/webp;base64,UklGRg=="}}
    with closing(cached(path, {"chat_handler": MTMDChatHandler(str(projector), verbose=False)})) as seeing:
        body = parse_body({"messages": [ASKING, CALLING, result([IMAGE, broken])]})
        assert prepare(model_of(seeing), body, TemplateSettings()).requests[0].prompt.media
        assert prompt_for(seeing, {"messages": body.messages}).count("[image left out") == 1
        with pytest.raises(llamakv.LlamaKVError, match="image"):
            prompt_for(seeing, {"messages": [ASKING | {"content": [broken, {"type": "text", "text": "What?"}]}]})


def test_anthropics_history_may_hold_any_block(llm):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
    found = {"type": "search_result", "title": "Title", "source": "a.md", "content": [{"type": "text", "text": "Fact"}]}
    reply = [{"type": "server_tool_use", "id": "s"}, {"type": "compaction", "content": "Summary"}]
    reply.append({"type": "tool_use", "id": "c", "name": "clock", "input": {}})
    results = [{"type": "tool_result", "tool_use_id": "c", "content": [pdf, found]}, pdf]
    messages = [ASKING, {"role": "assistant", "content": reply}, {"role": "user", "content": results}]
    text = prompt_for(llm, translate_messages({"messages": messages}, "auto").chat_fields())
    assert text.count("[document left out") == 2
    assert all(each in text for each in ("server_tool_use", "Summary", "Title\na.md\nFact"))
    with pytest.raises(llamakv.LlamaKVError, match="'document'"):
        prompt_for(llm, translate_messages({"messages": [ASKING | {"content": [pdf]}]}, "auto").chat_fields())


@pytest.mark.parametrize(
    "part",
    [
        {"type": "text", "text": None},
        {"type": "file", "name": "a.txt"},
        {"type": "image", "source": {"type": "base64"}},
        {"type": "input_image", "image_url": {}},
        {"type": "tool_reference"},
        {"type": "search_result", "content": [1]},
    ],
)
def test_a_malformed_result_is_no_error_in_any_protocol(llm, part):
    content = [part, {"type": "text", "text": "Rest"}]
    messages = [ASKING, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]}]
    items = [ASKING, {"type": "function_call_output", "call_id": "c", "output": content}]
    for translation in (translate_messages({"messages": messages}, "auto"), translate_response({"input": items})):
        assert "Rest" in prompt_for(llm, translation.chat_fields())


def test_a_responses_history_may_hold_any_item(llm):
    output = [{"type": "input_file", "file_data": "JVBERi0="}, {"type": "input_image", "file_id": "f"}]
    items = [ASKING, {"type": "web_search_call", "id": "w"}]
    items += [{"type": "function_call", "call_id": "c", "name": "clock", "arguments": "{}"}]
    items += [{"type": "function_call_output", "call_id": "c", "output": output}]
    items += [{"type": "tool_search_call", "call_id": "d", "arguments": {"query": "rain"}}]
    items += [{"type": "tool_search_output", "call_id": "d", "tools": [{"type": "function", "name": "forecast"}]}]
    text = prompt_for(llm, translate_response({"input": items}).chat_fields())
    assert all(f"[{kind} left out" in text for kind in ("file", "image"))
    assert '"web_search_call"' in text
    assert text.index('"name": "forecast"') < text.index("Look.") < text.index("forecast is available")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "begun", [{"content": "It is "}, {"content": "It", "reasoning_content": "Hm."}, {"reasoning_content": "So"}]
)
def test_a_last_message_is_continued_where_it_stops(llm, name, begun):
    family = FAMILIES[name]
    fields = {"messages": [*QUESTION, {"role": "assistant", **begun}], "continue_final_message": True}
    text = prompt_for(llm, fields | {"add_generation_prompt": False, "reasoning_effort": "low"}, family.template)
    if "content" in begun or family.thinks:
        assert text.endswith(begun.get("content", "So"))
    assert not family.thinks or begun.get("reasoning_content", "") in text
    assert text.count("<think>") - text.count("</think>") in ((0,) if "content" in begun else (0, 1))


@pytest.mark.parametrize("template", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
@pytest.mark.parametrize(
    "begun", ["<think>\n", "<think>\nSo ", "<think>\n\n</think>\n\n", "<think>\nSo.\n</think>\n\n"]
)
def test_a_last_message_may_open_and_close_its_reasoning_in_its_text(llm, template, begun):
    fields = {"messages": [ASKING, {"role": "assistant", "content": begun}], "continue_final_message": True}
    assert prompt_for(llm, fields, template).endswith(f"<|im_start|>assistant\n{begun}")


def test_what_follows_a_begun_reply_is_parsed_as_its_rest(tmp_path):
    path = write_agent(
        tmp_path / "m.gguf", template_source("Qwen3.5-4B"), f" and so on\n</think>\n\n{ANSWER}<|im_end|>"
    )
    with llamakv.Engine(cached(path)) as engine:
        body = {"continue_final_message": True, "temperature": 0}
        thinking = engine.create(messages=[ASKING, {"role": "assistant", "reasoning_content": "Hm"}], **body)
        tagged = engine.create(messages=[ASKING, {"role": "assistant", "content": "<think>\nHm"}], **body)
        answering = engine.create(messages=[ASKING, {"role": "assistant", "content": "Hm"}], **body)
        with pytest.raises(llamakv.LlamaKVError, match="cannot be continued under a schema"):
            engine.create(messages=[ASKING, {"role": "assistant", "content": "{"}], json_schema={}, **body)
    message = thinking["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" and so on", ANSWER)
    assert tagged["choices"][0]["message"] == message
    assert answering["choices"][0]["message"]["content"].startswith(" and so on")


def test_a_template_that_prints_only_content_keeps_the_reasoning_of_a_tool_loop(llm):
    messages = [ASKING, CALLING | {"reasoning_content": PLAN}, result("Noon.")]
    written = f'assistant\n<think>\n{PLAN}\n</think>\n\n<tool_call>\n{{"name": "clock"'

    def prompt(*more, **fields):
        return prompt_for(llm, {"messages": [*messages, *more], "tools": TOOLS, **fields}, "HuggingFaceTB-SmolLM3-3B")

    assert written in prompt()
    assert written in prompt(ASKING)
    assert PLAN not in prompt({"role": "assistant", "content": "Noon."}, ASKING)
    assert PLAN not in prompt(reasoning_effort="none")


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    listed = [{"model": models["dense"], "model_alias": "dense", "n_ctx": 512, "n_batch": 64, "n_ubatch": 64}]
    listed.append({"model": FAMILIES["Qwen 3.5"].write(folder / "t.gguf"), "model_alias": "thinker", "n_ctx": 4096})
    endless = tiny.write_model(folder / "e.gguf", chat_template=template_source("Qwen3.5-4B"))
    listed.append({"model": endless, "model_alias": "dense_thinker", "n_ctx": 512})
    for name, arguments in TYPED_CALLS.items():
        call = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call><|im_end|>"
        path = write_agent(folder / f"{name}.gguf", template_source("Qwen-Qwen2.5-7B-Instruct"), call)
        listed.append({"model": path, "model_alias": name, "n_ctx": 4096})
    with serving(folder, "--config", write_config(folder, listed), "--reasoning-budget", 8) as running:
        yield running
        running.stop()


@pytest.mark.parametrize("kind", ["local_shell", "shell", "apply_patch"])
def test_a_typed_tool_of_responses_is_called_and_its_result_comes_back(server, llm, kind):
    body = {"model": kind, "input": [ASKING], "tools": [{"type": kind}], "temperature": 0}
    (item,) = server.client.responses.create(**body).output
    events = list(server.client.responses.create(**body, stream=True))
    sent = type(item).model_validate(item.to_dict()).to_dict()
    assert sent["type"] == events[-1].response.output[0].type == f"{kind}_call"
    assert sent.get("action", sent.get("operation")).items() >= TYPED_CALLS[kind].items()
    output = {"type": f"{kind}_call_output", "call_id": item.call_id, "output": "Listing"}
    text = prompt_for(llm, translate_response(body | {"input": [ASKING, sent, output]}).chat_fields())
    assert json.loads(text.split("<tool_call>")[-1].split("</")[0]) == {"name": kind, "arguments": TYPED_CALLS[kind]}
    assert "<tool_response>\nListing" in text


def test_anthropics_typed_tools_are_offered_or_refused(server):
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "memory_20250818", "name": "memory"}]
    tools.append({"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"})
    body = {"model": "bash", "messages": [ASKING], "max_tokens": 99, "extra_body": {"temperature": 0}}
    (block,) = server.anthropic.messages.create(**body, tools=tools).content
    assert (block.name, block.input) == ("bash", TYPED_CALLS["bash"])
    assert len(translate_messages({"messages": [ASKING], "tools": tools}, "auto").fields["tools"]) == 3
    with pytest.raises(anthropic.BadRequestError, match="computer_20250124"):
        server.anthropic.messages.create(**body, tools=[{"type": "computer_20250124", "name": "computer"}])


def test_anthropics_prefill_budget_and_full_context(server):
    create = server.anthropic.messages.create
    body = {
        "model": "dense",
        "messages": [ASKING, {"role": "assistant", "content": "It"}],
        "extra_body": {"ignore_eos": True},
    }
    assert create(**body, max_tokens=3).stop_reason == "max_tokens"
    assert create(**body, max_tokens=999).stop_reason == "model_context_window_exceeded"
    body = {"model": "thinker", "messages": [ASKING], "max_tokens": 20, "extra_body": {"temperature": 0}}
    short, long = (create(**body, thinking={"type": "enabled", "budget_tokens": n}).content[0] for n in (1, 99))
    assert PLAN == long.thinking != short.thinking
    capped = create(
        **body | {"model": "dense_thinker", "max_tokens": 99}, thinking={"type": "enabled", "budget_tokens": 9999}
    )
    assert "thought enough" in capped.content[0].thinking


def test_the_server_puts_a_placeholder_for_a_tools_image_that_it_may_not_use(server):
    local = {"type": "image_url", "image_url": {"url": "file:///no/such/image.png"}}
    messages = [ASKING, CALLING, result([IMAGE, local])]
    assert server.client.chat.completions.create(model="thinker", messages=messages, max_tokens=1).choices


def test_llama_servers_schema_and_progress(server):
    create = server.client.chat.completions.create
    body = {"model": "dense", "messages": [{"role": "user", "content": random_text(5, 300)}], "max_tokens": 9}
    chunks = list(create(**body, stream=True, extra_body={"return_progress": True, "json_schema": {"const": 7}}))
    reports = [chunk.prompt_progress for chunk in chunks if hasattr(chunk, "prompt_progress")]
    done = [report["processed"] for report in reports]
    assert (done == sorted(done), len(set(done)) > 2, done[0], done[-1]) == (
        True,
        True,
        reports[0]["cache"],
        reports[0]["total"],
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).strip() == "7"
    assert not any(hasattr(chunk, "prompt_progress") for chunk in create(**body, stream=True))


def test_many_log_probabilities_are_given_only_for_few_tokens(llm):
    body = {"messages": [ASKING], "logprobs": True, "top_logprobs": 1000}
    assert prompt_for(llm, body | {"max_tokens": 5}) == prompt_for(llm, body | {"top_logprobs": 20})
    with pytest.raises(llamakv.LlamaKVError, match="at most 20, or lower `max_tokens`"):
        prompt_for(llm, body)
    with pytest.raises(llamakv.LlamaKVError, match="ask for one choice"):
        prompt_for(llm, {"prompt": "a" * 1000, "echo": True, "logprobs": 20, "n": 64, "max_tokens": 1})
