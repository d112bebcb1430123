"""A prompt that loses a long stored prefix is told why, in each of the four places."""

import datetime
from contextlib import closing

import llama_cpp
import pytest

import llamakv
from tests import tiny
from tests.helpers.agents import TOOLS
from tests.helpers.serving import serving
from tests.helpers.support import cached, chat_messages, random_text, random_tokens
from tests.helpers.templates import template_source
from tests.prompt.test_messages import DATED, run

SYSTEM = random_text(0, 400)
Q8 = {"type_k": llama_cpp.GGML_TYPE_Q8_0}
OTHER_TYPE = 'more tokens are stored under other settings (key type: "f16" here, "q8_0" there); use the same -ctk'


def test_chat_a_job_and_the_server_name_the_setting(models, tmp_path):
    flags, questions = ("-m", models["dense"], "-t", 1), tmp_path / "questions.txt"
    questions.write_text("Why?\nHow?\n")
    for name in ("chat", "job", "cache"):
        run("warm", *flags, "-ctk", "q8_0", "--system", SYSTEM, "--cache-dir", tmp_path / name)
    flags += ("-n", 1)
    chat = ("chat", *flags, "--system", SYSTEM, "--cache-dir", tmp_path / "chat", "Why?")
    (line,) = run(*chat).stderr.splitlines()
    assert line.startswith("Reused 0 of")
    assert OTHER_TYPE in line
    assert "other settings" not in run(*chat).stderr
    job = run("batch", *flags, "--system", SYSTEM, "--cache-dir", tmp_path / "job", "-i", questions)
    assert (job.stderr.count(OTHER_TYPE), "miss" in job.stdout) == (1, False)
    with serving(tmp_path, *flags) as server:
        server.client.chat.completions.create(model="m", messages=chat_messages(SYSTEM, "Why?"))
        assert OTHER_TYPE in server.line_for("/v1/chat/completions 200")


@pytest.mark.parametrize("route", ["wrap", "engine", "batch"])
def test_python_warns_once(models, caplog, route):
    prompts = [random_tokens(seed, 300) for seed in range(2)]
    with closing(cached(models["dense"], Q8)) as llm:
        for prompt in prompts:
            llm.kv.warm(prompt)
    with closing(cached(models["dense"])) as llm, llamakv.Engine(llm) as engine:
        if route == "batch":
            list(llamakv.batch(llm, [{"prompt": prompt} for prompt in prompts], max_tokens=1))
        else:
            for prompt in prompts:
                (llm if route == "wrap" else engine.create)(prompt=prompt, max_tokens=1)
    assert caplog.messages == [f"300 {OTHER_TYPE} (type_k=) to reuse them"]


@pytest.mark.parametrize(("length", "settings"), [(250, {}), (300, {"namespace": "another"})])
def test_nothing_is_said_of_a_short_loss_or_of_another_namespace(models, caplog, length, settings):
    with closing(cached(models["dense"], Q8, **settings)) as llm:
        llm.kv.warm(random_tokens(0, length))
    with closing(cached(models["dense"])) as llm:
        llm(random_tokens(0, 400), max_tokens=1)
    assert caplog.messages == []


def test_another_llama_cpp_is_named(models, monkeypatch, caplog):
    with monkeypatch.context() as earlier:
        earlier.setattr("llamakv.llamacpp.identity.llama_cpp_revision", lambda: "an earlier one")
        with closing(cached(models["dense"])) as llm:
            llm.kv.warm(SYSTEM)
    with closing(cached(models["dense"])) as llm:
        llm(SYSTEM, max_tokens=1)
    assert "400 more tokens were stored by another llama.cpp, and cannot be used; `llamakv warm --pins`" in caplog.text


def test_the_date_is_named_only_for_a_prompt_that_was_stored_on_another_day(tmp_path):
    flags = ["-m", tiny.write_model(tmp_path / "model.gguf", chat_template=DATED), "-t", 1]
    day = datetime.date.today() - datetime.timedelta(3)
    run("warm", *flags, "--system", SYSTEM, "--date", day)
    assert "date" not in run("chat", *flags, "-n", 1, "--system", random_text(1, 400), "Why?").stderr
    assert (
        f"--date {day} (an Engine's date=) keeps them"
        in run("chat", *flags, "-n", 1, "--system", SYSTEM, "Why?").stderr
    )


@pytest.mark.parametrize(
    ("template", "moves"), [("mistralai-Mistral-Nemo-Instruct-2407", True), ("Qwen-Qwen2.5-7B-Instruct", False)]
)
def test_a_template_that_moves_the_tools_is_named(models, caplog, template, moves):
    turns = [random_text(1, 20), "Fine.", random_text(2, 300)]
    with closing(cached(models["dense"], {"n_ctx": 2048})) as llm:
        engine = llamakv.Engine(llm, chat_template=template_source(template), idle_work=False)
        for count in (1, 3):
            engine.create(messages=chat_messages("", *turns[:count])[1:], tools=TOOLS, max_tokens=1)
    assert ("the chat template moves the tools" in caplog.text) == moves


def test_a_request_without_tools_hears_nothing_of_them(models, caplog):
    with closing(cached(models["dense"], {"n_ctx": 2048})) as llm:
        engine = llamakv.Engine(llm, chat_template=template_source("mistralai-Mistral-Nemo-Instruct-2407"))
        for opening in ("", "Please read. "):
            engine.create(messages=[{"role": "user", "content": opening + SYSTEM}], max_tokens=1)
    assert caplog.messages == []


def test_the_remedy_for_a_quantized_v_includes_flash_attention(models, caplog):
    with closing(cached(models["dense"], {"type_v": llama_cpp.GGML_TYPE_Q8_0, "flash_attn": True})) as llm:
        llm.kv.warm(SYSTEM)
    with closing(cached(models["dense"], {"flash_attn": False})) as llm:
        llm(SYSTEM, max_tokens=1)
    assert "use the same -fa (flash_attn=) and -ctv (type_v=)" in caplog.text
