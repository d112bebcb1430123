"""What one namespace has had compiled saves another no work, and so tells it nothing."""

import gc
import re
import weakref
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import llguidance
import pytest
import regex
from llama_cpp.llama_chat_format import MTMDChatHandler

import llamakv
from llamakv.cache import namespaces as memos
from llamakv.cache.namespaces import compiled, memoized, memos_of, salted
from llamakv.output import schemas
from llamakv.output import validation as validating
from llamakv.prompt.template import ChatTemplate
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.prepare import prepare
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.agents import FAMILIES, QUESTION, TOOLS
from tests.helpers.schemas import holding
from tests.helpers.support import cached

SCHEMA = {"type": "json_schema", "schema": holding({"type": "string", "pattern": "^[a-c]{2}$"})}
BODIES = {
    "schema": {"response_format": SCHEMA},
    "tools": {"tools": TOOLS, "tool_choice": "required"},
    "variables": {"chat_template_kwargs": {"project": "Bluebird"}},
    "labels": {"labels": ["merger", "layoff"]},
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return FAMILIES["Qwen 3.5"].write(tmp_path_factory.mktemp("agent") / "agent.gguf")


class Result:
    pass


def test_no_namespace_gets_or_evicts_the_results_of_another_key():
    make = memoized(2)(lambda text: Result())
    with memos_of("key a"):
        first = make("secret")
    with memos_of("key b"):
        assert make("secret") is not first
        for number in range(50):
            make(number)
    with memos_of(salted("key a", "salt")):
        assert make("secret") is not first
    with memos_of("key a"):
        assert make("secret") is first


def test_salts_take_no_more_memory_than_their_key():
    make, alive = memoized(4)(lambda text: Result()), weakref.WeakSet()
    for salt in range(3000):
        with memos_of(salted("key a", str(salt))):
            alive.add(make("text"))
    gc.collect()
    assert len(alive) == 4


def test_the_cache_of_regex_is_not_shared_either():
    with memos_of("key a"):
        first = compiled("(?i)secret", 0)
    with memos_of("key b"):
        assert compiled("(?i)secret", 0) is not first
    assert first.fullmatch("SECRET")
    assert regex.compile("(?i)secret") is not first


@pytest.mark.parametrize("kind", BODIES)
def test_a_request_takes_as_much_work_after_another_namespace_has_sent_it(agent, monkeypatch, kind):
    work = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: work.update([name]) or real(*given, **named))

    def work_of(namespace, salt=None):
        work.clear()
        body = parse_body({"messages": QUESTION, "cache_salt": salt} | BODIES[kind])
        prepare(model_of(llm), body, TemplateSettings(), f"{kind} {namespace}")
        return dict(work)

    with closing(cached(agent, {"n_ctx": 4096})) as llm:
        work_of("the first, which pays for imports")
        for owner, name in (
            (ChatTemplate, "render"),
            (schemas, "_without_annotations"),
            (validating, "checked_schema"),
            (llguidance, "LLParserLimits"),
            (type(llm), "tokenize"),
        ):
            count(owner, name)
        first, again = work_of("key a"), work_of("key a")
        assert sum(again.values()) < sum(first.values())
        assert work_of("key b") == work_of("key a", "salt") == first


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["engine", "own handler", "wrapped"])
def test_a_reply_is_guided_read_and_checked_with_its_namespaces_memos(agent, monkeypatch, path, stream):
    class Spy:
        set, reset = memos._client.set, memos._client.reset

        def get(self):
            client = real.get()
            used.add(client)
            return client

    used, real = set(), memos._client
    llama = {"n_ctx": 4096} | ({"chat_format": "chatml-function-calling"} if path == "own handler" else {})
    short = {"type": "json_schema", "schema": holding({"const": "a", "pattern": "a"})}
    bodies = [{"response_format": short, "chat_template_kwargs": {"enable_thinking": False}}, {"tools": TOOLS}]
    if path != "engine":
        bodies = [{"response_format": short}]
    salt = None if path == "wrapped" else "salt"
    with closing(cached(agent, llama, namespace="key a")) as llm, llamakv.Engine(llm) as engine:
        create = llm.create_chat_completion if path == "wrapped" else partial(engine.create, cache_salt=salt)
        monkeypatch.setattr(memos, "_client", Spy())
        for body in bodies:
            list(create(messages=QUESTION[1:], max_tokens=200, stream=stream, **body))
    assert used == {memos._client_in(salted("key a", salt))}


def test_prompts_share_an_images_pixels_only_within_a_namespace(tmp_path):
    def chunks(namespace):
        request = prepare(model_of(llm), body, TemplateSettings(), namespace).requests[0]
        return set(request.prompt.media.values())

    vision, projector = tiny.write_vision(tmp_path)
    content = [{"type": "image_url", "image_url": {"url": tiny.image_uri((0, 255, 0))}}, {"type": "text", "text": "Hi"}]
    body = parse_body({"messages": [{"role": "user", "content": content}]})
    with closing(cached(vision, {"chat_handler": MTMDChatHandler(str(projector), verbose=False)})) as llm:
        first = chunks("key a")
        assert chunks("key a") == first
        assert first
        assert not first & chunks("key b")


def test_code_that_reads_requests_has_no_shared_memo_but_these():
    root = Path(llamakv.__file__).parent
    files = [
        path
        for folder in ("protocols", "prompt", "output", "engine", "client", "server")
        for path in (root / folder).rglob("*.py")
    ]
    memo = re.compile(r"functools\.(?:lru_)?cache\b(?:\([^)]*\))?\s*(?:def |\()([\w.]+)")
    found = {name for path in [*files, root / "llamacpp/guidance.py"] for name in memo.findall(path.read_text())}
    # These are keyed by the model, its template or a draft of JSON Schema, except for one that lasts a single prompt.
    of_templates = {"ChatTemplate", "_handler", "_warn_of_chatml", "_warn_of_llama_2"}
    assert found == of_templates | {"self._new_escaper", "_extended", "tokenize"}
