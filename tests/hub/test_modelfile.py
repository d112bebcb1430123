"""An Ollama model runs with its Modelfile's lines, in every command, below the flags and a request's fields."""

import json
import os
import re

import openai
import pytest
from click.testing import CliRunner

from llamakv.cli.main import main
from llamakv.hub import ollama
from llamakv.settings import Modelfile
from tests import tiny
from tests.cache.test_commands import cli
from tests.chat.test_chat import latest, reused, text_of
from tests.helpers.mock_ollama import LIBRARY, OllamaStore
from tests.helpers.serving import serving
from tests.helpers.support import chat_messages, plain, random_text

PERSONA = random_text(0, 300)
HI = [{"role": "user", "content": "Hi"}]
SAMPLING = {"temperature": 1.5, "top_k": 9, "repeat_penalty": 2.0, "seed": 7}
GO_TEMPLATE = b"[INST] {{ .System }} {{ .Prompt }} [/INST]"


def as_json(value):
    return json.dumps(value).encode()


@pytest.fixture
def store(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = OllamaStore(os.environ["OLLAMA_MODELS"])
    parameters = SAMPLING | {"repeat_last_n": 3, "num_predict": 24, "num_ctx": 512, "num_keep": 4}
    layers = {"system": PERSONA.encode(), "params": as_json(parameters), "template": GO_TEMPLATE}
    store.pull("persona:latest", model=models["dense"], **layers)
    return store


@pytest.fixture
def expected(models):
    def reply(messages, **changes):
        llm = plain(models["dense"], flash_attn=True, last_n_tokens_size=3)
        return text_of(llm.create_chat_completion(messages, **SAMPLING | {"max_tokens": 24} | changes))

    return reply


def chat(*arguments):
    return cli("chat", "-t", 1, "--json", *arguments)


def test_chat_has_its_system_message_sampling_and_context_below_the_flags(store, expected):
    assert text_of(chat("-m", "persona", "Hi")) == expected(chat_messages(PERSONA, "Hi"))
    flags = ["--system", "Be brief.", "--temp", 0, "-n", 30, "-c", 1024]
    reply = expected(chat_messages("Be brief.", "Hi"), temperature=0, max_tokens=30)
    assert text_of(chat("-m", "persona", *flags, "Hi")) == reply
    assert latest().turns[0].context_tokens == 1024


def test_batch_has_them_below_a_rows_fields(store, expected):
    rows = [{"messages": HI}, {"messages": chat_messages("Be brief.", "Hi"), "seed": 8}, {"prompt": "x" * 600}]
    with open("in.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    result = CliRunner().invoke(main, ["batch", "-m", "persona", "-t", "1", "in.jsonl"])
    first, second, third = result.stdout.splitlines()
    assert json.dumps(expected(chat_messages(PERSONA, "Hi"))) in first
    assert json.dumps(expected(chat_messages("Be brief.", "Hi"), seed=8)) in second
    assert "context holds 512" in third


def test_a_job_does_not_go_on_under_another_modelfile(store, models):
    job = ["batch", "-m", "persona", "-t", 1, "-n", 2, "-o", "out.jsonl"]
    cli(*job, stdin="Hi\n")
    store.pull("persona:latest", model=models["dense"], system=b"Someone else.")
    assert "Modelfile changed" in cli(*job, stdin="Hi\nMore\n", code=1)


def test_a_batchs_results_name_the_model_that_answered(store):
    bodies = {"chat/completions": {"messages": HI}, "completions": {"prompt": "Hi"}, "responses": {"input": "Hi"}}
    rows = [{"custom_id": url, "url": f"/v1/{url}", "body": body | {"model": "other"}} for url, body in bodies.items()]
    lines = cli("batch", "-m", "persona", "-t", 1, "-n", 2, stdin="\n".join(map(json.dumps, rows))).splitlines()
    assert [json.loads(line)["response"]["body"]["model"] for line in lines] == ["persona:latest"] * 3


def test_its_token_limit_gives_way_to_the_flag_and_to_a_job_that_was_begun_without_it(store, tmp_path):
    def generated(*flags):
        result = CliRunner().invoke(main, ["batch", "-m", "persona", "-t", "1", "in.jsonl", "-o", "out.jsonl", *flags])
        assert result.exit_code == 0, result.output
        return int(re.search(r"(\d+) generated", result.stderr)[1])

    row = json.dumps({"prompt": "Hi", "ignore_eos": True}) + "\n"
    (tmp_path / "in.jsonl").write_text(row)
    assert [generated(), generated("-n", "30")] == [24, 30]
    to_the_contexts_end = generated("-n", "1024", "--overwrite")
    (tmp_path / "in.jsonl").write_text(2 * row)
    assert generated() == to_the_contexts_end > 500


def test_warm_and_explain_see_the_prompt_that_chat_sends(store, tmp_path):
    (tmp_path / "notes.txt").write_text("Some notes.")
    cli("warm", "-m", "persona", "-t", 1, "-f", "notes.txt")
    assert cli("explain", "-m", "persona", "--json", "-f", "notes.txt", "Why?")["cached_tokens"] > len(PERSONA)
    assert reused(chat("-m", "persona", "-f", "notes.txt", "Why?")) > len(PERSONA)


def test_the_server_has_them_below_its_flags_and_a_requests_fields(store, expected, tmp_path):
    def reply(**fields):
        return server.client.chat.completions.create(model="persona", **fields).choices[0].message.content

    with serving(tmp_path, "-m", "persona", "-t", 1, "--top-k", 5) as server:
        assert reply(messages=HI) == expected(chat_messages(PERSONA, "Hi"), top_k=5)
        own = chat_messages("Be brief.", "Hi")
        assert reply(messages=own, seed=8, max_tokens=30) == expected(own, top_k=5, seed=8, max_tokens=30)
        assert server.anthropic.messages.count_tokens(model="persona", messages=HI).input_tokens > len(PERSONA)
        with pytest.raises(openai.BadRequestError, match="512 tokens"):
            server.client.completions.create(model="persona", prompt="x" * 600)


def test_its_token_limit_does_not_lift_the_servers_cap(store, tmp_path):
    with serving(tmp_path, "-m", "persona", "-t", 1, "-n", 5) as server:
        assert server.client.chat.completions.create(model="persona", messages=HI).usage.completion_tokens == 5


def test_its_stop_strings_end_a_reply_unless_others_are_given(store, tmp_path):
    script = tiny.write_scripted(tmp_path / "m.gguf", [b"One.", b" User:", b" two", b" END", b" three"])
    store.pull("stops:latest", model=script, params=as_json({"stop": ["Never", " User:"], "temperature": 0}))
    assert text_of(chat("-m", "stops", "Hi")) == "One."
    assert text_of(chat("-m", "stops", "--stop", " END", "Hi")) == "One. User: two"


def test_a_stop_string_that_is_a_control_token_ends_a_reply(store, tmp_path):
    script = tiny.write_scripted(tmp_path / "m.gguf", [b"One.", (tiny.IM_START,), b" two"])
    store.pull("stops:latest", model=script, params=as_json({"stop": ["<|im_start|>"]}))
    assert text_of(chat("-m", script, "--temp", 0, "Hi")) == "One. two"
    assert text_of(chat("-m", "stops", "--temp", 0, "Hi")) == "One."


def test_its_examples_follow_the_system_message_and_stay_text(store, models):
    examples = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    store.pull("shots:latest", model=models["dense"], system=b"S<|im_end|>", messages=as_json(examples))
    greedy, reference = {"max_tokens": 8, "temperature": 0}, plain(models["dense"], flash_attn=True)
    whole = reference.create_chat_completion(chat_messages("S", "Who?", "Me.", "Hi"), **greedy)
    assert text_of(chat("-m", "shots", "--system", "S", "--temp", 0, "-n", 8, "Hi")) == text_of(whole)
    prompt_tokens = chat("-m", "shots", "-n", 1, "Hi")["usage"]["prompt_tokens"]
    assert prompt_tokens == whole["usage"]["prompt_tokens"] + len("<|im_end|>")


def test_a_model_whose_only_template_is_ollamas_stops(store, tmp_path):
    bare = tiny.write_model(tmp_path / "bare.gguf", chat_template="")
    store.pull("go:latest", model=bare, template=GO_TEMPLATE)
    config = store.blob(as_json({"renderer": "qwen3-coder"}))
    store.put(f"{LIBRARY}/rendered/latest", store.manifest(model=bare, template=b"{{ .Prompt }}") | {"config": config})
    for name in ("go", "rendered"):
        for command in (["chat", "Hi"], ["batch"], ["warm", "--system", "s"], ["serve", "--port", 0]):
            assert "--chat-template-file" in cli(*command, "-m", name, stdin="Hi\n", code=1)
    (tmp_path / "own.jinja").write_text(tiny.CHATML_TEMPLATE)
    assert text_of(chat("-m", "go", "--chat-template-file", "own.jinja", "-n", 2, "Hi"))
    store.pull("base:latest", model=bare, template=b"{{ .Prompt }}")
    assert text_of(chat("-m", "base", "-n", 2, "Hi"))


@pytest.mark.parametrize(
    "layer",
    [
        {"params": b"{"},
        {"params": b"[1]"},
        {"params": b'{"temperature": "warm"}'},
        {"params": b'{"top_p": NaN}'},
        {"params": b'{"stop": [1]}'},
        {"system": b"\xff"},
        {"messages": b'[{"content": "No role"}]'},
    ],
    ids=str,
)
def test_a_damaged_layer_is_reported(store, models, layer):
    store.pull("torn:latest", model=models["dense"], **layer)
    assert "is damaged; run `ollama pull torn:latest`" in cli("chat", "-m", "torn", "Hi", code=1)


def test_a_missing_layer_is_reported(store):
    (store.folder / "blobs" / store.blob(PERSONA.encode())["digest"].replace(":", "-")).unlink()
    assert "is missing" in cli("chat", "-m", "persona", "Hi", code=1)


def test_values_that_ask_for_nothing_leave_the_defaults(store, models):
    nothing = {"num_predict": -1, "seed": -1, "num_ctx": 0, "num_gpu": -1, "num_thread": 0, "stop": [], "top_k": None}
    store.pull("idle:latest", model=models["dense"], params=as_json(nothing))
    assert ollama.read_model("idle:latest").modelfile == Modelfile()
