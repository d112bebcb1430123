import collections
import functools
import math
import signal
import zlib

import llama_cpp
import pytest

from tests import tiny
from tests.helpers.support import DecodeCounter

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# These tests need a device, so they run only when their folder or file is named, as `make test-gpu` does.
collect_ignore = ["gpu"]


def pytest_configure(config):
    # A shell starts background jobs with Ctrl-C ignored, and the tests' child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "one_in(n): without --long, run only one in n of a test's many cases")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--long"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("one_in"):
            cases[item.function, marker.args[0]].append(item)
    # Every nth case would always have the same value of some parameter. Every worker must choose alike.
    left_out = set()
    for (_, step), every in cases.items():
        every.sort(key=lambda item: zlib.crc32(item.name.encode()))
        left_out.update(every[math.ceil(len(every) / step) :])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the stress tests at full length")


@pytest.fixture(scope="session")
def long_mode(request):
    return request.config.getoption("--long")


@pytest.fixture(autouse=True)
def own_directories(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("LLAMAKV_CACHE_DIR", str(home / "cache"))
    monkeypatch.setenv("LLAMAKV_DATA_DIR", str(home / "data"))
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "ollama"))
    for name in ("LLAMAKV_MODEL", "LLAMAKV_REMOTE", "LLAMAKV_REMOTE_METADATA"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def cache_dir(own_directories):
    return own_directories / "cache"


class Models:
    """Tiny models by family, each written on first use."""

    def __init__(self, folder, write=tiny.write_model):
        self._write = functools.cache(lambda family: write(folder / f"{family}.gguf", family))

    def __getitem__(self, family):
        return self._write(family)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name, seed in (("a", 1), ("b", 2)):
        tiny.write_lora(folder / f"{name}.gguf", seed)
    return {name: str(folder / f"{name}.gguf") for name in "ab"}


@pytest.fixture(scope="session")
def smol():
    from llamakv.hub import converted_model

    return converted_model(SMOL)


@pytest.fixture
def decoded(monkeypatch, request):
    """Counts tokens at `llama_decode`. Drafts that go by the clock would make the count vary, so none are made."""
    if "eager_drafts" not in request.fixturenames:
        monkeypatch.setattr("llamakv.speculative.StepCosts.best_count", lambda self, chances: 0)
    counter = DecodeCounter(llama_cpp.llama_cpp.llama_decode)
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_decode", counter)
    return counter


@pytest.fixture
def eager_drafts(monkeypatch):
    """Whatever can be guessed is drafted, whatever the clock says."""
    monkeypatch.setattr("llamakv.speculative.StepCosts.best_count", lambda self, chances: len(chances))
    monkeypatch.setattr("llamakv.speculative._QUICK_STEP_SECONDS", 0)
