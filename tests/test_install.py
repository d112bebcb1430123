"""make's first run, and llamakv installed away from its checkout. pip is given no index but the tests' own."""

import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import threading
from contextlib import closing
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.helpers import stand_in_backend

ROOT = Path(__file__).resolve().parents[1]
PROJECT = """
[build-system]
requires = []
build-backend = "stand_in_backend"
backend-path = ["."]
# "llama-cpp-python>=0.3.38,<0.4"
"""


@pytest.fixture
def long_only(long_mode):
    if not long_mode:
        pytest.skip("makes a virtual environment; run `make test-long`")


def run(*command, folder, **variables):
    inherited = ("PIP_", "CMAKE_", "SKBUILD_", "MAKE", "MFLAGS", "PYTHON", "VENV")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1", "no_proxy": "127.0.0.1"}
    environment |= {"PIP_INDEX_URL": (folder / "no-index").as_uri(), "PIP_NO_CACHE_DIR": "1", "LLAMAKV_WHEEL_INDEX": ""}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
    return subprocess.run(list(map(str, command)), cwd=folder, env=environment | variables, **options)


def output_of(*command, folder):
    done = run(*command, folder=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Checkout:
    """The real Makefile and scripts, around a project whose one dependency builds in an instant."""

    def __init__(self, folder):
        self.folder, self.sources = folder / "a checkout", folder / "sources"
        shutil.copytree(ROOT / "scripts", self.folder / "scripts")
        shutil.copy(ROOT / "Makefile", self.folder)
        shutil.copy(stand_in_backend.__file__, self.folder)
        (self.folder / "pyproject.toml").write_text(PROJECT)
        self.sources.mkdir()
        with tarfile.open(self.sources / "llama_cpp_python-0.3.38.tar.gz", "w:gz") as archive:
            for name in ("pyproject.toml", "stand_in_backend.py"):
                archive.add(self.folder / name, f"llama_cpp_python-0.3.38/{name}")

    def make(self, python=sys.executable, **variables):
        # Through an index and not --find-links, which would offer the source beside the prebuilt wheel.
        project = self.sources / "simple" / "llama-cpp-python"
        project.mkdir(parents=True, exist_ok=True)
        (project / "index.html").write_text('<a href="../../llama_cpp_python-0.3.38.tar.gz">source</a>')
        variables["PIP_INDEX_URL"] = project.parent.as_uri()
        return run("make", ".venv/.installed", f"PYTHON={python}", folder=self.folder, **variables)

    def origin(self):
        return output_of(".venv/bin/python", "-c", "import llama_cpp; print(llama_cpp.origin)", folder=self.folder)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.fixture
def index(tmp_path):
    """The maker's, on a loopback port. Its wheels go into `folder`."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.folder = f"http://127.0.0.1:{server.server_port}", tmp_path / "index" / "llama-cpp-python"
        server.folder.mkdir(parents=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_old_or_absent_python_gets_one_line_and_no_environment(checkout, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 18)")
    for done, words in [
        (checkout.make(PYTHONPATH=str(tmp_path)), f"needs Python 3.10 or newer, and {sys.executable} is 3.9"),
        (checkout.make(tmp_path / "python"), "cannot run"),
    ]:
        (line,) = (done.stdout + done.stderr).splitlines()
        assert done.returncode
        assert words in line
    assert not (checkout.folder / ".venv").exists()


def test_the_makers_wheel_spares_the_compile(long_only, checkout, index):
    stand_in_backend.write_llama_cpp(index.folder, "prebuilt")
    stand_in_backend.write_llama_cpp(index.folder, "too new", "0.4.0")
    done = checkout.make(LLAMAKV_WHEEL_INDEX=index.url)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (0, "", 1), done.stderr
    assert checkout.origin() == "prebuilt\n"
    assert "-e .[serve,tables,remote]" in (checkout.folder / ".venv/install.log").read_text()


@pytest.mark.parametrize("obstacle", ["silent index", "old wheel", "wheel that does not run", "own options"])
def test_otherwise_it_compiles_without_the_common_library(long_only, checkout, index, obstacle):
    version = "0.3.2" if obstacle == "old wheel" else "0.3.38"
    stand_in_backend.write_llama_cpp(index.folder, "prebuilt", version, runs=obstacle != "wheel that does not run")
    with closing(socket.create_server(("127.0.0.1", 0))) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}" if obstacle == "silent index" else index.url
        done = checkout.make(LLAMAKV_WHEEL_INDEX=url, CMAKE_ARGS="-DGGML_BLAS=on" * (obstacle == "own options"))
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert len(done.stderr.splitlines()) == 2 + (obstacle == "wheel that does not run")
    assert "Compiling llama.cpp, once. That takes" in done.stderr
    included = Path(checkout.origin().strip().removeprefix("compiled with CMAKE_PROJECT_llama.cpp_INCLUDE="))
    assert "set(LLAMA_BUILD_COMMON OFF)" in included.read_text()


def test_a_failed_compile_names_its_cause_and_its_log_and_can_be_tried_again(long_only, checkout):
    done = checkout.make(BUILD_FAILURE="No CMAKE_CXX_COMPILER could be found.")
    log = checkout.folder / ".venv/install.log"
    assert done.returncode
    assert f"needs a C and a C++ compiler, and none was found. See {log}" in done.stderr
    assert "No CMAKE_CXX_COMPILER" in log.read_text()
    assert checkout.make().returncode == 0
    assert checkout.origin().startswith("compiled")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_chat_and_batch_run_when_installed_elsewhere(long_only, source, models, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMAKV_MODELS_DIR", raising=False)
    copy, at = tmp_path / "copy", functools.partial(output_of, folder=tmp_path)
    for name in filter(None, output_of("git", "ls-files", "-z", folder=ROOT).split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-index", "--no-deps", "--no-build-isolation"]
    if source == "wheel":
        at(*pip, "wheel", *offline, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=Test", "-c", "user.email=test", "commit", "-m", "All"]):
            output_of("git", *step, folder=copy)
        requirement = f"git+{copy.as_uri()}"
    at(sys.executable, "-m", "venv", "--without-pip", "tool")
    # This lends the dependencies alone: the .pth file of an editable llamakv among them is not read.
    (packages,) = tmp_path.glob("tool/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    at(*pip, "--python", "tool/bin/python", "install", "--ignore-installed", *offline, requirement)
    shutil.rmtree(copy)
    assert at("tool/bin/python", "-c", "import llamakv; print(llamakv.__file__)").startswith(str(packages))

    folder = Path(os.environ["LLAMAKV_DATA_DIR"], "models")
    folder.mkdir(parents=True)
    shutil.copy(models["dense"], folder / "mine.gguf")
    flags = ["-m", "mine.gguf", "-t", 1, "-n", 2, "--system", "Be brief. " * 10]
    assert json.loads(at("tool/bin/llamakv", "chat", *flags, "--json", "Hi"))["model"] == str(folder / "mine.gguf")
    (tmp_path / "rows.txt").write_text("Why?\n")
    row = json.loads(at("tool/bin/llamakv", "batch", *flags, "-i", "rows.txt"))
    assert row["usage"]["prompt_tokens_details"]["cached_tokens"] > 100
