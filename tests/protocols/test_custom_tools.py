"""A Responses custom tool's grammar is shown to the model, and a call that breaks it is an error."""

import json

import openai
import pytest
from click.testing import CliRunner

from llamakv.cli.main import main
from llamakv.output.tools import Toolset
from llamakv.output.validation import InvalidAnswerError
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.prepare import prepare
from llamakv.protocols.responses import translate_response
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests.helpers.serving import serving
from tests.helpers.support import cached
from tests.helpers.templates import template_source
from tests.tiny.agent import write_agent

EDIT = "+ a\n-\n"
EDITS = 'start: line+\nline: ("+" | "-") /(.*)/ LF\n%import common.LF'
ADDITIONS = EDITS.replace('("+" | "-")', '"+"')


def body_with(definition, syntax="lark"):
    shape = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"model": "m", "input": "Go.", "tools": [{"type": "custom", "name": "patch", "format": shape}]}


@pytest.fixture(scope="module")
def patcher(tmp_path_factory):
    call = json.dumps({"name": "patch", "arguments": {"input": EDIT}})
    path, template = tmp_path_factory.mktemp("patcher") / "patcher.gguf", template_source("Qwen-Qwen2.5-7B-Instruct")
    return write_agent(path, template, f"<tool_call>\n{call}\n</tool_call><|im_end|>")


@pytest.fixture(scope="module")
def server(patcher, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), "-m", patcher, "-t", 1) as running:
        yield running
        running.stop()


@pytest.mark.parametrize(
    ("syntax", "fitting", "broken"), [("lark", EDITS, ADDITIONS), ("regex", r"([+-].*\n)+", r"\+ a")]
)
def test_only_a_call_that_follows_the_grammar_reaches_the_client(server, syntax, fitting, broken):
    create = server.client.responses.create
    assert create(**body_with(fitting, syntax)).output[0].input == EDIT
    assert list(create(**body_with(fitting, syntax), stream=True))[-1].response.output[0].input == EDIT
    with pytest.raises(openai.BadRequestError, match=r"'patch'.*does not follow the tool") as raised:
        create(**body_with(broken, syntax))
    assert raised.value.code == "invalid_answer"
    kinds = [event.type for event in create(**body_with(broken, syntax), stream=True)]
    assert kinds[-1] == "response.failed"
    assert not [kind for kind in kinds if kind.endswith(".done")]


@pytest.mark.parametrize(
    ("definition", "syntax"),
    [("start: missing", "lark"), ("(", "regex"), ("\ud800", "regex"), ("a", "ebnf"), (1, "lark")],
)
def test_a_grammar_that_cannot_be_used_is_refused_by_its_tools_name(server, definition, syntax):
    response = server.http.post(f"{server.url}/responses", content=json.dumps(body_with(definition, syntax)))
    assert response.status_code == 400
    assert "'patch'" in response.json()["error"]["message"]


def test_the_model_sees_the_grammar_once(patcher):
    llm, body = cached(patcher, {"n_ctx": 4096}), parse_body(translate_response(body_with(EDITS)).chat_fields())
    prompt = prepare(model_of(llm), body, TemplateSettings()).requests[0].prompt
    assert llm.detokenize(prompt.tokens.tolist()).count(b"%import common.LF") == 1


def test_a_handler_of_the_models_own_is_held_to_the_grammar_too(patcher):
    def ask(definition):
        tools = Toolset.of(translate_response(body_with(definition)).fields["tools"]).as_list()
        return llm.create_chat_completion([{"role": "user", "content": "Go."}], tools=tools)

    call = {"id": "a", "type": "function", "function": {"name": "patch", "arguments": json.dumps({"input": EDIT})}}
    reply = {"choices": [{"index": 0, "message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
    llm = cached(patcher, {"chat_handler": lambda **arguments: reply})
    assert ask(EDITS)["choices"] == reply["choices"]
    with pytest.raises(InvalidAnswerError, match="does not follow"):
        ask(ADDITIONS)


def test_a_batch_fails_just_the_row_that_breaks_its_grammar(patcher):
    rows = [{"custom_id": name, "url": "/v1/responses", "body": body_with(name)} for name in (EDITS, ADDITIONS)]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    result = CliRunner().invoke(main, ["batch", "-m", str(patcher), "-t", "1"], input=lines)
    fitting, broken = result.stdout.splitlines()
    assert json.loads(fitting)["response"]["body"]["output"][0]["input"] == EDIT
    assert (result.exit_code, "does not follow" in broken) == (1, True)
