"""A chat whose files need a larger context than fits beside the layers on the GPU. The GPU here is a stand-in."""

import pytest

from llamakv.chat import runner
from llamakv.errors import LlamaKVError
from llamakv.model import Model
from tests.chat.test_chat import answer, invoke, latest
from tests.chat.test_files import in_an_empty_folder, small_default, write  # noqa: F401
from tests.helpers.support import random_text

pytestmark = pytest.mark.usefixtures("small_default")


@pytest.fixture
def loads(monkeypatch):
    """The context of each load. Each has layers on the GPU, which has room only for the context asked for."""
    loaded, load = [], runner.load_model

    def load_on_gpu(settings, cache):
        assert all(model.is_closed for model, _ in loaded)
        if settings.context_tokens == 1536:
            raise LlamaKVError("cannot load it")
        model = load(settings, cache)
        model.llm.model_params.n_gpu_layers = 2
        loaded.append((model, model.context_tokens))
        return model

    for module in ("runner", "chat"):
        monkeypatch.setattr(f"llamakv.chat.{module}.load_model", load_on_gpu)
    monkeypatch.setattr("llamakv.chat.context_window.gpus", lambda: ["GPU"])
    monkeypatch.setattr(Model, "spare_memory", lambda model: 0)
    write({"a.txt": random_text(0, 600), "b.txt": random_text(1, 1100)})
    return lambda: [tokens for _, tokens in loaded]


def test_the_model_is_loaded_again_for_the_context_that_the_files_need(models, loads):
    answer("-m", models["dense"], "-f", "a.txt", "Hi")
    assert (loads(), latest().turns[0].context_tokens, latest().model.context_tokens) == ([256, 1024], 1024, None)
    answer("--continue", "And?")
    assert loads() == [256, 1024] * 2


@pytest.mark.parametrize("flags", [["-ngl", 0], ["--exact"], ["-c", 256]])
def test_layers_and_sizes_that_the_user_chose_stay(models, loads, flags):
    assert "-c 1024 would hold it" in invoke("-m", models["dense"], *flags, "-f", "a.txt", "Hi").stderr
    assert loads() == [256]


def test_the_model_stays_if_the_ram_could_not_take_the_rest_and_comes_back_if_the_load_fails(
    models, loads, monkeypatch
):
    assert invoke("-m", models["dense"], "-f", "b.txt", "Hi").stderr == "Error: cannot load it\n"
    assert loads() == [256, 256]
    monkeypatch.setattr("llamakv.chat.context_window.available_memory", lambda: 1000)
    assert "some layers would leave the GPU" in invoke("-m", models["dense"], "-f", "a.txt", "Hi").stderr
    assert loads() == [256, 256, 256]
