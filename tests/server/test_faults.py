"""An engine that fails is replaced, and the server tells its own faults from a client's."""

import time

import openai
import pytest

import llamakv
from llamakv.engine.scheduler import Scheduler
from tests.helpers.serving import serving
from tests.helpers.support import cached, random_text

GREEDY = {"temperature": 0, "max_tokens": 6}
HI = [{"role": "user", "content": "Hi"}]
# Runs in the server. Each of these functions raises a ValueError while a file of its name exists.
SETUP = """
import os
from llamakv.client import engine
from llamakv.engine import loop
from llamakv.engine.scheduler import Scheduler
from llamakv.server import dispatch

def break_on_demand(owner, name):
    sound = getattr(owner, name)
    def broken(*arguments, **options):
        if os.path.exists(os.path.join(os.environ["FAULTS"], name)):
            raise ValueError(f"a private detail of {name}")
        return sound(*arguments, **options)
    setattr(owner, name, broken)

for owner, name in [(Scheduler, "step"), (Scheduler, "__init__"), (engine, "prepare"), (dispatch, "parse_body")]:
    break_on_demand(owner, name)
loop._RESTART_SECONDS = 0.05
"""


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with serving(folder, "-m", models["dense"], "-t", 1, "--embeddings", setup=SETUP, FAULTS=str(folder)) as running:
        running.faults = folder
        yield running


def complete(server, prompt="Hi"):
    return server.client.completions.create(model="dense", prompt=prompt, **GREEDY)


def health(server):
    return server.http.get(f"{server.root}/health").status_code


@pytest.mark.parametrize("method", ["add", "step", "_execute", "_hand_in_counts"])
def test_an_engine_goes_on_after_an_unexpected_exception(models, monkeypatch, caplog, method):
    def fail(*arguments):
        raise KeyError("unexpected")

    llm, prompt = cached(models["dense"]), random_text(0, 300)
    with llamakv.Engine(llm) as engine:
        before = engine.create(prompt=prompt, **GREEDY)
        for _ in range(2):
            with monkeypatch.context() as patch:
                patch.setattr(Scheduler, method, fail)
                with pytest.raises(llamakv.LlamaKVError, match="the engine failed"):
                    engine.create(prompt="Other", n=2, **GREEDY)
            after = engine.create(prompt=prompt, **GREEDY)
            assert after["choices"] == before["choices"]
            assert after["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) - 1
    assert "KeyError: 'unexpected'" in caplog.text


def test_health_fails_while_there_is_no_engine_and_recovers_without_a_request(server):
    text = complete(server).choices[0].text
    for name in ("step", "__init__"):
        (server.faults / name).touch()
    with pytest.raises(openai.InternalServerError, match="the engine failed before"):
        complete(server)
    assert health(server) == 503
    with pytest.raises(openai.InternalServerError, match="cannot start again"):
        complete(server)
    for name in ("step", "__init__"):
        (server.faults / name).unlink()
    deadline = time.monotonic() + 60
    while health(server) != 200:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert complete(server).choices[0].text == text
    assert server.log.read_text().count("cannot start a new engine") == 1


@pytest.mark.parametrize("place", ["prepare", "parse_body"])
@pytest.mark.parametrize("stream", [False, True])
def test_an_internal_value_error_is_a_logged_500(server, place, stream):
    bodies = {"chat/completions": {"messages": HI}, "messages": {"messages": HI}, "responses": {"input": "Hi"}}
    logged = server.log.read_text().count(f"ValueError: a private detail of {place}")
    (server.faults / place).touch()
    try:
        for route, body in bodies.items():
            response = server.http.post(f"{server.url}/{route}", json=body | {"stream": stream})
            assert response.status_code == 500
            assert response.json()["error"]["message"] == "the server failed with ValueError; its log says why"
    finally:
        (server.faults / place).unlink()
    assert server.log.read_text().count(f"ValueError: a private detail of {place}") == logged + len(bodies)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("extras/tokenize", r'{"input": "\ud800"}'),
        ("v1/embeddings", r'{"input": ["a", "\ud800"]}'),
        ("v1/completions", r'{"prompt": "\ud800"}'),
        ("v1/messages/count_tokens", r'{"messages": [{"role": "user", "content": "\ud800"}]}'),
    ],
)
def test_text_that_is_not_unicode_is_still_the_clients_fault(server, route, body):
    response = server.http.post(f"{server.root}/{route}", content=body)
    assert (response.status_code, "surrogate" in response.text) == (400, True)


def test_only_a_handlers_own_value_error_is_taken_for_a_refusal(models, monkeypatch):
    def handler(llama, messages, **arguments):
        if messages[0]["content"] == "Refuse":
            raise ValueError("not this one")
        return llama.create_completion("Hi", max_tokens=1)

    with llamakv.Engine(cached(models["dense"], {"chat_handler": handler})) as engine:
        with pytest.raises(llamakv.LlamaKVError, match="not this one"):
            engine.create(messages=[{"role": "user", "content": "Refuse"}])
        monkeypatch.setattr("llamakv.wrapper.completion.Detokenizer", int)  # With those arguments it raises.
        with pytest.raises(ValueError, match="base must be") as raised:
            engine.create(messages=HI)
        assert not isinstance(raised.value, llamakv.LlamaKVError)
