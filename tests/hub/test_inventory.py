"""`llamakv models`, on a home folder that other programs have filled."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from llamakv.cli.main import main
from llamakv.hub import resolve_model
from tests import tiny
from tests.cache.test_commands import cli
from tests.chat.test_chat import answer
from tests.helpers.mock_hub import mock_hub
from tests.helpers.mock_ollama import OllamaStore, write_ollamas_own


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("LLAMA_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    with mock_hub(tmp_path, monkeypatch) as hub:
        yield hub


def place(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return str(shutil.copy(source, target))


def listed():
    return [(each["source"], *each["arguments"]) for each in cli("models", "--json")]


def test_every_store_is_listed_with_flags_that_work(hub, tmp_path, monkeypatch):
    model, projector = tiny.write_vision(tmp_path / "source")
    place(model, tmp_path / "models" / "mine.gguf")
    hub.repos["owner/repo"] = {"sub/m-Q8_0.gguf": model.read_bytes(), "m-F16.gguf": b"GGUF"}
    resolve_model(None, "owner/repo")
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    snapshot = place(model, tmp_path / "llama/models--a--b/snapshots/1/m.gguf")
    flat, lone = (place(model, tmp_path / "llama" / name) for name in ("a_b_m.gguf", "a_c_m.gguf"))
    flat_projector = place(projector, tmp_path / "llama/a_b_mmproj-f16.gguf")
    OllamaStore(os.environ["OLLAMA_MODELS"]).pull("tiny:1b", model=model)
    studio = place(model, tmp_path / ".lmstudio/models/pub/two words/m.gguf")
    studio_projector = place(projector, tmp_path / ".lmstudio/models/pub/two words/mmproj-m.gguf")
    hub.requests.clear()
    found = listed()
    assert hub.requests == []
    assert found == [
        ("llamakv", "-m", "mine.gguf"),
        ("Hugging Face", "-hf", "owner/repo", "-hff", "sub/m-Q8_0.gguf"),
        ("llama.cpp", "-m", snapshot),
        ("llama.cpp", "-m", flat, "--mmproj", flat_projector),
        ("llama.cpp", "-m", lone),
        ("Ollama", "-m", "tiny:1b"),
        ("LM Studio", "-m", studio, "--mmproj", studio_projector),
    ]
    for line, (_, *arguments) in zip(cli("models").splitlines()[1:], found, strict=True):
        assert shlex.split(line[line.index(" -") :]) == arguments
        answer(*arguments, "Hi")
    assert hub.downloads == ["sub/m-Q8_0.gguf"]


def test_only_what_can_run_is_listed_and_once(hub, models, tmp_path, monkeypatch):
    assert listed() == []
    first = tiny.write_model(tmp_path / "models" / "big.gguf", shards=2)
    size = sum(path.stat().st_size for path in first.parent.iterdir())
    tiny.write_model(tmp_path / "models" / "half.gguf", shards=2).with_name("half-00002-of-00002.gguf").unlink()
    (tmp_path / "models" / "page.gguf").write_text("<html>")
    (tmp_path / "models" / "dangling.gguf").symlink_to("nowhere")
    store = OllamaStore(os.environ["OLLAMA_MODELS"])
    store.pull("cloud:latest")
    store.pull("torn:latest").write_text("{")
    assert [(each["path"], each["size_bytes"]) for each in cli("models", "--json")] == [(str(first), size)]
    place(models["dense"], tmp_path / "hub-cache/models--a--b/snapshots/1/m.gguf")
    monkeypatch.setenv("LLAMA_CACHE", constants.HF_HUB_CACHE)
    place(models["dense"], tmp_path / first.name)
    assert listed() == [("llamakv", "-m", str(first)), ("Hugging Face", "-hf", "a/b", "-hff", "m.gguf")]


def test_models_of_ollamas_that_llama_cpp_cannot_load_are_marked(hub, models, tmp_path):
    def with_vision(writer):
        writer.add_tensor("v.blk.0.attn_q.weight", np.zeros(32, np.float32))

    store = OllamaStore(os.environ["OLLAMA_MODELS"])
    store.pull("a:1", model=tiny.write_model(tmp_path / "a.gguf", edit=with_vision))
    store.pull("b:1", model=tiny.write_model(tmp_path / "b.gguf", edit=lambda writer: writer.add_expert_count(2**20)))
    store.pull("c:1", model=models["dense"])
    store.pull("d:1", model=write_ollamas_own(tmp_path / "d.gguf"))
    a, b, c, d = (each["problem"] for each in cli("models", "--json"))
    assert ("wrong number of tensors" in a, b, c, "'gptoss'" in d) == (True, "llama.cpp crashes on it", None, True)
    result = CliRunner().invoke(main, ["models"])
    lines = result.stdout.splitlines()[1:]
    assert ["#" in line for line in lines] == [True, True, False, True]
    assert shlex.split(lines[3], comments=True)[-2:] == ["-m", "d:1"]
    assert "-hf REPO" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="has Linux's folders")
@pytest.mark.parametrize(
    ("folder", "files"),
    [
        (".cache/llama.cpp", {}),
        (".cache/lm-studio/models/a/b", {}),
        (".lmstudio/models/a/b", {".lmstudio/settings.json": "{"}),
        ("moved/models/a/b", {".lmstudio-home-pointer": "HOME/moved\n"}),
        ("disk/a/b", {".lmstudio/settings.json": json.dumps({"downloadsFolder": "HOME/disk"})}),
        ("disk/a/b", {".config/LM Studio/settings.json": json.dumps({"downloadsFolder": "HOME/disk"})}),
    ],
)
def test_usual_and_moved_folders_are_found(hub, models, tmp_path, folder, files):
    path = place(models["dense"], tmp_path / folder / "m.gguf")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.replace("HOME", str(tmp_path)))
    assert [arguments for _, *arguments in listed()] == [["-m", path]]


def test_listing_loads_no_model_library(hub):
    script = (
        "import sys; from llamakv.cli.main import main; main(['models'], standalone_mode=False);"
        "print({'llama_cpp', 'numpy', 'fastapi'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "set()\n"
