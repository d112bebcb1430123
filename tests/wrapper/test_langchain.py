import re
from functools import partial
from pathlib import Path

import llama_cpp
import pytest
from langchain_community.chat_models import ChatLlamaCpp
from langchain_community.llms import LlamaCpp
from langsmith import utils as langsmith

import llamakv
from tests.helpers.support import random_text

PAGE = Path(__file__).parents[2] / "docs" / "langchain.md"
HANDBOOK = random_text(0, 900)
QUESTIONS = [letter * 24 for letter in "AK5#zq"]  # Random text would be too alike to get different answers.
ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1}


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    langsmith.get_env_var.cache_clear()
    assert not langsmith.tracing_is_enabled()


def load(cls, path, **settings):
    sizes = {"n_ctx": 2048, "n_batch": 512, "max_tokens": 8, "temperature": 0, "verbose": False}
    return cls(model_path=str(path), n_threads=1, model_kwargs={"n_threads_batch": 1}, **sizes, **settings)


def prompt_for(cls, question):
    return [("system", HANDBOOK), ("user", question)] if cls is ChatLlamaCpp else HANDBOOK + question


def text_of(answer):
    return getattr(answer, "content", answer)


def by_invoke(model, prompts):
    return [text_of(model.invoke(prompt)) for prompt in prompts]


def by_stream(model, prompts):
    return ["".join(map(text_of, model.stream(prompt))) for prompt in prompts]


def by_batch(model, prompts):
    return [text_of(answer) for answer in model.batch(prompts, {"max_concurrency": len(prompts)})]


def by_batch_as_completed(model, prompts):
    """Threaded for both classes, where `LlamaCpp.batch` is a loop."""
    return [text_of(answer) for _, answer in sorted(model.batch_as_completed(prompts, {"max_concurrency": 6}))]


@pytest.mark.parametrize("ask", [by_invoke, by_stream, by_batch, by_batch_as_completed])
@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("cls", [LlamaCpp, ChatLlamaCpp])
def test_a_new_model_reuses_the_handbook_and_answers_as_an_unwrapped_one(models, decoded, cls, streaming, ask):
    prompts = [prompt_for(cls, question) for question in QUESTIONS]
    expected = by_invoke(load(cls, models["dense"], streaming=streaming), prompts)
    assert len(set(expected)) == len(prompts)
    unwrapped_count = decoded.take()
    earlier = load(cls, models["dense"])
    llamakv.wrap(earlier.client)
    earlier.invoke(prompt_for(cls, "An earlier question"))
    earlier.client.close()
    decoded.take()

    model = load(cls, models["dense"], streaming=streaming)
    llamakv.wrap(model.client)

    assert ask(model, prompts) == expected
    count = decoded.take()
    print(cls.__name__, ask.__name__, "decoded", count, "of", unwrapped_count)
    assert 0 < count < len(HANDBOOK) / 3 < unwrapped_count / 3


def test_an_unstreamed_chat_reports_cached_tokens(models):
    chat = load(ChatLlamaCpp, models["dense"], streaming=False)
    llamakv.wrap(chat.client)
    answers = [chat.invoke(prompt_for(ChatLlamaCpp, question)) for question in QUESTIONS[:2]]
    cold, warm = (answer.response_metadata["token_usage"]["prompt_tokens_details"] for answer in answers)
    assert cold["cached_tokens"] == 0
    assert warm["cached_tokens"] >= len(HANDBOOK)


def test_the_recipe_in_the_docs(models, decoded, tmp_path, monkeypatch, capsys):
    (recipe,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "model.gguf").write_bytes(models["dense"].read_bytes())
    (tmp_path / "handbook.txt").write_text(HANDBOOK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(llama_cpp, "Llama", partial(one_threaded, llama_cpp.Llama))

    def run():
        names = {}
        exec(recipe, names)
        names["chat"].client.close()
        *answers, report = capsys.readouterr().out.splitlines()
        return answers, int(report.split()[0]), decoded.take()

    first_answers, _, first_decoded = run()
    answers, cached_tokens, second_decoded = run()

    assert list(map(len, answers)) == [64] * 4
    assert answers == first_answers
    assert cached_tokens >= len(HANDBOOK)
    assert first_decoded - second_decoded >= len(HANDBOOK)


def one_threaded(cls, path, **settings):
    return cls(path, **settings | ONE_THREAD)
