import re
from pathlib import Path

import llama_cpp
import pytest
from langchain_community.chat_models import ChatLlamaCpp
from langchain_community.llms import LlamaCpp
from langsmith import utils as langsmith

import llamakv
from tests.helpers.agents import ARGUMENTS, FAMILIES, TOOLS
from tests.helpers.serving import serving
from tests.helpers.support import random_text

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "python.md"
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


@pytest.mark.parametrize(
    ("ask", "streaming"), [(by_invoke, False), (by_stream, True), (by_batch, True), (by_batch_as_completed, False)]
)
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


def recipe(title):
    return re.search(rf"## {title}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


@pytest.fixture
def recipe_files(models, tmp_path, monkeypatch):
    (tmp_path / "model.gguf").write_bytes(models["dense"].read_bytes())
    (tmp_path / "handbook.txt").write_text(HANDBOOK)
    monkeypatch.chdir(tmp_path)
    stock = llama_cpp.Llama.__init__
    monkeypatch.setattr(llama_cpp.Llama, "__init__", lambda *given, **named: stock(*given, **named | ONE_THREAD))


@pytest.mark.usefixtures("recipe_files")
@pytest.mark.parametrize(
    ("title", "answer"), [("instructor", "is_paid=(True|False)"), ("outlines", "yes|no"), ("LlamaIndex", ".+")]
)
def test_a_recipe_answers_and_its_second_run_reuses_the_handbook(decoded, capsys, title, answer):
    counts = []
    for _ in range(2):
        names = {}
        exec(recipe(title), names)
        counts.append(decoded.take() - names["llm"].kv.last.completion_tokens)
        names["llm"].close()
        assert re.fullmatch(answer, capsys.readouterr().out.removesuffix("\n"), re.DOTALL)
    assert counts[1] < 10 < len(HANDBOOK) < counts[0]


@pytest.mark.usefixtures("recipe_files")
def test_langchains_recipe_needs_only_the_server(tmp_path):
    with serving(tmp_path, "-m", "model.gguf", "-t", 1) as server:
        names = {}
        for _ in range(2):
            exec(recipe("LangChain").replace("http://127.0.0.1:8000/v1", server.url), names)
    assert names["answer"].usage_metadata["input_token_details"]["cache_read"] > len(HANDBOOK)


def test_wrap_says_where_a_framework_keeps_its_llama(models):
    import outlines
    from llama_index.llms.llama_cpp import LlamaCPP

    chat = load(ChatLlamaCpp, models["dense"])
    holders = {
        "client": chat,
        "bound.client": chat.bind(stop=["."]),
        "model": outlines.from_llamacpp(chat.client),
        "_model": LlamaCPP(model_path=str(models["dense"]), context_window=256, verbose=False),
    }
    for place, holder in holders.items():
        with pytest.raises(llamakv.LlamaKVError, match=rf"its Llama is in `\.{place}`"):
            llamakv.wrap(holder)


def test_native_chat_gives_langchains_own_llama_tool_calls(tmp_path):
    chat = load(ChatLlamaCpp, FAMILIES["Qwen 3"].write(tmp_path / "agent.gguf"), rope_freq_base=0, rope_freq_scale=0)
    chat.max_tokens = 99
    llamakv.wrap(chat.client, native_chat=True)
    (call,) = chat.bind_tools(TOOLS[:1]).invoke("How warm is Oslo?").tool_calls
    assert (call["name"], call["args"]) == ("weather", ARGUMENTS)
