"""`llamakv.Llama` and `native_chat=True`: a chat has an engine's prompt and reply, in the `Llama`'s own context."""

import copy
import gc
import json
import weakref
from contextlib import closing

import llama_cpp
import pytest
from llama_cpp.llama_chat_format import MTMDChatHandler
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import llamakv
from llamakv.llamacpp.handle import logits_at
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.agents import ANSWER, ARGUMENTS, FAMILIES, PLAN, QUESTION, RESULT, REVIEW, TOOLS
from tests.helpers.mock_ollama import OllamaStore
from tests.helpers.support import (
    LogitSpy,
    assert_right,
    cached,
    chat_messages,
    gap,
    plain,
    random_text,
    random_tokens,
    tolerance,
)

CHAT = chat_messages(random_text(0, 300), "A question?")


def load(path, **arguments):
    return llamakv.Llama(path, **{"n_threads": 1, "n_threads_batch": 1} | arguments)


def gathered(chunks):
    """Return the message and the usage that a stream adds up to."""
    *chunks, last = chunks
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    message = {"role": "assistant"}
    message |= {name: "".join(each.get(name, "") for each in deltas) for name in ("content", "reasoning_content")}
    if parts := [call for delta in deltas for call in delta.get("tool_calls", ())]:
        arguments = "".join(part["function"]["arguments"] for part in parts)
        message["tool_calls"] = [parts[0] | {"function": parts[0]["function"] | {"arguments": arguments}}]
    return message, last["usage"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_streamed_tool_loop_goes_on_after_a_restart(tmp_path, decoded, name):
    family = FAMILIES[name]
    path = family.write(tmp_path / "agent.gguf")
    messages = [{"role": "system", "content": random_text(0, 6000)}, QUESTION[1]]
    body = {"tools": TOOLS, "temperature": 0, "chat_template_kwargs": {"enable_thinking": True}}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(load(path)) as llm:
        message, _ = gathered(llm.create_chat_completion(messages, **body))
    (call,) = message["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("weather", ARGUMENTS)
    assert message["reasoning_content"] == PLAN * family.thinks
    messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": RESULT}]
    with closing(load(path)) as llm:
        decoded.take()
        message, usage = gathered(llm.create_chat_completion(messages, **body))
        assert llm.kv.last.disk_tokens == usage["prompt_tokens_details"]["cached_tokens"]
    assert (message["content"], message["reasoning_content"]) == (ANSWER, REVIEW * family.thinks)
    assert decoded.take() - usage["completion_tokens"] <= 0.05 * usage["prompt_tokens"]


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35", "mamba"])
def test_a_chat_has_the_logits_and_the_choices_of_an_engines(models, family):
    spies = LogitSpy(), LogitSpy()
    body = {"messages": CHAT, "max_tokens": 5, "seed": 3, "temperature": 1, "n": 2, "logprobs": True}
    with closing(load(models[family], n_ctx=1024, flash_attn=False)) as llm:
        llm.create_chat_completion(chat_messages(CHAT[0]["content"], "Another?"), max_tokens=1)
        ours = llm.create_chat_completion(**body, logits_processor=spies[0].processors)
    with llamakv.Engine(cached(models[family], ram_bytes=0, disk_bytes=0)) as engine:
        theirs = engine.create(**body, logits_processor=spies[1].processors)
    assert gap(spies[0].seen[0], spies[1].seen[0]) <= tolerance(family)
    assert [each["message"] for each in ours["choices"]] == [each["message"] for each in theirs["choices"]]
    assert ours["usage"]["completion_tokens"] == sum(len(each["logprobs"]["content"]) for each in ours["choices"]) == 10


def test_labels_are_scored_as_an_engine_does_and_the_model_is_still_freed(models):
    body = {"messages": CHAT, "labels": ["ab", "cd"]}
    llm = llamakv.wrap(cached(models["dense"]), native_chat=True)
    ours = llm.create_chat_completion(**body)["choices"][0]
    *_, last = llm.create_chat_completion(**body, stream=True)
    assert llm.kv.last.cached_tokens > 300
    with llamakv.Engine(cached(models["dense"], ram_bytes=0, disk_bytes=0)) as engine:
        expected = engine.create(**body)["choices"][0]["probabilities"]
    assert ours["probabilities"] == pytest.approx(expected, abs=0.005)
    assert last["choices"][0]["probabilities"] == pytest.approx(expected, abs=0.005)
    reference = weakref.ref(llm)
    del llm
    gc.collect()
    assert reference() is None


def test_streams_read_in_turns_give_what_each_gives_alone(models):
    with closing(load(models["dense"], n_ctx=1024)) as llm:
        chats = [chat_messages(random_text(seed, 80), "Why?") for seed in (1, 2)]
        body = {"max_tokens": 12, "temperature": 0}
        alone = [llm.create_chat_completion(chat, **body)["choices"][0]["message"]["content"] for chat in chats]
        pairs = zip(*(llm.create_chat_completion(chat, **body, stream=True) for chat in chats), strict=True)
        texts = [
            "".join(each["choices"][0]["delta"].get("content", "") for each in own) for own in zip(*pairs, strict=True)
        ]
    assert texts == alone
    assert alone[0] != alone[1]


def test_warming_results_and_privacy_apply_to_it(models, decoded):
    tools = [{"function": {"parameters": {}, "name": "clock"}, "type": "function"}]
    with closing(load(models["dense"], n_ctx=2048, results=True)) as llm:
        llm.kv.warm(CHAT[:1], tools=tools)
        first = llm.create_chat_completion(CHAT, tools=tools, temperature=0, max_tokens=4)
        assert llm.kv.last.prompt_tokens - llm.kv.last.cached_tokens < 40
        decoded.take()
        assert llm.create_chat_completion(CHAT, tools=tools, temperature=0, max_tokens=4)["choices"] == first["choices"]
        assert decoded.take() == 0
        with llm.kv.private():
            llm.create_chat_completion(chat_messages("A secret of some length.", "Why?"), temperature=0, max_tokens=2)
        assert not llm.kv.forget("A secret of some length.", dry_run=True).entries


def test_an_image_is_cached_and_gives_an_engines_logits(tmp_path):
    path, projector = tiny.write_vision(tmp_path)
    parts = [
        {"type": "image_url", "image_url": {"url": tiny.image_uri((255, 0, 0))}},
        {"type": "text", "text": "What?"},
    ]
    spy = LogitSpy()
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "logits_processor": spy.processors}
    with closing(load(path, n_ctx=1024, chat_handler=MTMDChatHandler(str(projector), verbose=False))) as llm:
        with llm.kv.private(), llamakv.Engine(llm) as engine:
            engine.create(**body)
        for _ in range(2):
            llm.reset()
            llm.create_chat_completion(**body)
        assert llm.kv.last.cached_tokens == llm.kv.last.prompt_tokens - 1
    assert max(gap(spy.seen[0], each) for each in spy.seen[1:]) <= 0.01


def test_it_keeps_the_manners_of_a_plain_llama(models):
    with closing(load(models["dense"], n_ctx=512)) as llm:
        assert isinstance(llm, llama_cpp.Llama)
        unlimited = llm.create_chat_completion(CHAT, max_tokens=0, model="mine", ignore_eos=True)
        assert (unlimited["usage"]["total_tokens"], unlimited["model"]) == (512, "mine")
        assert llm.create_chat_completion_openai_v1(CHAT, max_tokens=2).usage.completion_tokens == 2
        with pytest.raises(ValueError, match=r"Requested tokens \(\d+\) exceed context window of 512"):
            llm.create_chat_completion(CHAT * 2)
        with pytest.raises(llamakv.LlamaKVError, match="set_adapters"):
            llm.create_chat_completion(CHAT, adapters={})
        schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
        with pytest.raises(llamakv.LlamaKVError, match="breaks `uniqueItems`"):
            llm.create_chat_completion(CHAT, response_format={"type": "json_object", "schema": schema})
    with pytest.raises(llamakv.LlamaKVError, match=r"missing\.gguf does not exist"):
        load("missing.gguf")


def test_it_has_the_commands_defaults_and_a_copy_has_them_too(models, own_directories, tmp_path):
    parameters = json.dumps({"temperature": 0, "num_ctx": 768, "num_predict": 3}).encode()
    OllamaStore(own_directories / "ollama").pull(
        "tiny:latest", model=models["dense"], params=parameters, system=b"Rules."
    )
    with closing(load("tiny", cache_dir=tmp_path, namespace="mine")) as llm, closing(copy.deepcopy(llm)) as twin:
        for each in (llm, twin):
            assert (each.n_ctx(), each.context_params.flash_attn_type, each.verbose) == (768, 1, False)
            assert (model_of(each).settings.cache_dir, model_of(each).settings.namespace) == (tmp_path, "mine")
            assert each("Once")["choices"] == llm.create_completion("Once", temperature=0, max_tokens=3)["choices"]
            assert each("Once", None, 5)["usage"]["completion_tokens"] == 5
            each.create_chat_completion([{"role": "user", "content": "Hi"}], reasoning_effort="low")
            assert b"Rules." in each.detokenize(each.input_ids[: each.n_tokens].tolist())


def test_a_chat_handler_that_was_asked_for_still_answers(models):
    def handler(**arguments):
        return {"choices": [], "asked": arguments["messages"]}

    with closing(load(models["dense"], n_ctx=256, chat_handler=handler)) as llm:
        assert llm.create_chat_completion(CHAT)["asked"] == CHAT


def test_a_program_can_rewind_past_a_sliding_window_as_on_a_plain_llama(models):
    def after_rewind(llm):
        llm.eval(random_tokens(0, 700))
        llm.n_tokens = 100
        llm.eval([65])
        return logits_at(llm.ctx, -1, llm.n_vocab()).copy()

    with closing(load(models["swa"], n_ctx=1024, n_ubatch=64)) as llm:
        assert gap(after_rewind(llm), after_rewind(plain(models["swa"], n_ubatch=64))) <= tolerance("swa")


@pytest.mark.parametrize("flash_attn", [True, False])
def test_it_goes_on_with_the_state_cache_that_a_plain_llama_has_filled(models, flash_attn):
    earlier, prompt = plain(models["dense"], n_ctx=256), random_tokens(0, 400)
    earlier.set_cache(llama_cpp.LlamaRAMCache())
    earlier(prompt[:100], max_tokens=1)
    with closing(load(models["dense"], n_ctx=1024, flash_attn=flash_attn)) as llm:
        llm.set_cache(earlier.cache)
        assert_right(llm, plain(models["dense"]), prompt)
        assert llm.kv.last.cached_tokens == (0 if flash_attn else 100)


def test_a_draft_model_serves_the_whole_context(models):
    with closing(load(models["dense"], n_ctx=1024, draft_model=LlamaPromptLookupDecoding())) as llm:
        assert_right(llm, plain(models["dense"]), random_tokens(0, 600), max_tokens=4)


def test_an_adapter_that_does_not_load_is_refused(models, adapters):
    with pytest.raises(llamakv.LlamaKVError, match=r"adapter missing\.gguf does not exist"):
        load(models["dense"], n_ctx=256, lora_path="missing.gguf")
    with pytest.raises(llamakv.LlamaKVError, match="is not a LoRA adapter for this model"):
        load(models["mamba"], n_ctx=256, lora_path=adapters["a"])


def test_a_copy_has_the_chat_format_that_was_set_after_loading(models):
    with closing(load(models["dense"], n_ctx=512)) as llm:
        llm.chat_format = "alpaca"
        with closing(copy.deepcopy(llm)) as twin:
            assert_right(twin, plain(models["dense"], chat_format="alpaca"), CHAT)


def test_a_reply_of_the_openai_method_can_go_back_into_the_messages(models):
    with closing(load(models["dense"], n_ctx=512)) as llm:
        reply = llm.create_chat_completion_openai_v1(CHAT, max_tokens=3, grammar='root ::= "abc"').choices[0].message
        question = {"role": "user", "content": "Why?"}
        assert_right(llm, plain(models["dense"]), [*CHAT, reply, question])


def test_an_embedding_is_pooled_over_all_that_n_batch_lets_in(models):
    llama = {"embedding": True, "pooling_type": llama_cpp.LLAMA_POOLING_TYPE_MEAN, "n_batch": 1024}
    text = random_text(0, 600)
    with closing(load(models["dense"], n_ctx=1024, **llama)) as llm:
        assert llm.embed(text) == pytest.approx(plain(models["dense"], n_ubatch=1024, **llama).embed(text), abs=0.01)
