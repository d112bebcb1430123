"""Finding and checking model files on this machine."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from llamakv.errors import LlamaKVError
from llamakv.hub import check_gguf, local, models_dir, resolve_model
from tests import tiny


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAKV_MODELS_DIR", str(tmp_path / "models"))
    return tmp_path / "models"


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda path: None, "does not exist"),
        (Path.mkdir, "is a directory"),
        (Path.touch, "is not a GGUF file"),
        (lambda path: path.write_text("<html>"), "is not a GGUF file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    ],
)
def test_what_is_not_a_gguf_file_is_named(tmp_path, create, message):
    create(tmp_path / "a.gguf")
    with pytest.raises(LlamaKVError, match=rf"^adapter .*a\.gguf .*{message}"):
        check_gguf(tmp_path / "a.gguf", "adapter")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(LlamaKVError, match="not a regular file"):
        check_gguf(tmp_path / "pipe")


def test_an_unreadable_file_is_named(tmp_path, monkeypatch):
    def deny(*_):  # File modes would not stop root.
        raise PermissionError(errno.EACCES, "Permission denied")

    path = tiny.write_model(tmp_path / "m.gguf")
    monkeypatch.setattr(Path, "open", deny)
    with pytest.raises(LlamaKVError, match=r"cannot read model .*m\.gguf: Permission denied"):
        check_gguf(path)


def test_a_split_model_needs_its_first_part_named_and_the_rest_present(tmp_path):
    first = tiny.write_model(tmp_path / "m.gguf", shards=2)
    second = tmp_path / "m-00002-of-00002.gguf"
    assert check_gguf(first) == first
    with pytest.raises(LlamaKVError, match=f"give the first part, {first.name}"):
        check_gguf(second)
    second.unlink()
    with pytest.raises(LlamaKVError, match=f"{second.name} is missing"):
        check_gguf(first)


def test_a_bare_name_is_looked_for_here_and_then_in_the_models_folder(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kept = tiny.write_model(models / "m.gguf")
    assert resolve_model(Path("m.gguf"), None) == kept
    with pytest.raises(LlamaKVError, match="does not exist"):
        resolve_model(Path("elsewhere/m.gguf"), None)
    here = tiny.write_model(tmp_path / "m.gguf")
    assert resolve_model(Path("m.gguf"), None) == here


def test_a_file_and_a_repository_together_are_refused():
    with pytest.raises(LlamaKVError, match="give one of them"):
        resolve_model(Path("m.gguf"), "owner/name")


def test_the_models_folder_is_chosen_then_the_checkouts_then_in_the_data_directory(models, tmp_path, monkeypatch):
    assert models_dir() == models
    monkeypatch.delenv("LLAMAKV_MODELS_DIR")
    assert models_dir() == Path(__file__).resolve().parents[2] / "models"
    monkeypatch.setattr(local, "_CHECKOUT", tmp_path / "site-packages")
    monkeypatch.setenv("LLAMAKV_DATA_DIR", str(tmp_path / "data"))
    assert models_dir() == tmp_path / "data" / "models"


def test_the_default_models_file_name_fetches_it_once(models, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        "llamakv.hub.convert.download_and_convert", lambda repo, target: fetched.append(tiny.write_model(target))
    )
    name = Path("HuggingFaceTB_SmolLM2-360M-Instruct-Q8_0.gguf")
    assert [resolve_model(name, None), resolve_model(name, None)] == [models / name] * 2
    assert fetched == [models / name]


def test_a_converted_default_model_resolves_without_heavy_imports(models):
    converted = tiny.write_model(models / "HuggingFaceTB_SmolLM2-360M-Instruct-Q8_0.gguf")
    script = (
        "import sys; from llamakv.hub import resolve_model; print(resolve_model(None, None));"
        "print({'huggingface_hub', 'gguf', 'numpy', 'filelock', 'llama_cpp'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output.splitlines() == [str(converted), "set()"]
