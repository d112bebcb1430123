"""`-m NAME[:TAG]` and `LLAMAKV_MODEL`, on a store laid out as Ollama's."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from llamakv.hub import DEFAULT_REPO, ollama, resolve_model
from tests import tiny
from tests.cache.test_commands import HANDBOOK, cli
from tests.chat.test_chat import answer, invoke, latest, text_of, write_image
from tests.chat.test_terminal import Screen
from tests.helpers.mock_ollama import LIBRARY, OllamaStore, write_ollamas_own
from tests.helpers.serving import serving


@pytest.fixture
def store(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = OllamaStore(os.environ["OLLAMA_MODELS"])
    store.pull("tiny:latest", model=models["dense"])
    return store


def content_of(name):
    return resolve_model(Path(name), None).read_bytes()


@pytest.mark.parametrize(
    ("place", "names"),
    [
        (f"{LIBRARY}/qwen2.5/0.5b-Q4", ["qwen2.5:0.5b-Q4", "QWEN2.5:0.5b-q4", "library/qwen2.5:0.5b-Q4"]),
        ("manifests/registry.ollama.ai/me/mine/latest", ["me/mine:latest", "me/mine", "registry.ollama.ai/me/mine"]),
        ("manifests/hf.co/owner/repo-GGUF/Q8_0", ["hf.co/owner/repo-GGUF:Q8_0"]),
        ("manifests/localhost:5000/library/own/latest", ["localhost:5000/library/own:latest"]),
        ("manifests-v2/ollama.com/library/tiny/latest", ["tiny:latest", "tiny"]),
    ],
)
def test_names_are_read_as_ollama_reads_them(store, models, place, names):
    store.put(place, store.manifest(model=models["mamba"]))
    for name in names:
        assert ollama.known_name(name) == names[0]
        assert content_of(name) == models["mamba"].read_bytes()


def test_of_several_variants_the_one_for_llama_cpp_is_used(store, models):
    def variant(runner, family):
        manifest = json.dumps(store.manifest(model=models[family])).encode()
        return {"runner": runner, "format": "gguf", **store.blob(manifest)}

    variants = [{"runner": "mlx", "format": "safetensors"}, variant("ggml", "dense"), variant("llamacpp", "mamba")]
    store.put("manifests-v2/ollama.com/library/many/latest", {"manifests": variants})
    assert content_of("many") == models["mamba"].read_bytes()
    (store.folder / "blobs" / variants[2]["digest"].replace(":", "-")).unlink()
    assert content_of("many") == models["dense"].read_bytes()


def test_the_users_store_comes_before_the_services(store, models, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama, "SERVICE_STORE", store.folder)
    assert content_of("tiny") == models["dense"].read_bytes()
    OllamaStore(tmp_path / ".ollama" / "models").pull("tiny:latest", model=models["mamba"])
    assert content_of("tiny") == models["mamba"].read_bytes()


def test_a_file_comes_before_a_name_and_a_folder_does_not(store, models):
    os.mkdir("tiny")
    assert content_of("tiny") == models["dense"].read_bytes()
    os.rmdir("tiny")
    shutil.copy(models["mamba"], "tiny")
    assert content_of("tiny") == models["mamba"].read_bytes()


def test_the_name_is_shown_and_saved_and_the_store_is_left_alone(store, models):
    store.put("manifests/registry.ollama.ai/me/mine/latest", store.manifest(model=models["dense"]))
    before = store.contents()
    completion = answer("-m", "me/mine", "--system", HANDBOOK, "Hi")
    assert completion["model"] == "me/mine:latest"
    for command in (["conversations"], ["conversations", "show", "--json"], ["ls"], ["stats"]):
        shown = str(cli(*command))
        assert "me/mine:latest" in shown
        assert "sha256" not in shown
    assert text_of(completion) == text_of(answer("-m", models["dense"], "--system", HANDBOOK, "Hi"))
    cli("clear", "--model", "me/mine")
    assert cli("ls", "--json") == []
    assert store.contents() == before


def test_a_repository_given_as_a_name_is_told_its_flag(store, monkeypatch):
    assert "repository is -hf owner/repo-GGUF:Q8_0" in cli("chat", "-m", "owner/repo-GGUF:Q8_0", "Hi", code=1)
    monkeypatch.setenv("LLAMAKV_MODEL", "owner/repo-GGUF")
    assert "repository is hf:owner/repo-GGUF" in cli("chat", "Hi", code=1)


def test_clearing_one_name_spares_another_that_ends_alike(store, models):
    store.put("manifests/registry.ollama.ai/me/tiny/latest", store.manifest(model=models["mamba"]))
    for name in ("tiny", "me/tiny"):
        answer("-m", name, "Hi")
    assert cli("ls", "--model", "TINY", "--json")
    cli("clear", "--model", "me/tiny:latest")
    assert {prefix["model"] for prefix in cli("ls", "--json")} == {"tiny:latest"}


def test_a_conversation_follows_its_name_to_a_newer_pull(store, models):
    answer("-m", "tiny", "-c", 512, "Hi")
    shutil.rmtree(store.folder)
    assert "ollama pull tiny:latest" in cli("chat", "--continue", "More", code=1)
    store.pull("tiny:latest", model=models["mamba"])
    assert answer("--continue", "More")["model"] == "tiny:latest"
    answer("--continue", "-m", "TINY:latest", "More")
    assert (latest().model.context_tokens, len(latest().turns)) == (512, 3)


def test_its_projector_is_used_unless_declined(store, tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    store.pull("eyes:latest", model=model, projector=projector)
    question = ["--image", write_image(tmp_path / "red.png", (255, 0, 0)), "What?"]
    assert text_of(answer("-m", "eyes", *question)) == text_of(answer("-m", model, "--mmproj", projector, *question))
    assert cli("explain", "-m", "eyes", "--json", *question)["cached_tokens"] > 0
    assert "--mmproj" in cli("chat", "-m", "eyes", "--no-mmproj", *question, code=1)
    assert "--mmproj" in cli("chat", "-m", "tiny", *question, code=1)
    answer("-m", "eyes", "--no-mmproj", "Hi")
    assert "--mmproj" in cli("chat", "--continue", *question, code=1)
    answer("--continue", "--mmproj-auto", *question)


def test_the_terminal_greets_with_the_name_takes_an_image_and_completes_names(store, tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    store.pull("eyes:2b", model=model, projector=projector)
    screen = Screen(["-m", "eyes:2b"])
    try:
        assert "with eyes:2b." in screen.greeting
        assert "attached" in screen.enter(f"/image {write_image(tmp_path / 'red.png', (255, 0, 0))}")
        screen.child.send("/model ti\t")
        screen.child.expect_exact("ny:latest")
    finally:
        screen.child.close(force=True)


def test_its_adapter_is_applied_and_is_part_of_a_job(store, models, adapters):
    store.pull("tuned:latest", model=models["dense"], adapter=adapters["a"])
    tuned = text_of(answer("-m", "tuned", "Hi"))
    assert tuned == text_of(answer("-m", models["dense"], "--lora", adapters["a"], "Hi"))
    assert tuned != text_of(answer("-m", "tiny", "Hi"))
    job = ["batch", "-t", 1, "-n", 2, "-o", "out.jsonl"]
    cli(*job, "-m", "tiny", stdin="Hi\n")
    assert "own adapters changed" in cli(*job, "-m", "tuned", stdin="Hi\n", code=1)


def test_the_server_has_the_name_and_outlives_a_projector_that_does_not_fit(store, models, adapters, tmp_path):
    narrow = tiny.write_vision(tmp_path)[0]
    store.pull("odd:1b", model=models["dense"], adapter=adapters["a"], projector=narrow)
    with serving(tmp_path, "-t", 1, LLAMAKV_MODEL="odd:1b") as server:
        assert [model.id for model in server.client.models.list()] == ["odd:1b"]
        messages = [{"role": "user", "content": "Hi"}]
        reply = server.client.chat.completions.create(model="odd:1b", messages=messages, max_tokens=8, temperature=0)
        assert server.line_for("going on without images")
        server.stop()
    stats = cli("stats", "--json", "--cache-dir", tmp_path / "cache")
    assert {model["name"] for model in stats["models"]} == {"odd:1b"}
    assert reply.choices[0].message.content == text_of(answer("-m", "odd:1b", "Hi"))


def test_what_cannot_be_used_is_explained(store, models, monkeypatch):
    store.pull("sized:1b", model=models["dense"])
    store.pull("cloud:latest")
    store.pull("torn:latest").write_text("{")
    store.put(f"{LIBRARY}/list/latest", [])
    store.put(
        f"{LIBRARY}/digest/latest", {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "x"}]}
    )
    store.put(f"{LIBRARY}/split/latest", {"layers": store.manifest(model=models["dense"])["layers"] * 2})
    store.pull("lost:latest", model=models["mamba"])
    resolve_model(Path("lost"), None).unlink()
    for name, words in {
        "sized": "choose one of sized:1b",
        "other:7b": "no file or Ollama model",
        "cloud": "no GGUF file",
        "torn": "is damaged; run `ollama pull torn:latest`",
        "list": "is damaged",
        "digest": "is damaged",
        "split": "is split",
        "lost": "is missing",
    }.items():
        assert words in cli("chat", "-m", name, "Hi", code=1)

    def deny(path):  # File modes would not stop root.
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "listdir", deny)
    assert f"may not read Ollama's store {store.folder}" in cli("warm", "-m", "other", "--system", "s", code=1)


def test_a_file_that_only_ollama_loads_is_to_be_fetched_with_hf(store, tmp_path):
    store.pull("architecture:1", model=write_ollamas_own(tmp_path / "a.gguf"))
    store.pull("shape:1", model=tiny.write_model(tmp_path / "b.gguf", edit=lambda writer: writer.add_block_count(99)))
    store.pull("header:1", model=b"GGUF\x03\0\0\0")
    for name in ("architecture:1", "shape:1", "header:1"):
        message = invoke("-m", name, "Hi").stderr
        assert (name in message, message.strip().endswith("with -hf REPO")) == (True, True), message


def test_the_variable_sets_the_default_of_new_conversations_only(store, models, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAKV_MODELS_DIR", str(tmp_path))
    built_in = tiny.write_model(tmp_path / f"{DEFAULT_REPO.replace('/', '_')}-Q8_0.gguf")
    answer("--conversation", "before", "Hi")
    monkeypatch.setenv("LLAMAKV_MODEL", "tiny")
    assert answer("--conversation", "after", "Hi")["model"] == "tiny:latest"
    assert answer("--conversation", "before", "Hi")["model"] == str(built_in)
    assert answer("-m", models["mamba"], "Hi")["model"] == str(models["mamba"])
    monkeypatch.setenv("LLAMAKV_MODEL", str(models["mamba"]))
    assert answer("Hi")["model"] == str(models["mamba"])
    monkeypatch.setenv("LLAMAKV_MODEL", "gone")
    assert answer("--conversation", "after", "Hi")["model"] == "tiny:latest"
    assert "gone (from LLAMAKV_MODEL)" in cli("chat", "Hi", code=1)
    Path("config.json").write_text("{}")
    assert "lists no models" in cli("serve", "--config", "config.json", code=1)
