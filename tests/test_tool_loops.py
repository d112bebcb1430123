"""The `openai` client runs a tool loop on each family, and no reply is decoded twice."""

import json
from contextlib import closing, contextmanager

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import llamakv
from tests.agents import ANSWER, ARGUMENTS, FAMILIES, PLAN, QUESTION, RESULT, REVIEW, TOOLS
from tests.serving import serving
from tests.support import cached

# A template's own text around a result: the ends and starts of turns. These models take a token for each letter.
MOST_FRAMING_TOKENS = 90


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    return {name: family.write(folder / f"{index}.gguf") for index, (name, family) in enumerate(FAMILIES.items())}


def ask(client, model, messages, stream):
    body = {"model": model, "messages": messages, "tools": TOOLS, "temperature": 0}
    if not stream:
        return client.chat.completions.create(**body)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.get_final_completion()


def test_the_openai_client_runs_a_loop_on_every_family_also_across_a_restart(agents, tmp_path):
    listed = [{"model": str(path), "model_alias": name, "n_ctx": 8192, "n_threads": 1} for name, path in agents.items()]
    (tmp_path / "config.json").write_text(json.dumps({"models": listed}))
    flags, waiting = ("--config", tmp_path / "config.json", "--reasoning", "on"), []

    def finish(client, name, stream, first, messages):
        second = ask(client, name, messages, stream)
        choice, usage = second.choices[0], second.usage
        thought = getattr(choice.message, "reasoning_content", None)
        assert (choice.message.content, choice.finish_reason, not choice.message.tool_calls) == (
            ANSWER,
            "stop",
            True,
        ), name
        assert thought == (REVIEW if FAMILIES[name].thinks else None), name
        assert usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens, name
        assert usage.prompt_tokens - first.usage.total_tokens <= len(RESULT) + MOST_FRAMING_TOKENS, name

    with serving(tmp_path, *flags) as server:
        for name in FAMILIES:
            for stream, restarts in ((False, False), (True, False), (False, True), (True, True)):
                messages = [*QUESTION, {"role": "user", "content": f"Case {stream} {restarts}"}]
                first = ask(server.client, name, messages, stream)
                message = first.choices[0].message
                assert (first.choices[0].finish_reason, message.content or None) == ("tool_calls", None), (
                    name,
                    message,
                )
                (call,) = message.tool_calls
                assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS), name
                assert getattr(message, "reasoning_content", None) == (PLAN if FAMILIES[name].thinks else None), name
                messages += [message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
                waiting.append((name, stream, first, messages)) if restarts else finish(
                    server.client, name, stream, first, messages
                )
        server.stop()
    with serving(tmp_path, *flags) as server:
        for case in waiting:
            finish(server.client, *case)


def first_step(engine, **body):
    result = engine.create(**{"messages": QUESTION, "tools": TOOLS, "temperature": 0} | body)
    message = result["choices"][0]["message"]
    return result, message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": RESULT}


@contextmanager
def engine_on(path, **settings):
    with closing(cached(path, {"n_ctx": 8192}, **settings)) as llm, llamakv.Engine(llm, reasoning="on") as engine:
        yield engine


def reuses_reply(engine, path, *messages):
    """These models' own tokens are longer than any that text is split into."""
    body = {"messages": [*QUESTION, *messages], "tools": TOOLS, "max_tokens": 1}
    with engine_on(path, ram_bytes=0, disk_bytes=0) as stranger:
        return engine.create(**body)["usage"]["prompt_tokens"] != stranger.create(**body)["usage"]["prompt_tokens"]


@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_result_reaches_llama_decode(agents, decoded, name):
    with engine_on(agents[name]) as engine:
        _, message, result = first_step(engine)
    function = message["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(dict(reversed(ARGUMENTS.items())), indent=1)
    message.pop("reasoning_content", None)
    with engine_on(agents[name]) as engine:
        decoded.take()
        engine.create(messages=[*QUESTION, message, result], tools=TOOLS, max_tokens=1)
        assert decoded.take() <= len(RESULT) + MOST_FRAMING_TOKENS


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=["required", "named"]
)
def test_a_required_call_may_follow_reasoning_and_streams_as_it_comes(agents, name, choice):
    with engine_on(agents[name]) as engine:
        _, message, _ = first_step(engine, tool_choice=choice)
        chunks = list(engine.create(messages=QUESTION, tools=TOOLS, temperature=0, tool_choice=choice, stream=True))
    function = message["tool_calls"][0]["function"]
    assert (json.loads(function["arguments"]), message.get("reasoning_content")) == (
        ARGUMENTS,
        PLAN if FAMILIES[name].thinks else None,
    )
    opening, *parts = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert (opening["function"], bool(opening["id"]), len(parts) > 1) == (
        {"name": "weather", "arguments": ""},
        True,
        True,
    )
    assert all(part.keys() == {"index", "function"} and part["function"].keys() == {"arguments"} for part in parts)
    assert "".join(part["function"]["arguments"] for part in parts) == function["arguments"]


def test_an_edited_reply_is_rendered_as_sent(agents):
    with engine_on(agents["Qwen 3.5"]) as engine:
        _, message, result = first_step(engine)
        call = message["tool_calls"][0]
        other_city = call | {"function": {"name": "weather", "arguments": '{"city": "Olso", "days": 2}'}}
        for edit in (
            {"reasoning_content": "Other."},
            {"reasoning_content": ""},
            {"content": "Wait."},
            {"tool_calls": [other_city]},
        ):
            assert not reuses_reply(engine, agents["Qwen 3.5"], message | edit, result), edit
        assert reuses_reply(engine, agents["Qwen 3.5"], message, result)


def test_reasoning_that_the_template_drops_stays_dropped(agents):
    with engine_on(agents["Qwen 3.5"]) as engine:
        _, message, result = first_step(engine)
        assert not reuses_reply(engine, agents["Qwen 3.5"], message, result, {"role": "user", "content": "Thanks"})


def test_reasoning_is_not_put_back_after_other_reasoning(agents):
    with engine_on(agents["Qwen 3.5"]) as engine:
        _, message, result = first_step(engine)
        histories = [[*QUESTION, message | {"reasoning_content": thought}, result] for thought in ("Mine", "Your")]
        answer = engine.create(messages=histories[0], tools=TOOLS, temperature=0)["choices"][0]["message"]
        later = [{"role": "assistant", "content": answer["content"]}, result]
        counts = [
            engine.create(messages=each + later, tools=TOOLS, max_tokens=1)["usage"]["prompt_tokens"]
            for each in histories
        ]
        with engine_on(agents["Qwen 3.5"], ram_bytes=0, disk_bytes=0) as stranger:
            unaided = stranger.create(messages=histories[1] + later, tools=TOOLS, max_tokens=1)["usage"][
                "prompt_tokens"
            ]
    assert counts[0] != counts[1] == unaided


def test_a_models_own_call_id_must_come_back(agents):
    with engine_on(agents["Mistral"]) as engine:
        _, message, result = first_step(engine)
        assert result["tool_call_id"] == "x7Kq2mPz9"
        renamed = message | {"tool_calls": [message["tool_calls"][0] | {"id": "toolu_1"}]}
        assert not reuses_reply(engine, agents["Mistral"], renamed, result | {"tool_call_id": "toolu_1"})


def test_private_replies_and_other_namespaces_are_not_recalled(agents, cache_dir):
    llm = cached(agents["Qwen 3.5"], {"n_ctx": 8192})
    with llamakv.Engine(llm) as engine, llm.kv.private():
        first_step(engine)
    llm.kv.flush()
    assert not list(cache_dir.glob("*/entries/reply/*"))
    lengths = []
    with engine_on(agents["Qwen 3.5"]) as engine:
        _, message, result = first_step(engine)
    del message["reasoning_content"]
    for namespace in ("", "other"):
        with engine_on(agents["Qwen 3.5"], namespace=namespace) as engine:
            lengths.append(
                engine.create(messages=[*QUESTION, message, result], tools=TOOLS, max_tokens=1)["usage"][
                    "prompt_tokens"
                ]
            )
    assert lengths[0] < lengths[1]
    llm.kv.clear()
    assert not list(cache_dir.glob("*/entries/reply/*"))
