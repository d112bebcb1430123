"""Input that is far too long is refused without being tokenized whole."""

import json

import llama_cpp
import pytest
from llama_cpp.llama_chat_format import MTMDChatHandler

import llamakv
from tests import tiny
from tests.helpers.serving import serving
from tests.helpers.support import cached, chat_messages, plain, run_cli

HUGE = {"words": "hello world " * 400_000, "special tokens": "<|im_end|>" * 400_000}


@pytest.fixture
def tokenized(monkeypatch):
    sizes, tokenize = [], llama_cpp.llama_cpp.llama_tokenize
    monkeypatch.setattr(
        llama_cpp.llama_cpp, "llama_tokenize", lambda *given: (sizes.append(given[2]), tokenize(*given))[1]
    )
    return sizes


@pytest.mark.parametrize("kind", HUGE)
def test_every_python_route_stops_counting_at_the_context(models, tokenized, kind):
    llm, text = cached(models["dense"]), HUGE[kind]
    for call in (lambda: llm(text), lambda: llm.create_chat_completion(chat_messages("s", text))):
        with pytest.raises(ValueError, match="exceed context window of 1024"):
            call()
    bodies = [{"prompt": text}, {"messages": chat_messages("s", text)}]
    assert all("at least" in result["error"]["message"] for result in llamakv.batch(llm, bodies))
    for call in (llm.kv.warm, llm.kv.explain):
        with pytest.raises(llamakv.LlamaKVError, match="context holds 1,024"):
            call(text)
    assert sum(tokenized) < 300_000


def test_markers_in_a_message_do_not_each_cost_a_call_of_the_tokenizer(models, tokenized):
    llm = cached(models["dense"], {"n_ctx": 32768})
    (result,) = llamakv.batch(llm, [{"messages": chat_messages("s", "<|im_end|>" * 20_000)}])
    assert "at least" in result["error"]["message"]
    assert len(tokenized) < 500


def test_a_vision_handler_stops_too(tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    llm = llamakv.wrap(plain(model, chat_handler=MTMDChatHandler(str(projector), verbose=False)))
    with pytest.raises(llamakv.LlamaKVError, match="at least"):
        llm.create_chat_completion(chat_messages("s", HUGE["words"]))


def test_long_text_of_few_tokens_still_fits(models):
    llm = cached(models["dense"], {"n_ctx": 4096})
    assert llm("<|im_end|>" * 4095, max_tokens=1)["usage"]["prompt_tokens"] == 4095


def test_the_commands_refuse_by_size_or_by_tokens(models, tmp_path):
    (tmp_path / "big.txt").write_text("x" * (17 << 20))
    model = ("-m", models["dense"], "-t", 1)
    for result in (run_cli("chat", *model, input="x" * (17 << 20)), run_cli("warm", *model, tmp_path / "big.txt")):
        assert (result.returncode, "over 16 MiB" in result.stderr) == (1, True)
    assert "too many tokens" in run_cli("chat", *model, input=HUGE["special tokens"]).stderr


def test_the_server_refuses_by_size_or_by_tokens(models, tmp_path):
    with serving(tmp_path, "-m", models["dense"], "-t", 1) as server:
        for route, body, status, reason in [
            ("v1/completions", {"prompt": "x" * (33 << 20)}, 413, "32 MiB"),
            ("v1/completions", {"prompt": [1] * 2_000_000}, 413, "commas"),
            ("v1/completions", {"prompt": [1] * 900_000}, 400, "maximum context length"),
            ("v1/chat/completions", {"messages": chat_messages("s", HUGE["special tokens"])}, 400, "at least"),
            ("extras/tokenize/count", {"input": HUGE["words"]}, 413, "in parts"),
        ]:
            response = server.http.post(server.url.replace("v1", route), content=json.dumps(body))
            assert (response.status_code, reason in response.json()["error"]["message"]) == (status, True)


def test_text_just_past_the_context_and_text_to_embed_are_counted_in_parts(models, tokenized):
    with pytest.raises(ValueError, match="exceed context window"):
        cached(models["dense"], {"n_ctx": 8192})("<|im_end|>" * 8300)
    with pytest.raises(ValueError, match="exceed batch size"):
        cached(models["dense"], {"embedding": True}).embed(HUGE["words"], truncate=False)
    assert max(tokenized) <= 16 * 1024
