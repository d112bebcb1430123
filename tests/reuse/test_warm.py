"""What `warm` reports when it pins, on a wrapped `Llama` and through the command's engine."""

import json
from contextlib import closing

import pytest

import llamakv
from tests import tiny
from tests.helpers.support import cached, chat_messages, random_text, random_tokens, run_cli
from tests.helpers.templates import template_source


@pytest.mark.parametrize("family", ["dense", "swa"])
def test_a_pin_reports_what_was_stored_already_as_the_last_call(models, family):
    prompt = random_tokens(0, 330)
    with closing(cached(models[family], {"swa_full": False})) as llm:
        for length, expected in ((200, 0), (330, 200)):
            stats = llm.kv.warm(prompt[:length], pin="p")
            assert (stats.prompt_tokens, stats.cached_tokens) == (length, expected)
            assert llm.kv.last == stats


def test_the_command_counts_what_a_window_model_takes_from_the_file_before(models, tmp_path):
    files = [tmp_path / f"{number}.txt" for number in range(2)]
    for number, file in enumerate(files):
        file.write_text(f"{number} {random_text(number, 30)}")
    done = run_cli("warm", "-m", models["swa"], "--system", random_text(9, 300), *files, "--pin", "p", "--json")
    first, second = json.loads(done.stdout)
    assert first["cached_tokens"] == 0
    assert 300 < second["cached_tokens"] < second["prompt_tokens"] - 30


def test_a_pin_that_was_stopped_says_so_and_keeps_its_work(models, decoded):
    prompt = random_tokens(0, 330)
    with closing(cached(models["dense"])) as llm:
        with pytest.raises(llamakv.LlamaKVError, match="was stopped"):
            llm.kv.warm(prompt, pin="p", should_stop=lambda: sum(decoded.batches) > 20)
        assert 0 < llm.kv.warm(prompt, pin="p").cached_tokens < 330


@pytest.mark.parametrize("keys", [("type", "description", "enum"), ("enum", "type", "description")])
def test_warmed_tools_serve_the_llamas_own_chat_in_any_order_of_keys(tmp_path, keys):
    path = tiny.write_model(tmp_path / "m.gguf", chat_template=template_source("Qwen-Qwen2.5-7B-Instruct"))
    unit = {"type": "string", "description": "The scale", "enum": ["C", "F"]}
    parameters = {"type": "object", "properties": {"unit": {key: unit[key] for key in keys}}}
    tools = [{"type": "function", "function": {"name": "weather", "description": "Now", "parameters": parameters}}]
    messages = chat_messages("Be brief.", "Hi")
    with closing(cached(path, {"n_ctx": 2048})) as llm:
        llm.kv.warm(messages, tools=tools)
        llm.create_chat_completion(messages, tools=tools, max_tokens=1)
        assert llm.kv.last.cached_tokens >= llm.kv.last.prompt_tokens - 1
