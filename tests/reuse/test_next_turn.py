"""After a reply, an engine prefills the next turn's opening, and gives way to any request that comes."""

import time
from contextlib import closing, nullcontext

import pytest

import llamakv
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.engine.scheduler import Scheduler
from llamakv.llamacpp.prompts import Prompt
from llamakv.request import IdleWork, Request
from llamakv.reuse.next_turn import NextTurns
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.client.test_engine import Stepper
from tests.helpers.agents import FAMILIES, QUESTION, RESULT, TOOLS
from tests.helpers.serving import serving
from tests.helpers.support import LogitSpy, cached, chat_messages, fresh_logits, gap, plain, random_tokens, tolerance
from tests.helpers.traces import holders

# Like a template that drops reasoning, this writes an earlier reply otherwise than the model did.
REWRITING = tiny.CHATML_TEMPLATE.replace(
    "{{ message['content'] }}", "{{ '>' if message['role'] == 'assistant' }}{{ message['content'] }}"
)
FIRST = chat_messages("Be brief.", "The secret is 7391. Why?")
REPLY = {"max_tokens": 40, "temperature": 0, "grammar": "root ::= [a-z]{40}"}
# The question, the end of its message, and the opening of the reply, at a token for each byte.
NEW_TOKENS = len("And?>\n<assistant\n")


def settle(engine):
    next_turns = engine._responder.next_turns
    if thread := next_turns and next_turns.thread:
        thread.join(30)
        assert not thread.is_alive()


def uncached(completion):
    return completion["usage"]["prompt_tokens"] - completion["usage"]["prompt_tokens_details"]["cached_tokens"]


def second_turn(first):
    return [*FIRST, first["choices"][0]["message"], {"role": "user", "content": "And?"}]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_next_turn_decodes_only_its_question_and_is_right(models, decoded, family):
    spy, path = LogitSpy(), models[family]
    with closing(cached(path, {"swa_full": False})) as llm, llamakv.Engine(llm, chat_template=REWRITING) as engine:
        messages = second_turn(engine.create(messages=FIRST, **REPLY))
        settle(engine)
        decoded.take()
        engine.create(messages=messages, max_tokens=1, logits_processor=spy.processors)
        assert decoded.take() == NEW_TOKENS
    messages[2] = messages[2] | {"content": ">" + messages[2]["content"]}
    assert gap(spy.seen[0], fresh_logits(plain(path), messages)) <= tolerance(family)


@pytest.mark.parametrize("sends_reasoning", [True, False])
@pytest.mark.parametrize("name", ["Qwen 3", "Qwen 3.5", "Llama 3", "Gemma 4", "gpt-oss", "GLM", "Mistral"])
def test_a_tool_loop_decodes_little_more_than_each_result(tmp_path, name, sends_reasoning):
    path = FAMILIES[name].write(tmp_path / "model.gguf")
    with closing(cached(path, {"n_ctx": 4096})) as llm, llamakv.Engine(llm, reasoning="on") as engine:
        reply = engine.create(messages=QUESTION, tools=TOOLS, temperature=0)["choices"][0]["message"]
        settle(engine)
        if not sends_reasoning:
            reply.pop("reasoning_content", None)
        messages = [*QUESTION, reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": RESULT}]
        llm.kv.flush()
        found = llm.kv.explain(messages, tools=TOOLS)
        prompt = engine.create(messages=messages, tools=TOOLS, temperature=0)
    # What is left is the result, what follows it, and at most the few tokens that are not worth prefilling.
    assert uncached(prompt) <= len(RESULT.encode()) + 45
    assert found.cached_tokens == prompt["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("case", ["off", "private", "seed", "plain template"])
def test_where_there_is_no_idle_work(models, decoded, case):
    template = None if case == "plain template" else REWRITING
    with closing(cached(models["dense"])) as llm:
        with llamakv.Engine(llm, chat_template=template, idle_work=case != "off") as engine:
            with llm.kv.private() if case == "private" else nullcontext():
                first = engine.create(messages=FIRST, seed=1 if case == "seed" else None, **REPLY)
            settle(engine)
        assert decoded.take() == first["usage"]["total_tokens"] - 1


def test_idle_work_keeps_to_its_namespace_and_counts_as_no_use(models):
    with closing(cached(models["dense"])) as llm, llamakv.Engine(llm, chat_template=REWRITING) as engine:
        messages = second_turn(engine.create(messages=FIRST, cache_salt="alice", **REPLY))
        settle(engine)
        assert (llm.kv.stats().calls, {line.hits for line in llm.kv.ls()}) == (1, {0})
        other = engine.create(messages=messages, max_tokens=1)
        assert uncached(other) == other["usage"]["prompt_tokens"]
        assert uncached(engine.create(messages=messages, max_tokens=1, cache_salt="alice")) == NEW_TOKENS


def test_a_text_that_is_forgotten_before_the_idle_work_stays_forgotten(models, cache_dir, monkeypatch):
    prefill = NextTurns._prefill

    def forget_first(self, *arguments):
        llm.kv.flush()
        llamakv.CacheDirectory().forget("7391")
        return prefill(self, *arguments)

    monkeypatch.setattr(NextTurns, "_prefill", forget_first)
    with closing(cached(models["dense"])) as llm, llamakv.Engine(llm, chat_template=REWRITING) as engine:
        engine.create(messages=FIRST, **REPLY)
        settle(engine)
    assert holders(cache_dir, "7391") == []


def add_idle(engine, tokens, follows=()):
    request = Request(Prompt(as_tokens(tokens)), 0, [], "", idle=IdleWork(as_tokens(follows)))
    engine.scheduler.add(request)
    engine.events[request] = []
    return request


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "exact"])
def test_a_request_aborts_the_step_of_idle_work_and_leaves_no_wrong_kv(models, decoded, monkeypatch, caplog, family):
    path, tokens, spies = models[family.replace("exact", "dense")], random_tokens(0, 200), (LogitSpy(), LogitSpy())
    llama = {"n_ubatch": 64} | ({} if family == "exact" else {"swa_full": False})
    with closing(cached(path, llama, exact=family == "exact")) as llm:
        engine = Stepper(llm)
        idle = add_idle(engine, tokens)
        engine.step()
        decoded.take()
        # The request comes when the step has been through some of the model's operations.
        asked = iter(range(1000))
        monkeypatch.setattr(Scheduler, "_is_interrupted", property(lambda self: next(asked) >= 12), raising=False)
        engine.step()
        assert (engine.ending(idle).finish_reason, decoded.take(), next(asked)) == ("cancelled", 0, 13)
        monkeypatch.delattr(Scheduler, "_is_interrupted")
        prompts = (random_tokens(1, 50), tokens)
        for prompt, spy in zip(prompts, spies, strict=True):
            engine.add(prompt=prompt, max_tokens=1, logits_processor=spy.processors)
        engine.finish()
    for prompt, spy in zip(prompts, spies, strict=True):
        assert gap(spy.seen[0], fresh_logits(plain(path), prompt)) <= tolerance(family)
    assert not caplog.records


def test_only_a_request_that_does_not_need_its_tokens_interrupts_idle_work(models):
    with closing(cached(models["dense"], {"n_ubatch": 64})) as llm:
        engine, tokens = Stepper(llm), random_tokens(0, 300)
        idle = add_idle(engine, tokens)
        for prompt, is_interrupted in (([*tokens, 70], False), ([70], True)):
            engine.scheduler.interrupt_idle_work([Request(Prompt(as_tokens(prompt)), 1, [], "")])
            engine.step()
            assert (engine.ending(idle) is not None) == is_interrupted
        request = engine.add(prompt=[70], max_tokens=5)
        late = add_idle(engine, tokens)
        engine.finish()
        assert [engine.ending(each).finish_reason for each in (late, request)] == ["cancelled", "length"]


@pytest.mark.parametrize(("length", "is_done"), [(200, True), (800, False)])
def test_idle_work_pushes_no_other_conversation_out_of_the_context(models, decoded, length, is_done):
    with closing(cached(models["dense"], {"flash_attn": True}, ram_bytes=0, disk_bytes=0)) as llm:
        engine, own, other = Stepper(llm, parallel=1), random_tokens(0, 100), random_tokens(1, 500)
        for prompt in (other, own):
            engine.add(prompt=prompt, max_tokens=5)
            engine.finish()
        decoded.take()
        add_idle(engine, own + random_tokens(2, length), follows=own)
        engine.finish()
        assert decoded.take() == (length if is_done else 0)
        engine.add(prompt=[*other, 70], max_tokens=1)
        engine.finish()
        assert decoded.take() == 1
        assert model_of(llm).has_open_context


@pytest.mark.parametrize("flags", [(), ("--no-idle-work",)])
def test_the_server_does_it_for_an_anthropic_client_unless_told_not_to(models, tmp_path, flags):
    (tmp_path / "template").write_text(REWRITING)
    (tmp_path / "grammar").write_text(REPLY["grammar"])
    model = ("-m", models["dense"], "-t", 1, "--chat-template-file", tmp_path / "template")
    with serving(tmp_path, *model, "--grammar-file", tmp_path / "grammar", *flags) as server:
        body = {"model": "m", "max_tokens": 40, "messages": FIRST[1:]}
        first = server.anthropic.messages.create(**body)
        deadline = time.monotonic() + (0.5 if flags else 20)
        while len(list(tmp_path.glob("cache/*/entries/segment/*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        body["messages"] = [
            *FIRST[1:],
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": "And?"},
        ]
        assert (server.anthropic.messages.create(**body).usage.input_tokens == NEW_TOKENS) != bool(flags)
        server.stop()
