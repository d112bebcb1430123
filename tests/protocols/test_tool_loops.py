"""The `openai` client runs a tool loop on each family, and no step decodes the prompt before it again."""

import json
from contextlib import closing, contextmanager

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import llamakv
from tests.helpers.agents import ANSWER, ARGUMENTS, FAMILIES, PLAN, QUESTION, RESULT, REVIEW, TOOLS
from tests.helpers.serving import serving
from tests.helpers.support import cached

# A template may write the opening of an earlier reply otherwise. These models take a token for each letter.
MOST_OPENING_TOKENS = 12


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


def test_the_openai_client_runs_a_loop_on_every_family_also_across_a_restart(agents, tmp_path, long_mode):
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
        assert usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - MOST_OPENING_TOKENS, name

    with serving(tmp_path, *flags) as server:
        # Each case says whether it streams, and whether the server restarts in its middle.
        halves = ([(False, False), (True, True)], [(True, False), (False, True)])
        for index, name in enumerate(FAMILIES):
            for stream, restarts in halves[0] + halves[1] if long_mode else halves[index % 2]:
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
                if restarts:
                    waiting.append((name, stream, first, messages))
                else:
                    finish(server.client, name, stream, first, messages)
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


def prompt_of(engine, *messages):
    seen = []

    def keep_tokens(tokens, logits):
        seen.append(tokens.tolist())
        return logits

    engine.create(messages=[*QUESTION, *messages], tools=TOOLS, max_tokens=1, logits_processor=[keep_tokens])
    return seen[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_next_prompt_does_not_depend_on_the_cache(agents, name):
    """These models sample longer tokens than text is split into, and space their JSON unlike any template."""
    with engine_on(agents[name]) as engine, engine_on(agents[name], ram_bytes=0, disk_bytes=0) as uncached:
        _, message, result = first_step(engine)
        without_reasoning = {field: value for field, value in message.items() if field != "reasoning_content"}
        for reply in (message, without_reasoning):
            assert prompt_of(engine, reply, result) == prompt_of(uncached, reply, result)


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


def test_a_models_own_call_id_comes_back(agents):
    with engine_on(agents["Mistral"]) as engine:
        _, _, result = first_step(engine)
    assert result["tool_call_id"] == "x7Kq2mPz9"
